"""Drawing and reading the partners of captures, for steps such as `mosaic`."""

import dataclasses
from collections.abc import Callable, Collection, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import KEYS
from gtpipe.perception.model.tensor_column import once
from gtpipe.perception.views.splits import SPLIT, has_splits, splits_of
from gtpipe.perception.views.subset import Subset
from gtpipe.pipelines.plan.graph import needed_for
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.trace.gaps import Gap
from gtpipe.pipelines.trace.host import GROUP, Group, Host
from gtpipe.pipelines.trace.partners import Partner
from gtpipe.pipelines.trace.rng import FIRST_STEP, bits, whole_numbers

# After this many rows that do not suit, a capture is its own partner.
_MOST_TRIES = 32

Passes = Callable[[int, Array], Array | bool]
"""Given a step's number and rows of the pool's source: whether the steps before it let each row through."""


class PartnerReader:
    """Reads captures with their partners, which it draws from the rows of `pool`. Safe to call from several threads.

    A partner is another row of the capture's split, which earlier steps do not drop, and which has what the step
    `needs`. Rows are drawn until one suits, so no pass over all labels has to come first.
    """

    def __init__(self, plan: Plan, pool: Subset) -> None:
        self._partners, self._source = plan.partners, pool.whole
        schema = pool.whole.schema
        self._keys = [*dict.fromkeys([*KEYS, *(column.name for column in schema.of_kind(*kinds.KEYS))])]
        needs = (name for partner in plan.partners for name in partner.needs)
        self._always = {*self._keys, *needs, *([SPLIT] if has_splits(schema) else [])}
        self._suffixes = ["", *(partner.suffix for partner in plan.partners)]
        self._hosts = {partner.suffix: list(needed_for([partner.draws])) for partner in plan.partners}
        self._rows_by_split = once(lambda: _rows_by_split(pool))

    def read(
        self,
        source: Source,
        rows: Sequence[int],
        columns: Collection[str],
        group_of: Callable[[Captures], Group],
        passes: Passes,
    ) -> Captures:
        """Read these rows of a source. Partners' columns are among `columns` under their suffixed names."""
        wanted, schema = set(columns), self._source.schema
        names = [name for name in schema if name in self._always or not wanted.isdisjoint(self._forms(name))]
        own = source.read(rows, names)
        rows_of = {"": Captures(own.records.select([name for name in names if name not in own.tensors]), own.tensors)}
        records = dict(zip(own.records.column_names, own.records.columns, strict=True))
        tensors = {name: each for name, each in own.tensors.items() if name in wanted}
        group = group_of(own)
        for partner in (each for each in self._partners if any(name.endswith(each.suffix) for name in wanted)):
            draws = self._draws(partner, dataclasses.replace(group, captures=Captures(pa.table(records), {})))
            # Captures that share their draws must get one partner, even if it is among them.
            is_shared = FIRST_STEP in records or partner.same_for not in (None, "capture")
            found = self._drawn(partner, draws, rows_of[partner.owner], names, passes, is_shared)
            rows_of[partner.suffix] = found
            for name in (each for each in names if each + partner.suffix in wanted or each in self._keys):
                if name in found.tensors:
                    tensors[name + partner.suffix] = found.tensors[name]
                else:
                    records[name + partner.suffix] = found.records[name]
        return Captures(pa.table(records), tensors)

    def _forms(self, name: str) -> list[str]:
        return [name + suffix for suffix in self._suffixes]

    def _draws(self, partner: Partner, group: Group) -> Array:
        values: dict[Any, Any] = {GROUP: group}
        for host in self._hosts[partner.suffix]:
            if isinstance(host, Host) and host is not GROUP:
                values[host] = host.function(*map(values.__getitem__, host.operands))
        return whole_numbers(values[partner.draws][:, 0])

    def _drawn(
        self, partner: Partner, draws: Array, owners: Captures, names: list[str], passes: Passes, may_be_same: bool
    ) -> Captures:
        """Return a partner for each of `owners`."""
        splits, waiting = np.asarray(splits_of(owners.records)), np.arange(len(owners))
        parts, places = [], []
        for attempt in range(_MOST_TRIES):
            rows = self._rows_in(splits[waiting], bits(draws[waiting], (attempt,), 1)[:, 0])
            found = self._source.read(rows.tolist(), names)
            found = Captures(found.records.select(owners.records.column_names), found.tensors)
            suits = _have_as_much(found, owners, waiting, partner.needs) & passes(partner.step, rows)
            suits &= may_be_same or _are_others(found, owners, waiting, self._keys)
            if not attempt and suits.all():
                return found
            parts.append(found.take(np.flatnonzero(suits).tolist()))
            places.append(waiting[suits])
            if not len(waiting := waiting[~suits]):
                break
        parts = [part for part in (*parts, owners.take(waiting.tolist())) if part]
        return Captures.concatenate(parts).take(np.argsort(np.concatenate([*places, waiting])).tolist())

    def _rows_in(self, splits: Array, numbers: Array) -> Array:
        """Return the row of each split that a random number stands for."""
        rows = np.empty(len(splits), np.int64)
        for split in set(splits):
            pool, is_in = self._rows_by_split()[split], splits == split
            rows[is_in] = pool[numbers[is_in] % np.uint64(len(pool))]
        return rows


def _are_others(found: Captures, owners: Captures, places: Array, keys: Sequence[str]) -> Array:
    """Say for the owners at these places whether the row that was found is another."""
    differ = [np.asarray(found.records[key]) != np.asarray(owners.records[key])[places] for key in keys]
    return np.asarray(np.any(differ, axis=0))


def _have_as_much(found: Captures, owners: Captures, places: Array, names: Sequence[str]) -> Array:
    """Say for the owners at these places whether the row that was found has those of the columns that they have."""
    suits = np.ones(len(found), bool)
    for gap in map(Gap, names):
        if (lacks := gap.rows(found)) is not None:
            suits &= ~lacks if (lacks_too := gap.rows(owners)) is None else ~lacks | lacks_too[places]
    return suits


def _rows_by_split(pool: Subset) -> dict[str, Array]:
    """The rows of each split, once each and in key order, however the user has ordered them."""
    pool = Subset(pool.whole, np.unique(pool.row_array()))
    splits = pool.splits()
    return {name: pool.row_array()[np.asarray(pc.equal(splits, name))] for name in pc.unique(splits).to_pylist()}
