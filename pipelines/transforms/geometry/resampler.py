"""Resampling a column of pixels once, through any number of warps."""

import dataclasses
from collections.abc import Callable, Sequence

import numpy as np

from gtpipe.errors import DataError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import Flow, Host, Size, Symbol, fed
from gtpipe.pipelines.trace.bridge import WIDE_TYPES
from gtpipe.pipelines.trace.host import SourceColumn
from gtpipe.pipelines.transforms.geometry.warp import Warp, extent
from gtpipe.pipelines.transforms.geometry.warp_chain import WarpChain
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.ops.warps import (
    FARTHEST,
    MATRIX_SHAPE,
    fill_outside,
    fixed_point,
    warp_antialiased,
    warp_bilinear,
    warp_nearest,
    warp_quadrants,
)

X, Y = 0, 1


class Resampler:
    """Samples a column through its chain's warps and one more. The kernels get only matrices from the host."""

    def __init__(self, flow: Flow, chain: WarpChain, warp: Warp) -> None:
        source, warps = chain.source, (*chain.warps, warp)
        assert source.size
        self.flow, self.column, self.warps = flow, source.column, warps
        self._new, dims, sizes = warp.new, source.column.dims, source.size.values
        self._axes = dims.index(kinds.WIDTH), dims.index(kinds.HEIGHT)
        self._is_aligned = all(each.traits.is_aligned for each in warps)
        self._transposes = self._is_aligned and not _is_diagonal(warps)
        self.to_source = Host(_to_column, _undoing(flow, warps), warps[0].old.values, sizes)
        """(N, 2, 3): from the result's coordinates to the column's. None where the column is null."""
        crops, starts_with_plane = warp.traits.crops or chain.crops, dims[:2] == (kinds.HEIGHT, kinds.WIDTH)
        if crops and starts_with_plane and isinstance(source.value, SourceColumn):
            # Only the part that the crop needs is decoded.
            bounds = Host(_bounds, self.to_source, warp.new.values, sizes)
            source = dataclasses.replace(source, value=SourceColumn(source.value.name, bounds))
        self._source = source

    def nearest(self, data_type: DataType | None = None) -> Symbol:
        """Take the source pixel under each centre, so that no id or depth is mixed across an edge."""
        matrix = self._matrix(interpolates=False)
        return self._read(data_type).apply(
            warp_nearest, matrix, grid_of(self.flow, self._new), self._axes, self._is_aligned
        )

    def bilinear(self) -> Symbol:
        """Interpolate between the four pixels around each centre, or more with antialiasing. Integers are rounded."""
        if all(warp.traits.whole_pixels for warp in self.warps):
            return self.nearest()
        x, matrix, grid = self._read(DataType.FLOAT), self._matrix(interpolates=True), grid_of(self.flow, self._new)
        if self._is_aligned and any(warp.traits.antialias for warp in self.warps):
            taps = _lengths(Host(_tap_counts, self.to_source), self._new)
            for side in (Y, X):
                x = x.apply(warp_antialiased, matrix, grid, taps, self._axes, side)
        else:
            x = x.apply(warp_bilinear, matrix, grid, self._axes, self._is_aligned)
        return rounded_for(self.column, x)

    @staticmethod
    def quadrants(four: Sequence["Resampler"], centre: Symbol, interpolates: bool) -> Symbol | None:
        """Sample each of four columns in its own quadrant only. None unless all are stored, and sampled alike."""
        first, column = four[0], four[0].column
        stored = [each._source.value for each in four if isinstance(each._source.value, SourceColumn)]
        is_plain = all(_is_diagonal(each.warps) and not any(w.traits.antialias for w in each.warps) for each in four)
        if len(stored) < len(four) or not is_plain or first._axes != (1, 0) or column.element_type in WIDE_TYPES:
            return None
        x = first.flow.stacked(column, stored)
        matrices = [each._matrix(interpolates) for each in four]
        x = (x.astype(float) if interpolates else x).apply(
            warp_quadrants, matrices, centre, grid_of(first.flow, first._new), interpolates
        )
        return rounded_for(column, x) if interpolates else x

    def padded(self, x: Symbol, fill: Callable[[Warp], Array | float]) -> Symbol:
        """`x` with a warp's fill wherever that warp reached outside the frame before it."""
        for at, warp in enumerate(self.warps):
            if warp.traits.pads:
                later = self.warps[at:]
                matrix, size = _frame_before(self.flow, later)
                x = x.apply(fill_outside, x.like(fill(warp)), matrix, size, self._axes, _is_diagonal(later))
        return x

    def _read(self, data_type: DataType | None) -> Symbol:
        """The source's values, transposed if aligned warps make its rows columns."""
        x = self.flow.symbol(self._source, data_type)
        swapped = dict(zip(self._axes, self._axes[::-1], strict=True))
        return x.transpose([swapped.get(at, at) for at in range(x.rank)]) if self._transposes else x

    def _matrix(self, interpolates: bool) -> Symbol:
        """The matrix from the result to what `_read` gives."""
        to_read = self.to_source
        if self._transposes:
            to_read = Host(lambda each: None if each is None else each[:, ::-1], to_read)
        return _fed_matrix(self.flow, to_read, self._new.values, interpolates)


