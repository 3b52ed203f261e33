"""Covering some pixels of a capture, and bringing its lists of objects up to date."""

import dataclasses
import itertools
import math

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.labels.keys import union
from gtpipe.perception.labels.objects import HIDDEN, VISIBLE, Objects
from gtpipe.perception.labels.records import field_of
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import Entry, Flow, Host, Symbol, fed, read_pixels, write_pixels
from gtpipe.pipelines.trace.host import ObjectLists
from gtpipe.pipelines.transforms.mask_statistics import MaskStatistics, TracedMask, tightened
from gtpipe.pipelines.transforms.views import painted_by
from gtpipe.sentis.enums import DataType

_AROUND = np.array(sorted(itertools.product(range(-2, 3), repeat=2), key=lambda each: math.hypot(*each)))
"""The pixels around a joint's, as dx and dy, nearest first. A joint on an outline may lie just beside its object."""


@dataclasses.dataclass(frozen=True)
class _Change:
    """The same objects' statistics before and after some pixels were covered."""

    before: MaskStatistics
    after: MaskStatistics

    def counts(self, objects: Objects) -> tuple[Array, Array]:
        """Each object's pixels before and after. Both are -1 for one that was not measured."""
        return self.before.of(objects)[:, 0], self.after.of(objects)[:, 0]

    def hidden(self, keeps_unpainted: bool) -> Array:
        """The keys of the objects that have no pixel left, perhaps but for those that had none."""
        before, after = self.counts(self.before.objects)
        return np.asarray(self.before.objects.keys[(after == 0) & ((before > 0) | (not keeps_unpainted))])


def occlude(flow: Flow, mask: Column, is_covered: Symbol, keeps_unpainted: bool = True) -> None:
    """Clear the flagged pixels of an instance mask. What is known of objects that lose none stays as it is."""
    traced = TracedMask(flow, mask)
    traced.pin_families()
    boxes = flow.usable(painted_by(flow, mask, kinds.BOXES2D))

    def measured() -> list[Host]:
        """Each object alone; then with its descendants, by each column of boxes."""
        lists: list[Column | None] = [*boxes] or [None]
        return [traced.measure_alone(lists[0]), *(traced.measure(each, with_loose=True) for each in lists)]

    before, scale, size = measured(), flow.pixel_size(mask), flow.size_of(mask)
    assert size
    ids = read_pixels(flow, mask, DataType.INT)
    write_pixels(flow, ids.where(~is_covered, 0), mask, size, mask.element_type)
    alone, *families = (Host(_Change, *pair) for pair in zip(before, measured(), strict=True))
    hidden = Host(lambda *each: union(*(change.hidden(keeps_unpainted) for change in each)), *families)

    updated = {}
    for column in flow.usable(flow.of_kind(*kinds.OBJECT_LISTS)):
        objects = flow.objects(column.name)
        if column in boxes:
            objects = Host(_shrunk_boxes, objects, families[boxes.index(column)], traced.measure(column), scale)
        elif column.kind == kinds.KEYPOINTS:
            places = fed(Host(_places_of_joints, objects, size.values, scale), [None, len(_AROUND)], DataType.INT)
            around = (each.reshape([-1]).apply("gather", places, 0) for each in (ids, is_covered))
            objects = Host(_hidden_joints, objects, *around)
        elif column.kind == kinds.INSTANCES:
            objects = Host(_recounted, objects, alone)
        elif column.kind in (kinds.OCCLUSION, kinds.ATTRIBUTES):
            objects = Host(_less_visible if column.kind == kinds.OCCLUSION else _marked_occluded, objects, families[0])
        updated[column.name] = Entry(column, ObjectLists(Host(Objects.without, objects, hidden)))
    for entry in updated.values():
        flow.put(entry)


def _shrunk_boxes(boxes: Objects, change: _Change, tight: MaskStatistics, scale: Array) -> Objects:
    """Measure the boxes that lost pixels. One that was larger than its pixels is not in `tight`, and stays."""
    before, after = change.counts(boxes)
    return tightened(boxes, np.where((after < before)[:, None], tight.of(boxes) * [1, *scale, *scale], -1))


def _recounted(instances: Objects, change: _Change) -> Objects:
    before, after = change.counts(instances)
    counts = pc.if_else(after < before, pa.array(after, pa.int64()), field_of(instances.items, "visible_pixels"))
    return instances.with_fields(visible_pixels=counts)


def _less_visible(occlusion: Objects, change: _Change) -> Objects:
    before, after = change.counts(occlusion)
    left = np.where(after < before, after / before.clip(1), 1.0)
    return occlusion.with_fields(
        **{name: occlusion[name] * left for name in ("percent_visible", "visibility_in_frame")}
    )


def _marked_occluded(attributes: Objects, change: _Change) -> Objects:
    before, after = change.counts(attributes)
    return attributes.with_fields(occluded=pc.if_else(after < before, True, field_of(attributes.items, "occluded")))


def _places_of_joints(objects: Objects, sizes: Array, scale: Array) -> Array:
    """For each capture, the places of the pixels around each joint in the flattened mask."""
    joints, (width, height) = _joints(objects), sizes[0]
    x, y = (np.nan_to_num(joints[name]) // step for name, step in zip("xy", scale, strict=True))
    x, y = x[:, None] + _AROUND[:, 0], y[:, None] + _AROUND[:, 1]
    return joints.padded((y.clip(0, height - 1) * width + x.clip(0, width - 1)).astype(np.int32))


def _hidden_joints(objects: Objects, ids: Array, is_covered: Array) -> Objects:
    """A joint is hidden with the nearest pixel of its object, or with its own pixel if none is around."""
    points, joints = objects.inner("points"), _joints(objects)
    nearest = (joints.unpadded(ids) == objects["instance_id"].repeat(points.lengths)[:, None]).argmax(axis=1)
    is_hidden = (joints.unpadded(is_covered)[np.arange(len(nearest)), nearest] != 0) & (points["state"] == VISIBLE)
    return objects.with_fields(points=points.with_fields(state=np.where(is_hidden, HIDDEN, points["state"])).to_arrow())


def _joints(objects: Objects) -> Objects:
    """All the joints of each capture, as one list."""
    points = objects.inner("points")
    return Objects(points.items, points.offsets[objects.offsets], objects.is_null)
