"""One row as SOLO's records and files again: the inverse of what the SOLO reader does."""

import math
from collections import Counter
from typing import Any

import numpy as np

from gtpipe.errors import DataError
from gtpipe.perception.codecs.colors import spare_colors
from gtpipe.perception.codecs.encoders import encode_png
from gtpipe.perception.dataset import Row
from gtpipe.perception.exporters.common.cameras import distortion_error
from gtpipe.perception.exporters.solo.capture_files import CaptureFiles, float_file, image_file, mask_file
from gtpipe.perception.exporters.solo.object_json import as_solo, object_info
from gtpipe.perception.exporters.solo.origins import Origins
from gtpipe.perception.io.json_fields import JsonObject
from gtpipe.perception.labels import camera as optics
from gtpipe.perception.labels.id_maps import regions
from gtpipe.perception.labels.masks import with_one_ignored_id
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Key
from gtpipe.perception.model.column_names import ALPHA, CAMERA, EXTRAS, HIERARCHY, METRICS, RGB, is_custom_name
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import IGNORED
from gtpipe.perception.model.provenance import CONVERTED_KEY
from gtpipe.perception.model.schema import KEYS, Column
from gtpipe.perception.readers.solo import definitions, record_types
from gtpipe.perception.readers.solo.extras import restored
from gtpipe.perception.readers.solo.hierarchy import with_relatives
from gtpipe.perception.readers.solo.record_types import NAMESPACE, STRATEGY, WRITTEN_AS, RecordType

_STILL = {"velocity": [0.0, 0.0, 0.0], "acceleration": [0.0, 0.0, 0.0]}
# What Unity's own readers require of an object, and other sources may lack.
_OBJECT_DEFAULTS: dict[RecordType, JsonObject] = {
    record_types.BOXES3D: _STILL,
    record_types.KEYPOINTS: {"pose": "unset"},
    record_types.INSTANCE_MASK: {"labelId": None, "labelName": None},
}


