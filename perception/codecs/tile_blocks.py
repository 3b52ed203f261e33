"""The tile codec's vector code. It works on raw addresses, and mostly takes a block of 64 bytes at a time."""

import functools
import itertools
import operator
from collections.abc import Callable, Iterator
from typing import Any

from gtpipe._jit import kernel
from gtpipe.perception.codecs import tile_format
from gtpipe.perception.codecs.simd import Value, address_of, helper, inlined
from gtpipe.perception.codecs.tile_format import GROUP, TILE_WIDTH
from gtpipe.perception.model.element_type import Array

BLOCK = 64
GROUPS = BLOCK // GROUP
"""The groups in a block. Their widths are one word."""
ROW_GROUPS = TILE_WIDTH // GROUP
WIDTHS_AT_ONCE = 16
_LANE = 16  # x86 shuffles bytes cheaply only within this many
_LONGER_THAN_ANY_TILE = 32  # as a power of two


tile_length = helper(tile_format.tile_length)


def for_pixels(function: Callable[..., Any], signature: str, itemsize: int, channels: int) -> Callable[..., Any]:
    """Make a kernel of a function that serves one form of pixel."""
    function.__qualname__ = f"{function.__name__}_{itemsize}x{channels}"  # the cache and the linker go by this name
    return kernel(signature)(function)


@helper
def first_block(work: Array) -> int:
    """Return the first address in the array that is a multiple of a block."""
    return (address_of(work) + BLOCK - 1) & -BLOCK


@helper
def clear(start: int, size: int) -> None:
    for block in range(start, start + size, BLOCK):
        clear_block(block)


@inlined
def clear_block(block: Value) -> None:
    block.store(block.zeros(8, BLOCK))


@inlined
def bits_in_block(block: Value) -> Value:
    """Return the OR of the block's words."""
    return block.load(64, GROUPS).reduce("or")


@inlined
def used_groups(widths: Value) -> Value:
    """Return a bit for each group in a plane's row, which is set unless the group is all zeros."""
    return widths.load(8, ROW_GROUPS).signed_above(0).view(ROW_GROUPS)


@inlined
def packed_size(widths: Value) -> Value:
    """Add up `WIDTHS_AT_ONCE` widths. If one is too large, the sum is more than a tile can hold."""
    values = widths.load(8, WIDTHS_AT_ONCE)
    too_large = (values > GROUP).view(WIDTHS_AT_ONCE).resized(64)
    return values.resized(32).reduce("add").resized(64) + (too_large << _LONGER_THAN_ANY_TILE)


@inlined
def pack_block(block: Value, widths: Value, target: Value) -> Value:
    """Store a block's widths and bit planes. Returns where the planes end; a word beyond that is overwritten."""
    planes = _transposed(block.load(64, GROUPS))
    lengths = (planes.view(8) > 0).view(GROUP).bit_length()
    widths.store(lengths)
    for group in range(GROUPS):
        target.store(planes[group])
        target += (lengths.view(64) >> 8 * group) & 255
    return target


