"""`Expression`: Python's operators over `Ops`, so that a step's formula reads like NumPy."""

import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, Self

import numpy as np

from gtpipe.errors import DataError
from gtpipe.perception.labels.objects import owners_and_ids
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace.flow import Entry, Flow, Size
from gtpipe.pipelines.trace.host import GROUP, Fed, Group, Host
from gtpipe.sentis.enums import DataType, PadMode
from gtpipe.sentis.graph.expr import INT_MAX
from gtpipe.sentis.graph.tracing import Symbol
from gtpipe.sentis.symbolic import DimLike

PLANE = kinds.HEIGHT, kinds.WIDTH
_FEWEST_SLOTS = 1 << 10
_MOST_SLOTS = 1 << 24


def _binary(name: str, reflected: bool = False) -> Callable[["Expression", Any], "Expression"]:
    def call(self: "Expression", other: Any) -> "Expression":
        return self.like(other).op(name, self) if reflected else self.op(name, self.like(other))

    return call


class Expression:
    """A traced tensor of one capture. Numbers and arrays beside it become constants, and comparisons give 0 or 1."""

    __array_ufunc__ = None  # so that NumPy leaves `array * expression` to the expression

    def __init__(self, flow: Flow, symbol: Symbol) -> None:
        self.flow, self.symbol = flow, symbol

    @classmethod
    def of(cls, flow: Flow, column: Column, data_type: DataType = DataType.FLOAT) -> "Expression":
        """Read a column that lies over the frame, as (H, W) or (C, H, W)."""
        order = [column.dims.index(dim) for dim in kinds.CHANNELS_FIRST if dim in column.dims]
        return cls(flow, flow.tensor(column.name, data_type)).op("transpose", order)

    @classmethod
    def fed(cls, flow: Flow, host: Host, shape: Iterable[DimLike], data_type: DataType = DataType.FLOAT) -> Self:
        """Turn a host value, which has a row for each capture, into a tensor of that shape."""
        return cls(flow, Fed(host, data_type, shape))

    def put(self, column: Column, size: Size | None, element_type: ElementType | None = None) -> None:
        """Write (H, W) or (C, H, W) as `column`, in that column's order of axes."""
        own = [dim for dim in kinds.CHANNELS_FIRST if dim in column.dims]
        value = self.op("transpose", [own.index(dim) for dim in column.dims])
        self.flow.put(Entry.of_tensor(column, value.symbol, size, element_type))

    def op(self, name: str, *arguments: Any) -> "Expression":
        """Call `ops.<name>(self, *arguments)`."""
        given = (each.symbol if isinstance(each, Expression) else each for each in arguments)
        return Expression(self.flow, getattr(self.flow.ops, name)(self.symbol, *given))

    def like(self, value: "Expression | float | Array") -> "Expression":
        """Turn a number or an array into a constant of this type."""
        if isinstance(value, Expression):
            return value
        return Expression(self.flow, self.flow.constant(value, self.symbol.data_type))

    __add__ = __radd__ = _binary("add")
    __mul__ = __rmul__ = _binary("mul")
    __sub__, __rsub__ = _binary("sub"), _binary("sub", reflected=True)
    __truediv__, __rtruediv__ = _binary("div"), _binary("div", reflected=True)
    __lt__, __gt__, __le__, equals = _binary("less"), _binary("greater"), _binary("less_or_equal"), _binary("equal")
    __ge__, __and__, __or__, __mod__ = _binary("greater_or_equal"), _binary("and_"), _binary("or_"), _binary("mod")

    def __abs__(self) -> "Expression":
        return self.op("abs")

    def __getitem__(self, at: int) -> "Expression":
        """Index the first axis."""
        return self.op("slice", [at], [at + 1], [0]).op("squeeze", [0])

    def where(self, condition: "Expression", otherwise: "Expression | float | Array") -> "Expression":
        """These values where the condition holds, and `otherwise` elsewhere."""
        return condition.op("where", self, self.like(otherwise))

    def min(self, *others: "Expression | float") -> "Expression":
        return Expression(self.flow, self.flow.ops.min([self.like(each).symbol for each in (self, *others)]))

    def max(self, *others: "Expression | float") -> "Expression":
        return Expression(self.flow, self.flow.ops.max([self.like(each).symbol for each in (self, *others)]))

    def to_bytes(self) -> "Expression":
        """Round, and clip to 0 to 255."""
        return (self.op("clip", 0.0, 255.0) + 0.5).op("floor")

    def neighbours(self, axis: int, reach: int, mode: PadMode) -> list["Expression"]:
        """Shifted copies along an axis, from `reach` places before each value to `reach` after."""
        pads = np.zeros((2, self.symbol.rank), int)
        pads[:, axis] = reach
        padded = self.op("pad", pads.ravel().tolist(), mode)
        return [padded.op("slice", [at], [at - 2 * reach or INT_MAX], [axis]) for at in range(2 * reach + 1)]

    def uniform(self) -> "Expression":
        """Random numbers in [0, 1), in this shape. Each call, and each capture, has its own."""
        return self.op("random_uniform_like", 0.0, 1.0, None)

    def normal(self) -> "Expression":
        """Standard normal numbers, by Box and Muller's method, which has no loop and so vectorises."""
        return ((1 - self.uniform()).op("log") * -2).op("sqrt") * (self.uniform() * (2 * np.pi)).op("cos")

    @staticmethod
    def stack(parts: Sequence["Expression"], axis: int = 0) -> "Expression":
        """Stack along a new axis."""
        flow = parts[0].flow
        return Expression(flow, flow.ops.concat([part.op("unsqueeze", [axis]).symbol for part in parts], axis))

    def look_up(self, pairs: Host, otherwise: "Expression | float") -> "Expression":
        """Give each of these ids its value, or `otherwise`. `pairs` gives an array of object keys and one of values.

        The table is a hash table without collisions, so no pixel has to search.
        """
        tables = Host(_tables, pairs, GROUP)
        modulus, keys, values = (
            Expression.fed(self.flow, Host(operator.itemgetter(at), tables), shape, DataType.INT)
            for at, shape in enumerate([[], [None], [None]])
        )
        slots = self % modulus
        return values.op("gather", slots, 0).where(keys.op("gather", slots, 0).equals(self), otherwise)


