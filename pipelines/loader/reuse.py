"""What loaders leave for later ones, so that calling `batches` for each epoch costs no more than keeping a loader.

Open datasets, plans with their kernels, buffers and threads are kept in bounded numbers. All of them are dropped
once no loader has been made or run for `IDLE_SECONDS`.
"""

import contextlib
import functools
import os
import threading
import time
from collections.abc import Callable, Hashable, Iterator
from typing import Any, TypeVar

from cachetools import LRUCache

from gtpipe.errors import GtpipeError
from gtpipe.pipelines.runtime.backend import Backend
from gtpipe.pipelines.runtime.threads import ThreadPool

_Value = TypeVar("_Value")

IDLE_SECONDS = 30.0
# An open dataset holds its decoded labels. Training and validation need one each, and a pool each.
_MOST_SOURCES, _MOST_PLANS, _MOST_SURVEYS, _MOST_POOLS = 4, 16, 8, 2


class Kept:
    """One process's kept things. Safe to use from several threads."""

    def __init__(self) -> None:
        self.sources = LRUCache[Hashable, Any](_MOST_SOURCES)
        self.plans = LRUCache[Hashable, Any](_MOST_PLANS)
        self.surveys = LRUCache[Hashable, Any](_MOST_SURVEYS)
        """What passes over all the labels of a source have found, such as the number of rows of each capture."""
        self.backends = LRUCache[Hashable, Any](1)
        self._pools: list[ThreadPool] = []
        self._used: dict[object, Backend] = {}
        # Reentrant, since the garbage collector may end a pass at any point of any thread.
        self._lock = threading.RLock()
        self._passes, self._last_use, self._is_timed = 0, 0.0, False

    def get(
        self,
        cache: LRUCache[Hashable, Any],
        key: Hashable,
        make: Callable[[], _Value],
        may_keep: Callable[[], bool] = lambda: True,
    ) -> _Value:
        """Return what one of the caches has under `key`, or else make it."""
        with self._lock:
            self._note_use()
            value: _Value | None = cache.get(key)
        if value is None:
            value = make()
            if may_keep():
                with self._lock:
                    cache[key] = value
                    self._note_use()
        return value

    @contextlib.contextmanager
    def threads(self, workers: int, drivers: int, backend: Backend) -> Iterator[ThreadPool]:
        """Lend a pool for one pass on `backend`. If work is still under way at the end, it is stopped."""
        with self._lock:
            self._passes += 1
            self._used[backend.device] = backend
            fitting = [each for each in self._pools if each.size == (workers, drivers)]
            pool = fitting[-1] if fitting else ThreadPool(workers, drivers)
            self._pools = [each for each in self._pools if each is not pool]
        try:
            yield pool
        except GtpipeError:
            with self._lock:
                self.sources.clear()  # the user may replace a damaged file, and the old one is still open
            raise
        finally:
            with self._lock:
                self._passes -= 1
                self._note_use()
                closing = [pool]
                if is_idle := pool.is_idle:
                    self._pools.append(pool)
                    closing, self._pools = self._pools[:-_MOST_POOLS], self._pools[-_MOST_POOLS:]
            for each in closing:
                each.close()
            if not is_idle:
                backend.release()

    def clear(self) -> None:
        """Drop everything. What a loader is using lives on for as long as that loader does."""
        with self._lock:
            for cache in (self.sources, self.plans, self.surveys, self.backends):
                cache.clear()
            pools, self._pools, used, self._used = self._pools, [], self._used, {}
        for pool in pools:
            pool.close()
        for backend in used.values():
            backend.release()

    def _note_use(self) -> None:
        self._last_use = time.monotonic()
        if not self._is_timed:
            self._is_timed = True
            with contextlib.suppress(RuntimeError):  # no thread starts once the main one has ended
                threading.Thread(target=self._clear_when_idle, name="gtpipe-timer", daemon=True).start()

    def _clear_when_idle(self) -> None:
        left = IDLE_SECONDS
        while left > 0:
            time.sleep(left)
            with self._lock:
                left = IDLE_SECONDS if self._passes else self._last_use + IDLE_SECONDS - time.monotonic()
                self._is_timed = left > 0
        self.clear()


def kept() -> Kept:
    """Return this process's kept things. A forked process starts with none, since it lacks its parent's threads."""
    return _kept_by(os.getpid())


@functools.cache
def _kept_by(process: int) -> Kept:
    return Kept()
