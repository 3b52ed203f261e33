"""`Transaction`: how a dataset or an export takes the place of what a destination holds, whole or not at all.

New files have fresh names, and nothing refers to them until the commit. That creates the next numbered manifest, or
the next export commit, on condition that there is none. Only an export on a disk commits by renaming its folder.

On a disk, a lock keeps other writers out. In a bucket no lock dies with its holder, so writers run side by side and
the first to commit wins. A later writer of the same job may take over the shards in the journal, whether their writer
is dead or alive. So a writer there removes a journaled shard only when no other can be using it.
"""

import contextlib
import functools
import json
import time
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from pathlib import Path

from gtpipe.errors import DataError, DestinationExistsError, StorageError
from gtpipe.perception.io.buckets.bucket import UnknownOutcomeError
from gtpipe.perception.io.locations import local_path, read_each, storage_at
from gtpipe.perception.io.storage import Storage, StoredFile, writing
from gtpipe.perception.model.distributed_map import distributed_map, expect
from gtpipe.perception.model.location import Location
from gtpipe.perception.store import names
from gtpipe.perception.store.contents import own_files, remove, replaceable_files
from gtpipe.perception.store.export_list import EditCheck, ExportCommit, list_lines, unfinished_exports
from gtpipe.perception.store.journal import Journal, ShardRecord
from gtpipe.perception.store.manifest import Manifest, newest_manifest
from gtpipe.perception.store.placement import FolderSwap, check_no_clash, copy_into_place

ShardFiles = Callable[[Storage, ShardRecord], Iterator[StoredFile]]
"""Yields the files of a shard. It must pickle, and may read a file only after yielding it."""

_SECONDS_BETWEEN_RACE_CHECKS = 10


def check_may_write(destination: Location) -> None:
    """Raise if the credentials may only read a bucket, which would otherwise show only after a scan."""
    storage = storage_at(destination)
    if not storage.is_local:
        storage.delete(storage.write(names.marker_file(names.new_writer()), []).name)


