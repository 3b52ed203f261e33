"""Traced tensors, and the `Ops` that records a graph of them instead of computing."""

import contextlib
from collections.abc import Callable, Iterable, Iterator, KeysView, Mapping, Sequence
from typing import TYPE_CHECKING, Any, NoReturn, Protocol, TypeVar

import numpy as np
import numpy.typing as npt

from gtpipe._arguments import choices
from gtpipe.errors import ArgumentError, ArgumentTypeError, UsageError
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph import arithmetic, numpy_functions, subscripts
from gtpipe.sentis.graph.arithmetic import FLOAT, INT, Axes, as_array, axes_in, is_float, reduced, reduced_to_extreme
from gtpipe.sentis.graph.numpy_functions import OTHER_WAYS
from gtpipe.sentis.interface import Ops
from gtpipe.sentis.ops import OPS
from gtpipe.sentis.ops.declaration import Op, Operand, Ragged, Result, operands_of, parts, replace_operands
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import DimLike, SymbolicTensorShape
from gtpipe.sentis.tensor import TENSOR_CLASSES, Tensor

_TESTS = {"greater", "greater_or_equal", "less", "less_or_equal", "equal", "is_nan", "is_inf", "not_"}
_KEEPING_BOOLEANS = {"and_", "or_", "xor", "min", "max", "reduce_min", "reduce_max", "concat", "abs"}
_Operator = Callable[["Symbol", Any], "Symbol"]


class _Linked(Protocol):
    @property
    def operands(self) -> Sequence[Any]: ...


_Node = TypeVar("_Node", bound=_Linked)


def _operators(function: arithmetic.Binary) -> tuple[_Operator, _Operator]:
    """Make an operator's method, and the one for a symbol on its right."""
    return (lambda self, other: function(self, other)), (lambda self, other: function(other, self))


