"""Inferring from a graph whether the pixels of its inputs stay where they are."""

from collections.abc import Iterable, Mapping, Sequence

import numpy as np

from gtpipe.perception.model import kinds
from gtpipe.sentis.graph.expr import INT_MAX
from gtpipe.sentis.graph.tracing import Call, Constant, Symbol, ancestors
from gtpipe.sentis.symbolic import SymbolicTensorDim

Places = tuple[str | None, ...] | None
"""For each axis of a tensor, "height" or "width" if it runs along the frame. None if pixels may have moved."""

_FRAME = kinds.HEIGHT, kinds.WIDTH
# Each value of these depends on others too, but stays in its place.
_IN_PLACE = {"softmax", "log_softmax", "hardmax", "instance_normalization", "layer_normalization", "lrn"}
_IN_PLACE |= {"cum_sum", "tril", "triu", "expand"}
_RESHAPES = {"reshape", "squeeze", "unsqueeze"}


def places_of(result: Symbol, inputs: Mapping[Symbol, Places]) -> Places:
    """Where the result's axes lie, given where those of some of the tensors that it is made from do."""
    places = dict(inputs)
    for symbol in ancestors([result], stop_at=inputs):
        if symbol in inputs:
            continue
        operands = [places[operand] for operand in symbol.operands]
        if len(_long_axes(symbol)) == 0 or all(each is not None and not any(each) for each in operands):
            places[symbol] = (None,) * symbol.rank
        elif None in operands or not isinstance(symbol, Call):
            places[symbol] = None
        else:
            places[symbol] = _after(symbol, [each for each in operands if each is not None])
    found = places[result]
    along = [place for place in found or () if place]
    return found if along in ([], [kinds.HEIGHT], [kinds.WIDTH], list(_FRAME)) else None


def along_frame(dims: Iterable[str]) -> Places:
    """The places of a column with these `dims`."""
    return tuple(dim if dim in _FRAME else None for dim in dims)


def dims_at(places: Places) -> tuple[str, ...]:
    """A column's `dims`. Empty unless the tensor is a plane, or has channels first or last."""
    dims = tuple(place or kinds.CHANNEL for place in places or ())
    return dims if dims in (_FRAME, (*_FRAME, kinds.CHANNEL), kinds.CHANNELS_FIRST) else ()


def changed_axes(call: Call) -> set[int] | None:
    """For an op that keeps the order of the axes, those along which it moves values. None for any other op."""
    given, x = call.arguments, call.operands[0]
    match call.op.name:
        case "slice":
            axes, steps = given["axes"] or range(len(given["starts"])), given["steps"] or [1] * x.rank
            cuts = zip(axes, given["starts"], given["ends"], steps, strict=False)
            return {axis % x.rank for axis, *cut in cuts if not _is_whole(x.shape[axis], *cut)}
        case "split":
            is_whole = _is_whole(x.shape[given["axis"]], given["start"], given["end"])
            return set() if is_whole else {given["axis"] % x.rank}
        case "pad":
            return set(np.flatnonzero(np.reshape(given["pad"], (2, -1)).any(axis=0)).tolist())
        case "resize" | "tile":
            factors = given["scale" if call.op.name == "resize" else "repeats"]
            return {axis % call.rank for axis, factor in enumerate(factors, -len(factors)) if factor != 1}
        case "concat" | "top_k" | "gather_elements" | "set":
            return {given["axis"] % x.rank}
    return None


def _is_whole(length: SymbolicTensorDim, start: int, end: int, step: int = 1) -> bool:
    longest = length.value if length.is_value else INT_MAX
    return step == 1 and (start == 0 or start <= -longest) and end >= longest


def _long_axes(symbol: Symbol) -> list[int]:
    return [axis for axis, length in enumerate(symbol.shape) if not (length.is_value and length.value == 1)]


def _after(call: Call, operands: Sequence[tuple[str | None, ...]]) -> Places:
    """The places of a call's result, from those of its operands."""
    name, given, first = call.op.name, call.arguments, operands[0]
    if name == "scale_bias" or name in _IN_PLACE:
        return _broadcast([first], call.rank)
    if call.op.elementwise or (name == "set" and not any(operands[1])):
        return _broadcast(operands, call.rank)
    if (changed := changed_axes(call)) is not None:
        places = _broadcast(operands, call.rank)
        return None if places is None or any(places[axis] for axis in changed) else places
    if name == "gather":
        axis = given["axis"] % len(first)
        return None if first[axis] else (*first[:axis], *operands[1], *first[axis + 1 :])
    if any(map(any, operands[1:])):
        return None
    if name == "transpose":
        return tuple(first[axis] for axis in given["permutations"] or range(len(first))[::-1])
    if name in _RESHAPES:
        return _reshaped(call, first)
    if name.startswith(("reduce_", "arg_")):
        axes = [given["axis"]] if "axis" in given else given["axes"] or range(len(first))
        gone = {axis % len(first) for axis in axes}
        kept = (axis for axis in range(len(first)) if given["keepdim"] or axis not in gone)
        return tuple(None if axis in gone else first[axis] for axis in kept)
    if name == "one_hot":
        axis = given["axis"] % call.rank
        return (*first[:axis], None, *first[axis:])
    if name in ("dense", "mat_mul") and not first[-1] and call.operands[1].rank <= 2:
        return first[: call.rank]
    if name in ("max_pool", "average_pool", "conv") and not any(first[:2]) and _is_centred(call):
        return first
    return None


def _broadcast(operands: Sequence[tuple[str | None, ...]], rank: int) -> Places:
    by_axis = zip(*((None,) * (rank - len(each)) + each for each in operands), strict=True)
    claims = [set(places) - {None} for places in by_axis]
    return None if any(len(each) > 1 for each in claims) else tuple(each.pop() if each else None for each in claims)


def _reshaped(call: Call, places: tuple[str | None, ...]) -> Places:
    """The places after a reshape, which may only add and remove axes of length 1."""
    x = call.operands[0]
    old, new = _long_axes(x), _long_axes(call)
    if len(old) != len(new):
        return None
    if call.op.name == "reshape" and not all(x.shape[a] == call.shape[b] for a, b in zip(old, new, strict=True)):
        return None
    moved = dict(zip(new, old, strict=True))
    return tuple(places[moved[axis]] if axis in moved else None for axis in range(call.rank))


def _is_centred(call: Call) -> bool:
    """Whether each result is of a window around its own pixel. A lopsided kernel would shift the image."""
    given = call.arguments
    if call.op.name == "conv":
        kernel = given["k"]
        if not isinstance(kernel, Constant):
            return False
        if not np.array_equal(abs(kernel.values), abs(np.flip(kernel.values, tuple(range(2, kernel.rank))))):
            return False
        reaches = np.multiply(np.subtract(kernel.values.shape[2:], 1), given["dilation"]) / 2
    else:
        reaches = np.subtract(given["pool"], 1) / 2
    return set(given["stride"]) == {1} and list(given["pad"]) == [*reaches, *reaches]
