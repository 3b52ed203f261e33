"""Reading and checking many cells in one call that never takes the GIL. Only for Linux.

Handing the GIL from thread to thread twice for each cell takes longer than the GPU takes to decode it.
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
from numba.extending import intrinsic

from gtpipe._jit import kernel
from gtpipe.perception.element_type import Array

_FLAGS = os.O_RDONLY | getattr(os, "O_CLOEXEC", 0)


@functools.cache
def _functions() -> Array | None:
    """The addresses of open, pread, close and XXH3."""
    if sys.platform != "linux":
        return None
    system, hashes = ctypes.CDLL(None), ctypes.CDLL(importlib.import_module("xxhash._xxhash").__file__)
    if not hasattr(hashes, "XXH3_64bits"):
        return None
    functions = system.open, system.pread, system.close, hashes.XXH3_64bits
    return np.array([ctypes.cast(function, ctypes.c_void_p).value for function in functions], np.int64)


def read_checked(paths: Sequence[str], ranges: Array, out: Array) -> Array:
    """`ranges` has a uint64 row for each path: offset, length, checksum, and where in `out` the bytes go.

    Says which were read whole and match their checksum. The caller reads the others itself, to learn why not.
    """
    done = np.zeros(len(paths), bool)
    if (functions := _functions()) is not None:
        assert out.flags.carray and (ranges[:, 3] + ranges[:, 1] <= out.nbytes).all()
        names = np.array([os.fsencode(path) + b"\0." for path in paths])
        _read(functions, names.ctypes.data, names.itemsize, ranges.view(np.int64), out.ctypes.data, done)
    return done


@intrinsic  # type: ignore[untyped-decorator]
def _call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call a C function whose arguments and result each fit a register."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word, count = ir.IntType(64), len(arguments)
        function = builder.inttoptr(args[0], ir.FunctionType(word, [word] * count).as_pointer())
        return builder.call(function, [builder.extract_value(args[1], at) for at in range(count)])

    return types.int64(types.int64, types.UniTuple(types.int64, len(arguments))), build


@kernel("void(int64[::1], int64, int64, int64[:, ::1], int64, boolean[::1])")
def _read(functions: Array, names: int, name_size: int, ranges: Array, out: int, done: Array) -> None:
    open_file, pread, close, xxh3 = functions
    for cell in range(len(ranges)):
        offset, length, checksum, start = ranges[cell]
        descriptor = np.int64(np.int32(_call(open_file, (names + cell * name_size, np.int64(_FLAGS)))))
        if descriptor >= 0:
            is_whole = _call(pread, (descriptor, out + start, length, offset)) == length
            _call(close, (descriptor,))
            done[cell] = is_whole and _call(xxh3, (out + start, length)) == checksum
