"""The packed codec on the GPU, for many tensors of one shape at once. Only compressed bytes cross the bus."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtpipe.errors import BackendError
from gtpipe.perception.captures import ParallelMap
from gtpipe.perception.element_type import Array
from gtpipe.perception.store import nvcomp
from gtpipe.perception.store.bands import TABLE_ENTRY, Packing
from gtpipe.perception.store.cells import PackedCell
from gtpipe.perception.store.filters import Filter
from gtpipe.perception.store.nvcomp import DeviceArray, cupy

Pinned = Callable[[int], Array]
"""Gives that many bytes of host memory from which the GPU can copy on its own."""

_ALIGNMENT = 16
_BLOCK = 256
# Tasks of about this size keep the workers busy, and the cost of handing them out small.
_READ_TASK_BYTES = 4 << 20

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
extern "C" __global__ void kernel(unsigned char* joined, const unsigned char* bands, long long stride,
                                  const long long* starts, const long long* lengths) {
    for (int at = threadIdx.x; at < lengths[blockIdx.x]; at += blockDim.x)
        joined[starts[blockIdx.x] + at] = bands[blockIdx.x * stride + at];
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

    def read(rows: Array) -> None:
        for row in rows.tolist():
            cells[row].stored_bytes(staged[starts[row] : starts[row] + cells[row].entry.length])

    parallel_map(read, np.array_split(np.arange(items), min(items, 1 + table_start // _READ_TASK_BYTES)))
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


def bytes_to_pack(size: int, packing: Packing, items: int) -> int:
    """The device memory that `pack` needs for each of that many tensors."""
    cut = _Cut.of(size, packing)
    return 4 * cut.bands * cut.stride + nvcomp.scratch_size("Compress", items * cut.bands, cut.band_size) // items


def pack(array: DeviceArray, packing: Packing, pinned: Pinned) -> list[Array]:
    """Each row of the array as a cell's bytes, with the checksums of its table left for `bands.seal`."""
    items, empty, on_device = len(array), cupy().empty, cupy().asarray
    cut = _Cut.of(array.nbytes // items, packing)
    count, room = items * cut.bands, _aligned(nvcomp.most_compressed_size(cut.band_size))
    filtered, bands = empty(count * cut.stride, np.uint8), empty(count * room, np.uint8)
    cut.run_filter(_APPLY, array, filtered, on_device(np.full(items, packing.filter, np.uint8)), not packing.filter)
    places = np.arange(count)
    table = on_device(
        np.array([filtered.data.ptr + places * cut.stride, cut.lengths(items), bands.data.ptr + places * room])
    )
    lengths, statuses = nvcomp.compress(table, cut.band_size)
    if statuses.get().any():
        raise BackendError("nvCOMP could not compress a band. Choose the CPU backend (--backend cpu).")
    band_lengths, table_size = lengths.get(), cut.bands * TABLE_ENTRY.itemsize
    ends = np.cumsum(band_lengths) + (places // cut.bands + 1) * table_size
    joined = empty(int(ends[-1]), np.uint8)
    _kernel(_JOIN)((count,), (_BLOCK,), (joined, bands, room, on_device(ends - band_lengths), lengths))
    cells = np.split(joined.get(out=pinned(joined.size)), ends[cut.bands - 1 : -1 : cut.bands])
    for cell, own in zip(cells, band_lengths.reshape(items, -1), strict=True):
        cell[:table_size].view(TABLE_ENTRY)["length"] = own
    return cells
