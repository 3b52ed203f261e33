"""Changing the label ids that a column holds, as a merge does where two sources number their classes differently."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gtpipe._jit import kernel
from gtpipe.errors import DataError
from gtpipe.perception.model.element_type import Array

_WORD = 8


class Renumbering:
    """New ids for some of a column's labels. An unnamed id that would become one of these labels is refused.

    Args:
        place: the column and its source, for errors.
        named: the column's own labels.
        moved: the new id of each id that changes.
    """

    def __init__(self, place: str, named: Mapping[int, str], moved: Mapping[int, int]) -> None:
        self._place, self._moved = place, moved
        self._refused = set(moved.values()) - named.keys()
        self._tables: dict[np.dtype[Any], Array] = {}

    def of_values(self, ids: list[Any]) -> list[Any]:
        """Renumber a list of ids and nulls."""
        if clashes := self._refused.intersection(ids):
            raise self._clash(min(clashes))
        return [self._moved.get(id_, id_) for id_ in ids]

    def copy_of(self, ids: Array) -> Array:
        """Renumber a copy of an array of integers."""
        copy = np.array(ids, order="C")
        self.apply(copy)
        return copy

    def apply(self, ids: Array) -> None:
        """Renumber a C-contiguous array of integers in place."""
        table, data = self.table(ids.dtype), ids.reshape(-1).view(np.uint8)
        whole = len(data) - len(data) % _WORD
        refused = _renumber(data[:whole].view(np.uint64), 8 * ids.itemsize, table)
        if whole < len(data):
            word = np.resize(data[whole:], _WORD)
            refused = min(refused, _renumber(word.view(np.uint64), 8 * ids.itemsize, table))
            data[whole:] = word[: len(data) - whole]
        if refused < len(table):
            raise self._clash(table[refused, 0].astype(ids.dtype))

    def table(self, dtype: np.dtype[Any]) -> Array:
        """Return sorted pairs of an old and a new id, as the unsigned bits of `dtype`. A refused id maps to itself."""
        if dtype not in self._tables:
            limits, mask = np.iinfo(dtype), 256**dtype.itemsize - 1
            ids = {**{id_: id_ for id_ in self._refused}, **self._moved}
            pairs = [(old & mask, new & mask) for old, new in ids.items() if limits.min <= old <= limits.max]
            self._tables[dtype] = np.array(sorted(pairs), np.uint64).reshape(-1, 2)
        return self._tables[dtype]

    def _clash(self, id_: int) -> DataError:
        return DataError(
            f"The column {self._place} holds the id {id_}, which has no name, and the merge gives that id "
            "to one of its labels. Name every id, or give this source first."
        )


@kernel("int64(uint64[::1], int64, uint64[:, ::1])")
def _renumber(words: Array, bits: int, table: Array) -> int:
    """Renumber the ids of `bits` bits in each word. Returns the first refused row of `table`, or else its length."""
    mask, refused = ~np.uint64(0) >> np.uint64(64 - bits), len(table)
    old, new = np.uint64(0), np.uint64(0)
    for at in range(len(words)):
        # Masks are made of runs, so the search happens only at edges.
        if words[at] != old or at == 0:
            old, new = words[at], np.uint64(0)
            for shift in range(0, 64, bits):
                id_, low, high = old >> np.uint64(shift) & mask, 0, len(table)
                while low < high:
                    middle = (low + high) >> 1
                    if table[middle, 0] < id_:
                        low = middle + 1
                    else:
                        high = middle
                if low < len(table) and table[low, 0] == id_:
                    if table[low, 1] == id_:
                        refused = min(refused, low)
                    id_ = table[low, 1]
                new |= id_ << np.uint64(shift)
        words[at] = new
    return refused
