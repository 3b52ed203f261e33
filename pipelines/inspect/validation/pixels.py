"""Small questions about a tensor that lies over the frame."""

import numpy as np

from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.image_values import NORMALIZED, is_colorized
from gtpipe.perception.model.schema import Column


def size_of(column: Column, values: Array) -> tuple[int, int] | None:
    """Its width and height, if it has them."""
    if kinds.WIDTH not in column.dims or kinds.HEIGHT not in column.dims:
        return None
    return values.shape[column.dims.index(kinds.WIDTH)], values.shape[column.dims.index(kinds.HEIGHT)]


def is_photo(column: Column) -> bool:
    """Whether it is the camera's image, as it was or normalized. Other images may show anything."""
    if set(column.dims) != set(kinds.CHANNELS_FIRST) or is_colorized(column):
        return False
    return column.kind == kinds.RGB or (column.kind == kinds.IMAGE and column.encoding == NORMALIZED)


def channels_last(column: Column, values: Array) -> Array:
    """(H, W, C), also if it has no channels."""
    order = [column.dims.index(dim) for dim in (kinds.HEIGHT, kinds.WIDTH, kinds.CHANNEL) if dim in column.dims]
    return np.atleast_3d(values.transpose(order))


def is_uniform(pixels: Array) -> bool:
    """Whether all pixels of an (H, W, C) array are equal, or NaN. A few of them settle it for most images."""
    return all(((part == pixels[0, 0]) | (part != part)).all() for part in (pixels[::16, ::16], pixels))


def pixel_extent(edges: Array, margin: float, size: tuple[int, int]) -> tuple[slice, slice]:
    """The rows and columns within `margin` of a left, top, right and bottom edge, all of them finite."""
    left, top = np.floor(edges[:2] - margin).clip(0, size).astype(int)
    right, bottom = np.ceil(edges[2:] + margin).clip(0, size).astype(int)
    return slice(top, bottom), slice(left, right)
