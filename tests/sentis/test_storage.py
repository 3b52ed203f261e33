import numpy as np
import pytest

from gtpipe.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from gtpipe.sentis import (
    ArrayTensorData,
    BurstTensorData,
    ComputeTensorData,
    DeviceType,
    TensorCachingAllocator,
    TensorFloat,
    TensorInt,
    TensorShape,
    TextureTensorData,
)

VALUES = np.arange(6, dtype=np.float32)


@pytest.fixture(params=[0, 1], ids=["first", "second"])
def kind(request, backend):
    """Each storage class of each backend."""
    return {"cpu": (ArrayTensorData, BurstTensorData), "gpu": (ComputeTensorData, TextureTensorData)}[backend][
        request.param
    ]


def cleared(kind, *dims):
    return kind("float", TensorShape(dims), -1) if kind is TextureTensorData else kind(TensorShape(dims))


def test_storage_starts_cleared(kind, backend):
    data = cleared(kind, 2, 3)
    assert (data.max_capacity, data.shape, data.device_type) == (6, (2, 3), DeviceType(backend))
    assert data.download(6).tolist() == [0] * 6


def test_upload_writes_at_cell_zero_and_leaves_the_rest(kind):
    data = cleared(kind, 6)
    data.upload(VALUES, 6)
    data.upload(VALUES, 2, 4)
    data.download(6)[:] = -1
    assert data.download(6).tolist() == [4, 5, 2, 3, 4, 5]
    assert data.download(2, 3).tolist() == [3, 4]
    data.upload(VALUES[::2], 3)
    assert data.download(3).tolist() == [0, 2, 4]


def test_transfers_copy_bits(kind):
    data, ints = cleared(kind, 3), [2**31 - 1, -1, 0x7FA00000]
    data.upload(ints, 3)
    assert data.download(3).view(np.int32).tolist() == ints
    for wrong in (np.zeros(3), np.zeros(3, ">f4"), [2**40] * 3, ["a"] * 3):
        with pytest.raises(ArgumentTypeError, match="4-byte"):
            data.upload(wrong, 3)


@pytest.mark.parametrize(("count", "offset"), [(7, 0), (2, 5), (1, -1), (-1, 0)])
def test_ranges_are_checked(kind, count, offset):
    with pytest.raises(OutOfRangeError):
        cleared(kind, 6).upload(VALUES, count, offset)
    with pytest.raises(OutOfRangeError):
        cleared(kind, 6).download(count, offset)


def test_reserve_never_shrinks_and_growing_loses_the_values(kind):
    data = cleared(kind, 6)
    data.upload(VALUES, 6)
    data.reserve(2)
    assert data.download(6).tolist() == VALUES.tolist()
    if kind is TextureTensorData:
        with pytest.raises(OutOfRangeError, match="cannot grow"):
            data.reserve(8)
    else:
        data.reserve(8)
        assert (data.download(8).tolist(), data.shape) == ([0] * 8, (6,))


def test_upload_grows_only_host_storage(kind, backend):
    data = cleared(kind, 2)
    if backend == "gpu":
        with pytest.raises(OutOfRangeError):
            data.upload(VALUES, 6)
    else:
        data.upload(VALUES, 6)
        assert data.download(data.max_capacity).tolist() == VALUES.tolist()


def test_a_clone_is_independent(kind):
    data = cleared(kind, 6)
    clone = data.clone()
    data.upload(VALUES, 6)
    assert type(clone) is kind and clone.download(6).tolist() == [0] * 6


def test_readback(kind):
    data, calls = cleared(kind, 6), []
    data.async_readback_request()
    data.async_readback_request(calls.append)
    assert calls == [True] and data.is_async_readback_request_done()


@pytest.mark.parametrize("values", [[[1, -2, 2**31 - 1]], 7, []])
def test_pinning_keeps_the_values(kind, values):
    tensor = TensorInt.from_numpy(values)
    data = kind.pin(tensor)
    assert type(data) is kind and data is tensor.tensor_on_device is kind.pin(tensor)
    assert tensor.numpy().tolist() == values
    assert type(ArrayTensorData.pin(tensor, False)) is ArrayTensorData
    assert tensor.numpy().tolist() == values


def test_pinning_gives_storage_to_a_tensor_without(kind, backend):
    tensor = TensorCachingAllocator().alloc([2, 2], "int", backend)
    with pytest.raises(ArgumentError, match="no storage"):
        tensor.numpy()
    kind.pin(tensor)
    assert tensor.numpy().tolist() == [[0, 0], [0, 0]]


def test_array_data_copies_its_source():
    source = VALUES.copy()
    data = ArrayTensorData(TensorShape(2, 2), source, 1)
    source[:] = 0
    assert data.array.tolist() == [1, 2, 3, 4]
    assert ArrayTensorData(TensorShape(5), False).max_capacity == 5
    data.upload(VALUES, sr_count=1, src_offset=5)
    assert data.array[0] == 5 and data.schedule_async_download()
    with pytest.raises(OutOfRangeError):
        ArrayTensorData(TensorShape(2, 2), source, 3)


def test_disposed_array_data():
    data = ArrayTensorData(TensorShape(6))
    assert str(data) == "(CPU array [6])"
    data.dispose()
    data.dispose()
    assert (data.array, str(data)) == (None, "(CPU array [])")
    for use in (lambda: data.max_capacity, lambda: data.reserve(1), lambda: data.upload([1], 1), data.clone):
        with pytest.raises(ArgumentError, match="disposed"):
            use()


def test_burst_data_is_a_window_on_its_source():
    source = VALUES.copy()
    data = BurstTensorData(TensorShape(3), source, 2)
    data.upload([9.0], 1)
    data.dispose()
    assert source.tolist() == [0, 1, 9, 3, 4, 5] and data.download(2, 1).tolist() == [3, 4]
    assert (data.max_capacity, str(data)) == (3, "(CPU burst: [6], offset: 2 uploaded: 3)")
    data.reserve(4)
    assert str(data) == "(CPU burst: [4], offset: 0 uploaded: 4)"
    for array, offset in ((source, 4), (source, -1), (source[::2], 0)):
        with pytest.raises(ArgumentError):
            BurstTensorData(TensorShape(3), array, offset)


def test_converting_to_burst_shares_the_cells():
    data = ArrayTensorData(TensorShape(6))
    data.convert_to_burst_tensor_data(TensorShape(2)).upload(VALUES, 2, 4)
    assert data.array.tolist() == [4, 5, 0, 0, 0, 0]
    with pytest.raises(OutOfRangeError):
        data.convert_to_burst_tensor_data(TensorShape(7))
    array = VALUES.copy()
    assert np.shares_memory(BurstTensorData.pin(TensorFloat.from_numpy(array)).array, array)


@pytest.mark.parametrize("backend", ["gpu"], indirect=True)
def test_gpu_storage(backend):
    data = ArrayTensorData(TensorShape(6), VALUES).convert_to_compute_tensor_data(TensorShape(2, 2))
    assert data.download(data.max_capacity).tolist() == [0, 1, 2, 3]
    assert ComputeTensorData(TensorShape(2), VALUES, 4).download(2).tolist() == [4, 5]
    assert str(data).startswith("GPU<ComputeTensorData>:(2, 2) buffer: 0x")
    assert str(cleared(TextureTensorData, 3)).startswith("GPU<TextureTensorData>:(3) texture: 0x")
    data.dispose()
    with pytest.raises(ArgumentError, match="disposed"):
        data.download(1)
    with pytest.raises(OutOfRangeError):
        TextureTensorData("float", TensorShape(3), 1)
