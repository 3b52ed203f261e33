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
# Room for what an estimate leaves out, and for gaps between blocks.
_SLACK = 1.25
# Measured: nvCOMP's scratch is about this many times what it decodes.
_SCRATCH = 3.2
# Smaller arrays have a pool of their own, or they would split the large blocks.
_SMALL_BYTES = 1 << 20
# DLPack's number for the default stream.
_DEFAULT_STREAM = 1


class GPULanes(GPUDevice):
    """All work happens in `lane`. Results are not limited, since users may hold them; `share_out` plans for them."""

    def __init__(self, index: int | None, cap: int) -> None:
        super().__init__()
        self._cuda = cuda = self.arrays.cuda
        if index is not None and index >= (count := cuda.runtime.getDeviceCount()):
            raise ArgumentError(f"'device' is {index}, but the GPUs here are numbered 0 to {count - 1}.")
        self.index: int = cuda.runtime.getDevice() if index is None else index
        self._cap = self._shared = self._work_room = self._free_room = cap
        self._small, self._work, self._results = (cuda.MemoryPool() for _ in range(3))
        self._streams: queue.SimpleQueue[Any] = queue.SimpleQueue()
        with cuda.Device(self.index):
            for _ in range(LANES):
                self._streams.put(cuda.Stream(non_blocking=True))
        self._returned: deque[tuple[list[Any], DeviceArray]] = deque()
        self._room, self._thread, self.depth = threading.Condition(), threading.local(), LANES
        # Lanes take turns at their Python. Run together, they would pass the GIL about at every NumPy, Arrow and CUDA
        # call, and each passing takes longer than most of those calls.
        self._turn = threading.Lock()

    def set_aside(self, size: int) -> DeviceArray | None:
        """Bytes that come off the cap for the whole run; None if they would take over half of it."""
        if size > self._cap / 2:
            return None
        self._shared -= size
        return self.empty([size], np.dtype(np.uint8))

    def share_out(self, row_bytes: int, multiple: int = 1, is_exact: bool = False) -> int:
        """Divide the cap between results and work. Returns the rows of a group, and sets how many are under way."""
        rows = min(int(self._shared * _USUAL_RESULTS / (LANES + _GROUPS_HELD) / max(row_bytes, 1)), _MOST_ROWS)
        rows = max(rows // multiple, 1) * multiple
        fitting = int(self._shared * _USUAL_RESULTS / max(rows * row_bytes, 1))
        self.depth = min(max(fitting - _GROUPS_HELD, 1), LANES)
        results = (self.depth + _GROUPS_HELD) * rows * row_bytes
        if is_exact and results > self._shared * _MOST_RESULTS:
            raise self._out_of_memory()
        self._work_room = self._free_room = int(self._shared - min(results, self._shared * _MOST_RESULTS))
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
        return size * _SLACK <= self._work_room

    def in_parts(self, work: Callable[[slice], object], count: int, bytes_each: float, most: int = _MOST_ROWS) -> None:
        """Do `work` on as many rows at a time as this lane's share of the cap holds, and wait for it."""
        parts = max(-(-count // most), math.ceil(count * bytes_each * _SLACK * self.depth / self._work_room))
        step, self._thread.checks = -(-count // parts), []
        with self._holding(min(int(step * bytes_each * _SLACK), self._work_room)), self._allocating(self._work.malloc):
            try:
                for start in range(0, count, step):
                    work(slice(start, min(start + step, count)))
            finally:
                self.synchronize()
        while self._thread.checks:
            self._thread.checks.pop(0)()

    @staticmethod
    def bytes_to_read(sizes: Sequence[int]) -> float:
        """For one capture's tensors: each is kept, and the largest also needs nvCOMP's scratch and its packed bytes."""
        return sum(sizes) + (_SCRATCH + 0.4) * max(sizes, default=0)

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
            with self.waiting():
                return parallel_map(function, items)

        if not (packed := self.unpacks(cells)):
            staged = self.staging((len(cells), *shape), dtype)
            tasks = task_slices(len(cells), math.prod(shape) * dtype.itemsize)
            while_waiting(lambda rows: read_cells(cells[rows], staged[rows]), tasks)
            uploaded = self.upload_soon(staged)
            self.synchronize()
            return uploaded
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
        weakref.finalize(lease, self._give_back, array, streams).atexit = False
        memory = self._cuda.UnownedMemory(array.data.ptr, array.nbytes, lease, self.index)
        return self.arrays.ndarray(array.shape, array.dtype, self._cuda.MemoryPointer(memory, 0)), note

    def release(self) -> None:
        """Give the memory that nobody holds back to the driver."""
        with self._cuda.Device(self.index):
            self._take_back()
            for pool in (self._small, self._work, self._results, self._pinned):
                pool.free_all_blocks()

    def _give_back(self, array: DeviceArray, streams: Mapping[int, object]) -> None:
        with self._cuda.Device(self.index):
            events = [self._cuda.Event(block=True, disable_timing=True) for _ in streams]
            for event, stream in zip(events, streams, strict=True):
                self._cuda.runtime.eventRecord(event.ptr, stream)
        self._returned.append((events, array))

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

    @contextlib.contextmanager
    def _holding(self, size: int) -> Iterator[None]:
        """A capture that needs more than a lane's share waits for the other lanes to make room."""
        with self.waiting(), self._room:
            self._room.wait_for(lambda: self._free_room >= size)
            self._free_room -= size
        try:
            yield
        finally:
            with self._room:
                self._free_room += size
                self._room.notify_all()

    def _out_of_memory(self) -> BackendError:
        return BackendError(
            f"The work does not fit in the GPU's free memory, or in the {self._cap / 1e9:g} GB that 'gpu_memory' "
            "allows. Lower 'batch_size' or the size of the frames, hold fewer batches, or change 'gpu_memory'."
        )


def _whole(cell: Cell) -> Cell:
    return cell.whole if isinstance(cell, SparingCell) else cell


def lane_of(device: Device) -> contextlib.AbstractContextManager[None]:
    return device.lane() if isinstance(device, GPULanes) else contextlib.nullcontext()
