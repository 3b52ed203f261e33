"""Decoding PNG, JPEG and EXR files. A header's size is checked before anything is allocated."""

import contextlib
import io
import os
import struct
from collections.abc import Callable
from typing import IO, Any, TypeVar

import imagecodecs
import numpy as np
import OpenEXR

from gtpipe.errors import StorageError
from gtpipe.perception.codecs.png_files import DAMAGED_PNG, SIGNATURE, are_opaque, check_png, is_rgb_png, rgba_lines
from gtpipe.perception.codecs.png_pixels import rgba_pixels
from gtpipe.perception.codecs.scratch import scratch
from gtpipe.perception.io.limits import MAX_IMAGE_BYTES, MAX_PIXELS
from gtpipe.perception.io.locations import local_path, size_of
from gtpipe.perception.io.source_files import Damage, Fault, is_system_failure, read_bytes
from gtpipe.perception.io.storage import is_absence, unreadable
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location

Size = tuple[int, int]
"""Height and width."""

_Result = TypeVar("_Result")

_PNG, _JPEG, _EXR = SIGNATURE, b"\xff\xd8\xff", b"v/1\x01"
_PNG_SIZE = struct.Struct(">16xII")
_PNG_DEPTH = slice(24, 25)  # the bits of a channel
_EXR_TILED, _EXR_DEEP_OR_MULTIPART = 0x02, 0x18  # in the second byte of the version field
_EXR_SOLE_CHANNELS = ("Y", "Z")
_EXR_CUT_OFF = "the EXR is cut off or damaged"
_DECODER_ERRORS = OSError, RuntimeError, SyntaxError, ValueError, struct.error
# What a decoder may need besides the pixels.
_WORKING_BYTES = 32 << 20


def decode_colors(path: Location, size: Size, *, exact: bool = False) -> Array:
    """Decode a PNG or a JPEG to RGB or RGBA bytes. With `exact`, a lossy file is refused.

    The pixels may lie in this thread's `scratch`, so copy what is to be kept.
    """
    return _colors(read_bytes(path, MAX_IMAGE_BYTES), size, exact)


def _colors(data: bytes, size: Size, exact: bool) -> Array:
    if data.startswith(_PNG):
        pixels = decoded(lambda: _decode_png(data, size), 8 * size[0] * size[1], DAMAGED_PNG)
        return _as_rgb_bytes(pixels)
    if not data.startswith(_JPEG):
        raise Damage("the file is neither a PNG nor a JPEG")
    if exact:
        raise Damage("the mask is a JPEG, whose compression changes the colours that name the labels")
    from gtpipe.perception.codecs.photos import decode_photo  # Pillow is slow to import

    return decode_photo(data, size)


def is_opaque(path: Location, size: Size) -> bool:
    """Say whether every alpha of a PNG or a JPEG is 255. A sound file does not load numba."""
    data = read_bytes(path, MAX_IMAGE_BYTES)
    if (lines := rgba_lines(data, *size)) is not None:
        return are_opaque(lines)
    return is_rgb_png(data, *size) or bool((_colors(data, size, exact=False)[..., 3:] == 255).all())


def decode_floats(path: Location, size: Size, channels: int) -> list[Array]:
    """Decode the first `channels` of an EXR's R, G and B, each as a plane of halves or floats."""
    exr = _Exr(path)
    found, present = exr.header()
    _check_size(found, size)
    names = _exr_channel_names(present, channels)
    if (nbytes := 4 * len(present) * size[0] * size[1]) > MAX_IMAGE_BYTES:
        raise Damage(f"the EXR's {len(present)} channels exceed the limit of {MAX_IMAGE_BYTES:,} bytes")
    planes = exr.planes(names, nbytes)
    if any(plane.dtype.kind != "f" or plane.shape != size for plane in planes):
        raise Damage("the EXR's channels are subsampled or hold integers, not a float for each pixel")
    return planes


def png_size(path: Location) -> Size | None:
    """Return the size in a PNG's header; None for anything else, or for no file."""
    try:
        with path.open("rb") as file:
            return _png_size(file.read(_PNG_SIZE.size))
    except (IsADirectoryError, ValueError):
        return None
    except OSError as error:
        if is_absence(error):
            return None
        raise error if isinstance(error, StorageError) else unreadable(path, error) from None


def _png_size(start: bytes) -> Size | None:
    if len(start) < _PNG_SIZE.size or not start.startswith(_PNG):
        return None
    width, height = _PNG_SIZE.unpack(start)
    return height, width


