"""What a detector is given: its image, and targets that hold the objects of a COCO export."""

import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError, DataError, GtpipeWarning
from gtpipe.perception.labels.axes import OPENCV, Axes
from gtpipe.perception.labels.boxes import NO_ID, UNCLASSED, Detections
from gtpipe.perception.labels.classes import own_classes
from gtpipe.perception.labels.column_choice import ColumnChooser
from gtpipe.perception.labels.detections import Detector
from gtpipe.perception.labels.geometry import rotation_matrix
from gtpipe.perception.labels.masks import MaskReader
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.labels.poses import with_signs
from gtpipe.perception.labels.skeletons import Joints
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.captures import Key
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.image_values import BYTE_SCALE, NORMALIZED, full_scale, is_colorized
from gtpipe.perception.model.schema import Column, Schema, only
from gtpipe.pipelines.loader.loading import Loading, key_of, lacking, require
from gtpipe.pipelines.plan.plan import Plan

Pick = str | Sequence[str]

_OBJECT_LISTS, _STAND_INS = (kinds.BOXES2D, kinds.INSTANCES), (kinds.KEYPOINTS, kinds.SEMANTIC)
_IMAGES = kinds.RGB, kinds.IMAGE


class TargetMaker:
    """Chooses the columns of `schema` that targets come from, and makes the targets of captures.

    With missing="zeros", an object's unknown mask, keypoints or 3D box are zeros. Otherwise they are an error.
    """

    def __init__(
        self,
        loading: Loading,
        schema: Schema,
        masks: bool,
        keypoints: bool,
        first_class: int,
        pick: Pick,
        boxes3d: bool = False,
    ) -> None:
        self.with_masks, self._allows_zeros = masks, loading.missing == "zeros"
        picks = coerce("pick", [pick] if isinstance(pick, str) else pick, Sequence[str])
        # The plan has completed the boxes from the other labels, so only boxes need be read, to check a blank mask.
        checks = loading.plan.sound.intersection(each.name for each in schema.of_kind(kinds.BOXES2D))
        self.chooser = chooser = ColumnChooser(
            schema,
            picks,
            "A detection target",
            as_read=False,
            provenance=loading.provenance,
            is_sound=checks.__contains__,
        )
        stand_ins = [kinds.SEMANTIC] if masks else list(_STAND_INS)
        if loading.plan.offered.of_kind(*_OBJECT_LISTS) and not schema.of_kind(*_OBJECT_LISTS):
            # `columns` has left out the lists of objects. A stand-in would make background of some of those.
            stand_ins = list(filter(chooser.has_pick, stand_ins))
        self._detector = Detector(chooser, coerce("first_class", first_class, int), stand_ins, with_masks=masks)
        self.classes = self._detector.classes.by_number
        used = schema.select(name for name in schema if name in chooser.used)
        self.labelers = next(filter(None, map(used.of_kind, (*_OBJECT_LISTS, *_STAND_INS))))
        """The columns that the objects come from."""
        if chooser.has_pick(kinds.SEMANTIC):
            _require_boxes(loading.plan, schema, self.labelers)
        self.masks = used.of_kind(kinds.INSTANCE, kinds.SEMANTIC)
        if masks and not self.masks:
            raise chooser.lack(f"the instance mask of '{self.labelers[0].name}'")
        self._joints = Joints(column) if keypoints and (column := chooser.one(kinds.KEYPOINTS)) else None
        if keypoints and not (self._joints and self._joints.names):
            raise chooser.lack("keypoints with their template")
        self._boxes3d = chooser.use_all(chooser.together(kinds.BOXES3D)) if boxes3d else []
        if boxes3d and not self._boxes3d:
            raise chooser.lack("3D boxes")

    def required(self) -> list[str]:
        """The columns without which missing="skip" leaves a capture out. Merged runs may each have their own."""
        lacked = set().union(*self.chooser.lacking.values())
        needs_masks = self.with_masks or self.labelers[0].kind == kinds.INSTANCES
        joints = [self._joints.column] if self._joints else []
        groups = self.labelers, self.masks if needs_masks else [], joints, self._boxes3d
        needed = [each for group in groups for each in group if len(group) == 1 or each.name not in lacked]
        # A run without boxes takes its objects from other labels, as it would if it were alone.
        return [each.name for each in needed if each.kind != kinds.BOXES2D or each.name not in lacked]

    def make(
        self, records: pa.Table, reader: MaskReader, size: tuple[int, int] | None
    ) -> tuple[dict[str, Array], Detections]:
        """The fields of all the captures' objects, end to end, and those objects. `size` is (height, width)."""
        found = self._detector.find(records, reader, size)
        if found.unknown:
            raise self._unknown(records, reader, *min(found.unknown.items()))
        if found.left_out[UNCLASSED]:  # old builds of Unity list the objects that match no label
            message = f"Some objects of '{self.labelers[0].name}' have no class, and are in no target."
            warnings.warn(message, GtpipeWarning, stacklevel=2)
        if self.with_masks and not self._allows_zeros:
            self._require_masks(records, found)
        corners = np.empty((len(found), 4), np.float32)
        left, top, right, bottom = corners.T
        x, y, width, height = found.boxes.T
        left[:], top[:], right[:], bottom[:] = x, y, x + width, y + height
        width, height = right - left, bottom - top
        # Detectors refuse a box without area, and rounding may have left one with none.
        if not (has_area := np.minimum(width, height) > 0).all():
            found, corners, width, height = found.take(has_area), corners[has_area], width[has_area], height[has_area]
        fields = {
            "boxes": corners,
            "labels": np.array(found.classes),
            "area": width * height,
            "iscrowd": np.zeros_like(found.ids),
            "instance_ids": found.ids,
        }
        if self._joints:
            name = self._joints.column.name
            people = Objects.of(records[name])
            if not self._allows_zeros:
                require(records, name, ~people.is_null, _leaving_out(name))
            fields["keypoints"] = self._joints.of(people, found.keys, size).astype(np.float32)
        if self._boxes3d:
            fields |= self._poses(records, found)
        return fields, found

    def _poses(self, records: pa.Table, found: Detections) -> dict[str, Array]:
        """Each object's 3D box, as the step `axes` would give it in OpenCV's."""
        poses = np.full((len(found), 5, 3), np.nan, np.float32)
        for column in reversed(self._boxes3d):
            boxes, signs = Objects.of(records[column.name]), Axes.of(column).signs_to(OPENCV)
            places = boxes.find(found.keys)
            centres, sizes, quaternions = (each[places[places >= 0]] for each in boxes.poses)
            rotations = with_signs(rotation_matrix(quaternions), signs)
            poses[places >= 0] = np.hstack([(centres * signs)[:, None], np.abs(sizes)[:, None], rotations])
        is_unknown = ~np.isfinite(poses).all(axis=(1, 2))
        if is_unknown.any() and not self._allows_zeros:
            place, name = int(is_unknown.argmax()), self._boxes3d[0].name
            if len(self._boxes3d) == 1:
                require(records, name, records[name].is_valid(), _leaving_out(name))
            raise DataError(
                f"{key_of(records, int(found.owners[place]))}: object {found.ids[place]} has no whole 3D box in "
                f"'{name}'. Leave its class out with 'filter_objects', or pass missing='zeros' for a box of zeros."
            )
        poses[is_unknown] = 0
        return {"translations": poses[:, 0].copy(), "sizes": poses[:, 1].copy(), "rotations": poses[:, 2:].copy()}

    def _unknown(self, records: pa.Table, reader: MaskReader, row: int, reason: str) -> DataError:
        """The error for a capture whose objects cannot all be known."""
        labeler = self.labelers[0]
        if labeler.kind == kinds.SEMANTIC and reader.has(labeler.name, row):
            remedy = "Take the objects from the boxes, or pass missing='skip' to leave such captures out."
            return DataError(f"{key_of(records, row)}: {reason}. {remedy}")
        if labeler.kind == kinds.BOXES2D and not records[labeler.name][row].is_valid:  # the plan may have nulled them
            reason = f"it has no '{labeler.name}', or they lack an object and no mask shows where that is"
        return DataError(f"{key_of(records, row)}: {reason}. {_leaving_out(labeler.name)}")

    def _require_masks(self, records: pa.Table, found: Detections) -> None:
        """Raise for a capture without a mask, and for an object that the mask's labeler does not know."""
        masks = [found.mask(row) for row in range(len(records))]
        if None in masks:
            raise lacking(key_of(records, masks.index(None)), self.masks[0].name)
        listings = [Objects.of(records[each.name]) for each in self._detector.masks.listings]
        is_unlisted = np.any([~each.is_null[found.owners] for each in listings], axis=0)
        for each in listings:
            is_unlisted &= each.find(found.keys) < 0
        for place in np.flatnonzero(is_unlisted & (found.ids != NO_ID)).tolist():
            row, id_ = int(found.owners[place]), int(found.ids[place])
            if (mask := masks[row]) and id_ not in mask.descendants:  # a parent need have no pixels of its own
                raise DataError(
                    f"{key_of(records, row)}: object {id_} has a box, but is not in '{self.masks[0].name}'. "
                    "Leave its class out with 'filter_objects', or pass missing='zeros' for an empty mask."
                )


