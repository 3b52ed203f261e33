"""`Storage`: the folder of a dataset or an export, on a disk or in a bucket.

It has what gtpipe needs for the files that it writes itself. A renderer's files are only read, and by their paths:
see `locations`.
"""

import contextlib
import errno
import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from typing import IO, Any, NamedTuple, Protocol

import numpy as np
import pyarrow as pa
import xxhash

from gtpipe.errors import DataError, GtpipeError, StorageError
from gtpipe.perception.io.held_files import may_be_held
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location

_BLOCK_BYTES = 256 << 10
# Windows answers EINVAL for a name that no file can have.
_NOTHING_THERE = errno.ENOENT, errno.ENOTDIR, errno.ENAMETOOLONG, errno.ELOOP, errno.EINVAL


class StoredFile(NamedTuple):
    """A file as it was written. A manifest records this, so that a reader can tell when the file is damaged."""

    name: str
    size: int
    checksum: int


class Stat(NamedTuple):
    """A file as it is now."""

    size: int
    modified: float
    """In seconds since 1970."""
    version: Hashable
    """With the size, it changes whenever the file is written."""


class OpenFile(Protocol):
    """A file that stays open while this object lives."""

    number: int


class NewFile:
    """A file that is being written front to back. `complete` is called once all of it is in `stream`."""

    def __init__(self, name: str, stream: IO[bytes], place: object, complete: Callable[[], object]) -> None:
        """`place` is where the stream's bytes go, for messages."""
        self.name, self.size, self._hash = name, 0, xxhash.xxh3_64()
        self._stream, self._place, self._complete = stream, place, complete

    def write(self, content: bytes | pa.Buffer) -> None:
        """Append these bytes."""
        with writing(self._place):
            self.size += self._stream.write(content)
        self._hash.update(content)

    def finish(self) -> StoredFile:
        """Complete the file."""
        with writing(self._place):
            self._stream.flush()
            self._complete()
            self._stream.close()
        return StoredFile(self.name, self.size, self._hash.intdigest())

    def close(self) -> None:
        """Let go of the file, finished or not."""
        with contextlib.suppress(OSError):
            self._stream.close()


