"""Which part of a dataset, such as train or val, each capture is in. The string column `split` says so."""

import contextlib
import functools
import json
import math
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError, ArgumentTypeError, UsageError, suggest
from gtpipe.perception.io.locations import is_file, real, storage_at
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, CaptureValues, Source, SourceView, Wanted
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.provenance import Provenance, run_metadata
from gtpipe.perception.model.schema import KEYS, Column, Schema, match_name
from gtpipe.perception.store import names
from gtpipe.perception.store.export_list import read_list

SPLIT = "split"
TRAIN = "train"
"""The split of a capture that has none."""
ALL = "all"
"""Asks for the rows of every split."""
PART_KEY = "gtpipeSplit"
"""Says which split a folder of an export holds: in SOLO's metadata, or in the last record of its provenance."""
LEAK = "leak"
"""In the details of a merge's split column: the message for a scene that its sources store in two splits."""
SHOWS_KEY = "shows"
"""In a run's provenance: PHOTOS; ANYTHING, for an export that was read back; or by default RENDERS. In the details of
a split column: which of these its shares are for. Photos and renders share no scene, so neither's divide the other."""
PHOTOS, RENDERS, ANYTHING = "photos", "renders", "anything"

Shares = str | Mapping[str, float]
"""As in "train=0.8,val=0.2", or the same as a dict."""

_EXAMPLE = "as in train=0.8,val=0.2"
_NAME = re.compile(r"\w[\w-]{0,31}")
_MOST_SPLITS = 100


def has_splits(schema: Schema) -> bool:
    """Whether the schema has the column that names each row's split."""
    return SPLIT in schema and schema[SPLIT].kind == kinds.TEXT


def asked_for(schema: Schema) -> list[str]:
    """The names that `--split` was given, even those that got no capture."""
    return list(schema[SPLIT].details.get("shares", ())) if has_splits(schema) else []


def splits_of(records: pa.Table) -> pa.ChunkedArray:
    """Each row's split."""
    if SPLIT not in records.column_names or records[SPLIT].type != pa.string():
        return pa.chunked_array([pa.repeat(TRAIN, len(records))])
    # Without a type, Arrow searches for optional packages each time that it converts a value.
    blank, train = (pa.scalar(name, pa.string()) for name in ("", TRAIN))
    return pc.if_else(pc.equal(records[SPLIT], blank), train, records[SPLIT]).fill_null(train)


def parse_shares(typed: Shares) -> dict[str, float]:
    """Read shares as a user typed them. The result adds up to 1, and its names are in lower case."""
    if not isinstance(typed, str | Mapping):
        raise ArgumentTypeError(f"'split' takes names and shares, {_EXAMPLE}, not {typed!r:.80}.")
    shares: dict[str, float] = {}
    for given, share in _pairs(typed) if isinstance(typed, str) else typed.items():
        name, share = str(given).strip().casefold(), coerce("split", share, float)
        if not _NAME.fullmatch(name):
            raise ArgumentError(f"'split': {given!r:.80} cannot name a folder. Use up to 32 letters, digits, _ and -.")
        if names.WINDOWS_DEVICE.match(name):
            raise ArgumentError(f"'split': '{name}' cannot name a folder on Windows. Choose another name.")
        if name in shares:
            raise ArgumentError(f"'split' has '{name}' twice. Name each split once.")
        if not 0 <= share <= 100:
            raise ArgumentError(f"'split': the share of '{name}' is {share:g}, and must be from 0 to 1, {_EXAMPLE}.")
        shares[name] = share
    if ALL in shares and len(shares) > 1:
        raise ArgumentError(f"'split': '{ALL}' stands for all the splits together. Choose another name.")
    if len(shares) > _MOST_SPLITS:
        raise ArgumentError(f"'split' has {len(shares):,} names, and the limit is {_MOST_SPLITS}.")
    total = sum(shares.values())
    if not make_a_whole(total):
        raise ArgumentError(f"'split': the shares add up to {total:g}, and must make 1 or 100, {_EXAMPLE}.")
    return {name: share / total for name, share in shares.items() if share}


def make_a_whole(total: float) -> bool:
    """Whether shares with this sum make 1, or 100 percent. Three times 0.33 will do."""
    return any(math.isclose(total, whole, rel_tol=0.011) for whole in (1, 100))


def _pairs(text: str) -> list[tuple[str, float]]:
    parts = filter(None, re.split(r"[,;\s]+", re.sub(r"\s*[=:]\s*", "=", text.replace("%", ""))))
    try:
        return [(name, float(share)) for name, share in (part.split("=") for part in parts)]
    except ValueError:
        raise ArgumentError(
            f"'split' takes names and shares with a decimal point, {_EXAMPLE}, not {text!r:.80}."
        ) from None


