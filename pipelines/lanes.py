"""The GPU as one run uses it: a few streams of its own, and a cap on its memory."""

import contextlib
import functools
import math
import queue
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from gtpipe.errors import ArgumentError, BackendError
from gtpipe.perception.captures import Cell, ParallelMap
from gtpipe.perception.element_type import Array
from gtpipe.perception.store import gpu_bands
from gtpipe.perception.store.cells import PackedCell
from gtpipe.pipelines.cells import SparingCell, read_cells, task_slices
from gtpipe.sentis.device import Device, DeviceArray
from gtpipe.sentis.gpu.backend import GPUDevice

# While one lane reads, another uploads and decodes, and a third moves labels.
LANES = 3
_MOST_ROWS = 512
# Besides the groups under way, a loop holds the one that it is given and the one before.
_GROUPS_HELD = 2
# Shares of the cap: what results get if they can be made to fit it, and the most that they may have.
_USUAL_RESULTS, _MOST_RESULTS = 0.55, 0.85
# A little more than the estimate is taken in one block, from which the pool then cuts all that the work needs.
_SLACK = 1.15
# Smaller arrays have a pool of their own, or they would split the large blocks.
_SMALL_BYTES = 1 << 20
# DLPack's number for the default stream.
_DEFAULT_STREAM = 1

_Returned = deque[tuple[list[Any], DeviceArray]]
"""Arrays that the user has let go of, each with the events after which its memory is free."""


