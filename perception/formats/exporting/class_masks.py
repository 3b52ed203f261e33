"""Each pixel's class: from a semantic mask, or else from an instance mask and its objects' labels."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gtpipe.perception import kinds
from gtpipe.perception.classes import Classes
from gtpipe.perception.element_type import Array
from gtpipe.perception.formats.colors import IGNORED
from gtpipe.perception.formats.exporting.columns import Columns
from gtpipe.perception.formats.exporting.frame import Frame
from gtpipe.perception.id_maps import looked_up


def relabelled(ids: Array, table: Mapping[int, int], otherwise: int, dtype: Any = np.int32) -> Array:
    """The background stays 0, unless the table has it."""
    return looked_up(
        ids, lambda distinct: np.array([table.get(id_, otherwise if id_ else 0) for id_ in distinct.tolist()], dtype)
    )


class ClassMasks:
    """Classes count from 1. The background is 0, and a pixel of no known class is IGNORED."""

    def __init__(self, columns: Columns) -> None:
        self.column = columns.best(kinds.SEMANTIC, kinds.INSTANCE)
        self._listing = None
        if self.column and self.column.kind == kinds.INSTANCE:
            self._listing = columns.objects_of(self.column) or columns.one(kinds.BOXES2D)
            self.column = self._listing and self.column
        self.classes = Classes(self._listing or self.column, 1) if self.column else None

    def of(self, frame: Frame) -> Array | None:
        if not (self.column and self.classes and frame.has(self.column)):
            return None
        if self._listing is None:
            table = {id_: self.classes.numbers[name] for id_, name in self.column.labels.items()}
        else:
            objects = frame[self._listing] or ()
            table = {each["instance_id"]: self.classes.number_of(each, self._listing) or IGNORED for each in objects}
        return relabelled(frame.ids(self.column), table, IGNORED)