def _require_boxes(plan: Plan, schema: Schema, masks: Sequence[Column]) -> None:
    """Raise if `columns` has left out boxes that tell a mask whose labeler failed from one that shows no object."""
    chooser = ColumnChooser(plan.offered, [each.name for each in masks], "", as_read=False)
    for boxes in chooser.beside_image(kinds.BOXES2D):
        if boxes.name in plan.sound and boxes.name not in schema and own_classes(boxes) & own_classes(*masks):
            raise ArgumentError(
                f"Targets from '{masks[0].name}' need '{boxes.name}' too, or a mask that failed to render would pass "
                "for an empty scene. Add it to `columns=`, or leave it out of the pipeline with 'keep'."
            )


def _leaving_out(column: str) -> str:
    return f"Leave such captures out: add a 'filter_frames' step with has = '{column}'."


def input_image(plan: Plan, chooser: ColumnChooser, camera: str | None) -> Column:
    """Choose the picked image, or else the last that steps made of the camera's. Never one that shows labels."""
    known = {new.name: new for change in plan.changes for _, new in change.columns} | dict(plan.offered)
    images = links.up_to_date(plan.offered.of_kind(*_IMAGES))
    lines = [list(_ancestry(each, known)) for each in images if not (each.camera and camera) or each.camera == camera]
    lines = [line for line in lines if all(each.kind in _IMAGES and not is_colorized(each) for each in line)]
    # Another labeler's image is no stand-in for the camera's.
    lines = [line for line in lines if any(map(_is_from_camera, line))] or lines
    lines = [line for line in lines if not _is_side_result(line)] or lines
    inputs = {older.name for line in lines for older in line[1:]}
    images = [line[0] for line in lines if line[0].name not in inputs]
    # Older datasets do not say what a normalized image was made from.
    images = [each for each in images if each.encoding == NORMALIZED] or images
    picked = list(filter(chooser.is_picked, plan.offered.of_kind(*_IMAGES)))
    if not (image := only(picked or images, "Detection takes one image. Choose it with 'pick'.")):
        raise chooser.lack("the camera's image")
    chooser.use(image.name)
    return image


