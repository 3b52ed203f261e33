"""The engine with a training loop as its sink."""

import contextlib
import functools
import os
import sys
import warnings
from collections.abc import Generator, Iterable, Iterator, Sequence

import numpy as np

from gtpipe.errors import GtpipeWarning, PipelineError
from gtpipe.perception import dataset
from gtpipe.perception.captures import AlikeCells, Captures, Cells, shapes_of
from gtpipe.perception.element_type import Array
from gtpipe.perception.schema import Column, Schema
from gtpipe.perception.store.packed_cells import PackedCells
from gtpipe.pipelines.backends import GPU_MEMORY, open_device
from gtpipe.pipelines.batch import Batch, BatchTensor
from gtpipe.pipelines.job import Job, Read, bytes_per_capture
from gtpipe.pipelines.pipeline import PipelineLike, load_pipeline
from gtpipe.pipelines.plan import Plan
from gtpipe.pipelines.processor import Processor, Unread
from gtpipe.pipelines.runner import concatenate
from gtpipe.pipelines.stacks import Stack, stacked
from gtpipe.pipelines.workers import Workers, whole_number, worker_count

# The next epoch gets this one's buffers. Fresh memory costs more than filling it.
_lasting_device = functools.cache(lambda: open_device("cpu"))


def batches(
    src: str | os.PathLike[str] | dataset.Dataset,
    pipeline: PipelineLike | None = None,
    batch_size: int = 32,
    *,
    backend: str = "cpu",
    device: int | None = None,
    gpu_memory: float = GPU_MEMORY,
    columns: Iterable[str] | None = None,
    split: str | None = None,
    shuffle: bool = False,
    seed: int = 0,
    epoch: int = 0,
    start: int = 0,
    rank: int = 0,
    world_size: int = 1,
    drop_last: bool = False,
    workers: int | None = None,
) -> "Batches":
    """One pass over `src`, in batches that are computed ahead on threads. A batch stays valid while it is held.

    Args:
        src: a path, or what `open` returned.
        pipeline: a TOML file's path, the same structure as a dict, or a list of steps.
        backend: "cpu", "gpu", or "auto" for the GPU where one is usable.
        device: which GPU; by default the calling thread's, which `torch.cuda.set_device` sets.
        gpu_memory: the most gigabytes of GPU memory to use, apart from batches that are kept past their turn.
        columns: which of the pipeline's results to give. Nothing else is read or computed.
        split: take only the captures of this split, such as "train".
        shuffle: mix the whole dataset, in an order that depends on `seed` and `epoch` alone.
        start: resume after this many batches of the epoch. They are not computed, and `len` leaves them out.
        rank, world_size: take every `world_size`-th capture. All ranks get the same number of rows, so up to
            `world_size - 1` captures at the end of the order are left out; more, if steps drop or multiply rows.
        drop_last: leave out a last batch that is smaller than the others.
        workers: threads; by default one for each core.
    """
    batch_size, world_size = whole_number("batch_size", batch_size, 1), whole_number("world_size", world_size, 1)
    rank, threads = whole_number("rank", rank, 0, world_size - 1), worker_count(workers)
    seed, epoch = whole_number("seed", seed, 0, 2**64 - 1), whole_number("epoch", epoch, 0)
    steps, opened = load_pipeline(pipeline), open_device(backend, device, gpu_memory)
    opened = _lasting_device() if opened.name == "cpu" else opened
    data = (src if isinstance(src, dataset.Dataset) else dataset.open(src))._in_split(split)
    plan = Plan(steps, data.schema, frozenset(), [columns] if isinstance(columns, str) else columns)
    rows = np.arange(data._rows.start, data._rows.stop, data._rows.step)
    if shuffle:
        # The raw stream, which NumPy keeps the same in every release.
        rows = rows[np.argsort(np.random.PCG64([seed, epoch]).random_raw(len(rows)), kind="stable")]
    shares = [rows[: len(rows) - len(rows) % world_size][each::world_size] for each in range(world_size)]
    new_job = functools.partial(Job, data._source, plan, opened, seed=seed, epoch=epoch)
    return Batches(new_job, plan, opened, shares, rank, batch_size, drop_last, threads, whole_number("start", start, 0))


