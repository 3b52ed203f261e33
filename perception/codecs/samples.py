"""Decoding the numbers that other renderers keep in image files: 16-bit channels, palette indices and floats."""

import io
import struct
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

import imagecodecs
import numpy as np

from gtpipe.perception.codecs.decoders import Size, checked_size, header_size
from gtpipe.perception.codecs.png_files import SIGNATURE, check_png
from gtpipe.perception.io.limits import MAX_IMAGE_BYTES
from gtpipe.perception.io.source_files import Damage, Fault, is_system_failure, read_bytes, reading
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location

_PNG_HEADER = struct.Struct(">8s8xIIxB")
_PALETTE = 3
_TIFF_SUFFIXES = ".tif", ".tiff"
_ERRORS = OSError, RuntimeError, SyntaxError, ValueError, TypeError, EOFError, struct.error


def is_tiff(path: Location) -> bool:
    return path.suffix.casefold() in _TIFF_SUFFIXES


def image_size(path: Location) -> Size:
    """Return the size in the header of a PNG, a JPEG or a TIFF."""
    with reading(path):
        if not is_tiff(path):
            return header_size(path)
        with path.open("rb") as file, _decoding("TIFF"):
            width, height = _tiff(file).size
        return checked_size((height, width), "the image")


def decode_samples(path: Location, size: Size) -> Array:
    """Return the (H, W, C) numbers of a PNG or a TIFF as they are stored. Of a palette image, these are its indices."""
    with reading(path):
        content = read_bytes(path, MAX_IMAGE_BYTES)
        with _decoding("TIFF" if is_tiff(path) else "PNG"):
            if is_tiff(path):
                return _with_pillow(_tiff, content, size)
            signature, width, height, color_type = _PNG_HEADER.unpack_from(content)
            if signature != SIGNATURE:
                raise Damage("the file is not a PNG")
            check_png(content)
            if color_type == _PALETTE:  # libpng would give the colours
                return _with_pillow(_png, content, size)
            check_size((height, width), size)
            samples: Array = imagecodecs.png_decode(content)  # Pillow would cut 16-bit colours to 8
            return samples.reshape(*size, -1)


def check_size(found: tuple[int, ...], size: Size, what: str = "the image") -> None:
    """Raise Damage unless a height and a width are the frame's."""
    if found != size:
        raise Damage(f"{what} is {found[1]}x{found[0]}, but its frame is {size[1]}x{size[0]}", Fault.WRONG_SIZE)


@contextmanager
def _decoding(format: str) -> Iterator[None]:
    try:
        yield
    except _ERRORS as error:
        if is_system_failure(error):
            raise
        raise Damage(f"the {format} is cut off or damaged") from None


def _with_pillow(opener: Callable[[Any], Any], content: bytes, size: Size) -> Array:
    image = opener(io.BytesIO(content))
    check_size((image.height, image.width), size)
    return np.array(image).reshape(*size, -1)


# Pillow is slow to import.
def _png(file: Any) -> Any:
    from PIL.PngImagePlugin import PngImageFile

    return PngImageFile(file)


def _tiff(file: Any) -> Any:
    from PIL.TiffImagePlugin import TiffImageFile

    return TiffImageFile(file)
