"""Reading, checking and decoding many cells in one call that never takes the GIL.

Each function returns the rows that it did not manage. The caller reads those itself, and so learns what is wrong.
"""

import inspect
import os
from collections.abc import Sequence
from typing import Any

import numpy as np
from numba import extending  # a submodule by name would deadlock with another thread's import of numba

from gtpipe._jit import kernel
from gtpipe.perception.codecs import native
from gtpipe.perception.codecs.bands import BOTTOM, CHECKSUM, FILE_SIZE, FILTER, LENGTH, OFFSET, TABLE_ENTRY, TOP
from gtpipe.perception.codecs.filters import add_bytes, add_words, undo_filter
from gtpipe.perception.codecs.native import CLOSE, DECODE, FREE_DECODER, NEW_DECODER, OPEN, PREAD, SEEK, XXH3, call
from gtpipe.perception.model.element_type import Array

_FLAGS, _SEEK_END = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0), os.SEEK_END
_ENTRY_SIZE = TABLE_ENTRY.itemsize

# Kernels may call the filters.
extending.register_jitable(undo_filter)
extending.overload(add_bytes, strict=False)(lambda *arguments: inspect.unwrap(add_bytes))
extending.overload(add_words, strict=False)(lambda *arguments: inspect.unwrap(add_words))


def read(paths: Sequence[bytes], table: Array, starts: Array, out: Array, threads: int) -> Sequence[int]:
    """Put the stored bytes of the table's cells at these places of `out`. A path is empty if it is not on a disk."""
    return _rows_left(_read, paths, table, starts, out, threads)


def unpack(
    paths: Sequence[bytes], table: Array, stored: Array, row_size: int, band_size: int, out: Array
) -> Sequence[int]:
    """Decode the table's cells into the rows of `out`. `stored` has room for the longest."""
    rows = out.reshape(len(out), -1).view(np.uint8)
    return _rows_left(_unpack, paths, table, stored, row_size, band_size, out.shape[1], rows)


def _rows_left(function: Any, paths: Sequence[bytes], *arguments: Any) -> Sequence[int]:
    functions, longest = native.addresses(), max(map(len, paths), default=0)
    if functions is None or not longest:
        return range(len(paths))
    names = np.array(paths, f"S{longest + 1}").view(np.uint8).reshape(len(paths), -1)  # each ends in 0
    done = np.zeros(len(paths), bool)
    function(functions, names, done, *arguments)
    left: list[int] = np.flatnonzero(~done).tolist()
    return left


@extending.register_jitable  # type: ignore[untyped-decorator]
def _fetch(functions: Array, name: Array, cell: Array, out: Array) -> bool:
    """Read a cell. Says whether its file has the right size, and the cell was whole and matches its checksum."""
    descriptor, length = np.int32(call(functions[OPEN], (name, _FLAGS))), cell[LENGTH]
    if descriptor < 0:
        return False
    is_whole = (
        call(functions[SEEK], (descriptor, 0, _SEEK_END)) == cell[FILE_SIZE]
        and call(functions[PREAD], (descriptor, out, length, cell[OFFSET])) == length
    )
    call(functions[CLOSE], (descriptor,))
    return bool(is_whole and call(functions[XXH3], (out, length)) == cell[CHECKSUM])


_COMMON = "int64[::1], uint8[:, ::1], boolean[::1], int64[:, ::1]"


@native.threaded
def _read_share(
    first: int, step: int, functions: Array, names: Array, done: Array, table: Array, starts: Array, out: Array
) -> None:
    for row in range(first, len(table), step):
        done[row] = _fetch(functions, names[row], table[row], out[starts[row] :])


@kernel(f"void({_COMMON}, int64[::1], uint8[::1], int64)")
def _read(functions: Array, names: Array, done: Array, table: Array, starts: Array, out: Array, threads: int) -> None:
    _read_share(functions, threads, (functions, names, done, table, starts, out))


@kernel(f"void({_COMMON}, uint8[::1], int64, int64, int64, uint8[:, ::1])")
def _unpack(
    functions: Array,
    names: Array,
    done: Array,
    table: Array,
    stored: Array,
    row_size: int,
    band_size: int,
    height: int,
    out: Array,
) -> None:
    """Decode band by band, so that each is unfiltered while it is in the core's cache."""
    size, zstd = out.shape[1], call(functions[NEW_DECODER], (0,))
    count = (size + band_size - 1) // band_size
    for row in range(len(table) if zstd else 0):
        cell, end = table[row], count * _ENTRY_SIZE
        is_sound, which = _fetch(functions, names[row], cell, stored), cell[FILTER]
        for at in range(count):
            start, end = end, end + stored[at * _ENTRY_SIZE :][:4].view(np.uint32)[0]
            is_sound = is_sound and end <= cell[LENGTH]
            first, band = at * band_size, out[row, at * band_size :][:band_size]
            if is_sound and first + band_size > size // height * cell[TOP] and first < size // height * cell[BOTTOM]:
                is_sound = call(functions[DECODE], (zstd, band, len(band), stored[start:], end - start)) == len(band)
                undo_filter(which, band, row_size, band_size)
        done[row] = is_sound and end == cell[LENGTH]
    call(functions[FREE_DECODER], (zstd,))
