"""The tile codec, for images, masks, depth and vectors. No call holds the GIL. Importing this module loads numba.

A row of a `table` describes a cell, in the columns that `packing` names, and `starts` has its place in `stored`.
"""

import functools

import numpy as np

from gtpipe.perception.codecs import tile_cells, tile_decoder, tile_encoder
from gtpipe.perception.codecs.packing import BOTTOM, CHECKSUM, LENGTH, RIGHT
from gtpipe.perception.codecs.scratch import scratch
from gtpipe.perception.codecs.tile_blocks import BLOCK
from gtpipe.perception.codecs.tile_format import Grid
from gtpipe.perception.model.element_type import Array


def encode(data: Array, grid: Grid) -> tuple[Array, int]:
    """Return the cell of a tensor's bytes, and its checksum for the index."""
    if len(data) != grid.size:
        raise ValueError("The bytes do not fill the grid.")
    work_size = grid.planes * tile_encoder.WORK_BYTES
    room = scratch(work_size + grid.most_cell_size + BLOCK)
    work, out = room[:work_size], room[work_size:]
    length = tile_encoder.encoder(grid.itemsize, grid.channels)(data, *grid[:2], grid.table_size, work, out)
    (checksum,) = add_checksums(out, np.array([0, length]), grid)
    return out[:length].copy(), checksum


def add_checksums(stored: Array, bounds: Array, grid: Grid) -> list[int]:
    """Complete the cells that an encoder left between `bounds`, and return each one's checksum for the index."""
    starts, checksums = np.array(bounds[:-1], np.int64), np.empty(len(bounds) - 1, np.uint64)
    tile_cells.add_checksums(stored, starts, grid.tiles, grid.table_size, checksums.view(np.int64))
    return list(checksums.tolist())


def read_cells(stored: Array, starts: Array, table: Array, grid: Grid, descriptors: Array, rows: range) -> int:
    """Read what the bounds need of these rows, and check it. Returns the first that fails, or else their end."""
    if not (stored.flags.writeable and len(starts) == len(descriptors) == len(table) >= rows.stop >= rows.start >= 0):
        raise ValueError("The rows cannot be put there.")
    return int(tile_cells.read_intact(stored, starts, table, _sizes(grid), descriptors, rows.start, rows.stop))


def is_intact(stored: Array, starts: Array, table: Array, grid: Grid, row: int) -> bool:
    """Say whether all that a row's bounds need of its cell matches the checksums."""
    return bool(tile_cells.is_intact(stored, starts, table, _sizes(grid), row))


def decode_cells(stored: Array, starts: Array, table: Array, grid: Grid, out: Array) -> int:
    """Decode each cell into its row of bytes in `out`. Returns the first that is malformed, or else their number."""
    if out.shape != (len(table), grid.size) or len(starts) != len(table):
        raise ValueError("The tensors do not fit in `out`.")
    work = np.empty(grid.planes * tile_decoder.WORK_BYTES, np.uint8)
    return int(tile_decoder.decoder(grid.itemsize, grid.channels)(stored, starts, table, _sizes(grid), work, out))


def decode(cell: Array, checksum: int, grid: Grid, out: Array) -> bool:
    """Check all of one cell, and decode it into the bytes of `out`. Says whether it is intact and well formed."""
    table = np.zeros((1, RIGHT + 1), np.uint64)
    table[0, [LENGTH, CHECKSUM, BOTTOM, RIGHT]] = np.array([len(cell), checksum, grid.height, grid.width], np.uint64)
    cells = cell, np.zeros(1, np.int64), table.view(np.int64), grid
    return is_intact(*cells, 0) and decode_cells(*cells, out[None]) == 1


@functools.lru_cache(64)
def _sizes(grid: Grid) -> tile_cells.Sizes:
    return grid.height, grid.width, grid.across, grid.table_size
