"""Undoing the filters of an RGBA PNG's lines. With libdeflate before it, this takes half of libpng's time."""

from typing import Any

import numpy as np
from llvmlite import ir
from numba import config, extending, types  # a submodule by name would deadlock with another thread's import of numba

from gtpipe._jit import kernel
from gtpipe.perception.codecs.png_files import LineFilter, rgba_lines
from gtpipe.perception.model.element_type import Array

_SPAN = 32
_LOW_BITS, _TOP_BITS = 0x7F7F7F7F, 0x80808080


def rgba_pixels(content: bytes, height: int, width: int) -> Array | None:
    """Decode a sound file of RGBA bytes into this thread's `scratch`. None for any other."""
    if config.DISABLE_JIT or (lines := rgba_lines(content, height, width)) is None:
        return None
    pixels = lines.reshape(-1)[: 4 * height * width]
    _unfilter(lines, pixels.view(np.uint32).reshape(height, width))
    return pixels.reshape(height, width, 4)


@extending.register_jitable  # type: ignore[untyped-decorator]
def _add(a: int, b: int) -> int:
    """Add two pixels, with no carry from one channel to the next."""
    return ((a & _LOW_BITS) + (b & _LOW_BITS)) ^ ((a ^ b) & _TOP_BITS)


@extending.intrinsic  # type: ignore[untyped-decorator]
def _add_paeth(typing_context: Any, deltas: Any, above: Any, line: Any, start: Any, end: Any) -> Any:
    """Fill `line[start:end]`, given the pixel before it. The channels go in one vector, which numba cannot say."""

    def build(context: Any, builder: Any, signature: Any, args: Any) -> None:
        from numba.core import cgutils

        pixel, wide = ir.VectorType(ir.IntType(8), 4), ir.VectorType(ir.IntType(16), 4)
        deltas_at, above_at, line_at = (
            builder.bitcast(context.make_array(kind)(context, builder, array).data, pixel.as_pointer())
            for kind, array in zip(signature.args[:3], args[:3], strict=True)
        )

        def load(pixels: Any, x: Any) -> Any:
            return builder.zext(builder.load(builder.gep(pixels, [x]), align=4), wide)

        def if_less(a: Any, b: Any, then: Any, otherwise: Any) -> Any:
            return builder.select(builder.icmp_signed("<", a, b), then, otherwise)

        one = args[3].type(1)
        last = cgutils.alloca_once_value(builder, load(line_at, builder.sub(args[3], one)))
        with cgutils.for_range_slice(builder, args[3], args[4], one) as (x, _):
            left, up, corner = builder.load(last), load(above_at, x), load(above_at, builder.sub(x, one))
            # Of the three, the nearest to left + up - corner. This form leaves the least work to wait for `left`.
            low, high = if_less(left, up, left, up), if_less(left, up, up, left)
            limit = builder.sub(builder.sub(builder.mul(corner, wide([3] * 4)), up), left)
            nearest = if_less(low, limit, if_less(limit, high, corner, low), high)
            value = builder.and_(builder.add(nearest, load(deltas_at, x)), wide([255] * 4))
            builder.store(value, last)
            builder.store(builder.trunc(value, pixel), builder.gep(line_at, [x]), align=4)

    return types.none(deltas, above, line, types.intp, types.intp), build


@kernel("void(uint8[:, ::1], uint32[:, ::1])")
def _unfilter(lines: Array, pixels: Array) -> None:
    """Fill `pixels`, which may begin where `lines` do."""
    size = pixels.shape[1] + 1  # with the zero that is left of the first pixel
    deltas, above, line = np.zeros(size, np.uint32), np.zeros(size, np.uint32), np.zeros(size, np.uint32)
    delta_bytes = deltas[1:].view(np.uint8)
    for y in range(len(lines)):
        which, source, target = lines[y, 0], lines[y, 1:], pixels[y]
        for x in range(len(source)):
            delta_bytes[x] = source[x]
        if which == LineFilter.NONE.value:
            for x in range(size):
                line[x] = deltas[x]
        elif which == LineFilter.UP.value:
            for x in range(size):
                line[x] = _add(deltas[x], above[x])
        elif which == LineFilter.LEFT.value:
            even = odd = 0
            for x in range(size):
                even, odd = (
                    (even + (deltas[x] & 0x00FF00FF)) & 0x00FF00FF,
                    (odd + (deltas[x] & 0xFF00FF00)) & 0xFF00FF00,
                )
                line[x] = even | odd
        elif which == LineFilter.AVERAGE.value:
            left = 0
            for x in range(size):
                line[x] = left = _add(deltas[x], (left & above[x]) + ((left ^ above[x]) >> 1 & _LOW_BITS))
        else:
            for start in range(1, size, _SPAN):
                end = min(start + _SPAN, size)
                # Most of a mask is as the line above it, and then so is Paeth's prediction.
                changes = line[start - 1] ^ above[start - 1]
                for x in range(np.uintp(start), np.uintp(end)):
                    changes |= deltas[x]
                    line[x] = above[x]
                if changes:
                    _add_paeth(deltas, above, line, start, end)
        done = line[1:]
        for x in range(len(target)):
            target[x] = done[x]
        above, line = line, above
