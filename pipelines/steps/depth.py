"""Steps that convert between depth, range, points and normals, with the camera's intrinsics."""

import dataclasses
from collections.abc import Sequence
from typing import Literal, Self

import numpy as np

from gtpipe.errors import DataError
from gtpipe.perception.labels.axes import OPENCV, Axes, Convention, Space
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.steps.declaration import OUTPUT_HELP, BuiltInStep, setting
from gtpipe.pipelines.trace import PLANE, Flow, Host, Symbol, fed, minimum, stack, write_pixels
from gtpipe.pipelines.trace.expressions import neighbours
from gtpipe.pipelines.transforms.baselines import baseline_from_poses
from gtpipe.pipelines.transforms.lineage import derived
from gtpipe.pipelines.transforms.rays import Rays, Vector, change_axes, decoded, length_of
from gtpipe.sentis.enums import PadMode

AXES_HELP = "The axes of the result. By default the camera's, which are Unity's until an `axes` step."
FRAME_HELP = "Whether the result is in the camera's coordinates or the world's."


class FromDepth(BuiltInStep):
    """A step whose input is depth or range."""

    input: str | None = setting("A depth or range column. By default, whichever the capture has.", default=None)

    def rays(self, flow: Flow, *preferred: kinds.Kind, any_lens: bool = True) -> Rays:
        """The rays of the input column. Without `input`, that is the first of these kinds that the capture has."""
        return Rays(flow, flow.pick(self.input, *(preferred or (kinds.DEPTH, kinds.RANGE))), any_lens)

    def convert(self, rays: Rays, values: Symbol, name: str, kind: kinds.Kind) -> None:
        """Write depth or range, unless the input is that very column."""
        old = rays.column
        if (old.name, old.kind, old.element_type) != (name, kind, ElementType.FLOAT):
            rays.put(values, Column.of_kind(name, kind))


class PlanarDepth(FromDepth, name="planar_depth"):
    """Convert range (distance from the camera) to depth (distance along the optical axis, z).

    Most depth models expect the latter. A capture that has only depth keeps it.
    """

    output: str = setting("The column to write.", default="depth")

    def apply(self, flow: Flow) -> None:
        rays = self.rays(flow, kinds.RANGE, kinds.DEPTH)
        self.convert(rays, rays.depth(), flow.output_name(self.output), kinds.DEPTH)


class Range(FromDepth, name="range"):
    """Convert depth (distance along the optical axis, z) to range (distance from the camera).

    A capture that has only range keeps it.
    """

    output: str = setting("The column to write.", default="range")

    def apply(self, flow: Flow) -> None:
        rays = self.rays(flow)
        self.convert(rays, rays.range(), flow.output_name(self.output), kinds.RANGE)


class Points(FromDepth, name="points"):
    """Make a point cloud from depth: each pixel's x, y and z in metres, Float (H, W, 3).

    They are all 0 where there is no surface.
    """

    output: str = setting("The column to write.", default="points")
    frame: Space = setting(FRAME_HELP, default=Space.CAMERA)
    axes: Convention | None = setting(AXES_HELP, default=None)

    def apply(self, flow: Flow) -> None:
        rays = self.rays(flow)
        depth, axes = rays.depth(), Axes(self.axes or Axes.of(rays.camera).convention, self.frame)
        point = change_axes(flow, rays.point(depth, rays.x, rays.y), rays.column, OPENCV, axes, is_point=True)
        column = Column.of_kind(flow.output_name(self.output), kinds.POSITION, axes=str(axes))
        rays.put(stack([part.where(depth > 0, 0) for part in point]), column)


