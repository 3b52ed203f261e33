"""What `ops.<name>` and users' functions share: their common settings, and writing their results as columns."""

import dataclasses
import math
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from gtpipe._arguments import coerce, describe
from gtpipe.errors import PipelineError, suggest
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import ElementType
from gtpipe.perception.model.links import share_a_camera
from gtpipe.perception.model.schema import Column, match_name
from gtpipe.pipelines.steps.custom.results import Claims, Inputs, Outcome, Result
from gtpipe.pipelines.steps.custom.single_values import VALUE_TYPES
from gtpipe.pipelines.steps.declaration import Step, plain
from gtpipe.pipelines.trace import GROUP, Flow, Host, bridge
from gtpipe.pipelines.trace.flow import LABELS
from gtpipe.pipelines.trace.host import trimmed
from gtpipe.pipelines.trace.rng import SAME_FOR_HELP, SameFor
from gtpipe.pipelines.transforms.lineage import outdate
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.tracing import RaggedSymbol, Symbol

COMMON_SETTINGS = {
    "input": ("a string or a list", "The column, or the columns, to work on."),
    "output": ("a string or a list", "The column, or the columns, to write. By default it replaces the input."),
    "kind": ("a string", "What the result means, such as image, map or depth. This decides how steps move it."),
    "aligned": ("true or false", "Promise that each pixel stays in its place, where the ops cannot show it."),
    "full_scale": ("a number", "The value of white in the result, where the ops cannot show it."),
    "same_for": (describe(SameFor), SAME_FOR_HELP),
}
"""What each takes, and its help."""

_REMEDY = (
    "Steps such as 'resize', 'crop', 'pad' and 'flip' move the labels too. "
    "If each pixel stays in its place, set aligned = true."
)


def names_in(key: str, value: Any) -> tuple[str, ...]:
    """The column names in a setting that takes one or several."""
    names = coerce(key, value, str | Sequence[str] | None)
    return (names,) if isinstance(names, str) else names or ()


def spelt(table: Mapping[str, Any], known: Collection[str]) -> dict[str, Any]:
    """The table with the known settings spelt properly. The others are a function's own, and stay as they are."""
    return {match_name(str(key), known) or key: value for key, value in table.items()}


def checked_white(value: Any) -> float | None:
    """The value of a setting `full_scale`."""
    white: float | None = coerce("full_scale", value, float | None)
    if white is not None and not 0 < white < math.inf:
        raise PipelineError(f"'full_scale' must be a number above 0, such as 1 or 255, not {white}.")
    return white


def entering_type(column: Column) -> DataType:
    """The type in which an op gets a column. Bytes enter as Float, so that dividing by 255 gives no zeros."""
    if column.kind in VALUE_TYPES:
        return VALUE_TYPES[column.kind]
    if column.element_type in bridge.NARROW_TYPES and column.kind not in kinds.IDS:
        return DataType.FLOAT
    return bridge.data_type_of(column.element_type or ElementType.FLOAT)


class TensorStep(Step):
    """A step that computes tensors with ops, and writes them as columns."""

    def __init__(self, name: str, table: Mapping[str, Any]) -> None:
        self.name, self._table = name, table
        self._arguments = {key: value for key, value in table.items() if key not in COMMON_SETTINGS}
        self._outputs = names_in("output", table.get("output"))
        self.same_for = coerce("same_for", table.get("same_for"), SameFor | None)
        white = checked_white(table.get("full_scale"))
        is_aligned = coerce("aligned", table.get("aligned", False), bool)
        self._claims = Claims(_kind_named(table.get("kind")), is_aligned, white)

    def settings(self) -> dict[str, Any]:
        return {key: plain(value) for key, value in self._table.items()}

    def _write(self, flow: Flow, results: Any, inputs: Inputs, **known: Any) -> None:
        """Write the results as columns. `known` is what the op itself knows of them, for `Result.outcome`."""
        results = list(results) if isinstance(results, list | tuple) else [results]
        if not all(isinstance(result, Symbol) for result in results):
            raise PipelineError(f"It must return what `ops` gave it, not {results[0]!r:.80}.")
        first = next(iter(inputs.values()), None)
        typed = self._outputs or ([first.column.name] if first else [])
        if len(typed) != len(results):
            raise PipelineError(f"It gives {len(results)} tensors, so 'output' must name {len(results)}.")
        outcomes = [
            Result(flow, result, inputs, self._claims).outcome(flow.output_name(name), **known)
            for name, result in zip(typed, results, strict=True)
        ]
        for entry, *_ in outcomes:
            value = entry.value
            if isinstance(value, RaggedSymbol):
                value = Host(trimmed, value.padded, value.count, GROUP, axis=value.ragged_axis)
            flow.put(dataclasses.replace(entry, value=value))
        outdate(flow, [each.changed for each in outcomes if each.changed])
        self._leave_labels_behind(flow, [each for each in outcomes if each.moved])

    def _leave_labels_behind(self, flow: Flow, outcomes: Sequence[Outcome]) -> None:
        """Invalidate all that lies over the frame, if a result whose pixels may have moved replaces a part of it."""
        names = {each.entry.column.name for each in outcomes}
        for entry, _, moved, is_new_frame in outcomes:
            assert moved and isinstance(entry.value, Symbol)
            fault = f"may move the pixels of '{moved.name}'"
            if entry.size is None:
                is_image = moved.kind in (kinds.RGB, kinds.IMAGE) and self._claims.kind is None
                message = (
                    f"step {flow.step_number} ({self.name}) {fault} into '{entry.column.name}', and no image that "
                    f"fits the labels is kept. {_REMEDY} If the result is no image, set kind = 'tensor'."
                )
                flow.state.displaced[entry.value] = message if is_image else None
            if is_new_frame:
                remedy = " Or leave out '{name}' with 'keep', or write the result to a new column with no 'kind'."
                leave_labels_behind(flow, moved, names, _REMEDY + remedy)


def leave_labels_behind(flow: Flow, moved: Column, written: Collection[str], remedy: str) -> None:
    """Invalidate all in the frame of `moved` that the step has not written. `remedy` may hold `{name}`."""
    flow.state.size = None
    for other in flow:
        is_placed = other.dims or other.kind in LABELS
        if is_placed and other.name not in written and share_a_camera(other, moved):
            fault = f"may move the pixels of '{moved.name}', and '{other.name}' does not follow."
            flow.invalidate(other.name, f"{fault} {remedy.format(name=other.name)}")


def _kind_named(value: Any) -> kinds.Kind | None:
    if not (typed := coerce("kind", value, str | None)):
        return None
    known = [name for name, each in kinds.KINDS.items() if each.arrow_type is None]
    if (found := match_name(typed, known)) is None:
        raise PipelineError(f"There is no kind of tensor '{typed}'. {suggest(typed, known)}")
    return kinds.KINDS[found]
