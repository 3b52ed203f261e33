"""The engine with a training loop as its sink."""

import functools
import os
import warnings
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from gtpipe._arguments import coerce
from gtpipe.errors import GtpipeWarning, PipelineError
from gtpipe.perception import dataset
from gtpipe.perception.element_type import Array
from gtpipe.perception.schema import Column, Schema
from gtpipe.pipelines.backends import Backend, open_device
from gtpipe.pipelines.batch import Batch, BatchTensor
from gtpipe.pipelines.job import Job
from gtpipe.pipelines.pipeline import PipelineLike, load_pipeline
from gtpipe.pipelines.plan import Plan
from gtpipe.pipelines.stacks import stack_cells
from gtpipe.pipelines.workers import Workers, whole_number, worker_count
from gtpipe.sentis.device import Device

# With this many captures under way for each worker, none waits while a batch is being finished.
_CAPTURES_A_WORKER = 6
# The next epoch gets this one's buffers. Fresh memory, above all if pinned, costs more than filling it.
_lasting_device = functools.cache(open_device)


def batches(
    src: str | os.PathLike[str] | dataset.Dataset,
    pipeline: PipelineLike | None = None,
    batch_size: int = 32,
    *,
    backend: str = "cpu",
    columns: Iterable[str] | None = None,
    shuffle: bool = False,
    seed: int = 0,
    epoch: int = 0,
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
        columns: which of the pipeline's results to give. Nothing else is read or computed.
        shuffle: mix the whole dataset, in an order that depends on `seed` and `epoch` alone.
        rank, world_size: take every `world_size`-th capture. All ranks get the same number, so up to
            `world_size - 1` captures at the end of the order are left out.
        drop_last: leave out a last batch that is smaller than the others.
        workers: threads; by default one for each core.
    """
    batch_size, world_size = whole_number("batch_size", batch_size, 1), whole_number("world_size", world_size, 1)
    rank, threads = whole_number("rank", rank, 0, world_size - 1), worker_count(workers)
    seed, epoch = whole_number("seed", seed, 0, 2**64 - 1), whole_number("epoch", epoch, 0)
    steps, device = load_pipeline(pipeline), _lasting_device(coerce("backend", backend, Backend))
    data = src if isinstance(src, dataset.Dataset) else dataset.open(src)
    plan = Plan(steps, data.schema, frozenset(), [columns] if isinstance(columns, str) else columns)
    rows = np.arange(data._rows.start, data._rows.stop, data._rows.step)
    if shuffle:
        # The raw stream, which NumPy keeps the same in every release.
        rows = rows[np.argsort(np.random.PCG64([seed, epoch]).random_raw(len(rows)), kind="stable")]
    rows = rows[: len(rows) - len(rows) % world_size][rank::world_size]
    rows = rows[: len(rows) - len(rows) % batch_size] if drop_last else rows
    new_job = functools.partial(Job, data._source, plan, device, seed=seed, epoch=epoch)
    return Batches(new_job, plan.schema, device, rows, batch_size, threads)


class Batches:
    """What `batches` returns. It has a length, and each loop over it gives the same batches."""

    def __init__(
        self, new_job: "functools.partial[Job]", schema: Schema, device: Device, rows: Array, size: int, threads: int
    ) -> None:
        self._new_job, self._schema, self._device = new_job, schema, device
        self._rows, self._size, self._threads = rows, size, threads
        self._stepping: Iterator[Batch] | None = None

    @property
    def schema(self) -> Schema:
        """The columns of each batch."""
        return self._schema

    @property
    def backend(self) -> str:
        """ "cpu" or "gpu"."""
        return self._device.name

    def __len__(self) -> int:
        return -(-len(self._rows) // self._size)

    def __iter__(self) -> Iterator[Batch]:
        parts = (self._rows[start : start + self._size].tolist() for start in range(0, len(self._rows), self._size))
        unreported = [name for name, column in self._schema.items() if column.is_tensor]
        with Workers(self._threads, max(2, min(-(-self._threads * _CAPTURES_A_WORKER // self._size), 64))) as pool:
            for batch in pool.ahead(functools.partial(self._batch, self._new_job(pool.map), pool), parts):
                for name in [name for name in unreported if not batch.present(name).all()]:
                    unreported.remove(name)
                    message = f"Some captures have no '{name}'. batch.present('{name}') tells which."
                    warnings.warn(message, GtpipeWarning, stacklevel=2)
                yield batch

    def __next__(self) -> Batch:
        self._stepping = self._stepping or iter(self)
        return next(self._stepping)

    def _batch(self, job: Job, pool: Workers, rows: Sequence[int]) -> Batch:
        captures = job.run(rows)
        assert captures is not None
        tensors: dict[str, BatchTensor | None] = {}
        for name, cells in captures.tensors.items():
            column = self._schema[name]
            shape = _common_shape(column, {cell.shape for cell in cells if cell})
            assert column.element_type
            dtype = column.element_type.dtype
            tensors[name] = (
                None if shape is None else BatchTensor(stack_cells(cells, shape, dtype, self._device, pool.map))
            )
        self._device.synchronize()
        present = {name: np.array([cell is not None for cell in cells]) for name, cells in captures.tensors.items()}
        return Batch(self._schema, captures.records, tensors, present)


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
