"""Choosing where a pipeline runs."""

from gtpipe._arguments import coerce
from gtpipe._enums import NamedEnum
from gtpipe.errors import ArgumentError, BackendError
from gtpipe.pipelines.backends.cuda.processor import CUDABackend
from gtpipe.pipelines.runtime.processor import Backend, CPUBackend
from gtpipe.pipelines.runtime.workers import whole_number

GPU_MEMORY = 4.0


class BackendName(NamedEnum):
    AUTO = "auto"
    CPU = "cpu"
    GPU = "gpu"


def open_device(backend: str, device: int | None = None, gpu_memory: float = GPU_MEMORY) -> Backend:
    """Only "auto" ever falls back, and every run says which backend it used."""
    chosen, index = (
        coerce("backend", backend, BackendName),
        None if device is None else whole_number("device", device, 0),
    )
    if not 0 < coerce("gpu_memory", gpu_memory, float) < 1e5:
        raise ArgumentError(f"'gpu_memory' is a number of gigabytes, such as 4, not {gpu_memory}.")
    if chosen is BackendName.CPU:
        if index is not None:
            raise ArgumentError("'device' chooses a GPU, so it needs the backend 'gpu'.")
        return CPUBackend()
    try:
        return CUDABackend(index, int(gpu_memory * 1e9))
    except BackendError:
        if chosen is BackendName.GPU or index is not None:
            raise
        return CPUBackend()
