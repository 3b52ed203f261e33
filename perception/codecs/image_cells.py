"""Cells whose values lie in an image file."""

import threading
from abc import abstractmethod
from collections.abc import Sequence

import numpy as np

from gtpipe.perception.codecs.colors import OPAQUE, alpha_plane, colors_to_ids, copy_rgb
from gtpipe.perception.codecs.decoders import Size, decode_colors, decode_floats
from gtpipe.perception.io.locations import Location
from gtpipe.perception.io.source_files import DamagedFileError, reading
from gtpipe.perception.model.captures import Cell
from gtpipe.perception.model.element_type import Array, ElementType


class ImageCell(Cell):
    """A tensor that is decoded from the file at `path` each time it is read."""

    _element_type: ElementType

    def __init__(self, path: Location, size: Size, channels: int | None = None) -> None:
        self.path = path
        self.shape = (*size, channels) if channels else size
        self._size = size

    def read(self, out: Array | None = None) -> Array:
        dtype = self._element_type.dtype
        # The kernels check no bounds, so they only ever get an array of exactly this form.
        fits = out is not None and (out.shape, out.dtype) == (self.shape, dtype) and out.flags.carray
        values = out if fits and out is not None else np.empty(self.shape, dtype)
        with reading(self.path):
            self._fill(values)
        if out is None or out is values:
            return values
        out[...] = values
        return out

    @abstractmethod
    def _fill(self, out: Array) -> None: ...


class RgbCell(ImageCell):
    """A camera's picture. Alpha is dropped, never composited."""

    _element_type = ElementType.BYTE

    def __init__(self, path: Location, size: Size) -> None:
        super().__init__(path, size, channels=3)

    def _fill(self, out: Array) -> None:
        copy_rgb(decode_colors(self.path, self._size), out)


class AlphaCell(ImageCell):
    """The alpha of a camera's picture: opaque where the file has none."""

    _element_type = ElementType.BYTE

    def _fill(self, out: Array) -> None:
        _copy_alpha(alpha_plane(decode_colors(self.path, self._size)), out)


class MaskCell(ImageCell):
    """A segmentation image, as the id that its frame lists for each colour."""

    _element_type = ElementType.INT

    def __init__(self, path: Location, size: Size, colors: Sequence[Sequence[int]], ids: Sequence[int]) -> None:
        super().__init__(path, size)
        self._colors, self._ids = colors, ids

    def _fill(self, out: Array) -> None:
        colors_to_ids(decode_colors(self.path, self._size, exact=True), self._colors, self._ids, out)


class FloatCell(ImageCell):
    """An EXR's red channel, or its first `channels`."""

    _element_type = ElementType.FLOAT

    def _fill(self, out: Array) -> None:
        channels = out.reshape(*self._size, -1)
        for index, plane in enumerate(decode_floats(self.path, self._size, channels.shape[2])):
            channels[..., index] = plane


def rgb_and_alpha_cells(path: Location, size: Size) -> tuple[ImageCell, ImageCell]:
    """Two cells that decode their file once between them."""
    picture = _SharedImage(path, size)
    return _SharedRgbCell(path, size, picture), _SharedAlphaCell(path, size, picture)


def shows_transparency(path: Location, size: Size) -> bool:
    """Whether any alpha is below 255. A damaged file is left for whoever reads it to report."""
    try:
        with reading(path):
            pixels = decode_colors(path, size)
    except DamagedFileError:
        return False
    return bool(pixels[..., 3:].min(initial=OPAQUE) < OPAQUE)


def _copy_alpha(alpha: Array | None, out: Array) -> None:
    out[...] = OPAQUE if alpha is None else alpha


class _SharedImage:
    """Whichever part is read first decodes the file, and keeps only what the other part needs."""

    def __init__(self, path: Location, size: Size) -> None:
        self._path, self._size = path, size
        self._lock = threading.Lock()
        self._is_first_read = True
        self._waiting_pixels: list[Array] = []
        self._waiting_alpha: list[Array | None] = []

    def pixels(self) -> Array:
        with self._lock:
            if self._waiting_pixels:
                return self._waiting_pixels.pop()
            pixels = decode_colors(self._path, self._size)
            if self._is_first_read:
                self._waiting_alpha.append(alpha_plane(pixels))
            self._is_first_read = False
            return pixels

    def alpha(self) -> Array | None:
        with self._lock:
            if self._waiting_alpha:
                return self._waiting_alpha.pop()
            pixels = decode_colors(self._path, self._size)
            if self._is_first_read:
                self._waiting_pixels.append(pixels)
            self._is_first_read = False
            return alpha_plane(pixels)


class _SharedRgbCell(RgbCell):
    def __init__(self, path: Location, size: Size, picture: _SharedImage) -> None:
        super().__init__(path, size)
        self._picture = picture

    def _fill(self, out: Array) -> None:
        copy_rgb(self._picture.pixels(), out)


class _SharedAlphaCell(AlphaCell):
    def __init__(self, path: Location, size: Size, picture: _SharedImage) -> None:
        super().__init__(path, size)
        self._picture = picture

    def _fill(self, out: Array) -> None:
        _copy_alpha(self._picture.alpha(), out)
