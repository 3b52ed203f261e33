"""Which epoch a pass is, and which rows each rank gets in it.

Where the user gives no epoch it comes from counting, so a program draws the same every time.
"""

import multiprocessing
import os
import re
import sys
from collections import Counter
from typing import Any, NamedTuple

import numpy as np
import xxhash

from gtpipe._arguments import checked_integer
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.loader.visits import Visits, counted_up

_passes = Counter[tuple[int, int | None]]()
"""For each kind of loader: its passes under None, and under an epoch's number the peeks at that epoch."""


class Epoch(NamedTuple):
    """What a pass draws from. For an epoch that the user gave, all three are that number."""

    number: int
    shared: int
    """Decides which rows each rank gets, so it is the same on every rank."""
    own: int
    """Decides a rank's order and augmentation. It also counts what other ranks cannot know of, such as a peek."""

    @classmethod
    def pinned(cls, number: int) -> "Epoch":
        number = checked_integer("epoch", number, 0)
        return cls(number, number, number)


class PassCounter:
    """Counts the passes that this process makes with loaders of the same `identity`: their data and settings.

    Each kind of loader has a count of its own, so one that only some ranks run does not put the ranks out of step.
    """

    def __init__(self, identity: object, rank: int = 0, world_size: int = 1) -> None:
        self._key, self._rank, self._world_size = _hashed(identity, rank, world_size), rank, world_size
        self._process = os.getpid()
        self.followed: int | None = None
        """The epoch that a trainer says it is in, if one does."""

    @property
    def was_made_here(self) -> bool:
        """False for the copy that another process has, such as a DataLoader's worker."""
        return self._process == os.getpid()

    def follow(self, number: int) -> None:
        """Take a trainer's epoch in place of the count. Further passes in that epoch draw afresh, as after a peek."""
        self.followed = number

    def resume(self, number: int) -> None:
        """Count on from this epoch, as if no pass of it had begun."""
        _passes[self._key, None], _passes[self._key, number], self.followed = number, 0, None

    def next_epoch(self) -> Epoch:
        number = _passes[self._key, None] if self.followed is None else self.followed
        if worker := data_loader_worker():
            # A DataLoader starts new workers for each pass, and their counts start again. Other ranks may have
            # started more or fewer processes, so only this DataLoader's workers agree on the process number.
            own = _hashed(number, (_process_numbers() or [os.getpid()])[-1] - worker.id)
            are_all_ranks = self.was_made_here and (self._rank, self._world_size) == (worker.id, worker.num_workers)
            return Epoch(number, own if are_all_ranks or self._world_size == 1 else number, own)
        peeks = _passes[self._key, number]
        own = _hashed(number, peeks) if peeks else number
        return Epoch(number, own if self._world_size == 1 else number, own)

    def start(self, epoch: Epoch) -> None:
        """Note that a pass begins. With several ranks it is only a peek so far, which one rank may take alone."""
        if self._world_size == 1 or data_loader_worker():
            self.confirm(epoch)
        _passes[self._key, epoch.number] += 1

    def confirm(self, epoch: Epoch) -> None:
        """Count the pass."""
        _passes[self._key, None] = max(_passes[self._key, None], epoch.number + 1)


def data_loader_worker() -> Any:
    """What PyTorch says of this process if it is a DataLoader's worker, or else None."""
    module = sys.modules.get("torch.utils.data")
    return module and module.get_worker_info()


def _process_numbers() -> list[int]:
    """The places of this process and its ancestors among their parents' children. `multiprocessing` names it so."""
    return list(map(int, re.findall(r"\d+", multiprocessing.current_process().name)))


def _hashed(*values: object) -> int:
    return xxhash.xxh3_64_intdigest(ascii(values).encode())


class FetchCounter:
    """Gives each fetch from a map-style dataset an epoch of its own, since it cannot see where a pass starts.

    A DataLoader's workers get a copy of it, and are often replaced for each pass. They draw differently because
    each process has another number. A count in shared memory would depend on timing.
    """

    def __init__(self, passes: PassCounter) -> None:
        epoch = passes.next_epoch()
        passes.confirm(epoch)
        self._start, self._fetches = epoch.own, 0

    def next_epoch(self) -> int:
        self._fetches += 1
        return _hashed((self._start, *_process_numbers()), self._fetches)

    def __getstate__(self) -> dict[str, int]:
        # A pickled copy may go to a process that has no number, such as one of Ray's.
        return {"_start": self.next_epoch(), "_fetches": 0}


class Sampling(NamedTuple):
    """The arguments of `batches` that decide who gets which row, and when."""

    shuffle: bool
    seed: int
    rank: int
    world_size: int
    batch_size: int
    drop_last: bool
    start: int
    worker: int = 0
    workers: int = 1
    """How many of a DataLoader's workers take turns at the rank's batches."""

    def order(self, count: int, epoch: int) -> Array:
        """The order in which an epoch takes `count` captures."""
        if not self.shuffle:
            return np.arange(count)
        # The raw stream, which NumPy keeps the same in every release.
        return np.argsort(np.random.PCG64([self.seed, epoch]).random_raw(count), kind="stable")

    def each_once(self, numbers: Array, counts: Array, epoch: int) -> Visits:
        """The epoch that makes each of these visits, apart from those whose count of rows is 0."""
        visits = Visits(numbers, counts, counts, np.zeros(len(numbers), np.int8))
        order = self.order(len(numbers), epoch)
        return visits.take(order[counts[order] > 0])

    def share(self, visits: Visits, epoch: Epoch, done: int) -> tuple[Array, Array | None]:
        """Return the visits that this rank computes, in order, to give its share less the first `done` rows.

        The second result says which rows of the returned visits the rank gives, and is None if it gives all.
        """
        numbers, counts, given, sources = visits
        each = int(given.sum()) // self.world_size
        if done >= each:
            return numbers[:0], None
        if (counts == 1).all():
            # One source is dealt after the other, or of two that alternate each of two ranks would get only one.
            dealt = np.argsort(sources[: each * self.world_size], kind="stable")[self.rank :: self.world_size]
            left = self._in_own_order(numbers[np.sort(dealt, kind="stable")[done:]], epoch)
            return left[self._has_turn(np.arange(len(left)))] if self.workers > 1 else left, None
        # Consecutive rows, so that a capture which becomes many is not decoded by every rank.
        start, stop, ends = self.rank * each + done, (self.rank + 1) * each, np.cumsum(given)
        own = self._in_own_order(np.flatnonzero((ends > start) & (ends - given < stop)), epoch)
        owners = np.repeat(own, counts[own])
        rows = (ends - given)[owners] + counted_up(counts[own])
        is_given = (start <= rows) & (rows < np.minimum(ends[owners], stop))
        if self.workers == 1:
            return numbers[own], is_given
        is_given &= self._has_turn(np.cumsum(is_given) - 1)
        needed = owners[is_given]
        return numbers[own[np.isin(own, needed)]], is_given[np.isin(owners, needed)]

    def _has_turn(self, places: Array) -> Array:
        """Whether the rows at these places of the rank's pass are in this worker's batches."""
        return np.asarray(places // self.batch_size % self.workers == self.worker)

    def _in_own_order(self, captures: Array, epoch: Epoch) -> Array:
        return captures if epoch.own == epoch.shared else captures[self.order(len(captures), epoch.own)]