class Storage(ABC):
    """A folder on a disk or in a bucket. `locations.storage_at` makes one.

    Names are relative to the folder and use `/`. No listing is remembered, since writers decide by them. A Storage is
    safe across threads, forks and pickling.
    """

    root: Location
    is_local: bool
    """Whether reading is quick, and needs no request."""

    @abstractmethod
    def list(self, folder: str = "", *, deep: bool = True) -> Iterator[str]:
        """List the files in `folder`, which is empty or ends in `/`. Links are not followed."""

    @abstractmethod
    def stat(self, name: str) -> Stat | None:
        """Describe a file. None if there is none."""

    @abstractmethod
    def read_into(self, file: StoredFile, offset: int, out: Array) -> None:
        """Fill the bytes of `out` from that place in the file."""

    @abstractmethod
    def open(self, file: StoredFile) -> contextlib.AbstractContextManager[IO[bytes]]:
        """Open a file for reading front to back."""

    @abstractmethod
    def create(self, name: str) -> NewFile:
        """Start a file under a name that nothing else uses."""

    @abstractmethod
    def publish(self, name: str, content: bytes) -> bool:
        """Make a file appear whole, unless the name is taken. Returns whether it did."""

    @abstractmethod
    def replace(self, name: str, content: bytes) -> None:
        """Make a file appear whole, in place of any that has the name, and with its permissions."""

    @abstractmethod
    def delete(self, *names: str, or_raise: bool = False) -> None:
        """Remove files. By default, one that cannot be removed is left as a harmless leftover."""

    # What one kind of storage does faster, or has alone.

    def stats(self, names: Collection[str]) -> dict[str, Stat]:
        """Describe those of the files that exist."""
        return {name: stat for name in names if (stat := self.stat(name))}

    def view(self, file: StoredFile, offset: int, length: int) -> Array:
        """Return a range of the file's bytes, which may be read-only. On a disk they are mapped, not copied."""
        out = np.empty(length, np.uint8)
        self.read_into(file, offset, out)
        return out

    def kept_open(self, file: StoredFile) -> OpenFile | None:
        """Return the file, if it is whole and can be read through a descriptor. Hold the result while reading."""
        return None

    def expecting(self, files: Sequence[StoredFile], offsets: Array, lengths: Array) -> "Storage":
        """Return a Storage that fetches these ranges together. Each argument has an entry for each range."""
        return self

    def copy(self, file: StoredFile, new_name: str) -> None:
        """Copy a file."""
        self.write(new_name, self._blocks(file))

    def prune(self) -> None:
        """Remove the empty folders inside."""
        return None

    # The same everywhere.

    def read(self, name: str) -> bytes:
        """Read all of a small file."""
        with self._reading(name):
            return (self.root / name).read_bytes()

    def write(self, name: str, parts: Iterable[bytes | pa.Buffer]) -> StoredFile:
        """Write a whole file under a name that nothing else uses."""
        with contextlib.closing(self.create(name)) as file:
            for part in parts:
                file.write(part)
            return file.finish()

    def find_damage(self, file: StoredFile) -> DataError | None:
        """Read all of the file. Returns None if it is there, and every byte of it is as it was written."""
        digest = xxhash.xxh3_64()
        try:
            for block in self._blocks(file):
                digest.update(block)
        except DataError as error:
            return error
        is_intact = digest.intdigest() == file.checksum
        return None if is_intact else self.damaged(file.name, "it does not match its checksum")

    def damaged(self, name: str, cause: str) -> DataError:
        """Make the error for a file that is not what was written."""
        return DataError(f"{self.root / name} is damaged: {cause}. Restore it from a copy, or write the dataset again.")

    def _blocks(self, file: StoredFile) -> Iterator[bytes]:
        with self.open(file) as stream:
            while block := stream.read(_BLOCK_BYTES):
                yield block

    def _check_size(self, file: StoredFile, size: int) -> None:
        if size != file.size:
            raise self.damaged(file.name, f"it has {size:,} bytes, but {file.size:,} were written")

    def _reading(self, name: str) -> contextlib.AbstractContextManager[None]:
        return os_errors_as(self._read_error, name)

    def _read_error(self, name: str, error: OSError) -> GtpipeError:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return DataError(
                f"{self.root / name} is missing. If the dataset was replaced while open, open it again; "
                "otherwise restore the file from a copy."
            )
        remedy = "Check its permissions" if isinstance(error, PermissionError) else "Check the drive, and try again"
        return StorageError(f"Cannot read {self.root / name}: {error.strerror or error}. {remedy}.")


def is_absence(error: OSError) -> bool:
    """Whether the error says that nothing is at a path. Any other error leaves that unknown."""
    return error.errno in _NOTHING_THERE


def unreadable(path: object, error: OSError) -> StorageError:
    """Make the error for a file that the system would not read."""
    return StorageError(f"{error.filename or path} cannot be read: {error.strerror or error}.")


def unwritable(path: object, error: OSError) -> StorageError:
    """Make the error for a file that the system would not write."""
    remedy = "Check the free space and the permissions there"
    if may_be_held(error):
        remedy = "Close any program that has it or a file in it open, or check the permissions there"
    return StorageError(f"Cannot write {path}: {error.strerror or error}. {remedy}.")


class os_errors_as(contextlib.AbstractContextManager[None]):
    """Turns the system's refusals inside the block into the error that `make_error` makes for `path`."""

    # As a generator, it would on Python 3.12 tie the callers' frames into a cycle. A job's source would then stay
    # mapped until a garbage collection, and Windows would not let the user replace it.

    def __init__(self, make_error: Callable[[Any, OSError], GtpipeError], path: object) -> None:
        self._make_error, self._path = make_error, path

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        if isinstance(error, OSError) and not isinstance(error, GtpipeError):
            raise self._make_error(self._path, error) from error


writing = functools.partial(os_errors_as, unwritable)
"""Turns the system's refusals inside a block into a StorageError that names the given path."""
