"""The CUDA backend: it sizes groups to fit the GPU's memory, and brings their tensors to the kernels."""

import contextlib
import math
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import numpy as np

from gtpipe.perception.model.captures import Captures, ParallelMap
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.perception.store.packed_column import TiledColumn
from gtpipe.pipelines.backends.cuda.budget import Budget, even_parts, work_of_row
from gtpipe.pipelines.backends.cuda.device import CUDADevice, open_device
from gtpipe.pipelines.backends.cuda.packer import Packer
from gtpipe.pipelines.backends.cuda.transfers import Input, Transfer
from gtpipe.pipelines.backends.cuda.turns import Turns
from gtpipe.pipelines.runtime.backend import Backend, Pace, Unread
from gtpipe.sentis.device import DeviceArray
from gtpipe.sentis.graph.program import Executable

# Three groups can move labels, read files and use the GPU at once.
_GROUPS = 3
# Beside the groups, this many threads may measure masks for later groups' labels.
_LABEL_THREADS = 2
# The CPU decodes a tensor of this many elements twice at no great cost.
_FEW_ELEMENTS = 1 << 14
# Each group costs milliseconds of Python, so below the first number two larger groups are faster than three.
_FEW_ROWS, _MOST_ROWS = 64, 256
# A shard spends most of its time off the GPU, on labels and files.
_SHARDS_PACKED_AT_ONCE = 12
# An upload gets at most this share of the memory for work. It pins as many bytes on the host.
_UPLOAD_SHARE, _MOST_UPLOAD_BYTES = 0.5, 120 << 20

_Form = tuple[tuple[int, ...], np.dtype[Any]]
_Run = Callable[[int, Sequence[DeviceArray], Sequence[DeviceArray]], None]


