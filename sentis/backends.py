"""The `Ops` classes that users create. A pickled `Ops` arrives with a new allocator of its own."""

import functools
from typing import Any, ClassVar

from gtpipe._arguments import checked_integer
from gtpipe.sentis.allocator import TensorCachingAllocator
from gtpipe.sentis.cpu.backend import CPUDevice
from gtpipe.sentis.cpu.threads import available_cores
from gtpipe.sentis.eager import EagerOps
from gtpipe.sentis.enums import BackendType
from gtpipe.sentis.gpu.backend import GPUDevice
from gtpipe.sentis.gpu.storage import ComputeTensorData, TextureTensorData
from gtpipe.sentis.storage import BurstTensorData, TensorData

_cpu = functools.cache(CPUDevice)
_gpu = functools.cache(GPUDevice)


class CPUOps(EagerOps):
    """Sentis's operations on the CPU. One call uses up to `threads` threads: by default, one for each core."""

    _backend_type = BackendType.CPU

    def __init__(self, allocator: TensorCachingAllocator | None = None, *, threads: int | None = None) -> None:
        self._threads = None if threads is None else checked_integer("threads", threads, 1)
        super().__init__(_cpu(self._threads or available_cores()), allocator, BurstTensorData)

    def __reduce__(self) -> tuple[Any, ...]:
        return functools.partial(type(self), threads=self._threads), ()


class _GPUOps(EagerOps):
    _results_in: ClassVar[type[TensorData]] = ComputeTensorData

    def __init__(self, allocator: TensorCachingAllocator | None = None) -> None:
        super().__init__(_gpu(), allocator, self._results_in)

    def __reduce__(self) -> tuple[Any, ...]:
        return type(self), ()


class GPUPixelOps(_GPUOps):
    """Sentis's operations on an NVIDIA GPU. Raises BackendError where none is usable."""

    _backend_type = BackendType.GPU_PIXEL
    _results_in = TextureTensorData


class GPUComputeOps(_GPUOps):
    """The same kernels as GPUPixelOps, with results in ComputeTensorData."""

    _backend_type = BackendType.GPU_COMPUTE


class GPUCommandBufferOps(_GPUOps):
    """The same as GPUComputeOps."""

    _backend_type = BackendType.GPU_COMMAND_BUFFER


def create_ops(backend_type: BackendType | str, allocator: TensorCachingAllocator | None = None) -> EagerOps:
    """Create the `Ops` of a backend, like Unity's `WorkerFactory.CreateOps`."""
    wanted = BackendType(backend_type)
    backends: tuple[type[CPUOps | _GPUOps], ...] = CPUOps, GPUPixelOps, GPUComputeOps, GPUCommandBufferOps
    return next(backend for backend in backends if backend._backend_type is wanted)(allocator)
