"""The camera model: projecting and unprojecting, and the intrinsics in Unity's projection matrix."""

import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, Self

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError
from gtpipe.perception.labels.axes import OPENCV, UNITY_WORLD, Axes
from gtpipe.perception.labels.distortion import MOST_COEFFICIENTS, Distortion
from gtpipe.perception.labels.geometry import along_edges, rotation_matrix
from gtpipe.perception.labels.poses import inverted
from gtpipe.perception.labels.records import numbers, vectors
from gtpipe.perception.model.element_type import Array

PERSPECTIVE, ORTHOGRAPHIC, FISHEYE = "perspective", "orthographic", "fisheye"
OPENCV_BROWN, OPENCV_FISHEYE = "opencv", "opencv_fisheye"
"""The projections that have `distortion`, named as in COLMAP. Unity's own fisheye has no intrinsics at all."""

UNITY_NAMES = {PERSPECTIVE: "Perspective", ORTHOGRAPHIC: "Isometric", FISHEYE: "fisheye"}
PROJECTIONS = {name.casefold(): ours for ours, unitys in UNITY_NAMES.items() for name in (ours, unitys)}
"""Our name for each of Unity's, in lower case."""

INTRINSICS = "width", "height", "fx", "fy", "cx", "cy"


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
        fields = dict(zip(INTRINSICS, np.array([record.get(name) for name in INTRINSICS], float), strict=True))
        return cls(fields | {"projection": np.array(record.get("projection"), object)}, record, axes)

    @classmethod
    def of_batch(cls, records: pa.StructArray, axes: Axes = UNITY_WORLD) -> Self:
        """N cameras, from a column."""
        return cls({name: numbers(records, name)[:, None] for name in (*INTRINSICS, "projection")}, records, axes)

    def __getitem__(self, name: str) -> Any:
        return self._fields[name]

    @functools.cached_property
    def is_orthographic(self) -> Any:
        return self["projection"] == ORTHOGRAPHIC

    @property
    def is_fisheye(self) -> Any:
        return self["projection"] == FISHEYE

    @functools.cached_property
    def distortion(self) -> Array:
        """The coefficients in OpenCV's order, padded with zeros: (8,) for one camera, and (N, 8) for N."""
        if isinstance(self._records, Mapping):
            return _padded(self._records.get("distortion"))
        lists = self._records.field("distortion")
        if lists.null_count == len(lists):
            return np.zeros((len(lists), MOST_COEFFICIENTS))
        return np.array(list(map(_padded, lists.to_pylist())))

    @functools.cached_property
    def is_distorted(self) -> Any:
        """Whether its lens bends straight lines, so that fx, fy, cx and cy alone do not describe it."""
        has_coefficients = self.distortion.any(axis=-1).reshape(np.shape(self["projection"]))
        return has_coefficients | (self["projection"] == OPENCV_FISHEYE)

    @functools.cached_property
    def has_rays(self) -> Any:
        """Whether it has a known projection, a size and intrinsics."""
        values = np.array([self[name] for name in INTRINSICS], float)
        known = PERSPECTIVE, ORTHOGRAPHIC, OPENCV_BROWN, OPENCV_FISHEYE
        is_known = np.any([self["projection"] == name for name in known], axis=0)
        return is_known & np.isfinite(values).all(axis=0) & values[:4].all(axis=0)

    @functools.cached_property
    def pose(self) -> tuple[Array, Array]:
        """The rotation matrix and the position that take camera to world coordinates, in `axes`. NaN if unknown."""
        return rotation_matrix(self._vector("rotation", 4)), self._vector("position", 3)

    def _vector(self, name: str, length: int) -> Array:
        if not isinstance(self._records, Mapping):
            return vectors(self._records, name, length)
        values = self._records.get(name) or ()
        return np.array(values, float) if len(values) == length else np.full(length, np.nan)

    def matrices(self, in_shares: bool = False) -> Array:
        """For N cameras, (N, 3, 3): each one's K, which gives pixels, or else shares of the frame."""
        width, height, fx, fy, cx, cy = (self[name][:, 0] for name in INTRINSICS)
        zero, one = np.zeros(len(fx)), np.ones(len(fx))
        matrices = np.array([[fx, zero, cx], [zero, fy, cy], [zero, zero, one]])
        return np.moveaxis(matrices / np.array([width, height, one])[:, None] if in_shares else matrices, -1, 0)

    def transform(self, old: Axes, new: Axes) -> tuple[Array, Array]:
        """The matrix and the shift that take a point from `old` to `new` axes. A direction takes only the matrix."""
        if old.space is new.space:
            return np.diag(old.signs_to(new)), np.zeros(3)
        rotation, position = self.pose
        if not new.is_world:
            rotation, position = inverted(rotation, position)
        after = self.axes.signs_to(new)
        return rotation * old.signs_to(self.axes) * after[:, None], position * after

    def seen(self, points: Array, axes: Axes) -> Array:
        """Change (..., K, 3) points from `axes` to OpenCV's camera axes."""
        if not axes.is_world:
            return np.multiply(points, axes.signs_to(OPENCV))
        matrix, shift = self.transform(axes, OPENCV)
        return np.asarray(points @ matrix.mT + shift[..., None, :])

    def project(self, points: Array) -> tuple[Array, Array, Array]:
        """The pixel coordinates u and v of (..., 3) points, and whether each is in front, within the lens's reach."""
        x, y, z = np.moveaxis(points, -1, 0)
        divisor = np.where(self.is_orthographic, 1, z)
        with np.errstate(divide="ignore", invalid="ignore"):
            if not self.is_distorted.any():
                return self["cx"] + self["fx"] * x / divisor, self["cy"] + self["fy"] * y / divisor, z > 0
            x, y, is_beyond = self._through_lenses(_distorted, x / divisor, y / divisor, np.zeros_like(z))
        return self["cx"] + self["fx"] * x, self["cy"] + self["fy"] * y, (z > 0) & (is_beyond == 0)

    def outline(self, corners: Array) -> Array:
        """(N, K, 3) points of N boxes, whose projections span those of the boxes. The first 8 are the corners."""
        if not self.is_distorted.any():
            return corners
        return np.hstack([corners, *along_edges(corners).swapaxes(0, 1)])

    def is_out_of_reach(self, outlines: Array) -> Array:
        """Whether the lens sees nothing of each of N `outline`s, which `project` would put on the rim of its view."""
        sideways = outlines[..., :2]
        is_around_axis = np.all((sideways <= 0).any(axis=1) & (sideways >= 0).any(axis=1), axis=1)
        return np.asarray(~(self.project(outlines)[2].any(axis=1) | is_around_axis))

    def rays(self, u: Array, v: Array) -> tuple[Array, Array]:
        """The x and y at a depth of 1 of these places in the image. NaN where a distorting lens shows nothing."""
        x, y = (u - self["cx"]) / self["fx"], (v - self["cy"]) / self["fy"]
        if self.is_distorted.any():
            x, y = self._through_lenses(Distortion.undo, x, y)
        return x, y

    def image_rays(self, height: int, width: int) -> tuple[Array, Array]:
        """For one camera: the `rays` of the pixels' centres, in shapes that broadcast to (height, width).

        An image of another size than the camera's is taken to cover the same view.
        """
        x = ((np.arange(width) + 0.5) * self["width"] / width - self["cx"]) / self["fx"]
        y = ((np.arange(height) + 0.5) * self["height"] / height - self["cy"]) / self["fy"]
        if not self.is_distorted:
            return x, y[:, None]
        return _undistorted_grid(Distortion.of(self["projection"] == OPENCV_FISHEYE, self.distortion), (*x,), (*y,))

    def _through_lenses(self, function: Callable[..., Sequence[Array]], *values: Array) -> list[Array]:
        """The values after `function(distortion, *values)`, for the cameras that distort. It is called once a lens."""
        is_fisheye = self["projection"] == OPENCV_FISHEYE
        if isinstance(self._records, Mapping):
            return list(function(Distortion.of(is_fisheye, self.distortion), *values))
        results = [np.array(each, float) for each in np.broadcast_arrays(*values)]
        lenses, owners = np.unique(np.hstack([is_fisheye, self.distortion]), axis=0, return_inverse=True)
        for at in np.flatnonzero(lenses.any(axis=1)):
            rows = owners.ravel() == at
            changed = function(Distortion.of(lenses[at, 0], lenses[at, 1:]), *(each[rows] for each in results))
            for result, new in zip(results, changed, strict=True):
                result[rows] = new
        return results

    def unproject(self, x: Array, y: Array, depth: Array) -> Array:
        """The (..., 3) points at these depths on the rays that `rays` gives."""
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


