"""Every CUDA kernel compiles, shown without a GPU."""

import pytest
from nvrtc_device import CudaCompileError, NvrtcDevice, compile_cuda

from gtpipe.sentis import TensorFloat
from gtpipe.sentis.eager import EagerOps
from gtpipe.sentis.gpu.own_kernels import CUDA_SOURCES


def test_a_faulty_source_is_refused():
    with pytest.raises(CudaCompileError, match="missing_name"):
        compile_cuda('extern "C" __global__ void kernel(float* x) { *x = missing_name; }')


@pytest.mark.parametrize("source", CUDA_SOURCES, ids=range(len(CUDA_SOURCES)))
def test_hand_written_kernels_compile(source):
    compile_cuda(source)


@pytest.mark.parametrize("wide", [False, True])
def test_the_device_compiles_what_it_runs(wide):
    device = NvrtcDevice(wide)
    assert EagerOps(device).relu(TensorFloat([2], [-1, 2])).numpy().tolist() == [0, 2]
    assert len(device.sources) == 1
    assert ("long long offset_t" in device.sources[0]) == wide
