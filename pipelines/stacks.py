"""A tensor column of several captures as one array on the backend's device."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from gtpipe.perception.captures import Cell, ParallelMap, filled
from gtpipe.perception.element_type import Array
from gtpipe.perception.store import gpu_bands
from gtpipe.pipelines.cells import read_cells, task_slices
from gtpipe.pipelines.lanes import GPULanes
from gtpipe.sentis.device import Device, DeviceArray


class Stack:
    """What a kernel wrote for a group. It comes to the host once, when a cell of it is first read."""

    def __init__(self, array: DeviceArray, device: Device) -> None:
        self.array, self.shape = array, array.shape[1:]
        self._downloading, self._downloaded = threading.Lock(), functools.cache(lambda: device.download(array))

    @property
    def on_host(self) -> Array:
        with self._downloading:
            return self._downloaded()

    def cells(self) -> list[Cell | None]:
        return [StackCell(self, row) for row in range(len(self.array))]


class StackCell(Cell):
    def __init__(self, stack: Stack, row: int) -> None:
        self.stack, self.row, self.shape = stack, row, stack.shape

    def read(self, out: Array | None = None) -> Array:
        return filled(out, self.stack.on_host[self.row, ...])


def stack_cells(
    cells: Sequence[Cell | None], shape: Sequence[int], dtype: np.dtype[Any], device: Device, parallel_map: ParallelMap
) -> DeviceArray:
    """Cells of one shape as one array on the device, with zeros for a null. Neighbours in a stack are not copied."""
    computed = [cell for cell in cells if isinstance(cell, StackCell)]
    if len(computed) == len(cells):
        stack, first = computed[0].stack, computed[0].row
        if all(cell.stack is stack and cell.row == row for row, cell in enumerate(computed, first)):
            return stack.array[first : first + len(cells)]
    array, size = device.empty((len(cells), *shape), dtype), math.prod(shape) * dtype.itemsize
    if computed and len(computed) + cells.count(None) == len(cells):
        for row, cell in enumerate(cells):
            array[row] = cell.stack.array[cell.row] if isinstance(cell, StackCell) else 0
    elif isinstance(device, GPULanes):

        def fill(rows: slice) -> None:
            array[rows] = device.read(cells[rows], shape, dtype, parallel_map)

        device.in_parts(fill, len(cells), functools.partial(gpu_bands.room_to_unpack, [size]))
    else:
        parallel_map(lambda rows: read_cells(cells[rows], array[rows]), task_slices(len(cells), size))
    return array
