"""The class numbers that a trainer gets for a column's labels."""

import dataclasses
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe.errors import ArgumentError
from gtpipe.perception.io.source_files import Damage
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.labels.records import mapped
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column, LabelTable

MAX_CLASS_NUMBER = 65_534
"""The limit in a format that lists or paints every number up to the highest."""
OTHER_CLASS, NO_CLASS = -(2**40), -(2**41)
"""The class numbers of an object whose class is not in the table, and of one that has no label."""
_UNKNOWN_ID = -(2**62)
PLACEHOLDER = re.compile(r"unused_\d+")
"""What `Classes.padded_names` calls a number that no class has."""
TABLE_KEY = "gtpipeLabels"
"""The field that holds a table of classes in the definitions of a SOLO run that gtpipe wrote."""
ABSENT = "absent"
"""In a column's details: the classes that are in its table only because the user listed them."""
OLDER_TABLE = "older_table"
"""In a column's details: an older gtpipe made its table, and reading its run today would give another."""


def first_id(labels: Mapping[int, str]) -> int:
    """The id of the first class of a table that keeps its gaps. Unity counts from 1, unless it is set to 0."""
    return min(1, min(labels, default=1))


def own_classes(*columns: Column) -> set[str]:
    """The classes that these columns' values can have, without those that only --classes added to their tables."""
    return {name for each in columns for name in set(each.labels.values()).difference(each.details.get(ABSENT, ()))}


def covered_classes(column: Column) -> set[str]:
    """The classes that a column's labeler is known to label. A semantic mask's table may be another labeler's."""
    names = own_classes(column)
    return names.intersection(column.details["palette"]) if "palette" in column.details else names


def with_absent(details: Mapping[str, Any], absent: Iterable[str]) -> dict[str, Any]:
    """A column's details, with these as its absent classes."""
    others = {key: value for key, value in details.items() if key != ABSENT}
    return others | {ABSENT: names} if (names := sorted(absent)) else others


class LabelValues:
    """Gives each object of a column its class's value, or `other` if there is none, or else `unlabelled`."""

    def __init__(self, column: Column, values: Mapping[str, int], other: int, unlabelled: int) -> None:
        self._column, self._values, self._other, self._unlabelled = column, values, other, unlabelled
        known = {id_: values.get(name, other) for id_, name in column.labels.items() if 0 <= id_ <= MAX_CLASS_NUMBER}
        # By label id, one place further on. Both ends stand for the ids beyond them.
        self._table = np.full(max(known, default=0) + 3, _UNKNOWN_ID)
        self._table[[id_ + 1 for id_ in known]] = list(known.values())

    def of(self, objects: Objects) -> Array:
        ids = objects["label_id"]
        # Nearly always the table has every label id, and then no name need be looked at.
        if ids.dtype.kind == "i" and (values := self._table.take(ids + 1, mode="clip")).min(initial=0) > _UNKNOWN_ID:
            return values
        names = objects.names(self._column)
        by_name = mapped(names, self._values, pa.int64()).fill_null(self._other)
        return np.where(np.asarray(names.is_null()), self._unlabelled, np.asarray(by_name))


