"""Steps that work from depth or range, with the camera."""

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.steps.declaration import BuiltInStep, setting
from gtpipe.pipelines.trace.expressions import PLANE, Expression, stacked
from gtpipe.pipelines.trace.flow import Flow
from gtpipe.pipelines.trace.host import Host
from gtpipe.pipelines.trace.records import numbers
from gtpipe.pipelines.transforms.lineage import derived
from gtpipe.pipelines.transforms.rays import Axes, Frame, Rays, in_frame, is_orthographic, pinholes

AXES_HELP = "The axes of the result. By default the camera's, which are Unity's until an `axes` step."
FRAME_HELP = "Whether the result is seen from the camera or lies in the world."


class FromDepth(BuiltInStep):
    input: str | None = setting("A depth or range column. By default, whichever the capture has.", default=None)

    def rays(self, flow: Flow, *preferred: kinds.Kind) -> Rays:
        return Rays(flow, flow.pick(self.input, *(preferred or (kinds.DEPTH, kinds.RANGE))))

    def convert(self, flow: Flow, rays: Rays, values: Expression, column: Column) -> None:
        """Write depth or range, unless the input is that very column."""
        if (column.name, column.kind) != (
            rays.column.name,
            rays.column.kind,
        ) or rays.column.element_type is not ElementType.FLOAT:
            values.put(derived(column, rays.column), rays.size)


class PlanarDepth(FromDepth, name="planar_depth"):
    """Make depth, the distance along the optical axis, from range. A capture that has only depth keeps it."""

    output: str = setting("The column to write.", default="depth")

    def apply(self, flow: Flow) -> None:
        rays = self.rays(flow, kinds.RANGE, kinds.DEPTH)
        self.convert(flow, rays, rays.depth(), Column.of_kind(flow.output_name(self.output, ""), kinds.DEPTH))


class Range(FromDepth, name="range"):
    """Make range, the distance from the camera, from depth. A capture that has only range keeps it."""

    output: str = setting("The column to write.", default="range")

    def apply(self, flow: Flow) -> None:
        rays = self.rays(flow)
        self.convert(flow, rays, rays.range(), Column.of_kind(flow.output_name(self.output, ""), kinds.RANGE))


class Points(FromDepth, name="points"):
    """Make each pixel's point in metres, Float (H, W, 3). It is all 0 where there is no surface."""

    output: str = setting("The column to write.", default="points")
    frame: Frame = setting(FRAME_HELP, default=Frame.CAMERA)
    axes: Axes | None = setting(AXES_HELP, default=None)

    def apply(self, flow: Flow) -> None:
        rays = self.rays(flow)
        depth, axes = rays.depth(), self.axes or Axes.of(rays.camera)
        point = rays.point(depth, rays.x, rays.y)
        point = in_frame(point, rays.column, (Axes.OPENCV, Frame.CAMERA), (axes, self.frame), True)
        name = flow.output_name(self.output, "")
        column = Column.of_kind(name, kinds.POSITION, axes=f"{axes.value}_{self.frame.value}")
        stacked([part.where(depth > 0, 0) for part in point]).put(derived(column, rays.column), rays.size)


class Disparity(FromDepth, name="disparity"):
    """Make fx * baseline / depth in pixels, or with no baseline 1 / depth. It is 0 where there is no surface.

    Disparity in pixels cannot follow a geometric step, so make it after them.
    """

    output: str = setting("The column to write.", default="disparity")
    baseline: float | None = setting("Metres between the two cameras.", default=None, least=1e-9)

    def apply(self, flow: Flow) -> None:
        rays, name = self.rays(flow), flow.output_name(self.output, "")
        depth = rays.depth()
        if self.baseline is None:
            column = Column(name, kinds.MAP, dims=PLANE, units="1/m")
            (1 / depth).where(depth > 0, 0).put(derived(column, rays.column), rays.size)
            return
        focal = Expression.fed(flow, Host(_focal_lengths, flow.records(rays.camera.name), rays.size.values), ())
        disparity = (focal * self.baseline / depth).where(depth > 0, 0)
        disparity.put(derived(Column(name, kinds.TENSOR, dims=PLANE, units="px"), rays.column), None)


def _focal_lengths(cameras: pa.StructArray, sizes: Array | None) -> Array | None:
    """In the column's own pixels."""
    if sizes is None:
        return None
    if is_orthographic(cameras).any():
        raise DataError("Its camera is orthographic, and so sees no disparity. Leave out 'baseline' for 1 / depth.")
    return np.asarray(numbers(pinholes(cameras), "fx") * sizes[:, 0] / numbers(cameras, "width"))
