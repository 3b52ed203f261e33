"""`RandomStep`, the base of every step that draws random numbers, which can pass over some of the captures."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import ClassVar

import numpy as np

from gtpipe.pipelines.steps.declaration import BuiltInStep, setting
from gtpipe.pipelines.trace import Flow, Host
from gtpipe.pipelines.trace.rng import SAME_FOR_HELP, SameFor
from gtpipe.pipelines.transforms.branches import join_branches


class RandomStep(BuiltInStep):
    """A random step. `apply` is written as if for every capture, and those that are passed over get their columns back.

    They can only if each column keeps its kind and its shape. A step that changes those, or that can save work, sets
    `passes_over_itself` and asks `flow.chosen()`.
    """

    probability: float = setting("The probability that a capture is changed.", default=1.0, least=0, most=1)
    same_for: SameFor | None = setting(SAME_FOR_HELP, default=None)
    passes_over_itself: ClassVar[bool] = False

    def trace(self, flow: Flow) -> None:
        enclosing, before = flow.state.chosen, dict(flow.entries)

        def chosen() -> Host | None:
            if self.probability == 1:
                return enclosing()
            own = Host(lambda draws: draws[:, 0] < self.probability, flow.draws(1))
            return own if (outer := enclosing()) is None else Host(np.logical_and, own, outer)

        with self.drawing(flow), choosing(flow, chosen):
            if self.passes_over_itself:
                self.apply(flow)
            elif self.probability > 0:
                self.apply(flow)
                if self.probability < 1 and (rows := flow.chosen()):
                    join_branches(flow, rows, before)


@contextlib.contextmanager
def choosing(flow: Flow, chosen: Callable[[], Host | None]) -> Iterator[None]:
    """Set what `flow.chosen()` gives. It is traced when it is first asked for, so it shifts no draw before it."""
    enclosing, flow.state.chosen = flow.state.chosen, functools.cache(chosen)
    yield
    flow.state.chosen = enclosing
