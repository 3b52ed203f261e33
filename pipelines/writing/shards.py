"""Shards, the unit of work: cutting a source into them, writing one, and keeping track of those that are done."""

import functools
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gtpipe._integers import ceil_div
from gtpipe.errors import DataError
from gtpipe.perception.exporters.common.exporter import Unusable
from gtpipe.perception.io.source_files import DamagedFileError
from gtpipe.perception.model.captures import Captures, ParallelMap, Progress, Skipped, Source
from gtpipe.perception.store.journal import ShardRecord
from gtpipe.perception.store.sink import Sink
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.runtime.backend import Backend
from gtpipe.pipelines.runtime.resources import work_of
from gtpipe.pipelines.runtime.runner import Runner, bytes_per_capture, stop
from gtpipe.pipelines.runtime.threads import ThreadPool
from gtpipe.pipelines.trace.gaps import NoFrameSize
from gtpipe.pipelines.writing import balance

BECAUSE_STRICT = "This is an error because of `strict=True`."

# Decoded bytes. A shard bounds a file, and the work that an interruption loses.
_SHARD_BYTES = 4 << 30
_SHARD_ROWS = range(32, 16384)
# A small dataset is still cut into this many shards, so that several can be under way at once.
_FEWEST_SHARDS = 12
# A larger one is cut into as many as keep all worker processes busy to the end, if each is worth a task.
_SHARDS_FOR_PROCESSES = 128
_LEAST_SHARD_WORK = 32 << 20
# Beyond this, shards grow instead, since every reader holds the whole manifest.
_MOST_SHARDS = 20_000


