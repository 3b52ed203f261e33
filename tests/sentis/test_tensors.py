import copy
import gc
import pickle

import numpy as np
import pytest

from gtpipe.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from gtpipe.sentis import ArrayTensorData, DataType, DeviceType, Tensor, TensorFloat, TensorInt, TensorShape

ROWS = [[0, 1, 2], [3, 4, 5]]


def matrix():
    return TensorFloat(TensorShape(2, 3), range(6))


def test_constructors():
    source = np.arange(9, dtype=np.int32)
    tensor = TensorInt(TensorShape(2, 3), source, 2)
    source[:] = 0
    assert tensor.numpy().tolist() == [[2, 3, 4], [5, 6, 7]]
    assert (tensor.data_type, tensor.allocator, type(tensor.tensor_on_device)) == (DataType.INT, None, ArrayTensorData)
    assert (TensorFloat(2.5).shape, TensorFloat(2.5)[0]) == ((), 2.5)
    assert TensorInt.zeros([2]).numpy().tolist() == [0, 0]
    assert (str(matrix()), str(TensorInt(1))) == ("TensorFloat(2, 3)", "TensorInt()")


@pytest.mark.parametrize(
    ("make", "message"),
    [
        (lambda: TensorFloat([2, 3], [1, 2]), "do not fit"),
        (lambda: TensorFloat([2, 3]), "shape and its values"),
        (lambda: TensorFloat([1], ["a"]), "holds numbers"),
        (lambda: TensorFloat([3], [[1, 2], [3]]), "do not make an array"),
        (lambda: TensorInt([1], [1.5]), "not int32"),
        (lambda: TensorInt.from_numpy(np.array([2**31], np.uint32)), "not int32"),
        (lambda: TensorFloat.from_numpy(np.zeros([1] * 9)), "at most 8"),
        (lambda: TensorFloat.from_dlpack([1.0]), "supports DLPack"),
        (lambda: Tensor.from_numpy([1.0]), "TensorFloat or TensorInt"),
        (lambda: Tensor.zeros([1]), "TensorFloat or TensorInt"),
    ],
)
def test_bad_values_are_refused(make, message):
    with pytest.raises((ArgumentError, ArgumentTypeError), match=message):
        make()


def test_from_numpy_shares_what_it_can_and_converts_the_rest():
    array = np.array(ROWS, np.float32)
    tensor = TensorFloat.from_numpy(array)
    assert np.shares_memory(np.asarray(tensor), array)
    array.shape = (6,)
    assert tensor.numpy().tolist() == ROWS
    for other in (np.array(ROWS, ">f4"), np.array(ROWS, np.float32, order="F"), np.array(ROWS, np.uint8)):
        assert TensorFloat.from_numpy(other).numpy().tolist() == ROWS


def test_indexing():
    tensor = matrix()
    tensor[1, 0], tensor[5] = -1, -2
    assert [tensor[3], tensor[1, 2]] == [-1, -2]
    tensor.to_read_only_array()[:] = 9
    assert tensor.to_read_only_array().tolist() == [0, 1, 2, -1, 4, -2]
    for index in (6, -1, (2, 0), (0, 0, 0)):
        with pytest.raises(OutOfRangeError):
            tensor[index]
    with pytest.raises(ArgumentTypeError):
        tensor[0] = [1, 2]
    with pytest.raises(ArgumentError, match="read-only"):
        TensorFloat.from_numpy(np.frombuffer(bytes(4), np.float32))[0] = 1


def test_the_shape_cannot_be_changed_through_the_tensor():
    tensor = matrix()
    tensor.shape[0] = 100
    assert tensor.shape == (2, 3)


def test_shallow_copies_share_storage_and_outlive_each_other():
    tensor = matrix()
    same, flat = copy.copy(tensor), tensor.shallow_reshape(TensorShape(6))
    flat[4] = 9
    assert tensor[1, 1] == 9 and same.tensor_on_device is tensor.tensor_on_device
    tensor.dispose()
    assert same[1, 1] == 9
    with pytest.raises(ArgumentError, match="as many elements"):
        same.shallow_reshape(TensorShape(7))


def test_d11_a_deep_copy_of_a_result_is_independent(ops):
    result = ops.copy(matrix())
    for deep in (result.deep_copy(), copy.deepcopy(result)):
        assert (type(deep.tensor_on_device), deep.allocator) == (type(result.tensor_on_device), None)
        deep.tensor_on_device.upload([9.0], 1)
        assert deep.numpy().tolist() == [[9, 1, 2], [3, 4, 5]]
    assert result.numpy().tolist() == ROWS


