"""A shard's capture values, stored as an Arrow IPC file inside its Parquet file, so that a query parses no JSON."""

import contextlib
from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import xxhash

from gtpipe.errors import DataError
from gtpipe.perception.io.storage import Storage, StoredFile
from gtpipe.perception.labels.capture_values import Part, columns_with_values, joined, origin_of, values_of
from gtpipe.perception.model.captures import Wanted
from gtpipe.perception.model.column_names import METRICS
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.store.manifest import ByteRange

# Metrics beyond this hold tensors or the like, which are not worth storing twice.
_MOST_BYTES = 64 << 20


class ValuesWriter:
    """Gathers the values of a shard's captures. It gives up on metrics that fit no table: readers then say why."""

    def __init__(self, schema: Schema) -> None:
        self._columns, self._size = columns_with_values(schema), 0
        self._parts: list[Part] | None = [] if self._columns else None

    def append(self, records: pa.Table) -> None:
        """Add rows."""
        parts, self._parts = self._parts, None
        if parts is not None:
            with contextlib.suppress(DataError):
                values = values_of(records, self._columns)
                self._size += sum(column.nbytes for column in values.values() if column is not None)
                self._parts = [*parts, (len(records), values)] if self._size <= _MOST_BYTES else None

    def finish(self) -> bytes:
        """Return the Arrow file, or nothing if there are no such columns or it gave up."""
        if self._parts is None:
            return b""
        try:
            table, sink = pa.table(joined(self._parts)).combine_chunks(), pa.BufferOutputStream()
        except DataError:
            return b""
        options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
        with pa.ipc.new_file(sink, table.schema, options=options) as writer:
            writer.write_table(table)
        return bytes(sink.getvalue())


def read_values(
    storage: Storage, file: StoredFile, place: ByteRange, rows: int, columns: Sequence[str], wanted: Wanted
) -> Part:
    """Read a shard's values that come from these columns. Only those that are wanted are decompressed."""
    content = np.empty(min(place.length, file.size), np.uint8)
    storage.read_into(file, place.offset, content)
    if xxhash.xxh3_64_intdigest(content.data) != place.checksum:
        raise storage.damaged(file.name, "its capture values do not match their checksum")
    try:
        names = pa.ipc.open_file(pa.py_buffer(content)).schema.names
        values = {name: None for name in names if origin_of(name) in columns}
        read = {name for name in values if wanted is None or name in wanted or origin_of(name) != METRICS}
        if not read:
            return rows, dict(values)
        fields = [at for at, name in enumerate(names) if name in read]
        options = pa.ipc.IpcReadOptions(included_fields=fields, use_threads=False)
        table = pa.ipc.open_file(pa.py_buffer(content), options=options).read_all()
        table.validate(full=True)
    except (pa.ArrowInvalid, OSError) as error:
        raise storage.damaged(file.name, f"its capture values cannot be read ({error})") from error
    if len(table) != rows:
        raise storage.damaged(file.name, f"it has capture values for {len(table):,} rows, not {rows:,}")
    return rows, values | dict(zip(table.column_names, table.columns, strict=True))
