"""Stored tensors: the index that finds one in its file, and reading it."""

import functools
import itertools
import math
import os
import threading
from abc import abstractmethod
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from gtpipe._integers import ceil_div
from gtpipe.errors import DataError
from gtpipe.perception.codecs import bands
from gtpipe.perception.codecs.bands import Packing
from gtpipe.perception.io.limits import MAX_TENSOR_BYTES
from gtpipe.perception.model.captures import Cell, filled
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.perception.model.values import numpy_view
from gtpipe.perception.store.files import Files, StoredFile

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

_thread = threading.local()


class Entry(NamedTuple):
    """Where a cell's bytes are, and what they decode to."""

    offset: int
    length: int
    checksum: int
    shape: tuple[int, ...]
    packing: Packing


_packing = functools.lru_cache(64)(Packing)


def index_array(entries: Sequence[Entry | None]) -> pa.Array:
    return pa.array([entry and (*entry[:-1], *entry.packing) for entry in entries], INDEX_TYPE)


def index_entries(index: pa.StructArray) -> list[Entry | None]:
    """The inverse of `index_array`. Raises ValueError if an entry lacks a value."""
    if index.null_count:
        present = iter(index_entries(index.drop_null()))
        return [next(present) if valid else None for valid in index.is_valid().to_pylist()]
    offsets, lengths, checksums, ends, axes, *packings = (field.tolist() for field in index_fields(index))
    shapes = [tuple(axes[start:end]) for start, end in itertools.pairwise(ends)]
    return list(map(Entry, offsets, lengths, checksums, shapes, map(_packing, *packings)))


def index_fields(index: pa.StructArray) -> list[Array]:
    """The fields of an index without nulls, with the shapes as two: where each ends, and all their axes."""
    *places, shapes, which, row_sizes, band_sizes = map(index.field, range(INDEX_TYPE.num_fields))
    return list(map(numpy_view, (*places, shapes.offsets, shapes.values, which, row_sizes, band_sizes)))


def element_dtype(column: Column) -> np.dtype[Any]:
    assert column.element_type is not None
    return column.element_type.dtype


def shape_fault(shape: tuple[int, ...], column: Column) -> str | None:
    """Why the column cannot hold a tensor of that shape, if it cannot."""
    if shape != column.shape and (
        len(shape) != len(column.shape)
        or any(got < 0 or wanted not in (None, got) for got, wanted in zip(shape, column.shape, strict=True))
    ):
        return f"has shape {shape}, but column '{column.name}' holds {column.shape}"
    # Empty axes are left out, or they would hide the others.
    if math.prod(filter(None, shape)) * element_dtype(column).itemsize > MAX_TENSOR_BYTES:
        return f"has shape {shape}, which is past the limit of 2 GiB for a tensor"
    return None


class Home:
    """The file that holds some cells."""

    def __init__(self, files: Files, file: StoredFile, column: Column) -> None:
        self.files, self.file, self.column = files, file, column
        self.path = os.fsencode(files.path_of(file)) if files.is_local else b""


class StoredCell(Cell):
    """A tensor in a dataset's file. Its claims are checked here, since callers allocate by its shape."""

    def __init__(self, home: Home, entry: Entry) -> None:
        self.home, self._files, self._file, column = home, home.files, home.file, home.column
        self.entry, self.shape, self.dtype = entry, entry.shape, element_dtype(column)
        size = math.prod(entry.shape) * self.dtype.itemsize
        is_plainly_right = entry.shape == column.shape and 0 < size <= MAX_TENSOR_BYTES
        if not is_plainly_right and (fault := shape_fault(entry.shape, column)):
            raise self._damaged(fault)
        if not (0 <= entry.offset <= entry.offset + entry.length <= self._file.size and self._could_hold(size)):
            raise self._damaged("has an index entry that cannot be right")

    def read(self, out: Array | None = None) -> Array:
        if out is None:
            out = np.empty(self.shape, self.dtype)
        if out.shape == self.shape and out.dtype == self.dtype and out.flags.carray:
            self._fill(bands.as_bytes(out))
        else:
            out[...] = self.read()
        return out

    def stored_bytes(self, out: Array | None = None) -> Array:
        """The cell as it is in the file, verified; in `out` if given."""
        if out is None:
            out = np.empty(self.entry.length, np.uint8)
        self._files.read_into(self._file, self.entry.offset, out)
        return self._verified(out)

    @abstractmethod
    def _could_hold(self, size: int) -> bool:
        """Whether the stored bytes could decode to `size` bytes."""

    @abstractmethod
    def _fill(self, out: Array) -> None:
        """Put the tensor's bytes in `out`."""

    def _verified(self, stored: Array) -> Array:
        if xxhash.xxh3_64_intdigest(stored.data) != self.entry.checksum:
            raise self._damaged("does not match its checksum")
        return stored

    def _damaged(self, fault: str) -> DataError:
        return self._files.damaged(self._file.name, f"the tensor at byte {self.entry.offset:,} {fault}")


