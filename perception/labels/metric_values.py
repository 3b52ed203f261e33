"""The numbers, strings and flags in a capture's `metrics`, each under a name that can be typed in SQL."""

import functools
import re
import unicodedata
from collections import defaultdict
from typing import Any

from gtpipe.perception.io.json_fields import NON_FINITE, JsonObject
from gtpipe.perception.io.source_files import parse_json

PREFIX = "metric_"
"""Goes before a name that starts with a digit, or that a column already has."""

_DESCRIBING = frozenset({"id", "name", "sensorId", "annotationId", "description", "@type", "@column", "@absent"})
_PAYLOAD = frozenset({"value", "values"})
_KNOWN = _DESCRIBING | _PAYLOAD
# Unity's metadata labeler, which reports tags. A second camera's has `_0` after its id.
_TAGS = re.compile(r"metadata(_\d+)?")
_BETWEEN_WORDS = re.compile(r"[\W_]+|(?<=[a-z])(?=[A-Z])|(?<=[A-Z\d])(?=[A-Z][a-z])")

_Found = defaultdict[str, list[Any]]


def values_in(metrics: str) -> dict[str, list[Any]]:
    """Return all the values of each name, in order. What is said about single objects is left out."""
    found: _Found = defaultdict(list)
    counts: dict[str, int] = {}
    content = parse_json(metrics.encode())
    if type(content) is dict:  # a user's own column of that name
        _collect(content, "", found, counts)
    for record in content if type(content) is list else ():
        if type(record) is dict:
            _collect_record(record, found, counts)
    for label, count in counts.items():
        name = _extended("count", f"count {label}")
        found[name] = [count + sum(each for each in found[name] if type(each) is int)]
    return found


def _collect_record(record: JsonObject, found: _Found, counts: dict[str, int]) -> None:
    # Up to Perception 0.9 a metric's id is a GUID, and it has a name. In a custom type, `name` may be anything.
    is_named = "name" in record and _KNOWN.issuperset(record)
    name = _metric_name(str(record["name"] if is_named else record.get("id", "")))
    for key, value in record.items():
        if key not in _DESCRIBING or (key == "name" and not is_named):
            _collect(value, _extended(name, key), found, counts)


def _collect(value: Any, name: str, found: _Found, counts: dict[str, int]) -> None:
    if type(value) is list:
        if not (value and _is_an_object(value[0])):
            for item in value:
                _collect(item, name, found, counts)
    elif type(value) is not dict:
        found[name or PREFIX.rstrip("_")].append(float(value) if value in NON_FINITE else value)
    elif type(label := value.get("labelName")) is str and type(count := value.get("count")) is int:
        counts.setdefault(label, count)  # two labelers may count one class
    elif not _is_an_object(value):
        for key, item in value.items():
            _collect(item, _extended(name, key), found, counts)


def _is_an_object(value: Any) -> bool:
    return type(value) is dict and ("instanceId" in value or "instance_id" in value)


@functools.lru_cache(4096)
def _metric_name(title: str) -> str:
    return "" if _TAGS.fullmatch(title) else _extended("", title)


@functools.lru_cache(16384)
def _extended(name: str, key: str) -> str:
    """Add a key's words to a name in snake case, without repeating what one of them already says."""
    words = "_".join(filter(None, _BETWEEN_WORDS.split(unicodedata.normalize("NFKC", key)))).lower()
    if not words or words in _PAYLOAD or f"_{name}".endswith(f"_{words}"):
        return name
    joined = words if not name or words.startswith(f"{name}_") else f"{name}_{words}"
    return PREFIX + joined if joined[0].isdigit() else joined
