"""Writing to a bucket, where no lock dies with its holder.

So writers do not keep each other out. Each names its files with its own token, and tries to create the next commit
on condition that there is none. One succeeds. A later writer of the same job may take over shards that an earlier
one has noted, dead or alive, so a writer removes a noted shard only where no other can be using it.
"""

import contextlib
import time
from collections.abc import Callable, Collection, Iterable, Mapping

from gtpipe.errors import DataError, DestinationExistsError
from gtpipe.perception.io.buckets.bucket import BucketError, UnknownOutcomeError
from gtpipe.perception.io.buckets.path import BucketPath
from gtpipe.perception.io.locations import Location
from gtpipe.perception.store import names
from gtpipe.perception.store.bucket_files import BucketFiles
from gtpipe.perception.store.contents import files_of, lost_race, remove, removed_meanwhile, replaceable_files
from gtpipe.perception.store.export_list import EditCheck, ExportCommit, unfinished_exports
from gtpipe.perception.store.lock import Journal
from gtpipe.perception.store.manifest import load_manifest
from gtpipe.perception.store.sink import ShardRecord

# How often a writer looks whether it has already lost.
_SECONDS_BETWEEN_LOOKS = 10


def check_may_write(destination: Location) -> None:
    """A key that may only read would otherwise be found out after a scan, or a whole shard."""
    if isinstance(destination, BucketPath):
        files, marker = BucketFiles(destination), names.writer_file(names.new_writer())
        files.write(marker, [])
        files.delete(marker)


