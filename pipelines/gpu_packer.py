"""Packing what the GPU computed while it is still there, so that only compressed bytes come back."""

import threading
from collections import defaultdict
from collections.abc import Sequence

from gtpipe.perception.captures import Captures, Cell
from gtpipe.perception.schema import Column
from gtpipe.perception.store import bands, gpu_bands, nvcomp
from gtpipe.perception.store.bands import BAND_SIZE, Packing
from gtpipe.perception.store.cells import UnsealedCell
from gtpipe.pipelines.lanes import GPULanes
from gtpipe.pipelines.stacks import Stack, StackCell

_BANDS_AT_ONCE = 2048
# The filtered bands, the compressed ones, and those joined.
_COPIES = 3.1


class GPUPacker:
    """What it cannot pack within the cap on memory it leaves for the CPU."""

    def __init__(self, device: GPULanes, columns: Sequence[Column]) -> None:
        self._device, self._columns = device, columns
        self._scratch, self._using_scratch = None, threading.Lock()
        if columns and nvcomp.library():
            with device.lane():
                self._scratch = device.set_aside(nvcomp.scratch_size("Compress", _BANDS_AT_ONCE, BAND_SIZE))

    def __call__(self, captures: Captures) -> Captures:
        if self._scratch is None:
            return captures
        by_length: dict[int, dict[Stack, Column]] = defaultdict(dict)
        for column in self._columns:
            for stack in {cell.stack for cell in captures.tensors[column.name] if isinstance(cell, StackCell)}:
                if stack.array.size:
                    by_length[len(stack.array)][stack] = column
        with self._device.lane():
            packed = {stack: cells for stacks in by_length.values() for stack, cells in self._packed(stacks).items()}

        def replaced(cell: Cell | None) -> Cell | None:
            return packed[cell.stack][cell.row] if isinstance(cell, StackCell) and cell.stack in packed else cell

        tensors = {column.name: list(map(replaced, captures.tensors[column.name])) for column in self._columns}
        return Captures(captures.records, {**captures.tensors, **tensors})

    def _packed(self, stacks: dict[Stack, Column]) -> dict[Stack, list[Cell]]:
        """For stacks of one length."""
        device, scratch, count = self._device, self._scratch, len(next(iter(stacks)).array)
        assert scratch is not None
        packings = self._packings(stacks)
        columns = [(stack.array.nbytes // count, packing) for stack, packing in packings.items()]
        most = count
        while most and gpu_bands.scratch_to_pack(columns, most) > scratch.size:
            most //= 2
        cells: dict[Stack, list[Cell]] = defaultdict(list)

        def pack(rows: slice) -> None:
            arrays = [(stack.array[rows], packing) for stack, packing in packings.items()]
            with device.waiting():
                self._using_scratch.acquire()
            try:
                results = gpu_bands.pack(arrays, scratch, device.pinned, device.synchronize)
            finally:
                self._using_scratch.release()
            for (stack, packing), own in zip(packings.items(), results, strict=True):
                cells[stack] += [UnsealedCell(cell, stack.shape, stack.array.dtype, packing) for cell in own]

        bytes_each = _COPIES * sum(size for size, _ in columns)
        if most and device.has_room_for(bytes_each):
            device.in_parts(pack, count, bytes_each, most)
        return cells

    def _packings(self, stacks: dict[Stack, Column]) -> dict[Stack, Packing]:
        """The first capture chooses the filter for all."""
        firsts = {stack: self._device.download(stack.array[:1])[0, ...] for stack in stacks}
        with self._device.waiting():
            return {stack: bands.packing_for(firsts[stack], column.dims) for stack, column in stacks.items()}
