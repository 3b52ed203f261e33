"""Decoding some channels of an EXR that is compressed as Unity does it. Depth takes half of the library's time."""

import struct
from collections.abc import Sequence

import imagecodecs
import numpy as np

from gtpipe._integers import ceil_div
from gtpipe._jit import kernel
from gtpipe.perception.codecs.scratch import scratch
from gtpipe.perception.model.element_type import Array

_PLAIN_SCANLINES = b"v/1\x01\x02\0\0\0"
_ZIP, _CHUNK_LINES = b"\x03", 16
_CHANNEL = struct.Struct("<i4xii")  # its type, and its sampling in x and y
_DTYPES: dict[tuple[int, ...], str] = {(1, 1, 1): "<f2", (2, 1, 1): "<f4"}
_CHUNK = struct.Struct("<ii")  # its top line and its length


def zip_planes(content: bytes, names: Sequence[str], height: int, width: int) -> list[Array] | None:
    """Decode the named channels into this thread's `scratch`, from a file whose header the library has accepted.

    Returns None, which leaves the verdict to the library, for a file of another form or with any damage.
    """
    try:
        return _zip_planes(content, names, height, width) if content.startswith(_PLAIN_SCANLINES) else None
    except (LookupError, ValueError, OverflowError, struct.error, imagecodecs.DeflateError):
        return None


def _zip_planes(content: bytes, names: Sequence[str], height: int, width: int) -> list[Array] | None:
    attributes, table = _attributes(content)
    channels = _channels(attributes[b"channels"])
    if attributes[b"compression"] != _ZIP or len(forms := set(channels.values())) != 1:
        return None
    dtype, first_line = np.dtype(_DTYPES[forms.pop()]), struct.unpack_from("<4xi", attributes[b"dataWindow"])[0]
    places = np.array([names.index(name) if name in names else -1 for name in sorted(channels)], np.int64)
    line_size = width * dtype.itemsize
    planes = scratch(len(names) * height * line_size).reshape(len(names), height, line_size)
    room = np.empty(min(_CHUNK_LINES, height) * len(channels) * line_size, np.uint8)
    offsets = struct.unpack_from(f"<{ceil_div(height, _CHUNK_LINES)}Q", content, table)
    for top, offset in zip(range(0, height, _CHUNK_LINES), offsets, strict=True):
        (stated_top, length), start = _CHUNK.unpack_from(content, offset), offset + _CHUNK.size
        chunk = room[: (height - top) * len(channels) * line_size]
        # A chunk that would not shrink is stored as it is.
        if stated_top != first_line + top or not 0 < length < len(chunk):
            return None
        if len(imagecodecs.deflate_decode(memoryview(content)[start : start + length], out=chunk)) != len(chunk):
            return None
        _undo_deltas(chunk.reshape(2, -1, len(channels), line_size // 2), places, planes, top)
    return list(planes.view(dtype))


def _attributes(content: bytes) -> tuple[dict[bytes, bytes], int]:
    """Return the header's values by name, and where the header ends."""
    attributes, at = {}, len(_PLAIN_SCANLINES)
    while content[at]:  # An attribute is a name, a type, a length and a value.
        name_end = content.index(0, at)
        start = content.index(0, name_end + 1) + 5
        end = start + int.from_bytes(content[start - 4 : start], "little")
        attributes[content[at:name_end]], at = content[start:end], end
    return attributes, at + 1


def _channels(listed: bytes) -> dict[str, tuple[int, ...]]:
    channels, at = {}, 0
    while listed[at]:
        name_end = listed.index(0, at)
        channels[listed[at:name_end].decode()] = _CHANNEL.unpack_from(listed, name_end + 1)
        at = name_end + 1 + _CHANNEL.size
    return channels


@kernel("void(uint8[:, :, :, ::1], int64[::1], uint8[:, :, ::1], intp)")
def _undo_deltas(chunk: Array, places: Array, planes: Array, top: int) -> None:
    """Put each channel of a chunk in the plane that `places` gives it, if any.

    A chunk has all even bytes and then all odd ones, each as 128 more than its difference from the one before.
    """
    value = 128
    for half in range(2):
        for y in range(chunk.shape[1]):
            for channel in range(len(places)):
                deltas = chunk[half, y, channel]
                if places[channel] < 0:
                    total = np.uint8(0)
                    for x in range(len(deltas)):
                        total = np.uint8(total + deltas[x])
                    value += int(total) + 128 * len(deltas)
                else:
                    target = planes[places[channel], top + y, half:]
                    for x in range(len(deltas)):
                        value += int(deltas[x]) ^ 128
                        target[2 * x] = value & 255
