"""The CPU backend: one thread decodes a few captures and runs their kernels while the pixels are in its cache."""

import copy
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.perception.model.captures import ParallelMap, Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.views.subset import Subset
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.runtime.backend import Backend, Pace, Unread
from gtpipe.pipelines.runtime.resources import bytes_in_flight
from gtpipe.pipelines.runtime.runner import Runner
from gtpipe.pipelines.runtime.threads import task_slices
from gtpipe.sentis.cpu.backend import CPUDevice
from gtpipe.sentis.device import DeviceArray
from gtpipe.sentis.graph.program import Executable

# Each group costs its driver hundreds of NumPy and Arrow calls, and at each the workers contend for the GIL.
_CAPTURES_A_WORKER = 8
_MOST_GROUP_BYTES = 512 << 20
_GROUPS_AT_ONCE = 3
# When writing. These are decoded bytes.
_BATCH_BYTES = 64 << 20
_BATCH_ROWS = 256
_WRITTEN_A_WORKER = 2
# With more, as in a model, the tensors between the kernels decide the work and the memory of a task.
_MANY_KERNELS = 40

Allocator = Callable[[Sequence[int], np.dtype[Any]], Array | None]
"""Gives an array of a shape and a type, or None to leave that to the device."""


class CPUBackend(Backend):
    """Runs plans with numba's kernels. `in_flight` is this process's share of a job's `bytes_in_flight`."""

    def __init__(self, device: CPUDevice | None = None, in_flight: int | None = None) -> None:
        self.device, self._in_flight = device or CPUDevice(), in_flight
        self._allocator: Allocator | None = None

    def with_allocator(self, allocator: Allocator) -> "CPUBackend":
        """Return a backend on the same device that takes the memory for results from `allocator`."""
        backend = copy.copy(self)
        backend._allocator = allocator
        return backend

    def allocate(self, shape: Sequence[int], dtype: np.dtype[Any]) -> DeviceArray:
        array = self._allocator(shape, dtype) if self._allocator else None
        return self.device.empty(shape, dtype) if array is None else array

    def pace_loader(self, row_bytes: int, batch_size: int, threads: int, is_exact: bool) -> Pace:
        rows = min(threads * _CAPTURES_A_WORKER, _MOST_GROUP_BYTES // max(row_bytes, 1))
        rows = max(rows // batch_size, 1) * batch_size
        return Pace(rows, max(_GROUPS_AT_ONCE, ceil_div(2 * threads, rows)))

    def pace_writing(self, read_bytes: int, row_bytes: int, threads: int, packs: bool) -> Pace:
        size = max(read_bytes, row_bytes, 1)
        allowed = max((self._in_flight or bytes_in_flight(threads)) // size, 1)
        wanted = min(max(_BATCH_BYTES // size, _WRITTEN_A_WORKER * threads), _BATCH_ROWS)
        # Where the bound bites, groups shrink to a capture for each thread, and only then become fewer.
        rows = min(wanted, allowed, max(allowed // _GROUPS_AT_ONCE, threads))
        return Pace(rows, min(allowed // rows, _GROUPS_AT_ONCE))

    def supply(self, array: Array, dtype: np.dtype[Any]) -> DeviceArray:
        return np.asarray(array, dtype, order="C")

    def read(self, unread: Unread, parallel_map: ParallelMap) -> DeviceArray:
        tensors, shape, dtype = unread
        array = self.allocate((len(tensors), *shape), dtype)
        tasks = task_slices(len(tensors), unread.row_bytes, parallel_map.threads)
        parallel_map(lambda rows: tensors[rows].read_into(array[rows]), tasks)
        return array

    def compute(
        self, executable: Executable, count: int, inputs: Sequence[Unread | DeviceArray], parallel_map: ParallelMap
    ) -> list[DeviceArray]:
        outputs = [self.allocate((count, *buffer.sizes), buffer.dtype) for buffer in executable.schedule.outputs]

        def run(rows: slice) -> None:
            arrays = [self._decoded(each.part(rows)) if isinstance(each, Unread) else each[rows] for each in inputs]
            executable.run(rows.stop - rows.start, arrays, [output[rows] for output in outputs])

        buffers = *executable.schedule.inputs, *executable.schedule.outputs
        if len(executable.schedule.kernels) > _MANY_KERNELS:
            buffers += tuple(kernel.output for kernel in executable.schedule.kernels)
        row_bytes = sum(buffer.length * buffer.dtype.itemsize for buffer in buffers)
        parallel_map(run, task_slices(count, row_bytes, parallel_map.threads))
        return outputs

    def _decoded(self, unread: Unread) -> Array:
        tensors, shape, dtype = unread
        only = tensors[0] if len(tensors) == 1 else None
        if only and only.is_shared:  # it is kept decoded, and need not be copied
            return only.read()[None]
        array: Array = self.device.empty((len(tensors), *shape), dtype)
        tensors.read_into(array)
        return array


def serial_runner(
    source: Source, plan: Plan, seed: int = 0, epoch: int = 0, whole: Source | None = None, pool: Subset | None = None
) -> Runner:
    """Make a runner that works on the CPU, in the thread that calls it."""
    return Runner(source, plan, CPUBackend(), ParallelMap(), seed, epoch, whole=whole, pool=pool)
