"""What fusion hands to a backend: buffers, and the kernels that fill them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gtpipe.sentis.graph.expr import Expr, Index, Type, constant, flatten, terms, variable, walk
from gtpipe.sentis.ops.declaration import Op

UNROLLED_AXIS = 4
_UNROLL_FROM_ELEMENTS = 1024
_UNROLL_UP_TO_EXPRESSIONS = 600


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
        within = flatten(index, self.sizes)
        return within if self.shared else item * self.length + within


@dataclass(frozen=True)
class Loop:
    """One loop of a kernel. It counts `counter`, and also covers the outer axes merged into it."""

    counter: Expr
    merged: tuple[Expr, ...] = ()

    @property
    def extent(self) -> int:
        """For one item. The first loop runs this many times for each item of the batch."""
        return math.prod(axis.detail for axis in (*self.merged, self.counter))


@dataclass(frozen=True)
class MapKernel:
    """Nested loops, outermost first, whose body stores some values at some offsets of `output`."""

    loops: Sequence[Loop]
    stores: Sequence[tuple[Expr, Expr]]
    output: Buffer
    inputs: Sequence[Buffer]

    @property
    def expressions(self) -> list[Expr]:
        """Each store's offset and value."""
        return [expr for store in self.stores for expr in store]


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
    """The loops that compute `element` at every index of `output`."""
    index = tuple(variable(size) if size > 1 else constant(0, Type.INDEX) for size in output.sizes)
    counters = [item, *(at for at in index if at.op == "variable")]

    def kernel(indices: Sequence[Index], counters: Sequence[Expr]) -> tuple[MapKernel, int]:
        stores = [(output.offset(item, at), element(at)) for at in indices]
        exprs = list(walk(expr for store in stores for expr in store))
        inputs = dict.fromkeys(expr.detail for expr in exprs if expr.op == "load")
        loops = _merged(counters, _uses(exprs, stores))
        return MapKernel(loops, stores, output, list(inputs)), len(exprs)

    rolled, size = kernel([index], counters)
    short = [loop.counter for loop in rolled.loops[1:] if not loop.merged and loop.extent <= UNROLLED_AXIS]
    if not short or output.length < _UNROLL_FROM_ELEMENTS or size > _UNROLL_UP_TO_EXPRESSIONS:
        return rolled
    # A colour axis: its values share their index arithmetic, and the loop around it can be vectorised.
    axis = short[-1]
    indices = [tuple(constant(n, Type.INDEX) if at is axis else at for at in index) for n in range(axis.detail)]
    return kernel(indices, [counter for counter in counters if counter is not axis])[0]


def _uses(exprs: Sequence[Expr], stores: Sequence[tuple[Expr, Expr]]) -> list[dict[Expr, int]]:
    """Every index that the kernel computes with, as the factors of its atoms."""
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
