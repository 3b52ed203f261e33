"""Measuring each listed object's pixel count and tight box on an instance mask."""

import functools
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gtpipe._jit import kernel
from gtpipe.errors import PipelineError
from gtpipe.perception.labels.objects import BOX_FIELDS, Objects
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace.flow import Flow
from gtpipe.pipelines.trace.host import Host
from gtpipe.pipelines.transforms.geometry.warp_chain import WarpChain
from gtpipe.pipelines.transforms.views import painted_by
from gtpipe.sentis.enums import DataType

SAME_SCALE = Host(lambda: np.ones(2))
# Multiplying by 2**32 over the golden ratio scatters evenly spaced ids.
_GOLDEN = 2654435761


@dataclass(frozen=True)
class MaskStatistics:
    """The pixel counts and tight boxes of some objects, for a group of captures."""

    objects: Objects
    padded: Array | None
    """`stats`, laid out as by `Objects.padded`."""

    @functools.cached_property
    def stats(self) -> Array | None:
        """A row for each of `objects`: pixels, x, y, width, height. None where the mask is null."""
        return None if self.padded is None else self.objects.unpadded(self.padded)

    def of(self, objects: Objects) -> Array:
        """The row of each of `objects`, with -1 throughout for one that the mask does not list."""
        columns = np.full((5, len(objects.items)), -1, np.int32)
        if self.padded is not None:
            listed, wanted = (each.ids.astype(np.int32, copy=False) for each in (self.objects, objects))
            _join(self.objects.offsets, listed, self.padded, objects.offsets, wanted, columns)
        return columns.T


_LISTS = "Array(int64, 1, 'C', readonly=True), Array(int32, 1, 'C', readonly=True)"


@kernel(f"void({_LISTS}, Array(int32, 3, 'C', readonly=True), {_LISTS}, int32[:, ::1])")
def _join(listed_ends: Array, listed: Array, padded: Array, wanted_ends: Array, wanted: Array, columns: Array) -> None:
    """Copy to each wanted id's column the row of the first listed one that equals it, in the same capture."""
    size = 8 * padded.shape[1]
    firsts, following = np.empty(size, np.int32), np.empty(padded.shape[1], np.int32)
    for capture in range(len(padded)):
        ids = listed[listed_ends[capture] : listed_ends[capture + 1]]
        firsts[:] = -1
        for place in range(len(ids) - 1, -1, -1):
            chain = (ids[place] * _GOLDEN & 0xFFFFFFFF) * size >> 32
            following[place], firsts[chain] = firsts[chain], place
        for at in range(wanted_ends[capture], wanted_ends[capture + 1]):
            place = firsts[(wanted[at] * _GOLDEN & 0xFFFFFFFF) * size >> 32]
            while place >= 0 and ids[place] != wanted[at]:
                place = following[place]
            for field in range(5 if place >= 0 else 0):
                columns[field, at] = padded[capture, place, field]


def listing(flow: Flow, mask: Column) -> str | None:
    """The column that says which objects a mask paints. Without its own list, its boxes stand in."""
    if mask.objects in flow.entries:
        return mask.objects
    return next((column.name for column in painted_by(flow, mask, kinds.BOXES2D)), None)


def required_listing(flow: Flow, mask: Column) -> str:
    """As `listing`, but it raises if there is none."""
    if (listed := listing(flow, mask)) is None:
        raise PipelineError(f"Nothing says which objects '{mask.name}' shows. Keep '{mask.objects}' beside it.")
    return listed


def measure_listed(flow: Flow, mask: Column, listed: str) -> Host:
    """Trace the `MaskStatistics` of the objects in the column `listed`, each without its children."""
    lists = WarpChain.of(flow, listed).objects
    return measure(flow, mask, flow.once(("objects", lists), lambda: Host(Objects.of, lists)))


def measure(flow: Flow, mask: Column, objects: Host) -> Host:
    """Trace the `MaskStatistics` of the `Objects` that a host value gives."""

    def statistics() -> Host:
        ids = flow.feed(Host(lambda lists: lists.padded(lists.ids), objects), DataType.INT, [None])
        return Host(MaskStatistics, objects, flow.ops.id_stats(flow.tensor(mask.name, DataType.INT), ids))

    return flow.once(("statistics", flow.entry(mask.name).value, objects), statistics)


def to_frame(flow: Flow, mask: Column) -> Host:
    """The width and the height of one of a mask's pixels in its frame, which may have another resolution."""
    own = flow.size_of(mask)
    sizes = {(each.size.width, each.size.height) for each in flow.entries.values() if each.size and not each.fault}
    if own is None or len(sizes) < 2:
        return SAME_SCALE
    frame = flow.frame_size(mask)
    return Host(lambda frames, masks: np.ones(2) if masks is None else frames[0] / masks[0], frame.values, own.values)


def tightened(boxes: Objects, stats: Array) -> Objects:
    """Replace boxes by those that `MaskStatistics.of` gave. Those that the mask does not list stay as they are."""
    measured = stats[:, 1:].T.astype(np.float64, order="C")
    if len(unlisted := np.flatnonzero(stats[:, 0] < 0)):
        measured[:, unlisted] = [boxes[name][unlisted] for name in BOX_FIELDS]
    return boxes.with_fields(**dict(zip(BOX_FIELDS, measured, strict=True)))


def recounted(instances: Objects, stats: Array) -> Objects:
    """Replace pixel counts by those that `MaskStatistics.of` gave, with null where the mask does not list one."""
    return instances.with_fields(visible_pixels=pa.array(stats[:, 0], pa.int64(), mask=stats[:, 0] < 0))
