"""Resampling a column of pixels once, through any number of warps."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from gtpipe.errors import DataError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.trace import Expression, Flow, Host
from gtpipe.pipelines.trace.host import SourceColumn
from gtpipe.pipelines.transforms.geometry.warp import Warp, extent, product, scalings
from gtpipe.pipelines.transforms.geometry.warp_chain import WarpChain
from gtpipe.sentis.enums import DataType

X, Y = 0, 1
# A centre that falls on a pixel's edge belongs to the next pixel, also when rounding puts it a hair short.
_TIE = 1e-7


def _to_source(own: Array | None, frame: Array, *mappings: Array) -> Array | None:
    """From the coordinates after all the mappings to a column's own. It covers the frame, whatever its size."""
    return None if own is None else scalings(own / frame) @ np.linalg.inv(product(*mappings))


def _rows_needed(to_source: Array | None, new: Array, own: Array) -> Array | None:
    """For each capture, the first source row that may be sampled and the end."""
    if to_source is None:
        return None
    top, bottom = (np.clip(bound[:, Y], 0, own[:, Y]) for bound in extent(to_source, new))
    reach = np.abs(to_source[:, Y, :2]).sum(axis=1) + 2
    return np.stack([top - reach, np.ceil(bottom + reach)], axis=1).clip(0, own[:, Y:]).astype(int)


def _fraction(values: Array) -> Array:
    return np.asarray(values - np.floor(values))  # ten times as fast as modf


def _lerp(a: Expression, b: Expression, weight: Expression) -> Expression:
    return a + (b - a) * weight