class CUDABackend(Backend):
    """Runs plans on one NVIDIA GPU, within `cap` bytes of its memory. Raises BackendError where no GPU is usable."""

    device: CUDADevice
    decodes_again = True  # a group at the size of its source might not fit the cap

    def __init__(self, index: int | None, cap: int | None) -> None:
        self.device, self._cap = open_device(index), cap
        self._budget = Budget.of(cap)
        self._turns = Turns(self.device, 1, self._budget)

    @contextlib.contextmanager
    def stream(self) -> Iterator[None]:
        try:
            with self._turns.take():
                yield
        except MemoryError as error:
            raise self._budget.exhausted() from error

    def waiting(self) -> contextlib.AbstractContextManager[None]:
        return self._turns.waiting()

    def pace_loader(self, row_bytes: int, batch_size: int, threads: int, is_exact: bool) -> Pace:
        # Besides the groups under way, a loop holds the last that it was given.
        budget = Budget.of(self._cap)
        fitting = budget.most_results // max(row_bytes, 1)
        shares = _GROUPS + 1 if fitting // (_GROUPS + 1) >= _FEW_ROWS else _GROUPS
        rows = max(min(fitting // shares, _MOST_ROWS) // batch_size, 1) * batch_size
        groups = min(max(fitting // rows - 1, 1), _GROUPS)
        self._plan(budget.with_results((groups + 1) * rows * row_bytes, is_exact), groups + _LABEL_THREADS)
        return Pace(rows, groups)

    def pace_writing(self, read_bytes: int, row_bytes: int, threads: int, packs: bool) -> Pace:
        # Results leave the device before their thread makes room for another.
        budget = Budget.of(self._cap)
        rows = min(max(budget.most_results // max(row_bytes, 1) // (_GROUPS + 1), 1), _MOST_ROWS)
        self._plan(budget.with_results(_GROUPS * rows * row_bytes, is_exact=False), _GROUPS)
        return Pace(rows, _SHARDS_PACKED_AT_ONCE if packs else _GROUPS + 1)

    def should_defer(self, captures: Captures) -> bool:
        """The GPU's memory allows only small groups of results, and labels cost much Python for each group."""
        on_cpu = (tensors for tensors in captures.tensors.values() if not tensors.consists_of(TiledColumn))
        return all(math.prod(shape) <= _FEW_ELEMENTS for tensors in on_cpu for shape in tensors.shapes())

    def supply(self, array: Array, dtype: np.dtype[Any]) -> DeviceArray:
        """Leave the array on the host, for `compute` to upload with the other inputs."""
        return np.asarray(array, dtype)

    def read(self, unread: Unread, parallel_map: ParallelMap) -> DeviceArray:
        def copy(count: int, inputs: Sequence[DeviceArray], outputs: Sequence[DeviceArray]) -> None:
            outputs[0][...] = inputs[0]

        return self._results(copy, len(unread.tensors), [unread], [(unread.shape, unread.dtype)], 0, parallel_map)[0]

    def compute(
        self, executable: Executable, count: int, inputs: Sequence[Unread | DeviceArray], parallel_map: ParallelMap
    ) -> list[DeviceArray]:
        schedule = executable.schedule
        forms = [(buffer.sizes, buffer.dtype) for buffer in schedule.outputs]
        return self._results(executable.run, count, inputs, forms, work_of_row(schedule), parallel_map)

    def to_host(self, captures: Captures, packable: Sequence[Column]) -> Captures:
        return Packer(self.device, self._turns, self._budget).to_host(captures, packable)

    def lend(self, array: DeviceArray) -> tuple[DeviceArray, Callable[[int | None], None]]:
        return self.device.memory.lend(array)

    def release(self) -> None:
        self.device.release()

    def _plan(self, budget: Budget, groups: int) -> None:
        self._budget, self._turns = budget, Turns(self.device, groups, budget)
        self.device.memory.plan_for(budget)

    def _results(
        self,
        run: _Run,
        count: int,
        inputs: Sequence[Input],
        forms: Sequence[_Form],
        row_work: int,
        parallel_map: ParallelMap,
    ) -> list[DeviceArray]:
        """Make arrays of `count` rows, which `run` fills a few rows at a time with `row_work` more bytes for each."""
        outputs: list[DeviceArray] = []
        for rows, transfer in self._transfers(count, inputs):
            if reads := transfer.reads(parallel_map.threads):
                with self._turns.waiting():
                    (parallel_map if len(reads) > 1 else ParallelMap())(operator.call, reads)
            # As late as possible, so that the user has had time to let go of earlier batches.
            outputs = outputs or self._allocate(count, forms)
            try:
                self._queue(run, transfer, rows, outputs, row_work)
            finally:
                self._turns.synchronize()
            transfer.check()
        return outputs

    def _transfers(self, count: int, inputs: Sequence[Input]) -> Iterator[tuple[slice, Transfer]]:
        """Cut the inputs into uploads of a bounded size."""
        whole, most = Transfer(self.device, inputs), min(_UPLOAD_SHARE * self._budget.work, _MOST_UPLOAD_BYTES)
        if whole.size <= most or count == 1:
            yield slice(0, count), whole
            return
        for rows in even_parts(count, whole.size / count, most):
            some = [each.part(rows) if isinstance(each, Unread) else each[rows] for each in inputs]
            for within, transfer in self._transfers(rows.stop - rows.start, some):  # rows differ in size
                yield slice(rows.start + within.start, rows.start + within.stop), transfer

    def _allocate(self, count: int, forms: Sequence[_Form]) -> list[DeviceArray]:
        size = count * sum(math.prod(shape) * dtype.itemsize for shape, dtype in forms)
        self.device.memory.take_back(self._budget.results - size, self._turns.wait_for)
        return [self.device.empty((count, *shape), dtype) for shape, dtype in forms]

    def _queue(self, run: _Run, transfer: Transfer, rows: slice, outputs: Sequence[DeviceArray], row_work: int) -> None:
        """Queue an upload and its kernels. Their memory is free for the next thread when this returns."""
        row_bytes, room = transfer.decoded_row_bytes + row_work, self._budget.work
        parts = even_parts(rows.stop - rows.start, row_bytes, room - transfer.size)
        needed = transfer.size + parts[0].stop * row_bytes
        self._budget.check_work(needed)
        with self.device.memory.for_work(needed, room):
            sent = transfer.upload()
            for part in parts:
                place = slice(rows.start + part.start, rows.start + part.stop)
                run(part.stop - part.start, transfer.arrays(sent, part), [output[place] for output in outputs])
