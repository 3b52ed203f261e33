"""An export in a bucket, where nothing can be renamed.

Each shard's files are staged inside the destination. A commit then names the shards, and the store copies their
files into place. Whoever finds a commit whose files are still staged can finish that.
"""

import json
import threading
from collections.abc import Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Future

import xxhash

from gtpipe.errors import DataError
from gtpipe.perception.exporters.common.export_sink import ExportSink, Stage, clash, exported_name
from gtpipe.perception.exporters.common.exporter import Exporter
from gtpipe.perception.io.buckets.concurrency import concurrently, start
from gtpipe.perception.io.buckets.path import BucketPath
from gtpipe.perception.io.locations import Location
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.store import names
from gtpipe.perception.store.bucket_files import BucketFiles
from gtpipe.perception.store.bucket_lock import BucketClaim
from gtpipe.perception.store.contents import remove
from gtpipe.perception.store.export_list import ExportCommit, read_list
from gtpipe.perception.store.files import Files, StoredFile
from gtpipe.perception.store.sink import ShardRecord


class BucketExport(ExportSink):
    _of_the_claimant = ("_claim",)

    def __init__(
        self, path: BucketPath, schema: Schema, exporter: Exporter, *, overwrite: bool, job: str | None
    ) -> None:
        self._files, self._job = BucketFiles(path), job
        self._claim = BucketClaim(self._files, overwrite, job)
        self.witness = self._claim.witness
        super().__init__(path, BucketFiles(path / names.STAGE), self._claim.writer, schema, exporter)

    def _begin(self) -> None:
        self.resumed = self._claim.begin(self._is_whole)

    def _end(self, keeps_shards: bool) -> None:
        self._claim.end(keeps_shards)

    def keep(self, shard: ShardRecord) -> None:
        self._claim.keep(shard, _name_of(shard))

    def _stage(self, shard_name: str) -> Stage:
        return _Uploads(self._work, shard_name, self._path)

    def _commit(self, shards: Sequence[ShardRecord]) -> None:
        last, needed = names.new_shard(len(shards), self._writer), set()
        checksums: dict[str, int] = {}

        def checked(files: Iterable[StoredFile]) -> Iterator[StoredFile]:
            for file in files:
                if checksums.setdefault(exported_name(file), file.checksum) != file.checksum:
                    raise clash(self._path, exported_name(file))
                needed.add(names.STAGE + file.name)
                yield file

        try:
            self._write_list(last, checked(self._finished_files(shards, last)))
        except DataError:
            self._claim.check_not_lost()  # the winner removes the others' logs
            raise
        commit = self._claim.interrupted or ExportCommit(self._job, [*map(_name_of, shards), last])
        name = names.export_commit_file(self._claim.number)
        self._put_in_place(commit, self._claim.commit(name, json.dumps(commit._asdict()).encode(), needed))

    def _put_in_place(self, commit: ExportCommit, present: set[str]) -> None:
        files, shards = self._files, set(commit.shards)
        staged = {name for name in present if name.startswith(names.STAGE) and names.shard_of(name) in shards}
        marks = set(filter(names.MARKER.fullmatch, present))
        sources = {name.split("/", 2)[2]: name for name in staged - {commit.staged_list} if name.count("/") > 1}
        # Only the files that are about all captures can be too large for one request.
        sizes = files.sizes(commit.staged_list.removesuffix(names.EXPORT_LIST))

        def copy(source: str, name: str) -> None:
            files.copy(source, sizes.get(source, 0), name)

        try:
            if wanted := set(read_list(files, commit.staged_list)):
                # Other programs read no list, so an old file that stays is not harmless.
                remove(files.delete_or_raise, present - staged - marks - wanted)
                for _ in concurrently(lambda name: copy(sources[name], name), sources):
                    pass
                copy(commit.staged_list, names.EXPORT_LIST)
        except DataError:
            if files.has(commit.staged_list):  # otherwise another run of this job has finished it
                raise
        files.delete_or_raise(commit.staged_list)
        files.delete(*staged, *marks)

    def _is_whole(self, shard: ShardRecord, sizes: Mapping[str, int]) -> bool:
        def is_there(file: StoredFile) -> bool:
            return sizes.get(names.STAGE + file.name) == file.size

        return is_there(StoredFile(*shard.details)) and all(map(is_there, self._files_of(shard)))


class _Uploads(Stage):
    """The threads that compute do not wait for the network."""

    def __init__(self, work: Files, folder: str, destination: Location) -> None:
        super().__init__(work, folder, destination)
        self._lock = threading.Lock()
        self._checksums: dict[str, int] = {}
        self._under_way: list[Future[StoredFile]] = []

    def write(self, name: str, content: bytes) -> StoredFile:
        file = StoredFile(self.path(name), len(content), xxhash.xxh3_64_intdigest(content))
        with self._lock:
            if name not in self._checksums:
                self._under_way.append(start(self._work.write, file.name, [content]))
            if self._checksums.setdefault(name, file.checksum) != file.checksum:
                raise clash(self._destination, name)
        return file

    def wait(self) -> None:
        uploads, self._under_way = self._under_way, []
        if errors := list(filter(None, [upload.exception() for upload in uploads])):
            raise errors[0]


def _name_of(shard: ShardRecord) -> str:
    return StoredFile(*shard.details).name.partition(".")[0]