class GPULanes(GPUDevice):
    """All work happens in `lane`. Results are not limited, since users may hold them; `share_out` plans for them."""

    def __init__(self, index: int | None, cap: int) -> None:
        super().__init__()
        self._cuda = cuda = self.arrays.cuda
        if index is not None and index >= (count := cuda.runtime.getDeviceCount()):
            raise ArgumentError(f"'device' is {index}, but the GPUs here are numbered 0 to {count - 1}.")
        self.index: int = cuda.runtime.getDevice() if index is None else index
        self._cap = self._work_room = cap
        self._caution = 1.0
        self._returned: _Returned = deque()
        self.release()
        self._streams: queue.SimpleQueue[Any] = queue.SimpleQueue()
        with cuda.Device(self.index):
            for _ in range(LANES):
                self._streams.put(cuda.Stream(non_blocking=True))
        self._thread, self.depth = threading.local(), LANES
        # One lane at a time has all the memory for work, since nvCOMP takes as long for few bands as for many.
        self._room = threading.Lock()
        # Lanes take turns at their Python. Run together, they would pass the GIL about at every NumPy, Arrow and CUDA
        # call, and each passing takes longer than most of those calls.
        self._turn = threading.Lock()

    def share_out(self, row_bytes: int, multiple: int = 1, is_exact: bool = False, held: int = _GROUPS_HELD) -> int:
        """Divide the cap between results and work. Returns the rows of a group, and sets how many are under way."""
        rows = min(int(self._cap * _USUAL_RESULTS / (LANES + _GROUPS_HELD) / max(row_bytes, 1)), _MOST_ROWS)
        rows = max(rows // multiple, 1) * multiple
        fitting = int(self._cap * _USUAL_RESULTS / max(rows * row_bytes, 1))
        self.depth = min(max(fitting - _GROUPS_HELD, 1), LANES)
        results = (self.depth + held) * rows * row_bytes
        if is_exact and results > self._cap * _MOST_RESULTS:
            raise self._out_of_memory()
        self._work_room = int(self._cap - min(results, self._cap * _MOST_RESULTS))
        with self._cuda.Device(self.index):
            self._work.set_limit(self._work_room)
        return rows

    @contextlib.contextmanager
    def lane(self) -> Iterator[None]:
        """A stream for this thread, unless it has one. What was queued on it is done when the block ends."""
        if getattr(self._thread, "has_lane", False):
            yield
            return
        stream, self._thread.has_lane = self._streams.get(), True
        try:
            self._take_back()
            with self._turn, self._cuda.Device(self.index), stream, self._allocating(self._result):
                try:
                    yield
                finally:
                    self.synchronize()
        except MemoryError as error:
            raise self._out_of_memory() from error
        finally:
            self._thread.has_lane = False
            self._streams.put(stream)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Give other lanes the turn while this one sleeps."""
        self._turn.release()
        try:
            yield
        finally:
            self._turn.acquire()

    def synchronize(self) -> None:
        if not self._cuda.get_current_stream().done:
            with self.waiting():
                super().synchronize()

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> DeviceArray:
        return self.arrays.empty(shape, dtype)

    def pinned(self, size: int) -> Array:
        return self.staging([size], np.dtype(np.uint8))

    def upload(self, array: Array) -> DeviceArray:
        """For any lane. It keeps the turn, since the caller may hold a lock that another lane would wait for."""
        uploaded = self.upload_soon(array)
        super().synchronize()
        return uploaded

    def upload_soon(self, array: Array) -> DeviceArray:
        """For this lane alone. CUDA has taken its own copy of ordinary host memory by the time this returns."""
        uploaded = self.empty(array.shape, array.dtype)
        uploaded.set(array)
        return uploaded

    def has_room_for(self, size: float) -> bool:
        return size * self._caution <= self._work_room

    def in_parts(self, work: Callable[[slice], object], count: int, need: Callable[[int], float]) -> None:
        """Do `work` on as many rows at a time as there is room for, by `need(rows)` in bytes, and wait for it."""
        start = 0
        while start < count:
            even = (-(-(count - start) // parts) for parts in range(1, count - start + 1))
            rows = next((each for each in even if self.has_room_for(need(each))), 1)
            try:
                self._in_room(functools.partial(work, slice(start, start + rows)), need(rows))
                start += rows
            except MemoryError:
                if rows == 1:
                    raise
                self._caution *= 1.5

    def _in_room(self, work: Callable[[], object], need: float) -> None:
        """The room is taken at the first allocation, so that files are read before."""
        has_room, self._thread.checks = False, []

        def allocate(size: int) -> Any:
            nonlocal has_room
            with self._cuda.Stream.null:
                if not has_room:
                    if not self._room.acquire(blocking=False):
                        with self.waiting():
                            self._room.acquire()
                    has_room = True
                    if self._work.total_bytes() < min(need, self._work_room - _SMALL_BYTES):
                        self._work.free_all_blocks()
                        self._work.malloc(min(int(need * _SLACK), self._work_room - 512))
                return self._work.malloc(size)

        try:
            with self._allocating(allocate):
                work()
        finally:
            with self.waiting():
                try:
                    super().synchronize()
                finally:
                    if has_room:
                        self._room.release()
        while self._thread.checks:
            self._thread.checks.pop(0)()

    def unpacks(self, cells: Sequence[Cell | None]) -> list[PackedCell]:
        """The distinct cells behind these, if the GPU can decode them."""
        distinct = dict.fromkeys(map(_whole, filter(None, cells)))
        packed = [cell for cell in distinct if isinstance(cell, PackedCell)]
        return packed if len(packed) == len(distinct) and gpu_bands.can_unpack(packed) else []

    def read(
        self, cells: Sequence[Cell | None], shape: Sequence[int], dtype: np.dtype[Any], parallel_map: ParallelMap
    ) -> DeviceArray:
        """The cells as one array, with zeros for a null. Only for work that `in_parts` runs."""

        def while_waiting(function: Callable[[Any], Any], items: Iterable[Any], /) -> list[Any]:
            if len(items := list(items)) == 1:
                return [function(items[0])]  # sooner done than handed out
            with self.waiting():
                return parallel_map(function, items)

        if not (packed := self.unpacks(cells)):
            staged = self.staging((len(cells), *shape), dtype)
            tasks = task_slices(len(cells), math.prod(shape) * dtype.itemsize)
            while_waiting(lambda rows: read_cells(cells[rows], staged[rows]), tasks)
            self._thread.checks.append(staged.view)  # which keeps it until the copy is done
            return self.upload_soon(staged)
        decoded, check = gpu_bands.unpack(packed, self.pinned, while_waiting)
        self._thread.checks.append(check)
        if len(packed) == len(cells):
            return decoded
        array, places = self.empty((len(cells), *shape), dtype), dict(zip(packed, decoded, strict=True))
        for row, cell in enumerate(cells):
            array[row] = places[_whole(cell)] if cell else 0  # type: ignore[index]
        return array

    def lend(self, array: DeviceArray) -> tuple[DeviceArray, Callable[[int | None], None]]:
        """A view for the user, and a function to tell which streams it is handed to.

        Its memory is used again only after all that was queued on those streams when its last view went.
        """
        streams: dict[int, object] = {_DEFAULT_STREAM: None}

        def note(stream: int | None) -> None:
            if stream and stream > 0:
                streams[stream] = self._cuda.get_current_stream(self.index)  # if it is CuPy's, this keeps it alive

        if not array.size:
            return array, note
        lease = functools.partial(note)
        weakref.finalize(lease, self._give_back, array, streams, self._returned).atexit = False
        memory = self._cuda.UnownedMemory(array.data.ptr, array.nbytes, lease, self.index)
        return self.arrays.ndarray(array.shape, array.dtype, self._cuda.MemoryPointer(memory, 0)), note

    def release(self) -> None:
        """Start with empty pools. The old ones' blocks go back to the driver, each as soon as nobody holds it."""
        self._small, self._work, self._results = (self._cuda.MemoryPool() for _ in range(3))
        self._returned.clear()
        self._returned = deque()
        self._pinned = self._cuda.PinnedMemoryPool()
        with self._cuda.Device(self.index):
            self._work.set_limit(self._work_room)

    def _give_back(self, array: DeviceArray, streams: Mapping[int, object], returned: _Returned) -> None:
        if returned is self._returned:  # or else the driver gets it, and waits for every stream itself
            with self._cuda.Device(self.index):
                events = [self._cuda.Event(block=True, disable_timing=True) for _ in streams]
                for event, stream in zip(events, streams, strict=True):
                    self._cuda.runtime.eventRecord(event.ptr, stream)
            returned.append((events, array))

    def _take_back(self) -> None:
        with contextlib.suppress(IndexError):
            while True:
                events, _array = self._returned.popleft()
                for event in events:
                    event.synchronize()

    def _result(self, size: int) -> Any:
        # Pools keep blocks by stream. A result is idle by the time it is freed, so any lane may have its block.
        with self._cuda.Stream.null:
            return self._results.malloc(size)

    def _allocating(self, large: Callable[[int], Any]) -> Any:
        return self._cuda.using_allocator(lambda size: self._small.malloc(size) if size < _SMALL_BYTES else large(size))

    def _out_of_memory(self) -> BackendError:
        return BackendError(
            f"The work does not fit in the GPU's free memory, or in the {self._cap / 1e9:g} GB that 'gpu_memory' "
            "allows. Lower 'batch_size' or the size of the frames, hold fewer batches, or change 'gpu_memory'."
        )


def _whole(cell: Cell) -> Cell:
    return cell.whole if isinstance(cell, SparingCell) else cell


def lane_of(device: Device) -> contextlib.AbstractContextManager[None]:
    return device.lane() if isinstance(device, GPULanes) else contextlib.nullcontext()
