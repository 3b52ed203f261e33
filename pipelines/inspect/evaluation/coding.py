"""A field's values as ranks, and sets of those ranks as conditions in SQL."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.evaluation.fields import Field

_MOST_DIGITS = 17


class Coded:
    """A field with its distinct values in ascending order."""

    def __init__(self, field: Field) -> None:
        self.field, values = field, field.values
        self.is_number = pa.types.is_integer(values.type) or pa.types.is_floating(values.type)
        if pa.types.is_floating(values.type):
            values = pc.if_else(pc.is_finite(values), values, None)
        encoded = pc.dictionary_encode(values)
        order = pc.sort_indices(encoded.dictionary).to_numpy()
        self.distinct: Array = encoded.dictionary.take(order).to_numpy(zero_copy_only=False)
        ranks = np.full(len(order) + 1, len(order), np.int32)
        ranks[order] = np.arange(len(order))
        self.own_ranks: Array = ranks[encoded.indices.fill_null(len(order)).to_numpy()]
        """As `ranks`, but for a field of captures one for each capture."""

    @property
    def ranks(self) -> Array:
        """For each object, its value's place in `distinct`. One beyond the last stands for an unknown value."""
        return self.own_ranks if self.field.owners is None else self.own_ranks[self.field.owners]

    def one_of(self, ranks: Sequence[int] | Array) -> str:
        """The condition for these values."""
        literals = [_literal(each) for each in self.distinct[np.sort(ranks)].tolist()]
        return (
            f"{self.field.sql} = {literals[0]}"
            if len(literals) == 1
            else f"{self.field.sql} IN ({', '.join(literals)})"
        )

    def edge(self, below: int, rank: int) -> float:
        """The roundest number that is above one of the values, and not above a later one."""
        return roundest(float(self.distinct[below]), float(self.distinct[rank]))

    def between(self, low: float | None, high: float | None) -> str:
        """The condition for the values from `low` on that are below `high`."""
        sides = (">=", low), ("<", high)
        tests = [f"{self.field.sql} {sign} {plain(edge)}" for sign, edge in sides if edge is not None]
        return " AND ".join(tests) or f"{self.field.sql} IS NOT NULL"


def roundest(low: float, high: float) -> float:
    """The number with the fewest digits that is above `low`, and at most `high`."""
    if low < 0 <= high:
        return 0.0
    middle = low / 2 + high / 2
    rounded = (float(f"{each:.{digits}g}") for digits in range(1, _MOST_DIGITS) for each in (middle, high))
    return next((each for each in rounded if low < each <= high), high)


def plain(value: Any) -> str:
    """A value as a person would type it."""
    is_whole = isinstance(value, float) and math.isfinite(value) and value.is_integer() and abs(value) < 1e15
    return str(int(value) if is_whole else value)


def _literal(value: Any) -> str:
    return "'{}'".format(value.replace("'", "''")) if isinstance(value, str) else plain(value).lower()
