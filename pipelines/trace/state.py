"""What tracing a pipeline keeps beside the columns."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

from gtpipe.perception.model.provenance import Provenance
from gtpipe.pipelines.trace.entries import Size
from gtpipe.pipelines.trace.gaps import Presence
from gtpipe.pipelines.trace.host import Host
from gtpipe.pipelines.trace.partners import Partner
from gtpipe.sentis.graph.tracing import Symbol


class Count(NamedTuple):
    """Something that a step counts, for a note in the run's result."""

    note: str
    value: Host
    """A number for the group, or one for each capture."""
    step: int
    selections: int
    """How many steps before it drop or multiply rows."""


@dataclass
class TraceState:
    """The state of a trace apart from its columns. The plan reads it; an ordinary step has no need to."""

    presence: Presence
    provisional: frozenset[str]
    """The provisional columns. They are listed here so that what a step derives from one is not provisional."""
    unselected: set[str]
    """Columns that the user did not open. They follow the steps and are measured on, but are not given."""
    selections: list[Host] = field(default_factory=list)
    """A `Selection` for each step that drops or multiplies rows."""
    counts: list[Count] = field(default_factory=list)
    marks: dict[int, frozenset[Host | Symbol]] = field(default_factory=dict)
    """By step number, the nodes through which a step can reach a result. Empty if it needs none."""
    checks: dict[Symbol, Host] = field(default_factory=dict)
    """Host values that must be evaluated whenever the symbol is used."""
    size: Size | None = None
    """The size of the frame, once a geometric step has set it."""
    needs_size: bool = False
    """Whether a step has asked for the size of the frame."""
    partners: list[Partner] = field(default_factory=list)
    """The other rows that steps read, each after the one for which it is drawn."""
    composited: str | None = None
    """The last step that put other images into the frame, as in "step 2 (mosaic)"."""
    replay: Callable[[Any, int], object] = lambda flow, count: None
    """Traces that many of the pipeline's steps on another `Flow`."""
    default_images: dict[int, str] = field(default_factory=dict)
    """By step number, the image that a step changed in place without having been told which."""
    displaced: dict[Symbol, str | None] = field(default_factory=dict)
    """Plain tensors in which an op has moved pixels, with the error to give if one could pass for the image."""
    with_holes: set[Symbol] = field(default_factory=set)
    """Depth in which a step has made holes, so that 0 need not be the sky."""
    chosen: Callable[[], Host | None] = lambda: None
    """Gives `Flow.chosen`."""
    reorientations: list[Host] = field(default_factory=list)
    """The matrices of the steps that mirror or rotate the frame, and so may reverse the order of a rig's cameras."""
    steps: Sequence[Any] = ()
    """The pipeline's steps."""
    provenance: Provenance = ()
    """The source's."""
    validity: dict[str, str] = field(default_factory=dict)
    """For a column that has zeros where its values are unknown, the column that says where. It is kept with it."""
