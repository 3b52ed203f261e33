"""Resampling a column of pixels once, through any number of warps."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gtpipe.errors import DataError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.trace import Flow, Host, Size
from gtpipe.pipelines.trace.host import Fed
from gtpipe.pipelines.transforms.geometry.warp import Warp, scalings
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.tracing import Symbol

X, Y = 0, 1
# A centre that falls on a pixel's edge belongs to the next pixel, also when rounding puts it a hair short.
_TIE = 1e-7


def _back(*mappings: Array) -> Array:
    """From the coordinates after all the mappings to those before."""
    return np.linalg.inv(functools.reduce(lambda done, mapping: mapping @ done, mappings))


def _fraction(values: Array) -> Array:
    fraction: Array = values - np.floor(values)  # ten times as fast as modf
    return fraction


class Resampler:
    """Samples tensors of one size and order of axes. Tables come from the host, in float64, for both backends."""

    def __init__(self, flow: Flow, warps: Sequence[Warp], size: Size, dims: Sequence[str]) -> None:
        self._flow, self._ops, self._warps, self._size = flow, flow.ops, warps, size
        self._axes = dims.index(kinds.WIDTH), dims.index(kinds.HEIGHT)
        self._rank = len(dims)
        self._new = warps[-1].new
        self._transposes = sum(warp.traits.transposes for warp in warps) % 2 == 1
        self._is_aligned = all(warp.traits.is_aligned for warp in warps)

        def to_source(own: Array | None, frame: Array, *mappings: Array) -> Array | None:
            # A column need not have the frame's size: it is taken to cover the same view.
            return None if own is None else scalings(own / frame) @ _back(*mappings)

        self._to_source = Host(to_source, size.values, warps[0].old.values, *(warp.matrices for warp in warps))

    def rows_needed(self) -> Host:
        """For each capture, the first source row that may be sampled and the end."""

        def bounds(mappings: Array | None, new: Array, own: Array) -> Array | None:
            if mappings is None:
                return None
            spans, start = mappings[:, Y, :2] * new, mappings[:, Y, 2]
            reach = np.abs(mappings[:, Y, :2]).sum(axis=1) + 2
            top = np.clip(start + np.minimum(spans, 0).sum(axis=1), 0, own[:, Y]) - reach
            bottom = np.clip(start + np.maximum(spans, 0).sum(axis=1), 0, own[:, Y]) + reach
            return np.stack([top, np.ceil(bottom)], axis=1).clip(0, own[:, Y:]).astype(int)

        return Host(bounds, self._to_source, self._new.values, self._size.values)

    def nearest(self, x: Symbol) -> Symbol:
        """Take the source pixel under each centre."""
        if not self._is_aligned:
            return self._pick(x, *(self._ops.floor(self._coordinate(self._to_source, axis)) for axis in (X, Y)))
        x = self._transposed(x)
        for axis in (Y, X):
            indices = self._table(axis, lambda at, *_: np.maximum(at + _TIE, 0), DataType.INT)
            x = self._ops.gather(x, indices, self._axes[axis])
        return x

    def bilinear(self, x: Symbol) -> Symbol:
        """Interpolate between the four source pixels around each centre; between more, with antialiasing."""
        ops = self._ops
        if not self._is_aligned:
            u, v = (ops.sub(self._coordinate(self._to_source, axis), 0.5) for axis in (X, Y))
            left, top = ops.floor(u), ops.floor(v)
            upper, lower = (
                self._lerp(self._pick(x, left, row), self._pick(x, ops.add(left, 1.0), row), ops.sub(u, left))
                for row in (top, ops.add(top, 1.0))
            )
            return self._lerp(upper, lower, ops.sub(v, top))
        x = self._transposed(x)
        for axis in (Y, X):
            if any(warp.traits.antialias for warp in self._warps):
                x = self._filtered(x, axis)
                continue
            first = self._table(axis, lambda at, *_: np.maximum(at - 0.5, 0), DataType.INT)
            weight = self._table(axis, lambda at, *_: _fraction(np.maximum(at - 0.5, 0)), DataType.FLOAT)
            second = self._table(axis, lambda at, *_: np.maximum(at - 0.5, 0) + 1, DataType.INT)
            near, far = (ops.gather(x, index, self._axes[axis]) for index in (first, second))
            x = self._lerp(near, far, self._along(weight, axis))
        return x

    def padded(self, x: Symbol, fill: Callable[[Warp], Symbol]) -> Symbol:
        """`x` with a warp's fill wherever that warp reached outside the frame before it."""
        ops = self._ops
        for at, warp in enumerate(self._warps):
            if warp.traits.pads:
                later = (each.matrices for each in self._warps[at:])
                to_unit = Host(lambda size, *mappings: scalings(1 / size) @ _back(*mappings), warp.old.values, *later)
                u, v = (self._coordinate(to_unit, axis) for axis in (X, Y))
                zero, one = self._flow.constant(0), self._flow.constant(1)
                inside = ops.and_(ops.greater_or_equal(ops.min([u, v]), zero), ops.less(ops.max([u, v]), one))
                x = ops.where(inside, x, fill(warp))
        return x

    def _lerp(self, a: Symbol, b: Symbol, weight: Symbol) -> Symbol:
        between: Symbol = self._ops.add(a, self._ops.mul(self._ops.sub(b, a), weight))
        return between

    def _transposed(self, x: Symbol) -> Symbol:
        swapped = dict(zip(self._axes, self._axes[::-1], strict=True))
        return self._ops.transpose(x, [swapped.get(at, at) for at in range(self._rank)]) if self._transposes else x

    def _along(self, table: Symbol, axis: int) -> Symbol:
        """A table for one axis, shaped to broadcast against the column."""
        spread: Symbol = self._ops.unsqueeze(table, [at for at in range(self._rank) if at != self._axes[axis]])
        return spread

    def _over_centres(
        self, axis: int, function: Callable[..., Array], data_type: DataType, *operands: Host, taps: bool = False
    ) -> Symbol:
        """`function(the centres along an axis of the result, *operands)`, fed as a tensor."""

        def table(sizes: Array, *values: Any) -> Array | None:
            if (sizes != sizes[0]).any():
                raise DataError("Its images and its camera disagree on the size of the frame.")
            if values[0] is None:
                return None
            rows = 1 if (values[0] == values[0][0]).all() else len(sizes)
            distinct = function(np.arange(sizes[0, axis]) + 0.5, *(each[:rows] for each in values))
            return np.broadcast_to(distinct, (len(sizes), *distinct.shape[1:]))

        length = (self._new.width, self._new.height)[axis]
        return Fed(Host(table, self._new.values, *operands), data_type, [None, length] if taps else [length])

    def _table(self, axis: int, function: Callable[..., Array], data_type: DataType, taps: bool = False) -> Symbol:
        """For aligned warps: `function(source coordinates, source pixels a step, source length)`."""
        source_axis = 1 - axis if self._transposes else axis

        def table(centres: Array, mappings: Array, sizes: Array) -> Array:
            step, start = mappings[:, source_axis, axis, None], mappings[:, source_axis, 2, None]
            return function(centres * step + start, np.abs(step), sizes[0, source_axis])

        return self._over_centres(axis, table, data_type, self._to_source, self._size.values, taps=taps)

    def _coordinate(self, mappings: Host, source_axis: int) -> Symbol:
        """One coordinate of where each centre comes from: a term for its column plus one for its row."""
        by_column = self._over_centres(X, lambda x, m: x * m[:, source_axis, X, None], DataType.FLOAT, mappings)
        by_row = self._over_centres(
            Y, lambda y, m: y * m[:, source_axis, Y, None] + m[:, source_axis, 2, None], DataType.FLOAT, mappings
        )
        total: Symbol = self._ops.add(self._along(by_column, X), self._along(by_row, Y))
        return total

    def _pick(self, x: Symbol, columns: Symbol, rows: Symbol) -> Symbol:
        """`x` at integer coordinates, which are clamped into it."""
        ops, (width, height) = self._ops, self._axes
        order = [height, width, *(at for at in range(self._rank) if at not in self._axes)]
        planes = (ops.squeeze(ops.transpose(each, order), range(2, self._rank)) for each in (rows, columns))
        indices = [ops.unsqueeze(ops.cast(ops.relu(plane), DataType.INT), [2]) for plane in planes]
        picked = ops.gather_nd(ops.transpose(x, order), ops.concat(indices, 2), 0)
        restored: Symbol = ops.transpose(picked, np.argsort(order))
        return restored

    def _filtered(self, x: Symbol, axis: int) -> Symbol:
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

        ops, at = self._ops, self._axes[axis]
        indices = self._table(axis, lambda *args: np.maximum(taps(*args), 0), DataType.INT, taps=True)
        shares = self._table(axis, weights, DataType.FLOAT, taps=True)
        spread = ops.unsqueeze(shares, range(2, self._rank - at + 1))
        total: Symbol = ops.reduce_sum(ops.mul(ops.gather(x, indices, at), spread), [at], False)
        return total
