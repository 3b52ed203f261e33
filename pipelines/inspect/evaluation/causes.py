"""Finding the fields that explain a model's misses, and none where the misses are chance.

For each field, the best condition is searched for: a threshold, a range or a set of values. Its likelihood ratio is
divided by what dependence among the objects adds to its variance, and its p-value is multiplied by the number of
conditions and fields that were tried. The objects of the best cause are then set aside, and the rest searched again.
"""

import dataclasses
import math
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np

from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.evaluation.coding import Coded
from gtpipe.pipelines.inspect.evaluation.dependence import Dependence, Groups
from gtpipe.pipelines.inspect.evaluation.fields import Field, Fields
from gtpipe.pipelines.inspect.evaluation.outcomes import Outcomes

SIGNIFICANCE = 0.01
"""The chance, at most, of naming a cause where there is none."""

# With many objects, even an effect too small to matter is significant.
_LEAST_EXPLAINED = 0.01
_ALIKE = 0.8
_MOST_ROUNDS, _MOST_VALUES, _MOST_ALIKE, _RANGE_EDGES = 6, 12, 5, 32
# Names and numbers of things, and sides of the box, which `size` and its kin stand for.
_NO_CAUSES = re.compile(
    r"(capture_)?(instance_id|x|y|width|height|sequence|object|image_id|file|scenario_?iteration|random_?seed)"
)


@dataclasses.dataclass(frozen=True)
class Cause:
    """A condition under which the model does worse than chance can explain."""

    field: str
    """The field's name, as `Evaluation.by` takes it."""
    condition: str
    """As SQL, such as `percent_visible < 0.3`. One on a field of captures also serves for `Dataset.where`."""
    count: int
    """How many objects meet it. For depth, how many captures."""
    inside: float
    """The mean of `Evaluation.metric` where it is met."""
    outside: float
    """The same for all the others."""
    explained: float
    """The share of the results' variance that it explains, beyond the causes before it."""
    p_value: float
    """The chance of so strong a condition among all that were tried, if no field mattered."""
    alike: Sequence[str]
    """Conditions on other fields that explain nearly as much of the same misses. The data cannot rule them out."""
    rows: Sequence[int] = dataclasses.field(repr=False)
    """The rows of the source that have such an object, so that `dataset[cause.rows]` selects them."""


class _Candidate(NamedTuple):
    coded: Coded
    condition: str
    is_chosen: Array
    """For each rank."""
    strength: float
    """Twice the logarithm of the likelihood ratio."""
    p_value: float


def find_causes(outcomes: Outcomes, fields: Fields, groups: Groups) -> list[Cause]:
    """Rank the causes, the strongest first. A field is named once."""
    candidates = [each for each in map(Coded, _possible(fields)) if len(each.distinct) > 1]
    losses, causes, left = _ranked(outcomes.losses), dict[str, Cause](), np.arange(len(outcomes.losses))
    for _ in range(_MOST_ROUNDS):
        if not (len(left) and np.ptp(losses[left])):
            break
        search = _Search(losses[left], groups.take(left), len(candidates))
        found = sorted(filter(None, (search.best(each, left) for each in candidates)), key=lambda each: -each.strength)
        if not found:
            break
        best = found[0]
        meets = best.is_chosen[best.coded.ranks]
        inside, outside = losses[left[meets[left]]], losses[left[~meets[left]]]
        spread = len(inside) * len(outside) / len(left) * (inside.mean() - outside.mean()) ** 2
        if (explained := float(spread / (losses.var() * len(losses)))) < _LEAST_EXPLAINED:
            break
        name = best.coded.field.name
        causes[name] = causes.get(name) or Cause(
            name,
            best.condition,
            int(meets.sum()),
            float(outcomes.values[meets].mean()),
            float(outcomes.values[~meets].mean()),
            min(explained, 1.0),
            best.p_value,
            [each.condition for each in found[1:] if _is_alike(each, best, meets)][:_MOST_ALIKE],
            np.unique(fields.rows[outcomes.captures[meets]]).tolist(),
        )
        left = left[~meets[left]]
    return list(causes.values())


