"""Steps that make boxes."""

import functools
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import PipelineError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.steps.declaration import BuiltInStep, setting
from gtpipe.pipelines.trace.flow import Entry, Flow
from gtpipe.pipelines.trace.host import Host
from gtpipe.pipelines.trace.records import Lists
from gtpipe.pipelines.transforms.mask_statistics import MaskStatistics, required_listing, tightened, to_frame
from gtpipe.pipelines.transforms.objects import boxes_of, link_to, mapped, names_of
from gtpipe.pipelines.transforms.outlines import extents, has_hierarchy, outlines


class BoxesFromMask(BuiltInStep, name="boxes_from_mask"):
    """Make the 2D boxes tight on the instance mask, and drop those of objects that have lost their last pixel.

    A parent is measured with its children. A box stays as it is where the capture has no mask, or where it was
    larger than its object's pixels in the source: `drop` the boxes first to make them all anew. Without a box
    labeler, the boxes are made for the objects that the mask lists.
    """

    input: str | None = setting("The instance mask. By default, the only one.", default=None)
    output: str | None = setting("The boxes. By default, the mask's, or a new 'boxes2d'.", default=None)

    def apply(self, flow: Flow) -> None:
        mask = flow.pick(self.input, kinds.INSTANCE)
        listed = flow.column(required_listing(flow, mask))
        boxes = boxes_of(flow, mask, "output") if self.output is None else None
        name = flow.output_name(boxes.name if boxes else self.output, kinds.BOXES2D.name)
        if name in flow.entries:
            _tighten(flow, flow.pick(name, kinds.BOXES2D, key="output"), mask, listed)
            return
        column = Column.of_kind(
            name,
            kinds.BOXES2D,
            labels=listed.labels,
            label_table=listed.label_table,
            camera=mask.camera,
            mask=link_to(flow, mask),
            tight=not has_hierarchy(flow, mask),
        )
        value = Host(_new_boxes, flow.roster(listed.name), extents(flow, mask, None), to_frame(flow, mask))
        flow.put(Entry(column, value, outlines=outlines(flow, mask, None)), made_from=[mask.name])


def _tighten(flow: Flow, boxes: Column, mask: Column, listed: Column) -> None:
    if (boxes.mask and boxes.mask != mask.name) or (boxes.camera and mask.camera and boxes.camera != mask.camera):
        raise PipelineError(f"'{boxes.name}' does not go with the mask '{mask.name}'. Give 'output' another name.")
    is_cropped = any(warp.traits.crops for warp in flow.entry(boxes.name).warps)
    lists = flow.records(boxes.name) if is_cropped else flow.members(boxes.name)
    unmoved = flow.unmoved.get(lists)
    value = Host(
        functools.partial(_tight_boxes, column=boxes, listed=listed),
        *(unmoved or lists, flow.roster(listed.name), extents(flow, mask, boxes), to_frame(flow, mask)),
        *([lists.deferred()] if unmoved else []),
    )
    flow.put(Entry(boxes, value, outlines=outlines(flow, mask, boxes)), made_from=[boxes.name, mask.name])


def _in_frame(stats: Array, scale: Array) -> Array:
    return stats if scale[0] == scale[1] == 1 else stats * [1, *scale, *scale]


def _tight_boxes(
    lists: pa.ListArray,
    roster: pa.ListArray,
    found: MaskStatistics,
    scale: Array,
    moved: Callable[[], pa.ListArray] | None = None,
    *,
    column: Column,
    listed: Column,
) -> pa.ListArray:
    """If `lists` have yet to follow a warp, `moved` does that. Only a box that the mask cannot measure needs it."""
    boxes = Lists.of(lists)
    stats = found.of(boxes)
    if moved and stats[:, 0].min(initial=0) < 0:
        boxes = Lists.of(moved())
    tight = tightened(boxes, _in_frame(stats, scale)).take(stats[:, 0] != 0).to_arrow()
    if not tight.null_count:
        return tight
    return pc.coalesce(tight, _with_ids_of(column, _new_boxes(roster, found, scale), listed))


def _new_boxes(roster: pa.ListArray, found: MaskStatistics, scale: Array) -> pa.ListArray:
    if found.stats is None:
        return pa.nulls(len(roster), kinds.BOXES2D.arrow_type)
    objects = Lists.of(roster)
    counts, *fields = _in_frame(found.of(objects), scale).T.astype(np.float64, order="C")
    return objects.as_kind(kinds.BOXES2D, *fields).take(counts > 0).to_arrow()


def _with_ids_of(column: Column, lists: pa.ListArray, listed: Column) -> pa.ListArray:
    """Boxes with the label ids of `column` for those of `listed`. Null for a capture that shows another class."""
    if listed.labels.items() <= column.labels.items():
        return lists
    boxes = Lists.of(lists)
    ids = mapped(names_of(boxes, listed), {name: number for number, name in column.labels.items()}, pa.int32())
    is_known = np.bincount(boxes.owners, np.asarray(ids.is_null()), len(lists)) == 0
    return pc.if_else(pa.array(is_known), boxes.with_fields(label_id=ids).to_arrow(), None)
