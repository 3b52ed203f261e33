"""The GPU as a pipeline uses it: Sentis's device, with pinned host memory of its own."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gtpipe.errors import ArgumentError
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.backends.cuda.pinned import pin
from gtpipe.sentis.device import DeviceArray
from gtpipe.sentis.gpu.backend import GPUDevice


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
