"""Arithmetic, comparisons, activations and casts."""

import math
from collections.abc import Sequence
from typing import Any, Literal

import numpy as np

from gtpipe.sentis.enums import DataType
from gtpipe.sentis.models.folding import Known
from gtpipe.sentis.models.operators.declaration import alias, operator, same_as_ops
from gtpipe.sentis.ops.declaration import Builder, Floats, Ints, Numbers, Operand

same_as_ops("Add Sub Mul Div Abs Neg Sign Sum Mean Ceil Floor Round Sqrt Reciprocal Exp Log Erf IsNaN IsInf")
same_as_ops("Sin Cos Tan Asin Acos Atan Sinh Cosh Tanh Asinh Acosh Atanh")
same_as_ops("Relu LeakyRelu PRelu ThresholdedRelu Shrink Elu Selu Celu Sigmoid HardSigmoid HardSwish Softplus Softsign")
same_as_ops("Equal Greater GreaterOrEqual Less LessOrEqual And Or Xor Not Min Max Where", narrow=True)
for _name in ("And", "Or", "Xor"):
    alias(f"Bitwise{_name}", _name)


@operator("BitwiseNot")
def _bitwise_not(ops: Builder, x: Ints) -> Any:
    return ops.xor(x, Known(-1))


@operator("Pow")
def _pow(ops: Builder, x: Floats, y: Numbers) -> Any:
    # Normalisations and GELU's approximation are exported with these, and a general power is far slower.
    if isinstance(y, Known) and y.values.size == 1 and y.rank <= x.rank and y.values.item() in (2, 3):
        return ops.square(x) if y.values.item() == 2 else ops.mul(ops.square(x), x)
    return ops.pow(x, y)


@operator("Mod", narrow=True)
def _mod(ops: Builder, a: Numbers, b: Numbers, *, fmod: bool = False) -> Any:
    if fmod or a.data_type is DataType.INT:
        return ops.f_mod(a, b) if fmod else ops.mod(a, b)
    rest, zero = ops.f_mod(a, b), Known(0.0)
    has_other_sign = ops.less(ops.mul(ops.sign(rest), ops.sign(b)), zero)
    return ops.where(has_other_sign, ops.add(rest, b), rest)


@operator("Clip", narrow=True)
def _clip(ops: Builder, x: Numbers, min: Numbers | float | None = None, max: Numbers | float | None = None) -> Any:
    x = x if min is None else ops.max([x, Known.typed_as(x, min)])
    return x if max is None else ops.min([x, Known.typed_as(x, max)])


@operator("Gelu")
def _gelu(ops: Builder, x: Floats, *, approximate: Literal["none", "tanh"] = "none") -> Any:
    if approximate == "none":
        return ops.gelu(x)
    inner = ops.mul(ops.add(x, ops.mul(ops.mul(ops.square(x), x), 0.044715)), math.sqrt(2 / math.pi))
    return ops.mul(ops.mul(x, 0.5), ops.add(ops.tanh(inner), 1.0))


@operator("Swish")
def _swish(ops: Builder, x: Floats, *, alpha: float = 1.0) -> Any:
    return ops.swish(x) if alpha == 1 else ops.mul(x, ops.sigmoid(ops.mul(x, alpha)))


@operator("Mish")
def _mish(ops: Builder, x: Floats) -> Any:
    return ops.mul(x, ops.tanh(ops.softplus(x)))


@operator("ImageScaler")
def _image_scaler(ops: Builder, x: Floats, *, scale: float = 1.0, bias: Sequence[float] = (0.0,)) -> Any:
    return ops.add(ops.mul(x, scale), Known(np.reshape(bias, (-1, 1, 1))))


@operator("Identity", narrow=True)
def _identity(ops: Builder, x: Numbers) -> Any:
    return x


@operator("Dropout", outputs=2, inert=["seed"])
def _dropout(ops: Builder, x: Floats, ratio: Floats | float | None = None) -> Any:
    """Outside training it drops nothing. The input that turns training on is refused."""
    return [x, ops.constant_of_shape(x.sizes, 1)]


def as_type(ops: Builder, x: Operand, data_type: DataType) -> Any:
    return x if x.data_type is data_type else ops.cast(x, data_type)


# The loader names the type in `to`. The other attributes are for floats of 8 bits, which are refused.
@operator("Cast", narrow=True, inert=["saturate", "round_mode"])
def _cast(ops: Builder, x: Numbers, like: Numbers | None = None, *, to: str) -> Any:
    dtype = np.dtype(to)
    if dtype.kind == "b":
        return ops.not_(ops.equal(x, Known.typed_as(x, 0)))
    x = as_type(ops, x, DataType.FLOAT if dtype.kind == "f" else DataType.INT)
    if dtype.kind == "f" or dtype.itemsize >= 4:
        return x
    lowest = Known(np.iinfo(dtype).min)
    return ops.add(ops.and_(ops.sub(x, lowest), Known(256**dtype.itemsize - 1)), lowest)


alias("CastLike", "Cast")
