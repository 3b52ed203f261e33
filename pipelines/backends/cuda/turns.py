"""Threads that drive a GPU take turns at their Python, and give up the turn while they wait for files or the GPU.

Run together, they would pass the GIL about at every NumPy, Arrow and CUDA call, which takes longer than the call.
Taking turns also lets them all use the same memory for their work.
"""

import contextlib
import threading
from collections.abc import Iterator
from typing import Any

from gtpipe.pipelines.backends.cuda.budget import Budget
from gtpipe.pipelines.backends.cuda.device import CUDADevice


class _Thread(threading.local):
    is_inside = False
    has_queued = False
    """Whether it may have queued work since it last waited for the GPU."""


class Turns:
    """Lets at most `groups` threads have work on the GPU, and one of them run Python."""

    def __init__(self, device: CUDADevice, groups: int, budget: Budget) -> None:
        self._device, self._cuda, self._budget = device, device.cuda, budget
        self._places, self._turn, self._thread = threading.Semaphore(groups), threading.RLock(), _Thread()

    @contextlib.contextmanager
    def take(self) -> Iterator[None]:
        """Give this thread the device and the turn, unless it has them. The block ends when its work is done."""
        thread, device = self._thread, self._device
        if thread.is_inside:
            yield
            return
        with self._places, self._cuda.Device(device.index), device.stream, self._cuda.using_allocator(self._allocate):
            try:
                thread.is_inside = True
                self._turn.acquire()
                yield
            finally:
                thread.is_inside = False
                self._end_turn()
                if thread.has_queued:
                    thread.has_queued = False
                    device.synchronize()

    @contextlib.contextmanager
    def waiting(self) -> Iterator[None]:
        """Give other threads the turn, for work that needs neither the device nor much of the GIL."""
        self._end_turn()
        try:
            yield
        finally:
            self._turn.acquire()

    def wait_for(self, event: Any) -> None:
        with self.waiting():
            event.synchronize()

    def synchronize(self) -> None:
        """Wait for the work that is queued so far."""
        # A blocking event lets the thread sleep; waiting on the stream would spin on a core that reading needs.
        self.wait_for(self._device.stream.record(self._cuda.Event(block=True, disable_timing=True)))
        self._thread.has_queued = False

    def _allocate(self, size: int) -> Any:
        self._thread.has_queued = True  # whoever allocates an array goes on to fill it
        return self._device.memory.allocate_result(size, self._budget)

    def _end_turn(self) -> None:
        with contextlib.suppress(RuntimeError):  # Ctrl-C may have ended the wait for it
            self._turn.release()
