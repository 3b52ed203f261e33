"""`Reprojection`: the warp from one camera's image to that of another, which stands in the same place.

The other camera may have other intrinsics, distort, and look another way. So the mapping is no matrix: a place in the
old image becomes a ray, the ray is rotated, and the new camera projects it. Rays are in OpenCV's axes.
"""

import functools
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gtpipe.perception.labels.axes import OPENCV, Axes
from gtpipe.perception.labels.camera import INTRINSICS, Camera
from gtpipe.perception.labels.distortion import Distortion
from gtpipe.perception.labels.geometry import CURVE
from gtpipe.perception.labels.poses import with_signs
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.trace import Host
from gtpipe.pipelines.transforms.geometry.warp import Warp, matrices

# Less than this is rounding: in pixels, and in the entries of a rotation.
_NO_CHANGE = 1e-6
_NEAREST = 1e-6
_ENDS = np.zeros_like(CURVE), np.ones_like(CURVE)
_AROUND = np.hstack([[CURVE, end] for end in _ENDS] + [[end, CURVE] for end in _ENDS])
"""The x and the y of places around a square of side 1."""


class CameraChange(NamedTuple):
    """The old and the new camera of some captures, and the rotations from the one's rays to the other's."""

    old: pa.StructArray
    new: pa.StructArray
    rotations: Array

    def take(self, rows: Array) -> "CameraChange":
        """The change for each of some objects, from the captures that they are in."""
        return CameraChange(self.old.take(rows), self.new.take(rows), self.rotations[rows])

    def moved(self, u: Array, v: Array) -> tuple[Array, Array, Array]:
        """Where (N, K) places in the old images are in the new, and whether the new cameras can see their rays."""
        x, y = Camera.of_batch(self.old).rays(u, v)
        rays = np.stack([x, y, np.ones_like(x)], axis=-1) @ self.rotations.mT
        is_ahead = rays[..., 2] > _NEAREST
        rays[..., 2] = rays[..., 2].clip(_NEAREST)  # far out on its own side, and not across on the other
        u, v, is_seen = Camera.of_batch(self.new).project(rays)
        return u, v, is_seen & is_ahead

    def moved_outlines(self, low: Array, high: Array) -> tuple[Array, Array]:
        """Places on the outlines of N rectangles in the new images, (2, N, K), and whether each can be seen.

        `low` and `high` are their corners, (2, N, 1). The place nearest to the optical axis is added, since a lens may
        see only the middle of a rectangle.
        """
        camera = Camera.of_batch(self.old)
        nearest = np.clip([camera["cx"], camera["cy"]], low, high)
        *places, is_seen = self.moved(*np.concatenate([low + (high - low) * _AROUND[:, None], nearest], axis=2))
        return np.array(places), is_seen

    def keeps(self, low: Array, high: Array) -> Array:
        """Whether the new frames show all of these rectangles of the old."""
        places, is_seen = self.moved_outlines(low, high)
        is_inside = (places >= -_NO_CHANGE) & (places <= sizes_of(self.new) + _NO_CHANGE)
        return np.asarray((is_inside & is_seen).all(axis=(0, 2)))

    def moves(self) -> Array:
        """For each capture, whether anything changes."""
        old, new = (_description(Camera.of_batch(each)) for each in (self.old, self.new))
        return np.asarray((np.abs(old - new) > _NO_CHANGE).any(axis=1) | turns(self.rotations))


def _description(cameras: Camera) -> Array:
    return np.hstack([*(cameras[name] for name in INTRINSICS), cameras.is_distorted, cameras.distortion])


def sizes_of(cameras: pa.StructArray) -> Array:
    """The widths and the heights, as (2, N, 1)."""
    camera = Camera.of_batch(cameras)
    return np.array([camera["width"], camera["height"]], float)


def turns(rotations: Array) -> Array:
    """Whether each rotation is more than rounding."""
    return np.asarray((np.abs(rotations - np.eye(3)) > _NO_CHANGE).any(axis=(1, 2)))


def rotations_in(rotations: Array, axes: Axes) -> Array:
    """The rotations of rays as those of vectors in the camera's space, with the convention of `axes`."""
    return with_signs(rotations, axes.signs_to(OPENCV))


@dataclass(frozen=True, kw_only=True)
class Reprojection(Warp):
    """A change of camera. Its `matrices` rotate rays, and are the identity unless `traits.rotates`."""

    change: Host
    """Gives a `CameraChange`."""
    was_distorted: bool
    """Whether the old cameras may distort."""
    is_distorted: bool
    """Whether the new ones may."""
    distortion: Distortion | None = None
    """That of the new cameras, if the step gives one."""
    shared: Camera | None = None
    """The new camera, if it is the same for every capture but for its pose."""
    whole: Host | None = None
    """The keys of the objects of which it is known that the new frame shows all that the old one did."""

    @property
    def in_plane(self) -> Host:
        return Host(lambda rotations: matrices(rotations[:, :2, :2], (0, 0)), self.matrices)

    @functools.cached_property
    def moves(self) -> Host:
        return Host(CameraChange.moves, self.change)

    @functools.cached_property
    def cuts(self) -> Host:
        def cuts(change: CameraChange, moves: Array) -> Array:
            sizes = sizes_of(change.old)
            return np.asarray(moves & ~change.keeps(np.zeros_like(sizes), sizes))

        return Host(cuts, self.change, self.moves)

    @functools.cached_property
    def recounts(self) -> Host:
        return self.moves
