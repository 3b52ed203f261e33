"""The `metrics` and `extras` columns: SOLO's own JSON, less what other columns and the definitions hold.

docs/reference/columns.md describes the result. Fields that gtpipe adds to SOLO's records start with "@". A source's
own field that looks like one of them gets another "@" in front.
"""

import json
import re
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

from gtpipe.perception.io.json_fields import JsonObject, Node, ValueType
from gtpipe.perception.io.source_files import check_depth
from gtpipe.perception.labels import camera as optics
from gtpipe.perception.readers.solo import record_types
from gtpipe.perception.readers.solo.columns import Target
from gtpipe.perception.readers.solo.definitions import ANNOTATIONS, METRICS, SENSORS, Definitions
from gtpipe.perception.readers.solo.frames import Frame, Record, stated_size
from gtpipe.perception.readers.solo.record_types import CLASS_COLOR, LABEL_ID, LABEL_NAME, VISIBLE_PIXELS, Field
from gtpipe.perception.readers.solo.values import Row

_ADDED = frozenset({"@absent", "@capture", "@column", "@each", "@frames", "@order", "@sensors"})
_LOOKS_ADDED = re.compile(f"@*({'|'.join(sorted(_ADDED))})")
_HELD_BY_CAMERA = ("id", "position", "rotation", "dimension")
_encode = json.JSONEncoder(separators=(",", ":"), check_circular=False).encode


def metrics_json(row: Row, definitions: Definitions) -> str:
    """Return the value of `metrics`: the metrics of this camera, and those of no camera."""
    records = {record.node: record for record in row.camera.records}
    metrics = []
    for index in _metric_positions(row):
        node = row.frame.metrics[index]
        rest = _without(node.fields, definitions.boilerplate(METRICS, node.fields.get("id")))
        record = records.get(node)
        if record in row.targets:
            _drop_columns(rest, record, row)
        elif record and record.type is record_types.OBJECT_INFO and record.objects.items:
            rest[record.type.list_key] = _unjoined_info(record, row)
        metrics.append(rest)
    return _as_json(metrics)


def extras_json(row: Row, definitions: Definitions, other_frames: Sequence[Frame]) -> str:
    """Return the value of `extras`. It also keeps `other_frames`, which have no camera, whole."""
    frame = row.frame
    held = ["captures", "metrics"] if frame.metrics else ["captures"]
    extras = _without(frame.node.fields, _position(frame), held)
    extras["@capture"] = _capture(row, definitions)
    if len(frame.captures) > 1:
        extras["@order"] = {"capture": frame.captures.index(row.camera.node), "metrics": _metric_positions(row)}
    if frame.custom_sensors and row.camera.sensor == min(frame.cameras):
        extras["@sensors"] = [sensor.fields for sensor in frame.custom_sensors]
    if other_frames:
        extras["@frames"] = [_position(other) | {"data": other.node.fields} for other in other_frames]
    return _as_json(extras)


def _position(frame: Frame) -> JsonObject:
    return {"sequence": frame.file.sequence, "step": frame.file.step}


def _as_json(value: Any) -> str:
    check_depth(value)
    return _encode(value)


def _without(fields: JsonObject, implied: Mapping[str, Any], held: Container[str] = ()) -> JsonObject:
    """Return a record less the fields that are `held` by a column, and less the values that are as `implied`."""
    rest = {
        f"@{key}" if key[:1] == "@" and _LOOKS_ADDED.fullmatch(key) else key: value
        for key, value in fields.items()
        if key not in held and (key not in implied or implied[key] != value)
    }
    if absent := [key for key in implied if key not in fields]:
        rest["@absent"] = absent
    return rest


def restored(rest: JsonObject, implied: Mapping[str, Any]) -> JsonObject:
    """Undo `_without`, and drop the fields that gtpipe added."""
    absent = rest.get("@absent", ())
    return {
        key[1:] if key[:2] == "@@" and _LOOKS_ADDED.fullmatch(key) else key: value
        for key, value in {**implied, **rest}.items()
        if key not in _ADDED and key not in absent
    }


def _metric_positions(row: Row) -> list[int]:
    others = [sensor for sensor in row.frame.cameras if sensor != row.camera.sensor]
    return [at for at, metric in enumerate(row.frame.metrics) if metric.fields.get("sensorId") not in others]


