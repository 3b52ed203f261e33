"""Planning and allocating GPU memory under a cap. Results are not limited, since users may hold them."""

import contextlib
import functools
import weakref
from collections import deque
from collections.abc import Callable, Mapping
from typing import Any

from gtpipe.errors import BackendError
from gtpipe.sentis.device import DeviceArray

# Shares of the cap. The first is for small arrays and the kernels' code.
_SET_ASIDE = 0.04
# What results get if they can be made to fit it, and the most that they may have.
_USUAL_RESULTS, _MOST_RESULTS = 0.51, 0.81
# The most of the room that the streams' upload buffers may take, since they keep it.
_MOST_BUFFERS = 0.4
# Groups differ a little in their stored size, and pinning memory anew takes longer than decoding a group.
_BUFFER_SLACK = 1.0625
# Smaller arrays have a pool of their own, or they would split the large blocks.
_SMALL_BYTES = 1 << 20
# DLPack's number for the default stream.
_DEFAULT_STREAM = 1

_Returned = deque[tuple[list[Any], DeviceArray]]
"""Arrays that the user has let go of, each with the events after which its memory is free."""


class GPUMemory:
    """Divides the cap between results, an upload buffer for each stream, and the work in between."""

    def __init__(self, arrays: Any, index: int, cap: int) -> None:
        self._arrays, self._cuda, self._index, self._cap = arrays, arrays.cuda, index, cap
        self._room = int(cap * (1 - _SET_ASIDE))
        """For what is uploaded, and for the work between that and the results."""
        self.stream_count, self.buffer_size = 1, 0
        self._caution = 1.0
        self._returned: _Returned = deque()
        self.release()

    def rows_fitting(self, row_bytes: int) -> int:
        """Count the results that there usually is room for."""
        return int(self._cap * _USUAL_RESULTS / max(row_bytes, 1))

    def plan_for(self, results: int, is_exact: bool) -> None:
        """Set aside that many bytes for results."""
        if is_exact and results > self._cap * _MOST_RESULTS:
            raise self.exhausted()
        self._room = int(self._cap * (1 - _SET_ASIDE) - min(results, self._cap * _MOST_RESULTS))

    def has_room_for(self, work: float, sent: float = 0) -> bool:
        """Say whether that many bytes of work fit, if each stream uploads `sent` bytes at a time."""
        buffers_fit = self.stream_count * sent * _BUFFER_SLACK <= _MOST_BUFFERS * self._room
        return buffers_fit and work * self._caution <= self._work_room(sent)

    def distrust_estimates(self) -> None:
        """Ask for more room from here on, after work that should have fitted did not."""
        self._caution *= 1.5

    def grow_buffers(self, size: int) -> None:
        """Plan for upload buffers of at least that size."""
        if self._work_room(size) < 0:
            raise MemoryError
        self.buffer_size = int(size * _BUFFER_SLACK)

    def trim_work(self, stream: Any) -> None:
        """Free the work's memory if the buffers no longer leave room for it."""
        if self.work.total_bytes() > self._work_room():
            self.work.free_all_blocks(stream)

    def exhausted(self) -> BackendError:
        return BackendError(
            f"The work does not fit in the GPU's free memory, or in the {self._cap / 1e9:g} GB that 'gpu_memory' "
            "allows. Lower 'batch_size' or the size of the frames, hold fewer batches, or change 'gpu_memory'."
        )

    def for_results(self) -> Any:
        """Return a block in which CuPy allocates from the results' pool."""

        def allocate(size: int) -> Any:
            # Pools keep blocks by stream. A result is idle by the time it is freed, so any stream may have its block.
            with self._cuda.Stream.null:
                return self.results.malloc(size)

        return self._allocating(allocate)

    def for_work(self) -> Any:
        """Return a block in which CuPy allocates from the work's pool."""
        return self._allocating(self.work.malloc)

    def reserve_work(self, wanted: float) -> int:
        """Take one block, from which the pool then cuts all that the work needs. Returns its size."""
        most = max(self._work_room(), 1024)  # a limit of 0 would be none
        size, held = min(int(wanted * 1.1), most - 512), self.work.total_bytes()
        if held > most or held < min(wanted, 0.97 * size):
            self.work.free_all_blocks()
            self.work.set_limit(most)
            self.work.malloc(size)
            return size
        self.work.set_limit(most)
        return int(held)

    def unpooled(self, size: int) -> DeviceArray:
        """Allocate bytes that go back to the driver as soon as nobody holds them."""
        return self._arrays.ndarray(size, "u1", self._cuda.MemoryPointer(self._cuda.Memory(size), 0))

    def lend(self, array: DeviceArray) -> tuple[DeviceArray, Callable[[int | None], None]]:
        """Return a view for the user, and a function that notes each stream that it is handed to.

        When the last view goes, the memory waits for all that was queued on those streams before it is used again.
        """
        streams: dict[int, object] = {_DEFAULT_STREAM: None}

        def note(stream: int | None) -> None:
            if stream and stream > 0:
                streams[stream] = self._cuda.get_current_stream(self._index)  # if it is CuPy's, this keeps it alive

        if not array.size:
            return array, note
        lease = functools.partial(note)
        weakref.finalize(lease, self._give_back, array, streams, self._returned).atexit = False
        memory = self._cuda.UnownedMemory(array.data.ptr, array.nbytes, lease, self._index)
        return self._arrays.ndarray(array.shape, array.dtype, self._cuda.MemoryPointer(memory, 0)), note

    def take_back(self) -> None:
        """Wait until what the user has let go of is free."""
        with contextlib.suppress(IndexError):
            while True:
                events, _array = self._returned.popleft()
                for event in events:
                    event.synchronize()

    def release(self) -> None:
        """Start with empty pools. The old ones' blocks go back to the driver, each as soon as nobody holds it."""
        self.small, self.work, self.results = (self._cuda.MemoryPool() for _ in range(3))
        self._returned.clear()
        self._returned = deque()

    def _work_room(self, sent: float = 0) -> int:
        return int(self._room - self.stream_count * max(self.buffer_size, sent * _BUFFER_SLACK))

    def _give_back(self, array: DeviceArray, streams: Mapping[int, object], returned: _Returned) -> None:
        if returned is self._returned:  # or else the driver gets it, and waits for every stream itself
            with self._cuda.Device(self._index):
                events = [self._cuda.Event(block=True, disable_timing=True) for _ in streams]
                for event, stream in zip(events, streams, strict=True):
                    self._cuda.runtime.eventRecord(event.ptr, stream)
            returned.append((events, array))

    def _allocating(self, large: Callable[[int], Any]) -> Any:
        return self._cuda.using_allocator(lambda size: self.small.malloc(size) if size < _SMALL_BYTES else large(size))
