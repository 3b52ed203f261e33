"""TensorShape: a shape whose every length is known."""

import math
import operator
from collections.abc import Iterable, Iterator, Sequence
from typing import Any, SupportsIndex, overload

from gtpipe.errors import ArgumentError, ArgumentTypeError, OutOfRangeError

MAX_RANK = 8


def wrap_axis(axis: int, rank: int) -> int:
    """The non-negative form of an axis in [-rank, rank)."""
    if not -rank <= axis < rank:
        raise OutOfRangeError(f"Axis {axis} is out of range for rank {rank}.")
    return axis % rank


def wrap_axes(axes: int | Iterable[int], rank: int) -> list[int]:
    """The non-negative forms of distinct axes."""
    given = list(axes) if isinstance(axes, Iterable) else [axes]
    wrapped = [wrap_axis(axis, rank) for axis in given]
    if len(set(wrapped)) < len(wrapped):
        raise ArgumentError(f"The axes {given} name one axis twice.")
    return wrapped


def as_length(value: Any) -> int:
    """A whole number that is not negative."""
    if not isinstance(value, SupportsIndex):
        raise ArgumentTypeError(f"A length must be a whole number, not {value!r}.")
    if operator.index(value) < 0:
        raise ArgumentError(f"A length cannot be negative, but {value} came.")
    return operator.index(value)


def unpack_dims(dims: tuple[Any, ...]) -> list[Any]:
    """The dims of a call that gives them one by one or as one sequence."""
    unpacked = list(dims[0] if len(dims) == 1 and isinstance(dims[0], Iterable) else dims)
    if len(unpacked) > MAX_RANK:
        raise ArgumentError(f"A shape has at most {MAX_RANK} axes, but {len(unpacked)} came.")
    return unpacked


def row_major_strides(sizes: Sequence[int]) -> list[int]:
    return [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


class TensorShape(Sequence[int]):
    """Up to 8 lengths, outermost first: `TensorShape(2, 3)` or `TensorShape([2, 3])`."""

    __slots__ = ("_dims",)
    max_rank = MAX_RANK

    def __init__(self, *dims: int | Iterable[int]) -> None:
        self._dims = [as_length(dim) for dim in unpack_dims(dims)]

    @property
    def rank(self) -> int:
        return len(self._dims)

    @property
    def length(self) -> int:
        """The number of elements: 1 at rank 0."""
        return math.prod(self._dims)

    def has_zero_dims(self) -> bool:
        return 0 in self._dims

    def axis(self, axis: int) -> int:
        """The non-negative form of `axis`."""
        return wrap_axis(axis, self.rank)

    def strides(self, axis: int) -> int:
        """The product of the lengths after `axis`."""
        return math.prod(self._dims[self.axis(axis) + 1 :])

    def ravel_index(self, *index: int) -> int:
        """The flat position of a full index."""
        if len(index) != self.rank or not all(0 <= at < dim for at, dim in zip(index, self, strict=True)):
            raise OutOfRangeError(f"Index {index} is out of range for shape {self}.")
        return sum(map(operator.mul, index, row_major_strides(self._dims)))

    def to_array(self) -> list[int]:
        return list(self._dims)

    @overload
    def __getitem__(self, axis: int) -> int: ...
    @overload
    def __getitem__(self, axis: slice) -> "TensorShape": ...
    def __getitem__(self, axis: int | slice) -> "int | TensorShape":
        return TensorShape(self._dims[axis]) if isinstance(axis, slice) else self._dims[self.axis(axis)]

    def __setitem__(self, axis: int, length: int) -> None:
        self._dims[self.axis(axis)] = as_length(length)

    def __len__(self) -> int:
        return len(self._dims)

    def __iter__(self) -> Iterator[int]:
        return iter(self._dims)

    def __eq__(self, other: object) -> bool:
        return tuple(self) == tuple(other) if isinstance(other, TensorShape | tuple) else NotImplemented

    def __hash__(self) -> int:
        return hash(tuple(self._dims))

    def __str__(self) -> str:
        return f"({', '.join(map(str, self._dims))})"

    def __repr__(self) -> str:
        return f"TensorShape{self}"
