"""A cache of decoded data, bounded in bytes, that threads can share."""

import contextlib
import mmap
import os
import shutil
import tempfile
import threading
import weakref
from collections.abc import Callable, Hashable
from operator import itemgetter
from typing import IO, Any, Protocol, TypeVar

import pyarrow as pa
from cachetools import LRUCache

# Each temporary file is larger than the last, so that there are few: each holds two descriptors.
_GROWTH, _SEGMENT_BYTES = 8, 1 << 30
_ALIGNMENT = 64


class _Sized(Protocol):
    @property
    def nbytes(self) -> int: ...


_Value = TypeVar("_Value", bound=_Sized)


class ByteCache:
    """A least-recently-used cache. It starts empty in another process, whether forked or unpickled.

    A struct array that has to be loaded a second time goes to a temporary file, and is mapped from there.
    Otherwise each row of a large, shuffled dataset would cost the decoding of a whole row group.
    """

    def __init__(self, capacity: int) -> None:
        self._capacity = capacity
        self._reset()

    def __reduce__(self) -> tuple[type["ByteCache"], tuple[int]]:
        return ByteCache, (self._capacity,)

    def __contains__(self, key: Hashable) -> bool:
        return self._process == os.getpid() and (key in self._entries or key in self._spilled)

    def find(self, key: Hashable) -> Any:
        """Return the value under `key`, or None."""
        if self._process != os.getpid():
            self._reset()  # a thread that the fork left behind may hold a lock
        with self._lock:
            return self._entries[key][0] if key in self._entries else self._spilled.get(key)

    def get(self, key: Hashable, load: Callable[[], _Value]) -> _Value:
        """Return the value under `key`, loading it if need be. A thread waits for another that is loading it."""
        value: _Value | None = self.find(key)
        if value is not None:
            return value
        own_lock = threading.Lock()
        with self._lock:
            loading = self._loading.setdefault(key, own_lock)
        with loading:
            value = self.find(key)
            if value is None and loading is own_lock:
                return self.put(key, load())
        # After a failure the others try side by side. In turn, each would add its wait for a bucket that is down.
        return self.put(key, load()) if value is None else value

    def put(self, key: Hashable, value: _Value) -> _Value:
        """Keep the value, even one that is larger than the whole cache, and return it."""
        size = min(value.nbytes, self._capacity)
        with self._lock:
            if isinstance(value, pa.StructArray) and key not in self:
                if key in self._loaded_before:
                    with contextlib.suppress(OSError):  # with no room on the disk, reading is only slower
                        self._spilled[key] = self._spill.mapped(value)
                self._loaded_before.add(key)
            if key not in self:
                self._entries[key] = value, size
        return value

    def spill(self, stream: IO[bytes], size: int) -> pa.Buffer:
        """Copy a stream to a temporary file that many share, and map its first `size` bytes."""
        return self._spill.copy(stream, size)

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._entries: LRUCache[Hashable, tuple[Any, int]] = LRUCache(self._capacity, getsizeof=itemgetter(1))
        self._loading = weakref.WeakValueDictionary[Hashable, threading.Lock]()
        self._loaded_before: set[Hashable] = set()
        self._spilled: dict[Hashable, pa.StructArray] = {}
        self._spill = _Spill()
        self._process = os.getpid()


class _Spill:
    """Temporary files, which the system removes when their last array is gone, however the process ends."""

    def __init__(self) -> None:
        self._content, self._used, self._lock = pa.py_buffer(b""), 0, threading.Lock()

    def mapped(self, array: pa.StructArray) -> pa.StructArray:
        """Write the array out, and return one that is mapped from the file."""
        batch = pa.RecordBatch.from_struct_array(array)
        message = batch.serialize()
        stored = self.copy(pa.BufferReader(message), message.size)
        return pa.ipc.read_record_batch(stored, batch.schema).to_struct_array()

    def copy(self, stream: IO[bytes], size: int) -> pa.Buffer:
        """Write all of a stream out, and return its first `size` bytes, mapped from the file."""
        with self._lock:
            if self._used + size > self._content.size:
                file = tempfile.TemporaryFile(prefix="gtpipe-")  # noqa: SIM115 - closed with this object
                weakref.finalize(self, file.close)
                file.truncate(max(min(_GROWTH * self._content.size, _SEGMENT_BYTES), size))
                self._content = pa.py_buffer(mmap.mmap(file.fileno(), 0, access=mmap.ACCESS_READ))
                self._file, self._used = file, 0
            # Through the file, since writing to a mapping on a full disk kills the process.
            self._file.seek(self._used)
            shutil.copyfileobj(stream, self._file)
            self._file.flush()
            if self._file.tell() < self._used + size:
                raise EOFError("it is cut off")
            stored = self._content.slice(self._used, size)
            self._used += size + -size % _ALIGNMENT
            return stored
