import copy

import numpy as np
import pytest
from hypothesis import given
from hypothesis.extra.numpy import mutually_broadcastable_shapes

from gtpipe.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from gtpipe.sentis import DimType, SymbolicTensorDim, SymbolicTensorShape, TensorShape

UNKNOWN = SymbolicTensorShape.unknown_shape


def test_a_shape_is_built_from_dims_a_sequence_or_a_shape():
    shape = TensorShape(2, 3, 4)
    assert shape == TensorShape([2, 3, 4]) == TensorShape(shape) == TensorShape(np.array([2, 3, 4])) == (2, 3, 4)
    assert shape != TensorShape(1, 2, 3, 4)
    assert hash(shape) == hash(TensorShape(2, 3, 4))
    assert [str(TensorShape(*dims)) for dims in ([2, 3], [5], [])] == ["(2, 3)", "(5)", "()"]


def test_shape_members():
    shape = TensorShape(2, 3, 4)
    assert (shape.rank, shape.length, shape.max_rank, TensorShape().length) == (3, 24, 8, 1)
    assert (shape[-1], shape.axis(-3), shape.to_array()) == (4, 0, [2, 3, 4])
    assert [shape.strides(axis) for axis in (0, 1, -1)] == [12, 4, 1]
    assert [shape.length_of(1), shape.length_of(0, 2), shape.length_of(3), shape.length_of(2, 1)] == [12, 6, 1, 1]
    assert shape.ravel_index(1, 2, 3) == shape.ravel_index([1, 2, 3]) == 23
    assert TensorShape(2, 0).has_zero_dims() and not shape.has_zero_dims()


@pytest.mark.parametrize("kind", [TensorShape, SymbolicTensorShape])
def test_copies_of_a_shape_are_independent(kind):
    shape = kind(2, 3)
    copies = [kind(shape), copy.copy(shape), copy.deepcopy(shape)]
    shape[-1] = 7
    assert shape == kind(2, 7)
    assert copies == [kind(2, 3)] * 3


@pytest.mark.parametrize(
    ("dims", "method", "arguments", "expected"),
    [
        ((1, 3, 1), "squeeze", (), (3,)),
        ((1, 3, 1), "squeeze", ([],), (3,)),
        ((1, 3, 1), "squeeze", (-1,), (1, 3)),
        ((1, 3, 1), "squeeze", ([0, 2],), (3,)),
        ((3, 4), "unsqueeze", (-1,), (3, 4, 1)),
        ((3, 4), "unsqueeze", ([3, 0],), (1, 3, 4, 1)),
        ((2, 3, 4), "reshape", ([0, -1],), (2, 12)),
        ((0, 3, 4), "reshape", ([3, 4, 0], True), (3, 4, 0)),
        ((1, 1), "reshape", ([],), ()),
        ((2, 3, 4), "flatten", (), (2, 12)),
        ((2, 3, 4), "flatten", (0,), (1, 24)),
        ((2, 3, 4), "flatten", (3,), (24, 1)),
        ((2, 3, 4), "flatten", (-1,), (6, 4)),
        ((), "ones", (3,), (1, 1, 1)),
        ((3, 4), "broadcast_to_rank", (4,), (1, 1, 3, 4)),
        ((0, 5), "broadcast", ((3, 0),), (0, 5)),
        ((2, 3), "concat", ((2, 4), -1), (2, 7)),
        ((2, 3, 4), "reduce", (1,), (2, 1, 4)),
        ((2, 3, 4), "reduce", ([0, -1], False), (3,)),
        ((2, 3, 4), "reduce", (None,), (1, 1, 1)),
        ((2, 3, 4), "transpose", (), (4, 3, 2)),
        ((2, 3, 4), "transpose", ([1, 2, 0],), (3, 4, 2)),
        ((2, 3), "pad", ([1, 0, 2, -1],), (5, 2)),
        ((10, 4), "slice", ([-1], [0], [0], [-3]), (3, 4)),
    ],
)
def test_derived_shapes(dims, method, arguments, expected):
    shape = TensorShape(dims)
    assert getattr(shape, method)(*arguments) == TensorShape(expected)
    assert shape == dims


@pytest.mark.parametrize(
    ("dims", "method", "arguments"),
    [
        ((), "squeeze", ()),
        ((1, 3), "squeeze", (1,)),
        ((1,) * 8, "unsqueeze", (0,)),
        ((2, 3), "reshape", ([4, -1],)),
        ((2, 3), "reshape", ([-1, -1, 6],)),
        ((2, 3), "reshape", ([-2, -3],)),
        ((0, 3), "reshape", ([0, -1], True)),
        ((2, 3), "flatten", (3,)),
        ((2, 3), "broadcast_to_rank", (1,)),
        ((2, 3), "broadcast", ((2,),)),
        ((2, 3), "concat", ((3, 3), 1)),
        ((2, 3), "transpose", ([0, 0],)),
        ((2, 3), "axis", (2,)),
        ((2, 3), "ravel_index", (0, 3)),
    ],
)
def test_impossible_shapes_are_refused(dims, method, arguments):
    with pytest.raises(ArgumentError):
        getattr(TensorShape(dims), method)(*arguments)


