"""An occluder of any shape, such as pasted objects: flagged pixels over an instance mask."""

import itertools
import math

import numpy as np

from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import Flow, Host, Symbol, fed, read_pixels, write_pixels
from gtpipe.pipelines.transforms.objects import listed_in
from gtpipe.pipelines.transforms.views import object_groups
from gtpipe.pipelines.transforms.visibility import Evidence, Visibility
from gtpipe.sentis.enums import DataType

_AROUND = np.array(sorted(itertools.product(range(-2, 3), repeat=2), key=lambda each: math.hypot(*each)))
"""The pixels around a joint's, as dx and dy, nearest first. A joint on an outline may lie just beside its object."""


def occlude(flow: Flow, mask: Column, is_covered: Symbol, is_occluded: Host, keeps_unpainted: bool = True) -> None:
    """Clear the flagged pixels of a flow's only instance mask, and make its lists say what is still seen.

    `is_occluded` tells which captures may have such pixels. An object that the mask does not show is judged by its
    box, or without `keeps_unpainted` is removed.
    """
    ids, scale, size = read_pixels(flow, mask, DataType.INT), flow.pixel_size(mask), flow.size_of(mask)
    assert size

    def hides_joints(objects: Host) -> Host:
        places = fed(Host(_places_of_joints, objects, size.values, scale), [None, len(_AROUND)], DataType.INT)
        return Host(_is_behind, objects, *(_values_at(each, places) for each in (ids, is_covered)))

    def of_boxes(boxes: Host) -> Host:
        windows = Host(_windows, boxes, size.values, scale)
        places = fed(Host(_places_of_corners, boxes, windows, size.values), [None, 4], DataType.INT)
        return Host(_from_boxes, boxes, windows, _values_at(summed_areas, places))

    summed_areas = is_covered.astype(int).apply("cum_sum", 0).apply("cum_sum", 1)
    measured = [Visibility(flow, group) for group in object_groups(flow)]
    write_pixels(flow, ids.where(~is_covered, 0), mask, size, mask.element_type)
    for visibility in measured:
        if keeps_unpainted:
            boxes = (each for each in visibility.group.usable(flow, kinds.BOXES2D, kinds.CROWDS) if not each.tight)
            evidence = [of_boxes(flow.objects(each.name)) for each in boxes]
        else:
            listed = listed_in(flow, flow.usable(visibility.group.lists))
            evidence = [Host(lambda keys: Evidence(keys, np.zeros(len(keys))), listed)]
        visibility.update(is_occluded, evidence, hides_joints)


def _values_at(plane: Symbol, places: Symbol) -> Symbol:
    return plane.reshape([-1]).apply("gather", places, 0)


def _windows(boxes: Objects, sizes: Array, scale: Array) -> Array:
    """(N, 4): the left, top, right and bottom of the mask's pixels whose centres each box holds."""
    start, size = np.hsplit(np.nan_to_num(boxes.boxes), 2)
    return np.hstack([np.rint(each / scale).clip(0, sizes[0]) for each in (start, start + size)]).astype(np.int32)


def _places_of_corners(boxes: Objects, windows: Array, sizes: Array) -> Array:
    """For each capture, where the flattened summed-area table has the sums up to each window's four corners."""
    left, top, right, bottom = (windows.T - 1).clip(0)
    places = [y * sizes[0, 0] + x for y in (top, bottom) for x in (left, right)]
    return boxes.padded(np.stack(places, axis=1).astype(np.int32))


def _from_boxes(boxes: Objects, windows: Array, sums: Array) -> Evidence:
    left, top, right, bottom = windows.T
    has_pixels = np.stack([(x > 0) & (y > 0) for y in (top, bottom) for x in (left, right)], axis=1)
    covered = (boxes.unpadded(sums) * has_pixels) @ [1, -1, -1, 1]
    return Evidence.of_boxes(boxes, covered > 0, covered == (right - left) * (bottom - top))


def _places_of_joints(objects: Objects, sizes: Array, scale: Array) -> Array:
    """For each capture, the places of the pixels around each joint in the flattened mask."""
    joints, (width, height) = _joints(objects), sizes[0]
    x, y = (np.nan_to_num(joints[name]) // step for name, step in zip("xy", scale, strict=True))
    x, y = x[:, None] + _AROUND[:, 0], y[:, None] + _AROUND[:, 1]
    return joints.padded((y.clip(0, height - 1) * width + x.clip(0, width - 1)).astype(np.int32))


def _is_behind(objects: Objects, ids: Array, is_covered: Array) -> Array:
    """A joint is hidden with the nearest pixel of its object, or with its own pixel if none is around."""
    joints, owners = _joints(objects), objects.ids.repeat(objects.inner("points").lengths)
    nearest = (joints.unpadded(ids) == owners[:, None]).argmax(axis=1)
    return np.asarray(joints.unpadded(is_covered)[np.arange(len(nearest)), nearest] != 0)


def _joints(objects: Objects) -> Objects:
    """All the joints of each capture, as one list."""
    points = objects.inner("points")
    return Objects(points.items, points.offsets[objects.offsets], objects.is_null)
