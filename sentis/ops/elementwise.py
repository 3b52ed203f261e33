"""Ops that compute each element from the operands' elements at the same place, with broadcasting."""

import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gtpipe.errors import ArgumentTypeError
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph import expr, functions
from gtpipe.sentis.graph.expr import INT_MAX, INT_MIN, Expr, Index, Type, clamp, parameter, primitive, where
from gtpipe.sentis.ops.declaration import (
    EXPRESSION_TYPES,
    Floats,
    Ints,
    Numbers,
    Operand,
    Result,
    common_type,
    op,
    register,
    require,
)
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import broadcast


def elementwise(
    name: str,
    onnx: str | None,
    types: Sequence[Any],
    formula: Callable[..., Expr],
    reference: Callable[..., Any],
    doc: str,
) -> None:
    """Declare an op whose parameters are those of `formula`, with these annotations."""

    def rule(**arguments: Operand | float) -> Result:
        tensors = [value for value in arguments.values() if isinstance(value, Operand)]
        if not tensors:
            raise ArgumentTypeError("At least one operand must be a tensor.")
        data_type = common_type(tensors)
        if data_type is DataType.INT and len(tensors) < len(arguments):
            raise ArgumentTypeError(f"A plain number goes only with a Float tensor, not with {tensors[0]!r}.")

        def element(index: Index) -> Expr:
            values = (
                value.broadcast(index) if isinstance(value, Operand) else parameter(value, Type.FLOAT)
                for value in arguments.values()
            )
            result = formula(*values)
            return result.to(Type.INT) if result.type is Type.BOOL else result

        is_test = formula(*[parameter(1, tensors[0].type)] * len(arguments)).type is Type.BOOL
        shape = broadcast(*(tensor.shape for tensor in tensors))
        return Result(DataType.INT if is_test else data_type, shape, element)

    rule.__doc__ = doc
    untyped = inspect.signature(formula).parameters.values()
    typed = [entry.replace(annotation=type) for entry, type in zip(untyped, types, strict=True)]
    register(name, rule, inspect.Signature(typed), onnx=onnx, reference=reference, elementwise=True)


def _divide(a: Expr, b: Expr) -> Expr:
    return a * (1.0 / b) if b.op == "parameter" else a / b


def _divide_numpy(a: HostArray, b: HostArray | float) -> Any:
    if isinstance(b, float):
        return a * (np.float32(1) / np.float32(b))
    if a.dtype.kind == "f":
        return a / b
    return np.where(b == 0, 0, np.trunc(a / np.where(b == 0, 1, b))).astype(np.int64).astype(np.int32)


def _named(function: str) -> Callable[[Expr], Expr]:
    return lambda x: primitive(function, x)


_EITHER = [Numbers | float, Numbers | float]
_BOTH = [Numbers, Numbers]

# fmt: off
elementwise("add", "Add", _EITHER, lambda a, b: a + b, lambda a, b: a + b, "a + b.")
elementwise("sub", "Sub", _EITHER, lambda a, b: a - b, lambda a, b: a - b, "a - b.")
elementwise("mul", "Mul", _EITHER, lambda a, b: a * b, lambda a, b: a * b, "a * b.")
elementwise("div", "Div", [Numbers, Numbers | float], _divide, _divide_numpy,
            "a / b. Ints divide toward zero, and give 0 where b is 0.")

elementwise("greater", "Greater", _BOTH, lambda a, b: a > b, np.greater, "1 where a > b, else 0.")
elementwise("greater_or_equal", "GreaterOrEqual", _BOTH, lambda a, b: a >= b, np.greater_equal,
            "1 where a >= b, else 0.")
elementwise("less", "Less", _BOTH, lambda a, b: a < b, np.less, "1 where a < b, else 0.")
elementwise("less_or_equal", "LessOrEqual", _BOTH, lambda a, b: a <= b, np.less_equal, "1 where a <= b, else 0.")
elementwise("equal", "Equal", _BOTH, lambda a, b: a.eq(b), np.equal, "1 where a == b, else 0.")
elementwise("and_", "And", [Ints, Ints], lambda a, b: a & b, np.bitwise_and, "Bitwise and.")
elementwise("or_", "Or", [Ints, Ints], lambda a, b: a | b, np.bitwise_or, "Bitwise or.")
elementwise("not_", "Not", [Ints], lambda x: x.eq(0), np.logical_not, "1 where x is 0, else 0.")
elementwise("is_nan", "IsNaN", [Floats], lambda x: x.ne(x), np.isnan, "1 where x is NaN, else 0.")

