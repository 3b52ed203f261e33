"""One run of the engine: a source cut into shards, each put through the plan and into a sink."""

import json
import threading
import time
import warnings
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import partial

import numpy as np
import xxhash

from gtpipe._version import __version__
from gtpipe.errors import DataError, GtpipeWarning
from gtpipe.perception.exporters.common.exporter import Export, Exporter
from gtpipe.perception.io.locations import for_users
from gtpipe.perception.io.relative_paths import RelativePaths, without_folders
from gtpipe.perception.model.captures import Key, Progress, Skipped, Source, record_batches
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import KEYS
from gtpipe.perception.store.sink import ShardRecord, Sink
from gtpipe.perception.views.scenes import record_scenes
from gtpipe.perception.views.splits import SPLIT, check_no_leak, has_splits
from gtpipe.perception.views.splitting import SplitOptions, with_splits
from gtpipe.pipelines.plan.describe import plan_text
from gtpipe.pipelines.plan.pipeline import Pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.runtime.job import serial_job
from gtpipe.pipelines.steps.function import FunctionStep
from gtpipe.pipelines.writing import balance
from gtpipe.pipelines.writing.executors.threads import Executor
from gtpipe.pipelines.writing.output import Output
from gtpipe.pipelines.writing.result import Result
from gtpipe.pipelines.writing.shards import BECAUSE_STRICT, Shards


@dataclass(frozen=True, kw_only=True)
class Options:
    """A run's arguments, checked."""

    output: Output
    site: Executor
    pipeline: Pipeline = field(default_factory=Pipeline)
    seed: int = 0
    splits: SplitOptions = field(default_factory=SplitOptions)
    skips: bool = False
    strict: bool = False
    dry_run: bool = False
    progress: Progress | None = None
    started: float = field(default_factory=time.perf_counter)


@dataclass
class _Warner:
    is_strict: bool
    messages: list[str] = field(default_factory=list)

    def __call__(self, message: str) -> None:
        if self.is_strict:
            raise DataError(f"{message} {BECAUSE_STRICT}")
        if message not in self.messages:
            self.messages.append(message)
            warnings.warn(message, GtpipeWarning, stacklevel=5)


class _EmptySplitError(DataError):
    """All the rows of a split turned out to be skipped or filtered out."""

    def __init__(self, split: str, usable: Array) -> None:
        super().__init__(f"The split '{split}' is empty: all its captures were skipped or filtered out.")
        self.split, self.usable = split, usable


def run(source: Source, options: Options) -> Result:
    warn = _Warner(options.strict)
    record_scenes(source)
    split = partial(with_splits, source, options.splits, options.output.default_split)
    is_new = bool(options.splits.shares or options.splits.resplit or not has_splits(source.schema))
    try:
        return _attempt(split(), options, warn, needs_every_split=is_new)
    except _EmptySplitError as error:
        emptied, usable = error.split, error.usable
    # Only a run can tell which rows are usable, and so few of them seldom are that a second one is cheapest.
    result = _attempt(split(usable), options, warn, needs_every_split=False)
    note = (
        f"Every capture of the split '{emptied}' was skipped or filtered out, so the captures that remain were split "
        "again. A scene may be in another split than it is without those skips and filters."
    )
    return replace(result, notes=[*result.notes, note])


