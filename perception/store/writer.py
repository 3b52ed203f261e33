"""Writing a dataset: shards first, in any order and from any thread, then the manifest."""

import contextlib
import functools
from collections.abc import Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.codecs import bands
from gtpipe.perception.codecs.colors import OPAQUE
from gtpipe.perception.io.locations import Location
from gtpipe.perception.model.captures import Captures, Key, ParallelMap, Skipped
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.store import names
from gtpipe.perception.store.bucket_files import BucketFiles
from gtpipe.perception.store.bucket_lock import BucketDestination
from gtpipe.perception.store.captures_file import CapturesWriter, parquet_schema
from gtpipe.perception.store.cells import PackedCell, UnsealedCell, element_dtype, index_array, shape_fault
from gtpipe.perception.store.destination import Destination
from gtpipe.perception.store.emptiness import check_not_emptied, has_objects, lacks_objects
from gtpipe.perception.store.manifest import Layout, Manifest, Shard, column_fault, shard_from_text, shard_to_text
from gtpipe.perception.store.sink import OnDamage, ShardRecord, Sink, stop
from gtpipe.perception.store.tensor_file import EncodedCell, TensorFileWriter


class _EncodedCapture(NamedTuple):
    cells: Mapping[str, EncodedCell | None]
    confirmed: frozenset[str]


