"""Ops that make a tensor from plain numbers."""

import numbers
from collections.abc import Sequence
from typing import Annotated, Any

import numpy as np

from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.expr import INT_MAX, INT_MIN, Type, parameter
from gtpipe.sentis.ops.declaration import Result, op, require


class _IntOrFloat:
    """The annotation rule of a number whose Python type picks the overload: 1 is an Int, and 1.0 a Float."""

    def accept(self, value: Any) -> float | None:
        if isinstance(value, bool) or not isinstance(value, numbers.Real):
            return None
        real = float(value)  # which refuses an int too large for either type
        return int(value) if isinstance(value, numbers.Integral) else real

    def describe(self, plural: bool) -> str:
        return "numbers" if plural else "a number"


_Number = Annotated[float, _IntOrFloat()]


def require_int32(**values: float) -> None:
    """Raise unless each named argument fits in an int32."""
    for name, value in values.items():
        require(INT_MIN <= value <= INT_MAX, name, "fit in 32 bits", value)


def _data_type(**values: float) -> DataType:
    if not all(isinstance(value, int) for value in values.values()):
        return DataType.FLOAT
    require_int32(**values)
    return DataType.INT


def _range_length(start: float, limit: float, delta: float) -> float:
    """Count a range's values in float32, as Unity does."""
    with np.errstate(all="ignore"):
        span = limit - start if isinstance(limit - start, int) else np.float32(limit) - np.float32(start)
        return float(np.maximum(np.ceil(np.float32(span) / np.float32(delta)), 0))


def _range_numpy(start: float, limit: float, delta: float) -> Any:
    dtype = _data_type(start=start, limit=limit, delta=delta).dtype
    return np.arange(int(_range_length(start, limit, delta)), dtype=dtype) * delta + start


@op("Range", _range_numpy)
def _range(start: _Number, limit: _Number, delta: _Number) -> Result:
    """start, start + delta, ... up to but not including limit. Int if all three are ints, else Float."""
    data_type = _data_type(start=start, limit=limit, delta=delta)
    require(delta != 0, "delta", "not be 0", delta)
    length = _range_length(start, limit, delta)
    require(length <= INT_MAX, "limit", f"be at most {INT_MAX} steps of {delta} from {start}", limit)
    type = Type.of(data_type)
    return Result(
        data_type, [int(length)], lambda index: index[0].to(type) * parameter(delta, type) + parameter(start, type)
    )


@op("ConstantOfShape", lambda x, value: np.full(x, value))
def constant_of_shape(x: Sequence[int], value: _Number) -> Result:
    """A tensor of the shape x that is `value` everywhere: Int for an int, Float for a float."""
    require(all(size >= 0 for size in x), "x", "hold no negative length", x)
    data_type = _data_type(value=value)
    return Result(data_type, x, lambda index: parameter(value, Type.of(data_type)))
