"""Which iteration of its scenario each sequence shows. Unlike a sequence's number, no renaming changes it."""

from collections.abc import Iterable
from itertools import groupby
from operator import itemgetter
from typing import Any, NamedTuple

METRIC = "scenario_iteration"
NOT_STATED = -1


class Iteration(NamedTuple):
    """What one frame says of its iteration."""

    counted: int
    """A number that goes up by one with each iteration, from any start."""
    stated: int
    """The number in the scenario's own metric, or NOT_STATED."""


def stated_iteration(value: Any) -> int:
    """Return the number in a value of the metric, which is an object up to Perception 0.9."""
    value = value.get("iteration") if type(value) is dict else value
    return value if type(value) is int and 0 <= value < 2**32 else NOT_STATED


def stretches(sequences: Iterable[int], counted: Iterable[int], stated: Iterable[int]) -> list[list[int]]:
    """Return the first sequence and its iteration, for each stretch in which the two count on together.

    The arguments have a number for each frame. A sequence with no metric keeps in step with the last that has one,
    or else with the first.
    """
    shift = next((said - count for count, said in zip(counted, stated, strict=True) if said != NOT_STATED), 0)
    found: list[list[int]] = []
    for sequence, frames in groupby(zip(sequences, counted, stated, strict=True), itemgetter(0)):
        _, count, said = next(frames)
        if said == NOT_STATED:
            said = max((later for _, _, later in frames), default=said)
        if said != NOT_STATED:
            shift = said - count
        iteration = count + shift
        if not found or iteration - sequence != found[-1][1] - found[-1][0]:
            found.append([sequence, iteration])
    return found
