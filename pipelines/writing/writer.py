"""Writing a source: it is split, planned and cut into shards, which an executor puts through the plan into a sink."""

import contextlib
import json
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import numpy as np
import xxhash

from gtpipe._arguments import coerce
from gtpipe._version import __version__
from gtpipe.errors import DataError, GtpipeWarning, PipelineError
from gtpipe.perception.exporters.common.exporter import Export, Exporter
from gtpipe.perception.io.locations import for_users
from gtpipe.perception.io.relative_paths import RelativePaths, without_folders
from gtpipe.perception.model.captures import Key, Skipped, Source, record_batches
from gtpipe.perception.model.distributed_map import distributed_map
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import KEYS, Schema
from gtpipe.perception.readers.base import skips_damage
from gtpipe.perception.views.scenes import record_scenes
from gtpipe.perception.views.splits import SPLIT, check_no_leak, has_splits
from gtpipe.perception.views.splitting import SplitOptions, with_splits
from gtpipe.pipelines.backends.cpu import serial_runner
from gtpipe.pipelines.plan.describe import plan_text
from gtpipe.pipelines.plan.pipeline import load_pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.steps import FunctionStep
from gtpipe.pipelines.writing import balance
from gtpipe.pipelines.writing.executors import choose_executor
from gtpipe.pipelines.writing.options import ProcessOptions
from gtpipe.pipelines.writing.output import Output
from gtpipe.pipelines.writing.shards import BECAUSE_STRICT, Shards, Tracker, Written


@dataclass(frozen=True, kw_only=True)
class Result:
    """What a call of `convert`, `process` or `write` read, wrote and skipped."""

    destination: Path | str
    """Where the result is: a `Path`, or the URL of a folder in a bucket."""
    backend: str
    """Where the steps ran: "cpu" or "gpu"."""
    schema: Schema
    """The columns that were written."""
    read: int
    """The number of captures read. A dry run reads none."""
    written: int
    """The number of rows in the result. Steps can drop or multiply rows."""
    resumed: int
    """How many of those rows an interrupted call had already written."""
    splits: Mapping[str, int]
    """The number of rows in each split, if there are splits."""
    skipped: Sequence[Skipped]
    """The files and captures that were left out, each with `what` and `reason`."""
    warnings: Sequence[str]
    """The flaws that were worked around. Each was also issued as a `GtpipeWarning`."""
    notes: Sequence[str]
    """What was done as asked and is worth knowing: ids renumbered, columns that the format cannot carry."""
    bytes_written: int
    """The size of the files that were written."""
    seconds: float
    """How long the call took."""
    plan: str
    """What is read, what each step makes of it, and what is written, as printed by `--dry-run`."""


class _EmptiedSplitError(DataError):
    """Every row of a split was skipped or filtered out. `usable` marks the rows of the source that were not."""

    def __init__(self, split: str, usable: Array) -> None:
        super().__init__(f"Every capture of the split '{split}' was skipped or filtered out")
        self.usable = usable


