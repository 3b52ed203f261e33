"""The executor that runs shards and scans as tasks of a Ray cluster."""

import contextlib
import functools
import importlib
import importlib.util
import itertools
import os
import pickle
import socket
import warnings
import weakref
from collections.abc import Callable, Generator, Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

from gtpipe.errors import ArgumentError, BackendError, ClusterError, GtpipeError, GtpipeWarning, PipelineError
from gtpipe.perception.io.buckets.bucket import BucketError
from gtpipe.perception.io.locations import absolute, is_reachable, local_path
from gtpipe.perception.model import distributed_map
from gtpipe.perception.model.location import Location
from gtpipe.perception.store.journal import ShardRecord
from gtpipe.perception.store.sink import Sink
from gtpipe.perception.store.transaction import check_may_write
from gtpipe.pipelines.backends.choice import check_backend, create_backend
from gtpipe.pipelines.plan.pipeline import Pipeline
from gtpipe.pipelines.runtime.pickling import pickled
from gtpipe.pipelines.runtime.resources import worker_count
from gtpipe.pipelines.steps.custom.function import FunctionStep
from gtpipe.pipelines.writing.executors.base import Executor
from gtpipe.pipelines.writing.executors.ray import connection
from gtpipe.pipelines.writing.executors.ray.connection import Node
from gtpipe.pipelines.writing.executors.ray.tasks import run_tasks
from gtpipe.pipelines.writing.options import ProcessOptions
from gtpipe.pipelines.writing.shards import Shards, ShardWriter, Tracker

# A process keeps its first GPU and its memory there, so each GPU task gets a new process. Starting one takes longer
# than a GPU takes for a shard, so such a task writes several.
_MOST_SHARDS_PER_GPU_TASK = 64
_FEWEST_TASKS_PER_GPU = 4


