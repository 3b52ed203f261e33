"""Barracuda's products, convolutions, pooling and changes of shape."""

from collections.abc import Sequence
from typing import Any

from gtpipe.sentis.barracuda.activations import FusedActivation, activated
from gtpipe.sentis.barracuda.declaration import as_image, as_matrix, method, number, shape_of, shaped
from gtpipe.sentis.barracuda.shape import TensorShape
from gtpipe.sentis.ops.declaration import Builder, Floats, Operand, require


def _channels_first(ops: Builder, x: Operand) -> Any:
    return ops.transpose(as_image(ops, "x", x), [0, 3, 1, 2])


def _channels_last(ops: Builder, x: Operand) -> Any:
    return ops.transpose(x, [0, 2, 3, 1])


def _height_first(name: str, values: Sequence[int], order: str, least: int) -> list[int]:
    """Check a list of Barracuda's (x, y) pairs, and swap each into Sentis's (y, x)."""
    fits = len(values) == len(order.split()) and min(values) >= least
    require(fits, name, f"be ({order}), each at least {least}", values)
    return [values[at ^ 1] for at in range(len(values))]


def _window(stride: Sequence[int], pad: Sequence[int]) -> tuple[list[int], list[int]]:
    return _height_first("stride", stride, "x, y", 1), _height_first("pad", pad, "left, top, right, bottom", 0)


def _bias(ops: Builder, b: Operand, count: int) -> Any:
    require(shape_of(b).length == count, "b", f"have {count} values", b)
    return ops.reshape(b, [count])


@method
def mat_mul(ops: Builder, x: Floats, x_transpose: bool, y: Floats, y_transpose: bool) -> Any:
    """The product of two matrices, each flat_height by flat_width before it is transposed."""
    for name, operand in (("x", x), ("y", y)):
        require(shape_of(operand).dimensions <= 2, name, "have at most two dims above 1", operand)
    return ops.mat_mul_2d(as_matrix(ops, "x", x), as_matrix(ops, "y", y), x_transpose, y_transpose)


@method
def dense(ops: Builder, x: Floats, w: Floats, b: Floats, fused_activation: FusedActivation) -> Any:
    """Each sample, flattened, times w plus b. w is (x.flat_width, out)."""
    x, w = as_matrix(ops, "x", x), as_matrix(ops, "w", w)
    require(w.sizes[0] == x.sizes[1], "w", f"have a row for each of the {x.sizes[1]} values of a sample", w)
    return activated(ops, ops.dense(x, w, _bias(ops, b, w.sizes[1]), "none"), fused_activation)


def _convolved(
    ops: Builder, x: Operand, k: Operand, b: Operand, groups: int, stride: Sequence[int], pad: Sequence[int]
) -> Any:
    kernel = ops.transpose(as_image(ops, "k", k), [3, 2, 0, 1])
    bias = _bias(ops, b, shape_of(k).kernel_count)
    result = ops.conv(_channels_first(ops, x), kernel, bias, groups, *_window(stride, pad), [1, 1], "none")
    return _channels_last(ops, result)


@method
def conv_2d(
    ops: Builder,
    x: Floats,
    k: Floats,
    b: Floats,
    stride: Sequence[int],
    pad: Sequence[int],
    fused_activation: FusedActivation,
) -> Any:
    """Convolution with zero padding. k is (height, width, in, out)."""
    channels = shape_of(x).channels
    require(shape_of(k).kernel_depth == channels, "k", f"be (height, width, {channels}, out)", k)
    return activated(ops, _convolved(ops, x, k, b, 1, stride, pad), fused_activation)


@method
def depthwise_conv_2d(
    ops: Builder,
    x: Floats,
    k: Floats,
    b: Floats,
    stride: Sequence[int],
    pad: Sequence[int],
    fused_activation: FusedActivation,
) -> Any:
    """Convolution of each channel by itself. k is (height, width, 1, channels)."""
    channels = shape_of(x).channels
    require(shape_of(k)[-2:] == (1, channels), "k", f"be (height, width, 1, {channels})", k)
    return activated(ops, _convolved(ops, x, k, b, channels, stride, pad), fused_activation)


def _pooled(ops: Builder, name: str, x: Operand, pool: Sequence[int], stride: Sequence[int], pad: Sequence[int]) -> Any:
    image, window = _channels_first(ops, x), (_height_first("pool", pool, "width, height", 1), *_window(stride, pad))
    result = getattr(ops, name)(image, *window)
    if any(side >= pool[at % 2] for at, side in enumerate(pad)):
        touched = ops.max_pool(ops.constant_of_shape([1, 1, *image.sizes[2:]], 1.0), *window)
        result = ops.where(ops.greater(touched, number(ops, 0.0)), result, number(ops, 0.0))
    return _channels_last(ops, result)


@method
def max_pool_2d(ops: Builder, x: Floats, pool: Sequence[int], stride: Sequence[int], pad: Sequence[int]) -> Any:
    """The maximum of each window. Padding is skipped, and a window wholly in it gives 0."""
    return _pooled(ops, "max_pool", x, pool, stride, pad)


@method
def avg_pool_2d(ops: Builder, x: Floats, pool: Sequence[int], stride: Sequence[int], pad: Sequence[int]) -> Any:
    """The mean of each window. Padding is not counted, and a window wholly in it gives 0."""
    return _pooled(ops, "average_pool", x, pool, stride, pad)


@method
def global_max_pool_2d(ops: Builder, x: Floats) -> Any:
    """The maximum of each channel of each sample."""
    return ops.reduce_max(as_image(ops, "x", x), [1, 2], False)


@method
def global_avg_pool_2d(ops: Builder, x: Floats) -> Any:
    """The mean of each channel of each sample."""
    return ops.reduce_mean(as_image(ops, "x", x), [1, 2], False)


@method
def copy_and_reshape(ops: Builder, x: Floats, shape: Sequence[int]) -> Any:
    """The values of x, in NHWC order, in a shape of the same length."""
    require(TensorShape(shape).length == shape_of(x).length, "shape", f"have as many elements as {x!r}", shape)
    return ops.reshape(x, TensorShape(shape))


@method
def generic_broadcast(ops: Builder, x: Floats, broadcast_shape: Sequence[int]) -> Any:
    """x with its dims of 1 repeated to fill exactly that shape."""
    have, wanted = shape_of(x), TensorShape(broadcast_shape)
    fits = all(dim in (1, target) for dim, target in zip(have, wanted, strict=True))
    require(fits, "broadcast_shape", f"keep each dim of {have} that is above 1", broadcast_shape)
    return ops.expand(shaped(ops, x, have), wanted)
