"""A folder on a disk as a `Storage`, and the system calls that only a disk has."""

import contextlib
import functools
import os
import secrets
import shutil
import weakref
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from gtpipe.perception.io.storage import NewFile, Stat, Storage, StoredFile, is_absence, unreadable, writing
from gtpipe.perception.model.element_type import Array

# All storages together keep a third of the descriptors that the process may have, since a merge opens many datasets.
_SHARE_KEPT_OPEN = 3
_MOST_KEPT_OPEN = 4096
_kept_by_all = weakref.WeakSet["_Descriptor"]()
# Beyond that, each keeps the few that it read last.
_RECENT_KEPT_OPEN = 16
_KEPT_MAPPED = 16
_ACLS = "system.posix_acl_access", "system.posix_acl_default"


class DiskStorage(Storage):
    """A folder on a disk. With `durable`, each new file is flushed to the disk before it counts as finished."""

    is_local = True
    root: Path

    def __init__(self, root: Path, durable: bool = False) -> None:
        self.root, self._durable = root, durable
        self._kept: dict[str, _Descriptor] = {}
        self._recent = functools.lru_cache(_RECENT_KEPT_OPEN)(_Descriptor)
        self._mapping = functools.lru_cache(_KEPT_MAPPED)(_map)

    def __reduce__(self) -> tuple[type["DiskStorage"], tuple[Path, bool]]:
        return DiskStorage, (self.root, self._durable)

    def list(self, folder: str = "", *, deep: bool = True) -> Iterator[str]:
        is_folder = {}
        with self._reading(folder), contextlib.suppress(FileNotFoundError, NotADirectoryError):
            is_folder = {entry.name: entry.is_dir(follow_symlinks=False) for entry in os.scandir(self._path(folder))}
        for name in is_folder:
            if not is_folder[name]:
                yield folder + name
            elif deep:
                yield from self.list(f"{folder}{name}/")

    def stat(self, name: str) -> Stat | None:
        found = stat_of(self._path(name))
        # The change time also shows an edit after which the modification time was put back.
        return Stat(found.st_size, found.st_mtime, (found.st_mtime_ns, found.st_ctime_ns)) if found else None

    def read_into(self, file: StoredFile, offset: int, out: Array) -> None:
        if hasattr(os, "preadv"):
            # One system call, so one release of the GIL. Opening the file each time would take five.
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
        try:
            content = self._mapping(self._path(file.name))
        except OSError as error:
            raise self._read_error(file.name, error) from error
        self._check_size(file, len(content))
        return content[offset : offset + length]

    @contextlib.contextmanager
    def open(self, file: StoredFile) -> Iterator[IO[bytes]]:
        # An export's log has lines of 40 KB, for which the default buffer takes ten system calls.
        with self._reading(file.name), (self.root / file.name).open("rb", buffering=256 * 1024) as stream:
            self._check_size(file, os.fstat(stream.fileno()).st_size)
            yield stream

    def create(self, name: str) -> NewFile:
        path = self.root / name
        with writing(path):
            path.parent.mkdir(parents=True, exist_ok=True)
            stream = path.open("xb")
        return NewFile(name, stream, path, lambda: os.fsync(stream.fileno()) if self._durable else None)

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

    def prune(self) -> None:
        for parent, folders, _ in os.walk(self.root, topdown=False):
            for folder in folders:
                with contextlib.suppress(OSError):
                    Path(parent, folder).rmdir()

    def _descriptor(self, path: str) -> "_Descriptor":
        if descriptor := self._kept.get(path):
            return descriptor
        descriptor = self._recent(path)
        if len(_kept_by_all) < _kept_open():
            self._kept[path] = descriptor
            _kept_by_all.add(descriptor)
        return descriptor

    def _path(self, name: str) -> str:
        """Join as strings, since making a Path takes longer than most calls that follow."""
        return f"{self.root}{os.sep}{name}"


class _Descriptor:
    """An open file. It closes when its last reader lets go, so that eviction from the cache cuts no read short."""

    def __init__(self, path: str) -> None:
        self.number = os.open(path, os.O_RDONLY)
        weakref.finalize(self, os.close, self.number).atexit = False  # other threads may read until the very end
        self.size = os.fstat(self.number).st_size


def _kept_open() -> int:
    """Count the files that all storages together may keep open."""
    allowed = os.sysconf("SC_OPEN_MAX") if hasattr(os, "sysconf") else -1
    return min(allowed // _SHARE_KEPT_OPEN, _MOST_KEPT_OPEN) if allowed > 0 else _MOST_KEPT_OPEN


def stat_of(path: str, *, follow_symlinks: bool = True) -> os.stat_result | None:
    """Return None if nothing is there. Unlike the tests of `os.path`, raise StorageError if the disk cannot say."""
    try:
        return os.stat(path, follow_symlinks=follow_symlinks)  # noqa: PTH116
    except ValueError:  # no file can have this name
        return None
    except OSError as error:
        if is_absence(error):
            return None
        raise unreadable(path, error) from error


def copy_owner(old: Path, new: Path) -> None:
    """Copy the group and the owner. Raises PermissionError if this user may not give `new` to them."""
    wanted, present = old.stat(), new.stat()
    if wanted.st_gid != present.st_gid:
        os.chown(new, -1, wanted.st_gid)
    if wanted.st_uid != present.st_uid:
        os.chown(new, wanted.st_uid, -1)


def copy_mode(old: Path, new: Path) -> None:
    """Copy the mode, and on Linux the access control lists."""
    for name in _ACLS if hasattr(os, "removexattr") else ():
        with contextlib.suppress(OSError):  # there is none unless `new` inherited one
            os.removexattr(new, name)
    try:
        shutil.copystat(old, new)
        os.utime(new)  # copystat also copied the times
    except OSError:
        # Drives such as exFAT refuse, and have one mode for all files anyway.
        if new.stat().st_mode != old.stat().st_mode:
            raise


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