class RayExecutor(Executor):
    """Runs on the cluster at `ray_address`. The backend is chosen once the cluster's nodes are known."""

    is_local = False

    @classmethod
    def accepts(cls, options: ProcessOptions) -> bool:
        return options.ray_address is not None

    def __init__(self, options: ProcessOptions, pipeline: Pipeline) -> None:
        if options.device is not None:
            raise ArgumentError("'device' cannot be given with 'ray_address': Ray chooses each task's GPU.")
        self._asked, _, _ = check_backend(options.backend, None, options.gpu_memory)
        self._address = connection.checked_address(options.ray_address)
        self._gpu_memory = options.gpu_memory
        self._workers = None if options.workers is None else worker_count(options.workers)
        self._functions = [step for step in pipeline.all_steps if isinstance(step, FunctionStep)]
        self._open_maps: weakref.WeakSet[Generator[Any, None, None]] = weakref.WeakSet()
        # Cached, so that a warning of many tasks is issued once.
        self._warn = functools.cache(lambda message: warnings.warn(message, GtpipeWarning, stacklevel=2))

    @contextlib.contextmanager
    def running(self) -> Iterator[None]:
        with connection.joined(self._address) as cluster, distributed_map.using(self._map, _cores()):
            self._check_functions()
            self._size_tasks(cluster, connection.nodes())
            try:
                yield
            finally:
                # Closing calls Ray, which after leaving the cluster would start a new one.
                for results in list(self._open_maps):
                    results.close()

    def check_access(self, sources: Sequence[Location], destination: Location, writes: bool) -> None:
        # One source stands for all of its bucket.
        places = {path if local_path(path) else path.parts[0]: absolute(path) for path in sources}
        target, nodes = absolute(destination), connection.nodes()
        if folder := local_path(target):
            places[folder] = next(filter(os.path.isdir, (folder, *folder.parents)), folder)
        self._on_each(nodes, functools.partial(_check_reaches, list(places.values()), target))
        super().check_access(sources, destination, writes)
        if writes and not folder:  # each node has credentials of its own
            self._on_each(nodes, functools.partial(check_may_write, destination))

    def write(self, shards: Shards, sink: Sink, tracker: Tracker) -> None:
        numbers, resources, together = tracker.pending, {"num_cpus": self._threads}, 1
        if self.backend == "gpu":
            resources["num_gpus"] = 1
            together = min(max(len(numbers) // (_FEWEST_TASKS_PER_GPU * self._slots()), 1), _MOST_SHARDS_PER_GPU_TASK)
        items = ((numbers[start : start + together], resources) for start in range(0, len(numbers), together))
        task = _ShardTask(shards, sink, self.backend, self._gpu_memory, self._threads)
        results = run_tasks(task, items, self._slots, self._warn, in_order=False, reuses_workers=self.backend != "gpu")
        tracker.add_rows(0)  # shows the progress bar before the first task ends
        with contextlib.closing(results):
            for record in itertools.chain.from_iterable(results):
                tracker.add_shard(record)
                tracker.add_rows(len(shards.rows(record.number)))

    def _map(self, function: Callable[[Any], Any], items: Iterable[Any]) -> Iterator[Any]:
        """Map in order, with a task of one core for each item."""
        results = run_tasks(function, ((item, {"num_cpus": 1}) for item in items), _cores, self._warn)
        self._open_maps.add(results)
        return results

    def _size_tasks(self, cluster: str, nodes: Sequence[Node]) -> None:
        """Choose the backend and the cores of each task, and say so in a note."""
        if not nodes:
            raise ClusterError(f"There is no CPU in {cluster}. Start a worker node, or keep one from scaling down.")
        with_gpus = [node for node in nodes if node.gpus]
        if self._asked == "gpu" and not with_gpus:
            raise BackendError(f"There is no GPU in {cluster}. Start a node that has one, or use `backend='cpu'`.")
        reason = self._why_not_gpus(nodes, with_gpus) if self._asked == "auto" and with_gpus else ""
        if with_gpus and self._asked != "cpu" and not reason:
            self.backend, nodes = "gpu", with_gpus
            self._threads = self._workers or min(max(node.cpus // node.gpus, 1) for node in nodes)
        else:
            self.backend, self._threads = "cpu", self._workers or 1
        most = max(node.cpus for node in nodes)
        if self._threads > most:
            raise ArgumentError(
                f"'workers' is the cores of each task, {self._threads}, but no machine of {cluster} "
                f"that could run one has more than {most}. Lower it, or leave it out."
            )
        cores = "1 core" if self._threads == 1 else f"{self._threads} cores"
        gpu = " and a GPU" if self.backend == "gpu" else ""
        self.notes = [f"Tasks with {cores}{gpu} each, {self._slots()} at a time, on {cluster}.{reason}"]

    def _why_not_gpus(self, nodes: Sequence[Node], with_gpus: Sequence[Node]) -> str:
        """Return why the backend "auto" should not use the cluster's GPUs, or "" if it should."""
        if 2 * sum(node.cpus for node in with_gpus) < sum(node.cpus for node in nodes):
            return " Its GPUs were left alone, since most of its cores are on machines that have none."
        if not all(self._on_each(with_gpus, _has_cupy)):
            return " Its GPUs were left alone, since not all their machines have gtpipe's gpu or gpu-cu12 extra."
        return ""

    def _slots(self) -> int:
        """Count the tasks that the cluster can run at once."""
        fitting = ((node.cpus // self._threads, node.gpus) for node in connection.nodes())
        return max(sum(min(count, gpus) if self.backend == "gpu" else count for count, gpus in fitting), 1)

    def _on_each(self, nodes: Sequence[Node], function: Callable[[], Any]) -> list[Any]:
        """Call a function on each node. The tasks ask for no core, so a busy cluster answers too."""
        pinned = importlib.import_module("ray.util.scheduling_strategies").NodeAffinitySchedulingStrategy
        items = ((None, {"num_cpus": 0, "scheduling_strategy": pinned(node.id, soft=True)}) for node in nodes)
        return list(run_tasks(lambda _: function(), items, lambda: len(nodes), self._warn))

    def _check_functions(self) -> None:
        """Raise unless the user's own steps can be pickled."""
        for step in self._functions:
            try:
                pickled(step)
            except (pickle.PickleError, TypeError, ValueError, RuntimeError) as error:
                raise PipelineError(
                    f"The step '{step.name}' cannot be sent to Ray's workers: {error}. "
                    "Make that object inside the function."
                ) from None


@dataclass
class _ShardTask:
    """What a worker calls with shard numbers. It keeps its writer, and so its kernels, from task to task."""

    shards: Shards
    sink: Sink
    backend: str
    gpu_memory: float | None
    threads: int

    @functools.cached_property
    def _writer(self) -> ShardWriter:
        if self.sink.lock_file:  # seeing it proves that the destination's path leads to the same folder here
            _check_reaches([self.sink.lock_file])
        try:
            backend = create_backend(self.backend, None, self.gpu_memory)
        except BackendError as error:
            raise BackendError(f"The Ray worker on {socket.gethostname()}: {error}") from None
        return ShardWriter(self.shards, self.sink, backend, self.threads)

    def __call__(self, numbers: Sequence[int]) -> list[ShardRecord]:
        records: list[ShardRecord] = []
        self._writer.write(numbers, lambda rows: None, records.append)
        return records


def _cores() -> int:
    return max(sum(node.cpus for node in connection.nodes()), 1)


def _has_cupy() -> bool:
    return importlib.util.find_spec("cupy") is not None


def _check_reaches(paths: Sequence[Location], destination: Location | None = None) -> None:
    """On a worker: raise unless the paths exist, and the destination's bucket answers."""
    worker = f"The Ray worker on {socket.gethostname()}"
    try:
        if destination and not local_path(destination):
            is_reachable(destination)  # it need not exist yet
        unseen = next(itertools.filterfalse(is_reachable, paths), None)
    except BucketError as error:
        raise ClusterError(f"{worker}: {error} A worker has the environment that `ray start` had there.") from None
    except GtpipeError as error:
        raise ClusterError(f"{worker}: {error}") from None
    if unseen:
        remedy = "Use a bucket, or a drive that every machine mounts at the same path"
        if not local_path(unseen):
            remedy = "Give every machine the same endpoint as this one, before `ray start`"
        raise ClusterError(f"{worker} cannot see {unseen}. {remedy}.")
