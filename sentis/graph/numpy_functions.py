"""The functions of NumPy that take traced tensors, such as `np.exp(x)` and `np.where(x > 0, x, 0)`."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from typing import TYPE_CHECKING, Any

import numpy as np

from gtpipe.errors import ArgumentTypeError
from gtpipe.sentis.graph import arithmetic
from gtpipe.sentis.graph.arithmetic import FLOAT, INT, Axes, axes_in, promoted, truth

if TYPE_CHECKING:
    from gtpipe.sentis.graph.tracing import Symbol

_Function = Callable[..., "Symbol"]
OTHER_WAYS = 'Use an op instead; or set "numpy": True, and the function gets real arrays.'


def _of_floats(name: str, *arguments: Any) -> _Function:
    return lambda x: x.astype(FLOAT).apply(name, *arguments)


def _rounding(name: str) -> _Function:
    return lambda x: x if x.data_type is INT else x.apply(name)


def _logical(combine: arithmetic.Binary) -> _Function:
    return lambda a, b: combine(truth(a, b), truth(b, a))


def _method(name: str) -> _Function:
    return lambda a, axis=None, *, keepdims=False: getattr(a, name)(axis, keepdims=keepdims)


def _clip(a: Any, a_min: Any = None, a_max: Any = None) -> "Symbol":
    return arithmetic.clip(a, a_min, a_max)


def concatenate(arrays: Sequence[Any], axis: int = 0) -> "Symbol":
    first, *others = promoted(*arrays)
    return first.apply_to_list("concat", others, axis)


def stack(arrays: Sequence[Any], axis: int = 0) -> "Symbol":
    """Stack tensors of one shape along a new axis."""
    return concatenate([each.apply("unsqueeze", [axis]) for each in promoted(*arrays)], axis)


def _moveaxis(a: "Symbol", source: int, destination: int) -> "Symbol":
    (old,), (new,) = axes_in([source], a.rank), axes_in([destination], a.rank)
    others = [axis for axis in range(a.rank) if axis != old]
    return a.transpose(*others[:new], old, *others[new:])


def _flip(m: "Symbol", axis: Axes = None) -> "Symbol":
    flipped = axes_in(axis, m.rank)
    return m[tuple(slice(None, None, -1 if each in flipped else 1) for each in range(m.rank))]


def _norm(x: "Symbol", *, axis: Axes = None, keepdims: bool = False) -> "Symbol":
    return (x.astype(FLOAT) ** 2).sum(axis, keepdims=keepdims).sqrt()


_ARITHMETIC = "add subtract multiply divide floor_divide remainder power matmul negative minimum maximum where"
_ARITHMETIC += " less less_equal greater greater_equal equal not_equal"
_ARITHMETIC += " bitwise_and bitwise_or bitwise_xor invert left_shift right_shift"
_OF_FLOATS = "sqrt exp log sin cos tan sinh cosh tanh arcsin arccos arctan arcsinh arccosh arctanh"
_REDUCTIONS = "sum mean std var min max any all"

FUNCTIONS: dict[Any, _Function] = {
    **{getattr(np, name): getattr(arithmetic, name) for name in _ARITHMETIC.split()},
    **{getattr(np, name): _of_floats(name.replace("arc", "a")) for name in _OF_FLOATS.split()},
    **{getattr(np, name): _method(name) for name in _REDUCTIONS.split()},
    np.absolute: lambda x: abs(x),
    np.square: lambda x: x * x,
    np.sign: lambda x: x.apply("sign"),
    np.floor: _rounding("floor"),
    np.ceil: _rounding("ceil"),
    np.rint: _of_floats("round"),
    np.round: _rounding("round"),
    np.isnan: _of_floats("is_nan"),
    np.isinf: _of_floats("is_inf", True, True),
    np.isfinite: lambda x: abs(x) < np.inf,
    np.logical_and: _logical(arithmetic.bitwise_and),
    np.logical_or: _logical(arithmetic.bitwise_or),
    np.logical_xor: _logical(arithmetic.bitwise_xor),
    np.logical_not: lambda x: x == 0,
    np.clip: _clip,
    np.linalg.norm: _norm,
    np.concatenate: concatenate,
    np.stack: stack,
    np.expand_dims: lambda a, axis: a.apply("unsqueeze", np.atleast_1d(axis)),
    np.squeeze: lambda a, axis=None: a.squeeze(axis),
    np.transpose: lambda a, axes=None: a.transpose(axes),
    np.moveaxis: _moveaxis,
    np.reshape: lambda a, shape: a.reshape(shape),
    np.flip: _flip,
    np.zeros_like: lambda a: arithmetic.filled_like(a, 0),
    np.ones_like: lambda a: arithmetic.filled_like(a, 1),
    np.full_like: lambda a, fill_value: arithmetic.filled_like(a, fill_value),
}


def call(function: Callable[..., Any], args: Sequence[Any], kwargs: Mapping[str, Any]) -> "Symbol":
    """Trace a call of a NumPy function. Raises for one, or for an argument, that has no counterpart in ops."""
    name = getattr(function, "__name__", "")
    if function not in FUNCTIONS:
        raise ArgumentTypeError(f"NumPy's '{name}' does not take traced tensors. {OTHER_WAYS}")
    if "out" in kwargs:
        raise ArgumentTypeError("A traced tensor cannot be written into an array. Write a = a + x, not a += x.")
    signature = inspect.signature(FUNCTIONS[function])
    try:
        signature.bind(*args, **kwargs)
    except TypeError:
        taken = ", ".join(signature.parameters)
        raise ArgumentTypeError(f"With traced tensors, NumPy's '{name}' takes just ({taken}). {OTHER_WAYS}") from None
    return FUNCTIONS[function](*args, **kwargs)