class Classes:
    """A column's classes, numbered from `first` as its `LabelTable` says. Labels of one name are one class.

    With `background`, 0 is no class's number: exact numbers that include it are all one higher.
    """

    def __init__(self, column: Column, first: int, *, background: bool = False) -> None:
        self._column = column
        ids: dict[str, int] = {}
        for label_id, name in sorted(column.labels.items()):
            ids.setdefault(name, label_id)
        if column.label_table is LabelTable.DECLARED:
            self.numbers = {name: number for number, name in enumerate(ids, first)}
        else:
            is_exact = column.label_table is LabelTable.EXACT and not background
            shift = 0 if is_exact else first - first_id(column.labels)
            self.numbers = {name: label_id + shift for name, label_id in ids.items()}
        self.names = list(self.numbers)
        """In the order of their numbers, which may have gaps."""
        self.by_number = {number: name for name, number in self.numbers.items()}
        self.highest = max(self.by_number, default=first - 1)
        self._tables: dict[str, LabelValues] = {}

    def of(self, objects: Objects, column: Column) -> Array:
        """The class number of each object of a column, or OTHER_CLASS, or NO_CLASS."""
        if column.name not in self._tables:
            self._tables[column.name] = LabelValues(column, self.numbers, OTHER_CLASS, NO_CLASS)
        return self._tables[column.name].of(objects)

    def numbers_of(self, names: Iterable[str]) -> Array:
        """The numbers of those names that are classes."""
        return np.array([self.numbers[name] for name in names if name in self.numbers], np.int64)

    def check_highest(self) -> None:
        """Raise if the numbers are too high for a format that lists or paints every one up to the highest."""
        if self.highest > MAX_CLASS_NUMBER:
            raise ArgumentError(
                f"The class '{self.by_number[self.highest]}' of '{self._column.name}' has the number "
                f"{self.highest:,}, and this format's limit is {MAX_CLASS_NUMBER:,}. List the classes with `classes=`."
            )

    def padded_names(self) -> list[str]:
        """A name for every number from 0 to the highest, with a placeholder for each gap."""
        self.check_highest()
        return [self.by_number.get(number, f"unused_{number}") for number in range(self.highest + 1)]


class JoinedClasses(Classes):
    """The first column's classes with their numbers, and then the others' new ones. Label ids may clash."""

    def __init__(self, columns: Sequence[Column], first: int, *, background: bool = False) -> None:
        labels: dict[int, str] = {}
        keeps_ids = columns[0].label_table is not LabelTable.DECLARED
        self._origins: list[tuple[str, str, int]] = []
        for column in columns:
            known = set(labels.values())
            for label_id, name in sorted(column.labels.items()):
                if name in known or (column.kind == kinds.SEMANTIC and label_id <= 0):
                    continue
                is_free = keeps_ids and label_id not in labels and label_id >= first_id(labels)
                labels[label_id if is_free or not known else max(labels) + 1] = name
                self._origins.append((name, column.name, label_id))
        super().__init__(dataclasses.replace(columns[0], labels=labels), first, background=background)

    def to_json(self) -> list[dict[str, Any]]:
        """Each class's number and name, and the column and label id that it comes from."""
        return [
            {"id": self.numbers[name], "name": name, "column": column, "label_id": label_id}
            for name, column, label_id in self._origins
        ]


def stated_table(column: Column) -> dict[str, Any]:
    """What a SOLO definition needs beside Unity's own fields, so that the classes read back with their numbers."""
    has_spec = column.kind not in (kinds.SEMANTIC, kinds.KEYPOINTS)
    if not column.labels or (has_spec and column.label_table is LabelTable.DECLARED and ABSENT not in column.details):
        return {}
    table = {"table": column.label_table.value, "labels": [list(pair) for pair in column.labels.items()]}
    return {TABLE_KEY: with_absent(table, column.details.get(ABSENT, ()))}


def read_stated_table(definition: Mapping[str, Any]) -> tuple[LabelTable, dict[int, str]] | None:
    """The inverse of `stated_table`. Raises Damage."""
    if TABLE_KEY not in definition:
        return None
    try:
        table, labels = LabelTable(definition[TABLE_KEY]["table"]), dict(definition[TABLE_KEY]["labels"])
        if all(type(id_) is int and abs(id_) < 2**31 and type(name) is str for id_, name in labels.items()):
            return table, labels
    except (KeyError, TypeError, ValueError):
        pass
    raise Damage(f"its '{TABLE_KEY}' is not a table of ids and names")


def read_stated_absent(definition: Mapping[str, Any]) -> list[str]:
    """The absent classes of a definition that `read_stated_table` accepts."""
    names = definition.get(TABLE_KEY, {}).get(ABSENT)
    return [name for name in names if type(name) is str] if type(names) is list else []
