"""Typed scalar expressions: what one output element is, in terms of its index.

Equal expressions are one object, so sharing needs no later pass. Index arithmetic is kept as sums of
multiples with known bounds, which lets needless clamps and a reshape's divisions cancel as they are built.
"""

import math
import operator
import threading
import weakref
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from enum import Enum
from typing import Any

import numpy as np

from gtpipe.sentis.enums import DataType


class Type(Enum):
    """The type of an expression. An INDEX is an integer with known bounds, which addresses memory."""

    FLOAT = "float32"
    INT = "int32"
    BOOL = "bool"
    INDEX = "index"

    @staticmethod
    def of(data_type: DataType) -> "Type":
        """Return the type of a tensor's elements."""
        return Type.FLOAT if data_type is DataType.FLOAT else Type.INT


INT_MIN, INT_MAX = -(2**31), 2**31 - 1
_ANY_INT = INT_MIN, INT_MAX
FLOAT_MAX = float(np.finfo(np.float32).max)
_UNROLLED_TERMS = 9


class Expr:
    """One scalar value.

    `op` names a primitive that each backend can print, and `detail` is what that needs besides `args`. An index lies
    between `low` and `high`, inclusive. `variables` are the loop variables that the value depends on.
    """

    __slots__ = ("__weakref__", "args", "detail", "high", "low", "op", "type", "variables")

    def __init__(self, op: str, type: Type, args: tuple["Expr", ...], detail: Any, bounds: tuple[int, int]) -> None:
        self.op, self.type, self.args, self.detail = op, type, args, detail
        self.low, self.high = bounds
        self.variables: frozenset[Expr] = frozenset().union(*(arg.variables for arg in args))
        if op == "variable":
            self.variables = frozenset([self])
        elif op == "fold":
            self.variables -= {args[0]}

    def __add__(self, other: "Value") -> "Expr":
        return _sum((self, 1), (other, 1)) if self.type is Type.INDEX else primitive("add", self, other)

    def __sub__(self, other: "Value") -> "Expr":
        return _sum((self, 1), (other, -1)) if self.type is Type.INDEX else primitive("sub", self, other)

    def __rsub__(self, other: float) -> "Expr":
        return constant(other, self.type) - self

    def __mul__(self, other: "Value") -> "Expr":
        if self.type is Type.INDEX and isinstance(other, int):
            return _sum((self, other))
        return primitive("mul", self, other)

    __radd__ = __add__
    __rmul__ = __mul__

    def __neg__(self) -> "Expr":
        return primitive("neg", self) if self.type is Type.FLOAT else 0 - self

    def __truediv__(self, other: "Value") -> "Expr":
        """Float division, or int32 division toward zero in which x / 0 is 0."""
        return primitive("div", self, other)

    def __rtruediv__(self, other: float) -> "Expr":
        return primitive("div", other, self)

    def __floordiv__(self, divisor: int) -> "Expr":
        """Divide an index that is not negative. Terms that are multiples of the divisor need no division."""
        if self.type is not Type.INDEX or self.low < 0 or divisor <= 0:
            raise ValueError("// takes an index that cannot be negative, and a positive divisor.")
        multiples, offset = terms(self)
        exact = [(atom, factor // divisor) for atom, factor in multiples.items() if factor % divisor == 0]
        quotient = _sum(*exact, (offset // divisor, 1))
        rest = self - quotient * divisor
        if rest.low // divisor == rest.high // divisor:
            return _within(quotient + rest.low // divisor, self.low // divisor, self.high // divisor)
        if rest.low < 0:
            quotient, rest = constant(0, Type.INDEX), self
        bounds = rest.low // divisor, rest.high // divisor
        quotient += make("div", Type.INDEX, (rest, constant(divisor, Type.INDEX)), bounds=bounds)
        return _within(quotient, self.low // divisor, self.high // divisor)

    def __mod__(self, divisor: int) -> "Expr":
        quotient = self // divisor
        rest = self - quotient * divisor
        if rest.low >= 0 and rest.high < divisor:
            return rest
        multiples, offset = terms(rest)
        return make("sum", Type.INDEX, tuple(multiples), (tuple(multiples.values()), offset), (0, divisor - 1))

    def __lt__(self, other: "Value") -> "Expr":
        return _compare("lt", self, other)

    def __le__(self, other: "Value") -> "Expr":
        return _compare("le", self, other)

    def __gt__(self, other: "Value") -> "Expr":
        return _compare("lt", other, self)

    def __ge__(self, other: "Value") -> "Expr":
        return _compare("le", other, self)

    def eq(self, other: "Value") -> "Expr":
        """Test for equality. `==` compares the expressions themselves, so that they can be keys."""
        return _compare("eq", self, other)

    def ne(self, other: "Value") -> "Expr":
        return ~self.eq(other)

    def __and__(self, other: "Value") -> "Expr":
        return _logic("and", self, other, neutral=True)

    def __or__(self, other: "Value") -> "Expr":
        return _logic("or", self, other, neutral=False)

    def __xor__(self, other: "Value") -> "Expr":
        return primitive("xor", self, other)

    def __lshift__(self, count: int) -> "Expr":
        return primitive("shl", self, count)

    def __rshift__(self, count: "Value") -> "Expr":
        """Shift right, keeping the sign."""
        return primitive("shr", self, count)

    def __invert__(self) -> "Expr":
        return constant(not self.detail, Type.BOOL) if self.op == "constant" else primitive("not", self)

    def __bool__(self) -> bool:
        raise TypeError("An expression has no truth value yet: use where().")

    def to(self, type: Type) -> "Expr":
        """Convert to another type. Floats go toward zero and saturate, and NaN gives 0."""
        if type is self.type:
            return self
        if self.type is Type.FLOAT:
            if type is not Type.INT:
                raise TypeError("A Float converts only to an Int. For an index, use to_index().")
            in_range = clamp(where(self.eq(self), self, 0.0), float(INT_MIN), 2147483520.0)
            return where(self >= 2.0**31, INT_MAX, make("convert", type, (in_range,)))
        if self.op == "constant":
            return constant(self.detail, type)
        if self.op == "convert" and self.type is Type.INDEX and self.args[0].type is type is Type.INT:
            return self.args[0]
        return make("convert", type, (self,))


Value = Expr | float
Index = tuple[Expr, ...]

_interned: "weakref.WeakValueDictionary[Any, Expr]" = weakref.WeakValueDictionary()
_interning = threading.Lock()


def make(op: str, type: Type, args: Index = (), detail: Any = None, bounds: tuple[int, int] = _ANY_INT) -> Expr:
    """Return the one expression with these fields, creating it if need be. Nothing is simplified."""
    # hex() tells -0.0 from 0.0, and makes NaN equal to itself.
    key = op, type, args, detail.hex() if isinstance(detail, float) else detail, bounds
    with _interning:
        if (expr := _interned.get(key)) is None:
            expr = _interned[key] = Expr(op, type, args, detail, bounds)
    return expr


def constant(value: float, type: Type) -> Expr:
    """Make a value that is part of the kernel's source."""
    if type is Type.FLOAT:
        with np.errstate(over="ignore"):
            return make("constant", type, detail=float(np.float32(value)))
    return make("constant", type, detail=int(value), bounds=(int(value), int(value)))


def parameter(value: float, type: Type = Type.FLOAT) -> Expr:
    """Make a value that is passed at launch, so that another value needs no other kernel."""
    return make("parameter", type, detail=constant(value, type).detail)


def variable(extent: int) -> Expr:
    """Make a new loop variable over range(extent)."""
    return Expr("variable", Type.INDEX, (), extent, (0, extent - 1))


def _unified(*values: Value) -> tuple[Expr, ...]:
    """Turn plain numbers into constants of the type of the expressions beside them."""
    types = {value.type for value in values if isinstance(value, Expr)}
    if len(types) > 1:
        raise TypeError(f"The operands have different types: {types}.")
    of_plain_numbers = Type.FLOAT if isinstance(values[0], float) else Type.INT
    type = types.pop() if types else of_plain_numbers
    return tuple(value if isinstance(value, Expr) else constant(value, type) for value in values)


def primitive(op: str, *values: Value) -> Expr:
    """Apply an operation whose operands and result have one type."""
    args = _unified(*values)
    if args[0].type is Type.INDEX:
        raise TypeError(f"An index has no {op}.")
    return make(op, args[0].type, args)


def terms(index: Value) -> tuple[dict[Expr, int], int]:
    """Split an index into {atom: factor} and an offset."""
    if not isinstance(index, Expr):
        return {}, int(index)
    if index.type is not Type.INDEX:
        raise TypeError(f"An index was wanted, not {index.type}.")
    if index.op == "sum":
        return dict(zip(index.args, index.detail[0], strict=True)), index.detail[1]
    return ({}, index.detail) if index.op == "constant" else ({index: 1}, 0)


def _sum(*scaled: tuple[Value, int]) -> Expr:
    """Add up (index, factor) pairs into one index with bounds."""
    multiples: dict[Expr, int] = {}
    offset = 0
    for index, scale in scaled:
        inner, inner_offset = terms(index)
        offset += inner_offset * scale
        for atom, factor in inner.items():
            multiples[atom] = multiples.get(atom, 0) + factor * scale
    multiples = {atom: factor for atom, factor in multiples.items() if factor}
    if not multiples:
        return constant(offset, Type.INDEX)
    if offset == 0 and list(multiples.values()) == [1]:
        return next(iter(multiples))
    # Bounds follow from the atoms, and also from the summands, which may know better (a remainder does).
    lows, highs = zip(_span([*multiples.items(), (offset, 1)]), _span(scaled), strict=True)
    detail = tuple(multiples.values()), offset
    return make("sum", Type.INDEX, tuple(multiples), detail, (max(lows), min(highs)))


def _within(index: Expr, low: int, high: int) -> Expr:
    """Narrow the bounds of a sum. Its terms alone do not show, for one, that x - 4 * (x // 4) is a remainder."""
    if index.op != "sum" or (low <= index.low and index.high <= high):
        return index
    return make("sum", Type.INDEX, index.args, index.detail, (max(low, index.low), min(high, index.high)))


def _span(scaled: Iterable[tuple[Value, int]]) -> tuple[int, int]:
    """Return the lowest and the highest value of a sum of (index, factor) pairs."""
    low = high = 0
    for index, scale in scaled:
        ends = (index.low, index.high) if isinstance(index, Expr) else (int(index),)
        low += min(end * scale for end in ends)
        high += max(end * scale for end in ends)
    return low, high


def _compare(op: str, left: Value, right: Value) -> Expr:
    """Compare two values. The result is a constant if their bounds decide it."""
    a, b = _unified(left, right)
    if a.type is Type.INDEX:
        test = getattr(operator, op)
        gap = a - b
        outcomes = {test(gap.low, 0), test(gap.high, 0), test(min(max(0, gap.low), gap.high), 0)}
        if len(outcomes) == 1:
            return constant(outcomes.pop(), Type.BOOL)
    return make(op, Type.BOOL, (a, b))


def _logic(op: str, left: Value, right: Value, neutral: bool) -> Expr:
    """Apply "and" or "or". A constant operand that equals `neutral` drops out, and any other decides."""
    a, b = _unified(left, right)
    for known, other in ((a, b), (b, a)):
        if known.type is Type.BOOL and known.op == "constant":
            return other if known.detail == neutral else known
    return primitive(op, a, b)


def where(condition: Expr, if_true: Value, if_false: Value) -> Expr:
    """Choose between two values. Both are computed, so the loads of both must be in bounds."""
    a, b = _unified(if_true, if_false)
    return _select(condition, a, b, (min(a.low, b.low), max(a.high, b.high)))


def _select(condition: Expr, a: Expr, b: Expr, bounds: tuple[int, int]) -> Expr:
    if condition.type is not Type.BOOL:
        raise TypeError(f"A condition must be a boolean, not {condition.type}.")
    if condition.op == "constant":
        return a if condition.detail else b
    return make("select", a.type, (condition, a, b), bounds=bounds)


def minimum(left: Value, right: Value) -> Expr:
    """Take the smaller value. A NaN on the left stays."""
    a, b = _unified(left, right)
    if a.type is Type.INDEX and b.high <= a.low:
        return b
    return _select(b < a, b, a, (min(a.low, b.low), min(a.high, b.high)))


def maximum(left: Value, right: Value) -> Expr:
    """Take the larger value. A NaN on the left stays."""
    a, b = _unified(left, right)
    if a.type is Type.INDEX and a.high <= b.low:
        return b
    return _select(a < b, b, a, (max(a.low, b.low), max(a.high, b.high)))


def to_index(rounded: Expr, low: int, high: int) -> Expr:
    """Convert an Int or a rounded Float to an index, clamped to the bounds. NaN gives `low`."""
    if rounded.type is Type.INT:
        held = minimum(maximum(rounded, low), parameter(min(high, INT_MAX), Type.INT))
        return make("convert", Type.INDEX, (held,), bounds=(low, high))
    # Past 2^24 a bound may round outward as a Float, so there the clamp is repeated on the index.
    if max(-low, high) > 2**24:
        return clamp(rounded.to(Type.INT).to(Type.INDEX), low, high)
    held = minimum(where(rounded > low, rounded, low), parameter(high))
    return make("convert", Type.INDEX, (held,), bounds=(low, high))


def clamp(value: Expr, low: Value, high: Value) -> Expr:
    return minimum(maximum(value, low), high)


def all_of(conditions: Iterable[Expr]) -> Expr:
    result = constant(True, Type.BOOL)
    for condition in conditions:
        result &= condition
    return result


def flatten(index: Iterable[Value], sizes: Iterable[int]) -> Expr:
    """Return the row-major position of an index."""
    position = constant(0, Type.INDEX)
    for at, size in zip(index, sizes, strict=True):
        position = position * size + at
    return position


def unflatten(position: Expr, sizes: tuple[int, ...]) -> Index:
    """Return the index of a row-major position."""
    index = []
    for size in sizes[:0:-1]:
        index.append(position % size)
        position //= size
    return (position, *index[::-1]) if sizes else ()


def fold(extents: tuple[int, ...], start: Expr, step: Callable[[Expr, Index], Expr], prefix: Index = ()) -> Expr:
    """Compute `total = step(total, index)` for every index of `extents` in row-major order, from `start`."""
    if not extents:
        return step(start, prefix)
    if math.prod(extents) <= _UNROLLED_TERMS or extents[0] == 1:
        for at in range(extents[0] if all(extents) else 0):
            start = fold(extents[1:], start, step, (*prefix, constant(at, Type.INDEX)))
        return start
    length = constant(extents[0], Type.INDEX)
    return fold_range(length, start, lambda total, at: fold(extents[1:], total, step, (*prefix, at)))


def fold_range(length: Expr, start: Expr, step: Callable[[Expr, Expr], Expr], settles: bool = False) -> Expr:
    """Compute `total = step(total, at)` for `at` in range(length), from `start`.

    With `settles`, the loop ends as soon as a step changes nothing.
    """
    counter = variable(length.high)
    total = Expr("total", start.type, (counter,), None, _ANY_INT)
    return make("fold", start.type, (counter, total, start, step(total, counter), length), settles)


def walk(roots: Iterable[Expr], skip: Container[Expr] = ()) -> Iterator[Expr]:
    """Yield every distinct expression under `roots`, operands first."""
    seen: set[Expr] = set()
    stack = [(root, False) for root in reversed(list(roots))]
    while stack:
        expr, expanded = stack.pop()
        if expanded:
            yield expr
        elif expr not in seen and expr not in skip:
            seen.add(expr)
            stack += [(expr, True), *((arg, False) for arg in reversed(expr.args))]


def replace(roots: Sequence[Expr], replacements: Mapping[Expr, Expr]) -> list[Expr]:
    """Rebuild `roots` with some expressions swapped for others of equal value.

    Tests that the bounds of the new expressions decide become constants.
    """
    new = dict(replacements)
    for expr in walk(roots, skip=replacements):
        args = tuple(new[arg] for arg in expr.args)
        if args == expr.args:
            new[expr] = expr
        elif expr.op == "sum":
            new[expr] = _sum(*zip(args, expr.detail[0], strict=True), (expr.detail[1], 1))
        elif expr.op in ("lt", "le", "eq"):
            new[expr] = _compare(expr.op, *args)
        elif expr.op in ("and", "or"):
            new[expr] = _logic(expr.op, args[0], args[1], neutral=expr.op == "and")
        elif expr.op == "not":
            new[expr] = ~args[0]
        elif expr.op == "select":
            new[expr] = _select(args[0], args[1], args[2], (expr.low, expr.high))
        else:
            new[expr] = make(expr.op, expr.type, args, expr.detail, (expr.low, expr.high))
    return [new[root] for root in roots]
