"""Kernels whose work several threads can share."""

import os
from collections.abc import Callable
from typing import Any

from gtpipe._jit import compile_kernel, once

_ELEMENTS_A_THREAD = 1 << 16


def available_cores() -> int:
    """Count the cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class SharedKernel:
    """A `function(start, stop, *arguments)` that does a range of units of work. It is compiled when first called.

    Functions that one factory makes need a `variant` each, which gives their machine code a name of its own.
    """

    def __init__(self, function: Callable[..., None], argument_types: str, *variant: object) -> None:
        function.__qualname__ = "_".join(map(str, [function.__name__, *variant]))
        self._types = argument_types
        self._alone = once(lambda: compile_kernel(function, f"void(int64, int64, {argument_types})"))
        self._together = once(self._compile_shared)

    def _compile_shared(self) -> Callable[..., None]:
        from gtpipe.sentis.cpu.pool import sharing  # which loads numba

        return sharing(self._alone(), self._types)

    def __call__(self, most_threads: int, units: int, elements: int, *arguments: Any) -> None:
        """Run range(units), on as many threads as that many elements are worth."""
        if elements < 2 * _ELEMENTS_A_THREAD or most_threads == 1 or units == 1:
            self._alone()(0, units, *arguments)
        else:
            threads = min(most_threads, units, elements // _ELEMENTS_A_THREAD)
            self._together()(most_threads, threads, units, arguments)


def shared_kernel(argument_types: str) -> Callable[[Callable[..., None]], SharedKernel]:
    """Decorate a function as a `SharedKernel`."""
    return lambda function: SharedKernel(function, argument_types)
