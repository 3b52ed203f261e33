"""One capture on its way into a format."""

import re
from collections import Counter
from collections.abc import Iterable
from typing import Any

import numpy as np
import xxhash

from gtpipe.errors import DataError
from gtpipe.perception.dataset import Row
from gtpipe.perception.element_type import Array
from gtpipe.perception.formats.exporter import Unusable, name_part
from gtpipe.perception.schema import KEYS, Column

# Lists of names are split at spaces, and some trainers cannot open a path that is not ASCII.
_PLAIN = re.compile(r"[A-Za-z0-9_-]{0,40}")


class Frame:
    """Reads the capture, and collects what is written of it and what is lost."""

    def __init__(self, row: Row, keys: Iterable[str], split: str) -> None:
        self.row, self.split = row, name_part(split)
        self.key = {name: row[name] for name in keys}
        run, sequence, step, sensor = (self.key[name] for name in KEYS)
        further = (str(value) for name, value in self.key.items() if name not in KEYS)
        self.stem = "-".join(filter(None, [_plain(run), f"{sequence:06}", f"{step:03}", _plain(sensor), *further]))
        self.files: dict[str, bytes] = {}
        self.losses: Counter[str] = Counter()
        """How many things met each fate, in words."""
        self.instance_ids: list[int] | None = None
        """Of the objects written, in their order."""
        self.size: tuple[int, int] | None = None
        """The picture's height and width, once it is known."""

    def __getitem__(self, column: Column | None) -> Any:
        return None if column is None else self.row[column.name]

    def has(self, column: Column | None) -> bool:
        return column is not None and self.row._has(column.name)

    def first(self, columns: Iterable[Column]) -> Column | None:
        return next(filter(self.has, columns), None)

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


def _plain(text: str) -> str:
    """Different texts give different results."""
    if _PLAIN.fullmatch(text):
        return text
    readable = re.sub(r"[^A-Za-z0-9]+", "_", text)[:32]
    return f"{readable}_{xxhash.xxh3_64_hexdigest(text.encode(errors='surrogatepass'))[:8]}"
