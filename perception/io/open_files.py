"""Keeping files open within the process's limit, though a merge reads thousands and a wide dataset writes as many."""

import io
import os
import weakref
from collections import deque
from pathlib import Path
from typing import IO, Any

# Shares of the limit. Files stay open for good up to the first, and for as long as they are in use up to the second.
_FOR_GOOD, _WHILE_IN_USE = 1 / 3, 1 / 2
_HIGHEST_LIMIT = 12_288
# Beyond the first, only the files that were opened last stay open.
_RECENT = 32

_all_open = weakref.WeakSet[object]()
_recent = deque[tuple[weakref.ref["ReadFiles"], str]]()


class Descriptor:
    """An open file. It closes when its last reader lets go, so that no read is cut short."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False  # other threads may read until the very end
        self.size = os.fstat(self.number).st_size
        _all_open.add(self)


class ReadFiles:
    """The files that one storage has open for reading. They close with it."""

    def __init__(self) -> None:
        self._open: dict[str, Descriptor] = {}

    def get(self, path: str) -> Descriptor:
        """Return a file for one read."""
        if descriptor := self._open.get(path):
            return descriptor
        descriptor = self._open[path] = Descriptor(path)
        if not _is_below(_FOR_GOOD):
            _recent.append((weakref.ref(self), path))
            if len(_recent) > _RECENT:
                owner, oldest = _recent.popleft()
                if files := owner():
                    files._open.pop(oldest, None)
        return descriptor

    def lend(self, path: str) -> Descriptor | None:
        """Return a file to a caller that holds many at once, or None if too many are open."""
        return self._open.get(path) or (self.get(path) if _is_below(_WHILE_IN_USE) else None)


def create(path: Path) -> IO[bytes]:
    """Open a new file for writing. If too many are open, the stream opens it only for each write."""
    stream = path.open("xb")
    if _is_below(_WHILE_IN_USE):
        _all_open.add(stream)
        return stream
    stream.close()
    return io.BufferedWriter(_Reopened(path))


def sync(stream: IO[bytes], path: Path) -> None:
    """Have the disk store a flushed stream that `create` opened."""
    if stream in _all_open:
        os.fsync(stream.fileno())
    else:
        with path.open("r+b") as file:
            os.fsync(file.fileno())


class _Reopened(io.RawIOBase):
    """Appends to a file that is closed between the writes."""

    def __init__(self, path: Path) -> None:
        self._path = path

    def writable(self) -> bool:
        return True

    def write(self, content: Any) -> int:
        with self._path.open("r+b") as file:
            file.seek(0, os.SEEK_END)
            return file.write(content)


def _is_below(share: float) -> bool:
    """Whether the files that are open here take less than this share of those that the process may have."""
    limit = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return len(_all_open) < share * (min(limit, _HIGHEST_LIMIT) if limit > 0 else _HIGHEST_LIMIT)
