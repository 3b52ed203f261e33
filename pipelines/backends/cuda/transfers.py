"""How a kernel's inputs reach the GPU in one upload: tiled cells as they are stored, and all else as plain arrays."""

import bisect
import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.perception.codecs.packing import BOTTOM, LEFT, LENGTH, OFFSET, RIGHT, TOP
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.tensor_column import TensorColumn
from gtpipe.perception.store.packed_column import TiledColumn
from gtpipe.pipelines.backends.cuda import tile_kernels
from gtpipe.pipelines.backends.cuda.device import CUDADevice
from gtpipe.pipelines.runtime.backend import Unread
from gtpipe.pipelines.runtime.threads import task_slices
from gtpipe.pipelines.trace.stacks import StackedColumn
from gtpipe.sentis.device import DeviceArray

Input = Unread | Array | DeviceArray
"""Tensors that are yet to be read, or an array on the host or on the device. It has a row for each capture."""
_Task = Callable[[], object]

_ALIGNMENT = 32
_BYTE = np.dtype(np.uint8)
# Each task takes the GIL twice, so it should read this many bytes. Finding a cell takes as long as reading that many.
_TASK_BYTES, _FINDING_BYTES = 14 << 20, 32 << 10


class _Layout:
    """Hands out places in an upload."""

    def __init__(self) -> None:
        self.size = 0

    def add(self, size: int) -> int:
        start, self.size = self.size, self.size + size + -size % _ALIGNMENT
        return start


class Transfer:
    """Inputs that are uploaded together. Its methods are called in the order in which they stand here."""

    def __init__(self, device: CUDADevice, inputs: Sequence[Input]) -> None:
        self._device, layout = device, _Layout()
        self._inputs = [_sent_form(device, each, layout) for each in inputs]
        self.size = layout.size
        self.decoded_row_bytes = sum(each.decoded_row_bytes for each in self._inputs)
        """The memory that `arrays` allocates for each row."""

    def reads(self, threads: int) -> list[_Task]:
        """Fill pinned memory with what is at hand. Returns tasks for that many threads, which read the rest."""
        self._staged = self._device.staging((self.size,), _BYTE)
        return [task for each in self._inputs for task in each.stage(self._staged, threads)]

    def upload(self) -> DeviceArray:
        """Queue the copy to the device. This object must live until that is done."""
        sent = self._device.empty((self.size,), _BYTE)
        if self.size:
            sent.set(self._staged)
        return sent

    def arrays(self, sent: DeviceArray, rows: slice) -> list[DeviceArray]:
        """Queue the decoding of some rows, and return them for each input."""
        return [each.array(sent, rows) for each in self._inputs]

    def check(self) -> None:
        """Once the GPU is done, raise if a tensor was damaged or held an id that is refused."""
        for each in self._inputs:
            each.check()


class _OnDevice:
    """An input that need not be sent, and the base of those that are."""

    decoded_row_bytes = 0

    def __init__(self, array: DeviceArray) -> None:
        self._array = array

    def stage(self, staged: Array, threads: int) -> Sequence[_Task]:
        return ()

    def array(self, sent: DeviceArray, rows: slice) -> DeviceArray:
        return self._array[rows]

    def check(self) -> None:
        pass


class _Plain(_OnDevice):
    """A host array, or tensors that the CPU decodes straight into the pinned memory."""

    def __init__(self, device: CUDADevice, values: Unread | Array, layout: _Layout) -> None:
        self._device, self._values, self._dtype = device, values, values.dtype
        self._shape = (len(values.tensors), *values.shape) if isinstance(values, Unread) else values.shape
        self._row_bytes = math.prod(self._shape[1:]) * self._dtype.itemsize
        self._start = layout.add(self._shape[0] * self._row_bytes)

    def stage(self, staged: Array, threads: int) -> Sequence[_Task]:
        out, values = _view(staged, self._start, self._shape, self._dtype), self._values
        if not isinstance(values, Unread):
            out[...] = values
            return ()
        parts = task_slices(len(out), self._row_bytes, threads)
        return [functools.partial(values.tensors[rows].read_into, out[rows]) for rows in parts]

    def array(self, sent: DeviceArray, rows: slice) -> DeviceArray:
        start = sent.data + (self._start + rows.start * self._row_bytes)
        return self._device.arrays.ndarray((rows.stop - rows.start, *self._shape[1:]), self._dtype, start)


class _Tiled(_OnDevice):
    """Tiled cells, which the GPU decodes, perhaps with nulls between them."""

    def __init__(self, device: CUDADevice, unread: Unread, layout: _Layout) -> None:
        self._device, self._unread, self.decoded_row_bytes = device, unread, unread.row_bytes
        tensors = unread.tensors
        may_repeat = not isinstance(tensors, TiledColumn)
        self._pieces = [_Cells(each, rows, may_repeat, layout) for rows, each in tensors.pieces(TiledColumn)]

    def stage(self, staged: Array, threads: int) -> Sequence[_Task]:
        return [task for piece in self._pieces for task in piece.stage(staged, threads)]

    def array(self, sent: DeviceArray, rows: slice) -> DeviceArray:
        tensors, shape, dtype = self._unread
        array = self._device.empty((rows.stop - rows.start, *shape), dtype)
        if tensors.has_nulls:
            array.data.memset_async(0, array.nbytes)
        for piece in self._pieces:
            piece.decode(sent.data.ptr, rows, array)
        return array

    def check(self) -> None:
        for piece in self._pieces:
            piece.check()


