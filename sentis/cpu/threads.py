"""Kernels whose work several threads can share."""

import functools
import os
from collections.abc import Callable
from typing import Any

from gtpipe._jit import compile_kernel

_ELEMENTS_A_THREAD = 1 << 16


def available_cores() -> int:
    """Count the cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class SharedKernel:
    """A `function(start, stop, *arguments)` that does a range of units of work. It is compiled when first called.

    Functions that one factory makes need a `variant` each, which gives them cache files of their own.
    """

    def __init__(self, function: Callable[..., None], argument_types: str, *variant: object) -> None:
        function.__qualname__ = "_".join(map(str, [function.__name__, *variant]))
        self._function, self._types = function, argument_types

    @functools.cached_property
    def _alone(self) -> Callable[..., None]:
        return compile_kernel(self._function, f"void(int64, int64, {self._types})")

    @functools.cached_property
    def _together(self) -> Callable[..., None]:
        from gtpipe.sentis.cpu.pool import sharing  # which loads numba

        return sharing(self._alone, self._types)

    def __call__(self, most_threads: int, units: int, elements: int, *arguments: Any) -> None:
        """Run range(units), on as many threads as that many elements are worth."""
        if elements < 2 * _ELEMENTS_A_THREAD or most_threads == 1 or units == 1:
            self._alone(0, units, *arguments)
        else:
            self._together(most_threads, min(most_threads, units, elements // _ELEMENTS_A_THREAD), units, arguments)


def shared_kernel(argument_types: str) -> Callable[[Callable[..., None]], SharedKernel]:
    """Decorate a function as a `SharedKernel`."""
    return lambda function: SharedKernel(function, argument_types)
