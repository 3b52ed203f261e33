"""A capture's picture as a file of three channels: the source's own, where it is such and no step has changed it."""

import io

from PIL import Image
from PIL.JpegImagePlugin import JpegImageFile

from gtpipe.perception.codecs.encoders import encode_image_png
from gtpipe.perception.codecs.image_cells import RgbCell
from gtpipe.perception.codecs.png_files import as_rgb_png
from gtpipe.perception.io.limits import MAX_IMAGE_BYTES
from gtpipe.perception.io.source_files import read_bytes, reading
from gtpipe.perception.model.captures import Cell

PNG, JPEG = ".png", ".jpg"

_JPEG_QUALITY = 95
_JPEG_START = b"\xff\xd8\xff"


def image_file(cell: Cell, suffix: str | None) -> tuple[str, bytes]:
    """The suffix and the content. Without `suffix`, a colour JPEG stays one, and all else is PNG."""
    if isinstance(cell, RgbCell):
        with reading(cell.path):
            content = read_bytes(cell.path, MAX_IMAGE_BYTES)
        if suffix != JPEG and (png := as_rgb_png(content, cell.shape[0], cell.shape[1])):
            return PNG, png
        # Some trainers turn a picture as its EXIF says, away from its labels.
        if suffix != PNG and content.startswith(_JPEG_START) and b"Exif\0" not in content:
            cell.read()  # a JPEG has no checksum
            if JpegImageFile(io.BytesIO(content)).mode == "RGB":
                return JPEG, content
    if suffix != JPEG:
        return PNG, encode_image_png(cell.read())
    encoded = io.BytesIO()
    Image.fromarray(cell.read()).save(encoded, "JPEG", quality=_JPEG_QUALITY, subsampling=0)
    return JPEG, encoded.getvalue()
