"""Image files for trainers: a capture's image with three channels, and one object's mask."""

import functools
import io
import zlib

import numpy as np
from PIL import Image

from gtpipe.perception.codecs import packing
from gtpipe.perception.codecs.encoders import encode_image_png
from gtpipe.perception.codecs.photos import check_jpeg, is_jpeg, suits_trainers
from gtpipe.perception.codecs.png_files import GREY, as_rgb_png, png_file
from gtpipe.perception.io.limits import MAX_IMAGE_BYTES
from gtpipe.perception.io.source_files import read_bytes, reading
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.tensor_column import LazyTensor

PNG, JPEG = ".png", ".jpg"

_JPEG_QUALITY = 95
_ADLER_MODULUS = 65521
_ZLIB_START, _LAST_BLOCK = b"\x78\x01", b"\x03\x00"


def image_file(image: LazyTensor, suffix: str | None, applies_exif: bool = False) -> tuple[str, bytes]:
    """The suffix and the content of an image's file: the source's own, if trainers read that as gtpipe does.

    Without `suffix`, a JPEG stays one, and all else is PNG. `applies_exif` says that all the format's trainers turn an
    image as its EXIF says. Otherwise one that needs turning is written upright.
    """
    size, content = (image.shape[0], image.shape[1]), b""
    if (packed := image.packed_bytes()) and packed.packing == packing.JPEG:
        content = packed.read()[0].tobytes()
    elif image.path is not None and image.shape[2:] == (3,):
        with reading(image.path):
            content = read_bytes(image.path, MAX_IMAGE_BYTES)
            if is_jpeg(content):
                check_jpeg(content, size)
    if suffix != PNG and is_jpeg(content) and suits_trainers(content, size, applies_exif):
        return JPEG, content
    has_exif = content.find(b"eXIf", 0, content.find(b"IDAT")) >= 0
    if suffix != JPEG and content and not has_exif and (png := as_rgb_png(content, *size)):
        return PNG, png
    if suffix != JPEG:
        return PNG, encode_image_png(image.read())
    encoded = io.BytesIO()
    Image.fromarray(image.read()).save(encoded, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
    return JPEG, encoded.getvalue()


def object_mask(ids: Array, instance_id: int, box: Array) -> bytes:
    """A grey PNG with 255 on the object in `box`, and 0 elsewhere, in time that follows the object's height.

    A deflate stream can be put together from pieces that end in a full flush, so the empty rows are compressed once.
    """
    x, y, width, height = box.tolist()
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
    """The Adler-32 checksum after that many more zero bytes."""
    high, low = divmod(adler, 1 << 16)
    return (high + count * low) % _ADLER_MODULUS << 16 | low
