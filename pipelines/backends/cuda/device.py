"""The GPU as a pipeline uses it: Sentis's device, with pinned host memory, from which it copies on its own."""

import contextlib
import functools
import mmap
import sys
import weakref
from collections.abc import Sequence
from typing import Any

import numpy as np

from gtpipe.errors import ArgumentError
from gtpipe.perception.model.element_type import Array
from gtpipe.sentis.device import DeviceArray
from gtpipe.sentis.gpu.backend import GPUDevice

_HUGE_PAGE = 2 << 20
# Linux's number for it. Without it, a fork could move this process's pages from under the GPU.
_WIPE_ON_FORK = 18


class CUDADevice(GPUDevice):
    """One GPU: that of `index`, or else the calling thread's."""

    def __init__(self, index: int | None) -> None:
        super().__init__()
        self.cuda = self.arrays.cuda
        count = self.cuda.runtime.getDeviceCount()
        if index is not None and index >= count:
            raise ArgumentError(f"'device' is {index}, but the GPUs here are numbered 0 to {count - 1}.")
        self.index: int = self.cuda.runtime.getDevice() if index is None else index
        self.release()

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> DeviceArray:
        """Allocate an array. A MemoryError gets through, since the work may then be tried in smaller parts."""
        return self.arrays.empty(shape, dtype)

    def pinned(self, size: int) -> Array:
        """Allocate many pinned bytes."""
        return np.frombuffer(self._large_pool.malloc(max(size, 1)), np.uint8, size)

    def upload(self, array: Array) -> DeviceArray:
        """Copy an array for any stream to use.

        It waits without giving up the turn, since the caller may hold a lock that another stream would wait for.
        """
        staged = self.staging(array.shape, array.dtype)
        staged[...] = array
        return super().upload(staged)

    def release(self) -> None:
        """Start with empty pools of pinned memory."""
        # `staging` has its own, since a pool is locked while it pins, and small copies should not wait for large ones.
        allocator = functools.partial(pin, self.cuda)
        self._pinned = self.cuda.PinnedMemoryPool(allocator)
        self._large_pool = self.cuda.PinnedMemoryPool(allocator)


def pin(cuda: Any, size: int) -> Any:
    """Allocate pinned memory, as an allocator of CuPy's pinned pools does.

    CUDA's own takes 0.6 ms a megabyte, and stalls every other thread's CUDA calls meanwhile. Huge pages of our own
    are ready three times as soon, and only registering them, a sixth of that time, stalls anything.
    """
    if sys.platform == "linux" and size >= _HUGE_PAGE:
        with contextlib.suppress(OSError, cuda.runtime.CUDARuntimeError):
            return cuda.PinnedMemoryPointer(_Registered(cuda, size), 0)
    return cuda.PinnedMemoryPointer(cuda.PinnedMemory(size), 0)


class _Registered:
    """What CuPy needs of pinned memory: `ptr` and `size`."""

    def __init__(self, cuda: Any, size: int) -> None:
        assert sys.platform == "linux"
        mapping = mmap.mmap(-1, size + -size % _HUGE_PAGE, mmap.MAP_PRIVATE)
        mapping.madvise(mmap.MADV_HUGEPAGE)
        mapping.madvise(_WIPE_ON_FORK)
        pages = np.frombuffer(mapping, np.uint8)
        pages[:: mmap.PAGESIZE] = 0
        self.ptr, self.size = pages.ctypes.data, size
        cuda.runtime.hostRegister(self.ptr, len(pages), 0)
        weakref.finalize(self, _unregister, cuda, cuda.runtime.getDevice(), pages).atexit = False


def _unregister(cuda: Any, index: int, pages: Any) -> None:
    with cuda.Device(index):
        cuda.runtime.hostUnregister(pages.ctypes.data)
