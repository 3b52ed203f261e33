"""The kernels that pack and unpack many tensors of one shape on the GPU, and the memory that this takes."""

import functools
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe._jit import kernel
from gtpipe.perception.codecs.bands import LENGTH, TABLE_ENTRY, Packing
from gtpipe.perception.codecs.filters import Filter
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.backends.cuda import nvcomp
from gtpipe.sentis.device import DeviceArray

_ALIGNMENT = 16
_BLOCK = 256
_IDS_A_THREAD, _MOST_BLOCKS_A_ROW = 16, 1024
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
UNDO, APPLY = (f"#define UNDO {undo}\n{_FILTER}" for undo in (1, 0))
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
# `words` has three for each row: where its pairs of an old and a new id start and end, and a flag for a refused id.
_RENUMBER = """
extern "C" __global__ void kernel(ID* ids, long long count, unsigned long long* words) {
    unsigned long long* row = words + 3 * blockIdx.x;
    const unsigned long long* pairs = words + row[0];
    int length = (row[1] - row[0]) / 2;
    ids += blockIdx.x * count;
    for (long long at = blockIdx.y * blockDim.x + threadIdx.x; length && at < count; at += gridDim.y * blockDim.x) {
        unsigned long long id = ids[at];
        int low = 0, high = length - 1;
        while (low < high) {
            int middle = (low + high) / 2;
            if (pairs[2 * middle] < id) low = middle + 1; else high = middle;
        }
        if (pairs[2 * low] != id) continue;
        if (pairs[2 * low + 1] == id) row[2] = 1;
        ids[at] = pairs[2 * low + 1];
    }
}"""
_ID_TYPES = {1: "char", 2: "short", 4: "int", 8: "long long"}
_RENUMBER_BY_SIZE = {size: f"#define ID unsigned {name}\n{_RENUMBER}" for size, name in _ID_TYPES.items()}
SOURCES = UNDO, APPLY, _JOIN, _AIM, *_RENUMBER_BY_SIZE.values()


@functools.cache
def _compiled(source: str) -> Any:
    return nvcomp.cupy().RawKernel(source, "kernel")


def join(joined: DeviceArray, starts: DeviceArray, addresses: DeviceArray, lengths: DeviceArray) -> None:
    """Copy the bands at these addresses to these places in `joined`."""
    _compiled(_JOIN)((len(starts),), (_BLOCK,), (joined, starts, addresses, lengths))


def aim(targets: DeviceArray, bands: DeviceArray, stride: int) -> None:
    """Fill `targets` with addresses in `bands`, which are `stride` bytes apart."""
    _compiled(_AIM)((ceil_div(len(targets), _BLOCK),), (_BLOCK,), (targets, bands.data.ptr, stride, len(targets)))


def renumber(ids: DeviceArray, words: DeviceArray) -> None:
    """Change the ids in each row of `ids` as `words` say."""
    count = ids.size // len(ids)
    grid = len(ids), min(ceil_div(count, _BLOCK * _IDS_A_THREAD), _MOST_BLOCKS_A_ROW)
    _compiled(_RENUMBER_BY_SIZE[ids.itemsize])(grid, (_BLOCK,), (ids, count, words))


def aligned(size: Any) -> Any:
    """Round sizes up to what nvCOMP's addresses must be a multiple of."""
    return ceil_div(size, _ALIGNMENT) * _ALIGNMENT


class Cut(NamedTuple):
    """How each of some tensors is cut into bands."""

    size: int
    row_size: int
    band_size: int

    @classmethod
    def of(cls, size: int, packing: Packing) -> "Cut":
        return cls(size, packing.row_size, min(packing.band_size, size))

    @property
    def bands(self) -> int:
        return ceil_div(self.size, self.band_size)

    @property
    def stride(self) -> int:
        return int(aligned(self.band_size))

    @functools.lru_cache(32)  # noqa: B019 - a tuple of three numbers
    def lengths(self, items: int) -> Array:
        """Return the decoded length of each band of that many tensors."""
        return np.tile(np.minimum(self.band_size, self.size - np.arange(self.bands) * self.band_size), items)

    def run_filter(
        self, source: str, plain: DeviceArray, filtered: DeviceArray, filters: DeviceArray, copies: bool
    ) -> None:
        """Launch APPLY or UNDO. `copies` says that no tensor has a filter."""
        # A plain copy has no rows to keep to, and the stored row may be a single byte.
        row_size = 4 * _BLOCK if copies else self.row_size
        grid = len(filters) * self.bands, ceil_div(row_size, _BLOCK)
        sizes = self.size, row_size, self.band_size, self.stride, self.bands
        _compiled(source)(grid, (_BLOCK,), (plain, filtered, filters, *sizes))


def room_to_unpack(sizes: Sequence[float], at_best: bool) -> float:
    """Estimate the device memory for arrays of these sizes and nvCOMP's scratch: the least, or the most that helps."""
    return sum(sizes) + max(sizes, default=0) * (nvcomp.SCRATCH_RATIO if at_best else _LEAST_SCRATCH_RATIO)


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


def room_to_pack(columns: Sequence[tuple[int, Packing]], items: int) -> float:
    """Estimate the device memory for that many tensors of each size and packing: two copies, and nvCOMP's scratch.

    Over a gigabyte of the scratch is there whatever their number.
    """
    cuts = [Cut.of(*column) for column in columns]
    bands, largest = items * sum(cut.bands for cut in cuts), max(cut.band_size for cut in cuts)
    return 2.1 * items * sum(cut.size for cut in cuts) + nvcomp.scratch_size("Compress", bands, largest)
