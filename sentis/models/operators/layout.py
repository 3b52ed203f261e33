"""Operators that make, reshape, cut, pad or index tensors."""

import itertools
import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.models.folding import Known
from gtpipe.sentis.models.operators.declaration import alias, operator, same_as_ops
from gtpipe.sentis.models.operators.elementwise import as_type
from gtpipe.sentis.ops.declaration import Builder, Floats, Numbers, Operand, require
from gtpipe.sentis.shape import TensorShape, wrap_axes
from gtpipe.sentis.storage import HostArray

same_as_ops("Concat Expand Slice Tile Unsqueeze Gather GatherElements", narrow=True)
same_as_ops("GatherND", narrow=True, defaults={"batch_dims": 0})
same_as_ops("ScatterElements ScatterND", defaults={"reduction": "none"})
same_as_ops("Range", inert=["stash_type"])
alias("Scatter", "ScatterElements")


def along(values: HostArray, axis: int, rank: int) -> Known:
    """Make a constant of a vector that broadcasts along one axis."""
    return Known(values.reshape(-1, *[1] * (rank - 1 - axis)))


def reshaped(ops: Builder, x: Operand, shape: Sequence[int]) -> Any:
    return x if x.sizes == tuple(shape) else ops.reshape(x, list(shape))


@operator("Shape", narrow=True)
def _shape(ops: Builder, x: Numbers, *, start: int = 0, end: int | None = None) -> Any:
    return Known(np.array(x.sizes[start:end], np.int64))


@operator("Size", narrow=True)
def _size(ops: Builder, x: Numbers) -> Any:
    return Known(math.prod(x.sizes))


@operator("ConstantOfShape", narrow=True)
def _constant_of_shape(ops: Builder, shape: Sequence[int], *, value: Numbers | None = None) -> Any:
    return ops.constant_of_shape(shape, value.values.item() if isinstance(value, Known) else 0.0)


@operator("Reshape", narrow=True)
def _reshape(ops: Builder, x: Numbers, shape: Sequence[int], *, allowzero: bool = False) -> Any:
    return reshaped(ops, x, TensorShape(x.sizes).reshape(shape, allowzero))


@operator("Flatten", narrow=True)
def _flatten(ops: Builder, x: Numbers, *, axis: int = 1) -> Any:
    return reshaped(ops, x, TensorShape(x.sizes).flatten(axis))


@operator("Squeeze", narrow=True)
def _squeeze(ops: Builder, x: Numbers, axes: Sequence[int] = ()) -> Any:
    return ops.squeeze(x, axes or [axis for axis, size in enumerate(x.sizes) if size == 1])


@operator("Transpose", narrow=True)
def _transpose(ops: Builder, x: Numbers, *, perm: Sequence[int] | None = None) -> Any:
    return ops.transpose(x, perm)


@operator("Split", outputs=None, narrow=True)
def _split(
    ops: Builder,
    x: Numbers,
    split: Sequence[int] | None = None,
    *,
    axis: int = 0,
    num_outputs: int | None = None,
    output_count: int,
) -> Any:
    size = x.shape[axis].value
    require(num_outputs in (None, output_count), "num_outputs", f"be {output_count}", num_outputs)
    fits = not split or (sum(split) == size and len(split) == output_count)
    require(fits, "split", f"be {output_count} lengths that add up to {size}", split)
    ends = [min(end, size) for end in itertools.accumulate(split or [ceil_div(size, output_count)] * output_count)]
    return [ops.split(x, axis, start, end) for start, end in itertools.pairwise([0, *ends])]


@operator("DepthToSpace")
def _depth_to_space(ops: Builder, x: Floats, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    return ops.depth_to_space(x, blocksize, "depth_column_row" if mode == "DCR" else "column_row_depth")


@operator("SpaceToDepth")
def _space_to_depth(ops: Builder, x: Floats, *, blocksize: int, mode: Literal["DCR", "CRD"] = "DCR") -> Any:
    result = ops.space_to_depth(x, blocksize)
    if mode == "DCR":
        return result
    n, _, *plane = result.sizes
    cells = ops.reshape(result, [n, blocksize**2, x.sizes[1], *plane])
    return ops.reshape(ops.transpose(cells, [0, 2, 1, 3, 4]), result.sizes)


@operator("Trilu", narrow=True)
def _trilu(ops: Builder, x: Numbers, k: int = 0, *, upper: bool = True) -> Any:
    return ops.triu(x, k) if upper else ops.tril(x, k)


@operator("OneHot")
def _one_hot(ops: Builder, indices: Numbers, depth: float, values: Numbers, *, axis: int = -1) -> Any:
    is_on = ops.one_hot(as_type(ops, indices, DataType.INT), axis, int(depth), 0, 1)
    return ops.where(is_on, ops.gather(values, Known(1), 0), ops.gather(values, Known(0), 0))


@operator("Pad", narrow=True)
def _pad(
    ops: Builder,
    x: Numbers,
    pads: Sequence[int],
    value: Numbers | float = 0.0,
    axes: Sequence[int] | None = None,
    *,
    mode: Literal["constant", "reflect", "edge", "wrap"] = "constant",
) -> Any:
    chosen = list(range(x.rank)) if axes is None else wrap_axes(axes, x.rank)
    require(len(pads) == 2 * len(chosen), "pads", f"have {2 * len(chosen)} entries for {x!r}", pads)
    widths = np.zeros((2, x.rank), int)
    widths[:, chosen] = np.reshape(pads, (2, -1))
    if not widths.any():
        return x
    if mode != "constant" and (widths < 0).any():  # what is cut off is not repeated
        cuts = np.maximum(-widths, 0)
        x, widths = ops.slice(x, cuts[0], x.sizes - cuts[1]), widths + cuts
    fill = ops.reshape(Known.typed_as(x, value), [])
    mirrors_once = mode != "reflect" or (widths < np.maximum(x.sizes, 1)).all()
    if x.data_type is DataType.FLOAT and isinstance(fill, Known) and mode != "wrap" and mirrors_once:
        return ops.pad(x, widths.ravel(), mode, fill.values.item())
    for axis in np.flatnonzero(widths.any(axis=0)).tolist():
        size, (before, after) = x.sizes[axis], widths[:, axis]
        if mode == "constant":
            places = np.arange(-before, size + after)
            x = ops.where(
                along((places >= 0) & (places < size), axis, x.rank), ops.gather(x, Known(places), axis), fill
            )
        else:
            x = ops.gather(x, Known(np.pad(np.arange(size), (before, after), mode)), axis)
    return x
