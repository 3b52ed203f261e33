"""Printing a kernel as Python source that emits its LLVM instructions, for numba to compile and cache."""

import math
from collections.abc import Mapping, Sequence
from typing import ClassVar

import numpy as np

from gtpipe.sentis.cpu.gathers import (
    add_places_as_ints,
    gathers_of_next_row,
    is_gather,
    load_whole_pixels,
    moving_places,
)
from gtpipe.sentis.graph.expr import Expr, Type, walk
from gtpipe.sentis.graph.kernel import Buffer, MapKernel
from gtpipe.sentis.graph.printing import Printer, indented

_TILE, _CROSSING_TILE = 1024, 64
_VECTOR = 16
# Tables that lay a multiple of 4 KiB apart would compete for the same few places in the cache.
_TABLE_LENGTH = _TILE + 3 * _VECTOR
# Words that are gathered from every other column cross a cache line this often.
_PREFETCH_STEP = 8
_MODULE = """\
from math import inf, nan

from gtpipe.sentis.cpu.emitter import emitted


@emitted
def body(e, first, last, parted, words):
{}


def kernel(first, last, parted, words):
    body(first, last, parted, words.ctypes.data)
"""
_TYPES = {Type.FLOAT: "'float32'", Type.INT: "'int32'", Type.BOOL: "'bool'", Type.INDEX: "'int64'"}
_TABLE_TYPES = {**_TYPES, Type.BOOL: "'int32'"}
_BINARY = {"add": "add", "sub": "sub", "mul": "mul", "and": "and_", "or": "or_", "xor": "xor", "shl": "shl"}
_NEW_FLAG = "e.variable(e.number(0, 'bool'))"
_COMPARISONS = {"lt": "<", "le": "<="}


def _stored_as(buffer: Buffer) -> str:
    return repr("uint8" if buffer.dtype == np.bool_ else buffer.dtype.name)


def _index(value: int) -> str:
    return f"e.number({value}, 'int64')"


def _entry(table: str, type: Type) -> str:
    """Print the load of the current column from a table."""
    return f"e.convert(e.get({table}, at), 'bool')" if type is Type.BOOL else f"e.get({table}, at)"


def _set_entry(table: str, value: str, type: Type) -> str:
    """Print the store of the current column in a table."""
    value = f"e.convert({value}, {_TABLE_TYPES[type]})" if type is Type.BOOL else value
    return f"e.set({table}, at, {value})"


def _raise_flag(flag: str, condition: str) -> str:
    return f"e.store(e.or_(e.load({flag}), {condition}), {flag})"


