"""Reading a stored dataset."""

import bisect
import contextlib
import functools
import itertools
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass

import pyarrow as pa
import xxhash

from gtpipe.errors import DataError, OutOfRangeError
from gtpipe.perception.io.cache import ByteCache
from gtpipe.perception.io.locations import storage_at
from gtpipe.perception.io.storage import StoredFile
from gtpipe.perception.model.captures import Captures, ParallelMap, Source
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.schema import Column
from gtpipe.perception.model.tensor_column import TensorColumn
from gtpipe.perception.model.values import numpy_view
from gtpipe.perception.store import names
from gtpipe.perception.store.captures_file import CapturesReader, parquet_schema
from gtpipe.perception.store.cells import Home, index_entries
from gtpipe.perception.store.manifest import Layout, is_unfinished, load_manifest
from gtpipe.perception.store.packed_column import PackedColumn

_CACHE_SIZE = 128 * 1024 * 1024
# For row groups, of which the first batches of a shuffled pass need one for each row.
_FEWEST_FOR_THREADS, _MOST_THREADS = 8, 8


def is_store(path: Location) -> bool:
    """Say whether `path` is a dataset of gtpipe's, finished or not."""
    storage = storage_at(path)
    return bool(names.manifest_numbers(storage.list(names.MANIFESTS, deep=False))) or is_unfinished(storage)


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

    def __init__(self, path: Location) -> None:
        self._storage = storage_at(path)
        self._manifest = manifest = load_manifest(self._storage)
        self.schema, self.layout, self.format_version = manifest.schema, manifest.layout, manifest.format_version
        self.provenance, self.skipped_before = manifest.provenance, manifest.skipped
        self._shard_starts = [0, *itertools.accumulate(shard.rows for shard in manifest.shards)]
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
        return vars(self) | {"_selections": {}, "_group_starts": {}, "_local_homes": {}}

    def __len__(self) -> int:
        return self._shard_starts[-1]

    def reads_quickly(self) -> bool:
        return self._is_warm

    def fingerprint(self) -> str:
        return xxhash.xxh3_128_hexdigest(self._manifest.encode())

    def damaged_files(self, parallel_map: ParallelMap) -> list[DataError]:
        """Check every byte of every file, including those that no read would touch."""

        def damage(file: StoredFile) -> DataError | None:
            try:
                self._storage.verify(file)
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
        pieces, shards = self._pieces(rows, selection)
        if not pieces:
            return Captures(
                selection.records.empty_table(), {each.name: TensorColumn.nulls(0) for each in selection.tensors}
            )
        arrays = _joined(pieces)
        records, indexes = arrays[: len(selection.records)], arrays[len(selection.records) :]
        return Captures(
            pa.Table.from_arrays(records, schema=selection.records),
            {
                column.name: self._tensors(column, index, shards)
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

    def _pieces(self, rows: Sequence[int], selection: _Selection) -> tuple[list[pa.StructArray], list[int]]:
        """Return the rows, with neighbours in a row group as one piece, and each row's shard."""
        starts_in = self._group_starts
        groups: dict[int, tuple[int, int]] = {}
        spans: list[list[int]] = []  # a row group's first row, a start in it, and a length
        shards = []
        following = group_end = number = 0
        readers = {} if self._storage.is_local else self._readers(rows)
        for row in map(int, rows):
            if row == following < group_end:
                spans[-1][2] += 1
            else:
                if not 0 <= row < self._shard_starts[-1]:
                    raise OutOfRangeError(f"There is no row {row}: {self._storage.root} has {len(self):,} rows.")
                number = bisect.bisect_right(self._shard_starts, row) - 1
                if number not in starts_in:
                    reader = readers.get(number) or self._reader(number)
                    starts_in[number] = [self._shard_starts[number] + at for at in reader.group_starts]
                starts = starts_in[number]
                group = bisect.bisect_right(starts, row)
                group_start, group_end = starts[group - 1 : group + 1]
                groups[group_start] = number, group - 1
                spans.append([group_start, row - group_start, 1])
            following = row + 1
            shards.append(number)
        arrays = self._groups(groups, selection)
        return [arrays[group].slice(start, count) for group, start, count in spans], shards

    def _readers(self, rows: Sequence[int]) -> dict[int, CapturesReader]:
        """Open, all at once, the rows' shards whose row groups are not yet known."""
        numbers = {bisect.bisect_right(self._shard_starts, row) - 1 for row in rows if 0 <= row < len(self)}
        absent = [number for number in numbers if number not in self._group_starts]
        return dict(zip(absent, self._storage.each(self._reader, absent), strict=True))

    def _groups(self, places: Mapping[int, tuple[int, int]], selection: _Selection) -> dict[int, pa.StructArray]:
        """Return each place's row group. Uncached ones load in parallel in a bucket, or if there are many."""
        absent = [start for start, place in places.items() if (*place, selection.columns) not in self._cache]

        def load(start: int) -> pa.StructArray:
            return self._group(*places[start], selection)

        loaded: dict[int, pa.StructArray] = {}
        is_warm = self._storage.is_local and len(absent) < _FEWEST_FOR_THREADS
        self._is_warm = is_warm
        if not self._storage.is_local:
            loaded = dict(zip(absent, self._storage.each(load, absent), strict=True))
        elif not is_warm:
            pool = ThreadPoolExecutor(min(pa.cpu_count(), _MOST_THREADS), "gtpipe-labels")
            with contextlib.suppress(RuntimeError), pool:  # no thread starts once the main one has ended
                loaded = dict(zip(absent, pool.map(load, absent), strict=True))
        return {start: loaded[start] if start in loaded else load(start) for start in places}

    def _reader(self, number: int) -> CapturesReader:
        return self._cache.get(number, lambda: CapturesReader(self._storage, self._manifest.shards[number]))

    def _group(self, number: int, group: int, selection: _Selection) -> pa.StructArray:
        """Return a row group as one array, which is sliced several times as fast as a record batch."""
        key = number, group, selection.columns
        return self._cache.get(key, lambda: self._reader(number).read(group, selection.fields).to_struct_array())

    def _tensors(self, column: Column, index: pa.StructArray, shards: Sequence[int]) -> TensorColumn:
        """Make the column that an index describes. `shards` has each row's shard."""
        if index.null_count:
            is_valid = index.is_valid().to_pylist()
            present = iter(self._tensors(column, index.drop_null(), list(itertools.compress(shards, is_valid))))
            return TensorColumn.of([next(present) if valid else None for valid in is_valid])
        try:
            homes = self._homes(column, index, shards)
            if self.layout is Layout.PACKED:
                return PackedColumn.of_index(homes, index)
            return TensorColumn.of(map(Home.plain_tensor, homes, index_entries(index)))
        except (KeyError, pa.ArrowInvalid) as error:
            cause = f"the index of column '{column.name}' lacks a value or a file"
            raise self._storage.damaged(names.CAPTURES, cause) from error

    def _homes(self, column: Column, index: pa.StructArray, shards: Sequence[int]) -> list[Home]:
        stored = self._manifest.stored_names[column.name]
        file_of = {number: self._manifest.shards[number].tensors[stored] for number in set(shards)}
        offsets, lengths = (numpy_view(index.field(name)) for name in ("offset", "length"))
        storage = self._storage.expecting([file_of[number] for number in shards], offsets, lengths)
        # In a bucket, `storage` belongs to this read alone.
        home_of = self._local_homes.setdefault(column.name, {}) if storage.is_local else {}
        home_of |= {number: Home(storage, file, column) for number, file in file_of.items() if number not in home_of}
        return [home_of[number] for number in shards]


def _joined(pieces: Sequence[pa.StructArray]) -> list[pa.Array | pa.ChunkedArray]:
    """Return the fields of the pieces, end to end, each a single array if Arrow's 32-bit offsets allow."""
    try:
        return list(pa.concat_arrays(pieces).flatten())
    except (pa.ArrowInvalid, pa.ArrowCapacityError):
        columns = pa.chunked_array(pieces).flatten()
        return [column.combine_chunks() if pa.types.is_struct(column.type) else column for column in columns]
