"""Packing what the GPU computed while it is still there, so that only compressed bytes come back."""

import copy
import functools
import itertools
import math
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any, Self

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.errors import BackendError
from gtpipe.perception.codecs import bands
from gtpipe.perception.codecs.bands import TABLE_ENTRY, Packing
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.perception.model.tensor_column import PackedBytes, Piece, Rows, TensorColumn, array_to_fill, once, taken
from gtpipe.pipelines.backends.cuda import gpu_bands, nvcomp
from gtpipe.pipelines.backends.cuda.device import CUDADevice
from gtpipe.pipelines.backends.cuda.memory import GPUMemory
from gtpipe.pipelines.backends.cuda.streams import Streams
from gtpipe.pipelines.runtime.backend import ComputedColumn, Stack
from gtpipe.sentis.device import DeviceArray


class PackedResults(TensorColumn):
    """Tensors that the GPU packed, which lie end to end in `stored`, between `bounds`.

    They lack only their checksums, which the first thread to store one of them works out for all.
    """

    is_packed_in_memory = True

    def __init__(self, stored: Array, bounds: Array, shape: tuple[int, ...], dtype: np.dtype[Any], packing: Packing):
        self._stored, self._bounds, self._dtype, self._packing = stored, bounds, dtype, packing
        self.shape: tuple[int, ...] = shape
        self._rows: Sequence[int] = range(len(bounds) - 1)
        count = ceil_div(math.prod(shape) * dtype.itemsize, packing.band_size)
        self._checksums = once(lambda: bands.add_checksums(stored, bounds, count))

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, rows: Rows) -> Self:
        column = copy.copy(self)
        column._rows = taken(self._rows, rows)
        return column

    def packed_bytes(self, row: int) -> PackedBytes:
        return PackedBytes(self._dtype, self._packing, lambda: (self._cell(row), self._checksums()[self._rows[row]]))

    def _read_row(self, row: int, out: Array | None) -> Array:
        values = array_to_fill(out, self.shape, self._dtype)
        bands.unpack(self._cell(row), self._packing, bands.as_bytes(values))
        return values

    def _cell(self, row: int) -> Array:
        return self._stored[self._bounds[self._rows[row]] : self._bounds[self._rows[row] + 1]]


