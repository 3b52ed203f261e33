"""Compiling with numba into gtpipe's own kernel cache. Importing this module does not load numba."""

import contextlib
import functools
import importlib
import logging  # noqa: F401 (see the end of the file)
import os
import sys
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, TypeVar, cast

import xxhash

_Result = TypeVar("_Result")

# A kernel may use the constants and functions of its own module and of `hashed_packages` only: it is compiled again
# after any change in them.
_SENTIS, _CODECS = "gtpipe.sentis", "gtpipe.perception.codecs"
# The folder of Sentis that only calls ops, and that no kernel uses.
_NO_KERNELS = "models"
_OPTIONS = {"nogil": True, "error_model": "numpy", "no_cfunc_wrapper": True}
_IMPORTED_AT = time.time()

_compiling = threading.RLock()
_watchers: list[Callable[[int], None]] = []


@contextlib.contextmanager
def watching(watcher: Callable[[int], None]) -> Iterator[None]:
    """Within the block, call `watcher` with 1 when any thread starts to compile a kernel, and with -1 when it ends."""
    _watchers.append(watcher)
    try:
        yield
    finally:
        _watchers.remove(watcher)


def announce(change: int) -> None:
    """Tell the watchers by how many the kernels that are being compiled have changed, here or in a worker."""
    for watcher in list(_watchers):
        watcher(change)


def hashed_packages(module: str) -> tuple[str, ...]:
    """Name the packages that a module's kernels may use."""
    if module.startswith("gtpipe.perception."):
        return (_CODECS,)
    return (_SENTIS, _CODECS) if module.startswith("gtpipe.pipelines.") else (_SENTIS,)


@functools.cache
def _source_hash(name: str) -> str:
    """Hash the source of a module, or of all the modules of a package. A generated module is named after its source."""
    module = importlib.import_module(name)
    if hasattr(module, "__path__"):
        folder = Path(module.__path__[0])
        files = sorted(path for path in folder.rglob("*.py") if path.relative_to(folder).parts[0] != _NO_KERNELS)
    else:
        files = [Path(file)] if (file := getattr(module, "__file__", None)) else []
    digest = xxhash.xxh3_64()
    for path in files:
        digest.update(path.read_bytes())
        # After an upgrade under a running process, the file is not the code that runs: share no kernel of it.
        if _IMPORTED_AT < path.stat().st_mtime <= time.time():
            digest.update(repr(_IMPORTED_AT).encode())
    return digest.hexdigest()


def compile_kernel(function: Callable[..., Any], signature: str) -> Callable[..., Any]:
    """Compile `function`, or load it from the cache. It runs without the GIL."""
    with _compiling, contextlib.ExitStack() as at_the_end:
        import numba

        from gtpipe._jit_cache import FunctionCache

        # NUMBA_DISABLE_JIT is for the user's own functions. Most kernels cannot run as Python.
        at_the_end.callback(setattr, numba.config, "DISABLE_JIT", numba.config.DISABLE_JIT)
        numba.config.DISABLE_JIT = False

        def on_miss() -> None:
            announce(1)
            at_the_end.callback(announce, -1)

        compiled: Any = numba.njit(**_OPTIONS)(function)
        with contextlib.suppress(OSError):  # without its source, as in a zip file, a kernel is not cached
            sources = [_source_hash(name) for name in (function.__module__, *hashed_packages(function.__module__))]
            compiled._cache = FunctionCache(function, repr((sources, _OPTIONS)), on_miss)
        compiled.compile(signature)
        compiled.disable_compile()
    return cast("Callable[..., Any]", compiled)


def once(compile: Callable[[], _Result]) -> Callable[[], _Result]:
    """Return a function that calls `compile` the first time, and gives the same result from then on.

    Use it and no lock of your own around a compile: a forked child would inherit that lock while it is held.
    """
    results: list[_Result] = []

    def result() -> _Result:
        if not results:
            with _compiling:
                if not results:
                    results.append(compile())
        return results[0]

    return result


def kernel(signature: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function to be compiled for `signature` when it is first called."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        compiled = once(lambda: compile_kernel(function, signature))

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            return compiled()(*arguments)

        return call

    return decorate


def _before_fork() -> None:
    """Wait until no other thread compiles, or imports a module with kernels: the child would inherit its locks."""
    _compiling.acquire()
    for name in list(sys.modules):
        if name.startswith("gtpipe."):
            importlib.import_module(name)


# These run before the hook that `logging` registered earlier, which takes a lock that a compile needs.
if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_before_fork, after_in_parent=_compiling.release, after_in_child=_compiling.release)
