"""Writing a dataset: shards first, in any order and from any thread, then the manifest."""

import contextlib
import functools
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.codecs.colors import OPAQUE
from gtpipe.perception.io.storage import Storage, StoredFile
from gtpipe.perception.model.captures import Captures, Key, ParallelMap, Skipped
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.store import names
from gtpipe.perception.store.captures_file import CapturesWriter, parquet_schema
from gtpipe.perception.store.cells import element_dtype, index_array, shape_fault
from gtpipe.perception.store.journal import ShardRecord
from gtpipe.perception.store.manifest import Layout, Manifest, column_fault, shard_from_text, shard_to_text
from gtpipe.perception.store.sink import OnDamage, Sink, has_objects, stop, without_damaged
from gtpipe.perception.store.stored_values import ValuesWriter
from gtpipe.perception.store.tensor_file import EncodedCell, TensorFileWriter, copied_cell, encoded_cell
from gtpipe.perception.store.transaction import Transaction

# Rows are written in groups of this many, or of this many encoded bytes. The batches in which they come depend on the
# workers and the memory, and must leave no trace in the files.
_GROUP_ROWS = 256
_GROUP_BYTES = 16 << 20


class _EncodedCapture(NamedTuple):
    cells: dict[str, EncodedCell | None]
    confirmed: set[str]


class _Groups:
    """Gathers encoded captures, and hands them to a shard's files a group at a time."""

    def __init__(
        self, captures: CapturesWriter, values: ValuesWriter, tensors: dict[str, TensorFileWriter], fields: pa.Schema
    ) -> None:
        self._captures, self._values, self._tensors, self._fields = captures, values, tensors, fields
        self._records: list[pa.Table] = []
        self._encoded: list[_EncodedCapture] = []
        self._bytes = 0

    def add(self, records: pa.Table, encoded: Sequence[_EncodedCapture]) -> None:
        start = 0
        for stop_at, capture in enumerate(encoded, start=1):
            self._encoded.append(capture)
            self._bytes += sum(len(cell.data) for cell in capture.cells.values() if cell)
            if len(self._encoded) == _GROUP_ROWS or self._bytes >= _GROUP_BYTES:
                self._records.append(records[start:stop_at])
                self.flush()
                start = stop_at
        if start < len(encoded):
            self._records.append(records[start:])

    def flush(self) -> None:
        if not self._encoded:
            return
        records = pa.concat_tables(self._records).combine_chunks()
        indexes = [
            index_array(writer.append([capture.cells[column] for capture in self._encoded]))
            for column, writer in self._tensors.items()
        ]
        self._captures.append(pa.Table.from_arrays([*records.columns, *indexes], schema=self._fields))
        self._values.append(records)
        self._records, self._encoded, self._bytes = [], [], 0


