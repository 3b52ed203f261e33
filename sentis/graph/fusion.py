"""Fusion: choosing which tensors of a graph get memory, and folding all others into their readers."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gtpipe.errors import ArgumentError
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.expr import Expr, Index, Type, constant, make, replace, variable, walk
from gtpipe.sentis.graph.kernel import UNROLLED_AXIS, Buffer, Kernel, OwnKernel, map_kernel
from gtpipe.sentis.graph.tracing import Call, Constant, Symbol, ancestors
from gtpipe.sentis.interface import Ops
from gtpipe.sentis.ops.declaration import Op, Operand, operands_of, parts, replace_operands
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import SymbolicTensorShape, conflict
from gtpipe.sentis.tensor import Tensor

# Writing an element and reading it back costs about as much as this many scalar operations.
_MEMORY_COST = 24
# A single value, row or column that costs no more than this is not worth a kernel of its own.
_CHEAP_LINE = 8
# Bounds on one kernel's source, and on the recursion that builds it.
_MOST_READS = 32
_MOST_DEPTH = 60


@dataclass(frozen=True)
class Schedule:
    """A graph for inputs of known shapes: its buffers, and its kernels in order."""

    inputs: Sequence[Buffer]
    outputs: Sequence[Buffer]
    constants: Mapping[Buffer, HostArray]
    kernels: Sequence[Kernel]


class _Node(Operand):
    """A symbol whose shape is known. It gets either a buffer, or its formula folded into its readers."""

    operands: Sequence["_Node"] = ()

    def __init__(self, data_type: DataType, shape: SymbolicTensorShape, read: Callable[["_Node", Index], Expr]) -> None:
        super().__init__(data_type, shape)
        self.length = math.prod(self.sizes)
        self.op: Op | None = None
        self.arguments: dict[str, Any] = {}
        self.formula: Callable[[Index], Expr] | None = None
        self.buffer: Buffer | None = None
        self._read = read

    def element(self, index: Index) -> Expr:
        return self._read(self, index)

    def store(self) -> Buffer:
        """Give this node a buffer, if it has none, and return the buffer."""
        self.buffer = self.buffer or Buffer(self.sizes, self.data_type.dtype)
        return self.buffer

    def any_index(self) -> Index:
        """Return an index made of new loop variables."""
        return tuple(map(variable, self.sizes))


class _Fuser(Ops):
    """Replays a graph on known shapes. It is the `Ops` that composites are then expanded on."""

    def __init__(self, inputs: Mapping[Symbol, Buffer], outputs: Sequence[Symbol]) -> None:
        self.constants: dict[Buffer, HostArray] = {}
        # The batch size is left open: `detail` is this loop's extent for one item.
        self.item = Expr("variable", Type.INDEX, (), 1, (0, 2**31))
        self.values: dict[tuple[_Node, Index], Expr] | None = None
        known = {symbol: self._stored(symbol, buffer) for symbol, buffer in inputs.items()}
        replayed: dict[int, Any] = {}
        for symbol in ancestors(outputs, stop_at=inputs):
            if symbol in known:
                continue
            if isinstance(symbol, Constant):
                known[symbol] = self._constant(symbol)
                continue
            if not isinstance(symbol, Call):
                raise ArgumentError(f"The graph has an input that was not supplied: {symbol!r}.")
            if id(symbol.arguments) not in replayed:
                arguments = {name: replace_operands(value, known.get) for name, value in symbol.arguments.items()}
                replayed[id(symbol.arguments)] = parts(self._apply(symbol.op, (), arguments))
            node = known[symbol] = replayed[id(symbol.arguments)][symbol.part]
            if any(map(conflict, symbol.shape, node.shape)):
                raise ArgumentError(f"{symbol.op.name}: An empty axis makes the result {node!r}, not {symbol!r}.")
        self.outputs = [known[symbol] for symbol in outputs]
        self.nodes = list(ancestors(self.outputs))

    def _stored(self, symbol: Symbol, buffer: Buffer) -> _Node:
        node = _Node(symbol.data_type, SymbolicTensorShape(buffer.sizes), self._read)
        node.buffer = buffer
        return node

    def _constant(self, symbol: Constant) -> _Node:
        buffer = Buffer(symbol.values.shape, symbol.values.dtype, shared=True)
        self.constants[buffer] = symbol.values
        return self._stored(symbol, buffer)

    def _apply(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        given = {
            name: replace_operands(replace_operands(value, Constant, Tensor), self._constant, Constant)
            for name, value in op.bind(args, kwargs).items()
        }
        arguments, result = op.infer(given, self)
        if op.composite:
            return result
        node = _Node(result.data_type, result.shape, self._read)
        node.op, node.arguments, node.formula, node.operands = op, arguments, result.element, operands_of(arguments)
        return node

    def _read(self, node: _Node, index: Index) -> Expr:
        """Give a node's element: a placeholder while buffers are being chosen, and then a load or its formula."""
        if self.values is None:
            return make("read", node.type, index, node)
        if node.buffer or not node.formula:
            buffer = node.store()
            return make("load", node.type, (buffer.offset(self.item, index),), buffer)
        if (node, index) not in self.values:
            self.values[node, index] = node.formula(index)
        return self.values[node, index]

    def _costs(self) -> dict[_Node, float]:
        """Count the scalar operations for one element of each node, if nothing before it is stored."""
        costs: dict[_Node, float] = {}
        for node in self.nodes:
            costs[node] = 0
            if node.formula and node.length:
                index = node.any_index()
                for expr in walk([node.formula(index)]):
                    if expr.op == "read" and not expr.detail.buffer:
                        costs[node] += costs[expr.detail] * _repeats(expr, index)
                    elif expr.args and expr.type is not Type.INDEX and expr.op != "read":
                        costs[node] += _repeats(expr, index)
        return costs

    def choose_buffers(self) -> None:
        """Going from outputs to inputs, store a node where recomputing it for each reader costs more."""
        for node in self.nodes:
            if node.op and not node.formula:
                for stored in (node, *node.operands):
                    stored.store()
            elif node.op and node.op.is_stored:
                node.store()
        costs = self._costs()
        # For each node, the places that kernels read it at: (the kernel's index, its size, the index read).
        reads: dict[_Node, dict[tuple[Index, int, Index], None]] = {node: {} for node in self.nodes}
        depths = dict.fromkeys(self.nodes, 0)
        for node in reversed(self.nodes):
            if not node.formula or not node.length:
                continue
            is_cheap_line = node.length in (1, *node.sizes) and costs[node] <= _CHEAP_LINE
            wasted = 0 if is_cheap_line else (_evaluations(node, reads[node]) - node.length) * costs[node]
            too_big = len(reads[node]) > _MOST_READS or depths[node] > _MOST_DEPTH
            if too_big or wasted > _MEMORY_COST * node.length:
                node.store()
            if node.buffer:
                index = node.any_index()
                reads[node], depths[node] = {(index, node.length, index): None}, 0
            for loops, size, at in reads[node]:
                for expr in walk([node.formula(at)]):
                    if expr.op == "read" and expr.detail in node.operands:
                        reads[expr.detail][loops, size, expr.args] = None
                        depths[expr.detail] = max(depths[expr.detail], depths[node] + 1)

    def kernels(self) -> list[Kernel]:
        """Make a kernel for each node that has a buffer, in the order in which they must run."""
        self.values = {}
        kernels: list[Kernel] = []
        for node in self.nodes:
            if node.op and node.buffer and node.length:
                if node.formula:
                    kernels.append(map_kernel(node.buffer, self.item, node.formula))
                else:
                    arguments = {key: replace_operands(value, _Node.store) for key, value in node.arguments.items()}
                    inputs = [operand.store() for operand in node.operands]
                    floats = frozenset(operand.store() for operand in node.operands if operand.type is Type.FLOAT)
                    kernels.append(OwnKernel(node.op, arguments, node.buffer, inputs, floats))
        return kernels


