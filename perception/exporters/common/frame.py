"""One capture on its way into a format."""

from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gtpipe.errors import DataError
from gtpipe.perception.dataset import Row
from gtpipe.perception.exporters.common.exporter import Unusable
from gtpipe.perception.model.captures import Key
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import KEYS, Column

UNCLASSED = "Objects left out, since the chosen labels have no class for them"
UNBOXED = "Objects of the mask left out, since the box labeler does not have their class"
UNSEEN = "Objects left out, since nothing of them is in the picture"


class Frame:
    """Reads the capture, and collects what is written of it and what is lost."""

    def __init__(self, row: Row, key: Mapping[str, Any], stem: str, split: str) -> None:
        self.row, self.key, self.stem, self.split = row, key, stem, split
        self.files: dict[str, bytes] = {}
        self.losses: Counter[str] = Counter()
        """How many things met each fate, in words."""
        self.instance_ids: Sequence[int | None] | None = None
        """Of the objects written, in their order."""
        self.size: tuple[int, int] | None = None
        """The picture's height and width, once it is known."""

    def __str__(self) -> str:
        return str(Key(*(self.key[name] for name in KEYS)))

    def __getitem__(self, column: Column | None) -> Any:
        return None if column is None else self.row[column.name]

    def has(self, column: Column | None) -> bool:
        return column is not None and self.row._has(column.name)

    def first(self, columns: Iterable[Column], spares: Iterable[tuple[Column, list[Column]]] = ()) -> Column | None:
        """The first that it has; or else the first of `Columns.spares` that is up to date here."""
        current = [column for column, successors in spares if not any(map(self.has, successors))]
        return next(filter(self.has, [*columns, *current]), None)

    def records(self, columns: Iterable[Column]) -> list[Any]:
        """The objects of all these lists."""
        return [record for column in columns for record in self[column] or ()]

    def by_id(self, columns: Iterable[Column]) -> dict[int | None, Any]:
        return {record["instance_id"]: record for record in self.records(columns)}

    def pixels(self, column: Column) -> Array:
        """Raises unless they lie over the picture."""
        if not self.has(column):
            raise Unusable(f"it has no '{column.name}'")
        values: Array = self[column].numpy()
        self.check_size(f"'{column.name}'", values.shape[:2])
        return values

    def ids(self, column: Column) -> Array:
        return np.ascontiguousarray(self.pixels(column), np.int32)

    def check_size(self, what: str, size: tuple[int, ...]) -> None:
        self.size = self.size or (size[0], size[1])
        if size != self.size:
            raise DataError(
                f"Its picture is {self.size[1]}x{self.size[0]}, but {what} is {size[1]}x{size[0]}. "
                "Add a 'resize' step that makes them equal."
            )
