"""The kernel that encodes tiles. It works on raw addresses, so `tiles` checks its arguments."""

import functools
from collections.abc import Callable
from typing import Any

from gtpipe.perception.codecs.simd import address_of, copy, helper, read, write
from gtpipe.perception.codecs.tile_blocks import (
    BLOCK,
    GROUPS,
    ROW_GROUPS,
    bits_in_block,
    clear,
    clear_block,
    first_block,
    for_pixels,
    pack_block,
    tile_length,
    to_residuals,
)
from gtpipe.perception.codecs.tile_cells import (
    ENTRY_SIZE,
    LENGTH_AT,
)
from gtpipe.perception.codecs.tile_format import (
    FIRST_WIDTHS,
    LAST_WIDTHS,
    RESIDUALS,
    SECOND_WIDTHS,
    TILE_HEIGHT,
    TILE_WIDTH,
)
from gtpipe.perception.model.element_type import Array

WORK_BYTES = 20 << 10
"""The work memory that the kernel needs for each byte of a pixel."""


@functools.cache
def encoder(itemsize: int, channels: int) -> Callable[..., Any]:
    """Make the encoder for one form of pixel."""
    planes, step = itemsize * channels, BLOCK // itemsize
    row_size = planes * TILE_WIDTH

    def encode(data: Array, height: int, width: int, table_size: int, work: Array, out: Array) -> int:
        """Write a cell that lacks only its checksums, and return its length. A block beyond that is overwritten."""
        above = first_block(work)
        carry = above + row_size
        residuals = carry + channels * BLOCK
        first = residuals + row_size
        edge = first + planes * (FIRST_WIDTHS + SECOND_WIDTHS)
        packed = edge + planes * RESIDUALS
        cell = entry = address_of(out)
        end = table_size
        clear(cell, table_size)
        for top in range(0, height, TILE_HEIGHT):
            for left in range(0, width, TILE_WIDTH):
                rows, columns = min(height - top, TILE_HEIGHT), min(width - left, TILE_WIDTH)
                pixels, stride = address_of(data) + (top * width + left) * planes, width * planes
                if columns % BLOCK:
                    _padded(pixels, stride, rows, columns * planes, planes, edge)
                    pixels, stride, columns = edge, row_size, columns + -columns % BLOCK
                shift = _shared_zero_bits(pixels, stride, rows, columns * planes, 8 * itemsize) if itemsize > 1 else 0
                clear(above, edge - above)
                target = packed
                for y in range(rows):
                    clear(carry, channels * BLOCK)
                    for x in range(0, columns, step):
                        at = x * planes
                        to_residuals(
                            pixels + y * stride + at, shift, above + at, carry, residuals + x, itemsize, channels
                        )
                    target = _pack(residuals, row_size, first + y * planes * ROW_GROUPS, target)
                length = _join(cell + end, shift, first, planes, packed, target - packed, edge)
                write(entry, 32, end)
                write(entry + LENGTH_AT, 32, length)
                entry, end = entry + ENTRY_SIZE, end + length
        return end

    signature = "int64(Array(uint8, 1, 'C', readonly=True), int64, int64, int64, uint8[::1], uint8[::1])"
    return for_pixels(encode, signature, itemsize, channels)


@helper
def _padded(pixels: int, stride: int, rows: int, size: int, planes: int, target: int) -> None:
    """Copy rows of `size` bytes, and repeat each one's last pixel to the end of its block, for residuals of 0."""
    for y in range(rows):
        line = target + y * planes * TILE_WIDTH
        copy(line, pixels + y * stride, size)
        for at in range(line + size, line + size + -size % (planes * BLOCK)):
            write(at, 8, read(at - planes, 8))


@helper
def _shared_zero_bits(pixels: int, stride: int, rows: int, size: int, bits: int) -> int:
    """Count the low bits that are 0 in every element, unless all are."""
    used = 0
    for y in range(rows):
        for block in range(pixels + y * stride, pixels + y * stride + size, BLOCK):
            used |= bits_in_block(block)
        if used & 1:
            return 0
    for shift in range(bits):
        for element in range(0, 64, bits):
            if used >> element + shift & 1:
                return shift
    return 0


@helper
def _join(tile: int, shift: int, first: int, planes: int, packed: int, size: int, spare: int) -> int:
    """Pack the widths twice, and write a tile with the `size` bytes at `packed`. Returns its length."""
    second = first + planes * FIRST_WIDTHS
    spare_size = _pack(first, planes * FIRST_WIDTHS, second, spare) - spare
    write(tile, 8, shift)
    end = _pack(second, planes * SECOND_WIDTHS, tile + 1, tile + 1 + planes * LAST_WIDTHS)
    copy(end, spare, spare_size)
    copy(end + spare_size, packed, size)
    end += spare_size + size
    clear_block(end)
    return tile_length(end - tile)


@helper
def _pack(start: int, size: int, widths: int, target: int) -> int:
    """Pack whole blocks. Returns where their bit planes end."""
    for block in range(start, start + size, BLOCK):
        if bits_in_block(block):
            target = pack_block(block, widths, target)
        else:
            write(widths, 64, 0)
        widths += GROUPS
    return target
