"""A folder on a disk as a `Storage`, and the system calls that only a disk has."""

import contextlib
import functools
import os
import secrets
import shutil
from collections.abc import Iterator
from pathlib import Path
from typing import IO

import numpy as np
import pyarrow as pa

from gtpipe.perception.io import held_files, open_files
from gtpipe.perception.io.storage import NewFile, OpenFile, Stat, Storage, StoredFile, is_absence, unreadable, writing
from gtpipe.perception.model.element_type import Array

_KEPT_MAPPED = 16
_ACLS = "system.posix_acl_access", "system.posix_acl_default"


class DiskStorage(Storage):
    """A folder on a disk. With `durable`, each new file is flushed to the disk before it counts as finished."""

    is_local = True
    root: Path

    def __init__(self, root: Path, durable: bool = False) -> None:
        self.root, self._durable = root, durable
        self._files = open_files.ReadFiles()
        self._mapping = functools.lru_cache(_KEPT_MAPPED)(mapped)

    def __reduce__(self) -> tuple[type["DiskStorage"], tuple[Path, bool]]:
        return DiskStorage, (self.root, self._durable)

    def list(self, folder: str = "", *, deep: bool = True) -> Iterator[str]:
        is_folder = {}
        try:
            is_folder = {entry.name: entry.is_dir(follow_symlinks=False) for entry in os.scandir(self.root / folder)}
        except OSError as error:
            if not is_absence(error):
                raise self._read_error(folder, error) from error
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
                descriptor = self._files.get(self._path(file.name))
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

    def kept_open(self, file: StoredFile) -> OpenFile | None:
        try:
            descriptor = self._files.lend(self._path(file.name)) if hasattr(os, "preadv") else None
        except OSError:
            return None
        return descriptor if descriptor and descriptor.size == file.size else None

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
            try:
                stream = open_files.create(path)
            except FileNotFoundError:  # only then, since an export has few folders and many files
                path.parent.mkdir(parents=True, exist_ok=True)
                stream = open_files.create(path)
        return NewFile(name, stream, path, lambda: open_files.sync(stream, path) if self._durable else None)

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
                held_files.replace(draft, path)
            finally:
                held_files.Retries().call(draft.unlink, missing_ok=True)

    def delete(self, *names: str, or_raise: bool = False) -> None:
        retries = held_files.Retries()
        for name in names:
            path = self.root / name
            with writing(path) if or_raise else contextlib.suppress(OSError):
                retries.call(path.unlink, missing_ok=True)

    def prune(self) -> None:
        for parent, folders, _ in os.walk(self.root, topdown=False):
            for folder in folders:
                with contextlib.suppress(OSError):
                    Path(parent, folder).rmdir()

    def _path(self, name: str) -> str:
        """Join as strings, since making a Path takes longer than most calls that follow."""
        return f"{self.root}{os.sep}{name.replace('/', os.sep)}"  # Windows's long paths (\\?\) take no slash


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
        held_files.replace(draft, path)
    return True


def mapped(path: str | Path) -> Array:
    """Map a file's bytes, read-only. Unlike the standard library's, Arrow's mapping holds no descriptor."""
    with pa.memory_map(os.fsencode(path)) as file:
        return np.frombuffer(file.read_buffer(), np.uint8)
