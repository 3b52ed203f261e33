"""The per-object lists of a captures table, joined into one row per object."""

from collections import defaultdict
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.labels.keys import object_keys
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import KEYS, Column, Schema

_ID = "instance_id"
_LABEL_FIELDS = ("label_id", "label")


class ObjectList(NamedTuple):
    """The objects of one column, or of one custom record, over all captures."""

    name: str
    capture_rows: Array
    records: pa.StructArray | pa.ChunkedArray
    labels: Mapping[int, str] | None = None
    """None for custom fields."""
    adds_objects: bool = True
    """Whether an object that only this list has gets a row."""
    is_secondary: bool = False
    """Whether it leaves a field's short name to another list, as crowds leave `x` to the boxes."""


def listed_in(captures: pa.Table, column: Column) -> ObjectList:
    """The objects of one column of a captures table."""
    lists = captures[column.name]  # in chunks, since one array of them all could overflow
    rows = pc.list_parent_indices(lists).to_numpy().astype(np.int64)
    # A hierarchy may name a parent that nothing shows.
    adds_objects, is_secondary = column.kind != kinds.HIERARCHY, column.kind == kinds.CROWDS
    return ObjectList(column.name, rows, pc.list_flatten(lists), column.labels, adds_objects, is_secondary)


def object_columns(schema: Schema) -> list[Column]:
    """The columns that hold a list of records with an instance id."""
    return [column for column in schema.values() if _lists_objects(column.kind.arrow_type)]


def join_objects(captures: pa.Table, lists: list[ObjectList]) -> pa.Table:
    """The full outer join of `lists` on capture and instance id, in that order."""
    if not lists:
        return captures.select(KEYS).slice(0, 0).append_column(_ID, pa.array([], pa.int32()))
    ids = [pc.struct_field(each.records, _ID).to_numpy() for each in lists]
    firsts, joined_rows = _match([object_keys(each.capture_rows, id_) for each, id_ in zip(lists, ids, strict=True)])
    is_kept = np.zeros(len(firsts), bool)
    for each, rows in zip(lists, joined_rows, strict=True):
        is_kept[rows] |= each.adds_objects

    holders: dict[str, list[tuple[ObjectList, pa.Array]]] = defaultdict(list)
    for each, rows in zip(lists, joined_rows, strict=True):
        positions = np.full(len(firsts), -1)
        positions[rows] = np.arange(len(rows))
        aligned = each.records.take(pa.array(positions[is_kept], mask=positions[is_kept] < 0))
        for field, values in zip(aligned.type, aligned.flatten(), strict=True):
            holders[field.name].append((each, values))

    keys = captures.select(KEYS).take(np.concatenate([each.capture_rows for each in lists])[firsts[is_kept]])
    joined = dict(zip(KEYS, keys.columns, strict=True)) | {_ID: pc.coalesce(*(ids for _, ids in holders.pop(_ID)))}
    for name, held in holders.items():
        # A custom field never takes its name from a built-in one.
        owners = [(each, values) for each, values in held if each.labels is not None] or held
        if name not in _LABEL_FIELDS:
            owners = [(each, values) for each, values in owners if not each.is_secondary] or owners
        tables = [each.labels for each, _ in owners if each.labels is not None]
        if name not in joined and (len(owners) == 1 or (name in _LABEL_FIELDS and tables and _share_labels(tables))):
            joined[name] = owners[0][1] if len(owners) == 1 else pc.coalesce(*(values for _, values in owners))
            held = [(each, values) for each, values in held if all(each is not owner for owner, _ in owners)]
        for each, values in held:
            long_name = f"{each.name}_{name}"
            while long_name in joined or long_name in holders:
                long_name += "_"
            joined[long_name] = values
    return pa.table(joined)


def _lists_objects(arrow_type: pa.DataType | None) -> bool:
    return (
        isinstance(arrow_type, pa.ListType)
        and isinstance(arrow_type.value_type, pa.StructType)
        and _ID in arrow_type.value_type.names
    )


def _share_labels(tables: list[Mapping[int, str]]) -> bool:
    return all(table.items() <= max(tables, key=len).items() for table in tables)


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
