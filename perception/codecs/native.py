"""The system's, xxHash's and zstd's C functions, for numba's kernels to call. Only for Linux.

Through Python, a cell takes a dozen calls that each hand the GIL to another thread, which leaves half of 16 cores idle.
"""

import ctypes
import functools
import importlib
import sys
from collections.abc import Callable
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.core import cgutils
from numba.extending import intrinsic, register_jitable

from gtpipe.perception.model.element_type import Array

_FUNCTIONS = {
    None: ("open", "lseek", "pread", "close", "pthread_create", "pthread_join"),
    "xxhash._xxhash": ("XXH3_64bits",),
    "imagecodecs._zstd": (
        *("ZSTD_createDCtx", "ZSTD_decompressDCtx", "ZSTD_freeDCtx"),
        *("ZSTD_createCCtx", "ZSTD_CCtx_setParameter", "ZSTD_compress2", "ZSTD_freeCCtx"),
    ),
}
# Their places in `addresses`.
OPEN, SEEK, PREAD, CLOSE, START_THREAD, JOIN_THREAD, XXH3 = range(7)
NEW_DECODER, DECODE, FREE_DECODER, NEW_ENCODER, SET, ENCODE, FREE_ENCODER = range(7, 14)


@functools.cache
def addresses() -> Array | None:
    if sys.platform != "linux":
        return None
    found = []
    for module, names in _FUNCTIONS.items():
        try:
            library = ctypes.CDLL(module and importlib.import_module(module).__file__)
        except (ImportError, OSError):  # these modules are private, and a release may rename them
            return None
        if not all(hasattr(library, name) for name in names):
            return None
        # Where xxHash has such a form, it uses the processor's widest vectors and is twice as fast.
        functions = (getattr(library, f"{name}_dispatch", None) or getattr(library, name) for name in names)
        found += [ctypes.cast(function, ctypes.c_void_p).value for function in functions]
    return np.array(found, np.int64)


@intrinsic  # type: ignore[untyped-decorator]
def call(typing_context: Any, address: Any, arguments: Any) -> Any:
    """Call a C function whose arguments and result each fit a register. An array stands for its address."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        word, words = ir.IntType(64), []
        for at, kind in enumerate(arguments):
            value = builder.extract_value(args[1], at)
            if isinstance(kind, types.Array):
                words.append(builder.ptrtoint(context.make_array(kind)(context, builder, value).data, word))
            else:
                words.append(context.cast(builder, value, kind, types.int64))
        return builder.call(builder.inttoptr(args[0], ir.FunctionType(word, [word] * len(words)).as_pointer()), words)

    return types.int64(types.int64, arguments), build


def threaded(work: Callable[..., None]) -> Any:
    """For kernels: `f(addresses(), count, arguments)` runs `work(number, count, *arguments)` on `count` threads.

    They are the system's own, since each task of a Python thread takes the GIL twice. What `work` raises is lost.
    """

    @intrinsic  # type: ignore[untyped-decorator]
    def entry_and_place(typing_context: Any, arguments: Any) -> Any:
        """The address of a C function that takes a row of `threads`, and that of the arguments."""

        def build(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            word, typed = ir.IntType(64), types.none(types.int64, types.int64, *arguments)
            compiled = context.compile_subroutine(builder, work, typed)
            stored = cgutils.alloca_once_value(builder, args[0])
            entry = ir.Function(builder.module, ir.FunctionType(word, [ir.ArrayType(word, 3).as_pointer()]), "thread")
            entry.linkage = "internal"
            inner = ir.IRBuilder(entry.append_basic_block())
            number, count, place = cgutils.unpack_tuple(inner, inner.load(entry.args[0]))
            values = cgutils.unpack_tuple(inner, inner.load(inner.inttoptr(place, stored.type)))
            context.call_internal_no_propagate(inner, compiled.fndesc, typed, [number, count, *values])
            inner.ret(word(0))
            return cgutils.pack_array(builder, [builder.ptrtoint(entry, word), builder.ptrtoint(stored, word)])

        return types.UniTuple(types.int64, 2)(arguments), build

    def run(functions: Array, count: int, arguments: Any) -> None:
        entry, place = entry_and_place(arguments)
        threads, handles = np.empty((count, 3), np.int64), np.zeros(count, np.int64)
        for number in range(count - 1, -1, -1):
            threads[number] = number, count, place
            # This thread does the first share, and any for which the system has no thread left.
            if not number or np.int32(call(functions[START_THREAD], (handles[number:], 0, entry, threads[number]))):
                handles[number] = 0
                call(entry, (threads[number],))
        for number in range(count):
            if handles[number]:
                # The result goes to `threads` so that numba does not free it while a thread may yet read it.
                call(functions[JOIN_THREAD], (handles[number], threads[number]))

    return register_jitable(run)
