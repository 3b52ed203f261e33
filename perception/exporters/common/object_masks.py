"""One object's mask as a PNG, in time that follows the object's height and not the picture's.

A deflate stream can be put together from pieces that end in a full flush, so the empty rows are compressed once.
"""

import functools
import zlib

import numpy as np

from gtpipe.perception.codecs.png_files import GREY, png_file
from gtpipe.perception.exporters.common.run_lengths import Region
from gtpipe.perception.model.element_type import Array

_ADLER_MODULUS = 65521
_ZLIB_START, _LAST_BLOCK = b"\x78\x01", b"\x03\x00"


def object_mask(ids: Array, instance_id: int, region: Region | None) -> bytes:
    """Grey bytes: 255 on the object, and 0 elsewhere."""
    x, y, width, height = region.box if region and region.area else (0, 0, 0, 0)
    line = 1 + ids.shape[1]  # each starts with its filter, 0
    rows = np.zeros((height, line), np.uint8)
    rows[:, 1 + x : 1 + x + width] = (ids[y : y + height, x : x + width] == instance_id) * np.uint8(255)
    before, after = y * line, (len(ids) - y - height) * line
    checksum = _after_zeros(zlib.adler32(rows.data, _after_zeros(1, before)), after)
    stream = [_ZLIB_START, _zeros(before), _piece(rows.tobytes()), _zeros(after), _LAST_BLOCK, checksum.to_bytes(4)]
    return png_file(len(ids), ids.shape[1], GREY, b"".join(stream))


def _piece(content: bytes) -> bytes:
    compressor = zlib.compressobj(1, wbits=-15, strategy=zlib.Z_RLE)
    return compressor.compress(content) + compressor.flush(zlib.Z_FULL_FLUSH)


@functools.cache
def _power_of_zeros(bit: int) -> bytes:
    return _piece(bytes(1 << bit))


def _zeros(count: int) -> bytes:
    return b"".join(_power_of_zeros(bit) for bit in range(count.bit_length()) if count >> bit & 1)


def _after_zeros(adler: int, count: int) -> int:
    high, low = divmod(adler, 1 << 16)
    return (high + count * low) % _ADLER_MODULUS << 16 | low