def _attempt(source: Source, options: Options, warn: _Warner, needs_every_split: bool) -> Result:
    check_no_leak(source.schema)
    record = {"gtpipe": __version__, "pipeline": options.pipeline.to_json(), "seed": options.seed}
    provenance = without_folders([*source.provenance, record])
    plan, exporter = _planned(source, options, provenance, warn)
    shards = Shards(
        source=source,
        plan=plan,
        seed=options.seed,
        skips=options.skips,
        strict=options.strict,
        is_packed=options.output.is_packed,
    )
    job = None if options.dry_run else _job_name(source, options, record, shards.size)
    sink = options.output.sink(plan.schema, exporter, job)
    schema = plan.schema.confirmed()
    skipped, written = list(source.skipped), 0
    splits: list[balance.Tally] = []
    notes = [*options.site.notes, *source.notes]
    if not options.dry_run:
        with sink:
            records = _write(shards, sink, options)
            skipped += [each for record in records for each in record.skipped]
            written = sum(record.rows for record in records)
            if skipped and not written:
                raise DataError(f"No capture could be used. The first: {skipped[0].what}: {skipped[0].reason}")
            if len(source) and not written:
                warn("The pipeline's filters left no row. Check their tests against `gtpipe info`.")
            counts = sum((Counter(record.counts) for record in records), Counter[str]())
            notes += [f"{what}: {count:,}." for what, count in sorted(counts.items())]
            splits = balance.totals(plan.schema, (each for record in records for each in record.splits))
            if written and needs_every_split and (empty := [name for name, count, _ in splits if not count]):
                raise _EmptySplitError(empty[0], _usable_rows(shards, skipped))
            for message in balance.complaints(balance.without_absent(splits, source)):
                if needs_every_split and not options.splits.shares:  # a format's default split
                    notes.append(message)
                else:
                    warn(message)
            all_skipped = list(dict.fromkeys(RelativePaths(source.roots).skipped([*source.skipped_before, *skipped])))
            schema = sink.commit(records, provenance=provenance, skipped=all_skipped)
    return Result(
        destination=for_users(options.output.path),
        backend=options.site.backend,
        schema=schema,
        read=0 if options.dry_run else len(source),
        written=written,
        resumed=sum(record.rows for record in sink.resumed.values()),
        splits={name: count for name, count, _ in splits},
        skipped=skipped,
        warnings=warn.messages,
        notes=[*notes, *sink.notes],
        bytes_written=sink.bytes_written,
        seconds=time.perf_counter() - options.started,
        plan=plan_text(plan),
    )


def _planned(source: Source, options: Options, provenance: Provenance, warn: _Warner) -> tuple[Plan, Exporter | None]:
    """A column that a step leaves wrong stops an export only if the format reads it."""
    plan_for = partial(Plan, options.pipeline, source.schema)
    outline = plan_for(())
    for message in source.warnings:
        warn(message)
    keys = partial(record_batches, source, [SPLIT] if has_splits(source.schema) else [])
    export = Export(outline.offered, provenance, keys, options.output.options, warn)
    if not (exporter := options.output.exporter(export)) or exporter.reads is None:
        return plan_for(), exporter
    counted = balance.class_columns(exporter.schema) or balance.class_columns(outline.offered)[:1]
    return plan_for([*exporter.reads, *(column.name for column in counted)]), exporter


def _usable_rows(shards: Shards, skipped: Sequence[Skipped]) -> Array:
    """Which rows of the source were neither skipped nor filtered out."""
    source, left_out = shards.source, {each.what for each in skipped}
    keys = (Key(**key) for table in record_batches(source, []) for key in table.select(KEYS).to_pylist())
    usable = np.array([str(key) not in left_out for key in keys])
    if shards.plan.selections:
        job = serial_job(source, shards.plan, shards.seed)
        for row in np.flatnonzero(usable).tolist():
            usable[row] = job.counts([row])[0] > 0
    return usable


def _job_name(source: Source, options: Options, record: object, shard_size: int) -> str | None:
    """Equal for two runs only if they write the same shards. None where nothing can vouch for that."""
    # A user's function can depend on anything.
    is_opaque = any(isinstance(step, FunctionStep) for step in options.pipeline.steps)
    if is_opaque or (fingerprint := source.fingerprint()) is None:
        return None
    output = options.output
    facts = [fingerprint, record, shard_size, output.format, output.layout.value, options.site.backend, options.skips]
    facts += [repr(output.options), options.strict]
    return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())


def _write(shards: Shards, sink: Sink, options: Options) -> list[ShardRecord]:
    """The record of every shard, in order."""
    records, done, counting = dict(sink.resumed), 0, threading.Lock()

    def count(rows: int) -> None:
        nonlocal done
        with counting:
            done += rows
            if options.progress:
                options.progress("Writing", done, len(shards.source))

    def keep(record: ShardRecord) -> None:
        sink.keep(record)
        records[record.number] = record

    if records:
        count(sum(len(shards.rows(number)) for number in records))
    options.site.write(shards, [number for number in range(len(shards)) if number not in records], sink, count, keep)
    return [records[number] for number in range(len(shards))]
