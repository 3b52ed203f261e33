"""The interface of an executor."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Sequence

from gtpipe.perception.model.location import Location
from gtpipe.perception.store.sink import Sink
from gtpipe.perception.store.transaction import check_may_write
from gtpipe.pipelines.plan.pipeline import Pipeline
from gtpipe.pipelines.writing.options import ProcessOptions
from gtpipe.pipelines.writing.shards import Shards, Tracker


class Executor(ABC):
    """Where one call's shards are written.

    To work in other processes, send them the `Shards` and the `Sink`, which both pickle. There a `ShardWriter` turns
    shard numbers into records, and those come back to the `Tracker`. `write` and the distributed map both see how
    large a job is, so an executor can start its workers only when they pay.
    """

    backend: str
    """"cpu" or "gpu". It must be set once `running` is entered."""
    is_local = True
    """Whether all its workers are on this machine."""
    notes: Sequence[str] = ()
    """What to tell the user about where the work ran."""

    @classmethod
    def accepts(cls, options: ProcessOptions) -> bool:
        """Whether a call with these options should run here."""
        return True

    @abstractmethod
    def __init__(self, options: ProcessOptions, pipeline: Pipeline) -> None:
        """Check the options that concern this executor. Start nothing yet."""

    def running(self) -> contextlib.AbstractContextManager[object]:
        """Return the context in which sources are scanned and the other methods are called.

        An executor that has workers starts and stops them here, and lends them to scans with `distributed_map.using`.
        """
        return contextlib.nullcontext()

    def check_access(self, sources: Sequence[Location], destination: Location, writes: bool) -> None:
        """Raise unless the workers can reach these places, and if the call `writes`, all may write the destination."""
        if writes:
            check_may_write(destination)

    @abstractmethod
    def write(self, shards: Shards, sink: Sink, tracker: Tracker) -> None:
        """Write the shards of `tracker.pending`, in any order. All work has stopped when it returns or raises."""
