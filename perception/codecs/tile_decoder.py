"""The kernel that decodes tiles. It works on raw addresses, so it trusts nothing that a cell says."""

import functools
from collections.abc import Callable
from typing import Any

from gtpipe.perception.codecs.packing import BOTTOM, LEFT, LENGTH, RIGHT, TOP
from gtpipe.perception.codecs.simd import address_of, copy, helper, helper_for_constants, read
from gtpipe.perception.codecs.tile_blocks import (
    BLOCK,
    GROUPS,
    ROW_GROUPS,
    WIDTHS_AT_ONCE,
    advance_plane,
    clear,
    clear_block,
    first_block,
    for_pixels,
    from_planes,
    from_residuals,
    from_zeros,
    packed_size,
    prefetch_pixels,
    tile_length,
    unpack_block,
    used_groups,
)
from gtpipe.perception.codecs.tile_cells import (
    CELLS,
    LENGTH_AT,
    Sizes,
    cell_address,
    entry_address,
    is_in_cell,
)
from gtpipe.perception.codecs.tile_format import (
    FIRST_WIDTHS,
    GROUP,
    LAST_WIDTHS,
    SECOND_WIDTHS,
    SLACK,
    TILE_HEIGHT,
    TILE_WIDTH,
)
from gtpipe.perception.model.element_type import Array

WORK_BYTES = 2 << 10
"""The work memory that the kernel needs for each byte of a pixel."""

# Memory is fetched this many rows before it is written, since a tile's rows are too short for the processor to do so.
_ROWS_AHEAD = 4


@functools.cache
def decoder(itemsize: int, channels: int) -> Callable[..., Any]:
    """Make the decoder for one form of pixel."""
    planes = itemsize * channels

    def decode(stored: Array, starts: Array, table: Array, sizes: Sizes, work: Array, out: Array) -> int:
        """Decode each cell into its row of `out`. Returns the first that is malformed, or else their number."""
        _, width, across, table_size = sizes
        stride, spare = width * planes, first_block(work)
        for row in range(len(table)):
            about, image = table[row], address_of(out) + row * out.shape[1]
            cell = cell_address(stored, starts[row], about, sizes)
            for top in range(about[TOP] & -TILE_HEIGHT, about[BOTTOM], TILE_HEIGHT):
                for left in range(about[LEFT] & -TILE_WIDTH, about[RIGHT], TILE_WIDTH):
                    entry = entry_address(cell, top, left, across)
                    start, length = read(entry, 32), read(entry + LENGTH_AT, 32)
                    if not is_in_cell(start, length, table_size, about[LENGTH]):
                        return row
                    extent = min(about[BOTTOM] - top, TILE_HEIGHT), min(about[RIGHT] - left, TILE_WIDTH)
                    place = image + top * stride + left * planes, stride, width - left
                    if not _decode_tile(cell + start, length, extent, place, spare, itemsize, channels):
                        return row
        return len(table)

    return for_pixels(decode, f"int64({CELLS}, uint8[::1], uint8[:, ::1])", itemsize, channels)


@helper_for_constants
def _decode_tile(
    tile: int,
    length: int,
    extent: tuple[int, int],
    place: tuple[int, int, int],
    work: int,
    itemsize: int,
    channels: int,
) -> bool:
    """Decode a tile's first rows and columns, which `extent` counts. Says whether the tile is well formed.

    `place` has the address of its first pixel, the bytes from row to row, and the pixels to the image's right edge.
    """
    (rows, columns), (line, stride, room) = extent, place
    planes, step = itemsize * channels, BLOCK // itemsize
    row_size = planes * TILE_WIDTH
    row, edge, carry = work, work + row_size, work + 2 * row_size
    second = carry + channels * BLOCK
    widths = second + planes * SECOND_WIDTHS
    source, shift = _unpack_widths(tile, length, planes, second, widths), read(tile, 8)
    if not source or shift >= (8 * itemsize if itemsize > 1 else 1):
        return False
    # A last block that would reach into the next row goes by way of `edge`, which is also above the first row.
    is_cut, above = columns + -columns % step > room, edge
    clear(row, 2 * row_size)
    for _ in range(rows):
        used, target = 0, edge if is_cut else line
        for plane in range(row, row + row_size, TILE_WIDTH):
            used |= used_groups(widths)
            if itemsize == 1:
                source = advance_plane(source, widths, plane) if used_groups(widths) else source
            elif used_groups(widths):
                source = _unpack(source, widths, plane, TILE_WIDTH)
            else:
                clear(plane, TILE_WIDTH)
            widths += ROW_GROUPS
        clear(carry, channels * BLOCK)
        for x in range(0, columns, step):
            at = x * planes
            prefetch_pixels(line + _ROWS_AHEAD * stride + at, channels)
            if itemsize == 1:
                from_planes(target + at, row + x, channels)
            elif used % (1 << step // GROUP):
                from_residuals(target + at, shift, above + at, carry, row + x, itemsize, channels)
            else:
                from_zeros(target + at, shift, above + at, carry, itemsize, channels)
            used >>= step // GROUP
        if is_cut:
            copy(line, edge, columns * planes)
        above, line = target, line + stride
    return True


@helper
def _unpack_widths(tile: int, length: int, planes: int, second: int, first: int) -> int:
    """Unpack both levels of widths. Returns where the residuals start, or 0 unless all adds up to `length`."""
    last, source, end = tile + 1, tile + 1 + planes * LAST_WIDTHS, tile + length - SLACK
    if source > end or source + _packed_size(last, planes * LAST_WIDTHS) > end:
        return 0
    source = _unpack(source, last, second, planes * SECOND_WIDTHS)
    if source + _packed_size(second, planes * SECOND_WIDTHS) > end:
        return 0
    source = _unpack(source, second, first, planes * FIRST_WIDTHS)
    return source if tile_length(source - tile + _packed_size(first, planes * FIRST_WIDTHS)) == length else 0


@helper
def _packed_size(widths: int, count: int) -> int:
    size = 0
    for at in range(widths, widths + count, WIDTHS_AT_ONCE):
        size += packed_size(at)
    return size


@helper
def _unpack(source: int, widths: int, start: int, size: int) -> int:
    """Unpack whole blocks, by widths that were checked. Returns where the bit planes end."""
    for block in range(start, start + size, BLOCK):
        if read(widths, 64):
            source = unpack_block(source, widths, block)
        else:
            clear_block(block)
        widths += GROUPS
    return source
