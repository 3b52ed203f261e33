"""The ways in which tensors reach the GPU: packed where it can decode them, and otherwise decoded by the CPU."""

import functools
import itertools
from collections.abc import Sequence

import numpy as np

from gtpipe.perception.codecs.bands import OFFSET
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.tensor_column import Piece
from gtpipe.perception.store.packed_column import PackedColumn
from gtpipe.pipelines.backends.cuda import gpu_bands, nvcomp
from gtpipe.pipelines.backends.cuda.renumbering import RenumberingTransfer
from gtpipe.pipelines.backends.cuda.transfer import Task, Transfer
from gtpipe.pipelines.runtime.backend import Unread
from gtpipe.pipelines.runtime.threads import task_slices
from gtpipe.sentis.device import DeviceArray

_ALIGNMENT = 256


def transfer_of(unread: Unread) -> Transfer:
    """Choose how the tensors are sent."""
    tensors = unread.tensors
    pieces = tensors.pieces(PackedColumn) if tensors.consists_of(PackedColumn) else []
    if not pieces or not all(gpu_bands.can_unpack(piece.tensors) for piece in pieces):
        return _Decoded(unread)
    return _packed(tensors) if isinstance(tensors, PackedColumn) else _Scattered(pieces, unread)


def _packed(tensors: PackedColumn) -> Transfer:
    return RenumberingTransfer(tensors) if any(tensors.renumberings) else gpu_bands.PackedTransfer(tensors)


class TransferGroup(Transfer):
    """Transfers that are uploaded as one."""

    def __init__(self, parts: Sequence[Transfer]) -> None:
        self.parts = parts
        sizes = (part.sent + -part.sent % _ALIGNMENT for part in parts)
        *self._starts, self.sent = itertools.accumulate(sizes, initial=0)

    def read(self, staged: Array, uploaded: DeviceArray, threads: int) -> Sequence[Task]:
        tasks: list[Task] = []
        for part, start in zip(self.parts, self._starts, strict=True):
            place = slice(start, start + part.sent)
            tasks += part.read(staged[place], uploaded[place], threads)
        return tasks

    def describe(self) -> None:
        for part in self.parts:
            part.describe()

    def array(self, room: int) -> list[DeviceArray]:
        """Queue the decoding of each part, and return all their arrays."""
        arrays = {}
        # What is packed least takes longest, and as long again for each call that a lack of room adds.
        for part in sorted(self.parts, key=lambda each: -each.sent):
            arrays[part] = part.array(room)
            room -= part.decoded
        return [arrays[part] for part in self.parts]

    def fetch_status(self) -> None:
        for part in self.parts:
            part.fetch_status()

    def check(self) -> None:
        for part in self.parts:
            part.check()


class _Scattered(TransferGroup):
    """Packed tensors that lie among nulls, that several rows share, or that are cut in several ways."""

    def __init__(self, pieces: Sequence[Piece[PackedColumn]], unread: Unread) -> None:
        self._unread, parts = unread, []
        self._copies: list[tuple[int, int, int]] = []
        """For each row that is not null: the row, its part, and its row in that part's array."""
        for number, (rows, tensors) in enumerate(pieces):
            cells = list(zip(tensors.homes, tensors.table[:, OFFSET].tolist(), tensors.renumberings, strict=True))
            distinct = {cell: at for at, cell in enumerate(cells)}
            places = {cell: at for at, cell in enumerate(distinct)}
            parts.append(_packed(tensors.take(list(distinct.values()))))
            self._copies += [(row, number, places[cell]) for row, cell in zip(rows, cells, strict=True)]
        super().__init__(parts)
        self.decoded = sum(part.decoded for part in parts) + len(unread.tensors) * unread.row_bytes

    def array(self, room: int) -> DeviceArray:
        tensors, shape, dtype = self._unread
        array = nvcomp.cupy().empty((len(tensors), *shape), dtype)
        decoded = super().array(room - array.nbytes)
        for row, part, source in self._copies:
            array[row] = decoded[part][source]
        for row in np.flatnonzero(tensors.is_null()).tolist():
            array[row] = 0
        return array


class _Decoded(Transfer):
    """Tensors that the CPU decodes straight into the pinned buffer."""

    def __init__(self, unread: Unread) -> None:
        self._unread, self.sent = unread, len(unread.tensors) * unread.row_bytes

    def read(self, staged: Array, uploaded: DeviceArray, threads: int) -> Sequence[Task]:
        tensors, shape, dtype = self._unread
        self._array = nvcomp.cupy().ndarray((len(tensors), *shape), dtype, uploaded.data)
        out: Array = np.ndarray(self._array.shape, dtype, staged)
        parts = task_slices(len(tensors), self._unread.row_bytes)
        return [functools.partial(tensors[rows].read_into, out[rows]) for rows in parts]

    def array(self, room: int) -> DeviceArray:
        return self._array
