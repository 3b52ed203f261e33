"""Matrix products."""

import math
import re
from collections.abc import Sequence
from typing import Any

import numpy as np

from gtpipe.sentis.models.folding import Known
from gtpipe.sentis.models.operators.declaration import operator, same_as_ops
from gtpipe.sentis.models.operators.layout import reshaped
from gtpipe.sentis.ops.declaration import Builder, Floats, Operand, require

same_as_ops("MatMul")


@operator("Gemm")
def _gemm(
    ops: Builder,
    a: Floats,
    b: Floats,
    c: Floats | None = None,
    *,
    alpha: float = 1.0,
    beta: float = 1.0,
    transA: bool = False,
    transB: bool = False,
) -> Any:
    require(b.rank == 2, "b", "have rank 2", b)
    if transA and a.rank > 1:
        a = ops.transpose(a, [*range(a.rank - 2), a.rank - 1, a.rank - 2])
    if transB:
        b = b.transposed if isinstance(b, Known) else ops.transpose(b)
    product = ops.mat_mul(a, b) if alpha == 1 else ops.mul(ops.mat_mul(a, b), alpha)
    return product if c is None or beta == 0 else ops.add(product, c if beta == 1 else ops.mul(c, beta))


# A tensor, and the letter of each of its axes.
_Term = tuple[Operand, str]


def _arranged(ops: Builder, term: _Term, letters: str) -> Any:
    """Sum over the axes that are not among `letters`, and put the others in that order."""
    x, own = term
    if summed := [axis for axis, letter in enumerate(own) if letter not in letters]:
        x, own = ops.reduce_sum(x, summed, False), "".join(letter for letter in own if letter in letters)
    return x if own == letters else ops.transpose(x, [own.index(letter) for letter in letters])


def _diagonal(ops: Builder, term: _Term) -> _Term:
    """Take the diagonal wherever a letter names two axes."""
    x, letters = term
    for first, letter in enumerate(letters):
        if (second := letters.rindex(letter)) != first:
            others = [axis for axis in range(x.rank) if axis not in (first, second)]
            size, sizes = x.sizes[first], [x.sizes[axis] for axis in others]
            square = ops.reshape(ops.transpose(x, [*others, first, second]), [*sizes, size * size])
            x = ops.gather(square, Known(np.arange(size) * (size + 1)), -1)
            return _diagonal(ops, (x, "".join(letters[axis] for axis in others) + letter))
    return term


def _contracted(ops: Builder, left: _Term, right: _Term, needed: str) -> _Term:
    """Multiply two terms as batches of matrices, summing over the letters that are not `needed` later."""
    batch, inner = (
        "".join(at for at in left[1] if at in right[1] and (at in needed) == kept) for kept in (True, False)
    )
    rows, columns = ("".join(at for at in own if at in needed and at not in batch) for own in (left[1], right[1]))
    x, y = _arranged(ops, left, batch + rows + inner), _arranged(ops, right, batch + inner + columns)
    start = len(batch)
    heights, widths = x.sizes[start : start + len(rows)], y.sizes[start + len(inner) :]
    x = reshaped(ops, x, [*x.sizes[:start], math.prod(heights), math.prod(x.sizes[start + len(rows) :])])
    y = reshaped(ops, y, [*y.sizes[:start], math.prod(y.sizes[start : start + len(inner)]), math.prod(widths)])
    product = ops.mat_mul(x, y)
    return reshaped(ops, product, [*product.sizes[:start], *heights, *widths]), batch + rows + columns


@operator("Einsum")
def _einsum(ops: Builder, tensors: Sequence[Floats], *, equation: str) -> Any:
    sources, arrow, result = equation.replace(" ", "").partition("->")
    written = sources.split(",")
    require(len(written) == len(tensors), "equation", f"have {len(tensors)} terms", equation)
    # Digits name the axes that an ellipsis stands for, counted from the last so that they broadcast.
    counts = [x.rank - len(own.replace("...", "")) for x, own in zip(tensors, written, strict=True)]
    digits = "76543210"[8 - max(0, *counts) :]
    letters = [own.replace("...", digits[len(digits) - count :]) for own, count in zip(written, counts, strict=True)]
    require([x.rank for x in tensors] == list(map(len, letters)), "equation", "name each axis", equation)
    if not arrow:
        result = "..." + "".join(sorted(at for at in re.findall("[A-Za-z]", sources) if sources.count(at) == 1))
    result = result.replace("...", digits)
    total, *rest = (_diagonal(ops, term) for term in zip(tensors, letters, strict=True))
    while rest:
        term, *rest = rest
        total = _contracted(ops, total, term, result + "".join(own for _, own in rest))
    return _arranged(ops, total, result)
