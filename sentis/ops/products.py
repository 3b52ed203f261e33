"""Matrix products and convolutions."""

import math
import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.sentis.enums import DataType, FusableActivation
from gtpipe.sentis.graph.expr import Expr, Index, Type, constant, flatten, fold, maximum
from gtpipe.sentis.graph.functions import fma
from gtpipe.sentis.ops.creation import require_int32
from gtpipe.sentis.ops.declaration import Builder, Floats, Operand, Result, op, require, stage
from gtpipe.sentis.ops.normalization import require_vector
from gtpipe.sentis.ops.pooling import require_for_each_axis
from gtpipe.sentis.ops.reductions import FEW_TERMS, MANY_RESULTS, require_spatial
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import DimLike, SymbolicTensorShape, broadcast, conflict


@stage
def matrix_product(x: Floats, y: Floats, x_transpose: bool, y_transpose: bool) -> Result:
    """Multiply like np.matmul, with the last two axes of either operand swapped first if asked."""
    x_step, y_step = -1 if x_transpose else 1, -1 if y_transpose else 1
    *rows, inner = list(x.shape)[-2:][::x_step]
    y_inner, *columns = list(y.shape)[-2:][::y_step]
    require(not conflict(inner, y_inner), "y", f"have the inner length {inner} of {x!r}", y)
    batch = broadcast(*(SymbolicTensorShape(list(operand.shape)[:-2]) for operand in (x, y)))
    result = Result(DataType.FLOAT, [*batch, *rows, *columns])

    def element(index: Index) -> Expr:
        outer, within = index[: batch.rank], index[batch.rank :]

        def step(total: Expr, at: Index) -> Expr:
            left = x.broadcast(outer + (within[: len(rows)] + at)[::x_step])
            return total + left * y.broadcast(outer + (at + within[len(rows) :])[::y_step])

        return fold((inner.value,), constant(0, Type.FLOAT), step)

    # Many points times a small matrix.
    if x.shape.is_fully_known() and y.shape.is_fully_known():
        narrow = max(dim.value for dim in (inner, *columns)) <= FEW_TERMS
        if inner == 0 or (narrow and result.shape.to_tensor_shape().length >= MANY_RESULTS):
            result.element = element
    return result


def _mat_mul_numpy(x: HostArray, y: HostArray) -> HostArray:
    return np.asarray(x.astype(np.float64) @ y, np.float32)


@op("MatMul", _mat_mul_numpy)
def mat_mul(ops: Builder, x: Floats, y: Floats) -> Any:
    """The matrix product, as np.matmul: leading axes broadcast, and an operand of rank 1 is a vector."""
    for name, operand in (("x", x), ("y", y)):
        require(operand.rank >= 1, name, "have an axis", operand)
    return matrix_product(ops, x, y, False, False)


def _mat_mul_2d_numpy(x: HostArray, y: HostArray, x_transpose: bool, y_transpose: bool) -> HostArray:
    return _mat_mul_numpy(x.T if x_transpose else x, y.T if y_transpose else y)


@op("Gemm", _mat_mul_2d_numpy)
def mat_mul_2d(ops: Builder, x: Floats, y: Floats, x_transpose: bool, y_transpose: bool) -> Any:
    """The product of two matrices, either of which may be transposed first.

    Unlike Unity, inner lengths that differ are an error.
    """
    for name, operand in (("x", x), ("y", y)):
        require(operand.rank == 2, name, "have rank 2", operand)
    return matrix_product(ops, x, y, x_transpose, y_transpose)


def _activated_numpy(x: HostArray, activation: FusableActivation) -> HostArray:
    return (np.maximum(x, 0) if activation is FusableActivation.RELU else x).astype(np.float32)


@op("Gemm", lambda x, w, b, fused_activation: _activated_numpy(_mat_mul_numpy(x, w) + b, fused_activation))
def dense(ops: Builder, x: Floats, w: Floats, b: Floats, fused_activation: FusableActivation) -> Any:
    """x @ w + b and then the activation, for x (..., K), w (K, N) and b (N)."""
    require(x.rank >= 1, "x", "have an axis", x)
    fits = w.rank == 2 and not conflict(w.shape[0], x.shape[-1])
    require(fits, "w", f"have the shape ({x.shape[-1]}, N) for {x!r}", w)
    require_vector("b", b, w.shape[1], "column of 'w'")
    result = ops.add(matrix_product(ops, x, w, False, False), b)
    return ops.relu(result) if fused_activation is FusableActivation.RELU else result


def _require_window(x: Operand, k: Operand, **lists: tuple[Sequence[int], int]) -> None:
    """Check what both convolutions take. `lists` are as for `require_for_each_axis`."""
    require_spatial(x)
    require(k.rank == x.rank and 0 not in list(k.shape)[2:], "k", f"have the rank of {x!r} and a window", k)
    require_for_each_axis(x, **lists)
    require_int32(**{name: max(values) for name, (values, _) in lists.items()})


