"""`Sink`: where captures end up, which is a dataset or a folder in another program's format."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, Self, TypeVar

import pyarrow.compute as pc

from gtpipe.errors import DataError, DestinationExistsError, UsageError
from gtpipe.perception.io.storage import Storage
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, Key, ParallelMap, Skipped
from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.store import names
from gtpipe.perception.store.export_list import NO_OBJECTS
from gtpipe.perception.store.journal import ShardRecord
from gtpipe.perception.store.manifest import load_manifest
from gtpipe.perception.store.transaction import Transaction

_Result = TypeVar("_Result")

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
    is_retried = True
    """Whether the job may go on after a process has died in the middle of a shard. Set it before pickling."""
    bytes_written = 0
    notes: Sequence[str] = ()
    """What the format could not carry. Known after `commit`."""
    seldom_read: Sequence[str] = ()
    """The tensor columns whose values it needs for few captures, if any."""

    def __init__(self, schema: Schema, transaction: Transaction) -> None:
        self._schema, self._transaction = schema, transaction
        self._storage, self._writer = transaction.work, transaction.writer
        self.lock_file = transaction.lock_file
        """On a disk, a file that exists inside the `with` block. Whoever sees it shares that disk."""

    @abstractmethod
    def write_shard(
        self, number: int, batches: Iterable[Captures], parallel_map: ParallelMap, on_damage: OnDamage = stop
    ) -> ShardRecord:
        """Write consecutive captures, one batch at a time. Shards take their order from `number`."""

    def commit(
        self, shards: Sequence[ShardRecord], *, provenance: Provenance = (), skipped: Sequence[Skipped] = ()
    ) -> Schema:
        """Make these shards the destination's content. Returns the columns that it holds."""
        has_rows = any(shard.rows for shard in shards)
        lacks_objects = bool(object_columns(self._schema)) and not any(shard.has_objects for shard in shards)
        if lacks_objects or not has_rows:
            _check_nothing_is_lost(self._transaction.destination, has_rows)
        return self._commit(sorted(shards, key=lambda shard: shard.number), provenance, skipped, lacks_objects)

    @abstractmethod
    def _commit(
        self, shards: Sequence[ShardRecord], provenance: Provenance, skipped: Sequence[Skipped], lacks_objects: bool
    ) -> Schema:
        """Commit the shards, which are in order. With `lacks_objects`, the result records that its labels are empty."""

    def keep(self, shard: ShardRecord) -> None:
        """Record that a shard is finished, so that it outlives an interruption."""
        self._transaction.keep(shard)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("resumed", "_transaction")}

    def __enter__(self) -> Self:
        self.resumed = self._transaction.begin()
        return self

    def __exit__(self, error_type: object, error: BaseException | None, traceback: object) -> None:
        # Bad data or a bad call has to be changed first, and that makes it another job.
        self._transaction.end(keeps_shards=error is not None and not isinstance(error, DataError | UsageError))


def without_damaged(
    batch: Captures, results: Iterable[_Result | DataError], on_damage: OnDamage
) -> tuple[Captures, list[_Result]]:
    """Report each capture whose result is an error. Returns the other captures, and their results."""
    sound = {}
    for row, result in enumerate(results):
        if isinstance(result, DataError):
            on_damage(batch.key(row), result)
        else:
            sound[row] = result
    return batch if len(sound) == len(batch) else batch.take(list(sound)), list(sound.values())


def has_objects(schema: Schema, captures: Captures) -> bool:
    """Whether any of the captures has an object. Masks are decoded only until one shows something."""
    for column in object_columns(schema):
        if column.is_tensor:
            for mask in filter(None, captures.tensors[column.name]):
                with contextlib.suppress(DataError):  # the format did without it, or it would have refused the capture
                    if (mask.read() > 0).any():
                        return True
        elif len(pc.list_flatten(captures.records[column.name])):
            return True
    return False


def object_columns(schema: Schema) -> list[Column]:
    """Find the columns that say whether a capture has objects: its lists of labels, or else its masks."""
    lists = [column for column in schema.of_kind(*kinds.OBJECT_LISTS) if column.kind != kinds.OCCLUSION]
    return lists or schema.of_kind(*kinds.IDS)


def _check_nothing_is_lost(destination: Storage, has_rows: bool) -> None:
    """Raise if a result without objects, or even without rows, would replace one that may have some."""
    old_has_rows = old_has_objects = False
    if destination.stat(names.EXPORT_LIST):
        old_has_rows, old_has_objects = True, not destination.read(names.EXPORT_LIST).endswith(NO_OBJECTS)
    else:
        with contextlib.suppress(DataError):  # there is no dataset, or a damaged one
            old = load_manifest(destination)
            old_has_rows = bool(old.shards)
            old_has_objects = bool(object_columns(old.schema)) and not old.lacks_objects
    if old_has_rows and (old_has_objects or not has_rows):
        raise DestinationExistsError(
            f"The new result has no {'objects' if has_rows else 'rows'}, so the one in {destination.root} was kept. "
            "Check the pipeline's filters against `gtpipe info`, or delete the old result yourself."
        )
