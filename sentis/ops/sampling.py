"""Ops that read an image between its pixels."""

import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtpipe.errors import ArgumentTypeError
from gtpipe.sentis.enums import DataType, GridPaddingMode, GridSampleMode, RoiPoolingMode
from gtpipe.sentis.graph.expr import (
    Expr,
    Index,
    Type,
    Value,
    all_of,
    clamp,
    constant,
    fold,
    fold_range,
    maximum,
    minimum,
    parameter,
    primitive,
    to_index,
    where,
)
from gtpipe.sentis.graph.functions import floor
from gtpipe.sentis.ops.declaration import Floats, Ints, Numbers, Operand, Result, op, require
from gtpipe.sentis.ops.indexing import position, position_numpy
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import conflict

_MOST_SAMPLES = 1024


class _Tap(NamedTuple):
    """A place on one axis that a sample reads, if `inside`."""

    at: Expr
    weight: Expr
    inside: Expr


def _tap(pixel: Expr, weight: Expr, size: int) -> _Tap:
    return _Tap(to_index(pixel, 0, size - 1), weight, (pixel >= 0.0) & (pixel < parameter(size)))


def _linear_taps(coordinate: Expr, size: int) -> list[_Tap]:
    below = floor(coordinate)
    return [_tap(below, 1.0 - (coordinate - below), size), _tap(below + 1.0, coordinate - below, size)]


def _terms(x: Operand, leading: Sequence[Value], axes: Sequence[Sequence[_Tap]]) -> list[Expr]:
    """Return the weighted corners of a sample, with 0 for those outside x."""
    terms = []
    for corner in itertools.product(*axes):
        weight = math.prod((tap.weight for tap in corner[1:]), start=corner[0].weight)
        value = x[(*leading, *(tap.at for tap in corner))]
        terms.append(where(all_of(tap.inside for tap in corner), weight * value, 0.0))
    return terms


def _terms_numpy(image: HostArray, point: Sequence[Any]) -> list[Any]:
    """Return the weighted corners that lie inside `image`, which has its channels first."""
    corners = itertools.product(*((math.floor(at), math.floor(at) + 1) for at in point if math.isfinite(at)))
    return [
        image[:, *corner] * math.prod(1 - abs(at - pixel) for at, pixel in zip(point, corner, strict=True))
        for corner in corners
        if len(corner) == len(point) and all(0 <= at < size for at, size in zip(corner, image.shape[1:], strict=True))
    ]


def _grid_sample_numpy(
    x: HostArray, grid: HostArray, mode: GridSampleMode, padding_mode: GridPaddingMode, align_corners: bool
) -> HostArray:
    sizes = np.array(x.shape[2:], np.float32)
    points = grid[..., ::-1] * ((sizes - align_corners) / 2) + (sizes - 1) / 2
    if padding_mode is GridPaddingMode.BORDER:
        points = np.clip(np.nan_to_num(points), 0, sizes - 1)
    out = np.zeros((*x.shape[:2], *grid.shape[1:-1]), x.dtype)
    for n, *at in np.ndindex(grid.shape[:-1]):
        point = points[n, *at]
        if mode is GridSampleMode.BILINEAR:
            out[n, :, *at] = sum(_terms_numpy(x[n], point))
        elif np.all((np.rint(point) >= 0) & (np.rint(point) < sizes)):
            out[n, :, *at] = x[n, :, *np.rint(point).astype(int)]
    return out


@op("GridSample", _grid_sample_numpy, extension=True, channels_first=True)
def grid_sample(
    x: Numbers,
    grid: Floats,
    mode: GridSampleMode = GridSampleMode.BILINEAR,
    padding_mode: GridPaddingMode = GridPaddingMode.ZEROS,
    align_corners: bool = False,
) -> Result:
    """x (N, C, H, W) read at the points of `grid` (N, height, width, 2), as in PyTorch; other ranks go alike.

    A point is (x, y). -1 and 1 are the image's edges, or with `align_corners` the centres of its outer pixels.
    NEAREST rounds halves to even, and is the only mode for an Int x. A NaN coordinate lies before the first pixel.
    """
    require(x.rank >= 3 and 0 not in list(x.shape)[2:], "x", "have a batch axis, a channel axis and pixels", x)
    spatial = x.rank - 2
    fits = grid.rank == x.rank and grid.shape[-1] == spatial and not conflict(grid.shape[0], x.shape[0])
    require(fits, "grid", f"have the rank and batch axis of {x!r}, and a last axis of {spatial}", grid)
    if x.data_type is DataType.INT and mode is not GridSampleMode.NEAREST:
        raise ArgumentTypeError(f"'mode' must be nearest for {x!r}, whose values cannot be interpolated.")

    def element(index: Index) -> Expr:
        axes = []
        for axis, size in enumerate(x.sizes[2:]):
            given = grid[(index[0], *index[2:], spatial - 1 - axis)]
            at = given * parameter((size - align_corners) / 2) + parameter((size - 1) / 2)
            if padding_mode is GridPaddingMode.BORDER:
                at = minimum(where(at > 0.0, at, 0.0), parameter(size - 1))
            linear = mode is GridSampleMode.BILINEAR
            axes.append(_linear_taps(at, size) if linear else [_tap(primitive("rint", at), at, size)])
        if mode is GridSampleMode.NEAREST:
            return where(all_of(taps[0].inside for taps in axes), x[(*index[:2], *(taps[0].at for taps in axes))], 0)
        first, *others = _terms(x, index[:2], axes)
        return sum(others, first)

    return Result(x.data_type, [x.shape[0], x.shape[1], *list(grid.shape)[1:-1]], element)


