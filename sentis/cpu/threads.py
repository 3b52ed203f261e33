"""The threads that share one large kernel. numba's `parallel=True` survives neither forks nor threads."""

import functools
import itertools
import os
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_ELEMENTS_A_THREAD = 1 << 18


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


def threads_for(elements: int, most: int) -> int:
    """How many threads that much work is worth waking."""
    return max(min(elements // _ELEMENTS_A_THREAD, most), 1)


def parts(units: int, threads: int) -> list[tuple[int, int]]:
    """The start and stop of each thread's even part of range(units)."""
    return list(itertools.pairwise(units * thread // threads for thread in range(threads + 1)))


def share(most: int, kernel: Callable[..., None], units: int, elements: int, *arguments: Any) -> None:
    """Call `kernel(start, stop, *arguments)` over range(units), on at most that many threads."""
    if (threads := threads_for(elements, min(most, units))) == 1:
        kernel(0, units, *arguments)
    else:
        run_together(lambda bounds: kernel(*bounds, *arguments), parts(units, threads))
