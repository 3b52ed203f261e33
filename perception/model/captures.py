"""What moves from a source, through steps, to a sink: a few captures, their pixels not yet decoded."""

import json
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Protocol, Self, TypeVar, overload

import numpy as np
import pyarrow as pa

from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import KEYS, Schema

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")
_RECORDS_AT_ONCE = 4096


class Key(NamedTuple):
    """What names a capture. Rows are in key order."""

    run: str
    sequence: int
    step: int
    sensor: str

    def __str__(self) -> str:
        return f"{self.run}, sequence {self.sequence}, step {self.step}, sensor '{self.sensor}'"


class Cell(ABC):
    """One capture's tensor. Making a cell is cheap; `read` does the work, and mostly without the GIL."""

    shape: tuple[int, ...]

    @abstractmethod
    def read(self, out: Array | None = None) -> Array:
        """The values, C-contiguous; in `out` if given. Without `out` the array may be read-only.

        Raises DataError, naming the file, if the stored values are damaged.
        """

    def read_rows(self, rows: range, out: Array) -> Array:
        """As `read`, but only these places of the first axis need be filled."""
        return self.read(out)


def filled(out: Array | None, values: Array) -> Array:
    """The end of a `Cell.read` that has its values in an array of its own."""
    if out is None:
        return values
    out[...] = values
    return out


class ArrayCell(Cell):
    """A tensor that is already in memory."""

    def __init__(self, array: Array) -> None:
        self.shape = array.shape
        self._array = np.asarray(array, order="C")

    def read(self, out: Array | None = None) -> Array:
        return filled(out, self._array)


class AlikeCells(Sequence[Cell]):
    """Cells of one shape, none of them null. A `Cell` is made only when one is asked for, since making and
    looking at one for each capture would take longer than a GPU takes to decode them."""

    shape: tuple[int, ...]

    @abstractmethod
    def take(self, rows: slice | Sequence[int]) -> Self: ...

    @abstractmethod
    def _cell(self, row: int) -> Cell: ...

    @overload
    def __getitem__(self, index: int) -> Cell: ...
    @overload
    def __getitem__(self, index: slice) -> Self: ...
    def __getitem__(self, index: int | slice) -> Cell | Self:
        return self.take(index) if isinstance(index, slice) else self._cell(index)

    def __iter__(self) -> Iterator[Cell]:
        return map(self._cell, range(len(self)))


Cells = Sequence[Cell | None]


def shapes_of(cells: Cells) -> set[tuple[int, ...] | None]:
    """None stands for a null."""
    return {cells.shape} if isinstance(cells, AlikeCells) else {cell.shape if cell else None for cell in cells}


def first_shape(cells: Cells) -> tuple[int, ...] | None:
    """None stands for a null."""
    return cells.shape if isinstance(cells, AlikeCells) else cell.shape if (cell := cells[0]) else None


@dataclass(frozen=True)
class Captures:
    """Some rows: the keys and label columns as a table, and a cell or None a row for each tensor column."""

    records: pa.Table
    tensors: Mapping[str, Cells]

    def __len__(self) -> int:
        return int(self.records.num_rows)

    def key(self, row: int) -> Key:
        return Key(*(self.records[name][row].as_py() for name in KEYS))

    def slice(self, start: int, stop: int) -> "Captures":
        return Captures(self.records[start:stop], {name: cells[start:stop] for name, cells in self.tensors.items()})

    def take(self, rows: Sequence[int]) -> "Captures":
        return Captures(
            self.records.take(pa.array(rows, pa.int64())),
            {
                name: cells.take(rows) if isinstance(cells, AlikeCells) else [cells[row] for row in rows]
                for name, cells in self.tensors.items()
            },
        )


class Skipped(NamedTuple):
    """A file or a capture that was left out, and why."""

    what: str
    reason: str


class Source(ABC):
    """Captures in key order, read at random and from several threads at once."""

    format: str
    schema: Schema
    warnings: Sequence[str] = ()
    """One summary line for each kind of trouble that the source worked around."""
    notes: Sequence[str] = ()
    """What the source did as asked that a user should know of, such as renumbering labels. Never an error."""
    skipped: Sequence[Skipped] = ()
    """What opening it left out."""
    skipped_before: Sequence[Skipped] = ()
    """What the runs that made it left out."""
    provenance: Sequence[Mapping[str, Any]] = ()
    """JSON records of where the data came from and what was done to it, oldest first."""
    roots: Sequence[Any] = ()
    """The folders and files that it reads."""

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        """These rows, in this order, with the keys and the named columns. Decodes no pixels."""

    def reads_quickly(self) -> bool:
        """Whether the last read took so little time and memory for a row that the next is best asked for more."""
        return False

    def fingerprint(self) -> str | None:
        """Text that changes when any file that the source would read changes, appears or goes.

        None for a source that has no files, since nothing vouches for its content.
        """
        return None


def record_batches(source: Source, columns: Sequence[str]) -> Iterator[pa.Table]:
    """The keys and the named columns of all rows, in order. There is at least one table."""
    rows = range(len(source))
    for start in range(0, max(len(rows), 1), _RECORDS_AT_ONCE):
        yield source.read(rows[start : start + _RECORDS_AT_ONCE], columns).records


class SourceView(Source):
    """Another source's rows, under a schema of its own."""

    def __init__(self, inner: Source, schema: Schema, declared: Any) -> None:
        """`declared` is JSON for all that makes the difference."""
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


class ParallelMap(Protocol):
    """`map` on worker threads. Results come in order; the first error is raised when all have ended."""

    threads: int

    def __call__(self, function: Callable[[_Item], _Result], items: Iterable[_Item], /) -> list[_Result]: ...


Progress = Callable[[str, int, int], None]
"""Told what is being done, how many items are done, and how many there are."""
