"""The sizes and the table of a tiled cell, which every encoder and decoder shares. See docs/reference/format.md."""

from typing import NamedTuple

import numpy as np

from gtpipe._integers import ceil_div

TILE_WIDTH, TILE_HEIGHT = 256, 32
GROUP = 8
"""This many bytes share a bit width."""
RESIDUALS, FIRST_WIDTHS, SECOND_WIDTHS, LAST_WIDTHS = (TILE_WIDTH * TILE_HEIGHT // GROUP**level for level in range(4))
"""What a tile has for each byte of a pixel: its residuals, their widths, the widths of those, and of those."""
ALIGNMENT = 32
"""The table and every tile are a multiple of this many bytes, which XXH64 takes in one step."""
SLACK = 8
"""A tile ends in at least this many zeros, so that a decoder may load a whole word at its last group."""
MOST_CHANNELS = 4

TILE_ENTRY = np.dtype([("start", "<u4"), ("length", "<u4"), ("checksum", "<u8")])
"""What a cell's table says of each tile."""


class Grid(NamedTuple):
    """A tensor as the tile codec sees it: one image with interleaved channels."""

    height: int
    width: int
    channels: int
    itemsize: int

    @property
    def across(self) -> int:
        """The tiles in a band."""
        return ceil_div(self.width, TILE_WIDTH)

    @property
    def tiles(self) -> int:
        return self.across * ceil_div(self.height, TILE_HEIGHT)

    @property
    def planes(self) -> int:
        """The bytes of a pixel."""
        return self.channels * self.itemsize

    @property
    def size(self) -> int:
        """The bytes of the tensor."""
        return self.height * self.width * self.planes

    @property
    def table_size(self) -> int:
        return ceil_div(self.tiles * TILE_ENTRY.itemsize, ALIGNMENT) * ALIGNMENT

    @property
    def least_cell_size(self) -> int:
        """The size of a cell of zeros."""
        return self.table_size + self.tiles * tile_length(1 + self.planes * LAST_WIDTHS)

    @property
    def most_cell_size(self) -> int:
        """A size that no cell exceeds."""
        widths = self.planes * (FIRST_WIDTHS + SECOND_WIDTHS + LAST_WIDTHS)
        residuals = self.height * ceil_div(self.width, GROUP) * GROUP * self.planes
        return self.table_size + self.tiles * (tile_length(1 + widths) + ALIGNMENT) + residuals


def tile_length(content: int) -> int:
    """Return the length of a tile that has this many bytes before its last zeros."""
    return (content + SLACK + ALIGNMENT - 1) & -ALIGNMENT
