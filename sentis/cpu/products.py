"""The CPU kernel of matrix products and convolutions.

It is not BLAS: a convolution would need an unfolded copy of its image, and BLAS's own threads ignore `threads`.
"""

from typing import Any

import numpy as np
from llvmlite import binding
from numba import extending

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
# The columns that are left over at the end, if they are few, are summed this many at a time.
_NARROW = _COLUMNS // 4
_TWICE_LANES = 2 * LANES
_ROWS, _SMALLEST_BAND, _LARGEST_BAND = 6, 96, 384
_UNITS_A_THREAD = 4
_DEPTH = 1024
_PRODUCTS_AN_ELEMENT = 32

_FLOATS, _OFFSETS = "Array(float32, 1, 'C', readonly=True)", "int64[::1]"
_NO_BIAS = np.empty(0, np.float32)

_fma = lanewise(fma)
_at_least = lanewise(maximum)
_in_each_lane = lanewise(lambda value, lanes: value)


@extending.register_jitable(_nrt=False)  # type: ignore[untyped-decorator]
def _pack(panel: HostArray, b: HostArray, taps: HostArray, pieces: HostArray, step: int) -> None:
    """Put what a tile's columns read side by side, a row for each tap. A piece is a place in b, a column and a length.

    Masked moves are slow, so each piece is a whole vector, and the next overwrites its surplus.
    """
    zero, two_zeros = splat(0.0, LANES), splat(0.0, _TWICE_LANES)
    for term in range(len(taps)):
        for piece in range(len(pieces)):
            source, target = pieces[piece, 0] + taps[term], term * _COLUMNS + pieces[piece, 1]
            if step == 1:
                write(panel, target, LANES, read(b, source, len(b) - source, zero))
            elif step == 2:
                write(panel, target, LANES, even_lanes(read(b, source, len(b) - source, two_zeros)))
            else:
                for at in range(pieces[piece, 2]):
                    panel[np.uint64(target + at)] = b[np.uint64(source + step * at)]


@extending.register_jitable(_nrt=False)  # type: ignore[untyped-decorator]
def _sum_rows(
    out: HostArray,
    a: HostArray,
    panel: HostArray,
    bias: HostArray,
    rows: int,
    columns: int,
    depth: int,
    count: int,
    terms: int,
    resumes: bool,
    least: float,
    zero: Any,
) -> None:
    """Sum `terms` for `count` columns, which fit in a vector like `zero`. The arrays start where the band does."""
    last = rows - 1
    for r0 in range(0, rows, _ROWS):
        # Past the last row, that row is computed again.
        r1, r2, r3, r4, r5 = (
            min(r0 + 1, last),
            min(r0 + 2, last),
            min(r0 + 3, last),
            min(r0 + 4, last),
            min(r0 + 5, last),
        )
        for row in range(r0, r5 + 1):
            for column in range(0, count, LANES):
                prefetch(out, row * columns + column)
        s0 = s1 = s2 = s3 = s4 = s5 = zero
        if resumes:
            s0, s1 = read(out, r0 * columns, count, zero), read(out, r1 * columns, count, zero)
            s2, s3 = read(out, r2 * columns, count, zero), read(out, r3 * columns, count, zero)
            s4, s5 = read(out, r4 * columns, count, zero), read(out, r5 * columns, count, zero)
        elif len(bias):
            s0, s1, s2 = _in_each_lane(bias[r0], zero), _in_each_lane(bias[r1], zero), _in_each_lane(bias[r2], zero)
            s3, s4, s5 = _in_each_lane(bias[r3], zero), _in_each_lane(bias[r4], zero), _in_each_lane(bias[r5], zero)
        for term in range(terms):
            prefetch(a, (r0 + _ROWS + term % 8) * depth + term)  # the next rows: a model's weights are in no cache
            values = read(panel, term * _COLUMNS, _COLUMNS, zero)
            s0 = _fma(a[np.uint64(term + r0 * depth)], values, s0)
            s1 = _fma(a[np.uint64(term + r1 * depth)], values, s1)
            s2 = _fma(a[np.uint64(term + r2 * depth)], values, s2)
            s3 = _fma(a[np.uint64(term + r3 * depth)], values, s3)
            s4 = _fma(a[np.uint64(term + r4 * depth)], values, s4)
            s5 = _fma(a[np.uint64(term + r5 * depth)], values, s5)
        write(out, r0 * columns, count, _at_least(s0, least))
        write(out, r1 * columns, count, _at_least(s1, least))
        write(out, r2 * columns, count, _at_least(s2, least))
        write(out, r3 * columns, count, _at_least(s3, least))
        write(out, r4 * columns, count, _at_least(s4, least))
        write(out, r5 * columns, count, _at_least(s5, least))


