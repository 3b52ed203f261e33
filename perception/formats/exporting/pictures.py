"""A capture's picture as a file: the source's own, where no step has changed it."""

import io
import struct

from PIL import Image
from PIL.PngImagePlugin import PngImageFile

from gtpipe.perception.captures import Cell
from gtpipe.perception.formats.encoders import encode_png
from gtpipe.perception.formats.files import read_bytes, reading
from gtpipe.perception.formats.images import RgbCell
from gtpipe.perception.formats.limits import MAX_IMAGE_BYTES

PNG, JPEG = ".png", ".jpg"

_JPEG_QUALITY = 95
_JPEG_START = b"\xff\xd8\xff"
_PNG_FORM = slice(24, 26)
_RGB_OR_RGBA_BYTES = b"\x08\x02", b"\x08\x06"


def picture_file(cell: Cell, suffix: str | None) -> tuple[str, bytes]:
    """The suffix and the content. Without `suffix`, a JPEG stays one, and all else is PNG."""
    if isinstance(cell, RgbCell):
        with reading(cell.path):
            content = read_bytes(cell.path, MAX_IMAGE_BYTES)
        if suffix != JPEG and _is_sound_png(content, cell.shape):
            return PNG, content
        # Some trainers turn a picture as its EXIF says, away from its labels.
        if suffix != PNG and content.startswith(_JPEG_START) and b"Exif\0" not in content:
            cell.read()  # a JPEG has no checksum
            return JPEG, content
    if suffix != JPEG:
        return PNG, encode_png(cell.read())
    encoded = io.BytesIO()
    Image.fromarray(cell.read()).save(encoded, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
    return JPEG, encoded.getvalue()


def _is_sound_png(content: bytes, shape: tuple[int, ...]) -> bool:
    """By its checksums. Any other file is decoded, which says what is wrong with it."""
    try:
        image = PngImageFile(io.BytesIO(content))
        image.verify()
    except (OSError, SyntaxError, ValueError, IndexError, struct.error):
        return False
    return image.size == shape[1::-1] and content[_PNG_FORM] in _RGB_OR_RGBA_BYTES