def _possible(fields: Iterable[Field]) -> Iterator[Field]:
    return (each for each in fields if not _NO_CAUSES.fullmatch(each.name))


def _is_alike(other: _Candidate, best: _Candidate, meets: Array) -> bool:
    if other.strength < _ALIKE * best.strength:
        return False
    own = other.is_chosen[other.coded.ranks]
    return bool((own & meets).sum() > (own | meets).sum() / 2)


def _ranked(losses: Array) -> Array:
    """The losses' ranks, from 0 to 1, so that no outlier can pass for a cause. Misses stay 1, and hits 0."""
    _, places, counts = np.unique(losses, return_inverse=True, return_counts=True)
    ranks = np.cumsum(counts) - counts / 2
    return np.asarray(((ranks - ranks[0]) / (np.ptp(ranks) or 1))[places]) if len(losses) else losses


class _Search:
    """Tests conditions against the losses of some objects."""

    def __init__(self, losses: Array, groups: Groups, fields: int) -> None:
        self._losses, self._scenes, self._fields = losses, groups.in_time[0], fields
        self._dependence = Dependence(groups, losses)
        # Losses between 0 and 1 vary less than hits and misses of the same mean.
        self._dispersion = losses.var() / (losses.mean() * (1 - losses.mean()))

    def best(self, coded: Coded, left: Array) -> _Candidate | None:
        """A field's most significant condition, if any is. `left` are the places of the objects."""
        ranks, size = coded.ranks[left], len(coded.distinct)
        counts, sums = (np.bincount(ranks, weights, size + 1)[:size] for weights in (None, self._losses))
        held = np.flatnonzero(counts)
        if len(held) < 2 or not 0 < sums.sum() < counts.sum():
            return None
        table = _Table(counts[held], sums[held])
        proposals = table.ranges() if coded.is_number else table.sets(self._dispersion)
        found = []
        for places, strength, log_tries in proposals:
            # Most fields fail even before dependence is counted, which takes longer.
            if self._log_p(strength / self._dispersion, log_tries) > math.log(SIGNIFICANCE):
                continue
            is_chosen = np.zeros(size + 1, bool)
            is_chosen[held[places]] = True
            log_p = self._log_p(strength / self._variance_factor(is_chosen[ranks], ranks < size), log_tries)
            if log_p <= math.log(SIGNIFICANCE):
                condition, is_chosen = _worded(coded, held, places, is_chosen)
                found.append((log_p, _Candidate(coded, condition, is_chosen, strength, math.exp(log_p))))
        return min(found, key=lambda each: each[0])[1] if found else None

    def _variance_factor(self, meets: Array, is_known: Array) -> float:
        """By how much the likelihood ratio of independent hits and misses overstates the evidence."""
        losses, mean = self._losses, self._losses[is_known].mean()
        weights = (meets - meets[is_known].mean()) * is_known
        modelled = self._dependence.inflation(weights) * losses[is_known].var()
        # An effect that changes from scene to scene shows in what is left once its mean is taken away.
        residuals = losses - np.where(meets, losses[meets].mean(), losses[is_known & ~meets].mean())
        observed = np.square(np.bincount(self._scenes, weights * residuals)).sum() / (weights @ weights)
        return float(max(modelled, observed, 1e-12) / (mean * (1 - mean)))

    def _log_p(self, statistic: float, log_tries: float) -> float:
        """The logarithm of a bound on the normal tail, times the number of all that was tried."""
        tail = -statistic / 2 - math.log(max(math.sqrt(2 * math.pi * statistic), 1))
        return tail + log_tries + math.log(self._fields)


