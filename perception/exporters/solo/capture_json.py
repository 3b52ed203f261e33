"""One row as SOLO's records and files again: the inverse of `rows` and `leftovers`."""

import posixpath
from collections import Counter
from collections.abc import Mapping
from typing import Any

import numpy as np

from gtpipe.errors import DataError
from gtpipe.perception.codecs.colors import IGNORED, spare_colors
from gtpipe.perception.codecs.encoders import encode_png
from gtpipe.perception.exporters.common.exporter import is_safe_path, name_part
from gtpipe.perception.exporters.solo import pixels
from gtpipe.perception.exporters.solo.file_names import folded, marked
from gtpipe.perception.exporters.solo.object_json import as_solo, object_info
from gtpipe.perception.exporters.solo.origins import Origins
from gtpipe.perception.io.json_fields import JsonObject
from gtpipe.perception.labels import camera as optics
from gtpipe.perception.labels.id_maps import regions
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.perception.readers.solo import definitions, record_types, side_files
from gtpipe.perception.readers.solo.columns import ALPHA, CAMERA, EXTRAS, FILES, HIERARCHY, METRICS, RGB
from gtpipe.perception.readers.solo.custom_images import is_custom_name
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
    """After `__init__`, `part` is this row's share of its frame, and `files` its images and other files."""

    def __init__(self, row: Mapping[str, Any], origins: Origins) -> None:
        self._row, self._origins, self._is_verbatim = row, origins, origins.is_verbatim
        self._origin = origins.runs[row["run"]]
        self._sequence = origins.sequence_number(row["run"], row["sequence"])
        self._archive = {} if (cell := self._role(FILES)) is None else side_files.unpacked(np.asarray(cell))
        self._filled: set[str] = set()
        self._defined: list[tuple[str, Any, Any, str | None]] = []
        self._lost: Counter[str] = Counter()
        self.files: dict[str, bytes] = {}

        extras, metrics = self._role(EXTRAS), self._role(METRICS)
        extras = extras if type(extras) is dict and "@capture" in extras else {"@capture": {}}
        order = extras.get("@order", {})
        capture = self._capture(extras["@capture"])
        metrics = [self._metric(rest) for rest in metrics] if type(metrics) is list else []
        places = order.get("metrics") if len(order.get("metrics", ())) == len(metrics) else [None] * len(metrics)
        placed = [(place, metric) for place, metric in zip(places or (), metrics, strict=True) if metric]
        annotations, new_metrics = self._new_records([*capture.get("annotations", ()), *filter(None, metrics)])
        if annotations or not self._is_verbatim:
            capture["annotations"] = [*capture.get("annotations", ()), *annotations]
        if not self._is_verbatim:
            self._state_hierarchy([*filter(None, metrics), *new_metrics])
        frame = self._frame(extras)
        self.part = {
            "key": [self._sequence, row["step"]],
            "frame": frame,
            "capture": [order.get("capture"), capture],
            "metrics": [*placed, *((None, metric) for metric in new_metrics)],
            "sensors": self._with_files(extras.get("@sensors", []), row["sequence"], row["step"]),
            "frames": self._other_frames(extras.get("@frames", ()), frame),
            "defined": self._defined,
            "lost": +self._lost,
        }

    def _role(self, role: str) -> Any:
        return self._row[self._origins.roles[role]] if role in self._origins.roles else None

    def _frame(self, extras: JsonObject) -> JsonObject:
        frame = restored(extras, {"sequence": self._sequence, "step": self._row["step"]})
        if not self._is_verbatim:
            frame |= {"sequence": self._sequence, "step": self._row["step"]}
        if self._origins.is_renumbered:
            earlier = {"origin": frame["origin"]} if "origin" in frame else {}
            frame["origin"] = {key: self._row[key] for key in ("run", "sequence")} | earlier
        return frame

    def _other_frames(self, others: list[JsonObject], own: JsonObject) -> list[Any]:
        frames = []
        for other in others:
            sequence, step, data = other["sequence"], other["step"], other["data"]
            number = self._origins.sequence_number(self._row["run"], sequence)
            self._with_files(data.get("captures") or [], sequence, step)
            for metric in data.get("metrics") or ():
                self._place_custom_file(metric, sequence, step)
            if number is None:
                own.setdefault("framesWithoutCamera", []).append(data)
            else:
                frames.append([number, step, data if self._is_verbatim else data | {"sequence": number, "step": step}])
        return frames

    def _capture(self, rest: JsonObject) -> JsonObject:
        sensor, camera, rgb = self._row["sensor"], self._role(CAMERA), self._role(RGB)
        if (
            camera is None
            or None in (camera["position"], camera["rotation"])
            or camera["projection"] not in optics.UNITY_NAMES
        ):
            raise DataError("SOLO needs its camera's pose and projection, and it has none. Leave that capture out.")
        implied = self._boilerplate(definitions.SENSORS, sensor) | {
            "projection": optics.UNITY_NAMES[camera["projection"]]
        }
        size = None if camera["width"] is None else [float(camera["width"]), float(camera["height"])]
        capture = {"id": sensor} | restored(rest, implied)
        capture |= {"position": camera["position"], "rotation": camera["rotation"], "dimension": size}
        capture["matrix"] = _matrix(camera, rest.get("matrix"))
        if not self._is_verbatim:
            usual = {"@type": record_types.CAMERA_TYPE, "description": "", "filename": None, "imageFormat": "Png"}
            capture = usual | _STILL | {"projection": implied["projection"]} | capture
        if rgb is not None:
            if list(rgb.shape[1::-1]) != size:
                raise DataError(f"Its picture has the shape {rgb.shape}, but its camera the size {size}. Move both.")
            alpha = self._role(ALPHA)
            content = pixels.image_file(np.asarray(rgb), None if alpha is None else np.asarray(alpha))
            self._place_image(capture, content, "png", None)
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
        [record] = self._with_files([restored(rest, implied)], self._row["sequence"], self._row["step"])
        return self._define(definitions.ANNOTATIONS, record, None)

    def _custom_image(self, record: JsonObject, column: str) -> JsonObject:
        """If a pipeline has dropped the column, the record names no file, and keeps its other fields."""
        image = self._row[column] if column in self._origins.custom_images else None
        stated, record["filename"] = record.get("filename"), None
        self._with_files([record], self._row["sequence"], self._row["step"])
        if image is not None:
            record["filename"] = stated
            self._place_image(record, encode_png(np.asarray(image)), "png", record["id"])
            if "dimension" in record and not self._is_verbatim:
                record["dimension"] = [float(image.shape[1]), float(image.shape[0])]
        return self._define(definitions.ANNOTATIONS, record, None)

    def _state_hierarchy(self, metrics: list[JsonObject]) -> None:
        """SOLO has parents and children in the object info."""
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
        self._place_custom_file(record, self._row["sequence"], self._row["step"])
        if type(record.get("values")) is list and record.get("sensorId") == self._row["sensor"]:
            if record.get("@type") == NAMESPACE + record_types.OBJECT_INFO.name:
                record["values"] = object_info(record["values"], self._all_objects(kinds.INSTANCES))
            elif record.get("@type") == NAMESPACE + record_types.OBJECT_COUNT.name and self._origins.was_processed:
                self._recount(record)
        return self._define(definitions.METRICS, record, None)

    def _all_objects(self, kind: kinds.Kind) -> list[Any]:
        return [each for column in self._origins.schema.of_kind(kind) for each in self._row[column.name] or ()]

    def _recount(self, record: JsonObject) -> None:
        """Steps may have removed objects and renamed labels, so the counts are those of the first list there is."""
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
        for column in sorted(self._origins.labelers.values(), key=lambda column: not column.is_tensor):
            objects = self._row[column.name]
            # A mask's list has no place for pixel counts.
            needs_info = (
                column.kind == kinds.INSTANCES and not has_info and any(o["visible_pixels"] for o in objects or ())
            )
            if needs_info or (column.name not in self._filled and objects is not None):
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
        """None if a pipeline has dropped the column, or if nothing is known of its objects."""
        if (column := self._origins.labelers.get(rest["@column"])) is None:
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
        self._lost[f"objects of '{name}' were left out, since SOLO needs values that are null for them"] += len(
            objects
        ) - len(listed)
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
            self._place_image(record, pixels.float_file(values, column.kind, is_early), "exr", record["id"])
        else:
            if (values == IGNORED).any():
                self._lost[
                    f"masks of '{column.name}' have pixels to be ignored, which SOLO can only paint as background"
                ] += 1
            self._place_image(record, pixels.mask_file(values, colors), "png", record["id"])

    def _mask_objects(self, mask: Column, ids: Array | None) -> list[JsonObject]:
        """The mask's own list; or else its ids, with the labels of their boxes. Each gets a colour if it has none."""
        objects = self._row[mask.objects] if mask.objects in self._origins.labelers and mask.objects else None
        if objects is not None:
            self._filled.add(str(mask.objects))
        else:
            boxes = {box["instance_id"]: box for box in self._all_objects(kinds.BOXES2D)}
            shown = [] if ids is None else [id_ for id_ in regions(ids).ids.tolist() if id_ > 0]
            objects = [{"instance_id": id_, "label_id": None, "label": None} | boxes.get(id_, {}) for id_ in shown]
        spares = spare_colors({tuple(each["color"]) for each in objects if each.get("color")})
        return [each | {"color": each.get("color") or list(next(spares))} for each in objects]

    def _fill_classes(self, record: JsonObject, column: Column, ids: Array | None) -> dict[int, list[int]]:
        """Gives each class id's colour in this frame."""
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

    def _place_image(self, record: JsonObject, content: bytes, suffix: str, record_id: str | None) -> None:
        stated = record.get("filename") or ""
        if not stated.casefold().endswith(f".{suffix}"):
            stated, record["imageFormat"] = "", suffix.title()
        own = ".".join(name_part(part) for part in (self._row["sensor"], record_id) if part is not None)
        record["filename"] = self._place(
            stated, f"{own}.{suffix}", content, self._sequence, self._row["step"], is_own=True
        )

    def _with_files(self, records: list[JsonObject], sequence: int, step: int) -> list[JsonObject]:
        for each in side_files.naming_files(records):
            self._place_custom_file(each, sequence, step, is_own=True)
        return records

    def _place_custom_file(self, record: JsonObject, sequence: int, step: int, is_own: bool = False) -> None:
        stated = record.get("filename")
        if type(stated) is str and (member := side_files.member_name(sequence, stated)) in self._archive:
            number = self._origins.sequence_number(self._row["run"], sequence)
            stem, suffix = posixpath.splitext(member)
            own = name_part(stem) + (suffix if suffix[1:].isalnum() and len(suffix) < 16 else "")
            record["filename"] = self._place(
                stated, own, self._archive[member], self._sequence if number is None else number, step, is_own
            )

    def _place(self, stated: str, own: str, content: bytes, sequence: int | None, step: int, is_own: bool) -> str:
        """The source's name if that is safe and sure to be this frame's alone, or else one as Unity makes them.

        `is_own` is false for a file that the frame's other rows may write too, under the same name.
        """
        name, prefix = stated.replace("\\", "/"), f"step{step}."
        is_fit = is_safe_path(name) and not name.casefold().endswith("frame_data.json")
        is_free = self.files.get(f"sequence.{sequence}/{name}", content) == content
        if not (is_fit and is_free and (self._is_verbatim or name.startswith(prefix))):
            name = prefix + own
        if is_own and self._row["sensor"] in self._origins.twin_sensors:
            name = marked(name, self._row["sensor"])
        path = f"sequence.{sequence}/{name}"
        if any(other != path and folded(other) == folded(path) for other in self.files):
            name = marked(name, name)
        self.files[f"sequence.{sequence}/{name}"] = content
        return name

    def _boilerplate(self, file: str, record_id: Any) -> JsonObject:
        return self._origin.definitions.boilerplate(file, record_id)

    def _define(self, file: str, record: JsonObject, column: str | None) -> JsonObject:
        self._defined.append((file, record.get("id"), record.get("@type"), column))
        return record


def _matrix(camera: JsonObject, stated: list[Any] | None) -> list[Any]:
    """The source's own numbers, unless a step has changed the intrinsics."""
    own, projection = optics.Intrinsics(*(camera[name] for name in optics.Intrinsics._fields)), camera["projection"]
    width, height = camera["width"], camera["height"]
    if not (width and height) or any(each is None or each != each for each in own):
        if stated is None and projection != optics.FISHEYE:
            raise DataError("SOLO needs its camera's intrinsics, and they are not known. Name 'extras' in 'keep'.")
        return stated or np.eye(3).reshape(-1).tolist()
    if stated and optics.intrinsics(list(map(float, stated)), projection, width, height) == own:
        return stated
    # With no far plane known, it lies at infinity.
    return optics.projection_matrix(
        own, width, height, stated[8] if stated else -float(projection == optics.PERSPECTIVE)
    )
