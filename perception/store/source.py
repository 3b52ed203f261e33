"""Reading a stored dataset."""

import bisect
import functools
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

import pyarrow as pa
import xxhash

from gtpipe.errors import DataError, OutOfRangeError
from gtpipe.perception.captures import Captures, Cell, ParallelMap, Source
from gtpipe.perception.locations import Location
from gtpipe.perception.schema import Column
from gtpipe.perception.store import names
from gtpipe.perception.store.cache import ByteCache
from gtpipe.perception.store.captures_file import CapturesReader, parquet_schema
from gtpipe.perception.store.cells import PackedCell, PlainCell, index_entries
from gtpipe.perception.store.files import Files, StoredFile
from gtpipe.perception.store.manifest import Layout, Shard, is_unfinished, load_manifest

_CACHE_SIZE = 128 * 1024 * 1024


def is_store(path: Location) -> bool:
    """Whether `path` is a dataset of gtpipe's, finished or not."""
    files = Files.at(path)
    return bool(names.manifest_numbers(files.list(names.MANIFESTS, deep=False))) or is_unfinished(files)


@dataclass(frozen=True)
class _Selection:
    """What follows from a choice of columns, worked out once."""

    columns: frozenset[str]
    fields: pa.Schema
    """The records, then the index of each of `tensors`."""
    records: pa.Schema
    tensors: Sequence[Column]


@dataclass
class _Run:
    """Rows that lie side by side in one row group."""

    shard: Shard
    group: pa.RecordBatch
    start: int
    count: int = 1


class StoreSource(Source):
    """A dataset that gtpipe wrote. Opening it reads only the manifest."""

    format = "arrow"

    def __init__(self, path: Location) -> None:
        self._files = Files.at(path)
        self._manifest = manifest = load_manifest(self._files)
        self.schema, self.layout, self.format_version = (
            manifest.schema,
            manifest.layout,
            manifest.format_version,
        )
        self.provenance, self.skipped_before = manifest.provenance, manifest.skipped
        self._shard_starts = [0, *itertools.accumulate(shard.rows for shard in manifest.shards)]
        self._cache = ByteCache(_CACHE_SIZE)
        self._selections: dict[frozenset[str], _Selection] = {}

    def __len__(self) -> int:
        return self._shard_starts[-1]

    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(self._manifest.encode())

    def damaged_files(self, parallel_map: ParallelMap) -> list[DataError]:
        """Check every byte of every file, including those that no read would touch."""

        def damage(file: StoredFile) -> DataError | None:
            try:
                self._files.verify(file)
            except DataError as error:
                return error
            return None

        return list(filter(None, parallel_map(damage, [file for each in self._manifest.shards for file in each.files])))

    @functools.cached_property
    def size_bytes(self) -> Mapping[str, int]:
        """The size on disk of each tensor column, and under "captures" of all the others."""
        shards, sizes = self._manifest.shards, {}
        for name, stored in self._manifest.stored_names.items():
            if self.schema[name].is_tensor:
                sizes[name] = sum(shard.tensors[stored].size for shard in shards if stored in shard.tensors)
        # A tensor column may itself be called "captures"; the total must stay right.
        return sizes | {"captures": sizes.get("captures", 0) + sum(each.captures.file.size for each in shards)}

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        selection = self._select(frozenset(columns))
        runs = self._runs(rows, selection)
        if not runs:
            return Captures(selection.records.empty_table(), {each.name: [] for each in selection.tensors})
        arrays = _joined([run.group.slice(run.start, run.count) for run in runs])
        records, indexes = arrays[: len(selection.records)], arrays[len(selection.records) :]
        shards = [run.shard for run in runs for _ in range(run.count)]
        return Captures(
            pa.Table.from_arrays(records, schema=selection.records),
            {
                column.name: self._cells(column, index, shards)
                for column, index in zip(selection.tensors, indexes, strict=True)
            },
        )

    def _select(self, columns: frozenset[str]) -> _Selection:
        if columns not in self._selections:
            chosen = self.schema.select(columns)
            schema = self.schema.select(name for name in self.schema if name in chosen)
            self._selections[columns] = _Selection(
                columns,
                parquet_schema(schema, self._manifest.stored_names),
                schema.records_schema(),
                [column for column in schema.values() if column.is_tensor],
            )
        return self._selections[columns]

    def _runs(self, rows: Sequence[int], selection: _Selection) -> list[_Run]:
        runs: list[_Run] = []
        following = group_end = 0
        # The shared cache takes a lock, which is slow beside the rest of a row.
        fetch = functools.cache(lambda number, group: self._group(number, group, selection))
        starts = functools.cache(lambda number: self._reader(number).group_starts)
        for row in map(int, rows):
            if row == following < group_end:
                runs[-1].count += 1
            else:
                if not 0 <= row < self._shard_starts[-1]:
                    raise OutOfRangeError(f"There is no row {row}: {self._files.root} has {len(self):,} rows.")
                number = bisect.bisect_right(self._shard_starts, row) - 1
                first, group_starts = self._shard_starts[number], starts(number)
                group = bisect.bisect_right(group_starts, row - first) - 1
                runs.append(
                    _Run(self._manifest.shards[number], fetch(number, group), row - first - group_starts[group])
                )
                group_end = first + group_starts[group + 1]
            following = row + 1
        return runs

    def _reader(self, number: int) -> CapturesReader:
        return self._cache.get(number, lambda: CapturesReader(self._files, self._manifest.shards[number]))

    def _group(self, number: int, group: int, selection: _Selection) -> pa.RecordBatch:
        key = number, group, selection.columns
        return self._cache.get(key, lambda: self._reader(number).read(group, selection.fields))

    def _cells(self, column: Column, index: pa.StructArray, shards: Sequence[Shard]) -> list[Cell | None]:
        cell_type = PackedCell if self.layout is Layout.PACKED else PlainCell
        stored = self._manifest.stored_names[column.name]
        try:
            return [
                cell_type(self._files, shard.tensors[stored], column, entry) if entry else None
                for entry, shard in zip(index_entries(index), shards, strict=True)
            ]
        except (KeyError, pa.ArrowInvalid) as error:
            cause = f"the index of column '{column.name}' lacks a value or a file"
            raise self._files.damaged(names.CAPTURES, cause) from error


def _joined(pieces: Sequence[pa.RecordBatch]) -> list[pa.Array | pa.ChunkedArray]:
    """The columns of the pieces, end to end, each a single array if Arrow's 32-bit offsets allow."""
    try:
        return list(pa.concat_batches(pieces).columns)
    except (pa.ArrowInvalid, pa.ArrowCapacityError):
        columns = pa.Table.from_batches(pieces).columns
        return [column.combine_chunks() if pa.types.is_struct(column.type) else column for column in columns]
