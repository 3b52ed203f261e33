"""Putting masks that overlap into one id map, with no pixel lost.

Pixels that several objects share get an id of their own, which the `hierarchy` lists as a child of each. Whatever
takes a parent's mask to include its children then gives every object whole, and geometric steps move one map.
"""

from collections.abc import Mapping
from typing import Any

import numpy as np

from gtpipe.perception.model.element_type import Array

_FIRST_SHARED_ID = 1_000_000


class Overlay:
    """The masks of one image of this height and width. Each is given by its id, as the edges of `run_lengths`."""

    def __init__(self, size: tuple[int, int], masks: Mapping[int, Array]) -> None:
        self._size = size
        ids, edges = np.array(list(masks), np.int64), np.concatenate([np.empty(0, np.int64), *masks.values()])
        order = np.argsort(edges)
        owners = np.repeat(np.arange(len(ids)), [len(own) for own in masks.values()])[order]
        signs, starts = 1 - 2 * (order % 2), edges[order]
        lengths = np.diff(starts, append=size[0] * size[1])
        # Running sums give, for the stretch after each edge, how many objects cover it and, if one does, which.
        depths, values = np.cumsum(signs), np.cumsum(signs * ids[owners])
        self.hierarchy: list[dict[str, Any]] = []
        """A record for each object that shares pixels."""
        if len(shared := np.flatnonzero((depths > 1) & (lengths > 0))):
            # A sum of random numbers tells sets of objects apart.
            tags = np.random.default_rng(0).integers(2**63, size=len(ids))
            _, firsts, places = np.unique(np.cumsum(signs * tags[owners])[shared], True, True)
            new_ids = np.setdiff1d(_FIRST_SHARED_ID + np.arange(len(firsts) + len(ids)), ids)[: len(firsts)]
            values[shared], samples = new_ids[places], starts[shared[firsts]]
            for id_, own in masks.items():
                if children := new_ids[own.searchsorted(samples, "right") % 2 == 1].tolist():
                    self.hierarchy.append({"instance_id": id_, "children": children})
        self._values = np.append(0, values).astype(np.int32)
        self._lengths = np.append(size[0] * size[1] - lengths.sum(), lengths)

    def ids(self) -> Array:
        """Paint the id map."""
        return np.ascontiguousarray(np.repeat(self._values, self._lengths).reshape(self._size[::-1]).T)
