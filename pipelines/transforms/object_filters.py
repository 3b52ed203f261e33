"""The tests of `filter_objects`. Each says which objects it could judge, and which of those fail."""

import functools
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gtpipe.perception.labels.objects import VISIBLE, Objects, first_places, owners_and_ids
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace.flow import Flow
from gtpipe.pipelines.trace.host import Host
from gtpipe.pipelines.transforms.families import descendant_keys, hierarchy_of, measure_families
from gtpipe.pipelines.transforms.geometry.warp_chain import WarpChain
from gtpipe.pipelines.transforms.mask_statistics import MaskStatistics, required_listing, to_frame
from gtpipe.pipelines.transforms.objects import with_labels
from gtpipe.pipelines.transforms.views import ObjectGroup, object_groups

_NO_KEYS = np.empty(0, np.int64)


class Verdict(NamedTuple):
    """The result of a test, as keys of objects. One that neither `passed` nor `failed` could not be tested."""

    passed: Array = _NO_KEYS
    failed: Array = _NO_KEYS
    has_nulls: bool = False
    """Some object has a record of the right kind, but no value in it."""


def evidence(flow: Flow, group: ObjectGroup, kind: Kind) -> list[Column]:
    """The lists of a kind that these captures have for a group's objects. One camera's masks paint the same ids."""
    others = [each for each in object_groups(flow) if each.view == group.view and group.view.camera]
    own = [column for column in group.lists if column.kind == kind]
    columns = own or [column for each in others for column in each.lists if column.kind == kind]
    return [flow.column(column.name) for column in flow.preferred(columns) if not flow.lacks(column.name)]


def by_margin(flow: Flow, columns: Sequence[Column], margin: Callable[[Objects], Array]) -> Host:
    """Trace a test that an object fails if `margin` is negative for any of its records. NaN means no value."""

    def verdict(*columns: pa.ListArray) -> Verdict:
        lists = list(map(Objects.of, columns))
        keys = np.concatenate([_NO_KEYS, *(each.keys for each in lists)])
        margins = np.concatenate([np.empty(0), *map(margin, lists)])
        return Verdict(keys[margins >= 0], keys[margins < 0], bool(np.isnan(margins).any()))

    return Host(verdict, *(flow.records(column.name) for column in columns))


def by_pixels(flow: Flow, group: ObjectGroup, least: int) -> tuple[Host, bool]:
    """The test of an object's pixel count, and whether these captures count pixels at all.

    Where nothing counts them, a box with a smaller area than the limit still fails.
    """
    boxes = evidence(flow, group, kinds.BOXES2D)
    areas = by_margin(flow, boxes, lambda each: each["width"] * each["height"] - least)
    mask = group.mask and flow.column(group.mask.name)
    if mask and not flow.lacks(mask.name):
        counts = _on_mask(flow, group, mask, areas, least)
    elif lists := evidence(flow, group, kinds.INSTANCES):
        relatives = Host(descendant_keys, hierarchy_of(flow, mask))
        counts = Host(functools.partial(_as_listed, least=least), relatives, flow.records(lists[0].name))
    else:
        return Host(_unless_too_small, Host(Verdict), areas), False
    return Host(_unless_too_small, counts, areas), True


def _unless_too_small(counts: Verdict, areas: Verdict) -> Verdict:
    return counts._replace(failed=np.setdiff1d(np.union1d(counts.failed, areas.failed), counts.passed))


def _on_mask(flow: Flow, group: ObjectGroup, mask: Column, areas: Host, least: int) -> Host:
    """Test pixel counts on the mask. An object whose box is loose can pass, but not fail."""
    lists = flow.usable(group.lists)
    boxes: Sequence[Column | None] = [column for column in lists if column.kind == kinds.BOXES2D] or [None]
    paintable = with_labels(flow, [column for column in lists if column.kind != kinds.OCCLUSION], mask.labels.values())

    joints = (WarpChain.of(flow, column.name).objects for column in lists if column.kind == kinds.KEYPOINTS)
    paintable = Host(_without_visible_joints, paintable, *joints)

    def verdict(
        listed_objects: pa.ListArray, paintable: Array, areas: Verdict, scale: Array, *found: MaskStatistics
    ) -> Verdict:
        listed, passed, measured, loose = Objects.of(listed_objects), [], [], []
        for exact, at_least in zip(found[::2], found[1::2], strict=True):
            assert at_least.stats is not None
            passed.append(at_least.objects.keys[at_least.stats[:, 0] * scale.prod() >= least])
            measured.append(exact.objects.keys)
            loose.append(np.setdiff1d(at_least.objects.keys, exact.objects.keys))
        # An object of a class that the mask paints has no pixel if it is neither listed there nor seen otherwise.
        unseen = np.setdiff1d(paintable[~listed.is_null[owners_and_ids(paintable)[0]]], areas.passed)
        failed = np.setdiff1d(np.concatenate([*measured, unseen]), np.concatenate([*passed, *loose]))
        return Verdict(np.concatenate(passed), failed)

    measured = [measure_families(flow, mask, column, with_loose) for column in boxes for with_loose in (False, True)]
    return Host(
        verdict,
        WarpChain.of(flow, required_listing(flow, mask)).objects,
        paintable,
        areas,
        to_frame(flow, mask),
        *measured,
    )


def _without_visible_joints(keys: Array, *columns: pa.ListArray) -> Array:
    for objects in map(Objects.of, columns):
        points = objects.inner("points")
        keys = np.setdiff1d(keys, objects.keys[points.owners[points["state"] == VISIBLE]])
    return keys


def _as_listed(relatives: tuple[Array, Array], lists: pa.ListArray, least: int) -> Verdict:
    """Test the source's own pixel counts. A parent fails only if all its descendants are counted."""
    objects, (parents, children) = Objects.of(lists), relatives
    own = objects["visible_pixels"].astype(float)
    at = first_places(objects.keys, parents)
    at, added = at[at >= 0], np.append(own, np.nan)[objects.find(children[at >= 0])]
    totals = own + np.bincount(at, np.nan_to_num(added), len(own))
    is_whole = np.bincount(at, np.isnan(added), len(own)) == 0
    return Verdict(objects.keys[totals >= least], objects.keys[is_whole & (totals < least)], bool(np.isnan(own).any()))
