"""Detection targets as arrays. They hold the objects that a COCO export of the same captures has."""

import warnings
from collections.abc import Sequence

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
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Schema
from gtpipe.pipelines.loader.loading import Loading
from gtpipe.pipelines.loader.missing import key_of, lacking, require

_OBJECT_LISTS, _STAND_INS = (kinds.BOXES2D, kinds.INSTANCES), (kinds.KEYPOINTS, kinds.SEMANTIC)


class TargetMaker:
    """Chooses the columns of `schema` that targets come from, and makes the targets of captures.

    `offered` has the columns that the user could have asked for. With missing="zeros", an object's unknown mask or
    keypoints are zeros. Otherwise they are an error.
    """

    def __init__(
        self,
        loading: Loading,
        schema: Schema,
        offered: Schema,
        masks: bool,
        keypoints: bool,
        first_class: int,
        pick: str | Sequence[str],
    ) -> None:
        self.with_masks, self._allows_zeros = masks, loading.missing == "zeros"
        picks = coerce("pick", [pick] if isinstance(pick, str) else pick, Sequence[str])
        # The plan has completed the boxes from the other labels, so no column need be read to check them.
        self.chooser = chooser = ColumnChooser(
            schema, picks, "A detection target", as_read=False, provenance=loading.source.provenance, is_sound=_never
        )
        stand_ins = [kinds.SEMANTIC] if masks else list(_STAND_INS)
        if offered.of_kind(*_OBJECT_LISTS) and not schema.of_kind(*_OBJECT_LISTS):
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
    return False


def _leaving_out(column: str) -> str:
    return f"Leave such captures out: add a 'filter_frames' step with has = '{column}'."
