"""The GPU backend: CUDA kernels through CuPy, on linear memory.

All work goes to CuPy's current stream. That is the default stream unless the caller chose another, and it is
PyTorch's too, so memory that a trainer has let go of is never reused before the trainer's kernels have run.
"""

import functools
import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np

from gtpipe.errors import BackendError
from gtpipe.sentis.device import Device, DeviceArray, Launcher
from gtpipe.sentis.gpu import runtime
from gtpipe.sentis.gpu.own_kernels import OWN_KERNELS
from gtpipe.sentis.gpu.printer import CudaPrinter
from gtpipe.sentis.gpu.storage import TextureTensorData
from gtpipe.sentis.graph.kernel import Buffer, MapKernel
from gtpipe.sentis.storage import HostArray


@contextmanager
def _explaining_memory(shape: Sequence[int]) -> Iterator[None]:
    try:
        yield
    except MemoryError:
        raise BackendError(f"The GPU has no memory left for a tensor of {tuple(shape)}. Use smaller batches.") from None


class GPUDevice(Device):
    """Raises BackendError where no GPU is usable."""

    name = "gpu"
    storage = TextureTensorData

    def __init__(self) -> None:
        self.arrays = runtime.cupy()
        self._pinned = self.arrays.cuda.PinnedMemoryPool()

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> DeviceArray:
        with _explaining_memory(shape):
            return self.arrays.empty(shape, dtype)

    def staging(self, shape: Sequence[int], dtype: np.dtype[Any]) -> HostArray:
        length = math.prod(shape)
        return np.frombuffer(self._pinned.malloc(max(length * dtype.itemsize, 1)), dtype, length).reshape(shape)

    def upload(self, array: HostArray) -> DeviceArray:
        uploaded = self.empty(array.shape, array.dtype)
        uploaded.set(array)
        # The copy may still be reading `array`, which the caller is free to reuse.
        self.synchronize()
        return uploaded

    def download(self, array: DeviceArray) -> HostArray:
        downloaded: HostArray = array.get(out=self.staging(array.shape, array.dtype))
        return downloaded

    def synchronize(self) -> None:
        # A blocking event lets the thread sleep; waiting on the stream would spin on a core that decoding needs.
        event = self.arrays.cuda.Event(block=True, disable_timing=True)
        event.record()
        event.synchronize()

    def own_kernel(self, name: str) -> Callable[..., None]:
        return OWN_KERNELS[name]

    def compile(self, kernel: MapKernel) -> Launcher:
        printer = CudaPrinter(kernel)
        extents = [loop.extent for loop in kernel.loops]
        source, parameters = functools.cache(printer.source), functools.cache(printer.parameter_values)

        def launch(count: int, arrays: Mapping[Buffer, DeviceArray]) -> None:
            wide = printer.needs_wide_offsets(count)
            threads = count * math.prod(extents)
            sizes = map(np.int64 if wide else np.int32, (threads, *extents[1:]))
            buffers = (arrays[buffer] for buffer in printer.buffers)
            runtime.launch(source(wide), threads, (*sizes, *buffers, *parameters(wide)))

        return launch
