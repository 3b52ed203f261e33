"""All the store's file access. Names are relative to the dataset and use `/`, like an object store's keys."""

import contextlib
import functools
import os
import secrets
from abc import ABC, abstractmethod
from collections.abc import Collection, Hashable, Iterable, Iterator, Sequence
from pathlib import Path
from typing import IO, NamedTuple

import numpy as np
import pyarrow as pa
import xxhash

from gtpipe.errors import DataError, GtpipeError, StorageError
from gtpipe.perception.io.locations import Location, stat_of
from gtpipe.perception.model.element_type import Array

# Well under macOS's default limit of 256 descriptors, even with a few datasets open.
_KEPT_OPEN = 48
_KEPT_MAPPED = 16
_BLOCK = 256 << 10


class StoredFile(NamedTuple):
    """A finished file, as the manifest knows it."""

    name: str
    size: int
    checksum: int


class FileStat(NamedTuple):
    """A file as it is now."""

    size: int
    modified: float
    version: Hashable
    """It changes whenever the file is written."""


class Files(ABC):
    """A dataset's folder. Safe across threads, forks and pickling."""

    is_local: bool
    root: Location

    @staticmethod
    def at(root: Location) -> "Files":
        from gtpipe.perception.store.bucket_files import BucketFiles

        return LocalFiles(root) if isinstance(root, Path) else BucketFiles(root)

    @abstractmethod
    def path_of(self, file: StoredFile) -> str: ...

    @abstractmethod
    def has(self, name: str) -> bool: ...

    @abstractmethod
    def stats(self, names: Collection[str]) -> dict[str, FileStat]:
        """Of those that exist."""

    @abstractmethod
    def open(self, file: StoredFile) -> contextlib.AbstractContextManager[IO[bytes]]:
        """For reading front to back."""

    @abstractmethod
    def read(self, name: str) -> bytes:
        """All of a small file."""

    @abstractmethod
    def read_into(self, file: StoredFile, offset: int, out: Array) -> None:
        """Fill the bytes of `out` from that place in the file."""

    @abstractmethod
    def map(self, file: StoredFile) -> Array:
        """The file's bytes, read-only, and on a disk not copied."""

    @abstractmethod
    def create(self, name: str) -> "NewFile":
        """Start a file under a name that nothing else uses."""

    @abstractmethod
    def publish(self, name: str, content: bytes) -> bool:
        """Make a file appear whole, unless the name is taken. Says whether it did."""

    @abstractmethod
    def list(self, folder: str = "", *, deep: bool = True) -> Iterator[str]:
        """The names of the files in `folder`, which is empty or ends in `/`. Links are not followed."""

    @abstractmethod
    def delete(self, *names: str) -> None:
        """Remove each file if that can be done. One that stays is a harmless leftover."""

    def expecting(self, files: Sequence[StoredFile], offsets: Array, lengths: Array) -> "Files":
        """These files, for cells that are likely to be read together. Each argument has an entry for each cell."""
        return self

    def write(self, name: str, parts: Iterable[bytes]) -> StoredFile:
        """Make a whole file under a name that nothing else uses."""
        with contextlib.closing(self.create(name)) as file:
            for part in parts:
                file.write(part)
            return file.finish()

    def verify(self, file: StoredFile) -> None:
        """Raise unless every byte of the file is as it was written."""
        digest = xxhash.xxh3_64()
        with self.open(file) as stream:
            while block := stream.read(_BLOCK):
                digest.update(block)
        if digest.intdigest() != file.checksum:
            raise self.damaged(file.name, "it does not match its checksum")

    def is_intact(self, file: StoredFile) -> bool:
        try:
            self.verify(file)
        except DataError:
            return False
        return True

    def damaged(self, name: str, cause: str) -> DataError:
        """The error for a file that is not what was written."""
        return DataError(f"{self.root / name} is damaged: {cause}. Restore it from a copy, or write the dataset again.")

    def _check_size(self, file: StoredFile, size: int) -> None:
        if size != file.size:
            raise self.damaged(file.name, f"it has {size:,} bytes, but {file.size:,} were written")

    def _unreadable(self, name: str, error: OSError) -> GtpipeError:
        if isinstance(error, FileNotFoundError | NotADirectoryError):
            return DataError(
                f"{self.root / name} is missing. If the dataset was replaced while open, open it again; "
                "otherwise restore the file from a copy."
            )
        remedy = "Check its permissions" if isinstance(error, PermissionError) else "Check the drive, and try again"
        return StorageError(f"Cannot read {self.root / name}: {error.strerror or error}. {remedy}.")


