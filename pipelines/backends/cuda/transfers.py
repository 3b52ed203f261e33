"""How tensors reach the GPU: packed where it can decode them, and otherwise decoded by the CPU."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence

import numpy as np

from gtpipe.perception.codecs.bands import FILTER, LENGTH, OFFSET, Packing
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.tensor_column import Piece
from gtpipe.perception.store.packed_column import PackedColumn
from gtpipe.pipelines.backends.cuda import gpu_bands, nvcomp
from gtpipe.pipelines.runtime.backend import Unread
from gtpipe.pipelines.runtime.threads import task_slices
from gtpipe.sentis.device import DeviceArray

_Task = Callable[[], object]

_ALIGNMENT = 256


class Transfer:
    """Columns that are uploaded as one. Each is sent in one or more parts, and becomes one array."""

    def __init__(self, columns: Sequence[Unread]) -> None:
        self.columns = list(map(_Column, columns))
        self._parts = [part for column in self.columns for part in column.parts]
        self.packed = [part for part in self._parts if isinstance(part, _Packed)]
        sizes = (part.sent + -part.sent % _ALIGNMENT for part in self._parts)
        *self._starts, self.sent = itertools.accumulate(sizes, initial=0)

    def read(self, staged: Array, uploaded: DeviceArray, threads: int) -> list[_Task]:
        """Read into `staged` all that needs no GIL, on that many threads. Returns tasks that read the rest.

        `staged` and `uploaded` are the `sent` bytes on the host and on the device.
        """
        tasks: list[_Task] = []
        for part, start in zip(self._parts, self._starts, strict=True):
            place = slice(start, start + part.sent)
            tasks += part.read(staged[place], uploaded[place], threads)
        return tasks

    def arrays(self, room: int) -> list[DeviceArray]:
        """Queue the decoding, within that many bytes if it can, and return each column's array."""
        arrays = {}
        # What is packed least takes longest, and as long again for each call that a lack of room adds.
        for part in sorted(self._parts, key=lambda each: -each.sent):
            arrays[part] = part.array(room)
            room -= part.decoded
        return [column.array(arrays) for column in self.columns]


class _Column:
    """One column's parts. Packed tensors that lie among nulls, are shared or are cut in several ways are copied."""

    def __init__(self, unread: Unread) -> None:
        self._unread, tensors = unread, unread.tensors
        self._copies: list[tuple[int, _Packed, int]] = []
        """For each row that is copied: the row, its part, and its row in that part's array."""
        pieces = tensors.pieces(PackedColumn) if tensors.consists_of(PackedColumn) else []
        self.parts: list[_Packed | _Decoded]
        if not pieces or not all(_can_unpack(piece.tensors) for piece in pieces):
            self.parts = [_Decoded(unread)]
        elif isinstance(tensors, PackedColumn):
            self.parts = [_Packed(tensors)]
        else:
            self.parts = list(map(self._copied_part, pieces))
        copied = len(tensors) * unread.row_bytes if self._copies else 0
        self.decoded = copied + sum(part.decoded for part in self.parts)
        """The bytes of work memory that decoding takes, without nvCOMP's scratch."""

    def array(self, parts: Mapping["_Packed | _Decoded", DeviceArray]) -> DeviceArray:
        """Make the column's array from those of the parts."""
        if not self._copies:
            return parts[self.parts[0]]
        tensors, shape, dtype = self._unread
        array = nvcomp.cupy().empty((len(tensors), *shape), dtype)
        for row, part, source in self._copies:
            array[row] = parts[part][source]
        for row in np.flatnonzero(tensors.is_null()).tolist():
            array[row] = 0
        return array

    def _copied_part(self, piece: Piece[PackedColumn]) -> "_Packed":
        """Make a part that has each of the piece's cells once, and note which rows get them."""
        rows, tensors = piece
        cells = list(zip(tensors.homes, tensors.table[:, OFFSET].tolist(), tensors.renumberings, strict=True))
        distinct = {cell: at for at, cell in enumerate(cells)}
        places = {cell: at for at, cell in enumerate(distinct)}
        part = _Packed(tensors.take(list(distinct.values())))
        self._copies += [(row, part, places[cell]) for row, cell in zip(rows, cells, strict=True)]
        return part


class _Decoded:
    """Tensors that the CPU decodes straight into the pinned buffer."""

    def __init__(self, unread: Unread) -> None:
        self._unread, self.sent, self.decoded = unread, len(unread.tensors) * unread.row_bytes, 0

    def read(self, staged: Array, uploaded: DeviceArray, threads: int) -> Sequence[_Task]:
        tensors, shape, dtype = self._unread
        self._array = nvcomp.cupy().ndarray((len(tensors), *shape), dtype, uploaded.data)
        out: Array = np.ndarray(self._array.shape, dtype, staged)
        parts = task_slices(len(tensors), self._unread.row_bytes)
        return [functools.partial(tensors[rows].read_into, out[rows]) for rows in parts]

    def array(self, room: int) -> DeviceArray:
        return self._array


