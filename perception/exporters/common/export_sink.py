"""Any export format as a sink. Its files are staged, and take the destination's place when all are there."""

import contextlib
import functools
import itertools
import json
import threading
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import Future
from typing import Any

import xxhash

from gtpipe.errors import DataError, StorageError
from gtpipe.perception.dataset import Row
from gtpipe.perception.exporters.common.exporter import Exporter
from gtpipe.perception.exporters.common.file_names import is_safe_path
from gtpipe.perception.io.buckets.concurrency import start
from gtpipe.perception.io.source_files import parse_json
from gtpipe.perception.io.storage import Storage, StoredFile
from gtpipe.perception.model.captures import Captures, ParallelMap, Skipped
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.store import names
from gtpipe.perception.store.journal import ShardRecord
from gtpipe.perception.store.placement import clash
from gtpipe.perception.store.sink import OnDamage, Sink, has_objects, stop, without_damaged
from gtpipe.perception.store.transaction import Transaction

# Threads that write the same name, in whichever shard, take the same lock.
_NAME_LOCKS = [threading.Lock() for _ in range(64)]


class ExportSink(Sink):
    """Writes one export.

    Each shard has a log with a line for each capture: its files and its record as JSON, a tab, and its attachment.
    """

    def __init__(self, path: Location, schema: Schema, exporter: Exporter, *, overwrite: bool, job: str | None) -> None:
        super().__init__(schema, Transaction(path, _shard_files, overwrite=overwrite, job=job, is_export=True))
        self._destination, self._shared_folder = self._transaction.destination, self._transaction.shared_folder
        self._exporter, self.notes, self.seldom_read = exporter, exporter.notes, exporter.seldom_read
        self._is_copy = False

    def __getstate__(self) -> dict[str, Any]:
        # A process that may die in the middle of a file while the job goes on keeps its files apart.
        shared_folder = None if self.is_retried else self._shared_folder
        return super().__getstate__() | {"_shared_folder": shared_folder, "_is_copy": True}

    def write_shard(
        self, number: int, batches: Iterable[Captures], parallel_map: ParallelMap, on_damage: OnDamage = stop
    ) -> ShardRecord:
        name = names.new_shard(number, self._writer)
        own_folder = names.STAGE + name
        if self._is_copy:
            stage = _Stage(self._storage, own_folder, self._destination.root, first_choice=self._shared_folder)
        else:
            stage = _Stage(self._storage, self._shared_folder or own_folder, self._destination.root)
        rows, found_objects = 0, False
        with contextlib.closing(self._storage.create(f"{own_folder}.jsonl")) as log:
            for batch in batches:
                try:
                    results = parallel_map(functools.partial(self._export, stage, batch), range(len(batch)))
                finally:
                    stage.wait()
                batch, lines = without_damaged(batch, results, on_damage)
                log.write(b"".join(lines))
                rows += len(lines)
                found_objects = found_objects or has_objects(self._schema, batch)
                del batch  # or two batches of pixels would be held while the next is made
            splits = [(split, 0, [label]) for split, label in sorted(stage.classes)]
            return ShardRecord(number, name, rows, log.finish(), splits=splits, has_objects=found_objects)

    def _commit(
        self, shards: Sequence[ShardRecord], provenance: Provenance, skipped: Sequence[Skipped], lacks_objects: bool
    ) -> Schema:
        self._exporter.skipped = skipped
        finish = functools.partial(self._finish, shards)
        self._transaction.commit_export(shards, finish, lacks_objects)
        return self._exporter.schema

    def _export(self, stage: "_Stage", batch: Captures, row: int) -> bytes | DataError:
        """Stage a capture's files, and return its line of the log."""
        try:
            files, record, classes, attachment = self._exporter.export(Row(self._schema, batch, row))
        except DataError as error:
            return error
        stage.classes.update(classes)
        written = [stage.write(name, content) for name, content in files.items()]
        return b"%b\t%b\n" % (json.dumps([written, record]).encode(), attachment)

    def _finish(self, shards: Sequence[ShardRecord], folder: str) -> Iterator[StoredFile]:
        """Yield the captures' files, and then those that are about all captures, which are written into `folder`."""

        def records() -> Iterator[tuple[Any, bytes]]:
            return ((record, attachment) for shard in shards for _, record, attachment in _log(self._storage, shard))

        def placed(file: StoredFile) -> StoredFile:
            if not (name := self._exporter.renamed.get(names.exported_name(file.name))):
                return file
            moved = self._storage.write(_staged(folder, name), [self._storage.read(file.name)])
            if self._storage.is_local:  # in a bucket, another writer may be using the shard
                self._storage.delete(file.name, or_raise=True)
            return moved

        self._exporter.renamed = self._exporter.new_names(records)
        of_captures = (placed(file) for shard in shards for file in _logged_files(self._storage, shard))
        of_all = (self._storage.write(_staged(folder, name), parts) for name, parts in self._exporter.finish(records))
        for file in itertools.chain(of_captures, of_all):
            self.bytes_written += file.size
            yield file