elementwise("abs", "Abs", [Numbers], functions.absolute, np.abs, "The absolute value.")
elementwise("neg", "Neg", [Numbers], lambda x: -x, np.negative, "-x.")
elementwise("ceil", "Ceil", [Floats], _named("ceil"), np.ceil, "The nearest whole number upward.")
elementwise("floor", "Floor", [Floats], _named("floor"), np.floor, "The nearest whole number downward.")
elementwise("round", "Round", [Floats], _named("rint"), np.rint, "The nearest whole number; halves go to even.")
elementwise("sqrt", "Sqrt", [Floats], _named("sqrt"), np.sqrt, "The square root.")
elementwise("square", None, [Floats], lambda x: x * x, np.square, "x * x.")
elementwise("reciprocal", "Reciprocal", [Floats], lambda x: 1.0 / x, np.reciprocal, "1 / x.")
elementwise("clip", "Clip", [Floats, float, float], lambda x, min, max: clamp(x, min, max), np.clip,
            "x held between min and max; max wins if they cross.")
elementwise("relu", "Relu", [Floats], lambda x: expr.maximum(x, 0.0), lambda x: np.maximum(x, 0), "max(x, 0).")
elementwise("exp", "Exp", [Floats], functions.exp, np.exp, "e to the power of x.")
elementwise("log", "Log", [Floats], functions.log, np.log, "The natural logarithm.")
elementwise("tanh", "Tanh", [Floats], functions.tanh, np.tanh, "The hyperbolic tangent.")
elementwise("erf", "Erf", [Floats], functions.erf, np.vectorize(math.erf, [np.float32]), "The error function.")
# fmt: on


@op("Pow", lambda a, b: np.power(a.astype(np.float64), b.astype(np.float32)).astype(np.float32), elementwise=True)
def _pow(a: Floats, b: Numbers) -> Result:
    """a to the power of b.

    Unlike Unity's GPU backends, a negative base with a fractional exponent gives NaN.
    """
    return Result(
        DataType.FLOAT,
        broadcast(a.shape, b.shape),
        lambda index: functions.power(a.broadcast(index), b.broadcast(index).to(Type.FLOAT)),
    )


def _over_list(tensors: Sequence[Operand], combine: Callable[[Expr, Expr], Expr]) -> Result:
    require(len(tensors) > 0, "tensors", "hold at least one tensor", tensors)
    return Result(
        common_type(tensors),
        broadcast(*(tensor.shape for tensor in tensors)),
        lambda index: functools.reduce(combine, (tensor.broadcast(index) for tensor in tensors)),
    )


@op("Min", lambda tensors: functools.reduce(np.minimum, tensors), elementwise=True)
def _min(tensors: Sequence[Numbers]) -> Result:
    """The elementwise minimum of a list."""
    return _over_list(tensors, expr.minimum)


@op("Max", lambda tensors: functools.reduce(np.maximum, tensors), elementwise=True)
def _max(tensors: Sequence[Numbers]) -> Result:
    """The elementwise maximum of a list."""
    return _over_list(tensors, expr.maximum)


@op("Where", np.where, elementwise=True)
def _where(c: Ints, a: Numbers, b: Numbers) -> Result:
    """a where c is not 0, else b."""
    return Result(
        common_type([a, b]),
        broadcast(c.shape, a.shape, b.shape),
        lambda index: where(c.broadcast(index).eq(0), b.broadcast(index), a.broadcast(index)),
    )


def _cast_numpy(x: HostArray, to_type: DataType) -> HostArray:
    if to_type is DataType.INT:
        x = np.clip(np.nan_to_num(x.astype(np.float64), posinf=math.inf, neginf=-math.inf), INT_MIN, INT_MAX)
    return x.astype(to_type.dtype)


@op("Cast", _cast_numpy, elementwise=True)
def cast(x: Numbers, to_type: DataType) -> Result:
    """x as Float or Int. Floats go toward zero and saturate, and NaN gives 0."""
    return Result(to_type, x.shape, lambda index: x[index].to(EXPRESSION_TYPES[to_type]))


@op("Identity", np.copy, elementwise=True, moves_only=True)
def copy(x: Numbers) -> Result:
    """A copy of x."""
    return Result(x.data_type, x.shape, x.__getitem__)
