"""Arrow records as NumPy arrays and back, so that no step loops over objects."""

import functools
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.values import NUMBER_TYPES, arrow_view, numpy_view

_SPARSEST_TABLE = 32


def numbers(records: pa.StructArray, name: str) -> Array:
    """A numeric field, with NaN for null."""
    field = pc.struct_field(records, name) if records.null_count else records.field(name)
    is_plain = field.type.id in NUMBER_TYPES and not field.null_count
    values: Array = numpy_view(field) if is_plain else field.to_numpy(zero_copy_only=False)
    return values


def object_keys(owners: Array, ids: Array) -> Array:
    """One number for each pair of a list and an id in it."""
    keys: Array = (owners << 32) + ids.astype(np.int64, copy=False)
    return keys


def owners_and_ids(keys: Array) -> tuple[Array, Array]:
    """The inverse of `object_keys`."""
    owners = (keys + (1 << 31)) >> 32  # a negative id has borrowed from its owner
    return owners, keys - (owners << 32)


def first_places(keys: Array, wanted: Array) -> Array:
    """Where each of the `wanted` object keys first stands among `keys`, or -1."""
    owners, ids = owners_and_ids(np.concatenate([keys, wanted]))
    span = int(ids.max(initial=0)) + 1
    size = span * (int(owners.max(initial=0)) + 1)
    # Ids are mostly small, and then a table with a place for each is several times as fast as hashing.
    if min(owners.min(initial=0), ids.min(initial=0)) < 0 or size > _SPARSEST_TABLE * len(ids):
        return np.asarray(pc.index_in(wanted, pa.array(keys)).fill_null(-1))
    slots, table = owners * span + ids, np.full(size, -1, np.int32)
    table[slots[: len(keys)][::-1]] = np.arange(len(keys) - 1, -1, -1, dtype=np.int32)
    found: Array = table.take(slots[len(keys) :])
    return found


def vectors(records: pa.StructArray, name: str, length: int) -> Array:
    """A field of vectors as rows, with NaN for null."""
    lists = pc.struct_field(records, name)
    whole = np.asarray(pc.list_value_length(lists).fill_null(0)) == length
    rows = np.full((len(lists), length), np.nan)
    rows[whole] = lists.filter(whole).flatten().to_numpy(zero_copy_only=False).reshape(-1, length)
    return rows


def with_fields(records: pa.StructArray, **fields: Array | pa.Array | None) -> pa.StructArray:
    """The records with new values in some fields. NumPy values stay null where they were; None is all null."""
    # `flatten` would hand over the GIL, even with no null to pass down.
    old_fields = records.flatten() if records.null_count else map(records.field, range(records.type.num_fields))
    columns = dict(zip(records.type.names, old_fields, strict=True))
    for name, values in fields.items():
        old = columns[name]
        if values is None:
            columns[name] = pa.nulls(len(old), old.type)
        elif isinstance(values, np.ndarray) and values.ndim == 2:
            offsets = pa.array(np.arange(len(values) + 1) * values.shape[1], pa.int32())
            columns[name] = pa.ListArray.from_arrays(offsets, values.ravel(), old.type, mask=_nulls(old))
        elif isinstance(values, np.ndarray) and not old.null_count and _is_of(values, old.type):
            columns[name] = arrow_view(values, old.type)
        elif isinstance(values, np.ndarray):
            columns[name] = pa.array(values, old.type, mask=np.asarray(old.is_null()) if old.null_count else None)
        else:
            columns[name] = values
    return pa.StructArray.from_arrays(list(columns.values()), type=records.type, mask=_nulls(records))


def _is_of(values: Array, type: pa.DataType) -> bool:
    return type.id in NUMBER_TYPES and values.dtype == NUMBER_TYPES[type.id]


