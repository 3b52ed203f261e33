"""A cluster as the place where shards are written."""

import contextlib
import functools
import importlib
import importlib.util
import inspect
import itertools
import os
import pickle
import socket
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from pathlib import Path
from types import ModuleType
from typing import Any, Self

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError, BackendError, ClusterError, GtpipeError, GtpipeWarning, PipelineError
from gtpipe.perception.io.buckets.bucket import Bucket, BucketError
from gtpipe.perception.io.buckets.path import BucketPath
from gtpipe.perception.io.locations import Location, absolute
from gtpipe.perception.io.source_files import storage_errors
from gtpipe.perception.model.distributed_map import spreading
from gtpipe.perception.store.bucket_lock import check_may_write
from gtpipe.perception.store.sink import ShardRecord, Sink
from gtpipe.pipelines.backends.choice import BackendName, open_device
from gtpipe.pipelines.plan.pipeline import Pipeline
from gtpipe.pipelines.runtime.workers import worker_count
from gtpipe.pipelines.steps.function import FunctionStep
from gtpipe.pipelines.writing.executors.ray import connection
from gtpipe.pipelines.writing.executors.ray.connection import Node
from gtpipe.pipelines.writing.executors.ray.tasks import Tasks, pickled
from gtpipe.pipelines.writing.executors.threads import Executor
from gtpipe.pipelines.writing.shards import Shards, ShardWriter

# One that runs, and one that waits, so that no core idles while the driver takes a record.
_TASKS_A_SLOT = 2
# A process keeps its first GPU and its memory there, so each GPU task has a new one. That takes longer to start than
# a GPU takes for a shard.
_MOST_SHARDS_A_GPU_TASK = 64
_FEWEST_TASKS_A_GPU = 4