def per_channel(*values: float | Sequence[float]) -> Array:
    """One value for each channel, shaped to broadcast against (C, H, W)."""
    return np.reshape(values, (-1, 1, 1))


def _tables(pairs: tuple[Array, Array], group: Group) -> tuple[Array, Array, Array]:
    distinct, first = np.unique(pairs[0], return_index=True)
    owners, ids = owners_and_ids(distinct)
    moduli = np.array(list(map(_modulus, np.split(ids, np.searchsorted(owners, np.arange(1, len(group.captures)))))))
    # Widths come in steps, so that few shapes occur. An empty slot holds an id that belongs in the next one.
    keys = np.tile(np.arange(1, 1 + (1 << int(moduli.max() - 1).bit_length()), dtype=np.int32), (len(moduli), 1))
    values = np.zeros_like(keys)
    places = owners, ids % moduli[owners]
    keys[places], values[places] = ids, pairs[1][first]
    return moduli, keys, values


def _modulus(ids: Array) -> int:
    """Find a modulus under which these ascending ids all differ."""
    modulus = max(_FEWEST_SLOTS, len(ids))
    while len(ids) and ids[-1] - ids[0] >= modulus and len(np.unique(ids % modulus)) < len(ids):
        modulus += modulus // 8 + 1
        if modulus > _MOST_SLOTS:
            raise DataError(f"Its {len(ids):,} ids are too scattered to look up. Number the objects consecutively.")
    return modulus
