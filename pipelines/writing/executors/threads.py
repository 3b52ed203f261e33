"""Where a run's shards are written: on this machine, or on a cluster."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from typing import Self

from gtpipe.perception.io.locations import Location
from gtpipe.perception.store.bucket_lock import check_may_write
from gtpipe.perception.store.sink import ShardRecord, Sink
from gtpipe.pipelines.runtime.processor import Backend
from gtpipe.pipelines.writing.shards import Shards, ShardWriter


class Executor(ABC):
    """Usable inside a `with` block."""

    backend: str
    notes: Sequence[str] = ()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        return None

    def check_sees(self, sources: Sequence[Location], destination: Location) -> None:
        """Raise unless these, which can be reached from here, can be wherever shards are written."""
        return None

    def check_may_write(self, destination: Location) -> None:
        check_may_write(destination)

    @abstractmethod
    def write(
        self,
        shards: Shards,
        numbers: Sequence[int],
        sink: Sink,
        on_rows: Callable[[int], None],
        on_shard: Callable[[ShardRecord], None],
    ) -> None:
        """Write these shards, in any order. Nothing is still being written when it returns or raises."""


class ThreadExecutor(Executor):
    def __init__(self, device: Backend, threads: int) -> None:
        self.backend, self._device, self._threads = device.name, device, threads

    def write(
        self,
        shards: Shards,
        numbers: Sequence[int],
        sink: Sink,
        on_rows: Callable[[int], None],
        on_shard: Callable[[ShardRecord], None],
    ) -> None:
        ShardWriter(shards, sink, self._device, self._threads).write(numbers, on_rows, on_shard)
