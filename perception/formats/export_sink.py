"""Any export format as a sink. The folder is built beside the destination, and takes its place when whole."""

import contextlib
import functools
import json
import os
import shutil
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import xxhash

from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.captures import Captures, ParallelMap, Skipped
from gtpipe.perception.dataset import Row
from gtpipe.perception.formats.exporter import Exporter, is_safe_path, name_part
from gtpipe.perception.formats.files import storage_errors
from gtpipe.perception.schema import Schema
from gtpipe.perception.sink import OnDamage, ShardRecord, Sink, stop
from gtpipe.perception.store import names
from gtpipe.perception.store.claim import Claim
from gtpipe.perception.store.destination import replaceable_files
from gtpipe.perception.store.files import Files, StoredFile, unwritable

_NEW, _OLD, _TRASH = "new", "old", "trash"
_NAME_LOCKS = [threading.Lock() for _ in range(64)]


class ExportSink(Sink):
    """Each shard has a log, with a line for each capture: the files written, and the exporter's record."""

    _of_the_claimant = "_claim", "_kept"

    def __init__(self, path: Path, schema: Schema, exporter: Exporter, *, overwrite: bool, job: str | None) -> None:
        self._path = path = Path(os.path.realpath(path))
        if os.path.ismount(path) or Path.cwd().is_relative_to(path):
            raise ArgumentError(
                f"An export replaces {path} as a whole, which cannot be done to the current folder or a drive. "
                "Name a folder inside it."
            )
        self._schema, self._exporter, self._overwrite = schema, exporter, overwrite
        self.notes = exporter.notes
        durable = bool(replaceable_files(path, overwrite))
        self._work = Files(path.with_name(f".{name_part(path.name)}.gtpipe-unfinished"), durable)
        self._claim = Claim(self._work, job, path)
        self._kept: dict[int, ShardRecord] | None = None
        self.witness = self._work.root / names.LOCK

    def _begin(self) -> None:
        self._claim.take()
        self._restore_old()
        replaceable_files(self._path, self._overwrite)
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

    def write_shard(
        self, number: int, batches: Iterable[Captures], parallel_map: ParallelMap, on_damage: OnDamage = stop
    ) -> ShardRecord:
        rows = 0
        with contextlib.closing(self._work.create(f"{number:06}.jsonl")) as log:
            for batch in batches:
                for row, line in enumerate(parallel_map(functools.partial(self._export, batch), range(len(batch)))):
                    if isinstance(line, DataError):
                        on_damage(batch.key(row), line)
                    else:
                        log.write(line)
                        rows += 1
                del batch  # or two batches of pixels would be held while the next is made
            return ShardRecord(number, rows, log.finish())

    def commit(
        self,
        shards: Sequence[ShardRecord],
        *,
        provenance: Sequence[Mapping[str, Any]] = (),
        skipped: Sequence[Skipped] = (),
    ) -> Schema:
        shards = sorted(shards, key=lambda shard: shard.number)
        self._exporter.skipped = skipped

        def records() -> Iterator[Any]:
            return (record for shard in shards for _, record in self._log(shard))

        def listing() -> Iterator[bytes]:
            last = (self._work.write(_in_new(name), parts) for name, parts in self._exporter.finish(records))
            for files in (*map(self._files_of, shards), last):
                for file in files:
                    self.bytes_written += file.size
                    yield json.dumps(file.name.removeprefix(f"{_NEW}/")).encode() + b"\n"

        self._work.write(f"{_NEW}/{names.EXPORT_LIST}", listing())
        self._swap()
        return self._exporter.schema

    def _export(self, batch: Captures, row: int) -> bytes | DataError:
        try:
            files, record = self._exporter.export(Row(self._schema, batch, row))
        except DataError as error:
            return error
        written = [self._write(name, content) for name, content in files.items()]
        return json.dumps([written, record]).encode() + b"\n"

    def _write(self, name: str, content: bytes) -> StoredFile:
        path = _in_new(name)
        with _NAME_LOCKS[hash(name.casefold()) % len(_NAME_LOCKS)]:
            if not os.path.lexists(self._work.root / path):
                return self._work.write(path, [content])
            if self._work.read(path) != content:
                raise DataError(f"Two different files would both be {self._path / name}. Rename one in the source.")
        return StoredFile(path, len(content), xxhash.xxh3_64_intdigest(content))

    def _swap(self) -> None:
        # Again: what was put there during the run must not be lost.
        present = replaceable_files(self._path, self._overwrite)
        if names.LOCK in present:
            other = Claim(Files(self._path), None, self._path)
            other.take()  # raises if a dataset is being written there right now
            other.release()
        try:
            if self._path.exists():
                self._path.rename(self._work.root / _OLD)
            (self._work.root / _NEW).rename(self._path)
        except OSError as error:
            raise unwritable(self._path, error) from error
        self._kept = {}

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

    def _files_of(self, shard: ShardRecord) -> Iterator[StoredFile]:
        return (StoredFile(*file) for files, _ in self._log(shard) for file in files)

    def _log(self, shard: ShardRecord) -> Iterator[Any]:
        path = self._work.root / StoredFile(*shard.details).name
        with storage_errors(path), path.open("rb") as lines:
            yield from map(json.loads, lines)


def _in_new(name: str) -> str:
    if not is_safe_path(name):
        raise DataError(f"{name!r} cannot name a file of the export. Rename it in the source.")
    return f"{_NEW}/{name}"
