"""Internal ops that sample an image through an affine matrix, which maps the result's coordinates to the image's.

Coordinates start at the top-left corner, and a pixel's centre is at +0.5. They are computed in fixed point with 32 bits
of fraction, by int32 arithmetic alone. So every backend picks the same pixels, however large the image, and GPUs that
are slow at float64 lose nothing.

In each op, `axes` are those of the width and the height. `aligned` says that the matrix is diagonal apart from its
shift. The first two lengths of `grid`, whose values are never read, are the result's width and height.
"""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.expr import (
    Expr,
    Index,
    Type,
    all_of,
    clamp,
    constant,
    fold,
    maximum,
    minimum,
    parameter,
    to_index,
    where,
)
from gtpipe.sentis.graph.functions import absolute, floor, fma
from gtpipe.sentis.ops.declaration import Floats, Ints, Numbers, Op, Operand, Result, require
from gtpipe.sentis.ops.movement import replaced
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import DimLike

MATRIX_SHAPE = 2, 3, 3
"""For the image's x and y: the factors of the result's column and row, and the shift, each in three parts."""
MOST_SIDE = 1 << 15
"""The longest side of a result. A column or a row times 16 bits of a factor then fits in an int32."""
FARTHEST = 1 << 30
"""How far from the image's corner a coordinate may be."""

_FRACTION_BITS = 30
_PART_SHIFTS, _PART_MASKS = np.array([32, 16, 0]), np.array([-1, 0xFFFF, 0xFFFF])
# A centre that falls on a pixel's edge belongs to the next pixel, also when rounding puts it a hair short.
_TIE = 1e-7


def fixed_point(matrices: HostArray, interpolates: bool) -> HostArray:
    """Turn (N, 2, 3) float64 matrices into what the ops take: the filters if `interpolates`, or else the others."""
    scaled: Any = matrices * 2.0**32
    scaled[..., 2] += (scaled[..., 0] + scaled[..., 1]) / 2 + (-0.5 if interpolates else _TIE) * 2**32
    # A factor that was rounded down would leave the ties of a long row short.
    numbers = (np.rint if interpolates else np.ceil)(scaled).astype(np.int64)
    return np.asarray(numbers[..., None] >> _PART_SHIFTS & _PART_MASKS, np.int32)


def internal(reference: Callable[..., HostArray], **traits: bool) -> Callable[[Callable[..., Result]], Op]:
    """Declare an op that has a NumPy twin, but is not in `OPS`."""
    return lambda rule: Op(rule.__name__, rule, reference, None, **traits)


def _factors_numpy(matrix: HostArray) -> Any:
    return matrix @ 2.0 ** (_PART_SHIFTS - 32)


def _coordinates_numpy(matrix: HostArray, width: int, height: int) -> list[Any]:
    """Return the image's x and y for each row and column of the result."""
    return [np.arange(width) * a + np.arange(height)[:, None] * b + shift for a, b, shift in _factors_numpy(matrix)]


def _read_numpy(x: HostArray, axes: Sequence[int], columns: HostArray, rows: HostArray) -> Any:
    """Return x at rounded coordinates that are clamped into it, with the rows and the columns as the last axes."""
    planes = np.moveaxis(x, axes, (-1, -2))
    return planes[
        ..., rows.clip(0, planes.shape[-2] - 1).astype(int), columns.clip(0, planes.shape[-1] - 1).astype(int)
    ]


def _product(at: Expr, factor: Sequence[Expr], shift: Sequence[Expr] | None) -> tuple[Expr, Expr]:
    """Return the integer part and the fraction of `at * factor + shift`."""
    high, middle, low = (at.to(Type.INT) * part for part in factor)
    if shift:
        high, middle, low = high + shift[0], middle + shift[1], low + shift[2]
    middle += low >> 16
    return high + (middle >> 16), (middle & 0xFFFF) << 14 | (low & 0xFFFF) >> 2


def _parts(matrix: Operand, row: int, column: int) -> list[Expr]:
    return [matrix[row, column, part] for part in range(3)]


def _coordinate(matrix: Operand, side: int, index: Index, axes: Sequence[int], aligned: bool) -> tuple[Expr, Expr]:
    """Return the image's x (side 0) or y (side 1) for an element of the result: an Int, and a fraction of 0 to 1."""
    shift = _parts(matrix, side, 2)
    if aligned:
        pixel, fraction = _product(index[axes[side]], _parts(matrix, side, side), shift)
    else:
        # A term for the column and one for the row, so that a kernel computes each only once.
        across, fraction_across = _product(index[axes[0]], _parts(matrix, side, 0), None)
        down, fraction_down = _product(index[axes[1]], _parts(matrix, side, 1), shift)
        fraction = fraction_across + fraction_down
        pixel, fraction = across + down + (fraction >> _FRACTION_BITS), fraction & (1 << _FRACTION_BITS) - 1
    return pixel, fraction.to(Type.FLOAT) * 2.0**-_FRACTION_BITS


