"""The camera model: projecting and unprojecting, and the intrinsics in Unity's projection matrix."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from gtpipe.perception.labels.axes import OPENCV, UNITY_WORLD, Axes
from gtpipe.perception.labels.geometry import rotation_matrix
from gtpipe.perception.labels.records import numbers, vectors
from gtpipe.perception.model.element_type import Array

PERSPECTIVE, ORTHOGRAPHIC, FISHEYE = "perspective", "orthographic", "fisheye"

UNITY_NAMES = {PERSPECTIVE: "Perspective", ORTHOGRAPHIC: "Isometric", FISHEYE: "fisheye"}
PROJECTIONS = {name.casefold(): ours for ours, unitys in UNITY_NAMES.items() for name in (ours, unitys)}
"""Our name for each of Unity's, in lower case."""

_NUMBERS = "width", "height", "fx", "fy", "cx", "cy"


class Camera:
    """The camera of one capture, or those of N captures. Points and rays are in OpenCV's camera axes.

    `camera["fx"]` is a field of the record, with NaN for null. For one camera it is a scalar. For N cameras it is
    (N, 1), so that it broadcasts over (N, K) coordinates: K points for each camera.
    """

    def __init__(self, fields: Mapping[str, Any], records: Mapping[str, Any] | pa.StructArray, axes: Axes) -> None:
        self._fields, self._records = fields, records
        self.axes = axes
        """Those of its pose."""

    @classmethod
    def of(cls, record: Mapping[str, Any] | None, axes: Axes = UNITY_WORLD) -> Self:
        """One camera, from a row's value. A null gives a camera that has no rays."""
        record = record or {}
        fields = dict(zip(_NUMBERS, np.array([record.get(name) for name in _NUMBERS], float), strict=True))
        return cls(fields | {"projection": np.array(record.get("projection"), object)}, record, axes)

    @classmethod
    def of_batch(cls, records: pa.StructArray, axes: Axes = UNITY_WORLD) -> Self:
        """N cameras, from a column."""
        return cls({name: numbers(records, name)[:, None] for name in (*_NUMBERS, "projection")}, records, axes)

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    @functools.cached_property
    def is_orthographic(self) -> Any:
        return self["projection"] == ORTHOGRAPHIC

    @property
    def is_fisheye(self) -> Any:
        return self["projection"] == FISHEYE

    @functools.cached_property
    def has_rays(self) -> Any:
        """Whether it is perspective or orthographic, and has a size and intrinsics."""
        values = np.array([self[name] for name in _NUMBERS], float)
        is_pinhole = self.is_orthographic | (self["projection"] == PERSPECTIVE)
        return is_pinhole & np.isfinite(values).all(axis=0) & values[:4].all(axis=0)

    @functools.cached_property
    def pose(self) -> tuple[Array, Array]:
        """The rotation matrix and the position that take camera to world coordinates, in `axes`. NaN if unknown."""
        return rotation_matrix(self._vector("rotation", 4)), self._vector("position", 3)

    def _vector(self, name: str, length: int) -> Array:
        if not isinstance(self._records, Mapping):
            return vectors(self._records, name, length)
        values = self._records.get(name) or ()
        return np.array(values, float) if len(values) == length else np.full(length, np.nan)

    def transform(self, old: Axes, new: Axes) -> tuple[Array, Array]:
        """The matrix and the shift that take a point from `old` to `new` axes. A direction takes only the matrix."""
        if old.space is new.space:
            return np.diag(old.signs_to(new)), np.zeros(3)
        rotation, position = self.pose
        if not new.is_world:
            rotation, position = rotation.mT, (-rotation.mT @ position[..., None])[..., 0]
        after = self.axes.signs_to(new)
        return rotation * old.signs_to(self.axes) * after[:, None], position * after

    def seen(self, points: Array, axes: Axes) -> Array:
        """Change (..., K, 3) points from `axes` to OpenCV's camera axes."""
        if not axes.is_world:
            return np.multiply(points, axes.signs_to(OPENCV))
        matrix, shift = self.transform(axes, OPENCV)
        return np.asarray(points @ matrix.mT + shift[..., None, :])

    def project(self, points: Array) -> tuple[Array, Array, Array]:
        """The pixel coordinates u and v of (..., 3) points, and whether each is in front of the camera."""
        x, y, z = np.moveaxis(points, -1, 0)
        divisor = np.where(self.is_orthographic, 1, z)
        with np.errstate(divide="ignore", invalid="ignore"):
            return self["cx"] + self["fx"] * x / divisor, self["cy"] + self["fy"] * y / divisor, z > 0

    def pixel_rays(self, axis: int, length: int, shift: int = 0) -> Array:
        """The x (axis 0) or y (axis 1) at a depth of 1 of each pixel's centre, along a side of `length` pixels.

        An image of another size than the camera's is taken to cover the same view. `shift` gives each pixel the ray
        of the one that many places further on.
        """
        side, focal, centre = (("width", "fx", "cx"), ("height", "fy", "cy"))[axis]
        return np.asarray(((np.arange(length) + 0.5 + shift) * self[side] / length - self[centre]) / self[focal])

    def unproject(self, x: Array, y: Array, depth: Array) -> Array:
        """The (..., 3) points at these depths on the rays that `pixel_rays` gives."""
        reach = np.where(self.is_orthographic, 1, depth)
        return np.stack(np.broadcast_arrays(x * reach, y * reach, depth), axis=-1)

    def depth_from_range(self, x: Array, y: Array, distance: Array) -> Array:
        """For one camera: the depth along its axis of the points that are `distance` away on these rays."""
        if self.is_orthographic:  # Unity measures from the camera's position even so
            return np.asarray(np.sqrt(np.maximum(distance * distance - x * x - y * y, 0)))
        return np.asarray(distance / np.sqrt(x * x + y * y + 1))

    def pixel_width(self, depth: Array) -> Array:
        """The larger side of a pixel at these depths, in metres."""
        focal = np.minimum(abs(self["fx"]), abs(self["fy"]))
        return np.asarray(np.where(self.is_orthographic, 1, np.abs(depth)) / focal)


