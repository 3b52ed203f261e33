"""Id maps are made of runs of equal pixels, so work on them is done once a run."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import numpy as np

from gtpipe.perception.model.element_type import Array


class Regions(NamedTuple):
    """Each id that occurs, in ascending order."""

    ids: Array
    counts: Array
    extents: Array
    """Left, top, right and bottom edge."""


def looked_up(ids: Array, values_of: Callable[[Array], Array]) -> Array:
    """Each pixel's value, from a function of the distinct ids."""
    starts, lengths = runs(ids)
    distinct, places = np.unique(ids.reshape(-1)[starts], return_inverse=True)
    return np.repeat(values_of(distinct)[places], lengths).reshape(ids.shape)


def relabelled(ids: Array, table: Mapping[int, int], otherwise: int, dtype: Any = np.int32) -> Array:
    """The background stays 0, unless the table has it."""
    return looked_up(
        ids, lambda distinct: np.array([table.get(id_, otherwise if id_ else 0) for id_ in distinct.tolist()], dtype)
    )


def laid_over(ids: Array, others: Array) -> Array:
    """Two id maps as one. A known id comes before a negative one, and that before the background."""
    return np.where((ids <= 0) & (others != 0), others, ids)


def regions(ids: Array) -> Regions:
    starts, lengths = runs(ids)
    distinct, places = np.unique(ids.reshape(-1)[starts], return_inverse=True)
    top, left = np.divmod(starts, ids.shape[1])
    low, high = np.full((len(distinct), 2), ids.size), np.zeros((len(distinct), 2), np.int64)
    np.minimum.at(low, places, np.stack([left, top], axis=1))
    np.maximum.at(high, places, np.stack([left + lengths, top + 1], axis=1))
    return Regions(distinct, np.bincount(places, lengths).astype(np.int64), np.hstack([low, high]))


def runs(ids: Array) -> tuple[Array, Array]:
    """Where each run starts among the pixels, and its length. None goes past the end of its line."""
    is_start = np.ones(ids.shape, bool)
    is_start[..., 1:] = ids[..., 1:] != ids[..., :-1]
    starts = np.flatnonzero(is_start)
    return starts, np.diff(starts, append=ids.size)
