"""The `Ops` that records a graph instead of computing."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any, NoReturn

import numpy as np
import numpy.typing as npt

from gtpipe.errors import ArgumentError, ArgumentTypeError
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.interface import Ops
from gtpipe.sentis.ops.declaration import Op, Operand, Ragged, Result, operands_of, parts, replace_operands
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import DimLike, SymbolicTensorShape
from gtpipe.sentis.tensor import Tensor


class Symbol(Operand):
    """A tensor of a graph: it has a type and a shape, but no values."""

    operands: Sequence["Symbol"] = ()

    def __bool__(self) -> NoReturn:
        raise ArgumentTypeError("A traced tensor has no value yet, so `if` cannot test it. Use ops.where.")

    def numpy(self) -> NoReturn:
        raise ArgumentTypeError("A traced tensor has no value yet, so it has no NumPy array. Compute with `ops`.")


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


class Call(Symbol):
    """The result of an op, or one `part` of it. The parts of one call share their `arguments`."""

    def __init__(self, op: Op, arguments: Mapping[str, Any], result: Result | Operand, part: int = 0) -> None:
        super().__init__(result.data_type, result.shape)
        self.op, self.arguments, self.part = op, arguments, part
        self.operands = operands_of(arguments)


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
    """Takes symbols and gives symbols, checking types and shapes. Real tensors become constants."""

    def _apply(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Symbol | list[Symbol]:
        arguments = op.bind(args, kwargs)
        return trace(op, {name: replace_operands(value, Constant, Tensor) for name, value in arguments.items()})


def ancestors(symbols: Iterable[Symbol], stop_at: Container[Symbol] = ()) -> list[Symbol]:
    """List the symbols and all that they are computed from, operands first."""
    ordered: dict[Symbol, None] = {}
    stack = list(symbols)[::-1]
    while stack:
        operands = () if stack[-1] in stop_at else stack[-1].operands
        if missing := [operand for operand in operands if operand not in ordered]:
            stack += missing[::-1]
        else:
            ordered[stack.pop()] = None
    return list(ordered)
