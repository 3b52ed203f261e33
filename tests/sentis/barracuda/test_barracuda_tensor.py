import pickle

import numpy as np
import pytest

from gtpipe.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from gtpipe.sentis import BurstTensorData, TensorCachingAllocator, TensorFloat
from gtpipe.sentis.barracuda import BurstCPUOps, Tensor, TensorShape


def test_a_shape_always_has_eight_dims():
    assert str(TensorShape(2, 3, 4, 5)) == "(1, 1, 2, 1, 1, 3, 4, 5)"
    assert TensorShape(2, 5) == TensorShape([2, 1, 1, 5]) == TensorShape(0, -1, 2, 1, 1, 0, 1, 5)
    with pytest.raises(ArgumentError, match="8 dims"):
        TensorShape(2, 3, 4)


def test_named_dims():
    shape = TensorShape(1, 2, 3, 4, 5, 6, 7, 8)
    assert (shape.sequence_length, shape.number_of_directions, shape.extra_dimension, shape.depth) == (1, 2, 4, 5)
    for owner in (shape, Tensor(shape)):
        assert (owner.batch, owner.height, owner.width, owner.channels) == (3, 6, 7, 8)
        assert (owner.kernel_height, owner.kernel_width, owner.kernel_depth, owner.kernel_count) == (3, 6, 7, 8)
        assert (owner.flat_height, owner.flat_width, owner.dimensions, owner.length) == (3, 6720, 7, 40320)


def test_constructors():
    values = [0, 1, 2, 3, 4, 5]
    matrix = np.reshape(values, (2, 3))
    for tensor in (
        Tensor(2, 3, values),
        Tensor(2, 1, 1, 3, src_data=values),
        Tensor(TensorShape(2, 3), values),
        pickle.loads(pickle.dumps(Tensor.from_numpy(matrix))),
    ):
        assert str(tensor) == "Tensor(1, 1, 2, 1, 1, 1, 1, 3)"
        np.testing.assert_array_equal(tensor, matrix.reshape(2, 1, 1, 3).astype(np.float32), strict=True)
    assert Tensor.from_numpy(values).shape == TensorShape(1, 6)
    assert Tensor(1, 2).to_read_only_array().tolist() == [0, 0]
    for wrong in (lambda: Tensor(2, 4, values), lambda: Tensor.from_numpy(np.zeros((0, 2)))):
        with pytest.raises(ArgumentError):
            wrong()


def test_indexing():
    tensor = Tensor(2, 3, 4, 5, range(120))
    assert tensor[119] == tensor[1, 59] == tensor[1, 2, 3, 4] == tensor[0, 0, 1, 0, 0, 2, 3, 4] == 119
    tensor[1, 0, 0, 2] = -1
    assert tensor[62] == np.from_dlpack(tensor)[1, 0, 0, 2] == -1
    assert Tensor(2, 3, range(6))[1, 0, 0, 2] == 5
    for index in (120, (0, 60), (0, 3, 0, 0), (0, 0, 0)):
        with pytest.raises(OutOfRangeError):
            tensor[index]


def test_copies():
    tensor = Tensor(2, 3)
    shallow, flat, deep = tensor.shallow_copy(), tensor.reshape((1, 6)), tensor.deep_copy()
    tensor[4] = 1
    assert (shallow[1, 1], flat[0, 4], deep[1, 1]) == (1, 1, 0)


def test_pin_and_prepare_adopt_the_memory():
    array = np.zeros((2, 3), np.float32)
    first, second = Tensor.from_numpy(array), Tensor.from_numpy(array)
    assert BurstCPUOps.pin(first) is first.tensor_on_device and BurstCPUOps().prepare(second) is second
    for tensor in (first, second):
        assert type(tensor.tensor_on_device) is BurstTensorData and np.shares_memory(tensor.numpy(), array)


def test_results_belong_to_the_allocator():
    allocator = TensorCachingAllocator()
    with BurstCPUOps(allocator) as ops:
        lost, taken = ops.neg(Tensor(1, 1, [1])), ops.neg(x=Tensor(1, 1, [2]))
        assert lost.allocator is allocator
        taken.take_ownership()
    assert taken[0] == -2
    with pytest.raises(ArgumentError, match="disposed"):
        lost.numpy()


def test_a_sentis_tensor_is_refused():
    with pytest.raises(ArgumentTypeError, match="channels-last"):
        BurstCPUOps().relu(TensorFloat.zeros([2, 2]))
