"""A cell is one tensor's bytes in a dataset's file. This module has the index that finds a cell, and reads it."""

import functools
import itertools
import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from gtpipe.errors import DataError
from gtpipe.perception.codecs import bands
from gtpipe.perception.codecs.packing import JPEG, Packing, as_bytes, could_be_tiles
from gtpipe.perception.io.limits import MAX_TENSOR_BYTES
from gtpipe.perception.io.storage import Storage, StoredFile
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.perception.model.tensor_column import LazyTensor, array_to_fill
from gtpipe.perception.model.values import numpy_view

INDEX_TYPE = pa.struct(
    {
        "offset": pa.int64(),
        "length": pa.int64(),
        "checksum": pa.uint64(),
        "shape": pa.list_(pa.int32()),
        "filter": pa.uint8(),
        "row_size": pa.int32(),
        "band_size": pa.int32(),
    }
)


class Entry(NamedTuple):
    """Where a cell's bytes are, and what they decode to."""

    offset: int
    length: int
    checksum: int
    shape: tuple[int, ...]
    packing: Packing


_packing = functools.lru_cache(64)(Packing)


def index_array(entries: Sequence[Entry | None]) -> pa.Array:
    """Turn entries into the index, as the captures file stores it."""
    return pa.array([entry and (*entry[:-1], *entry.packing) for entry in entries], INDEX_TYPE)


def index_entries(index: pa.StructArray) -> list[Entry]:
    """Turn an index without nulls back into entries. Raises ArrowInvalid if an entry lacks a value."""
    offsets, lengths, checksums, ends, axes, *packings = (field.tolist() for field in index_fields(index))
    shapes = [tuple(axes[start:end]) for start, end in itertools.pairwise(ends)]
    return list(map(Entry, offsets, lengths, checksums, shapes, map(_packing, *packings)))


def index_fields(index: pa.StructArray) -> list[Array]:
    """Return the fields of an index without nulls. The shapes are two: where each ends, and all their axes."""
    *places, shapes, which, row_sizes, band_sizes = map(index.field, range(INDEX_TYPE.num_fields))
    return list(map(numpy_view, (*places, shapes.offsets, shapes.values, which, row_sizes, band_sizes)))


def element_dtype(column: Column) -> np.dtype[Any]:
    assert column.element_type is not None
    return column.element_type.dtype


def shape_fault(shape: tuple[int, ...], column: Column) -> str | None:
    """Say why the column cannot hold a tensor of that shape, if it cannot."""
    if shape != column.shape and (
        len(shape) != len(column.shape)
        or any(got < 0 or wanted not in (None, got) for got, wanted in zip(shape, column.shape, strict=True))
    ):
        return f"has shape {shape}, but column '{column.name}' holds {column.shape}"
    # Empty axes are left out, or they would hide the others.
    if math.prod(filter(None, shape)) * element_dtype(column).itemsize > MAX_TENSOR_BYTES:
        return f"has shape {shape}, which is past the limit of 2 GiB for a tensor"
    return None


def could_hold(packing: Packing, length: int, size: int, dtype: np.dtype[Any]) -> bool:
    """Say whether `length` stored bytes, packed that way, could be a tensor of `size` bytes."""
    if packing == JPEG:
        return dtype == np.uint8 and length > 0
    if packing.is_tiled:
        return could_be_tiles(packing, length, size, dtype.itemsize)
    return bands.can_unpack(packing, length, size)


class Home:
    """The file that holds one column's cells of one shard."""

    def __init__(self, storage: Storage, file: StoredFile, column: Column) -> None:
        self.storage, self.file, self._column, self.dtype = storage, file, column, element_dtype(column)

    def check(self, entry: Entry, is_packed: bool) -> None:
        """Raise if an entry cannot be right. This comes first, since callers allocate by its shape."""
        size = math.prod(entry.shape) * self.dtype.itemsize
        is_plainly_right = entry.shape == self._column.shape and 0 < size <= MAX_TENSOR_BYTES
        if not is_plainly_right and (fault := shape_fault(entry.shape, self._column)):
            raise self.damaged(entry, fault)
        fits = could_hold(entry.packing, entry.length, size, self.dtype) if is_packed else entry.length == size
        if not (fits and 0 <= entry.offset <= entry.offset + entry.length):
            raise self.damaged(entry, "has an index entry that cannot be right")
        if entry.offset + entry.length > self.file.size:
            raise self.damaged(entry, "runs past the end of the file")

    def read(self, entry: Entry, out: Array | None = None) -> Array:
        """Return a cell that is not tiled as it is in the file, verified, in `out` if it is given."""
        if out is None:
            out = np.empty(entry.length, np.uint8)
        self.storage.read_into(self.file, entry.offset, out)
        return self._verified(entry, out)

    def plain_tensor(self, entry: Entry) -> LazyTensor:
        """Return a tensor that is stored as it is. It is read straight into `out`, and otherwise mapped."""
        self.check(entry, is_packed=False)

        def read(out: Array | None) -> Array:
            if out is None:
                stored = self.storage.view(self.file, entry.offset, entry.length)
                return self._verified(entry, stored).view(self.dtype).reshape(entry.shape)
            values = array_to_fill(out, entry.shape, self.dtype)
            self.read(entry, as_bytes(values))
            return values

        return LazyTensor(entry.shape, read)

    def damaged(self, entry: Entry, fault: str) -> DataError:
        return self.storage.damaged(self.file.name, f"the tensor at byte {entry.offset:,} {fault}")

    def mismatch(self, entry: Entry) -> DataError:
        return self.damaged(entry, "does not match its checksum")

    def _verified(self, entry: Entry, stored: Array) -> Array:
        if xxhash.xxh3_64_intdigest(stored.data) != entry.checksum:
            raise self.mismatch(entry)
        return stored
