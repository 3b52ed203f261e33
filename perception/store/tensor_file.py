"""Writing one tensor column of one shard as an Arrow IPC file, and noting where each cell lands."""

import itertools
import json
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from gtpipe.perception.codecs import bands
from gtpipe.perception.codecs.packing import JPEG, Packing, as_bytes, grid_of, tile_packing
from gtpipe.perception.io.storage import NewFile, Storage, StoredFile
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.schema import Column
from gtpipe.perception.model.tensor_column import PackedBytes
from gtpipe.perception.model.values import arrow_view, numpy_view
from gtpipe.perception.store.cells import INDEX_TYPE, Entry, element_dtype
from gtpipe.perception.store.manifest import Layout

# Small cells share a record batch, which may cost a copy. A large one has its own, and is not copied.
_RECORD_BATCH_SIZE = 8 * 1024 * 1024

_PACKED_FIELDS = [INDEX_TYPE.field(name) for name in ("shape", "checksum", *Packing._fields)]


class EncodedCell(NamedTuple):
    """A tensor's bytes as they will be stored."""

    data: Array
    checksum: int
    shape: tuple[int, ...]
    packing: Packing


def encoded_cell(array: Array, column: Column, layout: Layout) -> EncodedCell:
    """Encode a C-contiguous array."""
    if layout is Layout.PACKED and (packing := tile_packing(array.shape, array.itemsize, column.dims)):
        from gtpipe.perception.codecs import tiles  # it loads numba

        cell = tiles.encode(as_bytes(array), grid_of(packing, array.nbytes, array.itemsize))
        return EncodedCell(*cell, array.shape, packing)
    data, packing = (as_bytes(array), Packing()) if layout is Layout.PLAIN else bands.pack(array, column.dims)
    return EncodedCell(data, xxhash.xxh3_64_intdigest(data.data), array.shape, packing)


def copied_cell(packed: PackedBytes, shape: tuple[int, ...], column: Column, layout: Layout) -> EncodedCell | None:
    """Return a tensor's packed bytes, if they are a JPEG or have the form in which `encoded_cell` would pack it.

    A tensor that is cut in another way is packed anew, since cells that are cut alike decode faster together.
    """
    packing, form = Packing(*packed.packing), (shape, packed.dtype.itemsize, column.dims)
    if layout is Layout.PLAIN or packed.dtype != element_dtype(column):
        return None
    if packing == JPEG:
        is_alike = True
    elif layout is Layout.PACKED and (tiled := tile_packing(*form)):
        is_alike = packing == tiled
    else:
        is_alike = not packing.is_tiled and packing[1:] == bands.cut_for(*form)
    return EncodedCell(*packed.read(), shape, packing) if is_alike else None


