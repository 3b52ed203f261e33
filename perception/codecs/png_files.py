"""Building, changing and examining PNG files without decoding their pixels. Nothing here loads numba."""

import struct
from collections import defaultdict
from collections.abc import Iterator
from enum import IntEnum

import imagecodecs
import numpy as np
from isal import isal_zlib

from gtpipe.perception.codecs.scratch import scratch
from gtpipe.perception.io.source_files import Damage
from gtpipe.perception.model.element_type import Array

GREY, RGB, RGBA = 0, 2, 6
"""PNG's colour types."""

SIGNATURE = b"\x89PNG\r\n\x1a\n"
_CHUNK_START, _CHECKSUM = struct.Struct(">I4s"), struct.Struct(">I")
# These would give a reader a fourth channel, rotate the image, or make it an animation.
_UNWANTED = {b"tRNS", b"eXIf", b"acTL"}
_NEEDED_FOR_PIXELS = {b"IHDR", b"PLTE", b"tRNS", b"IDAT"}
DAMAGED_PNG = "the PNG is cut off or damaged"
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
    parts = [SIGNATURE]
    for name, body in (b"IHDR", _header(height, width, color_type)), (b"IDAT", stream), (b"IEND", b""):
        parts += len(body).to_bytes(4), name, body, isal_zlib.crc32(body, isal_zlib.crc32(name)).to_bytes(4)
    return b"".join(parts)


def check_png(content: bytes) -> None:
    """Raise Damage for a PNG that is cut off, or whose pixels fail their checksum. libpng and Pillow would go on."""
    if content.startswith(SIGNATURE):
        try:
            if any(name in _NEEDED_FOR_PIXELS and not is_sound for name, _, is_sound in _each_chunk(content)):
                raise Damage(DAMAGED_PNG)
        except struct.error:
            raise Damage(DAMAGED_PNG) from None


def is_rgb_png(content: bytes, height: int, width: int) -> bool:
    """Say whether this is a plain file of RGB bytes with the right checksums."""
    return bool(chunks := _chunks(content, _header(height, width, RGB))) and _UNWANTED.isdisjoint(chunks)


def as_rgb_png(content: bytes, height: int, width: int) -> bytes | None:
    """Return an RGB file as it is, or an RGBA file without its alpha. None for any other, or for a wrong checksum."""
    if is_rgb_png(content, height, width):
        return content
    if (lines := rgba_lines(content, height, width)) is None:
        return None
    return png_file(height, width, RGB, b"".join(_deflated_without_alpha(lines)))


def rgba_lines(content: bytes, height: int, width: int) -> Array | None:
    """Return the filtered lines of a sound file of RGBA bytes, as Unity writes, in this thread's `scratch`. Or None."""
    if not (chunks := _chunks(content, _header(height, width, RGBA))):
        return None
    stream = b"".join(chunks[b"IDAT"])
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


def _chunks(content: bytes, header: bytes) -> dict[bytes, list[memoryview]]:
    """Return the chunks' bodies by name. There are none unless the file has that header, pixels, and no damage."""
    if not content.startswith(SIGNATURE + _CHUNK_START.pack(len(header), b"IHDR") + header):
        return {}
    chunks = defaultdict(list)
    try:
        for name, body, is_sound in _each_chunk(content):
            if not is_sound:
                return {}
            chunks[name].append(body)
    except struct.error:
        return {}
    return chunks if b"IDAT" in chunks else {}


def _each_chunk(content: bytes) -> Iterator[tuple[bytes, memoryview, bool]]:
    """Yield each chunk's name and body, and whether its checksum is right. Raises struct.error if it is cut off."""
    view, start, name = memoryview(content), len(SIGNATURE), b""
    while name != b"IEND":
        length, name = _CHUNK_START.unpack_from(view, start)
        end = start + 8 + length
        yield name, view[start + 8 : end], _CHECKSUM.unpack_from(view, end)[0] == isal_zlib.crc32(view[start + 4 : end])
        start = end + 4
