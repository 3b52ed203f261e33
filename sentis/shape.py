"""TensorShape: a shape whose every length is known."""

import builtins
import math
import operator
from collections.abc import Callable, Iterable, Iterator, Sequence
from itertools import zip_longest
from typing import Any, overload

from gtpipe.errors import ArgumentError, ArgumentTypeError, OutOfRangeError
from gtpipe.sentis.enums import DataType

MAX_RANK = 8


def as_integer(value: Any, meaning: str) -> int:
    """Return `value` as an int, or raise an error that starts with `meaning`."""
    try:
        return operator.index(value)
    except TypeError:
        raise ArgumentTypeError(f"{meaning} must be an integer, not {value!r}.") from None


def wrap_axis(axis: int, rank: int) -> int:
    """Return the non-negative form of an axis in [-rank, rank)."""
    if not -rank <= as_integer(axis, "An axis") < rank:
        raise OutOfRangeError(f"Axis {axis} is out of range for rank {rank}.")
    return axis % rank


def _listed(axes: int | Iterable[int]) -> list[int]:
    return list(axes) if isinstance(axes, Iterable) else [axes]


def wrap_axes(axes: int | Iterable[int], rank: int) -> list[int]:
    """Return the non-negative forms of some axes, which must be distinct."""
    given = _listed(axes)
    wrapped = [wrap_axis(axis, rank) for axis in given]
    if len(set(wrapped)) < len(wrapped):
        raise ArgumentError(f"The axes {given} name one axis twice.")
    return wrapped


def as_length(value: Any) -> int:
    """Return `value` as an int that is not negative."""
    if (length := as_integer(value, "A length")) < 0:
        raise ArgumentError(f"A length cannot be negative, but {value} came.")
    return length


def unpack_dims(dims: tuple[Any, ...]) -> list[Any]:
    """Return the dims of a call that gives them one by one or as one sequence."""
    unpacked = list(dims[0] if len(dims) == 1 and isinstance(dims[0], Iterable) else dims)
    if len(unpacked) > MAX_RANK:
        raise ArgumentError(f"A shape has at most {MAX_RANK} axes, but {len(unpacked)} came.")
    return unpacked


def row_major_strides(sizes: Sequence[int]) -> list[int]:
    """Return the stride of each axis of a contiguous array, in elements."""
    return [math.prod(sizes[axis + 1 :]) for axis in range(len(sizes))]


