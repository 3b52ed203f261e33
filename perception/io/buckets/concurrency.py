"""Many requests at once. Each spends nearly all of its time waiting, so there are far more threads than cores."""

import functools
import itertools
import os
import threading
from collections import deque
from collections.abc import Callable, Hashable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

from gtpipe.perception.io.buckets.listing import Listings

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_Answer = Future[tuple[memoryview, int]]

_REQUESTS_AT_ONCE = min(max(16 * (os.cpu_count() or 1), 64), 256)
_TASKS_AT_ONCE = 32
# Two spans share a request if fewer bytes than the gap lie between them, unless that makes it too long.
_GAP_BYTES = 64 << 10
_MERGED_BYTES = 4 << 20
_AHEAD_BYTES = 64 << 20


def start(request: Callable[..., _Result], *arguments: object) -> Future[_Result]:
    """Run a function in the background. It must wait on nothing but the network."""
    return _pool(os.getpid()).submit(request, *arguments)


@functools.cache
def _pool(process: int) -> ThreadPoolExecutor:
    return ThreadPoolExecutor(_REQUESTS_AT_ONCE, "gtpipe-request")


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
    """A range of an object's bytes."""

    key: str
    start: int
    end: int


@dataclass
class _Request:
    """One download, which covers one or more neighbouring spans."""

    key: str
    start: int
    end: int
    unread_spans: int = 0
    answer: _Answer | None = None

    def can_take(self, span: Span) -> bool:
        is_near = span.start - self.end < _GAP_BYTES and span.end - self.start <= _MERGED_BYTES
        return span.key == self.key and (span.start < self.end or is_near)


class ReadAhead:
    """Fetches spans that are likely to be read together, and in about this order. Each is held until it is read.

    Fetching starts with the first read, so a column that nobody reads costs nothing. It starts at once if spans of
    the same `group` were read since the last ReadAhead for it was made. Otherwise each batch of a training loop
    would wait for one round trip for each of its columns.
    """

    def __init__(self, listings: Listings, spans: Iterable[Span], group: Hashable) -> None:
        self._bucket, self._in_use, self._spans, self._group = listings.bucket, listings.groups_in_use, spans, group
        self._process, self._lock = os.getpid(), threading.Lock()
        self._requests: dict[Span, _Request] = {}
        self._waiting: deque[_Request] | None = None
        self._held_bytes = 0
        if group in self._in_use:
            self._in_use.discard(group)
            self._advance()

    def get(self, span: Span) -> tuple[memoryview, int]:
        """Do as `Bucket.get`, for any span."""
        if self._process == os.getpid():
            self._in_use.add(self._group)
            with self._lock:
                self._advance()
                request = self._requests.get(span)
                answer = self._take(request) if request and request.unread_spans else None
            if request and answer:
                content, size = answer.result()
                return content[span.start - request.start : span.end - request.start], size
        return self._bucket.get(span.key, (span.start, span.end))

    def _take(self, request: _Request) -> _Answer:
        """Count one of the request's spans as read. After the last, its bytes make room for other requests."""
        answer = request.answer or self._start(request)
        request.unread_spans -= 1
        if not request.unread_spans:
            request.answer = None
            self._held_bytes -= request.end - request.start
            self._advance()
        return answer

    def _advance(self) -> None:
        """Start as many requests as there is room for."""
        if self._waiting is None:
            spans = [span for span in self._spans if span.start < span.end]
            self._requests = _merged(spans)
            self._waiting = deque(self._requests[span] for span in spans)
        while self._waiting and self._held_bytes < _AHEAD_BYTES:
            request = self._waiting.popleft()
            if request.unread_spans and not request.answer:
                self._start(request)

    def _start(self, request: _Request) -> _Answer:
        self._held_bytes += request.end - request.start
        request.answer = start(self._bucket.get, request.key, (request.start, request.end))
        return request.answer


def _merged(spans: Iterable[Span]) -> dict[Span, _Request]:
    """Cover the spans with few requests."""
    requests: dict[Span, _Request] = {}
    request = None
    for span in sorted(spans):
        if request is None or not request.can_take(span):
            request = _Request(*span)
        request.end = max(request.end, span.end)
        request.unread_spans += 1
        requests[span] = request
    return requests
