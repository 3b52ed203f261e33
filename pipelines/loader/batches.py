"""The engine with a training loop as its sink."""

import contextlib
import functools
from collections.abc import Generator, Iterable, Iterator

import numpy as np

from gtpipe._arguments import coerce
from gtpipe._integers import ceil_div
from gtpipe.errors import ArgumentError, PipelineError
from gtpipe.perception.labels.class_lists import ClassesLike
from gtpipe.perception.model.captures import AlikeCells, Captures, Cells, ParallelMap, shapes_of
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.store.packed_cells import PackedCells
from gtpipe.pipelines.backends.choice import GPU_MEMORY, open_device
from gtpipe.pipelines.loader.batch import Batch, BatchTensor
from gtpipe.pipelines.loader.epochs import Epoch, data_loader_worker
from gtpipe.pipelines.loader.loading import DatasetLike, Loading
from gtpipe.pipelines.loader.missing import Missing, fixed_shape
from gtpipe.pipelines.loader.sampling import Sampling, Share
from gtpipe.pipelines.plan.pipeline import PipelineLike, load_pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.runtime.job import Job, Read, bytes_per_capture
from gtpipe.pipelines.runtime.processor import Backend, Unread
from gtpipe.pipelines.runtime.runner import concatenate
from gtpipe.pipelines.runtime.stacks import Stack, stacked
from gtpipe.pipelines.runtime.workers import Workers, whole_number, worker_count

# The next epoch gets this one's buffers. Fresh memory costs more than filling it.
_lasting_device = functools.cache(lambda: open_device("cpu"))


def batches(
    src: DatasetLike,
    pipeline: PipelineLike | None = None,
    batch_size: int = 32,
    *,
    backend: str = "cpu",
    device: int | None = None,
    gpu_memory: float = GPU_MEMORY,
    columns: Iterable[str] | None = None,
    split: str | None = None,
    classes: ClassesLike | None = None,
    missing: str = "error",
    shuffle: bool = False,
    seed: int = 0,
    epoch: int | None = None,
    start: int = 0,
    rank: int = 0,
    world_size: int = 1,
    drop_last: bool = False,
    workers: int | None = None,
) -> "Batches":
    """Batches of `src`, computed ahead on threads. Each loop over them is a pass. A batch stays valid while it is held.

    Args:
        src: what `open` takes or returns.
        pipeline: a TOML file's path, the same structure as a dict, or a list of steps.
        backend: "cpu", "gpu", or "auto" for the GPU where one is usable.
        device: which GPU; by default the calling thread's, which `torch.cuda.set_device` sets.
        gpu_memory: the most gigabytes of GPU memory to use, apart from batches that are kept past their turn.
        columns: which of the pipeline's results to give. Nothing else is read or computed.
        split: the split to take, such as "train", or "all". Needed if the source has several.
        classes: fixes the class numbers: a list of names, a text file, a data.yaml, a COCO file or an earlier export.
        missing: for a capture that lacks a tensor: "error" when that column of its batch is read, "zeros" in its
            place, or "skip" the capture. "skip" also leaves out those that lack any column named in `columns`.
        shuffle: mix the whole dataset, in an order that depends on `seed` and the epoch alone.
        epoch: pins the order and the random steps. By default each pass takes the next epoch, counting from 0,
            even if `batches` is called again for it.
        start: resume after this many batches of `epoch`. They are not computed, and `len` leaves them out.
        rank, world_size: take one of `world_size` equal shares of the rows that the steps give. Up to
            `world_size - 1` rows at the end of the order are left out.
        drop_last: leave out a last batch that is smaller than the others.
        workers: threads; by default one for each core.
    """
    batch_size, world_size = whole_number("batch_size", batch_size, 1), whole_number("world_size", world_size, 1)
    rank, threads = whole_number("rank", rank, 0, world_size - 1), worker_count(workers)
    seed, start = whole_number("seed", seed, 0, 2**64 - 1), whole_number("start", start, 0)
    steps, opened = load_pipeline(pipeline, classes), open_device(backend, device, gpu_memory)
    opened = _lasting_device() if opened.name == "cpu" else opened
    loading = Loading(src, split, steps, coerce("missing", missing, Missing))
    plan = loading.choose(columns)
    if start and epoch is None and (shuffle or plan.is_random):
        raise ArgumentError("'start' resumes an epoch, whose order and draws depend on its number. Give 'epoch' too.")
    sampling = Sampling(bool(shuffle), seed, rank, world_size)
    return Batches(loading, plan, opened, sampling, batch_size, drop_last, threads, epoch, start)


