"""Every CUDA kernel compiles, shown without a GPU."""

import pytest
from nvrtc_device import CudaCompileError, NvrtcDevice, compile_cuda
from op_examples import check, examples, reference

from gtpipe.sentis import TensorFloat
from gtpipe.sentis.eager import EagerOps
from gtpipe.sentis.ops import OPS


def test_a_faulty_source_is_refused():
    with pytest.raises(CudaCompileError, match="missing_name"):
        compile_cuda('extern "C" __global__ void kernel(float* x) { *x = missing_name; }')


@pytest.mark.parametrize("wide", [False, True])
def test_the_device_compiles_what_it_runs(wide):
    device = NvrtcDevice(wide)
    assert EagerOps(device).relu(TensorFloat([2], [-1, 2])).numpy().tolist() == [0, 2]
    assert len(device.sources) == 1
    assert ("long long offset_t" in device.sources[0]) == wide


@pytest.mark.parametrize("name", OPS)
def test_every_op_compiles(name):
    device = NvrtcDevice()
    arguments = next(each for each in examples(name)[::-1] if reference(name, each)[0].size)
    check(EagerOps(device), name, *arguments)
    assert device.sources or name in ("mat_mul", "mat_mul_2d")  # which are cuBLAS's
