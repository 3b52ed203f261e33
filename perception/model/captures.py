"""What moves from a source, through steps, to a sink: a few captures whose pixels are not yet decoded."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from concurrent.futures import Executor, Future, wait
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar

import pyarrow as pa

from gtpipe.perception.model.location import Location
from gtpipe.perception.model.schema import KEYS, Schema
from gtpipe.perception.model.tensor_column import TensorColumn

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_RECORDS_AT_ONCE = 4096
_SECONDS_A_WAIT = 0.1

Wanted = frozenset[str] | None
"""The names of the metrics' values to read, or None for all."""
CaptureValues = dict[str, pa.ChunkedArray | None]
"""Columns with a value for each capture, by name. One that exists but was not wanted is None."""


class Key(NamedTuple):
    """The four columns that name a capture. Rows are sorted by them."""

    run: str
    sequence: int
    step: int
    sensor: str

    def __str__(self) -> str:
        return f"{self.run}, sequence {self.sequence}, step {self.step}, sensor '{self.sensor}'"


@dataclass(frozen=True)
class Captures:
    """Some rows: the keys and label columns as a table, and a TensorColumn for each tensor column."""

    records: pa.Table
    tensors: Mapping[str, TensorColumn]

    @staticmethod
    def concatenate(parts: Sequence["Captures"]) -> "Captures":
        """Put captures with the same columns end to end."""
        if len(parts) == 1:
            return parts[0]
        return Captures(
            pa.concat_tables(part.records for part in parts).combine_chunks(),
            {name: TensorColumn.concatenate([part.tensors[name] for part in parts]) for name in parts[0].tensors},
        )

    def __len__(self) -> int:
        return int(self.records.num_rows)

    def key(self, row: int) -> Key:
        return Key(*(self.records[name][row].as_py() for name in KEYS))

    def slice(self, start: int, stop: int) -> "Captures":
        return Captures(self.records[start:stop], {name: each[start:stop] for name, each in self.tensors.items()})

    def take(self, rows: Sequence[int]) -> "Captures":
        """Return these rows, in this order."""
        records = self.records.take(pa.array(rows, pa.int64()))
        return Captures(records, {name: each.take(rows) for name, each in self.tensors.items()})

    def repeated(self, rows: Sequence[int]) -> "Captures":
        """Take these rows. The tensors of a row that is taken several times are decoded once."""
        records = self.records.take(pa.array(rows, pa.int64()))
        return Captures(records, {name: each.repeated(rows) for name, each in self.tensors.items()})


class Skipped(NamedTuple):
    """A file or a capture that was left out, and why."""

    what: str
    reason: str


class Source(ABC):
    """Captures in key order, read at random and from several threads at once."""

    format: str
    schema: Schema
    warnings: Sequence[str] = ()
    """One summary line for each kind of flaw that the source worked around."""
    notes: Sequence[str] = ()
    """What the source did as asked that a user should know of, such as renumbering labels. Never an error."""
    skipped: Sequence[Skipped] = ()
    """What opening it left out."""
    skipped_before: Sequence[Skipped] = ()
    """What was left out when it was written."""
    provenance: Sequence[Mapping[str, Any]] = ()
    """JSON records of where the data came from and what was done to it, oldest first."""
    roots: Sequence[Location] = ()
    """The folders and files that it reads."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        """Return these rows, in this order, with the keys and the named columns. It decodes no pixels."""

    def reads_quickly(self) -> bool:
        """Say whether the last read was so cheap that the next may as well ask for more rows."""
        return False

    def stored_records(self, columns: Sequence[str]) -> pa.Table | None:
        """Return at least these columns of all rows, if there is a faster way than `read`. None are tensors."""
        return None

    def stored_values(self, columns: Sequence[str], wanted: Wanted) -> CaptureValues | None:
        """Return what `labels.capture_values` finds in these columns, or None if that takes reading every row."""
        return None

    def fingerprint(self) -> str | None:
        """Return a string that changes when any file that the source would read changes, appears or goes.

        None for a source that has no files, since nothing vouches for its content.
        """
        return None


def record_batches(source: Source, columns: Sequence[str]) -> Iterator[pa.Table]:
    """Yield the keys and the named columns of all rows, in order. There is at least one table."""
    rows = range(len(source))
    for start in range(0, max(len(rows), 1), _RECORDS_AT_ONCE):
        yield source.read(rows[start : start + _RECORDS_AT_ONCE], columns).records


def all_records(source: Source, columns: Sequence[str]) -> pa.Table:
    """Return the keys and the named columns of all rows, none of which holds tensors."""
    stored = source.stored_records([*KEYS, *columns])
    return pa.concat_tables(record_batches(source, columns)) if stored is None else stored


class SourceView(Source):
    """Another source's rows, under a schema of its own."""

    def __init__(self, inner: Source, schema: Schema, declared: Any) -> None:
        """`declared` is JSON that says how the view differs. It goes into the provenance and the fingerprint."""
        self.schema, self._inner, self._declared = schema, inner, declared
        self.format, self.roots = inner.format, inner.roots
        self.warnings, self.notes = inner.warnings, inner.notes
        self.skipped, self.skipped_before = inner.skipped, inner.skipped_before
        self.provenance = [*inner.provenance, declared]

    def __len__(self) -> int:
        return len(self._inner)

    def reads_quickly(self) -> bool:
        return self._inner.reads_quickly()

    def fingerprint(self) -> str | None:
        inner = self._inner.fingerprint()
        return inner and json.dumps([inner, self._declared])


def result_of(future: "Future[_Result]") -> _Result:
    """Do `future.result()` in short waits, since on Windows Ctrl-C does not interrupt one."""
    while not future.done():
        wait([future], _SECONDS_A_WAIT)
    return future.result()


@dataclass(frozen=True)
class ParallelMap:
    """`map` on the threads of a pool, or else in the calling thread.

    Results come in order. A pool's first error is raised when all its tasks have ended.
    """

    pool: Executor | None = None
    threads: int = 1

    def __call__(self, function: Callable[[_Item], _Result], items: Iterable[_Item], /) -> list[_Result]:
        if self.pool is None:
            return list(map(function, items))
        futures = [self.pool.submit(function, item) for item in items]
        for future in reversed(futures):  # the last ends last, so this thread wakes about once
            future.exception()
        return [future.result() for future in futures]


Progress = Callable[[str, int, int], None]
"""Told what is being done, how many items are done, and how many there are."""
