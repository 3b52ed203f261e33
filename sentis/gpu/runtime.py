"""Reaching CuPy, which is loaded only when the GPU is asked for."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

from gtpipe.errors import BackendError
from gtpipe.sentis.gpu.printer import COMPILE_OPTIONS

_BLOCK = 256


@functools.cache
def cupy() -> Any:
    """CuPy, once it has run a kernel here."""
    remedy = "or choose the CPU backend (--backend cpu)"
    try:
        with warnings.catch_warnings(action="ignore"):
            import cupy as module
    except ImportError as error:
        raise BackendError(
            f"The GPU backend needs CuPy, which cannot be imported ({_first_line(error)}). "
            f"Install gtpipe's 'gpu' extra, {remedy}."
        ) from None
    try:
        module.RawKernel('extern "C" __global__ void kernel() {}', "kernel")((1,), (1,), ())
    except Exception as error:  # CuPy has no common base for driver, library and compiler errors
        raise BackendError(
            f"No NVIDIA GPU is usable here ({_first_line(error)}). Check the driver with nvidia-smi, {remedy}."
        ) from None
    return module


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


@functools.cache
def _compiled(source: str) -> Any:
    return cupy().RawKernel(source, "kernel", options=COMPILE_OPTIONS)


def launch(source: str, threads: int, arguments: Sequence[Any]) -> None:
    """Run the function `kernel` of `source` on at least that many threads. CuPy caches it on disk."""
    if threads:
        _compiled(source)((-(-threads // _BLOCK),), (_BLOCK,), tuple(arguments))
