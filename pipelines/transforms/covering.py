"""What labels become when rectangles hide a part of the image."""

import functools
import operator
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import PipelineError
from gtpipe.perception.labels.keys import first_places
from gtpipe.perception.labels.objects import HIDDEN, VISIBLE, Objects
from gtpipe.perception.labels.records import field_of
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import Flow, Host, Symbol, fed, read_pixels
from gtpipe.pipelines.trace.host import ObjectLists
from gtpipe.pipelines.transforms.geometry.pixel_rules import holding_ignored, ignored_id
from gtpipe.pipelines.transforms.mask_statistics import MaskStatistics, TracedMask, tightened
from gtpipe.pipelines.transforms.objects import put_ids, remove_objects
from gtpipe.pipelines.transforms.views import ObjectGroup, object_groups, views
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.ops.warps import pixel_numbers

_Evidence = tuple[Array, Array]
"""The keys of some objects, and the share of each that is still seen. It is NaN where that is unknown."""


@dataclass(frozen=True)
class Cover:
    """Rectangles over a frame."""

    flow: Flow
    corners: Host
    """(N, count, 4): left, top, right and bottom, in the frame's coordinates. All are 0 where nothing is hidden."""
    count: int

    def pixels(self, column: Column) -> Symbol:
        """(H, W): whether the centre of each of a column's pixels is hidden."""
        flow, values = self.flow, read_pixels(self.flow, column)
        own = Host(lambda corners, size: corners / np.tile(size, 2), self.corners, flow.pixel_size(column))
        y, x = (pixel_numbers(flow.ops, values, values.rank - back) + 0.5 for back in (2, 1))
        tests = (
            ((x >= left) & (x < right)) & ((y >= top) & (y < bottom))[:, None]
            for left, top, right, bottom in fed(own, [self.count, 4])
        )
        is_hidden: Symbol = functools.reduce(operator.or_, tests)
        return is_hidden

    def update_labels(self, image: Column, mask_fill: int) -> None:
        """Make the labels of an image's camera say what is still seen."""
        flow = self.flow
        view = next(each for each in views(flow) if image.name in each.names)
        if view.doubt:
            raise PipelineError(view.doubt)
        groups = [group for group in object_groups(flow) if group.view == view]
        before = [self._measured(group) for group in groups]
        for column in flow.usable(each for each in flow.of_kind(*kinds.IDS) if each.name in view.names):
            self._clear(column, mask_fill)
        for group, counts in zip(groups, before, strict=True):
            self._update_objects(group, counts, self._measured(group))
        changed = {each.name for each in flow.of_kind(*kinds.IDS, *kinds.OBJECT_LISTS) if each.name in view.names}
        for column in flow.of_kind(kinds.MAP, kinds.TENSOR, kinds.IMAGE):
            if column.derived_from in changed:
                flow.invalidate(column.name, f"hides a part of what '{column.name}' shows. Make it after this step.")
        for other in flow.usable(each for each in flow.of_kind(kinds.RGB) if each.name in view.names):
            # A copy that was made from the image goes out of date instead.
            if image.name not in (other.name, other.derived_from) and not flow.lacks(other.name):
                flow.invalidate(
                    other.name,
                    f"takes out of the labels what '{other.name}' still shows. "
                    "Leave it out with 'keep', or set labels = 'keep'.",
                )

    def _clear(self, mask: Column, mask_fill: int) -> None:
        fill, ids = ignored_id(mask, mask_fill), read_pixels(self.flow, mask, DataType.INT)
        put_ids(self.flow, ids.like(fill).where(self.pixels(mask), ids), holding_ignored(mask, fill), fill, fill)

    def _measured(self, group: ObjectGroup) -> dict[str | None, Host]:
        """The `MaskStatistics` for each list that has any, and under None those of all objects. Empty with no mask."""
        flow = self.flow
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

    def _update_objects(
        self, group: ObjectGroup, before: dict[str | None, Host], after: dict[str | None, Host]
    ) -> None:
        flow = self.flow
        if group.doubt:
            for column in group.lists:
                flow.invalidate(column.name, f"cannot tell which objects of '{column.name}' it hides. {group.doubt}")
            return
        evidence = [Host(_from_mask, before[None], after[None])] if before else []
        for column in (*group.usable(flow, kinds.BOXES2D), *group.usable(flow, kinds.CROWDS)):
            evidence.append(Host(_from_boxes, flow.objects(column.name), self.corners))
        shares = Host(_Shares, self.corners, *evidence)
        for column in flow.usable(group.lists):
            objects = flow.objects(column.name)
            if group.mask and column.name in before:
                counts = before[column.name], after[column.name]
                if column.kind == kinds.BOXES2D:
                    objects = Host(_tightened, objects, *counts, flow.pixel_size(group.mask))
                else:
                    objects = Host(_recounted, objects, *counts, shares)
            elif column.kind in _RULES:
                objects = Host(_RULES[column.kind], objects, shares)
            flow.amend(column.name, value=ObjectLists(objects))
        remove_objects(flow, group, Host(_Shares.gone, shares), None)


