"""Instance ids and label ids for the records of objects that came without."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

from gtpipe.errors import DataError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.schema import Column
from gtpipe.perception.readers.common.inference import Inference, misfit
from gtpipe.perception.views.declarations import LabelTables

Columns = Mapping[str, Sequence[Any]]
"""For each column, its value in each row."""

_ID = "instance_id"


def complete_ids(inference: Inference, columns: Columns, tables: LabelTables) -> None:
    """Give the records of objects the ids that they lack, in place."""
    kind_of = inference.kinds
    lists = {name: values for name, values in columns.items() if kind_of.get(name) in kinds.OBJECT_LISTS}
    if not any(
        each.get(_ID) is None or _lacks_label_id(each) for values in lists.values() for each in _records(values)
    ):
        return
    lists = {name: values for name, values in lists.items() if not misfit(values, kind_of[name].arrow_type)}
    masks = {name: values for name, values in columns.items() if kind_of.get(name) == kinds.INSTANCE}
    _give_instance_ids(inference.run, lists, masks)
    # Another dataset's records may lack a label id for a reason, and its table is not ours to extend.
    own = {name: values for name, values in lists.items() if not isinstance(inference.declared.get(name), Column)}
    if _give_label_ids(own, tables):
        inference.notes.append(
            "Labels without an id were numbered in the order of their names. "
            "To get the same numbers for other data, give 'labels', or export with `classes=`."
        )


def _give_instance_ids(run: str, lists: Columns, masks: Columns) -> None:
    """Number the objects of each row. Raises DataError if the row has a mask, whose pixels only an id can claim."""
    for row, values in enumerate(zip(*lists.values(), strict=True)):
        lacking = {
            name: objects
            for name, objects in zip(lists, values, strict=True)
            if any(record.get(_ID) is None for record in objects or ())
        }
        if lacking and (mask := next((name for name in masks if masks[name][row] is not None), None)):
            raise DataError(
                f"{run}, row {row}: a record of '{next(iter(lacking))}' has no instance_id, so nothing says which "
                f"pixels of '{mask}' are its own. Give it the id that the mask has for it."
            )
        _number_objects(list(lacking.values()), values)


def _give_label_ids(lists: Columns, tables: LabelTables) -> bool:
    """Give each label the id that its column's table or another record has for it. Returns whether any is new."""
    records = {name: list(_records(values)) for name, values in lists.items()}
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


def _records(values: Iterable[Any]) -> Iterator[dict[str, Any]]:
    return (
        record
        for objects in values
        if isinstance(objects, list | tuple)
        for record in objects
        if isinstance(record, dict)
    )


def _are_parallel(lists: Sequence[Sequence[dict[str, Any]]]) -> bool:
    if len(set(map(len, lists))) != 1 or any(record.get(_ID) is not None for record in _records(lists)):
        return False
    return all(
        len({record.get(field) for record in records} - {None}) < 2
        for records in zip(*lists, strict=True)
        for field in ("label", "label_id")
    )
