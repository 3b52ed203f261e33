"""From generated source to a compiled function, through files that numba can cache."""

import functools
import importlib.util
import sys

from gtpipe.sentis.cache import cached_path, write_whole
from gtpipe.sentis.cpu.threads import SharedKernel


@functools.cache
def compile_source(source: str) -> SharedKernel:
    """The kernel that `source` defines."""
    path = cached_path(source, ".py")
    if not path.exists() or path.read_bytes() != source.encode():
        write_whole(path, source.encode())
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[path.stem] = module
    return SharedKernel(module.kernel, "int64, int64[::1]")