def _capture(row: Row, definitions: Definitions) -> JsonObject:
    camera = row.camera
    implied = definitions.boilerplate(SENSORS, camera.sensor) | {"projection": optics.UNITY_NAMES[row.projection]}
    rest = _without(camera.node.fields, implied, _HELD_BY_CAMERA)
    if camera.annotations:
        records = {record.node: record for record in camera.records}
        rest["annotations"] = [_annotation(node, records.get(node), row, definitions) for node in camera.annotations]
    return rest


def _annotation(node: Node, record: Record | None, row: Row, definitions: Definitions) -> JsonObject:
    implied = definitions.boilerplate(ANNOTATIONS, node.fields.get("id")) | {"sensorId": row.camera.sensor}
    if record is None:
        column = row.custom_columns.get(node)
        return _without(node.fields, implied) | ({"@column": column.name} if column else {})
    has_image = record.type.image and row.image_path(node)
    is_images_size = has_image and stated_size(node) in (None, row.frame.annotation_size(row.camera, node))
    rest = _without(node.fields, {**implied, **record.type.implied}, ["dimension"] if is_images_size else [])
    _drop_columns(rest, record, row)
    return rest


def _drop_columns(rest: JsonObject, record: Record, row: Row) -> None:
    """Name the column that the record fills, and leave of its objects only what the column lacks."""
    target = row.targets[record]
    column = target.image if record.type.image else target.objects
    assert column is not None
    rest["@column"] = column.name
    items, list_key = record.objects.items, record.type.list_key
    if not items:
        return
    record.values()  # Only checked values may be dropped, or looked into.
    if record.type is record_types.SEMANTIC_MASK:
        rest[list_key] = _listed_classes(items, target)
        return
    constant = {
        key: items[0][key]
        for key in record.type.usually_constant
        if items[0].get(key) is not None and [item.get(key) for item in items].count(items[0][key]) == len(items)
    }
    if constant:
        rest["@each"] = constant
    del rest[list_key]
    if custom := _custom_fields(items, record.type.fields, constant):
        rest[list_key] = custom


def _custom_fields(
    items: list[JsonObject], fields: tuple[Field, ...], constant: Iterable[str] = ()
) -> list[JsonObject]:
    """Return each object's id and undeclared fields; or nothing, if no object has any."""
    known = {field.key for field in fields}.union(constant)
    nested = {
        field.key: [_custom_fields(item.get(field.key) or [], field.holds) for item in items]
        for field in fields
        if not isinstance(field.holds, ValueType)
    }
    # An object has every required key, so one that is no longer than that has no other.
    required = len(known) - sum(field.is_optional or field.key in nested for field in fields)
    is_plain = sum(map(len, items)) == required * len(items) or known.issuperset(set().union(*items))
    if is_plain and not any(map(any, nested.values())):
        return []
    known.remove(fields[0].key)
    objects = [{key: value for key, value in item.items() if key not in known} for item in items]
    for key, lists in nested.items():
        for rest, inner in zip(objects, lists, strict=True):
            if inner:
                rest[key] = inner
    return objects


def _listed_classes(items: list[JsonObject], target: Target) -> list[JsonObject]:
    """Return a semantic mask's list of classes. The mask cannot tell it: some share a colour, early builds list all."""
    assert target.image is not None
    palette = target.image.details["palette"]
    classes = [dict(item) for item in items]
    for listed in classes:
        if listed[CLASS_COLOR.key] == palette.get(listed[LABEL_NAME.key]):
            del listed[CLASS_COLOR.key]
    return classes


def _unjoined_info(metric: Record, row: Row) -> list[JsonObject]:
    """Return RenderedObjectInfo's objects, less what the lists of the instance masks say of them."""
    listed: dict[int, tuple[int, list[int]]] = {}
    for mask in reversed(row.camera.of_type(record_types.INSTANCE_MASK)):
        listed.update(_labels_and_colors(mask))
    objects = list(map(dict.copy, metric.objects.items))
    for (instance_id, label_and_color), rest in zip(_labels_and_colors(metric), objects, strict=True):
        if instance_id in listed and rest[VISIBLE_PIXELS.key] == row.visible_pixels[instance_id]:
            del rest[VISIBLE_PIXELS.key]
        if listed.get(instance_id) == label_and_color:
            del rest[LABEL_ID.key], rest[record_types.INSTANCE_COLOR.key]
    return objects


def _labels_and_colors(record: Record) -> Iterable[tuple[int, tuple[int, list[int]]]]:
    values = record.values()
    return zip(values["instance_id"], zip(values["label_id"], values["color"], strict=True), strict=True)
