"""Bringing lists of objects up to date after an occluder has hidden some of their pixels."""

from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.labels.keys import first_places
from gtpipe.perception.labels.objects import HIDDEN, VISIBLE, Objects
from gtpipe.perception.labels.records import field_of
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.trace import Flow, Host
from gtpipe.pipelines.trace.host import ObjectLists
from gtpipe.pipelines.transforms.mask_statistics import MaskStatistics, TracedMask, tightened
from gtpipe.pipelines.transforms.objects import remove_objects
from gtpipe.pipelines.transforms.views import ObjectGroup


class Evidence(NamedTuple):
    """The share of some objects that is still seen. It is NaN where that is unknown."""

    keys: Array
    shares: Array

    @classmethod
    def of_boxes(cls, boxes: Objects, is_touched: Array, is_hidden: Array) -> "Evidence":
        """A box tells only that its object is untouched, or wholly hidden."""
        return cls(boxes.keys, np.where(is_touched, np.where(is_hidden, 0.0, np.nan), 1.0))


_NO_EVIDENCE = Evidence(np.empty(0, np.int64), np.empty(0))


class Visibility:
    """Measures a group's objects. Make it before the occluder's pixels are cleared in the mask, and `update` after."""

    def __init__(self, flow: Flow, group: ObjectGroup) -> None:
        self._flow, self.group = flow, group
        self._before = self._measured()

    def _measured(self) -> dict[str | None, Host]:
        """The `MaskStatistics` for each list that has any, and under None those of all objects. Empty with no mask."""
        flow, group = self._flow, self.group
        if not (group.mask and flow.is_usable(group.mask.name)):
            return {}
        mask = TracedMask(flow, flow.column(group.mask.name))
        if not flow.usable(mask.listings()):
            return {}
        mask.pin_families()
        boxes = group.usable(flow, kinds.BOXES2D)
        found: dict[str | None, Host] = {each.name: mask.measure(each) for each in boxes}
        found[None] = mask.measure(boxes[0] if boxes else None, with_loose=True)
        own = (each for each in group.usable(flow, kinds.INSTANCES) if each.name == group.mask.objects)
        return found | {each.name: mask.measure_alone() for each in own}

    def update(self, is_occluded: Host, evidence: Iterable[Host], hides_joints: Callable[[Host], Host]) -> None:
        """Make the lists say what is still seen, and remove the objects that are wholly hidden.

        Args:
            is_occluded: for each capture, whether it has an occluder at all.
            evidence: the `Evidence` for objects that the mask does not show.
            hides_joints: takes the `Objects` of a column of keypoints, and flags the joints behind the occluder.
        """
        flow, group = self._flow, self.group
        if group.doubt:
            for column in group.lists:
                flow.invalidate(column.name, f"cannot tell which objects of '{column.name}' it hides. {group.doubt}")
            return
        before, after = self._before, self._measured()
        of_mask = [Host(_from_mask, before[None], after[None])] if before else []
        shares = Host(_Shares, is_occluded, *of_mask, *evidence)
        for column in flow.usable(group.lists):
            objects = flow.objects(column.name)
            if group.mask and column.name in before:
                statistics = before[column.name], after[column.name]
                if column.kind == kinds.BOXES2D:
                    objects = Host(_tightened, objects, *statistics, flow.pixel_size(group.mask))
                else:
                    objects = Host(_recounted, objects, *statistics, shares)
            elif column.kind == kinds.KEYPOINTS:
                objects = Host(_with_hidden_joints, objects, hides_joints(objects))
            elif column.kind in _RULES:
                objects = Host(_RULES[column.kind], objects, shares)
            flow.amend(column.name, value=ObjectLists(objects))
        remove_objects(flow, group, Host(_Shares.gone, shares), None)


class _Shares:
    """How much is still seen of each object in a group of captures, by the first evidence that knows it."""

    def __init__(self, is_occluded: Array, *evidence: Evidence) -> None:
        self._is_occluded = is_occluded
        self._keys, self._shares = map(np.concatenate, zip(_NO_EVIDENCE, *evidence, strict=True))

    def of(self, objects: Objects) -> Array:
        shares = np.append(self._shares, np.nan)[first_places(self._keys, objects.keys)]
        return np.where(self._is_occluded[objects.owners], shares, 1.0)

    def gone(self) -> Array:
        suspects = self._keys[self._shares == 0]
        return np.asarray(suspects[self._shares[first_places(self._keys, suspects)] == 0])


def _from_mask(before: MaskStatistics, after: MaskStatistics) -> Evidence:
    if before.padded is None:
        return _NO_EVIDENCE
    was_seen = before.counts > 0
    return Evidence(before.objects.keys[was_seen], after.of(before.objects)[was_seen, 0] / before.counts[was_seen])


def _tightened(boxes: Objects, before: MaskStatistics, after: MaskStatistics, pixel_size: Array) -> Objects:
    """A box whose pixels still reach as far stays, since it may be finer than the mask."""
    old, new = before.of(boxes), after.of(boxes)
    is_same = (old[:, 1:] == new[:, 1:]).all(axis=1, keepdims=True)
    return tightened(boxes, np.where(is_same, -1, new * [1, *pixel_size, *pixel_size]))


def _recounted(instances: Objects, before: MaskStatistics, after: MaskStatistics, shares: _Shares) -> Objects:
    if before.padded is None:
        return _uncounted(instances, shares)
    old, new = before.of(instances)[:, 0], after.of(instances)[:, 0]
    return _changed(instances, "visible_pixels", old != new, pa.array(new, pa.int64()))


def _uncounted(instances: Objects, shares: _Shares) -> Objects:
    return _changed(instances, "visible_pixels", shares.of(instances) != 1, pa.nulls(instances.count, pa.int64()))


def _less_visible(objects: Objects, shares: _Shares) -> Objects:
    left = shares.of(objects)
    for field in ("percent_visible", "visibility_in_frame"):
        scaled = objects[field] * left
        objects = _changed(objects, field, (left != 1) & (objects[field] != 0), pa.array(scaled, mask=np.isnan(scaled)))
    return objects


def _marked_occluded(objects: Objects, shares: _Shares) -> Objects:
    left = shares.of(objects)
    is_touched = pa.array(left < 1, mask=np.isnan(left))
    return _changed(objects, "occluded", left != 1, pc.or_kleene(field_of(objects.items, "occluded"), is_touched))


def _changed(objects: Objects, field: str, where: Array, values: pa.Array) -> Objects:
    return objects.with_fields(**{field: pc.if_else(pa.array(where), values, field_of(objects.items, field))})


def _with_hidden_joints(objects: Objects, is_behind: Array) -> Objects:
    points = objects.inner("points")
    states = np.where(is_behind & (points["state"] == VISIBLE), HIDDEN, points["state"])
    return objects.with_fields(points=points.with_fields(state=states).to_arrow())


_RULES = {kinds.INSTANCES: _uncounted, kinds.OCCLUSION: _less_visible, kinds.ATTRIBUTES: _marked_occluded}