def shard_size(rows: int, row_bytes: int, on_gpu: bool = False) -> int:
    """Choose the rows of a shard. This does not depend on the workers, so every machine cuts a source alike."""
    size = min(_SHARD_BYTES // row_bytes, ceil_div(rows, _FEWEST_SHARDS))
    if not on_gpu:  # a GPU needs large groups, and no group spans two shards
        size = min(size, max(ceil_div(rows, _SHARDS_FOR_PROCESSES), _LEAST_SHARD_WORK // work_of(row_bytes)))
    return min(max(size, ceil_div(rows, _MOST_SHARDS), _SHARD_ROWS.start), _SHARD_ROWS.stop)


@dataclass(frozen=True)
class Shards:
    """A source cut into shards, with all that decides their content. It can be sent to another process."""

    source: Source
    plan: Plan
    seed: int
    skips: bool
    """Whether a damaged capture is left out, and not an error."""
    strict: bool
    is_packed: bool
    """Whether the sink is a dataset in the packed layout."""
    on_gpu: bool = False
    whole: Source | None = None
    """The source before any choice of rows, for steps that look up other rows."""

    @functools.cached_property
    def row_bytes(self) -> int:
        """The decoded size of a capture as it is read or as it is written, whichever is larger."""
        return max(bytes_per_capture(self.plan.reads), bytes_per_capture(self.plan.schema), 1)

    @functools.cached_property
    def size(self) -> int:
        """The rows of each shard but the last."""
        return shard_size(len(self.source), self.row_bytes, self.on_gpu)

    def __len__(self) -> int:
        return ceil_div(len(self.source), self.size)

    def rows(self, number: int) -> range:
        """Return the rows of the source that a shard is made from."""
        return range(len(self.source))[number * self.size : (number + 1) * self.size]


class Written(NamedTuple):
    """What all shards together hold, and what was left out when the source was opened or written."""

    records: Sequence[ShardRecord]
    skipped: Sequence[Skipped]
    splits: Sequence[balance.Tally]


class Tracker:
    """Collects the records of finished shards and reports progress. Several threads may use it at once."""

    def __init__(self, shards: Shards, sink: Sink, progress: Progress | None) -> None:
        self._shards, self._sink, self._progress = shards, sink, progress
        self._done, self._lock = 0, threading.Lock()
        self._records = dict(sink.resumed)
        if self._records:
            self.add_rows(sum(len(shards.rows(number)) for number in self._records))

    @property
    def pending(self) -> list[int]:
        """The shards that are not finished."""
        return [number for number in range(len(self._shards)) if number not in self._records]

    def add_rows(self, count: int) -> None:
        """Report that this many more rows of the source are done."""
        with self._lock:
            self._done += count
            if self._progress:
                self._progress("Writing", self._done, len(self._shards.source))

    def add_shard(self, record: ShardRecord) -> None:
        """Take a finished shard, which then outlives an interruption."""
        self._sink.keep(record)
        self._records[record.number] = record

    def written(self) -> Written:
        """Add up the shards, in order, once all are finished."""
        records = [self._records[number] for number in range(len(self._shards))]
        skipped = [*self._shards.source.skipped, *(each for record in records for each in record.skipped)]
        tallies = (each for record in records for each in record.splits)
        return Written(records, skipped, balance.totals(self._shards.plan.schema, tallies))


class ShardWriter:
    """Writes shards with one process's threads and backend."""

    def __init__(self, shards: Shards, sink: Sink, backend: Backend, threads: int) -> None:
        self._shards, self._sink, self._backend, self._threads = shards, sink, backend, threads
        plan = shards.plan
        self._rows, self._at_once = backend.pace_writing(
            bytes_per_capture(plan.reads), bytes_per_capture(plan.schema), threads, shards.is_packed
        )
        # The store must see a provisional column's values.
        tensors = [each for each in plan.schema.values() if each.is_tensor and not each.provisional]
        self._packable = tensors if shards.is_packed else []

    def write(
        self, numbers: Sequence[int], on_rows: Callable[[int], None], on_shard: Callable[[ShardRecord], None]
    ) -> None:
        """Write these shards. Several threads report each batch's rows to `on_rows` and each record to `on_shard`."""
        with ThreadPool(self._threads, self._at_once) as pool:
            runner = self._runner(pool.map)
            write_one = functools.partial(self._write_one, runner, pool.map, self._rows, on_rows)
            for _ in pool.ahead(lambda number: on_shard(write_one(number)), numbers):
                pass

    def write_here(self, number: int, on_rows: Callable[[int], None]) -> ShardRecord:
        """Write one shard in the calling thread. Being alone, its batches have the room of all groups."""
        return self._write_one(self._serial_runner, ParallelMap(), self._rows * self._at_once, on_rows, number)

    @functools.cached_property
    def _serial_runner(self) -> Runner:
        return self._runner(ParallelMap())

    def _runner(self, parallel_map: ParallelMap) -> Runner:
        shards, seldom_read = self._shards, self._sink.seldom_read if self._backend.name == "cpu" else ()
        return Runner(
            shards.source, shards.plan, self._backend, parallel_map, shards.seed, 0, seldom_read, shards.whole
        )

    def _write_one(
        self, runner: Runner, parallel_map: ParallelMap, most_rows: int, on_rows: Callable[[int], None], number: int
    ) -> ShardRecord:
        shards, rows = self._shards, self._shards.rows(number)
        skipped: list[Skipped] = []
        tallies: list[balance.Tally] = []
        counts = Counter[str]()

        def on_damage(capture: object, error: DataError) -> None:
            if isinstance(error, Unusable | NoFrameSize):  # the capture is sound, but lacks something
                if shards.strict:
                    verb = "exported" if isinstance(error, Unusable) else "processed"
                    raise DataError(f"{capture} cannot be {verb}: {error}. {BECAUSE_STRICT}")
            elif not shards.skips:
                stop(str(capture), error)
            reason = f"{error.path}: {error.cause}" if isinstance(error, DamagedFileError) else str(error)
            skipped.append(Skipped(str(capture), reason))

        def batches() -> Iterator[Captures]:
            # Batches of even size can reuse each other's buffers.
            size = ceil_div(len(rows), ceil_div(len(rows), max(1, most_rows // shards.plan.rows_a_capture)))
            for start in range(0, len(rows), size):
                batch = rows[start : start + size]
                before, read = len(skipped), runner.read(batch)
                with self._backend.stream():
                    captures = runner.compute(read, on_damage, counts)
                    if captures:
                        captures = self._backend.to_host(captures, self._packable)
                if captures:
                    records = Captures(captures.records, {})
                    yield captures
                    del captures, read  # or its pixels would be held while the next are made
                    left_out = {what for what, _ in skipped[before:]}
                    tallies.extend(balance.tallies(shards.plan.schema, records, left_out))
                on_rows(len(batch))

        record = self._sink.write_shard(number, batches(), parallel_map, on_damage)
        return record._replace(skipped=skipped, splits=balance.summed([*tallies, *record.splits]), counts=dict(counts))
