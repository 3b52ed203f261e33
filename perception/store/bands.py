"""The packed codec: a tensor's bytes as a table of bands, then the bands, each a zstd frame of its own."""

import math
import struct
from typing import Any, NamedTuple

import imagecodecs
import numpy as np
import xxhash
import zstandard

from gtpipe.perception import kinds
from gtpipe.perception.element_type import Array
from gtpipe.perception.store.filters import UNIT_SIZE, Filter, apply_filter, undo_filter

# Smaller bands compress worse; larger ones leave a GPU with too few to work on at once.
_BAND_SIZE = 96 * 1024
# A filter gains nothing on a band's first row, so very wide images get larger bands.
_MIN_BAND_ROWS = 8
_ROW_SIZES = range(64, 256 * 1024)
# Below this, a filter would save too little to be worth loading numba for.
_MIN_FILTERED_SIZE = 64 * 1024
# Level 1 with only long matches: short ones in filtered pixels save nothing, and slow both writing and reading.
# Higher levels cost several times as much to write, for 1 to 5 % of size.
_EFFORT = zstandard.ZstdCompressionParameters(strategy=zstandard.STRATEGY_FAST, min_match=7, hash_log=10, window_log=17)
# The most that zstd can do: a block of 128 KiB in 4 bytes.
_MAX_RATIO = 32 * 1024

_TABLE_ENTRY = struct.Struct("<IQ")


class Packing(NamedTuple):
    """How one tensor was cut and filtered. The sizes are bytes before compression."""

    filter: int = Filter.NONE
    row_size: int = 0
    band_size: int = 0


def as_bytes(array: Array) -> Array:
    """A flat view of the bytes of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8)


def pack(array: Array, dims: tuple[str, ...]) -> tuple[bytes, Packing]:
    """Compress a C-contiguous array, with the filter that does best on a few of its bands."""
    data = as_bytes(array)
    row_size = _row_size(array, dims)
    if row_size in _ROW_SIZES:
        band_size = max(_BAND_SIZE // row_size, _MIN_BAND_ROWS) * row_size
        candidates = _candidate_filters(array)
    else:
        row_size, band_size, candidates = 1, _BAND_SIZE, []

    def compress(which: Filter, rows: Array) -> list[bytes]:
        filtered = apply_filter(which, rows, row_size, band_size)
        parts: list[Any] = [filtered[start : start + band_size].data for start in range(0, len(rows), band_size)]
        # One call for all: a thread that gives up the GIL for each band spends its time waiting to get it back.
        frames = zstandard.ZstdCompressor(compression_params=_EFFORT).multi_compress_to_buffer(parts)
        return [frames[at].tobytes() for at in range(len(parts))]

    best = Filter.NONE
    if candidates:
        sample = np.concatenate([data[at : at + band_size] for at in _spread(range(0, len(data), band_size))])
        best = min((best, *candidates), key=lambda each: sum(map(len, compress(each, sample))))
    bands = compress(best, data) if len(data) else []
    table = [_TABLE_ENTRY.pack(len(band), xxhash.xxh3_64_intdigest(band)) for band in bands]
    return b"".join(table + bands), Packing(best.value, row_size, band_size)


def unpack(stored: Array, packing: Packing, out: Array) -> bool:
    """Decode a cell that `can_unpack` into the bytes of `out`. Says whether the bands filled it exactly."""
    if not len(out):
        return True
    bands = stored[_table_size(len(out), packing.band_size) :]
    try:
        # One call takes all the bands, but does not notice a missing one.
        if len(imagecodecs.zstd_decode(bands, out=out)) != len(out):
            return False
    except imagecodecs.ZstdError:
        return False
    undo_filter(packing.filter, out, packing.row_size, packing.band_size)
    return True


def can_unpack(packing: Packing, length: int, size: int) -> bool:
    """Whether `length` stored bytes, packed that way, could be a tensor of `size` bytes."""
    which, row_size, band_size = packing
    return (
        which in UNIT_SIZE
        and 0 < row_size <= band_size
        and row_size % UNIT_SIZE[Filter(which)] == band_size % row_size == size % row_size == 0
        and size <= (length - _table_size(size, band_size)) * _MAX_RATIO
    )


def _table_size(size: int, band_size: int) -> int:
    return -(-size // band_size) * _TABLE_ENTRY.size


def _row_size(array: Array, dims: tuple[str, ...]) -> int:
    """The bytes in one line of pixels. A tensor that names no axes is taken for an image all the same."""
    if kinds.WIDTH in dims:
        first_axis = dims.index(kinds.WIDTH)
    else:
        first_axis = -2 if array.ndim > 2 and array.shape[-1] <= 4 else -1
    return math.prod(array.shape[first_axis:]) * array.itemsize


def _candidate_filters(array: Array) -> list[Filter]:
    if array.nbytes < _MIN_FILTERED_SIZE or array.ndim < 2:
        return []
    if array.dtype == np.uint8:
        return [Filter.GREEN_UP if array.shape[-1] == 3 else Filter.UP]
    if array.dtype == np.float32:
        return [Filter.WORD_UP, Filter.WORD_SLOPE]
    return []  # id maps are long runs, which zstd takes well as they are


def _spread(starts: range) -> list[int]:
    """Up to two bands, evenly spaced."""
    count = min(2, math.ceil(len(starts) / 4))
    return [starts[len(starts) * (2 * part + 1) // (2 * count)] for part in range(count)]
