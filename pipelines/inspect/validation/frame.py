"""The columns of a capture that one camera sees, which are those that must agree."""

import functools
from collections import defaultdict
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np

from gtpipe.errors import ArgumentError
from gtpipe.perception.labels.camera import Intrinsics
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.links import UNKNOWN, camera_of, mask_of
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.pipelines.inspect.validation.applied_steps import AppliedSteps
from gtpipe.pipelines.inspect.validation.capture import Capture
from gtpipe.pipelines.inspect.validation.findings import Finding
from gtpipe.pipelines.inspect.validation.labels import Boxes3D, Joints, Mask, Objects, Pinhole, Surface, is_in_world
from gtpipe.pipelines.inspect.validation.pixels import channels_last, is_photo, size_of

DISTANCES = kinds.DEPTH, kinds.RANGE, kinds.POSITION
LISTS = kinds.INSTANCES, kinds.BOXES2D, kinds.BOXES3D, kinds.KEYPOINTS, kinds.OCCLUSION
LABELS = *kinds.IDS, *DISTANCES, kinds.NORMAL, *LISTS


class Cameras:
    """A schema's images and labels, by the camera that they belong to."""

    def __init__(self, schema: Schema, applied: AppliedSteps) -> None:
        self._groups: dict[str | None, list[Column]] = defaultdict(list)
        self.notes: list[Finding] = []
        for column in (each for each in schema.values() if each.kind in LABELS or is_photo(each)):
            if applied.set_apart(column):
                self._note(column, "the other columns. A step left it out of date, or computed other values for it.")
                continue
            try:
                camera = camera_of(column, schema.values())
                self._groups[camera.name if camera else None].append(column)
            except ArgumentError as error:
                self._groups[UNKNOWN].append(column)
                self._note(column, f"any camera. {error}")
        self._cameras = {each.name: each for each in schema.of_kind(kinds.CAMERA) if not applied.set_apart(each)}

    def frames(self, capture: Capture) -> list["Frame"]:
        return [
            Frame(capture, self._cameras.get(name or ""), columns, has_one_camera=name != UNKNOWN)
            for name, columns in self._groups.items()
        ]

    def _note(self, column: Column, rest: str) -> None:
        self.notes.append(Finding("not_compared", f"It is not held against {rest}", "note", column.name))


