"""The GPU as a run uses it."""

import functools
import operator
import threading
from collections.abc import Callable, Sequence

from gtpipe._integers import ceil_div
from gtpipe.perception.model.captures import Captures, ParallelMap
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.backends.cuda import gpu_bands, nvcomp
from gtpipe.pipelines.backends.cuda.packer import brought_back
from gtpipe.pipelines.backends.cuda.streams import LANDING_SLACK, GPULanes
from gtpipe.pipelines.backends.cuda.transfers import Convoy, delivery
from gtpipe.pipelines.runtime.processor import Backend, Pace, Unread
from gtpipe.sentis.device import DeviceArray
from gtpipe.sentis.graph.program import Executable

# Enough to move labels, read files, use the GPU and have work queued behind that, all at once.
_FEED_LANES = 4
_WRITING_LANES = 3
# Lanes that read files at the same time divide the run's threads between them.
_READS_AT_ONCE = 2
# A shard spends most of its time outside a lane, on labels and files.
_SHARDS_PACKED_AT_ONCE = 12
_MOST_ROWS = 512
# The most of the room that uploads may take, since they keep it.
_MOST_LANDINGS = 0.4


class CUDABackend(GPULanes, Backend):
    decodes_again = True  # a group at the size of its source might not fit the cap
    packed_share = 0.2
    """What packing left of the last results."""
    _caution = 1.0

    def __init__(self, index: int | None, cap: int) -> None:
        super().__init__(index, cap)
        self._reading = threading.Semaphore(_READS_AT_ONCE)

    def pace_loader(self, row_bytes: int, batch_size: int, threads: int, is_exact: bool) -> Pace:
        """Besides the groups under way, a loop holds the last that it was given."""
        fitting = self.memory.rows_fitting(row_bytes)
        rows = max(min(fitting // (_FEED_LANES + 1), _MOST_ROWS) // batch_size, 1) * batch_size
        self.open_lanes(min(max(fitting // rows - 1, 1), _FEED_LANES))
        self.memory.plan_for((self.lane_count + 1) * rows * row_bytes, is_exact)
        return Pace(rows, self.lane_count)

    def pace_writing(self, read_bytes: int, row_bytes: int, threads: int, packs: bool) -> Pace:
        """Results leave the device before their lane is free. Packing needs most of the cap."""
        rows = min(max(self.memory.rows_fitting(row_bytes) // (2 * _WRITING_LANES), 1), _MOST_ROWS)
        self.open_lanes(_WRITING_LANES)
        self.memory.plan_for(_WRITING_LANES * rows * row_bytes, is_exact=False)
        return Pace(rows, _SHARDS_PACKED_AT_ONCE if packs and nvcomp.library() else _WRITING_LANES + 1)

    def read(self, unread: Unread, parallel_map: ParallelMap) -> DeviceArray:
        array = self.empty((len(unread.cells), *unread.shape), unread.dtype)
        self._with_cells(len(array), [unread], 0, lambda rows, arrays: array.__setitem__(rows, *arrays), parallel_map)
        return array

    def compute(
        self, executable: Executable, count: int, inputs: Sequence[Unread | DeviceArray], parallel_map: ParallelMap
    ) -> list[DeviceArray]:
        outputs, schedule = executable.allocate(count), executable.schedule

        def run(rows: slice, decoded: list[DeviceArray]) -> None:
            arrays = [decoded.pop(0) if isinstance(each, Unread) else each[rows] for each in inputs]
            executable.run(rows.stop - rows.start, arrays, [output[rows] for output in outputs])

        between = {kernel.output for kernel in schedule.kernels}.difference(schedule.outputs)
        unread = [each for each in inputs if isinstance(each, Unread)]
        self._with_cells(count, unread, sum(each.length * each.dtype.itemsize for each in between), run, parallel_map)
        return outputs

    def for_sink(self, captures: Captures, packable: Sequence[Column]) -> Captures:
        return brought_back(captures, packable, self)

    def lend(self, array: DeviceArray) -> tuple[DeviceArray, Callable[[int | None], None]]:
        return self.memory.lend(array)

    def has_room_for(self, work: float, sent: float = 0) -> bool:
        can_land = self.lane_count * sent * LANDING_SLACK <= _MOST_LANDINGS * self.memory.room
        return can_land and work * self._caution <= self.work_room(sent)

    def in_parts(self, work: Callable[[slice], object], count: int, fits: Callable[[int], bool]) -> None:
        """Do `work` on as many rows at a time as `fits` allows, and wait for it."""
        start = 0
        while start < count:
            even = (ceil_div((count - start), parts) for parts in range(1, count - start + 1))
            rows = next(filter(fits, even), 1)
            try:
                work(slice(start, start + rows))
                start += rows
            except MemoryError:
                if rows == 1:
                    raise
                self._caution *= 1.5
            finally:
                self.synchronize()

    def _with_cells(
        self,
        count: int,
        columns: Sequence[Unread],
        row_work: int,
        work: Callable[[slice, list[DeviceArray]], None],
        parallel_map: ParallelMap,
    ) -> None:
        """`work` gets some rows and their cells as arrays. It needs `row_work` bytes a row besides."""
        whole = list(map(delivery, columns))
        sizes, sent = [each.decoded / count for each in whole], sum(each.sent for each in whole) / count

        def need(rows: int, at_best: bool = False) -> float:
            return rows * max(gpu_bands.room_to_unpack(sizes, at_best), sum(sizes) + row_work)

        def part(rows: slice) -> None:
            length = rows.stop - rows.start
            deliveries = whole if length == count else [delivery(column.part(rows)) for column in columns]
            self._deliver(Convoy(deliveries), need(length, at_best=True), functools.partial(work, rows), parallel_map)

        self.in_parts(part, count, lambda rows: self.has_room_for(need(rows), sent * rows))

    def _deliver(
        self,
        convoy: Convoy,
        wanted: float,
        work: Callable[[list[DeviceArray]], None],
        parallel_map: ParallelMap,
    ) -> None:
        staged, landed = self.landing(convoy.sent)
        if convoy.parts:
            with self.waiting():
                with self._reading:
                    rest = convoy.read(staged, landed, max(parallel_map.threads // _READS_AT_ONCE, 1))
                parallel_map(operator.call, rest)
            convoy.describe()
            landed.set(staged)
        with self.computing(wanted) as room:
            # What is packed least takes longest, and as long again for each call that a lack of room adds.
            arrays = {}
            for each in sorted(convoy.parts, key=lambda each: -each.sent):
                arrays[each], room = each.array(room), room - each.decoded
            work([arrays.pop(each) for each in convoy.parts])
        convoy.ask()
        self.synchronize()
        convoy.check()