class LocalFiles(Files):
    is_local = True
    root: Path

    def __init__(self, root: Path, durable: bool = False) -> None:
        """With `durable`, each new file is on the disk itself before it counts as finished."""
        self.root = root.absolute()
        self._durable = durable
        self._prefix = f"{self.root}{os.sep}"
        self._descriptor = functools.lru_cache(_KEPT_OPEN)(_Descriptor)
        self._mapping = functools.lru_cache(_KEPT_MAPPED)(_map)

    def __reduce__(self) -> tuple[type["LocalFiles"], tuple[Path, bool]]:
        return LocalFiles, (self.root, self._durable)

    def path_of(self, file: StoredFile) -> str:
        return self._prefix + file.name

    def read(self, name: str) -> bytes:
        try:
            return (self.root / name).read_bytes()
        except OSError as error:
            raise self._unreadable(name, error) from error

    def read_into(self, file: StoredFile, offset: int, out: Array) -> None:
        try:
            if hasattr(os, "preadv"):
                # One system call, so one release of the GIL; opening the file each time would take five.
                descriptor = self._descriptor(self.path_of(file))
                self._check_size(file, descriptor.size)
                while len(out) and (count := os.preadv(descriptor.number, [out.data], offset)):
                    out, offset = out[count:], offset + count
            else:
                # Windows cannot delete an open file, so none is kept open there.
                with (self.root / file.name).open("rb") as stream:
                    self._check_size(file, stream.seek(0, os.SEEK_END))
                    stream.seek(offset)
                    out = out[stream.readinto(out.data) :]
        except OSError as error:
            raise self._unreadable(file.name, error) from error
        if len(out):
            raise self.damaged(file.name, "it is cut off")

    def map(self, file: StoredFile) -> Array:
        try:
            content = self._mapping(self.path_of(file))
        except OSError as error:
            raise self._unreadable(file.name, error) from error
        self._check_size(file, len(content))
        return content

    @contextlib.contextmanager
    def open(self, file: StoredFile) -> Iterator[IO[bytes]]:
        try:
            with (self.root / file.name).open("rb") as stream:
                self._check_size(file, os.fstat(stream.fileno()).st_size)
                yield stream
        except OSError as error:
            raise self._unreadable(file.name, error) from error

    def create(self, name: str) -> "NewFile":
        return _NewLocalFile(self.root, name, self._durable)

    def publish(self, name: str, content: bytes) -> bool:
        draft, path = f"{name}.{secrets.token_hex(4)}.tmp", self.root / name
        try:
            self.write(draft, [content])
            try:
                os.link(self.root / draft, path)
            except OSError:
                # Drives such as exFAT have no hard links. Claim the name with an empty file, then fill it.
                path.touch(exist_ok=False)
                (self.root / draft).replace(path)
        except StorageError:
            raise
        except FileExistsError:
            return False
        except OSError as error:
            raise unwritable(path, error) from error
        finally:
            self.delete(draft)
        return True

    def list(self, folder: str = "", *, deep: bool = True) -> Iterator[str]:
        try:
            with os.scandir(self.root / folder) as scan:
                entries = [(folder + entry.name, entry.is_dir(follow_symlinks=False)) for entry in scan]
        except (FileNotFoundError, NotADirectoryError):
            return
        except OSError as error:
            raise self._unreadable(folder, error) from error
        for name, is_folder in entries:
            if not is_folder:
                yield name
            elif deep:
                yield from self.list(f"{name}/")

    def has(self, name: str) -> bool:
        return stat_of(self._prefix + name, follow_symlinks=False) is not None

    def stats(self, names: Collection[str]) -> dict[str, FileStat]:
        return {
            name: FileStat(found.st_size, found.st_mtime, (found.st_size, found.st_mtime_ns, found.st_ctime_ns))
            for name in names
            if (found := stat_of(self._prefix + name))
        }

    def delete(self, *names: str) -> None:
        for name in names:
            with contextlib.suppress(OSError):
                (self.root / name).unlink()

    def prune(self) -> None:
        """Remove the empty folders inside."""
        for path, folders, _ in os.walk(self.root, topdown=False):
            for folder in folders:
                with contextlib.suppress(OSError):
                    Path(path, folder).rmdir()


class NewFile(ABC):
    """A file being written front to back."""

    def __init__(self, name: str) -> None:
        self.size, self._name, self._hash = 0, name, xxhash.xxh3_64()

    def write(self, content: bytes | pa.Buffer) -> None:
        self.size += self._append(content)
        self._hash.update(content)

    def finish(self) -> StoredFile:
        self._finish()
        return StoredFile(self._name, self.size, self._hash.intdigest())

    @abstractmethod
    def close(self) -> None:
        """Let go of the file, finished or not."""

    @abstractmethod
    def _append(self, content: bytes | pa.Buffer) -> int: ...

    @abstractmethod
    def _finish(self) -> None: ...


class _NewLocalFile(NewFile):
    def __init__(self, root: Path, name: str, durable: bool) -> None:
        super().__init__(name)
        self._path, self._durable = root / name, durable
        with self._reporting():
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._stream = self._path.open("xb")

    def _append(self, content: bytes | pa.Buffer) -> int:
        with self._reporting():
            return self._stream.write(content)

    def _finish(self) -> None:
        with self._reporting():
            self._stream.flush()
            if self._durable:
                os.fsync(self._stream.fileno())
            self._stream.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.close()

    @contextlib.contextmanager
    def _reporting(self) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            raise unwritable(self._path, error) from error


class _Descriptor:
    """An open file that closes when the last reader lets go, so that eviction cannot cut a read short."""

    number = -1

    def __init__(self, path: str) -> None:
        self._close = os.close  # the module may be gone by the time the interpreter exits
        self.number = os.open(path, os.O_RDONLY)
        self.size = os.fstat(self.number).st_size

    def __del__(self) -> None:
        if self.number >= 0:
            self._close(self.number)


def _map(path: str) -> Array:
    # Unlike the standard library's, Arrow's mapping holds no descriptor once the file is closed.
    with pa.memory_map(os.fsencode(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8)


def unwritable(path: Location, error: OSError) -> StorageError:
    return StorageError(
        f"Cannot write {path}: {error.strerror or error}. Check the free space and the permissions there."
    )
