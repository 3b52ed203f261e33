"""Loading CuPy, which happens only when the GPU is asked for, and compiling and launching CUDA source."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

from gtpipe import _kernel_cache
from gtpipe._integers import ceil_div
from gtpipe.errors import BackendError
from gtpipe.sentis.gpu.printer import BLOCK, COMPILE_OPTIONS


@functools.cache
def cupy() -> Any:
    """Import CuPy, and check that it can run a kernel here. Raises BackendError if not."""
    remedy = "or choose the CPU backend (`backend='cpu'`)"
    try:
        with warnings.catch_warnings(action="ignore"):
            import cupy as module
    except ImportError as error:
        raise BackendError(
            f"The GPU backend needs CuPy, which cannot be imported ({_first_line(error)}). "
            f"Install gtpipe's extra 'gpu', or 'gpu-cu12' for a CUDA 12 driver or a GPU before Turing, {remedy}."
        ) from None
    try:
        module.RawKernel('extern "C" __global__ void kernel() {}', "kernel")((1,), (1,), ())
    except Exception as error:  # CuPy has no common base for driver, library and compiler errors
        raise BackendError(
            f"No NVIDIA GPU is usable here ({_first_line(error)}). Check the driver with nvidia-smi. "
            f"For a CUDA 12 driver or a GPU before Turing, install the extra 'gpu-cu12' in place of 'gpu', {remedy}."
        ) from None
    return module


def _first_line(error: Exception) -> str:
    return (str(error).strip() or type(error).__name__).splitlines()[0]


@functools.cache
def _loaded(source: str, device: int) -> Any:
    """Compile `source` with NVRTC, or load it from the cache.

    CuPy's RawKernel is not used: it flushes denormals to zero, and so gives other results than the CPU.
    """
    cuda = cupy().cuda
    setting = cuda.Device(device).compute_capability, cuda.nvrtc.getVersion(), COMPILE_OPTIONS
    key = f"{setting}{source}"
    if (binary := _kernel_cache.load(key)) is None:
        binary = cuda.compiler.compile_using_nvrtc(source, COMPILE_OPTIONS)[0]
        _kernel_cache.save(key, binary)
    module = cuda.Module()
    module.load(binary)
    return module.get_function("kernel")


def _compiled(source: str) -> Any:
    return _loaded(source, cupy().cuda.runtime.getDevice())


def launch(source: str, threads: int, arguments: Sequence[Any], block: int = BLOCK) -> None:
    """Run the function `kernel` of `source` on at least that many threads.

    A Python int arrives as a long long, and a Python float as a double.
    """
    if threads:
        _compiled(source)((ceil_div(threads, block),), (block,), tuple(arguments))


@functools.cache
def configured(source: str, **macros: object) -> str:
    """Return `source` with some macros defined."""
    values = {name: int(value) if isinstance(value, bool) else value for name, value in macros.items()}
    return "".join(f"#define {name} {value}\n" for name, value in values.items()) + source


def power_of_two(least: int) -> int:
    """Return the smallest power of two that is at least that large."""
    return 1 << max(least - 1, 0).bit_length()


def item_step(operand: Any, size: int) -> int:
    """Return how far apart the items of an operand lie: `size`, or 0 if all items share one."""
    return size if len(operand) > 1 else 0


def for_each_item(operand: Any, batch: Any) -> Any:
    """Repeat an operand that all items share, so that each has its own entry."""
    return operand if len(operand) == len(batch) else operand.repeat(len(batch), 0)
