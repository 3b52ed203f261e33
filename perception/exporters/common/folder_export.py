"""An export on a disk. The folder is built beside the destination, and takes its place when whole."""

import contextlib
import os
import shutil
import stat
import threading
from collections.abc import Iterable, Sequence
from pathlib import Path

import xxhash

from gtpipe.errors import ArgumentError
from gtpipe.perception.exporters.common.export_sink import ExportSink, Stage, clash, exported_name
from gtpipe.perception.exporters.common.exporter import Exporter, name_part
from gtpipe.perception.io.locations import is_folder
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.store import names
from gtpipe.perception.store.contents import replaceable_files
from gtpipe.perception.store.export_list import EditCheck
from gtpipe.perception.store.files import LocalFiles, StoredFile, unwritable
from gtpipe.perception.store.lock import Claim
from gtpipe.perception.store.permissions import copy_mode, copy_owner
from gtpipe.perception.store.sink import ShardRecord

_NEW, _OLD, _TRASH = "new", "old", "trash"
_NAME_LOCKS = [threading.Lock() for _ in range(64)]


class FolderExport(ExportSink):
    _of_the_claimant = "_claim", "_kept", "_is_claimant", "_check_unedited"
    _is_claimant = False
    _path: Path
    _work: LocalFiles

    def __init__(self, path: Path, schema: Schema, exporter: Exporter, *, overwrite: bool, job: str | None) -> None:
        path = Path(os.path.realpath(path))
        if os.path.ismount(path) or Path.cwd().is_relative_to(path):
            raise ArgumentError(
                f"An export replaces {path} as a whole, which cannot be done to the current folder or a drive. "
                "Name a folder inside it."
            )
        self._overwrite, self._is_claimant = overwrite, True
        durable = bool(replaceable_files(path, overwrite))
        self._check_unedited = EditCheck(LocalFiles(path))
        self._check_unedited()
        work = LocalFiles(path.with_name(f".{name_part(path.name)}.gtpipe-unfinished"), durable)
        super().__init__(path, work, names.new_writer(), schema, exporter)
        self._claim = Claim(self._work, job, path)
        self._kept: dict[int, ShardRecord] | None = None
        self.witness = self._work.root / names.LOCK

    def _begin(self) -> None:
        self._claim.take()
        self._restore_old()
        replaceable_files(self._path, self._overwrite)
        # So the staged files are no more readable than they will be, and inherit the same group.
        self._give_permissions(self._work.root, also=stat.S_IRWXU)
        self.resumed = self._claim.noted(self._is_whole)
        self._kept = dict(self.resumed)
        self._tidy(self._kept.values())

    def _end(self, keeps_shards: bool) -> None:
        try:
            if self._kept is not None:
                self._restore_old()
                self._tidy(self._kept.values() if keeps_shards else ())
        finally:
            self._claim.release()
            with contextlib.suppress(OSError):
                self._work.root.rmdir()

    def keep(self, shard: ShardRecord) -> None:
        assert self._kept is not None
        if self._claim.note(shard):
            self._kept[shard.number] = shard

    def _stage(self, shard_name: str) -> Stage:
        # Another process may die in the middle of a file while the run goes on, so its files are kept apart.
        return _Folder(self._work, _NEW if self._is_claimant else shard_name, self._path)

    def _commit(self, shards: Sequence[ShardRecord]) -> None:
        self._write_list(_NEW, map(self._gathered, self._finished_files(shards, _NEW)))
        self._swap()

    def _gathered(self, file: StoredFile) -> StoredFile:
        """The file, moved to the new folder."""
        moved = file._replace(name=f"{_NEW}/{exported_name(file)}")
        if moved == file:
            return file
        if self._work.has(moved.name):
            if not self._work.is_intact(moved):
                raise clash(self._path, exported_name(file))
            return moved
        path = self._work.root / moved.name
        try:
            path.parent.mkdir(parents=True, exist_ok=True)
            (self._work.root / file.name).rename(path)
        except OSError as error:
            raise unwritable(path, error) from error
        return moved

    def _swap(self) -> None:
        # Again: what was put there during the run must not be lost.
        present = replaceable_files(self._path, self._overwrite)
        if names.LOCK in present:
            other = Claim(LocalFiles(self._path), None, self._path)
            other.take()  # raises if a dataset is being written there right now
            other.release()
        self._check_unedited()
        self._give_permissions(self._work.root / _NEW)
        try:
            if self._path.exists():
                self._path.rename(self._work.root / _OLD)
            (self._work.root / _NEW).rename(self._path)
        except OSError as error:
            raise unwritable(self._path, error) from error
        self._kept = {}

    def _give_permissions(self, folder: Path, also: int = 0) -> None:
        """Those of the destination, if it exists, with the bits of `also` added to its mode."""
        if not is_folder(self._path):
            return
        try:
            try:
                copy_owner(self._path, folder)
            except PermissionError:
                raise ArgumentError(
                    f"An export replaces {self._path} as a whole, and you may not give the new folder the same owner "
                    "and group. Name a folder inside it, or delete it first."
                ) from None
            copy_mode(self._path, folder)
            if (mode := folder.stat().st_mode) & also != also:
                folder.chmod(mode | also)
        except OSError as error:
            raise unwritable(folder, error) from error

    def _restore_old(self) -> None:
        """Undo a swap that got half way, or finish one that is complete."""
        old, trash = self._work.root / _OLD, self._work.root / _TRASH
        try:
            shutil.rmtree(trash, ignore_errors=True)
            if old.exists():
                # Renamed before it is removed, so that half a folder is never put back.
                old.rename(trash if self._path.exists() else self._path)
                shutil.rmtree(trash, ignore_errors=True)
        except OSError as error:
            raise unwritable(self._path, error) from error

    def _tidy(self, shards: Iterable[ShardRecord]) -> None:
        """Remove all but these shards."""
        kept = {names.LOCK}
        for shard in shards:
            kept |= {names.journal_file(shard.number), StoredFile(*shard.details).name}
            kept.update(file.name for file in self._files_of(shard))
        for name in self._work.list():
            if name not in kept:
                self._work.delete(name)
        self._work.prune()

    def _is_whole(self, shard: ShardRecord) -> bool:
        is_intact = self._work.is_intact
        return is_intact(StoredFile(*shard.details)) and all(map(is_intact, self._files_of(shard)))


class _Folder(Stage):
    def write(self, name: str, content: bytes) -> StoredFile:
        path = self.path(name)
        with _NAME_LOCKS[hash(name.casefold()) % len(_NAME_LOCKS)]:
            if not self._work.has(path):
                return self._work.write(path, [content])
            if self._work.read(path) != content:
                raise clash(self._destination, name)
        return StoredFile(path, len(content), xxhash.xxh3_64_intdigest(content))
