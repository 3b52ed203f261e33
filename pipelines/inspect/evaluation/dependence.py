"""How far the results of objects depend on each other, so that a frame of 50 objects does not count as 50 trials.

Objects that share a capture, a frame, a stretch of frames or a scene tend to be missed together, and so does one
object in several captures. The correlation of each kind of pair is estimated from the results themselves.
"""

import itertools
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gtpipe.perception.model.element_type import Array
from gtpipe.perception.views.row_groups import groups_of
from gtpipe.perception.views.scenes import Scenes

_STRETCHES = 256, 64, 16, 4
"""Numbers of consecutive frames."""


class Groups(NamedTuple):
    """Nested groupings of the objects, each from the widest to the narrowest. Groups are numbered from 0."""

    in_time: Sequence[Array]
    """Scenes, stretches of frames, frames and captures."""
    tracks: Sequence[Array]
    """One object throughout its scene, and within the stretches."""

    @classmethod
    def of(cls, scenes: Scenes, keys: pa.Table, captures: Array, ids: Array | None) -> "Groups":
        """Group objects that are in these places among the captures with those keys. A negative id is unknown."""
        of_scene = groups_of(*scenes.of(keys))
        frames = groups_of(of_scene, keys["step"].to_numpy())
        firsts = np.full(len(keys), len(keys))
        np.minimum.at(firsts, of_scene, frames)
        stretches = [groups_of(of_scene, (frames - firsts[of_scene]) // length) for length in _STRETCHES]
        levels = [each[captures] for each in _distinct([of_scene, *stretches, frames])]
        if ids is None or not len(ids):
            return cls([*levels, captures], [])
        own = np.where(ids < 0, -1 - np.arange(len(ids)), ids)
        return cls([*levels, captures], _distinct([groups_of(each, own) for each in levels]))

    def take(self, which: Array) -> "Groups":
        return Groups(*([each[which] for each in chain] for chain in self))


def _distinct(levels: Sequence[Array]) -> list[Array]:
    """Nested groupings, without those that equal the one before."""
    return [next(same) for _, same in itertools.groupby(levels, np.max)]


class Dependence:
    """The correlations among some values."""

    def __init__(self, groups: Groups, values: Array) -> None:
        self._groups, residuals = groups, values - values.mean()
        residuals = residuals / (residuals.std() or 1)
        in_time, along_tracks = (_correlations(chain, residuals) for chain in groups)
        # An object in two captures also shares its scene, which is counted already.
        self._correlations = in_time, (along_tracks - in_time[0]).clip(0)

    def inflation(self, weights: Array) -> float:
        """The variance of a weighted sum of the values, as a multiple of what it would be without dependence."""
        alone, shared = float(weights @ weights), 0.0
        for chain, correlations in zip(self._groups, self._correlations, strict=True):
            squares = [float(np.square(np.bincount(level, weights)).sum()) for level in chain]
            shared += float(correlations @ -np.diff([*squares, alone]))
        return max(1 + shared / alone, 1)


def _correlations(chain: Sequence[Array], residuals: Array) -> Array:
    """For each grouping, the correlation of two values that share a group of it, but none of a narrower one."""
    sums = [*(np.bincount(level, residuals)[level] for level in chain), residuals]
    sizes = [*(np.bincount(level)[level] for level in chain), np.ones(len(residuals), int)]
    found = np.zeros(len(chain))
    for at in range(len(chain)):
        partners = sizes[at] - sizes[at + 1]
        if (has := partners > 0).any():
            found[at] = np.mean((residuals * (sums[at] - sums[at + 1]))[has] / partners[has])
    # Closer objects are at least as alike.
    return np.maximum.accumulate(found.clip(0, 1))
