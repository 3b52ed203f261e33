"""Every CUDA kernel compiles, shown without a GPU."""

import pytest
from nvrtc_device import CudaCompileError, NvrtcDevice, compile_cuda

from gtpipe.sentis import TensorFloat
from gtpipe.sentis.eager import EagerOps


def test_a_faulty_source_is_refused():
    with pytest.raises(CudaCompileError, match="missing_name"):
        compile_cuda('extern "C" __global__ void kernel(float* x) { *x = missing_name; }')


@pytest.mark.parametrize("wide", [False, True])
def test_the_device_compiles_what_it_runs(wide):
    device = NvrtcDevice(wide)
    assert EagerOps(device).relu(TensorFloat([2], [-1, 2])).numpy().tolist() == [0, 2]
    assert len(device.sources) == 1
    assert ("long long offset_t" in device.sources[0]) == wide