class Disparity(FromDepth, name="disparity"):
    """Convert depth to stereo disparity in pixels, fx * baseline / depth; or, with no baseline, to 1 / depth.

    It is 0 where there is no surface. With a baseline, put this step after geometric steps, which its result cannot
    follow. A loader with several `views` takes the baseline from the poses unless one is given.
    """

    output: str = setting("The column to write.", default="disparity")
    baseline: float | Literal["poses"] | None = setting(
        "Metres between the two cameras. 'poses' takes the nearest camera of the frame that makes a rectified pair.",
        default=None,
        least=1e-9,
    )
    sensors: Sequence[str] = setting(
        "The sensors among which 'poses' looks. By default a loader's `views`, or else all.", default=()
    )

    def for_samples(self, views: Sequence[str], stride: int) -> Self:
        if len(views) < 2:
            return self
        return dataclasses.replace(self, baseline=self.baseline or "poses", sensors=self.sensors or views)

    def apply(self, flow: Flow) -> None:
        rays, name = self.rays(flow, any_lens=self.baseline is None), flow.output_name(self.output)
        depth = rays.depth()
        if self.baseline is None:
            disparity, column = 1 / depth, Column(name, kinds.MAP, dims=PLANE, units="1/m")
        else:
            focal = fed(Host(_focal_lengths, rays.cameras, rays.size.values), ())
            from_poses = self.baseline == "poses"
            baseline = fed(baseline_from_poses(flow, rays.camera, self.sensors), ()) if from_poses else self.baseline
            disparity, column = focal * baseline / depth, Column(name, kinds.TENSOR, dims=PLANE, units="px")
        rays.put(disparity.where(depth > 0, 0), column)


def _focal_lengths(cameras: Camera | None, sizes: Array) -> Array | None:
    """Each camera's fx, in the column's own pixels."""
    if cameras is None:
        return None
    if cameras.is_orthographic.any():
        raise DataError("Its camera is orthographic, and so sees no disparity. Leave out 'baseline' for 1 / depth.")
    return np.asarray(cameras["fx"][:, 0] * sizes[:, 0] / cameras["width"][:, 0])


def _unit(vector: Vector) -> Symbol:
    length = length_of(vector)
    return (stack(vector) / length).where(length > 0, 0)


class Normals(BuiltInStep, name="normals"):
    """Decode Unity's normals into vectors of unit length. They are all 0 where there is no surface."""

    input: str | None = setting("The normals. By default, the only column of them.", default=None)
    output: str | None = setting(OUTPUT_HELP, default=None)
    frame: Space = setting(FRAME_HELP, default=Space.CAMERA)
    axes: Convention | None = setting("The axes of the result. By default the input's.", default=None)

    def apply(self, flow: Flow) -> None:
        column = flow.pick(self.input, kinds.NORMAL)
        name, old = flow.output_name(self.output, column.name), Axes.of(column)
        axes = Axes(self.axes or old.convention, self.frame)
        vector = change_axes(flow, decoded(flow, column), column, old, axes)
        result = dataclasses.replace(column, name=name, axes=str(axes), encoding=None)
        write_pixels(flow, _unit(vector), derived(result, column), flow.size_of(column))


class NormalsFromDepth(FromDepth, name="normals_from_depth"):
    """Estimate unit normals, facing the camera, from the slope of the depth.

    Each pixel uses the neighbour on the side where the depth changes less, so that normals do not bend over an object's
    edge. They are all 0 where there is no surface, or no neighbour with one.
    """

    output: str = setting("The column to write.", default="normal")
    frame: Space = setting(FRAME_HELP, default=Space.CAMERA)
    axes: Convention | None = setting(AXES_HELP, default=None)

    def apply(self, flow: Flow) -> None:
        rays = self.rays(flow)
        depth, axes = rays.depth(), Axes(self.axes or Axes.of(rays.camera).convention, self.frame)
        a, b = _tangent(rays, depth, 1), _tangent(rays, depth, 0)
        cross = [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]]
        column = Column.of_kind(flow.output_name(self.output), kinds.NORMAL, axes=str(axes), encoding=None)
        rays.put(_unit(change_axes(flow, cross, rays.column, OPENCV, axes)), column)


def _tangent(rays: Rays, depth: Symbol, axis: int) -> Vector:
    """The step along the surface to the right (axis 0) or down (axis 1); 0 where there is none."""
    before, _, after = neighbours(depth, 1 - axis, 1, PadMode.CONSTANT)
    looks_ahead = (after > 0) & ((before <= 0) | (abs(after - depth) <= abs(depth - before)))
    other = after.where(looks_ahead, before)
    beside = zip(rays.beside(axis, 1), rays.beside(axis, -1), strict=True)
    there = rays.point(other, *(ahead if ahead is back else ahead.where(looks_ahead, back) for ahead, back in beside))
    sign = depth.like(1).where(looks_ahead, -1).where(minimum(depth, other) > 0, 0)
    return [(far - near) * sign for far, near in zip(there, rays.point(depth, rays.x, rays.y), strict=True)]
