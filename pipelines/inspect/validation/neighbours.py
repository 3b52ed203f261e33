"""The check of a capture's labels against other images: the frames before and after it, and the next camera's."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from gtpipe.perception.model.captures import Key
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.validation.edges import Alignment, Outline
from gtpipe.pipelines.inspect.validation.findings import Finding

_MOST_SENSORS = 16
_FEWEST_CAPTURES, _LEAST_DEVIATIONS, _LEAST_MEAN_GAIN = 4, 5, 0.05
# The standard deviation of the difference between two fits of one piece.
_SPREAD = 0.4


@dataclass
class _Seen:
    key: Key
    row: int
    alignments: Sequence[Alignment]
    reported: set[str]
    """The columns that have a finding."""


@dataclass
class _Gains:
    """By how much another place for the labels fitted better than their own, over many captures."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    variances: float = 0.0

    def add(self, fit: Alignment, own: Array, others: Array) -> None:
        if (pieces := fit.pieces(len(own))) >= 1:
            gain = float(others.mean() - own.mean())
            self.count += 1
            self.total += gain
            self.squares += gain * gain
            self.variances += _SPREAD**2 / pieces

    def is_beyond_chance(self) -> bool:
        if self.count < _FEWEST_CAPTURES:
            return False
        mean = self.total / self.count
        # A few gains may be alike by chance, so their variance is taken to be at least the expected one.
        variance = max(self.squares / self.count - mean * mean, self.variances / self.count)
        return mean > max(_LEAST_DEVIATIONS * math.sqrt(variance / self.count), _LEAST_MEAN_GAIN)


class Neighbours:
    """Compares one run's captures, which it is given in order. It holds the last image of each sensor."""

    def __init__(self) -> None:
        self._last: dict[str, _Seen] = {}
        self._counted: dict[tuple[str, str, str], Outline] = {}
        self._gains: dict[tuple[str, str, str, str, str], _Gains] = defaultdict(_Gains)

    def add(self, key: Key, row: int, alignments: Sequence[Alignment]) -> Iterator[Finding]:
        """Compare a capture with its neighbours so far. A finding may be about one of those."""
        seen = _Seen(key, row, alignments, {each.column.name for each in alignments if each.is_reported})
        for fit in (each for each in alignments if not each.is_reported and self._is_new(key.sensor, each)):
            for name, fits in fit.mirrored.items():
                self._gains_of(seen, fit, f"when they are mirrored {name}").add(fit, fit.fits, fits)
        latest = next(reversed(self._last.values()), None)
        if before := self._last.pop(key.sensor, None):
            yield from self._compare(seen, before, "the frame before")
            yield from self._compare(before, seen, "the frame after")
        if latest and latest is not before and latest.key[:3] == key[:3]:
            yield from self._compare(seen, latest, f"sensor '{latest.key.sensor}'")
            yield from self._compare(latest, seen, f"sensor '{key.sensor}'")
        self._last[key.sensor] = seen
        if len(self._last) > _MOST_SENSORS:
            del self._last[next(iter(self._last))]

    def throughout(self, run: str) -> Iterator[Finding]:
        """Find the faults that are too faint to see in one capture, as with boxes on a cluttered background."""
        for (check, column, labels, sensor, where), gains in self._gains.items():
            if gains.is_beyond_chance():
                captures = f"{gains.count:,} captures of {run}, sensor '{sensor}'"
                yield Finding(check, f"Over {captures}, the labels of '{labels}' fit better {where}.", "error", column)

    def _is_new(self, sensor: str, fit: Alignment) -> bool:
        """Whether the outline has moved. A still scene would repeat one chance result until it looked certain."""
        last = self._counted.get(name := (sensor, fit.column.name, fit.labels))
        if not len(fit.outline) or (last and fit.outline.is_apart_from(last, fit.blur).mean() < 0.5):
            return False
        self._counted[name] = fit.whole
        return True

    def _compare(self, own: _Seen, other: _Seen, which: str) -> Iterator[Finding]:
        for fit in own.alignments:
            theirs = next((each for each in other.alignments if _are_alike(each, fit)), None)
            if theirs is None:
                continue
            # Where both have an outline, both images rightly have an edge.
            is_apart = fit.outline.is_apart_from(theirs.whole, fit.blur)
            fits, others = fit.fits[is_apart], theirs.edges.fit(fit.outline.take(is_apart), fit.blur)
            if not fit.is_reported:
                self._gains_of(own, fit, f"with the image of {which}").add(fit, fits, others)
            if fit.is_beaten(fits, others) and fit.column.name not in own.reported:
                own.reported.add(fit.column.name)
                problem = fit.problem(f"the labels fit the '{fit.column.name}' of {which} (row {other.row})")
                yield problem.as_finding(fit.check, own.key, own.row)

    def _gains_of(self, seen: _Seen, fit: Alignment, where: str) -> _Gains:
        return self._gains[fit.check, fit.column.name, fit.labels, seen.key.sensor, where]


def _are_alike(one: Alignment, other: Alignment) -> bool:
    is_same_image = one.column is other.column and one.edges.size == other.edges.size
    return is_same_image and one.whole.is_dense == other.whole.is_dense