class SplitView(SourceView):
    """A source with a new `split` column, which `splits(rows, records)` fills."""

    def __init__(
        self, inner: Source, details: Mapping[str, Any], splits: Callable[[Array, pa.Table], pa.Array], digest: str = ""
    ) -> None:
        """`digest` stands for whatever else than `details` decides the splits."""
        columns = {**inner.schema, SPLIT: Column(SPLIT, kinds.TEXT, details=details)}
        super().__init__(inner, Schema(columns.values()), {SPLIT: details, "digest": digest})
        self._splits = splits

    def stored_records(self, columns: Sequence[str]) -> pa.Table | None:
        records = self._inner.stored_records([*KEYS, *self._inner_columns(columns)])
        if records is None or SPLIT not in columns:
            return records
        return self._with_splits(records, np.arange(len(self)), columns)

    def stored_values(self, columns: Sequence[str], wanted: Wanted) -> CaptureValues | None:
        return self._inner.stored_values(columns, wanted)

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        captures = self._inner.read(rows, self._inner_columns(columns))
        if SPLIT not in columns:
            return captures
        return Captures(self._with_splits(captures.records, np.asarray(rows, np.int64), columns), captures.tensors)

    def _inner_columns(self, columns: Sequence[str]) -> list[str]:
        return [name for name in columns if name != SPLIT or has_splits(self._inner.schema)]

    def _with_splits(self, records: pa.Table, rows: Array, columns: Sequence[str]) -> pa.Table:
        arrays = dict(zip(records.column_names, records.columns, strict=True)) | {SPLIT: self._splits(rows, records)}
        arrow_schema = self.schema.select(columns).records_schema()
        return pa.table([arrays[name] for name in arrow_schema.names], schema=arrow_schema)


def without_null_splits(source: Source) -> Source:
    """Spell out a source's null splits as train, since in a merge a null marks a row that has no split yet."""
    if not has_splits(source.schema):
        return source
    shows = _common(_shown_by_runs(source.provenance).values())
    return SplitView(source, {SHOWS_KEY: shows, **source.schema[SPLIT].details}, _as_stored)


def all_in_train(source: Source) -> Source:
    """Spell out that a source without splits is all train."""
    if SPLIT in source.schema:
        raise ArgumentError(f"There is a column '{SPLIT}' that does not hold strings. Rename it before splitting.")
    return SplitView(source, {}, functools.partial(_all_in, TRAIN))


def _as_stored(rows: Array, records: pa.Table) -> pa.Array:
    return splits_of(records).combine_chunks()


def with_split_of_part(source: Source) -> Source:
    """Give the rows of one folder of a SOLO or npz export the split that the folder states."""
    if has_splits(source.schema) or not source.provenance:
        return source
    last = source.provenance[-1]
    part = run_metadata(last).get(PART_KEY) or last.get(PART_KEY)
    if type(part) is not dict or type(part.get("name")) is not str:
        return source
    return SplitView(source, _valid_rule(part), functools.partial(_all_in, part["name"]))


def _valid_rule(part: Mapping[str, Any]) -> dict[str, Any]:
    """The shares, seed and method that a folder states, less any that were edited into something else."""
    rule = {}
    with contextlib.suppress(UsageError):
        rule["shares"] = parse_shares(part.get("shares", ""))
    if type(part.get("seed")) is int:
        rule["seed"] = part["seed"]
    if part.get("by") in ("scene", "time"):
        rule["by"] = part["by"]
    return rule


def preferred_rule(*stored: Mapping[str, Any]) -> Mapping[str, Any]:
    """Of the details of merged sources' split columns, those that new scenes follow, whatever the sources' order."""

    def fitness(details: Mapping[str, Any]) -> tuple[bool, int, str]:
        shares = details.get("shares", ())
        return TRAIN in shares, len(shares), json.dumps(details, sort_keys=True)

    shown = [details[SHOWS_KEY] for details in stored if SHOWS_KEY in details]
    return {**max(stored, key=fitness), SHOWS_KEY: _common(shown)}


def undivided_runs(details: Mapping[str, Any], provenance: Provenance) -> list[str]:
    """The runs that a split column's shares are not for: renders beside split photos, or photos beside renders."""
    divided, runs = details.get(SHOWS_KEY, ANYTHING), _shown_by_runs(provenance)
    return [] if divided == ANYTHING else [run for run, shows in runs.items() if shows not in (divided, ANYTHING)]


def _shown_by_runs(provenance: Provenance) -> dict[str, str]:
    return {str(each.get("run")): str(each.get(SHOWS_KEY, RENDERS)) for each in provenance if "format" in each}


def _common(shown: Iterable[str]) -> str:
    distinct = set(shown)
    return distinct.pop() if len(distinct) == 1 else ANYTHING


def _all_in(split: str, rows: Array, records: pa.Table) -> pa.Array:
    return pa.repeat(split, len(rows))


def check_no_leak(schema: Schema) -> None:
    """Raise if merged sources have stored one scene in two splits."""
    if has_splits(schema) and LEAK in schema[SPLIT].details:
        raise ArgumentError(schema[SPLIT].details[LEAK])


def rows_in(typed: str, schema: Schema, splits: pa.ChunkedArray) -> Array:
    """Find the rows of the split whose name the user typed."""
    check_no_leak(schema)
    known = list(dict.fromkeys([*asked_for(schema), *pc.unique(splits).to_pylist()])) or [TRAIN]
    name = match_name(coerce("split", typed, str), known)
    if name is None:
        remedy = suggest(typed, known) if has_splits(schema) else "All is 'train' until it is converted with `split=`."
        raise ArgumentError(f"There is no split {typed!r:.80}. {remedy}")
    return np.flatnonzero(pc.equal(splits, name))


def split_of_folder(folder: Location, own_file: str) -> dict[str, Any]:
    """Return the record that names the folder's split, or an empty one if it is not a split of an export.

    It is one if the folder above has gtpipe's list of exported files, and that has the folder's `own_file`.
    """
    folder = real(folder)
    if is_file(folder / names.EXPORT_LIST) or not is_file(folder.parent / names.EXPORT_LIST):
        return {}
    listed = read_list(storage_at(folder.parent), names.EXPORT_LIST)
    return {PART_KEY: {"name": folder.name}} if f"{folder.name}/{own_file}" in listed else {}
