"""The checksums of many cells that the GPU packed, in one call that never takes the GIL."""

import numpy as np

from gtpipe._jit import kernel
from gtpipe.perception.codecs import native
from gtpipe.perception.codecs.bulk_write import ENTRY_SIZE, put_integer
from gtpipe.perception.codecs.native import XXH3, call
from gtpipe.perception.model.element_type import Array


def add_checksums(stored: Array, bounds: Array, bands: int) -> list[int] | None:
    """Fill in the tables of the cells between `bounds`, and return each cell's own checksum. None if it cannot."""
    functions = native.addresses()
    return None if functions is None else list(_add_checksums(functions, stored, bounds, bands).tolist())


@kernel("uint64[::1](int64[::1], uint8[::1], int64[::1], int64)")
def _add_checksums(functions: Array, stored: Array, bounds: Array, bands: int) -> Array:
    checksums = np.empty(len(bounds) - 1, np.int64)
    for row in range(len(checksums)):
        cell, end = stored[bounds[row] : bounds[row + 1]], bands * ENTRY_SIZE
        for at in range(bands):
            length = cell[at * ENTRY_SIZE :][:4].view(np.uint32)[0]
            put_integer(cell, at * ENTRY_SIZE + 4, 8, call(functions[XXH3], (cell[end:], length)))
            end += length
        checksums[row] = call(functions[XXH3], (cell, len(cell)))
    return checksums.view(np.uint64)
