"""From generated source to a compiled function, through files that numba can cache."""

import functools
import importlib.util
import inspect
import os
import sys
import threading
from collections.abc import Callable
from typing import Any

import xxhash

from gtpipe._jit import cache_dir, compile_kernel


@functools.cache
def _intrinsics_source() -> str:
    from gtpipe.sentis.cpu import intrinsics

    return inspect.getsource(intrinsics)


@functools.cache
def compile_source(source: str) -> Callable[..., Any]:
    """The `kernel(words)` that `source` defines."""
    # numba would not notice a change in what a cached kernel imports, so the name covers that too.
    name = "gtpipe_kernel_" + xxhash.xxh3_128_hexdigest((source + _intrinsics_source()).encode())
    path = cache_dir() / f"{name}.py"
    if not path.exists() or path.read_text("utf-8") != source:
        unfinished = path.with_suffix(f".{os.getpid()}.{threading.get_ident()}.tmp")
        unfinished.write_text(source, "utf-8")
        unfinished.replace(path)
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    sys.modules[name] = module
    return compile_kernel(module.kernel, "void(int64[::1])")


def compile_variant(function: Callable[..., Any], signature: str, *variant: str) -> Callable[..., Any]:
    """Compile one of the functions that a factory makes. Its name gives it cache files of its own."""
    function.__qualname__ = "_".join([function.__name__, *variant])
    return compile_kernel(function, signature)
