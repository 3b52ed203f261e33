"""Drawing an epoch by `shares` and `weights`. It has as many rows as without them, and every rank draws the same."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass

import numpy as np

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.views.splits import make_a_whole
from gtpipe.pipelines.loader.visits import Visits, counted_up

# If random steps drop this many visits to a source and keep none, they are taken to drop all.
_MOST_TRIES = 1000


def checked_shares(typed: object, src: object) -> Array:
    """Check `shares` as the user gave them. The result adds up to 1."""
    shares: Sequence[float] = coerce("shares", typed, Sequence[float])
    if len(shares) != (count := len(src) if isinstance(src, list | tuple) else 1):
        raise ArgumentError(
            f"'shares' needs one number for each source in the list 'src', which has {count}, but it has "
            f"{len(shares)}. Write, for example, batches([synthetic, real], shares=[0.8, 0.2])."
        )
    if not all(0 <= share < math.inf for share in shares):
        raise ArgumentError(f"'shares' must be numbers from 0 to 1, not {list(shares)!r:.80}.")
    if not make_a_whole(total := sum(shares)):
        raise ArgumentError(f"'shares' add up to {total:g}, and must make 1 or 100, as in [0.8, 0.2].")
    return np.divide(shares, total)


@dataclass(frozen=True)
class Mixture:
    """How often an epoch takes each capture. The first three arrays have a value for each."""

    first_visits: Array
    sources: Array
    """Which of the shares it belongs to."""
    weights: Array
    shares: Array
    stride: int
    """What a visit's number grows by with each repeat."""
    recount: bool
    """Whether a random step decides how many rows a visit gives, so that each repeat must be counted."""

    def rows_of_sources(self, counts: Array) -> Array:
        """How many of an epoch's rows each source gets, if the captures give `counts` rows. Raises if one gets none."""
        total = int(counts.sum())
        exact = self.shares * total
        rows: Array = np.floor(exact).astype(np.int64)
        rows[np.argsort(rows - exact, kind="stable")[: total - rows.sum()]] += 1  # by the largest remainder
        for source in np.flatnonzero(self.shares).tolist() if total else ():
            is_left, name = self._may_give(source, counts), f"src[{source}]"
            if not is_left.any():
                raise _no_rows(source)
            if not self.weights[is_left].any():
                of_source = f" of {name}" if len(self.shares) > 1 else ""
                raise ArgumentError(f"'weights' are 0 for all the rows{of_source} that are left. Give one a weight.")
            if not rows[source]:
                raise ArgumentError(
                    f"The share of {name}, {self.shares[source]:g}, is less than one of an epoch's {total:,} rows. "
                    "Raise it, or make it 0."
                )
        return rows

    def draw(self, counts: Array, count_rows: Callable[[Array], Array], seed: int, epoch: int, shuffle: bool) -> Visits:
        """Draw an epoch. `counts` has the rows that each first visit gives, and `count_rows` finds those of others."""
        parts, times = [Visits(*np.empty((4, 0), np.int64))], [np.empty(0)]
        for source, wanted in enumerate(self.rows_of_sources(counts).tolist()):
            if wanted:
                bits = np.random.PCG64([seed, epoch, source + 1])
                places, repeats, own_counts = self._choose(source, wanted, counts, count_rows, bits)
                given = np.minimum(own_counts, wanted - (np.cumsum(own_counts) - own_counts))
                numbers = self.first_visits[places] + repeats * self.stride
                order = _spread(places, bits) if shuffle else np.lexsort((places, repeats))
                parts.append(Visits(numbers, own_counts, given, np.full(len(places), source)).take(order))
                # Each source is spread evenly over the epoch, so that any stretch of it has the shares too.
                times.append((np.cumsum(given[order]) - given[order] / 2) / wanted)
        visits = Visits(*map(np.concatenate, zip(*parts, strict=True)))
        return visits.take(np.argsort(np.concatenate(times), kind="stable"))

    def _may_give(self, source: int, counts: Array) -> Array:
        """Which captures may give rows to a source's share. What a random step drops may be kept in a repeat."""
        return np.asarray((self.sources == source) & ((counts > 0) | self.recount))

    def _choose(
        self, source: int, wanted: int, counts: Array, count_rows: Callable[[Array], Array], bits: np.random.PCG64
    ) -> tuple[Array, Array, Array]:
        """Choose just enough visits for `wanted` rows. Returns each one's capture, repeat and number of rows."""
        own = np.flatnonzero(self._may_give(source, counts) & (self.weights > 0))
        weights = self.weights[own] / self.weights[own].max()
        rates = weights / ((weights * counts[own]).sum() or weights.sum())
        tried, rounds, at_first = np.zeros(len(own), np.int64), [], wanted
        while wanted > 0:  # once, unless repeats give fewer rows than the first visits did
            places, repeats = _candidates(np.minimum(rates * wanted, wanted), bits)
            repeats += tried[places]
            tried += np.bincount(places, minlength=len(own))
            places = own[places]
            rows = counts[places].astype(np.int64)
            if self.recount:
                later = np.flatnonzero(repeats)
                rows[later] = count_rows(self.first_visits[places[later]] + repeats[later] * self.stride)
            is_taken = (rows > 0) & (np.cumsum(rows) - rows < wanted)
            rounds.append(np.array([places, repeats, rows])[:, is_taken])
            wanted -= int(rows[is_taken].sum())
            if wanted == at_first and tried.sum() > _MOST_TRIES:
                raise _no_rows(source)
        places, repeats, rows = np.concatenate(rounds, axis=1)
        return places, repeats, rows


def _no_rows(source: int) -> ArgumentError:
    return ArgumentError(
        f"src[{source}] has a share, but no rows: the split, the pipeline or `missing='skip'` leaves out all of its "
        "captures. Ask only for `columns=` that it has, or give it a share of 0."
    )


def _uniform(bits: np.random.PCG64, count: int) -> Array:
    """Numbers in [0, 1), from the raw stream, which NumPy keeps the same in every release."""
    return np.asarray((bits.random_raw(count) >> np.uint64(11)) / 2**53)


def _candidates(expected: Array, bits: np.random.PCG64) -> tuple[Array, Array]:
    """The capture and the repeat of each visit that may be made, with those that must be made first.

    A capture that is expected 2.3 times gets two visits, and a third with a chance of about 0.3 (Pareto sampling).
    """
    whole, draws = np.floor(expected).astype(np.int64), _uniform(bits, len(expected))
    chances = expected - whole
    sure, possible = np.repeat(np.arange(len(whole)), whole), np.flatnonzero(chances)
    with np.errstate(over="ignore"):
        ranks = (draws / (1 - draws) * (1 - chances))[possible] / chances[possible]
    possible, repeats = possible[np.argsort(ranks, kind="stable")], counted_up(whole)
    order = np.argsort(repeats + draws[sure], kind="stable")
    return np.concatenate([sure[order], possible]), np.concatenate([repeats[order], whole[possible]])


def _spread(places: Array, bits: np.random.PCG64) -> Array:
    """A random order of visits to these captures, in which one that comes n times has a visit in each n-th part."""
    by_capture, times = np.argsort(places, kind="stable"), np.bincount(places)
    parts = (counted_up(times) + _uniform(bits, len(places))) / np.repeat(times, times)
    return np.asarray(by_capture[np.argsort(parts, kind="stable")])
