"""The results for each value or range of a field, with 95 % intervals."""

import itertools
import math
from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe.errors import ArgumentError
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.evaluation.coding import Coded, plain, roundest
from gtpipe.pipelines.inspect.evaluation.dependence import Dependence, Groups
from gtpipe.pipelines.inspect.evaluation.instances import DEPTH
from gtpipe.pipelines.inspect.evaluation.matching import UNMATCHED, average_precision
from gtpipe.pipelines.inspect.evaluation.outcomes import Matches, Outcomes

_Z = 1.96
_MOST_SINGLE_NUMBERS, _RANGES, _MOST_BUCKETS = 12, 8, 200
# The 97.5 % points of Student's t, by the number of parts that a jackknife leaves out in turn.
_T = {5: 2.776, 6: 2.571, 7: 2.447, 8: 2.365, 9: 2.306, 10: 2.262}
_PARTS = max(_T)


def bucket_table(outcomes: Outcomes, groups: Groups, coded: Coded, edges: Sequence[float] | None) -> pa.Table:
    """A row for each bucket that has an object."""
    ranks, metric, rows = coded.ranks, outcomes.metric, []
    dependence = Dependence(groups, outcomes.values) if len(ranks) else None
    precision = outcomes.matches and _Precision(outcomes.matches, groups, len(outcomes.rows))
    is_depth = outcomes.summary["task"] == DEPTH
    for name, condition, is_chosen in _buckets(coded, edges):
        if not ((meets := is_chosen[ranks]).any() and dependence):
            continue
        values = outcomes.values[meets]
        trials = len(values) / dependence.inflation(meets.astype(float))
        low, high = _interval_of_mean(values, trials) if is_depth else _wilson(float(values.mean()), trials)
        row: dict[str, Any] = {"bucket": name} | ({} if is_depth else {"objects": len(values)})
        row["captures"] = len(np.unique(outcomes.captures[meets]))
        row |= {metric: float(values.mean()), f"{metric}_low": low, f"{metric}_high": high}
        if is_depth:
            row["delta1"] = float(outcomes.results["delta1"].to_numpy()[meets].mean())
        if precision:
            in_captures = None if coded.field.owners is None else is_chosen[coded.own_ranks]
            row |= dict(zip(("ap", "ap_low", "ap_high"), precision.of(meets, in_captures), strict=True))
        rows.append(row | {"condition": condition})
    table = pa.Table.from_pylist(rows)
    ends = [name for name in table.column_names if name.endswith(("_low", "_high"))]
    return table.cast(pa.schema(each.with_type(pa.float64()) if each.name in ends else each for each in table.schema))


def _buckets(coded: Coded, edges: Sequence[float] | None) -> Iterator[tuple[str, str | None, Array]]:
    """Yield each bucket's name, its condition, and a flag for each rank."""
    size, ranks = len(coded.distinct), np.arange(len(coded.distinct) + 1)
    if edges is not None and not coded.is_number:
        raise ArgumentError(f"'edges' is for numbers, and '{coded.field.name}' holds none. Leave it out.")
    if edges is None and (not coded.is_number or size <= _MOST_SINGLE_NUMBERS):
        commonest = np.argsort(-np.bincount(coded.ranks, minlength=size + 1)[:size], kind="stable")
        for rank in np.sort(commonest[:_MOST_BUCKETS]).tolist():
            (value,) = coded.distinct[rank : rank + 1].tolist()
            yield f"{value:.7g}" if isinstance(value, float) else str(value), coded.one_of([rank]), ranks == rank
        yield f"{size - _MOST_BUCKETS:,} others", None, np.isin(ranks, commonest[_MOST_BUCKETS:])
    else:
        for low, high in itertools.pairwise([None, *(_round_edges(coded) if edges is None else edges), None]):
            first = 0 if low is None else np.searchsorted(coded.distinct, low)
            end = size if high is None else np.searchsorted(coded.distinct, high)
            name = f"{plain(low)} or more" if high is None else f"{plain(low)} to {plain(high)}"
            if low is None:
                name = "all" if high is None else f"under {plain(high)}"
            yield name, coded.between(low, high), (ranks >= first) & (ranks < end)
    yield "unknown", f"{coded.field.sql} IS NULL", ranks == size


def _round_edges(coded: Coded) -> list[float]:
    """Tenths for shares. Else round numbers that give the buckets about equal counts."""
    low, high = coded.distinct[0], coded.distinct[-1]
    if 0 <= low < high <= 1 and high - low > 0.5:
        return [tenth / 10 for tenth in range(1, 10)]
    values = coded.distinct[(ranks := coded.ranks)[ranks < len(coded.distinct)]].astype(float)
    if not len(values):
        return []
    shares = (np.arange(1, _RANGES)[:, None] + [-0.3, 0.3]) / _RANGES
    starts, ends = np.quantile(values, shares, method="nearest").T
    # Where one value fills a window, the edge goes between it and the value before.
    starts = np.minimum(starts, coded.distinct[(np.searchsorted(coded.distinct, ends) - 1).clip(0)])
    return sorted({roundest(float(start), float(end)) for start, end in zip(starts, ends, strict=True) if end > low})


