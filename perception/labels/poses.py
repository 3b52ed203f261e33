"""Poses: rotations with shifts, and those of right-handed renderers as cameras and 3D boxes in our left-handed axes."""

from typing import NamedTuple

import numpy as np
import numpy.typing as npt

from gtpipe.perception.labels.axes import UNITY, Axes
from gtpipe.perception.model.element_type import Array

Z_UP = [0, 2, 1]
"""Exchanging y and z turns a right-handed world or model with z up into Unity's, and back."""

_ROUNDING = 1e-5


def homogeneous(rotations: Array, shifts: Array) -> Array:
    """The (..., 4, 4) matrices of (..., 3, 3) rotations that are followed by (..., 3) shifts."""
    matrices = np.zeros((*shifts.shape[:-1], 4, 4))
    matrices[..., :3, :3], matrices[..., :3, 3], matrices[..., 3, 3] = rotations, shifts, 1
    return matrices


def inverted(rotations: Array, shifts: Array) -> tuple[Array, Array]:
    """The rotations and shifts that undo these, as from camera-to-world to world-to-camera."""
    return rotations.mT, (-rotations.mT @ shifts[..., None])[..., 0]


def with_signs(rotations: Array, signs: Array) -> Array:
    """The same (..., 3, 3) rotations for vectors whose x, y and z are multiplied by `signs`."""
    return np.asarray(rotations * signs * signs[:, None])


def quaternions_with_signs(quaternions: Array, signs: Array) -> Array:
    """As `with_signs`. A rotation's axis reverses once more where the handedness changes."""
    return np.asarray(quaternions * [*(signs * signs.prod()), 1])


def quaternion_of(rotation: Array) -> Array:
    """The quaternions (x, y, z, w) of (..., 3, 3) rotation matrices, with w not below 0."""
    (xx, xy, xz), (yx, yy, yz), (zx, zy, zz) = np.moveaxis(rotation, (-2, -1), (0, 1))
    # Each row is the quaternion times four times one of its parts. The largest part loses the fewest digits.
    rows = [
        [1 + xx - yy - zz, xy + yx, xz + zx, zy - yz],
        [xy + yx, 1 - xx + yy - zz, yz + zy, xz - zx],
        [xz + zx, yz + zy, 1 - xx - yy + zz, yx - xy],
        [zy - yz, xz - zx, yx - xy, 1 + xx + yy + zz],
    ]
    multiples = np.moveaxis(np.array(rows), (0, 1), (-2, -1))
    largest = np.diagonal(multiples, axis1=-2, axis2=-1).argmax(axis=-1)
    best = np.take_along_axis(multiples, largest[..., None, None], axis=-2)[..., 0, :]
    return np.asarray(best / np.copysign(np.linalg.norm(best, axis=-1, keepdims=True), best[..., 3:]))


class Extrinsics(NamedTuple):
    """Takes a renderer's world, which is right-handed with z up, to our camera's frame. Lengths are metres."""

    rotation: Array
    """For columns. It mirrors, since the two differ in handedness."""
    shift: Array

    @classmethod
    def from_world(cls, rotation: npt.ArrayLike, shift: npt.ArrayLike, camera: Axes) -> "Extrinsics":
        """From a world-to-camera transform whose camera has those axes."""
        signs = camera.signs_to(UNITY)
        return cls(signs[:, None] * np.asarray(rotation, float), signs * np.asarray(shift, float))

    @classmethod
    def from_pose(cls, rotation: npt.ArrayLike, position: npt.ArrayLike, camera: Axes) -> "Extrinsics":
        """From a camera-to-world transform."""
        return cls.from_world(*inverted(np.asarray(rotation, float), np.asarray(position, float)), camera)

    def pose(self) -> tuple[Array, Array]:
        """The camera's position and quaternion in our world."""
        rotation, position = inverted(self.rotation, self.shift)
        return position[Z_UP], quaternion_of(rotation[Z_UP])

    def boxes(self, centres: Array, axes: Array, lengths: Array) -> tuple[Array, Array, Array]:
        """The centres, sizes and quaternions in the camera's frame of N boxes. NaN for one that is not finite.

        `axes` is (N, 3, 3), with the directions of a box's own x, y and z as rows, which may be scaled or mirrored.
        `lengths` is (N, 3), in multiples of those. A sheared box becomes the upright one around it.
        """
        is_finite = np.isfinite(np.hstack([centres, axes.reshape(-1, 9), lengths])).all(axis=1)
        placed = np.full((len(centres), 10), np.nan)
        axes = (axes[is_finite] @ self.rotation.T)[:, Z_UP]
        upright = _nearest_rotations(axes)
        sizes = np.abs(axes * lengths[is_finite][:, Z_UP, None] @ upright.mT).sum(axis=1)
        moved = centres[is_finite] @ self.rotation.T + self.shift
        placed[is_finite] = np.hstack([moved, sizes, quaternion_of(upright.mT)])
        return placed[:, :3], placed[:, 3:6], placed[:, 6:]


def _nearest_rotations(axes: Array) -> Array:
    """The rotations whose rows lie nearest to these directions. A mirrored box gets its x negated, and so stays."""
    lengths = np.linalg.norm(axes, axis=2, keepdims=True)
    units = axes / np.where(lengths > 0, lengths, 1)
    is_skewed = np.abs(units @ units.mT - np.eye(3)).max(axis=(1, 2)) > _ROUNDING
    if is_skewed.any():
        left, _, right = np.linalg.svd(units[is_skewed])
        units[is_skewed] = left @ right
    units[:, 0] *= np.sign(np.linalg.det(units))[:, None]
    return np.asarray(units)
