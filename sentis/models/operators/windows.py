"""Convolutions and pooling."""

import math
from collections.abc import Callable, Sequence
from typing import Any, Literal

import numpy as np

from gtpipe.sentis.graph.expr import INT_MIN
from gtpipe.sentis.models.operators.declaration import operator, same_as_ops
from gtpipe.sentis.ops.declaration import Builder, Floats, Operand, require
from gtpipe.sentis.ops.pooling import require_for_each_axis
from gtpipe.sentis.ops.reductions import require_spatial
from gtpipe.sentis.storage import HostArray

_AutoPad = Literal["NOTSET", "VALID", "SAME_UPPER", "SAME_LOWER"]
_Lengths = Sequence[int] | None
_MOST_DILATED_TAPS = 256

same_as_ops("GlobalAveragePool GlobalMaxPool")


class _Window:
    """A sliding window over the spatial axes of x. `pads` has a row of begins and a row of ends."""

    def __init__(
        self, x: Operand, kernel: Sequence[int], strides: _Lengths, dilations: _Lengths, pads: _Lengths, auto_pad: str
    ) -> None:
        require_spatial(x)
        ones = [1] * (x.rank - 2)
        strides, dilations, pads = strides or ones, dilations or ones, pads or [0] * 2 * len(ones)
        require_for_each_axis(
            x, kernel_shape=(kernel, 1), strides=(strides, 1), dilations=(dilations, 1), pad=(pads, 0)
        )
        self.sizes, self.kernel, self.strides, self.dilations = map(np.array, (x.sizes[2:], kernel, strides, dilations))
        self.spans = (self.kernel - 1) * self.dilations + 1
        self.pads = np.reshape(pads, (2, -1))
        if auto_pad.startswith("SAME"):
            last_start = (self.sizes - 1) // self.strides * self.strides
            self.pads = _shared(np.maximum(last_start + self.spans - self.sizes, 0), auto_pad)

    def overhang(self, ceil_mode: bool) -> HostArray:
        """Return the further padding that `ceil_mode` needs. No window may start in the padding at the end."""
        short = -(self.sizes + self.pads.sum(axis=0) - self.spans) % self.strides
        last_start = self.sizes + self.pads.sum(axis=0) + short - self.spans
        return np.array([0 * short, np.where(ceil_mode & (last_start < self.sizes + self.pads[0]), short, 0)])

    def combined(self, ops: Builder, x: Operand, combine: Callable[[list[Operand]], Any]) -> Any:
        """Combine the values in each window of a padded x, one axis after another. The pooling ops cannot dilate."""
        require(max(self.kernel) <= _MOST_DILATED_TAPS, "kernel_shape", "be small if dilated", self.kernel)
        for axis, (span, gap, stride) in enumerate(zip(self.spans, self.dilations, self.strides, strict=True), start=2):
            reach = x.sizes[axis] - span + 1
            require(reach > 0, "kernel_shape", f"fit in {x!r} once dilated", self.kernel)
            x = combine([ops.slice(x, [first], [first + reach], [axis], [stride]) for first in range(0, span, gap)])
        return x


def _shared(total: HostArray, auto_pad: str) -> HostArray:
    """Share padding between the begins and the ends. With SAME_UPPER, the ends get what is odd."""
    begins = total // 2 if auto_pad == "SAME_UPPER" else total - total // 2
    return np.array([begins, total - begins])


def _padded(ops: Builder, x: Operand, pads: HostArray, value: float = 0.0) -> Any:
    return ops.pad(x, np.pad(pads, [(0, 0), (2, 0)]).ravel(), "constant", value) if pads.any() else x


def _kernel_of(k: Operand, kernel_shape: _Lengths) -> Sequence[int]:
    require(kernel_shape in (None, k.sizes[2:]), "kernel_shape", f"be that of the weights {k!r}", kernel_shape)
    return k.sizes[2:]


@operator("Conv")
def _conv(
    ops: Builder,
    x: Floats,
    k: Floats,
    b: Floats | None = None,
    *,
    auto_pad: _AutoPad = "NOTSET",
    dilations: _Lengths = None,
    group: int = 1,
    kernel_shape: _Lengths = None,
    pads: _Lengths = None,
    strides: _Lengths = None,
) -> Any:
    window = _Window(x, _kernel_of(k, kernel_shape), strides, dilations, pads, auto_pad)
    return ops.conv(x, k, b, group, window.strides, window.pads.ravel(), window.dilations, "none")


