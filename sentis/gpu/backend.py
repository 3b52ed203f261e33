"""The GPU as a `Device`: CUDA kernels through CuPy, on linear memory.

All work goes to CuPy's current stream. That is the default stream unless the caller chose another, and it is
PyTorch's too, so memory that a trainer has let go of is never reused before the trainer's kernels have run.
"""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gtpipe.errors import BackendError
from gtpipe.sentis.device import Device, DeviceArray, Launcher
from gtpipe.sentis.gpu import lines, products, runtime, selection
from gtpipe.sentis.gpu.printer import CudaPrinter
from gtpipe.sentis.gpu.storage import TextureTensorData
from gtpipe.sentis.graph.kernel import Buffer, MapKernel
from gtpipe.sentis.storage import HostArray

OWN_KERNELS = lines.KERNELS | products.KERNELS | selection.KERNELS


class GPUDevice(Device):
    """Runs kernels on the current CUDA device. Creating one raises BackendError where no GPU is usable."""

    name = "gpu"
    storage = TextureTensorData

    def __init__(self) -> None:
        self.arrays = runtime.cupy()
        self._pinned = self.arrays.cuda.PinnedMemoryPool()

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> DeviceArray:
        try:
            return self.arrays.ndarray(shape, dtype)
        except MemoryError:
            message = f"The GPU has no memory left for a tensor of {tuple(shape)}. Use smaller batches."
            raise BackendError(message) from None

    def staging(self, shape: Sequence[int], dtype: np.dtype[Any]) -> HostArray:
        """Allocate pinned host memory, from which `upload` is fastest."""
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
        """Wait for the kernels that this thread launched."""
        # A blocking event lets the thread sleep; waiting on the stream would spin on a core that decoding needs.
        event = self.arrays.cuda.Event(block=True, disable_timing=True)
        event.record()
        event.synchronize()

    def own_kernel(self, name: str) -> Callable[..., None]:
        return OWN_KERNELS[name]

    def compile(self, kernel: MapKernel) -> Launcher:
        printer = CudaPrinter(kernel)

        @functools.lru_cache(16)
        def prepared(count: int) -> tuple[str, int, list[Any], list[Any]]:
            wide = printer.needs_wide_offsets(count)
            threads, sizes = printer.sizes(count)
            typed = list(map(np.int64 if wide else np.int32, sizes))
            return printer.source(wide), threads, typed, printer.parameter_values(wide)

        def launch(count: int, arrays: Mapping[Buffer, DeviceArray]) -> None:
            source, threads, sizes, parameters = prepared(count)
            runtime.launch(source, threads, (*sizes, *map(arrays.__getitem__, printer.buffers), *parameters))

        return launch
