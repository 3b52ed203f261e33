"""Scheduling work on the GPU. Each group uploads on a stream of its own, and all compute on one that they share.

So a group can queue its work behind another's, in the same memory, and the GPU need not wait for Python between them.
"""

import contextlib
import queue
import threading
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.backends.cuda.device import CUDADevice, pin
from gtpipe.pipelines.backends.cuda.memory import GPUMemory
from gtpipe.sentis.device import DeviceArray


@dataclass
class _Stream:
    handle: Any
    buffers: tuple[Array, DeviceArray] | None = None
    """Pinned bytes, and as many on the device."""
    in_use: list[tuple[Array, DeviceArray]] = field(default_factory=list)
    """Both ends of the copies that may still be under way. If one were freed, another stream could get its memory."""


class Streams:
    """Hands each thread a stream, and lets the threads take turns at their Python.

    Run together, they would pass the GIL about at every NumPy, Arrow and CUDA call, which takes longer than the call.
    """

    def __init__(self, device: CUDADevice, memory: GPUMemory) -> None:
        self._device, self._cuda, self._memory = device, device.cuda, memory
        self._thread = threading.local()
        self._compute_stream = self._new_handle()
        self._work_lock, self._turn = threading.Lock(), threading.RLock()
        self._streams: list[_Stream] = []
        self.open(1)

    def open(self, count: int) -> None:
        """Set the number of streams. No work may be under way."""
        if count == len(self._streams):
            return
        self._streams = [_Stream(self._new_handle()) for _ in range(count)]
        self._memory.stream_count, self._memory.buffer_size = count, 0
        self._idle: queue.LifoQueue[_Stream] = queue.LifoQueue()
        for stream in self._streams:
            self._idle.put(stream)

    @contextlib.contextmanager
    def use(self) -> Iterator[None]:
        """Give this thread a stream and the turn, unless it has them. The block ends when the stream's work is done."""
        if getattr(self._thread, "stream", None):
            yield
            return
        stream = self._thread.stream = self._idle.get()
        try:
            self._memory.take_back()
            self._turn.acquire()
            with self._cuda.Device(self._device.index), stream.handle, self._memory.for_results():
                try:
                    yield
                finally:
                    self.synchronize()
        except MemoryError as error:
            raise self._memory.exhausted() from error
        finally:
            self._end_turn()
            self._thread.stream = None
            self._idle.put(stream)

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Give other threads the turn, for work that needs neither the device nor much of the GIL."""
        self._end_turn()
        try:
            yield
        finally:
            self._turn.acquire()

    def synchronize(self) -> None:
        """Wait for the current stream."""
        if not self._cuda.get_current_stream().done:
            with self.waiting():
                self._device.synchronize()
        self._thread.stream.in_use.clear()

    def upload(self, array: Array, dtype: np.dtype[Any]) -> DeviceArray:
        """Queue a copy of the array on this thread's stream."""
        staged, uploaded = self._device.staging(array.shape, dtype), self._device.empty(array.shape, dtype)
        staged[...] = array
        uploaded.set(staged)
        self._thread.stream.in_use.append((staged, uploaded))
        return uploaded

    def buffers(self, size: int) -> tuple[Array, DeviceArray]:
        """Return that many pinned bytes, and as many on the device. They are this stream's until it asks again."""
        stream, memory = self._thread.stream, self._memory
        if size > memory.buffer_size:
            memory.grow_buffers(size)
            with self._holding_work_memory():
                memory.trim_work(self._compute_stream)
        buffers = stream.buffers  # another loop over the same batches may `release` the stream's at any time
        if buffers is None or len(buffers[0]) < size:
            stream.buffers = buffers = None  # so that the old ones are freed first
            capacity = max(memory.buffer_size, 1)
            with self.waiting():
                # Not from the pool, which would round it up to a power of two.
                host = np.frombuffer(pin(self._cuda, capacity), np.uint8, capacity)
                stream.buffers = buffers = host, memory.unpooled(capacity)
        return buffers[0][:size], buffers[1][:size]

    @contextlib.contextmanager
    def computing(self, wanted: float) -> Iterator[int]:
        """Queue work after all that this stream has queued, and before all that it will. Gives the bytes it may use."""
        own = self._cuda.get_current_stream()
        with self._holding_work_memory(), self._compute_stream, self._memory.for_work():
            self._compute_stream.wait_event(own.record())
            try:
                yield self._memory.reserve_work(wanted)
            finally:
                own.wait_event(self._compute_stream.record())

    def in_parts(self, work: Callable[[slice], object], count: int, fits: Callable[[int], bool]) -> None:
        """Do `work` on as many of `count` rows at a time as `fits` allows, and wait for it."""
        start = 0
        while start < count:
            left = count - start
            even_sizes = (ceil_div(left, parts) for parts in range(1, left + 1))
            rows = next(filter(fits, even_sizes), 1)
            try:
                work(slice(start, start + rows))
                start += rows
            except MemoryError:
                if rows == 1:
                    raise
                self._memory.distrust_estimates()
            finally:
                self.synchronize()

    def release(self) -> None:
        """Free the streams' buffers."""
        for stream in self._streams:
            stream.buffers = None

    def _end_turn(self) -> None:
        with contextlib.suppress(RuntimeError):  # Ctrl-C may have ended the wait for it
            self._turn.release()

    @contextlib.contextmanager
    def _holding_work_memory(self) -> Iterator[None]:
        if not self._work_lock.acquire(blocking=False):
            with self.waiting():
                self._work_lock.acquire()
        try:
            yield
        finally:
            self._work_lock.release()

    def _new_handle(self) -> Any:
        with self._cuda.Device(self._device.index):
            return self._cuda.Stream(non_blocking=True)
