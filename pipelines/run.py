"""One run of the engine: a source cut into shards, each put through the plan and into a sink."""

import functools
import json
import threading
import time
import warnings
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field

import xxhash

from gtpipe._version import __version__
from gtpipe.errors import DataError, GtpipeWarning
from gtpipe.perception.captures import Captures, Progress, Skipped, Source
from gtpipe.perception.dataset import Dataset
from gtpipe.perception.formats.exporter import Export, Unusable
from gtpipe.perception.formats.files import DamagedFileError
from gtpipe.perception.sink import ShardRecord, Sink
from gtpipe.perception.splits import SPLIT, WithSplits, has_splits
from gtpipe.perception.store import Layout
from gtpipe.pipelines import balance
from gtpipe.pipelines.describe import plan_text
from gtpipe.pipelines.gpu_packer import packed_on_gpu
from gtpipe.pipelines.job import Job, bytes_per_capture, stop
from gtpipe.pipelines.lanes import GPULanes
from gtpipe.pipelines.pipeline import Pipeline
from gtpipe.pipelines.plan import Plan
from gtpipe.pipelines.result import Result
from gtpipe.pipelines.sinks import ARROW, Output
from gtpipe.pipelines.steps.function import FunctionStep
from gtpipe.pipelines.workers import Workers
from gtpipe.sentis.device import Device
from gtpipe.sentis.graph.tracing import Symbol

# Decoded bytes. A batch bounds memory; a shard bounds a file, and the work that an interruption loses.
_BATCH_BYTES = 64 << 20
_SHARD_BYTES = 4 << 30
_BATCH_ROWS = 256
_SHARD_ROWS = range(32, 16384)
# A small dataset is still cut into this many shards, so that several can be under way at once.
_FEWEST_SHARDS = 12
_SHARDS_AT_ONCE = 3
_BECAUSE_STRICT = "This is an error because of --strict."


@dataclass(frozen=True, kw_only=True)
class Options:
    """A run's arguments, checked."""

    output: Output
    device: Device
    threads: int
    pipeline: Pipeline = field(default_factory=Pipeline)
    seed: int = 0
    shares: Mapping[str, float] | None = None
    split_seed: int = 0
    skips: bool = False
    strict: bool = False
    dry_run: bool = False
    progress: Progress | None = None
    started: float = field(default_factory=time.perf_counter)


def run(source: Source, options: Options) -> Result:
    warned: list[str] = []

    def warn(message: str) -> None:
        if options.strict:
            raise DataError(f"{message} {_BECAUSE_STRICT}")
        warned.append(message)
        warnings.warn(message, GtpipeWarning, stacklevel=4)

    if options.shares:
        source = WithSplits(source, options.shares, options.split_seed)
    plan = Plan(options.pipeline, source.schema, source.unconfirmed)
    for message in source.warnings:
        warn(message)

    record = {"gtpipe": __version__, "pipeline": options.pipeline.to_json(), "seed": options.seed}
    provenance = [*source.provenance, record]
    keys = Dataset(source, columns=[SPLIT] * has_splits(source.schema)).table
    exporter = options.output.exporter(
        Export(plan.schema, plan.unconfirmed, provenance, keys, options.output.options, warn)
    )
    if exporter and exporter.reads is not None:
        counted = balance.class_columns(exporter.schema) or balance.class_columns(plan.schema)[:1]
        reads = [*exporter.reads, *(column.name for column in counted)]
        plan = Plan(options.pipeline, source.schema, source.unconfirmed, reads)
    shards = _Shards(source, plan, options)
    job = None if options.dry_run else _job_name(source, options, record, shards.size)
    sink = options.output.sink(plan.schema, plan.unconfirmed, exporter, job)
    schema = plan.schema.select(name for name in plan.schema if name not in plan.unconfirmed)
    skipped, written = list(source.skipped), 0
    splits: list[balance.Tally] = []
    if not options.dry_run:
        with sink:
            records = shards.write(sink)
            skipped += [each for record in records for each in record.skipped]
            written = sum(record.rows for record in records)
            if skipped and not written:
                raise DataError(f"No capture could be used. The first: {skipped[0].what}: {skipped[0].reason}")
            if len(source) and not written:
                warn("The pipeline's filters left no row. Check their tests against `gtpipe info`.")
            splits = balance.totals(plan.schema, (each for record in records for each in record.splits))
            for message in balance.complaints(splits):
                warn(message)
            all_skipped = list(dict.fromkeys([*source.skipped_before, *skipped]))
            schema = sink.commit(records, provenance=provenance, skipped=all_skipped)
    return Result(
        destination=options.output.path,
        backend=options.device.name,
        schema=schema,
        read=0 if options.dry_run else len(source),
        written=written,
        resumed=sum(record.rows for record in sink.resumed.values()),
        splits={name: count for name, count, _ in splits},
        skipped=skipped,
        warnings=warned,
        notes=[*source.notes, *sink.notes],
        bytes_written=sink.bytes_written,
        seconds=time.perf_counter() - options.started,
        plan=plan_text(plan, source.unconfirmed),
    )


