"""Float32 functions as expressions: they vectorise, and round alike on both backends.

The polynomials are minimax fits, lowest power first. Each function is within 5 units in the last place.
"""

import math
from collections.abc import Sequence

from gtpipe.sentis.graph.expr import INT_MAX, INT_MIN, Expr, Type, Value, clamp, constant, make, primitive, where

_EXP = (0.49999997, 0.1666652, 0.041666936, 0.008368751, 0.0013904799)
_LOG = (-0.5, 0.33333337, -0.25000784, 0.20000789, -0.16624081, 0.14211465, -0.13164136, 0.1269917, -0.0754652)
_TWICE_ATANH = (0.6666677, 0.3997792, 0.29863125)
_ERF_ABOVE = (1.1283791, 0.1875599, 0.05244457, 0.0036617809, 0.00028582566, 2.1167477e-06)
_ERF_BELOW = (1.0, 0.49955353, 0.11299795, 0.014760561, 0.0011433193, 3.8826674e-05)
_TANH_ABOVE = (1.0, 0.13424617, 0.003547663, 2.1482772e-05, 1.46100625e-08)
_TANH_BELOW = (1.0, 0.46757942, 0.026074266, 0.00033714512, 8.280066e-07)
_SINH = tuple(1 / math.factorial(power) for power in (3, 5, 7, 9))
_SIN = (-0.16666651, 0.008331905, -0.00019480799)
_COS = (1.0, -0.5, 0.041666605, -0.0013886236, 2.4342404e-05)
_ASIN = (0.16666733, 0.074959785, 0.045395307, 0.024514962, 0.041640837)
_ATAN = (-0.33333153, 0.19993718, -0.1421028, 0.10662071, -0.07542485, 0.043085206, -0.016284494, 0.0028987515)

# Constants in parts, so that a multiple of one can be subtracted without losing bits.
_LN2 = (0.693359375, math.log(2) - 0.693359375)
_HALF_PI = (1.5707963705062866, -4.371138828673793e-08, -1.7151245100058819e-15)
# Adding this rounds a small float to an integer, and leaves that number in the sum's low bits.
_ROUNDER = 1.5 * 2**23


def fma(a: Value, b: Value, c: Value) -> Expr:
    """Compute a * b + c, rounded once."""
    return primitive("fma", a, b, c)


def absolute(x: Expr) -> Expr:
    return primitive("abs", x) if x.type is Type.FLOAT else where(x < 0, -x, x)


def sqrt(x: Expr) -> Expr:
    return primitive("sqrt", x)


def floor(x: Expr) -> Expr:
    return primitive("floor", x)


def reinterpret(value: Expr) -> Expr:
    """Read a Float's bits as an Int, or an Int's as a Float."""
    if value.op == "reinterpret":
        return value.args[0]
    return make("reinterpret", Type.INT if value.type is Type.FLOAT else Type.FLOAT, (value,))


def _library(function: str, rarely: Expr, usual: Expr, *operands: Expr) -> Expr:
    """Give `usual`, or where `rarely` holds call the C library's function of that name, which is slow."""
    return make("library", Type.FLOAT, (rarely, usual, *operands), function)


def _polynomial(x: Expr, coefficients: Sequence[float]) -> Expr:
    total = constant(coefficients[-1], Type.FLOAT)
    for coefficient in coefficients[-2::-1]:
        total = fma(total, x, coefficient)
    return total


def _odd(x: Expr, coefficients: Sequence[float]) -> Expr:
    """Compute x + c0 x^3 + c1 x^5 + ..."""
    return fma(x * (x * x), _polynomial(x * x, coefficients), x)


def _flip_sign(value: Expr, bits: Expr) -> Expr:
    """Negate `value` where the top bit of `bits` is set."""
    return reinterpret(reinterpret(value) ^ (bits & INT_MIN))


def _with_sign(magnitude: Expr, x: Expr) -> Expr:
    return _flip_sign(magnitude, reinterpret(x))


def _exp_parts(x: Expr, tail: Expr | None = None) -> tuple[Expr, Expr]:
    """Find the integer n and the small p for which exp(x + tail) is 2^n (1 + p)."""
    x = clamp(x, -104.0, 90.0)
    rounded = fma(x, 1 / math.log(2), _ROUNDER)
    n = rounded - _ROUNDER
    rest = fma(n, -_LN2[0], x)
    rest = fma(n, -_LN2[1], rest) if tail is None else rest + fma(n, -_LN2[1], tail)
    return reinterpret(rounded) - 0x4B400000, fma(rest * rest, _polynomial(rest, _EXP), rest)


