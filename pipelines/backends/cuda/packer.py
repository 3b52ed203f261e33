"""Packing what the GPU computed while it is still there, so that only the cells come back."""

import copy
import math
from collections.abc import Sequence
from typing import Any, Self

import numpy as np

from gtpipe.perception.codecs.packing import Packing, as_bytes, grid_of, tile_packing
from gtpipe.perception.codecs.tile_format import Grid
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.perception.model.tensor_column import PackedBytes, Piece, Rows, TensorColumn, array_to_fill, once, taken
from gtpipe.pipelines.backends.cuda import tile_kernels
from gtpipe.pipelines.backends.cuda.budget import Budget, even_parts
from gtpipe.pipelines.backends.cuda.device import CUDADevice
from gtpipe.pipelines.backends.cuda.turns import Turns
from gtpipe.pipelines.runtime.backend import ComputedColumn
from gtpipe.sentis.device import DeviceArray

_BYTE = np.dtype(np.uint8)


class PackedResults(TensorColumn):
    """Tensors that the GPU packed, which lie end to end in `stored`, between `bounds`.

    They lack only their checksums, which the first thread to store one of them works out for all.
    """

    is_packed_in_memory = True

    def __init__(self, stored: Array, bounds: Array, shape: tuple[int, ...], dtype: np.dtype[Any], packing: Packing):
        from gtpipe.perception.codecs import tiles  # it loads numba

        self._stored, self._bounds, self._dtype, self._packing = stored, bounds, dtype, packing
        self.shape: tuple[int, ...] = shape
        self._rows: Sequence[int] = range(len(bounds) - 1)
        self._grid = grid = grid_of(packing, math.prod(shape) * dtype.itemsize, dtype.itemsize)
        self._checksums = once(lambda: tiles.add_checksums(stored, bounds, grid))

    def __len__(self) -> int:
        return len(self._rows)

    def take(self, rows: Rows) -> Self:
        column = copy.copy(self)
        column._rows = taken(self._rows, rows)
        return column

    def packed_bytes(self, row: int) -> PackedBytes:
        return PackedBytes(self._dtype, self._packing, lambda: (self._cell(row), self._checksums()[self._rows[row]]))

    def _read_row(self, row: int, out: Array | None) -> Array:
        from gtpipe.perception.codecs import tiles

        values = array_to_fill(out, self.shape, self._dtype)
        tiles.decode(self._cell(row), self._checksums()[self._rows[row]], self._grid, as_bytes(values))
        return values

    def _cell(self, row: int) -> Array:
        return self._stored[self._bounds[self._rows[row]] : self._bounds[self._rows[row] + 1]]


class Packer:
    """Brings results to the host for a sink."""

    def __init__(self, device: CUDADevice, turns: Turns, budget: Budget) -> None:
        self._device, self._turns, self._budget = device, turns, budget

    def to_host(self, captures: Captures, packable: Sequence[Column]) -> Captures:
        """Download the computed tensors. Those of the `packable` columns that can be tiled come back as cells."""
        columns, dims = dict(captures.tensors), {column.name: column.dims for column in packable}
        for name, tensors in captures.tensors.items():
            if pieces := tensors.pieces(ComputedColumn):
                on_host = [Piece(rows, self._on_host(each, dims.get(name))) for rows, each in pieces]
                columns[name] = on_host[0].tensors if tensors is pieces[0].tensors else tensors.with_pieces(on_host)
        return Captures(captures.records, columns)

    def _on_host(self, tensors: ComputedColumn, dims: tuple[str, ...] | None) -> TensorColumn:
        array = tensors.stack.array
        if dims is not None and (packing := tile_packing(array.shape[1:], array.itemsize, dims)):
            grid = grid_of(packing, array.nbytes // len(array), array.itemsize)
            parts = even_parts(len(array), grid.most_cell_size, self._budget.work)
            packed = [
                PackedResults(*self.encoded(array[rows], grid), array.shape[1:], array.dtype, packing) for rows in parts
            ]
            return TensorColumn.concatenate(packed).take(tensors.rows)
        with self._turns.waiting():
            values = tensors.stack.on_host()
        return TensorColumn.of_arrays(values[row, ...] for row in tensors.rows)

    def encoded(self, images: DeviceArray, grid: Grid) -> tuple[Array, Array]:
        """Return the images' cells end to end, without checksums, and the bounds between them."""
        # The kernel reads and writes this pinned memory in place.
        places = self._device.staging((len(images), grid.tiles), np.dtype(np.int64))
        tile_kernels.measure(images, grid, places.ctypes.data)
        self._turns.synchronize()
        ends = places.cumsum().reshape(places.shape) + grid.table_size * np.arange(1, len(images) + 1)[:, None]
        places[...], size = ends - places, int(ends[-1, -1])
        self._budget.check_work(size)
        stored = self._device.staging((size,), _BYTE)
        try:
            with self._device.memory.for_work(size, self._budget.work):
                cells = self._device.empty((size,), _BYTE)
            tile_kernels.encode(images, grid, places.ctypes.data, cells)
            cells.get(out=stored, blocking=False)
            del cells  # the next thread's work can have its memory
        finally:
            self._turns.synchronize()
        return stored, np.append(0, ends[:, -1])
