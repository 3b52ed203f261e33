"""Packing what the GPU computed while it is still there, so that only compressed bytes come back."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from gtpipe.perception.codecs import bands
from gtpipe.perception.codecs.bands import Packing
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.perception.model.tensor_column import Piece, TensorColumn
from gtpipe.pipelines.backends.cuda import gpu_bands, nvcomp
from gtpipe.pipelines.backends.cuda.device import CUDADevice
from gtpipe.pipelines.backends.cuda.memory import GPUMemory
from gtpipe.pipelines.backends.cuda.streams import Streams
from gtpipe.pipelines.runtime.computed import ComputedColumn, Stack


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
            return TensorColumn.of_arrays(tensors.stack.on_host[row, ...] for row in tensors.rows)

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

            def pinned(size: int) -> Array:
                self._packed_share = size / unpacked
                return ready[:size] if size <= len(ready) else self._pinned(size)

            with self._streams.computing(need(rows.stop - rows.start)):
                results = gpu_bands.pack(arrays, pinned, self._streams.synchronize)
            for stack, result in zip(packings, results, strict=True):
                parts[stack].append(result)

        if self._memory.has_room_for(1.1 * need(1)):
            self._streams.in_parts(pack, count, lambda rows: self._memory.has_room_for(need(rows)))
        return {stack: TensorColumn.concatenate(each) for stack, each in parts.items()}

    def _pinned(self, size: int) -> Array:
        with self._streams.waiting():
            return self._device.pinned(size)
