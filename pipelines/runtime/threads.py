"""The threads that a runner works on, and how captures are divided among them."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

from gtpipe.perception.model.captures import ParallelMap

_Item = TypeVar("_Item")
_Read = TypeVar("_Read")
_Result = TypeVar("_Result")

_READS_AHEAD = 2

# Captures smaller than this share a task, so that handing out tasks costs little beside doing them.
_TASK_BYTES = 1 << 20
# A task's pixels push its Python out of the cache, and threads wait for the GIL. That costs more than outgrowing the
# cache does, so tasks grow to this size while each thread still gets two.
_LARGE_TASK_BYTES = 40 << 20
# More threads than this need large tasks most, and find enough in the other groups that are under way.
_MOST_THREADS = 16


def task_slices(count: int, bytes_each: int, threads: int = _MOST_THREADS) -> list[slice]:
    """Cut `count` captures into tasks for that many workers."""
    size, fewest = max(bytes_each, 1), 2 * min(threads, _MOST_THREADS)
    step = max(1, _TASK_BYTES // size, min(count // fewest, _LARGE_TASK_BYTES // size))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]


class ThreadPool:
    """Workers, which decode, compute and encode captures, and a few drivers, which each hand them a group.

    Leaving the `with` block cancels what has not started, and waits for the rest.
    """

    def __init__(self, workers: int, drivers: int) -> None:
        self._driver_count = drivers
        self._workers = ThreadPoolExecutor(workers, "gtpipe-worker")
        self._drivers = ThreadPoolExecutor(drivers, "gtpipe-driver")
        self._readers = ThreadPoolExecutor(_READS_AHEAD, "gtpipe-reader")
        self.map = ParallelMap(self._workers, workers)

    def ahead(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Generator[_Result, None, None]:
        """Map on the drivers, in order, with no more results waiting or under way than there are drivers."""
        submitted = (self._drivers.submit(function, item) for item in items)
        futures = deque(itertools.islice(submitted, self._driver_count))
        while futures:
            yield futures.popleft().result()
            futures.extend(itertools.islice(submitted, 1))

    def read_ahead(
        self,
        read: Callable[[Sequence[_Item]], Sequence[_Read]],
        function: Callable[[_Read], _Result],
        bundles: Iterable[Sequence[_Item]],
    ) -> Generator[_Result, None, None]:
        """Do `ahead` for each item that `read` gives for a bundle. Reads run earlier still, so they must be small."""

        def reads() -> Iterator[tuple[Future[Sequence[_Read]], int]]:
            pending: deque[list[tuple[Future[Sequence[_Read]], int]]] = deque()
            for bundle in bundles:
                future = self._readers.submit(read, bundle)
                pending.append([(future, at) for at in range(len(bundle))])
                if len(pending) > _READS_AHEAD:
                    yield from pending.popleft()
            while pending:
                yield from pending.popleft()

        def apply(place: tuple[Future[Sequence[_Read]], int]) -> _Result:
            future, at = place
            return function(future.result()[at])

        return self.ahead(apply, reads())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # Workers first: a driver that then asks them for more gets an error, and ends.
        self._workers.shutdown(cancel_futures=True)
        self._readers.shutdown(cancel_futures=True)
        self._drivers.shutdown(cancel_futures=True)
