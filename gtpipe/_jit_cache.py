"""Keeping numba's machine code in gtpipe's kernel cache.

numba's own cache runs whatever a file holds, needs a folder that it can write, and imports its whole compiler and SciPy
to load a kernel, which takes half a second. This one uses private parts of numba. If a release changes them, loading
and saving fail quietly, and kernels are compiled in every process.
"""

import contextlib
import pickle
import sys
from collections.abc import Callable
from typing import Any

import llvmlite
import numba
import numpy as np
import numpy.ma  # or a first call imports it, and a fork at that moment hangs
import xxhash
from numba.core import caching, compiler, runtime, serialize

from gtpipe import _kernel_cache

_VERSIONS = sys.implementation.cache_tag, numba.__version__, llvmlite.__version__, np.__version__


class FunctionCache(caching.NullCache):  # type: ignore[misc]
    """What a numba function asks for its machine code before it compiles, and gives the code to afterwards."""

    def __init__(self, function: Callable[..., Any], source_hash: str, on_miss: Callable[[], None]) -> None:
        """`on_miss` is called when the cache lacks the kernel, which numba then compiles."""
        self._function, self._source_hash, self._on_miss = function, source_hash, on_miss

    def load_overload(self, signature: str, context: Any) -> Any:
        with contextlib.suppress(Exception):
            if saved := _kernel_cache.load(self._key(signature, context)):
                runtime.rtsys.initialize(context)
                return compiler.CompileResult._rebuild(context, *pickle.loads(saved))
        self._on_miss()
        return None

    def save_overload(self, signature: str, result: Any) -> None:
        with contextlib.suppress(Exception):
            if not result.library.has_dynamic_globals:  # those are addresses in this process
                _kernel_cache.save(self._key(signature, result.target_context), serialize.dumps(result._reduce()))

    def _key(self, signature: str, context: Any) -> str:
        function, code = self._function, self._function.__code__
        closure = serialize.dumps([cell.cell_contents for cell in function.__closure__ or ()])
        name = function.__module__, function.__qualname__, code.co_firstlineno, signature
        content = self._source_hash, xxhash.xxh3_128_hexdigest(code.co_code + closure)
        return repr((name, content, _VERSIONS, context.codegen().magic_tuple(), numba.config.BOUNDSCHECK))
