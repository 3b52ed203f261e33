"""Many requests at once. Each spends nearly all of its time waiting, so there are far more threads than cores."""

import bisect
import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from gtpipe.perception.io.buckets.bucket import Bucket

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_AT_ONCE = min(max(16 * (os.cpu_count() or 1), 64), 256)
_TASKS_AT_ONCE = 32
# Two spans share a request if fewer bytes than this lie between them, unless that makes it too long.
_GAP = 64 << 10
_MERGED_BYTES = 4 << 20
_AHEAD_BYTES = 64 << 20


def start(request: Callable[..., _Result], *arguments: object) -> Future[_Result]:
    """For a function that waits on nothing but the network."""
    return _pool(os.getpid()).submit(request, *arguments)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_AT_ONCE, "gtpipe-request")


def concurrently(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """`map`, with a bounded number of items under way."""
    pool = ThreadPoolExecutor(_TASKS_AT_ONCE, "gtpipe-waiter")
    try:
        submitted = (pool.submit(function, item) for item in items)
        futures = deque(itertools.islice(submitted, 2 * _TASKS_AT_ONCE))
        while futures:
            yield futures.popleft().result()
            futures.extend(itertools.islice(submitted, 1))
    finally:
        pool.shutdown(cancel_futures=True)


class Span(NamedTuple):
    key: str
    start: int
    end: int


@dataclass
class _Request:
    key: str
    start: int
    end: int
    turn: int
    unread: int
    answer: Future[tuple[memoryview, int]] | None = None


class ReadAhead:
    """Spans that are likely to be read together, and in about this order. Each is held until it has been read.

    They are fetched when the first is wanted; or at once, if the last spans of the same `sort` were wanted.
    `habits` remembers that.
    """

    def __init__(self, bucket: Bucket, spans: Iterable[Span], habits: dict[Hashable, bool], sort: Hashable) -> None:
        self._bucket, self._spans, self._habits, self._sort = bucket, spans, habits, sort
        self._process, self._lock = os.getpid(), threading.Lock()
        self._by_place: Sequence[_Request] = ()
        self._waiting: deque[_Request] | None = None
        self._held, self._was_wanted = 0, False
        if habits.get(sort):
            self._advance()

    def get(self, span: Span) -> tuple[memoryview, int]:
        """As `Bucket.get`, for any span."""
        if self._process == os.getpid() and span.start < span.end:
            with self._lock:
                self._was_wanted = self._habits[self._sort] = True
                request, answer = self._take(span)
            if request and answer:
                content, size = answer.result()
                return content[span.start - request.start : span.end - request.start], size
        return self._bucket.get(span.key, (span.start, span.end))

    def __del__(self) -> None:
        if not self._was_wanted:
            self._habits[self._sort] = False
        for request in self._by_place if self._process == os.getpid() else ():
            if request.answer:
                request.answer.cancel()

    def _take(self, span: Span) -> tuple[_Request | None, Future[tuple[memoryview, int]] | None]:
        self._advance()
        at = bisect.bisect_right(self._by_place, span[:2], key=lambda each: (each.key, each.start)) - 1
        if at < 0 or (request := self._by_place[at]).key != span.key or span.end > request.end or not request.unread:
            return None, None
        answer = request.answer or self._start(request)
        request.unread -= 1
        if not request.unread:
            request.answer, self._held = None, self._held - (request.end - request.start)
            self._advance()
        return request, answer

    def _advance(self) -> None:
        if self._waiting is None:
            self._by_place = _merged(self._spans)
            self._waiting = deque(sorted(self._by_place, key=lambda each: each.turn))
        while self._waiting and self._held < _AHEAD_BYTES:
            if (request := self._waiting.popleft()).unread and not request.answer:
                self._start(request)

    def _start(self, request: _Request) -> Future[tuple[memoryview, int]]:
        self._held += request.end - request.start
        request.answer = start(self._bucket.get, request.key, (request.start, request.end))
        return request.answer


def _merged(spans: Iterable[Span]) -> list[_Request]:
    requests: list[_Request] = []
    for (key, begin, end), turn in sorted(zip(spans, itertools.count())):
        last = requests[-1] if requests else None
        if (
            last
            and last.key == key
            and (begin < last.end or (begin - last.end < _GAP and end - last.start <= _MERGED_BYTES))
        ):
            last.end, last.turn, last.unread = max(last.end, end), min(last.turn, turn), last.unread + 1
        elif begin < end:
            requests.append(_Request(key, begin, end, turn, 1))
    return requests
