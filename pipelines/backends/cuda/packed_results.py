"""Tensors that the GPU packed, on the host. They lack only their checksums, which the storing thread works out."""

import functools
import itertools
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from gtpipe._integers import ceil_div
from gtpipe.perception.codecs import bands
from gtpipe.perception.codecs.bands import TABLE_ENTRY, Packing
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.tensor_column import PackedBytes, Rows, Shape, TensorColumn, array_to_fill, taken


class PackedStack:
    """Cells that lie end to end in `stored`, between `bounds`. Their tables of bands have only the lengths."""

    def __init__(self, stored: Array, bounds: Array, shape: Shape, dtype: np.dtype[Any], packing: Packing) -> None:
        self._stored, self.bounds, self.shape, self.dtype, self.packing = stored, bounds, shape, dtype, packing
        self._lock = threading.Lock()
        self._checksums: list[int] = []

    def cell(self, row: int) -> Array:
        return self._stored[self.bounds[row] : self.bounds[row + 1]]

    def finished(self, row: int) -> tuple[Array, int]:
        """Return a cell's bytes and their checksum. The first call fills in the tables of all the cells."""
        with self._lock:
            self._checksums = self._checksums or self._add_checksums()
        return self.cell(row), self._checksums[row]

    def _add_checksums(self) -> list[int]:
        from gtpipe.pipelines.backends.cuda import checksums  # it loads numba

        count = ceil_div(math.prod(self.shape) * self.dtype.itemsize, self.packing.band_size)
        if (compiled := checksums.add_checksums(self._stored, self.bounds, count)) is not None:
            return compiled
        cells = [self.cell(row) for row in range(len(self.bounds) - 1)]
        for cell in cells:
            table = cell[: count * TABLE_ENTRY.itemsize].view(TABLE_ENTRY)
            places = itertools.pairwise(itertools.accumulate(table["length"].tolist(), initial=table.nbytes))
            table["checksum"] = [xxhash.xxh3_64_intdigest(cell.data[start:end]) for start, end in places]
        return [xxhash.xxh3_64_intdigest(cell.data) for cell in cells]


class PackedResults(TensorColumn):
    """Some rows of a packed stack; by default, all."""

    is_packed_in_memory = True

    def __init__(self, stack: PackedStack, rows: Sequence[int] | None = None) -> None:
        self._stack, self.shape = stack, stack.shape
        self._rows = range(len(stack.bounds) - 1) if rows is None else rows

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, rows: Rows) -> "PackedResults":
        return PackedResults(self._stack, taken(self._rows, rows))

    def packed_bytes(self, row: int) -> PackedBytes:
        stack = self._stack
        return PackedBytes(stack.dtype, stack.packing, functools.partial(stack.finished, self._rows[row]))

    def _read_row(self, row: int, out: Array | None) -> Array:
        stack = self._stack
        values = array_to_fill(out, stack.shape, stack.dtype)
        bands.unpack(stack.cell(self._rows[row]), stack.packing, bands.as_bytes(values))
        return values
