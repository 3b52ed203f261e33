"""Steps that give unit normals."""

import dataclasses

from gtpipe.perception.model import kinds
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.steps.declaration import OUTPUT_HELP, BuiltInStep, setting
from gtpipe.pipelines.steps.depth import AXES_HELP, FRAME_HELP, FromDepth
from gtpipe.pipelines.trace.expressions import Expression, stacked
from gtpipe.pipelines.trace.flow import Flow
from gtpipe.pipelines.transforms.lineage import derived
from gtpipe.pipelines.transforms.rays import Axes, Frame, Rays, in_frame
from gtpipe.sentis.enums import PadMode


def decoded(flow: Flow, column: Column) -> list[Expression]:
    """The x, y and z of a column of normals or points, with 0 where there is no surface."""
    values = Expression.of(flow, column)
    x, y, z = values[0], values[1], values[2]
    if not column.encoding:
        return [x, y, z]
    has_surface = abs(x).max(abs(y), abs(z)) > 0
    return [part.where(has_surface, 0) for part in (x * 2 - 1, y * 2 - 1, 1 - z * 2)]


def _unit(vector: list[Expression]) -> Expression:
    x, y, z = vector
    length = (x * x + y * y + z * z).op("sqrt")
    return (stacked(vector) / length).where(length > 0, 0)


class Normals(BuiltInStep, name="normals"):
    """Decode Unity's normals into vectors of unit length. They are all 0 where there is no surface."""

    input: str | None = setting("The normals. By default, the only column of them.", default=None)
    output: str | None = setting(OUTPUT_HELP, default=None)
    frame: Frame = setting(FRAME_HELP, default=Frame.CAMERA)
    axes: Axes | None = setting("The axes of the result. By default the input's.", default=None)

    def apply(self, flow: Flow) -> None:
        column = flow.pick(self.input, kinds.NORMAL)
        name, axes = flow.output_name(self.output, column.name), self.axes or Axes.of(column)
        old = Axes.of(column), Frame.of(column)
        vector = in_frame(decoded(flow, column), column, old, (axes, self.frame), False)
        result = dataclasses.replace(column, name=name, axes=f"{axes.value}_{self.frame.value}", encoding=None)
        _unit(vector).put(derived(result, column), flow.entry(column.name).size)


class NormalsFromDepth(FromDepth, name="normals_from_depth"):
    """Make unit normals, facing the camera, from the slope of the depth.

    Each pixel uses the neighbour on the side where the depth changes less, so that normals do not bend over an
    object's edge. They are all 0 where there is no surface, or no neighbour with one.
    """

    output: str = setting("The column to write.", default="normal")
    frame: Frame = setting(FRAME_HELP, default=Frame.CAMERA)
    axes: Axes | None = setting(AXES_HELP, default=None)

    def apply(self, flow: Flow) -> None:
        rays = self.rays(flow)
        depth, axes = rays.depth(), self.axes or Axes.of(rays.camera)
        a, b = _tangent(rays, depth, 1), _tangent(rays, depth, 0)
        cross = [a[1] * b[2] - a[2] * b[1], a[2] * b[0] - a[0] * b[2], a[0] * b[1] - a[1] * b[0]]
        vector = in_frame(cross, rays.column, (Axes.OPENCV, Frame.CAMERA), (axes, self.frame), False)
        name = flow.output_name(self.output, "")
        column = Column.of_kind(name, kinds.NORMAL, axes=f"{axes.value}_{self.frame.value}", encoding=None)
        _unit(vector).put(derived(column, rays.column), rays.size)


def _tangent(rays: Rays, depth: Expression, axis: int) -> list[Expression]:
    """The step along the surface to the right (axis 0) or down (axis 1); 0 where there is none."""
    before, _, after = depth.neighbours(1 - axis, 1, PadMode.CONSTANT)
    looks_ahead = (after > 0) & ((before <= 0) | (abs(after - depth) <= abs(depth - before)))
    other = after.where(looks_ahead, before)
    along = rays.coordinate(axis, 1).where(looks_ahead, rays.coordinate(axis, -1))
    there = rays.point(other, *((along, rays.y) if axis == 0 else (rays.x, along)))
    sign = depth.like(1).where(looks_ahead, -1).where(depth.min(other) > 0, 0)
    return [(far - near) * sign for far, near in zip(there, rays.point(depth, rays.x, rays.y), strict=True)]
