"""Steps on 3D boxes and on the axes that 3D columns use."""

import dataclasses
import itertools

import numpy as np
import pyarrow as pa

from gtpipe.perception.labels.axes import Axes, Convention
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.labels.poses import quaternions_with_signs
from gtpipe.perception.labels.records import vector_lists, vectors, with_fields
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.steps.declaration import BuiltInStep, setting
from gtpipe.pipelines.trace import Entry, Flow, Host, stack, write_pixels
from gtpipe.pipelines.transforms.lineage import derived
from gtpipe.pipelines.transforms.rays import change_axes, decoded, with_rays

# A box that reaches behind the camera is cut off this many metres in front of it.
_NEAR = 1e-3
_CORNER_PAIRS = np.transpose(list(itertools.combinations(range(8), 2)))


def _posed(records: pa.StructArray, place: str, signs: Array) -> pa.StructArray:
    """Change the axes of poses. Each object's own axes change with the others, which keeps its rotation proper."""
    rotation = quaternions_with_signs(vectors(records, "rotation", 4), signs)
    return with_fields(records, rotation=rotation, **{place: vectors(records, place, 3) * signs})


def _boxes(lists: pa.ListArray, signs: Array) -> pa.ListArray:
    boxes = Objects.of(lists)
    return boxes.with_items(_posed(boxes.items, "translation", signs)).to_arrow()


def _keypoints(lists: pa.ListArray, signs: Array) -> pa.ListArray:
    objects = Objects.of(lists)
    points = objects.inner("points")
    moved = points.with_fields(position=points.vectors("position", 3) * signs)
    return objects.with_fields(points=moved.to_arrow()).to_arrow()


def _corners(lists: pa.ListArray, signs: Array) -> pa.ListArray:
    """Reorder projected corners. They stay where they are, but their order follows the object's own axes."""
    boxes, order = Objects.of(lists), np.arange(8) ^ np.dot(signs < 0, [4, 2, 1])
    return boxes.with_fields(**{name: boxes.vectors(name, 8)[:, order] for name in "uv"}).to_arrow()


_RECORDS = {
    kinds.PROJECTED_BOXES: _corners,
    kinds.BOXES3D: _boxes,
    kinds.KEYPOINTS: _keypoints,
    kinds.CAMERA: lambda cameras, signs: _posed(cameras, "position", signs),
}


class ChangeAxes(BuiltInStep, name="axes"):
    """Convert 3D boxes, keypoints, points, normals and the camera's pose to OpenCV's, OpenGL's or Unity's axes.

    Unity has x right, y up and z forward. OpenCV has y down; OpenGL has z backward. The world's axes and each object's
    own change in the same way. Normals are decoded. Depth stays positive, and pixels keep their centres at +0.5.
    """

    to: Convention = setting("The new axes.")

    def apply(self, flow: Flow) -> None:
        for column in flow.usable(flow.of_kind(*_RECORDS, kinds.NORMAL, kinds.POSITION, kinds.SCENE_FLOW)):
            old = Axes.of(column)
            new = Axes(self.to, old.space)
            if new == old:
                continue
            if column.is_tensor:
                vector = stack(change_axes(flow, decoded(flow, column), column, old, new))
                write_pixels(
                    flow, vector, dataclasses.replace(column, axes=str(new), encoding=None), flow.size_of(column)
                )
            else:
                flow.change_records(column.name, _RECORDS[column.kind], signs=old.signs_to(new))
                flow.redeclare(column.name, axes=str(new))


class ProjectBoxes3D(BuiltInStep, name="project_boxes3d"):
    """Project each 3D box into the image: its eight corners as `u` and `v`, and the 2D box around them.

    That box is amodal: it takes in the object's hidden parts too. Corners are in the order of their signs along the
    object's own x, y and z, from (-, -, -) to (+, +, +) with z changing fastest. One that is behind the camera is NaN,
    and the 2D box covers the part in front. Put this step after geometric steps, which its result cannot follow.
    """

    input: str | None = setting("The 3D boxes. By default, the only column of them.", default=None)
    output: str = setting("The column to write.", default="projected_boxes")
    clip: bool = setting("Cut the 2D box off at the edges of the frame.", default=False)

    def apply(self, flow: Flow) -> None:
        boxes = flow.pick(self.input, kinds.BOXES3D)
        cameras = flow.records(flow.camera(boxes).name)
        value = Host(self._projected, flow.objects(boxes.name), cameras, axes=Axes.of(boxes))
        column = Column.of_kind(flow.output_name(self.output), kinds.PROJECTED_BOXES, axes=boxes.axes, mask=boxes.mask)
        column = dataclasses.replace(column, labels=boxes.labels, label_table=boxes.label_table)
        flow.put(Entry(derived(column, boxes), value), made_from=[boxes.name])

    def _projected(self, boxes: Objects, cameras: pa.StructArray, axes: Axes) -> pa.ListArray:
        camera, corners = with_rays(cameras.take(boxes.owners)), boxes.corners(axes)
        points = camera.outline(corners)
        if (corners[..., 2] <= _NEAR).any():
            points = np.hstack([points, _crossings(corners)])
        u, v, is_seen = camera.project(points)
        # What is beyond a lens's reach has no place, but makes the box go out to the rim of the view.
        spanned = np.where(points[..., 2] > 0, [u, v], np.nan)
        if camera.is_distorted.any():
            spanned[:, camera.is_out_of_reach(points)] = np.nan
        low, high = (np.nan_to_num(each.reduce(spanned, axis=2)) for each in (np.fmin, np.fmax))
        u, v = np.where(is_seen, [u, v], np.nan)
        if self.clip:
            low, high = (bound.clip(0, [camera["width"][:, 0], camera["height"][:, 0]]) for bound in (low, high))
        listed = [vector_lists(each[:, :8], pa.list_(pa.float64())) for each in (u, v)]
        return boxes.as_kind(kinds.PROJECTED_BOXES, *low, *(high - low), *listed).to_arrow()


def _crossings(corners: Array) -> Array:
    """Where the line between each two corners passes the near plane; NaN where it does not."""
    starts, ends = (corners[:, each] for each in _CORNER_PAIRS)
    with np.errstate(divide="ignore", invalid="ignore"):
        share = (_NEAR - starts[..., 2:]) / (ends[..., 2:] - starts[..., 2:])
        return np.where((share >= 0) & (share <= 1), starts + share * (ends - starts), np.nan)
