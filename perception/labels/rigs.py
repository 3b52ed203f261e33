"""How the cameras of a frame stand to each other: which lie side by side, and which make a rectified stereo pair."""

import numpy as np

from gtpipe.perception.labels.axes import OPENCV, Axes, Space
from gtpipe.perception.labels.camera import PERSPECTIVE, Camera
from gtpipe.perception.model.element_type import Array

OPENCV_WORLD = Axes(OPENCV.convention, Space.WORLD)
# In a rectified pair, nothing shifts a point by more than this many pixels, apart from the baseline.
_MOST_PIXELS = 0.5
# Positions are stored as float32, so a short baseline far from the origin has no exact direction.
_MOST_SLOPE = 0.01


def opencv_poses(cameras: Camera) -> tuple[Array, Array]:
    """The rotations and positions that take OpenCV's camera axes to its world's. NaN where they are unknown."""
    return cameras.transform(OPENCV, OPENCV_WORLD)


def offsets_between(cameras: Camera, views: int) -> Array:
    """For frames of that many cameras, (frames, i, j, 3): where camera j is in the OpenCV axes of camera i."""
    rotations, positions = opencv_poses(cameras)
    positions = positions.reshape(-1, views, 3)
    return np.asarray((positions[:, None] - positions[:, :, None]) @ rotations.reshape(-1, views, 3, 3))


def sides_of(offsets: Array, axis: int) -> Array:
    """(frames, i, j): 1 if camera j is to the right of i (axis 0) or below it (axis 1), -1 if the reverse, or else 0.

    Both must see it so, which two cameras that look in different directions do not.
    """
    along, lengths = offsets[..., axis], np.abs(offsets)
    sides = np.where(np.abs(along) > np.delete(lengths, axis, -1).max(axis=-1), np.sign(along), 0)
    return np.where(sides == -sides.mT, sides, 0).astype(np.int64)


def mirrored_order(sides: Array) -> Array:
    """(frames, views): which camera takes the place of each in a mirror. Those that stand in a row reverse."""
    before, after, own = (sides < 0).sum(axis=2), (sides > 0).sum(axis=2), np.arange(sides.shape[1])
    is_in_row = (sides != 0) | (own[:, None] == own)
    order = (is_in_row & (before[:, :, None] == after[:, None, :])).argmax(axis=2)
    # An irregular rig has no mirror image among its own cameras.
    return np.where((np.sort(order, axis=1) == own).all(axis=1, keepdims=True), order, own)


def baselines(own: Camera, other: Camera) -> Array:
    """The metres between each two cameras, or NaN unless they are a rectified pair that lies side by side."""
    (rotations, positions), (other_rotations, other_positions) = opencv_poses(own), opencv_poses(other)
    across, *others = np.abs(np.einsum("nij,ni->jn", rotations, other_positions - positions))
    rotation = np.abs(rotations - other_rotations).max(axis=(1, 2)) * np.abs(own["fx"][:, 0])
    shift = np.max([np.abs(own[name] - other[name])[:, 0] for name in ("fx", "fy", "cx", "cy")], axis=0)
    are_pinholes = ((own["projection"] == PERSPECTIVE) & (other["projection"] == PERSPECTIVE))[:, 0]
    is_rectified = are_pinholes & (rotation + shift <= _MOST_PIXELS) & (np.hypot(*others) < _MOST_SLOPE * across)
    return np.where(is_rectified, across, np.nan)
