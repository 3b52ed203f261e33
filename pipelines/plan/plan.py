"""`Plan`: a pipeline traced over a schema. It says what to read, compute and give, before any frame is read."""

import contextlib
import dataclasses
import functools
from collections.abc import Collection, Container, Iterable, Iterator, Sequence
from typing import Any, NamedTuple

import pyarrow as pa

from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.links import share_a_camera
from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import KEYS, Column, Schema
from gtpipe.perception.model.tensor_column import TensorColumn
from gtpipe.perception.views.splits import SPLIT
from gtpipe.pipelines.plan.graph import Graph, needed_for, operands_of
from gtpipe.pipelines.plan.pipeline import Pipeline
from gtpipe.pipelines.plan.reach import idle_steps, marks_of_step
from gtpipe.pipelines.steps.declaration import Step
from gtpipe.pipelines.trace import GROUP, Entry, Flow, Group, Host
from gtpipe.pipelines.trace.flow import LABELS
from gtpipe.pipelines.trace.gaps import Gap, NoFrameSize
from gtpipe.pipelines.trace.host import OBJECT, SourceColumn, SourceSizes
from gtpipe.pipelines.trace.partners import PartnerGap
from gtpipe.pipelines.trace.stacks import StackedSources
from gtpipe.pipelines.trace.state import Count
from gtpipe.pipelines.transforms.missing_boxes import MissingBoxes, possible_gaps
from gtpipe.sentis.graph.program import Stored
from gtpipe.sentis.graph.tracing import Symbol, ancestors

_USUAL_OBJECTS = 64
# What `--classes` adds to a pipeline. It has done its work even where no kept column has classes.
_PINNING_STEP = "classes"


class Change(NamedTuple):
    """What one step did: each column that it wrote, with the one that this replaced."""

    step: Step
    columns: Sequence[tuple[Column | None, Column]]
    selects: bool
    """Whether it drops or multiplies rows."""


class Pass(NamedTuple):
    """What is computed for the same rows: up to a step that drops or multiplies them, or up to the end."""

    graph: Graph
    selection: Host | None
    counts: Sequence[Count]


