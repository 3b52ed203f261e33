"""Ops that combine the values along some axes."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gtpipe.sentis.graph.expr import (
    FLOAT_MAX,
    INT_MAX,
    INT_MIN,
    Expr,
    Index,
    constant,
    fold,
    maximum,
    minimum,
    parameter,
)
from gtpipe.sentis.ops.declaration import Builder, Floats, Numbers, Operand, Result, op, require, stage
from gtpipe.sentis.shape import wrap_axes, wrap_axis
from gtpipe.sentis.storage import HostArray

# A few values for each of many results, such as a pixel's channels, are reduced by an expression, which fuses.
FEW_TERMS = 8
MANY_RESULTS = 1024

COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {
    "sum": Expr.__add__,
    "prod": Expr.__mul__,
    "max": maximum,
    "min": minimum,
}
TERMS: dict[str, Callable[[Expr], Expr]] = {
    "value": lambda x: x,
    "abs": lambda x: maximum(x, -x),
    "square": lambda x: x * x,
}


@functools.cache
def identity(combine: str, dtype: np.dtype[Any]) -> float:
    """Return the value that a reduction starts from."""
    lowest, highest = (-FLOAT_MAX, FLOAT_MAX) if dtype.kind == "f" else (INT_MIN, INT_MAX)
    return {"sum": 0, "prod": 1, "max": lowest, "min": highest}[combine]


@stage
def reduce(x: Numbers, start: int, stop: int, kept: Sequence[int], combine: str, term: str, mean: bool) -> Result:
    """Combine a term of each value over the axes start:stop, whose lengths become `kept`."""
    dims = list(x.shape)
    result = Result(x.data_type, [*dims[:start], *kept, *dims[stop:]])
    if not x.shape.is_fully_known():
        return result
    count = math.prod(x.sizes[start:stop])

    def element(index: Index) -> Expr:
        def step(total: Expr, inner: Index) -> Expr:
            return COMBINE[combine](total, TERMS[term](x[(*index[:start], *inner, *index[start + len(kept) :])]))

        total = fold(x.sizes[start:stop], constant(identity(combine, x.data_type.dtype), x.type), step)
        return total / parameter(count, x.type) if mean else total

    if count == 0 or (count <= FEW_TERMS and math.prod(x.sizes) >= count * MANY_RESULTS):
        result.element = element
    return result


def _chosen_axes(x: Operand, axes: Sequence[int] | None, keepdim: bool) -> list[int]:
    if not axes:
        return list(range(x.rank))
    chosen = sorted(wrap_axes(axes, x.rank))
    fits = keepdim or all(x.shape[axis] != 0 for axis in chosen)
    require(fits, "axes", f"not name an empty axis of {x!r} unless 'keepdim' is true", axes)
    return chosen


def _over_axes(
    ops: Builder,
    x: Operand,
    axes: Sequence[int] | None,
    keepdim: bool,
    combine: str,
    term: str = "value",
    mean: bool = False,
) -> Any:
    """Reduce over some axes, with one `reduce` for each group of neighbouring axes, innermost first."""
    chosen = _chosen_axes(x, axes, keepdim)
    starts = [axis for axis in chosen if axis - 1 not in chosen] or [0]
    stops = [axis + 1 for axis in chosen if axis + 1 not in chosen] or [0]
    for start, stop in zip(starts[::-1], stops[::-1], strict=True):
        kept = [0 if axes and x.shape[axis] == 0 else 1 for axis in range(start, stop) if keepdim]
        x, term = reduce(ops, x, start, stop, kept, combine, term, mean), "value"
    return x


def _reference(function: Callable[[HostArray], Any]) -> Callable[..., HostArray]:
    """Make a reduction's NumPy reference from a function that reduces the last axis of a 64-bit array."""

    def reference(x: HostArray, axes: Sequence[int] | None, keepdim: bool) -> HostArray:
        chosen = [axis % x.ndim for axis in axes or range(x.ndim)]
        others = [size for axis, size in enumerate(x.shape) if axis not in chosen]
        shape = [1 if axis in chosen and (size or not axes) else size for axis, size in enumerate(x.shape)]
        if 0 in shape:
            return np.empty(shape if keepdim else others, x.dtype)
        wide = np.moveaxis(x.astype(f"{x.dtype.kind}8"), chosen, range(-len(chosen), 0))
        return np.asarray(function(wide.reshape(*others, -1))).astype(x.dtype).reshape(shape if keepdim else others)

    return reference


_AXES = """

Without `axes` it covers every axis. A named axis of length 0 stays 0 with `keepdim`, and is an error without it."""