class PlainCell(StoredCell):
    """A tensor stored as it is. Without `out` a disk's is mapped; with it, read straight there."""

    def read(self, out: Array | None = None) -> Array:
        if out is not None or not self._files.is_local:
            return super().read(out)
        stored = self._files.map(self._file)[self.entry.offset :][: self.entry.length]
        return self._verified(stored).view(self.dtype).reshape(self.shape)

    def _could_hold(self, size: int) -> bool:
        return size == self.entry.length

    def _fill(self, out: Array) -> None:
        self.stored_bytes(out)


class PackedCell(StoredCell):
    """A tensor stored as zstd bands. It is read, not mapped, so that resident memory stays flat."""

    def _could_hold(self, size: int) -> bool:
        return bands.can_unpack(self.entry.packing, self.entry.length, size)

    def read_rows(self, rows: range, out: Array) -> Array:
        if (out.shape, out.dtype) != (self.shape, self.dtype) or not (out.flags.carray and out.size):
            return self.read(out)
        self._fill(bands.as_bytes(out), range(rows.start * out[0].nbytes, rows.stop * out[0].nbytes))
        return out

    def undecodable(self) -> DataError:
        return self._damaged("does not decompress to its shape")

    def _fill(self, out: Array, needed: range | None = None) -> None:
        if not bands.unpack(self.stored_bytes(scratch(self.entry.length)), self.entry.packing, out, needed):
            raise self.undecodable()


class Unsealed:
    """Tensors that the GPU packed, end to end. Their tables lack the checksums, which the storing thread works out."""

    def __init__(self, stored: Array, bounds: Array, shape: tuple[int, ...], dtype: np.dtype[Any], packing: Packing):
        self.stored, self.bounds, self.shape, self.dtype, self.packing = stored, bounds, shape, dtype, packing
        self._sealing = threading.Lock()
        self._checksums: list[int] = []

    def checksum(self, row: int) -> int:
        with self._sealing:
            if not self._checksums:
                count = ceil_div(math.prod(self.shape) * self.dtype.itemsize, self.packing.band_size)
                self._checksums = bands.seal(self.stored, self.bounds, count)
        return self._checksums[row]

    def cells(self) -> list[Cell]:
        return [UnsealedCell(self, row) for row in range(len(self.bounds) - 1)]


class UnsealedCell(Cell):
    def __init__(self, packed: Unsealed, row: int) -> None:
        self._packed, self._row, self.shape, self.packing = packed, row, packed.shape, packed.packing
        self._stored = packed.stored[packed.bounds[row] : packed.bounds[row + 1]]

    def sealed(self) -> tuple[Array, int]:
        """Its bytes, and their checksum."""
        return self._stored, self._packed.checksum(self._row)

    def read(self, out: Array | None = None) -> Array:
        values = np.empty(self.shape, self._packed.dtype)
        bands.unpack(self._stored, self.packing, bands.as_bytes(values))
        return filled(out, values)


def scratch(size: int) -> Array:
    """Bytes that are this thread's until it asks again."""
    buffer: Array | None = getattr(_thread, "buffer", None)
    if buffer is None or len(buffer) < size:
        buffer = _thread.buffer = np.empty(size + size // 4, np.uint8)
    return buffer[:size]
