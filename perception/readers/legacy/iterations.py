"""Which iteration of the scenario each sequence of a legacy run shows, whichever chunks the run has lost."""

import re
from itertools import pairwise
from typing import Any, NamedTuple

from gtpipe.perception.io.json_fields import JsonObject
from gtpipe.perception.readers.solo.iterations import METRIC, NOT_STATED, Iteration, stated_iteration

_METRIC_NAMES = METRIC, "db1b258e-d1d0-41b6-8751-16f601a2e230"
_FRAME_NUMBER = re.compile(r"(?<![0-9])([0-9]{1,15})\.\w+\Z")
_UNITYS_FIRST_FRAME = 2


class _Image(NamedTuple):
    step: int
    frame: int
    """Unity's frame counter, from the file's name."""


class IterationClues:
    """What the records say of each sequence, by its number."""

    def __init__(self) -> None:
        self._stated: dict[int, int] = {}
        self._first_images: dict[int, _Image] = {}
        self._frames_per_step = 1
        self._steps = 1

    def add_capture(self, sequence: int, step: int, filename: Any) -> None:
        """Note the frame counter in the name of a capture's image."""
        if type(filename) is str and (number := _FRAME_NUMBER.search(filename)):
            image = _Image(step, int(number[1]))
            first = self._first_images.setdefault(sequence, image)
            self._steps = max(self._steps, step + 1)
            if step > first.step:
                self._frames_per_step = max((image.frame - first.frame) // (step - first.step), 1)

    def add_metric(self, sequence: int, record: JsonObject, definition: JsonObject) -> None:
        """Note the iteration that a metric states, if it is the scenario's own."""
        values = record.get("values")
        is_wanted = record["metric_definition"] in _METRIC_NAMES or definition.get("name") in _METRIC_NAMES
        if is_wanted and type(values) is list and values and (iteration := stated_iteration(values[0])) != NOT_STATED:
            self._stated.setdefault(sequence, iteration)

    def iterations(self, count: int) -> list[Iteration]:
        """Return the iteration of each of the run's `count` sequences."""
        counted = self._from_frame_numbers(count)
        if counted is None or len({stated - counted[sequence] for sequence, stated in self._stated.items()}) > 1:
            counted = list(range(count))
        return [Iteration(number, self._stated.get(sequence, NOT_STATED)) for sequence, number in enumerate(counted)]

    def _from_frame_numbers(self, count: int) -> list[int] | None:
        """Count the iterations from the images' names. None if those do not count frames."""
        starts = [
            image.frame - image.step * self._frames_per_step - _UNITYS_FIRST_FRAME
            for _, image in sorted(self._first_images.items())
        ]
        distances = {later - earlier for earlier, later in pairwise(starts)}
        length = min(distances, default=self._steps * self._frames_per_step)
        if len(starts) < count or length < 1:
            return None
        if any(distance % length for distance in distances):
            # Sequences that differ in length cannot be counted across a gap, but their first frames tell them apart.
            return None if self._stated else starts
        return [start // length for start in starts]