def _wilson(share: float, trials: float) -> tuple[float, float]:
    """Wilson's interval, which stays between 0 and 1, and is not empty where all or none were found."""
    pull = _Z**2 / trials
    half = math.sqrt(pull * share * (1 - share) + pull**2 / 4)
    return max((share + pull / 2 - half) / (1 + pull), 0.0), min((share + pull / 2 + half) / (1 + pull), 1.0)


def _interval_of_mean(values: Array, trials: float) -> tuple[float | None, float | None]:
    if trials < min(_T):
        return None, None
    half = _T.get(int(trials), _Z) * float(values.std(ddof=1)) / math.sqrt(trials)
    return max(float(values.mean()) - half, 0.0), float(values.mean()) + half


class _Precision:
    """Gives the AP of some of the objects, from the matches that were made among all of them."""

    def __init__(self, matches: Matches, groups: Groups, captures: int) -> None:
        self._captures = captures
        self._matches, truth, predicted = matches, matches.truth, matches.predicted
        self._groups, self._totals = groups, np.bincount(truth.classes)
        self._of_class = {each: np.flatnonzero(predicted.classes == each) for each in np.unique(truth.classes).tolist()}

    def of(self, meets: Array, in_captures: Array | None) -> tuple[float, float | None, float | None]:
        """AP and its interval. `in_captures` flags the bucket's captures, if it consists of whole ones.

        A false prediction has no object, and so no value of an object's field. Each such bucket is charged with the
        share of them that it has of the class's objects, which keeps the APs of large and small buckets comparable.
        """
        truth, predicted = self._matches.truth, self._matches.predicted
        parts = self._parts(meets)
        count, scores = int(parts.max()) + 1, []
        for place in np.unique(truth.classes[meets]).tolist():
            own, objects = self._of_class[place], meets & (truth.classes == place)
            captures, partners = predicted.captures[own], self._matches.partners[:, own]
            share = objects.sum() / self._totals[place] if in_captures is None else in_captures[captures]
            hits, false = (partners >= 0) & meets[partners.clip(0)], (partners == UNMATCHED) * share
            totals = np.bincount(parts[truth.captures[objects]], minlength=count)
            of_thresholds = [_jackknife(*each, parts[captures], totals) for each in zip(hits, false, strict=True)]
            scores.append(np.mean(of_thresholds, axis=0))
        ap, *others = np.mean(scores, axis=0).tolist()
        if count not in _T:
            return ap, None, None
        half = _T[count] * math.sqrt((count - 1) * np.var(others))
        return ap, max(ap - half, 0.0), min(ap + half, 1.0)

    def _parts(self, meets: Array) -> Array:
        """Deal the captures into consecutive parts, of whole scenes if there are enough, or else of whole frames."""
        levels = self._groups.in_time[:-1]
        level = next((each for each in levels if np.count_nonzero(np.bincount(each[meets])) >= min(_T)), levels[-1])
        held = np.unique(level[meets])
        count = min(len(held), _PARTS)
        parts = np.arange(self._captures) % count  # which stays for those without an object
        parts[self._matches.truth.captures] = np.searchsorted(held, level).clip(max=len(held) - 1) * count // len(held)
        return parts


def _jackknife(hits: Array, false: Array, parts: Array, objects: Array) -> list[float]:
    """The AP of predictions in the order of their scores, and then that without each part in turn.

    `objects` counts each part's true objects.
    """
    # Precision peaks only at a hit, so running totals are needed only there.
    shape, is_false = (len(objects), int(hits.sum()) + 1), false > 0
    slots = parts * shape[1] + np.cumsum(hits) - hits
    tallies = (
        np.bincount(slots[hits], None, math.prod(shape)),
        np.bincount(slots[is_false], false[is_false], math.prod(shape)),
    )
    right, wrong = (each.reshape(shape).cumsum(axis=1, dtype=float)[:, :-1] for each in tallies)
    all_right, all_wrong, total = right.sum(axis=0), wrong.sum(axis=0), int(objects.sum())
    whole = average_precision(all_right, all_wrong, total)
    rests = zip(all_right - right, all_wrong - wrong, (total - objects).tolist(), strict=True)
    return [whole, *(average_precision(*rest) if rest[2] else whole for rest in rests)]
