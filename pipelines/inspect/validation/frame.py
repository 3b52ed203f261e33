"""What a check is given: a `Capture` with all its columns, or a `Frame` with those that one camera sees."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gtpipe.errors import ArgumentError, DataError, GtpipeError, StorageError
from gtpipe.perception.io.buckets.bucket import BucketError
from gtpipe.perception.io.json_fields import JsonObject
from gtpipe.perception.labels.axes import Axes
from gtpipe.perception.labels.camera import Camera, Intrinsics
from gtpipe.perception.labels.objects import Objects, descendants
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.column_names import EXTRAS, METRICS
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.links import UNKNOWN, camera_of, mask_of
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.model.values import python_value
from gtpipe.pipelines.inspect.validation.applied_steps import AppliedSteps
from gtpipe.pipelines.inspect.validation.edges import Alignment
from gtpipe.pipelines.inspect.validation.findings import Finding
from gtpipe.pipelines.inspect.validation.labels import (
    Boxes3D,
    Mask,
    ObjectList,
    Surface,
    channels_last,
    is_camera_image,
    size_of,
)

DISTANCES = kinds.DEPTH, kinds.RANGE, kinds.POSITION
LISTS = kinds.INSTANCES, kinds.BOXES2D, kinds.BOXES3D, kinds.KEYPOINTS, kinds.OCCLUSION
LABELS = *kinds.IDS, *DISTANCES, kinds.NORMAL, *LISTS


class Capture:
    """One row with every tensor decoded. A damaged tensor is noted in `unreadable`, and then treated as absent."""

    def __init__(self, source: Source, row: int, applied: AppliedSteps) -> None:
        self.schema, self.applied, self.is_stored = source.schema, applied, source.format == "arrow"
        captures = source.read([row], [name for name, each in source.schema.items() if not each.provisional])
        self.values: dict[str, Any] = {}
        for name, records in zip(captures.records.column_names, captures.records.columns, strict=True):
            is_list = self.schema[name].kind in LISTS and not records.null_count
            value = Objects.of(records).identified() if is_list else python_value(self.schema[name], records[0])
            self.values[name] = value
        self.unreadable: dict[str, GtpipeError] = {}
        for name, [tensor] in captures.tensors.items():
            try:
                self.values[name] = tensor and tensor.read()
            except BucketError:
                raise
            except (DataError, StorageError) as error:
                if str(error) not in map(str, self.unreadable.values()):  # rgb and alpha are one file
                    self.unreadable[name] = error
        self.wrong: set[tuple[str, int | None]] = {(name, None) for name in self.unreadable}
        """The columns and their objects that were found wrong. Later checks skip them: one fault, few findings."""

    def held(self, columns: Iterable[Column]) -> list[tuple[Column, Any]]:
        """Those of the columns that have a value here, each with its value."""
        return [(each, self.values[each.name]) for each in columns if self.values.get(each.name) is not None]

    @functools.cached_property
    def unity_record(self) -> JsonObject:
        """What is left of Unity's record of the capture. Empty for other data."""
        extras = self.values.get(EXTRAS)
        capture = extras.get("@capture") if type(extras) is dict else None
        return capture if type(capture) is dict else {}

    @functools.cached_property
    def metric_values(self) -> list[JsonObject]:
        """The records of all of Unity's metrics."""
        return [each for metric in records_in(self.values.get(METRICS)) for each in records_in(metric.get("values"))]

    @functools.cached_property
    def descendants(self) -> dict[int, list[int]]:
        """The ids of each parent's descendants. Empty if nothing tells which objects have children."""
        children: dict[int, list[int]] = defaultdict(list)
        for _, parents in self.held(self.schema.of_kind(kinds.HIERARCHY)):
            for parent in filter(None, parents):
                children[parent["instance_id"]] += parent["children"] or ()
        # A dataset that was written without the column has the same in its metrics.
        for info in self.metric_values:
            if type(id_ := info.get("instanceId")) is not int:
                continue
            if type(parent := info.get("parentInstanceId")) is int:
                children[parent].append(id_)
            if type(listed := info.get("childrenInstanceIds")) is list:
                children[id_] += [child for child in listed if type(child) is int]
        return descendants({"instance_id": id_, "children": own} for id_, own in children.items())