class StoreWriter(Sink):
    """Writes one dataset. `job` stands for all that decides its rows; a run of the same job resumes."""

    _of_the_claimant = ("_destination",)

    def __init__(
        self,
        path: Location,
        schema: Schema,
        *,
        layout: Layout = Layout.PACKED,
        overwrite: bool = False,
        job: str | None = None,
    ) -> None:
        for column in schema.values():
            if fault := column_fault(column):
                raise ArgumentError(f"Cannot write {path}: {fault}. Correct the column.")
        self._schema, self._layout = schema, Layout(layout)
        self._tensors = [column for column in schema.values() if column.is_tensor]
        self._stored_names = names.stored_names(schema)
        self._records = schema.records_schema()
        self._fields = parquet_schema(schema, self._stored_names)
        self._destination = destination = (
            Destination(path, overwrite, job)
            if isinstance(path, Path)
            else BucketDestination(BucketFiles(path), overwrite, job)
        )
        self._files, self._writer, self.witness = destination.files, destination.writer, destination.witness

    def _begin(self) -> None:
        self.resumed = self._destination.begin()

    def _end(self, keeps_shards: bool) -> None:
        self._destination.end(keeps_shards)

    def keep(self, shard: ShardRecord) -> None:
        self._destination.keep(shard)

    def write_shard(
        self, number: int, batches: Iterable[Captures], parallel_map: ParallelMap, on_damage: OnDamage = stop
    ) -> ShardRecord:
        files, name = self._files, names.new_shard(number, self._writer)
        captures = CapturesWriter(self._fields)
        confirmed: set[str] = set()
        found_objects = False
        with contextlib.ExitStack() as stack:
            writers: dict[str, TensorFileWriter] = {}
            for column in self._tensors:
                file = names.tensor_file(self._stored_names[column.name], name)
                writers[column.name] = TensorFileWriter(files, file, column, self._layout)
                stack.callback(writers[column.name].close)
            for batch in batches:
                batch, encoded = self._encode_batch(batch, parallel_map, on_damage)
                found_objects = found_objects or has_objects(self._schema, batch)
                records = batch.records.select(self._records.names)
                indexes = [
                    index_array(writer.append([capture.cells[column] for capture in encoded]))
                    for column, writer in writers.items()
                ]
                captures.append(pa.Table.from_arrays([*records.columns, *indexes], schema=self._fields))
                confirmed.update(*(capture.confirmed for capture in encoded))
                del batch, encoded  # or two batches of pixels would be held while the next is made
            finished = {self._stored_names[column]: writer.finish() for column, writer in writers.items()}
        if not captures.rows:
            return ShardRecord(number, 0, {"confirmed": []})
        tensors = {stored: file for stored, file in finished.items() if file}
        shard = Shard(name, captures.rows, captures.finish(files, names.captures_file(name)), tensors)
        details = {"shard": shard_to_text(shard), "confirmed": sorted(confirmed)}
        return ShardRecord(number, shard.rows, details, has_objects=found_objects)

    def commit(
        self,
        shards: Sequence[ShardRecord],
        *,
        provenance: Sequence[Mapping[str, Any]] = (),
        skipped: Sequence[Skipped] = (),
    ) -> Schema:
        """The schema lacks the columns that no shard confirmed."""
        check_not_emptied(self._files, self._schema, shards)
        schema = self._schema.confirmed({name for record in shards for name in record.details["confirmed"]})
        kept = {self._stored_names[name] for name in schema}
        written = [
            shard._replace(tensors={name: file for name, file in shard.tensors.items() if name in kept})
            for record in sorted(shards, key=lambda record: record.number)
            if record.rows and (shard := shard_from_text(record.details["shard"]))
        ]
        no_objects = lacks_objects(schema, shards)
        manifest = Manifest(self._layout, schema, self._stored_names, written, provenance, skipped, no_objects).encode()
        files = [file for shard in written for file in shard.files]
        self._destination.commit(manifest, {file.name for file in files})
        self.bytes_written = len(manifest) + sum(file.size for file in files)
        return schema

    def _encode_batch(
        self, batch: Captures, parallel_map: ParallelMap, on_damage: OnDamage
    ) -> tuple[Captures, list[_EncodedCapture]]:
        """The records and tensors of the captures that can be read."""
        encode, rows = functools.partial(self._encode_capture, batch), range(len(batch))
        # What the GPU packed needs only its checksums, which take less time than handing them out.
        is_packed = all(isinstance(cell, UnsealedCell | None) for cells in batch.tensors.values() for cell in cells)
        results = list(map(encode, rows)) if is_packed else parallel_map(encode, rows)
        encoded = {}
        for row, result in enumerate(results):
            if isinstance(result, DataError):
                on_damage(batch.key(row), result)
            else:
                encoded[row] = result
        if len(encoded) < len(batch):
            batch = batch.take(list(encoded))
        return batch, list(encoded.values())

    def _encode_capture(self, batch: Captures, row: int) -> _EncodedCapture | DataError:
        # All of a capture's columns in one task, since cells that come from one file share its decoding.
        cells: dict[str, EncodedCell | None] = dict.fromkeys(column.name for column in self._tensors)
        confirmed = set()
        try:
            for column in self._tensors:
                if (cell := batch.tensors[column.name][row]) is None:
                    continue
                if fault := shape_fault(tuple(cell.shape), column):
                    raise _contradiction(batch.key(row), fault)
                if isinstance(cell, PackedCell) and self._can_copy(cell, column):
                    entry = cell.entry
                    cells[column.name] = EncodedCell(cell.stored_bytes(), entry.checksum, entry.shape, entry.packing)
                    continue
                if isinstance(cell, UnsealedCell):
                    cells[column.name] = EncodedCell(*cell.sealed(), cell.shape, cell.packing)
                    continue
                array = cell.read()
                if fault := shape_fault(array.shape, column) or _type_fault(array, column):
                    raise _contradiction(batch.key(row), fault)
                if column.provisional and (array != OPAQUE).any():
                    confirmed.add(column.name)
                cells[column.name] = self._encode(np.asarray(array, order="C"), column)
        except DataError as error:
            return error
        return _EncodedCapture(cells, frozenset(confirmed))

    def _can_copy(self, cell: PackedCell, column: Column) -> bool:
        """One that is cut in another way is packed anew, since cells that are cut alike decode faster together."""
        return (
            self._layout is Layout.PACKED
            and cell.dtype == element_dtype(column)
            and not column.provisional
            and cell.entry.packing[1:] == bands.cut_for(cell.shape, cell.dtype.itemsize, column.dims)
        )

    def _encode(self, array: Array, column: Column) -> EncodedCell:
        if self._layout is Layout.PACKED:
            data, packing = bands.pack(array, column.dims)
        else:
            data, packing = bands.as_bytes(array), bands.Packing()
        return _encoded(data, array.shape, packing)


def _encoded(data: Array, shape: tuple[int, ...], packing: bands.Packing) -> EncodedCell:
    return EncodedCell(data, xxhash.xxh3_64_intdigest(data.data), shape, packing)


def _type_fault(array: Array, column: Column) -> str | None:
    if array.dtype == element_dtype(column):
        return None
    return f"has elements of {array.dtype}, but column '{column.name}' holds {column.element_type}"


def _contradiction(key: Key, fault: str) -> DataError:
    return DataError(f"The tensor of {key} {fault}. Correct it, or leave that capture out.")
