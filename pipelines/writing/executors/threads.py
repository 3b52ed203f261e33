"""The executor that works on threads of this process."""

from gtpipe.perception.store.sink import Sink
from gtpipe.pipelines.backends.choice import create_backend
from gtpipe.pipelines.plan.pipeline import Pipeline
from gtpipe.pipelines.runtime.resources import worker_count
from gtpipe.pipelines.writing.executors.base import Executor
from gtpipe.pipelines.writing.options import ProcessOptions
from gtpipe.pipelines.writing.shards import Shards, ShardWriter, Tracker


class ThreadExecutor(Executor):
    """Writes all shards in this process, with one backend."""

    def __init__(self, options: ProcessOptions, pipeline: Pipeline) -> None:
        self._backend = create_backend(options.backend, options.device, options.gpu_memory)
        self._workers = worker_count(options.workers)
        self.backend = self._backend.name

    def write(self, shards: Shards, sink: Sink, tracker: Tracker) -> None:
        writer = ShardWriter(shards, sink, self._backend, self._workers)
        tracker.add_rows(0)  # shows the progress bar while kernels compile
        try:
            writer.write(tracker.pending, tracker.add_rows, tracker.add_shard)
        finally:
            self._backend.release()
