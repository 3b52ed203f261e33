"""Rotations, 3D boxes and normals. Every function takes single values, or arrays of them along leading axes."""

import itertools
from collections.abc import Sequence

import numpy as np
import numpy.typing as npt

from gtpipe.perception.model.element_type import Array

CORNER_SIGNS = np.array(list(itertools.product((-1, 1), repeat=3)))
"""The order of a box's corners: along its own x, y and z, with z changing fastest."""
BOX_EDGES = np.array([(a, b) for a, b in itertools.combinations(range(8), 2) if (a ^ b).bit_count() == 1])
"""The two corners of each of a box's 12 edges."""
CURVE = np.linspace(0, 1, 17)
"""Places along a straight line, enough to follow it where a lens bends it."""


def rotation_matrix(quaternion: npt.ArrayLike) -> Array:
    """The matrix of a quaternion (x, y, z, w), which need not have unit length."""
    unit = np.asarray(quaternion, float)
    with np.errstate(invalid="ignore"):
        x, y, z, w = np.moveaxis(unit / np.linalg.norm(unit, axis=-1, keepdims=True), -1, 0)
    rows = [
        [1 - 2 * (y * y + z * z), 2 * (x * y - z * w), 2 * (x * z + y * w)],
        [2 * (x * y + z * w), 1 - 2 * (x * x + z * z), 2 * (y * z - x * w)],
        [2 * (x * z - y * w), 2 * (y * z + x * w), 1 - 2 * (x * x + y * y)],
    ]
    return np.moveaxis(np.array(rows), (0, 1), (-2, -1))


def box_corners(translation: npt.ArrayLike, size: npt.ArrayLike, rotation: npt.ArrayLike) -> Array:
    """The (..., 8, 3) corners of boxes, in the axes that they are given in."""
    offsets = CORNER_SIGNS * np.asarray(size, float)[..., None, :] / 2
    corners: Array = np.asarray(translation, float)[..., None, :] + offsets @ rotation_matrix(rotation).mT
    return corners


def along_edges(corners: Array, places: Array = CURVE) -> Array:
    """(..., 12, K, 3): K points on each edge of boxes that have these (..., 8, 3) corners."""
    starts, ends = (corners[..., each, None, :] for each in BOX_EDGES.T)
    return np.asarray(starts * (1 - places[:, None]) + ends * places[:, None])


def decoded_normals(values: Array, encoding: str | None) -> Array:
    """The values of a column of normals as unit vectors, with zeros where there is no surface."""
    values = np.nan_to_num(values.astype(np.float32), posinf=0, neginf=0)
    if encoding:
        values = np.where(values.any(axis=-1, keepdims=True), (values * 2 - 1) * np.array([1, 1, -1], np.float32), 0)
    lengths = np.linalg.norm(values, axis=-1, keepdims=True)
    return np.asarray(values / np.where(lengths > 0, lengths, 1))


def quaternion_product(left: Sequence[float], right: Sequence[float]) -> list[float]:
    """The rotation `right`, then `left`, for one pair. With an identity, the other comes back exactly."""
    (x, y, z, w), (rx, ry, rz, rw) = left, right
    return [
        w * rx + x * rw + y * rz - z * ry,
        w * ry - x * rz + y * rw + z * rx,
        w * rz + x * ry - y * rx + z * rw,
        w * rw - x * rx - y * ry - z * rz,
    ]