def _refusal(message: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        raise ArgumentTypeError(message)

    return refuse


class Symbol(Operand):
    """A traced tensor: it has a type and a shape, but no values.

    Its operators, indices and methods mean what they do in NumPy, in float32 and int32. Since `==` compares elements,
    keep symbols in sets and dicts, or compare them with `is`.
    """

    operands: Sequence["Symbol"] = ()
    is_bool = False
    """Whether NumPy would hold it as booleans. Here they are the Ints 0 and 1."""

    def apply(self, op: str | Op, *arguments: Any) -> "Symbol":
        """Call an op, or the one of that name, with this as its first argument."""
        result: Symbol = (OPS[op] if isinstance(op, str) else op)(TracingOps(), self, *arguments)
        return result

    def apply_to_list(self, name: str, others: Iterable[Any], *arguments: Any) -> "Symbol":
        """Call an op whose first argument lists this and the `others`."""
        result: Symbol = OPS[name](TracingOps(), [self, *others], *arguments)
        return result

    def like(self, value: Any, data_type: DataType | None = None) -> "Symbol":
        """Turn a number or an array into a constant, by default of this tensor's type. A symbol stays as it is."""
        return value if isinstance(value, Symbol) else Constant.of(value, data_type or self.data_type)

    __add__, __radd__ = _operators(arithmetic.add)
    __sub__, __rsub__ = _operators(arithmetic.subtract)
    __mul__, __rmul__ = _operators(arithmetic.multiply)
    __truediv__, __rtruediv__ = _operators(arithmetic.divide)
    __floordiv__, __rfloordiv__ = _operators(arithmetic.floor_divide)
    __mod__, __rmod__ = _operators(arithmetic.remainder)
    __pow__, __rpow__ = _operators(arithmetic.power)
    __matmul__, __rmatmul__ = _operators(arithmetic.matmul)
    __and__, __rand__ = _operators(arithmetic.bitwise_and)
    __or__, __ror__ = _operators(arithmetic.bitwise_or)
    __xor__, __rxor__ = _operators(arithmetic.bitwise_xor)
    __lshift__, __rlshift__ = _operators(arithmetic.left_shift)
    __rshift__, __rrshift__ = _operators(arithmetic.right_shift)
    __lt__, __le__ = _operators(arithmetic.less)[0], _operators(arithmetic.less_equal)[0]
    __gt__, __ge__ = _operators(arithmetic.greater)[0], _operators(arithmetic.greater_equal)[0]
    __hash__ = Operand.__hash__

    def __eq__(self, other: Any) -> "Symbol":  # type: ignore[override]
        return arithmetic.equal(self, other)

    def __ne__(self, other: Any) -> "Symbol":  # type: ignore[override]
        return arithmetic.not_equal(self, other)

    def __neg__(self) -> "Symbol":
        return arithmetic.negative(self)

    def __pos__(self) -> "Symbol":
        return self

    def __invert__(self) -> "Symbol":
        return arithmetic.invert(self)

    def __abs__(self) -> "Symbol":
        return self.apply("abs")

    def __getitem__(self, key: Any) -> "Symbol":  # type: ignore[override]
        return subscripts.indexed(self, key)

    def __len__(self) -> int:
        if not (self.rank and self.shape[0].is_value):
            raise ArgumentTypeError(f"{self!r} has no first axis of a fixed length.")
        return self.shape[0].value

    def __iter__(self) -> Iterator["Symbol"]:
        return map(self.__getitem__, range(len(self)))

    def __array_ufunc__(self, ufunc: np.ufunc, method: str, *args: Any, **kwargs: Any) -> "Symbol":
        return numpy_functions.call(ufunc if method == "__call__" else getattr(ufunc, method), args, kwargs)

    def __array_function__(self, function: Any, types: Any, args: Any, kwargs: Any) -> "Symbol":
        return numpy_functions.call(function, args, kwargs)

    __bool__ = __contains__ = _refusal(
        "A traced tensor has no value yet, so `if`, `and`, `or` and `in` cannot test it. Use ops.where, `&` and `|`."
    )
    __array__ = numpy = _refusal(
        "A traced tensor has no value yet, so it has no NumPy array and cannot index one; ops.gather can. " + OTHER_WAYS
    )
    __float__ = __int__ = __index__ = item = _refusal(
        f"A traced tensor has no value yet, so it is not a Python number. {OTHER_WAYS}"
    )
    __setitem__ = _refusal("A traced tensor cannot be changed in place. Make a new one, with np.where or np.stack.")

    if not TYPE_CHECKING:

        def __getattr__(self, name):
            raise AttributeError(f"A traced tensor has no '{name}'. {OTHER_WAYS}")

    @property
    def ndim(self) -> int:
        return self.rank

    @property
    def T(self) -> "Symbol":
        return self.transpose()

    def astype(self, dtype: DataType | npt.DTypeLike) -> "Symbol":
        return arithmetic.astype(self, dtype)

    def transpose(self, *axes: Any) -> "Symbol":
        order = axes[0] if len(axes) == 1 and not isinstance(axes[0], int) else axes or None
        return self.apply("transpose", None if order is None else axes_in(list(order), self.rank))

    def reshape(self, *shape: Any) -> "Symbol":
        return subscripts.reshaped(self, shape[0] if len(shape) == 1 and isinstance(shape[0], Iterable) else shape)

    def squeeze(self, axis: Axes = None) -> "Symbol":
        ones = [at for at, length in enumerate(self.shape) if length == 1]
        return self.apply("squeeze", ones if axis is None else axes_in(axis, self.rank))

    def where(self, condition: Any, otherwise: Any) -> "Symbol":
        """These values where the condition holds, and `otherwise` elsewhere."""
        return arithmetic.where(condition, self, otherwise)

    def clip(self, min: Any = None, max: Any = None) -> "Symbol":
        return arithmetic.clip(self, min, max)

    def round(self) -> "Symbol":
        return numpy_functions.FUNCTIONS[np.round](self)

    def floor(self) -> "Symbol":
        return numpy_functions.FUNCTIONS[np.floor](self)

    def sqrt(self) -> "Symbol":
        return numpy_functions.FUNCTIONS[np.sqrt](self)

    def exp(self) -> "Symbol":
        return numpy_functions.FUNCTIONS[np.exp](self)

    def log(self) -> "Symbol":
        return numpy_functions.FUNCTIONS[np.log](self)

    def sum(self, axis: Axes = None, *, keepdims: bool = False) -> "Symbol":
        return reduced(self.astype(self.data_type), "sum", axis, keepdims)

    def mean(self, axis: Axes = None, *, keepdims: bool = False) -> "Symbol":
        return reduced(self.astype(FLOAT), "mean", axis, keepdims)

    def var(self, axis: Axes = None, *, keepdims: bool = False) -> "Symbol":
        return ((self - self.mean(axis, keepdims=True)) ** 2).mean(axis, keepdims=keepdims)

    def std(self, axis: Axes = None, *, keepdims: bool = False) -> "Symbol":
        return self.var(axis, keepdims=keepdims).sqrt()

    def min(self, axis: Axes = None, *, keepdims: bool = False) -> "Symbol":
        return reduced_to_extreme(self, "min", axis, keepdims)

    def max(self, axis: Axes = None, *, keepdims: bool = False) -> "Symbol":
        return reduced_to_extreme(self, "max", axis, keepdims)

    def any(self, axis: Axes = None, *, keepdims: bool = False) -> "Symbol":
        return self.astype(bool).max(axis, keepdims=keepdims) > 0

    def all(self, axis: Axes = None, *, keepdims: bool = False) -> "Symbol":
        return self.astype(bool).min(axis, keepdims=keepdims) > 0


class Input(Symbol):
    """A tensor that each run supplies. Kernels convert it from `dtype` as they load it."""

    def __init__(self, data_type: DataType, shape: Iterable[DimLike], dtype: npt.DTypeLike | None = None) -> None:
        super().__init__(data_type, SymbolicTensorShape(list(shape)))
        self.dtype = data_type.dtype if dtype is None else np.dtype(dtype)


class Constant(Symbol):
    """A tensor that is the same in every run."""

    def __init__(self, tensor: Tensor) -> None:
        super().__init__(tensor.data_type, SymbolicTensorShape(tensor.shape))
        self.values: HostArray = tensor.numpy().copy()

    @classmethod
    def of(cls, value: Any, data_type: DataType) -> "Constant":
        """Make one from a number or an array. Raises if an Int cannot hold its values."""
        array = as_array(value)
        with np.errstate(over="ignore", invalid="ignore"):
            converted = array.astype(data_type.dtype)
        if data_type is INT and (converted != array).any():
            raise ArgumentError(f"Traced integers have 32 bits, which cannot hold {array[converted != array][0]}.")
        constant = cls(TENSOR_CLASSES[data_type].from_numpy(converted))
        constant.is_bool = data_type is INT and array.dtype.kind == "b"
        return constant


class Call(Symbol):
    """The result of an op, or one `part` of it. The parts of one call share their `arguments`."""

    def __init__(self, op: Op, arguments: Mapping[str, Any], result: Result | Operand, part: int = 0) -> None:
        super().__init__(result.data_type, result.shape)
        self.op, self.arguments, self.part = op, arguments, part
        self.operands = operands_of(arguments)
        self.is_bool = _gives_booleans(op, self.operands)


def _gives_booleans(op: Op, operands: Sequence[Symbol]) -> bool:
    sources = operands[:1] if op.moves_only else operands[1:] if op.name == "where" else operands
    keeps_them = op.moves_only or op.name == "where" or op.name in _KEEPING_BOOLEANS
    return op.name in _TESTS or (keeps_them and all(each.is_bool for each in sources))


class RaggedSymbol(Symbol):
    """A result whose length on `ragged_axis` depends on the data. A program computes `padded` and `count`."""

    def __init__(self, padded: Call, count: Call, ragged_axis: int) -> None:
        super().__init__(padded.data_type, SymbolicTensorShape(padded.shape))
        self.shape[ragged_axis] = None
        self.padded, self.count, self.ragged_axis = padded, count, ragged_axis
        self.operands = [padded, count]


def trace(op: Op, arguments: Mapping[str, Any]) -> Symbol | list[Symbol]:
    """Check a call whose tensors are symbols, and return its symbolic result."""
    for operand in operands_of(arguments):
        if isinstance(operand, RaggedSymbol):
            raise ArgumentError(
                f"{op.name}: The length of a result of {operand.padded.op.name} depends on the data, so in a "
                "traced function it cannot be an operand. Return it, or compute with its .padded and .count."
            )
    checked, result = op.infer(arguments, TracingOps())
    if not op.composite:
        return Call(op, checked, result)
    calls = [Call(op, checked, tensor, part) for part, tensor in enumerate(parts(result))]
    if isinstance(result, Ragged):
        return RaggedSymbol(calls[0], calls[1], result.axis)
    return list(calls) if isinstance(result, list) else calls[0]


class TracingOps(Ops):
    """Takes symbols and gives symbols, checking types and shapes. Tensors, arrays and numbers become constants."""

    def _apply(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Symbol | list[Symbol]:
        given = {name: replace_operands(value, Constant, Tensor) for name, value in op.bind(args, kwargs).items()}
        return trace(op, given | _constants(op, given))


def _constants(op: Op, arguments: Mapping[str, Any]) -> dict[str, Any]:
    """The tensor arguments, with constants for numbers and arrays. What fits no tensor is left for the op to refuse."""
    listed = {name for name in op.tensor_parameters if op.takes_list(name) and isinstance(arguments[name], tuple)}
    items = {name: arguments[name] if name in listed else [arguments[name]] for name in op.tensor_parameters}
    either = [each for name in items if len(op.tensor_parameters[name].data_types) > 1 for each in items[name]]

    def constant(name: str, value: Any) -> Any:
        types = op.tensor_parameters[name].data_types
        if value is not None and not isinstance(value, Symbol):
            with contextlib.suppress(UsageError):
                data_type = types[0] if len(types) == 1 else FLOAT if any(map(is_float, either)) else INT
                is_beside_ints = len(types) > 1 and data_type is INT
                takes_number = float in choices(op.signature.parameters[name].annotation) and not is_beside_ints
                if not (takes_number and isinstance(value, int | float | np.number)):
                    return Constant.of(value, data_type)
        return value

    converted = {name: tuple(constant(name, each) for each in values) for name, values in items.items()}
    return {name: values if name in listed else values[0] for name, values in converted.items()}


def ancestors(symbols: Iterable[_Node], stop_at: Iterable[_Node] = ()) -> KeysView[_Node]:
    """Give the symbols and all that they are computed from, operands first."""
    ordered: dict[_Node, None] = {}
    stack, ends = list(symbols)[::-1], set(stop_at)
    while stack:
        operands = () if stack[-1] in ends else stack[-1].operands
        if missing := [operand for operand in operands if operand not in ordered]:
            stack += missing[::-1]
        else:
            ordered[stack.pop()] = None
    return ordered.keys()
