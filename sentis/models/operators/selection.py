"""Operators that pick values by their rank or by a test. The results of the last three have lengths that are data."""

import math
from typing import Any

import numpy as np

from gtpipe.sentis.models.folding import Known
from gtpipe.sentis.models.operators.declaration import operator, same_as_ops
from gtpipe.sentis.ops.declaration import Builder, Floats, Ints, Numbers, Ragged, require

same_as_ops("TopK", outputs=2, defaults={"largest": True, "sorted": True})


@operator("ArgMax", narrow=True)
def _arg_max(ops: Builder, x: Numbers, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Any:
    return ops.arg_max(x, axis, keepdims, select_last_index)


@operator("ArgMin", narrow=True)
def _arg_min(ops: Builder, x: Numbers, *, axis: int = 0, keepdims: bool = True, select_last_index: bool = False) -> Any:
    return ops.arg_min(x, axis, keepdims, select_last_index)


@operator("NonZero", narrow=True)
def _non_zero(ops: Builder, x: Numbers) -> Any:
    found = ops.non_zero(x)
    return found if isinstance(found, Known) else Ragged(found.padded, found.count, axis=1)


@operator("Compress", narrow=True)
def _compress(ops: Builder, x: Numbers, condition: Ints, *, axis: int | None = None) -> Any:
    if axis is None:
        x, axis = ops.reshape(x, [math.prod(x.sizes)]), 0
    found = _non_zero(ops, ops.slice(condition, [0], [x.shape[axis].value]))
    if isinstance(found, Known):
        return ops.gather(x, ops.squeeze(found, [0]), axis)
    return Ragged(ops.gather(x, ops.squeeze(found.padded, [0]), axis), found.count, axis % x.rank)


@operator("NonMaxSuppression")
def _non_max_suppression(
    ops: Builder,
    boxes: Floats,
    scores: Floats,
    max_output_boxes_per_class: int = 0,
    iou_threshold: float = 0.0,
    score_threshold: float | None = None,
    *,
    center_point_box: bool = False,
) -> Any:
    require(boxes.rank == scores.rank == 3, "scores", f"have rank 3, as must {boxes!r}", scores)
    items, classes, count = scores.sizes
    most = min(max(max_output_boxes_per_class, 0), count)
    if not items * classes * most:
        return Known(np.empty((0, 3), np.int32))
    if center_point_box:
        centres, halves = ops.split(boxes, 2, 0, 2), ops.mul(ops.split(boxes, 2, 2, 4), 0.5)
        boxes = ops.concat([ops.sub(centres, halves), ops.add(centres, halves)], 2)
    lists = []
    for item, label in np.ndindex(items, classes):
        own = ops.gather(ops.gather(scores, Known(item), 0), Known(label), 0)
        kept = ops.nms(ops.gather(boxes, Known(item), 0), own, iou_threshold, score_threshold)
        lists.append(ops.split(kept.padded, 0, 0, most))
    table = ops.reshape(ops.concat(lists, 0), [items, classes, most])
    found = ops.non_zero(ops.greater_or_equal(table, Known(0)))
    places = ops.transpose(found.padded)
    rows = ops.concat([ops.split(places, 1, 0, 2), ops.unsqueeze(ops.gather_nd(table, places, 0), [1])], 1)
    return Ragged(rows, found.count, axis=0)