def model_values(image: Column, values: Array, capture: Key) -> Array:
    """The image as float32 (C, H, W) from 0 to 1. A normalized one keeps its values."""
    values = np.atleast_3d(values)
    values = np.array(
        values if image.dims == kinds.CHANNELS_FIRST else values.transpose(2, 0, 1), np.float32, order="C"
    )
    if white := full_scale(image):
        values /= white
        # An op may have brightened a pixel past white. Bytes cannot be.
        return values if image.element_type is ElementType.BYTE and white == BYTE_SCALE else values.clip(0, 1)
    if image.encoding != NORMALIZED and (highest := values.max(initial=0)) > 1:
        raise DataError(
            f"{capture}: '{image.name}' has values up to {highest:g}, and nothing says which value is white. "
            "Set 'full_scale' on the step that makes it, or add a 'normalize' step with that setting."
        )
    return values


def _ancestry(column: Column | None, known: Mapping[str, Column]) -> Iterator[Column]:
    """The column, and those that it was made from."""
    seen = set()
    while column and column.name not in seen:
        yield column
        seen.add(column.name)
        column = known.get(column.derived_from or "")


def _is_side_result(ancestry: list[Column]) -> bool:
    """Whether an image lacks the three colours, as an edge map does, and is not what `normalize` wrote."""
    image, *older = ancestry
    channels = image.shape[image.dims.index(kinds.CHANNEL)] if kinds.CHANNEL in image.dims else 1
    is_from_normalize = image.encoding == NORMALIZED and all(each.encoding != NORMALIZED for each in older)
    return channels not in (3, None) and not is_from_normalize


def _is_from_camera(column: Column) -> bool:
    return column.kind == kinds.RGB or column.encoding == NORMALIZED
