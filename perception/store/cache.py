"""A least-recently-used cache that is bounded in bytes."""

import os
import threading
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


_Value = TypeVar("_Value", bound=_Sized)


class ByteCache:
    """Safe across threads. It starts empty in another process, whether forked or unpickled."""

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._reset()

    def __reduce__(self) -> tuple[type["ByteCache"], tuple[int]]:
        return ByteCache, (self._capacity,)

    def get(self, key: Hashable, load: Callable[[], _Value]) -> _Value:
        """The value under `key`. Loading holds no lock, so two threads may both load it."""
        if self._process != os.getpid():
            self._reset()  # a thread that the fork left behind may hold the lock
        with self._lock:
            if key in self._entries:
                self._entries.move_to_end(key)
                value: _Value = self._entries[key][0]
                return value
        value = load()
        size = value.nbytes
        with self._lock:
            if key not in self._entries:
                self._entries[key] = value, size
                self._size += size
            while self._size > self._capacity and len(self._entries) > 1:
                _, (_, evicted_size) = self._entries.popitem(last=False)
                self._size -= evicted_size
        return value

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._size = 0
        self._process = os.getpid()
