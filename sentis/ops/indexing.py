"""Ops that take their indices from a tensor."""

from typing import Any

import numpy as np

from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.expr import INT_MAX, Expr, Index, Type, clamp, parameter, to_index, where
from gtpipe.sentis.ops.creation import require_int32
from gtpipe.sentis.ops.declaration import Ints, Numbers, Result, op, require
from gtpipe.sentis.ops.movement import replaced
from gtpipe.sentis.shape import wrap_axis
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import conflict


def _from_the_end(index: Expr, size: int) -> Expr:
    at = index.to(Type.INDEX)
    return where(at < 0, at + size, at)


def position(index: Expr, size: int) -> Expr:
    """Turn an index value into a place on an axis. A negative one counts from the end, and then it is clamped."""
    if size <= INT_MAX:  # in 32 bits, which vectorises better
        return to_index(where(index < 0, index + parameter(size, Type.INT), index), 0, size - 1)
    return clamp(_from_the_end(index, size), 0, size - 1)


def position_numpy(indices: HostArray, size: Any) -> Any:
    """Do what `position` does, in NumPy."""
    return np.clip(np.where(indices < 0, indices.astype(np.int64) + size, indices), 0, size - 1)


def _gather_numpy(x: HostArray, indices: HostArray, axis: int) -> HostArray:
    return np.asarray(np.take(x, position_numpy(indices, x.shape[axis]), axis))


@op("Gather", _gather_numpy, moves_only=True)
def gather(x: Numbers, indices: Ints, axis: int) -> Result:
    """The slices of x at `indices` on an axis. Negative indices count from the end.

    Unlike Unity, which reads out of bounds, indices out of range are clamped.
    """
    axis = wrap_axis(axis, x.rank)
    require(x.shape[axis] != 0 or 0 in indices.shape, "x", f"have elements on axis {axis}", x)
    dims, after = list(x.shape), axis + indices.rank

    def element(index: Index) -> Expr:
        return x[(*index[:axis], position(indices[index[axis:after]], x.sizes[axis]), *index[after:])]

    return Result(x.data_type, [*dims[:axis], *indices.shape, *dims[axis + 1 :]], element)


def _gather_elements_numpy(x: HostArray, indices: HostArray, axis: int) -> Any:
    index = list(np.indices(indices.shape))
    index[axis] = position_numpy(indices, x.shape[axis])
    return x[tuple(index)]


@op("GatherElements", _gather_elements_numpy, moves_only=True)
def gather_elements(x: Numbers, indices: Ints, axis: int) -> Result:
    """For each of `indices`, the element of x at that place on `axis` and at the same place on the other axes.

    Unlike Unity, `indices` may be shorter than x on any axis, and indices out of range are clamped.
    """
    axis = wrap_axis(axis, x.rank)
    require(indices.rank == x.rank, "indices", f"have the rank of {x!r}", indices)
    for other, (dim, limit) in enumerate(zip(indices.shape, x.shape, strict=True)):
        fits = other == axis or not conflict(dim, limit) or dim.value < limit.value
        require(fits, "indices", f"be no longer than {x!r} on axis {other}", indices)
    require(x.shape[axis] != 0 or 0 in indices.shape, "x", f"have elements on axis {axis}", x)
    return Result(
        x.data_type, indices.shape, lambda index: x[replaced(index, axis, position(indices[index], x.sizes[axis]))]
    )


def _gather_nd_numpy(x: HostArray, indices: HostArray, batch_dims: int) -> HostArray:
    depth = indices.shape[-1]
    out = np.empty(indices.shape[:-1] + x.shape[batch_dims + depth :], x.dtype)
    for at in np.ndindex(indices.shape[:-1]):
        out[at] = x[(*at[:batch_dims], *position_numpy(indices[at], np.array(x.shape[batch_dims:][:depth])))]
    return out


@op("GatherND", _gather_nd_numpy, moves_only=True)
def gather_nd(x: Numbers, indices: Ints, batch_dims: int) -> Result:
    """The slices of x that the rows of `indices` point at. The first `batch_dims` axes of the two go together.

    Unlike Unity, which reads out of bounds, indices out of range are clamped.
    """
    fits = 0 <= batch_dims < min(x.rank, indices.rank)
    require(fits, "batch_dims", f"be 0 or more, and below the ranks of {x!r} and {indices!r}", batch_dims)
    dims, (*rows, depth) = list(x.shape), indices.shape
    require(not any(map(conflict, dims[:batch_dims], rows)), "indices", f"have the batch axes of {x!r}", indices)
    fits = depth.is_value and 1 <= depth.value <= x.rank - batch_dims
    require(fits, "indices", f"have a last axis of a known length from 1 to {x.rank - batch_dims}", indices)
    end = batch_dims + depth.value
    require(0 not in dims[batch_dims:end] or 0 in rows, "x", "have elements on the indexed axes", x)

    def element(index: Index) -> Expr:
        row = index[: len(rows)]
        picked = (position(indices[(*row, at)], size) for at, size in enumerate(x.sizes[batch_dims:end]))
        return x[(*index[:batch_dims], *picked, *index[len(rows) :])]

    return Result(x.data_type, [*rows, *dims[end:]], element)


def _one_hot_numpy(indices: HostArray, axis: int, depth: int, off_value: int, on_value: int) -> Any:
    hot = (indices[..., None] == np.arange(depth)) | (indices[..., None] == np.arange(-depth, 0))
    return np.moveaxis(np.where(hot, on_value, off_value), -1, axis)


@op("OneHot", _one_hot_numpy)
def one_hot(indices: Ints, axis: int, depth: int, off_value: int, on_value: int) -> Result:
    """A new axis of length `depth`, on at each index and off elsewhere. Negative indices count from the end.

    Unlike Unity, it is right on every axis, not only the last.
    """
    axis = wrap_axis(axis, indices.rank + 1)
    require(depth >= 0, "depth", "not be negative", depth)
    require_int32(depth=depth, off_value=off_value, on_value=on_value)
    dims = list(indices.shape)

    def element(index: Index) -> Expr:
        hot = _from_the_end(indices[(*index[:axis], *index[axis + 1 :])], depth).eq(index[axis])
        return where(hot, parameter(on_value, Type.INT), parameter(off_value, Type.INT))

    return Result(DataType.INT, [*dims[:axis], depth, *dims[axis:]], element)
