"""A pipeline checked against a schema, before any frame is read."""

import functools
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from gtpipe.perception import kinds
from gtpipe.perception.schema import Column, Schema
from gtpipe.perception.splits import SPLIT
from gtpipe.pipelines.flow import Entry, Flow
from gtpipe.pipelines.host import OBJECT, Host
from gtpipe.pipelines.pipeline import Pipeline
from gtpipe.pipelines.stages import Graph
from gtpipe.pipelines.steps.declaration import Step
from gtpipe.sentis.graph.program import Stored
from gtpipe.sentis.graph.tracing import Symbol

_USUAL_OBJECTS = 64


@dataclass(frozen=True)
class Change:
    """What one step did: each column that it wrote, with the one that this replaced."""

    step: Step
    columns: Sequence[tuple[Column | None, Column]]


class Plan:
    """What will be read, computed and given. Raises PipelineError, naming the step, if it cannot work."""

    def __init__(
        self,
        pipeline: Pipeline,
        source: Schema,
        hidden: frozenset[str],
        columns: Iterable[str] | None = None,
        absent: frozenset[str] = frozenset(),
    ) -> None:
        flow, columns = Flow(source, hidden, absent), None if columns is None else list(columns)
        self._made_from = pipeline, source, hidden, columns, absent
        self.without = functools.cache(lambda names: Plan(pipeline, source, hidden, columns, names) if names else self)
        """The plan for captures that lack some of the `optional` columns."""
        self.changes: list[Change] = []
        for number, step in enumerate(pipeline.steps, start=1):
            before, flow.step_number = dict(flow.entries), number
            with pipeline.blaming(f"step {number} ({step.name})"):
                step.apply(flow)
            written = (entry for name, entry in flow.entries.items() if before.get(name) is not entry)
            old = {name: entry.column for name, entry in before.items()}
            self.changes.append(Change(step, [(old.get(new.column.name), new.column) for new in written]))
        with pipeline.blaming("'keep'" if pipeline.keep is not None else None):
            keys = [column.name for column in flow.of_kind(*kinds.KEYS)]
            kept = [*flow.entries] if pipeline.keep is None else [flow.column(name).name for name in pipeline.keep]
            kept += [column.name for column in flow.of_kind(kinds.TEXT) if column.name == SPLIT]
        self.unconfirmed = flow.hidden.intersection(kept).difference(pipeline.keep or ())
        self.schema = Schema(flow.entries[name].column for name in (*keys, *kept))
        if columns is not None:
            self.schema = self.schema.select([*keys, *columns])
        with pipeline.blaming(None):
            self.entries = [flow.entry(name) for name in self.schema]
        self.graph = Graph(
            (entry.value for entry in self.entries if isinstance(entry.value, Host)),
            (stored_form(entry) for entry in self.entries if isinstance(entry.value, Symbol)),
            flow.checks,
        )
        self.selections = [(selection, Graph([selection], (), flow.checks)) for selection in flow.selections]
        self.rows_a_capture = _USUAL_OBJECTS if OBJECT in flow.entries and OBJECT not in source else 1
        """A guess, for planning memory."""
        self.optional = frozenset(flow.optional)
        graphs = self.graph, *(graph for _, graph in self.selections)
        needed = self.optional.union(
            *(graph.source_columns for graph in graphs),
            *(self.without(frozenset([name])).reads for name in self.optional if not absent),
        )
        self.reads: Schema = source.select(name for name in source if name in needed)

    def __reduce__(self) -> tuple[type["Plan"], tuple[object, ...]]:
        return Plan, self._made_from


def stored_form(entry: Entry) -> Stored:
    assert isinstance(entry.value, Symbol) and entry.column.element_type is not None
    return entry.value, entry.column.element_type.dtype
