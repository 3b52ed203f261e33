"""Ops that rescale each value by a statistic of its neighbours."""

from typing import Any

import numpy as np

from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.expr import Expr, Index, Type, clamp, constant, fold, parameter, where
from gtpipe.sentis.graph.functions import power, sqrt
from gtpipe.sentis.ops.declaration import Builder, Floats, Operand, Result, op, require, stage
from gtpipe.sentis.ops.reductions import require_spatial
from gtpipe.sentis.shape import wrap_axis
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import SymbolicTensorDim, conflict


def _log_softmax_numpy(x: HostArray, axis: int) -> Any:
    shifted = x.astype(np.float64) - x.max(axis, keepdims=True, initial=-np.inf)
    return shifted - np.log(np.exp(shifted).sum(axis, keepdims=True))


@op("Softmax", lambda x, axis: np.exp(_log_softmax_numpy(x, axis)).astype(np.float32))
def softmax(x: Floats, axis: int = -1) -> Result:
    """exp(x) over its sum along one axis, without overflow."""
    wrap_axis(axis, x.rank)
    return Result(x.data_type, x.shape)


@op("LogSoftmax", lambda x, axis: _log_softmax_numpy(x, axis).astype(np.float32))
def log_softmax(x: Floats, axis: int = -1) -> Result:
    """The logarithm of `softmax`.

    Unlike Unity, it keeps its relative precision where a probability is close to 1.
    """
    wrap_axis(axis, x.rank)
    return Result(x.data_type, x.shape)


def require_vector(name: str, vector: Operand, length: SymbolicTensorDim, meaning: str) -> None:
    """Raise unless an argument is a vector of that length."""
    fits = vector.rank == 1 and not conflict(vector.shape[0], length)
    require(fits, name, f"have the shape ({length}), one value for each {meaning}", vector)


@stage
def standardize(x: Floats, s: Floats, b: Floats, epsilon: float, by_channel: bool) -> Result:
    """Normalise over the spatial axes with `s` and `b` for each channel, or else over the last axis."""
    for name, vector in (("s", s), ("b", b)):
        axis = 1 if by_channel else x.rank - 1
        require_vector(name, vector, x.shape[axis], f"index on axis {axis} of {x!r}")
    return Result(x.data_type, x.shape)


def _standardize_numpy(x: HostArray, s: HostArray, b: HostArray, epsilon: float, axes: tuple[int, ...]) -> Any:
    wide = x.astype(np.float64)
    if x.size:
        wide = (wide - wide.mean(axes, keepdims=True)) / np.sqrt(wide.var(axes, keepdims=True) + epsilon) * s + b
    return wide.astype(np.float32)


def _instance_normalization_numpy(x: HostArray, s: HostArray, b: HostArray, epsilon: float) -> Any:
    spatial = tuple(range(2, x.ndim))
    return _standardize_numpy(x, np.expand_dims(s[None], spatial), np.expand_dims(b[None], spatial), epsilon, spatial)


@op("InstanceNormalization", _instance_normalization_numpy, channels_first=True)
def instance_normalization(ops: Builder, x: Floats, s: Floats, b: Floats, epsilon: float) -> Any:
    """(x - mean) / sqrt(variance + epsilon) * s[c] + b[c], over each channel of each sample.

    Unlike Unity, it takes the variance about the mean, so a large mean does not spoil it.
    """
    require_spatial(x)
    return standardize(ops, x, s, b, epsilon, True)


@op("LayerNormalization", lambda x, s, b, epsilon: _standardize_numpy(x, s, b, epsilon, (-1,)))
def layer_normalization(ops: Builder, x: Floats, s: Floats, b: Floats, epsilon: float) -> Any:
    """(x - mean) / sqrt(variance + epsilon) * s + b, over the last axis.

    Unlike Unity, it takes the variance about the mean, so a large mean does not spoil it.
    """
    require(x.rank >= 1, "x", "have an axis", x)
    return standardize(ops, x, s, b, epsilon, False)


def _lrn_numpy(x: HostArray, alpha: float, beta: float, bias: float, size: int) -> HostArray:
    squares, sums = x.astype(np.float64) ** 2, np.zeros(x.shape)
    for channel in range(x.shape[1]):
        sums[:, channel] = squares[:, max(channel - (size - 1) // 2, 0) : channel + size // 2 + 1].sum(1)
    return np.asarray(x / (bias + alpha / size * sums) ** beta, np.float32)


@op("LRN", _lrn_numpy, channels_first=True)
def lrn(x: Floats, alpha: float, beta: float, bias: float, size: int) -> Result:
    """x / (bias + alpha / size * S) ** beta, where S sums the squares of `size` channels around each one.

    Unlike Unity, the GPU backend runs it on the GPU.
    """
    require(x.rank >= 2, "x", "have a batch axis and a channel axis", x)
    require(size >= 1, "size", "be at least 1", size)

    def element(index: Index) -> Expr:
        channels = x.sizes[1]
        before, after = min((size - 1) // 2, channels - 1), min(size // 2, channels - 1)

        def step(total: Expr, offset: Index) -> Expr:
            channel = index[1] + offset[0] - before
            value = x[(index[0], clamp(channel, 0, channels - 1), *index[2:])]
            return total + where((channel >= 0) & (channel < channels), value * value, 0.0)

        squares = fold((before + 1 + after,), constant(0, Type.FLOAT), step)
        base = parameter(bias) + parameter(alpha / size) * squares
        if beta == 0.75:  # the usual value, for which two roots are much faster than a power
            root = sqrt(base)
            return x[index] / (root * sqrt(root))
        return x[index] / power(base, parameter(beta))

    return Result(DataType.FLOAT, x.shape, element)
