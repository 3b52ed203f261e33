"""Applying one geometric step to all the columns, and then finding which objects are still in the frame."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa

from gtpipe.errors import PipelineError
from gtpipe.perception.labels.axes import Axes
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.labels.keys import first_places, owners_and_ids
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import Entry, Flow, Host
from gtpipe.pipelines.trace.host import ObjectLists
from gtpipe.pipelines.transforms.geometry.reprojection import Reprojection
from gtpipe.pipelines.transforms.geometry.reprojection_rules import REPROJECTION_RULES
from gtpipe.pipelines.transforms.geometry.rules import RULES
from gtpipe.pipelines.transforms.geometry.warp import Warp, in_any, in_rows
from gtpipe.pipelines.transforms.geometry.warp_chain import WarpChain, Without
from gtpipe.pipelines.transforms.mask_statistics import MaskStatistics, TracedMask, recounted, tightened
from gtpipe.pipelines.transforms.views import ObjectGroup, View, object_groups, views

_IMAGES = kinds.RGB, kinds.IMAGE
Evidence = tuple[Array, Array]
"""The keys of some objects, and whether each is in the frame."""


def follow(flow: Flow, warps: Sequence[tuple[View, Warp]], left: Collection[str]) -> None:
    """Move the columns of these views, apart from those that the user wants `left` as they are.

    A column that cannot follow is an error only if it is used later.
    """
    framed = {name for view in views(flow) for name in view.names}
    unframed = [name for name in flow.entries if name not in framed]
    with WarpChain.extending(flow, [view for view, _ in warps], left):
        groups = object_groups(flow)
        for mask in filter(None, (group.mask for group in groups)):
            TracedMask(flow, mask).pin_families()
        for view, warp in warps:
            before, own_groups = dict(flow.entries), [group for group in groups if group.view == view]
            doubts = {column.name: group.doubt for group in own_groups if group.doubt for column in group.lists}
            for name in (*view.names, *unframed):
                if name in doubts and name not in left and warp.traits.crops and not warp.is_idle:
                    flow.invalidate(name, f"cannot tell which objects of '{name}' stay. {doubts[name]}")
                elif name not in left and flow.is_usable(name):
                    _move(flow, WarpChain.of(flow, name), warp)
            for name in view.names:
                if name in left and not warp.is_idle:
                    _leave(flow, flow.entries[name], view, left)
            for group in own_groups:
                _measure_objects(flow, group, warp, before)
    if any(isinstance(warp, Reprojection) for _, warp in warps):
        WarpChain.end_for_pixels(flow)


def _move(flow: Flow, chain: WarpChain, warp: Warp) -> None:
    column, rules = chain.column, REPROJECTION_RULES if isinstance(warp, Reprojection) else RULES
    try:
        if column.kind not in rules:
            leaving = "" if column.kind.is_label else " name it in this step's 'leave',"
            remedy = f"Make it after this step,{leaving} or leave it out with 'keep'."
            raise PipelineError(f"A column of kind {column.kind} has no rule for that. {remedy}")
        flow.entries[column.name] = rules[column.kind](flow, chain, warp)
    except PipelineError as error:
        if not warp.is_idle:
            flow.invalidate(column.name, f"cannot move '{column.name}'. {error}")


def _leave(flow: Flow, entry: Entry, view: View, left: Collection[str]) -> None:
    """Handle a column in the step's `leave`: a label becomes invalid, and a spare image a plain tensor."""
    column = entry.column
    moved = [flow.entries[name].column for name in view.names if name not in left]
    if column.kind.is_label or (column.kind in _IMAGES and not any(each.kind in _IMAGES for each in moved)):
        flow.invalidate(
            column.name,
            f"leaves '{column.name}' as it is, so it no longer fits '{moved[0].name}'. "
            "Take it out of 'leave', or leave it out with 'keep'.",
        )
    elif entry.size:
        plain = dataclasses.replace(column, kind=kinds.TENSOR, dims=(), camera=None)
        flow.entries[column.name] = Entry(plain, entry.value, fault=entry.fault)


def _from_mask(found: MaskStatistics) -> Evidence:
    if found.padded is None:
        return np.empty(0, np.int64), np.empty(0, bool)
    return found.objects.keys, found.counts > 0


def _from_boxes(boxes: Objects) -> Evidence:
    return boxes.keys, (boxes["width"] > 0) & (boxes["height"] > 0)


def _from_keypoints(objects: Objects) -> Evidence:
    points = objects.inner("points")
    return objects.keys, np.bincount(points.owners, points["state"] > 0, objects.count) > 0


