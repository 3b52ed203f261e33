"""The values of one capture, for every column but `metrics`, `extras` and `files`."""

from collections.abc import Collection, Container, Mapping
from functools import cached_property
from typing import Any

from gtpipe.perception.codecs import image_tensors
from gtpipe.perception.io.json_fields import NUMBER, QUATERNION, VECTOR3, Node, choice, vector
from gtpipe.perception.io.source_files import Damage
from gtpipe.perception.labels import camera as optics
from gtpipe.perception.model import kinds
from gtpipe.perception.model.column_names import ALPHA, CAMERA, HIERARCHY, RGB, is_custom_name
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.schema import Column
from gtpipe.perception.model.tensor_column import LazyTensor
from gtpipe.perception.readers.solo import custom_images, record_types
from gtpipe.perception.readers.solo.columns import Target
from gtpipe.perception.readers.solo.frames import CameraCapture, Frame, LabelerKey, Record
from gtpipe.perception.readers.solo.runs import CHANGED

_MATRIX = vector(9, NUMBER)
_PROJECTION = choice(optics.PROJECTIONS)


class Row:
    """One camera's capture, and the columns that its records fill. Its methods raise Damage."""

    def __init__(self, frame: Frame, camera: CameraCapture, targets: Mapping[LabelerKey, Target]) -> None:
        if not targets.keys() >= camera.labelers.keys():
            raise Damage(CHANGED)
        self.frame, self.camera = frame, camera
        self.targets = {record: targets[key] for key, record in camera.labelers.items()}
        self._all_targets = targets

    def values(self, wanted: Collection[str]) -> dict[str, Any]:
        """Return lazy tensors, and Python values that Arrow converts for the other columns. Nulls may be left out."""
        found = self._camera_images(wanted)
        if CAMERA in wanted:
            found[CAMERA] = self._camera_record()
        if HIERARCHY in wanted:
            found[HIERARCHY] = self.camera.children
        if any(map(is_custom_name, wanted)):
            found |= self._custom_images(wanted)
        for record, target in self.targets.items():
            if target.objects and target.objects.name in wanted:
                found[target.objects.name] = self._object_records(record, target, target.objects)
            has_image = record.type.image is not None
            if has_image and target.image and target.image.name in wanted:
                found[target.image.name] = self._annotation_image(record, target, target.image)
        return found

    def image_path(self, node: Node) -> Location | None:
        """Return the image that a record names. None if it names none, or that was missing when the run was opened."""
        name = self.frame.side_file(node)
        return self.frame.locate(name) if name and self.frame.has_file(name) else None

    @cached_property
    def custom_columns(self) -> dict[Node, Column]:
        """The column of each custom annotation whose image fills one."""
        columns = {}
        for record_id, annotation in custom_images.images_with_columns(self.frame, self.camera).items():
            target = self._all_targets.get((kinds.MAP.name, record_id))
            if target is None or target.image is None:
                raise Damage(CHANGED)
            columns[annotation] = target.image
        return columns

    @cached_property
    def matrix(self) -> list[float]:
        """The camera's projection matrix."""
        matrix: list[float] = self.camera.node.required("matrix", _MATRIX)
        return matrix

    @cached_property
    def projection(self) -> str:
        """The camera's projection, as stated or else as its matrix shows."""
        return self.camera.node.optional("projection", _PROJECTION) or optics.projection_of(self.matrix)

    @cached_property
    def visible_pixels(self) -> dict[int, int]:
        """Each object's count of pixels, by instance id. Of several metrics that count it, the first is taken."""
        counts: dict[int, int] = {}
        for metric in reversed(self.camera.of_type(record_types.OBJECT_INFO)):
            values = metric.values()
            counts.update(zip(values["instance_id"], values["visible_pixels"], strict=True))
        return counts

    def _camera_images(self, wanted: Container[str]) -> dict[str, Any]:
        if not ((RGB in wanted or ALPHA in wanted) and (path := self.image_path(self.camera.node))):
            return {}
        if (size := self.frame.image_size(self.camera.node)) is None:
            raise Damage(CHANGED)
        if ALPHA not in wanted:
            return {RGB: image_tensors.rgb(path, size)}
        if RGB not in wanted:
            return {ALPHA: image_tensors.alpha(path, size)}
        return dict(zip((RGB, ALPHA), image_tensors.rgb_and_alpha(path, size), strict=True))

    def _custom_images(self, wanted: Container[str]) -> dict[str, Any]:
        size = self.frame.image_size(self.camera.node)
        return {
            column.name: image_tensors.rgba(path, size)
            for annotation, column in self.custom_columns.items()
            if column.name in wanted and size and (path := self.image_path(annotation))
        }

    def _camera_record(self) -> dict[str, Any]:
        node = self.camera.node
        size, matrix = self.frame.image_size(node), self.matrix
        height, width = size or (None, None)
        intrinsics = optics.intrinsics(matrix, self.projection, size[1], size[0]) if size else optics.Intrinsics()
        return {
            "width": width,
            "height": height,
            **intrinsics._asdict(),
            "position": node.required("position", VECTOR3),
            "rotation": node.required("rotation", QUATERNION),
            "projection": self.projection,
        }

    def _object_records(self, record: Record, target: Target, column: Column) -> list[tuple[Any, ...]]:
        values = dict(record.values())
        if "label_id" in values and "label" not in values:
            values["label"] = list(map(target.names.get, values["label_id"]))
        elif record_types.NAME_OR_NULL in record.type.fields and None in values["label"]:
            # An unmatched object's id must not lead to a class that has it here, or gets it in a merge.
            labels = zip(values["label_id"], values["label"], strict=True)
            values["label_id"] = [None if (id_, name) == record_types.UNMATCHED else id_ for id_, name in labels]
        if record.type is record_types.INSTANCE_MASK:
            values["visible_pixels"] = list(map(self.visible_pixels.get, values["instance_id"]))
        return record_types.as_records(values, column.kind.arrow_type)

    def _annotation_image(self, record: Record, target: Target, column: Column) -> LazyTensor | None:
        path = self.image_path(record.node)
        if path is None or (size := self.frame.annotation_size(self.camera, record.node)) is None:
            return None
        if not record.type.fields:
            return image_tensors.floats(path, size, column.kind.channels)
        values = record.values()
        if record.type is record_types.INSTANCE_MASK:
            return image_tensors.mask(path, size, values["color"], values["instance_id"])
        if not target.class_ids.keys() >= set(values["label"]):
            raise Damage(CHANGED)
        return image_tensors.mask(path, size, values["color"], [target.class_ids[name] for name in values["label"]])
