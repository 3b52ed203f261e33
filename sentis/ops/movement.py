"""Ops that only move data: each output index maps to an input index."""

import math
from collections.abc import Callable, Mapping, Sequence
from itertools import zip_longest

import numpy as np

from gtpipe.sentis.enums import DepthToSpaceMode, PadMode
from gtpipe.sentis.graph.expr import INT_MAX, Expr, Index, all_of, clamp, flatten, parameter, unflatten, where
from gtpipe.sentis.ops.declaration import Floats, Numbers, Operand, Result, common_type, op, require
from gtpipe.sentis.shape import wrap_axes, wrap_axis
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import DimLike, SymbolicTensorShape, broadcast, conflict


def replaced(index: Index, axis: int, at: Expr) -> Index:
    """Return `index` with another value on one axis."""
    return (*index[:axis], at, *index[axis + 1 :])


def broadcasts_to(shape: SymbolicTensorShape, target: SymbolicTensorShape) -> bool:
    """Whether broadcasting could turn `shape` into `target`. It is False only if it is known not to."""
    aligned = zip(list(shape)[::-1], list(target)[::-1], strict=False)
    return shape.rank <= target.rank and not any(dim != 1 and conflict(dim, wanted) for dim, wanted in aligned)


@op("Transpose", np.transpose, moves_only=True)
def transpose(x: Numbers, permutations: Sequence[int] | None = None) -> Result:
    """x with its axes in the given order; reversed by default."""
    order = list(range(x.rank))[::-1] if permutations is None else list(permutations)
    require(sorted(order) == list(range(x.rank)), "permutations", f"list each axis of {x!r} once", order)
    return Result(
        x.data_type,
        [x.shape[axis] for axis in order],
        lambda index: x[(index[order.index(axis)] for axis in range(x.rank))],
    )


@op("Reshape", np.reshape, moves_only=True)
def reshape(x: Numbers, shape: Sequence[int]) -> Result:
    """The values of x, in row-major order, in a shape of the same length."""
    require(all(size >= 0 for size in shape), "shape", "give every length outright", shape)
    fits = not x.shape.is_fully_known() or math.prod(shape) == math.prod(x.sizes)
    require(fits, "shape", f"have as many elements as {x!r}", shape)
    return Result(x.data_type, shape, lambda index: x[unflatten(flatten(index, shape), x.sizes)])


@op("Unsqueeze", np.expand_dims, moves_only=True, extension=True)
def unsqueeze(x: Numbers, axes: Sequence[int]) -> Result:
    """x with new axes of length 1, at these places of the result."""
    added = wrap_axes(axes, x.rank + len(axes))
    dims = iter(x.shape)
    return Result(
        x.data_type,
        [1 if axis in added else next(dims) for axis in range(x.rank + len(axes))],
        lambda index: x[(at for axis, at in enumerate(index) if axis not in added)],
    )


@op("Squeeze", np.squeeze, moves_only=True, extension=True)
def squeeze(x: Numbers, axes: Sequence[int]) -> Result:
    """x without these axes of length 1."""
    removed = wrap_axes(axes, x.rank)
    fits = all(x.shape[axis] == 1 or not x.shape[axis].is_value for axis in removed)
    require(fits, "axes", f"name axes of {x!r} that have length 1", axes)

    def element(index: Index) -> Expr:
        kept = iter(index)
        return x[(0 if axis in removed else next(kept) for axis in range(x.rank))]

    return Result(x.data_type, [dim for axis, dim in enumerate(x.shape) if axis not in removed], element)


@op("Expand", lambda x, shape: np.broadcast_to(x, np.broadcast_shapes(x.shape, shape)), moves_only=True)
def expand(x: Numbers, shape: Sequence[int]) -> Result:
    """x broadcast against a shape."""
    return Result(x.data_type, broadcast(x.shape, SymbolicTensorShape(shape)), x.broadcast)