def records_in(value: Any) -> list[JsonObject]:
    """The JSON objects in a value that should be a list of them."""
    return [each for each in value if type(each) is dict] if type(value) is list else []


class Cameras:
    """Groups a schema's images and labels by their camera. `notes` names the columns that cannot be compared."""

    def __init__(self, schema: Schema, applied: AppliedSteps) -> None:
        self._groups: dict[str | None, list[Column]] = defaultdict(list)
        self._cameras = {each.name: each for each in schema.of_kind(kinds.CAMERA) if not applied.set_apart(each)}
        self.notes: list[Finding] = []
        for column in (each for each in schema.values() if each.kind in LABELS or is_camera_image(each)):
            if applied.set_apart(column):
                self._note(column, "the other columns. A step left it out of date, or computed other values for it.")
                continue
            try:
                camera = camera_of(column, schema.values())
                self._groups[camera.name if camera else None].append(column)
            except ArgumentError as error:
                self._groups[UNKNOWN].append(column)
                self._note(column, f"any camera. {error}")

    def frames(self, capture: Capture) -> list["Frame"]:
        return [
            Frame(capture, self._cameras.get(name or ""), columns, has_one_camera=name != UNKNOWN)
            for name, columns in self._groups.items()
        ]

    def _note(self, column: Column, rest: str) -> None:
        self.notes.append(Finding("not_compared", f"It is not held against {rest}", "note", column.name))


