"""Instance ids and label ids for the records of objects that came without."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gtpipe.errors import DataError
from gtpipe.perception.views.declarations import LabelTables

Columns = Mapping[str, Sequence[Any]]
"""For each column, its value in each row."""

_ID = "instance_id"


def is_incomplete(cells: Iterable[Any]) -> bool:
    return any(record.get(_ID) is None or _lacks_label_id(record) for record in _records(cells))


def give_instance_ids(run: str, lists: Columns, masks: Columns) -> None:
    """Raises DataError for a record whose pixels in a mask only its id could tell."""
    for row, cells in enumerate(zip(*lists.values(), strict=True)):
        lacking = {
            name: cell
            for name, cell in zip(lists, cells, strict=True)
            if any(record.get(_ID) is None for record in cell or ())
        }
        if lacking and (mask := next((name for name in masks if masks[name][row] is not None), None)):
            raise DataError(
                f"{run}, row {row}: a record of '{next(iter(lacking))}' has no instance_id, so nothing says which "
                f"pixels of '{mask}' are its own. Give it the id that the mask has for it."
            )
        _number_objects(list(lacking.values()), cells)


def give_label_ids(lists: Columns, tables: LabelTables) -> bool:
    """A label takes the id that its column's table or another record has for it. Returns whether any had none."""
    records = {name: list(_records(cells)) for name, cells in lists.items()}
    stated = [record for own in records.values() for record in own if record.get("label_id") is not None]
    ids = {record.get("label"): record["label_id"] for record in stated}
    free = itertools.count(1 + max((record["label_id"] for record in stated), default=0))
    unlisted = [record for name, own in records.items() if name not in tables for record in own]
    new_names = sorted({record["label"] for record in unlisted if _lacks_label_id(record)} - ids.keys())
    ids |= dict(zip(new_names, free, strict=False))
    for name, own in records.items():
        by_name = {label: id_ for id_, label in tables[name].items()} if name in tables else ids
        for record in filter(_lacks_label_id, own):
            if record["label"] not in by_name:
                raise DataError(f"'labels' lacks '{record['label']}', which a record of '{name}' has. Add it.")
            record["label_id"] = by_name[record["label"]]
    return bool(new_names)


def _lacks_label_id(record: Mapping[str, Any]) -> bool:
    return record.get("label_id") is None and record.get("label") is not None


def _number_objects(lists: Sequence[Sequence[dict[str, Any]]], whole_row: Iterable[Any]) -> None:
    """Give each record of one row's `lists` that has no id one that `whole_row` does not use.

    Lists with no ids at all and as many records, whose labels do not differ, describe the same objects in order.
    """
    taken = {record.get(_ID) for record in _records(whole_row)}
    free = (id_ for id_ in itertools.count(1) if id_ not in taken)
    for records in zip(*lists, strict=True) if _are_parallel(lists) else zip(_records(lists)):
        if records[0].get(_ID) is None:
            id_ = next(free)
            for record in records:
                record[_ID] = id_


def _records(cells: Iterable[Any]) -> Iterator[dict[str, Any]]:
    return (record for cell in cells if isinstance(cell, list | tuple) for record in cell if isinstance(record, dict))


def _are_parallel(lists: Sequence[Sequence[dict[str, Any]]]) -> bool:
    if len(set(map(len, lists))) != 1 or any(record.get(_ID) is not None for record in _records(lists)):
        return False
    return all(
        len({record.get(field) for record in records} - {None}) < 2
        for records in zip(*lists, strict=True)
        for field in ("label", "label_id")
    )
