"""The journal of a job's finished shards, from which the same job resumes after an interruption."""

import json
from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import xxhash

from gtpipe.errors import DataError
from gtpipe.perception.io.locations import read_each
from gtpipe.perception.io.storage import Storage
from gtpipe.perception.model.captures import Skipped
from gtpipe.perception.store import names

# A new number keeps a job from resuming from entries that it would misread, or from shards whose cells it would cut
# in another way.
_VERSION = 7


class ShardRecord(NamedTuple):
    """A written shard, as the journal records it and a commit takes it."""

    number: int
    name: str
    """The name that it has in the names of its files."""
    rows: int
    details: Any
    """JSON that only the sink understands."""
    skipped: Sequence[Skipped] = ()
    splits: Sequence[tuple[str, int, Sequence[str]]] = ()
    """Each split's name, its rows here, and their classes."""
    counts: Mapping[str, int] = {}
    """What the steps counted, by the words of its note."""
    has_objects: bool = False


class Journal:
    """A small file for each finished shard. `job` stands for all that decides the output."""

    def __init__(self, storage: Storage, job: str) -> None:
        self._storage, self._job = storage, job

    def add(self, shard: ShardRecord) -> None:
        """Record a finished shard."""
        body = json.dumps(shard).encode()
        self._storage.write(names.journal_file(shard.number), [self._checksum(body), b"\n", body])

    def shards(self) -> list[ShardRecord]:
        """Read the shards that this job has recorded."""
        entries = filter(names.JOURNAL.fullmatch, self._storage.list(deep=False))
        return [shard for shard in read_each(self._storage.root, self._read, entries) if shard]

    def _read(self, name: str) -> ShardRecord | None:
        try:
            checksum, _, body = self._storage.read(name).partition(b"\n")
        except DataError:  # another writer has just removed it
            return None
        if checksum != self._checksum(body):
            return None
        shard = ShardRecord(*json.loads(body))
        return shard._replace(skipped=[Skipped(*each) for each in shard.skipped])

    def _checksum(self, body: bytes) -> bytes:
        """Hash an entry with its job, so that one that is cut off and one of another job fail the same test."""
        return xxhash.xxh3_128_hexdigest(f"{_VERSION} {self._job}\n".encode() + body).encode()
