"""Packing a tensor, or sealing many, in one call that never takes the GIL. Each gives None where it cannot."""

from collections.abc import Sequence

import numpy as np
from numba import extending  # a submodule by name would deadlock with another thread's import of numba

from gtpipe._jit import kernel
from gtpipe.perception.codecs import filters, native
from gtpipe.perception.codecs.bands import EFFORT, TABLE_ENTRY, Packing
from gtpipe.perception.codecs.filters import Filter
from gtpipe.perception.codecs.native import ENCODE, FREE_ENCODER, NEW_ENCODER, SET, XXH3, call
from gtpipe.perception.model.element_type import Array

_ENTRY_SIZE = TABLE_ENTRY.itemsize
# By zstd's numbers for them.
_SETTINGS = np.array(
    [(101, EFFORT.window_log), (102, EFFORT.hash_log), (105, EFFORT.min_match), (107, EFFORT.strategy)]
)

_subtract_bytes, _subtract_words = (
    extending.register_jitable(each.__wrapped__)  # type: ignore[attr-defined]
    for each in (filters.subtract_bytes, filters.subtract_words)
)


def pack(data: Array, packings: Sequence[Packing], samples: Sequence[int]) -> tuple[Array, Packing] | None:
    """With the packing that does best on the bands that start at `samples`. They differ only in their filter."""
    if (functions := native.addresses()) is None:
        return None
    choices, starts = np.array([each.filter for each in packings], np.int64), np.array(samples, np.int64)
    best, stored = _pack(functions, _SETTINGS, data, choices, starts, *packings[0][1:])
    return (stored, packings[best]) if len(stored) else None


def seal(stored: Array, bounds: Array, bands: int) -> list[int] | None:
    """Fill in the tables' checksums of the cells between `bounds`. Returns each cell's own."""
    if (functions := native.addresses()) is None:
        return None
    checksums: list[int] = _seal(functions, stored, bounds, bands).tolist()
    return checksums


@extending.register_jitable  # type: ignore[untyped-decorator]
def _compress(functions: Array, zstd: int, band: Array, which: int, row_size: int, filtered: Array, out: Array) -> int:
    """The band's length in `out`; negative if zstd fails."""
    if which == Filter.NONE.value:
        return int(call(functions[ENCODE], (zstd, out, len(out), band, len(band))))
    rows, target = band.reshape(-1, row_size), filtered[: len(band)].reshape(-1, row_size)
    if which in (Filter.UP.value, Filter.GREEN_UP.value):
        _subtract_bytes(rows, target, len(rows), which == Filter.GREEN_UP.value)
    else:
        _subtract_words(rows.view(np.uint32), target, len(rows), which == Filter.WORD_SLOPE.value)
    return int(call(functions[ENCODE], (zstd, out, len(out), target, len(band))))


@extending.register_jitable  # type: ignore[untyped-decorator]
def _put(out: Array, start: int, size: int, value: int) -> None:
    for at in range(size):
        out[start + at] = value >> 8 * at & 255


@kernel(
    "Tuple((int64, uint8[::1]))(int64[::1], int64[:, ::1], Array(uint8, 1, 'C', readonly=True), "
    "int64[::1], int64[::1], int64, int64)"
)
def _pack(
    functions: Array, settings: Array, data: Array, choices: Array, samples: Array, row_size: int, band_size: int
) -> tuple[int, Array]:
    count = -(-len(data) // band_size)
    out, filtered = np.empty(len(data) + len(data) // 128 + 128 * count, np.uint8), np.empty(band_size, np.uint8)
    zstd = call(functions[NEW_ENCODER], (0,))
    if not zstd:
        return 0, out[:0].copy()
    for setting in settings:
        call(functions[SET], (zstd, setting[0], setting[1]))
    sizes = np.zeros(len(choices), np.int64)
    for at in range(len(choices) if len(choices) > 1 else 0):
        for start in samples:
            sizes[at] += _compress(functions, zstd, data[start:][:band_size], choices[at], row_size, filtered, out)
    best, end = int(sizes.argmin()), count * _ENTRY_SIZE
    for at in range(count):
        band = data[at * band_size :][:band_size]
        length = _compress(functions, zstd, band, choices[best], row_size, filtered, out[end:])
        if length < 0:
            end = 0
            break
        _put(out, at * _ENTRY_SIZE, 4, length)
        _put(out, at * _ENTRY_SIZE + 4, 8, call(functions[XXH3], (out[end:], length)))
        end += length
    call(functions[FREE_ENCODER], (zstd,))
    return best, out[:end].copy()


@kernel("uint64[::1](int64[::1], uint8[::1], int64[::1], int64)")
def _seal(functions: Array, stored: Array, bounds: Array, bands: int) -> Array:
    checksums = np.empty(len(bounds) - 1, np.int64)
    for row in range(len(checksums)):
        cell, end = stored[bounds[row] : bounds[row + 1]], bands * _ENTRY_SIZE
        for at in range(bands):
            length = cell[at * _ENTRY_SIZE :][:4].view(np.uint32)[0]
            _put(cell, at * _ENTRY_SIZE + 4, 8, call(functions[XXH3], (cell[end:], length)))
            end += length
        checksums[row] = call(functions[XXH3], (cell, len(cell)))
    return checksums.view(np.uint64)