def _padded(coefficients: Sequence[float] | None) -> Array:
    values = np.array([*(coefficients or ()), *[0] * MOST_COEFFICIENTS], float)
    if values[MOST_COEFFICIENTS:].any() or not np.isfinite(values).all():
        raise DataError(f"Its camera's distortion must be up to {MOST_COEFFICIENTS} numbers, not {coefficients}.")
    return values[:MOST_COEFFICIENTS]


def _distorted(distortion: Distortion, x: Array, y: Array, _: Array) -> tuple[Array, Array, Array]:
    """The distorted rays, and whether each is beyond the lens's reach."""
    return *distortion.apply(x, y), np.hypot(x, y) > distortion.reach


@functools.lru_cache(4)
def _undistorted_grid(distortion: Distortion, x: tuple[float, ...], y: tuple[float, ...]) -> tuple[Array, Array]:
    """It is slow to find, and most captures have the same."""
    rays = np.array(distortion.undo(np.array(x), np.array(y)[:, None]), np.float32)
    rays.flags.writeable = False
    return rays[0], rays[1]


class Intrinsics(NamedTuple):
    """In pixels from the image's top-left corner. An orthographic camera's fx and fy are pixels per metre."""

    fx: float | None = None
    fy: float | None = None
    cx: float | None = None
    cy: float | None = None


def opencv_intrinsics(matrix: Sequence[float]) -> Intrinsics:
    """The intrinsics in the nine numbers of OpenCV's K, for which a pixel's centre is an integer."""
    fx, _, cx, _, fy, cy, *_ = matrix
    return Intrinsics(fx, fy, cx + 0.5, cy + 0.5)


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
