"""Adding a source to a dataset: which of its rows are new, their splits, and how they fit the dataset's columns."""

import copy
import dataclasses
import functools
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import ArgumentError
from gtpipe.perception.io.source_files import printable
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, Key, Source, all_records
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.history import HISTORIES, Histories, merged_histories
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.store import StoreSource
from gtpipe.perception.store.appender import Appender, Base
from gtpipe.perception.store.manifest import Manifest
from gtpipe.perception.views.capture_samples import SAMPLES
from gtpipe.perception.views.fingerprints import json_hash
from gtpipe.perception.views.known_runs import Runs, match_runs
from gtpipe.perception.views.merge import Fitter, MergedSource
from gtpipe.perception.views.merged_schema import Fit, merge_schemas
from gtpipe.perception.views.scenes import record_scenes
from gtpipe.perception.views.splits import LEAK, SPLIT, SplitView, all_in_train, has_splits, without_null_splits
from gtpipe.perception.views.splitting import SplitOptions, with_splits

OR_MERGE = "To have both in one dataset, give them as two sources and write a new one."


class Addition:
    """A source that is to be added to the dataset at `path`. Its scenes must have been recorded.

    `has_steps` says whether steps change its captures, so that they are not as the dataset has them.
    """

    def __init__(self, path: Location, manifest: Manifest, source: Source, has_steps: bool) -> None:
        self._path, self._manifest, self._source, self._has_steps = path, manifest, source, has_steps
        self._dataset = dataset = StoreSource(path, manifest)
        record_scenes(dataset)  # a dataset of format 1 may lack them
        self._old, self._new = Runs(dataset), Runs(source)
        self._names, self._is_new, self._is_relabelled = match_runs(self._old, self._new)
        self._added: list[str] = []
        self.notes: list[str] = []
        self.warnings: list[str] = []

    @property
    def identity(self) -> dict[str, Any]:
        """JSON for what decides the new shards, besides their source and their plan."""
        return {"dataset": self._dataset.fingerprint(), "runs": self._names}

    def new_rows(self, rows: Array | None) -> Array:
        """Select, from these rows of the source or from all, those that the dataset lacks."""
        chosen = np.arange(len(self._source)) if rows is None else rows
        new = chosen[self._is_new[chosen]]
        if len(new) < len(chosen):
            self.notes.append(f"Captures that the dataset already has were passed over: {len(chosen) - len(new):,}.")
        if len(relabelled := chosen[self._is_relabelled[chosen]]):
            first = Key(**self._new.keys.take(relabelled[:1]).to_pylist()[0])
            self.warnings.append(
                f"At least {len(relabelled):,} capture(s) have other labels than in the dataset, which keeps those "
                f"that it has. To use the new labels, convert the source to a new dataset. The first is {first}."
            )
        self._added = pc.unique(self._new.keys["run"].take(new)).to_pylist()
        for run in self._added:
            if (name := self._names[run]) not in self._old.rows and name != run:
                self.notes.append(f"The dataset has another run called '{run}', so this one is '{name}' there.")
        return new

    def split_source(self, options: SplitOptions) -> Source:
        """Return the source with the splits that it gets in a merge with the dataset."""
        dataset, source = self._dataset, self._source
        if not (has_splits(dataset.schema) or has_splits(source.schema) or options.shares):
            return with_splits(source, options)
        old = without_null_splits(dataset) if has_splits(dataset.schema) else all_in_train(dataset)
        # In a source that is itself a merge, a null already marks a row that has no split yet.
        parts = [old, copy.copy(source if source.format == "merged" else without_null_splits(source))]
        for part in parts if self._has_steps else ():
            part.schema = part.schema.select([SPLIT] if SPLIT in part.schema else [])
        merged = MergedSource(list(zip([self._path, next(iter(source.roots), self._path)], parts, strict=True)))
        if shares := old.schema[SPLIT].details.get("shares"):
            merged.schema = Schema([*merged.schema.values(), old.schema[SPLIT]])  # the dataset's rule, not the source's
            # A merge takes a single split for a held-out set that new scenes must not join.
            options = dataclasses.replace(options, shares=options.shares or (shares if len(shares) == 1 else None))
        split = with_splits(merged, options, of_new_rows=source.provenance)
        details = split.schema[SPLIT].details
        if LEAK in details:
            raise ArgumentError(f"{details[LEAK].partition(' Convert ')[0]} Adding to a dataset moves no scene.")
        splits = split.read(merged.rows_from([1]).tolist(), [SPLIT]).records[SPLIT].combine_chunks()
        if details.get("by") != "time" and not has_splits(source.schema):
            splits = pc.coalesce(self._stored_splits(old), splits)
        return SplitView(source, details, functools.partial(_taken, splits), json_hash(self.identity))

    def _stored_splits(self, dataset: Source) -> pa.Array:
        """For each row of the source, the split of its sequence in the dataset, or null.

        A merge goes by the scenes' fingerprints, which change when a run gets new first sequences.
        """
        stored, places = all_records(dataset, [SPLIT])[SPLIT], np.full(len(self._source), -1)
        for run, rows in self._new.rows.items():
            if known := self._old.rows.get(self._names[run]):
                old, new = self._old.sequences[known.start : known.stop], self._new.sequences[rows.start : rows.stop]
                at = np.minimum(old.searchsorted(new), len(old) - 1)
                places[rows.start : rows.stop] = np.where(old[at] == new, known.start + at, -1)
        return stored.take(pa.array(places, mask=places < 0)).combine_chunks()

    def sink(self, schema: Schema, job: str | None) -> Appender:
        """Make the sink for new rows that have this schema. Raises if the stored rows would have to change."""
        old, title = self._manifest.schema, self._names[self._added[0]] if self._added else "the source"
        merged, (old_fit, fit), notes = merge_schemas([old, schema], [printable(self._path.name), title])
        if changed := [*old_fit.joints, *old_fit.label_ids, *old_fit.renamed]:
            raise ArgumentError(
                f"The column '{changed[0]}' of {title} has joints that {self._path} lacks, so the stored rows would "
                f"have to be rewritten. {OR_MERGE}"
            )
        if _key_names(old) != _key_names(schema):
            raise ArgumentError(f"The rows of {self._path} have other keys than those of {title}. {OR_MERGE}")
        if has_splits(schema):
            merged = Schema([*merged.values(), schema[SPLIT]])
        self.notes += notes if self._added else []
        base = Base(self._manifest, self._old.keys, self._dataset.stored_rows(np.arange(len(self._dataset))))
        fitted = functools.partial(_fitted, Fitter(fit, schema, merged, title), merged, self._names)
        own_names = {self._names[run]: run for run in self._added}
        provenance = functools.partial(self._provenance, merged.confirmed(), old_fit, fit)
        return Appender(self._path, base, merged, fitted, own_names, provenance, job)

    def _provenance(self, merged: Schema, old_fit: Fit, fit: Fit, own: Provenance) -> Provenance:
        """Join the dataset's records and those of the added runs, and describe the result as a merge."""
        names = {run: self._names[run] for run in self._added}
        # A run that has grown is described anew, since it may have got its metadata and more scenes.
        described = {run: name for run, name in names.items() if self._reaches_further(run)}
        redefined = {described.get(str(record.get("run"))) for record in own if "files" in record} - {None}
        kept = [each for each in self._dataset.provenance if not ("files" in each and each.get("run") in redefined)]
        records = [*kept, *_renamed(own, described, names)]

        old_entry, entry = old_fit.to_json(merged), fit.to_json(merged)
        fits = {run: old_entry | {"source": 0} for run in self._old.rows}
        if not any(old_entry.values()) and any("merged" in record for record in kept):
            fits = {}  # or each append would list every run again
        for name in names.values():
            lacks = {key: sorted({*entry[key], *old_entry[key]}) for key in ("lacks", "lacks_classes")}
            fits[name] = entry | (lacks | {"source": 0} if name in self._old.rows else {"source": len(self._old.rows)})
        before, added = Histories(self._dataset.provenance), Histories(own)
        histories = {name: added.of(run) for run, name in names.items()} | {
            run: before.of(run) for run in self._old.rows
        }
        records = [{key: value for key, value in record.items() if key != HISTORIES} for record in records]
        return [*records, {"merged": fits, **merged_histories(histories.items())}]

    def _reaches_further(self, run: str) -> bool:
        """Whether the source has a run's last sequence, as far as the dataset knows it."""
        stored = self._old.rows.get(self._names[run])
        return not stored or bool(self._new.sequences[self._new.rows[run][-1]] >= self._old.sequences[stored[-1]])


def _renamed(
    records: Provenance, described: Mapping[str, str], names: Mapping[str, str]
) -> Iterator[Mapping[str, Any]]:
    """Yield the records under the dataset's names for their runs, without what they say of other runs."""
    for record in records:
        if type(fits := record.get("merged")) is dict:
            yield {**record, "merged": {names[run]: fit for run, fit in fits.items() if run in names}}
        elif "run" not in record:
            yield record
        elif record["run"] in (names if SAMPLES in record else described):
            yield {**record, "run": names[record["run"]]}


def _key_names(schema: Schema) -> list[str]:
    return [column.name for column in schema.of_kind(*kinds.KEYS)]


def _taken(splits: pa.Array, rows: Array, records: pa.Table) -> pa.Array:
    return splits.take(rows)


def _fitted(fitter: Fitter, schema: Schema, names: Mapping[str, str], captures: Captures) -> Captures:
    runs = pa.array([names[run] for run in captures.records["run"].to_pylist()], pa.string())
    return fitter.fitted(captures, runs, schema)
