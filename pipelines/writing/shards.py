"""The unit of work: a shard's number in, its record out. Threads run it on one machine, and Ray on many."""

import functools
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from gtpipe._integers import ceil_div
from gtpipe.errors import DataError
from gtpipe.perception.exporters.common.exporter import Unusable
from gtpipe.perception.io.source_files import DamagedFileError
from gtpipe.perception.model.captures import Captures, Skipped, Source
from gtpipe.perception.store.sink import ShardRecord, Sink
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.runtime.job import Job, bytes_per_capture, stop
from gtpipe.pipelines.runtime.processor import Backend
from gtpipe.pipelines.runtime.workers import Workers
from gtpipe.pipelines.trace.gaps import NoFrameSize
from gtpipe.pipelines.writing import balance

BECAUSE_STRICT = "This is an error because of --strict."

# Decoded bytes. A shard bounds a file, and the work that an interruption loses.
_SHARD_BYTES = 4 << 30
_SHARD_ROWS = range(32, 16384)
# A small dataset is still cut into this many shards, so that several can be under way at once.
_FEWEST_SHARDS = 12
# Beyond this, shards grow instead, since every reader holds the whole manifest.
_MOST_SHARDS = 20_000


def shard_size(rows: int, row_bytes: int) -> int:
    """It depends on the data alone, not on the machines."""
    size = min(_SHARD_BYTES // row_bytes, ceil_div(rows, _FEWEST_SHARDS))
    return min(max(size, ceil_div(rows, _MOST_SHARDS), _SHARD_ROWS.start), _SHARD_ROWS.stop)


@dataclass(frozen=True, kw_only=True)
class Shards:
    """All that decides what each shard holds. It can be sent to another machine."""

    source: Source
    plan: Plan
    seed: int
    skips: bool
    strict: bool
    is_packed: bool

    @functools.cached_property
    def row_bytes(self) -> int:
        return max(bytes_per_capture(self.plan.reads), bytes_per_capture(self.plan.schema), 1)

    @functools.cached_property
    def size(self) -> int:
        return shard_size(len(self.source), self.row_bytes)

    def __len__(self) -> int:
        return ceil_div(len(self.source), self.size)

    def rows(self, number: int) -> range:
        return range(len(self.source))[number * self.size : (number + 1) * self.size]


class ShardWriter:
    """Writes shards with one process's threads and device."""

    def __init__(self, shards: Shards, sink: Sink, device: Backend, threads: int) -> None:
        self._shards, self._sink, self._device, self._threads = shards, sink, device, threads
        plan = shards.plan
        rows, self._at_once = device.pace_writing(
            bytes_per_capture(plan.reads), bytes_per_capture(plan.schema), threads, shards.is_packed
        )
        self._batch_rows = max(1, rows // plan.rows_a_capture)
        # The store must see a provisional column's values.
        tensors = [each for each in plan.schema.values() if each.is_tensor and not each.provisional]
        self._packable = tensors if shards.is_packed else []

    def write(
        self, numbers: Sequence[int], on_rows: Callable[[int], None], on_shard: Callable[[ShardRecord], None]
    ) -> None:
        """The callbacks are called from several threads."""
        with Workers(self._threads, self._at_once) as pool:
            job = Job(self._shards.source, self._shards.plan, self._device, pool.map, self._shards.seed)
            for _ in pool.ahead(lambda number: on_shard(self._write_one(number, job, pool, on_rows)), numbers):
                pass

    def _write_one(self, number: int, job: Job, pool: Workers, on_rows: Callable[[int], None]) -> ShardRecord:
        shards, rows = self._shards, self._shards.rows(number)
        skipped: list[Skipped] = []
        tallies: list[balance.Tally] = []
        counts = Counter[str]()

        def on_damage(capture: object, error: DataError) -> None:
            if isinstance(error, Unusable):
                if shards.strict:
                    raise DataError(f"{capture} cannot be exported: {error}. {BECAUSE_STRICT}")
            elif isinstance(error, NoFrameSize):
                if shards.strict:
                    raise DataError(f"{capture} cannot be processed: {error}. {BECAUSE_STRICT}")
            elif not shards.skips:
                stop(str(capture), error)
            reason = f"{error.path}: {error.cause}" if isinstance(error, DamagedFileError) else str(error)
            skipped.append(Skipped(str(capture), reason))

        def batches() -> Iterator[Captures]:
            size = ceil_div(
                len(rows), ceil_div(len(rows), self._batch_rows)
            )  # even, so that they can share their buffers
            for start in range(0, len(rows), size):
                batch = rows[start : start + size]
                before, read = len(skipped), job.read(batch)
                with self._device.lane():
                    captures = job.compute(read, on_damage, counts)
                    captures = captures and self._device.for_sink(captures, self._packable)
                if captures:
                    records = Captures(captures.records, {})
                    yield captures
                    del captures, read  # or its pixels would be held while the next are made
                    left_out = {what for what, _ in skipped[before:]}
                    tallies.extend(balance.tallies(shards.plan.schema, records, left_out))
                on_rows(len(batch))

        record = self._sink.write_shard(number, batches(), pool.map, on_damage)
        return record._replace(skipped=skipped, splits=balance.summed(tallies), counts=dict(counts))
