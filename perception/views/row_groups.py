"""Working on groups of rows. A group is a number that its rows share, and each array has a value for each row."""

import functools

import numpy as np

from gtpipe.perception.model.element_type import Array

UNKNOWN = -1


def groups_of(*keys: Array) -> Array:
    """For each row, the rank of its keys among the distinct ones."""
    order = np.lexsort(keys[::-1])
    is_new = np.any([key[order][1:] != key[order][:-1] for key in keys], axis=0)
    groups = np.zeros(len(order), np.int64)
    groups[order[1:]] = np.cumsum(is_new)
    return groups


def one_row_each(groups: Array, is_wanted: Array) -> Array:
    """The first wanted row of each group."""
    rows = np.flatnonzero(is_wanted)
    return np.asarray(rows[np.unique(groups[rows], return_index=True)[1]])


def extremes(groups: Array, values: Array, counts: Array) -> tuple[Array, Array]:
    """For each row, the lowest and the highest value among the rows of its group that count."""
    lowest, highest = np.full(len(groups), np.iinfo(np.int64).max), np.full(len(groups), UNKNOWN)
    values = values.astype(np.int64, copy=False)  # `at` is ten times as slow if it has to convert them
    np.minimum.at(lowest, groups[counts], values[counts])
    np.maximum.at(highest, groups[counts], values[counts])
    return lowest[groups], highest[groups]


def first_known(*choices: Array) -> Array:
    """For each row, the first of the choices that is not `UNKNOWN`."""
    return functools.reduce(lambda known, other: np.where(known == UNKNOWN, other, known), choices)
