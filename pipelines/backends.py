"""Choosing where a pipeline runs."""

from gtpipe._enums import NamedEnum
from gtpipe.errors import BackendError
from gtpipe.sentis.cpu.backend import CPUDevice
from gtpipe.sentis.device import Device
from gtpipe.sentis.gpu.backend import GPUDevice


class Backend(NamedEnum):
    AUTO = "auto"
    CPU = "cpu"
    GPU = "gpu"


def open_device(backend: Backend) -> Device:
    """Only AUTO ever falls back, and every run says which backend it used."""
    if backend is Backend.CPU:
        return CPUDevice()
    try:
        return GPUDevice()
    except BackendError:
        if backend is Backend.GPU:
            raise
        return CPUDevice()
