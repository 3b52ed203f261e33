"""Inferring from a graph what its result's values still mean: the same quantity, the same ids, or an image."""

import math
from collections.abc import Mapping, Sequence

import numpy as np

from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.image_values import BYTE_SCALE
from gtpipe.pipelines.steps.custom.placement import changed_axes
from gtpipe.sentis.graph.tracing import Call, Constant, Symbol, ancestors
from gtpipe.sentis.ops.declaration import replace_operands

_TESTS = {"greater", "greater_or_equal", "less", "less_or_equal", "equal", "is_nan", "is_inf", "bernoulli"}
_TESTS |= {"and_", "or_", "xor", "not_"}
_REARRANGING = {"copy", "cast", "transpose", "reshape", "squeeze", "unsqueeze", "expand", "pad", "split", "slice"}
_CHOOSING = _REARRANGING | {"min", "max", "clip", "relu", "max_pool", "set", "resize"}
_AVERAGING = {"add", "sum", "mean", "average_pool", "abs", "round", "floor", "ceil", "tril", "triu"}
_KEEPING_LEVELS = {"concat", "gather", "tile", "grid_sample", "depth_to_space", "space_to_depth", "tril", "triu"}
_KEEPING_LEVELS |= _REARRANGING | {"max_pool", "average_pool", "set", "resize", "round", "floor", "ceil"}
# A larger factor is taken for a change of units, as from metres to centimetres.
_MOST_GAIN = 99
# For each usual value of white, where white may end up for the image to count as merely darker or brighter.
_SCALES = {1: (0.2, 2.5), BYTE_SCALE: (16, 1024)}
# An image that reaches further below 0, as a share of its top, has had its mean taken away.
_MOST_UNDERSHOOT = 0.6
_NEUTRAL = {"add": 0, "sub": 0, "mul": 1, "div": 1}
_SHADES = np.array([0, 0.5, 1])


def is_test(symbol: Symbol) -> bool:
    """Whether it holds only 0 and 1."""
    if isinstance(symbol, Call) and symbol.op.name in _REARRANGING:
        return is_test(symbol.operands[0])
    return isinstance(symbol, Call) and symbol.op.name in _TESTS


def _constant(operand: object) -> Array | None:
    """The values of an operand that is the same for every capture, as far as that is plain to see."""
    if isinstance(operand, Call) and operand.op.name == "constant_of_shape":
        return np.asarray(operand.arguments["value"])
    if isinstance(operand, int | float):
        return np.asarray(operand)
    return operand.values if isinstance(operand, Constant) else None


def clip_bounds(result: Symbol, origin: Symbol) -> tuple[float, float] | None:
    """The bounds, perhaps infinite, if the result is `origin` held between them and nothing else."""
    low, high = -math.inf, math.inf
    while result is not origin:
        if not isinstance(result, Call) or not result.operands or result.rank != origin.rank:
            return None
        if (bounds := _bounds(result)) is None:
            return None
        low, high, result = max(low, bounds[0]), min(high, bounds[1]), result.operands[0]
    return (low, high) if low <= high else None


def _bounds(call: Call) -> tuple[float, float] | None:
    name, given, (x, *others) = call.op.name, call.arguments, call.operands
    other = given.get("b", others[0] if len(others) == 1 else None)
    values = _constant(other)
    number = values.item() if values is not None and values.size == 1 else None
    if name == "clip":
        return given["min"], given["max"]
    if name in ("min", "max") and number is not None:
        return (-math.inf, number) if name == "min" else (number, math.inf)
    changes_nothing = (
        name == "copy"
        or (name == "cast" and call.data_type is x.data_type)
        or (name == "transpose" and list(given["permutations"] or ()) == list(range(x.rank)))
        or (name in _NEUTRAL and given["a"] is x and number == _NEUTRAL[name])
        or changed_axes(call) == set()
    )
    return (-math.inf, math.inf) if changes_nothing else None


def keeps_meaning(result: Symbol, origin: Symbol, *, is_code: bool) -> bool:
    """Whether the result's values are still in the units of `origin`, and along its axes.

    A code, such as an id, can only be kept or blanked. A quantity may also be averaged, offset and scaled a little.
    """
    gains: dict[Symbol, float] = {origin: 1.0}
    for symbol in ancestors([result], stop_at=[origin]):
        if symbol is not origin and isinstance(symbol, Call) and (gain := _gain(symbol, gains, is_code)):
            gains[symbol] = gain
    return 1 / _MOST_GAIN <= gains.get(result, 0) <= _MOST_GAIN


