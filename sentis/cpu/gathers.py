"""Speeding up loads from scattered places, which are what a resampling kernel spends its time on."""

from collections import defaultdict

import numpy as np

from gtpipe.sentis.graph.expr import Expr, Type, make, maximum, minimum, primitive, replace, terms, walk, where
from gtpipe.sentis.graph.kernel import Buffer, MapKernel


def scattering_atoms(load: Expr, counter: Expr) -> list[Expr]:
    """Return the parts of a load's offset that do not advance in even steps with `counter`."""
    return [atom for atom in terms(load.args[0])[0] if counter in atom.variables and atom is not counter]


def gathers_of_next_row(kernel: MapKernel) -> list[tuple[Buffer, Expr]]:
    """Return byte offsets to prefetch: along each source row that the next output row gathers from.

    The processor's own prefetcher starts anew on each page, and a row is about a page.
    """
    rows, column = kernel.loops[-2], kernel.loops[-1].counter
    if rows.merged:
        return []
    counters = kernel.counters
    by_row: dict[object, tuple[Buffer, Expr]] = {}
    for expr in walk(kernel.expressions):
        if expr.op in ("load", "word") and scattering_atoms(expr, column) and expr.variables <= counters:
            of_row = {atom: by for atom, by in terms(expr.args[0])[0].items() if rows.counter in atom.variables}
            if of_row and not any(column in atom.variables for atom in of_row):
                (offset,) = replace(expr.args[:1], {rows.counter: minimum(rows.counter + 1, rows.extent - 1)})
                by_row[expr.detail, *of_row.items()] = expr.detail, offset * expr.detail.dtype.itemsize
    return list(by_row.values())


def load_whole_pixels(kernel: MapKernel) -> MapKernel:
    """Rewrite a kernel to read the three bytes of each gathered pixel as one 32-bit word."""
    counter = kernel.loops[-1].counter
    pixels: dict[object, dict[int, Expr]] = defaultdict(dict)
    for expr in walk(kernel.expressions):
        if expr.op == "load" and expr.detail.dtype == np.uint8:
            multiples, offset = terms(expr.args[0])
            pixels[expr.detail, expr.type, tuple(multiples.items())][offset] = expr
    replacements = {}
    for channels in pixels.values():
        first = channels[min(channels)]
        multiples, offset = terms(first.args[0])
        columns = [atom for atom in scattering_atoms(first, counter) if multiples[atom] == 3]
        if sorted(channels) != [offset, offset + 1, offset + 2] or not columns or min(multiples.values()) < 0:
            continue
        column = columns[0]
        if column.low != 0 or column.high < 1:
            continue
        # The fourth byte is the pixel's left neighbour's, or in column 0 its right neighbour's: always in bounds.
        start = first.args[0] - column * 3 + maximum(column * 3 - 1, 0)
        word = primitive("shr", make("word", Type.INT, (start,), first.detail), where(column < 1, 0, 8))
        for channel in range(3):
            byte = primitive("and", primitive("shr", word, 8 * channel), 255)
            replacements[channels[offset + channel]] = byte.to(first.type)
    return kernel.with_expressions(replace(kernel.expressions, replacements))
