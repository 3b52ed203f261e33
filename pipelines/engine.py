"""Source, steps, sink. `convert` is `process` with no steps."""

import os
import threading
import time
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path

from gtpipe._arguments import coerce
from gtpipe._enums import NamedEnum
from gtpipe._version import __version__
from gtpipe.errors import ArgumentError, DataError, GtpipeWarning
from gtpipe.perception.captures import Captures, Progress, Skipped, Source
from gtpipe.perception.formats.files import DamagedFileError
from gtpipe.perception.sources import open_source
from gtpipe.perception.store import Layout, ShardRecord, StoreWriter
from gtpipe.perception.store.destination import Destination
from gtpipe.pipelines.backends import Backend, open_device
from gtpipe.pipelines.describe import plan_text
from gtpipe.pipelines.job import Job, bytes_per_capture, stop
from gtpipe.pipelines.pipeline import PipelineLike, load_pipeline
from gtpipe.pipelines.plan import Plan
from gtpipe.pipelines.result import Result
from gtpipe.pipelines.workers import Workers, worker_count

PathLike = str | os.PathLike[str]

# Decoded bytes. A batch bounds memory; a shard bounds a file, and the work that an interruption loses.
_BATCH_BYTES = 64 << 20
_SHARD_BYTES = 4 << 30
_BATCH_ROWS = 256
_SHARD_ROWS = range(32, 16384)
# A small dataset is still cut into this many shards, so that several can be under way at once.
_FEWEST_SHARDS = 12
_SHARDS_AT_ONCE = 3


class OnError(NamedEnum):
    STOP = "stop"
    SKIP = "skip"


class Format(NamedEnum):
    ARROW = "arrow"


