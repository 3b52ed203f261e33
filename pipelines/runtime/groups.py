"""Sorting captures into groups that can be computed together."""

import functools
from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple, TypeVar

from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.tensor_column import Shape
from gtpipe.pipelines.plan.plan import Plan, Variant
from gtpipe.pipelines.trace.gaps import Gap
from gtpipe.pipelines.trace.stacks import canvas_for

_Key = TypeVar("_Key")


class Part(NamedTuple):
    """Rows of some captures that have one variant of the plan."""

    variant: Variant
    rows: Sequence[int]


def by_variant(plan: Plan, captures: Captures) -> list[Part]:
    """Sort the rows by their variant of the plan, as far as the columns that were read can tell."""
    read = {*captures.tensors, *captures.records.column_names}
    rows_with = functools.cache(lambda gap: gap.rows(captures) if gap.column in read else None)
    parts: list[Part] = []
    pending: list[tuple[frozenset[Gap], Sequence[int]]] = [(frozenset(), range(len(captures)))]
    while pending:
        gaps, rows = pending.pop()
        variant = plan.variant(gaps)
        found = {gap: has for gap in variant.optional - gaps if (has := rows_with(gap)) is not None}
        by_gaps: dict[frozenset[Gap], Sequence[int]] = {gaps: rows}
        if found:
            by_gaps = _grouped(rows, [gaps.union(gap for gap, has in found.items() if has[row]) for row in rows])
        if gaps in by_gaps:
            parts.append(Part(variant, by_gaps.pop(gaps)))
        # With further gaps, steps take other branches, and may ask about yet other columns.
        pending += by_gaps.items()
    return parts


def by_variant_and_shape(plan: Plan, captures: Captures, most: int) -> list[Part]:
    """Sort the rows into parts of at most `most`, in which each tensor column also has one shape or is null.

    For a mosaic, whose four images would seldom all be alike, it is enough that they need the same canvas.
    """
    mixed = [tensors for tensors in captures.tensors.values() if len(tensors.shapes()) + tensors.has_nulls > 1]
    shapes = [tuple(tensor and tensor.shape for tensor in tensors) for tensors in zip(*mixed, strict=True)]
    parts = []
    for variant, rows in by_variant(plan, captures):
        key = _canvas if plan.partners and variant.takes_any_sizes(captures.tensors) else tuple
        groups = _grouped(rows, [key(shapes[row]) for row in rows]).values() if mixed else [rows]
        for group in groups:
            parts += [Part(variant, group[start : start + most]) for start in range(0, len(group), most)]
    return parts


def _canvas(shapes: Sequence[Shape | None]) -> tuple[object, ...]:
    """The canvas that a row's tensors need, and their other axes."""
    present = [shape for shape in shapes if shape]
    return canvas_for(present) if present else None, *(shape and shape[2:] for shape in shapes)


def _grouped(rows: Sequence[int], keys: Sequence[_Key]) -> dict[_Key, Sequence[int]]:
    groups = defaultdict(list)
    for row, key in zip(rows, keys, strict=True):
        groups[key].append(row)
    return dict(groups)