class Transaction:
    """One writer's work on a destination: `begin`, `keep` for each shard, a commit, and `end`.

    Making one only checks that the destination may be replaced. `job` stands for all that decides the output, and a
    later Transaction of the same job resumes. With None, nothing is kept or resumed. One that adds to a dataset has
    that as its `base`, and fails unless it is still what the destination holds.
    """

    def __init__(
        self,
        path: Location,
        files_of: ShardFiles,
        *,
        overwrite: bool,
        job: str | None,
        is_export: bool = False,
        base: Manifest | None = None,
    ) -> None:
        folder = local_path(path)
        self._swap = FolderSwap(folder) if is_export and folder else None
        self.destination = storage_at(self._swap.destination if self._swap else path)
        present = replaceable_files(self.destination.root, overwrite)
        self._edits = EditCheck(self.destination)
        self._edits.check()
        # Waiting for the disk is slow, and a power cut can lose only what is being replaced.
        is_durable = overwrite and bool(present)
        self.work = storage_at(self._swap.work_folder if self._swap else path, durable=is_durable)
        """Where new files are written."""
        self.shared_folder = FolderSwap.NEW if self._swap else None
        """A folder in `work` in which an export's files are already where they will stay."""
        self.writer = names.new_writer()
        """A token for the names of this writer's shards."""
        self._files_of, self._overwrite, self._job, self._base = files_of, overwrite, job, base
        self._was_unfinished = any(map(names.MARKER.fullmatch, present))
        self._marker = names.marker_file(self.writer)
        work_folder = local_path(self.work.root)
        self.lock_file = work_folder / names.LOCK if work_folder else None
        """The file that is locked from `begin` to `end`. A bucket has none."""
        self._journal: Journal | None = None
        self._number = 0  # of the commit that it will make
        self._interrupted: ExportCommit | None = None  # this job's export, committed but not yet in place
        self._old_shards: set[str] = set()
        self._kept: dict[int, ShardRecord] = {}
        self._may_have_committed = False
        self._race_checked = time.monotonic()

    def begin(self) -> dict[int, ShardRecord]:
        """Lock or mark the destination. Returns the shards that earlier writers of this job finished, by number."""
        with contextlib.ExitStack() as held:
            if self.lock_file:
                held.callback(_Lock(self.lock_file, self.destination.root).release)
            else:
                self.work.write(self._marker, [])  # before the journal is read; see `_withdraw_journal`
                held.callback(self.work.delete, self._marker)
            self._take_stock()
            self._held = held.pop_all()
        return dict(self._kept)

    def keep(self, shard: ShardRecord) -> None:
        """Record a finished shard, so that it outlives an interruption."""
        if time.monotonic() - self._race_checked > _SECONDS_BETWEEN_RACE_CHECKS:
            self._race_checked = time.monotonic()
            self.check_not_lost()
        if self._journal:
            self._kept[shard.number] = shard  # first, since the entry may arrive even if its answer does not
            self._journal.add(shard)

    def commit_dataset(self, manifest: bytes, needed: Collection[str]) -> None:
        """Publish the manifest, then remove every file of gtpipe's that is not `needed`."""
        present = self._publish(names.manifest_file(self._number), manifest, needed)
        # A reader may have listed the manifests just before, and the base's files are all still there.
        spared = [names.manifest_file(self._number - 1)] if self._base else []
        remove(self.work, present.difference(needed, spared))

    def commit_export(
        self, shards: Sequence[ShardRecord], finish: Callable[[str], Iterable[StoredFile]], lacks_objects: bool
    ) -> None:
        """Make the shards' staged files the destination's content.

        `finish` yields all of the export's files, and writes those that no shard has into the folder it is given.
        """
        if self._swap:
            files = (self._swap.gather(self.work, file) for file in finish(FolderSwap.NEW))
            self.work.write(f"{FolderSwap.NEW}/{names.EXPORT_LIST}", list_lines(files, lacks_objects))
            # Again: what was put there in the meantime must not be lost.
            if names.LOCK in replaceable_files(self.destination.root, self._overwrite):
                # This raises if a dataset is being written there right now.
                _Lock(self._swap.destination / names.LOCK, self.destination.root).release()
            self._edits.check()
            self._swap.swap()
            self._kept = {}
            return
        last_shard = names.new_shard(len(shards), self.writer)
        own = ExportCommit(self._job, [*(shard.name for shard in shards), last_shard])
        try:
            staged = list(finish(names.STAGE + last_shard))
            check_no_clash(self.work, staged)
            self.work.write(own.staged_list, list_lines(staged, lacks_objects))
        except DataError:
            self.check_not_lost()  # the likelier cause, since the winner removes the others' files
            raise
        commit = self._interrupted or own
        name, content = names.export_commit_file(self._number), json.dumps(commit._asdict()).encode()
        # A file that a user has added in the meantime could be copied over.
        present = self._publish(name, content, [file.name for file in staged], refuses_others=True)
        copy_into_place(self.work, commit, present)

    def end(self, keeps_shards: bool) -> None:
        """Remove what nobody can use, and let go. Call it after `begin`, however far the commit got."""
        with self._held:
            if self._swap:
                self._swap.recover()
            if self.lock_file:
                # Looked up rather than remembered: an interrupt can come between publishing and taking note of it.
                if self._latest_commit() < self._number:
                    self._tidy(self._kept.values() if keeps_shards else ())
            elif not self._may_have_committed:
                with contextlib.suppress(StorageError, DataError):
                    self._abandon(keeps_shards)

    # Beginning

    def _take_stock(self) -> None:
        """Find the number of the next commit, and what earlier writers have left."""
        if self._swap:
            self._swap.recover()
        # Again, since another writer may have finished in the meantime.
        present = replaceable_files(self.destination.root, self._overwrite)
        if self._swap:
            self._swap.protect_work()
        self._number = names.latest_commit(present) + 1
        if self._base and not _has_same_shards(self._base, newest_manifest(self.work)):
            raise self._lost_race()
        self._adopt_interrupted_export()
        if self._job is not None:
            # The number is part of the job, since shards that were written for an earlier commit are its to remove.
            self._journal = Journal(self.work, f"{self._job} {self._number}")
            self._kept = {shard.number: shard for shard in self._whole(self._journal.shards(), present)}
        if self.lock_file:
            self._old_shards = self._shards_to_spare(present)
            self._tidy(self._kept.values())

    def _adopt_interrupted_export(self) -> None:
        """Take over this job's export if it was stopped after its commit. Another job's needs `overwrite`."""
        export = unfinished_exports(self.destination).get(self._number - 1) if self._number > 1 else None
        if export and self._job is not None and export.job == self._job and not self._swap:
            self._number, self._interrupted = self._number - 1, export
        elif export and not self._overwrite:
            raise DestinationExistsError(
                f"{self.destination.root} holds another export, which is still being put in place or was stopped then. "
                "Run its command again, pass `overwrite=True` to replace it, or choose another destination."
            )

    def _whole(self, shards: list[ShardRecord], present: Collection[str]) -> list[ShardRecord]:
        """Select the shards whose files are still as they were written."""
        if not shards:
            return []
        if self.work.is_local:
            # This reads every byte, so workers share it.
            expect(sum(shard.rows for shard in shards))
            verdicts = distributed_map(functools.partial(_is_intact, self.work, self._files_of), shards)
        else:
            # An object appears whole or not at all, and no name is used twice.
            sizes = {name: stat.size for name, stat in self.work.stats(present).items()}

            def is_there(shard: ShardRecord) -> bool:
                return all(sizes.get(file.name) == file.size for file in self._files_of(self.work, shard))

            verdicts = read_each(self.work.root, is_there, shards)
        return [shard for shard, is_whole in zip(shards, verdicts, strict=True) if is_whole]

    def _shards_to_spare(self, present: Iterable[str]) -> set[str]:
        """Name the shards of the result that is being replaced: all of them, unless some are known to be leftovers."""
        if self._was_unfinished:
            with contextlib.suppress(DataError):  # a damaged manifest does not say which it needs
                return self._committed_shards()
        return set(filter(None, map(names.shard_of, present)))

    # Committing

    def _publish(self, name: str, content: bytes, needed: Collection[str], refuses_others: bool = False) -> set[str]:
        """Create the commit's file. Returns gtpipe's files of just before, none of which a later writer can need."""
        try:
            present = set(own_files(self.work, refuses_others))
            self._edits.check()
        finally:
            self.check_not_lost()
        if missing := set(needed) - present:
            raise DataError(
                f"{self.work.root / min(missing)} was removed while the result was being written. "
                "Run the command again."
            )
        self._may_have_committed = True
        try:
            is_published = self._interrupted is not None or self.work.publish(name, content)
        except StorageError as error:
            self._may_have_committed = isinstance(error, UnknownOutcomeError)
            raise
        # The name is free again once a later commit has replaced it, and a dataset's name is not an export's.
        if not is_published or self._latest_commit(apart_from=name) >= self._number:
            if is_published:
                self.work.delete(name)
            self._may_have_committed = False
            raise self._lost_race()
        return present - {name, names.LOCK}

    def _latest_commit(self, apart_from: str = "") -> int:
        commits = [*self.work.list(names.MANIFESTS), *self.work.list(names.EXPORT_COMMITS)]
        return names.latest_commit(name for name in commits if name != apart_from)

    def check_not_lost(self) -> None:
        """Raise if another writer has committed. That can happen on a network drive too, which may not share locks."""
        own = names.export_commit_file(self._number) if self._interrupted else ""
        if self._latest_commit(apart_from=own) >= self._number:
            raise self._lost_race()

    def _lost_race(self) -> DestinationExistsError:
        if self._base:
            return DestinationExistsError(
                f"Another run changed {self.destination.root} while this one was adding to it. "
                "Run the same command again, which adds what is still missing."
            )
        return DestinationExistsError(
            f"Another run finished writing {self.destination.root} first, so this one's output was dropped. "
            "Choose another destination, or run again with `overwrite=True`."
        )

    # Cleaning up

    def _tidy(self, kept: Iterable[ShardRecord]) -> None:
        """Under the lock, remove all unfinished work but these shards."""
        spared = {names.LOCK}
        for shard in kept:
            spared.add(names.journal_file(shard.number))
            spared.update(file.name for file in self._files_of(self.work, shard))

        def is_leftover(name: str) -> bool:
            if name in spared or names.shard_of(name) in self._old_shards or names.latest_commit([name]):
                return False
            return bool(self._swap or names.WRITTEN_BY_GTPIPE.fullmatch(name))

        remove(self.work, filter(is_leftover, self.work.list()))

    def _abandon(self, keeps_shards: bool) -> None:
        """Without a lock, remove the shards that no other writer can be using."""
        present = list(self.work.list())
        is_alone = not keeps_shards and self._withdraw_journal(present)
        has_lost = self._latest_commit() >= self._number and not self._interrupted
        spared = self._committed_shards()  # after `has_lost`, so that the winner's are among them
        if not (is_alone or has_lost):
            spared.update(shard.name for shard in self._kept.values())

        def is_useless(name: str) -> bool:
            shard = names.shard_of(name)
            return shard is not None and shard not in spared and (is_alone or names.writer_of(shard) == self.writer)

        self.work.delete(*filter(is_useless, present))
        if has_lost and self._journal:
            self.work.delete(*(names.journal_file(shard.number) for shard in self._journal.shards()))

    def _withdraw_journal(self, present: Collection[str]) -> bool:
        """Remove the journal if no other writer is here. Returns whether none can have read it."""

        def has_company(files: Iterable[str]) -> bool:
            return any(names.WRITER_MARKER.fullmatch(name) and name != self._marker for name in files)

        if has_company(present) or unfinished_exports(self.work):
            return False
        self.work.delete(*filter(names.JOURNAL.fullmatch, present), or_raise=True)
        # A writer leaves its marker and then reads the journal. So one that is not seen now will find no journal.
        return not has_company(self.work.list(deep=False))

    def _committed_shards(self) -> set[str]:
        manifest = newest_manifest(self.work)
        shards = {shard.name for shard in manifest.shards} if manifest else set()
        return shards.union(*(export.shards for export in unfinished_exports(self.work).values()))


