"""Arrow records as NumPy arrays and back, so that no step loops over objects."""

from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.element_type import Array
from gtpipe.perception.kinds import Kind


def numbers(records: pa.StructArray, name: str) -> Array:
    """A numeric field, with NaN for null."""
    values: Array = pc.struct_field(records, name).to_numpy(zero_copy_only=False)
    return values


def vectors(records: pa.StructArray, name: str, length: int) -> Array:
    """A field of vectors as rows, with NaN for null."""
    lists = pc.struct_field(records, name)
    whole = np.asarray(pc.list_value_length(lists).fill_null(0)) == length
    rows = np.full((len(lists), length), np.nan)
    rows[whole] = lists.filter(whole).flatten().to_numpy(zero_copy_only=False).reshape(-1, length)
    return rows


def with_fields(records: pa.StructArray, **fields: Array | pa.Array | None) -> pa.StructArray:
    """The records with new values in some fields. NumPy values stay null where they were; None is all null."""
    columns = dict(zip(records.type.names, records.flatten(), strict=True))
    for name, values in fields.items():
        old = columns[name]
        if values is None:
            columns[name] = pa.nulls(len(old), old.type)
        elif isinstance(values, np.ndarray) and values.ndim == 2:
            offsets = pa.array(np.arange(len(values) + 1) * values.shape[1], pa.int32())
            columns[name] = pa.ListArray.from_arrays(offsets, values.ravel(), old.type, mask=_nulls(old))
        elif isinstance(values, np.ndarray):
            columns[name] = pa.array(values, old.type, mask=np.asarray(old.is_null()) if old.null_count else None)
        else:
            columns[name] = values
    return pa.StructArray.from_arrays(list(columns.values()), fields=list(records.type), mask=_nulls(records))


def _nulls(array: pa.Array) -> pa.Array | None:
    return array.is_null() if array.null_count else None


class Lists:
    """Lists of records, laid end to end: each capture's objects, or each object's keypoints."""

    def __init__(self, items: pa.StructArray, owners: Array, is_null: Array) -> None:
        self.items = items
        self.owners = owners
        """For each item, the list that it is in. Ascending."""
        self.is_null = is_null
        """For each list."""

    @classmethod
    def of(cls, lists: pa.ListArray) -> "Lists":
        lengths = np.asarray(pc.list_value_length(lists).fill_null(0))
        return cls(lists.flatten(), np.repeat(np.arange(len(lists)), lengths), np.asarray(lists.is_null()))

    @property
    def offsets(self) -> Array:
        return np.searchsorted(self.owners, np.arange(len(self.is_null) + 1))

    def __getitem__(self, name: str) -> Array:
        return numbers(self.items, name)

    def inner(self, name: str) -> "Lists":
        """A field that is itself a list of records. Its `owners` count these items."""
        return Lists.of(pc.struct_field(self.items, name))

    def as_kind(self, kind: Kind, *fields: Array | pa.Array) -> "Lists":
        """The same objects and labels, followed by the other fields of `kind`."""
        assert kind.arrow_type
        named = [pc.struct_field(self.items, name) for name in ("instance_id", "label_id", "label")]
        items = pa.StructArray.from_arrays([*named, *fields], fields=list(kind.arrow_type.value_type))
        return Lists(items, self.owners, self.is_null)

    def with_fields(self, **fields: Array | pa.Array | None) -> "Lists":
        return Lists(with_fields(self.items, **fields), self.owners, self.is_null)

    def take(self, which: Array) -> "Lists":
        """The items that a mask or ascending positions pick."""
        positions = np.flatnonzero(which) if which.dtype == bool else which
        if which.dtype == bool and len(positions) == len(which):
            return self
        return Lists(self.items.take(positions), self.owners[positions], self.is_null)

    def to_arrow(self) -> pa.ListArray:
        mask = pa.array(self.is_null) if self.is_null.any() else None
        return pa.ListArray.from_arrays(pa.array(self.offsets, pa.int32()), self.items, mask=mask)

    @property
    def places(self) -> tuple[Array, Array]:
        """Each item's list and its position there: its index into the result of `padded`."""
        return self.owners, np.arange(len(self.owners)) - self.offsets[self.owners]

    def padded(self, values: Array, fill: Any = 0) -> Array:
        """A value for each item as a row for each list. Widths come in steps, so that few shapes occur."""
        longest = int(np.diff(self.offsets).max(initial=0))
        rows = np.full((len(self.is_null), max(16, 1 << longest.bit_length()), *values.shape[1:]), fill, values.dtype)
        rows[self.places] = values
        return rows

    @property
    def keys(self) -> Array:
        """One number for each object that is the same in every list of its capture."""
        keys: Array = (self.owners << 32) + self["instance_id"].astype(np.int64)
        return keys

    def find(self, keys: Array) -> Array:
        """The position of the object with each key, or -1."""
        positions: Array = np.asarray(pc.index_in(keys, pa.array(self.keys)).fill_null(-1))
        return positions


def without(lists: pa.ListArray, gone: Array) -> pa.ListArray:
    """Lists of objects, less those whose `Lists.keys` are in `gone`."""
    objects = Lists.of(lists)
    return objects.take(~np.isin(objects.keys, gone)).to_arrow()