def header_size(path: Location) -> Size:
    """Read an image's size from its header, for a record that states none."""
    with path.open("rb") as file:
        start = file.read(_PNG_SIZE.size)
    if not start.startswith((_PNG, _JPEG, _EXR)):
        raise Damage("the file is not a PNG, a JPEG or an EXR" if start else "the file is empty")
    if start.startswith(_EXR):
        return checked_size(_Exr(path).header()[0], "the image")
    if start.startswith(_JPEG):
        from gtpipe.perception.codecs.photos import photo_size  # Pillow is slow to import

        return photo_size(path)
    if (size := _png_size(start)) is None:
        raise Damage("the image's header is cut off or damaged")
    return checked_size(size, "the image")


def checked_size(size: Size, what: str) -> Size:
    """Return the size. Raises Damage, naming `what`, if no image can have it."""
    height, width = size
    if not (height > 0 and 0 < height * width <= MAX_PIXELS):
        raise Damage(f"{what} is {width}x{height}, but an image has 1 to {MAX_PIXELS:,} pixels")
    return size


def decoded(decode: Callable[[], _Result], nbytes: int, cause: str) -> _Result:
    """Call `decode`, which needs about `nbytes` of memory. Raises Damage only if the file is to blame.

    The libraries report a failed allocation as they do a damaged file. So a failure counts only if there is
    memory enough for the work, and if it repeats, since another thread may have held that memory just then.
    """
    for _ in range(2):
        try:
            return decode()
        except _DECODER_ERRORS as error:
            if is_system_failure(error):
                raise
        np.empty(nbytes + _WORKING_BYTES, np.uint8)  # raises MemoryError
    raise Damage(cause)


def _check_size(found: Size, stated: Size) -> None:
    if found != stated:
        cause = f"the image is {found[1]}x{found[0]}, but its frame's JSON says {stated[1]}x{stated[0]}"
        raise Damage(cause, Fault.WRONG_SIZE)


def _decode_png(data: bytes, size: Size) -> Array:
    width, height = _PNG_SIZE.unpack_from(data)
    _check_size((height, width), size)
    if (rgba := rgba_pixels(data, height, width)) is not None:
        return rgba
    check_png(data)
    room = scratch((8 if data[_PNG_DEPTH] == b"\x10" else 4) * height * width)
    pixels: Array = imagecodecs.png_decode(data, out=room.data).reshape(*size, -1)
    return pixels


def _as_rgb_bytes(pixels: Array) -> Array:
    if pixels.dtype != np.uint8:
        # Editors widen a byte to 16 bits by repeating it. Anything else would lose information here.
        if (pixels % 0x101).any():
            raise Damage("the PNG uses 16 bits a channel, and only 8 can be kept")
        pixels = pixels.astype(np.uint8)
    if pixels.shape[2] < 3:
        return pixels.take([0, 0, 0, 1][: pixels.shape[2] + 2], axis=2)  # grey, or grey and alpha
    return pixels


def _exr_channel_names(present: list[str], count: int) -> list[str]:
    wanted = list("RGB"[:count])
    if set(wanted) <= set(present):
        return wanted
    others = [name for name in present if name != "A"]
    if count == 1 and len(others) == 1 and others[0] in _EXR_SOLE_CHANNELS:
        return others
    raise Damage(f"the EXR has the channels {', '.join(present)}, but should have {', '.join(wanted)}")


class _Exr:
    """An EXR file that is not cut off."""

    def __init__(self, path: Location) -> None:
        self._path = path
        # The library reads a disk fastest by itself. A bucket's file is fetched once.
        self._content = None if local_path(path) else read_bytes(path, MAX_IMAGE_BYTES)
        if self._content is None:
            _check_exr_is_whole(path.open("rb"), size_of(path))
        else:
            _check_exr_is_whole(io.BytesIO(self._content), len(self._content))

    def header(self) -> tuple[Size, list[str]]:
        """Return the size and the names of the channels."""

        def read(source: Any) -> tuple[Size, list[str]]:
            header = OpenEXR.File(source, header_only=True).header()
            (left, top), (right, bottom) = (corner.tolist() for corner in header["dataWindow"])
            return (bottom - top + 1, right - left + 1), [channel.name for channel in header["channels"]]

        return self._read(read, 0)

    def planes(self, names: list[str], nbytes: int) -> list[Array]:
        def read(source: Any) -> list[Array]:
            if not (parts := OpenEXR.File(source, separate_channels=True).parts):
                raise ValueError("no pixels")  # this is how the library reports any failure to read them
            return [parts[0].channels[name].pixels for name in names]

        return self._read(read, nbytes)

    def _read(self, read: Callable[[Any], _Result], nbytes: int) -> _Result:
        if self._content is None:
            with contextlib.suppress(*_DECODER_ERRORS):
                return read(os.fsencode(str(self._path)))  # as bytes, since a path need not be UTF-8
            # The library does not tell a failing disk from a damaged file, and Python does.
            self._content = read_bytes(self._path, MAX_IMAGE_BYTES)
        content = self._content
        return decoded(lambda: read(io.BytesIO(content)), nbytes, _EXR_CUT_OFF)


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
