"""Ops that pick values out by their rank or by a test, and the statistics of an id map."""

import math
from typing import Any

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.expr import INT_MAX, Expr, Index, Type, clamp, where
from gtpipe.sentis.graph.functions import reinterpret
from gtpipe.sentis.ops.declaration import Builder, Floats, Ints, Numbers, Operand, Ragged, Result, op, require, stage
from gtpipe.sentis.shape import wrap_axis
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import DimLike, SymbolicTensorDim, conflict

NON_ZERO_BLOCK = 2048


def _with_dims(x: Operand, axis: int, *dims: DimLike) -> list[DimLike]:
    return [*list(x.shape)[:axis], *dims, *list(x.shape)[axis + 1 :]]


def rank_key(x: Expr, largest: Expr) -> Expr:
    """Map a value to an Int that is higher for a better one. NaN ties with the worst infinity, and -0 with 0."""
    if x.type is Type.INT:
        return where(largest, x, x ^ -1)
    bits = reinterpret(where(x.eq(x), where(largest, x, -x) + 0.0, -math.inf))
    return bits ^ (bits >> 31 & INT_MAX)


def _ranking_numpy(x: HostArray, axis: int, largest: bool) -> HostArray:
    """Return the indices along an axis, best first. NaN ties with the worst infinity."""
    keys = x.astype(np.float64) * (-1 if largest else 1)
    return np.argsort(np.where(np.isnan(keys), np.inf, keys), axis, stable=True).astype(np.int32)


@stage
def best_index(x: Numbers, axis: int, keepdim: bool, largest: bool, last: bool) -> Result:
    """Find the index of the best value on an axis: the first such index, or with `last` the last."""
    empty = x.shape[axis] == 0
    require(keepdim or not empty, "axis", f"not name an empty axis of {x!r} unless 'keepdim' is true", axis)
    kept = [0 if empty else 1] if keepdim else []
    return Result(DataType.INT, _with_dims(x, axis, *kept))


def _best_index_numpy(largest: bool) -> Any:
    def reference(x: HostArray, axis: int, keepdim: bool, select_last_index: bool) -> HostArray:
        ranking = _ranking_numpy(np.flip(x, axis) if select_last_index else x, axis, largest)
        best = np.take(ranking, range(min(x.shape[axis], 1)), axis)
        best = x.shape[axis] - 1 - best if select_last_index else best
        return best if keepdim else best.squeeze(axis)

    return reference


@op("ArgMax", _best_index_numpy(largest=True))
def arg_max(ops: Builder, x: Numbers, axis: int, keepdim: bool, select_last_index: bool = False) -> Any:
    """The index of the first maximum on an axis, or of the last. NaN counts as -inf."""
    return best_index(ops, x, wrap_axis(axis, x.rank), keepdim, True, select_last_index)


@op("ArgMin", _best_index_numpy(largest=False))
def arg_min(ops: Builder, x: Numbers, axis: int, keepdim: bool, select_last_index: bool = False) -> Any:
    """The index of the first minimum on an axis, or of the last. NaN counts as +inf.

    Unlike Unity, `select_last_index` has a default, as in `arg_max`.
    """
    return best_index(ops, x, wrap_axis(axis, x.rank), keepdim, False, select_last_index)


@stage
def _marked(x: Floats, chosen: Ints, axis: int) -> Result:
    """Give 1 at the chosen index on an axis, and 0 elsewhere."""
    return Result(x.data_type, x.shape, lambda index: chosen.broadcast(index).eq(index[axis].to(Type.INT)).to(x.type))


def _hardmax_numpy(x: HostArray, axis: int) -> HostArray:
    return np.asarray(np.argsort(_ranking_numpy(x, axis, True), axis) == 0, np.float32)


@op("Hardmax", _hardmax_numpy)
def hardmax(ops: Builder, x: Floats, axis: int = -1) -> Any:
    """1 at the first maximum on an axis, and 0 elsewhere. NaN counts as -inf."""
    axis = wrap_axis(axis, x.rank)
    return _marked(ops, x, best_index(ops, x, axis, True, True, False), axis)


@stage
def ranking(x: Floats, axis: int, k: int | None, largest: bool) -> Result:
    """Find the indices of the best k values on an axis, or of all, best first."""
    return Result(DataType.INT, _with_dims(x, axis, x.shape[axis] if k is None else k))


@stage
def _picked(x: Floats, indices: Ints, axis: int) -> Result:
    def element(index: Index) -> Expr:
        return x[(*index[:axis], clamp(indices[index].to(Type.INDEX), 0, x.sizes[axis] - 1), *index[axis + 1 :])]

    return Result(x.data_type, indices.shape, element)


