"""Reaching CuPy, which is loaded only when the GPU is asked for."""

import functools
import warnings
from collections.abc import Sequence
from typing import Any

from gtpipe._integers import ceil_div
from gtpipe.errors import BackendError
from gtpipe.sentis.cache import cached_path, write_whole
from gtpipe.sentis.gpu.printer import BLOCK, COMPILE_OPTIONS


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
def _loaded(source: str, device: int) -> Any:
    """Not through RawKernel, which flushes tiny floats to zero and so gives other results than the CPU."""
    cuda = cupy().cuda
    setting = cuda.Device(device).compute_capability, cuda.nvrtc.getVersion(), COMPILE_OPTIONS
    path = cached_path(f"{setting}{source}", ".cubin")
    if not path.exists() or not path.stat().st_size:
        write_whole(path, cuda.compiler.compile_using_nvrtc(source, COMPILE_OPTIONS)[0])
    module = cuda.Module()
    module.load(path.read_bytes())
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
    """`source` with some macros defined."""
    values = {name: int(value) if isinstance(value, bool) else value for name, value in macros.items()}
    return "".join(f"#define {name} {value}\n" for name, value in values.items()) + source


def power_of_two(least: int) -> int:
    """The smallest that is at least that large."""
    return 1 << max(least - 1, 0).bit_length()


def for_each_item(operand: Any, batch: Any) -> Any:
    """An operand that all items may share, with an entry of its own for each."""
    return operand if len(operand) == len(batch) else operand.repeat(len(batch), 0)
