"""Writing a source: it is split, planned and cut into shards, which an executor puts through the plan into a sink."""

import contextlib
import copy
import json
import time
import warnings
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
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
from gtpipe.perception.io.temporary import temporary_folder
from gtpipe.perception.model.captures import Key, Skipped, Source, record_batches
from gtpipe.perception.model.distributed_map import distributed_map
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import KEYS, Schema
from gtpipe.perception.readers.base import skips_damage
from gtpipe.perception.views.addition import Addition
from gtpipe.perception.views.capture_samples import is_changed, sample_records
from gtpipe.perception.views.scenes import record_scenes
from gtpipe.perception.views.splits import SPLIT, check_no_leak, has_splits
from gtpipe.perception.views.splitting import SplitOptions, with_splits
from gtpipe.perception.views.subset import SomeRows, Subset
from gtpipe.perception.views.where import matching
from gtpipe.pipelines.backends.cpu import serial_runner
from gtpipe.pipelines.plan.describe import plan_text
from gtpipe.pipelines.plan.pipeline import load_pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.writing import balance
from gtpipe.pipelines.writing.executors import choose_executor
from gtpipe.pipelines.writing.options import ARROW, ProcessOptions
from gtpipe.pipelines.writing.output import Output
from gtpipe.pipelines.writing.same_steps import check_same_steps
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
        self._addition: Addition | None = None
        self._whole: Source | None = None
        """The source before the choice of rows, if only some are written."""
        self._rows: Array | None = None
        """The rows of `_whole` that were chosen."""
        self._has_default_shares = False
        """Whether the splits follow shares that the user did not give, whose flaws are no reason to fail --strict."""
        self._has_split_whole = False
        self._is_part_of_a_split = False
        """Whether the rows are only some of those that this call has split."""

    @contextlib.contextmanager
    def prepared(self, sources: Sequence[Location]) -> Iterator[Path | None]:
        """Check the destination and start the executor. Sources that are opened in the block are scanned on it.

        It gives the `cache_folder` to open them with.
        """
        sources = [*sources, *(path for step in self._pipeline.all_steps for path in step.sources())]
        self.output.check_free(sources)
        caches = sources and self.output.is_2d and self._executor.is_local and not self._options.dry_run
        with temporary_folder() if caches else contextlib.nullcontext() as cache_folder, self._executor.running():
            self._executor.check_access(sources, self.output.path, writes=not self._options.dry_run)
            yield cache_folder

    def write(self, subset: Subset) -> Result:
        """Split the rows that the user chose, and write them."""
        subset = self.with_splits_of_whole(subset)
        if self._has_split_whole:
            return self._attempt(self._choose(subset), subset.columns, needs_every_split=False)
        whole = _with_scenes(subset.whole)
        if self.output.base:
            path, base, applied = self.output.path, self.output.base, without_folders([*whole.provenance, self._record])
            check_same_steps(path, base.provenance, applied)
            self._addition = Addition(path, base, whole, is_changed(applied))
            split_whole = self._addition.split_source(self._splits)
            self._choose(replace(subset, whole=split_whole))
            source = SomeRows(split_whole, self._addition.new_rows(self._rows))
            self._whole = split_whole
            for message in self._addition.warnings:
                self._warn(message)
            return self._attempt(source, subset.columns, needs_every_split=False)
        split = partial(with_splits, options=self._splits, default=self.output.default_split)
        return self._write_every_split(self._choose(replace(subset, whole=whole)), subset.columns, split)

    def with_splits_of_whole(self, subset: Subset) -> Subset:
        """If only some rows are chosen, split the whole source, so that a row's split does not depend on the choice.

        `write` then keeps the splits that its rows have.
        """
        is_all = subset.source_rows is None and self._options.where is None
        if is_all or self._has_split_whole or self._splits.resplit or self.output.base:
            return subset
        whole, self._has_split_whole = _with_scenes(subset.whole), True
        self._is_part_of_a_split = bool(self._splits.shares) or not has_splits(whole.schema)
        self._has_default_shares = not (self._splits.shares or has_splits(whole.schema))
        return replace(subset, whole=with_splits(whole, self._splits, self.output.default_split))

    def _choose(self, subset: Subset) -> Source:
        """Return the rows that were chosen and that match `where`."""
        (subset,) = matching([subset], self._options.where)
        self._rows = subset.source_rows
        self._whole = None if self._rows is None else subset.whole
        return subset.source

    def _write_every_split(self, source: Source, columns: Sequence[str] | None, split: Callable[..., Source]) -> Result:
        """Split a source so that no new split is empty, and write it."""
        splits_anew = bool(self._splits.shares or self._splits.resplit or not has_splits(source.schema))
        self._has_default_shares = splits_anew and not self._splits.shares
        try:
            return self._attempt(split(source), columns, needs_every_split=splits_anew)
        except _EmptiedSplitError as error:
            usable = error.usable
            self._notes.append(f"{error}, so the other captures were split again. Some scenes are in another split.")
        # Only writing shows which rows are usable. A split is emptied so rarely that writing again is cheapest.
        return self._attempt(split(source, usable=usable), columns, needs_every_split=False)

    def _attempt(self, source: Source, columns: Sequence[str] | None, needs_every_split: bool) -> Result:
        """Plan, write and commit a source whose rows have their splits."""
        check_no_leak(source.schema)
        provenance = without_folders([*source.provenance, *self._samples(source, columns), self._record])
        plan, exporter = self._plan(source, columns, provenance)
        on_gpu, strict = self._executor.backend == "gpu", self._options.strict
        shards = Shards(source, plan, self._seed, self._skips, strict, self.output.is_packed, on_gpu, self._whole)
        job, addition = self._job_name(shards, columns), self._addition
        sink = addition.sink(plan.schema, job) if addition else self.output.sink(plan.schema, exporter, job)
        self._notes += addition.notes if addition else []
        schema, done = plan.schema.confirmed(), Written([], source.skipped, [])
        if not self._options.dry_run:
            with sink:
                tracker = Tracker(shards, sink, self._options.progress)
                self._executor.write(shards, sink, tracker)
                done = tracker.written()
                if not addition:  # a few new rows need not fill every split, and there may be none
                    self._review(done, shards, needs_every_split)
                self._notes += count_notes(sum((Counter(record.counts) for record in done.records), Counter[str]()))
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

    def _samples(self, source: Source, columns: Sequence[str] | None) -> Provenance:
        """Fingerprint a few captures for a later append, if the dataset will not have them as they are."""
        is_whole = columns is None and not self._pipeline.steps and self._pipeline.keep is None
        if is_whole or self.output.format != ARROW or self._options.dry_run or not len(source):
            return []
        (records,) = distributed_map(sample_records, [source])
        return records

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
        if self._options.dry_run:
            return None
        output, of_steps = self.output, [step.fingerprint() for step in self._pipeline.all_steps]
        if None in of_steps or (of_source := shards.source.fingerprint()) is None:
            return None
        facts = [of_source, of_steps, columns, self._record, shards.size, self._executor.backend, shards.skips]
        facts += [shards.strict, output.format, output.layout.value, repr(output.export_options)]
        facts += [self._addition.identity] if self._addition else []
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
        elif self._is_part_of_a_split and empty:
            self._warn(
                f"None of the chosen captures is in the split '{empty[0]}', since each has the split that it has in "
                "the whole source. `resplit=True` would split only the chosen ones."
            )
        complain = self._notes.append if self._has_default_shares else self._warn
        for message in balance.complaints(done.splits, shards.source):
            complain(message)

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


def _with_scenes(source: Source) -> Source:
    """Copy a source, and fingerprint its scenes. That reads frames, so on a cluster a worker does it."""
    source = copy.copy(source)
    (source.provenance,) = distributed_map(_provenance_with_scenes, [source])
    return source


def _provenance_with_scenes(source: Source) -> Provenance:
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
