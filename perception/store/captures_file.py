"""A shard's Parquet file: keys, labels and the index of its tensors.

Parquet's own checksums leave out the page headers and the footer. So a table of checksums, one for each
field of each row group, goes just before the footer, where other readers do not look; the manifest vouches
for both. Arrow is never handed a byte that has not been verified.
"""

import contextlib
import itertools
from collections.abc import Iterator, Mapping

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from gtpipe._integers import ceil_div
from gtpipe.perception.io.storage import Storage, StoredFile
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import CAMERA
from gtpipe.perception.model.schema import KEYS, Schema
from gtpipe.perception.store import names
from gtpipe.perception.store.cells import INDEX_TYPE
from gtpipe.perception.store.manifest import ByteRange, Shard

# A row group is the least that one random row costs, so it is kept small.
_GROUP_ROWS = 512
_GROUP_SIZE = 2 * 1024 * 1024
# Measured: a parsed footer takes about this many times its stored size.
_FOOTER_GROWTH = 12
_LARGE_TAIL = 16 * 1024 * 1024

_CHUNK = np.dtype([("offset", "<u8"), ("length", "<u8"), ("checksum", "<u8")])


def parquet_schema(schema: Schema, stored_names: Mapping[str, str]) -> pa.Schema:
    """List the fields that hold these columns: the records in order, then an index for each tensor column."""
    records = {stored_names[field.name]: field.type for field in schema.records_schema()}
    tensors = [stored_names[column.name] for column in schema.values() if column.is_tensor]
    return pa.schema(records | dict.fromkeys(map(names.index_field, tensors), INDEX_TYPE))