def _scaled(n: Expr, p: Expr) -> Expr:
    """Compute 2^n (1 + p) in two steps, so that it overflows and underflows as it should."""
    half = n >> 1
    first = reinterpret((half + 127) << 23)
    return fma(p, first, first) * reinterpret((n - half + 127) << 23)


def exp(x: Expr) -> Expr:
    return _scaled(*_exp_parts(x))


def expm1(x: Expr) -> Expr:
    n, p = _exp_parts(x)
    return where(n.eq(0), p, _scaled(n, p) - 1.0)


def _log_parts(x: Expr) -> tuple[Expr, Expr]:
    """Find the integer n and the m in [sqrt(1/2), sqrt(2)) for which a positive x is 2^n m."""
    subnormal = x < 2.0**-126
    bits = reinterpret(where(subnormal, x * 2.0**23, x))
    n = (bits - 0x3F3504F3) >> 23
    return n.to(Type.FLOAT) - where(subnormal, 23.0, 0.0), reinterpret(bits - (n << 23))


def _log_extremes(x: Expr, usual: Expr) -> Expr:
    """Give `usual`, except where x is not positive or not finite and its logarithm is a special value."""
    return where(x > 0.0, where(x < math.inf, usual, x), where(x.eq(0.0), -math.inf, math.nan))


def log(x: Expr) -> Expr:
    n, m = _log_parts(x)
    f = m - 1.0
    return _log_extremes(x, fma(n, _LN2[0], fma(f * f, _polynomial(f, _LOG), n * _LN2[1]) + f))


def log1p(x: Expr) -> Expr:
    rounded = x + 1.0
    lost = (x - (rounded - 1.0)) / rounded
    return log(rounded) + where(lost.eq(lost), lost, 0.0)


def _long_log(x: Expr) -> tuple[Expr, Expr]:
    """Compute log(x) as the sum of two floats, from log(m) = 2 atanh((m - 1) / (m + 1))."""
    n, m = _log_parts(x)
    above, below = m - 1.0, m + 1.0
    inverse = 1.0 / below
    s = above * inverse
    s_tail = fma(-s, m - (below - 1.0), fma(-s, below, above)) * inverse
    whole, square = n * _LN2[0], s * s
    head = fma(s, 2.0, whole)
    series = fma(s * square, _polynomial(square, _TWICE_ATANH), s_tail * fma(square, 2.0, 2.0))
    tail = fma(s, 2.0, whole - head) + fma(n, _LN2[1], series)
    total = head + tail
    return _log_extremes(x, total), tail - (total - head)


def power(a: Expr, b: Expr) -> Expr:
    """Raise a to the power b, with the special cases of C's pow."""
    size = absolute(a)
    head, tail = _long_log(size)
    exponent = b * head
    exponent_tail = where(absolute(exponent) < 128.0, fma(b, tail, fma(b, head, -exponent)), 0.0)
    result = _scaled(*_exp_parts(exponent, exponent_tail))
    result = where(b.eq(0.0) | a.eq(1.0) | (size.eq(1.0) & b.eq(b)), 1.0, result)
    is_integer = floor(b).eq(b)
    result = where(is_integer & floor(b * 0.5).ne(b * 0.5), _with_sign(result, a), result)
    return where((a < 0.0) & (a > -math.inf) & ~is_integer, math.nan, result)


def _saturating(x: Expr, above: Sequence[float], below: Sequence[float], limit: float) -> Expr:
    """Evaluate an odd rational function that is exactly 1 from `limit` on."""
    size, square = absolute(x), x * x
    ratio = size * _polynomial(square, above) / _polynomial(square, below)
    return _with_sign(where((size >= limit) | (ratio > 1.0), 1.0, ratio), x)


def erf(x: Expr) -> Expr:
    return _saturating(x, _ERF_ABOVE, _ERF_BELOW, 3.8325)


def tanh(x: Expr) -> Expr:
    return _saturating(x, _TANH_ABOVE, _TANH_BELOW, 8.317766)


def sigmoid(x: Expr) -> Expr:
    return 1.0 / (exp(-x) + 1.0)


def _half_exp(x: Expr) -> Expr:
    n, p = _exp_parts(absolute(x))
    return _scaled(n - 1, p)


