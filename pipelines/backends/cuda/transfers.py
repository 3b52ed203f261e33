"""The ways in which cells reach the GPU: packed where it can decode them, and otherwise decoded by the CPU."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Callable, Sequence
from typing import Protocol

import numpy as np

from gtpipe.perception.model.captures import Cell
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.store.cells import PackedCell
from gtpipe.perception.store.packed_cells import PackedCells
from gtpipe.pipelines.backends.cuda import gpu_bands, nvcomp
from gtpipe.pipelines.runtime.processor import Unread
from gtpipe.pipelines.trace.cells import SparingCell, read_cells, task_slices
from gtpipe.sentis.device import DeviceArray

_ALIGNMENT = 256


class Delivery(Protocol):
    """Its methods are called in this order. `staged` and `landed` are its place on the host and on the device."""

    sent: int
    """The bytes of that place."""
    decoded: int
    """The bytes of work memory that the array takes."""

    def read(self, staged: Array, landed: DeviceArray, threads: int) -> Sequence[Callable[[], object]]:
        """Read into `staged` what can be without the GIL, on that many threads. Gives tasks that read the rest."""

    def describe(self) -> None:
        """Add what decoding needs to know of them. Then `staged` is uploaded."""

    def array(self, room: int) -> DeviceArray:
        """Queue the decoding, within that many bytes if it can."""

    def ask(self) -> None:
        """Queue the download of how that went."""

    def check(self) -> None:
        """Raise if a cell is damaged."""


class Convoy:
    """Deliveries that are sent as one."""

    def __init__(self, parts: Sequence[Delivery]) -> None:
        self.parts = parts
        *self._starts, self.sent = itertools.accumulate(
            (each.sent + -each.sent % _ALIGNMENT for each in parts), initial=0
        )

    def read(self, staged: Array, landed: DeviceArray, threads: int) -> Sequence[Callable[[], object]]:
        tasks: list[Callable[[], object]] = []
        for part, start in zip(self.parts, self._starts, strict=True):
            place = slice(start, start + part.sent)
            tasks += part.read(staged[place], landed[place], threads)
        return tasks

    def describe(self) -> None:
        for part in self.parts:
            part.describe()

    def ask(self) -> None:
        for part in self.parts:
            part.ask()

    def check(self) -> None:
        for part in self.parts:
            part.check()


def delivery(unread: Unread) -> Delivery:
    cells = unread.cells
    if isinstance(cells, PackedCells):
        return gpu_bands.Unpacking(cells) if gpu_bands.can_unpack(cells) else _Decoded(unread)
    by_cut: dict[object, list[Cell]] = defaultdict(list)
    for cell in dict.fromkeys(map(_whole, filter(None, cells))):
        by_cut[cell.entry.packing[1:] if isinstance(cell, PackedCell) else None].append(cell)
    tables = (PackedCells.of_cells(distinct) for distinct in by_cut.values())
    parts = [gpu_bands.Unpacking(table) for table in tables if table and gpu_bands.can_unpack(table)]
    if not parts or len(parts) < len(by_cut):
        return _Decoded(unread)
    distinct = list(by_cut.values())
    return parts[0] if len(distinct[0]) == len(cells) else _Scattered(parts, distinct, unread)


def _whole(cell: Cell) -> Cell:
    return cell.whole if isinstance(cell, SparingCell) else cell


class _Scattered(Convoy):
    """Packed cells among nulls, that several rows share, or that are cut in several ways."""

    def __init__(self, parts: Sequence[Delivery], cells: Sequence[Sequence[Cell]], unread: Unread) -> None:
        """`cells` has those of each part."""
        super().__init__(parts)
        self._cells, self._unread = cells, unread
        self.decoded = sum(part.decoded for part in parts) + len(unread.cells) * unread.row_bytes

    def array(self, room: int) -> DeviceArray:
        cells, shape, dtype = self._unread
        array = nvcomp.cupy().empty((len(cells), *shape), dtype)
        values: dict[Cell, DeviceArray] = {}
        room -= array.nbytes
        for part, distinct in zip(self.parts, self._cells, strict=True):
            decoded, room = part.array(room), room - part.decoded
            values |= {cell: decoded[row] for row, cell in enumerate(distinct)}
        for row, cell in enumerate(cells):
            array[row] = values[_whole(cell)] if cell else 0
        return array


class _Decoded:
    decoded = 0

    def __init__(self, unread: Unread) -> None:
        self._unread, self.sent = unread, len(unread.cells) * unread.row_bytes

    def read(self, staged: Array, landed: DeviceArray, threads: int) -> Sequence[Callable[[], object]]:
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
