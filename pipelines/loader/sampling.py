"""The order of an epoch's rows, and each rank's share of them."""

from typing import NamedTuple

import numpy as np

from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.loader.epochs import Epoch


class Share(NamedTuple):
    """The captures that one rank computes in a pass, in order."""

    captures: Array
    wanted: Array | None = None
    """For each row that the steps make of them, whether the rank gives it. None if it gives all."""


class Sampling(NamedTuple):
    """The arguments of `batches` that decide who gets which row, and when."""

    shuffle: bool
    seed: int
    rank: int
    world_size: int

    def order(self, count: int, epoch: int) -> Array:
        """The order in which an epoch takes `count` captures."""
        if not self.shuffle:
            return np.arange(count)
        # The raw stream, which NumPy keeps the same in every release.
        return np.argsort(np.random.PCG64([self.seed, epoch]).random_raw(count), kind="stable")

    def share(self, captures: Array, counts: Array, epoch: Epoch, done: int) -> Share:
        """This rank's share, less its first `done` rows. `counts` says how many rows each capture becomes."""
        order = self.order(len(captures), epoch.shared)
        order = order[counts[order] > 0]
        captures, counts = captures[order], counts[order]
        each = int(counts.sum()) // self.world_size
        if done >= each:
            return Share(captures[:0])
        if (counts == 1).all():
            return Share(self._in_own_order(captures[self.rank :: self.world_size][done:each], epoch))
        # Consecutive rows, so that a capture which becomes many is not decoded by every rank.
        start, stop, ends = self.rank * each + done, (self.rank + 1) * each, np.cumsum(counts)
        own = self._in_own_order(np.flatnonzero((ends > start) & (ends - counts < stop)), epoch)
        rows = np.concatenate([np.arange(ends[at] - counts[at], ends[at]) for at in own])
        return Share(captures[own], (start <= rows) & (rows < stop))

    def _in_own_order(self, captures: Array, epoch: Epoch) -> Array:
        return captures if epoch.own == epoch.shared else captures[self.order(len(captures), epoch.own)]