def _job_name(source: Source, options: Options, record: object, shard_size: int) -> str | None:
    """Equal for two runs only if they write the same shards. None where nothing can vouch for that."""
    # A user's function can depend on anything.
    is_opaque = any(isinstance(step, FunctionStep) for step in options.pipeline.steps)
    if is_opaque or (fingerprint := source.fingerprint()) is None:
        return None
    output = options.output
    facts = [fingerprint, record, shard_size, output.format, output.layout.value, options.device.name, options.skips]
    facts += [repr(output.options), options.strict]
    return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())


class _Shards:
    """Which rows a shard holds depends on the data alone, not on the machine."""

    def __init__(self, source: Source, plan: Plan, options: Options) -> None:
        self._source, self._plan, self._options = source, plan, options
        self._done, self._counting = 0, threading.Lock()
        row_bytes = max(bytes_per_capture(plan.reads), bytes_per_capture(plan.schema), 1)
        rows = min(_SHARD_BYTES // row_bytes, -(-len(source) // _FEWEST_SHARDS))
        self.size = min(max(rows, _SHARD_ROWS.start), _SHARD_ROWS.stop)
        self._batch_rows = min(max(_BATCH_BYTES // row_bytes, options.threads), _BATCH_ROWS)
        self._for_sink: Callable[[Captures], Captures] = lambda captures: captures
        if isinstance(options.device, GPULanes) and not options.dry_run:
            if (options.output.format, options.output.layout) == (ARROW, Layout.PACKED):
                # The store must see an unconfirmed column's values.
                computed = [entry.column for entry in plan.entries if isinstance(entry.value, Symbol)]
                columns = [column for column in computed if column.name not in plan.unconfirmed]
                self._for_sink = functools.partial(packed_on_gpu, columns=columns, device=options.device)
            rows = options.device.share_out(bytes_per_capture(plan.schema), held=0)
            self._batch_rows = max(1, rows // plan.rows_a_capture)

    def write(self, sink: Sink) -> list[ShardRecord]:
        options, rows = self._options, range(len(self._source))
        with Workers(options.threads, _SHARDS_AT_ONCE) as pool:
            job = Job(self._source, self._plan, options.device, pool.map, options.seed)

            def shard(start: int) -> ShardRecord:
                return self._write_one(start // self.size, rows[start : start + self.size], job, pool, sink)

            return list(pool.ahead(shard, rows[:: self.size]))

    def _write_one(self, number: int, rows: Sequence[int], job: Job, pool: Workers, sink: Sink) -> ShardRecord:
        if number in sink.resumed:
            self._count(len(rows))
            return sink.resumed[number]
        skipped: list[Skipped] = []
        tallies: list[balance.Tally] = []

        def on_damage(capture: object, error: DataError) -> None:
            if isinstance(error, Unusable):
                if self._options.strict:
                    raise DataError(f"{capture} cannot be exported: {error}. {_BECAUSE_STRICT}")
            elif not self._options.skips:
                stop(str(capture), error)
            reason = f"{error.path}: {error.cause}" if isinstance(error, DamagedFileError) else str(error)
            skipped.append(Skipped(str(capture), reason))

        def batches() -> Iterator[Captures]:
            for start in range(0, len(rows), self._batch_rows):
                batch = rows[start : start + self._batch_rows]
                before = len(skipped)
                if captures := job.run(batch, on_damage):
                    records = Captures(captures.records, {})
                    yield self._for_sink(captures)
                    del captures  # or its pixels would be held while the next are made
                    tallies.extend(balance.tallies(self._plan.schema, records, {what for what, _ in skipped[before:]}))
                self._count(len(batch))

        record = sink.write_shard(number, batches(), pool.map, on_damage)
        record = record._replace(skipped=skipped, splits=balance.summed(tallies))
        sink.keep(record)
        return record

    def _count(self, rows: int) -> None:
        with self._counting:
            self._done += rows
            if self._options.progress:
                self._options.progress("Writing", self._done, len(self._source))
