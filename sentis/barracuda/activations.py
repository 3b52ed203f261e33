"""Barracuda's methods that compute each value from the values at the same place, and softmax."""

import functools
import math
from collections.abc import Sequence
from typing import Any

from gtpipe._enums import NamedEnum
from gtpipe.sentis.barracuda.declaration import METHODS, as_image, as_matrix, method, number, shape_of, shaped
from gtpipe.sentis.ops import OPS
from gtpipe.sentis.ops.declaration import Builder, Floats, Operand, require

_TANH_SATURATES = 8.317766
_AS_IN_SENTIS = """abs acos acosh asin asinh atan atanh ceil cos cosh elu exp floor leaky_relu log neg reciprocal relu
    relu6 selu sigmoid sin sinh sqrt swish tan"""

METHODS.update({name: OPS[name] for name in _AS_IN_SENTIS.split()})


class FusedActivation(NamedEnum):
    """The activation that ends a convolution or `dense`."""

    NONE = 0
    RELU = 1
    TANH = 3
    SIGMOID = 4
    RELU6 = 6
    SWISH = 9
    NEG = 101
    SQRT = 111
    EXP = 113
    LOG = 114
    ACOS = 200
    ACOSH = 201
    ASIN = 202
    ASINH = 203
    ATAN = 204
    ATANH = 205
    COS = 206
    COSH = 207
    SIN = 208
    SINH = 209
    TAN = 210


def activated(ops: Builder, x: Operand, activation: FusedActivation) -> Any:
    """Apply a fused activation."""
    return x if activation is FusedActivation.NONE else METHODS[activation.name.lower()](ops, x)


@method
def tanh(ops: Builder, x: Floats) -> Any:
    """The hyperbolic tangent: exactly 1 or -1 from a magnitude of 8.317766."""
    return ops.where(ops.greater_or_equal(ops.abs(x), number(ops, _TANH_SATURATES)), ops.sign(x), ops.tanh(x))


@method
def clip(ops: Builder, x: Floats, min: float, max: float) -> Any:
    """x held between min and max. The lower bound is tested first."""
    return ops.where(ops.less(x, number(ops, min)), number(ops, min), ops.clip(x, -math.inf, max))


@method
def p_relu(ops: Builder, x: Floats, s: Floats) -> Any:
    """x where it is not negative, else x * s: one slope, or one for each value of a sample."""
    shape, slopes = shape_of(x), shape_of(s)
    if slopes.length == 1:
        return ops.p_relu(x, shaped(ops, s, []))
    fits = slopes.flat_width == shape.flat_width and slopes.batch in (1, shape.batch)
    require(fits, "s", f"have one slope, or one for each of the {shape.flat_width} values of a sample", s)
    return shaped(ops, ops.p_relu(as_matrix(ops, "x", x), as_matrix(ops, "s", s)), x.sizes)


@method
def scale_bias(ops: Builder, x: Floats, s: Floats, b: Floats) -> Any:
    """x * s + b. s and b hold one value, one for each channel, or one for each of x."""
    x, count = as_image(ops, "x", x), shape_of(s).length
    require(s.sizes == b.sizes, "b", f"have the shape of 's', {s.shape}", b)
    if shape_of(s) == shape_of(x):
        sizes = x.sizes
    else:
        require(count in (1, x.sizes[-1]), "s", f"have 1 value, {x.sizes[-1]} values or the shape of {x!r}", s)
        sizes = (count,)
    return ops.add(ops.mul(x, shaped(ops, s, sizes)), shaped(ops, b, sizes))


@method
def softmax(ops: Builder, x: Floats) -> Any:
    """Over all values of each sample. The result is (n, flat_width)."""
    return ops.softmax(as_matrix(ops, "x", x), -1)


@method
def log_softmax(ops: Builder, x: Floats) -> Any:
    """Over all values of each sample. The result is (n, flat_width)."""
    return ops.log_softmax(as_matrix(ops, "x", x), -1)


def _folded(ops: Builder, name: str, tensors: Sequence[Operand]) -> Any:
    """Combine a list of tensors from the left with the Sentis op of that name."""
    require(len(tensors) > 0, "tensors", "hold at least one tensor", tensors)
    images = [as_image(ops, "tensors", tensor) for tensor in tensors]
    combine = getattr(ops, name)
    if name in ("min", "max"):  # which take a list in Sentis too
        return combine(images)
    return functools.reduce(combine, images[1:], ops.copy(images[0]))


def _declare_fold(name: str, doc: str) -> None:
    def rule(ops: Builder, tensors: Sequence[Floats]) -> Any:
        return _folded(ops, name, tensors)

    rule.__name__, rule.__doc__ = name, f"{doc} of a list, from the left. Dims of 1 repeat."
    method(rule)


_declare_fold("add", "The sum")
_declare_fold("sub", "The difference")
_declare_fold("mul", "The product")
_declare_fold("div", "The quotient")
_declare_fold("min", "The minimum")
_declare_fold("max", "The maximum")


@method
def _pow(ops: Builder, x: Floats | Sequence[Floats], alpha: float | None = None) -> Any:
    """A tensor to the power `alpha`, or a list as `(a ** b) ** c`."""
    if isinstance(x, Operand):
        require(alpha is not None, "alpha", "be a number when 'x' is one tensor", alpha)
        return ops.pow(x, number(ops, alpha or 0.0))
    require(alpha is None, "alpha", "be left out when 'x' is a list", alpha)
    return _folded(ops, "pow", x)
