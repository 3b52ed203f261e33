"""A pipeline checked against a schema, before any frame is read."""

from collections import defaultdict
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa

from gtpipe.perception.captures import Captures, Cell, ParallelMap
from gtpipe.perception.schema import Column, Schema
from gtpipe.pipelines.flow import Entry, Flow
from gtpipe.pipelines.host import Group, Host
from gtpipe.pipelines.pipeline import Pipeline
from gtpipe.pipelines.stages import Executor, Graph
from gtpipe.pipelines.steps.declaration import Step
from gtpipe.sentis.device import Device
from gtpipe.sentis.graph.program import Stored
from gtpipe.sentis.graph.tracing import Symbol


@dataclass(frozen=True)
class Change:
    """What one step did: each column that it wrote, with the one that this replaced."""

    step: Step
    columns: Sequence[tuple[Column | None, Column]]


class Plan:
    """What will be read, computed and given. Raises PipelineError, naming the step, if it cannot work."""

    def __init__(
        self, pipeline: Pipeline, source: Schema, hidden: frozenset[str], columns: Iterable[str] | None = None
    ) -> None:
        flow = Flow(source, hidden)
        self.changes: list[Change] = []
        for number, step in enumerate(pipeline.steps, start=1):
            before, flow.step_number = dict(flow.entries), number
            with pipeline.blaming(f"step {number} ({step.name})"):
                step.apply(flow)
            written = (entry for name, entry in flow.entries.items() if before.get(name) is not entry)
            old = {name: entry.column for name, entry in before.items()}
            self.changes.append(Change(step, [(old.get(new.column.name), new.column) for new in written]))
        with pipeline.blaming("'keep'" if pipeline.keep is not None else None):
            kept = [flow.column(name).name for name in flow.entries if pipeline.keep is None]
            kept += [flow.column(name).name for name in pipeline.keep or ()]
        self.unconfirmed = flow.hidden.intersection(kept).difference(pipeline.keep or ())
        self.schema = Schema(flow.column(name) for name in kept)
        if columns is not None:
            self.schema = self.schema.select(columns)
        self.entries = [flow.entry(name) for name in self.schema]
        self.graph = Graph(
            (entry.value for entry in self.entries if isinstance(entry.value, Host)),
            (_stored(entry) for entry in self.entries if isinstance(entry.value, Symbol)),
            flow.checks,
        )
        self.reads = source.select(name for name in source if name in self.graph.source_columns)


def _stored(entry: Entry) -> Stored:
    assert isinstance(entry.value, Symbol) and entry.column.element_type is not None
    return entry.value, entry.column.element_type.dtype


class Runner:
    """Applies a plan to captures. Safe to call from several threads."""

    def __init__(self, plan: Plan, device: Device, parallel_map: ParallelMap, seed: int, epoch: int) -> None:
        self._plan, self._seed, self._epoch = plan, seed, epoch
        self._executor = Executor(plan.graph, device, parallel_map)
        self._records = plan.schema.records_schema()

    def __call__(self, captures: Captures) -> Captures:
        groups = defaultdict(list)
        for row in range(len(captures)):
            groups[tuple((cell := cells[row]) and cell.shape for cells in captures.tensors.values())].append(row)
        if len(groups) == 1:
            return self._run_group(captures)
        results = concatenate([self._run_group(captures.take(rows)) for rows in groups.values()])
        return results.take(np.argsort([row for rows in groups.values() for row in rows]).tolist())

    def _run_group(self, captures: Captures) -> Captures:
        values, stacks = self._executor.evaluate(Group(captures, self._seed, self._epoch))
        records = []
        tensors: dict[str, Sequence[Cell | None]] = {}
        for entry in self._plan.entries:
            if isinstance(entry.value, Symbol):
                stack = stacks.get(_stored(entry))
                tensors[entry.column.name] = stack.cells() if stack else [None] * len(captures)
            elif entry.column.is_tensor:
                tensors[entry.column.name] = values[entry.value]
            else:
                records.append(values[entry.value])
        return Captures(pa.Table.from_arrays(records, schema=self._records), tensors)


def concatenate(parts: Sequence[Captures]) -> Captures:
    return Captures(
        pa.concat_tables(part.records for part in parts).combine_chunks(),
        {name: [cell for part in parts for cell in part.tensors[name]] for name in parts[0].tensors},
    )