def _slice_range(size: int, start: int, end: int, step: int) -> range:
    start, end = (bound + size if bound < 0 else bound for bound in (start, end))
    if step > 0:
        return range(min(max(start, 0), size), min(max(end, 0), size), step)
    return range(min(max(start, 0), size - 1), min(max(end, -1), size - 1), step)


def _slice_numpy(
    x: HostArray,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None,
    steps: Sequence[int] | None,
) -> HostArray:
    for at, (start, end) in enumerate(zip(starts, ends, strict=True)):
        axis = at if axes is None else axes[at]
        picked = slice(max(start, -x.shape[axis]), end, 1 if steps is None else steps[at])
        x = np.take(x, np.arange(x.shape[axis])[picked], axis)
    return x


@op("Slice", _slice_numpy, moves_only=True)
def _slice(
    x: Numbers,
    starts: Sequence[int],
    ends: Sequence[int],
    axes: Sequence[int] | None = None,
    steps: Sequence[int] | None = None,
) -> Result:
    """x[start:end:step] on each of the axes, which are the first ones by default.

    Unlike Unity, a start below minus the axis's length is clamped for the values as well as for the shape.
    """
    axes = range(len(starts)) if axes is None else axes
    steps = [1] * len(starts) if steps is None else steps
    for name, values in (("ends", ends), ("axes", axes), ("steps", steps)):
        require(len(values) == len(starts), name, f"have {len(starts)} entries, like 'starts'", values)
    require(0 not in steps, "steps", "not hold 0", steps)
    bounds = dict(zip(wrap_axes(axes, x.rank), zip(starts, ends, steps, strict=True), strict=True))
    shape: list[DimLike] = list(x.shape)
    for axis, bound in bounds.items():
        shape[axis] = len(_slice_range(x.shape[axis].value, *bound)) if x.shape[axis].is_value else None

    def element(index: Index) -> Expr:
        for axis, bound in bounds.items():
            picked = _slice_range(x.sizes[axis], *bound)
            index = replaced(index, axis, index[axis] * picked.step + picked.start)
        return x[index]

    return Result(x.data_type, shape, element)


@op("Split", lambda x, axis, start, end: np.split(x, [start, end], axis)[1], moves_only=True)
def split(x: Numbers, axis: int, start: int = 0, end: int = INT_MAX) -> Result:
    """The one piece start:end of an axis.

    Unlike Unity, the default `end` works, and means the end of the axis.
    """
    axis = wrap_axis(axis, x.rank)
    shape = SymbolicTensorShape(x.shape)
    size = shape[axis].value if shape[axis].is_value else INT_MAX
    require(end == INT_MAX or 0 <= end <= size, "end", f"lie within axis {axis} of {x!r}", end)
    require(0 <= start <= min(end, size), "start", f"lie between 0 and {min(end, size)}", start)
    shape[axis] = shape[axis] - start if end == INT_MAX else end - start
    return Result(x.data_type, shape, lambda index: x[replaced(index, axis, index[axis] + start)])


def _set_numpy(a: HostArray, b: HostArray, axis: int, start: int, end: int) -> HostArray:
    result = a.copy()
    result[(*[slice(None)] * (axis % a.ndim), slice(start, end))] = b
    return result


@op(None, _set_numpy)
def _set(a: Numbers, b: Numbers, axis: int, start: int, end: int) -> Result:
    """a with start:end on an axis replaced by b, which is broadcast to that piece."""
    axis = wrap_axis(axis, a.rank)
    piece = SymbolicTensorShape(a.shape)
    piece[axis] = len(_slice_range(piece[axis].value, start, end, 1)) if piece[axis].is_value else None
    require(broadcasts_to(b.shape, piece), "b", f"broadcast to the piece {piece}", b)

    def element(index: Index) -> Expr:
        replacing = _slice_range(a.sizes[axis], start, end, 1)
        if not replacing:
            return a[index]
        at = index[axis] - replacing.start
        new = b.broadcast(replaced(index, axis, clamp(at, 0, len(replacing) - 1)))
        return where((at >= 0) & (at < len(replacing)), new, a[index])

    return Result(common_type([a, b]), a.shape, element)


