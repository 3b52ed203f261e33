"""Compiling with numba into gtpipe's own kernel cache. Importing this module does not load numba."""

import atexit
import contextlib
import functools
import importlib.util
import os
import shutil
import tempfile
import threading
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, cast

import platformdirs
import xxhash

# numba notices a change in a kernel's own file, but not in what that file imports. So a kernel may use the constants
# and functions of its own module and of these packages only: any change in them starts a new cache.
HASHED_PACKAGES = "gtpipe.sentis", "gtpipe.perception.codecs"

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


@functools.cache
def cache_dir() -> Path:
    """Return the folder of compiled kernels, or a temporary one if the user's cannot be written."""
    folder = Path(os.environ.get("GTPIPE_CACHE_DIR") or platformdirs.user_cache_dir("gtpipe"))
    try:
        folder.mkdir(parents=True, exist_ok=True)
        tempfile.TemporaryFile(dir=folder).close()
    except OSError:
        folder = Path(tempfile.mkdtemp(prefix="gtpipe-"))
        atexit.register(shutil.rmtree, folder, ignore_errors=True)
    return folder


@functools.cache
def _numba_cache() -> str:
    """Name the subfolder for numba's files, after a hash of the source of `HASHED_PACKAGES`."""
    digest = xxhash.xxh3_64()
    for package in HASHED_PACKAGES:
        spec = importlib.util.find_spec(package)
        assert spec and spec.origin
        for file in sorted(Path(spec.origin).parent.rglob("*.py")):
            digest.update(file.read_bytes())
    return f"numba-{digest.hexdigest()}"


def compile_kernel(function: Callable[..., Any], signature: str) -> Callable[..., Any]:
    """Compile `function`, or load it from the cache. It runs without the GIL.

    One signature a function keeps concurrent first runs safe: numba numbers a function's cache files, so
    two processes that compiled different signatures at once could each claim the same number.
    """
    import numba

    from gtpipe._jit_cache import QuickCache

    if numba.config.DISABLE_JIT:
        return function
    with _compiling, contextlib.ExitStack() as announced:

        def on_miss() -> None:
            announce(1)
            announced.callback(announce, -1)

        users_setting, numba.config.CACHE_DIR = numba.config.CACHE_DIR, str(cache_dir() / _numba_cache())
        try:
            compiled: Any = numba.njit(nogil=True, cache=True, error_model="numpy", no_cfunc_wrapper=True)(function)
            compiled._cache = QuickCache(function, on_miss)
        finally:
            numba.config.CACHE_DIR = users_setting
        compiled.compile(signature)
        compiled.disable_compile()
    return cast("Callable[..., Any]", compiled)


def kernel(signature: str) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """Decorate a function to be compiled for `signature` when it is first called."""

    def decorate(function: Callable[..., Any]) -> Callable[..., Any]:
        compiled: list[Callable[..., Any]] = []

        @functools.wraps(function)
        def call(*arguments: Any) -> Any:
            if not compiled:
                with _compiling:
                    if not compiled:
                        compiled.append(compile_kernel(function, signature))
            return compiled[0](*arguments)

        return call

    return decorate