class Frame:
    """One camera's columns that have a value. A tensor of another size than the camera's is left out."""

    def __init__(
        self, capture: Capture, camera: Column | None, columns: Iterable[Column], has_one_camera: bool
    ) -> None:
        self.capture, self.applied = capture, capture.applied
        self.camera_record: dict[str, Any] = (camera and capture.values.get(camera.name)) or {}
        held = [(each, value) for each in columns if (value := capture.values.get(each.name)) is not None]
        sizes = [size_of(column, values) for column, values in held if column.is_tensor]
        stated = self.camera_record.get("width") or 0, self.camera_record.get("height") or 0
        self.size: tuple[int, int] | None = next((each for each in (stated, *sizes) if each and min(each) > 0), None)
        self._held = [(each, value) for each, value in held if not each.is_tensor or self._fits(each, value)]
        has_lens = all(self.camera_record.get(name) is not None for name in Intrinsics._fields)
        is_pinhole = has_lens and self.camera_record["fx"] and self.camera_record["fy"]
        self.camera = Pinhole(camera, self.camera_record) if camera and is_pinhole else None
        tensors = [column.kind for column, _ in self._held if column.is_tensor and not column.derived_from]
        is_single = has_one_camera and len(tensors) == len(set(tensors))
        self.is_one_view = bool(camera or capture.source_capture or is_single)
        """Whether all its tensors are known to show the same. Two images without a camera may be a stereo pair."""
        self._wrong: set[tuple[str | None, int | None]] = set()

    def _fits(self, column: Column, values: Array) -> bool:
        if not self.size or size_of(column, values) != self.size:
            return False
        if column.kind in (kinds.POSITION, kinds.NORMAL):
            return values.shape[2:] == (3,)
        return is_photo(column) or (values.ndim == 2 and (column.kind not in kinds.IDS or values.dtype.kind in "iu"))

    def of_kind(self, *wanted: Kind) -> list[tuple[Column, Any]]:
        return [(column, value) for kind in wanted for column, value in self._held if column.kind == kind]

    def lists(self, *wanted: Kind) -> list[Objects]:
        return [each for kind in wanted for each in self._lists if each.column.kind == kind]

    def mark_checked(self, check: str) -> None:
        self.capture.checked.add(check)

    def mark_wrong(self, column: str | None, instance_id: int | None) -> None:
        """A label that was found wrong is not held against further ones, so that one fault gives few findings."""
        self._wrong.add((column, instance_id))

    def is_wrong(self, column: Column, instance_id: int | None = None) -> bool:
        return (column.name, instance_id) in self._wrong

    def has_finding(self, column: Column) -> bool:
        return any(name == column.name for name, _ in self._wrong)

    def masks_of(self, column: Column) -> list[Mask]:
        """The instance masks that paint a list's objects. Unity's all share their ids, so they need no link."""
        try:
            own = mask_of(column, self.capture.schema.values())
        except ArgumentError:
            return self.instance_masks if self.capture.source_capture else []
        return [each for each in self.instance_masks if each.column is own]

    def share_ids(self, first: Objects, second: Objects) -> bool:
        """Whether an instance id names the same object in both lists."""
        if self.capture.source_capture or (self.is_one_view and len(self.instance_masks) < 2):
            return True
        return bool(set(self.masks_of(first.column)) & set(self.masks_of(second.column)))

    @functools.cached_property
    def _lists(self) -> list[Objects]:
        return [Objects(column, records) for column, records in self.of_kind(*LISTS)]

    @functools.cached_property
    def instance_masks(self) -> list[Mask]:
        return [Mask(column, ids) for column, ids in self.of_kind(kinds.INSTANCE)]

    @functools.cached_property
    def semantic_masks(self) -> list[Mask]:
        return [Mask(column, ids) for column, ids in self.of_kind(kinds.SEMANTIC)]

    @functools.cached_property
    def surfaces(self) -> list[Surface]:
        found = self.of_kind(*DISTANCES) if self.is_one_view else ()
        return [Surface(column, values, self.camera) for column, values in found]

    @functools.cached_property
    def photos(self) -> list[tuple[Column, Array]]:
        return [(column, channels_last(column, values)) for column, values in self._held if is_photo(column)]

    @functools.cached_property
    def boxes3d(self) -> list[Boxes3D]:
        lists = (each for each in self.lists(kinds.BOXES3D) if not is_in_world(each.column.axes))
        return [Boxes3D(each, self.camera) for each in lists] if self.camera else []

    @functools.cached_property
    def joints(self) -> dict[str, dict[int, Joints]]:
        """By column and instance id."""
        return {
            each.column.name: dict(zip(each.ids, map(Joints, each.records), strict=True))
            for each in self.lists(kinds.KEYPOINTS)
        }

    def partners(self, objects: Objects, *wanted: Kind) -> Iterator[Objects]:
        """The other lists of these kinds that describe the same objects."""
        return (each for each in self.lists(*wanted) if each is not objects and self.share_ids(objects, each))

    def may_have_children(self, boxes: Objects, instance_id: int) -> bool:
        """Whether its 2D box may take in other objects."""
        if self.capture.children is None:
            return not boxes.column.tight
        return bool(self.capture.descendants(instance_id))

    @functools.cached_property
    def grain(self) -> float:
        """The width of a rendered pixel, which is more than 1 after a step has enlarged the frame."""
        masks = [*self.instance_masks, *self.semantic_masks] if self.applied.is_scaled else []
        gaps = []
        for mask in masks[:1]:
            width = mask.ids.shape[1]
            for lines in (mask.boundaries[0] % width, mask.boundaries[1] // width):
                gaps += [np.diff(distinct).min() + 1] if len(distinct := np.unique(lines)) > 1 else []
        return float(max(gaps, default=1))