class _Lock:
    """A held lock, which the system releases if the process dies."""

    def __init__(self, path: Path, destination: Location) -> None:
        import filelock  # only writers should wait for it to load

        self._path, self._lock = path, filelock.FileLock(path, blocking=False, thread_local=False)
        with writing(path):
            self._own_folders = [folder for folder in path.parents if not folder.exists()]
            if path.parent != destination:  # a work folder is gtpipe's, whichever writer made it
                self._own_folders = self._own_folders or [path.parent]
            path.parent.mkdir(parents=True, exist_ok=True)
            try:
                self._lock.acquire()
            except filelock.Timeout:
                raise DestinationExistsError(
                    f"Another run is writing {destination}. Wait for it to end, or choose another destination."
                ) from None

    def release(self) -> None:
        """Let go, and remove the folders that were made for the lock if nothing is left in them."""
        # The file is removed while it is held, or a second writer could lock the old file and a third a new one.
        # Windows refuses that, and there the library removes the file itself.
        with contextlib.suppress(OSError):
            self._path.unlink()
        self._lock.release()
        with contextlib.suppress(OSError):
            for folder in self._own_folders:
                folder.rmdir()


def _has_same_shards(one: Manifest, other: Manifest | None) -> bool:
    return other is not None and [shard.name for shard in one.shards] == [shard.name for shard in other.shards]


def _is_intact(storage: Storage, files_of: ShardFiles, shard: ShardRecord) -> bool:
    return not any(map(storage.find_damage, files_of(storage, shard)))
