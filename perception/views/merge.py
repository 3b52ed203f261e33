"""Reading several sources as one. Columns and labels are matched by name."""

import bisect
import json
from collections import Counter
from collections.abc import Container, Iterator, Mapping, Sequence
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import OutOfRangeError
from gtpipe.perception.io.locations import absolute
from gtpipe.perception.io.source_files import printable
from gtpipe.perception.labels.capture_values import capture_values, joined, length_of, taken
from gtpipe.perception.labels.records import mapped, with_fields
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, CaptureValues, Skipped, Source, Wanted, all_records
from gtpipe.perception.model.column_names import EXTRAS, METRICS
from gtpipe.perception.model.distributed_map import distributed_map, parallelises_across
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.history import Histories, merged_histories
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.renumbering import Renumbering
from gtpipe.perception.model.schema import KEYS, Column, Schema
from gtpipe.perception.model.tensor_column import TensorColumn
from gtpipe.perception.views.merged_joints import with_merged_joints
from gtpipe.perception.views.merged_schema import Fit, holds_classes, merge_schemas


class _Run(NamedTuple):
    """The rows of one run in one of the sources, which `part` numbers."""

    name: str
    part: int
    rows: range


class MergedSource(Source):
    """The sources' runs, sorted by name.

    The first source keeps its class numbers. Runs of the same name are told apart by their folders.
    """

    format = "merged"
    provenance: list[Mapping[str, Any]]

    def __init__(self, parts: Sequence[tuple[Location, Source]]) -> None:
        sources = [source for _, source in parts]
        found = [_Run(name, at, rows) for at, source in enumerate(sources) for name, rows in _runs_of(source)]
        origins = [(parts[run.part][0], run.name) for run in found]
        names = _distinct_names(origins)
        self._origins = dict(zip(names, origins, strict=True))
        runs = [run._replace(name=name) for run, name in zip(found, names, strict=True)]
        first_runs = {run.part: run.name for run in reversed(runs)}
        titles = [first_runs.get(at, printable(path.name)) for at, (path, _) in enumerate(parts)]
        self.schema, self._fits, changes = merge_schemas([source.schema for source in sources], titles)
        self._sources, self._runs = sources, sorted(runs, key=lambda run: run.name)
        # For each run: its name, its source, its first row here, and how much higher its rows are in its source.
        self._names = pa.array([run.name for run in self._runs], pa.string())
        self._parts = np.array([run.part for run in self._runs], np.int64)
        self._starts = np.cumsum([0, *(len(run.rows) for run in self._runs)])
        self._shifts = np.array([run.rows.start for run in self._runs], np.int64) - self._starts[:-1]
        self._fitters = [
            Fitter(fit, source.schema, self.schema, title)
            for fit, source, title in zip(self._fits, sources, titles, strict=True)
        ]

        self.warnings = [each for source in sources for each in source.warnings]
        # A run names its files from its own folder. A merged dataset has named their runs already.
        run_counts = Counter(run.part for run in runs)
        prefixes = [f"{title}/" if run_counts[at] < 2 else "" for at, title in enumerate(titles)]
        self.skipped = _with_prefixes(prefixes, [source.skipped for source in sources])
        self.skipped_before = _with_prefixes(prefixes, [source.skipped_before for source in sources])
        renamed = {(old.part, old.name): new.name for old, new in zip(found, runs, strict=True) if old.name != new.name}
        self.notes = [
            *(each for source in sources for each in source.notes),
            *(f"Several runs are called '{old}', so one is now '{new}'." for (_, old), new in renamed.items()),
            *changes,
        ]
        self.provenance = []
        for at, source in enumerate(sources):
            for record in source.provenance:
                new_name = renamed.get((at, str(record.get("run"))))
                self.provenance.append(record if new_name is None else {**record, "run": new_name})
        histories = [Histories(source.provenance) for source in sources]
        of_runs = ((name, histories[run.part].of(run.name)) for run, name in zip(found, names, strict=True))
        fits = {run.name: self._fits[run.part].to_json(self.schema) | {"source": run.part} for run in self._runs}
        self.provenance.append({"merged": fits, **merged_histories(of_runs)})

    def __len__(self) -> int:
        return int(self._starts[-1])

    def rows_from(self, parts: Container[int]) -> Array:
        """The rows that come from these of the sources, in the order that they would have without the others."""
        own = [at for at, run in enumerate(self._runs) if run.part in parts]
        names = _distinct_names([self._origins[self._runs[at].name] for at in own])
        spans = (np.arange(self._starts[at], self._starts[at + 1]) for _, at in sorted(zip(names, own, strict=True)))
        return np.concatenate([np.empty(0, np.int64), *spans])

    def reads_quickly(self) -> bool:
        return all(source.reads_quickly() for source in self._sources)

    def fingerprint(self) -> str | None:
        map_sources = distributed_map if parallelises_across(len(self._sources)) else map
        parts = list(map_sources(methodcaller("fingerprint"), self._sources))
        columns = [list(source.schema) for source in self._sources]
        return None if None in parts else json.dumps([parts, columns, [run.name for run in self._runs]])

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        """Read each source once, however the rows are shuffled."""
        schema, wanted = self.schema.select(columns), np.asarray(rows, np.int64)
        outside = wanted[(wanted < 0) | (wanted >= len(self))]
        if len(outside):
            raise OutOfRangeError(f"There is no row {outside[0]}: the sources have {len(self):,}.")
        runs = self._starts.searchsorted(wanted, "right") - 1
        parts, own_rows = self._parts[runs], wanted + self._shifts[runs]
        pieces = []
        for part in sorted(set(parts.tolist())) or [0]:
            is_own = parts == part
            pieces.append(self._read_part(part, own_rows[is_own].tolist(), runs[is_own], schema))
        captures = Captures.concatenate(pieces)
        if (parts[:-1] <= parts[1:]).all():
            return captures
        return captures.take(parts.argsort(kind="stable").argsort().tolist())

    def _read_part(self, part: int, rows: list[int], runs: Array, schema: Schema) -> Captures:
        """Read rows of one source, and fit them to the merged schema."""
        names = self._fits[part].columns
        own = self._sources[part].read(rows, [names[name] for name in schema if name in names])
        return self._fitters[part].fitted(own, self._names.take(runs), schema)

    def stored_records(self, columns: Sequence[str]) -> pa.Table:
        schema = self.schema.select(columns)
        tables = [
            all_records(source, [fit.columns[name] for name in schema if name in fit.columns])
            for source, fit in zip(self._sources, self._fits, strict=True)
        ]
        pieces = [
            self._fitters[run.part].fitted(Captures(pa.table(batch), {}), pa.repeat(name, len(batch)), schema).records
            for run, name in zip(self._runs, self._names, strict=True)
            for batch in tables[run.part][run.rows.start : run.rows.stop].to_batches()
        ]
        return pa.concat_tables(pieces or [schema.records_schema().empty_table()])

    def stored_values(self, columns: Sequence[str], wanted: Wanted) -> CaptureValues:
        of_sources = []
        for source, fit in zip(self._sources, self._fits, strict=True):
            values = capture_values(source, [fit.columns[name] for name in columns if name in fit.columns], wanted)
            renamed = {length_of(old): length_of(new) for old, new in fit.renamed.items()}
            of_sources.append({renamed.get(name, name): column for name, column in values.items()})
        return joined((len(run.rows), taken(of_sources[run.part], run.rows)) for run in self._runs)


