"""`one_of`: each capture goes through one of several steps."""

import dataclasses
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, ClassVar

import numpy as np

from gtpipe.errors import PipelineError
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.steps.custom.tensor_step import TensorStep
from gtpipe.pipelines.steps.declaration import Step, blaming_step, setting
from gtpipe.pipelines.steps.geometric import Geometric
from gtpipe.pipelines.steps.randomness import RandomStep, choosing
from gtpipe.pipelines.trace import Flow, Host
from gtpipe.pipelines.transforms.branches import join_branches, matrices_in_rows

MAX_ALTERNATIVES = 64
_PASSED_OVER = -1


@dataclasses.dataclass(frozen=True)
class ListOfSteps:
    """The annotation rule of a setting that lists steps, as tables or as objects."""

    folder: Path = Path()
    """Where a Python file that a table names is looked for."""

    def describe(self, plural: bool) -> str:
        return "a list of steps"

    def accept(self, listed: Any) -> tuple[Step, ...] | None:
        from gtpipe.pipelines.steps import step_of  # the registry imports this module

        if not isinstance(listed, Sequence) or not all(isinstance(each, Mapping | Step) for each in listed):
            return None
        return tuple(step_of(each, self.folder, f"alternative {at}") for at, each in enumerate(listed, start=1))


class OneOf(RandomStep, name="one_of"):
    """Augmentation: put each capture through one of several steps, chosen at random.

    They may be augmentations, geometric steps, ops and your own functions. A chosen step's own `probability` still
    applies. If one changes the size of the frame, all must give the same size.
    """

    steps: Annotated[Sequence[Step | Mapping[str, Any]], ListOfSteps()] = setting("The alternatives.")
    weights: Sequence[float] | None = setting(
        "How likely each is, relative to the others. By default, equally.", default=None, least=0
    )
    passes_over_itself: ClassVar[bool] = True

    def __post_init__(self) -> None:
        if not 0 < len(self.steps) <= MAX_ALTERNATIVES:
            raise PipelineError(f"'steps' must list 1 to {MAX_ALTERNATIVES} steps, not {len(self.steps):,}.")
        if self.weights is not None and (len(self.weights) != len(self.steps) or not any(self.weights)):
            raise PipelineError(f"'weights' must have a number for each of the {len(self.steps)} steps, not all 0.")
        for step in self._alternatives():
            if not isinstance(step, RandomStep | Geometric | TensorStep):
                raise PipelineError(f"'{step.name}' is no augmentation, so it must be a step of its own.")

    def _alternatives(self) -> list[Step]:
        return [step for step in self.steps if isinstance(step, Step)]  # all are, once the settings are checked

    def parts(self) -> Iterator[Step]:
        yield self
        for step in self._alternatives():
            yield from step.parts()

    def keeps_size(self, flow: Flow) -> bool:
        return all(step.keeps_size(flow) for step in self._alternatives())

    def apply(self, flow: Flow) -> None:
        # Steps that keep the size take turns, so that geometric ones still share one resampling with their neighbours.
        # Others each start from the same columns.
        takes_turns, weights = self.keeps_size(flow), self.weights or [1] * len(self.steps)
        if self.probability == 0 and takes_turns:
            return
        picks, chosen = Host(_picked, flow.draws(1), weights=weights), flow.chosen()
        if chosen and not takes_turns:
            raise PipelineError("Its steps change the size of the frame, so no capture can be passed over.")
        if chosen:
            picks = Host(np.where, chosen, picks, Host(lambda: _PASSED_OVER))
        start, size, selections = dict(flow.entries), flow.state.size, len(flow.state.selections)
        for at, step in enumerate(self._alternatives()):
            rows, others = Host(lambda picks, at: picks == at, picks, at=at), dict(flow.entries)
            needs_joining = not isinstance(step, Geometric | OneOf) if takes_turns else at > 0
            if not takes_turns:
                flow.entries, flow.state.size = dict(start), size
            elif needs_joining:  # it must not take an earlier alternative's output for its input
                flow.entries = {name: others[name] for name in start}
            with blaming_step(f"alternative {at + 1} ({step.name})"), flow.rng.for_alternative(at):
                (_trace_for if takes_turns else _trace_branch)(flow, step, rows)
                if len(flow.state.selections) > selections:
                    raise PipelineError("It changes the number of rows, so it must be a step of its own.")
                if needs_joining:
                    join_branches(flow, rows, others)


def _trace_for(flow: Flow, step: Step, rows: Host | None) -> None:
    with choosing(flow, lambda: rows):
        step.trace(flow)


def _trace_branch(flow: Flow, step: Step, rows: Host) -> None:
    """Trace a step for every capture, though only the flagged ones will keep its result."""
    matrices, earlier = flow.state.reorientations, len(flow.state.reorientations)
    _trace_for(flow, step, None)
    matrices[earlier:] = [Host(matrices_in_rows, rows, each, Host(np.eye, N=3)) for each in matrices[earlier:]]


def _picked(draws: Array, weights: Sequence[float]) -> Array:
    """The place of each capture's step."""
    ends = np.cumsum(weights)
    return np.searchsorted(ends / ends[-1], draws[:, 0], side="right")
