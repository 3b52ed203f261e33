"""After a warp: which objects are still in the frame, and their boxes and pixel counts on the new mask."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence

import numpy as np
import pyarrow as pa

from gtpipe.perception.labels.geometry import project
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace.flow import Entry, Flow
from gtpipe.pipelines.trace.host import Host
from gtpipe.pipelines.trace.records import Lists, first_places, in_rows, owners_and_ids, without
from gtpipe.pipelines.transforms.geometry.views import ObjectGroup
from gtpipe.pipelines.transforms.geometry.warp import Warp, in_any
from gtpipe.pipelines.transforms.mask_statistics import MaskStatistics, census, listing, recounted, tightened
from gtpipe.pipelines.transforms.outlines import extents
from gtpipe.pipelines.transforms.rays import camera_fields, corners_of

Evidence = tuple[Array, Array]
"""The keys of some objects, and whether each is in the frame."""


def _from_mask(found: MaskStatistics) -> Evidence:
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


def _from_departures(gone: Array) -> Evidence:
    return gone, np.zeros(len(gone), bool)


_EVIDENCE: dict[Kind, Callable[[pa.ListArray], Evidence]] = {
    kinds.BOXES2D: _from_boxes,
    kinds.KEYPOINTS: _from_keypoints,
}
_WITNESSES = kinds.INSTANCE, kinds.INSTANCES, *_EVIDENCE


def _gone(rows: Array, *evidence: Evidence) -> Array:
    """The keys of the objects that left these rows, each judged by the first evidence that knows it."""
    if not evidence:
        return np.empty(0, np.int64)
    keys, is_inside = (np.concatenate(part) for part in zip(*evidence, strict=True))
    outside = np.flatnonzero(~is_inside)
    gone: Array = keys[outside[first_places(keys, keys[outside]) == outside]]
    return gone if rows.all() else gone[rows[owners_and_ids(gone)[0]]]


def _measured(
    update: Callable[[Lists, Array], Lists], lists: pa.ListArray, found: MaskStatistics, rows: Array
) -> pa.ListArray:
    objects = Lists.of(lists)
    return in_rows(rows, update(objects, found.of(objects)).to_arrow(), lists)


def settle_objects(flow: Flow, left: Collection[str]) -> None:
    """Before a warp. Lists are measured once after a run of warps, but only if all that judges them goes along."""
    if not flow.witnesses <= {each.value for name, each in flow.entries.items() if not (name in left or each.fault)}:
        flow.entries.update(
            {name: dataclasses.replace(e, members=None) for name, e in flow.entries.items() if e.members}
        )


def note_witnesses(flow: Flow) -> None:
    """After a warp, for the next `settle_objects`."""
    moved = (entry for entry in flow.entries.values() if entry.warps and not entry.fault)
    flow.witnesses = {entry.value for entry in moved if entry.column.kind in _WITNESSES}


def measure_objects(flow: Flow, group: ObjectGroup, warp: Warp, before: Mapping[str, Entry]) -> None:
    """Bring the lists that `warp` has just moved into line with their mask and with each other."""
    moved = {name: entry for name, entry in flow.entries.items() if entry.warps[-1:] == (warp,) and not entry.fault}
    lists = [moved[column.name] for column in group.lists if column.name in moved]
    mask = group.mask
    if mask and not (mask.name in moved and listing(flow, mask) in moved):
        mask = None
    departures = [_departures(flow, lists, mask, moved.get(group.view.camera or ""), warp)] if warp.traits.crops else []
    if mask is None:
        for entry in lists:
            if departures:
                flow.change_records(entry.column.name, without, *departures)
            if departures and entry.column.tight and not warp.is_idle:
                flow.redeclare(entry.column.name, tight=False)
        return
    # What the mask cannot judge is judged after each warp, since a later one may bring its place back into view.
    departures = [*flow.shared.get(("departures", before[mask.name].value), ()), *departures]
    flow.shared["departures", moved[mask.name].value] = departures
    boxes = [entry.column for entry in lists if entry.column.kind == kinds.BOXES2D]
    found = {column.name: extents(flow, mask, column) for column in boxes}
    evidence = [Host(_from_mask, each) for each in found.values() or [extents(flow, mask, None)]]
    evidence += [Host(_from_departures, each) for each in departures]
    gone = functools.cache(lambda cuts: Host(_gone, in_any([each.moves for each in cuts]), *evidence))
    for entry in lists:
        assert isinstance(entry.value, Host)
        name, value = entry.column.name, entry.value
        cuts = tuple(each for each in entry.warps if each.traits.crops)
        if name in found and cuts:
            rows = in_any([each.moves for each in cuts])
            value = Host(functools.partial(_measured, tightened), value, found[name], rows)
        changes = [each.recounts for each in entry.warps if each.traits.recounts]
        if changes and name == mask.objects and entry.column.kind == kinds.INSTANCES:
            value = Host(functools.partial(_measured, recounted), value, census(flow, mask, name), in_any(changes))
        if cuts:
            value = Host(without, value, gone(cuts))
        flow.entries[name] = dataclasses.replace(entry, value=value, members=entry.value)


def _departures(flow: Flow, lists: Sequence[Entry], mask: Column | None, camera: Entry | None, warp: Warp) -> Host:
    """The keys of the objects that have left the frame, as far as the lists can tell."""
    flat = [entry for kind in _EVIDENCE for entry in lists if entry.column.kind == kind]
    evidence = [Host(_EVIDENCE[entry.column.kind], entry.value) for entry in flat]
    solid = [entry for entry in lists if entry.column.kind == kinds.BOXES3D]
    judges = [*(entry.column for entry in flat), *([mask] if mask else [])]
    if camera and solid and all(flow.lacks(column.name) for column in judges):
        for entry in solid:
            evidence.append(Host(functools.partial(_from_boxes3d, axes=entry.column.axes), entry.value, camera.value))
    return Host(_gone, warp.moves, *evidence)
