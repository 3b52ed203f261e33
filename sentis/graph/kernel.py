"""What fusion hands to a backend: buffers, and the kernels that fill them."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gtpipe.sentis.graph.expr import Expr, Index, Type, constant, flatten, terms, variable, walk
from gtpipe.sentis.ops.declaration import Op

UNROLLED_AXIS = 4
_UNROLL_FROM_ELEMENTS = 1024
_UNROLL_UP_TO_EXPRESSIONS = 1200
_CACHE_LINE = 16


@dataclass(frozen=True, eq=False)
class Buffer:
    """A contiguous array. Unless it is shared by all items, it has a leading batch axis besides `sizes`."""

    sizes: tuple[int, ...]
    dtype: np.dtype[Any]
    shared: bool = False

    @property
    def length(self) -> int:
        return math.prod(self.sizes)

    def offset(self, item: Expr, index: Index) -> Expr:
        """Return the position in the array of one item's element."""
        within = flatten(index, self.sizes)
        return within if self.shared else item * self.length + within


@dataclass(frozen=True)
class Loop:
    """One loop of a kernel. It counts `counter`, and also covers the outer axes merged into it."""

    counter: Expr
    merged: tuple[Expr, ...] = ()

    @property
    def extent(self) -> int:
        """The steps for one item. The first loop takes this many for each item of the batch."""
        return math.prod(axis.detail for axis in (*self.merged, self.counter))


@dataclass(frozen=True)
class MapKernel:
    """Nested loops, outermost first, whose body stores some values at some offsets of `output`."""

    loops: Sequence[Loop]
    stores: Sequence[tuple[Expr, Expr]]
    output: Buffer
    inputs: Sequence[Buffer]

    @property
    def counters(self) -> set[Expr]:
        """The variables of all loops."""
        return {axis for loop in self.loops for axis in (loop.counter, *loop.merged)}

    @property
    def expressions(self) -> list[Expr]:
        """Each store's offset and value."""
        return [expr for store in self.stores for expr in store]

    def with_expressions(self, exprs: Sequence[Expr]) -> "MapKernel":
        """Return this kernel with other `expressions`."""
        return dataclasses.replace(self, stores=list(zip(exprs[::2], exprs[1::2], strict=True)))

    def crossing_loop(self) -> int | None:
        """Find the depth of an outer loop that a load runs along while the innermost strides far: a transpose."""
        offsets = [terms(expr.args[0])[0] for expr in walk(self.expressions) if expr.op == "load"]
        far = [offset for offset in offsets if abs(offset.get(self.loops[-1].counter, 0)) >= _CACHE_LINE]
        for depth, loop in enumerate(self.loops[:-1], start=1):
            near = any(0 < abs(offset.get(loop.counter, 0)) <= UNROLLED_AXIS for offset in far)
            if near and min(loop.extent, self.loops[-1].extent) >= _CACHE_LINE:
                return depth
        return None


@dataclass(frozen=True)
class OwnKernel:
    """An op that each backend implements by hand. Its tensor arguments are buffers."""

    op: Op
    arguments: Mapping[str, Any]
    output: Buffer
    inputs: Sequence[Buffer]
    floats: frozenset[Buffer]
    """The inputs that the op reads as Float, whatever they are stored as."""


Kernel = MapKernel | OwnKernel


def map_kernel(output: Buffer, item: Expr, element: Callable[[Index], Expr]) -> MapKernel:
    """Make the loops that compute `element` at every index of `output`."""
    index = tuple(variable(size) if size > 1 else constant(0, Type.INDEX) for size in output.sizes)
    counters = [item, *(at for at in index if at.op == "variable")]

    def kernel(indices: Sequence[Index], counters: Sequence[Expr]) -> tuple[MapKernel, list[Expr]]:
        stores = [(output.offset(item, at), element(at)) for at in indices]
        exprs = list(walk(expr for store in stores for expr in store))
        inputs = dict.fromkeys(expr.detail for expr in exprs if expr.op == "load")
        loops = _merged(counters, _uses(exprs, stores))
        return MapKernel(loops, stores, output, list(inputs)), exprs

    def unrolled(axis: Expr, count: int) -> MapKernel:
        """Make the kernel with `count` neighbours on an axis in one loop body."""
        coarse = [variable(axis.detail // count)] if count < axis.detail else []
        first = coarse[0] * count if coarse else constant(0, Type.INDEX)
        indices = [tuple(first + n if at is axis else at for at in index) for n in range(count)]
        return kernel(indices, [*(counter for counter in counters if counter is not axis), *coarse])[0]

    rolled, exprs = kernel([index], counters)
    if output.length < _UNROLL_FROM_ELEMENTS or len(exprs) > _UNROLL_UP_TO_EXPRESSIONS:
        return rolled
    # Columns that repeat or interleave their sources, as in upsampling: unrolled, they need no division.
    for expr in exprs:
        if expr.op == "div" and expr.type is Type.INDEX and expr.variables == {counters[-1]}:
            count = expr.args[1].detail
            if count <= UNROLLED_AXIS and counters[-1].detail % count == 0:
                return unrolled(counters[-1], count)
    # A colour axis: its values share their index arithmetic, and the loop around it can be vectorised.
    short = [loop.counter for loop in rolled.loops[1:] if not loop.merged and loop.extent <= UNROLLED_AXIS]
    return unrolled(short[-1], short[-1].detail) if short else rolled


def _uses(exprs: Sequence[Expr], stores: Sequence[tuple[Expr, Expr]]) -> list[dict[Expr, int]]:
    """List every index that the kernel computes with, as the factors of its atoms."""
    indices = [arg for expr in exprs if expr.op != "sum" for arg in expr.args if arg.type is Type.INDEX]
    return [terms(index)[0] for index in (*indices, *(offset for offset, _ in stores))]


def _merged(counters: Sequence[Expr], uses: Sequence[Mapping[Expr, int]]) -> list[Loop]:
    """Join neighbouring axes wherever every index steps through both as through one."""
    loops = [Loop(counters[0])]
    for inner in counters[1:]:
        outer = loops[-1]
        if all(use.get(outer.counter, 0) == use.get(inner, 0) * inner.detail for use in uses):
            loops[-1] = Loop(inner, (*outer.merged, outer.counter))
        else:
            loops.append(Loop(inner))
    return loops
