"""The zstd codec: a tensor's bytes as a table of bands, then the bands, each a zstd frame of its own."""

import math

import imagecodecs
import numpy as np
import xxhash

from gtpipe._integers import ceil_div
from gtpipe.perception.codecs.filters import UNIT_SIZE, Filter, apply_filter, undo_filter
from gtpipe.perception.codecs.packing import Packing, as_bytes, row_shape
from gtpipe.perception.model.element_type import Array

# Smaller bands compress worse. Larger ones make a crop decode more than it needs.
_BAND_SIZE, _LARGE_BAND_SIZE = 64 * 1024, 96 * 1024
# A filter gains nothing on a band's first rows, so wide images get large bands, and very wide ones larger still.
_USUAL_BAND_ROWS, _MIN_BAND_ROWS = 24, 8
_ROW_SIZES = range(64, 256 * 1024)
# Below this, a filter does not save enough to be worth loading numba for.
_LEAST_FILTERED_SIZE = 64 * 1024
# Higher levels cost several times as much to write, for 1 to 5 % of size.
_LEVEL = 1
# The most that zstd can do: a block of 128 KiB in 4 bytes.
_MAX_RATIO = 32 * 1024

TABLE_ENTRY = np.dtype([("length", "<u4"), ("checksum", "<u8")])
"""What a cell's table says of each band."""


def pack(array: Array, dims: tuple[str, ...]) -> tuple[Array, Packing]:
    """Compress a C-contiguous array into a cell."""
    packing = _best_packing(array, dims)
    bands = _compressed(as_bytes(array), packing) if array.size else []
    table = np.array([(len(band), xxhash.xxh3_64_intdigest(band)) for band in bands], TABLE_ENTRY)
    return np.frombuffer(b"".join([table.tobytes(), *bands]), np.uint8), packing


def cut_for(shape: tuple[int, ...], itemsize: int, dims: tuple[str, ...]) -> tuple[int, int]:
    """Return the sizes of a row and of a band, in bytes, for a tensor of this form."""
    if (row_size := math.prod(row_shape(shape, dims)) * itemsize) not in _ROW_SIZES:
        return 1, _BAND_SIZE
    rows = max(_BAND_SIZE // row_size, min(_USUAL_BAND_ROWS, _LARGE_BAND_SIZE // row_size), _MIN_BAND_ROWS)
    return row_size, rows * row_size


def _best_packing(array: Array, dims: tuple[str, ...]) -> Packing:
    """Choose how to pack a C-contiguous array, by trying each filter on a few of its bands."""
    data, packings = as_bytes(array), _candidates(array, dims)
    if len(packings) == 1:
        return packings[0]
    size = packings[0].band_size
    sample = np.concatenate([data[at : at + size] for at in _sample_bands(range(0, len(data), size))])
    return min(packings, key=lambda packing: sum(map(len, _compressed(sample, packing))))


def _candidates(array: Array, dims: tuple[str, ...]) -> list[Packing]:
    row_size, band_size = cut_for(array.shape, array.itemsize, dims)
    filters = _candidate_filters(array) if row_size in _ROW_SIZES else []
    return [Packing(which.value, row_size, band_size) for which in (Filter.NONE, *filters)]


def _compressed(data: Array, packing: Packing) -> list[bytes]:
    which, row_size, band_size = packing
    filtered = apply_filter(which, data, row_size, band_size)
    parts = (filtered[start : start + band_size] for start in range(0, len(data), band_size))
    return [bytes(imagecodecs.zstd_encode(part, _LEVEL)) for part in parts]


def unpack(stored: Array, packing: Packing, out: Array, needed: range | None = None) -> bool:
    """Decode a cell that `can_unpack` into the bytes of `out`, or only the bands with the `needed` bytes.

    Says whether the bands filled their place exactly.
    """
    if not len(out):
        return True
    band_size, table_size = packing.band_size, _table_size(len(out), packing.band_size)
    bands = stored[table_size:]
    if needed:
        first, last = needed.start // band_size, ceil_div(needed.stop, band_size)
        lengths = stored[:table_size].view(TABLE_ENTRY)["length"].tolist()
        bands, out = bands[sum(lengths[:first]) : sum(lengths[:last])], out[first * band_size : last * band_size]
    try:
        # One call takes all the bands, but does not notice a missing one.
        if len(imagecodecs.zstd_decode(bands, out=out)) != len(out):
            return False
    except imagecodecs.ZstdError:
        return False
    undo_filter(packing.filter, out, packing.row_size, band_size)
    return True


def can_unpack(packing: Packing, length: int, size: int) -> bool:
    """Say whether `length` stored bytes, packed that way, could be a tensor of `size` bytes."""
    which, row_size, band_size = packing
    return (
        which in UNIT_SIZE
        and 0 < row_size <= band_size
        and row_size % UNIT_SIZE[which] == band_size % row_size == size % row_size == 0
        and size <= (length - _table_size(size, band_size)) * _MAX_RATIO
    )


def _table_size(size: int, band_size: int) -> int:
    return ceil_div(size, band_size) * TABLE_ENTRY.itemsize


def _candidate_filters(array: Array) -> list[Filter]:
    if array.nbytes < _LEAST_FILTERED_SIZE or array.ndim < 2:
        return []
    if array.dtype == np.uint8:
        return [Filter.GREEN_UP if array.shape[-1] == 3 else Filter.UP]
    if array.dtype == np.float32:
        return [Filter.WORD_UP, Filter.WORD_SLOPE]
    return []  # id maps are long runs, which zstd takes well as they are


def _sample_bands(starts: range) -> list[int]:
    """Choose up to two of the bands, evenly spaced."""
    count = min(2, math.ceil(len(starts) / 4))
    return [starts[len(starts) * (2 * part + 1) // (2 * count)] for part in range(count)]