class Plan:
    """What will be read, computed and given. Raises PipelineError, naming the step, if it cannot work.

    Args:
        source: all the columns that can be read.
        columns: which of the results to give. By default, all.
        selected: the columns that the user opened, if not all. Steps still measure on the others.
        complete_boxes: add missing 2D boxes from the mask even if the plan only copies. Any other plan does.
        provenance: the source's. It tells which boxes a merged run lacks, and which were removed on purpose.
    """

    def __init__(
        self,
        pipeline: Pipeline,
        source: Schema,
        columns: Iterable[str] | None = None,
        selected: Iterable[str] | None = None,
        complete_boxes: bool = False,
        provenance: Provenance = (),
    ) -> None:
        columns, selected = (None if names is None else list(names) for names in (columns, selected))
        self._made_from = pipeline, source, columns, selected, complete_boxes, provenance
        self._pipeline, self._source = pipeline, source
        self._unselected = set() if selected is None else source.keys() - {*KEYS, *selected}
        flow = self._new_flow(frozenset())
        self._missing_boxes = possible_gaps(flow, provenance) if complete_boxes or not self._is_copy() else []
        sizes = flow.sizes()
        self.changes = self._trace(flow)
        with pipeline.blaming("'keep'" if pipeline.keep is not None else None):
            keys = [column.name for column in flow.of_kind(*kinds.KEYS)]
            kept = _kept(flow, pipeline.keep)
        provisional = flow.state.provisional.difference(pipeline.keep or ())
        shapes = self._shapes_in_any_variant(flow) if len(sizes) > 1 else {each.name: each.shape for each in flow}
        self.offered = Schema(
            dataclasses.replace(flow.entries[name].column, shape=shapes[name], provisional=name in provisional)
            for name in (*keys, *kept)
        )
        """What `columns` can choose from. Choosing one that a step has left wrong is an error."""
        self.sound = frozenset(filter(flow.is_usable, self.offered))
        """The offered columns that no step has left wrong."""
        wanted = self.offered if columns is None else [*keys, *(self.offered.find(name).name for name in columns)]
        self.schema = self.offered.select(wanted)
        with pipeline.blaming(None):
            _check_sound(flow, self.schema)
            entries = [flow.entry(name) for name in self.schema]
            _check_image_fits_labels(flow, kept)
        self._check_steps_reach(flow, kept)
        self.usual = Variant(flow, entries, self._missing_boxes)
        """For captures that lack nothing."""
        self._variants = {frozenset[Gap](): self.usual}
        self.partners = flow.state.partners
        """The other rows that are read with each capture."""
        self.selections = flow.state.selections
        """One for each step that drops or multiplies rows."""
        draws = [bool(each.graph.random) for each in self.usual.passes]
        self.is_random = any(draws)
        """Whether the results depend on the seed and the epoch."""
        self.selects_at_random = any(draws[:-1])
        """Whether the number of rows may."""
        self.needs_size = flow.state.needs_size
        """Whether a step needs the size of the frame, and so passes over a capture that has none."""
        self.rows_a_capture = _USUAL_OBJECTS if OBJECT in flow.entries and OBJECT not in source else 1
        """A guess, for planning memory."""
        self.reads: Schema = self.among_source(self.usual.reads)
        """Captures that lack some of these may need others."""

    def among_source(self, names: Container[str]) -> Schema:
        """The columns of the source, and of the captures' partners, that have one of these names."""
        columns = [column for column in self._source.values() if column.name in names]
        for partner in self.partners:
            theirs = (dataclasses.replace(each, name=each.name + partner.suffix) for each in self._source.values())
            columns += (column for column in theirs if column.name in names)
        return Schema(columns)

    def selecting_before(self, step: int) -> "Plan | None":
        """A plan that gives the keys of the rows which reach a step. None if no step before it drops any."""
        last = max((at for at, change in enumerate(self.changes[: step - 1], start=1) if change.selects), default=0)
        pipeline, _, _, selected, _, provenance = self._made_from
        earlier = dataclasses.replace(pipeline, steps=pipeline.steps[:last], keep=None)
        return Plan(earlier, self._source, [], selected, provenance=provenance) if last else None

    def variant(self, gaps: frozenset[Gap]) -> "Variant":
        """The plan for captures that have these gaps. It gives the same columns."""
        if gaps not in self._variants:
            flow = self._new_flow(gaps)
            try:
                self._trace(flow)
                with self._pipeline.blaming(None):
                    variant = Variant(flow, [_given(flow, each) for each in self.schema.values()], self._missing_boxes)
            except (NoFrameSize, PipelineError) as error:
                flow.state.marks.clear()  # what the earlier steps count is reported, though there is no result
                refusal = error if isinstance(error, NoFrameSize) else DataError(str(error))
                variant = Variant(flow, [], self._missing_boxes, refusal)
            self._variants.setdefault(gaps, variant)
        return self._variants[gaps]

    def _is_copy(self) -> bool:
        """Whether it gives the source's objects as they are stored, with all that tells of them."""
        hides_objects = any(self._source[name].kind in (*kinds.IDS, kinds.INSTANCES) for name in self._unselected)
        has_steps = any(step.name != _PINNING_STEP for step in self._pipeline.steps)
        return not (hides_objects or has_steps or self._pipeline.keep is not None)

    def _new_flow(self, gaps: frozenset[Gap]) -> Flow:
        flow = Flow(self._source, gaps, self._unselected)
        flow.state.replay = self._trace
        return flow

    def _trace(self, flow: Flow, count: int | None = None) -> list[Change]:
        """Trace all steps, or the first `count`."""
        flow.state.steps, flow.state.provenance = self._pipeline.steps, self._made_from[-1]
        for gap in self._missing_boxes:
            if PartnerGap.of(gap, flow.suffix) in flow.state.presence.gaps:
                gap.complete(flow)
        changes = []
        for number, step in enumerate(self._pipeline.steps[:count], start=1):
            before, selections = dict(flow.entries), len(flow.state.selections)
            flow.step_number, flow.step_name = number, step.name
            with self._pipeline.blaming(f"step {number} ({step.name})"):
                step.trace(flow)
            old = {name: entry.column for name, entry in before.items()}
            written = (entry.column for name, entry in flow.entries.items() if _is_rewritten(before.get(name), entry))
            shown = [(old.get(new.name), new) for new in written if new.name not in flow.state.unselected]
            selects = len(flow.state.selections) > selections
            always_counts = selects or step.name == _PINNING_STEP
            flow.state.marks[number] = frozenset() if always_counts else marks_of_step(before, flow.entries)
            changes.append(Change(step, shown, selects))
        return changes

    def _traces_with_one_gap(self, usual: Flow) -> Iterator[Flow]:
        """Trace the steps for each gap that matters, apart from those that a step refuses."""
        for gap in list(usual.state.presence.asked):
            flow = self._new_flow(frozenset([gap]))
            with contextlib.suppress(NoFrameSize, PipelineError):
                self._trace(flow)
                yield flow

    def _shapes_in_any_variant(self, usual: Flow) -> dict[str, tuple[int | None, ...]]:
        """Each column's shape, with None for a length that depends on which columns a capture has.

        Points, for one, have the size of the depth in some captures and that of the range in others.
        """
        shapes = {column.name: column.shape for column in usual}
        for flow in self._traces_with_one_gap(usual):
            for column in flow:
                known = shapes.get(column.name, column.shape)
                if known != column.shape and len(known) == len(column.shape) and not flow.lacks(column.name):
                    shapes[column.name] = tuple(a if a == b else None for a, b in zip(known, column.shape, strict=True))
        return shapes

    def _check_steps_reach(self, flow: Flow, kept: Collection[str]) -> None:
        """Raise for a step that reaches no kept column, unless it does in captures that lack something."""
        idle = idle_steps(flow, kept)
        for other in self._traces_with_one_gap(flow) if idle else ():
            also_idle = idle_steps(other, kept)
            idle = {number: why for number, why in idle.items() if number in also_idle or not other.state.marks[number]}
        if idle:
            with self._pipeline.blaming(f"step {min(idle)} ({self.changes[min(idle) - 1].step.name})"):
                raise PipelineError(idle[min(idle)])

    def __reduce__(self) -> tuple[type["Plan"], tuple[object, ...]]:
        return Plan, self._made_from