def _padded(ops: Builder, x: Operand, before: Sequence[int], after: Sequence[int]) -> Any:
    return ops.pad(x, [0, 0, *before, 0, 0, *after]) if any(before) or any(after) else x


@stage
def convolve(
    x: Floats, k: Floats, b: Floats | None, groups: int, stride: Sequence[int], dilation: Sequence[int], relu: bool
) -> Result:
    """Convolve without padding."""
    shape: list[DimLike] = [x.shape[0], k.shape[0]]
    for dim, window, step, gap in zip(list(x.shape)[2:], list(k.shape)[2:], stride, dilation, strict=True):
        known = dim.is_value and window.is_value
        shape.append((dim.value - gap * (window.value - 1) - 1) // step + 1 if known else None)

    def element(index: Index) -> Expr:
        def step(total: Expr, tap: Index) -> Expr:
            places = (
                at * by + offset * gap for at, by, offset, gap in zip(index[2:], stride, tap, dilation, strict=True)
            )
            return fma(k[(index[1], 0, *tap)], x[(*index[:2], *places)], total)

        total = fold(k.sizes[2:], constant(0, Type.FLOAT) if b is None else b[index[1:2]], step)
        return maximum(total, 0.0) if relu else total

    # Where each channel has one filter, as in a blur, there is no matrix to multiply.
    return Result(DataType.FLOAT, shape, element if k.shape[0] == groups and k.shape[1] == 1 else None)


@stage
def _with_spatial_dims(y: Floats, x: Floats, axes: Sequence[int]) -> Result:
    """Give y the dims of x on some axes. Only tracing needs this, to keep the names of symbolic dims."""
    return Result(y.data_type, [(x if axis in axes else y).shape[axis] for axis in range(y.rank)], y.__getitem__)


def _spatial(*bounds: Any) -> Any:
    """Make the index that slices the last axes, from their starts, their stops and perhaps their steps."""
    return (..., *map(slice, *bounds))


def _biased_numpy(sums: HostArray, b: HostArray | None, activation: FusableActivation) -> HostArray:
    return _activated_numpy(sums if b is None else sums + np.expand_dims(b, tuple(range(1, sums.ndim - 1))), activation)


def _conv_numpy(
    x: HostArray,
    k: HostArray,
    b: HostArray | None,
    groups: int,
    stride: Sequence[int],
    pad: Sequence[int],
    dilation: Sequence[int],
    fused_activation: FusableActivation,
) -> HostArray:
    x = np.pad(x.astype(np.float64), [(0, 0), (0, 0), *np.reshape(pad, (2, -1)).T])
    sizes = (x.shape[2:] - np.multiply(dilation, np.subtract(k.shape[2:], 1)) - 1) // stride + 1
    sums = np.zeros((len(x), groups, len(k) // groups, math.prod(sizes)))
    for tap in np.ndindex(k.shape[2:]):
        starts = np.multiply(tap, dilation)
        seen = x[_spatial(starts, starts + sizes * stride, stride)]
        weights = k[(..., *tap)].reshape(groups, len(k) // groups, k.shape[1])
        sums += np.einsum("gmc,ngcp->ngmp", weights, seen.reshape(len(x), groups, k.shape[1], math.prod(sizes)))
    return _biased_numpy(sums.reshape(len(x), len(k), *sizes), b, fused_activation)


@op("Conv", _conv_numpy, channels_first=True)
def conv(
    ops: Builder,
    x: Floats,
    k: Floats,
    b: Floats | None,
    groups: int,
    stride: Sequence[int],
    pad: Sequence[int],
    dilation: Sequence[int],
    fused_activation: FusableActivation,
) -> Any:
    """Convolution with the kernel k (M, C / groups, ...), then the bias b (M) or None, then the activation.

    `pad` lists all begins, then all ends.

    Unlike Unity, every rank runs on the GPU, and takes None for the bias.
    """
    _require_window(x, k, stride=(stride, 1), dilation=(dilation, 1), pad=(pad, 0))
    fits = groups >= 1 and not any(dim.is_value and dim.value % groups for dim in (x.shape[1], k.shape[0]))
    require(fits, "groups", f"divide the channels of {x!r} and the filters of {k!r}", groups)
    fits = not conflict(k.shape[1] * groups, x.shape[1])
    require(fits, "k", f"have the channels of {x!r}, divided by {groups} groups, on axis 1", k)
    if b is not None:
        require_vector("b", b, k.shape[0], "filter")
    padded, unchanged = _padded(ops, x, pad[: x.rank - 2], pad[x.rank - 2 :]), []
    for at, axis in enumerate(range(2, x.rank)):
        if k.shape[axis].is_value:
            span, room = dilation[at] * (k.shape[axis].value - 1), padded.shape[axis]
            require(not room.is_value or span < room.value, "k", f"fit in {x!r} and its padding once dilated", k)
            if not room.is_value and stride[at] == 1 and span == sum(pad[at :: x.rank - 2]):
                unchanged.append(axis)
    result = convolve(ops, padded, k, b, groups, stride, dilation, fused_activation is FusableActivation.RELU)
    return _with_spatial_dims(ops, result, x, unchanged) if unchanged else result


@stage
def convolve_transposed(
    x: Floats,
    k: Floats,
    b: Floats | None,
    stride: Sequence[int],
    shifts: Sequence[int],
    phases: Sequence[int],
    growth: Sequence[int],
    relu: bool,
) -> Result:
    """On each axis, out[q] of a phase sums x[i] * k[t] where i * stride + t = q * stride + phase + shift.

    x is padded to hold every such i. The phases follow one another on axis 0.
    """
    lengths = (
        dim.value + extra if dim.is_value else None for dim, extra in zip(list(x.shape)[2:], growth, strict=True)
    )
    return Result(DataType.FLOAT, [x.shape[0] * math.prod(phases), k.shape[1], *lengths])


@stage
def _interleaved(parts: Floats, x: Floats, phases: Sequence[int], lengths: Sequence[int]) -> Result:
    """Put the phases of x's transposed convolution in their places. A length of 0 is one that is not known."""

    def element(index: Index) -> Expr:
        phase = flatten(map(operator.mod, index[2:], phases), phases)
        return parts[(phase * x.sizes[0] + index[0], index[1], *map(operator.floordiv, index[2:], phases))]

    return Result(DataType.FLOAT, [x.shape[0], parts.shape[1], *(length or None for length in lengths)], element)


def _conv_transpose_numpy(
    x: HostArray,
    k: HostArray,
    b: HostArray | None,
    stride: Sequence[int],
    pad: Sequence[int],
    output_adjustment: Sequence[int],
    fused_activation: FusableActivation,
) -> HostArray:
    reach = np.subtract(x.shape[2:], 1) * stride + 1
    sums = np.zeros((len(x), k.shape[1], *reach + k.shape[2:] - 1 + output_adjustment))
    for tap in np.ndindex(k.shape[2:]):
        contribution = np.einsum("nc...,cm->nm...", x.astype(np.float64), k[(..., *tap)])
        sums[_spatial(tap, reach + tap, stride)] += contribution
    before, after = np.reshape(pad, (2, -1))
    return _biased_numpy(sums[_spatial(before, sums.shape[2:] - after)], b, fused_activation)


@op("ConvTranspose", _conv_transpose_numpy, channels_first=True)
def conv_transpose(
    ops: Builder,
    x: Floats,
    k: Floats,
    b: Floats | None,
    stride: Sequence[int],
    pad: Sequence[int],
    output_adjustment: Sequence[int],
    fused_activation: FusableActivation,
) -> Any:
    """Transposed convolution with the kernel k (C, M, ...), then the bias b (M) or None, then the activation.

    `pad` crops the result, and lists all begins, then all ends. `output_adjustment` lengthens each axis at its end.

    Unlike Unity, every rank runs on the GPU, takes None for the bias, and applies the activation.
    """
    _require_window(x, k, stride=(stride, 1), output_adjustment=(output_adjustment, 0), pad=(pad, 0))
    require(0 not in list(x.shape)[2:], "x", "have elements on its spatial axes", x)
    require(not conflict(k.shape[0], x.shape[1]), "k", f"have the channels of {x!r} on axis 0", k)
    if b is not None:
        require_vector("b", b, k.shape[1], "filter")
    before, after, shifts, phases, growth, lengths = [], [], [], [], [], []
    for at, step in enumerate(stride):
        dim, window = x.shape[2 + at], k.shape[2 + at]
        start, end = pad[at :: len(stride)]
        if dim.is_value and window.is_value:
            size, reach = dim.value, window.value - 1
            length = (size - 1) * step + window.value - start - end + output_adjustment[at]
            require(length >= 1, "pad", f"leave some of the result of {x!r} and {k!r}", pad)
            lengths.append(length)
        else:  # while a length is unknown, only the result's shape matters
            size, reach, length = 1, 0, 1
            lengths.append(0)
        places = ceil_div(length, step)
        before.append(max(reach - start, 0) // step)
        after.append(max(places + (min(step, length) - 1 + start) // step - size, 0))
        shifts.append(start + before[-1] * step)
        phases.append(min(step, length))
        growth.append(places - before[-1] - size - after[-1])
    relu = fused_activation is FusableActivation.RELU
    parts = convolve_transposed(ops, _padded(ops, x, before, after), k, b, stride, shifts, phases, growth, relu)
    return _interleaved(ops, parts, x, phases, lengths)
