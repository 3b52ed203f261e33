"""The order of an epoch's rows, and each rank's share of them."""

from typing import NamedTuple

import numpy as np

from gtpipe.perception.model.element_type import Array


class Share(NamedTuple):
    """Captures, and which of the rows that the steps make of them are wanted."""

    captures: Array
    skipped: int
    """The rows of the first capture that are not."""
    length: int


class Sampling(NamedTuple):
    shuffle: bool
    seed: int
    rank: int
    world_size: int

    def order(self, count: int, epoch: int) -> Array:
        """The places of that many captures, as the epoch takes them. It is the same on every rank."""
        if not self.shuffle:
            return np.arange(count)
        # The raw stream, which NumPy keeps the same in every release.
        return np.argsort(np.random.PCG64([self.seed, epoch]).random_raw(count), kind="stable")

    def share(self, captures: Array, counts: Array, done: int) -> Share:
        """This rank's, less its first `done` rows. `counts` says how many rows each capture becomes."""
        captures, counts = captures[counts > 0], counts[counts > 0]
        total = int(counts.sum())
        each = total // self.world_size
        if done >= each:
            return Share(captures[:0], 0, 0)
        if total == len(captures):
            return Share(captures[self.rank :: self.world_size][done:each], 0, each - done)
        # Consecutive rows, so that a capture which becomes many is not decoded by every rank.
        start, stop, ends = self.rank * each + done, (self.rank + 1) * each, np.cumsum(counts)
        first, last = np.searchsorted(ends, [start, stop - 1], "right")
        return Share(captures[first : last + 1], start - int(ends[first] - counts[first]), stop - start)
