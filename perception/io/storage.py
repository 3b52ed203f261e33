"""`Storage`: the one interface through which gtpipe lists, reads and writes files, on a disk or in a bucket."""

import contextlib
import errno
from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Hashable, Iterable, Iterator, Sequence
from enum import Enum, auto
from pathlib import Path
from typing import IO, NamedTuple, Protocol, TypeVar

import pyarrow as pa
import xxhash

from gtpipe.errors import DataError, GtpipeError, StorageError
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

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
    """It changes whenever the file is written."""


class EntryType(Enum):
    """What a name in a folder stands for, without following links."""

    FILE = auto()
    FOLDER = auto()
    OTHER = auto()


class Lock(Protocol):
    """A lock that this process holds, and that the system releases if the process dies."""

    path: Path

    def release(self) -> None: ...


class NewFile(ABC):
    """A file that is being written front to back."""

    def __init__(self, name: str) -> None:
        self.name, self.size, self._hash = name, 0, xxhash.xxh3_64()

    def write(self, content: bytes | pa.Buffer) -> None:
        """Append these bytes."""
        self.size += self._append(content)
        self._hash.update(content)

    def finish(self) -> StoredFile:
        """Complete the file."""
        self._finish()
        return StoredFile(self.name, self.size, self._hash.intdigest())

    @abstractmethod
    def close(self) -> None:
        """Let go of the file, finished or not."""

    @abstractmethod
    def _append(self, content: bytes | pa.Buffer) -> int: ...

    @abstractmethod
    def _finish(self) -> None: ...


class Storage(ABC):
    """A folder on a disk or in a bucket. `locations.storage_at` makes one.

    Names are relative to the folder and use `/`. A Storage is safe across threads, forks and pickling.
    """

    root: Location
    is_local: bool
    """Whether reading is quick, and needs no request."""

    # For readers, which ask about each file of a source. A bucket answers from the listings that it remembers.

    @abstractmethod
    def stat(self, name: str = "") -> Stat | None:
        """Describe a file, by default the root itself. None if there is no such file."""

    @abstractmethod
    def is_folder(self) -> bool:
        """Whether the root is a folder."""

    @abstractmethod
    def entries(self) -> Iterable[tuple[str, EntryType]]:
        """List what lies directly in the root."""

    # Writers decide by the following, so a bucket asks each time.

    @abstractmethod
    def list(self, folder: str = "", *, deep: bool = True) -> Iterator[str]:
        """List the files in `folder`, which is empty or ends in `/`. Links are not followed."""

    @abstractmethod
    def has(self, name: str) -> bool:
        """Whether something has this name."""

    @abstractmethod
    def is_occupied(self) -> bool:
        """Whether something that is no folder has the root's name."""

    @abstractmethod
    def stats(self, names: Collection[str]) -> dict[str, Stat]:
        """Describe those of the files that exist."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """Read all of a small file."""

    @abstractmethod
    def read_into(self, file: StoredFile, offset: int, out: Array) -> None:
        """Fill the bytes of `out` from that place in the file."""

    @abstractmethod
    def view(self, file: StoredFile, offset: int, length: int) -> Array:
        """Return a range of the file's bytes, which may be read-only. On a disk they are mapped, not copied."""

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

    # What only one kind of storage can do, or can do faster.

    def lock(self, name: str) -> Lock | None:
        """Lock a file of this name, or return None if there are no locks. Raises BlockingIOError if it is held."""
        return None

    def prune(self) -> None:
        """Remove the empty folders inside."""
        return None

    def native_path(self, file: StoredFile) -> bytes:
        """The path by which compiled code can open the file. It is empty if there is none."""
        return b""

    def first_names(self) -> Collection[str]:
        """The files at any depth that sort first, where those cost less than a listing of the root. Else none."""
        return ()

    def each(self, function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
        """`map`, for a function that waits for this storage. A bucket runs many calls at once."""
        return map(function, items)

    def expecting(self, files: Sequence[StoredFile], offsets: Array, lengths: Array) -> "Storage":
        """Return a Storage that fetches these ranges together. Each argument has an entry for each range."""
        return self

    def expect(self, paths: Iterable[Location], group: Hashable) -> None:
        """Have these whole files fetched together. `group` names the column that they belong to."""
        return None

    def copy(self, file: StoredFile, new_name: str) -> None:
        """Copy a file."""
        self.write(new_name, self._blocks(file))

    # The same everywhere.

    def write(self, name: str, parts: Iterable[bytes]) -> StoredFile:
        """Write a whole file under a name that nothing else uses."""
        with contextlib.closing(self.create(name)) as file:
            for part in parts:
                file.write(part)
            return file.finish()

    def verify(self, file: StoredFile) -> None:
        """Raise DataError unless every byte of the file is as it was written."""
        digest = xxhash.xxh3_64()
        for block in self._blocks(file):
            digest.update(block)
        if digest.intdigest() != file.checksum:
            raise self.damaged(file.name, "it does not match its checksum")

    def is_intact(self, file: StoredFile) -> bool:
        """Whether the file is there, and every byte of it is as it was written."""
        try:
            self.verify(file)
        except DataError:
            return False
        return True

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

    @contextlib.contextmanager
    def _reading(self, name: str) -> Iterator[None]:
        try:
            yield
        except GtpipeError:
            raise
        except OSError as error:
            raise self._read_error(name, error) from error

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
    return StorageError(
        f"Cannot write {path}: {error.strerror or error}. Check the free space and the permissions there."
    )


@contextlib.contextmanager
def writing(path: object) -> Iterator[None]:
    """Turn the system's refusals inside the block into a StorageError that names `path`."""
    try:
        yield
    except GtpipeError:
        raise
    except OSError as error:
        raise unwritable(path, error) from error
