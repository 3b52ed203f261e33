"""Legacy captures and metrics as the records of a SOLO frame. A field that SOLO lacks is kept beside SOLO's."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gtpipe.perception.io.json_fields import TEXT, VECTOR3, JsonObject, Node, choice, vector
from gtpipe.perception.labels import camera as optics
from gtpipe.perception.labels.geometry import quaternion_product
from gtpipe.perception.readers.legacy import record_types
from gtpipe.perception.readers.legacy.definitions import ANNOTATIONS, METRICS, SENSORS, LegacyDefinitions
from gtpipe.perception.readers.legacy.record_types import ID, XYZ, XYZW, LegacyType, translated
from gtpipe.perception.readers.solo.record_types import CAMERA_TYPE, GENERIC_METRIC_TYPE, NAMESPACE

_COLUMNS = vector(3, VECTOR3)
_PROJECTION = choice(optics.PROJECTIONS)
_FRAME_NUMBER = re.compile(r"_([0-9]{1,18})\.\w+\Z")
_IN_FRAME = "sequence_id", "step"
_Label = tuple[int, str | None]


def definition_id(annotation: Node) -> str | None:
    """Return the id of an annotation's definition, or None for one that already has SOLO's shape."""
    if "annotation_definition" in annotation.fields:
        return str(annotation.required("annotation_definition", ID))
    # A custom annotation of 0.10 is a dump of its fields.
    return None if "@type" in annotation.fields else str(annotation.required("id", ID))


def frame_fields(first_capture: Node) -> JsonObject:
    """Return the fields of a SOLO frame that its first legacy capture gives."""
    fields = first_capture.fields
    number = _FRAME_NUMBER.search(first_capture.optional("filename", TEXT) or "")
    found = {
        "frame": number and int(number[1]),
        "timestamp": fields.get("timestamp"),
        "sequenceId": fields["sequence_id"],
    }
    return {key: value for key, value in found.items() if value is not None}


def capture(node: Node, frame: JsonObject, definitions: LegacyDefinitions) -> JsonObject:
    """Return a legacy capture as SOLO's. `frame` is from `frame_fields`."""
    sensor = Node(node.fields.get("sensor"), node.place_of("sensor"))
    sensor_id = sensor.required("sensor_id", ID)
    position, rotation = sensor.required("translation", XYZ), sensor.required("rotation", XYZW)
    if node.fields.get("ego") is not None:
        ego = Node(node.fields["ego"], node.place_of("ego"))
        # The sensor's offset is already in the world's axes.
        position = [own + egos for own, egos in zip(position, ego.required("translation", XYZ), strict=True)]
        rotation = quaternion_product(rotation, ego.required("rotation", XYZW))
    matrix = [entry for column in sensor.required("camera_intrinsic", _COLUMNS) for entry in column]
    projection = sensor.optional("projection", _PROJECTION) or optics.projection_of(matrix)
    annotations = [_annotation(each, sensor_id, definitions) for each in node.objects("annotations").nodes()]
    same_time = ["timestamp"] if node.fields.get("timestamp") == frame.get("timestamp") else []
    return {
        **_rest(node, [*_IN_FRAME, *same_time, "format"]),
        "@type": CAMERA_TYPE,
        "id": sensor_id,
        "description": _description(definitions, SENSORS, sensor_id),
        "captureId": node.fields.get("id"),
        "sensor": _rest(sensor, ["sensor_id", "camera_intrinsic", "projection"]),
        "position": position,
        "rotation": rotation,
        "imageFormat": (node.optional("format", TEXT) or "Png").title(),
        "dimension": None,
        "projection": optics.UNITY_NAMES[projection],
        "matrix": matrix,
        "annotations": annotations,
    }


def metric(node: Node, captures: Sequence[JsonObject], definitions: LegacyDefinitions) -> JsonObject:
    """Return a legacy metric as SOLO's. `captures` are those of its frame, from `capture`."""
    id_, values = node.required("metric_definition", ID), node.fields.get("values")
    known = definitions.types[METRICS].get(id_)
    solo_type = definitions.solo_type(METRICS, id_)
    # In 1.0, object info comes out as empty objects.
    if known and (values == [] or known.fits(values)):
        values = translated(node.objects("values"), known.keys)
    elif known:
        solo_type = GENERIC_METRIC_TYPE
    record = {
        **_rest(node, [*_IN_FRAME, "metric_definition", "annotation_id", "capture_id"]),
        "@type": solo_type,
        "id": id_,
        "sensorId": _sensor_of(node, captures),
        "annotationId": node.fields.get("annotation_id") or "",
        "description": _description(definitions, METRICS, id_),
        "values": values,
    }
    if name := definitions.entries[METRICS].get(id_, {}).get("name"):
        record.setdefault("name", name)
    if not record["sensorId"] and node.fields.get("capture_id") is not None:
        record["captureId"] = node.fields["capture_id"]
    return record


def _sensor_of(metric: Node, captures: Sequence[JsonObject]) -> str:
    wanted = metric.fields.get("capture_id")
    return next((each["id"] for each in captures if wanted is not None and each["captureId"] == wanted), "")


def _annotation(node: Node, sensor_id: str, definitions: LegacyDefinitions) -> JsonObject:
    if (id_ := definition_id(node)) is None:
        return node.fields
    record = {
        "description": _description(definitions, ANNOTATIONS, id_),
        **_rest(node, ["annotation_definition"]),
        "@type": definitions.solo_type(ANNOTATIONS, id_),
        "id": id_,
        "sensorId": sensor_id,
    }
    if node.fields.get("id", id_) != id_:
        record["recordId"] = node.fields["id"]
    if (known := definitions.types[ANNOTATIONS].get(id_)) is None:
        return record
    record.pop("values", None)
    if known.solo.image:
        record |= {"imageFormat": "Png", "dimension": None}
    is_semantic = known is record_types.SEMANTIC_MASK
    objects = definitions.palettes.get(id_, []) if is_semantic else translated(node.objects("values"), known.keys)
    if known is record_types.KEYPOINTS:
        template_id = definitions.templates.get(id_, {}).get("templateId")
        record["templateId"] = objects[0].get("template_guid", template_id) if objects else template_id
        for each in objects:
            if each.get("template_guid") == record["templateId"]:
                each.pop("template_guid", None)
    return record | {known.solo.list_key: objects}


def _description(definitions: LegacyDefinitions, file: str, id_: str) -> Any:
    return definitions.entries[file].get(id_, {}).get("description", "")


def _rest(node: Node, without: Iterable[str]) -> JsonObject:
    fields = dict(node.fields)
    for key in without:
        fields.pop(key, None)
    return fields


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
