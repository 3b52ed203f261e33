"""One GPU as pipelines use it: Sentis's device, with the stream and the memory that all its backends share."""

import functools
from collections.abc import Sequence
from typing import Any

import numpy as np

from gtpipe.errors import ArgumentError
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.backends.cuda.memory import GPUMemory
from gtpipe.sentis.device import DeviceArray
from gtpipe.sentis.gpu import runtime
from gtpipe.sentis.gpu.backend import GPUDevice

# Above the default of 0, so that a batch does not wait behind a trainer's long kernels.
_PRIORITY = -1


class CUDADevice(GPUDevice):
    """One GPU. All work is queued on `stream`, so memory can be used again as soon as its last use is queued."""

    def __init__(self, index: int) -> None:
        super().__init__()
        self.index, self.cuda = index, self.arrays.cuda
        with self.cuda.Device(index):
            self.stream = self.cuda.Stream(non_blocking=True, priority=_PRIORITY)
            self._downloads = self.cuda.Stream(non_blocking=True)
        self.memory = GPUMemory(self.arrays, index)

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> DeviceArray:
        """Allocate an array. A MemoryError gets through, for the backend to explain."""
        return self.arrays.ndarray(shape, dtype)

    def download(self, array: DeviceArray) -> Array:
        """Copy an array that is complete, without waiting for what other threads have queued."""
        downloaded: Array = array.get(self._downloads, out=self.staging(array.shape, array.dtype))
        return downloaded

    def release(self) -> None:
        """Give back the memory that is kept for later work, on the device and on the host."""
        self.memory.release()
        self._pinned.free_all_blocks()


_device = functools.cache(CUDADevice)


def open_device(index: int | None) -> CUDADevice:
    """Return the GPU of `index`, or else the calling thread's. It is the same object each time."""
    cuda = runtime.cupy().cuda
    count = cuda.runtime.getDeviceCount()
    if index is not None and index >= count:
        raise ArgumentError(f"'device' is {index}, but the GPUs here are numbered 0 to {count - 1}.")
    return _device(cuda.runtime.getDevice() if index is None else index)