class Fitter:
    """Gives one source's captures the columns, label ids and joints of a merged schema."""

    def __init__(self, fit: Fit, own: Schema, merged: Schema, title: str) -> None:
        self._fit = fit
        self._renumberings = {
            name: Renumbering(f"'{old}' of {title}", own[old].labels, fit.label_ids[name])
            for name, old in fit.columns.items()
            if name in fit.label_ids and holds_classes(merged[name])
        }

    def fitted(self, own: Captures, runs: pa.Array, schema: Schema) -> Captures:
        """Return the captures with these columns of the merged schema, and with these names of their runs."""
        fit, records, tensors = self._fit, [], {}
        for name, column in schema.items():
            old, renumbering = fit.columns.get(name), self._renumberings.get(name)
            if column.is_tensor:
                values = TensorColumn.nulls(len(own)) if old is None else own.tensors[old]
                tensors[name] = values.renumbered(renumbering) if renumbering else values
            elif name == KEYS[0]:
                records.append(runs)
            elif old is None:
                records.append(pa.nulls(len(own), column.kind.arrow_type))
            elif renumbering:
                records.append(pa.array(renumbering.of_values(own.records[old].to_pylist()), column.kind.arrow_type))
            else:
                records.append(_fitted(own.records[old], column, fit))
        return Captures(pa.Table.from_arrays(records, schema=schema.records_schema()), tensors)


