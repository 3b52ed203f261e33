"""Arrow records as NumPy arrays and back, so that label code works on whole batches and never loops over objects."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.values import NUMBER_TYPES, arrow_view, numpy_view


def field_of(records: pa.StructArray, name: str) -> pa.Array:
    """One field, which is null where the record is."""
    # A compute function releases the GIL, and getting it back costs more than the call.
    return pc.struct_field(records, name) if records.null_count else records.field(name)


def numbers(records: pa.StructArray, name: str) -> Array:
    """One field as a NumPy array, with NaN for a null number."""
    field = field_of(records, name)
    is_plain = field.type.id in NUMBER_TYPES and not field.null_count
    values: Array = numpy_view(field) if is_plain else field.to_numpy(zero_copy_only=False)
    return values


def vectors(records: pa.StructArray, name: str, length: int) -> Array:
    """A field of vectors as (N, length), with NaN for one that is null or has another length."""
    lists = field_of(records, name)
    is_whole = np.asarray(pc.list_value_length(lists).fill_null(0)) == length
    rows = np.full((len(lists), length), np.nan)
    rows[is_whole] = lists.filter(is_whole).flatten().to_numpy(zero_copy_only=False).reshape(-1, length)
    return rows


def mapped(values: pa.Array, table: Mapping[Any, Any], result: pa.DataType) -> pa.Array:
    """Each value's entry in the table, or null."""
    return pa.array(table.values(), result).take(pc.index_in(values, pa.array(table, values.type)))


def with_fields(records: pa.StructArray, **fields: Array | pa.Array | None) -> pa.StructArray:
    """The records with new values in some fields. NumPy values stay null where they were; None is all null."""
    columns = {name: field_of(records, name) for name in records.type.names}
    for name, values in fields.items():
        columns[name] = _replacement(columns[name], values)
    return pa.StructArray.from_arrays(list(columns.values()), type=records.type, mask=_nulls(records))


def _replacement(old: pa.Array, values: Array | pa.Array | None) -> pa.Array:
    if values is None:
        return pa.nulls(len(old), old.type)
    if not isinstance(values, np.ndarray):
        return values
    if values.ndim == 2:
        offsets = pa.array(np.arange(len(values) + 1) * values.shape[1], pa.int32())
        return pa.ListArray.from_arrays(offsets, values.ravel(), old.type, mask=_nulls(old))
    if old.null_count:
        return pa.array(values, old.type, mask=np.asarray(old.is_null()))
    has_same_type = old.type.id in NUMBER_TYPES and values.dtype == NUMBER_TYPES[old.type.id]
    return arrow_view(values, old.type) if has_same_type else pa.array(values, old.type)


def _nulls(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


class RecordLists:
    """Lists of records, laid end to end: each capture's objects, or each object's keypoints."""

    def __init__(self, items: pa.StructArray, offsets: Array, is_null: Array) -> None:
        self.items = items
        self.offsets = offsets
        """Where each list starts in `items`, and where the last ends."""
        self.is_null = is_null
        """For each list."""

    @classmethod
    def of(cls, lists: pa.ListArray | pa.ChunkedArray) -> Self:
        """View an Arrow column of lists, mostly without copying."""
        if isinstance(lists, pa.ChunkedArray):
            lists = lists.chunk(0) if lists.num_chunks == 1 else lists.combine_chunks()
        if lists.null_count or not len(lists):
            lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
            return cls(lists.flatten(), np.cumsum(np.append(0, lengths)), np.asarray(lists.is_null()))
        offsets = numpy_view(lists.offsets).astype(np.int64)
        return cls(lists.values[offsets[0] : offsets[-1]], offsets - offsets[0], np.zeros(len(lists), bool))

    def to_arrow(self) -> pa.ListArray:
        mask = pa.array(self.is_null) if self.is_null.any() else None
        return pa.ListArray.from_arrays(arrow_view(self.offsets.astype(np.int32), pa.int32()), self.items, mask=mask)

    @property
    def lengths(self) -> Array:
        lengths: Array = self.offsets[1:] - self.offsets[:-1]
        return lengths

    @functools.cached_property
    def owners(self) -> Array:
        """For each item, the list that it is in."""
        return np.repeat(np.arange(len(self.is_null)), self.lengths)

    @functools.cached_property
    def places(self) -> tuple[Array, Array]:
        """Each item's list and its position there: its index into the result of `padded`."""
        return self.owners, np.arange(len(self.owners)) - self.offsets[self.owners]

    def __getitem__(self, name: str) -> Array:
        return numbers(self.items, name)

    def vectors(self, name: str, length: int) -> Array:
        """A field of vectors as (N, length), with NaN for null."""
        return vectors(self.items, name, length)

    def inner(self, name: str) -> "RecordLists":
        """A field that is itself a list of records. Its `owners` count these items."""
        return RecordLists.of(field_of(self.items, name))

    def with_items(self, items: pa.StructArray) -> Self:
        """The same lists with another record in the place of each."""
        return type(self)(items, self.offsets, self.is_null)

    def with_fields(self, **fields: Array | pa.Array | None) -> Self:
        return self.with_items(with_fields(self.items, **fields))

    def take(self, which: Array) -> Self:
        """The items that a boolean mask or ascending positions select."""
        if which.dtype == bool and which.all():
            return self
        positions = np.flatnonzero(which) if which.dtype == bool else which
        # Given a NumPy array, Arrow would import pandas to see whether it is one of theirs.
        items = self.items.take(arrow_view(positions.astype(np.int64, copy=False), pa.int64()))
        return type(self)(items, np.searchsorted(positions, self.offsets), self.is_null)

    def padded(self, values: Array, fill: Any = 0) -> Array:
        """Lay out a value for each item as a row for each list. Widths are powers of 2, so that few shapes occur."""
        longest = int(self.lengths.max(initial=0))
        rows = np.full((len(self.is_null), max(16, 1 << longest.bit_length()), *values.shape[1:]), fill, values.dtype)
        rows[self._filled(rows)] = values
        return rows

    def unpadded(self, rows: Array) -> Array:
        """The inverse of `padded`."""
        return rows.reshape(-1, *rows.shape[2:]).take(np.flatnonzero(self._filled(rows)), axis=0)

    def _filled(self, rows: Array) -> Array:
        filled: Array = np.arange(rows.shape[1], dtype=np.int32) < self.lengths.astype(np.int32)[:, None]
        return filled
