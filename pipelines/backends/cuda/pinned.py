"""Host memory from which the GPU can copy on its own."""

import contextlib
import mmap
import sys
import weakref
from typing import Any

import numpy as np

_HUGE_PAGE = 2 << 20
# Linux's number for it. Without it, a fork could move this process's pages from under the GPU.
_WIPE_ON_FORK = 18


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
