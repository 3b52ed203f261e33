"""A dataset's packed tensors as a table, which compiled code and the GPU read without Python for each capture."""

import math
from abc import abstractmethod
from collections import defaultdict
from collections.abc import Callable, Hashable, Sequence
from typing import Self

import numpy as np
import pyarrow as pa

from gtpipe.perception.codecs import bands
from gtpipe.perception.codecs.packing import BOTTOM, JPEG, LEFT, LENGTH, OFFSET, RIGHT, TOP, Packing, as_bytes, grid_of
from gtpipe.perception.codecs.scratch import scratch
from gtpipe.perception.codecs.tile_format import TILE_ENTRY, TILE_HEIGHT
from gtpipe.perception.io.source_files import Damage
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.renumbering import Renumbering
from gtpipe.perception.model.tensor_column import PackedBytes, Piece, Rows, Shape, TensorColumn, array_to_fill, taken
from gtpipe.perception.store.cells import Entry, Home, could_hold, index_entries, index_fields

# Cells are read together up to this many bytes, since each read and each decoding hands over the GIL.
_READ_AT_ONCE = 16 << 20


class PackedColumn(TensorColumn):
    """Packed tensors of one shape that are cut alike. They may lie in several files and datasets.

    They are read and not mapped, so that resident memory stays flat and a file that is cut short is an error.
    """

    shape: Shape

    def __init__(self, homes: Sequence[Home], first: Entry, cells: Array) -> None:
        """`cells` has a row for each entry, which was checked: the table's columns from OFFSET to FILTER."""
        self.shape, self.dtype, self.homes, self._packing = first.shape, homes[0].dtype, homes, first.packing
        self.size = math.prod(self.shape) * self.dtype.itemsize
        """The bytes of each tensor, decoded."""
        self.renumberings: Sequence[Renumbering | None] = [None] * len(homes)
        """What is done to each tensor once it is decoded."""
        self._height, self._width = self._extent()
        self.table = np.empty((len(homes), RIGHT + 1), np.int64)
        """A row for each tensor, with the columns that `packing` names."""
        self.table[:, :TOP], self.table[:, TOP:] = cells, (0, self._height, 0, self._width)

    @classmethod
    def of_index(cls, homes: Sequence[Home], index: pa.StructArray) -> TensorColumn:
        """Make the column of an index without nulls. Raises DataError if an entry cannot be right."""
        alike = cls._of_alike(homes, index) if len(index) > 1 else None
        return alike or cls.of_entries(homes, index_entries(index))

    @classmethod
    def of_entries(cls, homes: Sequence[Home], entries: Sequence[Entry]) -> TensorColumn:
        """Make the column of these entries, checking them one by one."""
        rows_by_form, cells = defaultdict(list), []
        for row, (home, entry) in enumerate(zip(homes, entries, strict=True)):
            home.check(entry, is_packed=True)
            rows_by_form[entry.shape, _cut(entry.packing)].append(row)
            cells.append((*entry[:3], entry.packing.filter))
        signed = np.array(cells, np.uint64).view(np.int64)
        if len(rows_by_form) == 1:
            return _column(homes, entries[0], signed)
        pieces = [
            Piece(rows, _column(taken(homes, rows), entries[rows[0]], signed[rows])) for rows in rows_by_form.values()
        ]
        return cls.nulls(len(entries)).with_pieces(pieces)

    @staticmethod
    def _of_alike(homes: Sequence[Home], index: pa.StructArray) -> "PackedColumn | None":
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
        column = _column(homes, first, np.array([offsets, lengths, checksums.view(np.int64), filters], np.int64).T)
        for each in (packing._replace(filter=which) for which in set(filters.tolist())):
            if _cut(each) != _cut(packing) or not could_hold(each, int(lengths.min()), column.size, column.dtype):
                return None
        file_sizes = np.array([home.file.size for home in homes])
        return column if ((offsets >= 0) & (offsets <= file_sizes - lengths)).all() else None

    def __len__(self) -> int:
        return len(self.homes)

    def entry(self, row: int) -> Entry:
        offset, length, checksum, which = self.table[row, :TOP].tolist()
        return Entry(offset, length, checksum % 2**64, self.shape, self._packing._replace(filter=which))

    def take(self, rows: Rows) -> Self:
        table = np.ascontiguousarray(self.table[rows if isinstance(rows, slice) else list(rows)])
        return self._with(taken(self.homes, rows), table, taken(self.renumberings, rows))

    @property
    def join_key(self) -> Hashable:
        return self.shape, self.dtype, _cut(self._packing)

    def _joined(self, columns: Sequence[Self]) -> Self:
        return self._with(
            [home for column in columns for home in column.homes],
            np.concatenate([column.table for column in columns]),
            [each for column in columns for each in column.renumberings],
        )

    def cropped(self, bounds: Array) -> Self:
        if not (self.shape and self.size) or self._height % self.shape[0]:
            return self
        table = self.table.copy()
        table[:, TOP:LEFT] = bounds[:, :2].clip(0, self.shape[0]) * (self._height // self.shape[0])
        # Ids are renumbered in whole rows, which must then hold nothing else.
        if bounds.shape[1] > 2 and self.shape[:2] == (self._height, self._width) and not any(self.renumberings):
            table[:, LEFT:] = bounds[:, 2:].clip(0, self._width)
        return self._with(self.homes, table, self.renumberings)

    def renumbered(self, renumbering: Renumbering) -> TensorColumn:
        if any(self.renumberings):
            return super().renumbered(renumbering)
        table = self.table.copy()
        table[:, LEFT:] = 0, self._width
        return self._with(self.homes, table, [renumbering] * len(self))

    def _with(self, homes: Sequence[Home], table: Array, renumberings: Sequence[Renumbering | None]) -> Self:
        column = object.__new__(type(self))
        vars(column).update(vars(self))  # `copy.copy` takes ten times as long
        column.homes, column.table, column.renumberings = homes, table, renumberings
        return column

    def packed_bytes(self, row: int) -> PackedBytes | None:
        if self.renumberings[row]:
            return None
        entry = self.entry(row)
        return PackedBytes(self.dtype, entry.packing, lambda: (self._cell(row), entry.checksum))

    def read_into(self, out: Array) -> None:
        if out.shape != (len(self), *self.shape) or out.dtype != self.dtype or not out.flags.carray:
            super().read_into(out)
            return
        self._decode(as_bytes(out).reshape(len(self), self.size))
        for row, renumbering in enumerate(self.renumberings):
            if renumbering and self.size:
                renumbering.apply(out[row, ...].reshape(self._height, -1)[slice(*self.table[row, TOP:LEFT])])

    def undecodable(self, row: int) -> Exception:
        """Return the error for a cell whose checksum is right, and whose content is not."""
        return self.homes[row].damaged(self.entry(row), "does not decompress to its shape")

    def _read_row(self, row: int, out: Array | None) -> Array:
        values = array_to_fill(out, self.shape, self.dtype)
        (self.take([row]) if values is out else self._whole(row)).read_into(values[None])
        return values

    def _whole(self, row: int) -> Self:
        """Take one row, and undo any cropping."""
        column = self.take([row])
        column.table[0, TOP:] = 0, self._height, 0, self._width
        return column

    @abstractmethod
    def _extent(self) -> tuple[int, int]:
        """Count the rows and the columns in which the table's bounds are given."""

    @abstractmethod
    def _cell(self, row: int) -> Array:
        """Return a cell as it is in the file, verified."""

    @abstractmethod
    def _decode(self, out: Array) -> None:
        """Decode at least what is within the bounds of each tensor into its row of bytes."""


class ZstdColumn(PackedColumn):
    """Tensors in zstd bands, which only the CPU decodes."""

    def _extent(self) -> tuple[int, int]:
        return self.shape[0] if self.shape else 1, 1

    def _cell(self, row: int) -> Array:
        return self.homes[row].read(self.entry(row))

    def _decode(self, out: Array) -> None:
        line = self.size // max(self._height, 1)
        for row, (top, bottom) in enumerate(self.table[:, TOP:LEFT].tolist()):
            entry, needed = self.entry(row), range(top * line, bottom * line) if bottom - top < self._height else None
            if not bands.unpack(self.homes[row].read(entry, scratch(entry.length)), entry.packing, out[row], needed):
                raise self.undecodable(row)


class JpegColumn(ZstdColumn):
    """Images that are the JPEG files that their source had."""

    def _decode(self, out: Array) -> None:
        from gtpipe.perception.codecs.photos import decode_photo  # Pillow is slow to import

        for row in range(len(self)):
            if len(self.shape) != 3 or self.shape[2] != 3:
                raise self.undecodable(row)
            try:
                out[row] = decode_photo(self._cell(row).tobytes(), (self.shape[0], self.shape[1])).reshape(-1)
            except Damage:
                raise self.undecodable(row) from None


class TiledColumn(PackedColumn):
    """Tensors in tiles, which the CPU or the GPU decodes. The table's bounds are pixels of `grid`."""

    def __init__(self, homes: Sequence[Home], first: Entry, cells: Array) -> None:
        itemsize = homes[0].dtype.itemsize
        self.grid = grid_of(first.packing, math.prod(first.shape) * itemsize, itemsize)
        super().__init__(homes, first, cells)

    def reader(self, starts: Array, out: Array) -> Callable[[range], None]:
        """Return a function that puts some rows' cells at their starts in the bytes of `out`, and verifies them.

        Tiles outside a row's bounds may be left out. Several threads may call it, each for its own rows.
        """
        from gtpipe.perception.codecs import tiles  # it loads numba

        starts = np.ascontiguousarray(starts, np.int64)
        files = {home: home.storage.kept_open(home.file) for home in set(self.homes)}
        descriptors = np.array([file.number if (file := files[home]) else -1 for home in self.homes], np.int64)

        def read(rows: range) -> None:
            row = rows.start
            while row < rows.stop:
                # Files that are kept open are read in one call, since Python would hand over the GIL for each cell.
                if files[self.homes[row]]:
                    row = tiles.read_cells(out, starts, self.table, self.grid, descriptors, range(row, rows.stop))
                if row < rows.stop:
                    self._read_from_storage(row, int(starts[row]), out)
                    if not tiles.is_intact(out, starts, self.table, self.grid, row):
                        raise self.homes[row].mismatch(self.entry(row))
                    row += 1

        return read

    def _extent(self) -> tuple[int, int]:
        return self.grid.height, self.grid.width

    def _cell(self, row: int) -> Array:
        cell = np.empty(self.table[row, LENGTH], np.uint8)
        self._whole(row).reader(np.zeros(1, np.int64), cell)(range(1))
        return cell

    def _decode(self, out: Array) -> None:
        from gtpipe.perception.codecs import tiles  # it loads numba

        longest = max(self.table[:, LENGTH].tolist(), default=1)
        count = max(_READ_AT_ONCE // longest, 1)
        for first in range(0, len(self), count):
            part = self if len(self) <= count else self.take(slice(first, first + count))
            stored = scratch(len(part) * longest)
            starts = np.arange(0, len(stored), longest, dtype=np.int64)
            part.reader(starts, stored)(range(len(part)))
            if (row := tiles.decode_cells(stored, starts, part.table, self.grid, out[first:][:count])) < len(part):
                raise part.undecodable(row)

    def _read_from_storage(self, row: int, start: int, out: Array) -> None:
        """Read a cell, unverified. If it is cropped, that is its table and then the bands that are needed."""
        home, grid, about = self.homes[row], self.grid, self.table[row].tolist()
        if not 0 <= start <= len(out) - about[LENGTH]:
            raise ValueError("The cells do not fit in their buffer.")
        cell, first, end = out[start:], 0, about[LENGTH]
        # From a bucket, the whole cell is on its way already.
        if home.storage.is_local and 0 < about[BOTTOM] - about[TOP] <= grid.height - TILE_HEIGHT:
            home.storage.read_into(home.file, about[OFFSET], cell[: grid.table_size])
            entries = cell[: grid.tiles * TILE_ENTRY.itemsize].view(TILE_ENTRY).reshape(-1, grid.across)
            first, _, _ = entries[about[TOP] // TILE_HEIGHT, 0].item()
            last, length, _ = entries[(about[BOTTOM] - 1) // TILE_HEIGHT, -1].item()
            end = min(last + length, end)
        home.storage.read_into(home.file, about[OFFSET] + first, cell[first:end])


def _column(homes: Sequence[Home], first: Entry, cells: Array) -> PackedColumn:
    if first.packing == JPEG:
        return JpegColumn(homes, first, cells)
    return (TiledColumn if first.packing.is_tiled else ZstdColumn)(homes, first, cells)


def _cut(packing: Packing) -> Hashable:
    """Return what cells must share to be in one column. zstd cells may differ in their filter."""
    return packing if packing.is_tiled or packing == JPEG else packing[1:]


def _is_constant(values: Array) -> bool:
    return values.tobytes() == values[:1].tobytes() * len(values)