class Resampler:
    """Samples a column through its chain's warps and one more. Tables come from the host, in float64."""

    def __init__(self, flow: Flow, chain: WarpChain, warp: Warp) -> None:
        source, warps = chain.source, (*chain.warps, warp)
        assert source.size
        self.flow, self.column, self.warps = flow, source.column, warps
        self._sizes, dims = source.size.values, source.column.dims
        self._new_sizes, self._lengths = warp.new.values, (warp.new.width, warp.new.height)
        self._axes, self._rank = (dims.index(kinds.WIDTH), dims.index(kinds.HEIGHT)), len(dims)
        self._transposes = sum(each.traits.transposes for each in warps) % 2 == 1
        self._is_aligned = all(each.traits.is_aligned for each in warps)
        self._to_source = Host(_to_source, self._sizes, warps[0].old.values, *(each.matrices for each in warps))
        if (warp.traits.crops or chain.crops) and dims[0] == kinds.HEIGHT and isinstance(source.value, SourceColumn):
            # Only the rows that the crop needs are decoded.
            rows = Host(_rows_needed, self._to_source, warp.new.values, self._sizes)
            source = dataclasses.replace(source, value=SourceColumn(source.value.name, rows))
        self._source = source

    def nearest(self, data_type: DataType | None = None) -> Expression:
        """Take the source pixel under each centre, so that no id or depth is mixed across an edge."""
        x = self._read(data_type)
        if not self._is_aligned:
            return self._pick(x, *(self._coordinate(self._to_source, axis).op("floor") for axis in (X, Y)))
        for axis in (Y, X):
            indices = self._table(axis, lambda at, *_: np.maximum(at + _TIE, 0), DataType.INT)
            x = x.op("gather", indices, self._axes[axis])
        return x

    def bilinear(self) -> Expression:
        """Interpolate between the four pixels around each centre, or more with antialiasing. Integers are rounded."""
        if all(warp.traits.whole_pixels for warp in self.warps):
            return self.nearest()
        x = self._read(DataType.FLOAT)
        if self._is_aligned:
            interpolate = self._filtered if any(warp.traits.antialias for warp in self.warps) else self._linear
            x = interpolate(interpolate(x, Y), X)
        else:
            u, v = (self._coordinate(self._to_source, axis).op("sub", 0.5) for axis in (X, Y))
            left, top = u.op("floor"), v.op("floor")
            upper, lower = (
                _lerp(self._pick(x, left, row), self._pick(x, left.op("add", 1.0), row), u - left)
                for row in (top, top.op("add", 1.0))
            )
            x = _lerp(upper, lower, v - top)
        assert self.column.element_type
        return x if self.column.element_type.dtype.kind == "f" else x.op("add", 0.5).op("floor")

    def padded(self, x: Expression, fill: Callable[[Warp], Array | float]) -> Expression:
        """`x` with a warp's fill wherever that warp reached outside the frame before it."""
        for at, warp in enumerate(self.warps):
            if warp.traits.pads:
                later = (each.matrices for each in self.warps[at:])
                to_unit = Host(functools.partial(_to_source, np.ones(2)), warp.old.values, *later)
                u, v = (self._coordinate(to_unit, axis) for axis in (X, Y))
                x = x.where((u.min(v) >= 0) & (u.max(v) < 1), fill(warp))
        return x

    def _read(self, data_type: DataType | None) -> Expression:
        """The source's values, transposed if aligned warps make its rows columns."""
        x = Expression(self.flow, self.flow.symbol(self._source, data_type))
        swapped = dict(zip(self._axes, self._axes[::-1], strict=True))
        order = [swapped.get(at, at) for at in range(self._rank)]
        return x.op("transpose", order) if self._is_aligned and self._transposes else x

    def _along(self, table: Expression, axis: int) -> Expression:
        """A table for one axis, shaped to broadcast against the column."""
        return table.op("unsqueeze", [at for at in range(self._rank) if at != self._axes[axis]])

    def _over_centres(self, axis: int, function: Callable[..., Array], *operands: Host) -> Host:
        """`function(the centres along an axis of the result, *operands)`. Captures that are alike share a row."""

        def table(sizes: Array, *values: Any) -> Array | None:
            length = common_length(sizes, axis)
            if values[0] is None:
                return None
            rows = 1 if (values[0] == values[0][0]).all() else len(sizes)
            distinct = function(np.arange(length) + 0.5, *(each[:rows] for each in values))
            return np.broadcast_to(distinct, (len(sizes), *distinct.shape[1:]))

        return Host(table, self._new_sizes, *operands)

    def _table(self, axis: int, function: Callable[..., Array], data_type: DataType, taps: bool = False) -> Expression:
        """For aligned warps: `function(source coordinates, source pixels a step, source length)`."""
        source_axis, length = 1 - axis if self._transposes else axis, self._lengths[axis]

        def table(centres: Array, mappings: Array, sizes: Array) -> Array:
            step, start = mappings[:, source_axis, axis, None], mappings[:, source_axis, 2, None]
            return function(centres * step + start, np.abs(step), sizes[0, source_axis])

        values = self._over_centres(axis, table, self._to_source, self._sizes)
        return Expression.fed(self.flow, values, [None, length] if taps else [length], data_type)

    def _coordinate(self, mappings: Host, source_axis: int) -> Expression:
        """One coordinate of where each centre comes from: a term for its column plus one for its row."""

        def term(axis: int, function: Callable[[Array, Array], Array]) -> Expression:
            values = self._over_centres(axis, lambda at, each: function(at, each[:, source_axis, :, None]), mappings)
            return self._along(Expression.fed(self.flow, values, [self._lengths[axis]]), axis)

        return term(X, lambda x, row: x * row[:, X]) + term(Y, lambda y, row: y * row[:, Y] + row[:, 2])

    def _pick(self, x: Expression, columns: Expression, rows: Expression) -> Expression:
        """`x` at integer coordinates, which are clamped into it."""
        order = [*self._axes[::-1], *(at for at in range(self._rank) if at not in self._axes)]
        planes = (each.op("transpose", order).op("squeeze", range(2, self._rank)) for each in (rows, columns))
        indices = Expression.stack([plane.op("relu").op("cast", DataType.INT) for plane in planes], 2)
        return x.op("transpose", order).op("gather_nd", indices, 0).op("transpose", np.argsort(order))

    def _linear(self, x: Expression, axis: int) -> Expression:
        first = self._table(axis, lambda at, *_: np.maximum(at - 0.5, 0), DataType.INT)
        weight = self._table(axis, lambda at, *_: _fraction(np.maximum(at - 0.5, 0)), DataType.FLOAT)
        second = self._table(axis, lambda at, *_: np.maximum(at - 0.5, 0) + 1, DataType.INT)
        near, far = (x.op("gather", index, self._axes[axis]) for index in (first, second))
        return _lerp(near, far, self._along(weight, axis))

    def _filtered(self, x: Expression, axis: int) -> Expression:
        """A triangle filter as wide as the reduction, as in Pillow and torchvision."""

        def taps(at: Array, step: Array, length: float) -> Array:
            reach = np.maximum(step, 1)
            first = np.floor(np.clip(at, 0, length) - reach + 0.5)
            return np.asarray(first[:, None] + np.arange(np.ceil(2 * reach.max()))[:, None])

        def weights(at: Array, step: Array, length: float) -> Array:
            pixels, at = taps(at, step, length), np.clip(at, 0, length)
            shares = np.maximum(1 - np.abs(pixels + 0.5 - at[:, None]) / np.maximum(step, 1)[..., None], 0)
            shares *= (pixels >= 0) & (pixels < length)
            return np.asarray(shares / shares.sum(axis=1, keepdims=True))

        at = self._axes[axis]
        indices = self._table(axis, lambda *args: np.maximum(taps(*args), 0), DataType.INT, taps=True)
        shares = self._table(axis, weights, DataType.FLOAT, taps=True).op("unsqueeze", range(2, self._rank - at + 1))
        return (x.op("gather", indices, at) * shares).op("reduce_sum", [at], False)


def common_length(sizes: Array, axis: int) -> float:
    """The width (axis 0) or the height (axis 1) of a group's frames, which must all have one size."""
    if (sizes != sizes[0]).any():
        raise DataError("Its images and its camera disagree on the size of the frame.")
    return float(sizes[0, axis])
