"""The ops that steps are given, whose random ones follow the pipeline's seed."""

import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np

from gtpipe.sentis.graph.tracing import Symbol, TracingOps
from gtpipe.sentis.ops.declaration import Op

_MOST_AMOUNTS = 16


class SeededOps(TracingOps):
    """Gives a random op that has no seed a different one for each capture."""

    def __init__(self, new_seed: Callable[[bool], Symbol]) -> None:
        self._new_seed = new_seed

    def _apply(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        arguments = op.bind(args, kwargs)
        if arguments.get("seed", ...) is None:
            arguments["seed"] = self._new_seed(_is_noise(next(iter(arguments.values()))))
        return super()._apply(op, (), arguments)


def _is_noise(like: Any) -> bool:
    """Whether a random op with this shape, or with that of this tensor, makes noise and not a few amounts."""
    if isinstance(like, Symbol):
        like = [dim.value if dim.is_value else None for dim in like.shape]
    is_known = isinstance(like, Sequence) and all(isinstance(length, int | np.integer) for length in like)
    return not is_known or math.prod(like) > _MOST_AMOUNTS
