"""Rectangles as an occluder. Their corners tell what they hide even where there is no mask."""

import functools
import operator
from dataclasses import dataclass

import numpy as np

from gtpipe.errors import PipelineError
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import Flow, Host, Symbol, fed, read_pixels
from gtpipe.pipelines.transforms.geometry.pixel_rules import holding_ignored, ignored_id
from gtpipe.pipelines.transforms.objects import put_ids
from gtpipe.pipelines.transforms.views import object_groups, views
from gtpipe.pipelines.transforms.visibility import Evidence, Visibility
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.ops.warps import pixel_numbers


@dataclass(frozen=True)
class Rectangles:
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
        measured = [Visibility(flow, group) for group in object_groups(flow) if group.view == view]
        for column in flow.usable(each for each in flow.of_kind(*kinds.IDS) if each.name in view.names):
            self._clear(column, mask_fill)
        is_occluded = Host(lambda corners: corners.any(axis=(1, 2)), self.corners)
        for visibility in measured:
            boxes = (each for kind in (kinds.BOXES2D, kinds.CROWDS) for each in visibility.group.usable(flow, kind))
            evidence = [Host(_from_boxes, flow.objects(each.name), self.corners) for each in boxes]
            visibility.update(is_occluded, evidence, lambda objects: Host(_is_behind, objects, self.corners))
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


def _from_boxes(boxes: Objects, corners: Array) -> Evidence:
    start, size = np.split(boxes.boxes[:, None], 2, axis=2)
    low, high = np.split(corners[boxes.owners], 2, axis=2)
    is_touched = (np.maximum(start, low) < np.minimum(start + size, high)).all(axis=2).any(axis=1)
    return Evidence.of_boxes(boxes, is_touched, ((start >= low) & (start + size <= high)).all(axis=2).any(axis=1))


def _is_behind(objects: Objects, corners: Array) -> Array:
    """Whether each joint lies in a rectangle."""
    points = objects.inner("points")
    low, high = np.split(corners[objects.owners[points.owners]], 2, axis=2)
    places = np.stack([points["x"], points["y"]], axis=1)[:, None]
    return np.asarray(np.any(((places >= low) & (places < high)).all(axis=2), axis=1))
