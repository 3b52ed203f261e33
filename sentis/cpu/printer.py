"""Printing a kernel as Python source for numba."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from gtpipe.sentis.graph.expr import Expr, Type, walk
from gtpipe.sentis.graph.kernel import Buffer, MapKernel
from gtpipe.sentis.graph.printing import Printer, indented

_TILE = 512
_HEADER = """\
from math import inf, nan

from numba import boolean, float32, float64, int32, int64, uint8, uint16, uint32

from gtpipe.sentis.cpu.intrinsics import llvm, load, quotient, select, store, table

"""
_TYPES = {Type.FLOAT: "float32", Type.INT: "int32", Type.BOOL: "boolean", Type.INDEX: "int64"}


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
        super().__init__(kernel)
        tables, tile_fill = self._tabulate()
        innermost = len(kernel.loops)
        body = self.stores()
        for depth in range(innermost, 0, -1):
            body = [*self.blocks[depth], *body]
            if tables and depth == innermost:
                body = self._over_tile(body)
            else:
                body = [f"for i{depth} in range(start{depth}, stop{depth}):", *indented(body)]
            if tables and depth == innermost - 1:
                width = f"width = min({_TILE}, stop{innermost} - tile)"
                tile = [width, *self._over_tile(tile_fill), *body]
                body = [f"for tile in range(start{innermost}, stop{innermost}, {_TILE}):", *indented(tile)]
        words = [f"{end}{depth}" for depth in range(1, innermost + 1) for end in ("start", "stop")]
        words += [*self.buffers.values(), *self.parameters.values()]
        types = ["int64"] * (len(words) - len(self.parameters)) + [
            _TYPES[expr.type] for expr in self.parameters
        ]
        unpack = [
            f"{word} = words[{at}]"
            if type == "int64"
            else f"{word} = load(words.ctypes.data + {8 * at}, 0, {type})"
            for at, (word, type) in enumerate(zip(words, types, strict=True))
        ]
        lines = ["def kernel(words):", *indented([*unpack, *tables, *self.blocks[0], *body])]
        self.source = "\n".join([_HEADER, *lines, ""])

    def parameter_words(self) -> list[int]:
        return [
            int(np.float32(expr.detail).view(np.int32)) if expr.type is Type.FLOAT else expr.detail
            for expr in self.parameters
        ]

    def _over_tile(self, body: Sequence[str]) -> list[str]:
        return ["for at in range(width):", *indented([f"i{len(self.kernel.loops)} = tile + at", *body])]

    def _tabulate(self) -> tuple[list[str], list[str]]:
        """Compute once for all rows what depends on the column alone, such as a resize's source columns."""
        innermost = len(self.kernel.loops)
        if innermost < 2:
            return [], []

        def by_column_alone(expr: Expr) -> bool:
            depths = {self.depths.get(counter, math.inf) for counter in expr.variables}
            return max(depths, default=0) == innermost and innermost - 1 not in depths

        def is_free(expr: Expr) -> bool:
            return expr.op == "variable" or (expr.op in ("sum", "load") and all(map(is_free, expr.args)))

        exprs = walk(expr for store in self.kernel.stores for expr in store)
        used = dict.fromkeys(arg for expr in exprs if not by_column_alone(expr) for arg in expr.args)
        tabled = [expr for expr in used if by_column_alone(expr) and not is_free(expr)]
        values = [self.name(expr) for expr in tabled]
        fill = [*self.blocks[innermost], *(f"table{n}[at] = {value}" for n, value in enumerate(values))]
        self.forget(innermost)
        for n, expr in enumerate(tabled):
            self.names[expr] = self.assign(f"table{n}[at]", expr.type, innermost)
        return [f"table{n} = table({_TILE}, {_TYPES[expr.type]})" for n, expr in enumerate(tabled)], fill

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
