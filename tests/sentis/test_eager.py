import inspect
import math
import pickle
import subprocess
import sys

import numpy as np
import pytest

from gtpipe.errors import ArgumentError, ArgumentTypeError
from gtpipe.sentis import (
    ArrayTensorData,
    BackendType,
    BurstTensorData,
    ComputeTensorData,
    CPUOps,
    Ops,
    TensorCachingAllocator,
    TensorFloat,
    TensorInt,
    TensorShape,
    TextureTensorData,
    create_ops,
    eager,
)


def vector(*values):
    return TensorFloat([len(values)], values)


@pytest.mark.parametrize(
    ("backend", "name", "storage"),
    [
        ("cpu", "CPU", BurstTensorData),
        ("gpu", "GPUPixel", TextureTensorData),
        ("gpu", "gpu_compute", ComputeTensorData),
        ("gpu", BackendType.GPU_COMMAND_BUFFER, ComputeTensorData),
    ],
    indirect=["backend"],
)
def test_create_ops(backend, name, storage):
    allocator = TensorCachingAllocator()
    with create_ops(name, allocator) as ops:
        assert isinstance(ops, Ops) and ops.backend_type is BackendType(name)
        lost, taken = ops.neg(vector(1, 2)), pickle.loads(pickle.dumps(ops)).neg(vector(3, 4))
        assert (type(lost.tensor_on_device), lost.allocator) == (storage, allocator)
        taken = ops.neg(taken)
        taken.take_ownership()
        array = lost.numpy()
    assert (array.tolist(), taken.numpy().tolist()) == ([-1, -2], [3, 4])
    for use in (lost.numpy, lambda: ops.neg(taken)):
        with pytest.raises(ArgumentError, match="disposed"):
            use()


def test_bad_construction_is_refused():
    with pytest.raises(ArgumentError, match="gpu_pixel"):
        create_ops("gpu_pixels")
    with pytest.raises(ArgumentTypeError, match="allocator"):
        CPUOps(4)
    with pytest.raises(ArgumentError, match="threads"):
        CPUOps(threads=0)
    with pytest.raises(AttributeError):
        CPUOps().backend_type = BackendType.GPU_PIXEL


def test_a_disposed_result_gives_its_buffer_to_the_next(ops):
    with create_ops(ops.backend_type) as ops:
        first = ops.neg(vector(1, 2, 3))
        buffer = first.tensor_on_device
        first.dispose()
        assert ops.neg(vector(1)).tensor_on_device is not buffer
        second = ops.neg(TensorInt([1, 2], [4, 5]))
        assert second.tensor_on_device is buffer
        assert ops.neg(second).numpy().tolist() == [[4, 5]]


def test_a_call_is_compiled_once_for_all_ops_of_a_backend(ops, monkeypatch):
    def call(ops):
        return ops.pad(vector(1, 2), np.array([1, 0]), "constant", constant=math.nan).numpy()

    expected = call(ops)
    monkeypatch.delattr(eager, "_CompiledCall")
    np.testing.assert_array_equal(call(create_ops(ops.backend_type)), expected)


def test_calls_that_look_alike_are_told_apart(ops):
    x, y = vector(5), vector(3)
    assert [np.signbit(ops.mul(x, zero).numpy()[0]) for zero in (0.0, -0.0)] == [False, True]
    assert [ops.sub(a=x, b=y).numpy()[0], ops.sub(b=x, a=y).numpy()[0]] == [2, -2]
    ops.mul(x, 1)
    with pytest.raises(ArgumentTypeError):
        ops.mul(x, True)
    for shape in ([1, 1], TensorShape(1, 1), np.ones(2, int)):
        assert ops.expand(x, shape).shape == (1, 1)
        shape[0] = 2
        assert ops.expand(x, shape).shape == (2, 1)


@pytest.mark.parametrize(
    "change",
    [
        lambda tensor: tensor.__setitem__(0, 7),
        lambda tensor: tensor.numpy().put(0, 7),
        lambda tensor: tensor.shallow_copy().tensor_on_device.upload([7.0], 1),
        lambda tensor: tensor.attach_to_device(ArrayTensorData([2], [7.0, 2.0])),
    ],
)
def test_an_op_sees_changes_to_a_host_tensor(ops, change):
    tensor = vector(1, 2)
    ops.neg(tensor)
    change(tensor)
    assert ops.neg(tensor).numpy().tolist() == [-7, -2]


def test_an_op_sees_changes_to_a_shared_array(ops):
    array, tensor = np.ones(2, np.float32), vector(1, 1)
    for shared, operand in ((array, TensorFloat.from_numpy(array)), (tensor.numpy(), tensor)):
        ops.neg(operand)
        shared[0] = 7
        assert ops.neg(operand).numpy().tolist() == [-7, -1]


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
def test_operands_cross_between_devices_once(backend, monkeypatch):
    gpu, tensor = create_ops("gpu_pixel"), vector(1, 2)
    gpu.neg(tensor)
    monkeypatch.setattr(gpu._device, "upload", None)
    on_gpu = gpu.neg(tensor)
    assert tensor[1] == 2
    assert CPUOps().add(on_gpu, on_gpu).numpy().tolist() == [-2, -4]
    on_gpu.tensor_on_device.upload([5.0], 1)
    assert CPUOps().add(on_gpu, on_gpu).numpy().tolist() == [10, -4]


def test_ops_describe_themselves():
    assert str(inspect.signature(CPUOps().clip)) == "(x, min, max)"
    assert "relu" in dir(Ops) and Ops.relu.__doc__
    with pytest.raises(AttributeError, match="Did you mean 'max_pool'"):
        CPUOps().MaxPool  # noqa: B018
    with pytest.raises(ArgumentTypeError, match="relu: 'x' must be a Float tensor"):
        CPUOps().relu(np.zeros((2, 2)))


def test_importing_loads_neither_numba_nor_cupy():
    code = "import sys, gtpipe.sentis; print({'numba', 'cupy'} & set(sys.modules))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True).strip() == "set()"
