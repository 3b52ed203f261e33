"""`Warp`, one geometric step's mapping of pixel coordinates, and what that mapping means in 3D.

Coordinates start at the image's top-left corner, and a pixel's centre is at +0.5. Sizes are (N, 2) arrays of width and
height, and mappings (N, 3, 3) matrices, for N captures.
"""

import functools
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeVar

import numpy as np
import numpy.typing as npt
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.labels.axes import OPENCV, Axes
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.labels.records import numbers
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.trace import Host, Size

_Records = TypeVar("_Records", Objects, pa.Array)
# How far a rotated camera may be from the warp, at the edge of the frame, in pixels. It allows for a
# resize that kept the proportions but for rounding.
_PINHOLE_TOLERANCE = 0.5
# Less than this many pixels is rounding, as in a rotation by 360 degrees.
_NO_DISTANCE = 1e-9
_IDENTITY = np.eye(3)
NO_PINHOLE = (
    "No pinhole camera can follow a shear, or a rotation of pixels that are not square. Rotate before "
    "stretching, or use 'keep' to leave out the camera and the 3D columns."
)


@dataclass(frozen=True)
class Traits:
    """What a step's mapping may do, known before any capture is."""

    whole_pixels: bool = False
    """Pixel centres go to pixel centres."""
    crops: bool = False
    """A part of the old frame may be lost."""
    pads: bool = False
    """The new frame may reach outside the old."""
    mirrors: bool = False
    always_mirrors: bool = False
    quarter_turns: bool = False
    transposes: bool = False
    """Rows become columns."""
    rotates: bool = False
    """By any angle."""
    shears: bool = False
    antialias: bool = False

    @property
    def moves_3d(self) -> bool:
        """Whether the camera has to rotate or mirror, and all 3D columns with it."""
        return self.mirrors or self.quarter_turns or self.rotates or self.shears

    @property
    def recounts(self) -> bool:
        """It may change how many pixels an object has."""
        return self.crops or not self.whole_pixels

    @property
    def is_aligned(self) -> bool:
        """Each axis of the result comes from one axis of the source."""
        return not (self.rotates or self.shears)

    def check(self, mappings: Array, old: Array, new: Array) -> None:
        """Raise TypeError if a step's mappings do what it has not declared, since its labels would be wrong."""
        undeclared = {
            "crops": not self.crops and _cuts(mappings, old, new).any(),
            "pads": not self.pads and _cuts(np.linalg.inv(mappings), new, old).any(),
            "mirrors": not self.mirrors and (np.linalg.det(mappings) < 0).any(),
        }
        for name, is_undeclared in undeclared.items():
            if is_undeclared:
                raise TypeError(f"A geometric step's mapping {name}, so its traits() must have {name}=True.")


@dataclass(frozen=True)
class Warp:
    """One step's mapping for each capture."""

    old: Size
    new: Size
    matrices: Host
    """(N, 3, 3), from old coordinates to new."""
    traits: Traits
    fill: tuple[float, ...] = ()
    """The colour of padding, if the user chose one."""
    camera: Host | None = None
    """The camera before the warp, where a rotation by any angle needs it."""
    why_no_pinhole: str | None = None
    """Why no capture has `rotations`, if the plan knows that."""
    is_idle: bool = False
    """It changes no frame of the size that the plan expects."""
    mask_fill: int = 0
    """The id of padding in semantic masks."""

    def require_pinhole(self) -> None:
        """Raise PipelineError if no camera can follow the warp, so that no 3D column can."""
        if self.why_no_pinhole:
            raise PipelineError(self.why_no_pinhole)

    @property
    def in_plane(self) -> Host:
        """(N, 3, 3): affine matrices that turn or mirror the image as the warp does."""
        return self.matrices

    @functools.cached_property
    def rotations(self) -> Host:
        """(N, 2, 2): the rotation or mirroring of the camera's x (right) and y (down); NaN where none fits."""
        if self.camera:
            return Host(_camera_rotations, self.matrices, self.new.values, self.camera)
        return Host(lambda each: np.sign(each[:, :2, :2]) * (np.nan if self.why_no_pinhole else 1), self.matrices)

    @functools.cached_property
    def moves(self) -> Host:
        """For each capture, whether anything changes."""
        return Host(moves, self.matrices, self.old.values, self.new.values)

    @functools.cached_property
    def cuts(self) -> Host:
        """For each capture, whether a part of the old frame is lost."""
        return Host(_cuts, self.matrices, self.old.values, self.new.values)

    @functools.cached_property
    def recounts(self) -> Host:
        """For each capture, whether an object may get another number of pixels."""
        return Host(lambda mappings, cuts: cuts | ~_keeps_pixels(mappings), self.matrices, self.cuts)


def moves(mappings: Array, old: Array, new: Array) -> Array:
    """For each capture, whether its mapping or its size changes anything."""
    return np.asarray((np.abs(mappings - _IDENTITY) > _NO_DISTANCE).any(axis=(1, 2)) | (old != new).any(axis=1))


