"""PNG, JPEG and EXR files as arrays. A header's size is checked before anything is allocated."""

import io
import struct
from collections.abc import Callable
from typing import IO, Any

import imagecodecs
import numpy as np
import OpenEXR

from gtpipe.perception.buckets.bucket import BucketError
from gtpipe.perception.buckets.path import BucketPath
from gtpipe.perception.element_type import Array
from gtpipe.perception.formats.files import Damage, Fault, read_bytes
from gtpipe.perception.formats.limits import MAX_IMAGE_BYTES, MAX_PIXELS
from gtpipe.perception.locations import Location, size_of

Size = tuple[int, int]
"""Height and width."""

_PNG, _JPEG, _EXR = b"\x89PNG\r\n\x1a\n", b"\xff\xd8\xff", b"v/1\x01"
_PNG_SIZE = struct.Struct(">16xII")
_EXR_TILED, _EXR_DEEP_OR_MULTIPART = 0x02, 0x18  # in the second byte of the version field
_EXR_SOLE_CHANNELS = ("Y", "Z")
_EXR_CUT_OFF = "the EXR is cut off or damaged"


def decode_colors(path: Location, size: Size, *, exact: bool = False) -> Array:
    """RGB or RGBA bytes. With `exact`, a lossy file is refused."""
    data = read_bytes(path, MAX_IMAGE_BYTES)
    if data.startswith(_PNG):
        return _decode_png(data, size)
    if not data.startswith(_JPEG):
        raise Damage("the file is neither a PNG nor a JPEG")
    if exact:
        raise Damage("the mask is a JPEG, whose compression changes the colours that name the labels")
    return _decode_jpeg(data, size)


def decode_floats(path: Location, size: Size, channels: int) -> list[Array]:
    """The first `channels` of an EXR's R, G and B, each as a plane of halves or floats."""
    exr = _whole_exr(path)
    try:
        header = OpenEXR.File(exr(), header_only=True).header()
        _check_size(_exr_size(header), size)
        present = [channel.name for channel in header["channels"]]
        names = _exr_channel_names(present, channels)
        if 4 * len(present) * size[0] * size[1] > MAX_IMAGE_BYTES:
            raise Damage(f"the EXR's {len(present)} channels exceed the limit of {MAX_IMAGE_BYTES:,} bytes")
        parts = OpenEXR.File(exr(), separate_channels=True).parts
    except (RuntimeError, ValueError) as error:
        raise Damage(_EXR_CUT_OFF) from error
    if not parts:  # This is how the library reports damaged pixels.
        raise Damage(_EXR_CUT_OFF)
    planes: list[Array] = [parts[0].channels[name].pixels for name in names]
    if any(plane.dtype.kind != "f" or plane.shape != size for plane in planes):
        raise Damage("the EXR's channels are subsampled or hold integers, not a float for each pixel")
    return planes


def png_size(path: Location) -> Size | None:
    """The size in a PNG's header; None for anything else, or for no file."""
    try:
        with path.open("rb") as file:
            return _png_size(file.read(_PNG_SIZE.size))
    except BucketError:
        raise
    except (OSError, ValueError):
        return None


def _png_size(start: bytes) -> Size | None:
    if len(start) < _PNG_SIZE.size or not start.startswith(_PNG):
        return None
    width, height = _PNG_SIZE.unpack(start)
    return height, width


def header_size(path: Location) -> Size:
    """The size of an image whose record states none."""
    with path.open("rb") as file:
        start = file.read(_PNG_SIZE.size)
    if not start.startswith((_PNG, _JPEG, _EXR)):
        raise Damage("the file is not a PNG, a JPEG or an EXR" if start else "the file is empty")
    size = _png_size(start)
    try:
        if start.startswith(_EXR):
            size = _exr_size(OpenEXR.File(_whole_exr(path)(), header_only=True).header())
        elif start.startswith(_JPEG):
            from PIL.JpegImagePlugin import JpegImageFile

            with path.open("rb") as file, JpegImageFile(file) as image:
                size = image.height, image.width
    except BucketError:
        raise
    except (OSError, RuntimeError, SyntaxError, ValueError):
        pass
    if size is None:
        raise Damage("the image's header is cut off or damaged")
    return checked_size(size, "the image")