class _Stacked(_Tiled):
    """Several tiled cells for each capture, which are decoded one after another."""

    def __init__(self, device: CUDADevice, unread: Unread, flat: TensorColumn, layout: _Layout) -> None:
        super().__init__(device, Unread(flat, unread.shape[1:], unread.dtype), layout)
        self._shape, self.decoded_row_bytes = unread.shape, unread.row_bytes

    def array(self, sent: DeviceArray, rows: slice) -> DeviceArray:
        count = self._shape[0]
        return super().array(sent, slice(rows.start * count, rows.stop * count)).reshape(-1, *self._shape)


class _Cells:
    """Cells of one grid, which become the `targets` rows of an array."""

    def __init__(self, tensors: TiledColumn, targets: Sequence[int], may_repeat: bool, layout: _Layout) -> None:
        if may_repeat:
            order = np.argsort(targets).tolist()
            tensors, targets = tensors.take(order), sorted(targets)
        self._tensors, self._targets = tensors, targets
        self._read, read_as = _distinct(tensors) if may_repeat else (tensors, slice(None))
        lengths = self._read.table[:, LENGTH]
        ends = np.cumsum(lengths + -lengths % _ALIGNMENT)
        self._size = int(ends[-1])
        self._starts = layout.add(self._size) + np.concatenate([[0], ends[:-1]])

        self._jobs = jobs = np.zeros((len(tensors), tile_kernels.JOB_FIELDS), np.int64)
        jobs[:, tile_kernels.CELL], jobs[:, tile_kernels.CELL_LENGTH] = self._starts[read_as], lengths[read_as]
        jobs[:, tile_kernels.TARGET] = targets
        jobs[:, tile_kernels.TOP : tile_kernels.RIGHT + 1] = tensors.table[:, TOP : RIGHT + 1]
        self._tables = [(layout.add(jobs.nbytes), jobs)]
        for renumbering in set(tensors.renumberings):
            if renumbering:
                pairs, rows = renumbering.table(tensors.dtype), [each is renumbering for each in tensors.renumberings]
                self._tables.append((start := layout.add(pairs.nbytes), pairs))
                jobs[rows, tile_kernels.PAIRS :] = start, len(pairs)
        self._flags_start = layout.add(len(tensors) * 2 * 4)

    def stage(self, staged: Array, threads: int) -> Sequence[_Task]:
        for start, table in self._tables:
            _view(staged, start, table.shape, table.dtype)[...] = table
        # A kernel can write to pinned memory, so the flags need no download.
        self._flags = _view(staged, self._flags_start, (len(self._jobs), 2), np.dtype(np.int32))
        self._flags[...], self._flags_address = 0, self._flags.ctypes.data
        count = len(self._read)
        step = ceil_div(count, min(ceil_div(self._size + count * _FINDING_BYTES, _TASK_BYTES), threads))
        read, rows = self._read.reader(self._starts, staged), range(count)
        return [functools.partial(read, rows[start : start + step]) for start in rows[::step]]

    def decode(self, sent: int, rows: slice, array: DeviceArray) -> None:
        """Queue the decoding of the cells whose targets are among `rows`, which `array` holds."""
        first, end = bisect.bisect_left(self._targets, rows.start), bisect.bisect_left(self._targets, rows.stop)
        jobs = sent + self._tables[0][0] + first * self._jobs.strides[0]
        flags = self._flags_address + first * self._flags.strides[0]
        tile_kernels.decode(array, rows.start, self._tensors.grid, sent, jobs, flags, end - first)

    def check(self) -> None:
        if not self._flags.any():
            return
        for row in np.flatnonzero(self._flags.any(axis=1)).tolist():
            if self._flags[row, tile_kernels.DAMAGED]:
                raise self._tensors.undecodable(row)
            if tensor := self._tensors[row]:
                tensor.read()  # the CPU raises the error that names the id


def _sent_form(device: CUDADevice, values: Input, layout: _Layout) -> _OnDevice:
    if isinstance(values, Unread):
        if isinstance(values.tensors, StackedColumn) and values.tensors.flat.consists_of(TiledColumn):
            return _Stacked(device, values, values.tensors.flat, layout)
        is_tiled = values.tensors.consists_of(TiledColumn)
        return _Tiled(device, values, layout) if is_tiled else _Plain(device, values, layout)
    return _Plain(device, values, layout) if isinstance(values, np.ndarray) else _OnDevice(values)


def _distinct(tensors: TiledColumn) -> tuple[TiledColumn, Array]:
    """Return each cell once, with bounds that hold those of all its rows, and each row's place among them."""
    cells = list(zip(tensors.homes, tensors.table[:, OFFSET].tolist(), strict=True))
    rows = {cell: row for row, cell in enumerate(cells)}
    numbers = {cell: number for number, cell in enumerate(rows)}
    distinct, places = tensors.take(list(rows.values())), np.array([numbers[cell] for cell in cells])
    for side, widen in (TOP, np.minimum), (BOTTOM, np.maximum), (LEFT, np.minimum), (RIGHT, np.maximum):
        widen.at(distinct.table[:, side], places, tensors.table[:, side])
    return distinct, places


def _view(staged: Array, start: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> Array:
    return np.ndarray(shape, dtype, staged, start)
