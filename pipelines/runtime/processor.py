"""A backend as a run uses it: how it paces the work, and how cells reach its kernels. The CPU's is here too."""

import contextlib
import math
from abc import abstractmethod
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.perception.model.captures import Captures, Cells, ParallelMap
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace.cells import SharedCell, read_cells, task_slices
from gtpipe.sentis.cpu.backend import CPUDevice
from gtpipe.sentis.device import Device, DeviceArray
from gtpipe.sentis.graph.program import Executable

# Each group costs its driver hundreds of NumPy and Arrow calls, and at each the workers contend for the GIL.
_CAPTURES_A_WORKER = 8
_MOST_GROUP_BYTES = 512 << 20
_GROUPS_AT_ONCE = 3
# When writing. These are decoded bytes, and they bound memory.
_BATCH_BYTES = 64 << 20
_BATCH_ROWS = 256
_WRITTEN_A_WORKER = 2


class Pace(NamedTuple):
    rows: int
    """Of a group, which is computed together."""
    groups: int
    """Under way at once."""


class Unread(NamedTuple):
    """Cells that are to become one array, with zeros for a null."""

    cells: Cells
    shape: tuple[int, ...]
    dtype: np.dtype[Any]

    @property
    def row_bytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize

    def part(self, rows: slice) -> "Unread":
        return self._replace(cells=self.cells[rows])


class Backend(Device):
    decodes_again = False
    """Whether cells are decoded for each stage that reads them, and not kept between stages."""

    def lane(self) -> contextlib.AbstractContextManager[None]:
        """All work happens in this block. It is done when the block ends."""
        return contextlib.nullcontext()

    @abstractmethod
    def pace_loader(self, row_bytes: int, batch_size: int, threads: int, is_exact: bool) -> Pace:
        """Groups are whole batches. `is_exact` says that `row_bytes`, of the results, is no guess."""

    @abstractmethod
    def pace_writing(self, read_bytes: int, row_bytes: int, threads: int, packs: bool) -> Pace:
        """Each group under way belongs to a shard of its own."""

    @abstractmethod
    def supply(self, array: Array, dtype: np.dtype[Any]) -> DeviceArray:
        """The array, for this lane's kernels."""

    @abstractmethod
    def read(self, unread: Unread, parallel_map: ParallelMap) -> DeviceArray: ...

    @abstractmethod
    def compute(
        self, executable: Executable, count: int, inputs: Sequence[Unread | DeviceArray], parallel_map: ParallelMap
    ) -> list[DeviceArray]:
        """The outputs for `count` captures. Cells are decoded a few at a time."""

    def for_sink(self, captures: Captures, packable: Sequence[Column]) -> Captures:
        """With nothing left on the device. The sink takes the `packable` columns as the store's bands, too."""
        return captures

    def lend(self, array: DeviceArray) -> tuple[DeviceArray, Callable[[int | None], None]]:
        """A view for the user, and a function to tell which streams it is handed to."""
        return array, lambda stream: None

    def release(self) -> None:
        """Give back the memory that would have served the next pass."""


class CPUBackend(CPUDevice, Backend):
    def pace_loader(self, row_bytes: int, batch_size: int, threads: int, is_exact: bool) -> Pace:
        rows = min(threads * _CAPTURES_A_WORKER, _MOST_GROUP_BYTES // max(row_bytes, 1))
        rows = max(rows // batch_size, 1) * batch_size
        return Pace(rows, max(_GROUPS_AT_ONCE, ceil_div(2 * threads, rows)))

    def pace_writing(self, read_bytes: int, row_bytes: int, threads: int, packs: bool) -> Pace:
        rows = max(_BATCH_BYTES // max(read_bytes, row_bytes, 1), _WRITTEN_A_WORKER * threads)
        return Pace(min(rows, _BATCH_ROWS), _GROUPS_AT_ONCE)

    def supply(self, array: Array, dtype: np.dtype[Any]) -> DeviceArray:
        return np.asarray(array, dtype, order="C")

    def read(self, unread: Unread, parallel_map: ParallelMap) -> DeviceArray:
        cells, shape, dtype = unread
        array = self.empty((len(cells), *shape), dtype)
        tasks = task_slices(len(cells), unread.row_bytes, parallel_map.threads)
        parallel_map(lambda rows: read_cells(cells[rows], array[rows]), tasks)
        return array

    def compute(
        self, executable: Executable, count: int, inputs: Sequence[Unread | DeviceArray], parallel_map: ParallelMap
    ) -> list[DeviceArray]:
        """A few captures are decoded and used at once by one thread, while their pixels are still in the cache."""
        outputs = executable.allocate(count)

        def run(rows: slice) -> None:
            arrays = [self._decoded(each, rows) if isinstance(each, Unread) else each[rows] for each in inputs]
            executable.run(rows.stop - rows.start, arrays, [output[rows] for output in outputs])

        buffers = *executable.schedule.inputs, *executable.schedule.outputs
        row_bytes = sum(buffer.length * buffer.dtype.itemsize for buffer in buffers)
        parallel_map(run, task_slices(count, row_bytes, parallel_map.threads))
        return outputs

    def _decoded(self, unread: Unread, rows: slice) -> Array:
        cells = unread.cells[rows]
        if isinstance(cells, list) and len(cells) == 1 and isinstance(cells[0], SharedCell):
            return cells[0].read()[None]
        return read_cells(cells, self.empty((len(cells), *unread.shape), unread.dtype))
