"""How an export's staged files get to their place: by renaming a folder on a disk, and by copying in a bucket."""

import os
import secrets
import stat
from collections.abc import Iterable
from pathlib import Path

from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.io import held_files
from gtpipe.perception.io.disk import copy_mode, copy_owner
from gtpipe.perception.io.locations import is_folder, read_each
from gtpipe.perception.io.storage import Storage, StoredFile, writing
from gtpipe.perception.model.location import Location
from gtpipe.perception.store import names
from gtpipe.perception.store.contents import remove
from gtpipe.perception.store.export_list import ExportCommit, read_list


class FolderSwap:
    """Builds an export in a work folder beside the destination, and swaps it in by two renames."""

    NEW = f"{names.STAGE}new"
    """The folder, inside the work folder, that becomes the destination."""

    def __init__(self, path: Path) -> None:
        self.destination = Path(os.path.realpath(path))
        if os.path.ismount(self.destination) or Path.cwd().is_relative_to(self.destination):
            raise ArgumentError(
                f"An export replaces {self.destination} as a whole, which cannot be done to the current folder or a "
                "drive. Name a folder inside it."
            )
        self.work_folder = self.destination.with_name(names.work_folder(self.destination.name))
        self._new, self._old, self._trash = (self.work_folder / name for name in (self.NEW, "old", "trash"))

    def protect_work(self) -> None:
        """Make the staged files no more readable than they will be, and let them inherit the same group."""
        self._copy_permissions(self.work_folder, added_mode=stat.S_IRWXU)

    def gather(self, work: Storage, file: StoredFile) -> StoredFile:
        """Move a staged file to the new folder, if it is not there already."""
        name = names.exported_name(file.name)
        moved = file._replace(name=f"{self.NEW}/{name}")
        if moved == file:
            return file
        if not work.stat(moved.name):
            with writing(self._new / name):
                (self._new / name).parent.mkdir(parents=True, exist_ok=True)
                held_files.rename(self.work_folder / file.name, self._new / name)
        elif work.find_damage(moved):
            raise clash(self.destination, name)
        return moved

    def swap(self) -> None:
        """Put the new folder in the destination's place."""
        self._copy_permissions(self._new)
        with writing(self.destination):
            if self.destination.exists():
                held_files.rename(self.destination, self._old)
            held_files.rename(self._new, self.destination)

    def recover(self) -> None:
        """Undo a swap that got half way, or remove the old folder after one that is complete."""
        with writing(self.destination):
            if self._old.exists() and not self.destination.exists():
                held_files.rename(self._old, self.destination)
            elif self._old.exists():
                # It is renamed before it is removed, so that half a folder is never put back. The name is new, since
                # the trash may still hold what could not be deleted before.
                self._trash.mkdir(exist_ok=True)
                held_files.rename(self._old, self._trash / secrets.token_hex(4))
        held_files.delete_folder(self._trash)

    def _copy_permissions(self, folder: Path, added_mode: int = 0) -> None:
        if not is_folder(self.destination):
            return
        with writing(folder):
            try:
                copy_owner(self.destination, folder)
            except PermissionError:
                raise ArgumentError(
                    f"An export replaces {self.destination} as a whole, and you may not give the new folder the same "
                    "owner and group. Name a folder inside it, or delete it first."
                ) from None
            copy_mode(self.destination, folder)
            mode = folder.stat().st_mode
            if mode | added_mode != mode:
                folder.chmod(mode | added_mode)


def copy_into_place(storage: Storage, commit: ExportCommit, present: set[str]) -> None:
    """Copy a committed export's files out of the stage, and remove the rest of `present`.

    Whoever finds a commit whose files are still staged can do this, even while another does.
    """
    shards: dict[str | None, int] = {name: number for number, name in enumerate(commit.shards)}
    staged = {name for name in present if name.startswith(names.STAGE) and names.shard_of(name) in shards}
    markers = set(filter(names.MARKER.fullmatch, present))
    # Of two files for one path, the last shard's counts: it has those that were renamed at the end.
    in_order = sorted(staged, key=lambda name: shards[names.shard_of(name)])
    sources = {names.exported_name(name): name for name in in_order}

    def copy(file: StoredFile) -> None:
        if file.name not in sources:
            raise storage.damaged(commit.staged_list, f"its file {file.name} is missing")
        storage.copy(file._replace(name=sources[file.name]), file.name)

    try:
        if listed := read_list(storage, commit.staged_list):
            # Other programs read no list, so an old file that stays is not harmless.
            remove(storage, present - staged - markers - set(listed), or_raise=True)
            list(read_each(storage.root, copy, filter(None, listed.values())))
            storage.replace(names.EXPORT_LIST, storage.read(commit.staged_list))
    except DataError:
        if storage.stat(commit.staged_list):  # otherwise another writer of this job has finished it
            raise
    storage.delete(commit.staged_list, or_raise=True)
    storage.delete(*staged, *markers)


def check_no_clash(storage: Storage, staged: Iterable[StoredFile]) -> None:
    """Raise if two shards have staged different files for one name."""
    checksums: dict[str, int] = {}
    for file in staged:
        name = names.exported_name(file.name)
        if checksums.setdefault(name, file.checksum) != file.checksum:
            raise clash(storage.root, name)


def clash(destination: Location, name: str) -> DataError:
    """Make the error for two different files of one name."""
    return DataError(f"Two different files would both be {destination / name}. Rename one in the source.")
