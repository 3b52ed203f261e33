"""What a check is given: a `Capture` with all its columns, or a `Frame` with those that one camera sees."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gtpipe.errors import ArgumentError, DataError, StorageError
from gtpipe.perception.io.json_fields import JsonObject
from gtpipe.perception.labels.axes import Axes
from gtpipe.perception.labels.camera import Camera, Intrinsics
from gtpipe.perception.labels.objects import Objects, descendants
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.column_names import EXTRAS, METRICS
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.image_values import NORMALIZED, is_colorized
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.links import UNKNOWN, camera_of, mask_of
from gtpipe.perception.model.provenance import CONVERTED_KEY
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.model.values import python_value
from gtpipe.pipelines.inspect.validation.applied_steps import AppliedSteps
from gtpipe.pipelines.inspect.validation.edges import Alignment
from gtpipe.pipelines.inspect.validation.findings import Finding, damage
from gtpipe.pipelines.inspect.validation.labels import Boxes3D, Mask, ObjectList, Surface, channels_last

DISTANCES = kinds.DEPTH, kinds.RANGE, kinds.POSITION
LISTS = kinds.INSTANCES, kinds.BOXES2D, kinds.BOXES3D, kinds.KEYPOINTS, kinds.OCCLUSION
LABELS = *kinds.IDS, *DISTANCES, kinds.NORMAL, *LISTS


class Capture:
    """One row with every tensor decoded, and what was found in it. What is damaged is a finding, and then absent.

    It raises only if not even the row's keys can be read.
    """

    def __init__(self, source: Source, row: int, applied: AppliedSteps) -> None:
        self.schema, self.applied, self.is_stored = source.schema, applied, source.format == "arrow"
        self.findings: list[Finding] = []
        self.checked: set[str] = set()
        """The checks for which it has what they need."""
        self.wrong: set[tuple[str, int | None]] = set()
        """The columns and their objects that were found wrong. Later checks skip them: one fault, few findings."""
        self.alignments: list[Alignment] = []
        """What the checks of edges have measured. It is compared with the neighbouring captures too."""
        try:
            captures = source.read([row], [name for name, each in source.schema.items() if not each.provisional])
        except (DataError, StorageError) as error:
            captures = source.read([row], [])
            self.findings.append(damage(error, row, captures.key(0)))
        self.row, self.key = row, captures.key(0)
        self.values: dict[str, Any] = {}
        for name, records in zip(captures.records.column_names, captures.records.columns, strict=True):
            column = self.schema[name]
            is_list = column.kind in LISTS and not records.null_count
            self.values[name] = Objects.of(records).identified() if is_list else python_value(column, records[0])
        for name, [tensor] in captures.tensors.items():
            try:
                self.values[name] = tensor and tensor.read()
            except (DataError, StorageError) as error:
                finding = damage(error, row, self.key, name)
                if all(each.message != finding.message for each in self.findings):  # rgb and alpha are one file
                    self.findings.append(finding)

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


def is_camera_image(column: Column) -> bool:
    """Whether a column is what the camera saw, as rendered or normalized. Other images may show anything."""
    if set(column.dims) != set(kinds.CHANNELS_FIRST) or is_colorized(column):
        return False
    return column.kind == kinds.RGB or (column.kind == kinds.IMAGE and column.encoding == NORMALIZED)


def size_of(column: Column, values: Array) -> tuple[int, int] | None:
    """The width and height of a tensor, if it lies over the frame."""
    if kinds.WIDTH not in column.dims or kinds.HEIGHT not in column.dims:
        return None
    return values.shape[column.dims.index(kinds.WIDTH)], values.shape[column.dims.index(kinds.HEIGHT)]


def camera_name(column: Column, schema: Schema) -> str | None:
    """The name of a column's camera: None if there is none, and UNKNOWN if nothing says which it is."""
    try:
        return camera.name if (camera := camera_of(column, schema.values())) else None
    except ArgumentError:
        return UNKNOWN


def group_by_camera(schema: Schema, applied: AppliedSteps) -> tuple[dict[str | None, list[Column]], list[Finding]]:
    """Return the images and labels under their camera's name, and a note for each that cannot be compared."""
    groups, notes = defaultdict[str | None, list[Column]](list), {}
    for column in (each for each in schema.values() if each.kind in LABELS or is_camera_image(each)):
        if applied.set_apart(column):
            notes[column.name] = "the other columns. A step left it out of date, or computed other values for it."
            continue
        try:
            camera = camera_of(column, schema.values())
            groups[camera.name if camera else None].append(column)
        except ArgumentError as error:
            groups[UNKNOWN].append(column)
            notes[column.name] = f"any camera. {error}"
    return groups, [Finding("not_compared", f"It is not held against {notes[name]}", "note", name) for name in notes]


class Frame:
    """One camera's columns that have a value. A tensor of another size than the camera's is left out.

    `view` is what `camera_name` gives for the columns.
    """

    def __init__(self, capture: Capture, view: str | None, columns: list[Column]) -> None:
        self.capture, self.applied = capture, capture.applied
        camera = capture.schema[view] if view else None
        camera = None if camera and self.applied.set_apart(camera) else camera
        self.is_unitys = bool(capture.unity_record) and CONVERTED_KEY not in capture.values[EXTRAS]
        self.is_drawn = capture.key.run in self.applied.drawn_runs
        """Whether its labels may have been drawn by hand."""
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
        has_one_of_each = view != UNKNOWN and len(tensors) == len(set(tensors))
        self.is_one_view = bool(camera) or self.is_unitys or has_one_of_each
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

    def _fits(self, column: Column, values: Array) -> bool:
        if not self.has_size or size_of(column, values) != self.size:
            return False
        if column.kind in (kinds.POSITION, kinds.NORMAL):
            return values.shape[2:] == (3,)
        has_right_type = column.kind not in kinds.IDS or values.dtype.kind in "iu"
        return is_camera_image(column) or (values.ndim == 2 and has_right_type)

    def _as_list(self, column: Column, objects: Objects) -> ObjectList:
        is_projected = column.kind == kinds.BOXES3D and self.has_intrinsics and not Axes.of(column).is_world
        return (Boxes3D if is_projected else ObjectList)(column, objects, self.camera)

    def of_kind(self, *wanted: Kind) -> list[tuple[Column, Any]]:
        """The columns of these kinds with their values, in the order of the kinds."""
        return [(column, value) for kind in wanted for column, value in self._held if column.kind.name == kind.name]

    def lists(self, *wanted: Kind) -> list[ObjectList]:
        """The object lists of these kinds, in the order of the kinds."""
        return [each for kind in wanted for each in self._lists if each.column.kind.name == kind.name]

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

    def extent(self, mask: Mask, instance_id: int) -> Array | None:
        """The edges of an object's pixels, with those that it shares: its children that are no objects of a class."""
        if self.is_unitys or not self.children(instance_id):
            return mask.extents.get(instance_id)
        named = [each.names for each in self._lists]
        shared = (child for child in self.children(instance_id) if not any(child in names for names in named))
        parts = [mask.extents[each] for each in (instance_id, *shared) if each in mask.extents]
        return np.concatenate([np.min(parts, axis=0)[:2], np.max(parts, axis=0)[2:]]) if parts else None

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
        # What is erased or pasted has edges of its own, between those of the rendered pixels.
        typical = np.median if self.applied.adds_edges else np.min
        gaps = [float(typical(np.diff(each))) + 1 for each in lines if len(each) > 1]
        # The crop of a tiny object may show too few edges to tell, with one rendered pixel filling most of it.
        return max(gaps, default=float(max(self.size)) if self.applied.has_row_per_object else 1.0)
