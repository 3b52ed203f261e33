"""Packing what the GPU computed while it is still there, so that only compressed bytes come back."""

import functools
from collections import defaultdict
from collections.abc import Mapping, Sequence

from gtpipe.perception.captures import Captures, Cell
from gtpipe.perception.schema import Column
from gtpipe.perception.store import bands, gpu_bands, nvcomp
from gtpipe.perception.store.bands import Packing
from gtpipe.perception.store.cells import UnsealedCell
from gtpipe.pipelines.lanes import GPULanes
from gtpipe.pipelines.stacks import Stack, StackCell


def packed_on_gpu(captures: Captures, columns: Sequence[Column], device: GPULanes) -> Captures:
    """What cannot be packed within the cap on memory is left for the CPU."""
    by_length: dict[int, dict[Stack, Column]] = defaultdict(dict)
    for column in columns:
        for stack in {cell.stack for cell in captures.tensors[column.name] if isinstance(cell, StackCell)}:
            if stack.array.size and nvcomp.library():
                by_length[len(stack.array)][stack] = column
    packed: dict[Stack, list[Cell]] = {}
    with device.lane():
        for count, stacks in by_length.items():
            packed |= _packed(_packings(stacks, device), count, device)

    def replaced(cell: Cell | None) -> Cell | None:
        return packed[cell.stack][cell.row] if isinstance(cell, StackCell) and cell.stack in packed else cell

    tensors = {column.name: list(map(replaced, captures.tensors[column.name])) for column in columns}
    return Captures(captures.records, {**captures.tensors, **tensors})


def _packings(stacks: Mapping[Stack, Column], device: GPULanes) -> dict[Stack, Packing]:
    """The first capture chooses the filter for all."""
    firsts = {stack: device.download(stack.array[:1])[0, ...] for stack in stacks}
    with device.waiting():
        return {stack: bands.packing_for(firsts[stack], column.dims) for stack, column in stacks.items()}


def _packed(packings: Mapping[Stack, Packing], count: int, device: GPULanes) -> dict[Stack, list[Cell]]:
    columns = [(stack.array.nbytes // count, packing) for stack, packing in packings.items()]
    need = functools.partial(gpu_bands.room_to_pack, columns)
    cells: dict[Stack, list[Cell]] = defaultdict(list)

    def pack(rows: slice) -> None:
        arrays = [(stack.array[rows], packing) for stack, packing in packings.items()]
        results = gpu_bands.pack(arrays, device.pinned, device.synchronize)
        for (stack, packing), own in zip(packings.items(), results, strict=True):
            cells[stack] += [UnsealedCell(cell, stack.shape, stack.array.dtype, packing) for cell in own]

    if device.has_room_for(1.1 * need(1)):
        device.in_parts(pack, count, need)
    return cells