def _from_boxes3d(boxes: Objects, cameras: pa.StructArray, axes: Axes) -> Evidence:
    """Judge by 3D boxes. One has left only if all of it lies beyond one edge, or beyond the lens's reach."""
    camera = Camera.of_batch(cameras.take(boxes.owners))
    outlines = camera.outline(boxes.corners(axes))
    u, v, _ = camera.project(outlines)
    is_beyond = np.array([u <= 0, v <= 0, u >= camera["width"], v >= camera["height"]]).all(axis=2).any(axis=0)
    if camera.is_distorted.any():
        is_beyond |= camera.is_out_of_reach(outlines)
    return boxes.keys, np.asarray(~(is_beyond & (outlines[..., 2] > 0).all(axis=1)))


_EVIDENCE = {kinds.BOXES2D: _from_boxes, kinds.CROWDS: _from_boxes, kinds.KEYPOINTS: _from_keypoints}


def _gone(rows: Array, *evidence: Evidence) -> Array:
    """The keys of the objects that left these rows, each judged by the first evidence that knows it."""
    if not evidence:
        return np.empty(0, np.int64)
    keys, is_inside = map(np.concatenate, zip(*evidence, strict=True)) if evidence[1:] else evidence[0]
    outside = (~is_inside).nonzero()[0]
    suspects = keys.take(outside)
    gone: Array = suspects.compress(first_places(keys, suspects) == outside)
    return gone if rows.all() else gone[rows[owners_and_ids(gone)[0]]]


def _measured(objects: Objects, found: MaskStatistics, rows: Array, update: Callable[..., Objects]) -> Objects:
    measured: Objects = in_rows(rows, update(objects, found.of(objects)), objects)
    return measured


def _measure_objects(flow: Flow, group: ObjectGroup, warp: Warp, before: Mapping[str, Entry]) -> None:
    """Remove the objects that `warp` took out of the frame, and measure the others on their mask."""
    chains = (each for each in flow.entries.values() if isinstance(each, WarpChain) and not each.fault)
    moved = {chain.column.name: chain for chain in chains if chain.warps[-1:] == (warp,)}
    lists = [moved[column.name] for column in group.lists if column.name in moved]
    mask = group.mask
    if mask and not (mask.name in moved and any(each.name in moved for each in TracedMask(flow, mask).listings())):
        mask = None
    departures = [_departures(flow, lists, mask, moved.get(group.view.camera or ""), warp)] if warp.traits.crops else []
    if mask:
        # What the mask cannot judge is judged after each warp, since a later one may bring its place back into view.
        if isinstance(earlier := before[mask.name], WarpChain):
            departures = [*earlier.departures, *departures]
        flow.amend(mask.name, departures=tuple(departures))
        _measure_on_mask(TracedMask(flow, mask), lists, departures)
    elif departures:
        for column in (chain.column for chain in lists):
            flow.amend(column.name, value=Without(flow.records(column.name), *departures))
            flow.redeclare(column.name, tight=column.tight and warp.is_idle)


def _measure_on_mask(mask: TracedMask, lists: Sequence[WarpChain], departures: Sequence[Host]) -> None:
    boxes = [chain.column for chain in lists if chain.column.kind == kinds.BOXES2D]
    found = {column.name: mask.measure(column) for column in boxes}
    evidence = [Host(_from_mask, each) for each in found.values() or [mask.measure(None)]]
    evidence += [Host(lambda gone: (gone, np.zeros(len(gone), bool)), each) for each in departures]
    gone = functools.cache(lambda crops: Host(_gone, in_any([each.moves for each in crops]), *evidence))
    for chain in lists:
        name, value = chain.column.name, chain.unmeasured
        if name in found and chain.crops:
            rows = in_any([each.moves for each in chain.crops])
            value = ObjectLists(Host(_measured, value.as_objects, found[name], rows, update=tightened))
        changes = [each.recounts for each in chain.warps if each.traits.recounts]
        if changes and name == mask.column.objects and chain.column.kind == kinds.INSTANCES:
            rows = in_any(changes)
            value = ObjectLists(Host(_measured, value.as_objects, mask.measure_alone(), rows, update=recounted))
        if chain.crops:
            value = Without(value, gone(chain.crops))
        mask.flow.entries[name] = chain.measured(value)


def _departures(flow: Flow, lists: Sequence[Entry], mask: Column | None, camera: Entry | None, warp: Warp) -> Host:
    """The keys of the objects that have left the frame, as far as the lists can tell."""
    flat = [entry for kind in _EVIDENCE for entry in lists if entry.column.kind == kind]
    evidence = [Host(_EVIDENCE[entry.column.kind], flow.objects(entry.column.name)) for entry in flat]
    solid = [entry.column for entry in lists if entry.column.kind == kinds.BOXES3D]
    judges = [*(entry.column for entry in flat), *([mask] if mask else [])]
    if camera and solid and all(flow.lacks(column.name) for column in judges):
        evidence += [Host(_from_boxes3d, flow.objects(each.name), camera.value, axes=Axes.of(each)) for each in solid]
    return Host(_gone, warp.moves, *evidence)
