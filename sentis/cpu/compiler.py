"""From generated source to a compiled function, through files that numba can cache."""

import functools
import importlib.util
import sys
from typing import Any

from gtpipe.sentis.cache import cached_path, write_atomically
from gtpipe.sentis.cpu.threads import SharedKernel


@functools.cache
def compile_source(source: str) -> SharedKernel:
    """Write generated source to the cache, import it, and return its function `kernel`."""
    path = cached_path(source, ".py")
    if not path.exists() or path.read_bytes() != source.encode():
        write_atomically(path, source.encode())
    spec: Any = importlib.util.spec_from_file_location(path.stem, path)
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[path.stem] = module
    return SharedKernel(module.kernel, "int64, int64[::1]")
