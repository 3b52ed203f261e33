"""Cells that spare decoding, and reading many cells into one array."""

import functools
import threading
from collections.abc import Sequence

from gtpipe.perception.model.captures import ArrayCell, Cell, Cells
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.store.packed_cells import PackedCells

# Captures smaller than this share a task, so that handing out tasks costs little beside doing them.
_TASK_BYTES = 1 << 20
# A task's pixels push its Python out of the cache, and threads wait for the GIL. That costs more than outgrowing the
# cache does, so tasks grow to this size while each thread still gets two.
_LARGE_TASK_BYTES = 40 << 20
# More threads than this need large tasks most, and find enough in the other groups that are under way.
_MOST_THREADS = 16


class SparingCell(Cell):
    """Another cell, read with less work for the CPU. The GPU decodes `whole` instead."""

    def __init__(self, whole: Cell) -> None:
        self.whole, self.shape = whole, whole.shape


class SharedCell(SparingCell):
    """A cell that several rows read, decoded once."""

    def __init__(self, cell: Cell) -> None:
        super().__init__(cell.whole if isinstance(cell, SharedCell) else cell)
        self._decoding, self._decoded = threading.Lock(), functools.cache(lambda: ArrayCell(cell.read()))

    def read(self, out: Array | None = None) -> Array:
        with self._decoding:
            decoded = self._decoded()
        return decoded.read(out)


class _CroppedCell(SparingCell):
    """A cell of which only some rows will be looked at."""

    def __init__(self, cell: Cell, rows: range) -> None:
        super().__init__(cell)
        self._rows = rows

    def read(self, out: Array | None = None) -> Array:
        return self.whole.read() if out is None else self.whole.read_rows(self._rows, out)


def cropped(cells: Sequence[Cell], bounds: Array) -> Cells:
    """`bounds` has, for each cell, the first row that will be looked at and the end."""
    if isinstance(cells, PackedCells):
        return cells.cropped(bounds)
    pairs = zip(cells, bounds.tolist(), strict=True)
    return [cell if isinstance(cell, SharedCell) else _CroppedCell(cell, range(*rows)) for cell, rows in pairs]


def task_slices(count: int, bytes_each: int, threads: int = _MOST_THREADS) -> list[slice]:
    size, fewest = max(bytes_each, 1), 2 * min(threads, _MOST_THREADS)
    step = max(1, _TASK_BYTES // size, min(count // fewest, _LARGE_TASK_BYTES // size))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def read_cells(cells: Cells, out: Array) -> Array:
    """Fill the rows of `out`, with zeros for a null."""
    if isinstance(cells, PackedCells):
        cells.read_into(out)
        return out
    for row, cell in enumerate(cells):
        if cell is None:
            out[row, ...] = 0
        else:
            cell.read(out[row, ...])
    return out
