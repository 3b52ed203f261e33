"""Reading, checking and decoding many cells in one call that never takes the GIL. Only for Linux.

Handing the GIL from thread to thread at each of a cell's steps would keep half of 16 cores idle.
Each function returns the rows that it did not manage. The caller reads those itself, and so learns what is wrong.
"""

import ctypes
import functools
import importlib
import os
import sys
from collections.abc import Sequence
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic, register_jitable

from gtpipe._jit import kernel
from gtpipe.perception.element_type import Array
from gtpipe.perception.store import filters
from gtpipe.perception.store.bands import TABLE_ENTRY
from gtpipe.perception.store.cells import Home
from gtpipe.perception.store.filters import Filter
from gtpipe.perception.store.packed_cells import BOTTOM, CHECKSUM, FILE_SIZE, FILTER, LENGTH, OFFSET, TOP

_FLAGS, _SEEK_END = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0), os.SEEK_END
_ENTRY_SIZE = TABLE_ENTRY.itemsize
_FUNCTIONS = {
    None: ("open", "lseek", "pread", "close"),
    "xxhash._xxhash": ("XXH3_64bits",),
    "imagecodecs._zstd": ("ZSTD_createDCtx", "ZSTD_decompressDCtx", "ZSTD_freeDCtx"),
}
_OPEN, _SEEK, _PREAD, _CLOSE, _XXH3, _NEW_ZSTD, _ZSTD, _FREE_ZSTD = range(8)

_add_bytes, _add_words = (register_jitable(each.__wrapped__) for each in (filters.add_bytes, filters.add_words))  # type: ignore[attr-defined]


@functools.cache
def _addresses() -> Array | None:
    if sys.platform != "linux":
        return None
    found = []
    for module, names in _FUNCTIONS.items():
        library = ctypes.CDLL(module and importlib.import_module(module).__file__)
        if not all(hasattr(library, name) for name in names):
            return None
        found += [ctypes.cast(getattr(library, name), ctypes.c_void_p).value for name in names]
    return np.array(found, np.int64)


def names_of(homes: Sequence[Home]) -> Array:
    """Their paths as rows of bytes that each end in 0."""
    paths = [home.path for home in homes]
    width = max(map(len, paths), default=0) + 1
    return np.array(paths, f"S{width}").view(np.uint8).reshape(len(paths), width)


def read(names: Array, table: Array, starts: Array, out: Array) -> Sequence[int]:
    """Put the stored bytes of the cells of a `PackedCells.table` at these places of `out`."""
    return _left(_read, names, table, starts, out)


def unpack(names: Array, table: Array, stored: Array, row_size: int, band_size: int, out: Array) -> Sequence[int]:
    """Decode the cells into the rows of `out`. `stored` has room for the longest."""
    return _left(_unpack, names, table, stored, row_size, band_size, out.shape[1], out.reshape(len(out), -1).view("u1"))


def _left(function: Any, names: Array, *arguments: Any) -> Sequence[int]:
    if (functions := _addresses()) is None or names.shape[1] == 1:  # no file is on this machine
        return range(len(names))
    done = np.zeros(len(names), bool)
    function(functions, names, done, *arguments)
    return [row for row, is_done in enumerate(done.tolist()) if not is_done]


@intrinsic  # type: ignore[untyped-decorator]
def _call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call a C function whose arguments and result each fit a register."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word, count = ir.IntType(64), len(arguments)
        function = builder.inttoptr(args[0], ir.FunctionType(word, [word] * count).as_pointer())
        return builder.call(function, [builder.extract_value(args[1], at) for at in range(count)])

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), build


@register_jitable  # type: ignore[untyped-decorator]
def _fetch(functions: Array, name: Array, cell: Array, out: Array) -> bool:
    """Whether the cell's file has its size, and the cell was read whole and matches its checksum."""
    descriptor = np.int64(np.int32(_call(functions[_OPEN], (np.int64(name.ctypes.data), np.int64(_FLAGS)))))
    if descriptor < 0:
        return False
    address, length = np.int64(out.ctypes.data), cell[LENGTH]
    is_whole = (
        _call(functions[_SEEK], (descriptor, np.int64(0), np.int64(_SEEK_END))) == cell[FILE_SIZE]
        and _call(functions[_PREAD], (descriptor, address, length, cell[OFFSET])) == length
    )
    _call(functions[_CLOSE], (descriptor,))
    return bool(is_whole and _call(functions[_XXH3], (address, length)) == cell[CHECKSUM])


_COMMON = "int64[::1], uint8[:, ::1], boolean[::1], int64[:, ::1]"


@kernel(f"void({_COMMON}, int64[::1], uint8[::1])")
def _read(functions: Array, names: Array, done: Array, table: Array, starts: Array, out: Array) -> None:
    for row in range(len(table)):
        done[row] = _fetch(functions, names[row], table[row], out[starts[row] :])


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
    """Band by band, so that each is unfiltered while it is in the core's cache."""
    size, zstd = out.shape[1], _call(functions[_NEW_ZSTD], (np.int64(0),))
    count = -(-size // band_size)
    for row in range(len(table) if zstd else 0):
        cell, end = table[row], count * _ENTRY_SIZE
        is_sound, which = _fetch(functions, names[row], cell, stored), cell[FILTER]
        for at in range(count):
            start, end = end, end + stored[at * _ENTRY_SIZE :][:4].view(np.uint32)[0]
            is_sound = is_sound and end <= cell[LENGTH]
            first, band = at * band_size, out[row, at * band_size :][:band_size]
            if is_sound and first + band_size > size // height * cell[TOP] and first < size // height * cell[BOTTOM]:
                target, source = np.int64(band.ctypes.data), np.int64(stored.ctypes.data) + start
                is_sound = _call(functions[_ZSTD], (zstd, target, len(band), source, end - start)) == len(band)
                rows = band.reshape(-1, row_size)
                if which in (Filter.UP.value, Filter.GREEN_UP.value):
                    _add_bytes(rows, len(rows), which == Filter.GREEN_UP.value)
                elif which != Filter.NONE.value:
                    _add_words(rows, rows.view(np.uint32), len(rows), which == Filter.WORD_SLOPE.value)
        done[row] = is_sound and end == cell[LENGTH]
    _call(functions[_FREE_ZSTD], (zstd,))