class TensorShape(Sequence[int]):
    """Up to 8 lengths, outermost first: `TensorShape(2, 3)` or `TensorShape([2, 3])`. Methods return new shapes."""

    __slots__ = ("_dims",)
    max_rank = MAX_RANK

    def __init__(self, *dims: int | Iterable[int]) -> None:
        self._dims = tuple(map(as_length, unpack_dims(dims)))

    @staticmethod
    def ones(rank: int) -> "TensorShape":
        """Return the shape of that rank whose every length is 1."""
        return TensorShape().broadcast_to_rank(rank)

    @property
    def rank(self) -> int:
        return len(self._dims)

    @property
    def length(self) -> int:
        """The number of elements: 1 at rank 0."""
        return math.prod(self._dims)

    def length_of(self, start: int, end: int | None = None) -> int:
        """Return the product of `shape[start:end]`, like Unity's `Length(start, end)`."""
        return math.prod(self._dims[start:end])

    def has_zero_dims(self) -> bool:
        return 0 in self._dims

    def axis(self, axis: int) -> int:
        """Return the non-negative form of `axis`."""
        return wrap_axis(axis, self.rank)

    def strides(self, axis: int) -> int:
        """Return the product of the lengths after `axis`."""
        return math.prod(self._dims[self.axis(axis) + 1 :])

    def ravel_index(self, *indices: int | Iterable[int]) -> int:
        """Return the row-major position of a full index."""
        index = tuple(as_integer(at, "An index") for at in unpack_dims(indices))
        if len(index) != self.rank or not all(0 <= at < dim for at, dim in zip(index, self, strict=True)):
            raise OutOfRangeError(f"Index {index} is out of range for shape {self}.")
        return sum(map(operator.mul, index, row_major_strides(self._dims)))

    def to_array(self) -> list[int]:
        return list(self._dims)

    def squeeze(self, axes: int | Iterable[int] | None = None) -> "TensorShape":
        """Remove the named axes of length 1, or all such axes."""
        if self.rank == 0:
            raise ArgumentError("A shape of rank 0 has no axis to squeeze.")
        named = [] if axes is None else wrap_axes(axes, self.rank)
        if named:
            return _traced(lambda ops, tensor: ops.squeeze(tensor(self), named))
        return TensorShape(dim for dim in self if dim != 1)

    def unsqueeze(self, axes: int | Iterable[int]) -> "TensorShape":
        """Add axes of length 1, at these places of the result."""
        return _traced(lambda ops, tensor: ops.unsqueeze(tensor(self), _listed(axes)))

    def reshape(self, shape: Iterable[int], allow_zero: bool = False) -> "TensorShape":
        """Reshape by ONNX's rules: one -1 is inferred, and 0 keeps the length of that axis unless `allow_zero`."""
        asked = [as_integer(dim, "A length") for dim in shape]
        dims = [self[axis] if dim == 0 and not allow_zero else dim for axis, dim in enumerate(asked)]
        if dims.count(-1) == 1 and (rest := -math.prod(dims)) > 0:
            dims[dims.index(-1)] = self.length // rest
        if min(dims, default=0) < 0 or math.prod(dims) != self.length:
            raise ArgumentError(f"The shape {self} cannot be reshaped to {asked}.")
        return TensorShape(dims)

    def flatten(self, axis: int = 1) -> "TensorShape":
        """Collapse to rank 2: the axes before `axis`, and the rest."""
        split = axis if axis == self.rank else self.axis(axis)
        return TensorShape(self.length_of(0, split), self.length_of(split))

    def broadcast_to_rank(self, rank: int) -> "TensorShape":
        """Add leading axes of length 1."""
        if not self.rank <= as_integer(rank, "A rank") <= MAX_RANK:
            raise ArgumentError(f"The rank must be from {self.rank} to {MAX_RANK} for {self}, but {rank} came.")
        return TensorShape((1,) * (rank - self.rank) + self._dims)

    def broadcast(self, other: Iterable[int]) -> "TensorShape":
        """Broadcast by NumPy's rules, except that 0 fits any length, and then this shape's length wins."""
        other = TensorShape(other)
        pairs = list(zip_longest(self._dims[::-1], other._dims[::-1], fillvalue=1))[::-1]
        if any(mine != theirs and min(mine, theirs) > 1 for mine, theirs in pairs):
            raise ArgumentError(f"The shapes {self} and {other} do not broadcast.")
        return TensorShape(theirs if mine == 1 else mine for mine, theirs in pairs)

    def tile(self, repeats: Sequence[int]) -> "TensorShape":
        """Return the shape that the op `tile` gives."""
        return _traced(lambda ops, tensor: ops.tile(tensor(self), repeats))

    def concat(self, other: Iterable[int], axis: int) -> "TensorShape":
        """Return the shape that the op `concat` gives."""
        return _traced(lambda ops, tensor: ops.concat([tensor(self), tensor(other)], axis))

    def reduce(self, axes: int | Iterable[int] | None, keep_dim: bool = True) -> "TensorShape":
        """Return the shape that a reduction gives."""
        listed = None if axes is None else _listed(axes)
        return _traced(lambda ops, tensor: ops.reduce_sum(tensor(self), listed, keep_dim))

    def transpose(self, permutations: Sequence[int] | None = None) -> "TensorShape":
        """Return the shape that the op `transpose` gives."""
        return _traced(lambda ops, tensor: ops.transpose(tensor(self), permutations))

    def pad(self, pad: Sequence[int]) -> "TensorShape":
        """Return the shape that the op `pad` gives."""
        return _traced(lambda ops, tensor: ops.pad(tensor(self), pad))

    def mat_mul(self, other: Iterable[int]) -> "TensorShape":
        """Return the shape that the op `mat_mul` gives."""
        return _traced(lambda ops, tensor: ops.mat_mul(tensor(self), tensor(other)))

    def slice(
        self,
        starts: Sequence[int],
        ends: Sequence[int],
        axes: Sequence[int] | None = None,
        steps: Sequence[int] | None = None,
    ) -> "TensorShape":
        """Return the shape that the op `slice` gives."""
        return _traced(lambda ops, tensor: ops.slice(tensor(self), starts, ends, axes, steps))

    @overload
    def __getitem__(self, axis: int) -> int: ...
    @overload
    def __getitem__(self, axis: builtins.slice) -> "TensorShape": ...
    def __getitem__(self, axis: int | builtins.slice) -> "int | TensorShape":
        return TensorShape(self._dims[axis]) if isinstance(axis, slice) else self._dims[self.axis(axis)]

    def __setitem__(self, axis: int, length: int) -> None:
        axis = self.axis(axis)
        self._dims = (*self._dims[:axis], as_length(length), *self._dims[axis + 1 :])

    def __len__(self) -> int:
        return len(self._dims)

    def __iter__(self) -> Iterator[int]:
        return iter(self._dims)

    def __eq__(self, other: object) -> bool:
        return tuple(self) == tuple(other) if isinstance(other, TensorShape | tuple) else NotImplemented

    def __hash__(self) -> int:
        return hash(self._dims)

    def __str__(self) -> str:
        return f"({', '.join(map(str, self._dims))})"

    def __repr__(self) -> str:
        return f"TensorShape{self}"


def _traced(call: Callable[[Any, Callable[[Iterable[int]], Any]], Any]) -> TensorShape:
    """Get a result's shape from the op's own rule. `call` gets an `Ops` and a function from shape to tensor."""
    from gtpipe.sentis.graph.tracing import Input, TracingOps  # the ops are themselves built on shapes

    return TensorShape(call(TracingOps(), lambda shape: Input(DataType.FLOAT, shape)).sizes)