class Intrinsics(NamedTuple):
    """In pixels from the image's top-left corner. An orthographic camera's fx and fy are pixels per metre."""

    fx: float | None = None
    fy: float | None = None
    cx: float | None = None
    cy: float | None = None


def projection_of(matrix: Sequence[float]) -> str:
    """The projection of a camera that does not state it."""
    # The last entry is -(far + near) / (far - near) in perspective, and -2 / (far - near) without.
    return PERSPECTIVE if matrix[8] <= -1 else ORTHOGRAPHIC


def intrinsics(matrix: Sequence[float], projection: str, width: int, height: int) -> Intrinsics:
    """The intrinsics in `matrix`: the upper-left 3x3 of an OpenGL-style projection matrix, column by column."""
    if projection == FISHEYE:
        return Intrinsics()  # Unity writes the identity, and no field of view.
    # Unity writes zeros for an orthographic camera; a crop that gtpipe exported does not.
    shift_x, shift_y = matrix[6:8]
    return Intrinsics(
        fx=matrix[0] * width / 2,
        fy=matrix[4] * height / 2,
        cx=(1 - shift_x) * width / 2,
        cy=(1 + shift_y) * height / 2,
    )


def projection_matrix(camera: Intrinsics, width: int, height: int, last_entry: float) -> list[float]:
    """The inverse of `intrinsics`. The last entry holds the clipping planes, which intrinsics do not."""
    fx, fy, cx, cy = camera
    assert fx is not None and fy is not None and cx is not None and cy is not None
    return [2 * fx / width, 0.0, 0.0, 0.0, 2 * fy / height, 0.0, 1 - 2 * cx / width, 2 * cy / height - 1, last_entry]