def grid_of(flow: Flow, size: Size) -> Symbol:
    """A tensor whose shape tells the ops the size of the result."""
    if size.width is None or size.height is None:
        return _lengths(Host(lambda sizes: sizes[0], size.values), size, size.width, size.height)
    grid: Symbol = flow.ops.constant_of_shape([size.width, size.height], 0)
    return grid


def _lengths(lengths: Host, size: Size, across: int | None = None, down: int | None = None) -> Symbol:
    """Pass two lengths that the plan may not know, as the shape of an empty tensor."""

    def empty(both: Array | None, sizes: Array) -> Array | None:
        return None if both is None else np.empty((len(sizes), *both.astype(int), 0), np.int32)

    return fed(Host(empty, lengths, size.values), [across, down, 0], DataType.INT)


def rounded_for(column: Column, x: Symbol) -> Symbol:
    """Interpolated values, rounded if the column holds integers."""
    assert column.element_type
    return x if column.element_type.dtype.kind == "f" else x.apply("add", 0.5).floor()


def _is_diagonal(warps: Sequence[Warp]) -> bool:
    """Whether after these warps x depends only on x, and y only on y."""
    return all(each.traits.is_aligned for each in warps) and sum(each.traits.transposes for each in warps) % 2 == 0


def _undoing(flow: Flow, warps: Sequence[Warp]) -> Host:
    """(N, 3, 3): from the coordinates after these warps to those before. All columns share it."""
    if len(warps) == 1:
        return flow.once((_undoing, *warps), lambda: Host(_inverted, warps[0].matrices))
    first, rest = _undoing(flow, warps[:1]), _undoing(flow, warps[1:])
    return flow.once((_undoing, *warps), lambda: Host(np.matmul, first, rest))


def _inverted(mappings: Array) -> Array:
    """Invert affine matrices, five times as fast as `np.linalg.inv`."""
    (a, b, x), (c, d, y) = mappings[:, :2].transpose(1, 2, 0)
    inverse = np.zeros_like(mappings, float, order="C")
    inverse[:, :2] = (np.array([[d, -b, b * y - d * x], [-c, a, c * x - a * y]]) / (a * d - b * c)).transpose(2, 0, 1)
    inverse[:, 2, 2] = 1
    return inverse


def _to_column(to_frame: Array, frame: Array, own: Array | None) -> Array | None:
    """(N, 2, 3): on from a frame's coordinates to a column's own. It covers the frame, whatever its size."""
    return None if own is None else to_frame[:, :2] * (own / frame)[..., None]


def _frame_before(flow: Flow, warps: Sequence[Warp]) -> tuple[Symbol, Symbol]:
    """The matrix to the frame before these warps, and that frame's size. All columns share them."""

    def make() -> tuple[Symbol, Symbol]:
        matrix = _fed_matrix(flow, _undoing(flow, warps), warps[-1].new.values, interpolates=False)
        return matrix, fed(warps[0].old.values, [2], DataType.INT)

    return flow.once((_frame_before, *warps), make)


def _fed_matrix(flow: Flow, mappings: Host, new_sizes: Host, interpolates: bool) -> Symbol:
    def encoded(each: Array | None, sizes: Array) -> Array | None:
        width, height = common_length(sizes, X), common_length(sizes, Y)
        if each is None:
            return None
        if not (np.abs(each[:, :2]).max(axis=0) @ (width, height, 1)).max() < FARTHEST:
            raise DataError("The steps shrink or shift the frame by over a billion pixels. Use milder settings.")
        return fixed_point(each[:, :2], interpolates)

    return fed(Host(encoded, mappings, new_sizes), MATRIX_SHAPE, DataType.INT)


def _tap_counts(to_source: Array | None) -> Array | None:
    """The most pixels that the antialiasing filter covers, across and down."""
    return None if to_source is None else np.ceil(2 * np.abs(to_source[..., :2]).max(axis=(0, 1), initial=1))


def _bounds(to_source: Array | None, new: Array, own: Array) -> Array | None:
    """For each capture, the top, bottom, left and right of the source pixels that may be sampled."""
    if to_source is None:
        return None
    low, high = extent(to_source, new)
    reach = np.abs(to_source[..., 0]) + np.abs(to_source[..., 1]) + 2
    first, end = np.maximum(np.minimum(low, own) - reach, 0), np.minimum(np.ceil(np.maximum(high, 0) + reach), own)
    return np.stack([first[:, Y], end[:, Y], first[:, X], end[:, X]], axis=1).astype(int)


def common_length(sizes: Array, axis: int) -> float:
    """The width (axis 0) or the height (axis 1) of a group's frames, which must all have one size."""
    if (sizes != sizes[0]).any():
        raise DataError("Its images and its camera disagree on the size of the frame.")
    return float(sizes[0, axis])
