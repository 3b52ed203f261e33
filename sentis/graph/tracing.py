"""The `Ops` that records a graph instead of computing."""

from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import numpy.typing as npt

from gtpipe.sentis.enums import DataType
from gtpipe.sentis.interface import Ops
from gtpipe.sentis.ops.declaration import Op, Operand, replace_operands
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import DimLike, SymbolicTensorShape
from gtpipe.sentis.tensor import Tensor


class Symbol(Operand):
    """A tensor of a graph."""

    operands: Sequence["Symbol"] = ()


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
    """The result of an op."""

    def __init__(self, op: Op, arguments: Mapping[str, Any]) -> None:
        self.op = op
        self.arguments, result = op.infer(arguments)
        super().__init__(result.data_type, result.shape)
        operands: list[Symbol] = []
        for value in self.arguments.values():
            replace_operands(value, operands.append)
        self.operands = operands


class TracingOps(Ops):
    """Takes symbols and gives symbols, checking types and shapes. Real tensors become constants."""

    def _apply(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Symbol:
        arguments = op.bind(args, kwargs)
        return Call(op, {name: replace_operands(value, Constant, Tensor) for name, value in arguments.items()})


def ancestors(symbols: Iterable[Symbol], stop_at: Container[Symbol] = ()) -> list[Symbol]:
    """The symbols and all that they are computed from, operands first."""
    ordered: dict[Symbol, None] = {}
    stack = list(symbols)[::-1]
    while stack:
        operands = () if stack[-1] in stop_at else stack[-1].operands
        if missing := [operand for operand in operands if operand not in ordered]:
            stack += missing[::-1]
        else:
            ordered[stack.pop()] = None
    return list(ordered)