def checked_size(size: Size, what: str) -> Size:
    height, width = size
    if not (height > 0 and 0 < height * width <= MAX_PIXELS):
        raise Damage(f"{what} is {width}x{height}, but an image has 1 to {MAX_PIXELS:,} pixels")
    return size


def _exr_size(header: Any) -> Size:
    (left, top), (right, bottom) = (corner.tolist() for corner in header["dataWindow"])
    return bottom - top + 1, right - left + 1


def _check_size(found: Size, stated: Size) -> None:
    if found != stated:
        cause = f"the image is {found[1]}x{found[0]}, but its frame's JSON says {stated[1]}x{stated[0]}"
        raise Damage(cause, Fault.WRONG_SIZE)


def _decode_png(data: bytes, size: Size) -> Array:
    try:
        width, height = _PNG_SIZE.unpack_from(data)
        _check_size((height, width), size)
        pixels: Array = imagecodecs.png_decode(data).reshape(*size, -1)
    except (struct.error, RuntimeError, ValueError) as error:
        raise Damage("the PNG is cut off or damaged") from error
    if pixels.dtype != np.uint8:
        # Editors widen a byte to 16 bits by repeating it. Anything else would lose information here.
        if (pixels % 0x101).any():
            raise Damage("the PNG uses 16 bits a channel, and only 8 can be kept")
        pixels = pixels.astype(np.uint8)
    if pixels.shape[2] < 3:
        return pixels.take([0, 0, 0, 1][: pixels.shape[2] + 2], axis=2)  # grey, or grey and alpha
    return pixels


def _decode_jpeg(data: bytes, size: Size) -> Array:
    # Pillow, because imagecodecs fills the rest of a cut-off JPEG with grey.
    from PIL.JpegImagePlugin import JpegImageFile

    try:
        image = JpegImageFile(io.BytesIO(data))
        _check_size((image.height, image.width), size)
        return np.array(image.convert("RGB"))
    except (OSError, SyntaxError, ValueError) as error:
        raise Damage("the JPEG is cut off or damaged") from error


def _exr_channel_names(present: list[str], count: int) -> list[str]:
    wanted = list("RGB"[:count])
    if set(wanted) <= set(present):
        return wanted
    others = [name for name in present if name != "A"]
    if count == 1 and len(others) == 1 and others[0] in _EXR_SOLE_CHANNELS:
        return others
    raise Damage(f"the EXR has the channels {', '.join(present)}, but should have {', '.join(wanted)}")


def _whole_exr(path: Location) -> Callable[[], Any]:
    """What makes the library's argument. It reads a disk fastest by itself, and a bucket's file is fetched once."""
    if isinstance(path, BucketPath):
        content = read_bytes(path, MAX_IMAGE_BYTES)
        _check_exr_is_whole(io.BytesIO(content), len(content))
        return lambda: io.BytesIO(content)
    _check_exr_is_whole(path.open("rb"), size_of(path))
    return lambda: str(path)


def _check_exr_is_whole(file: IO[bytes], length: int) -> None:
    """Find a cut-off file before the library does: it prints to stderr, and cannot be told not to."""
    with file:

        def number(code: str) -> int:
            value: int = struct.unpack(code, file.read(struct.calcsize(code)))[0]
            return value

        def text() -> bytes:
            return b"".join(iter(lambda: file.read(1).strip(b"\0"), b""))

        start = file.read(8)
        if len(start) < 8 or not start.startswith(_EXR):
            raise Damage("the file is not an EXR" if start else "the file is empty")
        if start[5] & _EXR_DEEP_OR_MULTIPART:
            raise Damage("the EXR is deep or has several parts, but should be one plain image")
        try:
            while text():  # An attribute is a name, a type, a length and a value.
                text()
                file.seek(number("<I"), io.SEEK_CUR)
            # The table of chunk offsets ends where the first chunk begins.
            first = last = number("<Q")
            while file.tell() < first:
                offset = number("<Q")
                first, last = min(first, offset), max(last, offset)
            coordinates = 4 if start[5] & _EXR_TILED else 1
            file.seek(min(last, length) + 4 * coordinates)
            is_whole = first > 0 and number("<I") + file.tell() <= length
        except struct.error:
            is_whole = False
    if not is_whole:
        raise Damage(_EXR_CUT_OFF)
