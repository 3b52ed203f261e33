"""Steps that make boxes."""

import functools
from collections.abc import Callable

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception import kinds
from gtpipe.perception.schema import Column
from gtpipe.pipelines.census import BOX_FIELDS, Census, census, required_listing, tightened
from gtpipe.pipelines.flow import Entry, Flow
from gtpipe.pipelines.host import Host
from gtpipe.pipelines.records import Lists
from gtpipe.pipelines.steps.declaration import BuiltInStep, setting


class BoxesFromMask(BuiltInStep, name="boxes_from_mask"):
    """Make the 2D boxes tight on the instance mask, and drop those of objects that have no pixel.

    Without a box labeler, the boxes are made for the objects that the mask lists. A box stays as it is where
    the capture has no mask, or the mask does not list its object.
    """

    input: str | None = setting("The instance mask. By default, the only one.", default=None)
    output: str | None = setting("The boxes. By default, the only column of them, or a new 'boxes2d'.", default=None)

    def apply(self, flow: Flow) -> None:
        mask = flow.pick(self.input, kinds.INSTANCE)
        listed = required_listing(flow, mask)
        found, labels = census(flow, mask, listed), flow.column(listed).labels
        name = flow.output_name(self.output, kinds.BOXES2D.name)
        if name in flow.entries or (self.output is None and flow.of_kind(kinds.BOXES2D)):
            boxes = flow.pick(self.output, kinds.BOXES2D, key="output")
            same_labels = all(boxes.labels.get(label_id) == label for label_id, label in labels.items())
            is_cropped = any(warp.traits.crops for warp in flow.entry(boxes.name).warps)
            lists = flow.records(boxes.name) if is_cropped else flow.members(boxes.name)
            unmoved = flow.unmoved.get(lists)
            moved = [lists.deferred()] if unmoved else []
            value = Host(functools.partial(_tight_boxes, fill_nulls=same_labels), unmoved or lists, found, *moved)
            flow.put(Entry(boxes, value))
        else:
            flow.put(Entry(Column.of_kind(name, kinds.BOXES2D, labels=labels), Host(_new_boxes, found)))


def _tight_boxes(
    lists: pa.ListArray, found: Census, moved: Callable[[], pa.ListArray] | None = None, *, fill_nulls: bool
) -> pa.ListArray:
    """If `lists` have yet to follow a warp, `moved` does that. Only a box that the mask does not list needs it."""
    boxes = Lists.of(lists)
    stats = found.of(boxes)
    if moved and stats[:, 0].min(initial=0) < 0:
        boxes = Lists.of(moved())
    tight = tightened(boxes, stats).take(stats[:, 0] != 0).to_arrow()
    return pc.coalesce(tight, _new_boxes(found)) if fill_nulls and tight.null_count else tight


def _new_boxes(found: Census) -> pa.ListArray:
    objects, stats = found.objects, found.stats
    if stats is None:
        return pa.nulls(len(objects.is_null), kinds.BOXES2D.arrow_type)
    measured = [stats[:, at].astype(np.float64) for at, _ in enumerate(BOX_FIELDS, 1)]
    return objects.as_kind(kinds.BOXES2D, *measured).take(stats[:, 0] > 0).to_arrow()
