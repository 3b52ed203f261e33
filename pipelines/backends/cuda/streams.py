"""The GPU's streams as one run uses them. Each lane uploads on its own, and all compute on one that they share.

So a lane can queue its work behind another's, in the same memory, and the GPU need not wait for Python between them.
"""

import contextlib
import functools
import queue
import threading
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gtpipe.errors import ArgumentError
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.backends.cuda.memory import GPUMemory
from gtpipe.pipelines.backends.cuda.pinned import pin
from gtpipe.sentis.device import DeviceArray
from gtpipe.sentis.gpu.backend import GPUDevice

# Groups differ a little in their stored size, and pinning memory anew takes longer than decoding a group.
LANDING_SLACK = 1.0625


@dataclass
class _Lane:
    stream: Any
    landing: tuple[Array, DeviceArray] | None = None
    """Pinned bytes, and as many on the device."""
    in_use: list[tuple[Array, DeviceArray]] = field(default_factory=list)
    """Both ends of the copies that may still be under way. If one were freed, another lane could get its memory."""


class GPULanes(GPUDevice):
    def __init__(self, index: int | None, cap: int) -> None:
        super().__init__()
        self._cuda = cuda = self.arrays.cuda
        if index is not None and index >= (count := cuda.runtime.getDeviceCount()):
            raise ArgumentError(f"'device' is {index}, but the GPUs here are numbered 0 to {count - 1}.")
        self.index: int = cuda.runtime.getDevice() if index is None else index
        self.memory = GPUMemory(self.arrays, self.index, cap)
        self._empty_pinned_pools()
        self._thread = threading.local()
        self._computing, self._room = self._new_stream(), threading.Lock()
        # Lanes take turns at their Python. Run together, they would pass the GIL about at every NumPy, Arrow and CUDA
        # call, and each passing takes longer than most of those calls.
        self._turn = threading.RLock()
        self.lane_count = 0
        self.open_lanes(1)

    def open_lanes(self, count: int) -> None:
        """While no work is under way."""
        if count == self.lane_count:
            return
        self.lane_count, self._lanes = count, [_Lane(self._new_stream()) for _ in range(count)]
        self._landing_size = 0
        self._idle: queue.LifoQueue[_Lane] = queue.LifoQueue()
        for lane in self._lanes:
            self._idle.put(lane)

    @contextlib.contextmanager
    def lane(self) -> Iterator[None]:
        if getattr(self._thread, "lane", None):
            yield
            return
        lane = self._thread.lane = self._idle.get()
        try:
            self.memory.take_back()
            self._turn.acquire()
            with self._cuda.Device(self.index), lane.stream, self.memory.for_results():
                try:
                    yield
                finally:
                    self.synchronize()
        except MemoryError as error:
            raise self.memory.exhausted() from error
        finally:
            self._end_turn()
            self._thread.lane = None
            self._idle.put(lane)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Give other lanes the turn, for work that needs neither the device nor much of the GIL."""
        self._end_turn()
        try:
            yield
        finally:
            self._turn.acquire()

    def _end_turn(self) -> None:
        with contextlib.suppress(RuntimeError):  # Ctrl-C may have ended the wait for it
            self._turn.release()

    def synchronize(self) -> None:
        if not self._cuda.get_current_stream().done:
            with self.waiting():
                super().synchronize()
        self._thread.lane.in_use.clear()

    def empty(self, shape: Sequence[int], dtype: np.dtype[Any]) -> DeviceArray:
        return self.arrays.empty(shape, dtype)

    def pinned(self, size: int) -> Array:
        """Many bytes, which outlast the lane."""
        with self.waiting():
            return np.frombuffer(self._pinned_large.malloc(max(size, 1)), np.uint8, size)

    def upload(self, array: Array) -> DeviceArray:
        """For any lane. It keeps the turn, since the caller may hold a lock that another lane would wait for."""
        uploaded = self.supply(array, array.dtype)
        super().synchronize()
        return uploaded

    def supply(self, array: Array, dtype: np.dtype[Any]) -> DeviceArray:
        staged, uploaded = self.staging(array.shape, dtype), self.empty(array.shape, dtype)
        staged[...] = array
        uploaded.set(staged)
        self._thread.lane.in_use.append((staged, uploaded))
        return uploaded

    def work_room(self, sent: float = 0) -> int:
        """What is left for work, if each lane may upload that many bytes at a time."""
        return int(self.memory.room - self.lane_count * max(self._landing_size, sent * LANDING_SLACK))

    def landing(self, size: int) -> tuple[Array, DeviceArray]:
        """That many pinned bytes, and as many on the device. They are this lane's until it asks again."""
        lane = self._thread.lane
        if size > self._landing_size:
            if self.work_room(size) < 0:
                raise MemoryError
            self._landing_size = int(size * LANDING_SLACK)
            self._make_room()
        landing = lane.landing  # another loop over the same batches may `release` the lane's at any time
        if landing is None or len(landing[0]) < size:
            lane.landing = landing = None
            capacity = max(self._landing_size, 1)
            with self.waiting():
                # Not from the pool, which would round it up to a power of two.
                host = pin(self._cuda, capacity)
                lane.landing = landing = np.frombuffer(host, np.uint8, capacity), self.memory.unpooled(capacity)
        return landing[0][:size], landing[1][:size]

    @contextlib.contextmanager
    def computing(self, wanted: float) -> Iterator[int]:
        """Queue work after all that this lane has queued, and before all that it will. Gives the bytes it may use."""
        own = self._cuda.get_current_stream()
        with self._holding_room(), self._computing, self.memory.for_work():
            self._computing.wait_event(own.record())
            try:
                yield self.memory.reserve_work(wanted, self.work_room())
            finally:
                own.wait_event(self._computing.record())

    def release(self) -> None:
        self.memory.release()
        self._empty_pinned_pools()
        for lane in self._lanes:
            lane.landing = None

    def _make_room(self) -> None:
        with self._holding_room():
            if self.memory.work.total_bytes() > self.work_room():
                self.memory.work.free_all_blocks(self._computing)

    @contextlib.contextmanager
    def _holding_room(self) -> Iterator[None]:
        if not self._room.acquire(blocking=False):
            with self.waiting():
                self._room.acquire()
        try:
            yield
        finally:
            self._room.release()

    def _empty_pinned_pools(self) -> None:
        """There are two, since a pool is locked while it pins, and small copies should not wait for large ones."""
        allocator = functools.partial(pin, self._cuda)
        self._pinned, self._pinned_large = (self._cuda.PinnedMemoryPool(allocator) for _ in range(2))

    def _new_stream(self) -> Any:
        with self._cuda.Device(self.index):
            return self._cuda.Stream(non_blocking=True)
