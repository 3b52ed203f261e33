"""Printing a kernel as Python source for numba."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from gtpipe.sentis.cpu.gathers import gathers_of_next_row, load_whole_pixels, scattering_atoms
from gtpipe.sentis.graph.expr import Expr, Type, walk
from gtpipe.sentis.graph.kernel import Buffer, MapKernel
from gtpipe.sentis.graph.printing import Printer, indented

_TILE, _CROSSING_TILE = 1024, 64
_VECTOR = 16
# Words that are gathered from every other column cross a cache line this often.
_PREFETCH_STEP = 8
_HEADER = """\
from math import inf, nan

import numpy as np
from numba import boolean, float32, float64, int32, int64, uint8, uint16, uint32, uint64

from gtpipe.sentis.cpu.intrinsics import fetch, fma, llvm, load, quotient, reinterpret, select, store, table, tune

"""
_TYPES = {Type.FLOAT: "float32", Type.INT: "int32", Type.BOOL: "boolean", Type.INDEX: "int64"}
_TABLE_TYPES = {**_TYPES, Type.BOOL: "int32"}


def _stored_as(buffer: Buffer) -> str:
    return "uint8" if buffer.dtype == np.bool_ else buffer.dtype.name


class NumbaPrinter(Printer):
    """Prints `kernel(first, last, parted, words)`, which takes steps first:last of the loop at the depth `parted`.

    The words are each loop's start and stop, the addresses, and the parameters.
    """

    types = _TYPES
    # numba computes int32 in 64 bits, so each result is narrowed again.
    templates: ClassVar[Mapping[str | tuple[str, Type], str]] = {
        "convert": "{1}({0})",
        "not": "not {0}",
        "shr": "int32({0} >> {1})",
        "shl": "int32({0} << {1})",
        "xor": "int32({0} ^ {1})",
        "fma": "fma({0}, {1}, {2})",
        "reinterpret": "reinterpret({0})",
        "library": "float32(np.{2}({3})) if {0} else {1}",
        "word": "load({0} + {1}, 0, int32)",
        "select": "select({0}, {1}, {2})",
        "break_if_equal": "if {0} == {1}: break",
        "abs": "llvm('fabs', {0})",
        **{name: f"llvm('{name}', {{0}})" for name in ("ceil", "floor", "rint", "sqrt")},
        **{
            (name, Type.INT): f"int32({{0}} {sign} {{1}})"
            for name, sign in {"add": "+", "sub": "-", "mul": "*", "and": "&", "or": "|"}.items()
        },
        ("div", Type.INT): "int32(quotient({0}, {1}))",
        ("div", Type.INDEX): "int64(uint64({0}) // uint64({1}))",
    }

    def __init__(self, kernel: MapKernel) -> None:
        super().__init__(load_whole_pixels(kernel))
        self._innermost = len(kernel.loops)
        self._tables: dict[Expr, str] = {}
        loops = self._loops()
        words = [f"{end}{depth}" for depth in range(1, self._innermost + 1) for end in ("start", "stop")]
        words += self.buffers.values()
        lines = ["tune()", *(f"{word} = words[{at}]" for at, word in enumerate(words))]
        for depth in range(1, self._innermost + 1):
            lines.append(f"stop{depth} = select(parted == {depth}, start{depth} + last, stop{depth})")
            lines.append(f"start{depth} = select(parted == {depth}, start{depth} + first, start{depth})")
        for at, (expr, name) in enumerate(self.parameters.items(), start=len(words)):
            lines.append(f"{name} = load(words.ctypes.data + {8 * at}, 0, {_TYPES[expr.type]})")
        tables = {name: _TABLE_TYPES[expr.type] for expr, name in self._tables.items()}
        lines += [f"{name} = table({_TILE}, {element})" for name, element in tables.items()]
        self.source = "\n".join(
            [_HEADER, "def kernel(first, last, parted, words):", *indented([*lines, *self.blocks[0], *loops]), ""]
        )

    def parameter_words(self) -> list[int]:
        """Return the bits of each parameter, for the end of `words`."""
        return [
            int(np.float32(expr.detail).view(np.int32)) if expr.type is Type.FLOAT else expr.detail
            for expr in self.parameters
        ]

    def _loops(self) -> list[str]:
        """Print the loop nest. With tables or a transpose, the innermost loop covers a tile of columns."""
        for_all_rows = self._tabulate(self._column_values())
        for_each_row = self._tabulate(self._gathers())
        for expr in list(walk(self.kernel.expressions, skip=self._tables)):
            if expr.op in ("fold", "library") and self._runs_along_row(expr):
                for_each_row += self._fold_over_tile(expr) if expr.op == "fold" else self._rare_over_tile(expr)
        if for_all_rows:
            for_each_row += self._prefetches()
        crossing = None if for_all_rows else self.kernel.crossing_loop()
        tiled_from = crossing
        if not crossing and self._tables:
            tiled_from = self._innermost - 1 if for_all_rows else self._innermost
        body = self.stores()
        for depth in range(self._innermost, 0, -1):
            body = [*self.blocks[depth], *body]
            if tiled_from and depth == self._innermost:
                body = [*for_each_row, *self._over_tile(body)]
            else:
                body = [f"for i{depth} in range(start{depth}, stop{depth}):", *indented(body)]
            if depth == tiled_from:
                start, stop = f"start{self._innermost}", f"stop{self._innermost}"
                step = _CROSSING_TILE if crossing else _TILE
                tile = [f"width = min({step}, {stop} - tile)", *for_all_rows, *body]
                body = [f"for tile in range({start}, {stop}, {step}):", *indented(tile)]
        return body

    def _over_tile(self, body: Sequence[str], step: int = 1) -> list[str]:
        return [f"for at in range(0, width, {step}):", *indented([f"i{self._innermost} = tile + at", *body])]

    def _prefetches(self) -> list[str]:
        places = gathers_of_next_row(self.kernel)
        lines = [f"fetch({self.buffers[buffer]} + {self.name(offset)})" for buffer, offset in places]
        return self._pass(lines, _PREFETCH_STEP) if lines else []

    def _pass(self, lines: Sequence[str], step: int = 1) -> list[str]:
        """Print a loop over the tile that ends with `lines`, after all that has been printed for them."""
        loop = self._over_tile([*self.blocks[self._innermost], *lines], step)
        self.forget(self._innermost)
        for expr, table in self._tables.items():
            self.names[expr] = f"({table}[at] != 0)" if expr.type is Type.BOOL else f"{table}[at]"
        return loop

    def _tabulate(self, exprs: Sequence[Expr]) -> list[str]:
        """Print a loop that stores `exprs` in tables for one tile. What is printed later reads them from there."""
        stores = []
        for expr in exprs:
            if expr not in self._tables:
                self._tables[expr] = f"table{len(self._tables)}"
                stores.append(f"{self._tables[expr]}[at] = {self.name(expr)}")
        return self._pass(stores) if stores else []

    def _runs_along_row(self, expr: Expr) -> bool:
        """Whether `expr` is outside every fold, differs from column to column, and loops alike in all of them."""
        loop = self.kernel.loops[-1]
        counters = self.kernel.counters
        alike = expr.op != "fold" or self._is_outer(expr.args[-1])
        return loop.extent >= _VECTOR and loop.counter in expr.variables and expr.variables <= counters and alike

    def _is_outer(self, expr: Expr) -> bool:
        """Whether `expr` depends only on loops outside the innermost."""
        return all(self.depths.get(counter, math.inf) < self._innermost for counter in expr.variables)

    def _fold_over_tile(self, fold: Expr) -> list[str]:
        """Print a fold with its loops outside the loop over the tile, which can then be vectorised."""
        table, nest = f"table{len(self._tables)}", [fold]
        lines = self._pass([f"{table}[at] = {self.name(fold.args[2])}"])
        while (body := nest[-1].args[3]).op == "fold" and body.args[2] is nest[-1].args[1]:
            if not self._is_outer(body.args[-1]):
                break
            nest.append(body)
        for level, each in enumerate(nest):
            self.names[each.args[0]], self.depths[each.args[0]] = f"j{level}", self._innermost
        self.names[nest[-1].args[1]] = f"{table}[at]"
        value, self._tables[fold] = self.name(body), table
        if fold.detail:
            loop = self._pass([f"changed |= {table}[at] != {value}", f"{table}[at] = {value}"])
            loop = ["changed = False", *loop, "if not changed: break"]
        else:
            loop = self._pass([f"{table}[at] = {value}"])
        for level, each in reversed(list(enumerate(nest))):
            loop = self.loop(f"j{level}", self.name(each.args[-1]), loop)
        return lines + loop

    def _rare_over_tile(self, call: Expr) -> list[str]:
        """Print a `library` value. A branch would stop vectorising, so a second pass handles the rare cases."""
        rarely, usual = call.args[:2]
        lines = self._tabulate([arg for arg in call.args if not self._is_outer(arg)])
        lines += ["rare = False", *self._pass([f"rare |= {self.name(rarely)}"])]
        value, self._tables[call] = self.name(call), self._tables[usual]
        return [*lines, "if rare:", *indented(self._pass([f"{self._tables[call]}[at] = {value}"]))]

    def _column_values(self) -> list[Expr]:
        """Find what depends on the column and not on the row, such as a resize's source columns."""

        def by_column_alone(expr: Expr) -> bool:
            depths = {self.depths.get(counter, math.inf) for counter in expr.variables}
            return max(depths, default=0) == self._innermost > 1 and self._innermost - 1 not in depths

        def is_free(expr: Expr) -> bool:
            return not expr.args or (expr.op in ("sum", "load") and all(map(is_free, expr.args)))

        readers = (expr for expr in walk(self.kernel.expressions) if not by_column_alone(expr))
        read = dict.fromkeys(arg for expr in readers for arg in expr.args)
        return [expr for expr in read if by_column_alone(expr) and not is_free(expr)]

    def _gathers(self) -> list[Expr]:
        """Find the scattered loads that feed arithmetic. In a loop of their own, they let it vectorise."""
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

    def store(self, offset: str, value: str) -> str:
        output = self.kernel.output
        if output.dtype == np.bool_:
            value = f"{value} != 0"
        return f"store(b0, {offset}, {_stored_as(output)}({value}))"

    def assignment(self, name: str, value: str, type: Type | None) -> str:
        return f"{name} = {value}"

    def loop(self, counter: str, extent: str, body: Sequence[str]) -> list[str]:
        return [f"for {counter} in range({extent}):", *indented(body)]
