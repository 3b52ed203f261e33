"""Depth, points and normals as traced tensors. `Rays` is the traced twin of `Camera`'s NumPy formulas."""

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.labels.axes import Axes
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import Flow, Host, Size, Symbol, fed, maximum, read_pixels, write_pixels
from gtpipe.pipelines.trace.expressions import neighbours
from gtpipe.pipelines.transforms.lineage import derived
from gtpipe.sentis.enums import PadMode
from gtpipe.sentis.ops.warps import pixel_numbers

Vector = list[Symbol]
"""The x, y and z of each pixel."""
_DISTORTED = (
    "Its camera has lens distortion, and the step needs a pinhole. Put the step before 'to_camera', or take the "
    "distortion out with a 'to_camera' step that has no settings."
)
_NO_IMAGE = "A legacy capture has neither without its image: leave those out with 'filter_frames' and has = 'rgb'."


def with_rays(records: pa.StructArray) -> Camera:
    """The cameras of some captures. Raises DataError unless all can project."""
    cameras = Camera.of_batch(records)
    if cameras.is_fisheye.any():
        raise DataError("Its camera is a fisheye, for which Unity records no field of view, so pixels have no rays.")
    if np.isnan([cameras[name] for name in ("width", "height", "fx", "fy", "cx", "cy")]).any():
        raise DataError("Its camera has no size or no focal length, so pixels have no rays. " + _NO_IMAGE)
    return cameras


def _lenses(cameras: Camera | None, sizes: Array) -> Array | None:
    """For each camera: is it orthographic, then the principal point and 1 / focal length in a column's pixels."""
    if cameras is None:
        return None
    names = "width", "height", "cx", "cy", "fx", "fy"
    frame, centre, focal = np.stack([cameras[name] for name in names], axis=-1).reshape(-1, 3, 2).transpose(1, 0, 2)
    return np.column_stack([cameras.is_orthographic, centre * sizes / frame, frame / (focal * sizes)])


def _ray_tables(records: pa.StructArray, cameras: Camera | None, sizes: Array) -> Array | None:
    """(N, 2, H, W): the x and y of every pixel's ray, or NaN. No formula undoes a distortion, so kernels read these."""
    if cameras is None:
        return None
    width, height = sizes[0].astype(int)
    tables = np.empty((len(records), 2, height, width), np.float32)
    for table, record in zip(tables, records.to_pylist(), strict=True):
        table[0], table[1] = Camera.of(record).image_rays(height, width)
    return tables


class Rays:
    """The rays through the pixels of a depth or range column, in OpenCV's axes: x right, y down, z forward.

    A distorted camera is refused unless the caller takes `any_lens`: it then uses no formula of a pinhole's own.
    """

    def __init__(self, flow: Flow, column: Column, any_lens: bool = False) -> None:
        size = flow.size_of(column)
        assert size
        self._flow, self.column, self.size = flow, column, size
        self.camera = flow.camera(column)
        records = flow.records(self.camera.name)
        self._is_distorted = flow.state.presence.is_distorted(self.camera.name)
        if self._is_distorted and not any_lens:
            raise PipelineError(_DISTORTED)
        self.cameras = Host(lambda cameras, sizes: None if sizes is None else with_rays(cameras), records, size.values)
        """Gives a `Camera`, or None where the column is null."""
        lens = fed(Host(_lenses, self.cameras, size.values), [5])
        self._is_orthographic, self._centres, self._steps = lens[0] > 0, (lens[1], lens[2]), (lens[3], lens[4])
        self._values = read_pixels(flow, column)
        if self._is_distorted:
            x, y = fed(Host(_ray_tables, records, self.cameras, size.values), [2, *self._values.shape])
            has_ray = abs(x) >= 0  # and is not NaN
            self.x, self.y, self._values = (each.where(has_ray, 0) for each in (x, y, self._values))
        else:
            self.x, self.y = self._coordinate(0), self._coordinate(1)

    def beside(self, axis: int, shift: int) -> tuple[Symbol, Symbol]:
        """The x and y of the pixel that is one place on (`shift` 1) or back (-1), across (axis 0) or down (1)."""
        if self._is_distorted:
            x, y = (neighbours(each, 1 - axis, 1, PadMode.EDGE)[1 + shift] for each in (self.x, self.y))
            return x, y
        return (self._coordinate(0, shift), self.y) if axis == 0 else (self.x, self._coordinate(1, shift))

    def _coordinate(self, axis: int, shift: int = 0) -> Symbol:
        """A pinhole's x (axis 0) or y (axis 1) at a depth of 1, of the pixel `shift` places on from each."""
        pixels = self._values.apply(pixel_numbers, 1 - axis).apply("add", 0.5 + shift)
        return ((pixels - self._centres[axis]) * self._steps[axis]).apply("unsqueeze", [axis])

    def depth(self) -> Symbol:
        """The distance along the optical axis."""
        values, across = self._values, self.x * self.x + self.y * self.y
        if self.column.kind == kinds.DEPTH:
            return values
        # An orthographic camera's range is still measured from its one position.
        orthographic = maximum(values * values - across, 0).sqrt()
        return orthographic.where(self._is_orthographic, values / (across + 1).sqrt())

    def range(self) -> Symbol:
        """The distance from the camera's position."""
        values = self._values
        if self.column.kind == kinds.RANGE:
            return values
        return length_of(self.point(values, self.x, self.y)).where(values > 0, 0)

    def point(self, depth: Symbol, x: Symbol, y: Symbol) -> Vector:
        """The x, y and z at this depth on the rays that have this x and y at a depth of 1."""
        reach = depth.like(1).where(self._is_orthographic, depth)
        return [x * reach, y * reach, depth]

    def put(self, values: Symbol, column: Column) -> None:
        """Write a column that was made from this one. Unless it is a plain tensor, it lies over the frame too."""
        write_pixels(
            self._flow, values, derived(column, self.column), None if column.kind == kinds.TENSOR else self.size
        )


