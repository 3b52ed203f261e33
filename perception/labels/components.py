"""The connected regions of a class mask."""

import numpy as np

from gtpipe._jit import kernel
from gtpipe.perception.labels.id_maps import runs
from gtpipe.perception.model.element_type import Array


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
    above = 0
    for run in range(len(starts)):
        line = starts[run] // width * width
        left, right = max(starts[run] - 1, line) - width, min(ends[run] + 1, line + width) - width
        while ends[above] <= left:
            above += 1
        other = above
        while starts[other] < right:
            if values[other] == values[run]:
                one, two = run, other
                while roots[one] != one:
                    roots[one] = roots[roots[one]]
                    one = roots[one]
                while roots[two] != two:
                    roots[two] = roots[roots[two]]
                    two = roots[two]
                roots[max(one, two)] = min(one, two)
            other += 1
    for run in range(len(starts)):
        roots[run] = roots[roots[run]]
