"""The CPU kernel of matrix products and convolutions.

It is not BLAS: a convolution would need an unfolded copy of its image, and BLAS's own threads ignore `threads`.
"""

import numpy as np
from llvmlite import binding

from gtpipe._integers import ceil_div
from gtpipe.sentis.cpu.lanes import LANES, even_lanes, lanewise, prefetch, read, splat, write
from gtpipe.sentis.cpu.threads import shared_kernel
from gtpipe.sentis.device import Device
from gtpipe.sentis.graph.expr import maximum
from gtpipe.sentis.graph.functions import fma
from gtpipe.sentis.products import Product, product_kernels
from gtpipe.sentis.storage import HostArray

# Six rows of this many columns fill three quarters of the vector registers.
_COLUMNS = 64 if binding.get_host_cpu_features().get("avx512f") else 16
_TWICE_COLUMNS = 2 * _COLUMNS
_BAND = 384
_DEPTH = 1024
_PRODUCTS_AN_ELEMENT = 32

_FLOATS, _OFFSETS = "Array(float32, 1, 'C', readonly=True)", "int64[::1]"
_NO_BIAS = np.empty(0, np.float32)

_fma = lanewise(fma)
_at_least = lanewise(maximum)


@shared_kernel(
    f"float32[::1], {_FLOATS}, {_FLOATS}, {_FLOATS}, int64[:, ::1], {_OFFSETS}, {_OFFSETS}, "
    "int64, int64, int64, int64, boolean"
)
def _multiply(
    start: int,
    stop: int,
    out: HostArray,
    a: HostArray,
    b: HostArray,
    bias: HostArray,
    starts: HostArray,
    taps: HostArray,
    lines: HostArray,
    width: int,
    step: int,
    rows: int,
    tiles: int,
    relu: bool,
) -> None:
    """Compute units of a `Product`: each is a band of rows by a tile of columns, summed six rows at a time."""
    depth, columns, bands = len(taps), len(lines) * width, (rows + _BAND - 1) // _BAND
    spare = np.zeros(min(depth, _DEPTH) * _COLUMNS + 16, np.float32)
    panel = spare[-np.int64(spare.ctypes.data) % 64 // 4 :]
    zero, two_zeros = splat(0.0, _COLUMNS), splat(0.0, _TWICE_COLUMNS)
    for unit in range(start, stop):
        plane, top, left = unit // tiles // bands, unit // tiles % bands * _BAND, unit % tiles * _COLUMNS
        count, bottom = min(_COLUMNS, columns - left), min(top + _BAND, rows) - 1
        for first in range(0, max(depth, 1), _DEPTH):
            terms = min(_DEPTH, depth - first)
            # What this tile's columns read, side by side, a piece of a line at a time.
            column = 0
            while column < count:
                line, within = divmod(left + column, width)
                piece, origin = min(count - column, width - within), starts[plane, 1] + lines[line] + within * step
                for term in range(terms):
                    source, target = origin + taps[first + term], term * _COLUMNS + column
                    if step == 1:
                        write(panel, target, piece, read(b, source, piece, zero))
                    elif step == 2:
                        write(panel, target, piece, even_lanes(read(b, source, 2 * piece - 1, two_zeros)))
                    else:
                        for at in range(piece):
                            panel[np.uint64(target + at)] = b[np.uint64(source + step * at)]
                column += piece
            corner, weights, shifts = starts[plane, 3] + left, starts[plane, 0] + first, starts[plane, 2]
            for r0 in range(top, bottom + 1, 6):
                # Past the last row, that row is computed again.
                r1, r2, r3 = min(r0 + 1, bottom), min(r0 + 2, bottom), min(r0 + 3, bottom)
                r4, r5 = min(r0 + 4, bottom), min(r0 + 5, bottom)
                for row in range(r0, r5 + 1):
                    for column in range(0, _COLUMNS, LANES):
                        prefetch(out, corner + row * columns + column)
                s0 = s1 = s2 = s3 = s4 = s5 = zero
                if first:
                    s0 = read(out, corner + r0 * columns, count, zero)
                    s1 = read(out, corner + r1 * columns, count, zero)
                    s2 = read(out, corner + r2 * columns, count, zero)
                    s3 = read(out, corner + r3 * columns, count, zero)
                    s4 = read(out, corner + r4 * columns, count, zero)
                    s5 = read(out, corner + r5 * columns, count, zero)
                elif len(bias):
                    s0, s1 = splat(bias[shifts + r0], _COLUMNS), splat(bias[shifts + r1], _COLUMNS)
                    s2, s3 = splat(bias[shifts + r2], _COLUMNS), splat(bias[shifts + r3], _COLUMNS)
                    s4, s5 = splat(bias[shifts + r4], _COLUMNS), splat(bias[shifts + r5], _COLUMNS)
                for term in range(terms):
                    values, at = read(panel, term * _COLUMNS, _COLUMNS, zero), weights + term
                    s0 = _fma(a[np.uint64(at + r0 * depth)], values, s0)
                    s1 = _fma(a[np.uint64(at + r1 * depth)], values, s1)
                    s2 = _fma(a[np.uint64(at + r2 * depth)], values, s2)
                    s3 = _fma(a[np.uint64(at + r3 * depth)], values, s3)
                    s4 = _fma(a[np.uint64(at + r4 * depth)], values, s4)
                    s5 = _fma(a[np.uint64(at + r5 * depth)], values, s5)
                least = 0.0 if relu and first + terms == depth else -np.inf
                write(out, corner + r0 * columns, count, _at_least(s0, least))
                write(out, corner + r1 * columns, count, _at_least(s1, least))
                write(out, corner + r2 * columns, count, _at_least(s2, least))
                write(out, corner + r3 * columns, count, _at_least(s3, least))
                write(out, corner + r4 * columns, count, _at_least(s4, least))
                write(out, corner + r5 * columns, count, _at_least(s5, least))


def _run(
    device: Device, product: Product, out: HostArray, a: HostArray, b: HostArray, bias: HostArray | None, relu: bool
) -> None:
    tiles = ceil_div(product.columns, _COLUMNS)
    units = len(product.starts) * ceil_div(product.rows, _BAND) * tiles
    arrays = (array.reshape(-1) for array in (out, a, b, _NO_BIAS if bias is None else bias))
    layout = product.starts, product.taps, product.lines, product.width, product.step, product.rows, tiles
    work = len(product.starts) * product.rows * product.columns * (1 + len(product.taps) // _PRODUCTS_AN_ELEMENT)
    _multiply(device.threads, units, work, *arrays, *layout, relu)


KERNELS = product_kernels(_run)
