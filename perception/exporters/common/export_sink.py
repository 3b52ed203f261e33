"""Any export format as a sink. Its files are staged, and take the destination's place when all are there."""

import contextlib
import functools
import json
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gtpipe.errors import DataError
from gtpipe.perception.dataset import Row
from gtpipe.perception.exporters.common.exporter import Exporter, is_safe_path
from gtpipe.perception.io.locations import Location
from gtpipe.perception.model.captures import Captures, ParallelMap, Skipped
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.store import names
from gtpipe.perception.store.emptiness import check_not_emptied, has_objects, lacks_objects
from gtpipe.perception.store.export_list import NO_OBJECTS, list_line
from gtpipe.perception.store.files import Files, StoredFile
from gtpipe.perception.store.sink import OnDamage, ShardRecord, Sink, stop


class Stage(ABC):
    """The folder among the unfinished work that takes a shard's files."""

    def __init__(self, work: Files, folder: str, destination: Location) -> None:
        self._work, self._folder, self._destination = work, folder, destination

    def path(self, name: str) -> str:
        return _staged(self._folder, name)

    @abstractmethod
    def write(self, name: str, content: bytes) -> StoredFile:
        """From any thread. A name may come again with the same bytes."""

    def wait(self) -> None:
        """Until all that `write` was given is written."""
        return None


class ExportSink(Sink):
    """Each shard has a log, with a line for each capture: the files written, and the exporter's record."""

    def __init__(self, path: Location, work: Files, writer: str, schema: Schema, exporter: Exporter) -> None:
        self._path, self._work, self._writer, self._schema, self._exporter = path, work, writer, schema, exporter
        self.notes = exporter.notes

    def write_shard(
        self, number: int, batches: Iterable[Captures], parallel_map: ParallelMap, on_damage: OnDamage = stop
    ) -> ShardRecord:
        rows, name = 0, names.new_shard(number, self._writer)
        stage, found_objects = self._stage(name), False
        with contextlib.closing(self._work.create(f"{name}.jsonl")) as log:
            for batch in batches:
                try:
                    lines = parallel_map(functools.partial(self._export, stage, batch), range(len(batch)))
                finally:
                    stage.wait()
                for row, line in enumerate(lines):
                    if isinstance(line, DataError):
                        on_damage(batch.key(row), line)
                    else:
                        log.write(line)
                        rows += 1
                if not found_objects:
                    exported = [row for row, line in enumerate(lines) if not isinstance(line, DataError)]
                    found_objects = has_objects(self._schema, batch.take(exported))
                del batch  # or two batches of pixels would be held while the next is made
            return ShardRecord(number, rows, log.finish(), has_objects=found_objects)

    def commit(
        self,
        shards: Sequence[ShardRecord],
        *,
        provenance: Sequence[Mapping[str, Any]] = (),
        skipped: Sequence[Skipped] = (),
    ) -> Schema:
        check_not_emptied(Files.at(self._path), self._schema, shards)
        self._lacks_objects = lacks_objects(self._schema, shards)
        self._exporter.skipped = skipped
        self._commit(sorted(shards, key=lambda shard: shard.number))
        return self._exporter.schema

    @abstractmethod
    def _stage(self, shard_name: str) -> Stage: ...

    @abstractmethod
    def _commit(self, shards: Sequence[ShardRecord]) -> None: ...

    def _export(self, stage: Stage, batch: Captures, row: int) -> bytes | DataError:
        try:
            files, record = self._exporter.export(Row(self._schema, batch, row))
        except DataError as error:
            return error
        written = [stage.write(name, content) for name, content in files.items()]
        return json.dumps([written, record]).encode() + b"\n"

    def _finished_files(self, shards: Sequence[ShardRecord], folder: str) -> Iterator[StoredFile]:
        """The shards' files, and then those that are about all of them, which are written in `folder`."""

        def records() -> Iterator[Any]:
            return (record for shard in shards for _, record in self._log(shard))

        for shard in shards:
            yield from self._files_of(shard)
        for name, parts in self._exporter.finish(records):
            yield self._work.write(_staged(folder, name), parts)

    def _write_list(self, folder: str, files: Iterable[StoredFile]) -> None:
        def lines() -> Iterator[bytes]:
            for file in files:
                self.bytes_written += file.size
                yield list_line(file._replace(name=exported_name(file)))
            if self._lacks_objects:
                yield NO_OBJECTS

        self._work.write(f"{folder}/{names.EXPORT_LIST}", lines())

    def _files_of(self, shard: ShardRecord) -> Iterator[StoredFile]:
        return (StoredFile(*file) for files, _ in self._log(shard) for file in files)

    def _log(self, shard: ShardRecord) -> Iterator[Any]:
        with self._work.open(StoredFile(*shard.details)) as lines:
            yield from map(json.loads, lines)


def exported_name(file: StoredFile) -> str:
    return file.name.partition("/")[2]


def clash(destination: Location, name: str) -> DataError:
    return DataError(f"Two different files would both be {destination / name}. Rename one in the source.")


def _staged(folder: str, name: str) -> str:
    if not is_safe_path(name):
        raise DataError(f"{name!r} cannot name a file of the export. Rename it in the source.")
    return f"{folder}/{name}"
