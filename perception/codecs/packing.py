"""How a cell is packed, as the index says it, and which tensors are packed as tiles."""

import math
from typing import NamedTuple

import numpy as np

from gtpipe.perception.codecs.filters import Filter
from gtpipe.perception.codecs.tile_format import MOST_CHANNELS, TILE_HEIGHT, Grid
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array

# The columns of the table in which compiled code is told of many cells. Only the pixels in the rows from TOP to BOTTOM
# and the columns from LEFT to RIGHT need be decoded.
OFFSET, LENGTH, CHECKSUM, FILTER, TOP, BOTTOM, LEFT, RIGHT = range(8)

# A tiled cell's filter is this and the number of its channels.
_BEFORE_TILES = 4
_TILED_ITEMSIZES = 1, 2, 4
# A smaller tensor would be mostly padding, and is not worth loading numba for.
_LEAST_TILED_SIDE, _LEAST_TILED_SIZE = 16, 8 * 1024
# The index has 32 bits for the size of a band.
_MOST_TILED_ROW_SIZE = 2**31 // TILE_HEIGHT - 1


class Packing(NamedTuple):
    """How one tensor was cut and filtered. The sizes are bytes before compression."""

    filter: int = Filter.NONE
    row_size: int = 0
    band_size: int = 0

    @property
    def is_tiled(self) -> bool:
        return _BEFORE_TILES < self.filter <= _BEFORE_TILES + MOST_CHANNELS


JPEG = Packing(9)
"""A cell that is a JPEG file, as the source had it."""


def as_bytes(array: Array) -> Array:
    """Return a flat view of the bytes of a C-contiguous array."""
    return array.reshape(-1).view(np.uint8)


def row_shape(shape: tuple[int, ...], dims: tuple[str, ...]) -> tuple[int, ...]:
    """Return the axes of one line of pixels. A tensor that names no axes is taken for an image all the same."""
    if kinds.WIDTH in dims:
        return shape[dims.index(kinds.WIDTH) :]
    return shape[-2 if len(shape) > 2 and shape[-1] <= MOST_CHANNELS else -1 :]


def tile_packing(shape: tuple[int, ...], itemsize: int, dims: tuple[str, ...]) -> Packing | None:
    """Return how the packed layout tiles a tensor of this form. None if it uses zstd."""
    size = math.prod(shape) * itemsize
    if size < _LEAST_TILED_SIZE or itemsize not in _TILED_ITEMSIZES:
        return None
    width, *pixel = row_shape(shape, dims)
    channels = math.prod(pixel)
    row_size = width * channels * itemsize
    if channels > MOST_CHANNELS or min(width, size // row_size) < _LEAST_TILED_SIDE or row_size > _MOST_TILED_ROW_SIZE:
        return None
    return Packing(_BEFORE_TILES + channels, row_size, TILE_HEIGHT * row_size)


def grid_of(packing: Packing, size: int, itemsize: int) -> Grid:
    """Return the image that a tiled cell makes of a tensor of `size` bytes."""
    channels = packing.filter - _BEFORE_TILES
    return Grid(size // packing.row_size, packing.row_size // (channels * itemsize), channels, itemsize)


def could_be_tiles(packing: Packing, length: int, size: int, itemsize: int) -> bool:
    """Say whether `length` stored bytes, tiled that way, could be a tensor of `size` bytes."""
    if not (itemsize in _TILED_ITEMSIZES and size > 0 and packing.band_size == TILE_HEIGHT * packing.row_size > 0):
        return False
    grid = grid_of(packing, size, itemsize)
    return grid.size == size and grid.width * grid.planes == packing.row_size and length >= grid.least_cell_size
