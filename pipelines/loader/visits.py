"""Taking a row more than once in an epoch, with other random draws each time.

A visit is one such time. It is numbered `row + repeat * len(source)`, so a first visit has its row's number.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from gtpipe.perception.model.captures import Captures, Source, SourceView
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.trace.rng import REPEAT


class Visits(NamedTuple):
    """What an epoch computes, in order. Each array has a value for each visit."""

    numbers: Array
    counts: Array
    """How many rows the steps make of it."""
    given: Array
    """How many of those the epoch gives. It is fewer only where a source's share ends."""
    sources: Array
    """Which of the shares it belongs to."""

    def take(self, places: Array) -> "Visits":
        return Visits(*(each[places] for each in self))


class RepeatedSource(SourceView):
    """A source that is read by the numbers of visits."""

    def __init__(self, inner: Source) -> None:
        super().__init__(inner, inner.schema, {})

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        repeats, own_rows = np.divmod(np.asarray(rows, np.int64), len(self._inner))
        captures = self._inner.read(own_rows.tolist(), columns)
        return Captures(captures.records.append_column(REPEAT, [repeats]), captures.tensors)


def numbered_visits(rows: Array, length: int) -> Array:
    """Number a visit to each of these rows of a source of that length. A row may be among them several times."""
    if (rows[1:] > rows[:-1]).all():
        return rows
    order = np.argsort(rows, kind="stable")
    repeats = np.empty(len(rows), np.int64)
    repeats[order] = np.arange(len(rows)) - np.searchsorted(rows[order], rows[order])
    return rows + repeats * length


def counted_up(counts: Array) -> Array:
    """Count from 0 up to each of the counts in turn: [2, 3] gives [0, 1, 0, 1, 2]."""
    return np.asarray(np.arange(counts.sum()) - np.repeat(np.cumsum(counts) - counts, counts))
