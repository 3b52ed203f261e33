"""Applying a plan to captures."""

import copy
import functools
from collections import Counter, defaultdict
from collections.abc import Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from gtpipe.perception.model.captures import Captures, Cells, ParallelMap, shapes_of
from gtpipe.perception.model.history import Histories
from gtpipe.pipelines.plan.plan import Plan, Variant, stored_form
from gtpipe.pipelines.runtime.processor import Backend
from gtpipe.pipelines.runtime.stacks import Stack
from gtpipe.pipelines.runtime.stages import GraphEvaluator
from gtpipe.pipelines.trace.cells import SharedCell
from gtpipe.pipelines.trace.gaps import Gap
from gtpipe.pipelines.trace.host import OBJECT, Group, Host, Selection
from gtpipe.sentis.graph.program import Stored
from gtpipe.sentis.graph.tracing import Symbol

# Rows that steps have multiplied are computed this many at a time, since each has a whole frame as its input.
_ROWS_AT_ONCE = 32

_Key = TypeVar("_Key")


class Part(NamedTuple):
    """Rows that are computed together."""

    variant: Variant
    rows: Sequence[int]


class Runner:
    """Safe to call from several threads."""

    def __init__(
        self, plan: Plan, device: Backend, parallel_map: ParallelMap, seed: int, epoch: int, histories: Histories
    ) -> None:
        self._plan, self._seed, self._epoch, self._histories = plan, seed, epoch, histories
        self._executor = functools.cache(lambda graph: GraphEvaluator(graph, device, parallel_map))
        self._records = plan.schema.records_schema()

    def at_epoch(self, epoch: int) -> "Runner":
        runner = copy.copy(self)
        runner._epoch = epoch
        return runner

    def __call__(self, captures: Captures, counts: Counter[str] | None = None) -> Captures | None:
        """None if the steps leave no row. What they count is added to `counts`."""
        return self.results(self.selected(captures, counts), max(len(captures), _ROWS_AT_ONCE), counts)

    def results(self, rows: Captures, most: int = _ROWS_AT_ONCE, counts: Counter[str] | None = None) -> Captures | None:
        """Of rows that `selected` gave, computed `most` at a time."""
        parts = self._parts(rows, most)
        if len(parts) < 2:
            return self._run(parts[0].variant, rows, counts) if parts else None
        results = concatenate([self._run(part.variant, rows.take(part.rows), counts) for part in parts])
        return results.take(np.argsort(np.concatenate([part.rows for part in parts])).tolist())

    def selected(self, captures: Captures, counts: Counter[str] | None = None) -> Captures:
        """The source's row for each row of the result. Steps give the same for a capture each time they run."""
        most = max(len(captures), _ROWS_AT_ONCE)
        for number in range(len(self._plan.selections)):
            parts = self._parts(captures, most)
            if not parts:
                break
            chosen = [self._select(part.variant, number, captures.take(part.rows), counts) for part in parts]
            sources = np.concatenate([np.take(p.rows, each.sources) for p, each in zip(parts, chosen, strict=True)])
            order = np.argsort(sources, kind="stable")
            captures = _repeated(captures, sources[order].tolist())
            if objects := [each.objects for each in chosen if each.objects is not None]:
                column = pa.array(np.concatenate(objects)[order], pa.int64())
                captures = Captures(captures.records.append_column(OBJECT, column), captures.tensors)
        return captures

    def variants(self, captures: Captures) -> list[Part]:
        """The rows that have each variant of the plan, as far as the columns that were read can tell."""
        read = {*captures.tensors, *captures.records.column_names}
        rows_with = functools.cache(lambda gap: gap.rows(captures) if gap.column in read else None)
        parts: list[Part] = []
        pending: list[tuple[frozenset[Gap], Sequence[int]]] = [(frozenset(), range(len(captures)))]
        while pending:
            gaps, rows = pending.pop()
            variant = self._plan.variant(gaps)
            found = {gap: has for gap in variant.optional - gaps if (has := rows_with(gap)) is not None}
            alike: dict[frozenset[Gap], Sequence[int]] = {gaps: rows}
            if found:
                alike = _grouped(rows, [gaps.union(gap for gap, has in found.items() if has[row]) for row in rows])
            # With further gaps, steps take other turns, and may ask about yet others.
            pending += [(more, own) for more, own in alike.items() if more != gaps]
            parts += [Part(variant, alike[gaps])] if gaps in alike else []
        return parts

    def _parts(self, captures: Captures, most: int) -> list[Part]:
        """The rows, in parts that have one variant, and in which each tensor column has one shape or is null."""
        mixed = [cells for cells in captures.tensors.values() if len(shapes_of(cells)) > 1]
        shapes = [tuple(cell and cell.shape for cell in cells) for cells in zip(*mixed, strict=True)]
        parts = []
        for variant, rows in self.variants(captures):
            for alike in _grouped(rows, [shapes[row] for row in rows]).values() if mixed else [rows]:
                parts += [Part(variant, alike[start : start + most]) for start in range(0, len(alike), most)]
        return parts

    def _select(self, variant: Variant, number: int, group: Captures, counts: Counter[str] | None) -> Selection:
        values, _ = self._evaluate(variant, number, group, counts)
        host = variant.passes[number].selection
        assert host
        selection: Selection = values[host]
        return selection

    def _evaluate(
        self, variant: Variant, number: int, group: Captures, counts: Counter[str] | None
    ) -> tuple[dict[Host, Any], dict[Stored, Stack]]:
        if variant.refusal and number >= len(variant.passes) - 1:
            raise copy.copy(variant.refusal)
        graph, _, counted = variant.passes[number]
        values, stacks = self._executor(graph).evaluate(Group(group, self._seed, self._epoch, self._histories))
        if counts is not None:
            for count in counted:
                counts[count.note] += int(np.sum(values[count.value]))
        return values, stacks

    def _run(self, variant: Variant, group: Captures, counts: Counter[str] | None) -> Captures:
        values, stacks = self._evaluate(variant, len(self._plan.selections), group, counts)
        records = []
        tensors: dict[str, Cells] = {}
        for entry in variant.entries:
            if isinstance(entry.value, Symbol):
                stack = stacks.get(stored_form(entry))
                tensors[entry.column.name] = stack.cells() if stack else [None] * len(group)
            elif entry.column.is_tensor:
                tensors[entry.column.name] = values[entry.value]
            else:
                records.append(values[entry.value])
        return Captures(pa.Table.from_arrays(records, schema=self._records), tensors)


def _grouped(rows: Sequence[int], keys: Sequence[_Key]) -> dict[_Key, Sequence[int]]:
    alike = defaultdict(list)
    for row, key in zip(rows, keys, strict=True):
        alike[key].append(row)
    return dict(alike)


def _repeated(captures: Captures, rows: Sequence[int]) -> Captures:
    if len(uses := Counter(rows)) == len(rows):
        return captures.take(rows)
    tensors = {
        name: [SharedCell(cell) if cell and uses[row] > 1 else cell for row, cell in enumerate(cells)]
        for name, cells in captures.tensors.items()
    }
    return Captures(captures.records, tensors).take(rows)


def concatenate(parts: Sequence[Captures]) -> Captures:
    if len(parts) == 1:
        return parts[0]
    return Captures(
        pa.concat_tables(part.records for part in parts).combine_chunks(),
        {name: [cell for part in parts for cell in part.tensors[name]] for name in parts[0].tensors},
    )
