"""The part of printing a kernel that both backends share: names, order, and which loop a line is in."""

import itertools
from abc import ABC, abstractmethod
from collections.abc import Mapping, Sequence
from typing import ClassVar

from gtpipe.sentis.graph.expr import Expr, Type, constant, terms, walk
from gtpipe.sentis.graph.kernel import Buffer, MapKernel

# Larger integers, which are sizes and strides, are passed at launch: one kernel then serves all sizes.
_LARGEST_LITERAL = 8

# The primitives that are operators in C.
_OPERATORS = {"add": "+", "sub": "-", "mul": "*", "div": "/", "and": "&", "or": "|", "lt": "<", "le": "<=", "eq": "=="}
_COMMON_TEMPLATES = {"neg": "-{0}", **{name: f"{{0}} {sign} {{1}}" for name, sign in _OPERATORS.items()}}


def indented(lines: Sequence[str]) -> list[str]:
    return [f"    {line}" for line in lines]


class Printer(ABC):
    """Prints a kernel's expressions as assignments, each in the outermost loop that it can be in."""

    templates: ClassVar[Mapping[str | tuple[str, Type], str]]
    """Source text by primitive, or by primitive and operand type. It adds to `_COMMON_TEMPLATES`."""
    types: ClassVar[Mapping[Type, str]]

    def __init__(self, kernel: MapKernel) -> None:
        self.kernel = kernel
        self.buffers = {buffer: f"b{n}" for n, buffer in enumerate([kernel.output, *kernel.inputs])}
        self.parameters: dict[Expr, str] = {}
        self.blocks: list[list[str]] = [[] for _ in range(len(kernel.loops) + 1)]
        """The lines before any loop, then those at the start of each loop's body."""
        self.names: dict[Expr, str] = {}
        self.depths: dict[Expr, int] = {}
        self.merged = {axis for loop in kernel.loops for axis in loop.merged}
        self._assigned: dict[tuple[str, int], str] = {}
        self._numbers = itertools.count()
        for depth, loop in enumerate(kernel.loops, start=1):
            self.names[loop.counter] = f"i{depth}"
            self.depths.update(dict.fromkeys((loop.counter, *loop.merged), depth))

    @abstractmethod
    def literal(self, value: float, type: Type) -> str:
        """Print a constant."""

    @abstractmethod
    def load(self, buffer: Buffer, offset: str, type: Type) -> str:
        """Print a load from a buffer, converted to `type`."""

    @abstractmethod
    def store(self, offset: str, value: str) -> str:
        """Print the statement that stores a value in the output."""

    @abstractmethod
    def assignment(self, name: str, value: str, type: Type | None) -> str:
        """Print an assignment to a new variable of that type, or with None to an existing one."""

    @abstractmethod
    def loop(self, counter: str, extent: str, body: Sequence[str]) -> list[str]:
        """Print a loop over range(extent)."""

    def accumulator(self, name: str, start: str, type: Type) -> tuple[str, str]:
        """Print a new variable that is assigned to again. Return that statement, and the source that reads it."""
        return self.assignment(name, start, type), name

    def stores(self) -> list[str]:
        """Print all that the stores need, and return the stores."""
        return [self.store(self.name(offset), self.name(value)) for offset, value in self.kernel.stores]

    def depth(self, expr: Expr) -> int:
        """Return the depth of the innermost loop that `expr` depends on; 0 if there is none."""
        return max((self.depths[counter] for counter in expr.variables), default=0)

    def number(self, value: int) -> str:
        """Return the source for an index constant."""
        return self.name(constant(value, Type.INDEX))

    def name(self, expr: Expr) -> str:
        """Return the source that stands for `expr`, after printing what it needs."""
        if expr not in self.names:
            # Operands first and without recursion, since chains of ops get long. A fold prints its own body.
            for needed in list(walk([expr], skip=self.names)):
                if needed not in self.names and needed not in self.merged and needed.variables <= self.depths.keys():
                    self.names[needed] = self._print(needed)
        return self.names[expr]

    def _print(self, expr: Expr) -> str:
        if expr.op == "constant" and (expr.type is not Type.INDEX or abs(expr.detail) <= _LARGEST_LITERAL):
            return self.literal(expr.detail, expr.type)
        if expr.op in ("constant", "parameter"):
            return self.parameters.setdefault(expr, f"p{len(self.parameters)}")
        if expr.op == "sum":
            return self._sum(expr)
        if expr.op == "fold":
            return self._fold(expr)
        args = [self.names[arg] for arg in expr.args]
        if expr.op == "load":
            text = self.load(expr.detail, args[0], expr.type)
        elif expr.op == "library":
            text = self.templates["library"].format(args[0], args[1], expr.detail, ", ".join(args[2:]))
        elif expr.op == "convert":
            text = self.templates["convert"].format(args[0], self.types[expr.type])
        else:
            text = self._operation(expr.op, expr.args[-1].type, *args)
        return self.assign(text, expr.type, self.depth(expr))

    def _operation(self, op: str, type: Type, *args: str) -> str:
        return (self.templates.get((op, type)) or self.templates.get(op) or _COMMON_TEMPLATES[op]).format(*args)

    def assign(self, text: str, type: Type, depth: int) -> str:
        """Return the variable that holds `text` in the loop at `depth`, printing its assignment the first time."""
        if (text, depth) not in self._assigned:
            self._assigned[text, depth] = name = f"v{next(self._numbers)}"
            self.blocks[depth].append(self.assignment(name, text, type))
        return self._assigned[text, depth]

    def forget(self, depth: int) -> None:
        """Start the body of the loop at `depth` afresh, for a second loop over the same counter."""
        self.blocks[depth] = []
        self._assigned = {key: name for key, name in self._assigned.items() if key[1] < depth}
        self.names = {
            expr: name for expr, name in self.names.items() if expr.op == "variable" or self.depth(expr) < depth
        }

    def _sum(self, expr: Expr) -> str:
        """Print an index with the outer loops' terms first, so that their partial sums are shared and hoisted."""
        multiples, offset = terms(expr)
        total, depth = "", 0
        for atom in sorted((atom for atom in multiples if atom not in self.merged), key=self.depth):
            term, depth = self.names[atom], self.depth(atom)
            if multiples[atom] != 1:
                term = self._operation("mul", Type.INDEX, term, self.number(multiples[atom]))
            total = self.assign(self._operation("add", Type.INDEX, total, term) if total else term, Type.INDEX, depth)
        if offset:
            total = self.assign(self._operation("add", Type.INDEX, total, self.number(offset)), Type.INDEX, depth)
        return total

    def _fold(self, expr: Expr) -> str:
        """Print a fold as a loop of its own, and return the source that reads its total."""
        counter, total, start, body, length = expr.args
        self.blocks.append([])
        inner = self.depths[counter] = len(self.blocks) - 1
        declaration, reading = self.accumulator(f"t{inner}", self.names[start], start.type)
        self.names[counter], self.names[total] = f"k{inner}", reading
        update = [self.assignment(f"t{inner}", self.name(body), None)]
        if expr.detail:
            update.insert(0, self.templates["break_if_equal"].format(reading, self.name(body)))
        del self.depths[counter]
        self.names = {expr: name for expr, name in self.names.items() if counter not in expr.variables}
        self.blocks[self.depth(expr)] += [
            declaration,
            *self.loop(f"k{inner}", self.names[length], [*self.blocks[inner], *update]),
        ]
        return reading
