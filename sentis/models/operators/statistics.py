"""Reductions and normalisations."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gtpipe.sentis.enums import DataType
from gtpipe.sentis.models.folding import Known
from gtpipe.sentis.models.operators.declaration import operator, same_as_ops
from gtpipe.sentis.models.operators.layout import reshaped
from gtpipe.sentis.ops.declaration import Builder, Floats, Numbers, Operand, require
from gtpipe.sentis.shape import TensorShape, wrap_axes, wrap_axis

# From this opset on, Softmax and its like take one axis, and not all those from `axis` on.
_ONE_AXIS_FROM = 13
# From this opset on, GroupNormalization has a scale for each channel, and not for each group.
_BY_CHANNEL_FROM = 21

same_as_ops("CumSum InstanceNormalization LRN")


def _declare_reduction(name: str, op: str, types: Any, of_nothing: float) -> None:
    is_extreme = op in ("reduce_max", "reduce_min")

    @operator(name, narrow=is_extreme)
    def rule(
        ops: Builder,
        x: types,
        axes: Sequence[int] = (),
        *,
        keepdims: bool = True,
        noop_with_empty_axes: bool = False,
        element_type: str,
    ) -> Any:
        if not axes and noop_with_empty_axes:  # each value is reduced alone: ReduceL1 still takes its magnitude
            return x if is_extreme else getattr(ops, op)(ops.unsqueeze(x, [0]), [0], False)
        chosen, is_float = wrap_axes(axes, x.rank) or range(x.rank), x.data_type is DataType.FLOAT
        if not all(x.sizes[axis] for axis in chosen):
            shape = [1 if at in chosen else size for at, size in enumerate(x.sizes) if keepdims or at not in chosen]
            return ops.constant_of_shape(shape, of_nothing if is_float else _nearest(of_nothing, element_type))
        result = getattr(ops, op)(x, chosen, keepdims)
        if not (is_extreme and is_float):
            return result
        # The op stops at the last finite float, but attention masks test a maximum for being -inf.
        is_infinite = ops.reduce_min(ops.equal(x, Known(of_nothing)), chosen, keepdims)
        return ops.where(is_infinite, Known(of_nothing), result)


def _nearest(value: float, element_type: str) -> int:
    """Return the nearest number that a tensor of integers or booleans can hold."""
    if element_type == "bool":
        return int(value > 0)
    limits = np.iinfo(element_type if element_type.endswith(("8", "16")) else np.int32)
    return int(min(max(value, limits.min), limits.max))


_declare_reduction("ReduceMax", "reduce_max", Numbers, -math.inf)
_declare_reduction("ReduceMin", "reduce_min", Numbers, math.inf)
_declare_reduction("ReduceSum", "reduce_sum", Numbers, 0.0)
_declare_reduction("ReduceProd", "reduce_prod", Numbers, 1.0)
_declare_reduction("ReduceSumSquare", "reduce_sum_square", Numbers, 0.0)
_declare_reduction("ReduceL1", "reduce_l1", Numbers, 0.0)
_declare_reduction("ReduceL2", "reduce_l2", Floats, 0.0)
_declare_reduction("ReduceMean", "reduce_mean", Floats, math.nan)
_declare_reduction("ReduceLogSum", "reduce_log_sum", Floats, -math.inf)
_declare_reduction("ReduceLogSumExp", "reduce_log_sum_exp", Floats, -math.inf)


def _declare_along_axis(name: str, op: str) -> None:
    @operator(name)
    def rule(ops: Builder, x: Floats, *, axis: int = -1, opset: int) -> Any:
        if opset >= _ONE_AXIS_FROM or wrap_axis(axis, x.rank) == x.rank - 1:
            return getattr(ops, op)(x, axis)
        return ops.reshape(getattr(ops, op)(reshaped(ops, x, TensorShape(x.sizes).flatten(axis)), -1), x.sizes)


_declare_along_axis("Softmax", "softmax")
_declare_along_axis("LogSoftmax", "log_softmax")
_declare_along_axis("Hardmax", "hardmax")


@operator("BatchNormalization", only={"training_mode": 0, "spatial": 1}, inert=["momentum"])
def _batch_normalization(
    ops: Builder, x: Floats, scale: Floats, bias: Floats, mean: Floats, variance: Floats, *, epsilon: float = 1e-5
) -> Any:
    factor = ops.div(scale, ops.sqrt(ops.add(variance, epsilon)))
    return ops.scale_bias(x, factor, ops.sub(bias, ops.mul(mean, factor)))


def _standardized(ops: Builder, x: Operand, lines: Sequence[int], epsilon: float) -> Any:
    """Give x a mean of 0 and a variance of 1 along the last axis of the shape `lines`."""
    ones, zeros = (ops.constant_of_shape(lines[-1:], value) for value in (1.0, 0.0))
    return reshaped(ops, ops.layer_normalization(reshaped(ops, x, lines), ones, zeros, epsilon), x.sizes)


@operator("LayerNormalization", outputs=3, inert=["stash_type"])
def _layer_normalization(
    ops: Builder, x: Floats, scale: Floats, bias: Floats | None = None, *, axis: int = -1, epsilon: float = 1e-5
) -> Any:
    axes = range(wrap_axis(axis, x.rank), x.rank)
    if bias is not None and scale.sizes == bias.sizes == x.sizes[axis:] and len(axes) == 1:
        result = ops.layer_normalization(x, scale, bias, epsilon)
    else:
        result = ops.mul(_standardized(ops, x, TensorShape(x.sizes).flatten(axis), epsilon), scale)
        result = result if bias is None else ops.add(result, bias)
    mean = ops.reduce_mean(x, axes, True)
    variance = ops.reduce_mean(ops.square(ops.sub(x, mean)), axes, True)
    return [result, mean, ops.reciprocal(ops.sqrt(ops.add(variance, epsilon)))]


@operator("GroupNormalization", inert=["stash_type"])
def _group_normalization(
    ops: Builder, x: Floats, scale: Floats, bias: Floats, *, num_groups: int, epsilon: float = 1e-5, opset: int
) -> Any:
    require(num_groups > 0 and x.sizes[1] % num_groups == 0, "num_groups", f"divide the channels of {x!r}", num_groups)
    lines = [x.sizes[0], num_groups, math.prod(x.sizes[1:]) // num_groups]
    if opset < _BY_CHANNEL_FROM:
        return ops.reshape(ops.instance_normalization(ops.reshape(x, lines), scale, bias, epsilon), x.sizes)
    return ops.scale_bias(_standardized(ops, x, lines, epsilon), scale, bias)
