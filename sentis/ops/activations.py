"""Activation functions."""

import functools
import math
from typing import Any

import numpy as np

from gtpipe.sentis.graph.expr import Expr, clamp, maximum, minimum, where
from gtpipe.sentis.graph.functions import absolute, erf, exp, expm1, log1p, sigmoid
from gtpipe.sentis.ops.declaration import Floats, Result, op, require
from gtpipe.sentis.ops.elementwise import elementwise, erf_numpy, pointwise
from gtpipe.sentis.ops.movement import broadcasts_to
from gtpipe.sentis.storage import HostArray


def _leaky(x: Expr, alpha: Expr) -> Expr:
    return where(x < 0.0, alpha * x, x)


def _leaky_numpy(x: HostArray, alpha: HostArray | float) -> Any:
    return np.where(x < 0, alpha * x, x)


def _elu(x: Expr, alpha: Expr) -> Expr:
    return where(x > 0.0, x, alpha * expm1(x))


def _elu_numpy(x: HostArray, alpha: float) -> Any:
    return np.where(x > 0, x, alpha * np.expm1(x))


_activation = functools.partial(elementwise, family=__name__)
_EXACT = "\n\nUnlike Unity's, it is exact for infinities and for very small and very large values."

# fmt: off
_activation("relu", "Relu", [Floats], lambda x: maximum(x, 0.0), lambda x: np.maximum(x, 0), "max(x, 0)." + _EXACT)
_activation("relu6", None, [Floats], lambda x: clamp(x, 0.0, 6.0), lambda x: np.clip(x, 0, 6),
            "x held between 0 and 6." + _EXACT)
_activation("leaky_relu", "LeakyRelu", [Floats, float], _leaky, _leaky_numpy,
            "x, or alpha * x where x is negative." + _EXACT)
_activation("thresholded_relu", "ThresholdedRelu", [Floats, float], lambda x, alpha: where(x > alpha, x, 0.0),
            lambda x, alpha: np.where(x > alpha, x, 0), "x where x > alpha, else 0.")
_activation("shrink", "Shrink", [Floats, float, float],
            lambda x, bias, lambd: where(x < -lambd, x + bias, where(x > lambd, x - bias, 0.0)),
            lambda x, bias, lambd: np.select([x < -lambd, x > lambd], [x + bias, x - bias]),
            "x + bias below -lambd, x - bias above lambd, else 0.")

_activation("elu", "Elu", [Floats, float], _elu, _elu_numpy, "x where x > 0, else alpha * (exp(x) - 1).")
_activation("selu", "Selu", [Floats, float, float], lambda x, alpha, gamma: gamma * _elu(x, alpha),
            lambda x, alpha, gamma: gamma * _elu_numpy(x, alpha), "gamma * elu(x, alpha).")
_activation("celu", "Celu", [Floats, float], lambda x, alpha: maximum(x, 0.0) + minimum(alpha * expm1(x / alpha), 0.0),
            lambda x, alpha: np.maximum(x, 0) + np.minimum(alpha * np.expm1(x / alpha), 0),
            "max(0, x) + min(0, alpha * (exp(x / alpha) - 1)).")
_activation("gelu", "Gelu", [Floats], lambda x: x * 0.5 * (erf(x * math.sqrt(0.5)) + 1.0),
            lambda x: x / 2 * (1 + erf_numpy(x / math.sqrt(2))), "x * (1 + erf(x / sqrt(2))) / 2.")

_activation("sigmoid", "Sigmoid", [Floats], sigmoid, lambda x: 1 / (1 + np.exp(-x)), "1 / (1 + exp(-x)).")
_activation("swish", "Swish", [Floats], lambda x: x / (exp(-x) + 1.0), lambda x: x / (1 + np.exp(-x)),
            "x * sigmoid(x).")
_activation("hard_sigmoid", "HardSigmoid", [Floats, float, float],
            lambda x, alpha, beta: clamp(alpha * x + beta, 0.0, 1.0),
            lambda x, alpha, beta: np.clip(alpha * x + beta, 0, 1), "alpha * x + beta, held between 0 and 1.")
_activation("hard_swish", "HardSwish", [Floats], lambda x: x * clamp(x * (1 / 6) + 0.5, 0.0, 1.0),
            lambda x: x * np.clip(x / 6 + 0.5, 0, 1), "x * hard_sigmoid(x, 1/6, 1/2).")
_activation("softplus", "Softplus", [Floats], lambda x: log1p(exp(-absolute(x))) + maximum(x, 0.0),
            lambda x: np.logaddexp(x, 0), "log(1 + exp(x)).")
_activation("softsign", "Softsign", [Floats], lambda x: x / (absolute(x) + 1.0), lambda x: x / (1 + abs(x)),
            "x / (1 + |x|).")
# fmt: on


@op("PRelu", lambda x, slope: _leaky_numpy(x, slope), elementwise=True)
def p_relu(x: Floats, slope: Floats) -> Result:
    """x, or slope * x where x is negative."""
    require(broadcasts_to(slope.shape, x.shape), "slope", f"broadcast to {x!r}", slope)
    return Result(x.data_type, x.shape, pointwise(_leaky, [x, slope]).element)
