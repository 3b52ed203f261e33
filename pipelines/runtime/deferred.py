"""Outputs of a program that are computed later than their group's labels, and only for the rows that are asked for."""

from collections.abc import Sequence

import numpy as np

from gtpipe.perception.model.captures import Captures, ParallelMap
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.tensor_column import Piece, Rows, TensorColumn, taken
from gtpipe.pipelines.runtime.backend import Backend, ComputedColumn, Stack, Unread
from gtpipe.sentis.device import DeviceArray
from gtpipe.sentis.graph.program import Executable


class DeferredWork:
    """A program's kernels, and their inputs for a group of `count` captures."""

    def __init__(
        self, backend: Backend, executable: Executable, count: int, inputs: Sequence[Unread | DeviceArray]
    ) -> None:
        self._backend, self._executable, self._count, self._inputs = backend, executable, count, inputs

    def columns(self) -> list["DeferredColumn"]:
        """Return a column for each output."""
        outputs = enumerate(self._executable.schedule.outputs)
        return [DeferredColumn(self, number, buffer.sizes, range(self._count)) for number, buffer in outputs]

    def run(self, rows: Sequence[int], parallel_map: ParallelMap) -> list[Stack]:
        """Compute every output for these rows."""
        backend = self._backend
        index = slice(rows.start, rows.stop) if isinstance(rows, range) and rows.step == 1 else list(rows)
        with backend.stream():
            inputs = [each.part(index) if isinstance(each, Unread) else each[index] for each in self._inputs]
            arrays = backend.compute(self._executable, len(rows), inputs, parallel_map)
        return [Stack(array, backend.device) for array in arrays]


class DeferredColumn(TensorColumn):
    """Some rows of one output. A tensor that is read alone is computed alone; `computed` does many at once."""

    def __init__(self, work: DeferredWork, output: int, shape: tuple[int, ...], rows: Sequence[int]) -> None:
        self.work, self.output, self.rows = work, output, rows
        self.shape: tuple[int, ...] = shape

    def __len__(self) -> int:
        return len(self.rows)

    def take(self, rows: Rows) -> "DeferredColumn":
        return DeferredColumn(self.work, self.output, self.shape, taken(self.rows, rows))

    def _read_row(self, row: int, out: Array | None) -> Array:
        return np.asarray(self.work.run(self.rows[row : row + 1], ParallelMap())[self.output].on_host()[0])


def computed(captures: Captures, parallel_map: ParallelMap) -> Captures:
    """Return the captures with their deferred tensors computed. Outputs of one program are computed together."""
    done: dict[tuple[DeferredWork, tuple[int, ...]], list[Stack]] = {}

    def results(tensors: DeferredColumn) -> ComputedColumn:
        if (key := (tensors.work, tuple(tensors.rows))) not in done:
            done[key] = tensors.work.run(tensors.rows, parallel_map)
        return ComputedColumn(done[key][tensors.output])

    columns = dict(captures.tensors)
    for name, tensors in captures.tensors.items():
        if isinstance(tensors, DeferredColumn):
            columns[name] = results(tensors)
        elif pieces := tensors.pieces(DeferredColumn):
            columns[name] = tensors.with_pieces(Piece(rows, results(each)) for rows, each in pieces)
    return Captures(captures.records, columns)
