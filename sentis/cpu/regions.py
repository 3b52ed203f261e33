"""Splitting a kernel's rows where its tests of the column change, as at the edge of a padded image.

Between such places the tests and clamps fall away, and the loads become plain runs that vectorise.
"""

import dataclasses
import itertools

from gtpipe.sentis.graph.expr import Expr, Type, replace, terms, walk
from gtpipe.sentis.graph.kernel import Loop, MapKernel

_SPLIT_FROM_ELEMENTS = 1 << 14
_SHORTEST_REGION = 16
_MOST_REGIONS = 4


def _turning_points(kernel: MapKernel, counter: Expr) -> set[int]:
    """Find the values of `counter` at which a test that is linear in it stops, or starts, being decided."""
    points = set()
    for test in walk(kernel.expressions):
        if test.op in ("lt", "le") and test.args[0].type is Type.INDEX:
            multiples, offset = terms(test.args[0] - test.args[1] - int(test.op == "le"))
            factor = multiples.pop(counter, 0)
            if factor and not any(counter in atom.variables for atom in multiples):
                for extreme in min, max:
                    rest = offset + sum(extreme(atom.low * by, atom.high * by) for atom, by in multiples.items())
                    points.add(-(rest // factor) if factor > 0 else rest // -factor + 1)
    return points


def regions(kernel: MapKernel) -> list[tuple[MapKernel, int, int]]:
    """Split a kernel into some that together do its work, each with the start and stop of its innermost loop."""
    *outer, loop = kernel.loops
    if not outer or loop.merged or kernel.output.length < _SPLIT_FROM_ELEMENTS:
        return [(kernel, 0, loop.extent)]
    points = sorted({0, loop.extent, *(at for at in _turning_points(kernel, loop.counter) if 0 < at < loop.extent)})
    found: list[tuple[MapKernel, int, int]] = []
    for start, stop in itertools.pairwise(points):
        if len(points) > 2 and stop - start >= max(_SHORTEST_REGION, loop.extent // _MOST_REGIONS):
            counter = Expr("variable", Type.INDEX, (), loop.extent, (start, stop - 1))
            narrowed = kernel.with_expressions(replace(kernel.expressions, {loop.counter: counter}))
            found.append((dataclasses.replace(narrowed, loops=[*outer, Loop(counter)]), start, stop))
        elif found and found[-1][0] is kernel:  # neighbouring short regions become one
            found[-1] = kernel, found[-1][1], stop
        else:
            found.append((kernel, start, stop))
    return found