class CaptureJson:
    """Turns one row into SOLO's records, from its columns and from what `extras` and `metrics` kept of the source."""

    def __init__(self, row: Row, origins: Origins, files: CaptureFiles) -> None:
        self._row, self._origins, self._files, self._is_verbatim = row, origins, files, origins.is_verbatim
        self._origin = origins.runs[row["run"]]
        self._sequence = origins.sequence_number(row["run"], row["sequence"])
        self._source_frame = row["sequence"], row["step"]
        self._filled: set[str] = set()
        self._defined: list[tuple[str, Any, Any, str | None]] = []
        self._lost: Counter[str] = Counter()
        self._labelers = dict(origins.labelers)
        for name, successors in origins.successors.items():
            # SOLO cannot say that a column is out of date, so a reader would take it for current.
            if not successors or any(map(row.has, successors)):
                changed = self._labelers.pop(name).superseded_by
                fate = f"captures lost '{name}', which is out of date since a step changed '{changed}'"
                self._lost[fate] += row.has(name)

    def part(self) -> JsonObject:
        """The row's share of its frame, with the definitions that it uses and what was lost. It adds the files."""
        extras, rests = self._role(EXTRAS), self._role(METRICS)
        if type(extras) is not dict or "@capture" not in extras:
            extras = {"@capture": {}}
            if self._origin.other_format:
                extras[CONVERTED_KEY] = self._origin.other_format
        order = extras.get("@order", {})
        capture = self._capture(extras["@capture"])
        metrics = [self._metric(rest) for rest in rests] if type(rests) is list else []
        places = order.get("metrics", ())
        if len(places) != len(metrics):
            places = [None] * len(metrics)
        placed = [(place, metric) for place, metric in zip(places, metrics, strict=True) if metric]
        annotations, new_metrics = self._new_records([*capture.get("annotations", ()), *filter(None, metrics)])
        if annotations or not self._is_verbatim:
            capture["annotations"] = [*capture.get("annotations", ()), *annotations]
        if not self._is_verbatim:
            self._state_hierarchy([*filter(None, metrics), *new_metrics])
        frame = self._frame(extras)
        return {
            "key": [self._sequence, self._row["step"]],
            "frame": frame,
            "capture": [order.get("capture"), capture],
            "metrics": [*placed, *((None, metric) for metric in new_metrics)],
            "sensors": self._files.add_named_in(extras.get("@sensors", []), *self._source_frame),
            "frames": self._other_frames(extras.get("@frames", ()), frame),
            "defined": self._defined,
            "lost": +self._lost,
        }

    def _role(self, role: str) -> Any:
        return self._origins.value_of(self._row, role)

    def _frame(self, extras: JsonObject) -> JsonObject:
        frame = restored(extras, {"sequence": self._sequence, "step": self._row["step"]})
        if not self._is_verbatim:
            frame |= {"sequence": self._sequence, "step": self._row["step"]}
        if self._origins.is_renumbered:
            earlier = {"origin": frame["origin"]} if "origin" in frame else {}
            frame["origin"] = {key: self._row[key] for key in ("run", "sequence")} | earlier
        return frame

    def _other_frames(self, others: list[JsonObject], own: JsonObject) -> list[Any]:
        """The frames without a camera that this row keeps. Those that get no number go into its `own` frame."""
        frames = []
        for other in others:
            sequence, step, data = other["sequence"], other["step"], other["data"]
            number = self._origins.sequence_number(self._row["run"], sequence)
            self._files.add_named_in(data.get("captures") or [], sequence, step)
            for metric in data.get("metrics") or ():
                self._files.add_custom(metric, sequence, step)
            if number is None:
                own.setdefault("framesWithoutCamera", []).append(data)
            else:
                frames.append([number, step, data if self._is_verbatim else data | {"sequence": number, "step": step}])
        return frames

    def _capture(self, rest: JsonObject) -> JsonObject:
        """The camera's record with its annotations. Here and below, `rest` is what no column holds of a record."""
        sensor, camera, rgb = self._row["sensor"], self._role(CAMERA), self._role(RGB)
        if optics.Camera.of(camera).is_distorted:
            raise distortion_error(Key(*(self._row[name] for name in KEYS)), "SOLO has no place for it")
        has_pose = camera is not None and None not in (camera["position"], camera["rotation"])
        if not has_pose or camera["projection"] not in optics.UNITY_NAMES:
            raise DataError("SOLO needs its camera's pose and projection, and it has none. Leave that capture out.")
        projection = optics.UNITY_NAMES[camera["projection"]]
        implied = self._boilerplate(definitions.SENSORS, sensor) | {"projection": projection}
        size = None if camera["width"] is None else [float(camera["width"]), float(camera["height"])]
        capture = {"id": sensor} | restored(rest, implied)
        capture |= {"position": camera["position"], "rotation": camera["rotation"], "dimension": size}
        capture["matrix"] = _matrix(camera, rest.get("matrix"))
        if not self._is_verbatim:
            usual = {"@type": record_types.CAMERA_TYPE, "description": "", "filename": None, "imageFormat": "Png"}
            capture = usual | _STILL | {"projection": projection} | capture
        if rgb is not None:
            if list(rgb.shape[1::-1]) != size:
                raise DataError(f"Its image has the shape {rgb.shape}, but its camera the size {size}. Move both.")
            self._files.add_image(capture, image_file(rgb, self._role(ALPHA)), "png", None)
        elif RGB not in self._origins.roles and capture.get("filename"):
            capture["filename"] = None
        self._define(definitions.SENSORS, capture, None)
        if rest.get("annotations"):
            capture["annotations"] = list(filter(None, map(self._annotation, rest["annotations"])))
        return capture

    def _annotation(self, rest: JsonObject) -> JsonObject | None:
        implied = self._boilerplate(definitions.ANNOTATIONS, rest.get("id")) | {"sensorId": self._row["sensor"]}
        if is_custom_name(rest.get("@column")):
            return self._custom_image(restored(rest, implied), rest["@column"])
        if "@column" in rest:
            return self._from_column(rest, implied, definitions.ANNOTATIONS)
        [record] = self._files.add_named_in([restored(rest, implied)], *self._source_frame)
        return self._define(definitions.ANNOTATIONS, record, None)

    def _custom_image(self, record: JsonObject, column: str) -> JsonObject:
        """A custom labeler's record. If a pipeline has dropped its image, it names no file and keeps the rest."""
        image = self._row[column] if column in self._origins.custom_images else None
        stated, record["filename"] = record.get("filename"), None
        self._files.add_named_in([record], *self._source_frame)
        if image is not None:
            record["filename"] = stated
            self._files.add_image(record, encode_png(np.asarray(image)), "png", record["id"])
            if "dimension" in record and not self._is_verbatim:
                record["dimension"] = [float(image.shape[1]), float(image.shape[0])]
        return self._define(definitions.ANNOTATIONS, record, None)

    def _state_hierarchy(self, metrics: list[JsonObject]) -> None:
        """Put the parents and children into the object info, where SOLO has them."""
        if (hierarchy := self._role(HIERARCHY)) is None:
            return
        own = NAMESPACE + record_types.OBJECT_INFO.name, self._row["sensor"]
        infos = [each for each in metrics if (each.get("@type"), each.get("sensorId")) == own]
        infos = [each for each in infos if each.get("values") and type(each["values"]) is list]
        for info in infos:
            info["values"] = with_relatives(info["values"], hierarchy)
        if not infos:
            self._lost["parents lost their lists of children, which SOLO keeps in the object info"] += len(hierarchy)

    def _metric(self, rest: JsonObject) -> JsonObject | None:
        implied = self._boilerplate(definitions.METRICS, rest.get("id"))
        if "@column" in rest:
            return self._from_column(rest, implied, definitions.METRICS)
        record = restored(rest, implied)
        self._files.add_custom(record, *self._source_frame)
        if type(record.get("values")) is list and record.get("sensorId") == self._row["sensor"]:
            if record.get("@type") == NAMESPACE + record_types.OBJECT_INFO.name:
                record["values"] = object_info(record["values"], self._all_objects(kinds.INSTANCES))
            elif record.get("@type") == NAMESPACE + record_types.OBJECT_COUNT.name and self._origins.was_processed:
                self._recount(record)
        return self._define(definitions.METRICS, record, None)

    def _all_objects(self, kind: kinds.Kind) -> list[Any]:
        return [each for column in self._origins.schema.of_kind(kind) for each in self._row[column.name] or ()]

    def _recount(self, record: JsonObject) -> None:
        """Count the objects of the first list that there is, since steps may have removed some or renamed labels."""
        for column in self._origins.schema.of_kind(kinds.INSTANCES, kinds.BOXES2D):
            if (objects := self._row[column.name]) is not None:
                counts = Counter(each["label_id"] for each in objects)
                record["values"] = [
                    {"labelId": id_, "labelName": label, "count": counts[id_]} for id_, label in column.labels.items()
                ]
                return

    def _new_records(self, present: list[JsonObject]) -> tuple[list[JsonObject], list[JsonObject]]:
        """Annotations and metrics for the columns that no record of the source fills."""
        ids = {str(record.get("id")) for record in present}
        records: dict[str, list[JsonObject]] = {definitions.ANNOTATIONS: [], definitions.METRICS: []}
        has_info = any(record.get("@type") == NAMESPACE + record_types.OBJECT_INFO.name for record in present)
        # Masks first, since each takes its list of objects along.
        for column in sorted(self._labelers.values(), key=lambda column: not column.is_tensor):
            objects = self._row[column.name]
            # A mask's list has no place for pixel counts.
            has_counts = column.kind == kinds.INSTANCES and any(each["visible_pixels"] for each in objects or ())
            if (has_counts and not has_info) or (column.name not in self._filled and objects is not None):
                record_type, id_ = WRITTEN_AS[column.kind]
                id_ = id_ if column.name == column.kind.name else column.name.removeprefix(f"{column.kind}_")
                while id_ in ids:
                    id_ += "_"
                ids.add(id_)
                is_metric = record_type in (record_types.OBJECT_INFO, record_types.OCCLUSION)
                file = definitions.METRICS if is_metric else definitions.ANNOTATIONS
                implied = {"id": id_, "sensorId": self._row["sensor"]} | ({"annotationId": ""} if is_metric else {})
                records[file] += filter(None, [self._from_column({"@column": column.name}, implied, file)])
        return records[definitions.ANNOTATIONS], records[definitions.METRICS]

    def _from_column(self, rest: JsonObject, implied: JsonObject, file: str) -> JsonObject | None:
        """The record that a column fills. None if the column is left out, or nothing is known of its objects."""
        if (column := self._labelers.get(rest["@column"])) is None:
            return None
        record_type, value = WRITTEN_AS[column.kind][0], self._row[column.name]
        record = restored(rest, implied | dict(record_type.implied))
        if not self._is_verbatim:
            record = {"description": ""} | record | {"@type": NAMESPACE + record_type.name, **record_type.implied}
        if column.name in self._origin.renamed:
            record["id"] = column.name
        self._filled.add(column.name)
        if column.is_tensor:
            self._fill_image(record, rest, column, None if value is None else np.asarray(value))
        else:
            self._fill_objects(record, rest, record_type, column.name, value or ())
            if value is None or (value and not record.get(record_type.list_key)):
                return None  # an empty list would say that there are no objects
        if record_type is record_types.KEYPOINTS and not self._is_verbatim:
            record.setdefault("templateId", column.details.get("template", {}).get("templateId"))
        return self._define(file, record, column.name)

    def _fill_objects(self, record: JsonObject, rest: JsonObject, type_: RecordType, name: str, objects: Any) -> None:
        listed = as_solo(objects, type_.fields, rest.get(type_.list_key) or (), rest.get("@each", {}))
        fate = f"objects of '{name}' were left out, since SOLO needs values that are null for them"
        self._lost[fate] += len(objects) - len(listed)
        if not self._is_verbatim:
            record[type_.list_key] = [_OBJECT_DEFAULTS.get(type_, {}) | each for each in listed]
        elif listed:
            record[type_.list_key] = listed

    def _fill_image(self, record: JsonObject, rest: JsonObject, column: Column, values: Array | None) -> None:
        colors = None
        if column.kind == kinds.INSTANCE:
            objects = self._mask_objects(column, values)
            self._fill_objects(record, rest, record_types.INSTANCE_MASK, column.name, objects)
            colors = {each["instance_id"]: each["color"] for each in objects}
        elif column.kind == kinds.SEMANTIC:
            values = None if values is None else with_one_ignored_id(column, values)
            colors = self._fill_classes(record, column, values)
        if values is None:
            if not self._is_verbatim:
                camera = self._role(CAMERA)
                record["dimension"] = camera["width"] and [float(camera["width"]), float(camera["height"])]
            return
        if not (self._is_verbatim and "dimension" in record):
            record["dimension"] = [float(values.shape[1]), float(values.shape[0])]
        if colors is None:
            is_early = column.kind == kinds.RANGE and STRATEGY not in record
            self._files.add_image(record, float_file(values, column.kind, is_early), "exr", record["id"])
        else:
            fate = f"masks of '{column.name}' have pixels to be ignored, which SOLO can only paint as background"
            self._lost[fate] += bool((values == IGNORED).any())
            self._files.add_image(record, mask_file(values, colors), "png", record["id"])

    def _mask_objects(self, mask: Column, ids: Array | None) -> list[JsonObject]:
        """The mask's own list; or else its ids, with the labels of their boxes. Each gets a colour if it has none."""
        objects = self._row[mask.objects] if mask.objects in self._labelers and mask.objects else None
        if objects is not None:
            self._filled.add(str(mask.objects))
            objects = [*objects, *self._shared_regions(objects, ids)]
        else:
            boxes = {box["instance_id"]: box for box in self._all_objects(kinds.BOXES2D)}
            shown = [] if ids is None else [id_ for id_ in regions(ids).ids.tolist() if id_ > 0]
            objects = [{"instance_id": id_, "label_id": None, "label": None} | boxes.get(id_, {}) for id_ in shown]
        spares = spare_colors({tuple(each["color"]) for each in objects if each.get("color")})
        return [each | {"color": each.get("color") or list(next(spares))} for each in objects]

    def _shared_regions(self, objects: list[JsonObject], ids: Array | None) -> list[JsonObject]:
        """Entries without a class for the pixels that objects share, which are a child of each and in no list."""
        children = {child for each in self._role(HIERARCHY) or () for child in each["children"] or ()}
        unlisted = children - {each["instance_id"] for each in objects}
        painted = regions(ids).ids.tolist() if unlisted and ids is not None else ()
        return [{"instance_id": id_, "label_id": None, "label": None} for id_ in painted if id_ in unlisted and id_ > 0]

    def _fill_classes(self, record: JsonObject, column: Column, ids: Array | None) -> dict[int, list[int]]:
        """List a semantic mask's classes in its record, and return each class id's colour in this frame."""
        palette = dict(column.details.get("palette", {}))
        spares = spare_colors(set(map(tuple, palette.values())))
        for label in column.labels.values():
            if label not in palette:
                palette[label] = list(next(spares))
        listed = [{"pixelValue": palette.get(each["labelName"])} | each for each in record.get("instances") or ()]
        if not self._is_verbatim:
            shown = [] if ids is None else regions(ids).ids.tolist()
            labels = [column.labels.get(id_, str(id_)) for id_ in shown if id_ > 0]
            own = {each["labelName"]: each for each in listed}
            listed = [
                own.get(label, {}) | {"labelName": label, "pixelValue": palette.get(label) or list(next(spares))}
                for label in (dict.fromkeys(labels) if ids is not None else own.keys() & palette.keys())
            ]
        if listed or not self._is_verbatim:
            record["instances"] = listed
        colors = {each["labelName"]: each["pixelValue"] for each in listed}
        unnamed = {int(label): color for label, color in colors.items() if label not in palette and label.isdecimal()}
        return unnamed | {id_: colors[label] for id_, label in column.labels.items() if label in colors}

    def _boilerplate(self, file: str, record_id: Any) -> JsonObject:
        return self._origin.definitions.boilerplate(file, record_id)

    def _define(self, file: str, record: JsonObject, column: str | None) -> JsonObject:
        """Note that a definitions file needs an entry for this record, and return the record."""
        self._defined.append((file, record.get("id"), record.get("@type"), column))
        return record


def _matrix(camera: JsonObject, stated: list[Any] | None) -> list[Any]:
    """The projection matrix: the source's own, unless a step has changed the intrinsics."""
    own = optics.Intrinsics(*(camera[name] for name in optics.Intrinsics._fields))
    width, height, projection = camera["width"], camera["height"], camera["projection"]
    if not (width and height) or any(each is None or math.isnan(each) for each in own):
        if stated is None and projection != optics.FISHEYE:
            raise DataError("SOLO needs its camera's intrinsics, and they are not known. Name 'extras' in 'keep'.")
        return stated or np.eye(3).reshape(-1).tolist()
    if stated and optics.intrinsics(list(map(float, stated)), projection, width, height) == own:
        return stated
    # With no far plane known, it lies at infinity.
    at_infinity = -float(projection == optics.PERSPECTIVE)
    return optics.projection_matrix(own, width, height, stated[8] if stated else at_infinity)
