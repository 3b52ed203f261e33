"""Reversible changes that make an image's rows compress better. No filter looks outside its band.

The inner loops run from 0 over one-dimensional slices, which is what lets LLVM vectorise them.
"""

from enum import IntEnum

import numpy as np

from gtpipe._jit import kernel
from gtpipe.perception.model.element_type import Array


class Filter(IntEnum):
    """What is done to a band before zstd. The numbers are part of the format."""

    NONE = 0
    UP = 1
    """Each byte less the one above it."""
    GREEN_UP = 2
    """UP, then each pixel's red and blue less its green."""
    WORD_UP = 3
    """Each 32-bit word less the one above it, zigzagged, with a row's bytes sorted into four planes."""
    WORD_SLOPE = 4
    """As WORD_UP, but less the straight line through the two words above."""


UNIT_SIZE: dict[int, int] = {Filter.NONE: 1, Filter.UP: 1, Filter.GREEN_UP: 3, Filter.WORD_UP: 4, Filter.WORD_SLOPE: 4}
"""A filter's rows are a multiple of this many bytes."""


def apply_filter(which: int, data: Array, row_size: int, band_size: int) -> Array:
    """Return the filtered bytes of `data`, which holds whole rows."""
    if which == Filter.NONE.value:
        return data
    rows, band_rows = data.reshape(-1, row_size), band_size // row_size
    out = np.empty_like(rows)
    if which in (Filter.UP.value, Filter.GREEN_UP.value):
        subtract_bytes(rows, out, band_rows, which == Filter.GREEN_UP.value)
    else:
        subtract_words(rows.view(np.uint32), out, band_rows, which == Filter.WORD_SLOPE.value)
    return out.reshape(-1)


def undo_filter(which: int, data: Array, row_size: int, band_size: int) -> None:
    """Turn filtered bytes back into the tensor's, in place."""
    if which == Filter.NONE.value:
        return
    rows, band_rows = data.reshape(-1, row_size), band_size // row_size
    if which in (Filter.UP.value, Filter.GREEN_UP.value):
        add_bytes(rows, band_rows, which == Filter.GREEN_UP.value)
    else:
        add_words(rows, rows.view(np.uint32), band_rows, which == Filter.WORD_SLOPE.value)


@kernel("void(Array(uint8, 2, 'C', readonly=True), uint8[:, ::1], intp, boolean)")
def subtract_bytes(rows: Array, out: Array, band_rows: int, green: bool) -> None:
    """Apply UP, or GREEN_UP."""
    size = rows.shape[1]
    is_red, is_blue = np.zeros(size, np.uint8), np.zeros(size, np.uint8)
    if green:
        is_red[0::3] = is_blue[2::3] = 255
    padded = np.zeros(size + 2, np.uint8)
    left, delta, right = padded[:-2], padded[1:-1], padded[2:]
    for y in range(len(rows)):
        row, above, target = rows[y], rows[y - 1], out[y]
        keep = np.uint8(255 if y % band_rows else 0)
        for x in range(size):
            delta[x] = row[x] - (above[x] & keep)
        for x in range(size):
            target[x] = delta[x] - (right[x] & is_red[x]) - (left[x] & is_blue[x])


@kernel("void(uint8[:, ::1], intp, boolean)")
def add_bytes(rows: Array, band_rows: int, green: bool) -> None:
    """Undo UP or GREEN_UP, in place."""
    # Green is right of red and left of blue: masked, shifted loads find it with no shuffle of channels.
    size = rows.shape[1]
    is_red, is_blue = np.zeros(size, np.uint8), np.zeros(size, np.uint8)
    if green:
        is_red[0::3] = is_blue[2::3] = 255
    padded, zeros = np.zeros(size + 2, np.uint8), np.zeros(size, np.uint8)
    left, delta, right = padded[:-2], padded[1:-1], padded[2:]
    for y in range(len(rows)):
        row, above = rows[y], rows[y - 1] if y % band_rows else zeros
        for x in range(size):
            delta[x] = row[x]
        for x in range(size):
            row[x] = above[x] + delta[x] + (right[x] & is_red[x]) + (left[x] & is_blue[x])


@kernel("void(Array(uint32, 2, 'C', readonly=True), uint8[:, ::1], intp, boolean)")
def subtract_words(rows: Array, out: Array, band_rows: int, slope: bool) -> None:
    """Apply WORD_UP, or WORD_SLOPE."""
    count = rows.shape[1]
    zigzag = np.empty(count, np.uint32)
    for y in range(len(rows)):
        row, above, higher = rows[y], rows[y - 1], rows[max(y - 2, 0)]
        keep_above = np.uint32(0xFFFFFFFF if y % band_rows else 0)
        keep_slope = np.uint32(0xFFFFFFFF if slope and y % band_rows > 1 else 0)
        for x in range(count):
            delta = np.uint32(row[x] - (above[x] & keep_above) - ((above[x] - higher[x]) & keep_slope))
            zigzag[x] = (delta << 1) ^ -(delta >> 31)
        for byte in range(4):
            plane, shift = out[y, byte * count :], np.uint32(8 * byte)
            for x in range(count):
                plane[x] = np.uint32(zigzag[x] >> shift)


@kernel("void(uint8[:, ::1], uint32[:, ::1], intp, boolean)")
def add_words(planes: Array, rows: Array, band_rows: int, slope: bool) -> None:
    """Undo WORD_UP or WORD_SLOPE, in place: `planes` and `rows` are the same memory."""
    count = rows.shape[1]
    delta, zeros = np.empty(count, np.uint32), np.zeros(count, np.uint32)
    for y in range(len(rows)):
        first, second = planes[y, :count], planes[y, count:]
        third, fourth = planes[y, 2 * count :], planes[y, 3 * count :]
        for x in range(count):
            word = np.uint32(first[x] | second[x] << 8 | third[x] << 16 | fourth[x] << 24)
            delta[x] = (word >> 1) ^ -(word & 1)
        row, above = rows[y], rows[y - 1] if y % band_rows else zeros
        higher = rows[y - 2] if slope and y % band_rows > 1 else above
        for x in range(count):
            row[x] = delta[x] + 2 * above[x] - higher[x]
