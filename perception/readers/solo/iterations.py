"""Which iteration of its scenario each sequence shows. Unlike a sequence's number, no renaming changes it."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

from gtpipe.perception.model.packed_ints import PackedInts

METRIC = "scenario_iteration"
_NOT_STATED = -1


class Iteration(NamedTuple):
    """What one frame says."""

    counted: int
    """A number that goes up by one with each iteration, from any start."""
    stated: int | None
    """By the scenario's own metric."""


def stated_iteration(value: Any) -> int | None:
    """From a value of the metric, which is an object up to Perception 0.9."""
    value = value.get("iteration") if type(value) is dict else value
    return value if type(value) is int and 0 <= value < 2**32 else None


class Iterations:
    """A list of them, which takes next to no memory."""

    def __init__(self, iterations: Iterable[Iteration] = ()) -> None:
        self._counted, self._stated = PackedInts(), PackedInts()
        for each in iterations:
            self.append(each)

    def __getitem__(self, index: int) -> Iteration:
        stated = self._stated[index]
        return Iteration(self._counted[index], None if stated == _NOT_STATED else stated)

    def append(self, iteration: Iteration) -> None:
        self._counted.append(iteration.counted)
        self._stated.append(_NOT_STATED if iteration.stated is None else iteration.stated)

    def extend(self, later: "Iterations") -> None:
        self._counted.extend(later._counted)
        self._stated.extend(later._stated)

    def stretches(self, sequences: Iterable[int]) -> list[list[int]]:
        """The first sequence and its iteration, for each stretch in which the two count on together.

        `sequences` has each frame's. One with no metric keeps in step with the last that has one, or else the first.
        """
        pairs = zip(self._counted, self._stated, strict=True)
        shift = next((stated - counted for counted, stated in pairs if stated != _NOT_STATED), 0)
        found: list[list[int]] = []
        for sequence, group in groupby(zip(sequences, self._counted, self._stated, strict=True), itemgetter(0)):
            _, counted, stated = next(group)
            if stated == _NOT_STATED:
                stated = max((frame[2] for frame in group), default=stated)
            shift = shift if stated == _NOT_STATED else stated - counted
            if not found or counted + shift - sequence != found[-1][1] - found[-1][0]:
                found.append([sequence, counted + shift])
        return found
