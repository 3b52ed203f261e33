"""The folder that a writer works in: who may write there, the commit, and tidying up.

New files have fresh names and the manifest comes last, so the old dataset is whole until the new one is.
"""

from collections.abc import Collection, Iterable
from functools import partial
from pathlib import Path

from gtpipe.errors import DataError
from gtpipe.perception.store import names
from gtpipe.perception.store.contents import files_of, lost_race, remove, removed_meanwhile, replaceable_files
from gtpipe.perception.store.export_list import EditCheck
from gtpipe.perception.store.files import LocalFiles
from gtpipe.perception.store.lock import Claim
from gtpipe.perception.store.manifest import is_unfinished, load_manifest
from gtpipe.perception.store.sink import ShardRecord


class Destination:
    """A dataset's folder, from `begin` to `end`."""

    def __init__(self, path: Path, overwrite: bool, job: str | None) -> None:
        present = replaceable_files(path, overwrite)
        # Waiting for the disk is slow, and a power cut can lose only what is being replaced.
        self.files = LocalFiles(path, durable=overwrite and bool(present))
        self._check_unedited = EditCheck(self.files)
        self._check_unedited()
        self.writer, self.witness = names.new_writer(), self.files.root / names.LOCK
        self._overwrite, self._was_unfinished = overwrite, is_unfinished(self.files)
        self._claim = Claim(self.files, job, path)
        self._number = 0
        self._old: set[str] | None = None
        self._kept: set[str] = set()

    def begin(self) -> dict[int, ShardRecord]:
        """Claim the folder, and clear away what other jobs left unfinished. Gives the shards that this job left."""
        self._claim.take()
        # Again, since another writer may have finished in the meantime.
        present = replaceable_files(self.files.root, self._overwrite)
        self._number = max(names.manifest_numbers(present), default=0) + 1
        resumed = self._claim.noted(partial(_is_intact, self.files))
        self._kept = {name for shard in resumed.values() for name in _names_of(shard)}
        self._old = self._old_files(present)
        self._remove(set(present) - self._old - self._kept)
        return resumed

    def keep(self, shard: ShardRecord) -> None:
        if self._claim.note(shard):
            self._kept.update(_names_of(shard))

    def commit(self, manifest: bytes, needed: Collection[str]) -> None:
        """Publish the manifest, then remove every file of gtpipe's that it does not need."""
        present = self._own_files()
        # Some network drives do not share locks between machines.
        if max(names.manifest_numbers(present), default=0) >= self._number:
            raise lost_race(self.files)
        if missing := set(needed) - present:
            raise removed_meanwhile(self.files, min(missing))
        self._check_unedited()
        if not self.files.publish(names.manifest_file(self._number), manifest):
            raise lost_race(self.files)
        self._remove(present.union(self._old or ()).difference(needed))

    def end(self, keeps_shards: bool) -> None:
        """Remove what this writer made, unless a manifest is out, and give up the claim."""
        try:
            if self._old is not None and not self._is_published():
                self._remove(self._own_files() - self._old - (self._kept if keeps_shards else set()))
        finally:
            self._claim.release()

    def _own_files(self) -> set[str]:
        return set(filter(names.WRITTEN_BY_GTPIPE.fullmatch, self.files.list()))

    def _old_files(self, present: list[str]) -> set[str]:
        """Those of the dataset or the export that is being replaced."""
        others = {name for name in present if not names.WRITTEN_BY_GTPIPE.fullmatch(name)}
        manifests = set(filter(names.MANIFEST.fullmatch, present))
        if self._was_unfinished and not any(map(self.files.read, manifests)):
            return others | manifests
        try:
            shards = load_manifest(self.files).shards
        except DataError:  # nothing says which files it needs
            return {name for name in present if not names.MARKER.fullmatch(name)}
        return others | manifests | {file.name for shard in shards for file in shard.files}

    def _remove(self, files: Iterable[str]) -> None:
        remove(self.files.delete, set(files) - {names.LOCK})
        self.files.prune()

    def _is_published(self) -> bool:
        # Looked up rather than remembered: an interrupt can come between publishing and taking note of it.
        numbers = names.manifest_numbers(self.files.list(names.MANIFESTS))
        return any(self.files.read(names.manifest_file(number)) for number in numbers if number >= self._number)


def _is_intact(files: LocalFiles, shard: ShardRecord) -> bool:
    return all(map(files.is_intact, files_of(shard)))


def _names_of(shard: ShardRecord) -> list[str]:
    return [names.journal_file(shard.number), *(file.name for file in files_of(shard))]
