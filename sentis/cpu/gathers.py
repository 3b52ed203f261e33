"""Speeding up loads from scattered places, which are what a resampling kernel spends its time on."""

import functools
import itertools
import operator
from collections import defaultdict

import numpy as np

from gtpipe.sentis.graph.expr import (
    INT_MAX,
    Expr,
    Type,
    constant,
    make,
    maximum,
    minimum,
    parameter,
    replace,
    terms,
    walk,
    where,
)
from gtpipe.sentis.graph.kernel import UNROLLED_AXIS, Buffer, MapKernel


def scattering_atoms(load: Expr, counter: Expr) -> list[Expr]:
    """Return the parts of a load's offset that do not advance in even steps with `counter`."""
    return [atom for atom in terms(load.args[0])[0] if counter in atom.variables and atom is not counter]


def is_gather(expr: Expr, kernel: MapKernel) -> bool:
    """Whether this is a load outside every fold, from places that are scattered along the innermost loop."""
    is_load = expr.op in ("load", "word") and expr.variables <= kernel.counters
    return is_load and bool(scattering_atoms(expr, kernel.loops[-1].counter))


def gathers_of_next_row(kernel: MapKernel) -> list[tuple[Buffer, Expr]]:
    """Return byte offsets to prefetch: along each source row that the next output row gathers from.

    The processor's own prefetcher starts anew on each page, and a row is about a page.
    """
    rows, column = kernel.loops[-2], kernel.loops[-1].counter
    if rows.merged:
        return []
    by_row: dict[object, tuple[Buffer, Expr]] = {}
    for expr in walk(kernel.expressions):
        if is_gather(expr, kernel):
            of_row = {atom: by for atom, by in terms(expr.args[0])[0].items() if rows.counter in atom.variables}
            if of_row and not any(column in atom.variables for atom in of_row):
                (offset,) = replace(expr.args[:1], {rows.counter: minimum(rows.counter + 1, rows.extent - 1)})
                by_row[expr.detail, *of_row.items()] = expr.detail, offset * expr.detail.dtype.itemsize
    return list(by_row.values())


def _within_item(offset: Expr, buffer: Buffer, kernel: MapKernel) -> Expr:
    """Take the item's start off an offset, which leaves the bounds of a place in one item."""
    first = kernel.loops[0]
    return offset if buffer.shared else offset - (*first.merged, first.counter)[0] * buffer.length


def _load_run(kernel: MapKernel, first: Expr, count: int) -> list[Expr] | None:
    """Read `count` bytes from the load `first` on as one word, if it has room for that inside the buffer."""
    (offset,), buffer = first.args, first.detail
    size = 4 if count <= 4 else 8
    place, spare = _within_item(offset, buffer, kernel), size - count
    if place.high + size <= buffer.length:
        skipped = 0
    elif place.low >= spare:
        skipped = spare
    else:
        return _load_lone_pixel(kernel, first) if count == 3 else None
    word = make("word", Type.INT if size == 4 else Type.INDEX, (offset - skipped,), buffer)
    halves = [word] if size == 4 else [make("half", Type.INT, (word,), half) for half in range(2)]
    return [halves[at // 4] >> 8 * (at % 4) & 255 for at in range(skipped, skipped + count)]


def _load_lone_pixel(kernel: MapKernel, first: Expr) -> list[Expr] | None:
    """Read three bytes with one of the pixel's left neighbour, or in column 0 of its right neighbour."""
    multiples = terms(first.args[0])[0]
    column = next((atom for atom in scattering_atoms(first, kernel.loops[-1].counter) if multiples[atom] == 3), None)
    if column is None or column.low != 0 or column.high < 1 or min(multiples.values()) < 0:
        return None
    start = first.args[0] - column * 3 + maximum(column * 3 - 1, 0)
    word = make("word", Type.INT, (start,), first.detail) >> where(column < 1, 0, 8)
    return [word >> 8 * channel & 255 for channel in range(3)]


def load_whole_pixels(kernel: MapKernel) -> MapKernel:
    """Rewrite a kernel to gather up to eight neighbouring bytes, such as two RGB pixels, with one load."""
    # Loads whose offsets differ by a constant, by that constant.
    neighbours: dict[object, dict[int, Expr]] = defaultdict(dict)
    for expr in walk(kernel.expressions):
        if expr.op == "load" and expr.detail.dtype == np.uint8 and is_gather(expr, kernel):
            multiples, offset = terms(expr.args[0])
            neighbours[expr.detail, expr.type, tuple(multiples.items())][offset] = expr
    replacements: dict[Expr, Expr] = {}
    for loads in neighbours.values():
        for start in (at for at in loads if at - 1 not in loads):
            run = [loads[at] for at in itertools.takewhile(loads.__contains__, itertools.count(start))]
            if 1 < len(run) <= 8 and (values := _load_run(kernel, run[0], len(run))):
                replacements |= {load: value.to(load.type) for load, value in zip(run, values, strict=True)}
    return kernel.with_expressions(replace(kernel.expressions, replacements))


def moving_places(kernel: MapKernel) -> dict[Expr, list[Expr]]:
    """For each gather, the parts of its offset that are made from Ints which change with the column and the row."""
    *outer, column = (loop.counter for loop in kernel.loops)
    places = {
        expr: [
            atom
            for atom in scattering_atoms(expr, column)
            if atom.op == "convert" and atom.args[0].type is Type.INT and not atom.variables.isdisjoint(outer[-1:])
        ]
        for expr in walk(kernel.expressions)
        if is_gather(expr, kernel)
    }
    return {load: atoms for load, atoms in places.items() if atoms}


def add_places_as_ints(kernel: MapKernel) -> MapKernel:
    """Rewrite gathers to combine their row and column in 32 bits. Most processors cannot vectorise that in 64."""
    replacements = {}
    for load, atoms in moving_places(kernel).items():
        multiples = terms(load.args[0])[0]
        place = functools.reduce(operator.add, (atom * multiples[atom] for atom in atoms))
        if len(atoms) > 1 and max(-place.low, place.high, *(abs(multiples[atom]) for atom in atoms)) <= INT_MAX:
            parts = (atom.args[0] * _factor(multiples[atom]) for atom in atoms)
            narrow = make(
                "convert", Type.INDEX, (functools.reduce(operator.add, parts),), None, (place.low, place.high)
            )
            replacements[load.args[0]] = load.args[0] - place + narrow
    return kernel.with_expressions(replace(kernel.expressions, replacements))


def _factor(value: int) -> Expr:
    return (constant if abs(value) <= UNROLLED_AXIS else parameter)(value, Type.INT)
