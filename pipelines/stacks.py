"""A tensor column of several captures as one array on the backend's device."""

import functools
import math
import threading
from collections.abc import Sequence
from typing import Any

import numpy as np

from gtpipe.perception.captures import ArrayCell, Cell, ParallelMap
from gtpipe.perception.element_type import Array
from gtpipe.sentis.device import Device, DeviceArray

# Captures smaller than this share a task, so that handing out tasks costs little beside doing them.
_TASK_BYTES = 1 << 20


class Stack:
    """What a kernel wrote for a group. It comes to the host once, when a cell of it is first read."""

    def __init__(self, array: DeviceArray, device: Device) -> None:
        self.array = array
        self._device = device

    @functools.cached_property
    def on_host(self) -> Array:
        return self._device.download(self.array)

    def cells(self) -> list[Cell | None]:
        return [StackCell(self, row) for row in range(len(self.array))]


class StackCell(Cell):
    def __init__(self, stack: Stack, row: int) -> None:
        self.stack, self.row = stack, row
        self.shape = stack.array.shape[1:]

    def read(self, out: Array | None = None) -> Array:
        values = self.stack.on_host[self.row, ...]
        if out is None:
            return values
        out[...] = values
        return out


class SharedCell(Cell):
    """A cell that several rows read, decoded once."""

    def __init__(self, cell: Cell) -> None:
        self.shape = cell.shape
        self._decoding, self._decoded = threading.Lock(), functools.cache(lambda: ArrayCell(cell.read()))

    def read(self, out: Array | None = None) -> Array:
        with self._decoding:
            decoded = self._decoded()
        return decoded.read(out)


def task_slices(count: int, bytes_each: int) -> list[slice]:
    step = max(1, _TASK_BYTES // max(bytes_each, 1))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


def read_cells(cells: Sequence[Cell | None], out: Array) -> Array:
    """Fill the rows of `out`, with zeros for a null."""
    for row, cell in enumerate(cells):
        if cell is None:
            out[row, ...] = 0
        else:
            cell.read(out[row, ...])
    return out


def stack_cells(
    cells: Sequence[Cell | None], shape: Sequence[int], dtype: np.dtype[Any], device: Device, parallel_map: ParallelMap
) -> DeviceArray:
    """Cells of one shape as one array on the device. Copies nothing if they are one whole stack."""
    computed = [cell for cell in cells if isinstance(cell, StackCell)]
    if len(computed) == len(cells):
        stack = computed[0].stack
        if [(cell.stack, cell.row) for cell in computed] == [(stack, row) for row in range(len(stack.array))]:
            return stack.array
        array = device.empty((len(cells), *shape), dtype)
        for row, cell in enumerate(computed):
            array[row] = cell.stack.array[cell.row]
        return array
    staged = device.staging((len(cells), *shape), dtype)
    tasks = task_slices(len(cells), math.prod(shape) * dtype.itemsize)
    parallel_map(lambda rows: read_cells(cells[rows], staged[rows]), tasks)
    return device.upload(staged)
