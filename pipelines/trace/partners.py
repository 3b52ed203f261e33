"""Partners: other rows of the source, drawn at random, which a step combines with a capture.

The runner reads a partner's columns beside the capture's own, under names that end in the partner's `suffix`. From
there on they are columns like any other: rows are grouped by their shapes and gaps, and the backends decode them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.trace.gaps import Gap
from gtpipe.pipelines.trace.host import Host
from gtpipe.pipelines.trace.rng import SameFor


class Partner(NamedTuple):
    """One other row for each capture, or for each row of another partner."""

    suffix: str
    """Ends the names of its columns, as in "rgb of partner 2.1"."""
    owner: str
    """The suffix of the partner for which it is drawn. Empty for the capture itself."""
    step: int
    draws: Host
    """(N, 1). It is computed from the owner's keys alone."""
    needs: Sequence[str]
    """Columns of the source that it must have if its owner has them."""
    same_for: SameFor | None


def columns_of(captures: Captures, suffix: str) -> Captures:
    """The columns whose names end in a suffix, without it."""
    names = [name for name in captures.records.column_names if name.endswith(suffix)]
    records = captures.records.select(names).rename_columns([name.removesuffix(suffix) for name in names])
    tensors = {name.removesuffix(suffix): each for name, each in captures.tensors.items() if name.endswith(suffix)}
    return Captures(records, tensors)


@dataclass(frozen=True)
class PartnerGap(Gap):
    """A gap in a partner's row."""

    gap: Gap
    suffix: str

    @staticmethod
    def of(gap: Gap, suffix: str) -> Gap:
        """The same gap in the columns that have this suffix, which may be empty."""
        return PartnerGap(gap.column + suffix, gap, suffix) if suffix else gap

    def rows(self, captures: Captures) -> Array | None:
        return self.gap.rows(columns_of(captures, self.suffix))
