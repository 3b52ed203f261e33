"""The packed codec on the GPU, for many tensors of one shape at once. Only compressed bytes cross the bus."""

import functools
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtpipe.errors import BackendError
from gtpipe.perception.captures import ParallelMap
from gtpipe.perception.element_type import Array
from gtpipe.perception.store import nvcomp
from gtpipe.perception.store.bands import TABLE_ENTRY, Packing
from gtpipe.perception.store.cells import PackedCell, read_stored
from gtpipe.perception.store.filters import Filter
from gtpipe.perception.store.nvcomp import DeviceArray, cupy

Pinned = Callable[[int], Array]
"""Gives that many bytes of host memory from which the GPU can copy on its own."""

_ALIGNMENT = 16
_BLOCK = 256
# Tasks of about this size keep the workers busy, and the cost of handing them out small.
_READ_TASK_BYTES = 8 << 20

# A thread goes down one column of one band. `filtered` has a band every `stride` bytes.
_FILTER = f"""
extern "C" __global__ void kernel(unsigned char* __restrict__ plain, unsigned char* __restrict__ filtered,
                                  const unsigned char* filters, long long size, long long row_size,
                                  long long band_size, long long stride, long long bands) {{
    long long item = blockIdx.x / bands, start = blockIdx.x % bands * band_size;
    int x = blockIdx.y * blockDim.x + threadIdx.x, row = row_size, length = min(band_size, size - start);
    int filter = filters[item];
    plain += item * size + start;
    filtered += blockIdx.x * stride;
    if (filter == {Filter.WORD_UP} || filter == {Filter.WORD_SLOPE}) {{
        int count = row / 4;
        unsigned above = 0, higher = 0;
        for (int y = 0; x < count && y < length / row; ++y) {{
            unsigned* word = (unsigned*)plain + y * count + x;
            unsigned char* planes = filtered + y * row + x;
            unsigned guess = filter == {Filter.WORD_SLOPE} && y > 1 ? 2 * above - higher : above, zigzag = 0;
            higher = above;
            if (UNDO) {{
                for (int byte = 0; byte < 4; ++byte) zigzag |= (unsigned)planes[byte * count] << 8 * byte;
                *word = above = guess + ((zigzag >> 1) ^ -(zigzag & 1));
            }} else {{
                unsigned delta = (above = *word) - guess;
                zigzag = (delta << 1) ^ -(delta >> 31);
                for (int byte = 0; byte < 4; ++byte) planes[byte * count] = zigzag >> 8 * byte;
            }}
        }}
        return;
    }}
    int to_green = filter == {Filter.GREEN_UP} ? 1 - x % 3 : 0;
    unsigned char above = 0, keep = filter == {Filter.NONE} ? 0 : 255;
    #pragma unroll 8
    for (int at = x; x < row && at < length; at += row) {{
        if (UNDO) {{
            plain[at] = above = (above & keep) + filtered[at] + (to_green ? filtered[at + to_green] : 0);
        }} else {{
            unsigned char value = plain[at] - (to_green ? plain[at + to_green] : 0);
            filtered[at] = value - (above & keep);
            above = value;
        }}
    }}
}}"""
_UNDO, _APPLY = (f"#define UNDO {undo}\n{_FILTER}" for undo in (1, 0))
_JOIN = """
extern "C" __global__ void kernel(unsigned char* joined, const long long* starts, const unsigned char* const* bands,
                                  const long long* lengths) {
    for (int at = threadIdx.x; at < lengths[blockIdx.x]; at += blockDim.x)
        joined[starts[blockIdx.x] + at] = bands[blockIdx.x][at];
}"""
SOURCES = _UNDO, _APPLY, _JOIN


@functools.cache
def _kernel(source: str) -> Any:
    return cupy().RawKernel(source, "kernel")


