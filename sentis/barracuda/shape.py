"""Barracuda's shape: always eight named dims."""

import math
import operator
from collections.abc import Iterable
from typing import Self

from gtpipe.errors import ArgumentError
from gtpipe.sentis.shape import as_integer, unpack_dims

# Where the dims of each form go among (S, R, N, T, D, H, W, C).
_SLOTS = {2: (2, 7), 4: (2, 5, 6, 7), 8: tuple(range(8))}


def _dim(slot: int) -> property:
    return property(operator.itemgetter(slot))


class TensorShape(tuple[int, ...]):
    """(S, R, N, T, D, H, W, C), given whole, as (n, h, w, c) or as (n, c). A dim below 1 becomes 1."""

    __slots__ = ()

    sequence_length = _dim(0)
    number_of_directions = _dim(1)
    batch = flat_height = kernel_height = _dim(2)
    extra_dimension = _dim(3)
    depth = _dim(4)
    height = kernel_width = _dim(5)
    width = kernel_depth = _dim(6)
    channels = kernel_count = _dim(7)

    def __new__(cls, *dims: int | Iterable[int]) -> Self:
        given = [max(as_integer(dim, "A length"), 1) for dim in unpack_dims(dims)]
        if len(given) not in _SLOTS:
            raise ArgumentError(f"A Barracuda shape is (n, c), (n, h, w, c) or 8 dims, but {given} came.")
        by_slot = dict(zip(_SLOTS[len(given)], given, strict=True))
        return super().__new__(cls, (by_slot.get(slot, 1) for slot in range(8)))

    @property
    def length(self) -> int:
        return math.prod(self)

    @property
    def flat_width(self) -> int:
        """The number of values in one sample: T * D * H * W * C."""
        return math.prod(self[3:])

    @property
    def dimensions(self) -> int:
        """How many dims are above 1."""
        return sum(dim > 1 for dim in self)

    def to_array(self) -> list[int]:
        return list(self)

    def _shortest(self, least_rank: int = 2) -> tuple[int, ...]:
        """Return the shortest form of this shape that has at least that rank."""
        forms = (tuple(self[slot] for slot in slots) for rank, slots in _SLOTS.items() if rank >= least_rank)
        return next(form for form in forms if math.prod(form) == self.length)
