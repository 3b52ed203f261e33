"""Undoing the filters of an RGBA PNG's lines. libpng takes twice as long for a photo, and five times for a mask."""

import numpy as np

from gtpipe._jit import kernel
from gtpipe.perception.codecs.png_files import LineFilter, rgba_lines
from gtpipe.perception.model.element_type import Array

# Paeth's filter is skipped for spans of this many bytes that are as the line above, as most of a mask is.
_SPAN = 128


def rgba_pixels(content: bytes, height: int, width: int) -> Array | None:
    """Decode a sound file of RGBA bytes into this thread's `scratch`. None for any other."""
    if (lines := rgba_lines(content, height, width)) is None:
        return None
    pixels = lines.reshape(-1)[: 4 * height * width]
    _unfilter(lines, pixels.reshape(height, -1))
    return pixels.reshape(height, width, 4)


@kernel("void(uint8[:, ::1], uint8[:, ::1])")
def _unfilter(lines: Array, pixels: Array) -> None:
    """Fill `pixels`, which may begin where `lines` do.

    Indices are unsigned, since numba's test for negative ones would keep the loops from being vectorised.
    """
    pixel = np.uintp(4)
    size = np.uintp(pixels.shape[1]) + pixel  # a line starts with the zeros that are left of its first pixel
    line, above = np.zeros(size, np.uint8), np.zeros(size, np.uint8)
    for y in range(len(lines)):
        line_filter, deltas, done, target = lines[y, 0], lines[y, 1:], line[4:], pixels[y]
        for x in range(len(done)):
            done[x] = deltas[x]
        if line_filter == LineFilter.LEFT.value:
            for x in range(pixel, size):
                line[x] += line[x - pixel]
        elif line_filter == LineFilter.UP.value:
            for x in range(pixel, size):
                line[x] += above[x]
        elif line_filter == LineFilter.AVERAGE.value:
            for x in range(pixel, size):
                line[x] += (np.int16(line[x - pixel]) + above[x]) >> 1
        elif line_filter == LineFilter.PAETH.value:
            for start in range(pixel, size, np.uintp(_SPAN)):
                end, changes = min(start + np.uintp(_SPAN), size), np.uint8(0)
                for x in range(start - pixel, start):
                    changes = np.uint8(changes | (line[x] ^ above[x]))
                for x in range(start, end):
                    changes = np.uint8(changes | line[x])
                if not changes:
                    for x in range(start, end):
                        line[x] = above[x]
                    continue
                for x in range(start, end):
                    left, up, corner = np.int16(line[x - pixel]), np.int16(above[x]), np.int16(above[x - pixel])
                    # Of the three, the nearest to left + up - corner.
                    low, high, limit = min(left, up), max(left, up), np.int16(3 * corner - up - left)
                    middle = corner if limit < high else low
                    line[x] += middle if low < limit else high
        for x in range(len(done)):
            target[x] = done[x]
        above, line = line, above
