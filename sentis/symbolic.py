"""Shapes whose lengths may be named or unknown, for checking a computation before there is data."""

from collections.abc import Iterable, Iterator
from itertools import zip_longest
from typing import ClassVar

import numpy as np

from gtpipe.errors import ArgumentError
from gtpipe.sentis.enums import DimType
from gtpipe.sentis.shape import TensorShape, as_length, unpack_dims, wrap_axis


class SymbolicTensorDim:
    """A length that is a value (`3`), a one-character param (`"H"`) or unknown (None or `"?"`)."""

    __slots__ = ("_content",)
    _content: int | str | None
    UNKNOWN: "ClassVar[SymbolicTensorDim]"

    def __init__(self, dim: "DimLike" = None) -> None:
        if isinstance(dim, SymbolicTensorDim):
            self._content = dim._content
        elif dim is None or dim == "?":
            self._content = None
        elif isinstance(dim, str):
            if len(dim) != 1:
                raise ArgumentError(f"A param is one character, but {dim!r} came.")
            self._content = dim
        else:
            self._content = as_length(dim)

    @property
    def dim_type(self) -> DimType:
        if self.is_value:
            return DimType.VALUE
        return DimType.PARAM if self.is_param else DimType.UNKNOWN

    @property
    def is_value(self) -> bool:
        return isinstance(self._content, int)

    @property
    def is_param(self) -> bool:
        return isinstance(self._content, str)

    @property
    def value(self) -> int:
        if not isinstance(self._content, int):
            raise ArgumentError(f"The dim {self} is not a value.")
        return self._content

    @property
    def param(self) -> str:
        if not isinstance(self._content, str):
            raise ArgumentError(f"The dim {self} is not a param.")
        return self._content

    def __add__(self, other: "DimLike") -> "SymbolicTensorDim":
        other = SymbolicTensorDim(other)
        if self.is_value and other.is_value:
            return SymbolicTensorDim(self.value + other.value)
        if other == 0:
            return self
        return other if self == 0 else SymbolicTensorDim()

    def __sub__(self, other: "DimLike") -> "SymbolicTensorDim":
        other = SymbolicTensorDim(other)
        if self.is_value and other.is_value:
            return SymbolicTensorDim(self.value - other.value)
        return self if other == 0 else SymbolicTensorDim(0 if self.is_param and self == other else None)

    def __mul__(self, other: "DimLike") -> "SymbolicTensorDim":
        other = SymbolicTensorDim(other)
        if self.is_value and other.is_value:
            return SymbolicTensorDim(self.value * other.value)
        if other == 1 or self == 0:
            return self
        return other if self == 1 or other == 0 else SymbolicTensorDim()

    def __truediv__(self, other: "DimLike") -> "SymbolicTensorDim":
        other = SymbolicTensorDim(other)
        if self.is_value and other.is_value:
            if other.value == 0 or self.value % other.value:
                raise ArgumentError(f"The dim {self} cannot be divided exactly by {other}.")
            return SymbolicTensorDim(self.value // other.value)
        if self == 0 or other == 1:
            return self
        return SymbolicTensorDim(1 if self.is_param and self == other else None)

    __radd__ = __add__
    __rmul__ = __mul__

    def __rsub__(self, other: int) -> "SymbolicTensorDim":
        return SymbolicTensorDim(other) - self

    def __rtruediv__(self, other: int) -> "SymbolicTensorDim":
        return SymbolicTensorDim(other) / self

    def __eq__(self, other: object) -> bool:
        if isinstance(other, SymbolicTensorDim):
            return self._content == other._content
        return bool(self._content == other) if isinstance(other, int | np.integer) else NotImplemented

    def __lt__(self, other: int) -> bool:
        """Compare with an integer. Like the other orderings, it is False unless this dim is a value."""
        return self.is_value and self.value < other

    def __le__(self, other: int) -> bool:
        return self.is_value and self.value <= other

    def __gt__(self, other: int) -> bool:
        return self.is_value and self.value > other

    def __ge__(self, other: int) -> bool:
        return self.is_value and self.value >= other

    def equals(self, other: object) -> bool:
        return self == other

    def __hash__(self) -> int:
        return hash(self._content)

    def __str__(self) -> str:
        return "?" if self._content is None else str(self._content)

    def __repr__(self) -> str:
        return f"SymbolicTensorDim({self._content!r})"


SymbolicTensorDim.UNKNOWN = SymbolicTensorDim()
DimLike = SymbolicTensorDim | int | str | None


class SymbolicTensorShape:
    """Up to 8 symbolic dims, outermost first: `SymbolicTensorShape("N", 3, None, None)`."""

    __slots__ = ("_dims", "_has_rank")

    def __init__(self, *dims: DimLike | Iterable[DimLike]) -> None:
        given = dims if dims and isinstance(dims[0], str) and len(dims) == 1 else unpack_dims(dims)
        self._dims = tuple(SymbolicTensorDim(dim) for dim in given)  # type: ignore[arg-type]
        self._has_rank: bool = not dims or not isinstance(dims[0], SymbolicTensorShape) or dims[0]._has_rank

    @staticmethod
    def unknown_shape() -> "SymbolicTensorShape":
        """Return a shape of unknown rank. Its `rank` is 0, every axis reads `?`, and writes are ignored."""
        shape = SymbolicTensorShape()
        shape._has_rank = False
        return shape

    @property
    def has_rank(self) -> bool:
        return self._has_rank

    @property
    def rank(self) -> int:
        return len(self._dims)

    def is_fully_known(self) -> bool:
        return self._has_rank and all(dim.is_value for dim in self._dims)

    def is_compatible(self, other: "SymbolicTensorShape") -> bool:
        """Whether one tensor could have both shapes."""
        if not (self._has_rank and other._has_rank):
            return True
        return self.rank == other.rank and not any(map(conflict, self, other))

    def broadcast(self, other: "SymbolicTensorShape") -> "SymbolicTensorShape":
        return broadcast(self, other)

    def to_tensor_shape(self) -> TensorShape:
        if not self.is_fully_known():
            raise ArgumentError(f"The shape {self} is not fully known.")
        return TensorShape(dim.value for dim in self._dims)

    def equals(self, other: object) -> bool:
        return self == other

    def __getitem__(self, axis: int) -> SymbolicTensorDim:
        return self._dims[wrap_axis(axis, self.rank)] if self._has_rank else SymbolicTensorDim()

    def __setitem__(self, axis: int, dim: DimLike) -> None:
        if self._has_rank:
            axis = wrap_axis(axis, self.rank)
            self._dims = (*self._dims[:axis], SymbolicTensorDim(dim), *self._dims[axis + 1 :])

    def __len__(self) -> int:
        return len(self._dims)

    def __contains__(self, dim: object) -> bool:
        return dim in self._dims

    def __iter__(self) -> Iterator[SymbolicTensorDim]:
        return iter(self._dims)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, SymbolicTensorShape) and (self._has_rank, self._dims) == (other._has_rank, other._dims)

    def __hash__(self) -> int:
        return hash((self._has_rank, self._dims))

    def __str__(self) -> str:
        return f"({', '.join(map(str, self._dims))})" if self._has_rank else "UnknownShape"

    def __repr__(self) -> str:
        return f"SymbolicTensorShape{self}" if self._has_rank else "SymbolicTensorShape.unknown_shape()"


def conflict(a: SymbolicTensorDim, b: SymbolicTensorDim) -> bool:
    """Whether two dims are known to differ."""
    return a.is_value and b.is_value and a != b


def broadcast(*shapes: SymbolicTensorShape) -> SymbolicTensorShape:
    """Return the shape that NumPy's broadcasting gives."""
    if not all(shape.has_rank for shape in shapes):
        return SymbolicTensorShape.unknown_shape()
    dims = []
    for aligned in zip_longest(*(list(shape)[::-1] for shape in shapes), fillvalue=SymbolicTensorDim(1)):
        distinct = {dim for dim in aligned if dim != 1} or {SymbolicTensorDim(1)}
        values = {dim for dim in distinct if dim.is_value}
        if len(values) > 1:
            raise ArgumentError(f"The shapes {' and '.join(map(str, shapes))} do not broadcast.")
        candidates = values or distinct
        dims.append(candidates.pop() if len(candidates) == 1 else None)
    return SymbolicTensorShape(dims[::-1])