class Lens:
    """Projects points into a column's pixels. `cameras` gives a `Camera` without distortion, or None."""

    def __init__(self, cameras: Host, size: Size) -> None:
        lens = fed(Host(_lenses, cameras, size.values), [5])
        self._is_orthographic, self._centres, self._steps = lens[0] > 0, (lens[1], lens[2]), (lens[3], lens[4])

    def project(self, point: Vector) -> tuple[Symbol, Symbol]:
        """The u and v of points in OpenCV's axes."""
        scale = 1 / self._reach(point[2])
        u, v = (point[axis] * scale * (1 / self._steps[axis]) + self._centres[axis] for axis in range(2))
        return u, v

    def pixel_width(self, depth: Symbol) -> Symbol:
        """The larger side of a pixel at these depths, in metres."""
        return self._reach(depth) * maximum(*map(abs, self._steps))

    def _reach(self, depth: Symbol) -> Symbol:
        return depth.like(1).where(self._is_orthographic, depth)


def change_axes(flow: Flow, vector: Vector, of: Column, old: Axes, new: Axes, *, is_point: bool = False) -> Vector:
    """Change the x, y and z of directions, or of points, to other axes. The camera is that of the column `of`."""
    if old.space is new.space:
        return [part if sign > 0 else 0 - part for part, sign in zip(vector, old.signs_to(new), strict=True)]
    camera = flow.camera(of)

    def matrices(cameras: pa.StructArray) -> Array:
        rotation, shift = Camera.of_batch(cameras, Axes.of(camera)).transform(old, new)
        if np.isnan(rotation).any() or np.isnan(shift).any():
            raise DataError("Its camera has no pose, so the world's frame is unknown.")
        return np.concatenate([rotation, shift[..., None] * is_point], axis=2)

    matrix = fed(Host(matrices, flow.records(camera.name)), [3, 4])
    return [vector[0] * row[0] + vector[1] * row[1] + vector[2] * row[2] + row[3] for row in matrix]


def decoded(flow: Flow, column: Column) -> Vector:
    """The x, y and z of a column of normals or points, with 0 where there is no surface."""
    values = read_pixels(flow, column)
    x, y, z = values[0], values[1], values[2]
    if not column.encoding:
        return [x, y, z]
    has_surface = maximum(abs(x), abs(y), abs(z)) > 0
    return [part.where(has_surface, 0) for part in (x * 2 - 1, y * 2 - 1, 1 - z * 2)]


def length_of(vector: Vector) -> Symbol:
    """The length of each pixel's vector."""
    x, y, z = vector
    return (x * x + y * y + z * z).sqrt()
