"""Reading the list of classes that `--classes` and `classes=` give."""

import os
import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

from gtpipe.errors import ArgumentError, ArgumentTypeError, MissingPathError
from gtpipe.perception.io.locations import as_location, is_file
from gtpipe.perception.io.source_files import Damage, read_json, storage_errors
from gtpipe.perception.io.text_files import parse_yaml, read_text
from gtpipe.perception.labels.classes import MAX_CLASS_NUMBER, PLACEHOLDER
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.schema import LabelTable

ClassesLike = str | os.PathLike[str] | Sequence[str]
"""Names in order, "a,b,c", or the path of a text file, a data.yaml, a COCO file or an earlier export."""

_SUMMARY, _YOLO_SETTINGS = "export.json", "data.yaml"
_YAML = ".yaml", ".yml"
_LOOKS_LIKE_A_PATH = re.compile(r"^[^,]*[/\\][^,]*$|\.(txt|names|csv|ya?ml|json)$", re.IGNORECASE)
_CHOICES = "Give names, a text file with one on each line, a data.yaml, a COCO file or an earlier export."


class ClassList(NamedTuple):
    """The label id of each class, and how those ids become a format's numbers."""

    ids: Mapping[str, int]
    label_table: LabelTable = LabelTable.PINNED


def read_classes(classes: ClassesLike) -> ClassList:
    """The classes that a user listed, or that a file lists. Raises a UsageError that names the file and the cause."""
    place = "'classes'"
    try:
        if isinstance(classes, os.PathLike) or (isinstance(classes, str) and _is_path(classes)):
            path = as_location(classes, "classes")
            with storage_errors(path):
                path = _file_at(path)
                place = str(path)
                return _from_file(path)
        if isinstance(classes, str):
            return _in_order(classes.rstrip(", ").split(","))
        # A set has no order, and a dict could count from 0 or from 1.
        if not isinstance(classes, Iterable) or isinstance(classes, Mapping | set | frozenset | bytes):
            raise ArgumentTypeError(f"'classes' must be a list of names or a path, not {classes!r:.80}.")
        return _in_order(classes)
    except Damage as damage:
        raise ArgumentError(f"{place}: {damage}. {_CHOICES}") from None


def _is_path(text: str) -> bool:
    # Unlike Path.exists, this takes a list of names that is too long to be a file's.
    return os.path.exists(text) or bool(_LOOKS_LIKE_A_PATH.search(text.strip()))  # noqa: PTH110


def _file_at(path: Location) -> Location:
    if is_file(path):
        return path
    if not path.is_dir():
        raise MissingPathError(f"The file of classes {path} does not exist.")
    for name in (_SUMMARY, _YOLO_SETTINGS):
        if is_file(path / name):
            return path / name
    raise ArgumentError(
        f"The folder {path} has no {_SUMMARY} or {_YOLO_SETTINGS} to take classes from. {_CHOICES} "
        "If this is the name of the only class, put a comma after it."
    )


def _from_file(path: Location) -> ClassList:
    if path.suffix.casefold() == ".json":
        return _from_json(read_json(path))
    text = read_text(path)
    if path.suffix.casefold() in _YAML:
        return _from_yaml(text)
    lines = [line for line in text.splitlines() if line.strip() and not line.startswith("#")]
    return _in_order(lines[0].rstrip(", ").split(",") if len(lines) == 1 else lines)


def _from_yaml(text: str) -> ClassList:
    settings = parse_yaml(text)
    names = settings.get("names") if isinstance(settings, dict) else settings
    if isinstance(names, list):
        return _in_order(names)
    if not isinstance(names, dict):
        raise Damage("it has no 'names' that lists or numbers the classes")
    return _numbered([(name, number) for number, name in names.items()], counts_from_0=True)


def _from_json(content: Any) -> ClassList:
    """The classes of a JSON list of names, a COCO file or an export's summary."""
    if isinstance(content, list):
        return _in_order(content)
    entries = content.get("categories", content.get("classes")) if isinstance(content, dict) else None
    if not isinstance(entries, list) or not all(isinstance(entry, dict) for entry in entries):
        raise Damage("it lists neither 'categories' nor 'classes' with their ids and names")
    if not all(isinstance(entry.get("name"), str) for entry in entries):
        raise Damage("one of its classes has no 'name'")
    # A summary repeats a class that has several label ids.
    pairs = list(dict.fromkeys((entry["name"], str(entry.get("id"))) for entry in entries))
    if content.get("format") == "kitti":  # its classes go by name
        return _in_order(name for name, _ in pairs)
    return _numbered(pairs, counts_from_0=str(content.get("format")).startswith("yolo"))


def _numbered(pairs: Iterable[tuple[Any, str]], *, counts_from_0: bool) -> ClassList:
    """The classes from pairs of a name and a number in a string."""
    ids = []
    for name, number in pairs:
        if not (match := re.fullmatch(r"([0-9]{1,9})(\.0)?", number.strip())):
            raise Damage(f"a class has the number {number:.40}, which is not an integer from 0 to 999,999,999")
        ids.append((name, int(match[1]) + counts_from_0))
    return _checked(ids)


def _in_order(names: Iterable[Any]) -> ClassList:
    return _checked([(name, number) for number, name in enumerate(names, 1)])


def _checked(pairs: Sequence[tuple[Any, int]]) -> ClassList:
    """The classes from pairs of a name and a label id, if they are distinct. Placeholders are left out."""
    if len(pairs) > MAX_CLASS_NUMBER:
        raise Damage(f"it has {len(pairs):,} classes, and the limit is {MAX_CLASS_NUMBER:,}")
    for position, (name, _) in enumerate(pairs, 1):
        if not isinstance(name, str) or not name.strip():
            raise Damage(f"the name of class {position} in the list is empty or is not a string")
    named = [(str(name).strip(), number) for name, number in pairs if not PLACEHOLDER.fullmatch(name)]
    if not named:
        raise Damage("it names no class")
    for what, values in zip(("name", "number"), zip(*named, strict=True), strict=True):
        [(value, count)] = Counter(values).most_common(1)
        if count > 1:
            raise Damage(f"{count} classes have the {what} {value!r:.80}")
    ids = dict(sorted(named, key=lambda pair: pair[1]))
    # Categories that count from 0 cannot be ids that count from 1.
    return ClassList(ids, LabelTable.EXACT if 0 in ids.values() else LabelTable.PINNED)