class _Stage:
    """Writes one shard's files into a folder, from any thread. A name may come again with the same bytes.

    `first_choice` is a folder that other processes write too. A file goes there unless its name is taken, perhaps by a
    file that is not yet whole. The commit then compares the two.
    """

    def __init__(self, storage: Storage, folder: str, destination: Location, first_choice: str | None = None) -> None:
        self._storage, self._folder, self._destination, self._first_choice = storage, folder, destination, first_choice
        self.classes: set[tuple[str, str]] = set()
        """Every `Piece.classes` of the shard."""
        self._written: dict[str, StoredFile] = {}
        self._uploads: list[Future[StoredFile]] = []

    def write(self, name: str, content: bytes) -> StoredFile:
        if self._first_choice:
            try:
                return self._storage.write(_staged(self._first_choice, name), [content])
            except StorageError as error:
                if not isinstance(error.__context__, FileExistsError):
                    raise
        path, storage = _staged(self._folder, name), self._storage
        with _NAME_LOCKS[hash(name.casefold()) % len(_NAME_LOCKS)]:
            if storage.is_local:
                # The disk is asked, since other shards share the folder, and since it may ignore case.
                if not storage.stat(path):
                    return storage.write(path, [content])
                earlier = _described(path, storage.read(path))
            elif name in self._written:
                earlier = self._written[name]
            else:
                self._uploads.append(start(storage.write, path, [content]))  # computing does not wait for the network
                return self._written.setdefault(name, _described(path, content))
        if earlier != _described(path, content):
            raise clash(self._destination, name)
        return earlier

    def wait(self) -> None:
        """Wait until every upload has ended, and raise the first error."""
        uploads, self._uploads = self._uploads, []
        errors = [error for upload in uploads if (error := upload.exception())]
        if errors:
            raise errors[0]


def _described(name: str, content: bytes) -> StoredFile:
    return StoredFile(name, len(content), xxhash.xxh3_64_intdigest(content))


def _staged(folder: str, name: str) -> str:
    if not is_safe_path(name):
        raise DataError(f"{name!r} cannot name a file of the export. Rename it in the source.")
    return f"{folder}/{name}"


def _log(storage: Storage, shard: ShardRecord) -> Iterator[tuple[Any, Any, bytes]]:
    """Yield each capture's files, record and attachment."""
    with storage.open(StoredFile(*shard.details)) as lines:
        for line in lines:
            tab = line.index(b"\t")
            files, record = parse_json(line[:tab])
            yield files, record, line[tab + 1 : -1]


def _logged_files(storage: Storage, shard: ShardRecord) -> Iterator[StoredFile]:
    return (StoredFile(*file) for files, _, _ in _log(storage, shard) for file in files)


def _shard_files(storage: Storage, shard: ShardRecord) -> Iterator[StoredFile]:
    yield StoredFile(*shard.details)
    yield from _logged_files(storage, shard)