def _with_prefixes(prefixes: Sequence[str], lists: Sequence[Sequence[Skipped]]) -> list[Skipped]:
    return [
        each if each.what.startswith(prefix) else each._replace(what=prefix + each.what)
        for prefix, skipped in zip(prefixes, lists, strict=True)
        for each in skipped
    ]


def _runs_of(source: Source) -> Iterator[tuple[str, range]]:
    """Yield the name and the rows of each run. Rows are sorted by run, so a search finds the ends."""

    def run_of(row: int) -> str:
        return source.read([row], []).key(0).run

    start = 0
    while start < len(source):
        name = run_of(start)
        end = bisect.bisect_right(range(len(source)), name, start + 1, key=run_of)
        yield name, range(start, end)
        start = end


def _distinct_names(runs: Sequence[tuple[Location, str]]) -> list[str]:
    """Put as many of its folders before each run's name as it takes to make the names distinct."""
    names = [name for _, name in runs]
    folders = [list(absolute(path).parts) for path, _ in runs]
    for (path, name), above in zip(runs, folders, strict=True):
        if name in (path.name, path.stem, *above[-2:]):  # the path already ends in it
            del above[-1 if name in (above[-1], path.stem) else -2 :]
    while len(counts := Counter(names)) < len(names):
        for at, name in enumerate(names):
            if counts[name] > 1:
                names[at] = f"{printable(folders[at].pop()) if folders[at] else at}/{name}"
    return names


def _fitted(chunks: pa.ChunkedArray, column: Column, fit: Fit) -> pa.Array:
    """Give a source's records the merge's joints, label ids and column names."""
    records = chunks.chunk(0) if chunks.num_chunks == 1 else chunks.combine_chunks()  # which would copy even one
    if column.name in fit.joints:
        records = with_merged_joints(records, fit.joints[column.name])
    ids = fit.label_ids.get(column.name)
    if ids and column.kind in kinds.OBJECT_LISTS and "label_id" in records.type.value_type.names:
        old = records.values.field("label_id")
        renumbered = with_fields(records.values, label_id=pc.coalesce(mapped(old, ids, pa.int32()), old))
        return pa.Array.from_buffers(
            records.type, len(records), records.buffers()[:2], offset=records.offset, children=[renumbered]
        )
    if column.name in (METRICS, EXTRAS) and column.kind == kinds.JSON and (fit.label_ids or fit.renamed):
        return pa.array([text and _fitted_json(text, fit) for text in records.to_pylist()], pa.string())
    return records


def _fitted_json(text: str, fit: Fit) -> str:
    """Change the column names in SOLO's records, and the label ids that Unity's own metrics repeat."""

    def fitted(fields: dict[str, Any]) -> dict[str, Any]:
        if type(name := fields.get("@column")) is str:
            fields["@column"] = fit.renamed.get(name, name)
        if type(label_id := fields.get("labelId")) is int:
            if "count" in fields and type(label := fields.get("labelName")) is str:
                fields["labelId"] = fit.object_labels.get((label_id, label), label_id)
            elif "instanceId" in fields and ("visiblePixels" in fields or "color" in fields):
                fields["labelId"] = fit.label_ids.get(kinds.INSTANCES.name, {}).get(label_id, label_id)
        return fields

    return json.dumps(json.loads(text, object_hook=fitted), separators=(",", ":"))
