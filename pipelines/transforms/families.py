"""Families: a parent's 2D box encloses its own pixels and those of its descendants.

Before a step first moves or erases pixels, each box is compared with the mask to find the objects that it encloses. A
box that is larger than their pixels is *loose*. The mask cannot measure it, so it is only moved and clipped.
"""

import dataclasses
import functools
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.labels.objects import Objects, first_places, object_keys, owners_and_ids
from gtpipe.perception.labels.records import field_of
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.perception.model.tensor_column import TensorColumn
from gtpipe.pipelines.trace.flow import Flow
from gtpipe.pipelines.trace.host import Host
from gtpipe.pipelines.transforms.geometry.warp_chain import WarpChain
from gtpipe.pipelines.transforms.mask_statistics import (
    MaskStatistics,
    listing,
    measure,
    measure_listed,
    required_listing,
    to_frame,
)
from gtpipe.pipelines.transforms.views import painted_by

# How far a box may reach past its pixels. Resampling a mask can cost an object the last pixels of a corner.
_SLACK, _SLACK_AFTER_RESIZE = 0.5, 2.5
_FAR = 2**30
_NOTHING = Host(lambda: None)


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
        return MaskStatistics(
            objects, None if found.stats is None else objects.padded(self.totals(found.stats)[wanted])
        )

    def after_erasing(self, gone: Array) -> "Families":
        """Mark as loose the boxes that lose a part when these objects are erased from the mask."""
        is_loose = self.is_loose.copy()
        is_loose[self.pairs[np.isin(self.parts.keys[self.pairs[:, 1]], gone), 0]] = True
        return dataclasses.replace(self, is_loose=is_loose)


class TracedFamilies(Host):
    """A host value that gives `Families`. Their `parts` are a value of their own, which need not wait for the mask."""

    def __init__(self, parts: Host, families: Host) -> None:
        super().__init__(families.function, *families.operands)
        self.parts = parts


def descendant_keys(hierarchy: pa.ListArray | None) -> tuple[Array, Array]:
    """Every pair of an object and one of its descendants, as two arrays of keys."""
    if hierarchy is None:
        return np.empty(0, np.int64), np.empty(0, np.int64)
    listed = Objects.of(hierarchy)
    lists = field_of(listed.items, "children")
    at, ids = np.asarray(pc.list_parent_indices(lists)), np.asarray(lists.flatten().fill_null(0))
    parents, children = listed.keys[at[ids > 0]], object_keys(listed.owners[at], ids)[ids > 0]
    pairs, count = np.unique(np.stack([parents, children], axis=1), axis=0), 0
    while count < len(pairs):
        count, above = len(pairs), first_places(children, pairs[:, 0])
        further = np.stack([parents[above], pairs[:, 1]], axis=1)[above >= 0]
        pairs = np.unique(np.concatenate([pairs, further]), axis=0)
    pairs = pairs[pairs[:, 0] != pairs[:, 1]]
    return pairs[:, 0], pairs[:, 1]


def hierarchy_of(flow: Flow, mask: Column | None) -> Host:
    """The lists of children that go with a mask. Its value is None if there are none."""
    columns = painted_by(flow, mask, kinds.HIERARCHY) if mask else flow.of_kind(kinds.HIERARCHY)
    return flow.records(columns[0].name) if len(columns) == 1 else _NOTHING


def has_hierarchy(flow: Flow, mask: Column) -> bool:
    return hierarchy_of(flow, mask) is not _NOTHING


def families_of(flow: Flow, mask: Column, boxes: Column | None) -> TracedFamilies | None:
    """Trace the families of a mask's objects. None where each object is known to be just its own pixels."""
    if boxes and isinstance(known := flow.entry(boxes.name).families, TracedFamilies):
        return known
    has_children = has_hierarchy(flow, mask)
    if (boxes is None or boxes.tight) and not has_children:
        return None
    lists = flow.records(boxes.name) if boxes else _NOTHING
    listed, pixels = WarpChain.of(flow, required_listing(flow, mask)).objects, flow.entry(mask.name).value

    def trace() -> TracedFamilies:
        relatives, scale = Host(descendant_keys, hierarchy_of(flow, mask)), to_frame(flow, mask)
        strays = Host(_strays, lists, listed, relatives, pixels if has_children and boxes else _NOTHING, scale)
        candidates = Host(_candidates, lists, listed, relatives, strays)
        parts = Host(lambda families: families.parts, candidates)
        checked = Host(_checked, candidates, measure(flow, mask, parts), lists, listed, scale)
        return TracedFamilies(parts, checked if boxes else candidates)

    return flow.once(("families", lists, listed, pixels), trace)


def measure_families(flow: Flow, mask: Column, boxes: Column | None, with_loose: bool = False) -> Host:
    """Trace the `MaskStatistics` of objects with their descendants. Loose boxes are left out unless asked for."""
    if (found := families_of(flow, mask, boxes)) is None:
        return measure_listed(flow, mask, required_listing(flow, mask))
    return Host(functools.partial(Families.statistics, with_loose=with_loose), found, measure(flow, mask, found.parts))


def pin_families(flow: Flow, mask: Column, erased: Host | None = None) -> None:
    """Record what a mask's boxes enclose. Call it before a step moves the mask or erases objects from it."""
    if not (flow.is_usable(listing(flow, mask)) and flow.is_usable(mask.name)):
        return
    for boxes in flow.usable(painted_by(flow, mask, kinds.BOXES2D)):
        if found := families_of(flow, mask, boxes):
            if erased:
                found = TracedFamilies(found.parts, Host(Families.after_erasing, found, erased))
            flow.entries[boxes.name] = dataclasses.replace(flow.entries[boxes.name], families=found)


