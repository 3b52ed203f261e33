"""What a detector is given: its image, and targets that hold the objects of a COCO export."""

import warnings
from collections.abc import Iterator, Mapping, Sequence

import numpy as np
import pyarrow as pa

from gtpipe._arguments import coerce
from gtpipe.errors import DataError, GtpipeWarning
from gtpipe.perception.labels.boxes import NO_ID, UNCLASSED, Detections
from gtpipe.perception.labels.column_choice import ColumnChooser
from gtpipe.perception.labels.detections import Detector
from gtpipe.perception.labels.masks import MaskReader
from gtpipe.perception.labels.objects import Objects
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

    With missing="zeros", an object's unknown mask or keypoints are zeros. Otherwise they are an error.
    """

    def __init__(
        self, loading: Loading, schema: Schema, masks: bool, keypoints: bool, first_class: int, pick: Pick
    ) -> None:
        self.with_masks, self._allows_zeros = masks, loading.missing == "zeros"
        picks = coerce("pick", [pick] if isinstance(pick, str) else pick, Sequence[str])
        # The plan has completed the boxes from the other labels, so no column need be read to check them.
        self.chooser = chooser = ColumnChooser(
            schema, picks, "A detection target", as_read=False, provenance=loading.source.provenance, is_sound=_never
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
        self.masks = used.of_kind(kinds.INSTANCE, kinds.SEMANTIC)
        if masks and not self.masks:
            raise chooser.lack(f"the instance mask of '{self.labelers[0].name}'")
        self._joints = Joints(column) if keypoints and (column := chooser.one(kinds.KEYPOINTS)) else None
        if keypoints and not (self._joints and self._joints.names):
            raise chooser.lack("keypoints with their template")

    def required(self) -> list[str]:
        """The columns without which missing="skip" leaves a capture out. Merged runs may each have their own."""
        lacked = set().union(*self.chooser.lacking.values())
        needs_masks = self.with_masks or self.labelers[0].kind == kinds.INSTANCES
        groups = self.labelers, self.masks if needs_masks else [], [self._joints.column] if self._joints else []
        return [each.name for group in groups for each in group if len(group) == 1 or each.name not in lacked]

    def make(
        self, records: pa.Table, reader: MaskReader, size: tuple[int, int] | None
    ) -> tuple[dict[str, Array], Detections]:
        """The fields of all the captures' objects, end to end, and those objects. `size` is (height, width)."""
        found = self._detector.find(records, reader, size)
        if found.unknown:
            raise self._unknown(records, *min(found.unknown.items()))
        if found.left_out[UNCLASSED]:  # old builds of Unity list the objects that match no label
            message = f"Some objects of '{self.labelers[0].name}' have no class, and are in no target."
            warnings.warn(message, GtpipeWarning, stacklevel=2)
        if self.with_masks and not self._allows_zeros:
            self._require_masks(records, found)
        corners = np.hstack([found.boxes[:, :2], found.boxes[:, :2] + found.boxes[:, 2:]]).astype(np.float32)
        # Detectors refuse a box without area, and rounding may have left one with none.
        has_area = np.asarray((corners[:, 2:] > corners[:, :2]).all(axis=1))
        found, corners = found.take(has_area), corners[has_area]
        fields = {
            "boxes": corners,
            "labels": np.array(found.classes),
            "area": (corners[:, 2:] - corners[:, :2]).prod(axis=1),
            "iscrowd": np.zeros_like(found.ids),
            "instance_ids": found.ids,
        }
        if self._joints:
            name = self._joints.column.name
            people = Objects.of(records[name])
            if not self._allows_zeros:
                require(records, name, ~people.is_null, _leaving_out(name))
            fields["keypoints"] = self._joints.of(people, found.keys, size).astype(np.float32)
        return fields, found

    def _unknown(self, records: pa.Table, row: int, reason: str) -> DataError:
        """The error for a capture whose objects cannot all be known."""
        labeler = self.labelers[0]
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


def _never(name: str) -> bool:
    """Unlike a lambda, this can be pickled for a spawned worker."""
    return False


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
