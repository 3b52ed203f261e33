"""Applying a plan to captures."""

import functools
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe.perception.captures import Captures, Cells, ParallelMap, first_shape, shapes_of
from gtpipe.pipelines.cells import SharedCell
from gtpipe.pipelines.host import OBJECT, Group, Host, Selection
from gtpipe.pipelines.plan import Plan, stored_form
from gtpipe.pipelines.processor import Processor
from gtpipe.pipelines.stacks import Stack
from gtpipe.pipelines.stages import Executor, Graph
from gtpipe.sentis.graph.program import Stored
from gtpipe.sentis.graph.tracing import Symbol

# Rows that steps have multiplied are computed this many at a time, since each has a whole frame as its input.
_ROWS_AT_ONCE = 32


class Runner:
    """Safe to call from several threads."""

    def __init__(self, plan: Plan, device: Processor, parallel_map: ParallelMap, seed: int, epoch: int) -> None:
        self._plan, self._seed, self._epoch = plan, seed, epoch
        self._executor = functools.cache(lambda graph: Executor(graph, device, parallel_map))
        self._records = plan.schema.records_schema()

    def __call__(self, captures: Captures) -> Captures | None:
        """None if the steps leave no row."""
        return self.results(self.selected(captures), max(len(captures), _ROWS_AT_ONCE))

    def results(self, rows: Captures, most: int = _ROWS_AT_ONCE) -> Captures | None:
        """Of rows that `selected` gave, computed `most` at a time."""
        parts = _groups(rows, most)
        if len(parts) < 2:
            return self._run(rows) if parts else None
        results = concatenate([self._run(rows.take(part)) for part in parts])
        return results.take(np.argsort(np.concatenate(parts)).tolist())

    def selected(self, captures: Captures) -> Captures:
        """The source's row for each row of the result. Steps give the same for a capture each time they run."""
        most = max(len(captures), _ROWS_AT_ONCE)
        for number in range(len(self._plan.selections)):
            parts = _groups(captures, most)
            if not parts:
                break
            chosen = [self._select(number, captures.take(part)) for part in parts]
            sources = np.concatenate([np.take(part, each.sources) for part, each in zip(parts, chosen, strict=True)])
            order = np.argsort(sources, kind="stable")
            captures = _repeated(captures, sources[order].tolist())
            if objects := [each.objects for each in chosen if each.objects is not None]:
                column = pa.array(np.concatenate(objects)[order], pa.int64())
                captures = Captures(captures.records.append_column(OBJECT, column), captures.tensors)
        return captures

    def _plan_for(self, group: Captures) -> Plan:
        nulls = (name for name in self._plan.optional if first_shape(group.tensors[name]) is None)
        return self._plan.without(frozenset(nulls))

    def _select(self, number: int, group: Captures) -> Selection:
        host, graph = self._plan_for(group).selections[number]
        selection: Selection = self._evaluate(graph, group)[0][host]
        return selection

    def _evaluate(self, graph: Graph, group: Captures) -> tuple[dict[Host, Any], dict[Stored, Stack]]:
        return self._executor(graph).evaluate(Group(group, self._seed, self._epoch))

    def _run(self, group: Captures) -> Captures:
        plan = self._plan_for(group)
        values, stacks = self._evaluate(plan.graph, group)
        records = []
        tensors: dict[str, Cells] = {}
        for entry in plan.entries:
            if isinstance(entry.value, Symbol):
                stack = stacks.get(stored_form(entry))
                tensors[entry.column.name] = stack.cells() if stack else [None] * len(group)
            elif entry.column.is_tensor:
                tensors[entry.column.name] = values[entry.value]
            else:
                records.append(values[entry.value])
        return Captures(pa.Table.from_arrays(records, schema=self._records), tensors)


def _groups(captures: Captures, most: int) -> list[Sequence[int]]:
    """The rows, in parts in which each tensor column has one shape or is null throughout."""
    parts: Iterable[Sequence[int]] = [range(len(captures))]
    if mixed := [cells for cells in captures.tensors.values() if len(shapes_of(cells)) > 1]:
        alike = defaultdict(list)
        for row, cells in enumerate(zip(*mixed, strict=True)):
            alike[tuple(cell and cell.shape for cell in cells)].append(row)
        parts = alike.values()
    return [rows[start : start + most] for rows in parts for start in range(0, len(rows), most)]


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
