"""A pool of host memory. A fresh block costs a page fault for every 4 KiB, which takes as long as a kernel."""

import ctypes
import functools
import math
import weakref
from collections import deque
from collections.abc import Sequence
from typing import Any

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.sentis.storage import HostArray

_POOLED_FROM_BYTES = 1 << 17
_ALIGNMENT = 64
_SIZES_KEPT = 24
_NO_BYTES = ctypes.c_char * 0


def address_of(array: HostArray) -> int:
    """Return `array.ctypes.data` of a contiguous array, in a third of the time."""
    try:
        return ctypes.addressof(_NO_BYTES.from_buffer(array))  # type: ignore[arg-type]
    except TypeError:  # it is read-only
        return array.ctypes.data


class MemoryPool:
    """Hands out arrays, and takes their memory back when the last view of one is gone."""

    def __init__(self) -> None:
        # Deques, not a lock: the garbage collector may return a block at any point of any thread.
        # Sizes that are no longer asked for fall out of the cache, and their blocks with them.
        self._free_blocks = functools.lru_cache(_SIZES_KEPT)(lambda capacity: deque[HostArray]())

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> HostArray:
        """Allocate an array. A large one is aligned to a cache line and may reuse a block."""
        size = math.prod(shape) * dtype.itemsize
        if size < _POOLED_FROM_BYTES:
            return np.empty(shape, dtype)
        granule = 1 << (size.bit_length() - 4)
        capacity = ceil_div(size, granule) * granule
        free = self._free_blocks(capacity)
        try:
            block = free.pop()
        except IndexError:
            spare = np.empty(capacity + _ALIGNMENT, np.uint8)
            block = spare[-spare.ctypes.data % _ALIGNMENT :][:capacity]
        # Through a memoryview, so that NumPy makes `lease`, and not the block, the base of all views.
        lease = np.frombuffer(block.data, dtype, math.prod(shape))
        weakref.finalize(lease, free.append, block).atexit = False
        return lease.reshape(shape)
