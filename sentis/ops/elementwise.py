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
from gtpipe.sentis.ops.declaration import Floats, Ints, Numbers, Operand, Result, common_type, op, require
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import broadcast, conflict


def pointwise(formula: Callable[..., Expr], operands: Sequence[Operand | float], is_test: bool = False) -> Result:
    """Apply `formula` to broadcast tensors of one type, and to plain numbers. A test gives Ints."""
    tensors = [value for value in operands if isinstance(value, Operand)]
    if not tensors:
        raise ArgumentTypeError("At least one operand must be a tensor.")
    data_type = common_type(tensors)
    if data_type is DataType.INT and len(tensors) < len(operands):
        raise ArgumentTypeError(f"A plain number goes only with a Float tensor, not with {tensors[0]!r}.")

    def element(index: Index) -> Expr:
        values = (value.broadcast(index) if isinstance(value, Operand) else parameter(value) for value in operands)
        return formula(*values).to(Type.INT) if is_test else formula(*values)

    return Result(DataType.INT if is_test else data_type, broadcast(*(tensor.shape for tensor in tensors)), element)


def elementwise(
    name: str,
    onnx: str | None,
    types: Sequence[Any],
    formula: Callable[..., Expr],
    reference: Callable[..., Any],
    doc: str,
    family: str = __name__,
) -> None:
    """Declare an op whose parameters are those of `formula`, with these annotations."""

    @functools.cache
    def is_test() -> bool:
        one = parameter(1, Type.INT if types[0] == Ints else Type.FLOAT)
        return formula(*[one] * len(types)).type is Type.BOOL

    def rule(**arguments: Operand | float) -> Result:
        return pointwise(formula, list(arguments.values()), is_test())

    untyped = inspect.signature(formula).parameters.values()
    typed = [entry.replace(annotation=type) for entry, type in zip(untyped, types, strict=True)]
    rule.__name__, rule.__doc__, rule.__module__ = name, doc, family
    vars(rule)["__signature__"] = inspect.Signature(typed)
    op(onnx, reference, elementwise=True)(rule)


def _divide_numpy(a: HostArray, b: HostArray | float) -> Any:
    if isinstance(b, float):
        return a * (np.float32(1) / np.float32(b))
    if a.dtype.kind == "f":
        return a / b
    return np.where(b == 0, 0, np.trunc(a / np.where(b == 0, 1, b))).astype(np.int64).astype(np.int32)


@op("Div", _divide_numpy, elementwise=True)
def div(a: Numbers, b: Numbers | float) -> Result:
    """a / b. Ints divide toward zero. A plain b multiplies by its reciprocal.

    Unlike Unity, which leaves it undefined, an Int divided by 0 gives 0.
    """
    return pointwise((lambda a, b: a * (1.0 / b)) if isinstance(b, float) else Expr.__truediv__, [a, b])


def _modulo(a: Expr, b: Expr) -> Expr:
    rest = functions.remainder(a, b)
    return where(rest.ne(0) & ((rest ^ b) < 0), rest + b, rest)


def _sign(x: Expr) -> Expr:
    one = expr.constant(1, x.type)
    return where(x > 0, one, where(x < 0, -one, x))


erf_numpy = np.vectorize(math.erf, [np.float64])

_EITHER = [Numbers | float, Numbers | float]
_BOTH = [Numbers, Numbers]

# fmt: off
elementwise("add", "Add", _EITHER, lambda a, b: a + b, lambda a, b: a + b, "a + b.")
elementwise("sub", "Sub", _EITHER, lambda a, b: a - b, lambda a, b: a - b, "a - b.")
elementwise("mul", "Mul", _EITHER, lambda a, b: a * b, lambda a, b: a * b, "a * b.")
elementwise("mod", "Mod", [Ints, Ints], _modulo, np.mod,
            "The remainder with the sign of b.\n\nUnlike Unity, which leaves it undefined, b = 0 gives 0.")
elementwise("f_mod", "Mod", _BOTH, functions.remainder, np.fmod,
            "The remainder with the sign of a.\n\nUnlike Unity, which leaves it undefined, an Int b = 0 gives 0.")

elementwise("greater", "Greater", _BOTH, lambda a, b: a > b, np.greater, "1 where a > b, else 0.")
elementwise("greater_or_equal", "GreaterOrEqual", _BOTH, lambda a, b: a >= b, np.greater_equal,
            "1 where a >= b, else 0.")
elementwise("less", "Less", _BOTH, lambda a, b: a < b, np.less, "1 where a < b, else 0.")
elementwise("less_or_equal", "LessOrEqual", _BOTH, lambda a, b: a <= b, np.less_equal, "1 where a <= b, else 0.")
elementwise("equal", "Equal", _BOTH, lambda a, b: a.eq(b), np.equal, "1 where a == b, else 0.")
elementwise("and_", "And", [Ints, Ints], lambda a, b: a & b, np.bitwise_and, "Bitwise and.")
elementwise("or_", "Or", [Ints, Ints], lambda a, b: a | b, np.bitwise_or, "Bitwise or.")
elementwise("xor", "Xor", [Ints, Ints], lambda a, b: a ^ b, np.bitwise_xor, "Bitwise exclusive or.")
elementwise("not_", "Not", [Ints], lambda x: x.eq(0), np.logical_not, "1 where x is 0, else 0.")
elementwise("is_nan", "IsNaN", [Floats], lambda x: x.ne(x), np.isnan, "1 where x is NaN, else 0.")

