"""Explicit vector code for numba's kernels. LLVM maps it to the processor's own vectors, whatever their size.

LLVM does not vectorise running sums or gathers of bytes by itself.
"""

import inspect
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import numpy as np
from llvmlite import ir
from numba import extending, types  # a submodule by name would deadlock with another thread's import of numba

from gtpipe.perception.model.element_type import Array

_Function = TypeVar("_Function", bound=Callable[..., Any])


def _operator(name: str) -> "Callable[[Value, Value | int], Value]":
    return lambda self, other: self._emit(name, self.ir, self._operand(other))


class Value:
    """An integer or a vector of integers in a kernel that is being compiled. Each operation adds an instruction.

    Integers are unsigned and wrap around. An address is a 64-bit integer, and need not be aligned.
    """

    def __init__(self, builder: Any, value: Any) -> None:
        self._builder, self.ir = builder, value
        self.count: int = getattr(value.type, "count", 1)
        self.bits: int = getattr(value.type, "element", value.type).width

    __add__, __sub__, __mul__ = _operator("add"), _operator("sub"), _operator("mul")
    __and__, __or__, __xor__ = _operator("and_"), _operator("or_"), _operator("xor")
    __lshift__, __rshift__, signed_shift = _operator("shl"), _operator("lshr"), _operator("ashr")

    def __gt__(self, other: int | Sequence[int]) -> "Value":
        return self._emit("icmp_unsigned", ">", self.ir, self._operand(other))

    def signed_above(self, other: int | Sequence[int]) -> "Value":
        """Compare as signed integers, which x86 does in half the time."""
        return self._emit("icmp_signed", ">", self.ir, self._operand(other))

    def __getitem__(self, index: int) -> "Value":
        return self._emit("extract_element", self.ir, ir.IntType(32)(index))

    def load(self, bits: int, count: int = 1) -> "Value":
        """Read from this address."""
        return Value(self._builder, self._builder.load(self._pointer(_type(bits, count)), align=1))

    def store(self, value: "Value") -> None:
        """Write to this address."""
        self._builder.store(value.ir, self._pointer(value.ir.type), align=1)

    def copy_from(self, source: "Value", size: "Value") -> None:
        """Copy bytes to this address."""
        operands = [self._pointer(ir.IntType(8)), source._pointer(ir.IntType(8)), size.ir]
        memcpy = self._builder.module.declare_intrinsic("llvm.memcpy", [operand.type for operand in operands])
        self._builder.call(memcpy, [*operands, ir.IntType(1)(0)])

    def prefetch(self) -> None:
        """Start fetching the cache line at this address, which may be out of bounds."""
        operands = [self._pointer(ir.IntType(8)), *map(ir.IntType(32), (0, 3, 1))]  # to read, into all caches, as data
        self._call("llvm.prefetch.p0", ir.VoidType(), operands)

    def zeros(self, bits: int, count: int) -> "Value":
        return Value(self._builder, _type(bits, count)(None))

    def view(self, bits: int) -> "Value":
        """Read the same bits as integers of another size."""
        return self._emit("bitcast", self.ir, _type(bits, self.count * self.bits // bits))

    def resized(self, bits: int) -> "Value":
        """Widen each integer, or cut it down to its low bits."""
        return self._emit("zext" if bits > self.bits else "trunc", self.ir, _type(bits, self.count))

    def take(self, indices: Iterable[int], following: "Value | None" = None) -> "Value":
        """Pick from this vector and then `following`. Without that, an index past the end gives 0."""
        picks, second = list(indices), following.ir if following else self.ir.type(None)
        return self._emit("shuffle_vector", self.ir, second, _type(32, len(picks))(picks))

    def replaced(self, index: int, value: "Value") -> "Value":
        return self._emit("insert_element", self.ir, value.ir, ir.IntType(32)(index))

    def repeated(self, count: int) -> "Value":
        """Make a vector of this integer."""
        return self.zeros(self.bits, count).replaced(0, self).take([0] * count)

    def keep(self, values: "Value") -> "Value":
        """Return `values` where this comparison holds, and 0 elsewhere."""
        return self._emit("select", self.ir, values.ir, values.ir.type(None))

    def bit_length(self) -> "Value":
        zeros = self._call(f"llvm.ctlz.v{self.count}i{self.bits}", self.ir.type, [self.ir, ir.IntType(1)(0)])
        return self._emit("sub", self._operand(self.bits), zeros)

    def reduce(self, operation: str) -> "Value":
        """Combine a vector's integers by "add" or "or"."""
        name = f"llvm.vector.reduce.{operation}.v{self.count}i{self.bits}"
        return Value(self._builder, self._call(name, ir.IntType(self.bits), [self.ir]))

    def _call(self, name: str, result: Any, operands: Sequence[Any]) -> Any:
        module, kind = self._builder.module, ir.FunctionType(result, [operand.type for operand in operands])
        return self._builder.call(module.globals.get(name) or ir.Function(module, kind, name), operands)

    def _operand(self, other: "Value | int | Sequence[int]") -> Any:
        if isinstance(other, Value):
            return other.ir
        return self.ir.type([other] * self.count if isinstance(other, int) and self.count > 1 else other)

    def _pointer(self, kind: Any) -> Any:
        return self._builder.inttoptr(self.ir, kind.as_pointer())

    def _emit(self, instruction: str, *operands: Any) -> "Value":
        return Value(self._builder, getattr(self._builder, instruction)(*operands))


def inlined(function: Callable[..., Value | None]) -> Any:
    """Let kernels call a function of `Value`s, each a 64-bit integer. It runs once, when the kernel is compiled.

    A parameter that is annotated as `int` takes a constant of the kernel's.
    """
    is_constant = [each.annotation is int for each in inspect.signature(function).parameters.values()]

    def typed(typing_context: Any, *kinds: Any) -> Any:
        def build(context: Any, builder: Any, signature: Any, arguments: Any) -> Any:
            values = [Value(builder, builder.extract_value(arguments[0], at)) for at in range(len(kinds))]
            given = zip(kinds, values, is_constant, strict=True)
            result = function(*(kind.literal_value if constant else value for kind, value, constant in given))
            return result.resized(64).ir if result else ir.IntType(64)(0)

        return types.int64(types.StarArgTuple.from_types(kinds)), build

    return extending.intrinsic(prefer_literal=True)(typed)


def helper(function: _Function) -> _Function:
    """Let kernels call a function."""
    extending.register_jitable(function)
    return function


def helper_for_constants(function: _Function) -> _Function:
    """Like `helper`, but compile the function for the constants that it is called with."""
    extending.overload(function, strict=False, prefer_literal=True)(lambda *arguments: function)
    return function


def _type(bits: int, count: int) -> Any:
    return ir.VectorType(ir.IntType(bits), count) if count > 1 else ir.IntType(bits)


@inlined
def read(address: Value, bits: int) -> Value:
    return address.load(bits)


@inlined
def write(address: Value, bits: int, value: Value) -> None:
    address.store(value.resized(bits))


@inlined
def copy(target: Value, source: Value, size: Value) -> None:
    target.copy_from(source, size)


@helper
def address_of(array: Array) -> int:
    """Return where an array starts. The kernel's caller must hold the array."""
    return np.int64(array.ctypes.data)  # type: ignore[return-value]