def _resized(x: Operand, grid: Operand, axes: Sequence[int], sides: Sequence[int] = (0, 1)) -> list[DimLike]:
    """Return the shape of x with the grid's lengths on some sides."""
    dims: list[DimLike] = list(x.shape)
    for side in sides:
        require(x.shape[axes[side]] != 0, "x", "have pixels", x)
        length = dims[axes[side]] = grid.shape[side]
        require(not length.is_value or length.value <= MOST_SIDE, "grid", f"have sides of at most {MOST_SIDE}", grid)
    return dims


def _read(x: Operand, index: Index, axes: Sequence[int], column: Expr, row: Expr) -> Expr:
    return x[replaced(replaced(index, axes[0], column), axes[1], row)]


def nearest_numpy(x: HostArray, axes: Sequence[int], places: Any) -> Any:
    """Do what `nearest_at` does, for the x and the y of every element."""
    columns, rows = np.floor(places)
    return np.moveaxis(_read_numpy(x, axes, columns, rows), (-1, -2), axes)


def nearest_at(x: Operand, index: Index, axes: Sequence[int], pixels: Sequence[Expr]) -> Expr:
    """Read x at a column and a row, which are Ints and are clamped into it."""
    column, row = (to_index(pixel, 0, x.sizes[axis] - 1) for pixel, axis in zip(pixels, axes, strict=True))
    return _read(x, index, axes, column, row)


@internal(lambda x, matrix, grid, axes, aligned: nearest_numpy(x, axes, _coordinates_numpy(matrix, *grid.shape[:2])))
def warp_nearest(x: Numbers, matrix: Ints, grid: Ints, axes: Sequence[int], aligned: bool) -> Result:
    """The pixel under each centre. Outside the image, it is the nearest one of the border."""

    def element(index: Index) -> Expr:
        return nearest_at(x, index, axes, [_coordinate(matrix, side, index, axes, aligned)[0] for side in range(2)])

    return Result(x.data_type, _resized(x, grid, axes), element)


def _lerp(a: Expr, b: Expr, weight: Expr) -> Expr:
    """Interpolate so that a weight of 0 gives exactly `a`, and one of 1 exactly `b`."""
    return fma(weight, b, fma(-weight, a, a))


def bilinear_numpy(x: HostArray, axes: Sequence[int], places: Any) -> Any:
    """Do what `bilinear_at` does, for the x and the y of every element."""
    (left, top), (across, down) = np.divmod(places, 1)
    upper, lower = (
        _read_numpy(x, axes, left, row) * (1 - across) + _read_numpy(x, axes, left + 1, row) * across
        for row in (top, top + 1)
    )
    return np.moveaxis(upper * (1 - down) + lower * down, (-1, -2), axes)


def bilinear_at(x: Operand, index: Index, axes: Sequence[int], place: Sequence[tuple[Expr, Expr]]) -> Expr:
    """Interpolate x at an x and a y, each an Int and a fraction. Here a pixel's centre is an integer."""

    def neighbours(side: int) -> tuple[Expr, Expr, Expr]:
        """Return two pixels and the weight of the second. They are always adjacent, so one load can read both."""
        (pixel, fraction), length = place[side], x.sizes[axes[side]]
        first = to_index(pixel, 0, max(length - 2, 0))
        weight = clamp((pixel - first.to(Type.INT)).to(Type.FLOAT) + fraction, 0.0, 1.0)
        return first, first + min(length - 1, 1), weight

    (*columns, across), (*rows, down) = neighbours(0), neighbours(1)
    (a, b), (c, d) = ([_read(x, index, axes, column, row) for column in columns] for row in rows)
    return _lerp(_lerp(a, b, across), _lerp(c, d, across), down)


@internal(lambda x, matrix, grid, axes, aligned: bilinear_numpy(x, axes, _coordinates_numpy(matrix, *grid.shape[:2])))
def warp_bilinear(x: Floats, matrix: Ints, grid: Ints, axes: Sequence[int], aligned: bool) -> Result:
    """The interpolation of the four pixels around each centre. The border continues outward."""

    def element(index: Index) -> Expr:
        return bilinear_at(x, index, axes, [_coordinate(matrix, side, index, axes, aligned) for side in range(2)])

    return Result(x.data_type, _resized(x, grid, axes), element)


def _quadrants_numpy(
    x: HostArray, matrices: Sequence[HostArray], centre: HostArray, grid: HostArray, interpolates: bool
) -> Any:
    sample, (width, height) = bilinear_numpy if interpolates else nearest_numpy, grid.shape[:2]
    images = [sample(x[at], (1, 0), _coordinates_numpy(each, width, height)) for at, each in enumerate(matrices)]
    rows, columns = np.indices((height, width))
    return np.stack(images)[2 * (rows >= centre[1]) + (columns >= centre[0]), rows, columns]


