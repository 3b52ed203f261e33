"""Where captures end up: the store, or a folder in another program's format."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple, Self

from gtpipe.errors import DataError, UsageError
from gtpipe.perception.io.locations import Location
from gtpipe.perception.model.captures import Captures, Key, ParallelMap, Skipped
from gtpipe.perception.model.schema import Schema

OnDamage = Callable[[Key, DataError], None]
"""Told of a capture that cannot be read. If it returns, the capture is left out."""


def stop(key: Key, error: DataError) -> None:
    raise error


class ShardRecord(NamedTuple):
    """What `commit` needs to know of a shard that was written."""

    number: int
    rows: int
    details: Any
    """JSON that only the sink understands."""
    skipped: Sequence[Skipped] = ()
    splits: Sequence[tuple[str, int, Sequence[str]]] = ()
    """Each split's name, its rows here, and their classes."""
    counts: Mapping[str, int] = {}
    """What the steps counted, by the words of its note."""
    has_objects: bool = False


class Sink(ABC):
    """Takes shards in any order and from any thread, and shows nothing of them before `commit`.

    Entering the `with` block claims the destination. Leaving it before `commit` removes all that was written,
    but for the shards given to `keep` if the same job could succeed next time.
    A pickled copy of an entered sink can `write_shard` in another process, even a shard that was begun before.
    """

    resumed: Mapping[int, ShardRecord] = {}
    """The shards that an earlier run of the same job kept, by number. Known on entering."""
    bytes_written = 0
    notes: Sequence[str] = ()
    """What the format could not carry. Known after `commit`."""
    witness: Location | None = None
    """A file that exists while the destination is claimed. Whoever sees it shares this process's storage."""
    _of_the_claimant: Sequence[str] = ()
    """The attributes that a copy goes without."""

    @abstractmethod
    def write_shard(
        self, number: int, batches: Iterable[Captures], parallel_map: ParallelMap, on_damage: OnDamage = stop
    ) -> ShardRecord:
        """Write consecutive captures, one batch at a time. Shards take their order from `number`."""

    @abstractmethod
    def keep(self, shard: ShardRecord) -> None:
        """Note that a shard is finished, so that it outlives an interruption."""

    @abstractmethod
    def commit(
        self,
        shards: Sequence[ShardRecord],
        *,
        provenance: Sequence[Mapping[str, Any]] = (),
        skipped: Sequence[Skipped] = (),
    ) -> Schema:
        """Make these shards the destination's content. Returns the columns that it holds."""

    @abstractmethod
    def _begin(self) -> None: ...

    @abstractmethod
    def _end(self, keeps_shards: bool) -> None:
        """Called however far `_begin` and `commit` got."""

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name not in ("resumed", *self._of_the_claimant)}

    def __enter__(self) -> Self:
        try:
            self._begin()
        except BaseException:
            self._end(keeps_shards=True)
            raise
        return self

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        # Bad data or a bad call has to be changed first, and that makes it another job.
        self._end(keeps_shards=error is not None and not isinstance(error, DataError | UsageError))
