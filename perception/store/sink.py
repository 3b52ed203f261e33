"""`Sink`: where captures end up, which is a dataset or a folder in another program's format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, Self

from gtpipe.errors import DataError, UsageError
from gtpipe.perception.model.captures import Captures, Key, ParallelMap, Skipped
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.store.journal import ShardRecord
from gtpipe.perception.store.transaction import Transaction

OnDamage = Callable[[Key, DataError], None]
"""Told of a capture that cannot be read. If it returns, the capture is left out."""


def stop(key: Key, error: DataError) -> None:
    """The `OnDamage` that leaves nothing out."""
    raise error


class Sink(ABC):
    """Takes shards in any order and from any thread, and shows nothing of them before `commit`.

    Entering the `with` block begins its transaction. Leaving it before `commit` removes all that was written, but
    for the shards given to `keep` if the same job could succeed next time.

    A pickled copy leaves the transaction behind. It can `write_shard` in another process, even a shard that was
    begun before.
    """

    resumed: Mapping[int, ShardRecord] = {}
    """The shards that an earlier writer of the same job kept, by number. Known on entering."""
    lock_file: Path | None = None
    """A file that exists inside the `with` block, if the destination is on a disk. Whoever sees it shares that disk."""
    bytes_written = 0
    notes: Sequence[str] = ()
    """What the format could not carry. Known after `commit`."""

    def __init__(self, transaction: Transaction) -> None:
        self._transaction, self._storage, self._writer = transaction, transaction.work, transaction.writer

    @abstractmethod
    def write_shard(
        self, number: int, batches: Iterable[Captures], parallel_map: ParallelMap, on_damage: OnDamage = stop
    ) -> ShardRecord:
        """Write consecutive captures, one batch at a time. Shards take their order from `number`."""

    @abstractmethod
    def commit(
        self,
        shards: Sequence[ShardRecord],
        *,
        provenance: Sequence[Mapping[str, Any]] = (),
        skipped: Sequence[Skipped] = (),
    ) -> Schema:
        """Make these shards the destination's content. Returns the columns that it holds."""

    def keep(self, shard: ShardRecord) -> None:
        """Record that a shard is finished, so that it outlives an interruption."""
        self._transaction.keep(shard)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("resumed", "_transaction")}

    def __enter__(self) -> Self:
        try:
            self.resumed = self._transaction.begin()
        except BaseException:
            self._transaction.end(keeps_shards=True)
            raise
        self.lock_file = self._transaction.lock_file
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        # Bad data or a bad call has to be changed first, and that makes it another job.
        self._transaction.end(keeps_shards=error is not None and not isinstance(error, DataError | UsageError))
