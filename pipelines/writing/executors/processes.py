"""The default executor: worker processes for a large job, and threads for a small one."""

import contextlib
import functools
from dataclasses import dataclass

from gtpipe.perception.store.journal import ShardRecord
from gtpipe.perception.store.sink import Sink
from gtpipe.pipelines.backends.cpu import CPUBackend
from gtpipe.pipelines.plan.pipeline import Pipeline
from gtpipe.pipelines.runtime.processes import CannotSendError, ProcessPool, report_progress
from gtpipe.pipelines.runtime.resources import bytes_in_flight
from gtpipe.pipelines.writing.executors.threads import ThreadExecutor
from gtpipe.pipelines.writing.options import ProcessOptions
from gtpipe.pipelines.writing.shards import Shards, ShardWriter, Tracker


class ProcessExecutor(ThreadExecutor):
    """Scans and writes on worker processes, each with a shard at a time. A GPU is driven from this process."""

    @classmethod
    def accepts(cls, options: ProcessOptions) -> bool:
        return options.workers != 1

    def __init__(self, options: ProcessOptions, pipeline: Pipeline) -> None:
        super().__init__(options, pipeline)
        self._pool = ProcessPool(self._workers)

    def running(self) -> contextlib.AbstractContextManager[object]:
        return self._pool.lent()

    def write(self, shards: Shards, sink: Sink, tracker: Tracker) -> None:
        rows = sum(len(shards.rows(number)) for number in tracker.pending)
        # The rows that `write` was given wait in a file without a name, which no other process can open.
        is_possible = self.backend == "cpu" and shards.source.format != "rows"
        try:
            if is_possible and self._pool.start_for(rows, shards.row_bytes, len(tracker.pending)):
                self._write_on_workers(shards, sink, tracker)
                return
        except CannotSendError as error:
            self.notes = [f"Ran on threads, which is slower. The job cannot be sent to worker processes: {error}."]
        finally:
            self._pool.stop()
        super().write(shards, sink, tracker)

    def _write_on_workers(self, shards: Shards, sink: Sink, tracker: Tracker) -> None:
        sink.is_retried = False
        task = _ShardTask(shards, sink, bytes_in_flight(self._workers) // self._pool.workers)
        tracker.add_rows(0)  # shows the progress bar before the first batch is done
        for record in self._pool.map(task, tracker.pending, tracker.add_rows):
            tracker.add_shard(record)


@dataclass
class _ShardTask:
    """What a worker calls with a shard's number. It keeps its writer, and so its kernels, from shard to shard."""

    shards: Shards
    sink: Sink
    bytes_in_flight: int

    @functools.cached_property
    def _writer(self) -> ShardWriter:
        return ShardWriter(self.shards, self.sink, CPUBackend(in_flight=self.bytes_in_flight), threads=1)

    def __call__(self, number: int) -> ShardRecord:
        return self._writer.write_here(number, report_progress)
