"""A capture's labels against the images of its neighbours: the frames before and after it, and the next camera."""

import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from gtpipe.perception.model.captures import Key
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.validation.alignment import Pair
from gtpipe.pipelines.inspect.validation.edges import Outline
from gtpipe.pipelines.inspect.validation.findings import Finding

_MOST_SENSORS = 16
_FEWEST_CAPTURES, _LEAST_DEVIATIONS, _LEAST_MEAN_GAIN = 4, 5, 0.05
# The standard deviation of the difference between two fits of one piece.
_SPREAD = 0.4


@dataclass
class _Seen:
    key: Key
    row: int
    pairs: Sequence[Pair]
    reported: set[str]
    """The columns that have a finding."""


@dataclass
class _Gains:
    """By how much another place for the labels fitted better than their own, over many captures."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    variances: float = 0.0

    def add(self, pair: Pair, own: Array, others: Array) -> None:
        if (pieces := pair.pieces(len(own))) >= 1:
            gain = float(others.mean() - own.mean())
            self.count, self.total, self.squares = self.count + 1, self.total + gain, self.squares + gain * gain
            self.variances += _SPREAD**2 / pieces

    def is_beyond_chance(self) -> bool:
        if self.count < _FEWEST_CAPTURES:
            return False
        mean = self.total / self.count
        # A few gains may be alike by chance, so their variance is taken to be at least the expected one.
        variance = max(self.squares / self.count - mean * mean, self.variances / self.count)
        return mean > max(_LEAST_DEVIATIONS * math.sqrt(variance / self.count), _LEAST_MEAN_GAIN)


class Neighbours:
    """Given one run's captures in order. It holds the last image of each sensor."""

    def __init__(self) -> None:
        self._last: dict[str, _Seen] = {}
        self._counted: dict[tuple[str, str, str], Outline] = {}
        self._gains: dict[tuple[str, str, str, str, str], _Gains] = defaultdict(_Gains)

    def add(self, key: Key, row: int, pairs: Sequence[Pair]) -> Iterator[Finding]:
        """The findings may be about an earlier capture."""
        seen = _Seen(key, row, pairs, {each.column for each in pairs if each.is_reported})
        for pair in (each for each in pairs if not each.is_reported and self._is_new(key.sensor, each)):
            for name, fits in pair.mirrored.items():
                self._gains_of(seen, pair, f"when they are mirrored {name}").add(pair, pair.fits, fits)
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
        """Faults that are too faint to see in one capture, as with boxes on a cluttered background."""
        for (check, column, labels, sensor, where), gains in self._gains.items():
            if gains.is_beyond_chance():
                message = (
                    f"Over {gains.count:,} captures of {run}, sensor '{sensor}', the labels of '{labels}' fit better"
                )
                yield Finding(check, f"{message} {where}.", "error", column)

    def _is_new(self, sensor: str, pair: Pair) -> bool:
        """A scene that stands still would repeat one chance result until it looked certain."""
        last = self._counted.get(name := (sensor, pair.column, pair.labels))
        if not len(pair.outline) or (last and pair.outline.is_apart_from(last, pair.blur).mean() < 0.5):
            return False
        self._counted[name] = pair.whole
        return True

    def _compare(self, own: _Seen, other: _Seen, which: str) -> Iterator[Finding]:
        for pair in own.pairs:
            alike = (each for each in other.pairs if each.column == pair.column and each.edges.size == pair.edges.size)
            for theirs in [each for each in alike if each.whole.is_dense == pair.whole.is_dense][:1]:
                # Where both have an outline, both images rightly have an edge.
                is_apart = pair.outline.is_apart_from(theirs.whole, pair.blur)
                fits, others = pair.fits[is_apart], theirs.edges.fit(pair.outline.take(is_apart), pair.blur)
                if not pair.is_reported:
                    self._gains_of(own, pair, f"with the image of {which}").add(pair, fits, others)
                if pair.is_beaten(fits, others) and pair.column not in own.reported:
                    own.reported.add(pair.column)
                    finding = pair.finding(f"the labels fit the '{pair.column}' of {which} (row {other.row})")
                    yield replace(finding, capture=own.key, row=own.row)

    def _gains_of(self, seen: _Seen, pair: Pair, where: str) -> _Gains:
        return self._gains[pair.check, pair.column, pair.labels, seen.key.sensor, where]
