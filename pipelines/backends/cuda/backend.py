"""The CUDA backend: it sizes groups to fit the GPU's memory, and brings their tensors to the kernels."""

import contextlib
import operator
import threading
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np

from gtpipe.perception.model.captures import Captures, ParallelMap
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.backends.cuda import gpu_bands, nvcomp
from gtpipe.pipelines.backends.cuda.device import CUDADevice
from gtpipe.pipelines.backends.cuda.memory import GPUMemory
from gtpipe.pipelines.backends.cuda.packer import Packer
from gtpipe.pipelines.backends.cuda.streams import Streams
from gtpipe.pipelines.backends.cuda.transfers import Transfer
from gtpipe.pipelines.runtime.backend import Backend, Pace, Unread
from gtpipe.sentis.device import DeviceArray
from gtpipe.sentis.graph.program import Executable

# Enough to move labels, read files, use the GPU and have work queued behind that, all at once.
_LOADER_STREAMS = 4
_WRITING_STREAMS = 3
# Streams that read files at the same time divide the workers between them.
_READS_AT_ONCE = 2
# A shard spends most of its time without a stream, on labels and files.
_SHARDS_PACKED_AT_ONCE = 12
_MOST_ROWS = 512


class CUDABackend(Backend):
    """Runs plans on one NVIDIA GPU, within `cap` bytes of its memory. Raises BackendError where no GPU is usable."""

    device: CUDADevice
    decodes_again = True  # a group at the size of its source might not fit the cap

    def __init__(self, index: int | None, cap: int) -> None:
        self.device = CUDADevice(index)
        self.memory = GPUMemory(self.device.arrays, self.device.index, cap)
        self.streams = Streams(self.device, self.memory)
        self._packer = Packer(self.device, self.memory, self.streams)
        self._reading = threading.Semaphore(_READS_AT_ONCE)

    def stream(self) -> contextlib.AbstractContextManager[None]:
        return self.streams.use()

    def pace_loader(self, row_bytes: int, batch_size: int, threads: int, is_exact: bool) -> Pace:
        # Besides the groups under way, a loop holds the last that it was given.
        fitting = self.memory.rows_fitting(row_bytes)
        rows = max(min(fitting // (_LOADER_STREAMS + 1), _MOST_ROWS) // batch_size, 1) * batch_size
        groups = min(max(fitting // rows - 1, 1), _LOADER_STREAMS)
        self.streams.open(groups)
        self.memory.plan_for((groups + 1) * rows * row_bytes, is_exact)
        return Pace(rows, groups)

    def pace_writing(self, read_bytes: int, row_bytes: int, threads: int, packs: bool) -> Pace:
        # Results leave the device before their stream is free. Packing needs most of the cap.
        rows = min(max(self.memory.rows_fitting(row_bytes) // (2 * _WRITING_STREAMS), 1), _MOST_ROWS)
        self.streams.open(_WRITING_STREAMS)
        self.memory.plan_for(_WRITING_STREAMS * rows * row_bytes, is_exact=False)
        return Pace(rows, _SHARDS_PACKED_AT_ONCE if packs and nvcomp.library() else _WRITING_STREAMS + 1)

    def supply(self, array: Array, dtype: np.dtype[Any]) -> DeviceArray:
        return self.streams.upload(array, dtype)

    def read(self, unread: Unread, parallel_map: ParallelMap) -> DeviceArray:
        array = self.device.empty((len(unread.tensors), *unread.shape), unread.dtype)

        def copy(rows: slice, decoded: list[DeviceArray]) -> None:
            array[rows] = decoded[0]

        self._with_decoded(len(array), [unread], 0, copy, parallel_map)
        return array

    def compute(
        self, executable: Executable, count: int, inputs: Sequence[Unread | DeviceArray], parallel_map: ParallelMap
    ) -> list[DeviceArray]:
        outputs, schedule = executable.allocate(count), executable.schedule

        def run(rows: slice, decoded: list[DeviceArray]) -> None:
            arrays = [decoded.pop(0) if isinstance(each, Unread) else each[rows] for each in inputs]
            executable.run(rows.stop - rows.start, arrays, [output[rows] for output in outputs])

        between = {kernel.output for kernel in schedule.kernels}.difference(schedule.outputs)
        row_work = sum(buffer.length * buffer.dtype.itemsize for buffer in between)
        self._with_decoded(count, [each for each in inputs if isinstance(each, Unread)], row_work, run, parallel_map)
        return outputs

    def to_host(self, captures: Captures, packable: Sequence[Column]) -> Captures:
        return self._packer.to_host(captures, packable)

    def lend(self, array: DeviceArray) -> tuple[DeviceArray, Callable[[int | None], None]]:
        return self.memory.lend(array)

    def release(self) -> None:
        self.memory.release()
        self.device.release()
        self.streams.release()

    def _with_decoded(
        self,
        count: int,
        columns: Sequence[Unread],
        row_work: int,
        work: Callable[[slice, list[DeviceArray]], None],
        parallel_map: ParallelMap,
    ) -> None:
        """Call `work` with some rows at a time and their tensors as arrays. It needs `row_work` more bytes a row."""
        whole = Transfer(columns)
        sizes, sent = [each.decoded / count for each in whole.columns], whole.sent / count

        def need(rows: int, at_best: bool = False) -> float:
            return rows * max(gpu_bands.room_to_unpack(sizes, at_best), sum(sizes) + row_work)

        def part(rows: slice) -> None:
            length = rows.stop - rows.start
            transfer = whole if length == count else Transfer([each.part(rows) for each in columns])
            if columns:
                self._upload(transfer, parallel_map)
            with self.streams.computing(need(length, at_best=True)) as room:
                work(rows, transfer.arrays(room))
            for packed in transfer.packed:
                packed.fetch_status()
            self.streams.synchronize()
            for packed in transfer.packed:
                packed.check()

        self.streams.in_parts(part, count, lambda rows: self.memory.has_room_for(need(rows), sent * rows))

    def _upload(self, transfer: Transfer, parallel_map: ParallelMap) -> None:
        """Read the tensors, and queue their copy to the device."""
        staged, uploaded = self.streams.buffers(transfer.sent)
        with self.streams.waiting():
            with self._reading:
                rest = transfer.read(staged, uploaded, max(parallel_map.threads // _READS_AT_ONCE, 1))
            parallel_map(operator.call, rest)
        for packed in transfer.packed:
            packed.describe()
        uploaded.set(staged)
