"""The packed codec on the GPU, for many tensors of one shape at once. Only compressed bytes cross the bus."""

import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe._jit import kernel
from gtpipe.errors import BackendError
from gtpipe.perception.codecs.bands import FILTER, LENGTH, TABLE_ENTRY, Packing
from gtpipe.perception.codecs.filters import Filter
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.store.packed_column import PackedColumn
from gtpipe.pipelines.backends.cuda import nvcomp
from gtpipe.pipelines.backends.cuda.nvcomp import DeviceArray, cupy
from gtpipe.pipelines.backends.cuda.packed_results import PackedResults, PackedStack
from gtpipe.pipelines.backends.cuda.transfer import Task, Transfer

Pinned = Callable[[int], Array]
"""Gives that many bytes of host memory from which the GPU can copy on its own."""

_ALIGNMENT = 16
_BLOCK = 256
_ENTRY_SIZE = TABLE_ENTRY.itemsize
# With less scratch for each decoded byte than this, nvCOMP would be called too often.
_LEAST_SCRATCH_RATIO = 1.3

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
    if (UNDO && filter != {Filter.NONE} && row % 4 == 0) {{
        // Four columns at once. Green is right of red and left of blue, perhaps in the next word or the last.
        const unsigned* words = (const unsigned*)filtered;
        unsigned long long thirds = filter == {Filter.GREEN_UP} ? 0x00FF0000FF0000FFull : 0;
        unsigned is_red = thirds >> 8 * (x % 3), is_blue = thirds >> 8 * (x % 3 + 1), above = 0;
        #pragma unroll 4
        for (int at = x; x < row / 4 && at < length / 4; at += row / 4) {{
            unsigned word = words[at], next = is_red >> 24 ? words[at + 1] : 0, last = is_blue & 1 ? words[at - 1] : 0;
            unsigned greens = ((word >> 8 | next << 24) & is_red) | ((word << 8 | last >> 24) & is_blue);
            ((unsigned*)plain)[at] = above = __vadd4(above, __vadd4(word, greens));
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
_AIM = """
extern "C" __global__ void kernel(long long* targets, long long first, long long stride, long long count) {
    long long band = (long long)blockIdx.x * blockDim.x + threadIdx.x;
    if (band < count) targets[band] = first + band * stride;
}"""
SOURCES = _UNDO, _APPLY, _JOIN, _AIM


@functools.cache
def compiled(source: str) -> Any:
    """Return the CUDA function called `kernel` in this source."""
    return cupy().RawKernel(source, "kernel")


def _aligned(size: Any) -> Any:
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT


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
        return ceil_div(self.size, self.band_size)

    @property
    def stride(self) -> int:
        return int(_aligned(self.band_size))

    @functools.lru_cache(32)  # noqa: B019 - a tuple of three numbers
    def lengths(self, items: int) -> Array:
        return np.tile(np.minimum(self.band_size, self.size - np.arange(self.bands) * self.band_size), items)

    def run_filter(
        self, source: str, plain: DeviceArray, filtered: DeviceArray, filters: DeviceArray, copies: bool
    ) -> None:
        # A plain copy has no rows to keep to, and the stored row may be a single byte.
        row_size = 4 * _BLOCK if copies else self.row_size
        grid = len(filters) * self.bands, ceil_div(row_size, _BLOCK)
        sizes = self.size, row_size, self.band_size, self.stride, self.bands
        compiled(source)(grid, (_BLOCK,), (plain, filtered, filters, *sizes))


def room_to_unpack(sizes: Sequence[float], at_best: bool) -> float:
    """Estimate the device memory for arrays of these sizes and nvCOMP's scratch: the least, or the most that helps."""
    return sum(sizes) + max(sizes, default=0) * (nvcomp.SCRATCH_RATIO if at_best else _LEAST_SCRATCH_RATIO)


def can_unpack(tensors: PackedColumn) -> bool:
    return tensors.size > 0 and tensors.band_size < 1 << 24 and nvcomp.library() is not None


@kernel("int64(uint8[::1], int64[::1], int64[:, ::1], int64, int64[:, ::1])")
def list_bands(staged: Array, starts: Array, cells: Array, address: int, table: Array) -> int:
    """Write where each band will be once `staged` is at `address`, and its length, in the first two rows of `table`.

    Returns the first cell that its bands do not fill exactly, or -1.
    """
    count = table.shape[1] // len(cells)
    for row, start in enumerate(starts):
        end = count * _ENTRY_SIZE
        for at in range(count):
            entry = start + at * _ENTRY_SIZE
            length = np.int64(
                staged[entry] | staged[entry + 1] << 8 | staged[entry + 2] << 16 | staged[entry + 3] << 24
            )
            table[0, row * count + at], table[1, row * count + at] = address + start + end, length
            end += length
        if end != cells[row, LENGTH]:
            return row
    return -1


class PackedTransfer(Transfer):
    """Packed tensors that nvCOMP decodes.

    The upload has the cells, then for each band four numbers for nvCOMP and room for two from it, then the filters.
    """

    def __init__(self, tensors: PackedColumn) -> None:
        self._tensors, self._cut = tensors, _Cut.of(tensors.size, Packing(0, tensors.row_size, tensors.band_size))
        self._bands, ends = len(tensors) * self._cut.bands, np.cumsum(_aligned(tensors.table[:, LENGTH]))
        self._starts, self._wanted = np.append(0, ends[:-1]), self._cut.lengths(len(tensors))
        bounds = itertools.accumulate((4 * 8 * self._bands, (8 + 4) * self._bands, len(tensors)), initial=int(ends[-1]))
        self._table, self._outcome, self._filters = itertools.starmap(slice, itertools.pairwise(bounds))
        self.sent = self._filters.stop
        self.decoded = self._bands * self._cut.stride

    def read(self, staged: Array, uploaded: DeviceArray, threads: int) -> Sequence[Task]:
        self._staged, self._uploaded = staged, uploaded
        return self._tensors.read_packed(self._starts, staged, threads)

    def describe(self) -> None:
        staged, table = self._staged, self._staged[self._table].view(np.int64).reshape(4, -1)
        staged[self._filters], table[3] = self._tensors.table[:, FILTER], self._wanted
        if (row := list_bands(staged, self._starts, self._tensors.table, self._uploaded.data.ptr, table)) >= 0:
            raise self._tensors.undecodable(row)

    def array(self, room: int) -> DeviceArray:
        tensors, cut, empty = self._tensors, self._cut, cupy().empty
        size = self._bands * cut.stride
        is_filtered = bool(tensors.table[:, FILTER].any())
        is_moved = is_filtered or cut.bands * cut.stride != cut.size
        step, scratch_size = nvcomp.bands_at_once(self._bands, cut.band_size, room - size)
        # What stays comes first in memory, so that what goes leaves one gap. Moved bytes take the scratch's place.
        if is_moved:
            scratch, bands = empty(max(scratch_size, size), np.uint8), empty(size, np.uint8)
        else:
            bands, scratch = empty(size, np.uint8), empty(scratch_size, np.uint8)
        table = self._uploaded[self._table].view(np.int64).reshape(4, -1)
        compiled(_AIM)((ceil_div(self._bands, _BLOCK),), (_BLOCK,), (table[2], bands.data.ptr, cut.stride, self._bands))
        nvcomp.decompress(table, step, scratch, self._uploaded[self._outcome])
        del scratch
        plain = empty(len(tensors) * cut.size, np.uint8) if is_moved else bands
        if is_moved:
            cut.run_filter(_UNDO, plain, bands, self._uploaded[self._filters], not is_filtered)
        return plain.view(tensors.dtype).reshape(len(tensors), *tensors.shape)

    def fetch_status(self) -> None:
        self._uploaded[self._outcome].get(out=self._staged[self._outcome], blocking=False)

    def check(self) -> None:
        outcome = self._staged[self._outcome]
        if outcome.tobytes() != self._wanted.tobytes() + bytes(4 * self._bands):
            lengths, statuses = outcome[: 8 * self._bands].view(np.int64), outcome[8 * self._bands :].view(np.int32)
            is_bad = (lengths != self._wanted) | (statuses != 0)
            raise self._tensors.undecodable(int(is_bad.argmax()) // self._cut.bands)


def room_to_pack(columns: Sequence[tuple[int, Packing]], items: int) -> float:
    """Estimate the device memory for that many tensors of each size and packing: two copies, and nvCOMP's scratch.

    Over a gigabyte of the scratch is there whatever their number.
    """
    cuts = [_Cut.of(*column) for column in columns]
    bands, largest = items * sum(cut.bands for cut in cuts), max(cut.band_size for cut in cuts)
    return 2.1 * items * sum(cut.size for cut in cuts) + nvcomp.scratch_size("Compress", bands, largest)


def pack(
    arrays: Sequence[tuple[DeviceArray, Packing]], pinned: Pinned, wait: Callable[[], None]
) -> list[PackedResults]:
    """Pack each row of each array as a cell.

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
    compiled(_JOIN)((len(ends),), (_BLOCK,), (joined, on_device(ends - band_lengths), table[2], lengths))
    downloaded = joined.get(out=pinned(joined.size), blocking=False)
    wait()
    # A length may stand at any byte, so it is written through a view that has one starting at each.
    bounds, firsts = np.append(0, ends[cell_ends - 1]), cell_ends - bands_in_cell
    places = np.repeat(bounds[:-1] - firsts * TABLE_ENTRY.itemsize, bands_in_cell)
    at_each_byte = np.ndarray(len(downloaded) - 3, TABLE_ENTRY["length"], downloaded, strides=(1,))
    at_each_byte[places + np.arange(len(ends)) * TABLE_ENTRY.itemsize] = band_lengths
    rows = itertools.pairwise(itertools.accumulate((len(array) for array, _ in arrays), initial=0))
    return [
        PackedResults(PackedStack(downloaded, bounds[first : last + 1], array.shape[1:], array.dtype, packing))
        for (first, last), (array, packing) in zip(rows, arrays, strict=True)
    ]
