"""`OtherStep`: the source's columns as the same camera has them some steps later or earlier."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.perception.model.tensor_column import TensorColumn
from gtpipe.perception.views.timeline import NO_ROW, timeline_of
from gtpipe.pipelines.trace import GROUP, Flow, Group, Host


class _Read(NamedTuple):
    captures: Captures
    exists: Array


class OtherStep:
    """Host values for some of the source's columns, `steps` later. They are read together, by key.

    The row is looked up in the whole source, so no choice of rows, split or shard hides it. Where there is none, a
    capture stands in for itself, and `exists` says so.
    """

    def __init__(self, source: Flow, columns: Sequence[Column], steps: int) -> None:
        """`source` is what `Flow.as_read` gives."""
        self._source = source
        keys = (source.records(key.name) for key in source.of_kind(*kinds.KEYS))
        self._read = Host(_read, GROUP, *keys, names=[column.name for column in columns], steps=steps)
        self.exists = Host(lambda read: read.exists, self._read)
        """For each capture, whether it has such a step."""

    def records(self, column: Column) -> Host:
        """A column of records, as an Arrow array."""
        return Host(lambda read: read.captures.records[column.name].combine_chunks(), self._read)

    def tensors(self, column: Column) -> tuple[Host, Host]:
        """A `TensorColumn`, and whether each tensor is the other step's.

        A kernel needs one shape, so the capture's own tensor stands in for one that is null or has another.
        """
        own = self._source.entry(column.name).value
        theirs = Host(lambda read: read.captures.tensors[column.name], self._read)
        fits = Host(_fits, theirs, own, self.exists)
        return Host(_where, fits, theirs, own), fits


def _read(group: Group, *keys: pa.Array, names: Sequence[str], steps: int) -> _Read:
    timeline = timeline_of(group.whole)
    named = dict(zip(timeline.key_names, keys, strict=True))
    rows = timeline.find(named, steps)
    if not (exists := rows != NO_ROW).all():
        rows = np.where(exists, rows, timeline.find(named))
    return _Read(group.whole.read(rows.tolist(), names), exists)


def _fits(theirs: TensorColumn, own: TensorColumn, exists: Array) -> Array:
    if not theirs.has_nulls and theirs.shapes() == {own.shape}:
        return exists
    return np.asarray(exists & np.array([each is not None and each.shape == own.shape for each in theirs]))


def _where(fits: Array, theirs: TensorColumn, own: TensorColumn) -> TensorColumn:
    if not theirs.has_nulls and theirs.shapes() == {own.shape}:
        return theirs
    return TensorColumn.of(one if is_used else other for is_used, one, other in zip(fits, theirs, own, strict=True))