def convert(
    src: PathLike,
    dst: PathLike,
    *,
    to: str = "arrow",
    layout: str = "packed",
    on_error: str = "stop",
    strict: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Result:
    """Write the SOLO folder or dataset `src` as a dataset at `dst`. The options are those of `process`."""
    return process(
        src,
        dst,
        pipeline=None,
        backend="cpu",
        to=to,
        layout=layout,
        on_error=on_error,
        strict=strict,
        overwrite=overwrite,
        workers=workers,
        progress=progress,
    )


def process(
    src: PathLike,
    dst: PathLike,
    pipeline: PipelineLike | None,
    *,
    backend: str = "auto",
    dry_run: bool = False,
    seed: int = 0,
    to: str = "arrow",
    layout: str = "packed",
    on_error: str = "stop",
    strict: bool = False,
    overwrite: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Result:
    """Run a pipeline over `src` and write the result at `dst`.

    Args:
        pipeline: a TOML file's path, the same structure as a dict, or a list of steps.
        backend: "cpu", "gpu", or "auto" for the GPU where one is usable.
        dry_run: check everything and fill in `Result.plan`, but read no pixel and write nothing.
        seed: for random steps.
        layout: "packed" (compressed) or "plain" (Arrow's own tensor types).
        on_error: "stop" at a damaged capture, or "skip" it and list it in the result.
        strict: raise for what would be a warning.
        overwrite: replace a dataset that gtpipe wrote.
        workers: threads; by default one for each core.
        progress: called with what is being done, how many items are done, and how many there are.
    """
    started = time.perf_counter()
    coerce("to", to, Format)
    chosen_layout, skips = coerce("layout", layout, Layout), coerce("on_error", on_error, OnError) is OnError.SKIP
    threads, seed, steps = worker_count(workers), coerce("seed", seed, int), load_pipeline(pipeline)
    device = open_device(coerce("backend", backend, Backend))
    destination = _destination(src, dst)
    # Before the source is scanned, which can take minutes.
    Destination(destination, overwrite)
    source = open_source(src, skip_damaged=skips, progress=progress)
    plan = Plan(steps, source.schema, source.unconfirmed)
    for message in source.warnings:
        if strict:
            raise DataError(f"{message} This is an error because of --strict.")
        warnings.warn(message, GtpipeWarning, stacklevel=2)

    skipped = list(source.skipped) if source.format != "arrow" else []
    schema, read, written, size = plan.schema.select(set(plan.schema) - plan.unconfirmed), 0, 0, 0
    if not dry_run:
        writer = StoreWriter(
            destination, plan.schema, layout=chosen_layout, overwrite=overwrite, unconfirmed=plan.unconfirmed
        )
        with writer:
            with Workers(threads, _SHARDS_AT_ONCE) as pool:
                job = Job(source, plan, device, pool.map, seed)
                run = _Run(source, plan, job, pool, writer, skips, progress)
                shards = list(pool.ahead(run.write_shard, enumerate(run.shards)))
            skipped += [each for _, in_shard in shards for each in in_shard]
            read, written = len(source), sum(record.rows for record, _ in shards)
            if skipped and not written:
                raise DataError(f"No capture of {src} could be used. The first: {skipped[0].what}: {skipped[0].reason}")
            record = {"gtpipe": __version__, "pipeline": steps.to_json(), "seed": seed}
            schema = writer.commit(
                [record for record, _ in shards],
                provenance=[*source.provenance, record],
                skipped=list(dict.fromkeys([*source.skipped, *skipped])),
            )
            size = writer.bytes_written
    return Result(
        destination=destination,
        backend=device.name,
        schema=schema,
        read=read,
        written=written,
        skipped=skipped,
        warnings=list(source.warnings),
        bytes_written=size,
        seconds=time.perf_counter() - started,
        plan=plan_text(plan, source.unconfirmed),
    )


def _destination(src: PathLike, dst: PathLike) -> Path:
    for name, path in (("src", src), ("dst", dst)):
        if not isinstance(path, str | os.PathLike) or not os.fspath(path):
            raise ArgumentError(f"'{name}' must be the path of a folder, not {path!r:.80}.")
    source, destination = (Path(os.path.expanduser(path)) for path in (src, dst))  # noqa: PTH111
    if source.resolve().is_relative_to(destination.resolve()):
        raise ArgumentError(f"{destination} holds the source, {source}. Write to another folder.")
    return destination


class _Run:
    """The shards of one run. Which rows they hold depends on the data alone, not on the machine."""

    def __init__(
        self,
        source: Source,
        plan: Plan,
        job: Job,
        pool: Workers,
        writer: StoreWriter,
        skips: bool,
        progress: Progress | None,
    ) -> None:
        self._job, self._pool, self._writer, self._skips, self._progress = job, pool, writer, skips, progress
        self._total, self._done, self._counting = len(source), 0, threading.Lock()
        size = max(bytes_per_capture(plan.reads), bytes_per_capture(plan.schema), 1)
        rows = min(_SHARD_BYTES // size, -(-len(source) // _FEWEST_SHARDS))
        rows = min(max(rows, _SHARD_ROWS.start), _SHARD_ROWS.stop)
        self.shards = [range(len(source))[start : start + rows] for start in range(0, len(source), rows)]
        self._batch_rows = min(max(_BATCH_BYTES // size, pool.count), _BATCH_ROWS)

    def write_shard(self, shard: tuple[int, Sequence[int]]) -> tuple[ShardRecord, list[Skipped]]:
        number, rows = shard
        skipped: list[Skipped] = []

        def on_damage(capture: object, error: DataError) -> None:
            if not self._skips:
                stop(str(capture), error)
            reason = f"{error.path}: {error.cause}" if isinstance(error, DamagedFileError) else str(error)
            skipped.append(Skipped(str(capture), reason))

        def batches() -> Iterator[Captures]:
            for start in range(0, len(rows), self._batch_rows):
                batch = rows[start : start + self._batch_rows]
                yield from filter(None, [self._job.run(batch, on_damage)])
                self._count(len(batch))

        return self._writer.write_shard(number, batches(), self._pool.map, on_damage), skipped

    def _count(self, rows: int) -> None:
        with self._counting:
            self._done += rows
            if self._progress:
                self._progress("Writing", self._done, self._total)
