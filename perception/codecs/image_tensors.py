"""Lazy tensors whose values lie in an image file. The file is decoded each time one is read."""

import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import xxhash

from gtpipe.perception.codecs.colors import OPAQUE, alpha_plane, colors_to_ids, copy_rgb
from gtpipe.perception.codecs.decoders import Size, decode_colors, decode_floats, is_opaque
from gtpipe.perception.codecs.packing import JPEG
from gtpipe.perception.io.limits import MAX_IMAGE_BYTES
from gtpipe.perception.io.source_files import Damage, DamagedFileError, read_bytes, reading
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.tensor_column import LazyTensor, PackedBytes, Shape, array_to_fill


class _CameraImage(LazyTensor):
    """RGB bytes in a file. If that is a JPEG, it is also their packed form, and far smaller than any other."""

    path: Location

    def packed_bytes(self) -> PackedBytes | None:
        if self.path.suffix.casefold() == ".png":
            return None
        from gtpipe.perception.codecs.photos import check_jpeg, is_jpeg  # Pillow is slow to import

        with reading(self.path):
            if not is_jpeg(content := read_bytes(self.path, MAX_IMAGE_BYTES)):
                return None
            check_jpeg(content, (self.shape[0], self.shape[1]))
        cell = np.frombuffer(content, np.uint8)
        return PackedBytes(cell.dtype, JPEG, lambda: (cell, xxhash.xxh3_64_intdigest(content)))


def photo(path: Location, size: Size) -> LazyTensor:
    """Return a photo in any of the usual formats, turned as its EXIF says."""

    def read(out: Array | None) -> Array:
        from gtpipe.perception.codecs.photos import decode_photo  # Pillow is slow to import

        with reading(path):
            return decode_photo(read_bytes(path, MAX_IMAGE_BYTES), size)

    return _CameraImage((*size, 3), read, path)


def rgb(path: Location, size: Size) -> LazyTensor:
    """Return a camera's image. Alpha is dropped, never composited."""
    return _rgb_tensor(path, size, lambda out: copy_rgb(decode_colors(path, size), out))


def alpha(path: Location, size: Size) -> LazyTensor:
    """Return the alpha of a camera's image, which is opaque where the file has none."""
    return _tensor(path, size, ElementType.BYTE, lambda out: _copy_alpha(alpha_plane(decode_colors(path, size)), out))


def rgb_and_alpha(path: Location, size: Size) -> tuple[LazyTensor, LazyTensor]:
    """Return `rgb` and `alpha` as two tensors that decode the file once between them."""
    decoding = threading.Lock()
    unread: dict[str, Any] = {}

    def part(name: str) -> Any:
        """Decode the file, unless reading the other part has left this one."""
        with decoding:
            if name not in unread:
                pixels = decode_colors(path, size)
                unread.update(rgb=pixels if name == "rgb" else pixels.copy(), alpha=alpha_plane(pixels))
            return unread.pop(name)

    return (
        _rgb_tensor(path, size, lambda out: copy_rgb(part("rgb"), out)),
        _tensor(path, size, ElementType.BYTE, lambda out: _copy_alpha(part("alpha"), out)),
    )


def rgba(path: Location, size: Size) -> LazyTensor:
    """Return the four channels of an RGBA PNG."""

    def fill(out: Array) -> None:
        pixels = decode_colors(path, size, exact=True)
        if pixels.shape != out.shape:
            raise Damage("the PNG is no longer RGBA")
        out[...] = pixels

    return _tensor(path, (*size, 4), ElementType.BYTE, fill)


def mask(path: Location, size: Size, colors: Sequence[Sequence[int]], ids: Sequence[int]) -> LazyTensor:
    """Return a segmentation image as the id that its frame lists for each colour."""

    def fill(out: Array) -> None:
        colors_to_ids(decode_colors(path, size, exact=True), colors, ids, out)

    return _tensor(path, size, ElementType.INT, fill)


def floats(path: Location, size: Size, channels: int | None = None) -> LazyTensor:
    """Return an EXR's red channel, or its first `channels`."""

    def fill(out: Array) -> None:
        pixels = out.reshape(*size, -1)
        for index, plane in enumerate(decode_floats(path, size, channels or 1)):
            pixels[..., index] = plane

    return _tensor(path, (*size, channels) if channels else size, ElementType.FLOAT, fill)


def shows_transparency(path: Location, size: Size) -> bool:
    """Say whether any alpha is below 255. A damaged file is left for whoever reads it to report."""
    try:
        with reading(path):
            return not is_opaque(path, size)
    except DamagedFileError:
        return False


def _tensor(path: Location, shape: Shape, element_type: ElementType, fill: Callable[[Array], None]) -> LazyTensor:
    def read(out: Array | None) -> Array:
        values = array_to_fill(out, shape, element_type.dtype)
        with reading(path):
            fill(values)
        return values

    return LazyTensor(shape, read, path)


def _rgb_tensor(path: Location, size: Size, fill: Callable[[Array], None]) -> LazyTensor:
    return _CameraImage((*size, 3), _tensor(path, (*size, 3), ElementType.BYTE, fill).read, path)


def _copy_alpha(plane: Array | None, out: Array) -> None:
    out[...] = OPAQUE if plane is None else plane
