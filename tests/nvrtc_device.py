"""Checking CUDA source where there is no GPU: NVRTC compiles it, and nothing runs it."""

import ctypes
import functools
from importlib import metadata
from unittest import mock

import pytest

from gtpipe.sentis.cpu.backend import CPUDevice
from gtpipe.sentis.gpu import runtime
from gtpipe.sentis.gpu.backend import OWN_KERNELS
from gtpipe.sentis.gpu.printer import COMPILE_OPTIONS, CudaPrinter

# The oldest GPUs that each extra is for, so that no kernel depends on a newer one by accident. `make test-floors` has
# CUDA 12's package.
ARCHITECTURES = {"nvidia-cuda-nvrtc": ["compute_75"], "nvidia-cuda-nvrtc-cu12": ["sm_61", "sm_70"]}


class CudaCompileError(Exception):
    """NVRTC refused a source. The message is its log, then the source."""


@functools.cache
def _package():
    installed = (name for name in ARCHITECTURES if any(metadata.distributions(name=name)))
    return next(installed, None) or pytest.skip("NVRTC is not installed")


@functools.cache
def _nvrtc():
    files = metadata.files(_package())
    files = [file for file in files if ".alt." not in file.name]
    libraries = [file for file in files if "nvrtc" in file.name and (".so" in file.name or file.suffix == ".dll")]
    # NVRTC opens its built-ins by name, which finds them only once they are loaded.
    for file in libraries:
        if "builtins" in file.name:
            ctypes.CDLL(str(file.locate()))
    return ctypes.CDLL(str(next(file for file in libraries if "builtins" not in file.name).locate()))


@functools.cache
def compile_cuda(source):
    """Compile `source` with the backend's options, or raise CudaCompileError."""
    for architecture in ARCHITECTURES[_package()]:
        _compile(source, [each.encode() for each in (*COMPILE_OPTIONS, f"-arch={architecture}", "--std=c++17")])


def _compile(source, options):
    nvrtc, program, size = _nvrtc(), ctypes.c_void_p(), ctypes.c_size_t()
    assert nvrtc.nvrtcCreateProgram(ctypes.byref(program), source.encode(), b"kernel.cu", 0, None, None) == 0
    try:
        if nvrtc.nvrtcCompileProgram(program, len(options), (ctypes.c_char_p * len(options))(*options)):
            nvrtc.nvrtcGetProgramLogSize(program, ctypes.byref(size))
            log = ctypes.create_string_buffer(size.value)
            nvrtc.nvrtcGetProgramLog(program, log)
            raise CudaCompileError(f"{log.value.decode()}\n{source}")
    finally:
        nvrtc.nvrtcDestroyProgram(ctypes.byref(program))


class NvrtcDevice(CPUDevice):
    """Computes on the CPU, and also compiles the CUDA form of each kernel, which it adds to `sources`.

    `wide` chooses the form with 64-bit offsets, which the GPU takes for very large tensors.
    """

    def __init__(self, wide=False):
        super().__init__()
        self.wide = wide
        self.sources = []

    def _check(self, source):
        compile_cuda(source)
        self.sources.append(source)
        return lambda grid, block, arguments: None

    def compile(self, kernel):
        self._check(CudaPrinter(kernel).source(self.wide))
        return super().compile(kernel)

    def own_kernel(self, name):
        on_cpu = super().own_kernel(name)

        def run(*arguments):
            with mock.patch.object(runtime, "_compiled", self._check):
                OWN_KERNELS[name](*arguments)
            on_cpu(*arguments)

        return run
