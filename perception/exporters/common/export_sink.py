"""Any export format as a sink. Its files are staged, and take the destination's place when all are there."""

import contextlib
import functools
import json
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future
from typing import Any

import xxhash

from gtpipe.errors import DataError
from gtpipe.perception.dataset import Row
from gtpipe.perception.exporters.common.exporter import Exporter
from gtpipe.perception.exporters.common.file_names import is_safe_path
from gtpipe.perception.io.buckets.concurrency import start
from gtpipe.perception.io.storage import Storage, StoredFile
from gtpipe.perception.model.captures import Captures, ParallelMap, Skipped
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.store import names
from gtpipe.perception.store.emptiness import check_not_emptied, has_objects, lacks_objects
from gtpipe.perception.store.journal import ShardRecord
from gtpipe.perception.store.placement import clash
from gtpipe.perception.store.sink import OnDamage, Sink, stop
from gtpipe.perception.store.transaction import Transaction

# Threads that write the same name, in whichever shard, take the same lock.
_NAME_LOCKS = [threading.Lock() for _ in range(64)]


class ExportSink(Sink):
    """Writes one export. Each shard has a log with a line for each capture: its files, and the exporter's record."""

    def __init__(self, path: Location, schema: Schema, exporter: Exporter, *, overwrite: bool, job: str | None) -> None:
        super().__init__(Transaction(path, _shard_files, overwrite=overwrite, job=job, is_export=True))
        self._destination, self._shared_folder = self._transaction.destination, self._transaction.shared_folder
        self._schema, self._exporter, self.notes = schema, exporter, exporter.notes

    def __getstate__(self) -> dict[str, Any]:
        # Another process may die in the middle of a file while the job goes on, so its files are kept apart.
        return super().__getstate__() | {"_shared_folder": None}

    def write_shard(
        self, number: int, batches: Iterable[Captures], parallel_map: ParallelMap, on_damage: OnDamage = stop
    ) -> ShardRecord:
        own_folder = names.STAGE + names.new_shard(number, self._writer)
        stage = _Stage(self._storage, self._shared_folder or own_folder, self._destination.root)
        rows, found_objects = 0, False
        with contextlib.closing(self._storage.create(f"{own_folder}.jsonl")) as log:
            for batch in batches:
                try:
                    lines = parallel_map(functools.partial(self._export, stage, batch), range(len(batch)))
                finally:
                    stage.wait()
                exported = []
                for row, line in enumerate(lines):
                    if isinstance(line, DataError):
                        on_damage(batch.key(row), line)
                    else:
                        log.write(line)
                        exported.append(row)
                rows += len(exported)
                found_objects = found_objects or has_objects(self._schema, batch.take(exported))
                del batch  # or two batches of pixels would be held while the next is made
            return ShardRecord(number, rows, log.finish(), has_objects=found_objects)

    def commit(
        self,
        shards: Sequence[ShardRecord],
        *,
        provenance: Sequence[Mapping[str, Any]] = (),
        skipped: Sequence[Skipped] = (),
    ) -> Schema:
        check_not_emptied(self._destination, self._schema, shards)
        self._exporter.skipped = skipped
        shards = sorted(shards, key=lambda shard: shard.number)
        finish = functools.partial(self._finish, shards)
        self.bytes_written = self._transaction.commit_export(shards, finish, lacks_objects(self._schema, shards))
        return self._exporter.schema

    def _export(self, stage: "_Stage", batch: Captures, row: int) -> bytes | DataError:
        """Stage a capture's files, and return its line of the log."""
        try:
            files, record = self._exporter.export(Row(self._schema, batch, row))
        except DataError as error:
            return error
        written = [stage.write(name, content) for name, content in files.items()]
        return json.dumps([written, record]).encode() + b"\n"

    def _finish(self, shards: Sequence[ShardRecord], folder: str) -> Iterator[StoredFile]:
        """Yield the captures' files, and then those that are about all captures, which are written into `folder`."""

        def records() -> Iterator[Any]:
            return (record for shard in shards for _, record in _log(self._storage, shard))

        for shard in shards:
            yield from _logged_files(self._storage, shard)
        for name, parts in self._exporter.finish(records):
            yield self._storage.write(_staged(folder, name), parts)


class _Stage:
    """Writes one shard's files into a folder, from any thread. A name may come again with the same bytes."""

    def __init__(self, storage: Storage, folder: str, destination: Location) -> None:
        self._storage, self._folder, self._destination = storage, folder, destination
        self._written: dict[str, StoredFile] = {}
        self._uploads: list[Future[StoredFile]] = []

    def write(self, name: str, content: bytes) -> StoredFile:
        path, storage = _staged(self._folder, name), self._storage
        with _NAME_LOCKS[hash(name.casefold()) % len(_NAME_LOCKS)]:
            if storage.is_local:
                # The disk is asked, since other shards share the folder, and since it may ignore case.
                if not storage.has(path):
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


def _log(storage: Storage, shard: ShardRecord) -> Iterator[Any]:
    with storage.open(StoredFile(*shard.details)) as lines:
        yield from map(json.loads, lines)


def _logged_files(storage: Storage, shard: ShardRecord) -> Iterator[StoredFile]:
    return (StoredFile(*file) for files, _ in _log(storage, shard) for file in files)


def _shard_files(storage: Storage, shard: ShardRecord) -> Iterator[StoredFile]:
    yield StoredFile(*shard.details)
    yield from _logged_files(storage, shard)
