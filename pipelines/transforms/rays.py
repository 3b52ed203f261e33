"""Each pixel's ray, from the capture's camera: what turns depth into points."""

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe._enums import NamedEnum
from gtpipe.errors import DataError
from gtpipe.perception.labels.camera import FISHEYE, ORTHOGRAPHIC
from gtpipe.perception.labels.geometry import box_corners, rotation_matrix, to_opencv
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace.expressions import Expression
from gtpipe.pipelines.trace.flow import Flow
from gtpipe.pipelines.trace.host import Host
from gtpipe.pipelines.trace.records import Lists, numbers, vectors
from gtpipe.sentis.enums import DataType

_NO_IMAGE = "A legacy capture has neither without its image: leave those out with 'filter_frames' and has = 'rgb'."


class Axes(NamedEnum):
    UNITY = "unity"
    OPENCV = "opencv"
    OPENGL = "opengl"

    @classmethod
    def of(cls, column: Column) -> "Axes":
        return cls((column.axes or "unity").partition("_")[0])


class Frame(NamedEnum):
    CAMERA = "camera"
    WORLD = "world"

    @classmethod
    def of(cls, column: Column) -> "Frame":
        return cls.WORLD if (column.axes or "").endswith("world") else cls.CAMERA


def signs_between(old: Axes, new: Axes) -> Array:
    return np.multiply(to_opencv(old.value), to_opencv(new.value))


def pinholes(cameras: pa.StructArray) -> pa.StructArray:
    """The cameras, if all can project."""
    if FISHEYE in pc.struct_field(cameras, "projection").to_pylist():
        raise DataError("Its camera is a fisheye, for which Unity records no field of view, so pixels have no rays.")
    if np.isnan([numbers(cameras, name) for name in ("width", "height", "fx", "fy", "cx", "cy")]).any():
        raise DataError("Its camera has no size or no focal length, so pixels have no rays. " + _NO_IMAGE)
    return cameras


def is_orthographic(cameras: pa.StructArray) -> Array:
    return np.asarray(pc.equal(pc.struct_field(cameras, "projection"), ORTHOGRAPHIC).fill_null(False))


def camera_fields(cameras: pa.StructArray) -> dict[str, Array]:
    """As `project` takes them, for a row of points for each camera."""
    fields = "width", "height", "fx", "fy", "cx", "cy", "projection"
    return {name: numbers(cameras, name)[:, None] for name in fields}


def corners_of(boxes: Lists, axes: str | None) -> Array:
    """(N, 8, 3) of 3D boxes, in OpenCV's axes."""
    pose = (vectors(boxes.items, *field) for field in (("translation", 3), ("size", 3), ("rotation", 4)))
    return np.multiply(box_corners(*pose), to_opencv(axes))


class Rays:
    """The rays through the pixels of a depth or range column, in OpenCV's axes: x right, y down, z forward."""

    def __init__(self, flow: Flow, column: Column) -> None:
        size = flow.entry(column.name).size
        assert size
        self._flow, self.column, self.size = flow, column, size
        self.camera = flow.camera(column)
        self._cameras = flow.records(self.camera.name)
        self._is_flat = Expression.fed(flow, Host(is_orthographic, self._cameras), (), DataType.INT)
        self.x, self.y = self.coordinate(0), self.coordinate(1)

    def coordinate(self, axis: int, shift: int = 0) -> Expression:
        """x or y at a depth of 1, of the pixel `shift` places on from each."""
        side, focal, centre = (("width", "fx", "cx"), ("height", "fy", "cy"))[axis]

        def table(cameras: pa.StructArray, sizes: Array | None) -> Array | None:
            if sizes is None:
                return None
            length = sizes[0, axis]
            # A column need not have the camera's size: it is taken to cover the same view.
            at = (np.arange(length) + 0.5 + shift) / length * numbers(pinholes(cameras), side)[:, None]
            return np.asarray((at - numbers(cameras, centre)[:, None]) / numbers(cameras, focal)[:, None])

        length = (self.size.width, self.size.height)[axis]
        return Expression.fed(self._flow, Host(table, self._cameras, self.size.values), [length]).op(
            "unsqueeze", [axis]
        )

    def depth(self) -> Expression:
        values, across = Expression.of(self._flow, self.column), self.x * self.x + self.y * self.y
        if self.column.kind == kinds.DEPTH:
            return values
        # An orthographic camera's range is still measured from its one position.
        return (values * values - across).max(0).op("sqrt").where(self._is_flat, values / (across + 1).op("sqrt"))

    def range(self) -> Expression:
        values = Expression.of(self._flow, self.column)
        if self.column.kind == kinds.RANGE:
            return values
        x, y, z = self.point(values, self.x, self.y)
        return (x * x + y * y + z * z).op("sqrt").where(values > 0, 0)

    def point(self, depth: Expression, x: Expression, y: Expression) -> list[Expression]:
        reach = depth.like(1).where(self._is_flat, depth)
        return [x * reach, y * reach, depth]


def in_frame(
    vector: list[Expression], of: Column, old: tuple[Axes, Frame], new: tuple[Axes, Frame], is_point: bool
) -> list[Expression]:
    """A field of points or directions in other axes, or seen from the other frame. Its camera is that of `of`."""
    flow = vector[0].flow
    if old[1] is new[1]:
        signs = signs_between(old[0], new[0])
        return [part if sign > 0 else 0 - part for part, sign in zip(vector, signs, strict=True)]
    camera = flow.camera(of)
    before, after = signs_between(old[0], Axes.of(camera)), signs_between(Axes.of(camera), new[0])

    def matrices(cameras: pa.StructArray) -> Array:
        turn, shift = rotation_matrix(vectors(cameras, "rotation", 4)), vectors(cameras, "position", 3)[..., None]
        if np.isnan(turn).any() or np.isnan(shift).any():
            raise DataError("Its camera has no pose, so the world's frame is unknown.")
        if new[1] is Frame.CAMERA:
            turn, shift = turn.mT, -turn.mT @ shift
        return np.asarray(np.concatenate([turn * before, shift * is_point], axis=2) * after[:, None])

    matrix = Expression.fed(flow, Host(matrices, flow.records(camera.name)), [3, 4])
    rows = (matrix[row] for row in range(3))
    return [vector[0] * row[0] + vector[1] * row[1] + vector[2] * row[2] + row[3] for row in rows]
