"""Printing a kernel as Python source for numba."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from gtpipe.sentis.cpu.gathers import load_whole_pixels, scattering_atoms
from gtpipe.sentis.graph.expr import Expr, Type, walk
from gtpipe.sentis.graph.kernel import Buffer, MapKernel
from gtpipe.sentis.graph.printing import Printer, indented

_TILE = 512
_HEADER = """\
from math import inf, nan

import numpy as np
from numba import boolean, float32, float64, int32, int64, uint8, uint16, uint32

from gtpipe.sentis.cpu.intrinsics import avoid_gathers, fma, llvm, load, quotient, reinterpret, select, store, table

"""
_TYPES = {Type.FLOAT: "float32", Type.INT: "int32", Type.BOOL: "boolean", Type.INDEX: "int64"}
_TABLE_TYPES = {**_TYPES, Type.BOOL: "int32"}


def _stored_as(buffer: Buffer) -> str:
    return "uint8" if buffer.dtype == np.bool_ else buffer.dtype.name


class NumbaPrinter(Printer):
    """Prints `kernel(words)`. The words are each loop's start and stop, the addresses, and the parameters."""

    # numba computes int32 in 64 bits, so each result is narrowed again.
    templates: ClassVar[Mapping[str | tuple[str, Type], str]] = {
        "add": "{0} + {1}",
        "sub": "{0} - {1}",
        "mul": "{0} * {1}",
        "div": "{0} / {1}",
        "neg": "-{0}",
        "and": "{0} & {1}",
        "or": "{0} | {1}",
        "not": "not {0}",
        "shr": "int32({0} >> {1})",
        "shl": "int32({0} << {1})",
        "xor": "int32({0} ^ {1})",
        "fma": "fma({0}, {1}, {2})",
        "reinterpret": "reinterpret({0})",
        "library": "float32(np.{2}({3})) if {0} else {1}",
        "word": "load({0} + {1}, 0, int32)",
        "lt": "{0} < {1}",
        "le": "{0} <= {1}",
        "eq": "{0} == {1}",
        "select": "select({0}, {1}, {2})",
        "abs": "llvm('fabs', {0})",
        **{name: f"llvm('{name}', {{0}})" for name in ("ceil", "floor", "rint", "sqrt")},
        **{
            (name, Type.INT): f"int32({{0}} {sign} {{1}})"
            for name, sign in {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|"}.items()
        },
        ("div", Type.INT): "int32(quotient({0}, {1}))",
        ("div", Type.INDEX): "quotient({0}, {1})",
    }

    def __init__(self, kernel: MapKernel) -> None:
        super().__init__(load_whole_pixels(kernel))
        self._innermost = len(kernel.loops)
        self._tables: dict[Expr, str] = {}
        loops = self._loops()
        words = [f"{end}{depth}" for depth in range(1, self._innermost + 1) for end in ("start", "stop")]
        words += self.buffers.values()
        lines = ["avoid_gathers()", *(f"{word} = words[{at}]" for at, word in enumerate(words))]
        for at, (expr, name) in enumerate(self.parameters.items(), start=len(words)):
            lines.append(f"{name} = load(words.ctypes.data + {8 * at}, 0, {_TYPES[expr.type]})")
        lines += [f"{name} = table({_TILE}, {_TABLE_TYPES[expr.type]})" for expr, name in self._tables.items()]
        self.source = "\n".join([_HEADER, "def kernel(words):", *indented([*lines, *self.blocks[0], *loops]), ""])

    def parameter_words(self) -> list[int]:
        return [
            int(np.float32(expr.detail).view(np.int32)) if expr.type is Type.FLOAT else expr.detail
            for expr in self.parameters
        ]

    def _loops(self) -> list[str]:
        """The loop nest. With tables, the last two loops go over tiles, then rows, then a tile's columns."""
        for_all_rows = self._tabulate(self._column_values())
        for_each_row = self._tabulate(self._gathers())
        body = self.stores()
        for depth in range(self._innermost, 0, -1):
            body = [*self.blocks[depth], *body]
            if self._tables and depth == self._innermost:
                body = [*for_each_row, *self._over_tile(body)]
            else:
                body = [f"for i{depth} in range(start{depth}, stop{depth}):", *indented(body)]
            if self._tables and depth == self._innermost - bool(for_all_rows):
                start, stop = f"start{self._innermost}", f"stop{self._innermost}"
                tile = [f"width = min({_TILE}, {stop} - tile)", *for_all_rows, *body]
                body = [f"for tile in range({start}, {stop}, {_TILE}):", *indented(tile)]
        return body

    def _over_tile(self, body: Sequence[str]) -> list[str]:
        return ["for at in range(width):", *indented([f"i{self._innermost} = tile + at", *body])]

    def _tabulate(self, exprs: Sequence[Expr]) -> list[str]:
        """A loop that stores `exprs` for one tile. What is printed later reads them from there."""
        if not exprs:
            return []
        stores = []
        for expr in exprs:
            self._tables[expr] = f"table{len(self._tables)}"
            stores.append(f"{self._tables[expr]}[at] = {self.name(expr)}")
        loop = self._over_tile([*self.blocks[self._innermost], *stores])
        self.forget(self._innermost)
        for expr, table in self._tables.items():
            self.names[expr] = f"({table}[at] != 0)" if expr.type is Type.BOOL else f"{table}[at]"
        return loop

    def _column_values(self) -> list[Expr]:
        """What depends on the column and not on the row, such as a resize's source columns."""

        def by_column_alone(expr: Expr) -> bool:
            depths = {self.depths.get(counter, math.inf) for counter in expr.variables}
            return max(depths, default=0) == self._innermost > 1 and self._innermost - 1 not in depths

        def is_free(expr: Expr) -> bool:
            return not expr.args or (expr.op in ("sum", "load") and all(map(is_free, expr.args)))

        readers = (expr for expr in walk(self.kernel.expressions) if not by_column_alone(expr))
        read = dict.fromkeys(arg for expr in readers for arg in expr.args)
        return [expr for expr in read if by_column_alone(expr) and not is_free(expr)]

    def _gathers(self) -> list[Expr]:
        """Scattered loads that feed arithmetic. In a loop of their own, they let the arithmetic vectorise."""
        counter, stored = self.kernel.loops[-1].counter, self.kernel.expressions
        return [
            expr
            for expr in walk(stored, skip=self._tables)
            if expr.op in ("load", "word")
            and scattering_atoms(expr, counter)
            and expr.variables <= self.depths.keys()
            and expr not in stored
        ]

    def literal(self, value: float, type: Type) -> str:
        return str(value) if type is Type.INDEX else f"{_TYPES[type]}({value!r})"

    def load(self, buffer: Buffer, offset: str, type: Type) -> str:
        value = f"load({self.buffers[buffer]}, {offset}, {_stored_as(buffer)})"
        if buffer.dtype == np.bool_:
            value = f"{value} != 0"
        return value if buffer.dtype.name == _TYPES[type] else f"{_TYPES[type]}({value})"

    def store(self, offset: str, value: str, type: Type) -> str:
        output = self.kernel.output
        if output.dtype == np.bool_:
            value = f"{value} != 0"
        return f"store(b0, {offset}, {_stored_as(output)}({value}))"

    def convert(self, value: str, source: Type, target: Type) -> str:
        return f"{_TYPES[target]}({value})"

    def assignment(self, name: str, value: str, type: Type | None) -> str:
        return f"{name} = {value}"

    def loop(self, counter: str, extent: str, body: Sequence[str]) -> list[str]:
        return [f"for {counter} in range({extent}):", *indented(body)]
