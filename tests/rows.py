"""Captures as plain values, so that two datasets or two feeds can be compared with ==."""

import numpy as np

import gtpipe


def plain(value):
    if not hasattr(value, "numpy"):
        return value
    array = np.asarray(value.numpy())
    return array.dtype.name, array.shape, array.tobytes()


def rows_of(source):
    return [{name: plain(value) for name, value in capture.items()} for capture in gtpipe.open(source)]


def rows_in(batches):
    return [{name: plain(batch[name][row]) for name in batch} for batch in batches for row in range(batch.size)]


def extents(mask):
    """{id: (x, y, width, height)} of each object of an id map."""
    found = {}
    for instance_id in np.unique(mask[mask > 0]).tolist():
        y, x = np.nonzero(mask == instance_id)
        found[instance_id] = x.min(), y.min(), x.max() + 1 - x.min(), y.max() + 1 - y.min()
    return found


def boxes_by_id(boxes):
    return {box["instance_id"]: (box["x"], box["y"], box["width"], box["height"]) for box in boxes}
