"""The pools of a GPU's memory, and lending their blocks to users."""

import weakref
from collections.abc import Callable, Mapping
from typing import Any

from gtpipe.pipelines.backends.cuda.budget import Budget
from gtpipe.sentis.device import DeviceArray

# Smaller arrays have a pool of their own, or they would split the large blocks.
_SMALL_BYTES = 1 << 20
# DLPack's number for the default stream.
_DEFAULT_STREAM = 1


class _Lease:
    """Lives for as long as the user has a view of one block."""

    def __init__(self, cuda: Any, index: int) -> None:
        self._cuda, self._index = cuda, index
        self.streams: dict[int, object] = {_DEFAULT_STREAM: None}

    def note(self, stream: int | None) -> None:
        """Note a stream that a view is handed to."""
        if stream and stream > 0:
            self.streams[stream] = self._cuda.get_current_stream(self._index)  # if it is CuPy's, this keeps it alive


class GPUMemory:
    """Has one pool for results, and one for the work between an upload and its results."""

    def __init__(self, arrays: Any, index: int) -> None:
        self._arrays, self._cuda, self._index = arrays, arrays.cuda, index
        self._leases = weakref.WeakValueDictionary[int, _Lease]()
        self._small, self._work, self._results = (self._cuda.MemoryPool() for _ in range(3))
        self._returned: dict[tuple[Any, ...], DeviceArray] = {}
        """Arrays that the user has let go of, oldest first, each under the events after which its memory is free."""
        self._planned_for: Budget | None = None
        self._is_released = False
        """Whether nothing was allocated since `release`, so that nothing should be kept."""

    def held(self) -> int:
        """Count the bytes that the pools have taken from the driver."""
        return int(self._small.total_bytes() + self._work.total_bytes() + self._results.total_bytes())

    def plan_for(self, budget: Budget) -> None:
        """Keep the pools for a job like the last. Another job's blocks would only add to those of this one."""
        if budget != self._planned_for:
            self._planned_for = budget
            self.release()

    def allocate_result(self, size: int, budget: Budget) -> Any:
        """Allocate as a CuPy allocator does. Idle blocks of the wrong size are freed if they break the plan."""
        self._is_released = False
        if size < _SMALL_BYTES:
            return self._small.malloc(size)
        pool = self._results
        before = pool.total_bytes()
        # Where results exceed the plan, as with two loaders at once, the idle blocks will be needed again.
        may_trim = pool.used_bytes() + size <= budget.results < before + size
        if may_trim and pool.free_bytes() < size:  # no idle block can serve
            pool.free_all_blocks()
        block = pool.malloc(size)
        if may_trim and pool.total_bytes() > before:
            pool.free_all_blocks()
        return block

    def for_work(self, needed: int, room: int) -> Any:
        """Return a block in which CuPy cuts its arrays from one piece of at least `needed` bytes."""
        small, work, self._is_released = self._small, self._work, False
        if work.total_bytes() < needed:
            work.free_all_blocks()
            work.malloc(max(needed, min(2 * needed, room)))  # groups differ, and each growth stalls the GPU
        return self._cuda.using_allocator(lambda size: (small if size < _SMALL_BYTES else work).malloc(size))

    def lend(self, array: DeviceArray) -> tuple[DeviceArray, Callable[[int | None], None]]:
        """Return a view for the user, and a function that notes each stream that it is handed to.

        When the last view of a block goes, it waits for all that was queued on those streams before it is used again.
        """
        if not array.size:
            return array, lambda stream: None
        block = array.data.mem.ptr
        if (lease := self._leases.get(block)) is None:
            lease = self._leases[block] = _Lease(self._cuda, self._index)
            weakref.finalize(lease, self._give_back, [array], lease.streams).atexit = False
        memory = self._cuda.UnownedMemory(array.data.ptr, array.nbytes, lease, self._index)
        return self._arrays.ndarray(array.shape, array.dtype, self._cuda.MemoryPointer(memory, 0)), lease.note

    def take_back(self, most: int, wait_for: Callable[[Any], None]) -> None:
        """Free what the user's streams are done with, and wait for them while results take more than `most` bytes."""
        while returned := list(self._returned):
            pending = [event for event in returned[0] if not event.done]
            if pending and self._results.used_bytes() <= most:
                return
            # It stays listed meanwhile, or another thread would find nothing to wait for, and allocate more.
            for event in pending:
                wait_for(event)
            self._returned.pop(returned[0], None)

    def release(self) -> None:
        """Give the driver every block that nobody holds, and each that is lent once it comes back."""
        self._is_released = False
        self.take_back(0, lambda event: event.synchronize())
        for pool in self._small, self._work, self._results:
            pool.free_all_blocks()
        self._is_released = True

    def _give_back(self, holder: list[DeviceArray], streams: Mapping[int, object]) -> None:
        """The array comes in a list, so that the finalizer's arguments do not keep it alive."""
        with self._cuda.Device(self._index):
            events = tuple(self._cuda.Event(block=True, disable_timing=True) for _ in streams)
            for event, stream in zip(events, streams, strict=True):
                self._cuda.runtime.eventRecord(event.ptr, stream)
        self._returned[events] = holder.pop()
        if self._is_released:
            self.release()