def extent(mappings: Array, sizes: Array) -> tuple[Array, Array]:
    """The lowest and the highest x and y to which each mapping takes a frame of its size."""
    spans, start = mappings[:, :2, :2] * sizes[:, None, :], mappings[:, :2, 2]
    down, up = np.minimum(spans, 0), np.maximum(spans, 0)
    return start + (down[..., 0] + down[..., 1]), start + (up[..., 0] + up[..., 1])


def _cuts(mappings: Array, old: Array, new: Array) -> Array:
    low, high = extent(mappings, old)
    return np.asarray(((low < -_NO_DISTANCE) | (high > new + _NO_DISTANCE)).any(axis=1))


def _keeps_pixels(mappings: Array) -> Array:
    whole = np.round(mappings)
    is_whole = (np.abs(mappings - whole) <= _NO_DISTANCE).all(axis=(1, 2))
    return np.asarray(is_whole & (np.abs(whole[:, :2, :2]).sum(axis=2) == 1).all(axis=1))


def product(*mappings: Array) -> Array:
    """The matrices that do what these do, one after another."""
    return functools.reduce(lambda done, mapping: mapping @ done, mappings)


def in_any(flags: Sequence[Host]) -> Host:
    """For each capture, whether any of the flags is set."""
    return flags[0] if len(flags) == 1 else Host(lambda *each: np.any(each, axis=0), *flags)


def in_rows(rows: Array, new: _Records, old: _Records) -> _Records:
    """`new` in the rows that are flagged, and `old` in the others."""
    if rows.all():
        return new
    if isinstance(new, Objects):
        return Objects.of(in_rows(rows, new.to_arrow(), old.to_arrow())) if rows.any() else old
    return pc.if_else(pa.array(rows), new, old) if rows.any() else old


def matrices(linear: npt.ArrayLike, shift: npt.ArrayLike) -> Array:
    """Mappings from (N, 2, 2) linear parts and (N, 2) shifts; either may be one for all."""
    linear, shift = np.asarray(linear), np.asarray(shift)
    result = _IDENTITY[None].repeat(np.broadcast(linear[..., 0, 0], shift[..., 0]).size, axis=0)
    result[:, :2, :2], result[:, :2, 2] = linear, shift
    return result


def scalings(scale: Array, shift: npt.ArrayLike = (0, 0)) -> Array:
    """Mappings that scale x and y, and then shift."""
    return matrices(scale[..., None] * _IDENTITY[:2, :2], shift)


def about_centres(linear: npt.ArrayLike, old: Array, new: Array) -> Array:
    """Mappings that take the old frame's centre to the new one's."""
    # Not `@`, which rounds differently for different memory layouts, and so for different batch sizes.
    return matrices(linear, new / 2 - (np.asarray(linear) * old[..., None, :] / 2).sum(axis=-1))


def moved(mappings: Array, x: Array, y: Array) -> tuple[Array, Array]:
    """Apply one mapping to each point."""
    u, v = (row[:, 0] * x + row[:, 1] * y + row[:, 2] for row in (mappings[:, 0], mappings[:, 1]))
    return u, v


def stretched(mappings: Array, cameras: pa.StructArray) -> Array:
    """The linear part of each mapping times its camera's focal lengths."""
    focal_lengths = np.array([numbers(cameras, "fx"), numbers(cameras, "fy")]).T
    return np.asarray(mappings[:, :2, :2] * focal_lengths[:, None, :])


def _camera_rotations(mappings: Array, sizes: Array, cameras: pa.StructArray) -> Array:
    """The camera's rotations for any mappings. They are NaN where the new axes are not at right angles."""
    rows = stretched(mappings, cameras)
    with np.errstate(invalid="ignore"):
        rows /= np.linalg.norm(rows, axis=2, keepdims=True)
        error = np.abs((rows[:, 0] * rows[:, 1]).sum(axis=1)) * sizes.max(axis=1) / 2
        across = rows[:, 0, ::-1] * [-1, 1]
        rows[:, 1] = across * np.sign((across * rows[:, 1]).sum(axis=1, keepdims=True))
    rotations = np.where((error <= _PINHOLE_TOLERANCE)[:, None, None], rows, np.nan)
    is_upright = np.abs(mappings[:, [0, 1], [1, 0]]).max(axis=1) <= _NO_DISTANCE
    return np.where(is_upright[:, None, None], np.sign(mappings[:, :2, :2]) * np.eye(2), rotations)


def possible(rotations: Array) -> Array:
    """Return the rotations, or raise DataError if a capture has none."""
    if np.isnan(rotations).any():
        raise DataError(NO_PINHOLE)
    return rotations


def is_mirror(linear: Array) -> Array:
    """Whether each 2x2 or affine matrix mirrors."""
    return np.asarray(linear[:, 0, 0] * linear[:, 1, 1] < linear[:, 0, 1] * linear[:, 1, 0])


def in_axes(rotations: Array, axes: Axes) -> Array:
    """(N, 3, 3): what the camera's rotations do to vectors in those axes. A mirror negates the world's x."""
    result = _IDENTITY[None].repeat(len(rotations), axis=0)
    if axes.is_world:
        result[is_mirror(rotations), 0, 0] = -1
    else:
        result[:, :2, :2] = rotations if axes == OPENCV else rotations * [[1, -1], [-1, 1]]
    return result
