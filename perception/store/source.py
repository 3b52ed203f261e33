"""Reading a stored dataset."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import xxhash

from gtpipe.errors import DataError, OutOfRangeError
from gtpipe.perception.io.cache import ByteCache
from gtpipe.perception.io.locations import read_each, storage_at
from gtpipe.perception.io.storage import StoredFile
from gtpipe.perception.labels.capture_values import Part, joined, taken
from gtpipe.perception.model.captures import Captures, CaptureValues, ParallelMap, Source, Wanted
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.schema import Column
from gtpipe.perception.model.tensor_column import TensorColumn
from gtpipe.perception.model.values import numpy_view
from gtpipe.perception.store import names
from gtpipe.perception.store.captures_file import CapturesReader, parquet_schema
from gtpipe.perception.store.cells import Home, index_entries
from gtpipe.perception.store.manifest import Layout, Manifest, Shard, is_unfinished, load_manifest, manifest_names
from gtpipe.perception.store.packed_column import PackedColumn
from gtpipe.perception.store.stored_values import read_values

_CACHE_SIZE = 128 * 1024 * 1024
# For row groups, of which the first batches of a shuffled pass need one for each row.
_FEWEST_FOR_THREADS, _MOST_THREADS = 8, 8


def is_store(path: Location) -> bool:
    """Say whether `path` is a dataset of gtpipe's, finished or not."""
    storage = storage_at(path)
    return bool(manifest_names(storage)) or is_unfinished(storage)


@dataclass(frozen=True)
class _Selection:
    """What follows from a choice of columns, worked out once."""

    columns: frozenset[str]
    fields: pa.Schema
    """The records, then the index of each of `tensors`."""
    records: pa.Schema
    tensors: Sequence[Column]


