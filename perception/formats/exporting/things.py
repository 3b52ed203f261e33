"""A capture's objects, gathered from its lists and its mask, with the classes of the format."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gtpipe.perception import kinds
from gtpipe.perception.classes import Classes
from gtpipe.perception.formats.exporter import Unusable
from gtpipe.perception.formats.exporting.columns import Columns
from gtpipe.perception.formats.exporting.frame import Frame
from gtpipe.perception.formats.exporting.run_lengths import Region, measure
from gtpipe.perception.schema import Column

Box = tuple[float, float, float, float]
"""x, y, width and height."""

UNCLASSED = "Objects left out, since the chosen labels have no class for them"
UNSEEN = "Objects left out, since nothing of them is in the picture"
_UNBOXED = "Objects of the mask left out, since they have no box (the 'boxes_from_mask' step makes boxes)"


@dataclass(slots=True)
class Thing:
    instance_id: int
    number: int
    """Of its class."""
    box: Box
    region: Region | None
    """None where the mask is not looked at, or does not list the object."""


class Things:
    """The objects that have a 2D box; or, with no box labeler, those that the mask shows."""

    def __init__(self, columns: Columns, first_class: int, *, with_masks: bool) -> None:
        self._boxes = columns.one(kinds.BOXES2D)
        self._with_masks = with_masks
        # A capture without the picked boxes belongs to another labeler, whose classes the mask would bring in.
        self._mask_stands_in = not columns.are_rivals(kinds.BOXES2D)
        is_spare = self._mask_stands_in and len(columns.candidates(kinds.INSTANCE)) == 1
        self.mask = columns.one(kinds.INSTANCE) if with_masks or is_spare or not self._boxes else None
        self._listing = columns.objects_of(self.mask)
        if not (main := self._boxes or self._listing):
            raise columns.lack("2D boxes, or an instance mask and its list of objects")
        self.classes = Classes(main, first_class)

    def of(self, frame: Frame) -> list[Thing]:
        """Boxes are cut off at the picture's edges. Call it after the picture is added."""
        has_boxes = frame.has(self._boxes)
        if not has_boxes and not (self._mask_stands_in and frame.has(self.mask) and frame.has(self._listing)):
            raise Unusable("it has no labels, which is not the same as showing no object")
        column = self._boxes if has_boxes else self._listing
        assert column
        records = frame[column]
        regions: dict[int, Region] = {}
        if self.mask and frame.has(self.mask) and (self._with_masks or not has_boxes):
            listed = ids_in(frame, self._listing if frame.has(self._listing) else column)
            regions = measure(frame.ids(self.mask), listed)
            own = {record["instance_id"] for record in records}
            frame.losses[_UNBOXED] += sum(region.area > 0 for id_, region in regions.items() if id_ not in own)
        return list(self._things(frame, column, records, regions))

    def _things(
        self, frame: Frame, column: Column, records: Sequence[Mapping[str, Any]], regions: Mapping[int, Region]
    ) -> Iterator[Thing]:
        assert frame.size
        for record in records:
            region = regions.get(record["instance_id"])
            box = clipped(box_of(record), frame.size) if column is self._boxes else region and region.box
            if box is None or (region and not region.area):
                frame.losses[UNSEEN] += 1
            elif (number := self.classes.number_of(record, column)) is None:
                frame.losses[UNCLASSED] += 1
            else:
                yield Thing(record["instance_id"], number, box, region)


def ids_in(frame: Frame, column: Column | None) -> list[int]:
    return [record["instance_id"] for record in frame[column] or ()]


def by_id(frame: Frame, column: Column | None) -> dict[int, Any]:
    return {record["instance_id"]: record for record in frame[column] or ()}


def box_of(record: Mapping[str, Any]) -> Box:
    return record["x"], record["y"], record["width"], record["height"]


def clipped(box: Box, size: tuple[int, int]) -> Box | None:
    """None if nothing is left."""
    if None in box or not math.isfinite(sum(box)):
        return None
    x, y, width, height = box
    left, top, right, bottom = max(x, 0), max(y, 0), min(x + width, size[1]), min(y + height, size[0])
    return (left, top, right - left, bottom - top) if right > left and bottom > top else None


def fraction(record: Mapping[str, Any] | None, field: str) -> float | None:
    """A share from the occlusion metric, if it has one."""
    value = record and record[field]
    return min(max(value, 0.0), 1.0) if isinstance(value, float) and math.isfinite(value) else None