@op("Tile", np.tile, moves_only=True)
def tile(x: Numbers, repeats: Sequence[int]) -> Result:
    """x repeated along each axis. `repeats` is aligned with the last axes."""
    require(all(count >= 0 for count in repeats), "repeats", "not be negative", repeats)
    pairs = zip_longest(list(x.shape)[::-1], repeats[::-1], fillvalue=1)
    return Result(
        x.data_type,
        [dim * count for dim, count in pairs][::-1],
        lambda index: x[(at % size for at, size in zip(index[len(index) - x.rank :], x.sizes, strict=True))],
    )


def _triangle(x: Operand, k: int, keep: Callable[[Expr, Expr], Expr]) -> Result:
    require(x.rank >= 2, "x", "have rank 2 or more", x)

    def element(index: Index) -> Expr:
        diagonal = min(max(k, -x.sizes[-2]), x.sizes[-1])
        return where(keep(index[-1], index[-2] + diagonal), x[index], 0)

    return Result(x.data_type, x.shape, element)


@op("Trilu", np.tril)
def tril(x: Numbers, k: int = 0) -> Result:
    """x with zeros above the k-th diagonal of its last two axes."""
    return _triangle(x, k, Expr.__le__)


@op("Trilu", np.triu)
def triu(x: Numbers, k: int = 0) -> Result:
    """x with zeros below the k-th diagonal of its last two axes."""
    return _triangle(x, k, Expr.__ge__)


def _require_blocks(x: Operand, blocksize: int, divisors: Mapping[int, int]) -> None:
    require(x.rank == 4, "x", "have rank 4", x)
    require(blocksize >= 1, "blocksize", "be at least 1", blocksize)
    for axis, divisor in divisors.items():
        fits = not x.shape[axis].is_value or x.shape[axis].value % divisor == 0
        require(fits, "x", f"have a multiple of {divisor} on axis {axis}", x)