@shared_kernel(
    f"float32[::1], {_FLOATS}, {_FLOATS}, {_FLOATS}, int64[:, ::1], {_OFFSETS}, {_OFFSETS}, "
    "int64, int64, int64, int64, int64, boolean"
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
    band: int,
    tiles: int,
    relu: bool,
) -> None:
    """Compute units of a `Product`: each is a band of rows by a tile of columns."""
    depth, columns, bands = len(taps), len(lines) * width, (rows + band - 1) // band
    spare, pieces = np.zeros(min(depth, _DEPTH) * _COLUMNS + 2 * LANES, np.float32), np.empty((_COLUMNS, 3), np.int64)
    panel = spare[-np.int64(spare.ctypes.data) % 64 // 4 :]
    for unit in range(start, stop):
        plane, top, left = unit // tiles // bands, unit // tiles % bands * band, unit % tiles * _COLUMNS
        count, height = min(_COLUMNS, columns - left), min(band, rows - top)
        column = used = 0
        while column < count:
            line, within = divmod(left + column, width)
            length = min(count - column, width - within, LANES)
            pieces[used, 0], pieces[used, 1] = starts[plane, 1] + lines[line] + within * step, column
            pieces[used, 2] = length
            column, used = column + length, used + 1
        corner, shifts = starts[plane, 3] + top * columns + left, bias[starts[plane, 2] + top :]
        for first in range(0, max(depth, 1), _DEPTH):
            terms = min(_DEPTH, depth - first)
            _pack(panel, b, taps[first : first + terms], pieces[:used], step)
            weights, resumes = a[starts[plane, 0] + top * depth + first :], first > 0
            least = 0.0 if relu and first + terms == depth else -np.inf
            if count > 2 * _NARROW:
                wide = splat(0.0, _COLUMNS)
                _sum_rows(
                    out[corner:], weights, panel, shifts, height, columns, depth, count, terms, resumes, least, wide
                )
                continue
            for at in range(0, count, _NARROW):
                sums, few, narrow = out[corner + at :], min(_NARROW, count - at), splat(0.0, _NARROW)
                _sum_rows(sums, weights, panel[at:], shifts, height, columns, depth, few, terms, resumes, least, narrow)


def _band(rows: int, units: int, threads: int) -> int:
    """Choose even bands of rows: few, since each packs its tiles again, but enough for all threads to have work."""
    wanted = ceil_div(threads * _UNITS_A_THREAD, units) if threads > 1 else 1
    bands = max(ceil_div(rows, _LARGEST_BAND), min(wanted, rows // _SMALLEST_BAND))
    return ceil_div(rows, bands * _ROWS) * _ROWS


def _run(
    device: Device, product: Product, out: HostArray, a: HostArray, b: HostArray, bias: HostArray | None, relu: bool
) -> None:
    tiles = ceil_div(product.columns, _COLUMNS)
    band = _band(product.rows, len(product.starts) * tiles, device.threads)
    units = len(product.starts) * ceil_div(product.rows, band) * tiles
    arrays = (array.reshape(-1) for array in (out, a, b, _NO_BIAS if bias is None else bias))
    layout = product.starts, product.taps, product.lines, product.width, product.step, product.rows, band, tiles
    work = len(product.starts) * product.rows * product.columns * (1 + len(product.taps) // _PRODUCTS_AN_ELEMENT)
    _multiply(device.threads, units, work, *arrays, *layout, relu)


KERNELS = product_kernels(_run)