class Batches:
    """What `batches` returns. It has a length, and each loop over it is the next epoch, unless one was given."""

    def __init__(
        self,
        loading: Loading,
        plan: Plan,
        device: Backend,
        sampling: Sampling,
        size: int,
        drop_last: bool,
        threads: int,
        epoch: int | None,
        start: int,
    ) -> None:
        self._loading, self._plan, self._schema, self._device = loading, plan, plan.schema, device
        self._sampling, self._size, self._drop_last, self._threads = sampling, size, drop_last, threads
        self._rows, self._passes = (
            loading.rows(plan),
            loading.pass_counter(sampling, sampling.rank, sampling.world_size),
        )
        self._pinned = None if epoch is None else whole_number("epoch", epoch, 0)
        self._running: Epoch | None = None
        """The epoch of the pass that is under way."""
        self._rows_done = {self._epoch().number: start * size}
        self._counted: tuple[int, Array] | None = None
        self._stepping: Iterator[Batch] | None = None
        is_exact = all(None not in column.shape for column in plan.schema.values())
        at_once, self._groups_ahead = device.pace_loader(bytes_per_capture(plan.schema), size, threads, is_exact)
        self._group_size = max(1, at_once // plan.rows_a_capture)

    @property
    def schema(self) -> Schema:
        """The columns of each batch."""
        return self._schema

    @property
    def backend(self) -> str:
        """ "cpu" or "gpu"."""
        return self._device.name

    def set_epoch(self, epoch: int) -> None:
        """Pin the order and the random steps of the passes that follow. `start` holds only for its own epoch."""
        self._pinned = whole_number("epoch", epoch, 0)
        self._running = self._stepping = None

    def __len__(self) -> int:
        """Of the pass that is under way, or else of the next."""
        epoch = self._epoch() if self._running is None else self._running
        rows = int(self._counts(epoch.shared).sum()) // self._sampling.world_size
        left = max(rows - self._rows_done.get(epoch.number, 0), 0)
        return left // self._size if self._drop_last else ceil_div(left, self._size)

    def __iter__(self) -> Iterator[Batch]:
        epoch, is_counted = self._epoch(), self._pinned is None
        if is_counted:
            self._passes.start(epoch)
        self._running, is_empty = epoch, True
        try:
            with self._workers() as pool, contextlib.closing(self._batches(epoch, pool)) as batches:
                for batch in batches:
                    is_empty = False
                    if self._drop_last and batch.size < self._size:
                        break
                    yield batch
                    # Not before, so that a rank which only looks at a first batch stays in step with the others.
                    if is_counted:
                        self._passes.confirm(epoch)
        except BaseException:
            # The loop was left early. After a whole pass, the memory is kept for the next.
            self._device.release()
            raise
        finally:
            if self._running == epoch:
                self._running = None
        if is_empty and not self._counts(epoch.shared).any():
            self._loading.explain_no_rows()

    def __next__(self) -> Batch:
        self._stepping = self._stepping or iter(self)
        return next(self._stepping)

    def _epoch(self) -> Epoch:
        """Of the next pass."""
        return self._passes.next_epoch() if self._pinned is None else Epoch.pinned(self._pinned)

    def _new_job(self, parallel_map: ParallelMap, epoch: int = 0) -> Job:
        return Job(self._loading.data._source, self._plan, self._device, parallel_map, self._sampling.seed, epoch)

    def _workers(self) -> Workers:
        return Workers(self._threads, self._groups_ahead)

    def _parts(self, rows: Array) -> Iterator[list[int]]:
        return (rows[start : start + self._group_size].tolist() for start in range(0, len(rows), self._group_size))

    def _counts(self, epoch: int) -> Array:
        """How many rows each capture becomes. Where steps drop or multiply rows, this takes a pass over the labels."""
        if not self._plan.selections:
            return np.ones(len(self._rows), np.int8)
        epoch = epoch if self._plan.selects_at_random else 0
        if self._counted is None or self._counted[0] != epoch:
            with self._workers() as pool:
                parts = pool.ahead(self._new_job(pool.map, epoch).counts, self._parts(self._rows))
                self._counted = epoch, np.array([count for part in parts for count in part], np.int64)
        return self._counted[1]

    def _draws(self, epoch: Epoch) -> int:
        """The epoch of the random steps: this rank's own, unless that changes the rows that the ranks agreed on."""
        if epoch.own == epoch.shared or np.array_equal(self._counts(epoch.own), self._counts(epoch.shared)):
            return epoch.own
        if data_loader_worker():
            raise ArgumentError(
                "A random step decides which rows there are, and the DataLoader workers of several ranks cannot "
                "agree on the epoch. Give 'epoch'."
            )
        return epoch.shared

    def _batches(self, epoch: Epoch, pool: Workers) -> Generator[Batch, None, None]:
        done, job = self._rows_done.get(epoch.number, 0), self._new_job(pool.map, self._draws(epoch))
        if self._plan.selections and self._sampling.world_size == 1 and not done:
            # All rows are wanted, so the first batch need not wait for them to be counted.
            share, is_one_each = Share(self._rows[self._sampling.order(len(self._rows), epoch.shared)]), False
        else:
            counts = self._counts(epoch.shared)
            share, is_one_each = self._sampling.share(self._rows, counts, epoch, done), not np.any(counts > 1)
        bundles = job.bundles(self._parts(share.captures))
        if is_one_each and self._plan.rows_a_capture == 1:
            groups = pool.read_ahead(job.read_bundle, functools.partial(self._group, job, pool), bundles)
        else:
            results = filter(None, pool.read_ahead(job.read_bundle, job.compute, bundles))
            groups = (self._cut(rows, pool) for rows in _evened(results, self._size, share.wanted))
        for group in groups:
            while group:
                yield group.pop(0)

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
        return Batch(self._schema, captures.records, tensors, present, self._loading.missing is Missing.ZEROS)


def _evened(parts: Iterable[Captures], size: int, wanted: Array | None) -> Iterator[Captures]:
    """The `wanted` rows of the parts, or all of them, `size` at a time."""
    left: list[Captures] = []
    for part in parts:
        if wanted is not None:
            is_kept, wanted = np.split(wanted, [len(part)])
            part = part if is_kept.all() else part.take(np.flatnonzero(is_kept).tolist())
        rows = concatenate([*left, part])
        whole = len(rows) - len(rows) % size
        yield from (rows.slice(start, start + size) for start in range(0, whole, size))
        left = [rows.slice(whole, len(rows))] if whole < len(rows) else []
    yield from left


def _common_shape(column: Column, shapes: set[tuple[int, ...]]) -> tuple[int, ...] | None:
    """None where no capture has a value and the schema cannot say what shape one would have."""
    if len(shapes) > 1:
        remedy = "Add a 'resize' step with a width and a height" if column.dims else "Make them equal with a step"
        raise PipelineError(
            f"'{column.name}' has the shapes {' and '.join(map(str, sorted(shapes)[:3]))} in one batch, which "
            f"cannot be stacked. {remedy}, or use batch_size=1."
        )
    return shapes.pop() if shapes else fixed_shape(column)
