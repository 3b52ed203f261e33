"""A folder on a disk as a `Storage`."""

import contextlib
import functools
import os
import secrets
import stat
import weakref
from collections.abc import Callable, Collection, Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from gtpipe.perception.io.permissions import copy_mode, copy_owner
from gtpipe.perception.io.storage import EntryType, NewFile, Stat, Storage, StoredFile, is_absence, unreadable, writing
from gtpipe.perception.model.element_type import Array

# Well under macOS's default limit of 256 descriptors, even with a few datasets open.
_KEPT_OPEN = 48
_KEPT_MAPPED = 16


class DiskStorage(Storage):
    """A folder on a disk. With `durable`, each new file is flushed to the disk before it counts as finished."""

    is_local = True
    root: Path

    def __init__(self, root: Path, durable: bool = False) -> None:
        self.root, self._durable = root, durable
        # The caches are made on first use, since readers make a Storage for each question about a file.
        self._descriptor: Callable[[str], _Descriptor] | None = None
        self._mapping: Callable[[str], Array] | None = None

    def __reduce__(self) -> tuple[type["DiskStorage"], tuple[Path, bool]]:
        return DiskStorage, (self.root, self._durable)

    def stat(self, name: str = "") -> Stat | None:
        found = _stat(self._path(name))
        if found is None or not stat.S_ISREG(found.st_mode):
            return None
        return Stat(found.st_size, found.st_mtime, found.st_mtime_ns)

    def is_folder(self) -> bool:
        found = _stat(self._path(""))
        return found is not None and stat.S_ISDIR(found.st_mode)

    def entries(self) -> Iterator[tuple[str, EntryType]]:
        return _entries(self._path(""))

    def list(self, folder: str = "", *, deep: bool = True) -> Iterator[str]:
        entries = []
        with self._reading(folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            entries = list(_entries(self._path(folder)))
        for name, entry_type in entries:
            if entry_type is not EntryType.FOLDER:
                yield folder + name
            elif deep:
                yield from self.list(f"{folder}{name}/")

    def has(self, name: str) -> bool:
        return _stat(self._path(name), follow_symlinks=False) is not None

    def is_occupied(self) -> bool:
        return self.has("") and not self.is_folder()

    def stats(self, names: Collection[str]) -> dict[str, Stat]:
        # The change time also shows an edit after which the modification time was put back.
        return {
            name: Stat(found.st_size, found.st_mtime, (found.st_size, found.st_mtime_ns, found.st_ctime_ns))
            for name in names
            if (found := _stat(self._path(name)))
        }

    def read(self, name: str) -> bytes:
        with self._reading(name):
            return (self.root / name).read_bytes()

    def read_into(self, file: StoredFile, offset: int, out: Array) -> None:
        if hasattr(os, "preadv"):
            # One system call, so one release of the GIL. Opening the file each time would take five.
            self._descriptor = self._descriptor or functools.lru_cache(_KEPT_OPEN)(_Descriptor)
            try:
                descriptor = self._descriptor(self._path(file.name))
                self._check_size(file, descriptor.size)
                while len(out) and (count := os.preadv(descriptor.number, [out.data], offset)):
                    out, offset = out[count:], offset + count
            except OSError as error:
                raise self._read_error(file.name, error) from error
        else:
            # Windows cannot delete an open file, so none is kept open there.
            with self.open(file) as stream:
                stream.seek(offset)
                out = out[stream.readinto(out.data) :]  # type: ignore[attr-defined]
        if len(out):
            raise self.damaged(file.name, "it is cut off")

    def view(self, file: StoredFile, offset: int, length: int) -> Array:
        self._mapping = self._mapping or functools.lru_cache(_KEPT_MAPPED)(_map)
        try:
            content = self._mapping(self._path(file.name))
        except OSError as error:
            raise self._read_error(file.name, error) from error
        self._check_size(file, len(content))
        return content[offset : offset + length]

    @contextlib.contextmanager
    def open(self, file: StoredFile) -> Iterator[IO[bytes]]:
        with self._reading(file.name), (self.root / file.name).open("rb") as stream:
            self._check_size(file, os.fstat(stream.fileno()).st_size)
            yield stream

    def create(self, name: str) -> NewFile:
        return _NewDiskFile(self.root, name, self._durable)

    def publish(self, name: str, content: bytes) -> bool:
        draft, path = f"{name}.{secrets.token_hex(4)}.tmp", self.root / name
        try:
            self.write(draft, [content])
            with writing(path):
                return _link_if_absent(self.root / draft, path)
        finally:
            self.delete(draft)

    def replace(self, name: str, content: bytes) -> None:
        path, exists = self.root / name, self.stat(name) is not None
        draft = path.with_name(f".gtpipe-{secrets.token_hex(4)}.tmp")
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                if exists:
                    draft.touch(0o600)
                    with contextlib.suppress(PermissionError):  # another user's file becomes this user's
                        copy_owner(path, draft)
                draft.write_bytes(content)
                if exists:
                    copy_mode(path, draft)
                draft.replace(path)
            finally:
                draft.unlink(missing_ok=True)

    def delete(self, *names: str, or_raise: bool = False) -> None:
        for name in names:
            path = self.root / name
            with writing(path) if or_raise else contextlib.suppress(OSError):
                path.unlink(missing_ok=True)

    def lock(self, name: str) -> "_FileLock":
        return _FileLock(self.root / name)

    def prune(self) -> None:
        for parent, folders, _ in os.walk(self.root, topdown=False):
            for folder in folders:
                with contextlib.suppress(OSError):
                    Path(parent, folder).rmdir()

    def native_path(self, file: StoredFile) -> bytes:
        return os.fsencode(self._path(file.name))

    def _path(self, name: str) -> str:
        """Join as strings, since making a Path takes longer than most calls that follow."""
        return f"{self.root}{os.sep}{name}" if name else str(self.root)


class _NewDiskFile(NewFile):
    def __init__(self, root: Path, name: str, durable: bool) -> None:
        super().__init__(name)
        self._path, self._durable = root / name, durable
        with writing(self._path):
            self._path.parent.mkdir(parents=True, exist_ok=True)
            self._stream = self._path.open("xb")

    def _append(self, content: bytes | pa.Buffer) -> int:
        with writing(self._path):
            return self._stream.write(content)

    def _finish(self) -> None:
        with writing(self._path):
            self._stream.flush()
            if self._durable:
                os.fsync(self._stream.fileno())
            self._stream.close()

    def close(self) -> None:
        with contextlib.suppress(OSError):
            self._stream.close()


class _FileLock:
    """A held lock. Releasing it also removes the folders that were made for it, if nothing is left in them."""

    def __init__(self, path: Path) -> None:
        import filelock  # only writers should wait for it to load

        self.path = path
        self._lock = filelock.FileLock(path, blocking=False, thread_local=False)
        with writing(path), contextlib.suppress(filelock.Timeout):
            self._new_folders = [folder for folder in path.parents if not folder.exists()]
            path.parent.mkdir(parents=True, exist_ok=True)
            self._lock.acquire()
        if not self._lock.is_locked:
            raise BlockingIOError(f"{path} is locked")

    def release(self) -> None:
        # The file is removed while it is held, or a second writer could lock the old file and a third a new one.
        # Windows refuses that, and there the library removes the file itself.
        with contextlib.suppress(OSError):
            self.path.unlink()
        self._lock.release()
        with contextlib.suppress(OSError):
            for folder in self._new_folders:
                folder.rmdir()


class _Descriptor:
    """An open file. It closes when its last reader lets go, so that eviction from the cache cuts no read short."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False  # other threads may read until the very end
        self.size = os.fstat(self.number).st_size


def _stat(path: str, *, follow_symlinks: bool = True) -> os.stat_result | None:
    """Return None if nothing is there. Unlike the tests of `os.path`, raise StorageError if the disk cannot say."""
    try:
        return os.stat(path, follow_symlinks=follow_symlinks)  # noqa: PTH116
    except ValueError:  # no file can have this name
        return None
    except OSError as error:
        if is_absence(error):
            return None
        raise unreadable(path, error) from error


def _entries(folder: str) -> Iterator[tuple[str, EntryType]]:
    with os.scandir(folder) as scan:
        for entry in scan:
            if entry.is_file(follow_symlinks=False):
                yield entry.name, EntryType.FILE
            else:
                yield entry.name, EntryType.FOLDER if entry.is_dir(follow_symlinks=False) else EntryType.OTHER


def _link_if_absent(draft: Path, path: Path) -> bool:
    """Give the draft its name, unless that is taken. A plain rename would replace what is there."""
    try:
        os.link(draft, path)
    except OSError:
        # Drives such as exFAT have no hard links. There an empty file reserves the name.
        try:
            path.touch(exist_ok=False)
        except FileExistsError:
            return False
        draft.replace(path)
    return True


def _map(path: str) -> Array:
    # Unlike the standard library's, Arrow's mapping holds no descriptor once the file is closed.
    with pa.memory_map(os.fsencode(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8)
