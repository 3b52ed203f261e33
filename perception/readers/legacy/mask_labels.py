"""The labels of an instance mask's objects, which the legacy format lists only in other records before 1.0."""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence

from gtpipe.perception.io.json_fields import JsonObject
from gtpipe.perception.readers.legacy import record_types
from gtpipe.perception.readers.legacy.definitions import ANNOTATIONS, METRICS, LegacyDefinitions
from gtpipe.perception.readers.legacy.record_types import LegacyType
from gtpipe.perception.readers.solo.record_types import NAMESPACE

_Label = tuple[int, str | None]


def name_mask_objects(capture: JsonObject, metrics: Sequence[JsonObject], definitions: LegacyDefinitions) -> None:
    """Give each object of a capture's masks the label that its boxes agree on, or else that of its object info."""

    def of_type(file: str, *wanted: LegacyType) -> list[JsonObject]:
        own_metrics = (each for each in metrics if each["sensorId"] == capture["id"])
        types = [NAMESPACE + each.solo.name for each in wanted]
        records = capture["annotations"] if file == ANNOTATIONS else own_metrics
        return [each for each in records if each["@type"] in types and _is_read(each, definitions.types[file])]

    boxes = [
        (box.get("instanceId"), (box["labelId"], box["labelName"]))
        for record in of_type(ANNOTATIONS, record_types.BOXES2D, record_types.BOXES3D)
        for box in record["values"]
        if box["labelName"] is not None
    ]
    for mask in of_type(ANNOTATIONS, record_types.INSTANCE_MASK):
        table = definitions.labels[ANNOTATIONS].get(mask["id"], {})
        info = []
        for record in of_type(METRICS, record_types.OBJECT_INFO):
            names = definitions.labels[METRICS].get(record["id"], table)
            info += [
                (each.get("instanceId"), (each["labelId"], names.get(each["labelId"]))) for each in record["values"]
            ]
        labels = _in_table(info, table) | _in_table(boxes, table)
        for listed in mask["instances"]:
            if "labelId" not in listed and len(found := labels.get(listed.get("instanceId"), set())) == 1:
                [(listed["labelId"], name)] = found
                listed |= {} if name is None else {"labelName": name}


def _is_read(record: JsonObject, types: Mapping[str, LegacyType]) -> bool:
    """Whether a record was translated. One that came in SOLO's shape has fields that nothing has checked yet."""
    return type(record.get("id")) is str and record["id"] in types


def _in_table(objects: Iterable[tuple[int | None, _Label]], table: Mapping[int, str]) -> dict[int | None, set[_Label]]:
    """Return the labels of each instance id. Label ids belong to their labeler, so the name is what is carried over."""
    ids: dict[str | None, int] = {name: id_ for id_, name in table.items()}
    labels: dict[int | None, set[_Label]] = defaultdict(set)
    for instance_id, (label_id, name) in objects:
        if instance_id is not None and (not ids or name in ids):
            labels[instance_id].add((ids.get(name, label_id), name))
    return dict(labels)
