"""Each listed object's pixel count and tight box, measured on an instance mask."""

from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gtpipe.errors import PipelineError
from gtpipe.perception import kinds
from gtpipe.perception.element_type import Array
from gtpipe.perception.schema import Column
from gtpipe.pipelines.flow import Flow
from gtpipe.pipelines.host import Host
from gtpipe.pipelines.records import Lists
from gtpipe.sentis.enums import DataType

BOX_FIELDS = "x", "y", "width", "height"


class Census(NamedTuple):
    """What a group's masks show."""

    objects: Lists
    stats: Array | None
    """A row for each of `objects`: pixels, x, y, width, height. None where the mask is null."""

    def of(self, objects: Lists) -> Array:
        """The row of each of `objects`, with -1 throughout for one that the mask does not list."""
        if self.stats is None:
            return np.full((len(objects.items), 5), -1)
        if objects.has_ids_of(self.objects):  # as Unity writes them
            return self.stats
        unlisted = np.full((1, 5), -1, np.int32)
        return np.concatenate([self.stats, unlisted]).take(self.objects.find_each(objects), axis=0)


def listing(flow: Flow, mask: Column) -> str | None:
    """The column that says which objects a mask paints. Without its own list, the boxes stand in."""
    lists = (mask.objects, *(column.name for column in flow.of_kind(kinds.BOXES2D)))
    return next((name for name in lists if name in flow.entries), None)


def required_listing(flow: Flow, mask: Column) -> str:
    if (listed := listing(flow, mask)) is None:
        raise PipelineError(f"Nothing says which objects '{mask.name}' shows. Keep '{mask.objects}' beside it.")
    return listed


def census(flow: Flow, mask: Column, listed: str) -> Host:
    """A Census of the objects in the column `listed`."""
    key = flow.entry(mask.name).value, flow.members(listed)
    if key not in flow.shared:
        objects = Host(Lists.of, flow.members(listed))
        ids = flow.feed(Host(lambda lists: lists.padded(lists["instance_id"]), objects), DataType.INT, [None])
        stats = flow.ops.id_stats(flow.tensor(mask.name, DataType.INT), ids)
        flow.shared[key] = Host(
            lambda lists, rows: Census(lists, None if rows is None else lists.unpadded(rows)), objects, stats
        )
    result: Host = flow.shared[key]
    return result


def tightened(boxes: Lists, stats: Array) -> Lists:
    """Boxes as `Census.of` measured them. Those that the mask does not list stay as they are."""
    measured = stats[:, 1:].T.astype(np.float64, order="C")
    if len(unlisted := np.flatnonzero(stats[:, 0] < 0)):
        measured[:, unlisted] = [boxes[name][unlisted] for name in BOX_FIELDS]
    return boxes.with_fields(**dict(zip(BOX_FIELDS, measured, strict=True)))


def recounted(instances: Lists, stats: Array) -> Lists:
    """Instances with the pixel counts of `Census.of`, and null where the mask does not list them."""
    return instances.with_fields(visible_pixels=pa.array(stats[:, 0], pa.int64(), mask=stats[:, 0] < 0))