def _aligned(size: Any) -> Any:
    return -(-size // _ALIGNMENT) * _ALIGNMENT


class _Cut(NamedTuple):
    """How each of some tensors is cut into bands."""

    size: int
    row_size: int
    band_size: int

    @classmethod
    def of(cls, size: int, packing: Packing) -> "_Cut":
        return cls(size, packing.row_size, min(packing.band_size, size))

    @property
    def bands(self) -> int:
        return -(-self.size // self.band_size)

    @property
    def stride(self) -> int:
        return int(_aligned(self.band_size))

    def lengths(self, items: int) -> Array:
        return np.tile(np.minimum(self.band_size, self.size - np.arange(self.bands) * self.band_size), items)

    def run_filter(
        self, source: str, plain: DeviceArray, filtered: DeviceArray, filters: DeviceArray, copies: bool
    ) -> None:
        # A plain copy has no rows to keep to, and the stored row may be a single byte.
        row_size = 4 * _BLOCK if copies else self.row_size
        grid = len(filters) * self.bands, -(-row_size // _BLOCK)
        sizes = self.size, row_size, self.band_size, self.stride, self.bands
        _kernel(source)(grid, (_BLOCK,), (plain, filtered, filters, *sizes))


def room_to_unpack(sizes: Sequence[int], items: int) -> float:
    """The device memory for that many tensors of each size: all of them, packed bytes, and nvCOMP's scratch."""
    largest = max(sizes, default=0) * items
    return sum(sizes) * items + 0.4 * largest + nvcomp.SCRATCH_RATIO * min(largest, nvcomp.BYTES_AT_ONCE)


def can_unpack(cells: Sequence[PackedCell]) -> bool:
    """For cells of one shape."""
    cuts = {cell.entry.packing[1:] for cell in cells}
    return len(cuts) == 1 and 0 not in cells[0].shape and cuts.pop()[1] < 1 << 24 and nvcomp.library() is not None


def unpack(
    cells: Sequence[PackedCell], pinned: Pinned, parallel_map: ParallelMap
) -> tuple[DeviceArray, Callable[[], None]]:
    """Queue the decoding of the cells into one array. Call the check once the stream has done it."""
    first, items, empty = cells[0], len(cells), cupy().empty
    cut = _Cut.of(math.prod(first.shape) * first.dtype.itemsize, first.entry.packing)
    lengths, filters = np.array([(cell.entry.length, cell.entry.packing.filter) for cell in cells]).T
    # One upload carries the cells, then nvCOMP's table, then the filters.
    *starts, table_start = np.cumsum([0, *_aligned(lengths)]).tolist()
    filters_start = table_start + 4 * 8 * items * cut.bands
    staged = pinned(filters_start + items)

    step = -(-items // (1 + table_start // _READ_TASK_BYTES))
    parallel_map(lambda at: read_stored(cells[at : at + step], starts[at : at + step], staged), range(0, items, step))
    table_size = cut.bands * TABLE_ENTRY.itemsize
    band_lengths = staged[np.add.outer(starts, np.arange(table_size))].view(TABLE_ENTRY)["length"].astype(np.int64)
    _refuse(cells, band_lengths.sum(axis=1) != lengths - table_size)

    uploaded, filtered = empty(len(staged), np.uint8), empty(items * cut.bands * cut.stride, np.uint8)
    offsets = np.cumsum(band_lengths, axis=1) - band_lengths + np.add(starts, table_size)[:, None]
    targets, wanted = filtered.data.ptr + np.arange(items * cut.bands) * cut.stride, cut.lengths(items)
    table = [uploaded.data.ptr + offsets.ravel(), band_lengths.ravel(), targets, wanted]
    staged[table_start:filters_start].view(np.int64).reshape(4, -1)[...] = table
    staged[filters_start:] = filters
    uploaded.set(staged)
    got, statuses = nvcomp.decompress(uploaded[table_start:filters_start].view(np.int64).reshape(4, -1), cut.band_size)
    outcome = pinned(12 * len(wanted))
    got, statuses = (
        each.get(out=part.view(each.dtype), blocking=False)
        for each, part in zip((got, statuses), np.split(outcome, [8 * len(wanted)]), strict=True)
    )
    plain = filtered
    if filters.any() or cut.bands * cut.stride != cut.size:
        plain = empty(items * cut.size, np.uint8)
        cut.run_filter(_UNDO, plain, filtered, uploaded[filters_start:], not filters.any())

    def check(in_use: object = staged) -> None:
        _refuse(cells, ((got != wanted) | (statuses != 0)).reshape(items, -1).any(axis=1))

    return plain.view(first.dtype).reshape(items, *first.shape), check


def _refuse(cells: Sequence[PackedCell], is_bad: Array) -> None:
    if is_bad.any():
        raise cells[int(is_bad.argmax())].undecodable()


def room_to_pack(columns: Sequence[tuple[int, Packing]], items: int) -> float:
    """The device memory for that many tensors of each size and packing: two copies, and nvCOMP's scratch.

    Over a gigabyte of the scratch is there whatever their number.
    """
    cuts = [_Cut.of(*column) for column in columns]
    bands, largest = items * sum(cut.bands for cut in cuts), max(cut.band_size for cut in cuts)
    return 2.1 * items * sum(cut.size for cut in cuts) + nvcomp.scratch_size("Compress", bands, largest)


def pack(arrays: Sequence[tuple[DeviceArray, Packing]], pinned: Pinned, wait: Callable[[], None]) -> list[list[Array]]:
    """Each row of each array as a cell's bytes, with the checksums of its table left for `bands.seal`.

    The arrays are compressed together, since nvCOMP takes almost as long for few bands as for many.
    """
    empty, on_device = cupy().empty, cupy().asarray
    cuts = [_Cut.of(array.nbytes // len(array), packing) for array, packing in arrays]
    filtered, sources, sizes, bands_in_cell = [], [], [], []
    for (array, packing), cut in zip(arrays, cuts, strict=True):
        filtered.append(empty(len(array) * cut.bands * cut.stride, np.uint8))
        filters = on_device(np.full(len(array), packing.filter, np.uint8))
        cut.run_filter(_APPLY, array, filtered[-1], filters, not packing.filter)
        sources.append(filtered[-1].data.ptr + np.arange(len(array) * cut.bands) * cut.stride)
        sizes.append(cut.lengths(len(array)))
        bands_in_cell += [cut.bands] * len(array)
    rooms = np.repeat([_aligned(nvcomp.most_compressed_size(cut.band_size)) for cut in cuts], list(map(len, sizes)))
    bands = empty(int(rooms.sum()), np.uint8)
    targets = bands.data.ptr + np.cumsum(rooms) - rooms
    table = on_device(np.array([np.concatenate(sources), np.concatenate(sizes), targets]))
    lengths, statuses = nvcomp.compress(table, max(cut.band_size for cut in cuts))
    wait()
    if statuses.get().any():
        raise BackendError("nvCOMP could not compress a band. Choose the CPU backend (--backend cpu).")

    band_lengths, cell_ends = lengths.get(), np.cumsum(bands_in_cell)
    ends = np.cumsum(band_lengths) + np.repeat(cell_ends, bands_in_cell) * TABLE_ENTRY.itemsize
    joined = empty(int(ends[-1]), np.uint8)
    _kernel(_JOIN)((len(ends),), (_BLOCK,), (joined, on_device(ends - band_lengths), table[2], lengths))
    downloaded = joined.get(out=pinned(joined.size), blocking=False)
    wait()
    cells = np.split(downloaded, ends[cell_ends[:-1] - 1])
    for cell, own in zip(cells, np.split(band_lengths, cell_ends[:-1]), strict=True):
        cell[: len(own) * TABLE_ENTRY.itemsize].view(TABLE_ENTRY)["length"] = own
    remaining = iter(cells)
    return [list(itertools.islice(remaining, len(array))) for array, _ in arrays]
