"""The threads that share one large kernel. numba's `parallel=True` survives neither forks nor threads."""

import functools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any


def available_cores() -> int:
    """The cores that this process may run on."""
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@functools.cache
def _pool(process_id: int) -> ThreadPoolExecutor:
    """One for each process, since a forked child inherits none of the threads."""
    return ThreadPoolExecutor(available_cores(), "gtpipe-kernel")


def run_together(function: Callable[[Any], Any], arguments: Sequence[Any]) -> None:
    """Call `function` on each argument at once, this thread taking the first."""
    others = [_pool(os.getpid()).submit(function, argument) for argument in arguments[1:]]
    try:
        function(arguments[0])
    finally:
        for other in others:
            other.result()