class Writer:
    """One call of `convert`, `process` or `write`. Creating it checks the options, and touches no data."""

    def __init__(self, options: ProcessOptions) -> None:
        self._started = time.perf_counter()
        self._options = options
        self._pipeline = load_pipeline(options.pipeline, options.classes)
        self._executor = choose_executor(options, self._pipeline)
        self.output = Output(options)
        self._splits = SplitOptions.checked(options.split, options.split_seed, options.split_by, options.resplit)
        self._skips = skips_damage(options.on_error)
        self._seed: int = coerce("seed", options.seed, int)
        self._record = {"gtpipe": __version__, "pipeline": self._pipeline.to_json(), "seed": self._seed}
        """What this call adds to the provenance."""
        self._warnings: list[str] = []
        self._notes: list[str] = []

    @contextlib.contextmanager
    def prepared(self, sources: Sequence[Location]) -> Iterator[None]:
        """Check the destination and start the executor. Sources that are opened in the block are scanned on it."""
        self.output.check_free(sources)
        with self._executor.running():
            self._executor.check_access(sources, self.output.path, writes=not self._options.dry_run)
            yield

    def write(self, source: Source, columns: Sequence[str] | None = None, rows: Array | None = None) -> Result:
        """Split the source and write it. `columns` and `rows` are those that the user chose, if not all."""
        self._rows = rows
        (source.provenance,) = distributed_map(_provenance_with_scenes, [source])
        split = partial(with_splits, source, self._splits, self.output.default_split)
        splits_anew = bool(self._splits.shares or self._splits.resplit or not has_splits(source.schema))
        # Shares that the user did not give, such as a format's default, are no reason to fail --strict.
        self._complain = self._notes.append if splits_anew and not self._splits.shares else self._warn
        try:
            return self._attempt(split(), columns, needs_every_split=splits_anew)
        except _EmptiedSplitError as error:
            usable = error.usable
            self._notes.append(f"{error}, so the other captures were split again. Some scenes are in another split.")
        # Only writing shows which rows are usable. A split is emptied so rarely that writing again is cheapest.
        return self._attempt(split(usable), columns, needs_every_split=False)

    def _attempt(self, source: Source, columns: Sequence[str] | None, needs_every_split: bool) -> Result:
        """Plan, write and commit a source whose rows have their splits."""
        check_no_leak(source.schema)
        provenance = without_folders([*source.provenance, self._record])
        plan, exporter = self._plan(source, columns, provenance)
        on_gpu = self._executor.backend == "gpu"
        shards = Shards(source, plan, self._seed, self._skips, self._options.strict, self.output.is_packed, on_gpu)
        sink = self.output.sink(plan.schema, exporter, self._job_name(shards, columns))
        schema, done = plan.schema.confirmed(), Written([], source.skipped, [])
        if not self._options.dry_run:
            with sink:
                tracker = Tracker(shards, sink, self._options.progress)
                self._executor.write(shards, sink, tracker)
                done = tracker.written()
                self._review(done, shards, needs_every_split)
                skipped = RelativePaths(source.roots).skipped([*source.skipped_before, *done.skipped])
                schema = sink.commit(done.records, provenance=provenance, skipped=list(dict.fromkeys(skipped)))
        return Result(
            destination=for_users(self.output.path),
            backend=self._executor.backend,
            schema=schema,
            read=0 if self._options.dry_run else len(source),
            written=sum(record.rows for record in done.records),
            resumed=sum(record.rows for record in sink.resumed.values()),
            splits={name: count for name, count, _ in done.splits},
            skipped=list(done.skipped),
            warnings=self._warnings,
            notes=[*self._executor.notes, *source.notes, *self._notes, *sink.notes],
            bytes_written=sink.bytes_written,
            seconds=time.perf_counter() - self._started,
            plan=plan_text(plan),
        )

    def _plan(
        self, source: Source, columns: Sequence[str] | None, provenance: Provenance
    ) -> tuple[Plan, Exporter | None]:
        """Make the plan and the exporter. An export plans only what it reads, so no other column can stop it."""
        split_column = [SPLIT] if has_splits(source.schema) else []
        selected = None if columns is None else [*columns, *split_column]
        plan_for = partial(Plan, self._pipeline, source.schema, selected=selected, provenance=source.provenance)
        offered = plan_for(()).offered
        for message in source.warnings:
            self._warn(message)
        keys = partial(record_batches, source, split_column)
        is_sound = partial(_is_sound, plan_for)
        export = Export(
            offered, provenance, keys, self.output.export_options, self.output.format, is_sound, rows=self._rows
        )
        exporter = self.output.exporter(export)
        if exporter is None or exporter.reads is None:
            return plan_for(), exporter
        counted = balance.class_columns(exporter.schema) or balance.class_columns(offered)[:1]
        return plan_for([*exporter.reads, *(column.name for column in counted)]), exporter

    def _job_name(self, shards: Shards, columns: Sequence[str] | None) -> str | None:
        """Hash all that decides the shards' content, so that a later call can resume. None if it cannot be known."""
        # A user's function can depend on anything.
        if self._options.dry_run or any(isinstance(step, FunctionStep) for step in self._pipeline.steps):
            return None
        fingerprint, output = shards.source.fingerprint(), self.output
        if fingerprint is None:
            return None
        facts = [fingerprint, columns, self._record, shards.size, self._executor.backend, shards.skips, shards.strict]
        facts += [output.format, output.layout.value, repr(output.export_options)]
        return xxhash.xxh3_128_hexdigest(json.dumps(facts).encode())

    def _review(self, done: Written, shards: Shards, needs_every_split: bool) -> None:
        """Before the commit, raise, warn or note what is amiss with the rows that were written."""
        empty = [name for name, count, _ in done.splits if not count]
        if not any(record.rows for record in done.records):
            if done.skipped:
                raise DataError(
                    f"No capture could be used. The first: {done.skipped[0].what}: {done.skipped[0].reason}"
                )
            if len(shards):
                self._warn("The pipeline's filters left no row. Check their tests against `gtpipe info`.")
        elif needs_every_split and empty:
            raise _EmptiedSplitError(empty[0], _usable_rows(shards, done.skipped))
        self._notes += count_notes(sum((Counter(record.counts) for record in done.records), Counter[str]()))
        for message in balance.complaints(done.splits, shards.source):
            self._complain(message)

    def _warn(self, message: str) -> None:
        """Issue a warning once, or under --strict raise it."""
        if self._options.strict:
            raise DataError(f"{message} {BECAUSE_STRICT}")
        if message not in self._warnings:
            self._warnings.append(message)
            warnings.warn(message, GtpipeWarning, stacklevel=2)


def count_notes(counts: Counter[str]) -> list[str]:
    """Make a note of each thing that a plan counted."""
    return [f"{what}: {count:,}." for what, count in sorted(counts.items()) if count]


def _provenance_with_scenes(source: Source) -> Provenance:
    """Fingerprint the source's scenes. That reads frames, so on a cluster a worker does it."""
    record_scenes(source)
    return source.provenance


def _is_sound(plan_for: Callable[[list[str]], Plan], column: str) -> bool:
    """Whether the steps leave a column right."""
    try:
        plan_for([column])
    except PipelineError:
        return False
    return True


def _usable_rows(shards: Shards, skipped: Sequence[Skipped]) -> Array:
    """Mark the rows of the source that were neither skipped nor filtered out."""
    left_out = {each.what for each in skipped}
    keys = (Key(**key) for table in record_batches(shards.source, []) for key in table.select(KEYS).to_pylist())
    usable = np.array([str(key) not in left_out for key in keys])
    usable[usable] = serial_runner(shards.source, shards.plan, shards.seed).count_rows(np.flatnonzero(usable)) > 0
    return usable