class RayExecutor(Executor):
    """Entering joins the cluster, checks its nodes and chooses the backend."""

    def __init__(
        self, address: str, pipeline: Pipeline, backend: str, device: int | None, gpu_memory: float, workers: int | None
    ) -> None:
        if device is not None:
            raise ArgumentError("'device' cannot be given with 'ray_address': Ray chooses each task's GPU.")
        open_device("cpu", None, gpu_memory)  # checks the number
        self._address, self._asked = connection.checked_address(address), coerce("backend", backend, BackendName)
        self._gpu_memory, self._workers = gpu_memory, None if workers is None else worker_count(workers)
        self._functions = [step for step in pipeline.steps if isinstance(step, FunctionStep)]
        self._under_way: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        self._warn = functools.cache(lambda message: warnings.warn(message, GtpipeWarning, stacklevel=2))

    def __enter__(self) -> Self:
        with contextlib.ExitStack() as stack:
            self._name = stack.enter_context(connection.joined(self._address))
            self._check_functions()
            self._choose(connection.nodes())
            stack.enter_context(spreading(self._map, _cores()))
            self._leave = stack.pop_all().close
        return self

    def __exit__(self, *exception: object) -> None:
        # Now, since a call to Ray after leaving would start a cluster.
        try:
            for results in list(self._under_way):
                results.close()
        finally:
            self._leave()

    def check_sees(self, sources: Sequence[Location], destination: Location) -> None:
        # One source speaks for its bucket.
        paths = {path if isinstance(path, Path) else path.bucket.url(): absolute(path) for path in sources}
        place = absolute(destination)
        if isinstance(place, Path):
            paths[place] = next(filter(os.path.isdir, (place, *place.parents)), place)
        self._on_each(connection.nodes(), functools.partial(_check_sees, list(paths.values()), place))

    def check_may_write(self, destination: Location) -> None:
        super().check_may_write(destination)
        if isinstance(destination, BucketPath):
            self._on_each(connection.nodes(), functools.partial(check_may_write, destination))

    def write(
        self,
        shards: Shards,
        numbers: Sequence[int],
        sink: Sink,
        on_rows: Callable[[int], None],
        on_shard: Callable[[ShardRecord], None],
    ) -> None:
        options, together = {"num_cpus": self._threads}, 1
        if self.backend == BackendName.GPU.value:
            options["num_gpus"] = 1
            together = min(max(len(numbers) // (_FEWEST_TASKS_A_GPU * self._slots()), 1), _MOST_SHARDS_A_GPU_TASK)
        items = ((numbers[start : start + together], options) for start in range(0, len(numbers), together))
        task = _ShardTask(shards, sink, self.backend, self._gpu_memory, self._threads)
        tasks = Tasks(lambda: _TASKS_A_SLOT * self._slots(), self._warn, reuses_workers="num_gpus" not in options)
        on_rows(0)
        with contextlib.closing(tasks.run(task, items, in_order=False, carried=self._users_modules())) as results:
            for records in results:
                for record in records:
                    on_shard(record)
                    on_rows(len(shards.rows(record.number)))

    def _map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        tasks = Tasks(lambda: _TASKS_A_SLOT * _cores(), self._warn)
        self._under_way.add(results := tasks.run(function, ((item, {"num_cpus": 1}) for item in items)))
        return results

    def _choose(self, nodes: Sequence[Node]) -> None:
        if not nodes:
            raise ClusterError(f"There is no CPU in {self._name}. Start a worker node, or keep one from scaling down.")
        with_gpus = [node for node in nodes if node.gpus]
        if self._asked is BackendName.GPU and not with_gpus:
            raise BackendError(f"There is no GPU in {self._name}. Start a node that has one, or use --backend cpu.")
        reason = ""
        uses_gpus = self._asked is BackendName.GPU
        if self._asked is BackendName.AUTO and with_gpus:
            if 2 * sum(node.cpus for node in with_gpus) < sum(node.cpus for node in nodes):
                reason = " Its GPUs were left alone, since most of its cores are on machines that have none."
            elif not (uses_gpus := all(self._on_each(with_gpus, _has_cupy))):
                reason = " Its GPUs were left alone, since not all their machines have gtpipe[gpu]."
        self.backend = (BackendName.GPU if uses_gpus else BackendName.CPU).value
        used = with_gpus if uses_gpus else nodes
        share = min(max(node.cpus // node.gpus, 1) for node in with_gpus) if uses_gpus else 1
        self._threads = self._workers or share
        if self._threads > (most := max(node.cpus for node in used)):
            raise ArgumentError(
                f"'workers' is the cores of each task, {self._threads}, but no machine of {self._name} "
                f"that could run one has more than {most}. Lower it, or leave it out."
            )
        each = f"{self._threads} core{'s' * (self._threads > 1)}{' and a GPU' * uses_gpus}"
        self.notes = [f"Tasks with {each} each, {self._slots()} at a time, on {self._name}.{reason}"]

    def _slots(self) -> int:
        """How many tasks the cluster can run at once."""
        uses_gpus = self.backend == BackendName.GPU.value
        fitting = ((node.cpus // self._threads, node.gpus) for node in connection.nodes())
        return max(sum(min(count, gpus) if uses_gpus else count for count, gpus in fitting), 1)

    def _on_each(self, nodes: Sequence[Node], function: Callable[[], Any]) -> list[Any]:
        """It asks for no core, so a busy cluster answers too."""
        pinned = importlib.import_module("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
        options = ({"num_cpus": 0, "scheduling_strategy": pinned(node.id, soft=True)} for node in nodes)
        return list(Tasks(nodes.__len__, self._warn).run(lambda _: function(), ((None, each) for each in options)))

    def _check_functions(self) -> None:
        for step in self._functions:
            try:
                pickled(step, self._users_modules())
            except (pickle.PickleError, TypeError, ValueError, RuntimeError) as error:
                raise PipelineError(
                    f"The step '{step.name}' cannot be sent to Ray's workers: {error}. "
                    "Make that object inside the function."
                ) from None

    def _users_modules(self) -> Iterator[ModuleType]:
        """Those that define a step and are not installed."""
        for step in self._functions:
            module = inspect.getmodule(getattr(step.function, "func", step.function))
            folders = Path(getattr(module, "__file__", None) or "").parts
            if module and not {"site-packages", "dist-packages"}.intersection(folders):
                yield module


class _ShardTask:
    def __init__(self, shards: Shards, sink: Sink, backend: str, gpu_memory: float, threads: int) -> None:
        self._shards, self._sink, self._threads = shards, sink, threads
        self._backend, self._gpu_memory = backend, gpu_memory

    @functools.cached_property
    def _writer(self) -> ShardWriter:
        # A bucket's name means the same everywhere, and there a rival that commits first removes the witness.
        _check_sees([self._sink.witness] if isinstance(self._sink.witness, Path) else [])
        try:
            device = open_device(self._backend, None, self._gpu_memory)
        except BackendError as error:
            raise BackendError(f"The Ray worker on {socket.gethostname()}: {error}") from None
        return ShardWriter(self._shards, self._sink, device, self._threads)

    def __call__(self, numbers: Sequence[int]) -> list[ShardRecord]:
        records: list[ShardRecord] = []
        self._writer.write(numbers, lambda rows: None, records.append)
        return records


def _cores() -> int:
    return max(sum(node.cpus for node in connection.nodes()), 1)


def _has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None


def _check_sees(paths: Sequence[Location], destination: Location | None = None) -> None:
    """The paths must exist, and a destination's bucket must answer."""
    worker = f"The Ray worker on {socket.gethostname()}"
    try:
        if isinstance(destination, BucketPath):
            _exists(destination)
        unseen = next(itertools.filterfalse(_exists, paths), None)
    except GtpipeError as error:
        whose = " A worker has the environment that `ray start` had there." * isinstance(error, BucketError)
        raise ClusterError(f"{worker}: {error}{whose}") from None
    if unseen:
        remedy = "Use a bucket, or a drive that every machine mounts at the same path"
        if isinstance(unseen, BucketPath):
            remedy = "Give every machine the same endpoint as this one, before `ray start`"
        raise ClusterError(f"{worker} cannot see {unseen}. {remedy}.")


def _exists(path: Location) -> bool:
    if isinstance(path, Path):
        with storage_errors(path):
            return path.exists()
    # A new one gives up soon. `exists` would list all of a run's sequences.
    bucket = Bucket(path.bucket.scheme, path.bucket.name)
    return bool(bucket.page(path.key)[0] or (path.key and bucket.head(path.key)))
