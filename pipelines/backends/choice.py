"""Choosing a backend by the options that a user gives."""

from typing import Literal

from gtpipe._arguments import checked_integer, coerce
from gtpipe.errors import ArgumentError, BackendError
from gtpipe.pipelines.backends.cpu import CPUBackend
from gtpipe.pipelines.backends.cuda.backend import CUDABackend
from gtpipe.pipelines.runtime.backend import Backend

GPU_MEMORY: float | None = None
"""By default the GPU backend sizes its own cap."""


def check_backend(backend: str, device: int | None, gpu_memory: float | None) -> tuple[str, int | None, int | None]:
    """Check the options without opening a GPU. Returns the backend's name, the GPU's index and its cap in bytes."""
    name = coerce("backend", backend, Literal["auto", "cpu", "gpu"])
    index = None if device is None else checked_integer("device", device, 0)
    if gpu_memory is not None and not 0 < coerce("gpu_memory", gpu_memory, float) < 1e5:
        raise ArgumentError(f"'gpu_memory' is a number of gigabytes, such as 4, not {gpu_memory}.")
    if name == "cpu" and index is not None:
        raise ArgumentError("'device' chooses a GPU, so it needs the backend 'gpu'.")
    return name, index, None if gpu_memory is None else int(gpu_memory * 1e9)


def create_backend(backend: str, device: int | None = None, gpu_memory: float | None = GPU_MEMORY) -> Backend:
    """Make the backend that the options ask for. Only "auto" without a `device` falls back to the CPU."""
    name, index, cap = check_backend(backend, device, gpu_memory)
    if name == "cpu":
        return CPUBackend()
    try:
        return CUDABackend(index, cap)
    except BackendError:
        if name == "gpu" or index is not None:
            raise
        return CPUBackend()
