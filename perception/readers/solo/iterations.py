"""Which iteration of its scenario each sequence shows. Unlike a sequence's number, no renaming changes it."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from gtpipe.perception.model.packed_ints import PackedInts

METRIC = "scenario_iteration"
_NOT_STATED = -1


class Iteration(NamedTuple):
    """What one frame says of its iteration."""

    counted: int
    """A number that goes up by one with each iteration, from any start."""
    stated: int | None
    """The number in the scenario's own metric."""


def stated_iteration(value: Any) -> int | None:
    """Return the number in a value of the metric, which is an object up to Perception 0.9."""
    value = value.get("iteration") if type(value) is dict else value
    return value if type(value) is int and 0 <= value < 2**32 else None


class Iterations:
    """A list with each frame's `Iteration`, which takes next to no memory."""

    def __init__(self) -> None:
        self._counted, self._stated = PackedInts(), PackedInts()

    def append(self, iteration: Iteration) -> None:
        self._counted.append(iteration.counted)
        self._stated.append(_NOT_STATED if iteration.stated is None else iteration.stated)

    def extend(self, later: "Iterations") -> None:
        self._counted.extend(later._counted)
        self._stated.extend(later._stated)

    def stretches(self, sequences: Iterable[int]) -> list[list[int]]:
        """Return the first sequence and its iteration, for each stretch in which the two count on together.

        `sequences` has each frame's. One with no metric keeps in step with the last that has one, or else the first.
        """
        pairs = zip(self._counted, self._stated, strict=True)
        shift = next((stated - counted for counted, stated in pairs if stated != _NOT_STATED), 0)
        found: list[list[int]] = []
        for sequence, group in groupby(zip(sequences, self._counted, self._stated, strict=True), itemgetter(0)):
            _, counted, stated = next(group)
            if stated == _NOT_STATED:
                stated = max((frame[2] for frame in group), default=stated)
            if stated != _NOT_STATED:
                shift = stated - counted
            iteration = counted + shift
            if not found or iteration - sequence != found[-1][1] - found[-1][0]:
                found.append([sequence, iteration])
        return found