@pytest.mark.parametrize("kind", [TensorShape, SymbolicTensorShape])
def test_bad_dims_are_refused(kind):
    with pytest.raises(ArgumentError, match="negative"):
        kind(2, -1)
    with pytest.raises(ArgumentError, match="at most 8"):
        kind([1] * 9)
    with pytest.raises(ArgumentTypeError, match="an integer"):
        kind(2.5)
    with pytest.raises(OutOfRangeError):
        kind(2, 3)[-3]


@given(mutually_broadcastable_shapes(num_shapes=2, max_dims=8, min_side=0))
def test_broadcasting_is_numpys(shapes):
    a, b = shapes.input_shapes
    assert TensorShape(a).broadcast(b) == shapes.result_shape
    assert SymbolicTensorShape(a).broadcast(SymbolicTensorShape(b)).to_tensor_shape() == shapes.result_shape


def test_the_three_kinds_of_dim():
    value, param, unknown = SymbolicTensorDim(3), SymbolicTensorDim("A"), SymbolicTensorDim()
    assert [dim.dim_type for dim in (unknown, value, param)] == list(DimType)
    assert (value.value, param.param) == (3, "A")
    assert [str(dim) for dim in (value, param, unknown)] == ["3", "A", "?"]
    for wrong in (lambda: param.value, lambda: unknown.value, lambda: value.param, lambda: SymbolicTensorDim("AB")):
        with pytest.raises(ArgumentError):
            wrong()


def test_only_values_compare_with_ints():
    three = SymbolicTensorDim(3)
    assert (three == 3, three < 4, three <= 3, three > 2, three >= 3) == (True,) * 5
    assert (three == 4, three < 3, three <= 2, three > 3, three >= 4) == (False,) * 5
    for dim in (SymbolicTensorDim("A"), SymbolicTensorDim()):
        assert not any((dim == 3, dim < 3, dim <= 3, dim > 3, dim >= 3))


def dim(text):
    return SymbolicTensorDim(int(text) if text.isdigit() else text)


@pytest.mark.parametrize(
    "equation",
    """2+3=5 A+0=A 0+A=A A+A=? A+1=? ?+0=?
    5-3=2 A-0=A A-A=0 A-B=? ?-?=? 3-A=?
    2*3=6 A*1=A 1*A=A A*0=0 0*?=0 A*2=? A*A=?
    6/3=2 0/A=0 0/?=0 A/1=A A/A=1 ?/?=? A/2=? 2/A=?""".split(),  # noqa: SIM905
)
def test_dim_arithmetic(equation):
    a, sign, b, _, result = equation
    method = {"+": "__add__", "-": "__sub__", "*": "__mul__", "/": "__truediv__"}[sign]
    assert getattr(dim(a), method)(dim(b)) == dim(result)


def test_ints_count_as_values_and_impossible_values_are_refused():
    two = SymbolicTensorDim(2)
    assert [1 + two, 5 - two, 3 * two, 8 / two] == [3, 3, 6, 4]
    for wrong in (lambda: two - 3, lambda: 3 / two, lambda: two / 0):
        with pytest.raises(ArgumentError):
            wrong()


@pytest.mark.parametrize("case", ["1AA", "A1A", "AAA", "3A3", "?33", "AB?", "A??", "1??", "333"])
def test_dim_broadcasting(case):
    a, b, result = (SymbolicTensorShape(dim(text)) for text in case)
    assert a.broadcast(b) == result


def test_symbolic_shapes_are_equal_only_if_identical():
    shape = SymbolicTensorShape(3, "A", None)
    assert shape == SymbolicTensorShape([SymbolicTensorDim(3), SymbolicTensorDim("A"), SymbolicTensorDim()])
    assert shape.equals(SymbolicTensorShape(shape)) and hash(shape) == hash(SymbolicTensorShape(shape))
    for other in ((3, "B", None), (3, None, None), (3, "A", 5), (3, "A")):
        assert shape != SymbolicTensorShape(other)
    assert SymbolicTensorShape(2, 3) != TensorShape(2, 3) != SymbolicTensorShape(2, 3)
    assert str(shape) == "(3, A, ?)"


def test_only_a_fully_known_shape_converts():
    assert SymbolicTensorShape(TensorShape(2, 3)).to_tensor_shape() == TensorShape(2, 3)
    assert SymbolicTensorShape().is_fully_known()
    for shape in (SymbolicTensorShape(2, "A"), UNKNOWN()):
        with pytest.raises(ArgumentError, match="not fully known"):
            shape.to_tensor_shape()


def test_unknown_rank():
    shape = UNKNOWN()
    shape[2] = 5
    assert (str(shape), shape.rank, shape.has_rank, shape[2]) == ("UnknownShape", 0, False, SymbolicTensorDim())
    assert shape == UNKNOWN() == SymbolicTensorShape(shape) != SymbolicTensorShape()
    assert SymbolicTensorShape(2, 3).broadcast(shape) == shape


def test_compatible_shapes():
    shape = SymbolicTensorShape(3, "A")
    others = UNKNOWN(), SymbolicTensorShape("B", 5), SymbolicTensorShape(4, "A"), SymbolicTensorShape(3)
    assert [shape.is_compatible(other) for other in others] == [True, True, False, False]
    with pytest.raises(ArgumentError, match="do not broadcast"):
        SymbolicTensorShape(2).broadcast(SymbolicTensorShape(3))


def test_the_unknown_dim_has_a_name():
    assert str(SymbolicTensorShape(2, SymbolicTensorDim.UNKNOWN)) == "(2, ?)"
