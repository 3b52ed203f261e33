"""The threads that a runner works on, and how captures are divided among them."""

import itertools
import threading
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Self, TypeVar

from gtpipe._integers import ceil_div
from gtpipe.perception.model.captures import ParallelMap, result_of

_Item = TypeVar("_Item")
_Read = TypeVar("_Read")
_Result = TypeVar("_Result")

_READS_AHEAD = 2

# Captures smaller than this share a task, so that handing out tasks costs little beside doing them.
_TASK_BYTES = 1 << 20
# A small task's pixels stay in the cache, which saves a fifth of the time. But each task takes the GIL about ten
# times, and each time a trainer or another worker may have to wait. So tasks grow with the number of threads.
_TASK_BYTES_A_THREAD, _LARGE_TASK_BYTES = 8 << 20, 80 << 20
# More threads than this need large tasks most, and find enough in the other groups that are under way.
_MOST_THREADS = 16


def task_slices(count: int, bytes_each: int, threads: int = _MOST_THREADS) -> list[slice]:
    """Cut `count` captures into tasks for that many workers."""
    size, share = max(bytes_each, 1), ceil_div(count, min(threads, _MOST_THREADS))
    largest = min(threads * _TASK_BYTES_A_THREAD, _LARGE_TASK_BYTES)
    step = max(1, _TASK_BYTES // size, min(share, largest // size))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


@dataclass(frozen=True)
class _SignallingMap(ParallelMap):
    """A map that sets an event when it has queued its tasks."""

    has_queued: threading.Event = field(default_factory=threading.Event)

    def __call__(self, function: Callable[[_Item], _Result], items: Iterable[_Item], /) -> list[_Result]:
        def then_signal() -> Iterator[_Item]:
            yield from items
            self.has_queued.set()

        return super().__call__(function, then_signal())


class ThreadPool:
    """Workers, which decode, compute and encode captures, and a few drivers, which each hand them a group.

    Leaving the `with` block cancels what has not started, and waits for the rest.
    """

    def __init__(self, workers: int, drivers: int) -> None:
        self.size, self._driver_count = (workers, drivers), drivers
        self.is_idle = True
        """Whether the last `ahead` has nothing under way, so that the pool can serve another."""
        self._workers = ThreadPoolExecutor(workers, "gtpipe-worker")
        self._drivers = ThreadPoolExecutor(drivers, "gtpipe-driver")
        self._readers = ThreadPoolExecutor(_READS_AHEAD, "gtpipe-reader")
        self.map = _SignallingMap(self._workers, workers)

    def ahead(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Generator[_Result, None, None]:
        """Map on the drivers, in order, with no more results waiting or under way than there are drivers."""
        submitted = (self._drivers.submit(function, item) for item in items)
        self.is_idle = False
        futures = deque(itertools.islice(submitted, self._driver_count))

        def oldest_result() -> _Result:
            result = result_of(futures.popleft())
            self.is_idle = not futures
            return result

        while futures:
            yield oldest_result()
            self.is_idle = False
            futures.extend(itertools.islice(submitted, 1))
        self.is_idle = True

    def read_ahead(
        self,
        read: Callable[[Sequence[_Item]], Sequence[_Read]],
        function: Callable[[_Read], _Result],
        bundles: Iterable[Sequence[_Item]],
    ) -> Generator[_Result, None, None]:
        """Do `ahead` for each item that `read` gives for a bundle. Reads run earlier still, so they must be small.

        The first item's tasks are queued before any other's. Mixed with those, they would all end at the same time.
        """
        first_has_queued = self.map.has_queued
        first_has_queued.clear()

        def reads() -> Iterator[tuple[Future[Sequence[_Read]], int]]:
            pending: deque[list[tuple[Future[Sequence[_Read]], int]]] = deque()
            for bundle in bundles:
                future = self._readers.submit(read, bundle)
                pending.append([(future, at) for at in range(len(bundle))])
                if len(pending) > _READS_AHEAD:
                    yield from pending.popleft()
            while pending:
                yield from pending.popleft()

        def apply(numbered: tuple[int, tuple[Future[Sequence[_Read]], int]]) -> _Result:
            number, (future, at) = numbered
            if number:
                first_has_queued.wait()
            try:
                return function(future.result()[at])
            finally:
                first_has_queued.set()

        return self.ahead(apply, enumerate(reads()))

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def close(self) -> None:
        """End the threads, as leaving the `with` block does."""
        # Workers first: a driver that then asks them for more gets an error, and ends.
        self._workers.shutdown(cancel_futures=True)
        self._readers.shutdown(cancel_futures=True)
        self._drivers.shutdown(cancel_futures=True)
