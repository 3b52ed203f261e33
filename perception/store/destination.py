"""The folder that a writer works in: who may write there, the commit, and tidying up.

New files have fresh names and the manifest comes last, so the old dataset is whole until the new one is.
"""

import json
import os
import secrets
from collections.abc import Collection, Iterable
from pathlib import Path

from gtpipe.errors import DataError, DestinationExistsError
from gtpipe.perception.sink import ShardRecord
from gtpipe.perception.store import names
from gtpipe.perception.store.claim import Claim
from gtpipe.perception.store.files import Files, StoredFile
from gtpipe.perception.store.manifest import is_unfinished, load_manifest, shard_from_json


class Destination:
    """A dataset's folder, from `begin` to `end`."""

    def __init__(self, path: Path, overwrite: bool, job: str | None) -> None:
        present = replaceable_files(path, overwrite)
        # Waiting for the disk is slow, and a power cut can lose only what is being replaced.
        self.files = Files(path, durable=overwrite and bool(present))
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
        resumed = self._claim.noted(lambda shard: all(map(self.files.is_intact, files_of(shard))))
        self._kept = {name for shard in resumed.values() for name in _names_of(shard)}
        self._old = self._old_files(present)
        self._remove(set(present) - self._old - self._kept)
        return resumed

    @staticmethod
    def new_shard_name(number: int) -> str:
        """A name that is this attempt's alone."""
        return f"{number:06}-{secrets.token_hex(8)}"

    def keep(self, shard: ShardRecord) -> None:
        if self._claim.note(shard):
            self._kept.update(_names_of(shard))

    def commit(self, manifest: bytes, needed: Collection[str]) -> None:
        """Publish the manifest, then remove every file of gtpipe's that it does not need."""
        present = self._own_files()
        # Some network drives do not share locks between machines.
        if max(names.manifest_numbers(present), default=0) >= self._number:
            raise self._lost_race()
        if missing := set(needed) - present:
            raise DataError(
                f"{self.files.root / min(missing)} was removed while the dataset was being written. "
                "Run the command again."
            )
        if not self.files.publish(names.manifest_file(self._number), manifest):
            raise self._lost_race()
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
        # Manifests go first, so that none is left without its files; last goes what marks the rest as gtpipe's.
        def turn(name: str) -> int:
            return -1 if name.startswith(names.MANIFESTS) else int(name == names.EXPORT_LIST)

        for name in sorted(set(files) - {names.LOCK}, key=turn):
            self.files.delete(name)
        self.files.prune()

    def _is_published(self) -> bool:
        # Looked up rather than remembered: an interrupt can come between publishing and taking note of it.
        numbers = names.manifest_numbers(self.files.list(names.MANIFESTS))
        return any(self.files.read(names.manifest_file(number)) for number in numbers if number >= self._number)

    def _lost_race(self) -> DestinationExistsError:
        return DestinationExistsError(
            f"Another run finished writing {self.files.root} first, so this one's output was dropped. "
            "Choose another destination, or run again with --overwrite."
        )


def files_of(shard: ShardRecord) -> list[StoredFile]:
    return shard_from_json(shard.details["shard"]).files if shard.rows else []


def _names_of(shard: ShardRecord) -> list[str]:
    return [names.journal_file(shard.number), *(file.name for file in files_of(shard))]


def replaceable_files(path: Path, overwrite: bool) -> list[str]:
    """The files that are there. Raises unless they may be replaced."""
    files = Files(path)
    if os.path.lexists(files.root) and not os.path.isdir(files.root):  # noqa: PTH112 - Path.is_dir can raise
        raise DestinationExistsError(f"{files.root} exists and is not a folder. Choose another destination.")
    exported, present = _exported_files(files), []
    for name in files.list():
        if name in exported or names.WRITTEN_BY_GTPIPE.fullmatch(name):
            present.append(name)
        elif not names.LITTER.fullmatch(name):
            raise _foreign(files, name)
    manifests = [name for name in present if names.MANIFEST.fullmatch(name)]
    is_finished = exported or any(map(files.read, manifests)) or not is_unfinished(files)
    if present and is_finished and not overwrite:
        raise DestinationExistsError(
            f"{files.root} already holds a dataset. Pass --overwrite to replace it, or choose another destination."
        )
    if present and present == manifests:
        # Unlike the other names, this one could be another program's.
        try:
            load_manifest(files)
        except DataError:
            raise _foreign(files, present[0]) from None
    return present


def _exported_files(files: Files) -> set[str]:
    """What an export says that it consists of."""
    try:
        with (files.root / names.EXPORT_LIST).open("rb") as lines:
            return {names.EXPORT_LIST, *map(json.loads, lines)}
    except (OSError, ValueError, TypeError, RecursionError):
        return set()


def _foreign(files: Files, name: str) -> DestinationExistsError:
    return DestinationExistsError(
        f"{files.root} holds {name}, which gtpipe did not write, and --overwrite replaces only what it did. "
        "Choose another destination, or empty this one yourself."
    )