class Variant:
    """The graphs of a plan for captures that have the same gaps.

    With a `refusal`, a step cannot take such captures. It is raised for those that no earlier step drops.
    """

    def __init__(
        self, flow: Flow, entries: Sequence[Entry], unboxed: Iterable[MissingBoxes], refusal: DataError | None = None
    ) -> None:
        self.entries, self.refusal = entries, refusal
        self.passes: list[Pass] = []
        # Nothing is read or computed just to count for a step whose results were not asked for.
        needed, marks = needed_for([*flow.state.selections, *(entry.value for entry in entries)]), flow.state.marks
        wanted = [each for each in flow.state.counts if not marks.get(each.step) or needed & marks[each.step]]
        for number, selection in enumerate([*flow.state.selections, None]):
            counts = [count for count in wanted if count.selections == number]
            given = [] if selection else entries
            hosts = [node for node in (selection, *(entry.value for entry in given)) if isinstance(node, Host)]
            stored = (stored_form(entry) for entry in given if isinstance(entry.value, Symbol))
            graph = Graph(hosts, stored, flow.state.checks, [count.value for count in counts])
            self.passes.append(Pass(graph, selection, counts))
        used = {host.name for each in self.passes for host in each.graph.hosts if isinstance(host, SourceColumn)}
        suffixes = "", *(partner.suffix for partner in flow.state.partners)
        gaps = (PartnerGap.of(gap, end) for gap in unboxed for end in suffixes if gap.boxes.name + end in used)
        self.optional = frozenset([*flow.state.presence.asked, *gaps])
        """The gaps that would make a difference."""
        self.reads = used.union(gap.column for gap in self.optional)

    def takes_any_sizes(self, names: Iterable[str]) -> bool:
        """Whether these tensor columns of the source reach the kernels only on canvases, which hide their sizes."""
        return self._needs_one_shape.isdisjoint(names)

    @functools.cached_property
    def _needs_one_shape(self) -> set[str]:
        """The source's columns that are read other than for their sizes, or to be stacked."""
        used: list[object] = [entry.value for entry in self.entries]
        for node in (node for each in self.passes for node in each.graph.stage_of):
            if not isinstance(node, SourceSizes | StackedSources):
                used += operands_of(node)
        return {each.name for each in used if isinstance(each, SourceColumn)}


