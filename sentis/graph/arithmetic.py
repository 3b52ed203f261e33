"""NumPy's arithmetic, written in ops. It is what the operators and methods of a traced tensor do.

Each function gives NumPy's result in 32 bits, or raises. At least one of its operands is a symbol.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gtpipe.errors import ArgumentError, ArgumentTypeError
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.expr import INT_MAX, INT_MIN
from gtpipe.sentis.ops.declaration import Operand
from gtpipe.sentis.shape import wrap_axes
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import SymbolicTensorDim
from gtpipe.sentis.tensor import Tensor

if TYPE_CHECKING:
    from gtpipe.sentis.graph.tracing import Symbol

Axes = int | Sequence[int] | None
Binary = Callable[[Any, Any], "Symbol"]
FLOAT, INT = DataType.FLOAT, DataType.INT


def as_array(value: Any) -> HostArray:
    """Return a number, an array or rows of numbers as an array. Raises for anything else."""
    if isinstance(value, SymbolicTensorDim):
        if not value.is_value:
            raise ArgumentError(f"The length {value} varies between captures, so it is not a number yet.")
        value = value.value
    try:
        array = value.numpy() if isinstance(value, Tensor) else np.asarray(value)
    except ValueError:
        array = np.asarray(None)
    if array.dtype.kind not in "buif":
        raise ArgumentTypeError(f"A traced tensor goes with tensors, numbers and arrays of numbers, not {value!r:.80}.")
    return array


def is_float(value: Any) -> bool:
    """Whether a symbol or a constant holds floats."""
    return value.data_type is FLOAT if isinstance(value, Operand) else as_array(value).dtype.kind == "f"


def _as_type(values: Sequence[Any], data_type: DataType, beside: Any = None) -> list["Symbol"]:
    """Turn symbols and constants into symbols of one type."""
    symbol: Any = next(each for each in (*values, beside) if isinstance(each, Operand))
    symbols: list[Any] = [each if isinstance(each, Operand) else symbol.like(each, data_type) for each in values]
    return [each if each.data_type is data_type else each.apply("cast", data_type) for each in symbols]


def promoted(*values: Any, beside: Any = None) -> list["Symbol"]:
    """Turn symbols and constants into symbols of one type: Float if any of them is. One may be the symbol `beside`."""
    return _as_type(values, FLOAT if any(map(is_float, values)) else INT, beside)


def astype(x: "Symbol", dtype: Any) -> "Symbol":
    if not isinstance(dtype, DataType):
        wanted = np.dtype(dtype)
        if wanted.kind == "b":
            return x if x.is_bool else x != 0
        if wanted.kind not in "if" or wanted.itemsize < 4:
            raise ArgumentError(
                f"A traced tensor holds float32 or int32, not {wanted}. To store it so, add a 'cast' step after this."
            )
        dtype = FLOAT if wanted.kind == "f" else INT
    return x if x.data_type is dtype and not x.is_bool else x.apply("cast", dtype)


def _of_numbers(name: str, sign: str) -> Binary:
    def compute(a: Any, b: Any) -> "Symbol":
        x, y = promoted(a, b)
        if x.is_bool and y.is_bool:
            raise ArgumentTypeError(f"`{sign}` does not take two booleans. Use `|`, `&` or `^`, or .astype(int) first.")
        return x.apply(name, y)

    return compute


add, subtract = _of_numbers("add", "+"), _of_numbers("sub", "-")


def multiply(a: Any, b: Any) -> "Symbol":
    x, y = promoted(a, b)
    return x.apply("and_" if x.is_bool and y.is_bool else "mul", y)


def divide(a: Any, b: Any) -> "Symbol":
    x, y = _as_type((a, b), FLOAT)
    return x.apply("div", y)


def _truncated_rest(x: "Symbol", y: "Symbol") -> tuple["Symbol", "Symbol"]:
    """The remainder with the sign of x, and whether its sign differs from y's."""
    rest = x.apply("f_mod", y)
    return rest, (rest != 0) & ((rest < 0) ^ (y < 0))


def remainder(a: Any, b: Any) -> "Symbol":
    x, y = promoted(a, b)
    if x.data_type is INT:
        return x.apply("mod", y)
    rest, has_other_sign = _truncated_rest(x, y)
    return where(has_other_sign, rest + y, rest)


def floor_divide(a: Any, b: Any) -> "Symbol":
    x, y = promoted(a, b)
    rest, has_other_sign = _truncated_rest(x, y)
    if x.data_type is INT:
        return x.apply("div", y) - has_other_sign
    # Flooring x / y would make 10 of 1 // 0.1, which is 9.
    return where(y == 0, x / y, ((x - rest) / y - has_other_sign).round())


def power(a: Any, b: Any) -> "Symbol":
    exponent = None if isinstance(b, Operand) or as_array(b).ndim else as_array(b).item()
    x, y = promoted(a, b)
    if x.data_type is FLOAT:
        return x * x if exponent == 2 else x.sqrt() if exponent == 0.5 else x.apply("pow", y)
    if exponent is None or exponent < 0:
        raise ArgumentTypeError("Integers take `**` only with a constant of 0 or more. Make one operand a float.")
    x, result = x.astype(INT), filled_like(x.astype(INT), 1)
    for bit in f"{exponent:b}":
        result = result * result * x if bit == "1" else result * result
    return result


def matmul(a: Any, b: Any) -> "Symbol":
    x, y = promoted(a, b)
    if x.data_type is INT:
        raise ArgumentTypeError("`@` takes floats. Use .astype(float).")
    return x.apply("mat_mul", y)


