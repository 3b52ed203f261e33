"""A list of integers that takes next to no memory where they follow a pattern, as a run's frame numbers do."""

import functools
import itertools
import zlib
from array import array
from collections.abc import Iterable, Iterator

import numpy as np

_BLOCK = 4096


class PackedInts:
    """A list of integers that holds each full block as its compressed differences. Several threads may read it."""

    def __init__(self, values: Iterable[int] = ()) -> None:
        self._firsts, self._last = array("q"), array("q")
        self._blocks: list[bytes] = []
        self.extend(values)

    def append(self, value: int) -> None:
        self._last.append(value)
        if len(self._last) == _BLOCK:
            block = zlib.compress(np.diff(self._last, prepend=self._last[0]).tobytes())
            self._firsts.append(self._last[0])
            self._blocks.append(self._blocks[-1] if self._blocks[-1:] == [block] else block)
            self._last = array("q")

    def extend(self, values: Iterable[int]) -> None:
        for value in values:
            self.append(value)

    def __len__(self) -> int:
        return _BLOCK * len(self._blocks) + len(self._last)

    def __getitem__(self, index: int) -> int:
        """Return an item. A negative index is not supported."""
        number = index // _BLOCK
        if number >= len(self._blocks):
            return self._last[index - _BLOCK * len(self._blocks)]
        return _unpacked(self._blocks[number], self._firsts[number])[index % _BLOCK]

    def __iter__(self) -> Iterator[int]:
        return itertools.chain(itertools.chain.from_iterable(map(_unpacked, self._blocks, self._firsts)), self._last)


@functools.lru_cache(256)
def _unpacked(block: bytes, first: int) -> "array[int]":
    return array("q", (np.frombuffer(zlib.decompress(block), np.int64).cumsum() + first).tobytes())