@internal(_quadrants_numpy)
def warp_quadrants(x: Numbers, matrices: Sequence[Ints], centre: Ints, grid: Ints, interpolates: bool) -> Result:
    """Four images of (H, W, ...), each through its aligned matrix, in the quadrants around a column and a row.

    Each pixel reads only its own image, so this costs about as much as one `warp_bilinear` or `warp_nearest`.
    """

    def element(index: Index) -> Expr:
        is_above, is_left = (index[axis].to(Type.INT) < centre[1 - axis,] for axis in range(2))

        def chosen(values: Sequence[Expr], side: int) -> Expr:
            """The inner choice depends on the side's own counter alone, so a kernel makes it once."""
            a, b, c, d = values
            if side == 0:
                return where(is_above, where(is_left, a, b), where(is_left, c, d))
            return where(is_left, where(is_above, a, c), where(is_above, b, d))

        place = []
        for side in range(2):
            pixels, fractions = zip(*(_coordinate(each, side, index, (1, 0), True) for each in matrices), strict=True)
            place.append((chosen(pixels, side), chosen(fractions, side)))
        image = to_index(chosen([constant(at, Type.INT) for at in range(4)], 1), 0, 3)
        if interpolates:
            return bilinear_at(x, (image, *index), (2, 1), place)
        return nearest_at(x, (image, *index), (2, 1), [pixel for pixel, _ in place])

    return Result(x.data_type, _resized(x, grid, (2, 1))[1:], element)


def _antialiased_numpy(
    x: HostArray, matrix: HostArray, grid: HostArray, taps: HostArray, axes: Sequence[int], side: int
) -> Any:
    step, start = _factors_numpy(matrix)[side, [side, 2]]
    distances = np.abs(np.arange(x.shape[axes[side]])[:, None] - (np.arange(grid.shape[side]) * step + start))
    weights = np.maximum(max(abs(step), 1) - distances, 0)
    return np.moveaxis(np.moveaxis(x, axes[side], -1) @ (weights / weights.sum(axis=0).clip(1e-30)), -1, axes[side])


@internal(_antialiased_numpy)
def warp_antialiased(x: Floats, matrix: Ints, grid: Ints, taps: Ints, axes: Sequence[int], side: int) -> Result:
    """One side resampled with a triangle filter as wide as the reduction, as in Pillow. The matrix is aligned.

    The first two lengths of `taps` say how many pixels the filter may cover on each side.
    """
    axis = axes[side]

    def element(index: Index) -> Expr:
        pixel, fraction = _coordinate(matrix, side, index, axes, aligned=True)
        high, middle, low = (part.to(Type.FLOAT) for part in _parts(matrix, side, side))
        reach = maximum(absolute(high + middle * 2.0**-16 + low * 2.0**-32), 1.0)
        first = floor(fraction - reach) + 1.0
        start, length = pixel + first.to(Type.INT), x.sizes[axis]

        def weight(tap: Index) -> Expr:
            at = start + tap[0].to(Type.INT)
            share = maximum(reach - absolute(first + tap[0].to(Type.FLOAT) - fraction), 0.0)
            return where((at >= 0) & (at < parameter(length, Type.INT)), share, 0.0)

        def value(tap: Index) -> Expr:
            # Spare taps read the last pixel again, since one further on may be a NaN, or not decoded.
            at = minimum(start + tap[0].to(Type.INT), pixel + floor(fraction + reach).to(Type.INT))
            return x[replaced(index, axis, to_index(at, 0, length - 1))]

        count, zero = (taps.sizes[side],), constant(0, Type.FLOAT)
        weights = maximum(fold(count, zero, lambda total, tap: total + weight(tap)), 1e-30)
        return fold(count, zero, lambda total, tap: fma(weight(tap) / weights, value(tap), total))

    return Result(x.data_type, _resized(x, grid, axes, [side]), element)


def _fill_outside_numpy(
    x: HostArray, fill: HostArray, matrix: HostArray, size: HostArray, axes: Sequence[int], aligned: bool
) -> HostArray:
    u, v = _coordinates_numpy(matrix, x.shape[axes[0]], x.shape[axes[1]])
    is_inside = np.expand_dims((u >= 0) & (u < size[0]) & (v >= 0) & (v < size[1]), tuple(range(x.ndim - 2)))
    return np.where(np.moveaxis(is_inside, (-1, -2), axes), x, fill)


@internal(_fill_outside_numpy)
def fill_outside(x: Numbers, fill: Numbers, matrix: Ints, size: Ints, axes: Sequence[int], aligned: bool) -> Result:
    """x, with `fill` at each pixel whose centre the matrix takes outside a frame of `size`, a width and a height."""

    def element(index: Index) -> Expr:
        pixels = (_coordinate(matrix, side, index, axes, aligned)[0] for side in range(2))
        is_inside = all_of((pixel >= 0) & (pixel < size[side,]) for side, pixel in enumerate(pixels))
        return where(is_inside, x[index], fill.broadcast(index))

    return Result(x.data_type, x.shape, element)


@internal(lambda x, axis: np.arange(x.shape[axis]))
def pixel_numbers(x: Numbers, axis: int) -> Result:
    """0, 1, 2, ... for the places on an axis of x, as Floats."""
    return Result(DataType.FLOAT, [x.shape[axis]], lambda index: index[0].to(Type.FLOAT))