def _repeats(expr: Expr, loops: Index) -> int:
    """Count how often one element of a kernel computes `expr`: more than once inside a fold."""
    return math.prod(counter.detail for counter in expr.variables.difference(loops))


def _evaluations(node: _Node, reads: Iterable[tuple[Index, int, Index]]) -> float:
    """Count how often kernels compute an element of `node`. The unrolled channels of a pixel share what they read."""
    counts: dict[tuple[Index, Expr], float] = {}
    for loops, size, at in reads:
        read = make("read", node.type, at, node)
        short = [counter for counter in loops if 1 < counter.detail <= UNROLLED_AXIS][-1:]
        unrolled = [{axis: constant(channel, Type.INDEX)} for axis in short for channel in range(axis.detail)] or [{}]
        for channel in unrolled:
            counts[loops, replace([read], channel)[0]] = size * _repeats(read, loops) / len(unrolled)
    return sum(counts.values())


def fuse(inputs: Mapping[Symbol, Buffer], outputs: Sequence[tuple[Symbol, np.dtype[Any]]]) -> Schedule:
    """Schedule the kernels that compute each output, stored as its dtype, from the inputs."""
    fuser = _Fuser(inputs, [symbol for symbol, _ in outputs])
    buffers, copies = [], []
    for node, (_, dtype) in zip(fuser.outputs, outputs, strict=True):
        buffers.append(Buffer(node.sizes, dtype))
        if node.buffer is None and (node.formula or dtype == node.data_type.dtype):
            node.buffer = buffers[-1]
        elif node.length:
            copies.append((buffers[-1], node))
    fuser.choose_buffers()
    kernels = fuser.kernels()
    kernels += [map_kernel(buffer, fuser.item, node.element) for buffer, node in copies]
    return Schedule(list(inputs.values()), buffers, fuser.constants, kernels)