def _top_k_numpy(x: HostArray, k: int, axis: int, largest: bool, sorted: bool) -> list[HostArray]:
    indices = np.take(_ranking_numpy(x, axis, largest), range(k), axis)
    return [np.take_along_axis(x, indices, axis), indices]


@op("TopK", _top_k_numpy)
def top_k(ops: Builder, x: Floats, k: int, axis: int, largest: bool, sorted: bool) -> list[Operand]:
    """A list of the k largest or smallest values on an axis, and their indices.

    They are always sorted. Ties put the lower index first, and NaN counts as the worst infinity.

    Unlike Unity, a `k` above the axis's length is an error, the smallest of negative values are found, and the GPU
    backend runs it on the GPU.
    """
    axis = wrap_axis(axis, x.rank)
    fits = k >= 0 and (not x.shape[axis].is_value or k <= x.shape[axis].value)
    require(fits, "k", f"lie between 0 and the length of axis {axis} of {x!r}", k)
    indices = ranking(ops, x, axis, k, largest)
    return [_picked(ops, x, indices, axis), indices]


@stage
def suppress(boxes: Floats, scores: Floats, order: Ints, iou_threshold: float, least_score: float) -> Result:
    """List the entries of `order` whose boxes are kept, then -1. A `least_score` of NaN drops none."""
    return Result(DataType.INT, order.shape)


@stage
def _filled(indices: Ints) -> Result:
    return Result(DataType.INT, indices.shape, lambda index: (indices[index] >= 0).to(Type.INT))


def _nms_numpy(boxes: HostArray, scores: HostArray, iou_threshold: float, score_threshold: float | None) -> HostArray:
    low, high = np.fmin(boxes[:, :2], boxes[:, 2:]), np.fmax(boxes[:, :2], boxes[:, 2:])
    areas = (high - low).prod(1)
    kept: list[int] = []
    for box in _ranking_numpy(scores, 0, True):
        overlaps = np.fmax(np.minimum(high[kept], high[box]) - np.maximum(low[kept], low[box]), 0).prod(1)
        covered = (overlaps / (areas[kept] + areas[box] - overlaps) > iou_threshold).any()
        if not covered and (score_threshold is None or scores[box] > score_threshold):
            kept.append(box)
    return np.array(kept, np.int32)


@op(None, _nms_numpy, extension=True)
def nms(
    ops: Builder, boxes: Floats, scores: Floats, iou_threshold: float, score_threshold: float | None = None
) -> Ragged:
    """Non-maximum suppression: the indices of the kept boxes, best score first.

    A row of `boxes` is x1, y1, x2, y2, for two opposite corners. A box is dropped if its score is not above
    `score_threshold`, or if its IoU with a box that was kept is above `iou_threshold`.
    """
    fits = boxes.rank == 2 and not conflict(boxes.shape[1], SymbolicTensorDim(4))
    require(fits, "boxes", "have the shape (N, 4)", boxes)
    fits = scores.rank == 1 and not conflict(scores.shape[0], boxes.shape[0])
    require(fits, "scores", f"have one value for each row of {boxes!r}", scores)
    require(0 <= iou_threshold <= 1, "iou_threshold", "lie between 0 and 1", iou_threshold)
    fits = score_threshold is None or not math.isnan(score_threshold)
    require(fits, "score_threshold", "be a number or None", score_threshold)
    least_score = math.nan if score_threshold is None else score_threshold
    kept = suppress(ops, boxes, scores, ranking(ops, scores, 0, None, True), iou_threshold, least_score)
    return Ragged(kept, ops.reduce_sum(_filled(ops, kept), None, False), axis=0)


def _length(x: Operand) -> SymbolicTensorDim:
    return math.prod(x.shape, start=SymbolicTensorDim(1))


@stage
def non_zero_counts(x: Numbers) -> Result:
    """Count the values that are not 0 in each block of the flattened tensor."""
    return Result(DataType.INT, [ceil_div(_length(x).value, NON_ZERO_BLOCK) if _length(x).is_value else None])


@stage
def non_zero_indices(x: Numbers, ends: Ints) -> Result:
    """Give a column for each value that is not 0, then columns of -1. `ends` is the running sum of the counts."""
    return Result(DataType.INT, [x.rank, _length(x)])


@op(None, lambda x: np.array(np.nonzero(x), np.int32), extension=True)
def non_zero(ops: Builder, x: Numbers) -> Ragged:
    """The indices of the values that are not 0, in row-major order: a row for each axis, a column for each value."""
    require(x.rank >= 1, "x", "have an axis", x)
    require(not _length(x).is_value or _length(x).value <= INT_MAX, "x", f"have at most {INT_MAX} elements", x)
    counts = non_zero_counts(ops, x)
    return Ragged(non_zero_indices(ops, x, ops.cum_sum(counts, 0)), ops.reduce_sum(counts, None, False), axis=1)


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
