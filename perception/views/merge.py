"""Several sources as one. Columns and labels are matched by name."""

import bisect
import itertools
import json
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from operator import methodcaller
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import DataError, OutOfRangeError
from gtpipe.perception.io.locations import Location, absolute
from gtpipe.perception.io.source_files import printable
from gtpipe.perception.labels.id_maps import looked_up
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, Cell, Skipped, Source, filled
from gtpipe.perception.model.distributed_map import go_round, spread
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.history import Histories, merged_histories
from gtpipe.perception.model.schema import KEYS, Column, Schema
from gtpipe.perception.views.merged_joints import with_merged_joints
from gtpipe.perception.views.merged_schema import Fit, holds_classes, merge_schemas


class _Run(NamedTuple):
    """Consecutive rows of one source."""

    name: str
    part: int
    rows: range


class MergedSource(Source):
    """The first source keeps its class numbers. Runs of the same name are told apart by their folders."""

    format = "merged"

    def __init__(self, parts: Sequence[tuple[Location, Source]]) -> None:
        self._sources = sources = [source for _, source in parts]
        found = [_Run(name, at, rows) for at, source in enumerate(sources) for name, rows in _runs_of(source)]
        names = _distinct_names([(parts[run.part][0], run.name) for run in found])
        runs = [run._replace(name=name) for run, name in zip(found, names, strict=True)]
        first_runs = {run.part: run.name for run in reversed(runs)}
        titles = [first_runs.get(at, printable(path.name)) for at, (path, _) in enumerate(parts)]
        self.schema, self._fits, changes = merge_schemas([source.schema for source in sources], titles)
        self._runs = sorted(runs, key=lambda run: run.name)
        self._starts = [0, *itertools.accumulate(len(run.rows) for run in self._runs)]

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
        histories = [Histories(source.provenance) for source in sources]
        self.provenance = [
            *(
                {**record, "run": renamed[key]} if (key := (at, str(record.get("run")))) in renamed else record
                for at, source in enumerate(sources)
                for record in source.provenance
            ),
            {
                "merged": {run.name: self._fits[run.part].to_json(self.schema) for run in self._runs},
                **merged_histories(
                    (new.name, histories[old.part].of(old.name)) for old, new in zip(found, runs, strict=True)
                ),
            },
        ]

    def __len__(self) -> int:
        return self._starts[-1]

    def fingerprint(self) -> str | None:
        each = methodcaller("fingerprint")
        parts = list(spread(each, self._sources) if go_round(len(self._sources)) else map(each, self._sources))
        return None if None in parts else json.dumps([parts, [run.name for run in self._runs]])

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        schema = self.schema.select(columns)
        tensors: dict[str, list[Cell | None]] = {name: [] for name, column in schema.items() if column.is_tensor}
        tables = []
        for at, group in itertools.groupby(rows, self._run_of):
            run = self._runs[at]
            part = self._read_run(run, [run.rows[row - self._starts[at]] for row in group], schema)
            tables.append(part.records)
            for name, cells in tensors.items():
                cells += part.tensors[name]
        records = pa.concat_tables(tables).combine_chunks() if tables else schema.records_schema().empty_table()
        return Captures(records, tensors)

    def _pairs(self) -> Iterator[tuple[Source, Fit]]:
        return zip(self._sources, self._fits, strict=True)

    def _run_of(self, row: int) -> int:
        if not 0 <= row < len(self):
            raise OutOfRangeError(f"There is no row {row}: the sources have {len(self):,}.")
        return bisect.bisect_right(self._starts, row) - 1

    def _read_run(self, run: _Run, rows: list[int], schema: Schema) -> Captures:
        fit = self._fits[run.part]
        own = self._sources[run.part].read(rows, [fit.columns[name] for name in schema if name in fit.columns])
        records, tensors = [], {}
        for name, column in schema.items():
            old, classes = fit.columns.get(name), None
            if old is not None and name in fit.label_ids and holds_classes(column):
                named = self._sources[run.part].schema[old].labels
                classes = _Classes(f"'{old}' of {run.name}", named, fit.label_ids[name])
            if column.is_tensor:
                cells = [None] * len(rows) if old is None else own.tensors[old]
                tensors[name] = [cell and _RenumberedCell(cell, classes) for cell in cells] if classes else cells
            elif name == KEYS[0]:
                records.append(pa.repeat(run.name, len(rows)))
            elif old is None:
                records.append(pa.nulls(len(rows), column.kind.arrow_type))
            elif classes:
                records.append(pa.array(classes.renumbered(own.records[old].to_pylist()), column.kind.arrow_type))
            else:
                records.append(_fitted(own.records[old].combine_chunks(), column, fit))
        return Captures(pa.Table.from_arrays(records, schema=schema.records_schema()), tensors)


