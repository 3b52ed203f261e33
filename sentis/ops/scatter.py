"""Ops that write updates into a copy of a tensor, at places that are data."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from gtpipe.sentis.enums import DataType, ScatterReductionMode
from gtpipe.sentis.graph.expr import INT_MAX, Expr, Index, Type, all_of, clamp, flatten, where
from gtpipe.sentis.ops.declaration import Builder, Ints, Numbers, Result, common_type, op, require, stage
from gtpipe.sentis.shape import wrap_axis
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import SymbolicTensorShape, conflict


@stage
def scatter(x: Numbers, targets: Ints, updates: Numbers, reduction: ScatterReductionMode) -> Result:
    """Write each slice of `updates` to its target slice of a copy of x. A target of -1 drops the update."""
    fits = not x.shape.is_fully_known() or math.prod(x.sizes) <= INT_MAX
    require(fits, "x", f"have at most {INT_MAX} elements", x)
    no_updates = 0 in updates.shape
    return Result(common_type([x, updates]), x.shape, x.__getitem__ if no_updates else None)


def _target(index: Sequence[Expr], sizes: Sequence[int]) -> Expr:
    """Return the row-major position of an index whose entries may count from the end; -1 if it is out of range."""
    wrapped = [where(at < 0, at + size, at) for at, size in zip(index, sizes, strict=True)]
    inside = all_of((at >= 0) & (at < size) for at, size in zip(wrapped, sizes, strict=True))
    held = [clamp(at, 0, max(size - 1, 0)) for at, size in zip(wrapped, sizes, strict=True)]
    return where(inside, flatten(held, sizes).to(Type.INT), -1)


@stage
def _element_targets(x: Numbers, indices: Ints, axis: int) -> Result:
    def element(index: Index) -> Expr:
        return _target((*index[:axis], indices[index].to(Type.INDEX), *index[axis + 1 :]), x.sizes)

    return Result(DataType.INT, indices.shape, element)


@stage
def _slice_targets(x: Numbers, indices: Ints) -> Result:
    def element(index: Index) -> Expr:
        depth = indices.sizes[-1]
        return _target([indices[(*index, axis)].to(Type.INDEX) for axis in range(depth)], x.sizes[:depth])

    return Result(DataType.INT, list(indices.shape)[:-1], element)


def _scatter_nd_numpy(x: HostArray, indices: HostArray, updates: HostArray, reduction: ScatterReductionMode) -> Any:
    out = x.copy()
    for place in np.ndindex(indices.shape[:-1]):
        at, update = tuple(indices[place]), updates[place]
        if all(-size <= entry < size for entry, size in zip(at, x.shape, strict=False)):
            out[at] = [update, out[at] + update, out[at] * update][reduction.value]
    return out


def _scatter_elements_numpy(
    x: HostArray, indices: HostArray, updates: HostArray, axis: int, reduction: ScatterReductionMode
) -> Any:
    full = np.indices(indices.shape)
    full[axis] = indices
    return _scatter_nd_numpy(x, np.moveaxis(full, 0, -1), updates, reduction)


@op("ScatterElements", _scatter_elements_numpy)
def scatter_elements(
    ops: Builder, x: Numbers, indices: Ints, updates: Numbers, axis: int, reduction: ScatterReductionMode
) -> Any:
    """A copy of x with each update written, added or multiplied at its index on an axis.

    Negative indices count from the end. The GPU adds or multiplies duplicates in any order, which can change
    the rounding of Floats.

    Unlike Unity, the last of duplicates in row-major order wins; an update whose index is out of range is dropped;
    `indices` may be shorter than x on the other axes; and the GPU backend runs every mode on the GPU.
    """
    axis = wrap_axis(axis, x.rank)
    pairs = [pair for other, pair in enumerate(zip(indices.shape, x.shape, strict=False)) if other != axis]
    fits = indices.rank == x.rank and not any(conflict(own, dim) and own.value > dim.value for own, dim in pairs)
    require(fits, "indices", f"have the rank of {x!r}, and be no longer on any axis but {axis}", indices)
    fits = updates.shape.is_compatible(indices.shape)
    require(fits, "updates", f"have the shape of 'indices', {indices.shape}", updates)
    return scatter(ops, x, _element_targets(ops, x, indices, axis), updates, reduction)


@op("ScatterND", _scatter_nd_numpy)
def scatter_nd(ops: Builder, x: Numbers, indices: Ints, updates: Numbers, reduction: ScatterReductionMode) -> Any:
    """A copy of x with updates written, added or multiplied at the slices that the last axis of `indices` names.

    Duplicates are treated as in `scatter_elements`.

    Unlike Unity, negative indices count from the end; empty indices give a copy; the last of duplicates wins, and
    Add and Mul take in all; and an update whose index is out of range is dropped.
    """
    require(indices.rank >= 1, "indices", "have an axis", indices)
    *leading, depth = indices.shape
    if depth.is_value:
        require(1 <= depth.value <= x.rank, "indices", f"have 1 to {x.rank} entries on its last axis", indices)
        wanted = SymbolicTensorShape([*leading, *list(x.shape)[depth.value :]])
        require(updates.shape.is_compatible(wanted), "updates", f"have the shape {wanted}", updates)
    return scatter(ops, x, _slice_targets(ops, x, indices), updates, reduction)