class CapturesWriter:
    """Compresses rows as they come, and writes the file at the end."""

    def __init__(self, fields: pa.Schema) -> None:
        self.rows = 0
        self._pending: list[pa.Table] = []
        self._pending_rows = self._pending_size = 0
        self._sink = pa.BufferOutputStream()
        self._writer = pq.ParquetWriter(
            self._sink,
            fields,
            compression="zstd",
            use_dictionary=False,
            write_statistics=list(KEYS),
            write_page_checksum=True,
            data_page_version="1.0",
            store_schema=False,
        )

    def append(self, table: pa.Table) -> None:
        """Add rows."""
        self._pending.append(table)
        self.rows += len(table)
        self._pending_rows += len(table)
        self._pending_size += table.nbytes
        if self._pending_rows >= _GROUP_ROWS or self._pending_size >= _GROUP_SIZE:
            self._flush()

    def finish(self, storage: Storage, shard: str, tensors: dict[str, StoredFile], values: bytes) -> Shard:
        """Write the file, with the captures' values and the table of checksums before its footer."""
        self._flush()
        self._writer.close()
        content = self._sink.getvalue()
        metadata = pq.read_metadata(pa.BufferReader(content))
        footer_start = len(content) - metadata.serialized_size - 8  # the footer's length and "PAR1"
        chunks = [
            (start, end - start, xxhash.xxh3_64_intdigest(content[start:end])) for start, end in _chunk_ranges(metadata)
        ]
        tail = np.array(chunks, _CHUNK).tobytes() + content[footer_start:].to_pybytes()
        file = storage.write(names.captures_file(shard), [content[:footer_start], values, tail])
        place = ByteRange(footer_start, len(values), xxhash.xxh3_64_intdigest(values)) if values else None
        return Shard(shard, self.rows, file, len(tail), xxhash.xxh3_64_intdigest(tail), tensors, place)

    def _flush(self) -> None:
        if self._pending_rows:
            groups = max(1, self._pending_rows // _GROUP_ROWS, self._pending_size // _GROUP_SIZE)
            self._writer.write_table(pa.concat_tables(self._pending), ceil_div(self._pending_rows, groups))
        self._pending, self._pending_rows, self._pending_size = [], 0, 0


def _chunk_ranges(metadata: pq.FileMetaData) -> Iterator[tuple[int, int]]:
    """Yield the byte range of each field of each row group. The leaves of a nested field lie side by side."""
    for group in map(metadata.row_group, range(metadata.num_row_groups)):
        leaves = map(group.column, range(group.num_columns))
        for _, field in itertools.groupby(leaves, lambda leaf: leaf.path_in_schema.partition(".")[0]):
            ranges = [(leaf.data_page_offset, leaf.total_compressed_size) for leaf in field]
            yield ranges[0][0], sum(ranges[-1])


def _with_distortion(table: pa.Table, fields: pa.Schema) -> pa.Table:
    """Add a null `distortion` to the cameras of a file that was written before they had one."""
    for at, field in enumerate(fields):
        stored = table[at].type
        if field.type == CAMERA.arrow_type and isinstance(stored, pa.StructType) and "distortion" not in stored.names:
            cameras = table[at].combine_chunks()
            parts = [*cameras.flatten(), pa.nulls(len(cameras), field.type.field("distortion").type)]
            labels = [*stored.names, "distortion"]
            table = table.set_column(at, field.name, pa.StructArray.from_arrays(parts, labels, mask=cameras.is_null()))
    return table


class CapturesReader:
    """A verified footer, from which any thread can read some fields of a row group."""

    def __init__(self, storage: Storage, shard: Shard) -> None:
        self._storage, self._file = storage, shard.captures
        self._null_fields = {*shard.lacks, *map(names.index_field, shard.lacks)}
        size, tail_size = self._file.size, shard.tail_size
        self.nbytes = tail_size * _FOOTER_GROWTH
        if tail_size > _LARGE_TAIL:
            # This reads nothing, but holds the stated size against the real one before anything is allocated.
            storage.read_into(self._file, 0, np.empty(0, np.uint8))
        tail = np.empty(min(tail_size, size), np.uint8)
        self._fetch(storage, size - len(tail), tail, shard.tail_checksum, "its footer")
        with self._parsing():
            self._metadata = pq.read_metadata(pa.BufferReader(tail))
            groups = map(self._metadata.row_group, range(self._metadata.num_row_groups))
            self.group_starts: list[int] = [0, *itertools.accumulate(group.num_rows for group in groups)]
            self._fields: list[str] = self._metadata.schema.to_arrow_schema().names
            shape = self._metadata.num_row_groups, len(self._fields)
            self._chunks = np.frombuffer(tail, _CHUNK, shape[0] * shape[1]).reshape(shape)
        if self.group_starts[-1] != shard.rows:
            raise storage.damaged(self._file.name, f"it has {self.group_starts[-1]:,} rows, not {shard.rows:,}")

    def read(self, group: int, fields: pa.Schema) -> pa.RecordBatch:
        """Fetch, verify and decode these fields of a row group."""
        table = self.read_groups(range(group, group + 1), fields)
        with self._parsing():
            (batch,) = table.combine_chunks().to_batches()
        return batch

    def read_groups(self, groups: range, fields: pa.Schema) -> pa.Table:
        """Do `read` for consecutive row groups."""
        stored = [name for name in fields.names if name not in self._null_fields]
        if lacking := [name for name in stored if name not in self._fields]:
            raise self._storage.damaged(self._file.name, f"it lacks the field '{lacking[0]}'")
        chunks = self._chunks[groups.start : groups.stop, list(map(self._fields.index, stored))].ravel()
        storage = self._storage.expecting([self._file] * len(chunks), chunks["offset"], chunks["length"])
        # Arrow wants each chunk at its place in the file. The pages between are never touched.
        sparse = np.empty(self._file.size, np.uint8)
        places = (f"field '{name}' of row group {group}" for group in groups for name in stored)
        for place, (offset, length, checksum) in zip(places, chunks.tolist(), strict=True):
            self._fetch(storage, offset, sparse[offset : offset + length], checksum, place)
        with self._parsing():
            file = pq.ParquetFile(pa.BufferReader(sparse), metadata=self._metadata, pre_buffer=False)
            table = file.read_row_groups(groups, stored, use_threads=False)
            if len(table) != self.group_starts[groups.stop] - self.group_starts[groups.start]:
                raise ValueError(f"row group {groups.start} or a later one is short of rows")
            for at, field in enumerate(fields if len(stored) < len(fields) else ()):
                if field.name in self._null_fields:
                    table = table.add_column(at, field, pa.nulls(len(table), field.type))
            return _with_distortion(table, fields).cast(fields)

    def _fetch(self, storage: Storage, offset: int, out: Array, checksum: int, place: str) -> None:
        storage.read_into(self._file, offset, out)
        if xxhash.xxh3_64_intdigest(out.data) != checksum:
            raise self._storage.damaged(self._file.name, f"{place} does not match its checksum")

    @contextlib.contextmanager
    def _parsing(self) -> Iterator[None]:
        try:
            yield
        except MemoryError:
            raise
        except (pa.ArrowException, OSError, ValueError) as error:
            cause = f"it is not the Parquet that the manifest describes ({str(error).strip()})"
            raise self._storage.damaged(self._file.name, cause) from error