class TensorFileWriter:
    """Appends cells, one row each. A column that stays null throughout gets no file."""

    def __init__(self, storage: Storage, name: str, column: Column, layout: Layout) -> None:
        self._storage, self._name, self._column, self._layout = storage, name, column, layout
        self._file: NewFile | None = None
        self._leading_nulls = 0
        self._filler_size = 0
        if layout is not Layout.PLAIN:
            fields = [*_PACKED_FIELDS, pa.field("data", pa.large_binary())]
        elif None in column.shape:
            fields = [_variable_shape_field(column)]
        else:
            tensor = pa.fixed_shape_tensor(_value_type(column), column.shape, list(column.dims) or None)
            fields = [pa.field("tensor", tensor)]
            # A null takes its full room in a fixed-size list.
            self._filler_size = tensor.storage_type.list_size * element_dtype(column).itemsize
        about = {"column": column.name, "element_type": str(column.element_type), "layout": layout.value}
        self._schema = pa.schema(fields, {"gtpipe": json.dumps(about)})

    def append(self, cells: Sequence[EncodedCell | None]) -> list[Entry | None]:
        """Write the cells, and return where each one is."""
        if self._file is None:
            if not any(cells):
                self._leading_nulls += len(cells)
                return [None] * len(cells)
            self._file = self._storage.create(self._name)
            self._sink = _Sink(self._file)
            self._writer = pa.ipc.new_file(self._sink, self._schema)
            self.append([None] * self._leading_nulls)
        return [entry for group in self._groups(cells) for entry in self._write(group)]

    def finish(self) -> StoredFile | None:
        """Complete the file, if there is one."""
        if self._file is None:
            return None
        self._writer.close()
        return self._file.finish()

    def close(self) -> None:
        """Let go of the file, finished or not."""
        if self._file is not None:
            self._file.close()

    def _groups(self, cells: Sequence[EncodedCell | None]) -> Iterator[list[EncodedCell | None]]:
        group: list[EncodedCell | None] = []
        total = 0
        for cell in cells:
            size = len(cell.data) if cell else self._filler_size
            if group and total + size > _RECORD_BATCH_SIZE:
                yield group
                group, total = [], 0
            group.append(cell)
            total += size
        if group:
            yield group

    def _write(self, cells: Sequence[EncodedCell | None]) -> list[Entry | None]:
        parts = [cell.data if cell else np.zeros(self._filler_size, np.uint8) for cell in cells]
        data = pa.py_buffer(_end_to_end(parts))
        offsets = np.array([0, *itertools.accumulate(map(len, parts))], np.int64)
        columns = self._plain_columns if self._layout is Layout.PLAIN else self._packed_columns
        batch = pa.RecordBatch.from_arrays(columns(cells, offsets, data), schema=self._schema)
        self._sink.positions.clear()
        self._writer.write_batch(batch)
        start = self._sink.positions[data.address] if data.size else 0
        return [
            Entry(start + offset, len(cell.data), cell.checksum, cell.shape, cell.packing) if cell else None
            for cell, offset in zip(cells, offsets[:-1].tolist(), strict=True)
        ]

    def _packed_columns(self, cells: Sequence[EncodedCell | None], offsets: Array, data: pa.Buffer) -> list[pa.Array]:
        rows = [cell and (cell.shape, cell.checksum, *cell.packing) for cell in cells]
        buffers = [_validity(cells), pa.py_buffer(offsets), data]
        return [
            *pa.array(rows, pa.struct(_PACKED_FIELDS)).flatten(),
            pa.Array.from_buffers(pa.large_binary(), len(cells), buffers),
        ]

    def _plain_columns(self, cells: Sequence[EncodedCell | None], offsets: Array, data: pa.Buffer) -> list[pa.Array]:
        tensor, shape = self._schema.field("tensor").type, self._column.shape
        ends = offsets // element_dtype(self._column).itemsize
        values = pa.Array.from_buffers(_value_type(self._column), ends[-1], [None, data])
        if None in shape:
            shapes = [cell.shape if cell else [length or 0 for length in shape] for cell in cells]
            children = [
                pa.ListArray.from_arrays(ends.astype(np.int32), values),
                pa.array(shapes, tensor.field("shape").type),
            ]
            return [pa.Array.from_buffers(tensor, len(cells), [_validity(cells)], children=children)]
        storage = pa.Array.from_buffers(tensor.storage_type, len(cells), [_validity(cells)], children=[values])
        return [pa.ExtensionArray.from_storage(tensor, storage)]


class _Sink:
    """A file as Arrow's writer wants it. Arrow does not say where it puts a buffer, so this watches."""

    closed = False

    def __init__(self, file: NewFile) -> None:
        self._file = file
        self.positions: dict[int, int] = {}
        """Where in the file each buffer went, by its address."""

    def write(self, content: bytes | pa.Buffer) -> None:
        if isinstance(content, pa.Buffer):
            self.positions[content.address] = self._file.size
        self._file.write(content)


def _end_to_end(parts: Sequence[Array]) -> Array:
    """Join bytes, with no copy if they lie end to end already."""
    if len(parts) == 1:
        return parts[0]
    if isinstance(whole := parts[0].base, np.ndarray) and all(part.base is whole for part in parts):
        buffers = map(pa.py_buffer, parts)  # NumPy takes several times as long to tell an address
        if all(one.address + one.size == other.address for one, other in itertools.pairwise(buffers)):
            return np.lib.stride_tricks.as_strided(parts[0], [sum(map(len, parts))], [1])
    # In one piece of work, since `np.concatenate` would hand over the GIL for each part.
    return numpy_view(pa.concat_arrays([arrow_view(part, pa.uint8()) for part in parts]))


def _value_type(column: Column) -> pa.DataType:
    # Arrow's own bool is one bit, and its tensor types cannot turn it into an array.
    is_bool = column.element_type is ElementType.BOOL
    return pa.uint8() if is_bool else pa.from_numpy_dtype(element_dtype(column))


def _variable_shape_field(column: Column) -> pa.Field:
    # pyarrow has no constructor for this type, but makes it from the metadata when it reads the file.
    storage = {"data": pa.list_(_value_type(column)), "shape": pa.list_(pa.int32(), len(column.shape))}
    about: dict[str, object] = {"uniform_shape": [length and int(length) for length in column.shape]}
    if column.dims:
        about["dim_names"] = column.dims
    metadata = {
        "ARROW:extension:name": "arrow.variable_shape_tensor",
        "ARROW:extension:metadata": json.dumps(about),
    }
    return pa.field("tensor", pa.struct(storage), metadata=metadata)


def _validity(cells: Sequence[EncodedCell | None]) -> pa.Buffer:
    return pa.py_buffer(np.packbits([cell is not None for cell in cells], bitorder="little"))
