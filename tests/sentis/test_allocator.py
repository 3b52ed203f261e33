import tracemalloc
import weakref

import numpy as np
import pytest

from gtpipe.errors import ArgumentError
from gtpipe.sentis import (
    ArrayTensorData,
    BurstTensorData,
    CPUOps,
    DataType,
    DeviceType,
    TensorCachingAllocator,
    TensorFloat,
    TensorInt,
    TensorShape,
)


@pytest.fixture
def allocator():
    return TensorCachingAllocator()


def pinned(allocator, length):
    tensor = allocator.alloc(TensorShape(length), DataType.FLOAT, DeviceType.CPU)
    return tensor, ArrayTensorData.pin(tensor)


def test_the_smallest_free_buffer_that_fits_is_taken_uncleared(allocator):
    tensors, buffers = zip(*(pinned(allocator, length) for length in (100, 4, 10)), strict=True)
    tensors[2][0] = 1.0
    for tensor in tensors:
        tensor.dispose()
    assert allocator.alloc([5], "float", "gpu").tensor_on_device is None
    ints = allocator.alloc([5], "int", "cpu", "internal_to_layer")
    assert (type(ints), ints.allocator, ints.tensor_on_device, ints[0]) == (
        TensorInt,
        allocator,
        buffers[2],
        0x3F800000,
    )
    assert allocator.alloc([5], "float", "cpu").tensor_on_device is buffers[0]
    assert allocator.alloc([5], "float", "cpu").tensor_on_device is None


def test_a_shared_buffer_is_pooled_by_its_last_tensor(allocator):
    first, buffer = pinned(allocator, 6)
    for tensor in (first.shallow_reshape([2, 3]), allocator.alloc([4], "int", buffer), first):
        assert allocator.alloc([1], "float", "cpu").tensor_on_device is None
        allocator.release(tensor, False)
        assert (tensor.tensor_on_device, tensor.allocator) == (None, None)
    assert allocator.alloc([1], "float", "cpu").tensor_on_device is buffer


@pytest.mark.parametrize(
    "share",
    [
        lambda tensor: tensor.numpy()[1:][::2],
        np.from_dlpack,
        lambda tensor: memoryview(tensor.tensor_on_device.array),
        lambda tensor: tensor.tensor_on_device.convert_to_burst_tensor_data([2]),
    ],
)
def test_a_buffer_is_reused_only_once_no_array_shares_it(allocator, share):
    tensor, buffer = pinned(allocator, 6)
    share(tensor)
    tensor.dispose()
    tensor = allocator.alloc([6], "float", "cpu")
    assert tensor.tensor_on_device is buffer
    shared = share(tensor)
    tensor.dispose()
    assert allocator.alloc([6], "float", "cpu").tensor_on_device is None
    del shared


def test_the_users_own_array_is_never_reused(allocator):
    array = np.zeros(6, np.float32)
    allocator.alloc([6], "float", buffer=BurstTensorData([6], array)).dispose()
    assert allocator.alloc([6], "float", "cpu").tensor_on_device is None


def test_a_pooled_buffer_that_is_attached_again_is_not_handed_out(allocator):
    tensor, buffer = pinned(allocator, 6)
    tensor.dispose()
    mine = TensorFloat.zeros([6])
    mine.attach_to_device(buffer)
    assert allocator.alloc([6], "float", "cpu").tensor_on_device is None


@pytest.mark.parametrize("hint", [True, False])
def test_moving_frees_or_pools_the_old_buffer(allocator, hint):
    (tensor, old), new = pinned(allocator, 6), ArrayTensorData([6])
    allocator.move_to_device(tensor, new, old, hint)
    assert (tensor.tensor_on_device, old.array is None) == (new, hint)
    assert allocator.alloc([6], "float", "cpu").tensor_on_device is (None if hint else old)


def test_taking_ownership_strips_the_other_tensors_of_the_buffer(allocator):
    tensor, buffer = pinned(allocator, 6)
    other = tensor.shallow_copy()
    tensor.take_ownership()
    assert other.tensor_on_device is None
    allocator.dispose()
    assert (tensor.allocator, tensor.tensor_on_device, tensor[5]) == (None, buffer, 0)


@pytest.mark.parametrize("keep", [True, False])
def test_reset_disposes_every_tensor(allocator, keep):
    tensor, buffer = pinned(allocator, 6)
    allocator.post_layer_cleanup()
    allocator.reset(keep)
    with pytest.raises(ArgumentError, match="disposed"):
        tensor.numpy()
    assert (buffer.array is not None) == keep
    assert allocator.alloc([6], "float", "cpu").tensor_on_device is (buffer if keep else None)


def test_bad_calls_are_refused(allocator):
    with pytest.raises(ArgumentError, match="another allocator"):
        allocator.release(pinned(TensorCachingAllocator(), 1)[0], False)
    with pytest.raises(ArgumentError, match="needs 7 cells"):
        allocator.alloc([7], "float", ArrayTensorData([6]))
    with pytest.raises(ArgumentError, match="either"):
        allocator.alloc([7], "float")


def test_the_pool_is_bounded(allocator):
    tensors = [pinned(allocator, 1)[0] for _ in range(200)]
    buffers = [weakref.ref(tensor.tensor_on_device) for tensor in tensors]
    allocator.reset(True)
    assert sum(buffer() is not None for buffer in buffers) == 64


@pytest.mark.parametrize("length", [6, 100_000])
def test_results_that_are_never_disposed_do_not_pile_up(length):
    ops, x = CPUOps(), TensorFloat.zeros([length])
    ops.relu(x)
    tracemalloc.start()
    try:
        for _ in range(2000):
            ops.relu(x).numpy()
        held, _ = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert held < 2000 * 50  # an array alone, with no values, takes over 100 bytes
