"""Packing a tensor, or working out the checksums of many cells, in one call that never takes the GIL."""

import inspect
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import extending  # a submodule by name would deadlock with another thread's import of numba

from gtpipe._jit import kernel
from gtpipe.perception.codecs import native
from gtpipe.perception.codecs.filters import apply_filter, subtract_bytes, subtract_words
from gtpipe.perception.codecs.native import ENCODE, FREE_ENCODER, NEW_ENCODER, SET, XXH3, call
from gtpipe.perception.codecs.scratch import scratch
from gtpipe.perception.model.element_type import Array

# A band's length and checksum in a cell's table.
_ENTRY_SIZE = 4 + 8

# Kernels may call the filters.
extending.register_jitable(apply_filter)
extending.overload(subtract_bytes, strict=False)(lambda *arguments: inspect.unwrap(subtract_bytes))
extending.overload(subtract_words, strict=False)(lambda *arguments: inspect.unwrap(subtract_words))


def pack(
    data: Array, effort: Any, choices: Sequence[int], samples: Sequence[int], cut: tuple[int, int]
) -> tuple[int, Array]:
    """Pack with the filter among `choices` that does best on the bands that start at `samples`.

    `cut` has the sizes of a row and of a band. Returns the filter's place in `choices`, and the cell.
    The cell is empty where compiled code cannot do the work.
    """
    if (functions := native.addresses()) is None:
        return 0, data[:0]
    # By zstd's numbers for them.
    settings = [(101, effort.window_log), (102, effort.hash_log), (105, effort.min_match), (107, effort.strategy)]
    arrays = np.array(settings), data, np.array(choices, np.int64), np.array(samples, np.int64)
    out = scratch(len(data) + len(data) // 128 + 128 * (len(data) // cut[1] + 1))
    best, length = _pack(functions, *arrays, cut, out)
    return best, out[:length].copy()


@extending.register_jitable  # type: ignore[untyped-decorator]
def _compress(functions: Array, zstd: int, band: Array, which: int, row_size: int, out: Array) -> int:
    """Filter and compress a band into `out`. Returns its length there, which is negative if zstd fails."""
    filtered = apply_filter(which, band, row_size, len(band))
    return int(call(functions[ENCODE], (zstd, out, len(out), filtered, len(band))))


@extending.register_jitable  # type: ignore[untyped-decorator]
def _put_integer(out: Array, start: int, size: int, value: int) -> None:
    """Write `size` bytes, little-endian, at any alignment."""
    for at in range(size):
        out[start + at] = value >> 8 * at & 255


@kernel(
    "UniTuple(int64, 2)(int64[::1], int64[:, ::1], Array(uint8, 1, 'C', readonly=True), "
    "int64[::1], int64[::1], UniTuple(int64, 2), uint8[::1])"
)
def _pack(
    functions: Array, settings: Array, data: Array, choices: Array, samples: Array, cut: tuple[int, int], out: Array
) -> tuple[int, int]:
    """Return the best filter's place in `choices`, and the cell's length in `out`, which is 0 if zstd fails."""
    row_size, band_size = cut
    count = (len(data) + band_size - 1) // band_size
    zstd = call(functions[NEW_ENCODER], (0,))
    if not zstd:
        return 0, 0
    for setting in settings:
        call(functions[SET], (zstd, setting[0], setting[1]))
    sizes = np.zeros(len(choices), np.int64)
    for at in range(len(choices) if len(choices) > 1 else 0):
        for start in samples:
            sizes[at] += _compress(functions, zstd, data[start:][:band_size], choices[at], row_size, out)
    best, end = int(sizes.argmin()), count * _ENTRY_SIZE
    for at in range(count):
        band = data[at * band_size :][:band_size]
        length = _compress(functions, zstd, band, choices[best], row_size, out[end:])
        if length < 0:
            end = 0
            break
        _put_integer(out, at * _ENTRY_SIZE, 4, length)
        _put_integer(out, at * _ENTRY_SIZE + 4, 8, call(functions[XXH3], (out[end:], length)))
        end += length
    call(functions[FREE_ENCODER], (zstd,))
    return best, end


@kernel("uint64[::1](int64[::1], uint8[::1], int64[::1], int64)")
def add_checksums(functions: Array, stored: Array, bounds: Array, bands: int) -> Array:
    """Do what `bands.add_checksums` does. `functions` are `native.addresses()`."""
    checksums = np.empty(len(bounds) - 1, np.int64)
    for row in range(len(checksums)):
        cell, end = stored[bounds[row] : bounds[row + 1]], bands * _ENTRY_SIZE
        for at in range(bands):
            length = cell[at * _ENTRY_SIZE :][:4].view(np.uint32)[0]
            _put_integer(cell, at * _ENTRY_SIZE + 4, 8, call(functions[XXH3], (cell[end:], length)))
            end += length
        checksums[row] = call(functions[XXH3], (cell, len(cell)))
    return checksums.view(np.uint64)
