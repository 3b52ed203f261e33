"""Numbers for the sequences, scenes or captures of an export, in a form small enough to send to every worker."""

import bisect
import itertools
from collections import Counter
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from gtpipe.perception.model.packed_ints import PackedInts
from gtpipe.perception.model.schema import KEYS
from gtpipe.perception.views.splits import splits_of


def image_id(row: int, part: int | None = None) -> int:
    """COCO's id for a row of the source, or for the part of it that a step such as `crop_objects` gave that key."""
    return row + 1 + (0 if part is None else part % 2**31 << 32)


class Numbering:
    """Numbers the distinct values of `run`, `sequence` and perhaps `step` and `sensor`, in their order."""

    def __init__(self, keys: Iterable[pa.Table], names: Sequence[str]) -> None:
        self._columns = [PackedInts() for _ in names]
        strings: dict[str, int] = {}
        rows = (row for table in keys for row in zip(*table.select(names).to_pydict().values(), strict=True))
        self.runs: list[str] = []
        for (run, _), group in itertools.groupby(rows, lambda row: row[:2]):
            if not self.runs or self.runs[-1] != run:
                self.runs.append(run)
            for key in sorted(set(group)):
                for column, value in zip(self._columns, key, strict=True):
                    column.append(strings.setdefault(value, len(strings)) if isinstance(value, str) else value)
        self._strings, self._is_string = list(strings), [name in ("run", "sensor") for name in names]

    def get(self, key: tuple[Any, ...]) -> int | None:
        """The number of these values, or None if no row has them."""
        count = len(self._columns[0])
        number = bisect.bisect_left(range(count), key, key=self._key)
        return number if number < count and self._key(number) == key else None

    def _key(self, number: int) -> tuple[Any, ...]:
        values = zip(self._columns, self._is_string, strict=True)
        return tuple(self._strings[column[number]] if is_string else column[number] for column, is_string in values)


class FrameNumbers:
    """Numbers the rows of each camera in each sequence and split, from 1. `keys` streams all rows, in order."""

    def __init__(self, keys: Callable[[], Iterable[pa.Table]]) -> None:
        self._rows, self._numbers = Numbering(keys(), KEYS), PackedInts()
        rows = (row for table in keys() for row in zip(table.to_pylist(), splits_of(table).to_pylist(), strict=True))
        for _, sequence in itertools.groupby(rows, lambda row: (row[0]["run"], row[0]["sequence"])):
            counts = Counter[tuple[str, str]]()
            for key, split in sequence:
                counts[key["sensor"], split] += 1
                self._numbers.append(counts[key["sensor"], split])

    def of(self, key: Mapping[str, Any]) -> int:
        row = self._rows.get(tuple(key[name] for name in KEYS))
        assert row is not None
        return self._numbers[row]
