"""Giving each row its split, so that a scene is in one split and stored splits stay."""

import functools
from collections.abc import Mapping, Sequence
from dataclasses import asdict, dataclass
from typing import Any, Literal, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError
from gtpipe.perception.model.captures import Source, all_records, record_batches
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.history import Histories
from gtpipe.perception.model.provenance import Provenance, pasting_step
from gtpipe.perception.views.row_groups import UNKNOWN, extremes, first_known, groups_of, one_row_each
from gtpipe.perception.views.scenes import RowScenes, Scenes
from gtpipe.perception.views.splits import (
    LEAK,
    SHOWS_KEY,
    SPLIT,
    TRAIN,
    Shares,
    SplitView,
    has_splits,
    parse_shares,
    splits_of,
    undivided_runs,
)

_USUAL_ORDER = {TRAIN: 0, "val": 1, "test": 2}
_GOLDEN_STEP = np.uint64(0x9E3779B97F4A7C15)
_TENTH = np.uint64(2**64 // 10)
# The tenth of the circle for each of ten consecutive iterations. Each five of them are evenly spread too.
_SLOTS = np.array([0, 4, 8, 2, 6, 1, 5, 9, 3, 7], np.uint64)
# Different scenes of one iteration are parted only if a split would miss its share by more than both of these.
_TOLERATED_SCENES, _TOLERATED_SHARE = 1.5, 0.1
# With this many iterations the shares are met without looking at every row.
_PLENTY = 1000

SplitBy = Literal["scene", "time"]


@dataclass(frozen=True)
class SplitOptions:
    """What the user asked for. None means as stored, or else the default."""

    shares: Mapping[str, float] | None = None
    seed: int | None = None
    by: SplitBy | None = None
    resplit: bool = False

    @classmethod
    def checked(cls, split: Shares | None, seed: object, by: object, resplit: object) -> Self:
        """Check the options as the user gave them."""
        return cls(
            None if split is None else parse_shares(split),
            coerce("split_seed", seed, int | None),
            coerce("split_by", by, SplitBy | None),
            coerce("resplit", resplit, bool),
        )


@dataclass(frozen=True)
class _Rule:
    """Each split has an arc of a circle, and each iteration a position on it."""

    shares: Mapping[str, float]
    seed: int
    by: SplitBy

    @property
    def names(self) -> list[str]:
        """In the order of their arcs, which does not depend on the order in which they were typed."""
        return sorted(self.shares, key=lambda name: (_USUAL_ORDER.get(name, len(_USUAL_ORDER)), name))

    @property
    def arcs(self) -> Array:
        return np.array([self.shares[name] for name in self.names])

    def positions(self, iterations: Array) -> Array:
        """From 0 to 1. Ten iterations are evenly spaced, and the next ten are rotated by the golden ratio.

        So the shares are nearly exact for any run, and a randomizer that repeats does not fall into step with them.
        """
        tens, ones = np.divmod(iterations, len(_SLOTS))
        start = np.uint64(xxhash.xxh3_64_intdigest(str(self.seed).encode()))
        angles = start + tens.astype(np.uint64) * _GOLDEN_STEP + _SLOTS[ones] * _TENTH
        return np.asarray((angles >> np.uint64(11)) / 2**53)

    def splits_at(self, positions: Array) -> Array:
        """Places in `names`."""
        return np.searchsorted(np.cumsum(self.arcs)[:-1], positions, side="right")


def default_positions(iterations: Array) -> Array:
    """Where scenes lie, from 0 to 1, when they are split with the default seed. Each split is one stretch of that."""
    return _Rule({}, 0, "scene").positions(iterations)


def with_splits(
    source: Source,
    options: SplitOptions,
    default: Shares | None = None,
    usable: Array | None = None,
    of_new_rows: Provenance | None = None,
) -> Source:
    """Give every row of the source a split. A source that needs no new splits is returned as it is.

    Args:
        default: the shares for a source that has no splits. They apply only where there are enough scenes.
        usable: which rows will be written, if not all.
        of_new_rows: in a merge, the provenance of the rows that have no split yet, if that is known.
    """
    is_split, is_asked = has_splits(source.schema), bool(options.shares or options.resplit)
    # Of the sources that have splits, only a merge can have rows without one.
    is_needed = source.format == "merged" if is_split else default is not None
    if not (is_asked or is_needed):
        if options.by:
            raise ArgumentError(
                "`split_by=` needs shares to go by. Add `split='train=0.8,val=0.2'`, or `resplit=True`."
            )
        return source
    if SPLIT in source.schema and not is_split:
        raise ArgumentError(f"There is a column '{SPLIT}' that does not hold strings. Rename it before splitting.")

    stored = source.schema[SPLIT].details if is_split else {}
    rule = _chosen_rule(source, stored, options, default)
    scenes, keeps_stored = Scenes(source.provenance), is_split and not options.resplit
    pasting = pasting_step(source.provenance if of_new_rows is None else of_new_rows)
    if not (keeps_stored or pasting) and usable is None and _has_plenty(source, scenes, rule):
        return SplitView(source, asdict(rule), functools.partial(_by_iteration, scenes, rule))

    rows = _Rows(source, scenes, rule, stored if keeps_stored else None, usable)
    in_train = [] if is_asked else undivided_runs(stored, source.provenance)
    splits = rows.assigned(in_train)
    empty = rows.empty(splits) if len(source) else []
    if empty and is_asked:
        raise ArgumentError(rows.too_few(empty))
    if empty and not is_split:
        return source
    if pasting and rows.parts_processed_rows(splits, Histories(source.provenance)):
        raise ArgumentError(
            f"The source went through '{pasting}', so a capture shows several scenes, and new splits would share "
            f"them. Give `split=` to the job that applies '{pasting}', or convert its result with `split='train=1'`."
        )
    details = asdict(rule) | ({SHOWS_KEY: stored[SHOWS_KEY]} if in_train else {})
    if leak := rows.leak():
        details[LEAK] = leak
    by_row = functools.partial(_by_row, rows.names, splits.astype(np.int32))
    view = SplitView(source, details, by_row, xxhash.xxh3_64_hexdigest(splits.tobytes()))
    if keeps_stored and options != SplitOptions() and any(stored.get(key, new) != new for key, new in details.items()):
        view.notes = [*view.notes, "Scenes keep the splits that they were stored with. `resplit=True` would move them."]
    return view


def _chosen_rule(source: Source, stored: Mapping[str, Any], options: SplitOptions, default: Shares | None) -> _Rule:
    """What the user asked for comes first, then what the source has stored, then the default."""
    if options.shares:
        shares = options.shares
    elif has_splits(source.schema):
        shares = stored.get("shares") or _shares_found(source)
        # A set that is only held out, such as test=1, says nothing about new scenes.
        has_new_rows = (table[SPLIT].null_count for table in record_batches(source, [SPLIT]))
        if len(shares) == 1 and not options.resplit and any(has_new_rows):
            shares = {TRAIN: 1.0}
    elif default:
        shares = parse_shares(default)
    else:
        raise ArgumentError("`resplit=True` needs shares, and the source has none. Add `split='train=0.8,val=0.2'`.")
    seed = stored.get("seed", 0) if options.seed is None else options.seed
    return _Rule(shares, seed, options.by or stored.get("by", "scene"))


def _stored_splits(source: Source, records: pa.Table) -> pa.ChunkedArray:
    """Each row's stored split. In a merge, the rows of a source without splits have nulls."""
    return records[SPLIT] if source.format == "merged" else splits_of(records)


def _shares_found(source: Source) -> dict[str, float]:
    """Count the shares in a column of splits that the user wrote."""
    names = _stored_splits(source, all_records(source, [SPLIT])).drop_null()
    return {each["values"]: each["counts"] / len(names) for each in pc.value_counts(names).to_pylist()} or {TRAIN: 1.0}


def _has_plenty(source: Source, scenes: Scenes, rule: _Rule) -> bool:
    """Whether the first rows show that positions alone will do, so that a large source needs no table of its rows."""
    if rule.by == "time":
        return False
    seen = np.empty(0, np.int64)
    for keys in record_batches(source, []):
        if len(seen := np.union1d(seen, scenes.of(keys)[0])) >= _PLENTY:
            return len(np.unique(rule.splits_at(rule.positions(seen)))) == len(rule.shares)
    return False


def _by_iteration(scenes: Scenes, rule: _Rule, rows: Array, records: pa.Table) -> pa.Array:
    return pa.array(rule.names).take(rule.splits_at(rule.positions(scenes.of(records)[0])))


def _by_row(names: list[str], splits: Array, rows: Array, records: pa.Table) -> pa.Array:
    return pa.array(names).take(splits[rows])


class _Rows:
    """All rows of a source, as arrays. A split is a place in `names`, or UNKNOWN.

    `stored_rule` has the details of the source's split column, if its splits are kept.
    """

    def __init__(
        self, source: Source, scenes: Scenes, rule: _Rule, stored_rule: Mapping[str, Any] | None, usable: Array | None
    ) -> None:
        self._rule, keeps_stored = rule, stored_rule is not None
        # A new row goes where the stored rows of its iteration are, whatever they show, unless they are only held out.
        self._follows_iterations = TRAIN in (stored_rule or {}).get("shares", ())
        self._keys = all_records(source, [SPLIT] if keeps_stored else [])
        self._usable = np.ones(len(source), bool) if usable is None else usable
        self.names, self._stored = rule.names, np.full(len(source), UNKNOWN)
        if keeps_stored:
            stored = _stored_splits(source, self._keys)
            self.names = list(dict.fromkeys([*rule.names, *pc.unique(stored).drop_null().to_pylist(), TRAIN]))
            self._stored = pc.index_in(stored, pa.array(self.names)).fill_null(UNKNOWN).to_numpy()

        shown = RowScenes(scenes, self._keys)
        self._runs, self._only_short_runs, iterations, steps = (
            shown.runs,
            shown.only_short_runs,
            shown.iterations,
            shown.steps,
        )
        self._iterations = groups_of(iterations)
        self._contents = shown.compared_contents(source) if self._must_compare_runs() else shown.contents

        self._scenes = groups_of(iterations, self._contents)
        self._frames = groups_of(self._scenes, steps)
        self._positions = rule.positions(iterations)
        # The units are what is shared out. Those of one iteration stay together for as long as the shares allow.
        self._units, self._together = self._scenes, self._iterations
        if rule.by == "time":
            scenes_by_time = groups_of(iterations, np.where(self._only_short_runs, self._contents, 0))
            self._units = self._together = groups_of(scenes_by_time, steps)
            first, last = extremes(scenes_by_time, self._units, np.ones(len(source), bool))
            self._positions = (self._units - first + self._positions) / (last - first + 1)

    def assigned(self, in_train: Sequence[str]) -> Array:
        """Each row's split: as stored, or by its position; or by quota, where positions miss the shares badly.

        The new scenes of the runs `in_train` are not shared out.
        """
        fixed = first_known(self._stored, self._stored_for(self._frames), self._stored_for(self._scenes))
        if in_train:
            is_in_train = pc.is_in(self._keys["run"], pa.array(in_train)).to_numpy()
            fixed = first_known(fixed, np.where(is_in_train, self.names.index(TRAIN), UNKNOWN))
        likely = first_known(fixed, self._stored_for(self._together)) if self._follows_iterations else fixed
        splits = first_known(likely, self._rule.splits_at(self._positions))
        if self.empty(splits):
            splits = first_known(self._by_quota(self._together, likely), splits)
        settled = np.where(self._only_short_runs, fixed, splits)
        if self.empty(splits) or self._is_lopsided(splits, settled == UNKNOWN):
            splits = first_known(self._by_quota(self._units, settled), splits)
        # With fewer iterations than splits, even the scenes of long runs must be told apart.
        if self.empty(splits) and len(np.unique(self._iterations[self._usable])) < len(self._rule.shares):
            splits = first_known(self._by_quota(self._units, fixed), splits)
        return splits

    def _must_compare_runs(self) -> bool:
        """Whether stored splits leave open where an iteration belongs, so that it matters which runs are alike."""
        is_stored = self._stored != UNKNOWN
        lowest, highest = extremes(self._iterations, self._stored, is_stored)
        has_new_rows = (~is_stored & (highest != UNKNOWN)).any()
        return bool((is_stored & (lowest != highest)).any() or (has_new_rows and not self._follows_iterations))

    def empty(self, splits: Array) -> list[str]:
        """The names of the splits that no usable row is in."""
        filled = set(np.unique(splits[self._usable]).tolist())
        return [name for place, name in enumerate(self._rule.names) if place not in filled]

    def parts_processed_rows(self, splits: Array, histories: Histories) -> bool:
        """Whether the rows that have been through steps, and keep no stored split, get more than one split."""
        runs = [run for run in pc.unique(self._keys["run"]).to_pylist() if histories.of(run).times_processed]
        is_processed = pc.is_in(self._keys["run"], pa.array(runs, pa.string())).to_numpy()
        return len(np.unique(splits[is_processed & (self._stored == UNKNOWN)])) > 1

    def too_few(self, empty: list[str]) -> str:
        """The error message for splits that cannot be filled."""
        problem = f"The split '{empty[0]}' would be empty"
        if (self._stored != UNKNOWN).any():
            return (
                f"{problem}, since scenes keep the splits that they were stored with. Add `resplit=True` to move them."
            )
        count = len(np.unique(self._units[self._usable]))
        if self._rule.by == "time":
            return f"{problem}: there are {count} usable frame(s) for {len(self._rule.shares)} splits. Ask for fewer."
        return (
            f"{problem}: a scene goes whole to one split, and there are {count} usable scene(s) for "
            f"{len(self._rule.shares)} splits. Add `split_by='time'`, which cuts sequences into consecutive blocks."
        )

    def leak(self) -> str | None:
        """A message, if different runs have stored one frame of a scene in different splits."""
        is_stored = self._stored != UNKNOWN
        splits_differ = np.not_equal(*extremes(self._frames, self._stored, is_stored))
        runs_differ = np.not_equal(*extremes(self._frames, self._runs, is_stored))
        clashing = np.flatnonzero(is_stored & splits_differ & runs_differ)
        if not len(clashing):
            return None
        one = clashing[0]
        other = clashing[(self._frames[clashing] == self._frames[one]) & (self._stored[clashing] != self._stored[one])]
        places = (
            f"sequence {key['sequence']} of {key['run']} is in '{key[SPLIT]}'"
            for key in self._keys.take([one, other[0]]).to_pylist()
        )
        return (
            f"One scene is stored in two splits: {', but '.join(places)}. "
            "Convert the sources together with `resplit=True`, which splits them anew."
        )

    def _stored_for(self, groups: Array) -> Array:
        """For each row, the split of its group's stored rows, if they agree."""
        lowest, highest = extremes(groups, self._stored, self._stored != UNKNOWN)
        return np.where(lowest == highest, highest, UNKNOWN)

    def _is_lopsided(self, splits: Array, is_free: Array) -> bool:
        """Whether scenes that share an iteration, as those of many short runs do, have upset the shares."""
        rows = one_row_each(self._units, is_free & self._usable)
        if len(np.unique(self._together[rows])) == len(rows):
            return False
        counts = np.bincount(splits[rows], minlength=len(self.names))[: len(self._rule.shares)]
        miss = np.abs(counts - self._rule.arcs * len(rows)).max()
        return bool(miss > max(_TOLERATED_SCENES, _TOLERATED_SHARE * len(rows)))

    def _by_quota(self, groups: Array, fixed: Array) -> Array:
        """`fixed`, and the other usable groups shared out exactly, in the order of their positions."""
        rows = one_row_each(groups, (fixed == UNKNOWN) & self._usable)
        ties = self._rule.positions(self._contents[rows])
        rows = rows[np.lexsort([ties, self._positions[rows]])]
        quotas = np.diff(np.round(np.cumsum(self._rule.arcs) * len(rows)), prepend=0).astype(int)
        needs_one = np.isin(self._rule.names, self.empty(fixed))
        for split in np.flatnonzero(needs_one & (quotas == 0)):
            if (spare := quotas - needs_one).max() > 0:
                quotas[spare.argmax()] -= 1
                quotas[split] += 1
        by_group = np.full(len(groups), UNKNOWN)
        by_group[groups[rows]] = np.repeat(np.arange(len(quotas)), quotas)
        return first_known(fixed, by_group[groups])
