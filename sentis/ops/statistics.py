"""Ops that summarise an id map."""

import numpy as np

from gtpipe.sentis.enums import DataType
from gtpipe.sentis.ops.declaration import Ints, Result, op, require
from gtpipe.sentis.storage import HostArray


def _id_stats_numpy(x: HostArray, ids: HostArray) -> HostArray:
    stats = np.zeros((len(ids), 5), np.int32)
    for row, wanted in zip(stats, ids, strict=True):
        ys, xs = np.nonzero(x == wanted)
        if len(xs):
            row[:] = len(xs), xs.min(), ys.min(), np.ptp(xs) + 1, np.ptp(ys) + 1
    return stats


@op(None, _id_stats_numpy, extension=True)
def id_stats(x: Ints, ids: Ints) -> Result:
    """For each of `ids`, its pixel count and tight box in x: count, x, y, width, height; zeros if absent."""
    require(x.rank == 2, "x", "be an id map of rank 2", x)
    require(ids.rank == 1, "ids", "have rank 1", ids)
    return Result(DataType.INT, [ids.shape[0], 5])
