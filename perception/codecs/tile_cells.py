"""Kernels that read tiled cells, and check or make their checksums.

A row of `table` describes a cell, in the columns that `packing` names, and `starts` has its place in `stored`.
`sizes` is the image's height and width, the tiles in a band, and the size of a cell's table.
"""

from numba import types  # a submodule by name would deadlock with another thread's import of numba

from gtpipe._jit import kernel
from gtpipe.perception.codecs.packing import BOTTOM, CHECKSUM, LEFT, LENGTH, OFFSET, RIGHT, TOP
from gtpipe.perception.codecs.simd import address_of, helper, read, write
from gtpipe.perception.codecs.tile_format import ALIGNMENT, TILE_ENTRY, TILE_HEIGHT, TILE_WIDTH
from gtpipe.perception.codecs.xxh64 import xxh64
from gtpipe.perception.model.element_type import Array

Sizes = tuple[int, int, int, int]
CELLS = "Array(uint8, 1, 'C', readonly=True), int64[::1], int64[:, ::1], UniTuple(int64, 4)"
"""The types of `stored`, `starts`, `table` and `sizes`."""

ENTRY_SIZE, LENGTH_AT, _CHECKSUM_AT = TILE_ENTRY.itemsize, 4, 8
# A smaller cell is read whole even for a crop, since a second read would take longer.
_LEAST_READ_IN_PART = 64 << 10

_pread = types.ExternalFunction("pread", types.int64(types.intc, types.int64, types.int64, types.int64))


@helper
def cell_address(stored: Array, start: int, about: Array, sizes: Sizes) -> int:
    height, width, _, table_size = sizes
    is_inside = min(start, about[TOP], about[LEFT]) >= 0 and about[BOTTOM] <= height and about[RIGHT] <= width
    if not (is_inside and table_size <= about[LENGTH] <= len(stored) - start):
        raise ValueError("The cells do not fit in their buffer, or their bounds in the image.")
    return int(address_of(stored) + start)


@helper
def entry_address(cell: int, top: int, left: int, across: int) -> int:
    """Find the table's entry for the tile that has this pixel."""
    return cell + (top // TILE_HEIGHT * across + left // TILE_WIDTH) * ENTRY_SIZE


@helper
def is_in_cell(start: int, length: int, table_size: int, cell_length: int) -> bool:
    return not (start | length) % ALIGNMENT and table_size <= start < start + length <= cell_length


@helper
def _is_intact(cell: int, about: Array, across: int, table_size: int) -> bool:
    """Check a cell's table, and the place and the checksum of each tile within its bounds."""
    if xxh64(cell, table_size) != about[CHECKSUM]:
        return False
    for top in range(about[TOP] & -TILE_HEIGHT, about[BOTTOM], TILE_HEIGHT):
        for left in range(about[LEFT] & -TILE_WIDTH, about[RIGHT], TILE_WIDTH):
            entry = entry_address(cell, top, left, across)
            start, length = read(entry, 32), read(entry + LENGTH_AT, 32)
            if not is_in_cell(start, length, table_size, about[LENGTH]):
                return False
            if xxh64(cell + start, length) != read(entry + _CHECKSUM_AT, 64):
                return False
    return True


@kernel(f"boolean({CELLS}, int64)")
def is_intact(stored: Array, starts: Array, table: Array, sizes: Sizes, row: int) -> bool:
    """Say whether all that a row's bounds need of its cell matches the checksums."""
    return _is_intact(cell_address(stored, starts[row], table[row], sizes), table[row], sizes[2], sizes[3])


@kernel(f"int64({CELLS}, int64[::1], int64, int64)")
def read_intact(stored: Array, starts: Array, table: Array, sizes: Sizes, files: Array, first: int, end: int) -> int:
    """Read and check the rows from `first` on, through the POSIX descriptors in `files`. Returns the row that fails."""
    height, width, across, table_size = sizes
    for row in range(first, end):
        about = table[row]
        cell, start, stop = cell_address(stored, starts[row], about, sizes), 0, about[LENGTH]
        if stop >= _LEAST_READ_IN_PART and 0 < about[BOTTOM] - about[TOP] <= height - TILE_HEIGHT:
            if _pread(files[row], cell, table_size, about[OFFSET]) != table_size:
                return row
            last = entry_address(cell, about[BOTTOM] - 1, width - 1, across)
            stop = min(read(last, 32) + read(last + LENGTH_AT, 32), stop)
            start = min(read(entry_address(cell, about[TOP], 0, across), 32), stop)
        if _pread(files[row], cell + start, stop - start, about[OFFSET] + start) != stop - start:
            return row
        if not _is_intact(cell, about, across, table_size):
            return row
    return end


@kernel("void(uint8[::1], int64[::1], int64, int64, int64[::1])")
def add_checksums(stored: Array, starts: Array, tiles: int, table_size: int, checksums: Array) -> None:
    """Fill in the checksums of the tiles that an encoder wrote, and put that of each cell's table in `checksums`."""
    for row in range(len(starts)):
        cell = address_of(stored) + starts[row]
        for entry in range(cell, cell + tiles * ENTRY_SIZE, ENTRY_SIZE):
            write(entry + _CHECKSUM_AT, 64, xxh64(cell + read(entry, 32), read(entry + LENGTH_AT, 32)))
        checksums[row] = xxh64(cell, table_size)
