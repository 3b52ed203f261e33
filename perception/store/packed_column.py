"""A dataset's packed tensors as a table, which compiled code and the GPU read without Python for each capture."""

import functools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Self

import numpy as np
import pyarrow as pa

from gtpipe.perception.codecs import bands
from gtpipe.perception.codecs.bands import BOTTOM, FILE_SIZE, LENGTH, TOP, Packing
from gtpipe.perception.codecs.scratch import scratch
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.renumbering import Renumbering
from gtpipe.perception.model.tensor_column import PackedBytes, Piece, Rows, Shape, TensorColumn, array_to_fill, taken
from gtpipe.perception.store.cells import Entry, Home, index_entries, index_fields

# Reading this many bytes is worth a thread, and opening a cell's file takes as long as reading that many.
_SHARE_BYTES, _OPENING_BYTES = 2 << 20, 32 << 10


class PackedColumn(TensorColumn):
    """Packed tensors of one shape that are cut into bands alike. They may lie in several files and datasets.

    They are read and not mapped, so that resident memory stays flat.
    """

    shape: Shape

    def __init__(self, homes: Sequence[Home], first: Entry, table: Array) -> None:
        """`table` has a row for each entry, which was checked, with the columns that `bands` names."""
        self.shape, self.dtype, self.homes, self.table = first.shape, homes[0].dtype, homes, table
        _, self.row_size, self.band_size = first.packing
        self.size = math.prod(self.shape) * self.dtype.itemsize
        """The bytes of each tensor, decoded."""
        self.renumberings: Sequence[Renumbering | None] = [None] * len(homes)
        """What is done to each tensor once it is decoded."""
        self._height = _height(self.shape)

    @classmethod
    def of_index(cls, homes: Sequence[Home], index: pa.StructArray) -> TensorColumn:
        """Make the column of an index without nulls. Raises DataError if an entry cannot be right."""
        alike = cls._of_alike(homes, index) if len(index) > 1 else None
        return alike or cls.of_entries(homes, index_entries(index))

    @classmethod
    def of_entries(cls, homes: Sequence[Home], entries: Sequence[Entry]) -> TensorColumn:
        """Make the column of these entries, checking them one by one."""
        rows_by_form, table = defaultdict(list), []
        for row, (home, entry) in enumerate(zip(homes, entries, strict=True)):
            home.check(entry, is_packed=True)
            rows_by_form[entry.shape, entry.packing[1:]].append(row)
            table.append((*entry[:3], entry.packing.filter, home.file.size, 0, _height(entry.shape)))
        signed = np.array(table, np.uint64).view(np.int64)
        if len(rows_by_form) == 1:
            return cls(homes, entries[0], signed)
        pieces = [
            Piece(rows, cls(taken(homes, rows), entries[rows[0]], signed[rows])) for rows in rows_by_form.values()
        ]
        return cls.nulls(len(entries)).with_pieces(pieces)

    @classmethod
    def _of_alike(cls, homes: Sequence[Home], index: pa.StructArray) -> Self | None:
        """Check all entries at once. Returns None unless they are alike and all could be right."""
        offsets, lengths, checksums, ends, axes, filters, row_sizes, band_sizes = index_fields(index)
        shape = axes[ends[0] : ends[1]]
        if not all(map(_is_constant, (ends[1:] - ends[:-1], row_sizes, band_sizes))):
            return None
        if axes[ends[0] : ends[-1]].tobytes() != shape.tobytes() * len(index):
            return None
        packing = Packing(int(filters[0]), int(row_sizes[0]), int(band_sizes[0]))
        first = Entry(int(offsets[0]), int(lengths[0]), int(checksums[0]), tuple(shape.tolist()), packing)
        homes[0].check(first, is_packed=True)
        table = np.empty((len(homes), BOTTOM + 1), np.int64)
        for at, values in enumerate((offsets, lengths, checksums, filters)):
            table[:, at] = values
        table[:, FILE_SIZE] = [home.file.size for home in homes]
        table[:, TOP:] = 0, _height(first.shape)
        column, shortest = cls(homes, first, table), int(lengths.min())
        packings = (packing._replace(filter=which) for which in set(filters.tolist()))
        if not all(bands.can_unpack(each, shortest, column.size) for each in packings):
            return None
        return column if ((offsets >= 0) & (offsets <= column.table[:, FILE_SIZE] - lengths)).all() else None

    def __len__(self) -> int:
        return len(self.homes)

    def entry(self, row: int) -> Entry:
        offset, length, checksum, which = self.table[row, :FILE_SIZE].tolist()
        return Entry(offset, length, checksum % 2**64, self.shape, Packing(which, self.row_size, self.band_size))

    def take(self, rows: Rows) -> Self:
        table = np.ascontiguousarray(self.table[rows if isinstance(rows, slice) else list(rows)])
        return self._with(taken(self.homes, rows), table, taken(self.renumberings, rows))

    @property
    def join_key(self) -> Hashable:
        return self.shape, self.dtype, self.row_size, self.band_size

    def _joined(self, columns: Sequence[Self]) -> Self:
        return self._with(
            [home for column in columns for home in column.homes],
            np.concatenate([column.table for column in columns]),
            [each for column in columns for each in column.renumberings],
        )

    def cropped(self, bounds: Array) -> Self:
        table = self.table.copy()
        table[:, TOP:] = bounds
        return self._with(self.homes, table, self.renumberings)

    def renumbered(self, renumbering: Renumbering) -> TensorColumn:
        if any(self.renumberings):
            return super().renumbered(renumbering)
        return self._with(self.homes, self.table, [renumbering] * len(self))

    def _with(self, homes: Sequence[Home], table: Array, renumberings: Sequence[Renumbering | None]) -> Self:
        column = object.__new__(type(self))
        vars(column).update(vars(self))  # `copy.copy` takes ten times as long
        column.homes, column.table, column.renumberings = homes, table, renumberings
        return column

    def packed_bytes(self, row: int) -> PackedBytes | None:
        if self.renumberings[row]:
            return None
        home, entry = self.homes[row], self.entry(row)
        return PackedBytes(self.dtype, entry.packing, lambda: (home.read(entry), entry.checksum))

    def read_packed(self, starts: Array, out: Array, threads: int) -> list[Callable[[], None]]:
        """Put each row's packed bytes at its start in `out`. Returns tasks for the rows that compiled code has left."""
        from gtpipe.perception.codecs import bulk_read  # it loads numba

        lengths = self.table[:, LENGTH]
        if not out.flags.carray or (starts < 0).any() or (starts + lengths > out.nbytes).any():
            raise ValueError("The cells do not fit in `out`.")
        threads = min(threads, 1 + (int(lengths.sum()) + len(self) * _OPENING_BYTES) // _SHARE_BYTES)
        left = bulk_read.read([home.path for home in self.homes], self.table, starts, out, threads)

        def read(rows: Sequence[int]) -> None:
            for row in rows:
                self.homes[row].read(self.entry(row), out[starts[row] :][: lengths[row]])

        step = 1 + len(left) // threads
        return [functools.partial(read, left[at : at + step]) for at in range(0, len(left), step)]

    def read_into(self, out: Array) -> None:
        fits = out.shape == (len(self), *self.shape) and out.dtype == self.dtype and out.flags.carray
        if not fits or self.size < bands.LEAST_COMPILED_SIZE:
            super().read_into(out)
            return
        from gtpipe.perception.codecs import bulk_read  # it loads numba

        paths, stored = [home.path for home in self.homes], scratch(int(self.table[:, LENGTH].max(initial=0)))
        for row in bulk_read.unpack(paths, self.table, stored, self.row_size, self.band_size, out):
            self._unpack(row, out[row], *self.table[row, TOP:].tolist())
        for row, renumbering in enumerate(self.renumberings):
            if renumbering:
                renumbering.apply(out[row, self.table[row, TOP] : self.table[row, BOTTOM]])

    def undecodable(self, row: int) -> Exception:
        """Return the error for a cell whose checksum is right, and whose bands are not."""
        return self.homes[row].damaged(self.entry(row), "does not decompress to its shape")

    def _read_row(self, row: int, out: Array | None) -> Array:
        values = array_to_fill(out, self.shape, self.dtype)
        top, bottom = self.table[row, TOP:].tolist() if values is out else (0, self._height)
        self._unpack(row, values, top, bottom)
        if renumbering := self.renumberings[row]:
            renumbering.apply(np.atleast_1d(values)[top:bottom])
        return values

    def _unpack(self, row: int, out: Array, top: int, bottom: int) -> None:
        """Decode the bands that hold `out[top:bottom]`."""
        entry, needed = self.entry(row), None
        if bottom - top < self._height:
            line = self.size // self._height
            needed = range(top * line, bottom * line)
        stored = self.homes[row].read(entry, scratch(entry.length))
        if not bands.unpack(stored, entry.packing, bands.as_bytes(out), needed):
            raise self.undecodable(row)


def _height(shape: Shape) -> int:
    return shape[0] if shape else 1


def _is_constant(values: Array) -> bool:
    return values.tobytes() == values[:1].tobytes() * len(values)