class StoreSource(Source):
    """A dataset that gtpipe wrote. Opening it reads only the manifest."""

    format = "arrow"

    def __init__(self, path: Location, manifest: Manifest | None = None, rescues: bool = False) -> None:
        """`manifest` takes the place of the newest one, as when a writer reads what it has not yet committed.

        With `rescues`, a tensor file of the wrong size still gives the cells that match their checksums.
        """
        self._storage, self._rescues = storage_at(path), rescues
        self._found_files: dict[StoredFile, StoredFile] = {}
        self._manifest = manifest = manifest or load_manifest(self._storage)
        self.schema, self.layout, self.format_version = manifest.schema, manifest.layout, manifest.format_version
        self.provenance, self.skipped_before = manifest.provenance, manifest.skipped
        self._shard_starts = [0, *itertools.accumulate(shard.rows for shard in manifest.shards)]
        # For each span of the manifest's order: its first row, and how much further on that is in the shards.
        starts, lengths = np.array(manifest.order, np.int64).reshape(-1, 2).T
        self._span_starts = lengths.cumsum() - lengths
        self._span_shifts = starts - self._span_starts
        self._cache = ByteCache(_CACHE_SIZE)
        self._is_warm = False
        """Whether the last read found nearly all its row groups decoded."""
        self._selections: dict[frozenset[str], _Selection] = {}
        # By shard. In a large, shuffled dataset nearly every row of a read is in another one, and the cache's lock
        # is slow beside the rest of a row.
        self._group_starts: dict[int, list[int]] = {}
        self._local_homes: dict[str, dict[int, Home]] = {}

    def __getstate__(self) -> dict[str, object]:
        """Leave out the caches that reads add to, since another thread may be reading."""
        return vars(self) | {"_selections": {}, "_group_starts": {}, "_local_homes": {}, "_found_files": {}}

    def __len__(self) -> int:
        return self._shard_starts[-1]

    def reads_quickly(self) -> bool:
        return self._is_warm

    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(self._manifest.encode())

    def damaged_files(self, parallel_map: ParallelMap) -> list[DataError]:
        """Check every byte of every file, including those that no read would touch."""
        files = [file for shard in self._manifest.shards for file in shard.files]
        return list(filter(None, parallel_map(self._storage.find_damage, files)))

    @functools.cached_property
    def size_bytes(self) -> Mapping[str, int]:
        """The size on disk of each tensor column, and under "captures" of all the others."""
        shards, sizes = self._manifest.shards, {}
        for name, stored in self._manifest.stored_names.items():
            if self.schema[name].is_tensor:
                sizes[name] = sum(shard.tensors[stored].size for shard in shards if stored in shard.tensors)
        # A tensor column may itself be called "captures"; the total must stay right.
        return sizes | {"captures": sizes.get("captures", 0) + sum(each.captures.size for each in shards)}

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        if self._manifest.order:
            rows = self.stored_rows(np.asarray(rows, np.int64)).tolist()
        selection = self._select(frozenset(columns))
        pieces, shards = self._pieces(rows, selection)
        arrays = _joined(pieces or [pa.array([], pa.struct(selection.fields))])
        records, indexes = arrays[: len(selection.records)], arrays[len(selection.records) :]
        tensors = {
            column.name: self._tensors(column, index, shards)
            for column, index in zip(selection.tensors, indexes, strict=True)
        }
        return Captures(pa.Table.from_arrays(records, schema=selection.records), tensors)

    def stored_rows(self, rows: Array) -> Array:
        """Find where rows are among those of the shards, end to end. That differs after an append."""
        if not self._manifest.order:
            return rows
        shifts = self._span_shifts[self._span_starts.searchsorted(rows, "right") - 1]
        return np.where((rows >= 0) & (rows < len(self)), rows + shifts, rows)

    def stored_records(self, columns: Sequence[str]) -> pa.Table | None:
        records = pa.schema(each for each in self._select(frozenset(columns)).records if each.name in columns)
        fields = pa.schema(each.with_name(self._manifest.stored_names[each.name]) for each in records)

        def read(number: int) -> pa.Table:
            reader = self._reader(number)
            table = reader.read_groups(range(len(reader.group_starts) - 1), fields)
            return table.rename_columns(records.names)

        tables = read_each(self._storage.root, read, range(len(self._manifest.shards)))
        table = pa.concat_tables([*tables] or [records.empty_table()])
        spans = self._manifest.order
        if len(spans) <= len(self._manifest.shards):
            return pa.concat_tables([table.slice(*span) for span in spans] or [table])
        with contextlib.suppress(pa.ArrowInvalid, pa.ArrowCapacityError):  # a column is too large to take from
            return table.take(self.stored_rows(np.arange(len(self))))
        return None

    def stored_values(self, columns: Sequence[str], wanted: Wanted) -> CaptureValues | None:
        def read(shard: Shard) -> Part:
            if shard.values is None:
                return shard.rows, {}
            return read_values(self._storage, shard.captures, shard.values, shard.rows, columns, wanted)

        stored = {self._manifest.stored_names[name] for name in columns}
        if not all(shard.values or stored.issubset(shard.lacks) for shard in self._manifest.shards):
            return None
        values = joined(read_each(self._storage.root, read, self._manifest.shards))
        return taken(values, self.stored_rows(np.arange(len(self)))) if self._manifest.order else values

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

    def _pieces(self, rows: Sequence[int], selection: _Selection) -> tuple[list[pa.StructArray], list[int]]:
        """Return the rows, with neighbours in a row group as one piece, and each row's shard."""
        starts_in = self._group_starts
        groups: dict[int, tuple[int, int]] = {}
        spans: list[list[int]] = []  # a row group's first row, a start in it, and a length
        shards = []
        following = group_end = number = 0
        if not self._storage.is_local:  # open the shards all at once
            numbers = {bisect.bisect_right(self._shard_starts, row) - 1 for row in rows if 0 <= row < len(self)}
            list(read_each(self._storage.root, self._find_groups, [each for each in numbers if each not in starts_in]))
        for row in map(int, rows):
            if row == following < group_end:
                spans[-1][2] += 1
            else:
                if not 0 <= row < self._shard_starts[-1]:
                    raise OutOfRangeError(f"There is no row {row}: {self._storage.root} has {len(self):,} rows.")
                number = bisect.bisect_right(self._shard_starts, row) - 1
                starts = starts_in.get(number) or self._find_groups(number)
                group = bisect.bisect_right(starts, row)
                group_start, group_end = starts[group - 1 : group + 1]
                groups[group_start] = number, group - 1
                spans.append([group_start, row - group_start, 1])
            following = row + 1
            shards.append(number)
        arrays = self._groups(groups, selection)
        return [arrays[group].slice(start, count) for group, start, count in spans], shards

    def _find_groups(self, number: int) -> list[int]:
        """Find the row at which each row group of a shard starts, and the shard's end."""
        starts = [self._shard_starts[number] + at for at in self._reader(number).group_starts]
        return self._group_starts.setdefault(number, starts)

    def _groups(self, places: Mapping[int, tuple[int, int]], selection: _Selection) -> dict[int, pa.StructArray]:
        """Return each place's row group. Uncached ones load in parallel in a bucket, or if there are many."""

        def load(place: tuple[int, int]) -> pa.StructArray:
            # As one array, which is sliced several times as fast as a record batch.
            number, group = place
            key = number, group, selection.columns
            return self._cache.get(key, lambda: self._reader(number).read(group, selection.fields).to_struct_array())

        absent = [place for place in places.values() if (*place, selection.columns) not in self._cache]
        self._is_warm = self._storage.is_local and len(absent) < _FEWEST_FOR_THREADS
        loaded = {}
        if not self._storage.is_local:
            loaded = dict(zip(absent, read_each(self._storage.root, load, absent), strict=True))
        elif len(absent) >= _FEWEST_FOR_THREADS:
            pool = ThreadPoolExecutor(min(pa.cpu_count(), _MOST_THREADS), "gtpipe-labels")
            with contextlib.suppress(RuntimeError), pool:  # no thread starts once the main one has ended
                loaded = dict(zip(absent, pool.map(load, absent), strict=True))
        return {start: loaded[place] if place in loaded else load(place) for start, place in places.items()}

    def _reader(self, number: int) -> CapturesReader:
        return self._cache.get(number, lambda: CapturesReader(self._storage, self._manifest.shards[number]))

    def _tensors(self, column: Column, index: pa.StructArray, shards: Sequence[int]) -> TensorColumn:
        """Make the column that an index describes. `shards` has each row's shard."""
        if index.null_count:
            is_valid = index.is_valid().to_pylist()
            present = iter(self._tensors(column, index.drop_null(), list(itertools.compress(shards, is_valid))))
            return TensorColumn.of([next(present) if valid else None for valid in is_valid])
        try:
            homes = self._homes(column, index, shards)
            if self.layout is Layout.PLAIN:
                return TensorColumn.of(map(Home.plain_tensor, homes, index_entries(index)))
            return PackedColumn.of_index(homes, index)
        except (KeyError, pa.ArrowInvalid) as error:
            cause = f"the index of column '{column.name}' lacks a value or a file"
            raise self._storage.damaged(names.CAPTURES, cause) from error

    def _homes(self, column: Column, index: pa.StructArray, shards: Sequence[int]) -> list[Home]:
        with contextlib.suppress(KeyError):  # not all of them are known, as in a bucket
            return list(map(self._local_homes[column.name].__getitem__, shards))
        stored = self._manifest.stored_names[column.name]
        file_of = {number: self._manifest.shards[number].tensors[stored] for number in set(shards)}
        if self._rescues:
            file_of = {number: self._as_found(file) for number, file in file_of.items()}
        offsets, lengths = (numpy_view(index.field(name)) for name in ("offset", "length"))
        storage = self._storage.expecting([file_of[number] for number in shards], offsets, lengths)
        # In a bucket, `storage` belongs to this read alone.
        home_of = self._local_homes.setdefault(column.name, {}) if storage.is_local else {}
        home_of |= {number: Home(storage, file, column) for number, file in file_of.items() if number not in home_of}
        return [home_of[number] for number in shards]

    def _as_found(self, file: StoredFile) -> StoredFile:
        """Give a file the size that it has now, so that reads are not refused for its size alone."""
        if file not in self._found_files:
            stat = self._storage.stat(file.name)
            self._found_files[file] = file._replace(size=stat.size) if stat else file
        return self._found_files[file]


def _joined(pieces: Sequence[pa.StructArray]) -> list[pa.Array | pa.ChunkedArray]:
    """Return the fields of the pieces, end to end, each a single array if Arrow's 32-bit offsets allow."""
    try:
        return list(pa.concat_arrays(pieces).flatten())
    except (pa.ArrowInvalid, pa.ArrowCapacityError):
        columns = pa.chunked_array(pieces).flatten()
        return [column.combine_chunks() if pa.types.is_struct(column.type) else column for column in columns]
