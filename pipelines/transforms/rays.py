"""Depth, points and normals as traced expressions. `Rays` is the traced twin of `Camera`'s NumPy formulas."""

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError
from gtpipe.perception.labels.axes import Axes
from gtpipe.perception.labels.camera import ORTHOGRAPHIC, Camera
from gtpipe.perception.labels.records import numbers
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import Expression, Flow, Host
from gtpipe.pipelines.transforms.lineage import derived
from gtpipe.sentis.enums import DataType

Vector = list[Expression]
"""The x, y and z of each pixel."""
_NO_IMAGE = "A legacy capture has neither without its image: leave those out with 'filter_frames' and has = 'rgb'."


def pinholes(records: pa.StructArray) -> Camera:
    """The cameras of some captures. Raises DataError unless all can project."""
    cameras = Camera.of_batch(records)
    if cameras.is_fisheye.any():
        raise DataError("Its camera is a fisheye, for which Unity records no field of view, so pixels have no rays.")
    if np.isnan([cameras[name] for name in ("width", "height", "fx", "fy", "cx", "cy")]).any():
        raise DataError("Its camera has no size or no focal length, so pixels have no rays. " + _NO_IMAGE)
    return cameras


class Rays:
    """The rays through the pixels of a depth or range column, in OpenCV's axes: x right, y down, z forward."""

    def __init__(self, flow: Flow, column: Column) -> None:
        size = flow.size_of(column)
        assert size
        self._flow, self.column, self.size = flow, column, size
        self.camera = flow.camera(column)
        records = flow.records(self.camera.name)
        self.cameras = Host(lambda cameras, sizes: None if sizes is None else pinholes(cameras), records, size.values)
        """Gives a `Camera`, or None where the column is null."""
        is_flat = Host(lambda cameras: numbers(cameras, "projection") == ORTHOGRAPHIC, records)
        self._is_orthographic = Expression.fed(flow, is_flat, (), DataType.INT)
        self.x, self.y = self.coordinate(0), self.coordinate(1)

    def coordinate(self, axis: int, shift: int = 0) -> Expression:
        """The x (axis 0) or y (axis 1) at a depth of 1, of the pixel `shift` places on from each."""

        def table(cameras: Camera | None, sizes: Array) -> Array | None:
            return None if cameras is None else cameras.pixel_rays(axis, int(sizes[0, axis]), shift)

        length = (self.size.width, self.size.height)[axis]
        return Expression.fed(self._flow, Host(table, self.cameras, self.size.values), [length]).op("unsqueeze", [axis])

    def depth(self) -> Expression:
        """The distance along the optical axis."""
        values, across = Expression.of(self._flow, self.column), self.x * self.x + self.y * self.y
        if self.column.kind == kinds.DEPTH:
            return values
        # An orthographic camera's range is still measured from its one position.
        orthographic = (values * values - across).max(0).op("sqrt")
        return orthographic.where(self._is_orthographic, values / (across + 1).op("sqrt"))

    def range(self) -> Expression:
        """The distance from the camera's position."""
        values = Expression.of(self._flow, self.column)
        if self.column.kind == kinds.RANGE:
            return values
        return length_of(self.point(values, self.x, self.y)).where(values > 0, 0)

    def point(self, depth: Expression, x: Expression, y: Expression) -> Vector:
        """The x, y and z at this depth on the rays that `coordinate` gives."""
        reach = depth.like(1).where(self._is_orthographic, depth)
        return [x * reach, y * reach, depth]

    def put(self, values: Expression, column: Column) -> None:
        """Write a column that was made from this one. Unless it is a plain tensor, it lies over the frame too."""
        values.put(derived(column, self.column), None if column.kind == kinds.TENSOR else self.size)


def change_axes(vector: Vector, of: Column, old: Axes, new: Axes, *, is_point: bool = False) -> Vector:
    """Change the x, y and z of directions, or of points, to other axes. The camera is that of the column `of`."""
    flow = vector[0].flow
    if old.space is new.space:
        return [part if sign > 0 else 0 - part for part, sign in zip(vector, old.signs_to(new), strict=True)]
    camera = flow.camera(of)

    def matrices(cameras: pa.StructArray) -> Array:
        rotation, shift = Camera.of_batch(cameras, Axes.of(camera)).transform(old, new)
        if np.isnan(rotation).any() or np.isnan(shift).any():
            raise DataError("Its camera has no pose, so the world's frame is unknown.")
        return np.concatenate([rotation, shift[..., None] * is_point], axis=2)

    matrix = Expression.fed(flow, Host(matrices, flow.records(camera.name)), [3, 4])
    rows = (matrix[row] for row in range(3))
    return [vector[0] * row[0] + vector[1] * row[1] + vector[2] * row[2] + row[3] for row in rows]


def decoded(flow: Flow, column: Column) -> Vector:
    """The x, y and z of a column of normals or points, with 0 where there is no surface."""
    values = Expression.of(flow, column)
    x, y, z = values[0], values[1], values[2]
    if not column.encoding:
        return [x, y, z]
    has_surface = abs(x).max(abs(y), abs(z)) > 0
    return [part.where(has_surface, 0) for part in (x * 2 - 1, y * 2 - 1, 1 - z * 2)]


def length_of(vector: Vector) -> Expression:
    """The length of each pixel's vector."""
    x, y, z = vector
    return (x * x + y * y + z * z).op("sqrt")
