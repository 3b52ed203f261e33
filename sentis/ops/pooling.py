"""Ops over sliding windows of an (N, C, spatial axes...) tensor."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gtpipe.sentis.graph.expr import FLOAT_MAX, Expr, Index, Type, all_of, clamp, constant, fold, maximum, where
from gtpipe.sentis.ops.declaration import Floats, Operand, Result, op, require
from gtpipe.sentis.ops.reductions import require_spatial
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import DimLike


def require_for_each_axis(x: Operand, **lists: tuple[Sequence[int], int]) -> None:
    """Raise unless each (list, least entry) has one entry for each spatial axis of x. `pad` has two."""
    for name, (values, least) in lists.items():
        count = (x.rank - 2) * (2 if name == "pad" else 1)
        fits = len(values) == count and min(values) >= least
        require(fits, name, f"have {count} entries of at least {least} for {x!r}", values)


class _Windows:
    """The windows of one pooling call."""

    def __init__(self, x: Operand, pool: Sequence[int], stride: Sequence[int], pad: Sequence[int]) -> None:
        require_spatial(x)
        require_for_each_axis(x, pool=(pool, 1), stride=(stride, 1), pad=(pad, 0))
        require(0 not in list(x.shape)[2:], "x", "have elements on its spatial axes", x)
        self.x, self.pool, self.stride, self.pad = x, tuple(pool), stride, pad
        self.shape: list[DimLike] = list(x.shape)
        for axis, dim in enumerate(list(x.shape)[2:]):
            growth = pad[axis] + pad[len(pool) + axis] - pool[axis]
            if dim.is_value:
                require(dim.value + growth >= 0, "pool", f"fit in {x!r} and its padding", pool)
                self.shape[2 + axis] = (dim.value + growth) // stride[axis] + 1
            elif (growth, stride[axis]) != (-1, 1):
                self.shape[2 + axis] = None

    def fold(self, index: Index, start: float, combine: Callable[[Expr, Expr], Expr]) -> Expr:
        """Combine the values of the window at `index`, passing over padding."""

        def step(total: Expr, offset: Index) -> Expr:
            inside, source = [], list(index[:2])
            for axis, size in enumerate(self.x.sizes[2:]):
                at = index[2 + axis] * self.stride[axis] + offset[axis] - self.pad[axis]
                inside += [at >= 0, at < size]
                source.append(clamp(at, 0, size - 1))
            return where(all_of(inside), combine(total, self.x[source]), total)

        return fold(self.pool, constant(start, Type.FLOAT), step)


def _pool_numpy(reduce: Callable[[HostArray], Any]) -> Callable[..., HostArray]:
    def reference(x: HostArray, pool: Sequence[int], stride: Sequence[int], pad: Sequence[int]) -> HostArray:
        before, after = np.reshape(pad, (2, -1))
        out = np.empty((*x.shape[:2], *(x.shape[2:] + before + after - pool) // stride + 1), np.float32)
        for index in np.ndindex(out.shape):
            starts = np.multiply(index[2:], stride) - before
            window = map(slice, np.maximum(starts, 0), np.maximum(starts + pool, 0))
            out[index] = reduce(x[(*index[:2], *window)])
        return out

    return reference


@op("MaxPool", _pool_numpy(lambda values: values.max(initial=-FLOAT_MAX)), channels_first=True)
def max_pool(x: Floats, pool: Sequence[int], stride: Sequence[int], pad: Sequence[int]) -> Result:
    """The maximum of each window. `pad` lists all begins, then all ends; padding is skipped."""
    windows = _Windows(x, pool, stride, pad)
    return Result(x.data_type, windows.shape, lambda index: windows.fold(index, -FLOAT_MAX, maximum))


@op("AveragePool", _pool_numpy(lambda values: values.sum() / values.size), channels_first=True)
def average_pool(x: Floats, pool: Sequence[int], stride: Sequence[int], pad: Sequence[int]) -> Result:
    """The mean of each window. `pad` lists all begins, then all ends; padding is not counted."""
    windows = _Windows(x, pool, stride, pad)

    def element(index: Index) -> Expr:
        return windows.fold(index, 0, Expr.__add__) / windows.fold(index, 0, lambda count, _: count + 1)

    return Result(x.data_type, windows.shape, element)