def test_swapping_storage():
    tensor = matrix()
    first, second, third = tensor.tensor_on_device, ArrayTensorData([8]), ArrayTensorData([6])
    tensor.upload_to_device(second)
    assert (tensor.numpy().tolist(), tensor.tensor_on_device, first.array) == (ROWS, second, None)
    tensor.attach_to_device(third)
    assert (tensor.numpy().sum(), second.array) == (0, None)
    for swap in (tensor.attach_to_device, tensor.upload_to_device):
        with pytest.raises(ArgumentError, match="needs 6 cells"):
            swap(ArrayTensorData([5]))
    assert tensor.detach_from_device(False) is third and tensor.tensor_on_device is None
    tensor.attach_to_device(third)
    assert tensor.detach_from_device() is None and third.array is None


def test_a_disposed_tensor_raises(ops):
    with matrix() as tensor:
        kept = tensor.numpy()
    tensor.dispose()
    uses = Tensor.numpy, Tensor.deep_copy, Tensor.shallow_copy, Tensor.make_readable, Tensor.take_ownership
    for use in (*uses, lambda x: x[0], np.from_dlpack, ArrayTensorData.pin, ops.relu):
        with pytest.raises(ArgumentError, match="disposed"):
            use(tensor)
    assert kept.tolist() == ROWS


def test_make_readable_moves_a_result_to_the_host(ops, backend):
    result = ops.copy(matrix())
    assert result.tensor_on_device.device_type is DeviceType(backend)
    result.complete_all_pending_operations()
    assert result.is_async_readback_request_done()
    assert result.to_read_only_array().tolist() == list(range(6))
    if backend == "gpu":
        with pytest.raises(ArgumentError, match="make_readable"):
            result[0]
    result.make_readable()
    assert result[1, 2] == 5


def test_pickling(ops):
    for tensor in (ops.copy(matrix()), TensorInt(7), TensorInt.zeros([0, 2])):
        restored = pickle.loads(pickle.dumps(tensor))
        assert (type(restored), restored.shape) == (type(tensor), tensor.shape)
        assert restored.numpy().tolist() == tensor.numpy().tolist()


@pytest.fixture(params=["arrays", "torch"])
def library(request, backend, device):
    """NumPy or CuPy, and PyTorch: a maker of arrays on the backend's device, and an importer."""
    if request.param == "arrays":
        return device.arrays.asarray, device.arrays.from_dlpack
    torch = pytest.importorskip("torch")
    if backend == "gpu" and not torch.cuda.is_available():
        pytest.skip("PyTorch has no CUDA")
    return lambda array: torch.tensor(array, device="cuda" if backend == "gpu" else "cpu"), torch.from_dlpack


@pytest.mark.parametrize(("kind", "dtype"), [(TensorFloat, np.float32), (TensorInt, np.int32)])
def test_dlpack_makes_no_copy_either_way(library, ops, backend, kind, dtype):
    make, from_dlpack = library
    theirs = make(np.array(ROWS, dtype))
    tensor = kind.from_dlpack(theirs)
    assert tensor.tensor_on_device.device_type is DeviceType(backend)
    theirs[0, 0] = 7
    result = ops.neg(tensor)
    exported = from_dlpack(result)
    exported[1, 2] = 8
    assert result.numpy().tolist() == exported.tolist() == [[-7, -1, -2], [-3, -4, 8]]


def test_dlpack_converts_other_types_and_strides(library):
    make, _ = library
    assert TensorInt.from_dlpack(make(np.array(ROWS, np.int64)).T).numpy().tolist() == [[0, 3], [1, 4], [2, 5]]
    with pytest.raises(ArgumentError, match="not int32"):
        TensorInt.from_dlpack(make(np.array([0.5])))


def test_an_exported_view_outlives_its_tensor(library, ops):
    _, from_dlpack = library
    result = ops.copy(matrix())
    row = from_dlpack(result)[1]
    result.dispose()
    gc.collect(0)
    ops.neg(matrix())
    assert row.tolist() == ROWS[1]


def test_a_tensor_that_needs_gradients_is_refused():
    torch = pytest.importorskip("torch")
    with pytest.raises(ArgumentError, match="detach"):
        TensorFloat.from_dlpack(torch.zeros(2, requires_grad=True))


def test_dlpack_gets_a_copy_of_a_read_only_array():
    array = np.frombuffer(np.float32([1, 2]).tobytes(), np.float32)
    taken = np.from_dlpack(TensorFloat.from_numpy(array))
    assert taken.tolist() == [1, 2] and not np.shares_memory(taken, array)
