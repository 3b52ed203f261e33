"""`batches`: a pipeline's results as batches for a training loop."""

import contextlib
import functools
from collections.abc import Generator, Iterable, Iterator
from typing import Literal

import numpy as np

from gtpipe._arguments import checked_integer, coerce
from gtpipe._integers import ceil_div
from gtpipe.errors import ArgumentError, PipelineError
from gtpipe.perception.dataset import SourceLike
from gtpipe.perception.labels.class_lists import ClassesLike
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.pipelines.backends.choice import GPU_MEMORY, create_backend
from gtpipe.pipelines.loader.batch import Batch, BatchTensor
from gtpipe.pipelines.loader.epochs import Epoch, PassCounter, Sampling, data_loader_worker
from gtpipe.pipelines.loader.loading import Loading, Missing, fixed_shape
from gtpipe.pipelines.plan.pipeline import PipelineLike, load_pipeline
from gtpipe.pipelines.runtime.backend import Backend, Unread
from gtpipe.pipelines.runtime.resources import worker_count
from gtpipe.pipelines.runtime.runner import Read, Runner, bytes_per_capture, naming_unreadable
from gtpipe.pipelines.runtime.threads import ThreadPool

# All loaders share one, so that the next epoch gets this one's buffers. Fresh memory costs more than filling it.
_cpu_backend = functools.cache(lambda: create_backend("cpu"))


def batches(
    src: SourceLike,
    pipeline: PipelineLike | None = None,
    batch_size: int = 32,
    *,
    backend: Literal["cpu", "gpu", "auto"] = "cpu",
    device: int | None = None,
    gpu_memory: float = GPU_MEMORY,
    columns: Iterable[str] | None = None,
    split: str | None = None,
    classes: ClassesLike | None = None,
    missing: Missing = "error",
    shuffle: bool = False,
    seed: int = 0,
    epoch: int | None = None,
    start: int = 0,
    rank: int = 0,
    world_size: int = 1,
    drop_last: bool = False,
    workers: int | None = None,
) -> "Batches":
    """Make a loader that gives the captures of a source in batches, after a pipeline's steps.

    Batches are computed ahead on threads, and each stays valid for as long as it is held. Each loop over the loader
    is a pass, with a new order and new augmentation.

    Args:
        src: A path or URL, a `Dataset`, or a list of these, which are merged.
        pipeline: The steps: a TOML file's path, the same structure as a dict, or a list of steps.
        batch_size: The number of rows in a batch.
        backend: Where the steps run and the tensors lie. `"auto"` takes the GPU if one is usable.
        device: Which GPU. By default the calling thread's, which `torch.cuda.set_device` sets.
        gpu_memory: The most gigabytes of GPU memory to use, apart from batches that are kept past their turn.
        columns: Which of the pipeline's results to give. Only what they need is read and computed.
        split: The split to take, such as `"train"`, or `"all"`. It is needed if the source has several.
        classes: Pins the class numbers: a list of names, a text file, a `data.yaml`, a COCO file or an earlier export.
        missing: What to do about a capture that lacks a tensor. `"error"` raises when that column of its batch is
            read, and `"zeros"` puts zeros in its place. `"skip"` leaves the capture out, and also one that lacks
            the labels of its objects or any column named in `columns`.
        shuffle: Whether to mix the whole dataset, in an order that depends on `seed` and the epoch.
        seed: For the order and the random steps. Give every rank the same.
        epoch: Pins the order and the random steps. By default each pass takes the next epoch, counting from 0,
            even if `batches` is called again for it.
        start: Resumes after this many batches of `epoch`. They are not computed, and `len` leaves them out.
        rank: Which share to take, counting from 0.
        world_size: Into how many equal shares the rows are dealt, after steps have dropped or multiplied them. Up to
            `world_size - 1` rows at the end of the order are left out.
        drop_last: Whether to leave out a last batch that is smaller than the others.
        workers: The number of threads. By default, one for each core.

    Returns:
        The loader, which yields a `Batch` at a time.

    Raises:
        UsageError: An argument is wrong, the pipeline does not fit the source, or `split` is needed.
        DataError: A file is damaged. The loop over the batches can raise it too.
        BackendError: The GPU was asked for, and cannot be used.
    """
    world_size = checked_integer("world_size", world_size, 1)
    rank, seed = checked_integer("rank", rank, 0, world_size - 1), checked_integer("seed", seed, 0, 2**64 - 1)
    batch_size, start = checked_integer("batch_size", batch_size, 1), checked_integer("start", start, 0)
    threads, steps = worker_count(workers), load_pipeline(pipeline, classes)
    chosen = create_backend(backend, device, gpu_memory)
    loading = Loading(src, split, steps, coerce("missing", missing, Missing))
    loading.choose(columns)
    if start and epoch is None and (shuffle or loading.plan.is_random):
        raise ArgumentError("'start' resumes an epoch, whose order and draws depend on its number. Give 'epoch' too.")
    sampling = Sampling(bool(shuffle), seed, rank, world_size, batch_size, drop_last, start)
    chosen = _cpu_backend() if chosen.name == "cpu" else chosen
    return Batches(loading, chosen, sampling, threads, epoch)


