"""`batches`: a pipeline's results as batches for a training loop."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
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
from gtpipe.pipelines.loader.batch import Batch, BatchRows, BatchTensor
from gtpipe.pipelines.loader.epochs import Epoch, PassCounter, Sampling, data_loader_worker
from gtpipe.pipelines.loader.loading import Loading, Missing, fixed_shape
from gtpipe.pipelines.loader.mixing import checked_shares
from gtpipe.pipelines.loader.reuse import kept
from gtpipe.pipelines.loader.sample_shape import checked_shape
from gtpipe.pipelines.loader.samples import Samples, for_samples
from gtpipe.pipelines.loader.visits import RepeatedSource, Visits, numbered_visits
from gtpipe.pipelines.loader.weights import WeightsLike
from gtpipe.pipelines.plan.pipeline import PipelineLike, load_pipeline
from gtpipe.pipelines.runtime.backend import Backend, Unread
from gtpipe.pipelines.runtime.resources import worker_count
from gtpipe.pipelines.runtime.runner import Read, Runner, bytes_per_capture, naming_unreadable
from gtpipe.pipelines.runtime.threads import ThreadPool

# By default one core in this many is left to the trainer, whose threads would otherwise wait their turn on a core.
_CORES_FOR_A_SPARE = 8


def batches(
    src: SourceLike,
    pipeline: PipelineLike | None = None,
    batch_size: int = 32,
    *,
    backend: Literal["cpu", "gpu", "auto"] = "cpu",
    device: int | None = None,
    gpu_memory: float | None = GPU_MEMORY,
    columns: Iterable[str] | None = None,
    split: str | None = None,
    classes: ClassesLike | None = None,
    missing: Missing = "error",
    shares: Sequence[float] | None = None,
    weights: WeightsLike | None = None,
    views: Sequence[str] | None = None,
    clip: int | None = None,
    stride: int = 1,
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
        batch_size: The number of rows in a batch, or with `views` or `clip` the number of samples.
        backend: Where the steps run and the tensors lie. `"auto"` takes the GPU if one is usable.
        device: Which GPU. By default the calling thread's, which `torch.cuda.set_device` sets.
        gpu_memory: The most gigabytes of GPU memory to use, apart from batches that are kept past their turn.
            By default 1.5, or more where two batches need more.
        columns: Which of the pipeline's results to give. Only what they need is read and computed.
        split: The split to take, such as `"train"`, or `"all"`. It is needed if the source has several.
        classes: Pins the class numbers: a list of names, a text file, a `data.yaml`, a COCO file or an earlier export.
        missing: What to do about a capture that lacks a tensor. `"error"` raises when that column of its batch is
            read, and `"zeros"` puts zeros in its place. `"skip"` leaves the capture out, and also one that lacks
            the labels of its objects or any column named in `columns`.
        shares: For each source in the list `src`, its part of every epoch's rows, as in `[0.8, 0.2]`. The epoch keeps
            its length, so some captures are repeated, each time with new draws, and others wait for a later epoch.
        weights: How often to take each capture, relative to the others of its share. It is an array with a number for
            each row of `src` or of its split, a list with an array for each source, or `"class"` to balance classes.
        views: The sensors of which a sample has a capture each, from left to right, as in `["left", "right"]`. Each
            column gains an axis for them. They share their random draws, and a flip swaps those that lie side by side.
        clip: The number of frames in a sample, which share their random draws. Each column gains an axis for them,
            before that of the views. A clip starts at every frame, and never crosses a sequence, a gap or a split.
        stride: How many steps lie between the frames of a clip.
        shuffle: Whether to mix the whole dataset, in an order that depends on `seed` and the epoch.
        seed: For the order and the random steps. Give every rank the same.
        epoch: Pins the order and the random steps. By default each pass takes the next epoch, counting from 0,
            even if `batches` is called again for it.
        start: Resumes after this many batches of `epoch`. They are not computed, and `len` leaves them out.
        rank: Which share to take, counting from 0.
        world_size: Into how many equal shares the rows are dealt, after steps have dropped or multiplied them. Up to
            `world_size - 1` rows at the end of the order are left out.
        drop_last: Whether to leave out a last batch that is smaller than the others.
        workers: The number of threads. By default, one for each core, less an eighth that is left to the trainer.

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
    if workers is None:
        threads -= threads // _CORES_FOR_A_SPARE
    fractions = None if shares is None else checked_shares(shares, src)
    chosen = create_backend(backend, device, gpu_memory)
    shape = checked_shape(views, clip, stride)
    loading = Loading(src, split, for_samples(steps, shape), coerce("missing", missing, Missing))
    loading.choose(columns)
    samples = shape and Samples(loading, shape, by_source=shares is not None)
    if start and epoch is None and (shuffle or loading.plan.is_random or shares is not None or weights is not None):
        raise ArgumentError("'start' resumes an epoch, whose order and draws depend on its number. Give 'epoch' too.")
    sampling = Sampling(bool(shuffle), seed, rank, world_size, batch_size, drop_last, start)
    chosen = _cpu_backend() if chosen.name == "cpu" else chosen
    return Batches(loading, chosen, sampling, threads, epoch, fractions, weights, samples)


def _cpu_backend() -> Backend:
    """All loaders share one, so that the next epoch gets this one's buffers. Fresh memory is slow to fill."""
    return kept().get(kept().backends, "cpu", lambda: create_backend("cpu"))