def _is_whole(value: Any) -> bool:
    """Whether a symbol or a constant holds only what an int32 can."""
    if isinstance(value, Operand):
        return value.data_type is INT
    array = as_array(value).astype(np.float64)
    return bool(((array == np.floor(array)) & (array >= INT_MIN) & (array <= INT_MAX)).all())


def _comparison(name: str) -> Binary:
    def compare(a: Any, b: Any) -> "Symbol":
        # As floats, large ids would be equal to their neighbours.
        x, y = _as_type((a, b), INT) if _is_whole(a) and _is_whole(b) else promoted(a, b)
        return x.apply(name, y)

    return compare


less, less_equal, equal = _comparison("less"), _comparison("less_or_equal"), _comparison("equal")
greater, greater_equal = _comparison("greater"), _comparison("greater_or_equal")


def not_equal(a: Any, b: Any) -> "Symbol":
    return ~equal(a, b)


def _bitwise(name: str, sign: str) -> Binary:
    def compute(a: Any, b: Any) -> "Symbol":
        x, y = promoted(a, b)
        if x.data_type is FLOAT:
            raise ArgumentTypeError(f"`{sign}` takes booleans or integers. Compare first: (a > 0) {sign} (b > 0).")
        return x.apply(name, y)

    return compute


bitwise_and, bitwise_or, bitwise_xor = _bitwise("and_", "&"), _bitwise("or_", "|"), _bitwise("xor", "^")


def _power_of_two(x: Any, count: Any) -> int:
    if is_float(x) or not isinstance(count, int | np.integer) or not 0 <= count <= 30:
        raise ArgumentTypeError("`<<` and `>>` shift integers by a constant from 0 to 30.")
    return 1 << int(count)


def left_shift(a: Any, b: Any) -> "Symbol":
    return multiply(a, _power_of_two(a, b))


def right_shift(a: Any, b: Any) -> "Symbol":
    return floor_divide(a, _power_of_two(a, b))


def invert(x: "Symbol") -> "Symbol":
    # A column of 0 and 1 looks like any other integers, so flipping its bits would pass unnoticed.
    if not x.is_bool:
        raise ArgumentTypeError("`~` takes the result of a comparison. Write x == 0, or x ^ -1 to flip bits.")
    return x.apply("not_")


def negative(x: "Symbol") -> "Symbol":
    if x.is_bool:
        raise ArgumentTypeError("`-` does not take booleans. Use `~`, or .astype(int) first.")
    return x.apply("neg")


def truth(value: Any, beside: Any = None) -> "Symbol":
    """Return booleans that say where a symbol or a constant is not 0."""
    given = value if isinstance(value, Operand) else as_array(value) != 0
    return promoted(given, beside=beside)[0].astype(bool)


def where(condition: Any, x: Any, y: Any) -> "Symbol":
    chosen, other = promoted(x, y, beside=condition)
    is_int = isinstance(condition, Operand) and condition.data_type is INT
    test: Symbol = condition if is_int else truth(condition, chosen)
    return test.apply("where", chosen, other)


def filled_like(x: "Symbol", value: Any) -> "Symbol":
    """Return a tensor of x's type and shape, which may not be known yet, that holds `value`."""
    return where(False, x, as_array(value).astype(bool if x.is_bool else x.data_type.dtype))


def _extreme(name: str) -> Binary:
    def choose(a: Any, b: Any) -> "Symbol":
        # The op keeps a NaN only from its first operand.
        a, b = (a, b) if isinstance(a, Operand) else (b, a)
        x, y = promoted(a, b)
        result = x.apply_to_list(name, [y])
        may_be_nan = is_float(b) and (isinstance(b, Operand) or np.isnan(as_array(b)).any())
        return where(y.apply("is_nan"), y, result) if may_be_nan else result

    return choose


minimum, maximum = _extreme("min"), _extreme("max")


def clip(x: Any, low: Any, high: Any) -> "Symbol":
    (held,) = promoted(x, beside=low if isinstance(low, Operand) else high)
    bounds = -math.inf if low is None else low, math.inf if high is None else high
    if is_float(x) and all(isinstance(each, int | float) and not math.isnan(each) for each in bounds):
        return held.apply("clip", *map(float, bounds))
    held = held if low is None else maximum(held, low)
    return held if high is None else minimum(held, high)


def axes_in(axis: Axes, rank: int) -> list[int]:
    """Return the axes that NumPy's `axis` means, none of them negative."""
    return list(range(rank) if axis is None else wrap_axes(axis if isinstance(axis, Sequence) else [axis], rank))


def reduced(x: "Symbol", name: str, axis: Axes, keepdims: bool) -> "Symbol":
    """Apply the op `reduce_<name>`, for which no axes would mean all."""
    axes = axes_in(axis, x.rank)
    return x.apply(f"reduce_{name}", axes, bool(keepdims)) if axes else x


def reduced_to_extreme(x: "Symbol", name: str, axis: Axes, keepdims: bool) -> "Symbol":
    """Take the "min" or the "max". The ops pass over NaN and stop at the last finite float, so that is put right."""
    reduce = functools.partial(reduced, axis=axis, keepdims=keepdims)
    if x.data_type is INT:
        return reduce(x, name)
    start = math.inf if name == "min" else -math.inf
    found = reduce(where(x.apply("is_nan"), 2, x != start), "max")
    return where(found == 1, reduce(x, name), where(found == 2, math.nan, start))
