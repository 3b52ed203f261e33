"""What custom labelers and metrics say about single objects, out of the `extras` and `metrics` columns."""

import contextlib
import json
from collections import defaultdict
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError
from gtpipe.perception.io.json_fields import NON_FINITE, JsonObject
from gtpipe.perception.io.limits import MAX_COLUMNS
from gtpipe.perception.io.source_files import printable
from gtpipe.perception.labels.object_table import ObjectList
from gtpipe.perception.model.column_names import EXTRAS, METRICS, is_custom_name

CUSTOM_HOLDERS = EXTRAS, METRICS

_ID_KEYS = "instanceId", "instance_id"
# What Unity's object info repeats of objects that the `instances` column has too, or deliberately lacks.
_REPEATED = "labelId", "color", "visiblePixels"


class _Labeler(NamedTuple):
    id: str
    adds_objects: bool
    """Whether its objects count even if no other list has them, as those of a custom annotation do."""


class _Object(NamedTuple):
    row: int
    instance_id: int
    fields: JsonObject


def custom_lists(captures: pa.Table) -> list[ObjectList]:
    """Return a list of objects for each record id. Cameras with the same labeler share one."""
    found: dict[_Labeler, list[_Object]] = defaultdict(list)
    for holder in CUSTOM_HOLDERS:
        hidden = _ID_KEYS if holder == EXTRAS else (*_ID_KEYS, *_REPEATED)
        for row, text in enumerate(captures[holder].to_pylist() if holder in captures.column_names else ()):
            if text is None or not any(key in text for key in _ID_KEYS):
                continue
            for record in _records(json.loads(text), holder):
                is_custom = holder == EXTRAS and ("@column" not in record or is_custom_name(record["@column"]))
                for instance_id, fields in _objects(record):
                    rest = {key: value for key, value in fields.items() if key not in hidden}
                    if rest or is_custom:
                        found[_Labeler(str(record.get("id")), is_custom)].append(_Object(row, instance_id, rest))
    if sum(len(set().union(*(each.fields for each in objects))) + 1 for objects in found.values()) > MAX_COLUMNS:
        raise DataError(
            f"Custom records give their objects more than {MAX_COLUMNS:,} different fields, too many for a table. "
            f"Open the dataset without the columns '{EXTRAS}' and '{METRICS}'."
        )
    # Unity gives a second camera's labeler the id of the first, with `_0` after it.
    for labeler, objects in list(found.items()):
        stem, _, number = labeler.id.rpartition("_")
        first = found.get(labeler._replace(id=stem))
        if first and number.isdigit() and {each.row for each in first}.isdisjoint(each.row for each in objects):
            first += found.pop(labeler)
    return [_as_list(labeler, objects) for labeler, objects in found.items()]


def _records(value: Any, holder: str) -> list[JsonObject]:
    """Return the annotations in a value of `extras`, or the metrics in one of `metrics`."""
    if holder == EXTRAS:
        capture = value.get("@capture") if type(value) is dict else None
        value = capture.get("annotations") if type(capture) is dict else None
    return [record for record in value if type(record) is dict] if type(value) is list else []


def _objects(value: Any) -> Iterator[tuple[int, JsonObject]]:
    """Yield the outermost JSON objects that have an instance id. Unity's metadata writes it as a string."""
    for child in value.values() if type(value) is dict else value:
        if type(child) is dict and (instance_id := _instance_id(child)) is not None:
            yield instance_id, child
        elif type(child) is dict or type(child) is list:
            yield from _objects(child)


def _instance_id(fields: JsonObject) -> int | None:
    value = fields.get(_ID_KEYS[0], fields.get(_ID_KEYS[1]))
    if type(value) is str and value.isdecimal() and len(value) <= 10:
        value = int(value)
    return value if type(value) is int and 0 <= value < 2**31 else None


def _as_list(labeler: _Labeler, objects: list[_Object]) -> ObjectList:
    name, adds_objects = labeler
    rows, ids, rests = zip(*objects, strict=True)
    keys = list(dict.fromkeys(key for rest in rests for key in rest))
    fields = [pa.array(ids, pa.int32()), *(_field([rest.get(key) for rest in rests]) for key in keys)]
    records = pa.StructArray.from_arrays(fields, ["instance_id", *map(printable, keys)])
    return ObjectList(printable(name), np.array(rows, np.int64), pa.chunked_array([records]), None, adds_objects)


def _field(values: list[Any]) -> pa.Array:
    """Return a field's values. Numbers, strings and lists of them keep their type, and the rest become JSON."""
    flat = [item for value in values for item in (value if type(value) is list else [value])]
    types = set(map(type, flat)) - {type(None)}
    if types & {int, float} and all(item in NON_FINITE for item in flat if type(item) is str):
        values = list(map(_with_floats, values))
        types.discard(str)
    if types <= {int, float} or types in ({str}, {bool}):
        with contextlib.suppress(pa.ArrowException, OverflowError, ValueError):
            return pa.array(values)
    return pa.array([None if value is None else json.dumps(value) for value in values], pa.string())


def _with_floats(value: Any) -> Any:
    if type(value) is list:
        return list(map(_with_floats, value))
    return float(value) if value in NON_FINITE else value
