"""The ways in which cells reach the GPU: packed where it can decode them, and otherwise decoded by the CPU."""

import functools
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from gtpipe.perception.captures import Cell, Cells
from gtpipe.perception.element_type import Array
from gtpipe.perception.store import gpu_bands, nvcomp
from gtpipe.perception.store.packed_cells import PackedCells
from gtpipe.pipelines.cells import SparingCell, read_cells, task_slices
from gtpipe.pipelines.processor import Unread
from gtpipe.sentis.device import DeviceArray


class Delivery(Protocol):
    """Its methods are called in this order. `staged` and `landed` are its place on the host and on the device."""

    sent: int
    """The bytes of that place."""
    decoded: int
    """The bytes of work memory that the array takes."""

    def reads(self, staged: Array, landed: DeviceArray) -> Sequence[Callable[[], object]]:
        """Tasks that read the cells into `staged`."""

    def describe(self) -> None:
        """Add what decoding needs to know of them. Then `staged` is uploaded."""

    def array(self, room: int) -> DeviceArray:
        """Queue the decoding, within that many bytes if it can."""

    def ask(self) -> None:
        """Queue the download of how that went."""

    def check(self) -> None:
        """Raise if a cell is damaged."""


def delivery(unread: Unread) -> Delivery:
    if (packed := _unpackable(unread.cells)) is None:
        return _Decoded(unread)
    return gpu_bands.Unpacking(packed) if len(packed) == len(unread.cells) else _Repeated(packed, unread)


def _unpackable(cells: Cells) -> PackedCells | None:
    """The distinct cells behind these, if the GPU can decode them."""
    packed = cells if isinstance(cells, PackedCells) else PackedCells.of_cells(list(_places(cells)))
    return packed if packed and gpu_bands.can_unpack(packed) else None


def _whole(cell: Cell) -> Cell:
    return cell.whole if isinstance(cell, SparingCell) else cell


def _places(cells: Cells) -> dict[Cell, int]:
    return {cell: place for place, cell in enumerate(dict.fromkeys(map(_whole, filter(None, cells))))}


class _Repeated(gpu_bands.Unpacking):
    """Packed cells among nulls, or that several rows share."""

    def __init__(self, packed: PackedCells, unread: Unread) -> None:
        super().__init__(packed)
        self._unread = unread
        self.decoded += len(unread.cells) * unread.row_bytes

    def array(self, room: int) -> DeviceArray:
        cells, shape, dtype = self._unread
        array, places = nvcomp.cupy().empty((len(cells), *shape), dtype), _places(cells)
        distinct = super().array(room - array.nbytes)
        for row, cell in enumerate(cells):
            array[row] = distinct[places[_whole(cell)]] if cell else 0
        return array


class _Decoded:
    decoded = 0

    def __init__(self, unread: Unread) -> None:
        self._unread, self.sent = unread, len(unread.cells) * unread.row_bytes

    def reads(self, staged: Array, landed: DeviceArray) -> Sequence[Callable[[], object]]:
        cells, shape, dtype = self._unread
        self._array = nvcomp.cupy().ndarray((len(cells), *shape), dtype, landed.data)
        out: Array = np.ndarray(self._array.shape, dtype, staged)
        parts = task_slices(len(cells), self._unread.row_bytes)
        return [functools.partial(read_cells, cells[rows], out[rows]) for rows in parts]

    def array(self, room: int) -> DeviceArray:
        return self._array

    def ask(self) -> None:
        """The CPU has done it all."""

    describe = check = ask