def forget_families(flow: Flow, mask: Column) -> None:
    """Forget how a mask's boxes fit it. Call it after a step has rewritten the mask."""
    for boxes in painted_by(flow, mask, kinds.BOXES2D):
        flow.redeclare(boxes.name, tight=False)
        flow.entries[boxes.name] = dataclasses.replace(flow.entries[boxes.name], families=None)


def _corners(boxes: Objects) -> Array:
    corner, size = np.hsplit(boxes.boxes, 2)
    return np.hstack([corner, corner + size])


def _strays(
    lists: pa.ListArray | None, listed: pa.ListArray, relatives: tuple[Array, Array], masks: Any, scale: Array
) -> list[tuple[int, int]]:
    """Unity paints a child that has no label in its table, but does not say in which colour.

    So each unlisted colour in the box of such a child's parent may be the child. Gives pairs of keys.
    """
    if lists is None or masks is None:
        return []
    boxes, (parents, children) = Objects.of(lists), relatives
    wanted = np.flatnonzero(np.isin(boxes.keys, parents[Objects.of(listed).find(children) < 0]))
    windows = np.nan_to_num(_corners(boxes)[wanted] / np.tile(scale, 2)).clip(0, _FAR).astype(int)
    read = functools.lru_cache(1)(lambda row: masks[row] if isinstance(masks, np.ndarray) else _read(masks, row))
    pairs = []
    for key, row, (left, top, right, bottom) in zip(boxes.keys[wanted], boxes.owners[wanted], windows, strict=True):
        ids = read(int(row))[top:bottom, left:right]
        pairs += [(key, stray) for stray in object_keys(row, np.unique(ids[ids < -1]))]  # -1 is "ignore"
    return pairs


def _read(masks: TensorColumn, row: int) -> Array:
    return mask.read() if (mask := masks[row]) else np.zeros((0, 0), np.int32)


def _candidates(
    lists: pa.ListArray | None, listed: pa.ListArray, relatives: tuple[Array, Array], strays: list[tuple[int, int]]
) -> Families:
    """Each object with all that may belong to it."""
    keys = np.unique(np.concatenate([Objects.of(each).keys for each in (lists, listed) if each is not None]))
    objects, is_loose = Objects.of_keys(keys, len(listed)), np.zeros(len(keys), bool)
    others = np.concatenate([np.stack(relatives, axis=1), np.array(strays, np.int64).reshape(-1, 2)])
    others = others[np.isin(others[:, 0], keys)]
    if not len(others):
        return Families(objects, objects, np.arange(len(keys)).repeat(2).reshape(-1, 2), is_loose)
    pairs = np.unique(np.concatenate([np.stack([keys, keys], axis=1), others]), axis=0)
    parts, places = np.unique(pairs[:, 1], return_inverse=True)
    pairs = np.stack([np.searchsorted(keys, pairs[:, 0]), places], axis=1)
    return Families(objects, Objects.of_keys(parts, len(listed)), pairs, is_loose)


def _checked(
    families: Families, found: MaskStatistics, lists: pa.ListArray, listed: pa.ListArray, scale: Array
) -> Families:
    """Compare the candidates with the boxes: keep the parts that lie inside, and find the boxes that are loose."""
    if found.stats is None:
        return families
    boxes, objects = Objects.of(lists), families.objects
    corners = _corners(boxes)
    is_resized = np.bincount(boxes.owners, (corners != np.round(corners)).any(axis=1), len(lists)) > 0
    slack = np.where(is_resized, _SLACK_AFTER_RESIZE, _SLACK)[objects.owners]
    if scale.max() > 1:  # a mask of a lower resolution may miss by one of its pixels
        slack += scale.max()
    # An object that has no box gets NaN, which fails every comparison.
    corners = np.vstack([corners, np.full(4, np.nan)])[boxes.find(objects.keys)]

    def margins(stats: Array, places: Array | slice) -> Array:
        """From each side of the pixels out to that side of the box."""
        low, high = stats[:, 1:3] * scale, (stats[:, 1:3] + stats[:, 3:]) * scale
        return np.hstack([low - corners[places, :2], corners[places, 2:] - high])

    listed_objects = Objects.of(listed)
    if len(families.pairs) > len(corners):
        whole, part = families.pairs.T
        keys, stats = families.parts.keys[part], found.stats[part]
        is_own = keys == objects.keys[whole]
        belongs = (stats[:, 0] > 0) & ~(margins(stats, whole) < -slack[whole, None]).any(axis=1)
        is_stray = ~is_own & (owners_and_ids(keys)[1] < 0)
        is_missing = ~is_own & ~is_stray & (listed_objects.find(keys) < 0)
        # With more unlisted colours in its box than unlisted children, some are other objects.
        is_crowded = np.bincount(whole, is_stray & belongs) > np.bincount(whole, is_missing)
        belongs &= ~(is_stray & is_crowded[whole])
        families = dataclasses.replace(families, pairs=families.pairs[is_own | belongs])
    totals = families.totals(found.stats)
    # Without a pixel, only a listed object with a sliver of a box is known to be out of sight.
    is_unknown = (listed_objects.find(objects.keys) < 0) | ((corners[:, 2:] - corners[:, :2]).min(axis=1) > slack)
    is_larger = (margins(totals, slice(None)) > slack[:, None]).any(axis=1)
    is_seen = (totals[:, 0] > 0) & (objects.ids != 0)
    return dataclasses.replace(families, is_loose=np.where(is_seen, is_larger, is_unknown))