class Packer:
    """Brings results to the host for a sink."""

    def __init__(self, device: CUDADevice, memory: GPUMemory, streams: Streams) -> None:
        self._device, self._memory, self._streams = device, memory, streams
        self._packed_share = 0.2
        """What packing left of the last results."""

    def to_host(self, captures: Captures, packable: Sequence[Column]) -> Captures:
        """Download the computed tensors. The `packable` columns are packed first, if the memory allows it."""
        computed = {name: tensors.pieces(ComputedColumn) for name, tensors in captures.tensors.items()}
        by_length: dict[int, dict[Stack, Column]] = defaultdict(dict)
        for column in packable:
            for _, tensors in computed[column.name]:
                if tensors.stack.array.size and nvcomp.library():
                    by_length[len(tensors.stack.array)][tensors.stack] = column
        packed: dict[Stack, TensorColumn] = {}
        for count, stacks in by_length.items():
            packed |= self._packed(self._packings(stacks), count)

        def on_host(name: str, tensors: ComputedColumn) -> TensorColumn:
            if tensors.stack in packed and any(column.name == name for column in packable):
                return packed[tensors.stack].take(tensors.rows)
            return TensorColumn.of_arrays(tensors.stack.on_host()[row, ...] for row in tensors.rows)

        columns = dict(captures.tensors)
        for name, pieces in computed.items():
            if pieces:
                columns[name] = columns[name].with_pieces(Piece(rows, on_host(name, each)) for rows, each in pieces)
        return Captures(captures.records, columns)

    def _packings(self, stacks: Mapping[Stack, Column]) -> dict[Stack, Packing]:
        """Choose each stack's filter by its first capture."""
        firsts = {stack: self._device.download(stack.array[:1])[0, ...] for stack in stacks}
        with self._streams.waiting():
            return {stack: bands.packing_for(firsts[stack], column.dims) for stack, column in stacks.items()}

    def _packed(self, packings: Mapping[Stack, Packing], count: int) -> dict[Stack, TensorColumn]:
        """Pack stacks of `count` rows together. Returns none if not even one row fits the memory."""
        columns = [(stack.array.nbytes // count, packing) for stack, packing in packings.items()]
        need = functools.partial(gpu_bands.room_to_pack, columns)
        parts: dict[Stack, list[TensorColumn]] = defaultdict(list)

        def pack(rows: slice) -> None:
            arrays = [(stack.array[rows], packing) for stack, packing in packings.items()]
            unpacked = sum(array.nbytes for array, _ in arrays)
            # Pinned ahead, since no other stream can compute while this one packs.
            ready = self._pinned(int(1.1 * self._packed_share * unpacked))
            with self._streams.computing(need(rows.stop - rows.start)):
                results = self._pack(arrays, ready)
            for stack, result in zip(packings, results, strict=True):
                parts[stack].append(result)

        if self._memory.has_room_for(1.1 * need(1)):
            self._streams.in_parts(pack, count, lambda rows: self._memory.has_room_for(need(rows)))
        return {stack: TensorColumn.concatenate(each) for stack, each in parts.items()}

    def _pack(self, arrays: Sequence[tuple[DeviceArray, Packing]], ready: Array) -> list[PackedResults]:
        """Pack each row of each array as a cell, and download the cells to `ready` if they fit it.

        The arrays are compressed together, since nvCOMP takes almost as long for few bands as for many.
        """
        empty, on_device = nvcomp.cupy().empty, nvcomp.cupy().asarray
        cuts = [gpu_bands.Cut.of(array.nbytes // len(array), packing) for array, packing in arrays]
        filtered, sources, sizes, bands_in_cell = [], [], [], []
        for (array, packing), cut in zip(arrays, cuts, strict=True):
            filtered.append(empty(len(array) * cut.bands * cut.stride, np.uint8))
            filters = on_device(np.full(len(array), packing.filter, np.uint8))
            cut.run_filter(gpu_bands.APPLY, array, filtered[-1], filters, not packing.filter)
            sources.append(filtered[-1].data.ptr + np.arange(len(array) * cut.bands) * cut.stride)
            sizes.append(cut.lengths(len(array)))
            bands_in_cell += [cut.bands] * len(array)
        room_each = [gpu_bands.aligned(nvcomp.most_compressed_size(cut.band_size)) for cut in cuts]
        rooms = np.repeat(room_each, list(map(len, sizes)))
        compressed = empty(int(rooms.sum()), np.uint8)
        targets = compressed.data.ptr + np.cumsum(rooms) - rooms
        table = on_device(np.array([np.concatenate(sources), np.concatenate(sizes), targets]))
        lengths, statuses = nvcomp.compress(table, max(cut.band_size for cut in cuts))
        self._streams.synchronize()
        if statuses.get().any():
            raise BackendError("nvCOMP could not compress a band. Choose the CPU backend (--backend cpu).")

        band_lengths, cell_ends = lengths.get(), np.cumsum(bands_in_cell)
        ends = np.cumsum(band_lengths) + np.repeat(cell_ends, bands_in_cell) * TABLE_ENTRY.itemsize
        joined = empty(int(ends[-1]), np.uint8)
        gpu_bands.join(joined, on_device(ends - band_lengths), table[2], lengths)
        self._packed_share = joined.size / sum(array.nbytes for array, _ in arrays)
        pinned = ready[: joined.size] if joined.size <= len(ready) else self._pinned(joined.size)
        downloaded = joined.get(out=pinned, blocking=False)
        self._streams.synchronize()
        # A length may stand at any byte, so it is written through a view that has one starting at each.
        bounds, firsts = np.append(0, ends[cell_ends - 1]), cell_ends - bands_in_cell
        places = np.repeat(bounds[:-1] - firsts * TABLE_ENTRY.itemsize, bands_in_cell)
        at_each_byte = np.ndarray(len(downloaded) - 3, TABLE_ENTRY["length"], downloaded, strides=(1,))
        at_each_byte[places + np.arange(len(ends)) * TABLE_ENTRY.itemsize] = band_lengths
        rows = itertools.pairwise(itertools.accumulate((len(array) for array, _ in arrays), initial=0))
        return [
            PackedResults(downloaded, bounds[first : last + 1], array.shape[1:], array.dtype, packing)
            for (first, last), (array, packing) in zip(rows, arrays, strict=True)
        ]

    def _pinned(self, size: int) -> Array:
        with self._streams.waiting():
            return self._device.pinned(size)