@operator("ConvTranspose")
def _conv_transpose(
    ops: Builder,
    x: Floats,
    k: Floats,
    b: Floats | None = None,
    *,
    auto_pad: _AutoPad = "NOTSET",
    dilations: _Lengths = None,
    group: int = 1,
    kernel_shape: _Lengths = None,
    output_padding: _Lengths = None,
    output_shape: _Lengths = None,
    pads: _Lengths = None,
    strides: _Lengths = None,
) -> Any:
    window = _Window(x, _kernel_of(k, kernel_shape), strides, dilations, pads, "NOTSET")
    extra, crops = np.array(output_padding or 0 * window.sizes), window.pads
    if output_shape or auto_pad.startswith("SAME"):
        wanted = output_shape[-len(extra) :] if output_shape else window.sizes * window.strides
        excess = (window.sizes - 1) * window.strides + window.spans + extra - wanted
        crops, extra = _shared(np.maximum(excess, 0), auto_pad), extra + np.maximum(-excess, 0)
    if group == 1 and (window.dilations == 1).all():
        return ops.conv_transpose(x, k, b, window.strides, crops.ravel(), extra, "none")
    # The same as a plain convolution, with the kernel reversed, of x with zeros between its values.
    for axis, stride in enumerate(window.strides.tolist(), start=2):
        spaced = ops.pad(
            ops.unsqueeze(x, [axis + 1]), np.eye(2 * x.rank + 2, dtype=int)[x.rank + axis + 2] * (stride - 1)
        )
        x = ops.reshape(spaced, [*x.sizes[:axis], x.sizes[axis] * stride, *x.sizes[axis + 1 :]])
    x = _padded(ops, x, window.spans - 1 - crops + [0 * extra, extra - window.strides + 1])
    (channels, filters, *kernel), spatial = k.sizes, range(2, k.rank)
    k = ops.slice(k, [-1] * len(kernel), [INT_MIN] * len(kernel), spatial, [-1] * len(kernel))
    k = ops.transpose(ops.reshape(k, [group, channels // group, filters, math.prod(kernel)]), [0, 2, 1, 3])
    k = ops.reshape(k, [group * filters, channels // group, *kernel])
    return ops.conv(x, k, b, group, [1] * len(kernel), [0] * 2 * len(kernel), window.dilations, "none")


# The order of storage is that of the second output, the indices, which is refused.
@operator("MaxPool", inert=["storage_order"])
def _max_pool(
    ops: Builder,
    x: Floats,
    *,
    auto_pad: _AutoPad = "NOTSET",
    ceil_mode: bool = False,
    dilations: _Lengths = None,
    kernel_shape: Sequence[int],
    pads: _Lengths = None,
    strides: _Lengths = None,
) -> Any:
    window = _Window(x, kernel_shape, strides, dilations, pads, auto_pad)
    border = window.pads + window.overhang(ceil_mode)
    if (window.dilations == 1).all():
        return ops.max_pool(x, kernel_shape, window.strides, border.ravel())
    return window.combined(ops, _padded(ops, x, border, -math.inf), ops.max)


@operator("AveragePool")
def _average_pool(
    ops: Builder,
    x: Floats,
    *,
    auto_pad: _AutoPad = "NOTSET",
    ceil_mode: bool = False,
    count_include_pad: bool = False,
    dilations: _Lengths = None,
    kernel_shape: Sequence[int],
    pads: _Lengths = None,
    strides: _Lengths = None,
) -> Any:
    window = _Window(x, kernel_shape, strides, dilations, pads, auto_pad)
    uncounted = window.overhang(ceil_mode)
    if count_include_pad:
        x = _padded(ops, x, window.pads)
    else:
        uncounted += window.pads
    if (window.dilations == 1).all():
        return ops.average_pool(x, kernel_shape, window.strides, uncounted.ravel())
    ones = ops.constant_of_shape([1, 1, *x.sizes[2:]], 1.0)
    sums, counts = (window.combined(ops, _padded(ops, each, uncounted), ops.sum) for each in (x, ones))
    return ops.div(sums, counts)
