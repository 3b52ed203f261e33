"""Matrix products and convolutions, described as one kind of work, so that each backend needs a single kernel."""

import functools
import math
import operator
from collections.abc import Callable, Iterable
from dataclasses import dataclass

import numpy as np

from gtpipe.sentis.device import Device, DeviceArray
from gtpipe.sentis.shape import row_major_strides
from gtpipe.sentis.storage import HostArray

Sizes = tuple[int, ...]
_REMEMBERED = 256


@dataclass(frozen=True, eq=False)
class Product:
    """For each plane, out[row, column] = bias[row] + the sum over t of a[row, t] * b[taps[t] + place of the column].

    `a` and `out` are row-major. The columns lie in `b` as lines of `width` places, `step` apart, so a convolution
    reads its image where it is. Each sum runs in the order of t, so no way of sharing the work changes a result.
    """

    rows: int
    starts: HostArray
    """For each plane, where it starts in a, in b, in the bias and in out."""
    taps: HostArray
    lines: HostArray
    width: int
    step: int

    @property
    def columns(self) -> int:
        return len(self.lines) * self.width


Multiply = Callable[[Device, Product, DeviceArray, DeviceArray, DeviceArray, DeviceArray | None, bool], None]
"""Takes the device, the product, out, a, b, the bias or None, and whether to apply relu."""


def _offsets(sizes: Iterable[int], strides: Iterable[int]) -> HostArray:
    """Return the offset of every index of `sizes`, in row-major order."""
    offsets = np.zeros(1, np.int64)
    for size, stride in zip(sizes, strides, strict=True):
        offsets = np.add.outer(offsets, np.arange(size) * stride).ravel()
    return offsets


def _starts(planes: Sizes, *operands: tuple[Sizes, int]) -> HostArray:
    """Return where each plane starts in each operand.

    An operand is given as its lengths on the axes of `planes`, where 1 broadcasts, and the size of one plane.
    """
    grids = (np.arange(math.prod(sizes)).reshape(sizes) * plane for sizes, plane in operands)
    return np.stack([np.broadcast_to(grid, planes).ravel() for grid in grids], axis=1)


def as_matrices(x: DeviceArray, y: DeviceArray) -> tuple[DeviceArray, DeviceArray]:
    """Give the operands of a matrix product equal ranks: (items, leading axes..., rows, columns)."""
    x_shape = x.shape[1:]
    y_shape = y.shape[1:] if y.ndim > 2 else (y.shape[1], 1)
    rank = max(len(x_shape), len(y_shape))
    return (
        x.reshape(len(x), *[1] * (rank - len(x_shape)), *x_shape),
        y.reshape(len(y), *[1] * (rank - len(y_shape)), *y_shape),
    )


@functools.lru_cache(_REMEMBERED)
def _matrix_plan(x: Sizes, y: Sizes, y_transpose: bool) -> Product:
    """Describe the product of two batches of matrices with these shapes."""
    (rows, inner), columns = x[-2:], y[-2 if y_transpose else -1]
    if math.prod(y[1:-2]) == 1:
        # One matrix on the right: all those on the left are one tall matrix.
        rows = math.prod(x[1:-1])
        x, y = (x[0], rows, inner), (y[0], *y[-2:])
    planes = np.broadcast_shapes(x[:-2], y[:-2])
    starts = _starts(planes, (x[:-2], rows * inner), (y[:-2], inner * columns), ((), 0), (planes, rows * columns))
    tap, step = (1, inner) if y_transpose else (columns, 1)
    return Product(rows, starts, _offsets([inner], [tap]), _offsets([], []), columns, step)


def matrix_product(
    multiply: Multiply,
    device: Device,
    out: DeviceArray,
    x: DeviceArray,
    y: DeviceArray,
    x_transpose: bool,
    y_transpose: bool,
) -> None:
    """Run the stage `matrix_product` with a backend's `multiply`."""
    x, y = as_matrices(x, y)
    if x_transpose:
        x = x.swapaxes(-1, -2).copy(order="C")
    multiply(device, _matrix_plan(x.shape, y.shape, y_transpose), out, x, y, None, False)


@functools.lru_cache(_REMEMBERED)
def _convolution_plan(
    out: Sizes, x: Sizes, k: Sizes, b_items: int, groups: int, stride: Sizes, dilation: Sizes, origin: Sizes = ()
) -> Product:
    """Describe a convolution as a product. The shapes have a batch axis, and the first tap reads at `origin`."""
    filters, (channel, *spatial) = k[1] // groups, row_major_strides(x[2:])
    starts = _starts(
        (out[0], x[1], groups),
        ((k[0], 1, groups), filters * math.prod(k[2:])),
        ((*x[:2], groups), k[2] * channel),
        ((b_items, 1, groups), filters),
        ((out[0], x[1], groups), filters * math.prod(out[3:])),
    )
    # Where `out` holds several results for each item, the items lie further apart.
    starts[:, 3] += np.arange(out[0]).repeat(x[1] * groups) * (out[1] - x[1]) * math.prod(out[2:])
    starts[:, 1] += sum(at * length for at, length in zip(origin, spatial, strict=False))
    sizes, steps = list(out[3:]), np.multiply(stride, spatial).tolist()
    while len(sizes) > 1 and steps[-2] == sizes[-1] * steps[-1]:
        sizes[-2:], steps[-2:] = [sizes[-2] * sizes[-1]], steps[-1:]
    taps = _offsets(k[2:], [channel, *np.multiply(dilation, spatial)])
    return Product(filters, starts, taps, _offsets(sizes[:-1], steps[:-1]), sizes[-1], steps[-1])


def convolve(
    multiply: Multiply,
    device: Device,
    out: DeviceArray,
    x: DeviceArray,
    k: DeviceArray,
    b: DeviceArray | None,
    groups: int,
    stride: Sizes,
    dilation: Sizes,
    relu: bool,
) -> None:
    """Run the stage `convolve` with a backend's `multiply`."""
    product = _convolution_plan(out.shape, x.shape, k.shape, 1 if b is None else len(b), groups, stride, dilation)
    multiply(device, product, out, k, x, b, relu)


def convolve_transposed(
    multiply: Multiply,
    device: Device,
    out: DeviceArray,
    x: DeviceArray,
    k: DeviceArray,
    b: DeviceArray | None,
    stride: Sizes,
    shifts: Sizes,
    phases: Sizes,
    growth: Sizes,
    relu: bool,
) -> None:
    """Run the stage `convolve_transposed` with a backend's `multiply`.

    Results that are a multiple of the stride apart meet the same taps, so each such phase is a plain convolution.
    """
    forward, backward, b_items = (1,) * len(stride), (-1,) * len(stride), 1 if b is None else len(b)
    for number, phase in enumerate(np.ndindex(phases)):
        origin, tap = zip(*map(divmod, map(operator.add, phase, shifts), stride), strict=True)
        weights = k[(..., *map(slice, tap, k.shape[3:], stride))].swapaxes(1, 2).copy(order="C")
        product = _convolution_plan(out.shape, x.shape, weights.shape, b_items, 1, forward, backward, origin)
        start = number * x.shape[1] * math.prod(out.shape[2:])
        multiply(device, product, out.reshape(-1)[start:], weights, x, b, relu)


def product_kernels(multiply: Multiply) -> dict[str, Callable[..., None]]:
    """Return a backend's kernels for the three stages, by name."""
    return {run.__name__: functools.partial(run, multiply) for run in (matrix_product, convolve, convolve_transposed)}
