"""Ops that combine all values along some axes."""

from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.expr import FLOAT_MAX, INT_MAX, INT_MIN, Expr, Index, constant, fold, maximum, minimum
from gtpipe.sentis.ops.declaration import Builder, Numbers, Result, composite, require, stage
from gtpipe.sentis.shape import wrap_axes
from gtpipe.sentis.storage import HostArray

_COMBINE: dict[str, Callable[[Expr, Expr], Expr]] = {"sum": Expr.__add__, "max": maximum, "min": minimum}


def identity(combine: str, data_type: DataType) -> float:
    """What a reduction starts from."""
    lowest, highest = (-FLOAT_MAX, FLOAT_MAX) if data_type is DataType.FLOAT else (INT_MIN, INT_MAX)
    return {"sum": 0, "max": lowest, "min": highest}[combine]


@stage
def reduce(x: Numbers, axes: Sequence[int], shape: Sequence[int], combine: str) -> Result:
    def element(index: Index) -> Expr:
        def step(total: Expr, inner: Index) -> Expr:
            kept = iter(index[axis] for axis in range(x.rank) if axis not in axes) if shape else iter(index)
            at = [inner[axes.index(axis)] if axis in axes else next(kept) for axis in range(x.rank)]
            return _COMBINE[combine](total, x[at])

        return fold(tuple(x.sizes[axis] for axis in axes), constant(identity(combine, x.data_type), x.type), step)

    dims = [
        shape[axes.index(axis)] if axis in axes else dim
        for axis, dim in enumerate(x.shape)
        if shape or axis not in axes
    ]
    return Result(x.data_type, dims, element)


def _declare(name: str, onnx: str, combine: str, function: Callable[..., Any], doc: str) -> None:
    def rule(ops: Builder, x: Numbers, axes: Sequence[int] | None, keepdim: bool) -> Any:
        chosen = sorted(wrap_axes(axes, x.rank)) if axes else list(range(x.rank))
        empty = [axis for axis in chosen if axes and x.shape[axis] == 0]
        require(keepdim or not empty, "axes", f"not name an empty axis of {x!r} unless 'keepdim' is true", axes)
        return reduce(ops, x, chosen, [int(axis not in empty) for axis in chosen if keepdim], combine)

    def reference(x: HostArray, axes: Sequence[int] | None, keepdim: bool) -> Any:
        start = identity(combine, DataType.FLOAT if x.dtype.kind == "f" else DataType.INT)
        return function(x, tuple(axes) if axes else None, keepdims=keepdim, initial=start).astype(x.dtype)

    rule.__name__, rule.__doc__ = name, doc
    composite(onnx, reference)(rule)


_declare("reduce_max", "ReduceMax", "max", np.max, "The maximum over the axes; over all if there are none.")
_declare("reduce_min", "ReduceMin", "min", np.min, "The minimum over the axes; over all if there are none.")
_declare("reduce_sum", "ReduceSum", "sum", np.sum, "The sum over the axes; over all if there are none.")
