"""Decoding photos, which are turned as their EXIF says. Importing this module loads Pillow."""

import contextlib
import io
import struct
from collections.abc import Iterator
from typing import IO

import numpy as np
from PIL import ExifTags, Image

from gtpipe.perception.codecs.decoders import Size, checked_size, decoded
from gtpipe.perception.codecs.png_files import check_png
from gtpipe.perception.io.source_files import Damage, Fault
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location

_FORMATS = "JPEG", "PNG", "BMP", "WEBP", "TIFF"
_UPRIGHT = 1
_TURNS = {
    2: Image.Transpose.FLIP_LEFT_RIGHT,
    3: Image.Transpose.ROTATE_180,
    4: Image.Transpose.FLIP_TOP_BOTTOM,
    5: Image.Transpose.TRANSPOSE,
    6: Image.Transpose.ROTATE_270,
    7: Image.Transpose.TRANSVERSE,
    8: Image.Transpose.ROTATE_90,
}
_SIDEWAYS = 5, 6, 7, 8
# Ultralytics takes the wrong size for the other two.
_KNOWN_TO_TRAINERS = 2, 3, 4, 6, 8
_WIDE_MODES = "I", "F"
_BYTES_A_PIXEL = 12


def photo_size(path: Location) -> Size:
    """Read from a photo's header its size once it is upright."""

    def read() -> Size:
        with path.open("rb") as file, _opened(file) as image:
            return _upright_size(image)

    return decoded(read, 0, "the image's header is cut off or damaged, or it is no JPEG, PNG, BMP, WebP or TIFF")


def decode_photo(content: bytes, size: Size) -> Array:
    """Decode a photo to RGB bytes of this size.

    It is turned upright, unless only its stored pixels have that size: its labels were then drawn on those.
    """

    def decode() -> Array:
        with _opened(io.BytesIO(content)) as image:
            turn = _TURNS.get(_applied_orientation(image, size))
            if image.mode.startswith(_WIDE_MODES):
                raise Damage("the image has more than 8 bits a channel, and only 8 can be kept")
            colors = image if image.mode == "RGB" else image.convert("RGBA").convert("RGB")
            return np.array(colors if turn is None else colors.transpose(turn))

    check_png(content)
    what = "JPEG" if is_jpeg(content) else "image"
    return decoded(decode, _BYTES_A_PIXEL * size[0] * size[1], f"the {what} is cut off or damaged")


def check_jpeg(content: bytes, size: Size) -> None:
    """Raise what `decode_photo` would. A JPEG has no checksum, so it is decoded, at an eighth of its size."""

    def decode() -> None:
        with _opened(io.BytesIO(content)) as image:
            _applied_orientation(image, size)
            image.draft(None, (1, 1))
            image.load()

    decoded(decode, _BYTES_A_PIXEL * size[0] * size[1], "the JPEG is cut off or damaged")


def is_jpeg(content: bytes) -> bool:
    return content.startswith(b"\xff\xd8\xff")


def suits_trainers(jpeg: bytes, size: Size, applies_exif: bool) -> bool:
    """Whether a trainer would get from a sound JPEG the pixels that `decode_photo` gives."""
    with _opened(io.BytesIO(jpeg)) as image:
        orientation = _orientation(image)
        is_turned_alike = applies_exif and orientation in _KNOWN_TO_TRAINERS and _upright_size(image) == size
        return image.mode in ("RGB", "L") and (orientation == _UPRIGHT or is_turned_alike)


def decode_indices(content: bytes, size: Size) -> Array:
    """Decode the indices of a palette image, or the levels of a grey one."""

    def decode() -> Array:
        with _opened(io.BytesIO(content)) as image:
            _check_size((image.height, image.width), size)
            if image.mode not in ("P", "L") or image.format == "JPEG":
                raise Damage("the mask is not a PNG with a palette or 8 bits of grey, so it holds no indices")
            return np.array(image)

    check_png(content)
    return decoded(decode, size[0] * size[1], "the mask is cut off or damaged")


@contextlib.contextmanager
def _opened(file: IO[bytes]) -> Iterator[Image.Image]:
    try:
        image = Image.open(file, formats=_FORMATS)
    except (Image.DecompressionBombError, Image.DecompressionBombWarning) as error:
        raise Damage(f"the image is too large ({error})") from None
    with image:
        checked_size((image.height, image.width), "the image")
        yield image


def _orientation(image: Image.Image) -> int:
    """The tag of the EXIF block. `getexif` would decode a PNG, and also takes XMP's tag, which trainers do not."""
    exif = Image.Exif()
    with contextlib.suppress(OSError, SyntaxError, ValueError, struct.error):
        exif.load(image.info.get("exif", b""))
        if (stated := exif.get(ExifTags.Base.Orientation)) in _TURNS:
            return int(stated)
    return _UPRIGHT


def _upright_size(image: Image.Image) -> Size:
    return image.size if _orientation(image) in _SIDEWAYS else (image.height, image.width)


def _applied_orientation(image: Image.Image, size: Size) -> int:
    upright = _upright_size(image)
    if upright != size == (image.height, image.width):
        return _UPRIGHT
    _check_size(upright, size)
    return _orientation(image)


def _check_size(found: Size, stated: Size) -> None:
    if found != stated:
        cause = f"the image is {found[1]}x{found[0]}, but its labels are for {stated[1]}x{stated[0]}"
        raise Damage(cause, Fault.WRONG_SIZE)
