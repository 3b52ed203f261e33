"""The per-object lists of a captures table, joined into one row per object."""

from collections import defaultdict

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.element_type import Array
from gtpipe.perception.schema import KEYS, Column, Schema

_ID = "instance_id"
_LABEL_FIELDS = ("label_id", "label")


def object_columns(schema: Schema) -> list[Column]:
    """The columns that hold a list of records with an instance id."""
    return [column for column in schema.values() if _lists_objects(column.kind.arrow_type)]


def join_objects(captures: pa.Table, columns: list[Column]) -> pa.Table:
    """The full outer join of `columns` on capture and instance id, in that order."""
    if not columns:
        return captures.select(KEYS).slice(0, 0).append_column(_ID, pa.array([], pa.int32()))
    lists = [captures[column.name] for column in columns]
    records = [pc.list_flatten(cells) for cells in lists]
    capture_rows = [pc.list_parent_indices(cells).to_numpy().astype(np.int64) for cells in lists]
    ids = [pc.struct_field(record, _ID).to_numpy().astype(np.int64) for record in records]
    firsts, joined_rows = _match([(row << 32) + id_ for row, id_ in zip(capture_rows, ids, strict=True)])

    holders: dict[str, list[tuple[Column, pa.ChunkedArray]]] = defaultdict(list)
    for column, record, rows in zip(columns, records, joined_rows, strict=True):
        positions = np.full(len(firsts), -1)
        positions[rows] = np.arange(len(rows))
        aligned = record.take(pa.array(positions, mask=positions < 0))
        for field, values in zip(aligned.type, aligned.flatten(), strict=True):
            holders[field.name].append((column, values))

    joined = captures.select(KEYS).take(np.concatenate(capture_rows)[firsts])
    for name, held in holders.items():
        if len(held) == 1 or name == _ID or (name in _LABEL_FIELDS and _share_labels([c for c, _ in held])):
            joined = joined.append_column(name, pc.coalesce(*(values for _, values in held)))
        else:
            for column, values in held:
                joined = joined.append_column(f"{column.name}_{name}", values)
    return joined


def _lists_objects(arrow_type: pa.DataType | None) -> bool:
    return (
        isinstance(arrow_type, pa.ListType)
        and isinstance(arrow_type.value_type, pa.StructType)
        and _ID in arrow_type.value_type.names
    )


def _share_labels(columns: list[Column]) -> bool:
    largest = max((column.labels for column in columns), key=len)
    return all(column.labels.items() <= largest.items() for column in columns)


def _match(keys: list[Array]) -> tuple[Array, list[Array]]:
    """Where each joined row first occurs in the concatenated keys, and the joined row of every key.

    A key that one list repeats gets a row for each repeat, so that no object is lost or multiplied.
    """
    ranks = np.unique(np.concatenate(keys), return_inverse=True)[1]
    repeats = np.concatenate([_repeat_numbers(part) for part in keys])
    distinct = ranks * (repeats.max(initial=0) + 1) + repeats
    _, firsts, rows = np.unique(distinct, return_index=True, return_inverse=True)
    return firsts, np.split(rows, np.cumsum([len(part) for part in keys[:-1]], dtype=np.int64))


def _repeat_numbers(keys: Array) -> Array:
    """For each key, how many equal ones come before it."""
    order = np.argsort(keys, kind="stable")
    numbers = np.empty_like(order)
    numbers[order] = np.arange(len(keys)) - np.searchsorted(keys[order], keys[order])
    return numbers
