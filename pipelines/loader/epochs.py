"""Fresh draws where the user gives no epoch. They come from counting, so a program draws the same in every run."""

import os
import weakref
from collections import Counter

import xxhash

from gtpipe.perception.dataset import Dataset

_passes = Counter[str]()


class PassCounter:
    """The passes that this process has made with loaders of the same data and settings.

    Each kind of loader has a count of its own, so one that only some ranks run does not put the ranks out of step.
    """

    def __init__(self, data: Dataset, *settings: object) -> None:
        identity = data._source.provenance, len(data._source), data._rows, settings
        self._key = xxhash.xxh3_128_hexdigest(ascii(identity).encode())

    @property
    def next_epoch(self) -> int:
        return _passes[self._key]

    def mark_used(self, epoch: int) -> None:
        _passes[self._key] = max(self.next_epoch, epoch + 1)

    def take(self) -> int:
        """The next epoch, which is then used."""
        self.mark_used(epoch := self.next_epoch)
        return epoch


class FetchCounter:
    """An epoch of its own for each item that a map-style dataset gives, since it cannot see where a pass starts.

    A DataLoader's workers get a copy of it, by forking or pickling, and are often replaced for each pass. Copies
    are numbered as they are made, so that no two draw alike. A count in shared memory would depend on timing.
    """

    def __init__(self, number: int) -> None:
        self._start((number,))

    def next_epoch(self) -> int:
        self._fetches += 1
        return xxhash.xxh3_64_intdigest(repr((self._lineage, self._fetches)).encode())

    def _start(self, lineage: tuple[int, ...]) -> None:
        self._lineage, self._copies, self._fetches = lineage, 0, 0
        _fetch_counters.add(self)

    def __getstate__(self) -> tuple[int, ...]:
        self._copies += 1
        return *self._lineage, self._copies

    def __setstate__(self, lineage: tuple[int, ...]) -> None:
        self._start(lineage)


_fetch_counters = weakref.WeakSet[FetchCounter]()


def _count_fork() -> None:
    for counter in list(_fetch_counters):
        counter._copies += 1


def _start_forked_copies() -> None:
    for counter in list(_fetch_counters):
        counter._start((*counter._lineage, counter._copies))


if hasattr(os, "register_at_fork"):  # Windows does not fork
    os.register_at_fork(before=_count_fork, after_in_child=_start_forked_copies)