def _declare(
    onnx: str, types: Any, function: Callable[[HostArray], Any], doc: str, finish: str = "", **how: Any
) -> None:
    """Declare a reduction. `how` goes to `_over_axes`, and `finish` names an op to apply to the total."""

    def rule(ops: Builder, x: types, axes: Sequence[int] | None, keepdim: bool) -> Any:
        total = _over_axes(ops, x, axes, keepdim, **{"combine": "sum", **how})
        return getattr(ops, finish)(total) if finish else total

    rule.__name__ = "".join(f"_{letter.lower()}" if letter.isupper() else letter for letter in onnx)[1:]
    rule.__doc__ = doc + _AXES
    op(onnx, _reference(function))(rule)


def _largest(x: HostArray) -> Any:
    return np.fmax.reduce(x, -1, initial=identity("max", x.dtype))


def _smallest(x: HostArray) -> Any:
    return np.fmin.reduce(x, -1, initial=identity("min", x.dtype))


def _mean(x: HostArray) -> Any:
    return x.sum(-1) / x.shape[-1]


# fmt: off
_declare("ReduceMax", Numbers, _largest, "The maximum. It passes over NaN, and is never -inf.", combine="max")
_declare("ReduceMin", Numbers, _smallest, "The minimum. It passes over NaN, and is never +inf.", combine="min")
_declare("ReduceSum", Numbers, lambda x: x.sum(-1), "The sum.")
_declare("ReduceProd", Numbers, lambda x: x.prod(-1), "The product.", combine="prod")
_declare("ReduceSumSquare", Numbers, lambda x: (x * x).sum(-1), "The sum of squares.", term="square")
_declare("ReduceL1", Numbers, lambda x: abs(x).sum(-1), "The sum of absolute values.", term="abs")
_declare("ReduceMean", Floats, _mean, "The mean.", mean=True)
_declare("ReduceL2", Floats, lambda x: np.sqrt((x * x).sum(-1)), "The root of the sum of squares.", "sqrt",
         term="square")
_declare("ReduceLogSum", Floats, lambda x: np.log(x.sum(-1)), "The logarithm of the sum.", "log")
# fmt: on


@op("ReduceLogSumExp", _reference(lambda x: np.logaddexp.reduce(x, -1)))
def reduce_log_sum_exp(ops: Builder, x: Floats, axes: Sequence[int] | None, keepdim: bool) -> Any:
    """The logarithm of the sum of exp(x), without overflow. `axes` and `keepdim` are as in `reduce_sum`."""
    chosen = _chosen_axes(x, axes, keepdim)
    peak = ops.clip(_over_axes(ops, x, axes, True, "max"), -FLOAT_MAX, FLOAT_MAX)
    result = ops.add(ops.log(_over_axes(ops, ops.exp(ops.sub(x, peak)), axes, True, "sum")), peak)
    return result if keepdim else ops.squeeze(result, chosen)


def require_spatial(x: Operand) -> None:
    """Raise unless x is (N, C, spatial axes...)."""
    require(x.rank >= 3, "x", "have a batch axis, a channel axis and a spatial axis", x)


def _globally(function: Callable[[HostArray], Any]) -> Callable[[HostArray], HostArray]:
    return lambda x: _reference(function)(x, range(2, x.ndim), True)


@op("GlobalMaxPool", _globally(_largest), channels_first=True)
def global_max_pool(ops: Builder, x: Floats) -> Any:
    """The maximum of each channel, as (N, C, 1, ...)."""
    require_spatial(x)
    return _over_axes(ops, x, range(2, x.rank), True, "max")


@op("GlobalAveragePool", _globally(_mean), channels_first=True)
def global_average_pool(ops: Builder, x: Floats) -> Any:
    """The mean of each channel, as (N, C, 1, ...)."""
    require_spatial(x)
    return _over_axes(ops, x, range(2, x.rank), True, "sum", mean=True)


def _cum_sum_numpy(x: HostArray, axis: int, reverse: bool, exclusive: bool) -> HostArray:
    lines = np.moveaxis(x, axis, 0)[:: -1 if reverse else 1]
    sums = np.cumsum(np.insert(lines, 0, 0, axis=0), axis=0, dtype=f"{x.dtype.kind}8")
    return np.moveaxis((sums[:-1] if exclusive else sums[1:])[:: -1 if reverse else 1], 0, axis).astype(x.dtype)


@op("CumSum", _cum_sum_numpy)
def cum_sum(x: Numbers, axis: int, reverse: bool = False, exclusive: bool = False) -> Result:
    """Running sums along an axis: from its end with `reverse`, and without each value itself with `exclusive`."""
    wrap_axis(axis, x.rank)
    return Result(x.data_type, x.shape)
