"""Every CUDA kernel compiles, shown without a GPU."""

import importlib
import pkgutil

import pytest
from nvrtc_device import CudaCompileError, NvrtcDevice, compile_cuda

from gtpipe.sentis import TensorFloat, gpu
from gtpipe.sentis.eager import EagerOps

MODULES = [importlib.import_module(f"{gpu.__name__}.{module.name}") for module in pkgutil.iter_modules(gpu.__path__)]
HAND_WRITTEN = [module for module in MODULES if hasattr(module, "SOURCES")]


def test_a_faulty_source_is_refused():
    with pytest.raises(CudaCompileError, match="missing_name"):
        compile_cuda('extern "C" __global__ void kernel(float* x) { *x = missing_name; }')


@pytest.mark.parametrize("module", HAND_WRITTEN, ids=lambda module: module.__name__)
def test_hand_written_kernels_compile(module):
    assert module.SOURCES
    for source in module.SOURCES:
        compile_cuda(source)


@pytest.mark.parametrize("wide", [False, True])
def test_the_device_compiles_what_it_runs(wide):
    device = NvrtcDevice(wide)
    assert EagerOps(device).relu(TensorFloat([2], [-1, 2])).numpy().tolist() == [0, 2]
    assert len(device.sources) == 1
    assert ("long long offset_t" in device.sources[0]) == wide
