"""Packing a tensor in one call that never takes the GIL."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import extending  # a submodule by name would deadlock with another thread's import of numba

from gtpipe._jit import kernel
from gtpipe.perception.codecs import filters, native
from gtpipe.perception.codecs.filters import Filter
from gtpipe.perception.codecs.native import ENCODE, FREE_ENCODER, NEW_ENCODER, SET, XXH3, call
from gtpipe.perception.model.element_type import Array

ENTRY_SIZE = 4 + 8
"""The bytes of a band's length and checksum in a cell's table."""

_subtract_bytes, _subtract_words = (
    extending.register_jitable(each.__wrapped__)  # type: ignore[attr-defined]
    for each in (filters.subtract_bytes, filters.subtract_words)
)


def pack(
    data: Array, effort: Any, choices: Sequence[int], samples: Sequence[int], row_size: int, band_size: int
) -> tuple[int, Array]:
    """Pack with the filter among `choices` that does best on the bands that start at `samples`.

    Returns its place in `choices`, and the cell. The cell is empty where compiled code cannot do the work.
    """
    if (functions := native.addresses()) is None:
        return 0, data[:0]
    # By zstd's numbers for them.
    settings = [(101, effort.window_log), (102, effort.hash_log), (105, effort.min_match), (107, effort.strategy)]
    arrays = np.array(settings), data, np.array(choices, np.int64), np.array(samples, np.int64)
    packed: tuple[int, Array] = _pack(functions, *arrays, row_size, band_size)
    return packed


@extending.register_jitable  # type: ignore[untyped-decorator]
def _compress(functions: Array, zstd: int, band: Array, which: int, row_size: int, filtered: Array, out: Array) -> int:
    """Filter and compress a band into `out`. Returns its length there, which is negative if zstd fails."""
    if which == Filter.NONE.value:
        return int(call(functions[ENCODE], (zstd, out, len(out), band, len(band))))
    rows, target = band.reshape(-1, row_size), filtered[: len(band)].reshape(-1, row_size)
    if which in (Filter.UP.value, Filter.GREEN_UP.value):
        _subtract_bytes(rows, target, len(rows), which == Filter.GREEN_UP.value)
    else:
        _subtract_words(rows.view(np.uint32), target, len(rows), which == Filter.WORD_SLOPE.value)
    return int(call(functions[ENCODE], (zstd, out, len(out), target, len(band))))


@extending.register_jitable  # type: ignore[untyped-decorator]
def put_integer(out: Array, start: int, size: int, value: int) -> None:
    """Write `size` bytes, little-endian, at any alignment."""
    for at in range(size):
        out[start + at] = value >> 8 * at & 255


@kernel(
    "Tuple((int64, uint8[::1]))(int64[::1], int64[:, ::1], Array(uint8, 1, 'C', readonly=True), "
    "int64[::1], int64[::1], int64, int64)"
)
def _pack(
    functions: Array, settings: Array, data: Array, choices: Array, samples: Array, row_size: int, band_size: int
) -> tuple[int, Array]:
    count = (len(data) + band_size - 1) // band_size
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
    best, end = int(sizes.argmin()), count * ENTRY_SIZE
    for at in range(count):
        band = data[at * band_size :][:band_size]
        length = _compress(functions, zstd, band, choices[best], row_size, filtered, out[end:])
        if length < 0:
            end = 0
            break
        put_integer(out, at * ENTRY_SIZE, 4, length)
        put_integer(out, at * ENTRY_SIZE + 4, 8, call(functions[XXH3], (out[end:], length)))
        end += length
    call(functions[FREE_ENCODER], (zstd,))
    return best, out[:end].copy()
