"""A least-recently-used cache that is bounded in bytes."""

import contextlib
import mmap
import os
import tempfile
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Hashable
from typing import Any, Protocol, TypeVar

import pyarrow as pa

_SEGMENT_BYTES = 1 << 30


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


_Value = TypeVar("_Value", bound=_Sized)


class ByteCache:
    """Safe across threads. It starts empty in another process, whether forked or unpickled.

    An array that is asked for again after it fell out goes to a temporary file, and is mapped from there.
    Otherwise each row of a large, shuffled dataset would cost the decoding of a whole row group.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._reset()

    def __reduce__(self) -> tuple[type["ByteCache"], tuple[int]]:
        return ByteCache, (self._capacity,)

    def get(self, key: Hashable, load: Callable[[], _Value]) -> _Value:
        """The value under `key`. A thread that asks while another is loading it waits for that."""
        if self._process != os.getpid():
            self._reset()  # a thread that the fork left behind may hold a lock
        with self._lock:
            value: _Value | None = self._found(key)
            if value is not None:
                return value
            loading = self._loading.setdefault(key, own := threading.Lock())
        with loading:
            with self._lock:
                value = self._found(key)
            if value is None and loading is own:
                value = self._keep(key, load())
        # After a failure the others try side by side. In turn, each would add its wait for a bucket that is down.
        return self._keep(key, load()) if value is None else value

    def _found(self, key: Hashable) -> Any:
        if key not in self._entries:
            return self._spilled.get(key)
        self._entries.move_to_end(key)
        return self._entries[key][0]

    def _keep(self, key: Hashable, value: _Value) -> _Value:
        size = value.nbytes
        with self._lock:
            if key in self:
                return value
            if key in self._evicted and isinstance(value, pa.StructArray):
                with contextlib.suppress(OSError):  # with no room on the disk, reading is only slower
                    self._spilled[key] = self._spill.mapped(value)
            if key not in self._spilled:
                self._entries[key] = value, size
                self._size += size
            while self._size > self._capacity and len(self._entries) > 1:
                evicted, (_, evicted_size) = self._entries.popitem(last=False)
                self._evicted.add(evicted)
                self._size -= evicted_size
        return value

    def __contains__(self, key: Hashable) -> bool:
        return self._process == os.getpid() and (key in self._entries or key in self._spilled)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._entries: OrderedDict[Hashable, tuple[Any, int]] = OrderedDict()
        self._loading = weakref.WeakValueDictionary[Hashable, threading.Lock]()
        self._size = 0
        self._process = os.getpid()
        self._evicted: set[Hashable] = set()
        self._spilled: dict[Hashable, Any] = {}
        self._spill = _Spill()


class _Spill:
    """Temporary files, which the system removes when their last array is gone, however the process ends."""

    def __init__(self) -> None:
        self._content, self._used = pa.py_buffer(b""), 0

    def mapped(self, array: pa.StructArray) -> pa.StructArray:
        batch = pa.RecordBatch.from_struct_array(array)
        message = batch.serialize()
        if self._used + message.size > self._content.size:
            file = tempfile.TemporaryFile(prefix="gtpipe-labels-")  # noqa: SIM115 - closed with this object
            weakref.finalize(self, file.close)
            file.truncate(max(_SEGMENT_BYTES, message.size))
            self._content = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
            self._file, self._used = file, 0
        # Through the file, since writing to a mapping on a full disk kills the process.
        self._file.seek(self._used)
        self._file.write(message)
        self._file.flush()
        stored = self._content.slice(self._used, message.size)
        self._used += message.size
        return pa.ipc.read_record_batch(stored, batch.schema).to_struct_array()
