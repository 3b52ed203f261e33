"""Packed cells that are cut into bands alike, as one table. Compiled code and the GPU read these."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Self

import numpy as np
import pyarrow as pa

from gtpipe.perception.codecs import bands
from gtpipe.perception.codecs.bands import Packing
from gtpipe.perception.model.captures import AlikeCells
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.store.cells import Entry, Home, PackedCell, index_fields, scratch

# The table's columns. Only the rows from TOP to BOTTOM of a tensor's first axis will be looked at.
OFFSET, LENGTH, CHECKSUM, FILTER, FILE_SIZE, TOP, BOTTOM = range(7)
# Fewer cells are sooner made one by one.
_FEWEST = 2
# Reading this many bytes is worth a thread, and opening a cell's file takes as long as reading that many.
_SHARE_BYTES, _OPENING_BYTES = 2 << 20, 32 << 10


class PackedCells(AlikeCells):
    """`first` stands for all in its shape, its element type and the sizes of its rows and bands."""

    def __init__(self, first: PackedCell, homes: Sequence[Home], *columns: Array) -> None:
        """`columns` are the table's first four."""
        self.shape, self.dtype, self._homes = first.shape, first.dtype, homes
        _, self.row_size, self.band_size = first.entry.packing
        self.size = math.prod(self.shape) * self.dtype.itemsize
        """Of each cell, decoded."""
        self.table = np.zeros((len(homes), BOTTOM + 1), np.int64)
        for at, column in enumerate(columns):
            self.table[:, at] = column
        self.table[:, FILE_SIZE] = [home.file.size for home in homes]
        self.table[:, BOTTOM] = self.shape[0] if self.shape else 1

    @classmethod
    def of_index(cls, homes: Sequence[Home], index: pa.StructArray) -> Self | None:
        """None unless the entries are alike, and each is one that `PackedCell` accepts."""
        if index.null_count or len(index) < _FEWEST:
            return None
        offsets, lengths, checksums, ends, axes, filters, row_sizes, band_sizes = index_fields(index)
        shape = tuple(axes[ends[0] : ends[1]].tolist())
        if not all(map(_is_constant, (ends[1:] - ends[:-1], row_sizes, band_sizes))) or 0 in shape:
            return None
        if axes[ends[0] : ends[-1]].tobytes() != axes[ends[0] : ends[1]].tobytes() * len(index):
            return None
        packing = Packing(int(filters[0]), int(row_sizes[0]), int(band_sizes[0]))
        first = PackedCell(homes[0], Entry(int(offsets[0]), int(lengths[0]), int(checksums[0]), shape, packing))
        cells, shortest = cls(first, homes, offsets, lengths, checksums, filters), int(lengths.min())
        packings = (packing._replace(filter=which) for which in set(filters.tolist()))
        if not all(bands.can_unpack(each, shortest, cells.size) for each in packings):
            return None
        return cells if ((offsets >= 0) & (offsets <= cells.table[:, FILE_SIZE] - lengths)).all() else None

    @classmethod
    def of_cells(cls, cells: Sequence[object]) -> Self | None:
        """For cells of one shape and element type. None unless all are packed and cut alike."""
        packed = [cell for cell in cells if isinstance(cell, PackedCell)]
        if len(packed) < len(cells) or len({cell.entry.packing[1:] for cell in packed}) != 1 or 0 in packed[0].shape:
            return None
        columns = np.array([(*cell.entry[:3], cell.entry.packing.filter) for cell in packed], np.uint64).T
        return cls(packed[0], [cell.home for cell in packed], *columns)

    def __len__(self) -> int:
        return len(self._homes)

    def take(self, rows: slice | Sequence[int]) -> Self:
        taken = object.__new__(type(self))
        vars(taken).update(vars(self))  # `copy.copy` takes ten times as long
        if isinstance(rows, slice):
            taken._homes, taken.table = self._homes[rows], np.ascontiguousarray(self.table[rows])
        else:
            taken._homes, taken.table = [self._homes[row] for row in rows], self.table[list(rows)]
        return taken

    def cropped(self, bounds: Array) -> Self:
        """`bounds` has, for each cell, the first place of its first axis that will be looked at and the end."""
        cropped = self.take(range(len(self)))
        cropped.table[:, TOP:] = bounds
        return cropped

    def read_stored(self, starts: Array, out: Array, threads: int) -> list[Callable[[], None]]:
        """Put each cell's `stored_bytes` at its place of `out`. Gives tasks for those that compiled code has left."""
        from gtpipe.perception.store import bulk_read  # it loads numba

        assert out.flags.carray and (starts + self.table[:, LENGTH] <= out.nbytes).all()
        threads = min(threads, 1 + (int(self.table[:, LENGTH].sum()) + len(self) * _OPENING_BYTES) // _SHARE_BYTES)
        left = bulk_read.read(bulk_read.names_of(self._homes), self.table, starts, out, threads)

        def read(rows: Sequence[int]) -> None:
            for row in rows:
                self._cell(row).stored_bytes(out[starts[row] :][: self.table[row, LENGTH]])

        step = 1 + len(left) // threads
        return [functools.partial(read, left[at : at + step]) for at in range(0, len(left), step)]

    def read_into(self, out: Array) -> None:
        """Decode each cell into its row of `out`."""
        left: Sequence[int] = range(len(self))
        fits = out.shape == (len(self), *self.shape) and out.dtype == self.dtype and out.flags.carray
        if fits and self.size >= bands.LEAST_COMPILED_SIZE:
            from gtpipe.perception.store import bulk_read  # it loads numba

            stored, sizes = scratch(int(self.table[:, LENGTH].max(initial=0))), (self.row_size, self.band_size)
            left = bulk_read.unpack(bulk_read.names_of(self._homes), self.table, stored, *sizes, out)
        for row in left:
            self._cell(row).read_rows(range(*self.table[row, TOP:]), out[row, ...])

    def _cell(self, row: int) -> PackedCell:
        offset, length, checksum, which = self.table[row, :FILE_SIZE].tolist()
        packing = Packing(which, self.row_size, self.band_size)
        return PackedCell(self._homes[row], Entry(offset, length, checksum % 2**64, self.shape, packing))

    def undecodable(self, row: int) -> Exception:
        return self._cell(row).undecodable()


def _is_constant(values: Array) -> bool:
    return values.tobytes() == values[:1].tobytes() * len(values)
