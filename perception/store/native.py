"""The system's, xxHash's and zstd's C functions, for numba's kernels to call. Only for Linux.

Through Python, a cell takes a dozen calls that each hand the GIL to another thread, which leaves half of 16 cores idle.
"""

import ctypes
import functools
import importlib
import sys
from typing import Any

import numpy as np
from llvmlite import ir
from numba import types
from numba.extending import intrinsic

from gtpipe.perception.element_type import Array

_FUNCTIONS = {
    None: ("open", "lseek", "pread", "close"),
    "xxhash._xxhash": ("XXH3_64bits",),
    "imagecodecs._zstd": (
        *("ZSTD_createDCtx", "ZSTD_decompressDCtx", "ZSTD_freeDCtx"),
        *("ZSTD_createCCtx", "ZSTD_CCtx_setParameter", "ZSTD_compress2", "ZSTD_freeCCtx"),
    ),
}
# Their places in `addresses`.
OPEN, SEEK, PREAD, CLOSE, XXH3, NEW_DECODER, DECODE, FREE_DECODER, NEW_ENCODER, SET, ENCODE, FREE_ENCODER = range(12)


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