def _depth_to_space_numpy(x: HostArray, blocksize: int, mode: DepthToSpaceMode) -> HostArray:
    (n, c, h, w), b = x.shape, blocksize
    if mode is DepthToSpaceMode.DEPTH_COLUMN_ROW:
        blocks = x.reshape(n, b, b, c // b**2, h, w).transpose(0, 3, 4, 1, 5, 2)
    else:
        blocks = x.reshape(n, c // b**2, b, b, h, w).transpose(0, 1, 4, 2, 5, 3)
    return blocks.reshape(n, c // b**2, h * b, w * b)


@op("DepthToSpace", _depth_to_space_numpy, moves_only=True, channels_first=True)
def depth_to_space(x: Floats, blocksize: int, mode: DepthToSpaceMode) -> Result:
    """Channels spread out into square blocks of pixels."""
    area = blocksize**2
    _require_blocks(x, blocksize, {1: area})

    def element(index: Index) -> Expr:
        n, c, row, column = index
        cell = row % blocksize * blocksize + column % blocksize
        channel = cell * (x.sizes[1] // area) + c if mode is DepthToSpaceMode.DEPTH_COLUMN_ROW else c * area + cell
        return x[n, channel, row // blocksize, column // blocksize]

    return Result(x.data_type, [x.shape[0], x.shape[1] / area, x.shape[2] * blocksize, x.shape[3] * blocksize], element)


def _space_to_depth_numpy(x: HostArray, blocksize: int) -> HostArray:
    (n, c, h, w), b = x.shape, blocksize
    return x.reshape(n, c, h // b, b, w // b, b).transpose(0, 3, 5, 1, 2, 4).reshape(n, c * b * b, h // b, w // b)


@op("SpaceToDepth", _space_to_depth_numpy, moves_only=True, channels_first=True)
def space_to_depth(x: Floats, blocksize: int) -> Result:
    """Square blocks of pixels gathered into channels: the inverse of depth_to_space's DEPTH_COLUMN_ROW."""
    _require_blocks(x, blocksize, {2: blocksize, 3: blocksize})

    def element(index: Index) -> Expr:
        down, across, c = unflatten(index[1], (blocksize, blocksize, x.sizes[1]))
        return x[index[0], c, index[2] * blocksize + down, index[3] * blocksize + across]

    shape = [x.shape[0], x.shape[1] * blocksize**2, x.shape[2] / blocksize, x.shape[3] / blocksize]
    return Result(x.data_type, shape, element)


@op("Concat", np.concatenate)
def concat(tensors: Sequence[Numbers], axis: int) -> Result:
    """The tensors joined along an axis."""
    require(len(tensors) > 0, "tensors", "hold at least one tensor", tensors)
    axis = wrap_axis(axis, tensors[0].rank)
    shape = SymbolicTensorShape(tensors[0].shape)
    for tensor in tensors[1:]:
        others = [other for other in range(shape.rank) if other != axis]
        fits = tensor.rank == shape.rank and not any(conflict(shape[at], tensor.shape[at]) for at in others)
        require(fits, "tensors", f"agree on every axis but {axis}", tensors)
        shape[axis] += tensor.shape[axis]

    def element(index: Index) -> Expr:
        def piece(tensor: Operand, start: int) -> Expr:
            return tensor[replaced(index, axis, clamp(index[axis] - start, 0, tensor.sizes[axis] - 1))]

        first, *others = (tensor for tensor in tensors if tensor.sizes[axis])
        value, start = piece(first, 0), first.sizes[axis]
        for tensor in others:
            value = where(index[axis] < start, value, piece(tensor, start))
            start += tensor.sizes[axis]
        return value

    return Result(common_type(tensors), shape, element)


def _pad_numpy(x: HostArray, pad: Sequence[int], pad_mode: PadMode, constant: float) -> HostArray:
    for axis, (size, before, after) in enumerate(zip(x.shape, pad[: x.ndim], pad[x.ndim :], strict=True)):
        widths = [(0, 0)] * x.ndim
        widths[axis] = max(before, 0), max(after, 0)
        if pad_mode is PadMode.CONSTANT:
            x = np.pad(x, widths, constant_values=constant)
        else:
            mirror = {PadMode.REFLECT: size - 1, PadMode.SYMMETRIC: size, PadMode.EDGE: 0}[pad_mode]
            once = np.minimum(widths, mirror)
            x = np.pad(x, once, "reflect" if pad_mode is PadMode.REFLECT else "symmetric")
            x = np.pad(x, widths - once, "edge")
        x = np.take(x, range(max(-before, 0), x.shape[axis] - max(-after, 0)), axis)
    return x


@op("Pad", _pad_numpy)
def pad(x: Floats, pad: Sequence[int], pad_mode: PadMode = PadMode.CONSTANT, constant: float = 0.0) -> Result:
    """x with a border. `pad` lists all begins, then all ends; negative entries crop."""
    require(len(pad) == 2 * x.rank, "pad", f"have {2 * x.rank} entries for {x!r}", pad)
    require(pad_mode is PadMode.CONSTANT or 0 not in x.shape, "x", "have elements to repeat", x)
    shape = []
    for dim, before, after in zip(x.shape, pad[: x.rank], pad[x.rank :], strict=True):
        growth = before + after
        require(not dim.is_value or dim.value + growth >= 0, "pad", f"not crop more than {x!r} has", pad)
        shape.append(dim + growth if growth >= 0 else dim - -growth)

    def element(index: Index) -> Expr:
        fill = parameter(constant)
        if 0 in x.sizes:
            return fill
        inside, source = [], []
        for shifted, before, size in zip(index, pad, x.sizes, strict=False):
            at = shifted - before
            inside += [at >= 0, at < size]
            if pad_mode in (PadMode.REFLECT, PadMode.SYMMETRIC):
                repeat = int(pad_mode is PadMode.SYMMETRIC)
                at = where(at < 0, -at - repeat, where(at < size, at, 2 * size - 2 + repeat - at))
            source.append(clamp(at, 0, size - 1))
        return where(all_of(inside), x[source], fill) if pad_mode is PadMode.CONSTANT else x[source]

    return Result(x.data_type, shape, element)