def cosh(x: Expr) -> Expr:
    return _half_exp(x) + 0.25 / _half_exp(x)


def sinh(x: Expr) -> Expr:
    return where(absolute(x) < 1.0, _odd(x, _SINH), _with_sign(_half_exp(x) - 0.25 / _half_exp(x), x))


def _log1p_or_log_twice(x: Expr, usual: Expr) -> Expr:
    """Compute log1p(usual), or its limit log(2 x) where x is too large to square."""
    large = x > 1e9
    return log1p(where(large, x, usual)) + where(large, math.log(2), 0.0)


def asinh(x: Expr) -> Expr:
    size = absolute(x)
    return _with_sign(_log1p_or_log_twice(size, size + x * x / (sqrt(fma(x, x, 1.0)) + 1.0)), x)


def acosh(x: Expr) -> Expr:
    return _log1p_or_log_twice(x, x - 1.0 + sqrt(x - 1.0) * sqrt(x + 1.0))


def atanh(x: Expr) -> Expr:
    size = absolute(x)
    return _with_sign(log1p((size + size) / (1.0 - size)) * 0.5, x)


def _quadrant(x: Expr) -> tuple[Expr, Expr, Expr]:
    """Reduce an angle: return the low bits of its nearest number of right angles, and sine and cosine of the rest."""
    rounded = fma(x, 2 / math.pi, _ROUNDER)
    for part in _HALF_PI:
        x = fma(rounded - _ROUNDER, -part, x)
    return reinterpret(rounded), _odd(x, _SIN), _polynomial(x * x, _COS)


def _unless_huge(name: str, x: Expr, usual: Expr) -> Expr:
    """Give `usual`, or the C library's result for an angle that `_quadrant` cannot reduce accurately."""
    return _library(name, absolute(x) > 1e5, usual, x)


def _sine(quadrant: Expr, sine: Expr, cosine: Expr) -> Expr:
    return _flip_sign(where((quadrant & 1).eq(0), sine, cosine), quadrant << 30)


def sin(x: Expr) -> Expr:
    return _unless_huge("sin", x, _sine(*_quadrant(x)))


def cos(x: Expr) -> Expr:
    quadrant, sine, cosine = _quadrant(x)
    return _unless_huge("cos", x, _sine(quadrant + 1, sine, cosine))


def tan(x: Expr) -> Expr:
    quadrant, sine, cosine = _quadrant(x)
    even = (quadrant & 1).eq(0)
    return _unless_huge("tan", x, where(even, sine, -cosine) / where(even, cosine, sine))


def _arcsine(x: Expr) -> tuple[Expr, Expr]:
    """Return whether |x| is at most 1/2, and an angle: there asin |x|, and elsewhere acos |x| / 2."""
    size = absolute(x)
    small = size <= 0.5
    return small, _odd(where(small, size, sqrt(fma(size, -0.5, 0.5))), _ASIN)


def asin(x: Expr) -> Expr:
    small, angle = _arcsine(x)
    return _with_sign(where(small, angle, fma(angle, -2.0, _HALF_PI[0]) + _HALF_PI[1]), x)


def acos(x: Expr) -> Expr:
    small, angle = _arcsine(x)
    return where(small, math.pi / 2 - _with_sign(angle, x), where(x < 0.0, fma(angle, -2.0, math.pi), angle + angle))


def atan(x: Expr) -> Expr:
    size = absolute(x)
    angle = _odd(where(size > 1.0, 1.0 / size, size), _ATAN)
    return _with_sign(where(size > 1.0, math.pi / 2 - angle, angle), x)


def remainder(a: Expr, b: Expr) -> Expr:
    """Compute the exact remainder, with the sign of a. For Ints it is 0 where b is 0."""
    if a.type is Type.INT:
        return where(b.eq(0), 0, a - a / b * b)
    above, below = absolute(a), absolute(b)
    quotient = floor(above / below)
    # A quotient that was rounded up to an integer is one too large.
    quotient = where(fma(-quotient, below, above) < 0.0, quotient - 1.0, quotient)
    hard = ~((quotient < 2.0**23) & (below < math.inf))
    return _library("fmod", hard, _with_sign(fma(-quotient, below, above), a), a, b)


def shift_right_unsigned(x: Expr, count: int) -> Expr:
    return (x >> count) & (INT_MAX >> (count - 1))
