"""Finding the row that shows the same camera some steps later or earlier."""

import weakref
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Source, all_records
from gtpipe.perception.model.element_type import Array

NO_ROW = -1
_STEP = "step"

_timelines = weakref.WeakKeyDictionary[Source, "Timeline"]()


class Timeline:
    """An index of a source's keys. Making it reads them all, and no other column."""

    def __init__(self, source: Source) -> None:
        self.key_names = [column.name for column in source.schema.of_kind(*kinds.KEYS)]
        keys = all_records(source, self.key_names)
        strings = (name for name in self.key_names if pa.types.is_string(keys[name].type))
        self._strings = {name: keys[name].unique() for name in strings}
        self.sensors: list[str] = self._strings["sensor"].to_pylist()
        numbers = self._numbers(keys, 0)
        self._rows = np.lexsort([numbers[name] for name in reversed(self.key_names)])
        self._sorted = numbers[self._rows]

    def find(self, keys: pa.Table | Mapping[str, pa.Array], steps: int = 0) -> Array:
        """The row that has each of these keys but is `steps` later, or NO_ROW if there is none."""
        wanted = self._numbers(keys, steps)
        if not len(self._rows):
            return np.full(len(wanted), NO_ROW)
        places = np.minimum(self._sorted.searchsorted(wanted), len(self._rows) - 1)
        return np.where(self._sorted[places] == wanted, self._rows[places], NO_ROW)

    def _numbers(self, keys: pa.Table | Mapping[str, pa.Array], steps: int) -> Array:
        """The keys as records of integers, which NumPy can search. A string that no row has is -1."""
        numbers = np.empty(len(keys[_STEP]), [(name, np.int64) for name in self.key_names])
        for name in self.key_names:
            known = self._strings.get(name)
            numbers[name] = keys[name] if known is None else pc.index_in(keys[name], known).fill_null(-1)
        numbers[_STEP] += steps
        return numbers


def timeline_of(source: Source) -> Timeline:
    """The timeline of a source, which is made once and lasts as long as the source."""
    if source not in _timelines:
        _timelines.setdefault(source, Timeline(source))
    return _timelines[source]
