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

    def next_epoch(self) -> Epoch:
        number = _passes[self._key, None]
        if worker := data_loader_worker():
            # A DataLoader starts new workers for each pass, and their counts start again. Other ranks may have
            # started more or fewer processes, so only this DataLoader's workers agree on the process number.
            own = _hashed(number, (_process_numbers() or [os.getpid()])[-1] - worker.id)
            are_all_ranks = (self._rank, self._world_size) in [(0, 1), (worker.id, worker.num_workers)]
            return Epoch(number, own if are_all_ranks else number, own)
        peeks = _passes[self._key, number]
        return Epoch(number, number, _hashed(number, peeks) if peeks else number)

    def start(self, epoch: Epoch) -> None:
        """Note that a pass begins. With several ranks it is only a peek so far, which one rank may take alone."""
        if self._world_size == 1 or data_loader_worker():
            self.confirm(epoch)
        else:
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

    def order(self, count: int, epoch: int) -> Array:
        """The order in which an epoch takes `count` captures."""
        if not self.shuffle:
            return np.arange(count)
        # The raw stream, which NumPy keeps the same in every release.
        return np.argsort(np.random.PCG64([self.seed, epoch]).random_raw(count), kind="stable")

    def share(self, captures: Array, counts: Array, epoch: Epoch, done: int) -> tuple[Array, Array | None]:
        """Return the captures that this rank computes, in order, to give its share less the first `done` rows.

        `counts` says how many rows each capture becomes. The second result says which rows of the returned captures
        the rank gives, and is None if it gives all.
        """
        order = self.order(len(captures), epoch.shared)
        order = order[counts[order] > 0]
        captures, counts = captures[order], counts[order]
        each = int(counts.sum()) // self.world_size
        if done >= each:
            return captures[:0], None
        if (counts == 1).all():
            return self._in_own_order(captures[self.rank :: self.world_size][done:each], epoch), None
        # Consecutive rows, so that a capture which becomes many is not decoded by every rank.
        start, stop, ends = self.rank * each + done, (self.rank + 1) * each, np.cumsum(counts)
        own = self._in_own_order(np.flatnonzero((ends > start) & (ends - counts < stop)), epoch)
        rows = np.concatenate([np.arange(ends[at] - counts[at], ends[at]) for at in own])
        return captures[own], (start <= rows) & (rows < stop)

    def _in_own_order(self, captures: Array, epoch: Epoch) -> Array:
        return captures if epoch.own == epoch.shared else captures[self.order(len(captures), epoch.own)]