class NumbaPrinter(Printer):
    """Prints `kernel(first, last, parted, words)`, which takes steps first:last of the loop at the depth `parted`.

    The words are each loop's start and stop, the addresses, and the parameters. In the source, `e` is an `Emitter`.
    """

    types = _TYPES
    templates: ClassVar[Mapping[str | tuple[str, Type], str]] = {
        **{name: f"e.{method}({{0}}, {{1}})" for name, method in _BINARY.items()},
        **{(name, Type.INDEX): f"e.{name}({{0}}, {{1}}, flags=['nsw'])" for name in ("add", "mul")},
        **{(name, Type.FLOAT): f"e.f{name}({{0}}, {{1}})" for name in ("add", "sub", "mul", "div")},
        **{name: f"e.icmp_signed('{sign}', {{0}}, {{1}})" for name, sign in _COMPARISONS.items()},
        **{(name, Type.FLOAT): f"e.fcmp_ordered('{sign}', {{0}}, {{1}})" for name, sign in _COMPARISONS.items()},
        **{name: f"e.math('{name}', {{0}})" for name in ("ceil", "floor", "rint", "sqrt")},
        "abs": "e.math('fabs', {0})",
        "fma": "e.math('fma', {0}, {1}, {2})",
        "library": "e.library({0}, {1}, '{2}', {3})",
        "eq": "e.equal({0}, {1})",
        "neg": "e.fneg({0})",
        "not": "e.not_({0})",
        "shr": "e.ashr({0}, {1})",
        "convert": "e.convert({0}, {1})",
        "select": "e.select({0}, {1}, {2})",
        "break_if_equal": "e.break_if(e.equal({0}, {1}))",
        ("reinterpret", Type.FLOAT): "e.reinterpret({0}, 'int32')",
        ("reinterpret", Type.INT): "e.reinterpret({0}, 'float32')",
        ("div", Type.INT): "e.quotient({0}, {1})",
        ("div", Type.INDEX): "e.udiv({0}, {1})",
    }

    def __init__(self, kernel: MapKernel) -> None:
        super().__init__(add_places_as_ints(load_whole_pixels(kernel)))
        self._innermost = len(kernel.loops)
        self._tables: dict[Expr, str] = {}
        loops = self._loops()
        depths = range(1, self._innermost + 1)
        integers = [*(f"{end}{depth}" for depth in depths for end in ("start", "stop")), *self.buffers.values()]
        words = dict.fromkeys(integers, Type.INDEX) | {name: expr.type for expr, name in self.parameters.items()}
        lines = [
            f"{name} = e.read_word(words, {_index(8 * at)}, {_TYPES[type]})"
            for at, (name, type) in enumerate(words.items())
        ]
        for depth in depths:
            lines.append(f"is_parted = e.equal(parted, {_index(depth)})")
            lines.append(f"stop{depth} = e.select(is_parted, e.add(start{depth}, last), stop{depth})")
            lines.append(f"start{depth} = e.select(is_parted, e.add(start{depth}, first), start{depth})")
        tables = {name: _TABLE_TYPES[expr.type] for expr, name in self._tables.items()}
        lines += [f"{name} = e.table({_TABLE_LENGTH}, {element})" for name, element in tables.items()]
        self.source = _MODULE.format("\n".join(indented([*lines, *self.blocks[0], *loops])))

    def parameter_words(self) -> list[int]:
        """Return the bits of each parameter, for the end of `words`."""
        return [
            int(np.float32(expr.detail).view(np.int32)) if expr.type is Type.FLOAT else expr.detail
            for expr in self.parameters
        ]

    def _loops(self) -> list[str]:
        """Print the loop nest. With tables or a transpose, the innermost loop covers a tile of columns."""
        for_all_rows = self._tabulate(self._column_values())
        places = [atom.args[0] for atoms in moving_places(self.kernel).values() for atom in atoms]
        for_each_row = self._tabulate(places) + self._tabulate(self._gathers())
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
                body = [f"for i{depth} in e.range(start{depth}, stop{depth}):", *indented(body)]
            if depth == tiled_from:
                start, stop = f"start{self._innermost}", f"stop{self._innermost}"
                step = _CROSSING_TILE if crossing else _TILE
                tile = [f"width = e.least({_index(step)}, e.sub({stop}, tile))", *for_all_rows, *body]
                body = [f"for tile in e.range({start}, {stop}, {step}):", *indented(tile)]
        return body

    def _over_tile(self, body: Sequence[str], step: int = 1) -> list[str]:
        column = f"i{self._innermost} = e.add(tile, at, flags=['nsw'])"
        return [f"for at in e.range({_index(0)}, width, {step}):", *indented([column, *body])]

    def _prefetches(self) -> list[str]:
        places = gathers_of_next_row(self.kernel)
        lines = [f"e.prefetch({self.buffers[buffer]}, {self.name(offset)})" for buffer, offset in places]
        return self._pass(lines, _PREFETCH_STEP) if lines else []

    def _pass(self, lines: Sequence[str], step: int = 1) -> list[str]:
        """Print a loop over the tile that ends with `lines`, after all that has been printed for them."""
        loop = self._over_tile([*self.blocks[self._innermost], *lines], step)
        self.forget(self._innermost)
        for expr, table in self._tables.items():
            self.names[expr] = _entry(table, expr.type)
        return loop

    def _tabulate(self, exprs: Sequence[Expr]) -> list[str]:
        """Print a loop that stores `exprs` in tables for one tile. What is printed later reads them from there."""
        stores = []
        for expr in exprs:
            if expr not in self._tables:
                self._tables[expr] = f"table{len(self._tables)}"
                stores.append(_set_entry(self._tables[expr], self.name(expr), expr.type))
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
        lines = self._pass([_set_entry(table, self.name(fold.args[2]), fold.type)])
        while (body := nest[-1].args[3]).op == "fold" and body.args[2] is nest[-1].args[1]:
            if not self._is_outer(body.args[-1]):
                break
            nest.append(body)
        for level, each in enumerate(nest):
            self.names[each.args[0]], self.depths[each.args[0]] = f"j{level}", self._innermost
        total = self.names[nest[-1].args[1]] = _entry(table, fold.type)
        value, self._tables[fold] = self.name(body), table
        update = _set_entry(table, value, fold.type)
        if fold.detail:
            loop = self._pass([_raise_flag("changed", f"e.not_(e.equal({total}, {value}))"), update])
            loop = [f"changed = {_NEW_FLAG}", *loop, "e.break_if(e.not_(e.load(changed)))"]
        else:
            loop = self._pass([update])
        for level, each in reversed(list(enumerate(nest))):
            loop = self.loop(f"j{level}", self.name(each.args[-1]), loop)
        return lines + loop

    def _rare_over_tile(self, call: Expr) -> list[str]:
        """Print a `library` value. A branch would stop vectorising, so a second pass handles the rare cases."""
        rarely, usual = call.args[:2]
        lines = self._tabulate([arg for arg in call.args if not self._is_outer(arg)])
        lines += [f"rare = {_NEW_FLAG}", *self._pass([_raise_flag("rare", self.name(rarely))])]
        value, self._tables[call] = self.name(call), self._tables[usual]
        second_pass = self._pass([_set_entry(self._tables[call], value, call.type)])
        return [*lines, "with e.if_then(e.load(rare)):", *indented(second_pass)]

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
        stored = self.kernel.expressions
        return [expr for expr in walk(stored, skip=self._tables) if is_gather(expr, self.kernel) and expr not in stored]

    def _print(self, expr: Expr) -> str:
        """Print also the two primitives that only `load_whole_pixels` makes."""
        if expr.op == "word":
            text = f"e.read_word({self.buffers[expr.detail]}, {self.names[expr.args[0]]}, {_TYPES[expr.type]})"
        elif expr.op == "half":
            word, table = self.names[expr.args[0]], self._tables.get(expr.args[0], "")
            if word == _entry(table, Type.INDEX):  # two 32-bit loads vectorise better than narrowing does
                text = f"e.get_half({table}, at, {expr.detail})"
            else:
                text = f"e.convert(e.lshr({word}, {_index(32 * expr.detail)}), 'int32')"
        else:
            return super()._print(expr)
        return self.assign(text, expr.type, self.depth(expr))

    def literal(self, value: float, type: Type) -> str:
        return f"e.number({value!r}, {_TYPES[type]})"

    def load(self, buffer: Buffer, offset: str, type: Type) -> str:
        value = f"e.read({self.buffers[buffer]}, {offset}, {_stored_as(buffer)})"
        if buffer.dtype == np.bool_:
            value = f"e.convert({value}, 'bool')"
        return f"e.convert({value}, {_TYPES[type]}, {buffer.dtype.kind == 'u'})"

    def store(self, offset: str, value: str) -> str:
        output = self.kernel.output
        if output.dtype == np.bool_:
            value = f"e.convert({value}, 'bool')"
        return f"e.write(b0, {offset}, e.convert({value}, {_stored_as(output)}))"

    def assignment(self, name: str, value: str, type: Type | None) -> str:
        return f"{name} = {value}" if type else f"e.store({value}, {name})"

    def accumulator(self, name: str, start: str, type: Type) -> tuple[str, str]:
        return f"{name} = e.variable({start})", f"e.load({name})"

    def loop(self, counter: str, extent: str, body: Sequence[str]) -> list[str]:
        return [f"for {counter} in e.range({_index(0)}, {extent}, may_be_empty=True):", *indented(body)]