@dataclass
class _Progress:
    """What changes while a loader is used."""

    pinned: Epoch | None
    running: Epoch | None = None
    last_counts: tuple[int, Array] | None = None


class Batches:
    """The loader that `batches` returns. Each loop over it is the next epoch, unless one was given.

    `len` is the number of batches in the pass that is under way, or else in the next.
    """

    def __init__(
        self,
        loading: Loading,
        backend: Backend,
        sampling: Sampling,
        threads: int,
        epoch: int | None,
        shares: Array | None,
        weights: WeightsLike | None,
        samples: Samples | None,
    ) -> None:
        self._loading, self._plan, self._backend = loading, loading.plan, backend
        self._rows = numbered_visits(loading.rows, len(loading.source))
        is_mixed = shares is not None or weights is not None
        has_repeats = is_mixed or self._rows.max(initial=-1) >= len(loading.source)
        self._source = RepeatedSource(loading.source) if has_repeats else loading.source
        self._samples, self._axes, each = samples, samples.axes if samples else (), samples.size if samples else 1
        if samples:
            self._rows, self._source = self._rows[samples.places], samples.source
        self._sampling, self._size, self._threads = sampling, sampling.batch_size, threads
        self._captures_a_batch = self._size * each
        identity = loading.identity(), samples and samples.identity, sampling.shuffle, sampling.seed
        self._passes = PassCounter(identity, sampling.rank, sampling.world_size)
        self._progress = _Progress(None if epoch is None else Epoch.pinned(epoch))
        self._rows_done = {self._next_epoch().number: sampling.start * self._size}
        self._iterator: Iterator[Batch] | None = None
        is_exact = all(None not in column.shape for column in self.schema.values())
        self._pace = backend.pace_loader(bytes_per_capture(self.schema), self._captures_a_batch, threads, is_exact)
        self._group_size = max(1, self._pace.rows // (self._plan.rows_a_capture * each))
        self._mixture = None
        if is_mixed:
            counts = self._counts(self._next_epoch().shared)
            self._mixture = loading.mixture(shares, weights, counts, samples)
            self._mixture.rows_of_sources(counts)  # so that it raises here, and not in the loop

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
        self._progress.pinned = Epoch.pinned(epoch)
        self._progress.running = self._iterator = None

    def __len__(self) -> int:
        epoch = self._progress.running or self._next_epoch()
        rows = int(self._counts(epoch.shared).sum()) // self._sampling.world_size
        left = max(rows - self._rows_done.get(epoch.number, 0), 0)
        return left // self._size if self._sampling.drop_last else ceil_div(left, self._size)

    def __iter__(self) -> Iterator[Batch]:
        epoch, is_counted = self._next_epoch(), self._progress.pinned is None
        if is_counted:
            self._passes.start(epoch)
        self._progress.running, is_empty = epoch, True
        try:
            with self._new_pool() as pool, contextlib.closing(self._batches(epoch, pool)) as batches:
                for batch in batches:
                    is_empty = False
                    if self._sampling.drop_last and batch.size < self._size:
                        break
                    yield batch
                    if is_counted:  # the caller has come back, so this is more than a peek
                        self._passes.confirm(epoch)
        finally:
            if self._progress.running == epoch:
                self._progress.running = None
        if is_empty and not self._counts(epoch.shared).any():
            self._loading.explain_no_rows()

    def __next__(self) -> Batch:
        # Of a copy, since a pass that referred back to its loader would keep its threads until a garbage collection.
        self._iterator = self._iterator or iter(copy.copy(self))
        return next(self._iterator)

    def _next_epoch(self) -> Epoch:
        return self._progress.pinned or self._passes.next_epoch()

    def _new_pool(self) -> contextlib.AbstractContextManager[ThreadPool]:
        return kept().threads(self._threads, self._pace.groups, self._backend)

    def _new_runner(self, backend: Backend, pool: ThreadPool, epoch: int) -> Runner:
        seed, loading = self._sampling.seed, self._loading
        return Runner(self._source, self._plan, backend, pool.map, seed, epoch, whole=loading.source, pool=loading.pool)

    def _backend_of_pass(self) -> Backend:
        return self._backend

    def _hand_over(self, group: list[Batch]) -> Iterator[Batch]:
        """Give a finished group's batches. This may be called on any thread, and its result runs on the caller's."""
        while group:  # so that a batch is freed as soon as the caller drops it
            yield group.pop(0)

    def _counts(self, epoch: int) -> Array:
        """How many rows each capture becomes. Where steps drop or multiply rows, this takes a pass over the labels."""
        if not self._plan.selections:
            return np.ones(len(self._rows), np.int8)
        epoch = epoch if self._plan.selects_at_random else 0
        if self._progress.last_counts is None or self._progress.last_counts[0] != epoch:
            question = "counts", self.backend, self._sampling.seed, epoch, self._samples and self._samples.identity
            self._progress.last_counts = epoch, self._loading.survey(question, lambda: self._count(epoch, self._rows))
        return self._progress.last_counts[1]

    def _count(self, epoch: int, visits: Array) -> Array:
        with self._new_pool() as pool:
            runner = self._new_runner(self._backend, pool, epoch)
            if self._samples:
                return self._samples.count(visits, lambda numbers: runner.count_rows(numbers, pool, self._pace.rows))
            return runner.count_rows(visits, pool, self._group_size)

    def _visits(self, epoch: int) -> Visits:
        """What all ranks together compute in an epoch."""
        counts, seed, shuffle = self._counts(epoch), self._sampling.seed, self._sampling.shuffle
        if self._mixture:
            return self._mixture.draw(counts, functools.partial(self._count, epoch), seed, epoch, shuffle)
        return self._sampling.each_once(self._rows, counts, epoch)

    def _epoch_of_steps(self, epoch: Epoch, visits: Visits) -> int:
        """The epoch for random steps: this rank's own, unless that changes the rows that the ranks agreed on."""
        if epoch.own == epoch.shared or not self._plan.selects_at_random:
            return epoch.own
        is_alike = np.array_equal(self._counts(epoch.own), self._counts(epoch.shared))
        if is_alike and (not self._mixture or np.array_equal(self._count(epoch.own, visits.numbers), visits.counts)):
            return epoch.own
        if data_loader_worker():
            raise ArgumentError(
                "A random step decides which rows there are, and the DataLoader workers of several ranks cannot "
                "agree on the epoch. Give 'epoch'."
            )
        return epoch.shared

    def _batches(self, epoch: Epoch, pool: ThreadPool) -> Generator[Batch, None, None]:
        """Compute this rank's share in groups of several batches, which costs less Python for each."""
        backend, done = self._backend_of_pass(), self._rows_done.get(epoch.number, 0)
        is_alone = self._sampling.world_size == self._sampling.workers == 1
        if self._plan.selections and is_alone and not (done or self._mixture or self._samples):
            # All rows are wanted, so the first batch need not wait for them to be counted.
            share, wanted, is_one_each = self._rows[self._sampling.order(len(self._rows), epoch.shared)], None, False
            drawn = epoch.own
        else:
            visits = self._visits(epoch.shared)
            (share, wanted), is_one_each = self._sampling.share(visits, epoch, done), not np.any(visits.counts > 1)
            drawn = self._epoch_of_steps(epoch, visits)
        runner = self._new_runner(backend, pool, drawn)
        # The first group is one batch, for which the caller is waiting.
        first = min(ceil_div(self._size, self._plan.rows_a_capture), self._group_size)
        ends = [0, *range(first, len(share), self._group_size), len(share)] if len(share) else []
        if self._samples:
            bundles = runner.bundles(self._samples.in_groups(share, ends, self._sampling.seed, drawn))
        else:
            bundles = runner.bundles(share[start:end].tolist() for start, end in itertools.pairwise(ends))

        def compute_and_cut(read: Read) -> Iterator[Batch]:
            with backend.stream():
                captures = runner.compute(read)
                group = self._cut(captures, backend, pool) if captures else []
            return self._hand_over(group)

        if is_one_each and self._plan.rows_a_capture == 1:
            groups = pool.read_ahead(runner.read_bundle, compute_and_cut, bundles)
        else:
            results = filter(None, pool.read_ahead(runner.read_bundle, runner.compute, bundles))
            groups = (self._hand_over(self._cut(rows, backend, pool)) for rows in _evened(results, self._size, wanted))
        for group in groups:
            yield from group

    def _cut(self, captures: Captures, backend: Backend, pool: ThreadPool) -> list[Batch]:
        """Cut a group into batches. Tensors that no step touched are decoded first, for the whole group at once."""
        with backend.stream(), naming_unreadable(captures):
            tensors = {name: backend.decode_ahead(each, pool.map) for name, each in captures.tensors.items()}
            group, size = Captures(captures.records, tensors), self._captures_a_batch
            return [self._batch(group.slice(at, at + size), backend, pool) for at in range(0, len(captures), size)]

    def _batch(self, captures: Captures, backend: Backend, pool: ThreadPool) -> Batch:
        tensors = {}
        for name, each in captures.tensors.items():
            column = self.schema[name]
            shape = _common_shape(column, each.shapes())
            if shape is not None and column.element_type:
                array = backend.stack(Unread(each, shape, column.element_type.dtype), pool.map)
                tensors[name] = BatchTensor(*backend.lend(array))
        present = {name: ~each.is_null() for name, each in captures.tensors.items()}
        allows_zeros = self._loading.missing == "zeros"
        return Batch(tensors, BatchRows(self.schema, captures.records, present, allows_zeros, self._axes))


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
