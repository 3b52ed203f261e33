"""Measuring, relabelling and splitting id maps. The work is done once for each run of equal pixels."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtpipe._jit import kernel
from gtpipe.perception.model.element_type import Array


class Regions(NamedTuple):
    """The pixel count and the extent of each id in a map, in ascending order of ids."""

    ids: Array
    counts: Array
    extents: Array
    """Left, top, right and bottom edge."""

    def of(self, ids: Array, descendants: Mapping[int, Sequence[int]] | None = None) -> tuple[Array, Array]:
        """The pixel counts and boxes (x, y, width, height) of these objects, with zeros for one that has no pixel.

        A parent takes in the pixels of its `descendants`. The background and the negative ids are no objects.
        """
        places = np.minimum(np.searchsorted(self.ids, ids), len(self.ids) - 1)
        is_painted = (self.ids[places] == ids) & (ids > 0)
        counts, extents = self.counts[places] * is_painted, self.extents[places] * is_painted[:, None]
        if descendants:
            for place in np.flatnonzero(np.isin(ids, list(descendants))):
                is_own = np.isin(self.ids, [ids[place], *descendants[ids[place]]]) & (self.ids > 0)
                if len(parts := self.extents[is_own]):
                    counts[place] = self.counts[is_own].sum()
                    extents[place] = *parts[:, :2].min(axis=0), *parts[:, 2:].max(axis=0)
        extents[:, 2:] -= extents[:, :2]
        return counts, extents


def looked_up(ids: Array, values_of: Callable[[Array], Array]) -> Array:
    """Map each pixel to a value. `values_of` is given the distinct ids, and returns a value for each."""
    starts, lengths = runs(ids)
    distinct, places = np.unique(ids.reshape(-1)[starts], return_inverse=True)
    return np.repeat(values_of(distinct)[places], lengths).reshape(ids.shape)


def relabelled(ids: Array, table: Mapping[int, int], otherwise: int, dtype: Any = np.int32) -> Array:
    """Replace each id by its entry in the table, or by `otherwise`. The background stays 0 unless it is listed."""
    return looked_up(
        ids, lambda distinct: np.array([table.get(id_, otherwise if id_ else 0) for id_ in distinct.tolist()], dtype)
    )


def laid_over(ids: Array, others: Array) -> Array:
    """Two id maps as one. A known id comes before a negative one, and that before the background."""
    return np.where((ids <= 0) & (others != 0), others, ids)


def regions(ids: Array) -> Regions:
    """Measure every id of a map in one pass."""
    starts, lengths = runs(ids)
    values = ids.reshape(-1)[starts]
    order = np.argsort(values, kind="stable")
    firsts, _ = runs(values[order])
    (top, left), lengths = np.divmod(starts[order], ids.shape[1]), lengths[order]
    low = [np.minimum.reduceat(edges, firsts) for edges in (left, top)]
    high = [np.maximum.reduceat(edges, firsts) for edges in (left + lengths, top + 1)]
    return Regions(values[order[firsts]], np.add.reduceat(lengths, firsts), np.array([*low, *high]).T)


def runs(ids: Array) -> tuple[Array, Array]:
    """Where each run starts among the pixels, and its length. None goes past the end of its line."""
    is_start = np.ones(ids.shape, bool)
    is_start[..., 1:] = ids[..., 1:] != ids[..., :-1]
    starts = np.flatnonzero(is_start)
    return starts, np.concatenate([starts[1:], [ids.size]]) - starts


def components(classes: Array) -> tuple[Array, list[int]]:
    """An id map of the regions, counted from 1, and the class of each. Pixels that touch at a corner are connected.

    The background and the negative ids have no regions.
    """
    starts, lengths = runs(classes)
    values, roots = classes.reshape(-1)[starts], np.arange(len(starts))
    _connect(starts, starts + lengths, values, classes.shape[1], roots)
    is_first = (roots == np.arange(len(roots))) & (values > 0)
    numbers = np.where(is_first, np.cumsum(is_first), 0).astype(np.int32)
    return np.repeat(numbers[roots], lengths).reshape(classes.shape), values[is_first].tolist()


@kernel("void(int64[::1], int64[::1], int32[::1], int64, int64[::1])")
def _connect(starts: Array, ends: Array, values: Array, width: int, roots: Array) -> None:
    """Union-find over the runs of each line and of the one above. A run's root is its region's first run."""

    def root_of(run: int) -> int:
        while roots[run] != run:
            roots[run] = roots[roots[run]]
            run = roots[run]
        return run

    above = 0
    for run in range(len(starts)):
        line = starts[run] // width * width
        left, right = max(starts[run] - 1, line) - width, min(ends[run] + 1, line + width) - width
        while ends[above] <= left:
            above += 1
        other = above
        while starts[other] < right:
            if values[other] == values[run]:
                one, two = root_of(run), root_of(other)
                roots[max(one, two)] = min(one, two)
            other += 1
    for run in range(len(starts)):
        roots[run] = roots[roots[run]]