@inlined
def unpack_block(source: Value, widths: Value, block: Value) -> Value:
    """Undo `pack_block`. Returns where the planes end; a word beyond that is read."""
    planes = source.zeros(64, GROUPS)
    for group in range(GROUPS):
        planes = planes.replaced(group, source.load(64))
        source += (widths + group).load(8).resized(64)
    width_at_each_byte = widths.load(8, GROUPS).take(at // GROUP for at in range(BLOCK))
    is_own = width_at_each_byte.signed_above([at % GROUP for at in range(BLOCK)])
    block.store(_transposed(is_own.keep(planes.view(8)).view(64)))
    return source


def _transposed(words: Value) -> Value:
    """Transpose each word as a matrix of 8 x 8 bits, by swapping ever larger squares across the diagonal."""
    for distance, squares in (7, 0x00AA00AA00AA00AA), (14, 0x0000CCCC0000CCCC), (28, 0x00000000F0F0F0F0):
        swapped = (words ^ (words >> distance)) & squares
        words ^= swapped ^ (swapped << distance)
    return words


@inlined
def advance_plane(source: Value, widths: Value, plane: Value) -> Value:
    """Turn a row of one-byte values into the next one, by its packed residuals. Returns where their bit planes end.

    This takes half the instructions of going block by block, since each vector has one byte of all 32 groups.
    """
    words = []
    for group in range(ROW_GROUPS):
        words.append(source.load(64))
        source += (widths + group).load(8).resized(64)
    empty, lengths = source.zeros(64, 4), widths.load(8, ROW_GROUPS)
    pairs = [empty.replaced(0, words[at]).replaced(2, words[at + _LANE]).view(8) for at in range(_LANE)]
    bit_planes = _lanes_transposed([_zipped(pairs[at], pairs[at + GROUP])[0] for at in range(GROUP)])
    signs, *higher = (lengths.signed_above(bit).keep(each).view(64) for bit, each in enumerate(bit_planes))
    rows = [*(each ^ signs for each in higher), signs]  # which undoes the zigzag
    for distance, mask in (4, 0x0F0F0F0F0F0F0F0F), (2, 0x3333333333333333), (1, 0x5555555555555555):
        for low in (at for at in range(GROUP) if not at & distance):
            swapped = ((rows[low] >> distance) ^ rows[low + distance]) & mask
            rows[low], rows[low + distance] = rows[low] ^ (swapped << distance), rows[low + distance] ^ swapped
    sums = list(itertools.accumulate(row.view(8) for row in rows))
    before = _running_sums(sums[-1]) - sums[-1]
    changes = _lanes_transposed([each + before for each in sums])
    for at, lane in itertools.product(range(0, GROUP, 2), range(2)):
        place = plane + (lane * GROUP + at) * _LANE
        own_lanes = [*range(lane * _LANE, (lane + 1) * _LANE), *range((lane + 2) * _LANE, (lane + 3) * _LANE)]
        place.store(place.load(8, 2 * _LANE) + changes[at].take(own_lanes, changes[at + 1]))
    return source


def _zipped(first: Value, second: Value) -> list[Value]:
    """Interleave the bytes of the low halves of each lane, and those of the high halves."""
    low = [at - at % _LANE + at % _LANE // 2 + at % 2 * first.count for at in range(first.count)]
    return [first.take(low, second), first.take((at + _LANE // 2 for at in low), second)]


def _lanes_transposed(vectors: list[Value]) -> list[Value]:
    """Transpose 8 vectors lane by lane: afterwards, each 8 bytes in a row have one byte from each vector."""
    for _ in range(3):
        vectors = [half for at in range(4) for half in _zipped(vectors[at], vectors[at + 4])]
    return vectors


# The functions below take `BLOCK // itemsize` pixels of a row. A pixel's *change* is its value less the one above it,
# and `carry` has a block for each channel, which passes on the change of the pixel to the left.
# `planes` is the first pixel's place in a row of residuals, which has TILE_WIDTH bytes for each byte of a pixel.


@inlined
def to_residuals(
    pixels: Value, shift: Value, above: Value, carry: Value, planes: Value, itemsize: int, channels: int
) -> None:
    """Predict some pixels, and store the residuals' bytes in their planes. `above` keeps a block for each channel."""
    bits, count = 8 * itemsize, BLOCK // itemsize
    mixed = pixels.load(bits, count * channels)
    values = [mixed.take(range(channel, count * channels, channels)) for channel in range(channels)]
    if itemsize > 1:
        values = [each >> shift.resized(bits).repeated(count) for each in values]
    elif channels >= 3:
        values[0], values[2] = values[0] - values[1], values[2] - values[1]
    for channel, value in enumerate(values):
        own_above, own_carry = above + channel * BLOCK, carry + channel * BLOCK
        change = value - own_above.load(bits, count)
        residuals = change - own_carry.load(bits, count).take(range(count - 1, 2 * count - 1), change)
        own_above.store(value)
        own_carry.store(change)
        zigzag = (residuals << 1) ^ residuals.signed_shift(bits - 1)
        for byte, plane in _planes_of(channel, planes, itemsize):
            plane.store((zigzag >> 8 * byte).resized(8))


@inlined
def from_residuals(
    pixels: Value, shift: Value, above: Value, carry: Value, planes: Value, itemsize: int, channels: int
) -> None:
    """Undo `to_residuals`, for elements of several bytes. Here `above` is the finished pixels of the row before."""
    bits, count, changes = 8 * itemsize, BLOCK // itemsize, []
    for channel in range(channels):
        parts = (
            plane.load(8, count).resized(bits) << 8 * byte for byte, plane in _planes_of(channel, planes, itemsize)
        )
        zigzag, own_carry = functools.reduce(operator.or_, parts), carry + channel * BLOCK
        sums = _running_sums((zigzag >> 1) ^ (zigzag << bits - 1).signed_shift(bits - 1))
        changes.append(sums + own_carry.load(bits, count))
        own_carry.store(changes[-1].take([count - 1] * count))
    _add_to_above(pixels, shift, above, changes)


@inlined
def from_zeros(pixels: Value, shift: Value, above: Value, carry: Value, itemsize: int, channels: int) -> None:
    """Do what `from_residuals` does where they are all 0."""
    changes = [(carry + channel * BLOCK).load(8 * itemsize, BLOCK // itemsize) for channel in range(channels)]
    _add_to_above(pixels, shift, above, changes)


@inlined
def from_planes(pixels: Value, planes: Value, channels: int) -> None:
    """Make pixels of the one-byte values that `advance_plane` keeps."""
    values = [(planes + channel * TILE_WIDTH).load(8, BLOCK) for channel in range(channels)]
    if channels >= 3:
        values[0], values[2] = values[0] + values[1], values[2] + values[1]
    pixels.store(_interleaved(values))


@inlined
def prefetch_pixels(pixels: Value, channels: int) -> None:
    for channel in range(channels):
        (pixels + channel * BLOCK).prefetch()


def _planes_of(channel: int, planes: Value, itemsize: int) -> Iterator[tuple[int, Value]]:
    return ((byte, planes + (channel * itemsize + byte) * TILE_WIDTH) for byte in range(itemsize))


def _running_sums(values: Value) -> Value:
    """Sum within each word by shifts, which are cheap. Then, as runs double, odd ones add the sum before them."""
    bits, count, run = values.bits, values.count, 1
    while run * bits < 64:
        values += (values.view(64) << run * bits).view(bits)
        run *= 2
    while run < count:
        values += values.take(at - at % run - 1 if at & run else count for at in range(count))
        run *= 2
    return values


def _add_to_above(pixels: Value, shift: Value, above: Value, changes: list[Value]) -> None:
    mixed = _interleaved(changes)
    pixels.store(above.load(mixed.bits, mixed.count) + (mixed << shift.resized(mixed.bits).repeated(mixed.count)))


def _interleaved(channels: list[Value]) -> Value:
    count = channels[0].count
    pairs = [channels[at].take(range(2 * count), *channels[at + 1 : at + 2]) for at in range(0, len(channels), 2)]
    return pairs[0].take((channel * count + at for at in range(count) for channel in range(len(channels))), *pairs[1:])
