"""nvCOMP's batched zstd, through its C interface, which is several times faster than its Python one.

A call takes device arrays with an entry for each band, and is queued on CuPy's current stream.
"""

import ctypes
import functools
import importlib
import math
import warnings
from ctypes import c_size_t, c_void_p
from typing import Any

from gtpipe._integers import ceil_div
from gtpipe.errors import BackendError, GtpipeWarning

DeviceArray = Any

SCRATCH_RATIO = 3.1
"""Measured: decompressing needs this many times its output."""


class _Options(ctypes.Structure):
    """All zeros is the default."""

    _fields_ = (("reserved", ctypes.c_int * 16),)


@functools.cache
def library() -> ctypes.CDLL | None:
    try:
        loaded: ctypes.CDLL | None = importlib.import_module("nvidia.libnvcomp").load_library()
    except ImportError:
        loaded = None
    if loaded is None or not hasattr(loaded, "nvcompBatchedZstdDecompressGetTempSize"):
        message = "nvCOMP 6 is not installed, so the CPU packs and unpacks for the GPU. Install gtpipe's 'gpu' extra."
        warnings.warn(message, GtpipeWarning, stacklevel=1)
        return None
    return loaded


@functools.cache
def cupy() -> Any:
    return importlib.import_module("cupy")


def _call(name: str, *arguments: Any, on_stream: bool = True) -> None:
    def as_c(argument: Any) -> Any:
        if isinstance(argument, int):
            return c_size_t(argument)
        return c_void_p(argument.data.ptr) if isinstance(argument, cupy().ndarray) else argument

    stream = [c_void_p(cupy().cuda.get_current_stream().ptr)] * on_stream
    if status := getattr(library(), f"nvcompBatchedZstd{name}")(*map(as_c, arguments), *stream):
        raise BackendError(f"nvCOMP's {name} failed with status {status}. Choose the CPU backend (--backend cpu).")


@functools.lru_cache(256)
def scratch_size(direction: str, bands: int, band_size: int) -> int:
    """`direction` is "Compress" or "Decompress"."""
    size = c_size_t()
    _call(f"{direction}GetTempSize", bands, band_size, _Options(), ctypes.byref(size), bands * band_size)
    return size.value


def most_compressed_size(band_size: int) -> int:
    size = c_size_t()
    _call("CompressGetMaxOutputChunkSize", band_size, _Options(), ctypes.byref(size), on_stream=False)
    return size.value


def bands_at_once(count: int, band_size: int, room: int) -> tuple[int, int]:
    """How many of `count` bands to decompress in a call so that its scratch fits `room`, and that scratch."""
    calls = min(max(math.ceil(SCRATCH_RATIO * count * band_size / max(room, 1)), 1), count)
    step = ceil_div(count, calls)
    return step, scratch_size("Decompress", step, band_size)


def decompress(table: DeviceArray, step: int, scratch: DeviceArray, outcome: DeviceArray) -> None:
    """`table` has four rows: where bands are, their lengths, where to put them, and the room there.

    The bytes of `outcome` get each band's new length as an int64, and then each one's status as an int32, 0 for well.
    """
    count = table.shape[1]
    for at in range(0, count, step):
        sources, lengths, targets, rooms = (table.data.ptr + 8 * (row * count + at) for row in range(4))
        inputs = sources, lengths, rooms, outcome.data.ptr + 8 * at, min(step, count - at)
        statuses = outcome.data.ptr + 8 * count + 4 * at
        _call("DecompressAsync", *inputs, scratch, scratch.size, targets, _Options(), statuses)


def compress(table: DeviceArray, band_size: int) -> tuple[DeviceArray, DeviceArray]:
    """`table` is as for `decompress`, with no row for the room: each target must have `most_compressed_size`.

    Returns each band's new length, and its status.
    """
    (sources, lengths, targets), count = table, table.shape[1]
    new_lengths, statuses = cupy().empty(count, "i8"), cupy().empty(count, "i4")
    scratch = cupy().empty(scratch_size("Compress", count, band_size), "u1")
    inputs = sources, lengths, band_size, count
    _call("CompressAsync", *inputs, scratch, scratch.size, targets, new_lengths, _Options(), statuses)
    return new_lengths, statuses
