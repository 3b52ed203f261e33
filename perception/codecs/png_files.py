"""Building and changing PNG files chunk by chunk, where that is quicker than decoding and encoding them."""

import struct
import zlib
from collections.abc import Iterator

import imagecodecs
import numpy as np

from gtpipe.perception.codecs.colors import drop_alpha

GREY, RGB, RGBA = 0, 2, 6
"""PNG's colour types."""

_SIGNATURE = b"\x89PNG\r\n\x1a\n"
_FILTERS = 5
# These would give a reader a fourth channel, rotate the image, or make it an animation.
_UNWANTED = {b"tRNS", b"eXIf", b"acTL"}


def png_file(height: int, width: int, color_type: int, stream: bytes) -> bytes:
    """Build a file from the zlib stream of filtered lines with 8 bits a channel."""
    chunks = b"IHDR" + _header(height, width, color_type), b"IDAT" + stream, b"IEND"
    return _SIGNATURE + b"".join((len(c) - 4).to_bytes(4) + c + zlib.crc32(c).to_bytes(4) for c in chunks)


def as_rgb_png(content: bytes, height: int, width: int) -> bytes | None:
    """Return an RGB file as it is, or an RGBA file without its alpha. None for any other, or for a wrong checksum."""
    chunks = list(_sound_chunks(content))
    names = [name for name, _ in chunks]
    if names[:1] != [b"IHDR"] or names[-1] != b"IEND" or b"IDAT" not in names:
        return None
    if chunks[0][1] == _header(height, width, RGB) and _UNWANTED.isdisjoint(names):
        return content
    if chunks[0][1] != _header(height, width, RGBA):
        return None
    stream = b"".join(body for name, body in chunks if name == b"IDAT")
    rgba, rgb = np.empty((height, 1 + 4 * width), np.uint8), np.empty((height, 1 + 3 * width), np.uint8)
    try:
        inflated = imagecodecs.deflate_decode(stream, out=rgba.reshape(-1))
    except imagecodecs.DeflateError:
        return None
    if len(inflated) != rgba.size or rgba[:, 0].max() >= _FILTERS:
        return None
    # A filter predicts each channel from that channel alone, so the lines stay valid without their alpha.
    rgb[:, 0] = rgba[:, 0]
    drop_alpha(rgba, rgb, 1)
    return png_file(height, width, RGB, bytes(imagecodecs.deflate_encode(rgb, level=1)))


def _header(height: int, width: int, color_type: int) -> bytes:
    return struct.pack(">IIBB3x", width, height, 8, color_type)


def _sound_chunks(content: bytes) -> Iterator[tuple[bytes, memoryview]]:
    """Yield each chunk's name and body, up to the end of the image or the first that is damaged."""
    view, start, name = memoryview(content), len(_SIGNATURE), b""
    while content.startswith(_SIGNATURE) and name != b"IEND":
        end = start + 8 + int.from_bytes(view[start : start + 4])
        if view[end : end + 4] != zlib.crc32(view[start + 4 : end]).to_bytes(4):
            return
        name = content[start + 4 : start + 8]
        yield name, view[start + 8 : end]
        start = end + 4
