"""After a warp: which objects are still in the frame, and their boxes and pixel counts on the new mask."""

import dataclasses
import functools
from collections.abc import Callable, Collection

import numpy as np
import pyarrow as pa

from gtpipe.perception import kinds
from gtpipe.perception.element_type import Array
from gtpipe.perception.geometry import project
from gtpipe.perception.kinds import Kind
from gtpipe.pipelines.census import Census, census, listing, recounted, tightened
from gtpipe.pipelines.flow import Flow
from gtpipe.pipelines.geometry.warp import Warp
from gtpipe.pipelines.host import Host
from gtpipe.pipelines.rays import camera_fields, corners_of
from gtpipe.pipelines.records import Lists, first_places, without

Evidence = tuple[Array, Array]
"""The keys of some objects, and whether each is in the frame."""


def _from_mask(found: Census) -> Evidence:
    if found.stats is None:
        return np.empty(0, np.int64), np.empty(0, bool)
    return found.objects.keys, found.stats[:, 0] > 0


def _from_boxes(lists: pa.ListArray) -> Evidence:
    boxes = Lists.of(lists)
    return boxes.keys, (boxes["width"] > 0) & (boxes["height"] > 0)


def _from_keypoints(lists: pa.ListArray) -> Evidence:
    objects = Lists.of(lists)
    points = objects.inner("points")
    return objects.keys, np.bincount(points.owners, points["state"] > 0, len(objects.owners)) > 0


def _from_boxes3d(lists: pa.ListArray, cameras: pa.StructArray, axes: str | None) -> Evidence:
    """A box has left only if all its corners lie beyond one edge."""
    boxes = Lists.of(lists)
    camera = camera_fields(cameras.take(boxes.owners))
    u, v, in_front = project(corners_of(boxes, axes), camera, "opencv")
    beyond = np.array([u <= 0, v <= 0, u >= camera["width"], v >= camera["height"]]) & in_front
    return boxes.keys, ~beyond.all(axis=2).any(axis=0)


_EVIDENCE: dict[Kind, Callable[[pa.ListArray], Evidence]] = {
    kinds.BOXES2D: _from_boxes,
    kinds.KEYPOINTS: _from_keypoints,
}
_WITNESSES = kinds.INSTANCE, kinds.INSTANCES, *_EVIDENCE


def _gone(*evidence: Evidence) -> Array:
    """The keys of the objects that left, each judged by the first evidence that knows it."""
    keys, is_inside = (np.concatenate(part) for part in zip(*evidence, strict=True))
    outside = np.flatnonzero(~is_inside)
    gone: Array = keys[outside[first_places(keys, keys[outside]) == outside]]
    return gone


def _measured(update: Callable[[Lists, Array], Lists], lists: pa.ListArray, *found: Census) -> pa.ListArray:
    objects = Lists.of(lists)
    stats = functools.reduce(lambda a, b: np.where(a < 0, b, a), (each.of(objects) for each in found))
    return update(objects, stats).to_arrow()


def settle_objects(flow: Flow, left: Collection[str]) -> None:
    """Before a warp. Lists are measured once after a run of warps, but only if all that judges them goes along."""
    if not flow.witnesses <= {entry.value for name, entry in flow.entries.items() if name not in left}:
        flow.entries.update(
            {name: dataclasses.replace(e, members=None) for name, e in flow.entries.items() if e.members}
        )


def measure_objects(flow: Flow, warp: Warp) -> None:
    """Bring the lists that `warp` has just moved into line with the masks and with each other."""
    moved = {name: entry for name, entry in flow.entries.items() if entry.warps[-1:] == (warp,) and not entry.fault}
    lists = {name: entry for name, entry in moved.items() if entry.column.kind in kinds.OBJECT_LISTS}
    censuses = {
        mask.name: census(flow, mask, listed)
        for mask in flow.of_kind(kinds.INSTANCE)
        if mask.name in moved and (listed := listing(flow, mask)) in lists
    }
    evidence = [Host(_from_mask, found) for found in censuses.values()]
    for kind, witness in _EVIDENCE.items():
        evidence += [Host(witness, entry.value) for entry in lists.values() if entry.column.kind == kind]
    cameras = [entry.value for entry in moved.values() if entry.column.kind == kinds.CAMERA]
    if cameras and not evidence:
        for entry in lists.values():
            if entry.column.kind == kinds.BOXES3D:
                evidence.append(Host(functools.partial(_from_boxes3d, axes=entry.column.axes), entry.value, cameras[0]))
    gone = Host(_gone, *evidence)
    for name, entry in lists.items():
        assert isinstance(entry.value, Host)
        value, traits = entry.value, [each.traits for each in entry.warps]
        is_cut = any(each.crops or not each.is_aligned for each in traits)
        own_masks = [found for mask, found in censuses.items() if flow.column(mask).objects == name]
        if entry.column.kind == kinds.BOXES2D and is_cut and censuses:
            value = Host(functools.partial(_measured, tightened), value, *censuses.values())
        if own_masks and (is_cut or not all(each.whole_pixels for each in traits)):
            value = Host(functools.partial(_measured, recounted), value, *own_masks)
        if evidence and any(each.crops for each in (traits if censuses else [warp.traits])):
            value = Host(without, value, gone)
        flow.entries[name] = dataclasses.replace(entry, value=value, members=entry.value if censuses else None)
    flow.witnesses = {flow.entries[name].value for name in moved if flow.entries[name].column.kind in _WITNESSES}