class BucketClaim:
    """One writer's work in a bucket's folder, from `begin` to `end`."""

    def __init__(self, files: BucketFiles, overwrite: bool, job: str | None) -> None:
        replaceable_files(files.root, overwrite)
        self._check_unedited = EditCheck(files)
        self._check_unedited()
        self.files, self.writer, self._overwrite, self._job = files, names.new_writer(), overwrite, job
        self._marker = names.writer_file(self.writer)
        self.witness = files.root / self._marker
        self.number = 0
        """Of the commit that it will make."""
        self.interrupted: ExportCommit | None = None
        """This job's export, if it was committed and is not yet in place."""
        self._is_marked = self._may_have_committed = False
        self._kept: set[str] = set()
        self._looked = time.monotonic()

    def begin(self, is_whole: Callable[[ShardRecord, Mapping[str, int]], bool]) -> dict[int, ShardRecord]:
        """The shards that this job has noted. `is_whole` is also given the size of every file."""
        # Before the journal is read; see `_abandon`.
        self.files.write(self._marker, [])
        self._is_marked = True
        present = replaceable_files(self.files.root, self._overwrite)
        self.number = max(names.commit_numbers(present), default=0) + 1
        if export := unfinished_exports(self.files).get(self.number - 1):
            if self._job is not None and export.job == self._job:
                self.number, self.interrupted = self.number - 1, export
            elif not self._overwrite:
                raise DestinationExistsError(
                    f"{self.files.root} holds another export, which is still being put in place or was stopped then. "
                    "Run its command again, pass --overwrite to replace it, or choose another destination."
                )
        # What was noted for an earlier commit is that commit's to remove.
        self._journal = Journal(self.files, self._job and f"{self._job} {self.number}")
        sizes = self.files.sizes() if any(map(names.JOURNAL.fullmatch, present)) else {}
        return self._journal.noted(lambda shard: is_whole(shard, sizes)) if sizes else {}

    def keep(self, shard: ShardRecord, name: str | None) -> None:
        """`name` is the one in its files' names, if it has any."""
        if time.monotonic() - self._looked > _SECONDS_BETWEEN_LOOKS:
            self._looked = time.monotonic()
            self.check_not_lost()
        if name and self._job is not None:
            self._kept.add(name)  # first, since the note may arrive even if its answer does not
        self._journal.note(shard)

    def check_not_lost(self) -> None:
        if max(names.commit_numbers(self._commits()), default=0) >= self.number + bool(self.interrupted):
            raise lost_race(self.files)

    def commit(self, name: str, content: bytes, needed: Collection[str]) -> set[str]:
        """Create the commit's file. Gives gtpipe's files of just before, none of which a later writer can need."""
        try:
            present = set(replaceable_files(self.files.root, self._overwrite))
            self._check_unedited()
        finally:
            self.check_not_lost()
        if missing := set(needed) - present:
            raise removed_meanwhile(self.files, min(missing))
        self._may_have_committed = True
        if not self.interrupted:
            try:
                self._may_have_committed = self.files.publish(name, content)
            except BucketError as error:
                self._may_have_committed = isinstance(error, UnknownOutcomeError)
                raise
        # The name is free again once a later commit has replaced it, and a dataset's is not an export's.
        rivals = [each for each in self._commits() if each != name]
        if not self._may_have_committed or max(names.commit_numbers(rivals), default=0) >= self.number:
            if self._may_have_committed:
                self.files.delete(name)
                self._may_have_committed = False
            raise lost_race(self.files)
        return present - {name}

    def end(self, keeps_shards: bool) -> None:
        """Unless it committed, remove what nobody can use."""
        if self._is_marked:
            with contextlib.suppress(BucketError, DataError):
                if not self._may_have_committed:
                    self._abandon(keeps_shards)
            self.files.delete(self._marker)

    def _abandon(self, keeps_shards: bool) -> None:
        present = list(self.files.list())
        is_alone = False
        if not keeps_shards and not self._has_company(present) and not unfinished_exports(self.files):
            # A writer marks and then reads the journal. So one that is not seen now finds no journal.
            self.files.delete(*filter(names.JOURNAL.fullmatch, present))
            is_alone = not self._has_company(self.files.list(deep=False))
        commits = self._commits()
        used = self._used_shards(commits)
        is_decided = max(names.commit_numbers(commits), default=0) >= self.number > 0 and not self.interrupted

        def is_useless(shard: str | None) -> bool:
            if shard is None or shard in used or not self.number:
                return False
            return is_alone or (names.writer_of(shard) == self.writer and (is_decided or shard not in self._kept))

        self.files.delete(*(name for name in present if is_useless(names.shard_of(name))))
        if is_decided:
            self.files.delete(*self._journal.own_entries())

    def _has_company(self, present: Iterable[str]) -> bool:
        return any(names.WRITER.fullmatch(name) and name != self._marker for name in present)

    def _commits(self) -> list[str]:
        return [*self.files.list(names.MANIFESTS), *self.files.list(names.EXPORT_COMMITS)]

    def _used_shards(self, commits: list[str]) -> set[str]:
        shards = load_manifest(self.files).shards if names.manifest_numbers(commits) else ()
        return {shard.name for shard in shards}.union(
            *(each.shards for each in unfinished_exports(self.files).values())
        )


class BucketDestination:
    """A dataset's folder in a bucket, as `Destination` is one on a disk."""

    def __init__(self, files: BucketFiles, overwrite: bool, job: str | None) -> None:
        self._claim = claim = BucketClaim(files, overwrite, job)
        self.files, self.writer, self.witness, self.end = files, claim.writer, claim.witness, claim.end

    def begin(self) -> dict[int, ShardRecord]:
        # An object appears whole or not at all, and no name is used twice.
        return self._claim.begin(lambda shard, sizes: all(sizes.get(f.name) == f.size for f in files_of(shard)))

    def keep(self, shard: ShardRecord) -> None:
        self._claim.keep(shard, next((names.shard_of(file.name) for file in files_of(shard)), None))

    def commit(self, manifest: bytes, needed: Collection[str]) -> None:
        present = self._claim.commit(names.manifest_file(self._claim.number), manifest, needed)
        remove(self.files.delete, present.difference(needed))