def _gain(call: Call, gains: Mapping[Symbol, float], is_code: bool) -> float:
    """The factor by which the call's result has the original values in it; 0 if it is something else."""
    name, given = call.op.name, call.arguments
    highest = max((gains.get(each, 0) for each in _value_operands(call)), default=0)
    if not highest or (name == "slice" and min(given["steps"] or [1]) < 0):
        return 0
    if name in _CHOOSING or name == "where" or (name in _AVERAGING and not is_code):
        return highest
    if name in ("mul", "div"):
        x, factor = given["a"], given["b"]
        x, factor = (factor, x) if name == "mul" and factor in gains else (x, factor)
        if x not in gains or factor in gains:
            return 0
        if (values := _constant(factor)) is None:
            return highest
        if values.min() < 0 or not values.any() or (is_code and not np.isin(values, (0, 1)).all()):
            return 0
        return float(highest * values.max() if name == "mul" else highest / values.max())
    if is_code:
        return 0
    if name == "sub":
        return 0 if gains.get(given["b"]) == highest else gains.get(given["a"], 0)
    return highest * max(_weight(call) or 0, 0) if name == "conv" else 0


def _value_operands(call: Call) -> Sequence[Symbol]:
    """The operands whose values can be in the result: all but the condition of `where`."""
    return call.operands[1:] if call.op.name == "where" else call.operands


def _weight(call: Call) -> float | None:
    """What a convolution or a matrix product with constant weights multiplies a flat image by."""
    if not isinstance(weights := call.operands[1], Constant):
        return None
    outputs = 1 if weights.rank == 1 else weights.values.shape[0 if call.op.name == "conv" else -1]
    return float(weights.values.sum() / outputs)


def full_scale_of(result: Symbol, images: Mapping[Symbol, float | None], others: set[Symbol]) -> float | None:
    """Whether the result is an image of 0 to 1 or of 0 to 255, going by what becomes of black, grey and white.

    `images` gives each input image's value of white. The `others` are the remaining inputs.
    """
    shades: dict[Symbol, Array] = dict.fromkeys(others, np.ones(3))
    shades |= {symbol: _SHADES * (scale or np.nan) for symbol, scale in images.items()}
    symbols = ancestors([result], stop_at=set(shades))
    if images.keys().isdisjoint(symbols):
        return None
    with np.errstate(all="ignore"):
        for symbol in symbols:
            if symbol not in shades:
                shades[symbol] = np.broadcast_to(_shades(symbol, shades), 3).astype(np.float32)
    low, high = shades[result].min(), shades[result].max()
    fitting = (scale for scale, (least, most) in _SCALES.items() if least <= high <= most)
    return next(fitting, None) if low >= -_MOST_UNDERSHOOT * high else None


def _is_marker(symbol: Symbol) -> bool:
    """Whether it holds only NaN and infinities, which mark values and are no shade."""
    if isinstance(symbol, Call) and symbol.op.name == "where":
        return all(map(_is_marker, _value_operands(symbol)))
    return isinstance(symbol, Constant) and not np.isfinite(symbol.values).any()


def _shades(symbol: Symbol, shades: Mapping[Symbol, Array]) -> Array | float:
    """The symbol's typical value where the images are black, grey and white. NaN if there is no telling."""
    if (values := _constant(symbol)) is not None and values.size:
        return float(values.mean())
    if not isinstance(symbol, Call):
        return 1.0  # a capture's single value, which is taken for a gain
    name, given, operands = symbol.op.name, symbol.arguments, [shades[each] for each in symbol.operands]
    if name in _TESTS:
        return 0.5
    if name.startswith("random_"):
        return float(given["mean"] if "mean" in given else (given["low"] + given["high"]) / 2)
    if name in ("where", "concat"):
        finite = [shades[each] for each in _value_operands(symbol) if not _is_marker(each)]
        return np.asarray(np.max(finite, axis=0)) if finite else np.nan
    if name in _KEEPING_LEVELS:
        return operands[0]
    if name == "scale_bias":
        return np.asarray(operands[0] * operands[1] + operands[2])
    if symbol.op.elementwise:
        return np.asarray(symbol.op.reference(*(replace_operands(each, shades.get) for each in given.values())))
    if name in ("conv", "dense", "mat_mul"):
        return np.asarray(operands[0] * (_weight(symbol) or np.nan) + sum(operands[2:]))
    if name in ("reduce_max", "reduce_min", "reduce_mean"):
        is_of_all_pixels = sum(not (length.is_value and length.value == 1) for length in symbol.shape) < 2
        return float(getattr(np, name.removeprefix("reduce_"))(operands[0])) if is_of_all_pixels else operands[0]
    if name == "reduce_sum" and given["axes"]:
        lengths = [symbol.operands[0].shape[axis] for axis in given["axes"]]
        return operands[0] * math.prod(length.value if length.is_value else np.nan for length in lengths)
    return np.nan