elementwise("abs", "Abs", [Numbers], functions.absolute, np.abs, "The absolute value.")
elementwise("neg", "Neg", [Numbers], lambda x: -x, np.negative, "-x.")
elementwise("sign", "Sign", [Numbers], _sign, np.sign, "-1, 0 or 1.")
elementwise("ceil", "Ceil", [Floats], lambda x: primitive("ceil", x), np.ceil, "x rounded up.")
elementwise("floor", "Floor", [Floats], functions.floor, np.floor, "x rounded down.")
elementwise("round", "Round", [Floats], lambda x: primitive("rint", x), np.rint,
            "The nearest integer; halves go to even.")
elementwise("sqrt", "Sqrt", [Floats], functions.sqrt, np.sqrt, "The square root.")
elementwise("square", None, [Floats], lambda x: x * x, np.square, "x * x.")
elementwise("reciprocal", "Reciprocal", [Floats], lambda x: 1.0 / x, np.reciprocal, "1 / x.")
elementwise("clip", "Clip", [Floats, float, float], lambda x, min, max: clamp(x, min, max), np.clip,
            "x held between min and max; max wins if they cross.")
elementwise("exp", "Exp", [Floats], functions.exp, np.exp, "e to the power of x.")
elementwise("log", "Log", [Floats], functions.log, np.log, "The natural logarithm.")
elementwise("erf", "Erf", [Floats], functions.erf, erf_numpy, "The error function.")
# fmt: on

_NEAR_ZERO = "\n\nUnlike Unity's, it keeps its relative accuracy near 0."
for _name, _doc in {
    "sin": "The sine.",
    "cos": "The cosine.",
    "tan": "The tangent.",
    "asin": "The arcsine.",
    "acos": "The arccosine.",
    "atan": "The arctangent.",
    "sinh": "The hyperbolic sine." + _NEAR_ZERO,
    "cosh": "The hyperbolic cosine.",
    "tanh": "The hyperbolic tangent.",
    "asinh": "The inverse hyperbolic sine." + _NEAR_ZERO,
    "acosh": "The inverse hyperbolic cosine.",
    "atanh": "The inverse hyperbolic tangent." + _NEAR_ZERO,
}.items():
    elementwise(_name, _name.title(), [Floats], getattr(functions, _name), getattr(np, _name), _doc)


@op(
    "IsInf",
    lambda x, detect_negative, detect_positive: np.isinf(x) & np.where(x < 0, detect_negative, detect_positive),
    elementwise=True,
)
def is_inf(x: Floats, detect_negative: bool, detect_positive: bool) -> Result:
    """1 where x is an infinity of a sign that is asked for, else 0."""
    infinities = -math.inf if detect_negative else math.nan, math.inf if detect_positive else math.nan
    return pointwise(lambda x, low, high: x.eq(low) | x.eq(high), [x, *infinities], is_test=True)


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


def _over_list(
    tensors: Sequence[Operand], combine: Callable[[Expr, Expr], Expr], each: Callable[[Expr], Expr] = lambda x: x
) -> Result:
    require(len(tensors) > 0, "tensors", "hold at least one tensor", tensors)
    return pointwise(lambda *values: functools.reduce(combine, map(each, values)), tensors)


@op("Sum", lambda tensors: functools.reduce(np.add, tensors), elementwise=True)
def _sum(tensors: Sequence[Floats]) -> Result:
    """The elementwise sum of a list.

    Unlike Unity, a list of one gives that tensor.
    """
    return _over_list(tensors, Expr.__add__)


@op("Mean", lambda tensors: sum(x * np.float32(1 / len(tensors)) for x in tensors), elementwise=True)
def mean(tensors: Sequence[Floats]) -> Result:
    """The elementwise mean of a list.

    Unlike Unity, a list of one gives that tensor.
    """
    return _over_list(tensors, Expr.__add__, lambda x: x * (1 / len(tensors)))


@op("Min", lambda tensors: functools.reduce(np.minimum, tensors), elementwise=True)
def _min(tensors: Sequence[Numbers]) -> Result:
    """The elementwise minimum of a list.

    Unlike Unity, a list of one gives that tensor.
    """
    return _over_list(tensors, expr.minimum)


@op("Max", lambda tensors: functools.reduce(np.maximum, tensors), elementwise=True)
def _max(tensors: Sequence[Numbers]) -> Result:
    """The elementwise maximum of a list.

    Unlike Unity, a list of one gives that tensor.
    """
    return _over_list(tensors, expr.maximum)


def _scale_bias_numpy(x: HostArray, s: HostArray, b: HostArray) -> Any:
    return np.moveaxis(np.moveaxis(x, 1, -1) * s + b, -1, 1)


@op(None, _scale_bias_numpy, elementwise=True, channels_first=True)
def scale_bias(x: Floats, s: Floats, b: Floats) -> Result:
    """x * s[c] + b[c], where c is the index on axis 1."""
    require(x.rank >= 2, "x", "have a batch axis and a channel axis", x)
    for name, values in (("s", s), ("b", b)):
        fits = values.rank == 1 and not conflict(values.shape[0], x.shape[1])
        require(fits, name, f"have one value for each channel of {x!r}", values)
    return Result(x.data_type, x.shape, lambda index: x[index] * s[index[1:2]] + b[index[1:2]])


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
    """x as Float or Int. Floats go toward zero.

    Unlike Unity, which leaves them undefined, Floats out of range saturate, and NaN gives 0.
    """
    return Result(to_type, x.shape, lambda index: x[index].to(Type.of(to_type)))


@op("Identity", np.copy, elementwise=True, moves_only=True)
def copy(x: Numbers) -> Result:
    """A copy of x."""
    return Result(x.data_type, x.shape, x.__getitem__)
