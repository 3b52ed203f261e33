"""Which part of a dataset, such as train or val, each capture is in. The text column `split` says so."""

import itertools
import math
import re
from bisect import bisect_right
from collections.abc import Mapping, Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError, ArgumentTypeError, suggest
from gtpipe.perception import kinds
from gtpipe.perception.captures import Captures, Source, SourceView
from gtpipe.perception.element_type import Array
from gtpipe.perception.schema import Column, Schema

SPLIT = "split"
TRAIN = "train"
"""The split of a capture that has none."""

Shares = str | Mapping[str, float]
"""As in "train=0.8,val=0.2", or the same as a dict."""

_EXAMPLE = "as in train=0.8,val=0.2"
_NAME = re.compile(r"\w[\w-]{0,31}")
_MOST_SPLITS = 100
_TURN = 2**64
_GOLDEN_STEP = 0x9E3779B97F4A7C15


def has_splits(schema: Schema) -> bool:
    return SPLIT in schema and schema[SPLIT].kind == kinds.TEXT


def asked_for(schema: Schema) -> list[str]:
    """The names that `--split` was given, even those that got no capture."""
    return list(schema[SPLIT].details.get("shares", ())) if has_splits(schema) else []


def splits_of(records: pa.Table) -> pa.ChunkedArray:
    """Each row's split."""
    if SPLIT not in records.column_names or records[SPLIT].type != pa.string():
        return pa.chunked_array([pa.repeat(TRAIN, len(records))])
    return pc.if_else(pc.equal(records[SPLIT], ""), TRAIN, records[SPLIT]).fill_null(TRAIN)


def parse_shares(typed: Shares) -> dict[str, float]:
    """Shares that add up to 1, by names in lower case."""
    if not isinstance(typed, str | Mapping):
        raise ArgumentTypeError(f"'split' takes names and shares, {_EXAMPLE}, not {typed!r:.80}.")
    shares: dict[str, float] = {}
    for given, share in _pairs(typed) if isinstance(typed, str) else typed.items():
        name, share = str(given).strip().casefold(), coerce("split", share, float)
        if not _NAME.fullmatch(name):
            raise ArgumentError(f"'split': {given!r:.80} cannot name a folder. Use up to 32 letters, digits, _ and -.")
        if name in shares:
            raise ArgumentError(f"'split' has '{name}' twice. Name each split once.")
        if not 0 <= share <= 100:
            raise ArgumentError(f"'split': the share of '{name}' is {share:g}, and must be from 0 to 1, {_EXAMPLE}.")
        shares[name] = share
    if len(shares) > _MOST_SPLITS:
        raise ArgumentError(f"'split' has {len(shares):,} names, and the limit is {_MOST_SPLITS}.")
    total = sum(shares.values())
    # Three times 0.33 will do.
    if not any(math.isclose(total, whole, rel_tol=0.011) for whole in (1, 100)):
        raise ArgumentError(f"'split': the shares add up to {total:g}, and must make 1 or 100, {_EXAMPLE}.")
    return {name: share / total for name, share in shares.items() if share}


def _pairs(text: str) -> list[tuple[str, float]]:
    parts = filter(None, re.split(r"[,;\s]+", re.sub(r"\s*[=:]\s*", "=", text.replace("%", ""))))
    try:
        return [(name, float(share)) for name, share in (part.split("=") for part in parts)]
    except ValueError:
        raise ArgumentError(
            f"'split' takes names and shares with a decimal point, {_EXAMPLE}, not {text!r:.80}."
        ) from None


class WithSplits(SourceView):
    """A source with a new `split` column. A sequence's split depends on the seed, its run's name and its number alone.

    A run's sequences go round a circle in golden-ratio steps, and each split has an arc. So the shares are nearly
    exact even for a few sequences, and adding sequences or runs moves none.
    """

    def __init__(self, inner: Source, shares: Mapping[str, float], seed: int) -> None:
        if SPLIT in inner.schema and not has_splits(inner.schema):
            raise ArgumentError(f"There is a column '{SPLIT}' that does not hold text. Rename it before splitting.")
        details = {"shares": dict(shares), "seed": seed}
        columns = {**inner.schema, SPLIT: Column(SPLIT, kinds.TEXT, details=details)}
        super().__init__(inner, Schema(columns.values()), {SPLIT: details})
        # By name, so that the order in which they are typed does not matter.
        self._names, self._seed = sorted(shares), seed
        self._ends = [*itertools.accumulate(shares[name] for name in self._names[:-1])]

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        captures = self._inner.read(rows, [name for name in columns if name != SPLIT])
        if SPLIT not in columns:
            return captures
        records = captures.records
        names = map(self._split_of, records["run"].to_pylist(), records["sequence"].to_pylist())
        records = records.append_column(SPLIT, pa.array(names, pa.string()))
        return Captures(records.select(self.schema.select(columns).records_schema().names), captures.tensors)

    def _split_of(self, run: str, sequence: int) -> str:
        # A merge puts folders before a name that several runs have.
        start = xxhash.xxh3_64_intdigest(f"{self._seed} {run.rpartition('/')[2]}".encode())
        return self._names[bisect_right(self._ends, (start + sequence * _GOLDEN_STEP) % _TURN / _TURN)]


def rows_in(typed: str, schema: Schema, splits: pa.ChunkedArray) -> Array:
    """The places in `splits` of the one that the user means."""
    known = list(dict.fromkeys([*asked_for(schema), *pc.unique(splits).to_pylist()])) or [TRAIN]
    name = coerce("split", typed, str)
    if name not in known:
        name = next((each for each in known if each.casefold() == name.strip().casefold()), None)
    if name is None:
        remedy = suggest(typed, known) if has_splits(schema) else "All is 'train' until it is converted with --split."
        raise ArgumentError(f"There is no split {typed!r:.80}. {remedy}")
    return np.flatnonzero(pc.equal(splits, name))


class SomeRows(SourceView):
    def __init__(self, inner: Source, rows: Array) -> None:
        super().__init__(inner, inner.schema, {"rows": xxhash.xxh3_128_hexdigest(rows.tobytes())})
        self._rows = rows

    def __len__(self) -> int:
        return len(self._rows)

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        return self._inner.read(self._rows[np.asarray(rows, np.int64)].tolist(), columns)