def _is_rewritten(old: Entry | None, new: Entry) -> bool:
    """Whether a step wrote a column. Marking it as out of date or invalid does not count."""
    if old is None or old.value is not new.value:
        return True
    return dataclasses.replace(old.column, superseded_by=new.column.superseded_by) != new.column


def _check_sound(flow: Flow, names: Iterable[str]) -> None:
    """Raise if steps have left any of these columns wrong. All are named, so that one edit of 'keep' is enough."""
    if wrong := [name for name in names if not flow.is_usable(name)]:
        others = f" These cannot be kept either: {', '.join(map(repr, wrong[1:]))}." if wrong[1:] else ""
        raise PipelineError(f"{flow.entries[wrong[0]].fault}{others}")


def _check_image_fits_labels(flow: Flow, kept: Collection[str]) -> None:
    """Raise if the only image that is kept with the labels is a plain tensor in which an op has moved the pixels."""
    entries = [flow.entries[name] for name in kept]
    if any(each.column.kind in (kinds.RGB, kinds.IMAGE) for each in entries):
        return
    tensors = [each.value for each in entries if isinstance(each.value, Symbol) and each.value.rank >= 2]
    faults = [fault for symbol in ancestors(tensors) if (fault := flow.state.displaced.get(symbol))]
    labels = [each.column.name for each in entries if each.size or each.column.kind in LABELS]
    if faults and labels:
        raise PipelineError(f"'{labels[0]}' is kept, but {faults[0]}")


def _kept(flow: Flow, keep: Sequence[str] | None) -> list[str]:
    """The names of the columns that the pipeline gives. The split, hierarchy and validity come along unasked."""
    selected = [column for column in flow if column.name not in flow.state.unselected]
    kept = selected if keep is None else [flow.column(name) for name in keep]
    if hidden := [column.name for column in kept if column.name in flow.state.unselected]:
        raise PipelineError(f"'{hidden[0]}' is not among the columns that the dataset was opened with.")
    splits = [column for column in selected if (column.name, column.kind) == (SPLIT, kinds.TEXT)]
    # Without the hierarchy, a parent's mask and pixel count would lose its children.
    painted = [column for column in kept if column.kind in (kinds.INSTANCE, kinds.INSTANCES)]
    hierarchies = [each for each in flow.of_kind(kinds.HIERARCHY) if any(share_a_camera(each, one) for one in painted)]
    validity = filter(flow.is_usable, (flow.state.validity.get(column.name, "") for column in kept))
    return [*(column.name for column in (*kept, *splits, *flow.usable(hierarchies))), *validity]


def _given(flow: Flow, column: Column) -> Entry:
    """The entry for an output column. One that the captures lack is null, even if a step has left it wrong."""
    if column.name not in flow.entries or not (flow.entries[column.name].fault and flow.lacks(column.name)):
        return dataclasses.replace(flow.entry(column.name), column=column)

    def nulls(group: Group) -> Any:
        count = len(group.captures)
        return TensorColumn.nulls(count) if column.is_tensor else pa.nulls(count, column.kind.arrow_type)

    return Entry(column, Host(nulls, GROUP))


def stored_form(entry: Entry) -> Stored:
    """A computed column's symbol, and the dtype in which it is stored."""
    assert isinstance(entry.value, Symbol) and entry.column.element_type is not None
    return entry.value, entry.column.element_type.dtype
