"""Packing what the GPU computed while it is still there, so that only compressed bytes come back."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING

from gtpipe.perception.codecs import bands
from gtpipe.perception.codecs.bands import Packing
from gtpipe.perception.model.captures import ArrayCell, Captures, Cell, Cells
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.backends.cuda import gpu_bands, nvcomp
from gtpipe.pipelines.runtime.stacks import Stack, StackCell

if TYPE_CHECKING:
    from gtpipe.pipelines.backends.cuda.processor import CUDABackend


def brought_back(captures: Captures, packable: Sequence[Column], device: "CUDABackend") -> Captures:
    """What cannot be packed within the cap on memory comes back as it is."""
    tensors = {name: list(cells) for name, cells in captures.tensors.items()}
    by_length: dict[int, dict[Stack, Column]] = defaultdict(dict)
    for column in packable:
        for stack in {cell.stack for cell in tensors[column.name] if isinstance(cell, StackCell)}:
            if stack.array.size and nvcomp.library():
                by_length[len(stack.array)][stack] = column
    packed: dict[Stack, list[Cell]] = {}
    for count, stacks in by_length.items():
        packed |= _packed(_packings(stacks, device), count, device)

    def on_host(cells: Cells, is_packable: bool) -> Cells:
        def replaced(cell: StackCell) -> Cell:
            return packed[cell.stack][cell.row] if is_packable and cell.stack in packed else ArrayCell(cell.read())

        return [replaced(cell) if isinstance(cell, StackCell) else cell for cell in cells]

    names = {column.name for column in packable}
    return Captures(captures.records, {name: on_host(cells, name in names) for name, cells in tensors.items()})


def _packings(stacks: Mapping[Stack, Column], device: "CUDABackend") -> dict[Stack, Packing]:
    """The first capture chooses the filter for all."""
    firsts = {stack: device.download(stack.array[:1])[0, ...] for stack in stacks}
    with device.waiting():
        return {stack: bands.packing_for(firsts[stack], column.dims) for stack, column in stacks.items()}


def _packed(packings: Mapping[Stack, Packing], count: int, device: "CUDABackend") -> dict[Stack, list[Cell]]:
    columns = [(stack.array.nbytes // count, packing) for stack, packing in packings.items()]
    need = functools.partial(gpu_bands.room_to_pack, columns)
    cells: dict[Stack, list[Cell]] = defaultdict(list)

    def pack(rows: slice) -> None:
        arrays = [(stack.array[rows], packing) for stack, packing in packings.items()]
        unpacked = sum(array.nbytes for array, _ in arrays)
        # Pinned ahead, since no other lane can compute while this one packs.
        ready = device.pinned(int(1.1 * device.packed_share * unpacked))

        def pinned(size: int) -> Array:
            device.packed_share = size / unpacked
            return ready[:size] if size <= len(ready) else device.pinned(size)

        with device.computing(need(rows.stop - rows.start)):
            results = gpu_bands.pack(arrays, pinned, device.synchronize)
        for stack, packed in zip(packings, results, strict=True):
            cells[stack] += packed.cells()

    if device.has_room_for(1.1 * need(1)):
        device.in_parts(pack, count, lambda rows: device.has_room_for(need(rows)))
    return cells