class Frame:
    """One camera's columns that have a value. A tensor of another size than the camera's is left out."""

    def __init__(self, capture: Capture, camera: Column | None, columns: list[Column], has_one_camera: bool) -> None:
        self.capture, self.applied = capture, capture.applied
        self.is_unitys = bool(capture.unity_record)
        self.is_as_rendered = self.is_unitys and not self.applied.is_processed
        record: JsonObject = (camera and capture.values.get(camera.name)) or {}
        self.camera_record, self.camera = record, Camera.of(record, Axes.of(camera)) if camera else Camera.of(None)
        self.has_intrinsics = None not in map(record.get, Intrinsics._fields) and bool(record["fx"] and record["fy"])

        held = capture.held(columns)
        sizes = [(record.get("width") or 0, record.get("height") or 0), *(size_of(*each) for each in held)]
        self.size: tuple[int, int] = next((size for size in sizes if size and min(size) > 0), (0, 0))
        self.has_size = any(self.size)
        self._held = [(column, value) for column, value in held if not column.is_tensor or self._fits(column, value)]
        tensors = [column.kind for column, _ in self._held if column.is_tensor and not column.derived_from]
        self.is_one_view = bool(camera) or self.is_unitys or (has_one_camera and len(tensors) == len(set(tensors)))
        """Whether all its tensors are known to show the same. Two images without a camera may be a stereo pair."""

        self.images = [(each, channels_last(each, values)) for each, values in self._held if is_camera_image(each)]
        self.instance_masks = [Mask(*each) for each in self.of_kind(kinds.INSTANCE)]
        self.semantic_masks = [Mask(*each) for each in self.of_kind(kinds.SEMANTIC)]
        self.outlined = [*self.instance_masks, *self.semantic_masks][:1]
        """The mask that gives the objects' outlines, if there is one."""
        self.surfaces = [Surface(*each, self.camera) for each in self.of_kind(*DISTANCES) if self.is_one_view]
        self._lists = [self._as_list(*each) for each in self.of_kind(*LISTS)]
        self.boxes3d = [each for each in self._lists if isinstance(each, Boxes3D)]
        """The lists of 3D boxes that can be projected."""
        self._masks: dict[str, list[Mask]] = {}
        self.alignments: list[Alignment] = []
        """What the checks of edges have measured. It is compared with the neighbouring captures too."""

    def _fits(self, column: Column, values: Array) -> bool:
        if not self.has_size or size_of(column, values) != self.size:
            return False
        if column.kind in (kinds.POSITION, kinds.NORMAL):
            return values.shape[2:] == (3,)
        has_right_type = column.kind not in kinds.IDS or values.dtype.kind in "iu"
        return is_camera_image(column) or (values.ndim == 2 and has_right_type)

    def _as_list(self, column: Column, objects: Objects) -> ObjectList:
        if column.kind == kinds.BOXES3D and self.has_intrinsics and not Axes.of(column).is_world:
            return Boxes3D(column, objects, self.camera)
        return ObjectList(column, objects)

    def of_kind(self, *wanted: Kind) -> list[tuple[Column, Any]]:
        """The columns of these kinds with their values, in the order of the kinds."""
        return [(column, value) for kind in wanted for column, value in self._held if column.kind == kind]

    def lists(self, *wanted: Kind) -> list[ObjectList]:
        """The object lists of these kinds, in the order of the kinds."""
        return [each for kind in wanted for each in self._lists if each.column.kind == kind]

    def is_wrong(self, instance_id: int | None, *labels: ObjectList | Mask | Surface) -> bool:
        """Whether an earlier check found this object wrong in any of these; or, for None, one of them as a whole."""
        return any((each.column.name, instance_id) in self.capture.wrong for each in labels)

    def window(self, edges: Array, margin: float) -> tuple[slice, slice]:
        """The rows and columns within `margin` of a box's left, top, right and bottom edge, which must be finite."""
        left, top = np.floor(edges[:2] - margin).clip(0, self.size).astype(int)
        right, bottom = np.ceil(edges[2:] + margin).clip(0, self.size).astype(int)
        return slice(top, bottom), slice(left, right)

    def children(self, instance_id: int) -> list[int]:
        """The object's descendants, as far as they are known."""
        return self.capture.descendants.get(instance_id, [])

    def may_have_children(self, boxes: ObjectList, instance_id: int) -> bool:
        """Whether the object's 2D box may take in other objects."""
        return bool(self.children(instance_id)) if self.capture.descendants else not boxes.column.tight

    def masks_of(self, column: Column) -> list[Mask]:
        """The instance masks that paint a column's objects. Unity's all share their ids, so they need no link."""
        if column.name not in self._masks:
            try:
                own = mask_of(column, self.capture.schema.values())
                self._masks[column.name] = [each for each in self.instance_masks if each.column is own]
            except ArgumentError:
                self._masks[column.name] = self.instance_masks if self.is_unitys else []
        return self._masks[column.name]

    def share_ids(self, first: ObjectList, second: ObjectList) -> bool:
        """Whether an instance id names the same object in both lists."""
        if self.is_unitys or (self.is_one_view and len(self.instance_masks) < 2):
            return True
        return bool(set(self.masks_of(first.column)) & set(self.masks_of(second.column)))

    def partners(self, objects: ObjectList, *wanted: Kind) -> Iterator[ObjectList]:
        """The other lists of these kinds that describe the same objects."""
        return (each for each in self.lists(*wanted) if each is not objects and self.share_ids(objects, each))

    @functools.cached_property
    def pixel_scale(self) -> float:
        """The width of a rendered pixel, which is more than 1 after a step has enlarged the frame."""
        if not (self.outlined and self.applied.is_scaled):
            return 1.0
        lefts, tops = self.outlined[0].boundaries
        lines = np.unique(lefts % self.size[0]), np.unique(tops // self.size[0])
        return float(max((np.diff(each).min() + 1 for each in lines if len(each) > 1), default=1))
