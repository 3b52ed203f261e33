import pickle
import struct

import numpy as np
import pytest

from gtpipe.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from gtpipe.perception import ElementType, Tensor, TensorBuilder

# Unity's name, its struct code, and a value.
TYPES = [
    ("Byte", "B", 200),
    ("Char", "H", "é"),
    ("Bool", "?", True),
    ("Int", "i", -7),
    ("Uint", "I", 2**32 - 1),
    ("Float", "f", 1.5),
    ("Double", "d", 0.1),
    ("Long", "q", -(2**63)),
]


@pytest.mark.parametrize(("name", "code", "value"), TYPES)
def test_elements_lie_row_major_in_the_buffer(name, code, value):
    tensor = Tensor(name, (2, 3))
    assert (tensor.count, tensor.size, tensor.shape) == (6, 6 * struct.calcsize(code), (2, 3))
    assert tensor.element_type is ElementType(name)
    tensor.set_element_at((1, 0), value)
    stored = ord(value) if name == "Char" else value
    assert bytes(tensor.buffer) == struct.pack(f"<6{code}", 0, 0, 0, stored, 0, 0)
    assert pickle.loads(pickle.dumps(tensor)).get_element_at([1, 0], name) == value


@pytest.mark.parametrize(("shape", "count"), [((), 1), ((0,), 0), ((2, 0, 3), 0)])
def test_scalars_and_empty_tensors(shape, count):
    for tensor in (Tensor("Float", shape), Tensor.from_numpy(np.zeros(shape, np.float32))):
        assert (tensor.shape, tensor.count, len(tensor.buffer)) == (shape, count, 4 * count)


def test_nothing_is_copied():
    buffer = bytearray(8)
    tensor = Tensor(ElementType.INT, [2], buffer)
    for view in (tensor.numpy(), np.asarray(tensor), np.from_dlpack(tensor)):
        Tensor.from_numpy(view).numpy()[1] += 1
    np.array(tensor)[1] = 99
    assert buffer == struct.pack("<2i", 0, 3)


def test_a_strided_array_keeps_its_values():
    assert Tensor.from_numpy(np.arange(4).reshape(2, 2).T).numpy().tolist() == [[0, 2], [1, 3]]


def test_any_nonzero_bool_byte_is_true():
    assert Tensor("Bool", (1,), b"\x07").get_element_at([0]) is True


@pytest.mark.parametrize(
    ("call", "error"),
    [
        (lambda: Tensor("Float", (2,), bytes(7)), ArgumentError),
        (lambda: Tensor("Float", (2,), bytes(12)), ArgumentError),
        (lambda: Tensor("Float", (2,), [1.0, 2.0]), ArgumentTypeError),
        (lambda: Tensor("Float", (-1,)), ArgumentError),
        (lambda: Tensor("Float", (2**62, 4)), ArgumentError),
        (lambda: Tensor("Float", (1.5,)), ArgumentTypeError),
        (lambda: Tensor("Half", (1,)), ArgumentError),
        (lambda: Tensor.from_numpy(np.zeros(1, np.float16)), ArgumentTypeError),
        (lambda: Tensor("Int", (2,)).get_element_at((0, 0)), ArgumentError),
        (lambda: Tensor("Int", (2,)).get_element_at((-1,)), OutOfRangeError),
        (lambda: Tensor("Int", (2,)).get_element_at((2,), "Float"), OutOfRangeError),
        (lambda: Tensor("Int", (2,)).get_element_at((0,), "Uint"), ArgumentTypeError),
        (lambda: Tensor("Int", (2,)).set_element_at((0,), 1.0), ArgumentTypeError),
        (lambda: Tensor("Int", (2,)).set_element_at((0,), True), ArgumentTypeError),
        (lambda: Tensor("Float", (2,)).set_element_at((0,), np.float64(1)), ArgumentTypeError),
        (lambda: Tensor("Float", (2,)).set_element_at((0,), 1e300), ArgumentError),
        (lambda: Tensor("Byte", (2,)).set_element_at((0,), 256), ArgumentError),
        (lambda: Tensor("Char", (2,)).set_element_at((0,), "\U0001f600"), ArgumentError),
        (lambda: Tensor("Byte", (2,), bytes(2)).set_element_at((0,), 1), ArgumentError),
        (lambda: TensorBuilder.to_tensor([0.0, 0.0, 0.0, 1.0]), ArgumentError),
        (lambda: TensorBuilder.to_tensor(np.eye(4)), ArgumentError),
        (lambda: TensorBuilder.to_vector2(Tensor("Float", (3,))), ArgumentError),
        (lambda: TensorBuilder.to_float3x3(Tensor("Float", (9,))), ArgumentError),
        (lambda: TensorBuilder.to_color32(Tensor("Int", (4,))), ArgumentTypeError),
    ],
)
def test_misuse_is_refused(call, error):
    with pytest.raises(error):
        call()


def test_builder_round_trips_and_stores_a_matrix_by_columns():
    assert TensorBuilder.to_color32(TensorBuilder.to_tensor((1, 2, 3, 255))) == (1, 2, 3, 255)
    assert TensorBuilder.to_vector2(TensorBuilder.to_tensor((1, 2.5))) == (1, 2.5)
    assert TensorBuilder.to_vector3(TensorBuilder.to_tensor((1, 2, 3))) == (1, 2, 3)
    matrix = [[1, 2, 3], [4, 5, 6], [7, 8, 9]]
    tensor = TensorBuilder.to_tensor(matrix)
    assert struct.unpack("<9f", tensor.buffer) == (1, 4, 7, 2, 5, 8, 3, 6, 9)
    assert TensorBuilder.to_float3x3(tensor).tolist() == matrix


def test_element_types_are_named_as_in_unity():
    assert Tensor(Tensor.ElementType.FLOAT, [2]).numpy().dtype == np.float32


def test_dlpack_shares_a_buffer_unless_it_is_read_only():
    for buffer, is_shared in (bytearray(b"abcd"), True), (b"abcd", False):
        tensor = Tensor("Byte", [4], buffer)
        taken = np.from_dlpack(tensor)
        assert taken.tobytes() == b"abcd" and np.shares_memory(taken, tensor.numpy()) == is_shared