def _worded(coded: Coded, held: Array, places: Array, is_chosen: Array) -> tuple[str, Array]:
    """The condition for these places among the `held` ranks, and all the ranks that meet it."""
    is_end = places[0] == 0 or places[-1] == len(held) - 1
    if not coded.is_number or (len(places) == 1 and (len(held) <= _RANGE_EDGES or not is_end)):
        return coded.one_of(held[places]), is_chosen
    first, end = places[0], places[-1] + 1
    low = coded.edge(held[first - 1], held[first]) if first else None
    high = coded.edge(held[end - 1], held[end]) if end < len(held) else None
    meets = (coded.distinct >= (-np.inf if low is None else low)) & (
        coded.distinct < (np.inf if high is None else high)
    )
    return coded.between(low, high), np.append(meets, False)


class _Proposal(NamedTuple):
    places: Array
    strength: float
    log_tries: float
    """The logarithm of how many independent conditions the search for it amounts to."""


class _Table:
    """The number of objects and the sum of their losses, for each of a field's values in ascending order."""

    def __init__(self, counts: Array, sums: Array) -> None:
        self._counts, self._sums = counts, sums
        self._counts_before, self._sums_before = (np.append(0, np.cumsum(each)) for each in (counts, sums))

    def ranges(self) -> Iterator[_Proposal]:
        """Yield the best threshold, and the best range with two ends."""
        size = len(self._counts)
        edges = np.arange(size + 1)
        # Neighbouring thresholds split the objects almost alike, so their number counts only by its logarithm.
        log_tries = math.log(min(2 * (size - 1), 40 * math.log(size) + 2))
        first, end, strength = max(self._best(0, edges), self._best(edges, size), key=lambda each: each[2])
        yield _Proposal(edges[first:end], strength, log_tries)
        if size > 2:
            total = self._counts_before[-1]
            grid = np.unique(np.searchsorted(self._counts_before, np.linspace(0, total, _RANGE_EDGES + 1)))
            starts = self._best(grid[:, None], grid), self._best(edges[:-1], edges[1:])
            first, end, _ = max(starts, key=lambda each: each[2])
            first, end, _ = self._best(edges, end)
            first, end, strength = self._best(first, edges)
            yield _Proposal(edges[first:end], strength, 2 * log_tries - math.log(2))

    def sets(self, dispersion: float) -> Iterator[_Proposal]:
        """Yield the best set of values that have no order."""
        size = len(self._counts)
        worst = np.argsort(-self._strengths(self._counts, self._sums), kind="stable")[: min(size - 1, _MOST_VALUES)]
        strengths = self._strengths(np.cumsum(self._counts[worst]), np.cumsum(self._sums[worst]))
        log_tries = np.array([math.log(count * math.comb(size, count)) for count in range(1, len(worst) + 1)])
        at = int(np.argmax(strengths / (2 * dispersion) - log_tries))
        yield _Proposal(worst[: at + 1], float(strengths[at]), float(log_tries[at]))

    def _best(self, firsts: Array | int, ends: Array | int) -> tuple[int, int, float]:
        """The strongest of the ranges of values from a first up to an end."""
        firsts, ends = (each.ravel() for each in np.broadcast_arrays(firsts, ends))
        counts, sums = (each[ends] - each[firsts] for each in (self._counts_before, self._sums_before))
        strengths = self._strengths(counts, sums)
        at = strengths.argmax()
        return int(firsts[at]), int(ends[at]), float(strengths[at])

    def _strengths(self, counts: Array, sums: Array) -> Array:
        """Twice the log-likelihood ratio of sets of objects, or 0 for those that do no worse than the others."""
        count, total = self._counts_before[-1], self._sums_before[-1]
        strengths, is_worse = np.zeros(len(counts)), (counts > 0) & (counts < count) & (sums * count > total * counts)
        counts, sums = counts[is_worse], sums[is_worse]
        split = _log_likelihood(counts, sums) + _log_likelihood(count - counts, total - sums)
        strengths[is_worse] = np.maximum(2 * (split - _log_likelihood(count, total)), 0)
        return strengths


def _log_likelihood(counts: Array, misses: Array) -> Array:
    rate = np.clip(misses / counts, 1e-15, 1 - 1e-15)
    return np.asarray(misses * np.log(rate) + (counts - misses) * np.log1p(-rate))