class Batches:
    """The loader that `batches` returns. Each loop over it is the next epoch, unless one was given.

    `len` is the number of batches in the pass that is under way, or else in the next.
    """

    def __init__(self, loading: Loading, backend: Backend, sampling: Sampling, threads: int, epoch: int | None) -> None:
        self._loading, self._plan, self._rows, self._backend = loading, loading.plan, loading.rows, backend
        self._sampling, self._size, self._threads = sampling, sampling.batch_size, threads
        identity = loading.identity(), sampling.shuffle, sampling.seed
        self._passes = PassCounter(identity, sampling.rank, sampling.world_size)
        self._pinned = None if epoch is None else Epoch.pinned(epoch)
        self._running: Epoch | None = None
        self._rows_done = {self._next_epoch().number: sampling.start * self._size}
        self._last_counts: tuple[int, Array] | None = None
        self._iterator: Iterator[Batch] | None = None
        is_exact = all(None not in column.shape for column in self.schema.values())
        self._pace = backend.pace_loader(bytes_per_capture(self.schema), self._size, threads, is_exact)
        self._group_size = max(1, self._pace.rows // self._plan.rows_a_capture)

    @property
    def schema(self) -> Schema:
        """The columns of each batch."""
        return self._loading.schema

    @property
    def backend(self) -> str:
        """Where the steps run: `"cpu"` or `"gpu"`."""
        return self._backend.name

    def set_epoch(self, epoch: int) -> None:
        """Pin the order and the random steps of the passes that follow.

        Args:
            epoch: The epoch's number, from 0. `start` holds only for the epoch with which it was given.
        """
        self._pinned = Epoch.pinned(epoch)
        self._running = self._iterator = None

    def __len__(self) -> int:
        epoch = self._running or self._next_epoch()
        rows = int(self._counts(epoch.shared).sum()) // self._sampling.world_size
        left = max(rows - self._rows_done.get(epoch.number, 0), 0)
        return left // self._size if self._sampling.drop_last else ceil_div(left, self._size)

    def __iter__(self) -> Iterator[Batch]:
        epoch, is_counted = self._next_epoch(), self._pinned is None
        if is_counted:
            self._passes.start(epoch)
        self._running, is_empty = epoch, True
        try:
            with self._new_pool() as pool, contextlib.closing(self._batches(epoch, pool)) as batches:
                for batch in batches:
                    is_empty = False
                    if self._sampling.drop_last and batch.size < self._size:
                        break
                    yield batch
                    if is_counted:  # the caller has come back, so this is more than a peek
                        self._passes.confirm(epoch)
        except BaseException:
            # The loop was left early. After a whole pass, the memory is kept for the next.
            self._backend.release()
            raise
        finally:
            if self._running == epoch:
                self._running = None
        if is_empty and not self._counts(epoch.shared).any():
            self._loading.explain_no_rows()

    def __next__(self) -> Batch:
        self._iterator = self._iterator or iter(self)
        return next(self._iterator)

    def _next_epoch(self) -> Epoch:
        return self._pinned or self._passes.next_epoch()

    def _new_pool(self) -> ThreadPool:
        return ThreadPool(self._threads, self._pace.groups)

    def _new_runner(self, pool: ThreadPool, epoch: int) -> Runner:
        return Runner(self._loading.source, self._plan, self._backend, pool.map, self._sampling.seed, epoch)

    def _counts(self, epoch: int) -> Array:
        """How many rows each capture becomes. Where steps drop or multiply rows, this takes a pass over the labels."""
        epoch = epoch if self._plan.selects_at_random else 0
        if self._last_counts is None or self._last_counts[0] != epoch:
            with self._new_pool() as pool:
                self._last_counts = epoch, self._new_runner(pool, epoch).count_rows(self._rows, pool, self._group_size)
        return self._last_counts[1]

    def _epoch_of_steps(self, epoch: Epoch) -> int:
        """The epoch for random steps: this rank's own, unless that changes the rows that the ranks agreed on."""
        if epoch.own == epoch.shared or np.array_equal(self._counts(epoch.own), self._counts(epoch.shared)):
            return epoch.own
        if data_loader_worker():
            raise ArgumentError(
                "A random step decides which rows there are, and the DataLoader workers of several ranks cannot "
                "agree on the epoch. Give 'epoch'."
            )
        return epoch.shared

    def _batches(self, epoch: Epoch, pool: ThreadPool) -> Generator[Batch, None, None]:
        """Compute this rank's share in groups of several batches, which costs less Python for each."""
        runner, done = self._new_runner(pool, self._epoch_of_steps(epoch)), self._rows_done.get(epoch.number, 0)
        if self._plan.selections and self._sampling.world_size == 1 and not done:
            # All rows are wanted, so the first batch need not wait for them to be counted.
            share, wanted, is_one_each = self._rows[self._sampling.order(len(self._rows), epoch.shared)], None, False
        else:
            counts = self._counts(epoch.shared)
            (share, wanted), is_one_each = self._sampling.share(self._rows, counts, epoch, done), not np.any(counts > 1)
        starts = range(0, len(share), self._group_size)
        bundles = runner.bundles(share[start : start + self._group_size].tolist() for start in starts)

        def compute_and_cut(read: Read) -> list[Batch]:
            with self._backend.stream():
                captures = runner.compute(read)
                return self._cut(captures, pool) if captures else []

        if is_one_each and self._plan.rows_a_capture == 1:
            groups = pool.read_ahead(runner.read_bundle, compute_and_cut, bundles)
        else:
            results = filter(None, pool.read_ahead(runner.read_bundle, runner.compute, bundles))
            groups = (self._cut(rows, pool) for rows in _evened(results, self._size, wanted))
        for group in groups:
            while group:  # so that a batch is freed as soon as the caller drops it
                yield group.pop(0)

    def _cut(self, captures: Captures, pool: ThreadPool) -> list[Batch]:
        """Cut a group into batches. Tensors that no step touched are decoded first, for the whole group at once."""
        with self._backend.stream(), naming_unreadable(captures):
            tensors = {name: self._backend.decode_ahead(each, pool.map) for name, each in captures.tensors.items()}
            group, starts = Captures(captures.records, tensors), range(0, len(captures), self._size)
            return [self._batch(group.slice(start, start + self._size), pool) for start in starts]

    def _batch(self, captures: Captures, pool: ThreadPool) -> Batch:
        tensors = {}
        for name, each in captures.tensors.items():
            column = self.schema[name]
            shape = _common_shape(column, each.shapes())
            if shape is not None and column.element_type:
                array = self._backend.stack(Unread(each, shape, column.element_type.dtype), pool.map)
                tensors[name] = BatchTensor(*self._backend.lend(array))
        present = {name: ~each.is_null() for name, each in captures.tensors.items()}
        return Batch(self.schema, captures.records, tensors, present, self._loading.missing == "zeros")


def _evened(parts: Iterable[Captures], size: int, wanted: Array | None) -> Iterator[Captures]:
    """The `wanted` rows of the parts, or all of them, `size` at a time."""
    left: list[Captures] = []
    for part in parts:
        if wanted is not None:
            is_kept, wanted = np.split(wanted, [len(part)])
            part = part if is_kept.all() else part.take(np.flatnonzero(is_kept).tolist())
        rows = Captures.concatenate([*left, part])
        whole = len(rows) - len(rows) % size
        yield from (rows.slice(start, start + size) for start in range(0, whole, size))
        left = [rows.slice(whole, len(rows))] if whole < len(rows) else []
    yield from left


def _common_shape(column: Column, shapes: set[tuple[int, ...]]) -> tuple[int, ...] | None:
    """The one shape of a batch's tensors. None if no capture has one and the schema cannot say what it would be."""
    if len(shapes) > 1:
        remedy = "Add a 'resize' step with a width and a height" if column.dims else "Make them equal with a step"
        raise PipelineError(
            f"'{column.name}' has the shapes {' and '.join(map(str, sorted(shapes)[:3]))} in one batch, which "
            f"cannot be stacked. {remedy}, or use batch_size=1."
        )
    return next(iter(shapes)) if shapes else fixed_shape(column)
