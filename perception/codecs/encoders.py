"""Encoding arrays as PNG and EXR files, and painting id maps as masks."""

import io
from collections.abc import Callable, Sequence

import imagecodecs
import numpy as np
import OpenEXR

from gtpipe.perception.labels.id_maps import looked_up
from gtpipe.perception.model.element_type import Array

# Higher levels take several times as long, for a few percent.
_PNG_LEVEL = 2


def encode_png(pixels: Array) -> bytes:
    return bytes(imagecodecs.png_encode(_in_c_order(pixels), level=_PNG_LEVEL))


def encode_image_png(pixels: Array) -> bytes:
    """Encode a camera's image. Its filter and strategy take under half the time, and the file is no larger."""
    sub, runs = imagecodecs.PNG.FILTER.SUB, imagecodecs.PNG.STRATEGY.RLE
    return bytes(imagecodecs.png_encode(_in_c_order(pixels), level=1, filter=sub, strategy=runs))


def _in_c_order(pixels: Array) -> Array:
    """Unlike `np.ascontiguousarray`, give the usual stride to an axis of length 1 too, which imagecodecs checks."""
    return pixels.ravel().reshape(pixels.shape)


def encode_exr(rgba: Array) -> bytes:
    """Encode four channels of floats, compressed as Unity does it."""
    header = {"compression": OpenEXR.ZIP_COMPRESSION, "type": OpenEXR.scanlineimage}
    content = io.BytesIO()
    OpenEXR.File(header, {"RGBA": np.ascontiguousarray(rgba, np.float32)}).write(content)
    return content.getvalue()


def painted(ids: Array, color_of: Callable[[int], Sequence[int]]) -> Array:
    """Paint an id map as RGBA bytes. `color_of` is asked once for each id that occurs."""

    def words(distinct: Array) -> Array:
        return np.array(list(map(color_of, distinct.tolist())), np.uint8).view(np.uint32).reshape(-1)

    return looked_up(ids, words).view(np.uint8).reshape(*ids.shape, 4)
