"""Building, changing and examining PNG files without decoding their pixels. Nothing here loads numba."""

import struct
from collections.abc import Iterator
from enum import IntEnum

import imagecodecs
import numpy as np
from isal import isal_zlib

from gtpipe.perception.codecs.scratch import scratch
from gtpipe.perception.model.element_type import Array

GREY, RGB, RGBA = 0, 2, 6
"""PNG's colour types."""

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
# These would give a reader a fourth channel, rotate the image, or make it an animation.
_UNWANTED = {b"tRNS", b"eXIf", b"acTL"}
# Few enough to stay in the processor's cache.
_LINES_AT_ONCE = 128


class LineFilter(IntEnum):
    """What a line's bytes are the difference from. Each line starts with its filter."""

    NONE = 0
    LEFT = 1
    UP = 2
    AVERAGE = 3
    PAETH = 4


# What each filter makes of an alpha of 255: at the start of a line and further on, in the top line and below it.
_OPAQUE_IN_TOP_LINE = np.array([[255, 255], [255, 0], [255, 255], [255, 128], [255, 0]], np.uint8)
_OPAQUE_BELOW = np.array([[255, 255], [255, 0], [0, 0], [128, 0], [0, 0]], np.uint8)


def png_file(height: int, width: int, color_type: int, stream: bytes) -> bytes:
    """Build a file from the zlib stream of filtered lines with 8 bits a channel."""
    parts = [_SIGNATURE]
    for name, body in (b"IHDR", _header(height, width, color_type)), (b"IDAT", stream), (b"IEND", b""):
        parts += len(body).to_bytes(4), name, body, isal_zlib.crc32(body, isal_zlib.crc32(name)).to_bytes(4)
    return b"".join(parts)


def as_rgb_png(content: bytes, height: int, width: int) -> bytes | None:
    """Return an RGB file as it is, or an RGBA file without its alpha. None for any other, or for a wrong checksum."""
    if chunks := _chunks(content, _header(height, width, RGB)):
        return content if _UNWANTED.isdisjoint(name for name, _ in chunks) else None
    if (lines := rgba_lines(content, height, width)) is None:
        return None
    return png_file(height, width, RGB, b"".join(_deflated_without_alpha(lines)))


def rgba_lines(content: bytes, height: int, width: int) -> Array | None:
    """Return the filtered lines of a sound file of RGBA bytes, as Unity writes, in this thread's `scratch`. Or None."""
    if not (chunks := _chunks(content, _header(height, width, RGBA))):
        return None
    stream = b"".join(body for name, body in chunks if name == b"IDAT")
    room = scratch(height * (1 + 4 * width))
    try:
        inflated = imagecodecs.deflate_decode(stream, out=room)
    except imagecodecs.DeflateError:
        return None
    lines = room.reshape(height, -1)
    return lines if len(inflated) == lines.size and lines[:, 0].max() <= LineFilter.PAETH else None


def are_opaque(lines: Array) -> bool:
    """Say whether every alpha of `rgba_lines` is 255."""
    opaque = _OPAQUE_BELOW[lines[:, 0]]
    opaque[0] = _OPAQUE_IN_TOP_LINE[lines[0, 0]]
    return bool((lines[:, 4] == opaque[:, 0]).all() and (lines[:, 8::4] == opaque[:, 1:]).all())


def _deflated_without_alpha(lines: Array) -> Iterator[bytes]:
    """Yield a zlib stream of the lines' colours. A filter predicts each channel from itself, so they stay valid."""
    compressor = isal_zlib.compressobj(1)
    # Given many bytes at the start, ISA-L hashes a leftover register, and its output varies from process to process.
    yield compressor.compress(lines[0, :1].tobytes()) + compressor.flush(isal_zlib.Z_SYNC_FLUSH)
    room = np.empty((_LINES_AT_ONCE, 1 + lines.shape[1] // 4 * 3), np.uint8)
    for top in range(0, len(lines), _LINES_AT_ONCE):
        rgba = lines[top : top + _LINES_AT_ONCE]
        rgb = room[: len(rgba)]
        rgb[:, 0] = rgba[:, 0]
        for channel in (1, 2, 3):
            rgb[:, channel::3] = rgba[:, channel::4]
        yield compressor.compress(rgb.reshape(-1)[0 if top else 1 :].data)
    yield compressor.flush()


def _header(height: int, width: int, color_type: int) -> bytes:
    return struct.pack(">IIBB3x", width, height, 8, color_type)


def _chunks(content: bytes, header: bytes) -> list[tuple[bytes, memoryview]]:
    """List each chunk's name and body. The list is empty unless the file has that header, pixels, and no damage."""
    if not content.startswith(_SIGNATURE + len(header).to_bytes(4) + b"IHDR" + header):
        return []
    view, start, name, chunks = memoryview(content), len(_SIGNATURE), b"", []
    while name != b"IEND":
        end = start + 8 + int.from_bytes(view[start : start + 4])
        if content[end : end + 4] != isal_zlib.crc32(view[start + 4 : end]).to_bytes(4):
            return []
        name = content[start + 4 : start + 8]
        chunks.append((name, view[start + 8 : end]))
        start = end + 4
    return chunks if any(name == b"IDAT" for name, _ in chunks) else []
