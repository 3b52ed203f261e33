"""Measuring objects on an instance mask: their pixel counts and tight boxes.

A parent's 2D box encloses its *family*: its own pixels and those of its descendants. Before a step first moves or
erases pixels, each box is compared with the mask to find the objects that it encloses. A box that is larger than their
pixels is *loose*. The mask cannot measure it, so it is only moved and clipped.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe._jit import kernel
from gtpipe.errors import PipelineError
from gtpipe.perception.labels.keys import distinct, is_among, object_keys, owners_and_ids, union
from gtpipe.perception.labels.objects import BOX_FIELDS, Objects, descendants
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column, only
from gtpipe.perception.model.tensor_column import TensorColumn
from gtpipe.pipelines.trace import NOTHING, Flow, Host, fed
from gtpipe.pipelines.transforms.geometry.warp_chain import WarpChain
from gtpipe.pipelines.transforms.views import painted_by
from gtpipe.sentis.enums import DataType

Relatives = tuple[Array, Array]
"""Every pair of an object and one of its descendants, as two arrays of keys."""
# Multiplying by 2**32 over the golden ratio scatters evenly spaced ids.
_GOLDEN = 2654435761
# How far a box may reach past its pixels. Resampling a mask can cost an object the last pixels of a corner.
_SLACK, _SLACK_AFTER_RESIZE = 0.5, 2.5
_FAR = 2**30


@dataclass(frozen=True)
class MaskStatistics:
    """The pixel counts and tight boxes of some objects, for a group of captures."""

    objects: Objects
    padded: Array | None
    """`stats`, laid out as by `Objects.padded`."""

    @functools.cached_property
    def stats(self) -> Array | None:
        """A row for each of `objects`: pixels, x, y, width, height. None where the mask is null."""
        return None if self.padded is None else self.of(self.objects)

    @functools.cached_property
    def counts(self) -> Array:
        """The first column of `stats`, which costs less. The mask must not be null."""
        assert self.padded is not None
        return self.objects.unpadded(self.padded[..., 0])

    def of(self, objects: Objects) -> Array:
        """The row of each of `objects`, with -1 throughout for one that the mask does not list."""
        columns = np.full((5, objects.count), -1, np.int32)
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


def tightened(boxes: Objects, stats: Array) -> Objects:
    """Replace boxes by those that `MaskStatistics.of` gave. Those that the mask does not list stay as they are."""
    measured = stats[:, 1:].T.astype(np.float64, order="C")
    if len(unlisted := (stats[:, 0] < 0).nonzero()[0]):
        measured[:, unlisted] = [boxes[name][unlisted] for name in BOX_FIELDS]
    return boxes.with_fields(**dict(zip(BOX_FIELDS, measured, strict=True)))


def recounted(instances: Objects, stats: Array) -> Objects:
    """Replace pixel counts by those that `MaskStatistics.of` gave, with null where the mask does not list one."""
    return instances.with_fields(visible_pixels=pa.array(stats[:, 0], pa.int64(), mask=stats[:, 0] < 0))


@dataclass(frozen=True)
class Families:
    """The objects of a group of captures, each with the ids in the mask that make it up."""

    objects: Objects
    """In the order of their keys."""
    parts: Objects
    """The ids to measure."""
    pairs: Array
    """Rows of a place in `objects` and one in `parts`, in ascending order. Each object is a part of itself."""
    is_loose: Array

    def totals(self, stats: Array) -> Array:
        """The rows of `MaskStatistics.stats` for `objects`, from those for `parts`."""
        own = stats[self.pairs[:, 1]]
        if len(own) == len(self.is_loose):
            return own
        starts, is_seen = np.searchsorted(self.pairs[:, 0], np.arange(len(self.is_loose))), own[:, :1] > 0
        counts = np.add.reduceat(own[:, :1], starts)
        low = np.minimum.reduceat(np.where(is_seen, own[:, 1:3], _FAR), starts)
        high = np.maximum.reduceat(np.where(is_seen, own[:, 1:3] + own[:, 3:], 0), starts)
        return np.where(counts > 0, np.hstack([counts, low, high - low]), 0).astype(np.int32)

    def statistics(self, found: MaskStatistics, with_loose: bool) -> MaskStatistics:
        """The statistics of `objects`, from those of `parts`."""
        wanted = with_loose | ~self.is_loose
        objects = self.objects.take(wanted)
        padded = None if found.stats is None else objects.padded(self.totals(found.stats)[wanted])
        return MaskStatistics(objects, padded)

    def after_erasing(self, gone: Array) -> "Families":
        """Mark as loose the boxes that lose a part when these objects are erased from the mask."""
        is_loose = self.is_loose.copy()
        is_loose[self.pairs[is_among(self.parts.keys[self.pairs[:, 1]], gone), 0]] = True
        return dataclasses.replace(self, is_loose=is_loose)


def _descendant_keys(hierarchy: pa.ListArray | None) -> Relatives:
    captures = enumerate([] if hierarchy is None else map(descendants, hierarchy.to_pylist()))
    found = [(row, parent, id_) for row, own in captures for parent, ids in own.items() for id_ in ids if id_ > 0]
    rows, parents, children = np.array(found, np.int64).reshape(-1, 3).T
    return object_keys(rows, parents), object_keys(rows, children)


_NO_RELATIVES = Host(_descendant_keys, NOTHING)


def relatives_of(flow: Flow, mask: Column | None) -> Host:
    """The `Relatives` in the hierarchy that goes with a mask."""
    columns = painted_by(flow, mask, kinds.HIERARCHY) if mask else flow.of_kind(kinds.HIERARCHY)
    return Host(_descendant_keys, flow.records(columns[0].name)) if len(columns) == 1 else _NO_RELATIVES


@dataclass(frozen=True)
class TracedMask:
    """An instance mask of a flow. It traces the measuring of its objects, each node once for all steps."""

    flow: Flow
    column: Column

    @property
    def has_hierarchy(self) -> bool:
        return relatives_of(self.flow, self.column) is not _NO_RELATIVES

    def listings(self) -> list[Column]:
        """The columns that say which objects it paints: its own list, or else its 2D boxes."""
        own = self.flow.entries.get(self.column.objects or "")
        return [own.column] if own else painted_by(self.flow, self.column, kinds.BOXES2D)

    def listing(self, boxes: Column | None = None) -> Column:
        """The one of `listings` to go by: `boxes`, if they are among them. Raises if there is none, or a choice."""
        mask, columns = self.column, self.listings()
        columns = [each for each in columns if boxes and each.name == boxes.name] or self.flow.preferred(columns)
        if listed := only(columns, f"'{mask.name}' has no list of all its objects. Drop all but one."):
            return self.flow.column(listed.name)
        remedy = f"Keep '{mask.objects}' beside it." if mask.objects else "It needs 2D boxes, or a list of instances."
        raise PipelineError(f"Nothing says which objects '{mask.name}' shows. {remedy}")

    def listed(self, boxes: Column | None = None) -> Host:
        """The `Objects` of `listing`, of which only the ids and labels are up to date."""
        return WarpChain.of(self.flow, self.listing(boxes).name).objects

    def measure_alone(self, boxes: Column | None = None) -> Host:
        """The `MaskStatistics` of the listed objects, each without its children."""
        return self._measure(self.listed(boxes))

    def measure(self, boxes: Column | None, with_loose: bool = False) -> Host:
        """The `MaskStatistics` of objects with their descendants. Loose boxes are left out unless asked for."""
        if not (found := self.families(boxes)):
            return self.measure_alone(boxes)
        families, parts = found
        return Host(Families.statistics, families, self._measure(parts), with_loose=with_loose)

    def _measure(self, objects: Host) -> Host:
        def statistics() -> Host:
            ids = fed(Host(lambda each: each.padded(each.ids), objects), [None], DataType.INT)
            pixels = self.flow.tensor(self.column.name, DataType.INT)
            return Host(MaskStatistics, objects, self.flow.ops.id_stats(pixels, ids))

        return self.flow.once(("statistics", self.flow.entry(self.column.name).value, objects), statistics)

    def families(self, boxes: Column | None) -> tuple[Host, Host] | None:
        """Its objects' `Families`, and apart from that their `parts`, which need not wait for the mask's pixels.

        None where each object is known to be just its own pixels.
        """
        flow, mask = self.flow, self.column
        if boxes and (known := flow.entry(boxes.name).families):
            return known
        if (boxes is None or boxes.tight) and not self.has_hierarchy:
            return None
        lists = flow.objects(boxes.name) if boxes else NOTHING
        listed, pixels = self.listed(boxes), flow.entry(mask.name).value

        def trace() -> tuple[Host, Host]:
            relatives, scale = relatives_of(flow, mask), flow.pixel_size(mask)
            strays = Host(_strays, lists, listed, relatives, pixels if self.has_hierarchy and boxes else NOTHING, scale)
            candidates = Host(_candidates, lists, listed, relatives, strays)
            parts = Host(lambda families: families.parts, candidates)
            checked = Host(_checked, candidates, self._measure(parts), lists, listed, scale)
            return checked if boxes else candidates, parts

        return flow.once(("families", lists, listed, pixels), trace)

    def pin_families(self, erased: Host | None = None) -> None:
        """Record what its boxes enclose. Call it before a step moves the mask or erases objects from it."""
        flow = self.flow
        if not (flow.usable(self.listings()) and flow.is_usable(self.column.name)):
            return
        for boxes in flow.usable(painted_by(flow, self.column, kinds.BOXES2D)):
            if found := self.families(boxes):
                families = Host(Families.after_erasing, found[0], erased) if erased else found[0]
                flow.amend(boxes.name, families=(families, found[1]))


def _corners(boxes: Objects) -> Array:
    corner, size = np.hsplit(boxes.boxes, 2)
    return np.hstack([corner, corner + size])


def _strays(boxes: Objects | None, listed: Objects, relatives: Relatives, masks: Any, scale: Array) -> Array:
    """Unity paints a child that has no label in its table, but does not say in which colour.

    So each unlisted colour in the box of such a child's parent may be the child. Gives pairs of keys.
    """
    if boxes is None or masks is None:
        return np.empty((0, 2), np.int64)
    parents, children = relatives
    wanted = np.flatnonzero(is_among(boxes.keys, parents[listed.find(children) < 0]))
    windows = np.nan_to_num(_corners(boxes)[wanted] / np.tile(scale, 2)).clip(0, _FAR).astype(int)
    read = functools.lru_cache(1)(lambda row: masks[row] if isinstance(masks, np.ndarray) else _read(masks, row))
    pairs = []
    for key, row, (left, top, right, bottom) in zip(boxes.keys[wanted], boxes.owners[wanted], windows, strict=True):
        ids = read(int(row))[top:bottom, left:right]
        pairs += [(key, stray) for stray in object_keys(row, np.unique(ids[ids < -1]))]  # -1 is "ignore"
    return np.array(pairs, np.int64).reshape(-1, 2)


def _read(masks: TensorColumn, row: int) -> Array:
    return mask.read() if (mask := masks[row]) else np.zeros((0, 0), np.int32)


def _candidates(boxes: Objects | None, listed: Objects, relatives: Relatives, strays: Array) -> Families:
    """Each object with all that may belong to it."""
    keys = np.sort(listed.keys if boxes is None else union(boxes.keys, listed.keys))
    keys, count = distinct(keys), len(listed.is_null)
    objects, is_loose = Objects.of_keys(keys, count), np.zeros(len(keys), bool)
    others = np.concatenate([np.stack(relatives, axis=1), strays])
    others = others[is_among(others[:, 0], keys)]
    if not len(others):
        return Families(objects, objects, np.arange(len(keys)).repeat(2).reshape(-1, 2), is_loose)
    pairs = np.unique(np.concatenate([np.stack([keys, keys], axis=1), others]), axis=0)
    parts, places = np.unique(pairs[:, 1], return_inverse=True)
    pairs = np.stack([np.searchsorted(keys, pairs[:, 0]), places], axis=1)
    return Families(objects, Objects.of_keys(parts, count), pairs, is_loose)


def _checked(families: Families, found: MaskStatistics, boxes: Objects, listed: Objects, scale: Array) -> Families:
    """Compare the candidates with the boxes: keep the parts that lie inside, and find the boxes that are loose."""
    if found.stats is None:
        return families
    objects, corners = families.objects, _corners(boxes)
    is_resized = np.bincount(boxes.owners, (corners != np.round(corners)).any(axis=1), len(boxes.is_null)) > 0
    slack = np.where(is_resized, _SLACK_AFTER_RESIZE, _SLACK)[objects.owners]
    if scale.max() > 1:  # a mask of a lower resolution may miss by one of its pixels
        slack += scale.max()
    # An object that has no box gets NaN, which fails every comparison.
    corners = np.vstack([corners, np.full(4, np.nan)])[boxes.find(objects.keys)]

    def margins(stats: Array, places: Array | slice) -> Array:
        """From each side of the pixels out to that side of the box."""
        low, high = stats[:, 1:3] * scale, (stats[:, 1:3] + stats[:, 3:]) * scale
        return np.hstack([low - corners[places, :2], corners[places, 2:] - high])

    if len(families.pairs) > len(corners):
        whole, part = families.pairs.T
        keys, stats = families.parts.keys[part], found.stats[part]
        is_own = keys == objects.keys[whole]
        belongs = (stats[:, 0] > 0) & ~(margins(stats, whole) < -slack[whole, None]).any(axis=1)
        is_stray = ~is_own & (owners_and_ids(keys)[1] < 0)
        is_missing = ~is_own & ~is_stray & (listed.find(keys) < 0)
        # With more unlisted colours in its box than unlisted children, some are other objects.
        is_crowded = np.bincount(whole, is_stray & belongs) > np.bincount(whole, is_missing)
        belongs &= ~(is_stray & is_crowded[whole])
        families = dataclasses.replace(families, pairs=families.pairs[is_own | belongs])
    totals = families.totals(found.stats)
    # Without a pixel, only a listed object with a sliver of a box is known to be out of sight.
    is_unknown = (listed.find(objects.keys) < 0) | ((corners[:, 2:] - corners[:, :2]).min(axis=1) > slack)
    is_larger = (margins(totals, slice(None)) > slack[:, None]).any(axis=1)
    is_seen = (totals[:, 0] > 0) & (objects.ids != 0)
    return dataclasses.replace(families, is_loose=np.where(is_seen, is_larger, is_unknown))
