"""Finding the captures that belong together: the views of a frame, and the frames of a clip."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.model.element_type import Array
from gtpipe.perception.views.row_groups import UNKNOWN, groups_of


class Frames(NamedTuple):
    """The frames that have all the views, track by track in the order of time. Each array has a value for each frame.

    A track is what one clip may be taken from: one sequence, as one camera or one set of views shows it.
    """

    rows: Array
    """(frames, views)."""
    tracks: Array
    steps: Array
    spacings: Array
    """How many steps lie between the frames of its run where none is missing, such as 5 for steps 0, 5 and 10."""

    def hops(self, stride: int) -> Array:
        """How many frames further on the one lies that is `stride` steps later."""
        return np.asarray(stride // np.gcd(self.spacings, stride))

    def start_clips(self, length: int, stride: int) -> Array:
        """Whether a clip can start at each. No frame may be missing from it, not even one that it strides over."""
        spans = (length - 1) * self.hops(stride)
        ends = np.arange(len(spans)) + spans
        last = np.minimum(ends, len(spans) - 1)
        is_on_time = self.steps[last] - self.steps == (length - 1) * stride
        return np.asarray((ends == last) & (self.tracks[last] == self.tracks) & is_on_time)

    def longest_clip(self, stride: int) -> int:
        """The most frames that any clip can have."""
        low, high = 1, len(self.steps)
        while low < high:
            middle = (low + high + 1) // 2
            low, high = (middle, high) if self.start_clips(middle, stride).any() else (low, middle - 1)
        return low


def find_frames(rows: Array, keys: pa.Table, views: Sequence[str] | None) -> Frames:
    """Sort distinct rows into frames. Without `views`, each camera has tracks of its own.

    `keys` has their keys, and any other columns that must be the same throughout a track, such as the split.
    """
    apart = [name for name in keys.column_names if name != "step" and (name != "sensor" or views is None)]
    tracks, steps = groups_of(*(_codes(keys[name]) for name in apart)), keys["step"].to_numpy()
    frames = groups_of(tracks, steps)
    places = np.unique(frames, return_index=True)[1]
    tracks, steps, runs = tracks[places], steps[places], _codes(keys["run"])[places]

    spacings, goes_on = np.zeros(runs.max(initial=0) + 1, np.int64), np.flatnonzero(tracks[1:] == tracks[:-1])
    np.gcd.at(spacings, runs[goes_on], np.diff(steps)[goes_on])

    table = np.full((len(places), len(views or [None])), UNKNOWN)
    slots = _places_in(keys["sensor"], pa.array(views, pa.string())) if views else np.zeros(len(rows), np.int64)
    is_view = slots != UNKNOWN
    table[frames[is_view], slots[is_view]] = rows[is_view]
    is_whole = (table != UNKNOWN).all(axis=1)
    return Frames(*(each[is_whole] for each in (table, tracks, steps, spacings[runs])))


def _codes(values: pa.ChunkedArray) -> Array:
    return _places_in(values, values.unique())


def _places_in(values: pa.ChunkedArray, known: pa.Array) -> Array:
    return np.asarray(pc.index_in(values, known).fill_null(UNKNOWN))