class _Shares:
    """How much is still seen of each object in a group of captures, by the first evidence that knows it."""

    def __init__(self, corners: Array, *evidence: _Evidence) -> None:
        self.corners = corners
        self._keys, self._shares = map(
            np.concatenate, zip((np.empty(0, np.int64), np.empty(0)), *evidence, strict=True)
        )

    def of(self, objects: Objects) -> Array:
        shares = np.append(self._shares, np.nan)[first_places(self._keys, objects.keys)]
        return np.where(self.corners[objects.owners].any(axis=(1, 2)), shares, 1.0)

    def gone(self) -> Array:
        suspects = self._keys[self._shares == 0]
        return np.asarray(suspects[self._shares[first_places(self._keys, suspects)] == 0])


def _from_mask(before: MaskStatistics, after: MaskStatistics) -> _Evidence:
    if before.padded is None:
        return np.empty(0, np.int64), np.empty(0)
    was_seen = before.counts > 0
    return before.objects.keys[was_seen], after.of(before.objects)[was_seen, 0] / before.counts[was_seen]


def _from_boxes(boxes: Objects, corners: Array) -> _Evidence:
    """A box tells only that its object is untouched, or wholly behind one rectangle."""
    start, size = np.split(boxes.boxes[:, None], 2, axis=2)
    low, high = np.split(corners[boxes.owners], 2, axis=2)
    is_touched = (np.maximum(start, low) < np.minimum(start + size, high)).all(axis=2).any(axis=1)
    is_inside = ((start >= low) & (start + size <= high)).all(axis=2).any(axis=1)
    return boxes.keys, np.where(is_touched, np.where(is_inside, 0.0, np.nan), 1.0)


def _tightened(boxes: Objects, before: MaskStatistics, after: MaskStatistics, pixel_size: Array) -> Objects:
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


def _changed(objects: Objects, field: str, where: Array, values: pa.Array) -> Objects:
    return objects.with_fields(**{field: pc.if_else(pa.array(where), values, field_of(objects.items, field))})


def _occlusion(objects: Objects, shares: _Shares) -> Objects:
    left = shares.of(objects)
    for field in ("percent_visible", "visibility_in_frame"):
        scaled = objects[field] * left
        objects = _changed(objects, field, (left != 1) & (objects[field] != 0), pa.array(scaled, mask=np.isnan(scaled)))
    return objects


def _attributes(objects: Objects, shares: _Shares) -> Objects:
    left = shares.of(objects)
    is_touched = pa.array(left < 1, mask=np.isnan(left))
    return _changed(objects, "occluded", left != 1, pc.or_kleene(field_of(objects.items, "occluded"), is_touched))


def _keypoints(objects: Objects, shares: _Shares) -> Objects:
    points = objects.inner("points")
    low, high = np.split(shares.corners[objects.owners[points.owners]], 2, axis=2)
    places = np.stack([points["x"], points["y"]], axis=1)[:, None]
    is_hidden = np.any(((places >= low) & (places < high)).all(axis=2), axis=1) & (points["state"] == VISIBLE)
    return objects.with_fields(points=points.with_fields(state=np.where(is_hidden, HIDDEN, points["state"])).to_arrow())


_RULES = {
    kinds.INSTANCES: _uncounted,
    kinds.OCCLUSION: _occlusion,
    kinds.ATTRIBUTES: _attributes,
    kinds.KEYPOINTS: _keypoints,
}