class _Packed:
    """Packed tensors that nvCOMP decodes. Its methods are called in the order in which they stand here.

    The upload has the cells, four numbers a band for nvCOMP, the words that renumber ids, room for two numbers a band
    from nvCOMP, and the filters.
    """

    def __init__(self, tensors: PackedColumn) -> None:
        self._tensors, self._words = tensors, _renumbering_words(tensors)
        self._cut = cut = gpu_bands.Cut.of(tensors.size, Packing(0, tensors.row_size, tensors.band_size))
        self._bands, ends = len(tensors) * cut.bands, np.cumsum(gpu_bands.aligned(tensors.table[:, LENGTH]))
        self._starts, self._wanted = np.append(0, ends[:-1]), cut.lengths(len(tensors))
        sizes = 4 * 8 * self._bands, len(self._words), (8 + 4) * self._bands, len(tensors)
        bounds = itertools.pairwise(itertools.accumulate(sizes, initial=int(ends[-1])))
        self._table, self._renumbering, self._outcome, self._filters = itertools.starmap(slice, bounds)
        self.sent, self.decoded = self._filters.stop, self._bands * cut.stride

    def read(self, staged: Array, uploaded: DeviceArray, threads: int) -> Sequence[_Task]:
        self._staged, self._uploaded = staged, uploaded
        return self._tensors.read_packed(self._starts, staged, threads)

    def describe(self) -> None:
        """Add what decoding needs to know to the cells that were read."""
        staged, table = self._staged, self._staged[self._table].view(np.int64).reshape(4, -1)
        table[3], staged[self._renumbering] = self._wanted, self._words
        staged[self._filters] = self._tensors.table[:, FILTER]
        row = gpu_bands.list_bands(staged, self._starts, self._tensors.table, self._uploaded.data.ptr, table)
        if row >= 0:
            raise self._tensors.undecodable(row)

    def array(self, room: int) -> DeviceArray:
        tensors, cut, size, empty = self._tensors, self._cut, self.decoded, nvcomp.cupy().empty
        is_filtered = bool(tensors.table[:, FILTER].any())
        is_moved = is_filtered or cut.bands * cut.stride != cut.size
        step, scratch_size = nvcomp.bands_at_once(self._bands, cut.band_size, room - size)
        # What stays comes first in memory, so that what goes leaves one gap. Moved bytes take the scratch's place.
        if is_moved:
            scratch, bands = empty(max(scratch_size, size), np.uint8), empty(size, np.uint8)
        else:
            bands, scratch = empty(size, np.uint8), empty(scratch_size, np.uint8)
        table = self._uploaded[self._table].view(np.int64).reshape(4, -1)
        gpu_bands.aim(table[2], bands, cut.stride)
        nvcomp.decompress(table, step, scratch, self._uploaded[self._outcome])
        del scratch
        plain = empty(len(tensors) * cut.size, np.uint8) if is_moved else bands
        if is_moved:
            cut.run_filter(gpu_bands.UNDO, plain, bands, self._uploaded[self._filters], not is_filtered)
        array = plain.view(tensors.dtype).reshape(len(tensors), *tensors.shape)
        if len(self._words):
            gpu_bands.renumber(array, self._uploaded[self._renumbering])
        return array

    def fetch_status(self) -> None:
        """Queue the download of how the decoding and the renumbering went."""
        status = slice(self._renumbering.start, self._outcome.stop)
        self._uploaded[status].get(out=self._staged[status], blocking=False)

    def check(self) -> None:
        """Raise if a tensor is damaged, or holds an id that is refused."""
        outcome = self._staged[self._outcome]
        if outcome.tobytes() != self._wanted.tobytes() + bytes(4 * self._bands):
            lengths, statuses = outcome[: 8 * self._bands].view(np.int64), outcome[8 * self._bands :].view(np.int32)
            is_bad = (lengths != self._wanted) | (statuses != 0)
            raise self._tensors.undecodable(int(is_bad.argmax()) // self._cut.bands)
        is_refused = self._staged[self._renumbering].view(np.uint64)[2 : 3 * len(self._tensors) : 3]
        for tensor in filter(None, (self._tensors[row] for row in is_refused.nonzero()[0].tolist())):
            tensor.read()  # the CPU raises the error that names the id


def _can_unpack(tensors: PackedColumn) -> bool:
    return tensors.size > 0 and tensors.band_size < 1 << 24 and nvcomp.library() is not None


def _renumbering_words(tensors: PackedColumn) -> Array:
    """Return the bytes that `gpu_bands.renumber` takes, or none if no id changes."""
    tables = {each: each.table(tensors.dtype).reshape(-1) for each in set(tensors.renumberings) if each}
    if not tables:
        return np.empty(0, np.uint8)
    bounds = itertools.pairwise(itertools.accumulate(map(len, tables.values()), initial=3 * len(tensors)))
    places = {each: (start, end, 0) for each, (start, end) in zip(tables, bounds, strict=True)}
    rows = np.array([places[each] if each else (0, 0, 0) for each in tensors.renumberings], np.uint64)
    return np.concatenate([rows.reshape(-1), *tables.values()]).view(np.uint8)
