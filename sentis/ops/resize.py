"""The `resize` op."""

import functools
import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gtpipe.sentis.enums import CoordTransformMode, InterpolationMode, NearestMode
from gtpipe.sentis.graph.expr import INT_MAX, Expr, Index, Type, clamp, maximum, parameter, primitive, to_index
from gtpipe.sentis.ops.declaration import Floats, Result, op, require
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import DimLike

# What is added to a coordinate, and how it is then rounded.
_ROUNDINGS = {
    NearestMode.ROUND_PREFER_FLOOR: (-0.5, "ceil"),
    NearestMode.ROUND_PREFER_CEIL: (0.5, "floor"),
    NearestMode.FLOOR: (0.0, "floor"),
    NearestMode.CEIL: (0.0, "ceil"),
}


def _resized(size: int, scale: float) -> int:
    with np.errstate(over="ignore"):
        return int(min(float(np.float32(size) * np.float32(scale)), 2 * INT_MAX))


class _Axis:
    """The resampling of one axis: each output index reads x at `index * slope + shift`, in float32."""

    def __init__(self, size: int, scale: float, mode: CoordTransformMode) -> None:
        self.size, length, ratio = size, _resized(size, scale), np.float32(scale)
        self.slope, self.shift = 1 / ratio, np.float32(0)
        if length == 1 and mode in (CoordTransformMode.PYTORCH_HALF_PIXEL, CoordTransformMode.ALIGN_CORNERS):
            self.slope = np.float32(0)
        elif mode is CoordTransformMode.ALIGN_CORNERS:
            self.slope = np.float32(size - 1) / np.float32(length - 1)
        elif mode is not CoordTransformMode.ASYMMETRIC:
            self.shift = 0.5 / ratio - 0.5
        self.coordinates: Any = np.arange(length, dtype=np.float32) * self.slope + self.shift

    def sources(self, mode: NearestMode) -> Any:
        """Return the rounded coordinate of every output index."""
        nudge, rounding = _ROUNDINGS[mode]
        return getattr(np, rounding)(self.coordinates + nudge).astype(int)

    def coordinate(self, at: Expr) -> Expr:
        return at.to(Type.FLOAT) * parameter(float(self.slope)) + parameter(float(self.shift))

    def source(self, at: Expr, mode: NearestMode) -> Expr:
        """Return the rounded coordinate, not yet clamped: by integer arithmetic if it can, so loads are regular."""
        sources = self.sources(mode)
        first, steps = int(sources[0]), np.arange(len(sources))
        if np.array_equal(sources, steps * round(self.slope) + first):
            return at * round(self.slope) + first
        repeats = max(round(1 / self.slope), 1)
        phase = max(repeats - int(np.count_nonzero(sources == first)), 0)
        if np.array_equal(sources, (steps + phase) // repeats + first):
            return (at + phase) // repeats + first
        nudge, rounding = _ROUNDINGS[mode]
        return to_index(primitive(rounding, self.coordinate(at) + nudge), -1, self.size)


def _resize_numpy(
    x: HostArray,
    scale: Sequence[float],
    interpolation_mode: InterpolationMode,
    nearest_mode: NearestMode,
    coord_transform_mode: CoordTransformMode,
) -> HostArray:
    for at in reversed(range(x.ndim)):
        axis = _Axis(x.shape[at], scale[at], coord_transform_mode)
        if interpolation_mode is InterpolationMode.NEAREST:
            x = np.take(x, axis.sources(nearest_mode), at, mode="clip")
        elif scale[at] != 1:
            weight, integral = np.modf(np.maximum(axis.coordinates, 0))
            below, above = (np.take(x, integral.astype(int) + step, at, mode="clip") for step in (0, 1))
            weight = weight.reshape(-1, *[1] * (x.ndim - 1 - at))
            x = below * (1 - weight) + above * weight
    return x


@op("Resize", _resize_numpy)
def resize(
    x: Floats,
    scale: Sequence[float],
    interpolation_mode: InterpolationMode,
    nearest_mode: NearestMode = NearestMode.ROUND_PREFER_FLOOR,
    coord_transform_mode: CoordTransformMode = CoordTransformMode.HALF_PIXEL,
) -> Result:
    """x with each axis resampled to floor(length * scale).

    Unlike Unity, CUBIC is refused instead of running as NEAREST, and integer scales obey `coord_transform_mode`.
    """
    fits = len(scale) == x.rank and all(0 < factor < math.inf for factor in scale)
    require(fits, "scale", f"have a positive number for each axis of {x!r}", scale)
    require(interpolation_mode is not InterpolationMode.CUBIC, "interpolation_mode", "be nearest or linear", "cubic")
    require(0 not in x.shape, "x", "have elements", x)
    shape: list[DimLike] = []
    for dim, factor in zip(x.shape, scale, strict=True):
        fits = not dim.is_value or 1 <= _resized(dim.value, factor) <= INT_MAX
        require(fits, "scale", f"leave each axis of {x!r} with 1 to {INT_MAX} elements", scale)
        if factor == 1:
            shape.append(dim)
        else:
            shape.append(_resized(dim.value, factor) if dim.is_value else None)

    @functools.cache
    def axis_at(at: int) -> _Axis:
        return _Axis(x.sizes[at], scale[at], coord_transform_mode)

    def element(index: Index, source: Index = ()) -> Expr:
        if len(source) == x.rank:
            return x[source]
        at = index[len(source)]
        if scale[len(source)] == 1:
            return element(index, (*source, at))
        axis = axis_at(len(source))

        def read(place: Expr) -> Expr:
            return element(index, (*source, clamp(place, 0, axis.size - 1)))

        if interpolation_mode is InterpolationMode.NEAREST:
            return read(axis.source(at, nearest_mode))
        below, held = axis.source(at, NearestMode.FLOOR), maximum(axis.coordinate(at), 0.0)
        weight = held - primitive("floor", held)
        return read(below) * (1.0 - weight) + read(below + 1) * weight

    return Result(x.data_type, shape, element)
