"""Which labelers each run's labels come from, and one table of classes for them all."""

import dataclasses
from collections.abc import Collection, Sequence
from typing import Any

from gtpipe.perception.exporters.common.columns import Columns, classes_of
from gtpipe.perception.exporters.common.frame import Frame
from gtpipe.perception.labels.classes import Classes, first_id
from gtpipe.perception.model import kinds
from gtpipe.perception.model.schema import Column, LabelTable


class Labelers:
    """Of choices in the order of preference, each run takes the first that it has, as it would if it were alone."""

    def __init__(self, columns: Columns, choices: Sequence[Sequence[Column]]) -> None:
        self._usual = _first_held(choices, ())
        self._of_run = {run: _first_held(choices, lacks) for run, lacks in columns.lacking.items()}
        taken = {column.name for own in (self._usual, *self._of_run.values()) for column in own}
        self.columns = columns.use_all([column for choice in choices for column in choice if column.name in taken])
        """Those that some run takes."""

    def of(self, frame: Frame) -> Sequence[Column]:
        """The columns of the capture's run. They are of one kind, and the capture itself may lack them."""
        return self._of_run.get(frame.key["run"], self._usual)


def _first_held(choices: Sequence[Sequence[Column]], lacks: Collection[str]) -> Sequence[Column]:
    held = list(filter(None, ([column for column in choice if column.name not in lacks] for choice in choices)))
    return next((choice for choice in held if classes_of(*choice)), held[0] if held else [])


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
        return [
            {"id": self.numbers[name], "name": name, "column": column, "label_id": label_id}
            for name, column, label_id in self._origins
        ]
