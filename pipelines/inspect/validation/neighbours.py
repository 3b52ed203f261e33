"""The check of a capture's labels against other images: the frames before and after it, and the next camera's.

`places` says which captures are neighbours, `compared` measures a capture against them in any process, and `Neighbours`
sums up those measurements in order.
"""

import math
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gtpipe.perception.model.captures import Key
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.validation.edges import Alignment, Outline
from gtpipe.pipelines.inspect.validation.findings import Finding

MOST_SENSORS = 16
_FEWEST_CAPTURES, _LEAST_DEVIATIONS, _LEAST_MEAN_GAIN = 4, 5, 0.05
# The standard deviation of the difference between two fits of one piece.
_SPREAD = 0.4


class Place(NamedTuple):
    """A row, and the earlier rows that it is compared with."""

    row: int
    before: int | None = None
    """The last capture of the same sensor."""
    beside: int | None = None
    """The capture of the sensor that comes before it in the same frame."""


class Seen(NamedTuple):
    """A capture with what the checks of edges have measured. It holds the capture's images."""

    key: Key
    row: int
    alignments: Sequence[Alignment]


class _Gain(NamedTuple):
    """By how much another place for a capture's labels fitted better than their own."""

    about: tuple[str, str, str, str, str]
    """The check, the column, the labels, the sensor, and the other place in words."""
    pieces: float
    gain: float


class _Mirrored(NamedTuple):
    """The gains of mirroring an outline, and what tells whether that outline has moved."""

    name: tuple[str, str, str]
    outline: Outline
    keys: Array
    blur: int
    gains: Sequence[_Gain]


class Comparison(NamedTuple):
    """What a capture and its neighbours showed. It holds no image."""

    reported: set[str]
    """The capture's columns that have a finding."""
    mirrored: Sequence[_Mirrored]
    results: Sequence[_Gain | Finding]


@dataclass
class _Gains:
    """By how much another place for the labels fitted better than their own, over many captures."""

    count: int = 0
    total: float = 0.0
    squares: float = 0.0
    variances: float = 0.0

    def add(self, pieces: float, gain: float) -> None:
        if pieces >= 1:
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


def places(keys: Iterable[Key | None]) -> Iterator[Place]:
    """Find each row's neighbours in its run. None stands for a row whose key cannot be read."""
    last: dict[str, tuple[int, Key]] = {}
    for row, key in enumerate(keys):
        if key is None:
            yield Place(row)
            continue
        latest_row, latest = next(reversed(last.values()), (None, key))
        if latest.run != key.run:
            last.clear()
        before, _ = last.pop(key.sensor, (None, None))
        yield Place(row, before, latest_row if latest[:3] == key[:3] and latest_row != before else None)
        last[key.sensor] = row, key
        if len(last) > MOST_SENSORS:
            del last[next(iter(last))]


def compared(seen: Seen, before: Seen | None, beside: Seen | None) -> Comparison:
    """Measure a capture's labels on its neighbours' images, and theirs on its own."""
    mirrored = []
    for fit in seen.alignments:
        if len(fit.outline) and not fit.is_reported:
            ways = fit.mirrored.items()
            gains = [_gain(seen, fit, f"when they are mirrored {way}", fit.fits, fits) for way, fits in ways]
            name = seen.key.sensor, fit.column.name, fit.labels
            mirrored.append(_Mirrored(name, fit.outline, fit.whole.keys, fit.blur, gains))
    results: list[_Gain | Finding] = []
    if before:
        results += _compare(seen, before, "the frame before")
        results += _compare(before, seen, "the frame after")
    if beside:
        results += _compare(seen, beside, f"sensor '{beside.key.sensor}'")
        results += _compare(beside, seen, f"sensor '{seen.key.sensor}'")
    return Comparison({each.column.name for each in seen.alignments if each.is_reported}, mirrored, results)


class Neighbours:
    """Sums up the comparisons of one run's captures, which it is given in order."""

    def __init__(self) -> None:
        self._reported: dict[str, set[str]] = {}
        """For each sensor, the columns of its last capture that have a finding."""
        self._counted: dict[tuple[str, str, str], Array] = {}
        self._gains: dict[tuple[str, str, str, str, str], _Gains] = defaultdict(_Gains)

    def add(self, key: Key, row: int, comparison: Comparison) -> Iterator[Finding]:
        """Take a capture's comparison. A finding may be about one of its neighbours."""
        gains = [gain for each in comparison.mirrored if self._is_new(each) for gain in each.gains]
        for result in (*gains, *comparison.results):
            if isinstance(result, _Gain):
                self._gains[result.about].add(result.pieces, result.gain)
                continue
            assert result.capture and result.column is not None
            reported = comparison.reported if result.row == row else self._reported[result.capture.sensor]
            if result.column not in reported:
                reported.add(result.column)
                yield result
        self._reported[key.sensor] = comparison.reported

    def throughout(self, run: str) -> Iterator[Finding]:
        """Find the faults that are too faint to see in one capture, as with boxes on a cluttered background."""
        for (check, column, labels, sensor, where), gains in self._gains.items():
            if gains.is_beyond_chance():
                captures = f"{gains.count:,} captures of {run}, sensor '{sensor}'"
                yield Finding(check, f"Over {captures}, the labels of '{labels}' fit better {where}.", "error", column)

    def _is_new(self, mirrored: _Mirrored) -> bool:
        """Whether the outline has moved. A still scene would repeat one chance result until it looked certain."""
        last = self._counted.get(mirrored.name)
        if last is not None and mirrored.outline.is_apart_from_keys(last, mirrored.blur).mean() < 0.5:
            return False
        self._counted[mirrored.name] = mirrored.keys
        return True


def _compare(own: Seen, other: Seen, which: str) -> Iterator[_Gain | Finding]:
    for fit in own.alignments:
        theirs = next((each for each in other.alignments if _are_alike(each, fit)), None)
        if theirs is None:
            continue
        # Where both have an outline, both images rightly have an edge.
        is_apart = fit.outline.is_apart_from(theirs.whole, fit.blur)
        fits, others = fit.fits[is_apart], theirs.edges.fit(fit.outline.take(is_apart), fit.blur)
        if not fit.is_reported:
            yield _gain(own, fit, f"with the image of {which}", fits, others)
        if fit.is_beaten(fits, others):
            problem = fit.problem(f"the labels fit the '{fit.column.name}' of {which} (row {other.row})")
            yield problem.as_finding(fit.check, own.key, own.row)


def _gain(seen: Seen, fit: Alignment, where: str, own: Array, others: Array) -> _Gain:
    about = fit.check, fit.column.name, fit.labels, seen.key.sensor, where
    return _Gain(about, fit.pieces(len(own)), float(others.mean() - own.mean()) if len(own) else 0.0)


def _are_alike(one: Alignment, other: Alignment) -> bool:
    is_same_image = one.column is other.column and one.edges.size == other.edges.size
    return is_same_image and one.whole.is_dense == other.whole.is_dense