class Batches:
    """What `batches` returns. It has a length, and each loop over it gives the same batches."""

    def __init__(
        self,
        new_job: "functools.partial[Job]",
        plan: Plan,
        device: Processor,
        shares: Sequence[Array],
        rank: int,
        size: int,
        drop_last: bool,
        threads: int,
        start: int,
    ) -> None:
        self._new_job, self._schema, self._device = new_job, plan.schema, device
        self._changes_rows = bool(plan.selections)
        self._shares, self._rows = shares, shares[rank]
        self._size, self._drop_last, self._threads = size, drop_last, threads
        self._rows_done = start * size
        self._stepping: Iterator[Batch] | None = None
        is_exact = all(None not in column.shape for column in plan.schema.values())
        rows, self._groups_ahead = device.pace_feed(bytes_per_capture(plan.schema), size, threads, is_exact)
        self._group_size = max(1, rows // plan.rows_a_capture)

    @property
    def schema(self) -> Schema:
        """The columns of each batch."""
        return self._schema

    @property
    def backend(self) -> str:
        """ "cpu" or "gpu"."""
        return self._device.name

    @functools.cached_property
    def _length(self) -> int:
        """The rows that every rank can give. Where steps drop or multiply rows, this takes a pass over the labels."""
        if not self._changes_rows:
            return len(self._rows)
        with self._workers() as pool:
            counts = self._new_job(pool.map).counts
            return min(sum(map(sum, pool.ahead(counts, self._parts(share)))) for share in self._shares)

    def __len__(self) -> int:
        left = max(self._length - self._rows_done, 0)
        return left // self._size if self._drop_last else -(-left // self._size)

    def __iter__(self) -> Iterator[Batch]:
        unreported = [name for name, column in self._schema.items() if column.is_tensor]
        try:
            with self._workers() as pool, contextlib.closing(self._batches(self._new_job(pool.map), pool)) as batches:
                for batch in batches:
                    if self._drop_last and batch.size < self._size:
                        return
                    for name in [name for name in unreported if not batch.present(name).all()]:
                        unreported.remove(name)
                        message = f"Some captures have no '{name}'. batch.present('{name}') tells which."
                        warnings.warn(message, GtpipeWarning, stacklevel=2)
                    yield batch
        except BaseException:
            # The loop was left early. After a whole pass, the memory is kept for the next.
            self._device.release()
            raise

    def __next__(self) -> Batch:
        self._stepping = self._stepping or iter(self)
        return next(self._stepping)

    def _workers(self) -> Workers:
        return Workers(self._threads, self._groups_ahead)

    def _parts(self, rows: Array) -> Iterator[list[int]]:
        return (rows[start : start + self._group_size].tolist() for start in range(0, len(rows), self._group_size))

    def _batches(self, job: Job, pool: Workers) -> Generator[Batch, None, None]:
        if self._changes_rows:
            results = self._results_left(job, pool)
            most = max(self._length - self._rows_done, 0) if len(self._shares) > 1 else sys.maxsize
            groups = (self._cut(captures, pool) for captures in _evened(results, self._size, most))
        else:
            parts = self._parts(self._rows[self._rows_done :])
            groups = pool.read_ahead(job.read_bundle, functools.partial(self._group, job, pool), job.bundles(parts))
        for group in groups:
            while group:
                yield group.pop(0)

    def _results_left(self, job: Job, pool: Workers) -> Iterator[Captures]:
        """Where steps drop or multiply rows, the place to resume from is found by counting."""
        parts, done = self._parts(self._rows), self._rows_done
        while done and (part := next(parts, None)):
            count = sum(job.counts(part))
            if count > done and (captures := job.run(part)):
                yield captures.slice(done, count)
            done -= min(count, done)
        yield from filter(None, pool.read_ahead(job.read_bundle, job.compute, job.bundles(parts)))

    def _group(self, job: Job, pool: Workers, read: Read) -> list[Batch]:
        with self._device.lane():
            return self._cut(job.compute(read), pool)

    def _cut(self, captures: Captures | None, pool: Workers) -> list[Batch]:
        assert captures is not None
        with self._device.lane():
            tensors = {name: self._together(cells, pool) for name, cells in captures.tensors.items()}
            captures = Captures(captures.records, tensors)
            return [
                self._batch(captures.slice(at, at + self._size), pool) for at in range(0, len(captures), self._size)
            ]

    def _together(self, cells: Cells, pool: Workers) -> Cells:
        """Cells that no step touched are decoded for the whole group too, not batch by batch."""
        if not isinstance(cells, PackedCells):
            return cells
        return Stack(self._device.read(Unread(cells, cells.shape, cells.dtype), pool.map), self._device).cells()

    def _batch(self, captures: Captures, pool: Workers) -> Batch:
        tensors: dict[str, BatchTensor | None] = dict.fromkeys(captures.tensors)
        present = {}
        for name, cells in captures.tensors.items():
            column, is_alike = self._schema[name], isinstance(cells, AlikeCells)
            present[name] = np.ones(len(cells), bool) if is_alike else np.array([cell is not None for cell in cells])
            if (shape := _common_shape(column, {each for each in shapes_of(cells) if each is not None})) is not None:
                assert column.element_type
                array = stacked(Unread(cells, shape, column.element_type.dtype), self._device, pool.map)
                tensors[name] = BatchTensor(*self._device.lend(array))
        return Batch(self._schema, captures.records, tensors, present)


def _evened(parts: Iterable[Captures], size: int, most: int) -> Iterator[Captures]:
    """The first `most` rows of the parts, `size` at a time."""
    left: list[Captures] = []
    for part in parts:
        rows = concatenate([*left, part.slice(0, min(len(part), most))])
        most -= min(len(part), most)
        whole = len(rows) - len(rows) % size
        yield from (rows.slice(start, start + size) for start in range(0, whole, size))
        left = [rows.slice(whole, len(rows))]
    yield from filter(None, left)


def _common_shape(column: Column, shapes: set[tuple[int, ...]]) -> tuple[int, ...] | None:
    """None where no capture has a value and the schema cannot say what shape one would have."""
    if len(shapes) > 1:
        remedy = "Add a 'resize' step with a width and a height" if column.dims else "Make them equal with a step"
        raise PipelineError(
            f"'{column.name}' has the shapes {' and '.join(map(str, sorted(shapes)[:3]))} in one batch, which "
            f"cannot be stacked. {remedy}, or use batch_size=1."
        )
    known = tuple(length for length in column.shape if length is not None)
    return shapes.pop() if shapes else known if known == column.shape else None