class StoreWriter(Sink):
    """Writes one dataset. `job` stands for all that decides its rows; a later writer of the same job resumes."""

    def __init__(
        self,
        path: Location,
        schema: Schema,
        *,
        layout: Layout = Layout.PACKED,
        overwrite: bool = False,
        job: str | None = None,
        base: Manifest | None = None,
    ) -> None:
        """`base` is the dataset that the destination must still hold, if this writer adds to it."""
        for column in schema.values():
            if fault := column_fault(column):
                raise ArgumentError(f"Cannot write {path}: {fault}. Correct the column.")
        self._layout = Layout(layout)
        self._tensors = [column for column in schema.values() if column.is_tensor]
        self._stored_names = names.stored_names(schema, base.stored_names if base else {})
        self._records = schema.records_schema()
        self._fields = parquet_schema(schema, self._stored_names)
        super().__init__(schema, Transaction(path, _shard_files, overwrite=overwrite, job=job, base=base))

    def write_shard(
        self, number: int, batches: Iterable[Captures], parallel_map: ParallelMap, on_damage: OnDamage = stop
    ) -> ShardRecord:
        name = names.new_shard(number, self._writer)
        captures, values = CapturesWriter(self._fields), ValuesWriter(self._schema)
        confirmed: set[str] = set()
        found_objects = False
        with contextlib.ExitStack() as stack:
            writers: dict[str, TensorFileWriter] = {}
            for column in self._tensors:
                file = names.tensor_file(self._stored_names[column.name], name)
                writers[column.name] = TensorFileWriter(self._storage, file, column, self._layout)
                stack.callback(writers[column.name].close)
            groups = _Groups(captures, values, writers, self._fields)
            for batch in batches:
                batch, encoded = without_damaged(batch, self._encode_batch(batch, parallel_map), on_damage)
                found_objects = found_objects or has_objects(self._schema, batch)
                groups.add(batch.records.select(self._records.names).cast(self._records), encoded)
                confirmed.update(*(capture.confirmed for capture in encoded))
                del batch, encoded  # or two batches of pixels would be held while the next is made
            groups.flush()
            finished = {self._stored_names[column]: writer.finish() for column, writer in writers.items()}
        if not captures.rows:
            return ShardRecord(number, name, 0, {"confirmed": []})
        tensors = {stored: file for stored, file in finished.items() if file}
        shard = captures.finish(self._storage, name, tensors, values.finish())
        details = {"shard": shard_to_text(shard), "confirmed": sorted(confirmed)}
        return ShardRecord(number, name, shard.rows, details, has_objects=found_objects)

    def _commit(
        self, shards: Sequence[ShardRecord], provenance: Provenance, skipped: Sequence[Skipped], lacks_objects: bool
    ) -> Schema:
        """Publish the manifest. The schema that it returns lacks the provisional columns that no shard confirmed."""
        return self._publish(self._manifest_of(shards, provenance, skipped, lacks_objects))

    def _manifest_of(
        self, shards: Sequence[ShardRecord], provenance: Provenance, skipped: Sequence[Skipped], lacks_objects: bool
    ) -> Manifest:
        schema = self._schema.confirmed({name for record in shards for name in record.details["confirmed"]})
        kept = {self._stored_names[name] for name in schema}
        written = [shard_from_text(record.details["shard"]) for record in shards if record.rows]
        for shard in written:
            for stored in shard.tensors.keys() - kept:
                del shard.tensors[stored]
        return Manifest(self._layout, schema, self._stored_names, written, provenance, skipped, lacks_objects)

    def _publish(self, manifest: Manifest) -> Schema:
        content = manifest.encode()
        files = [file for shard in manifest.shards for file in shard.files]
        self._transaction.commit_dataset(content, {file.name for file in files})
        self.bytes_written = len(content) + sum(file.size for file in files)
        return manifest.schema

    def _encode_batch(self, batch: Captures, parallel_map: ParallelMap) -> Iterable[_EncodedCapture | DataError]:
        encode, rows = functools.partial(self._encode_capture, batch), range(len(batch))
        # What the GPU packed needs only its checksums, which take less time than handing them out.
        is_packed = all(tensors.is_packed_in_memory for tensors in batch.tensors.values())
        return map(encode, rows) if is_packed else parallel_map(encode, rows)

    def _encode_capture(self, batch: Captures, row: int) -> _EncodedCapture | DataError:
        """Encode all of a capture's tensors in one task, since those that come from one file share its decoding."""
        capture = _EncodedCapture({}, set())
        try:
            for column in self._tensors:
                capture.cells[column.name] = self._encode_tensor(batch, row, column, capture.confirmed)
        except DataError as error:
            return error
        return capture

    def _encode_tensor(self, batch: Captures, row: int, column: Column, confirmed: set[str]) -> EncodedCell | None:
        """Encode one tensor. Adds the column to `confirmed` if it is provisional and the tensor says something."""
        tensors = batch.tensors[column.name]
        tensor = tensors[row]
        if tensor is None:
            return None
        if fault := shape_fault(tuple(tensor.shape), column):
            raise _contradiction(batch.key(row), fault)
        packed = None if column.provisional else tensors.packed_bytes(row)
        if packed and (cell := copied_cell(packed, tensor.shape, column, self._layout)):
            return cell
        array = tensor.read()
        if fault := shape_fault(array.shape, column) or _type_fault(array, column):
            raise _contradiction(batch.key(row), fault)
        if column.provisional and (array != OPAQUE).any():
            confirmed.add(column.name)
        return encoded_cell(np.asarray(array, order="C"), column, self._layout)


def _shard_files(storage: Storage, shard: ShardRecord) -> Iterator[StoredFile]:
    if shard.rows:
        yield from shard_from_text(shard.details["shard"]).files


def _type_fault(array: Array, column: Column) -> str | None:
    if array.dtype == element_dtype(column):
        return None
    return f"has elements of {array.dtype}, but column '{column.name}' holds {column.element_type}"


def _contradiction(key: Key, fault: str) -> DataError:
    return DataError(f"The tensor of {key} {fault}. Correct it, or leave that capture out.")
