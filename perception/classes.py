"""The class numbers that a trainer gets for a column's labels."""

from collections.abc import Mapping
from typing import Any

from gtpipe.perception.schema import Column


class Classes:
    """A column's labels in the order of their ids, numbered without gaps. Classes of one name are one."""

    def __init__(self, column: Column, first: int) -> None:
        self._column = column
        self.names = list(dict.fromkeys(name for _, name in sorted(column.labels.items())))
        self.numbers = {name: number for number, name in enumerate(self.names, first)}

    def number_of(self, record: Mapping[str, Any], column: Column) -> int | None:
        """`record` is an object of `column`."""
        return self.numbers.get(column.labels.get(record["label_id"], record["label"]))

    def to_json(self) -> list[dict[str, Any]]:
        return [
            {"id": self.numbers[name], "name": name, "column": self._column.name, "label_id": label_id}
            for label_id, name in sorted(self._column.labels.items())
        ]
