"""A tensor column of several captures as one array on the backend's device."""

import threading
from collections.abc import Sequence

from gtpipe.perception.model.captures import AlikeCells, Cell, ParallelMap, filled
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.runtime.processor import Backend, Unread
from gtpipe.sentis.device import Device, DeviceArray


class Stack:
    """What a kernel wrote for a group. It comes to the host once, when a cell of it is first read."""

    def __init__(self, array: DeviceArray, device: Device) -> None:
        self.array, self.shape = array, array.shape[1:]
        self._device, self._downloading = device, threading.Lock()
        self._downloaded: Array | None = None

    @property
    def on_host(self) -> Array:
        with self._downloading:
            if self._downloaded is None:
                self._downloaded = self._device.download(self.array)
            return self._downloaded

    def cells(self) -> "_StackCells":
        return _StackCells(self, range(len(self.array)))


class StackCell(Cell):
    def __init__(self, stack: Stack, row: int) -> None:
        self.stack, self.row, self.shape = stack, row, stack.shape

    def read(self, out: Array | None = None) -> Array:
        return filled(out, self.stack.on_host[self.row, ...])


class _StackCells(AlikeCells):
    def __init__(self, stack: Stack, rows: Sequence[int]) -> None:
        self.stack, self.rows, self.shape = stack, rows, stack.shape

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: slice | Sequence[int]) -> "_StackCells":
        return _StackCells(self.stack, self.rows[rows] if isinstance(rows, slice) else [self.rows[at] for at in rows])

    def _cell(self, row: int) -> Cell:
        return StackCell(self.stack, self.rows[row])


def stacked(unread: Unread, device: Backend, parallel_map: ParallelMap) -> DeviceArray:
    """The cells as one array on the device. Neighbours in a stack are not copied."""
    cells = unread.cells
    if isinstance(cells, _StackCells) and isinstance(cells.rows, range) and cells.rows.step == 1:
        return cells.stack.array[cells.rows.start : cells.rows.stop]
    if isinstance(cells, AlikeCells) and not isinstance(cells, _StackCells):
        return device.read(unread, parallel_map)
    computed = [cell for cell in cells if isinstance(cell, StackCell)]
    if not computed or len(computed) + cells.count(None) < len(cells):
        return device.read(unread, parallel_map)
    stack, first = computed[0].stack, computed[0].row
    if len(computed) == len(cells) and all(c.stack is stack and c.row == row for row, c in enumerate(computed, first)):
        return stack.array[first : first + len(cells)]
    array = device.empty((len(cells), *unread.shape), unread.dtype)
    for row, cell in enumerate(cells):
        array[row] = cell.stack.array[cell.row] if isinstance(cell, StackCell) else 0
    return array
