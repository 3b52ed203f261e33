"""The threads of one run. Workers decode, compute and encode single captures; a few drivers hand them batches."""

import itertools
from collections import deque
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from typing import Self, TypeVar

import numpy as np

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError
from gtpipe.perception.model.captures import ParallelMap
from gtpipe.sentis.cpu.threads import available_cores

_Item = TypeVar("_Item")
_Read = TypeVar("_Read")
_Result = TypeVar("_Result")

MAX_WORKERS = 1024
# Beyond this, the default would add memory but no speed: the Python between the kernels runs on one core.
_MOST_BY_DEFAULT = 32
_READS_AHEAD = 2


def whole_number(name: str, value: object, least: int, most: int = 2**63 - 1) -> int:
    number: int = coerce(name, value, int)
    if not least <= number <= most:
        bound = f"at least {least}" if number < least else f"at most {most}"
        raise ArgumentError(f"'{name}' must be {bound}, not {number}.")
    return number


def worker_count(workers: int | None) -> int:
    if workers is None:
        return min(available_cores(), _MOST_BY_DEFAULT)
    return whole_number("workers", workers, 1, MAX_WORKERS)


class SerialMap:
    """A ParallelMap in the thread that calls it."""

    threads = 1

    def __call__(self, function: Callable[[_Item], _Result], items: Iterable[_Item], /) -> list[_Result]:
        return list(map(function, items))


class _ThreadMap:
    def __init__(self, executor: ThreadPoolExecutor, threads: int) -> None:
        self._executor, self.threads = executor, threads

    def __call__(self, function: Callable[[_Item], _Result], items: Iterable[_Item], /) -> list[_Result]:
        futures = [self._executor.submit(function, item) for item in items]
        for future in reversed(futures):  # the last ends last, so this thread wakes about once
            future.exception()
        return [future.result() for future in futures]


class Workers:
    """Leaving the `with` block cancels what has not started, and waits for the rest."""

    def __init__(self, count: int, drivers: int) -> None:
        self._depth = drivers
        # Once it has freed a block this large, glibc keeps frame-sized blocks and no longer maps each one afresh.
        np.empty(31 << 20, np.uint8)
        self._workers = ThreadPoolExecutor(count, "gtpipe-worker")
        self._drivers = ThreadPoolExecutor(drivers, "gtpipe-driver")
        self._readers = ThreadPoolExecutor(_READS_AHEAD, "gtpipe-reader")
        self.map: ParallelMap = _ThreadMap(self._workers, count)

    def ahead(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Generator[_Result, None, None]:
        """On the drivers, in order, with no more results waiting or under way than there are drivers."""
        submitted = (self._drivers.submit(function, item) for item in items)
        futures = deque(itertools.islice(submitted, self._depth))
        while futures:
            yield futures.popleft().result()
            futures.extend(itertools.islice(submitted, 1))

    def read_ahead(
        self,
        read: Callable[[Sequence[_Item]], Sequence[_Read]],
        function: Callable[[_Read], _Result],
        bundles: Iterable[Sequence[_Item]],
    ) -> Generator[_Result, None, None]:
        """`ahead` for all that `read` makes of each bundle, which is done earlier still. That must be small."""

        def reads() -> Iterator[tuple[Future[Sequence[_Read]], int]]:
            pending: deque[Iterable[tuple[Future[Sequence[_Read]], int]]] = deque()
            for bundle in bundles:
                pending.append(itertools.product([self._readers.submit(read, bundle)], range(len(bundle))))
                if len(pending) > _READS_AHEAD:
                    yield from pending.popleft()
            while pending:
                yield from pending.popleft()

        return self.ahead(lambda place: function(place[0].result()[place[1]]), reads())

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        # Workers first: a driver that then asks them for more gets an error, and ends.
        self._workers.shutdown(cancel_futures=True)
        self._readers.shutdown(cancel_futures=True)
        self._drivers.shutdown(cancel_futures=True)