def _with_prefixes(prefixes: Sequence[str], lists: Sequence[Sequence[Skipped]]) -> list[Skipped]:
    return [
        each if each.what.startswith(prefix) else each._replace(what=prefix + each.what)
        for prefix, skipped in zip(prefixes, lists, strict=True)
        for each in skipped
    ]


def _runs_of(source: Source) -> Iterator[tuple[str, range]]:
    def run_of(row: int) -> str:
        return source.read([row], []).key(0).run

    start = 0
    while start < len(source):
        end = bisect.bisect_right(range(len(source)), name := run_of(start), start + 1, key=run_of)
        yield name, range(start, end)
        start = end


def _distinct_names(runs: Sequence[tuple[Location, str]]) -> list[str]:
    """Each run's name, after as many of its folders as it takes."""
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


def _fitted(cells: pa.Array, column: Column, fit: Fit) -> pa.Array:
    if column.name in fit.joints:
        cells = with_merged_joints(cells, fit.joints[column.name])
    ids = fit.label_ids.get(column.name)
    if ids and column.kind in kinds.OBJECT_LISTS and "label_id" in cells.type.value_type.names:
        objects = cells.values
        fields = dict(zip(objects.type.names, objects.flatten(), strict=True))
        old, new = (pa.array(each, pa.int32()) for each in (ids.keys(), ids.values()))
        fields["label_id"] = pc.coalesce(new.take(pc.index_in(fields["label_id"], old)), fields["label_id"])
        renumbered = pa.StructArray.from_arrays(list(fields.values()), fields=list(objects.type))
        return pa.Array.from_buffers(
            cells.type, len(cells), cells.buffers()[:2], offset=cells.offset, children=[renumbered]
        )
    if column.name in ("metrics", "extras") and column.kind == kinds.JSON and (fit.label_ids or fit.renamed):
        return pa.array([text and _fitted_json(text, fit) for text in cells.to_pylist()], pa.string())
    return cells


def _fitted_json(text: str, fit: Fit) -> str:
    """SOLO's records name columns, and Unity's own metrics repeat label ids."""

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


class _Classes(NamedTuple):
    """A column whose values are label ids, of which some change."""

    place: str
    named: Mapping[int, str]
    moved: Mapping[int, int]

    def renumbered(self, ids: list[Any]) -> list[Any]:
        if clashes := (set(ids) - self.named.keys()).intersection(self.moved.values()):
            raise DataError(
                f"The column {self.place} holds the id {min(clashes)}, which has no name, and the merge gives that id "
                "to one of its labels. Name every id, or give this source first."
            )
        return [self.moved.get(id_, id_) for id_ in ids]


class _RenumberedCell(Cell):
    def __init__(self, cell: Cell, classes: _Classes) -> None:
        self.shape, self._cell, self._classes = cell.shape, cell, classes

    def read(self, out: Array | None = None) -> Array:
        def renumbered(distinct: Array) -> Array:
            return np.array(self._classes.renumbered(distinct.tolist()), distinct.dtype)

        return filled(out, looked_up(np.atleast_1d(self._cell.read()), renumbered).reshape(self.shape))