def _nulls(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


class Lists:
    """Lists of records, laid end to end: each capture's objects, or each object's keypoints."""

    def __init__(self, items: pa.StructArray, offsets: Array, is_null: Array) -> None:
        self.items = items
        self.offsets = offsets
        """Where each list starts in `items`, and where the last ends."""
        self.is_null = is_null
        """For each list."""

    @classmethod
    def of(cls, lists: pa.ListArray) -> "Lists":
        if lists.null_count or not len(lists):
            lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
            return cls(lists.flatten(), np.cumsum(np.append(0, lengths)), np.asarray(lists.is_null()))
        offsets = numpy_view(lists.offsets).astype(np.int64)
        return cls(lists.values[offsets[0] : offsets[-1]], offsets - offsets[0], np.zeros(len(lists), bool))

    @classmethod
    def of_keys(cls, keys: Array, count: int) -> "Lists":
        """That many lists of bare objects, from their ascending `keys`."""
        owners, ids = owners_and_ids(keys)
        items = pa.StructArray.from_arrays([arrow_view(ids.astype(np.int32), pa.int32())], ["instance_id"])
        return cls(items, np.searchsorted(owners, np.arange(count + 1)), np.zeros(count, bool))

    @property
    def lengths(self) -> Array:
        lengths: Array = self.offsets[1:] - self.offsets[:-1]
        return lengths

    @functools.cached_property
    def owners(self) -> Array:
        """For each item, the list that it is in."""
        return np.repeat(np.arange(len(self.is_null)), self.lengths)

    def with_items(self, items: pa.StructArray) -> "Lists":
        """Another record in the place of each."""
        return Lists(items, self.offsets, self.is_null)

    def __getitem__(self, name: str) -> Array:
        return numbers(self.items, name)

    def inner(self, name: str) -> "Lists":
        """A field that is itself a list of records. Its `owners` count these items."""
        return Lists.of(pc.struct_field(self.items, name))

    def as_kind(self, kind: Kind, *fields: Array | pa.Array) -> "Lists":
        """The same objects and labels, followed by the other fields of `kind`."""
        assert kind.arrow_type
        named = [pc.struct_field(self.items, name) for name in ("instance_id", "label_id", "label")]
        return self.with_items(pa.StructArray.from_arrays([*named, *fields], type=kind.arrow_type.value_type))

    def with_fields(self, **fields: Array | pa.Array | None) -> "Lists":
        return self.with_items(with_fields(self.items, **fields))

    def take(self, which: Array) -> "Lists":
        """The items that a mask or ascending positions pick."""
        if which.dtype == bool and which.all():
            return self
        positions = np.flatnonzero(which) if which.dtype == bool else which
        # Given a NumPy array, Arrow would import pandas to see whether it is one of theirs.
        items = self.items.take(arrow_view(positions.astype(np.int64, copy=False), pa.int64()))
        return Lists(items, np.searchsorted(positions, self.offsets), self.is_null)

    def to_arrow(self) -> pa.ListArray:
        mask = pa.array(self.is_null) if self.is_null.any() else None
        return pa.ListArray.from_arrays(arrow_view(self.offsets.astype(np.int32), pa.int32()), self.items, mask=mask)

    @functools.cached_property
    def places(self) -> tuple[Array, Array]:
        """Each item's list and its position there: its index into the result of `padded`."""
        return self.owners, np.arange(len(self.owners)) - self.offsets[self.owners]

    def padded(self, values: Array, fill: Any = 0) -> Array:
        """A value for each item as a row for each list. Widths come in steps, so that few shapes occur."""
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

    @functools.cached_property
    def keys(self) -> Array:
        """One number for each object that is the same in every list of its capture."""
        return object_keys(self.owners, self["instance_id"])

    def find(self, keys: Array) -> Array:
        """The position of the object with each key, or -1."""
        return first_places(self.keys, keys)


def in_rows(rows: Array, new: pa.Array, old: pa.Array) -> pa.Array:
    """`new` in the rows that are flagged, and `old` in the others."""
    return new if rows.all() else pc.if_else(pa.array(rows), new, old) if rows.any() else old


def without(lists: pa.ListArray, gone: Array) -> pa.ListArray:
    """Lists of objects, less those whose `Lists.keys` are in `gone`."""
    objects = Lists.of(lists)
    return objects.take(first_places(gone, objects.keys) < 0).to_arrow()