def _roi_align_numpy(
    x: HostArray,
    rois: HostArray,
    indices: HostArray,
    mode: RoiPoolingMode,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> HostArray:
    out = np.zeros((len(rois), x.shape[1], output_height, output_width), np.float32)
    sizes = np.array(x.shape[2:], np.float32)
    for roi, *cell in np.ndindex(len(rois), output_height, output_width):
        image = x[position_numpy(indices[roi], len(x))]
        start, end = rois[roi].reshape(2, 2)[:, ::-1] * spatial_scale
        bins = np.maximum(end - start, 1) / np.array(out.shape[2:], np.float32)
        counts = np.full(2, sampling_ratio, np.float32) if sampling_ratio > 0 else np.ceil(bins)
        terms = [np.zeros(x.shape[1])]
        for sample in np.ndindex(*counts.astype(int)):
            point = start + np.array(cell, np.float32) * bins + (np.array(sample, np.float32) + 0.5) * (bins / counts)
            if np.all((point >= -1) & (point < sizes)):
                terms += _terms_numpy(image, np.clip(point, 0, sizes - 1))
        out[roi, :, *cell] = np.max(terms, 0) if mode is RoiPoolingMode.MAX else np.sum(terms, 0) / counts.prod()
    return out


class _Bin:
    """The samples of one output cell of roi_align, along one axis."""

    def __init__(self, start: Expr, end: Expr, cell: Expr, cells: int, size: int, sampling_ratio: int) -> None:
        length = maximum(end - start, 1.0) / parameter(cells)
        self.count = parameter(sampling_ratio) if sampling_ratio > 0 else primitive("ceil", length)
        self._start, self._spacing = start + cell.to(Type.FLOAT) * length, length / self.count
        self._size, self._sampling_ratio = size, sampling_ratio

    def _taps(self, sample: Expr) -> list[_Tap]:
        at = self._start + (sample + 0.5) * self._spacing
        inside = (at >= -1.0) & (at < parameter(self._size))
        taps = _linear_taps(clamp(at, 0.0, parameter(self._size - 1)), self._size)
        return [tap._replace(inside=tap.inside & inside) for tap in taps]

    def fold(self, start: Expr, step: Callable[[Expr, list[_Tap]], Expr]) -> Expr:
        """Compute `total = step(total, taps)` over the samples."""
        if self._sampling_ratio > 0:
            return fold((self._sampling_ratio,), start, lambda total, at: step(total, self._taps(at[0].to(Type.FLOAT))))
        # Only the samples that can be in the image, so that a huge box takes no longer. They are over 1/2 apart.
        first = maximum(floor((-1.0 - self._start) / self._spacing) - 1.0, 0.0)
        length = to_index(self.count - first, 0, 2 * self._size + 6)
        return fold_range(length, start, lambda total, at: step(total, self._taps(first + at.to(Type.FLOAT))))


@op("RoiAlign", _roi_align_numpy, channels_first=True)
def roi_align(
    x: Floats,
    rois: Floats,
    indices: Ints,
    mode: RoiPoolingMode,
    output_height: int,
    output_width: int,
    sampling_ratio: int,
    spatial_scale: float,
) -> Result:
    """Each box (x1, y1, x2, y2) of `rois` pooled from the image of x that `indices` names: ONNX's output_half_pixel.

    A cell has `sampling_ratio` samples along each axis, or about one a pixel if that is not positive.

    Unlike Unity, which reads out of bounds, negative indices count from the end and indices out of range are clamped.
    """
    require(x.rank == 4 and 0 not in (x.shape[0], x.shape[2], x.shape[3]), "x", "have rank 4 and pixels", x)
    require(rois.rank == 2 and rois.shape[1] == 4, "rois", "have the shape (R, 4)", rois)
    fits = indices.rank == 1 and not conflict(indices.shape[0], rois.shape[0])
    require(fits, "indices", f"have one value for each box of {rois!r}", indices)
    for name, cells in (("output_height", output_height), ("output_width", output_width)):
        require(cells >= 1, name, "be at least 1", cells)
    require(sampling_ratio <= _MOST_SAMPLES, "sampling_ratio", f"be at most {_MOST_SAMPLES}", sampling_ratio)
    combine = maximum if mode is RoiPoolingMode.MAX else Expr.__add__

    def element(index: Index) -> Expr:
        left, top, right, bottom = (rois[index[0], side] * parameter(spatial_scale) for side in range(4))
        rows = _Bin(top, bottom, index[2], output_height, x.sizes[2], sampling_ratio)
        columns = _Bin(left, right, index[3], output_width, x.sizes[3], sampling_ratio)
        plane = position(indices[index[:1]], x.sizes[0]), index[1]

        def sample(total: Expr, *axes: list[_Tap]) -> Expr:
            for term in _terms(x, plane, axes):
                total = combine(total, term)
            return total

        total = rows.fold(
            constant(0, Type.FLOAT),
            lambda total, down: columns.fold(total, lambda total, across: sample(total, down, across)),
        )
        return total if mode is RoiPoolingMode.MAX else total / (rows.count * columns.count)

    return Result(x.data_type, [rois.shape[0], x.shape[1], output_height, output_width], element)
