"""Arrow records as NumPy arrays and back, so that label code works on whole batches and never loops over objects."""

import functools
from collections.abc import Mapping
from typing import Any, Self

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.values import NUMBER_TYPES, arrow_view, numpy_view

_FLOAT = pa.float64()


def field_of(records: pa.StructArray, name: str) -> pa.Array:
    """One field, which is null where the record is."""
    # A compute function releases the GIL, and getting it back costs more than the call.
    return pc.struct_field(records, name) if records.null_count else records.field(name)


def numbers(records: pa.StructArray, name: str) -> Array:
    """One field as a NumPy array, with NaN for a null number."""
    return _in_numpy(field_of(records, name))


def _in_numpy(array: pa.Array) -> Array:
    is_plain = array.type.id in NUMBER_TYPES and not array.null_count
    values: Array = numpy_view(array) if is_plain else array.to_numpy(zero_copy_only=False)
    return values


def vectors(records: pa.StructArray, name: str, length: int) -> Array:
    """A field of vectors as (N, length), with NaN for one that is null or has another length."""
    lists = field_of(records, name)
    if len(lists) and not lists.null_count:
        offsets = numpy_view(lists.offsets)
        if (offsets[1:] - offsets[:-1] == length).all():
            return _in_numpy(lists.values)[offsets[0] : offsets[-1]].astype(float).reshape(-1, length)
    is_whole = np.asarray(pc.list_value_length(lists).fill_null(0)) == length
    rows = np.full((len(lists), length), np.nan)
    rows[is_whole] = lists.filter(is_whole).flatten().to_numpy(zero_copy_only=False).reshape(-1, length)
    return rows


def mapped(values: pa.Array, table: Mapping[Any, Any], result: pa.DataType) -> pa.Array:
    """Each value's entry in the table, or null."""
    return pa.array(table.values(), result).take(pc.index_in(values, pa.array(table, values.type)))


def with_fields(records: pa.StructArray, **fields: Array | pa.Array | None) -> pa.StructArray:
    """The records with new values in some fields. NumPy values stay null where they were; None is all null."""
    columns = dict(zip(records.type.names, records.flatten(), strict=True))
    for name, values in fields.items():
        columns[name] = _replacement(columns[name], values)
    return pa.StructArray.from_arrays(list(columns.values()), type=records.type, mask=_nulls(records))


def _replacement(old: pa.Array, values: Array | pa.Array | None) -> pa.Array:
    if values is None:
        return pa.nulls(len(old), old.type)
    if not isinstance(values, np.ndarray):
        return values
    if values.ndim == 2:
        return vector_lists(values, old.type, _nulls(old))
    if old.null_count:
        return pa.array(values, old.type, mask=np.asarray(old.is_null()))
    return _in_arrow(values, old.type)


def vector_lists(rows: Array, list_type: pa.DataType, is_null: pa.Array | None = None) -> pa.ListArray:
    """The inverse of `vectors`: a list of numbers for each row."""
    offsets = arrow_view(np.arange(len(rows) + 1, dtype=np.int32) * rows.shape[1], pa.int32())
    return pa.ListArray.from_arrays(offsets, _in_arrow(rows.ravel(), list_type.value_type), list_type, mask=is_null)


def _in_arrow(values: Array, wanted: pa.DataType) -> pa.Array:
    has_same_type = wanted.id in NUMBER_TYPES and values.dtype == NUMBER_TYPES[wanted.id]
    return arrow_view(values, wanted) if has_same_type else pa.array(values, wanted)


def _nulls(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


class RecordLists:
    """Lists of records, laid end to end: each capture's objects, or each object's keypoints.

    `take` and `with_fields` only note what they change. Arrow records are made when `items` is first read, so a
    series of changes copies once, and one whose result is only looked at copies nothing.
    """

    def __init__(self, records: pa.StructArray, offsets: Array, is_null: Array) -> None:
        self._records = records
        self._replaced: Mapping[str, Array] = {}
        """New values for float fields of `_records` that have no null."""
        self._chosen: Array | None = None
        """The positions in `_records` of the items, if not all."""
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
        start, end = int(offsets[0]), int(offsets[-1])
        return cls(lists.values.slice(start, end - start), offsets - start, np.zeros(len(lists), bool))

    @functools.cached_property
    def items(self) -> pa.StructArray:
        records = with_fields(self._records, **self._replaced) if self._replaced else self._records
        # Given a NumPy array, Arrow would import pandas to see whether it is one of theirs.
        return records if self._chosen is None else records.take(arrow_view(self._chosen, pa.int64()))

    @property
    def count(self) -> int:
        """The number of items in all lists."""
        return len(self._records if self._chosen is None else self._chosen)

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
        return np.arange(len(self.is_null)).repeat(self.lengths)

    @functools.cached_property
    def places(self) -> tuple[Array, Array]:
        """Each item's list and its position there: its index into the result of `padded`."""
        return self.owners, np.arange(len(self.owners)) - self.offsets[self.owners]

    def __getitem__(self, name: str) -> Array:
        if (values := self._replaced.get(name)) is None:
            field = field_of(self._records, name)
            if field.null_count:  # which turns integers into floats, unless it is not among the chosen
                return numbers(self.items, name)
            values = _in_numpy(field)
        return values if self._chosen is None else values.take(self._chosen)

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
        """The same lists with new values in some fields, as the function `with_fields` sets them."""
        if self._chosen is not None or not all(map(self._can_wait, fields, fields.values())):
            return self.with_items(with_fields(self.items, **fields))
        changed = self.with_items(self._records)
        changed._replaced = {**self._replaced, **fields}  # type: ignore[dict-item]
        return changed

    def _can_wait(self, name: str, values: Array | pa.Array | None) -> bool:
        """Whether a field would read back as just these values."""
        if not (isinstance(values, np.ndarray) and values.ndim == 1 and values.dtype == np.float64):
            return False
        return name in self._replaced or ((old := field_of(self._records, name)).type == _FLOAT and not old.null_count)

    def take(self, which: Array) -> Self:
        """The items that a boolean mask or ascending positions select."""
        if which.dtype == bool and which.all():
            return self
        positions = which.nonzero()[0] if which.dtype == bool else which.astype(np.int64, copy=False)
        taken = type(self)(self._records, positions.searchsorted(self.offsets), self.is_null)
        taken._replaced = self._replaced
        taken._chosen = positions if self._chosen is None else self._chosen.take(positions)
        return taken

    def padded(self, values: Array, fill: Any = 0) -> Array:
        """Lay out a value for each item as a row for each list. Widths are powers of 2, so that few shapes occur."""
        rows = np.full((len(self.is_null), self._width, *values.shape[1:]), fill, values.dtype)
        rows.reshape(-1, *values.shape[1:])[self._slots] = values
        return rows

    def unpadded(self, rows: Array) -> Array:
        """The inverse of `padded`."""
        values: Array = rows.reshape(-1, *rows.shape[2:])[self._slots]
        return values

    @functools.cached_property
    def _width(self) -> int:
        return max(16, 1 << int(self.lengths.max(initial=0)).bit_length())

    @functools.cached_property
    def _slots(self) -> Array:
        """Each item's place in the flattened result of `padded`."""
        shifts = np.arange(len(self.is_null)) * self._width - self.offsets[:-1]
        slots: Array = shifts.repeat(self.lengths) + np.arange(self.count)
        return slots
