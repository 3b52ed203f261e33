"""Dividing `gpu_memory` between results and the work that makes them."""

from typing import NamedTuple

from gtpipe._integers import ceil_div
from gtpipe.errors import BackendError
from gtpipe.sentis.graph.fusion import Schedule

_DEFAULT_CAP = 1_500_000_000
# Shares of the cap: for small arrays and the kernels' code, and the least that is left for work.
_SET_ASIDE, _LEAST_WORK = 0.025, 0.135
# Freed tensors leave gaps that later ones may not fit, so work gets this many times what is in use at once.
_WITH_GAPS = 2


class Budget(NamedTuple):
    """The GPU memory that one job may use. Users may hold more results than were planned for."""

    cap: int
    is_strict: bool
    """Whether the user set the cap. The default one gives way to batches and captures that need more."""
    results: int = 0

    @classmethod
    def of(cls, cap: int | None) -> "Budget":
        return cls(_DEFAULT_CAP, False) if cap is None else cls(cap, True)

    @property
    def most_results(self) -> int:
        return int(self.cap * (1 - _SET_ASIDE - _LEAST_WORK))

    @property
    def work(self) -> int:
        """The bytes for uploads, decoded tensors, and what kernels hand to each other."""
        return int(self.cap * (1 - _SET_ASIDE)) - self.results

    def with_results(self, size: int, is_exact: bool) -> "Budget":
        """Set aside that many bytes for results. `is_exact` says that the size is no guess."""
        excess = max(size - self.most_results, 0)
        if not self.is_strict:
            return self._replace(cap=self.cap + int(excess / (1 - _SET_ASIDE)), results=size)
        if excess and is_exact:
            raise self.exhausted()
        return self._replace(results=size - excess)

    def check_work(self, size: int) -> None:
        """Raise if a cap that the user set has no room for that many bytes of work."""
        if self.is_strict and size > self.work:
            raise self.exhausted()

    def exhausted(self) -> BackendError:
        allowed = f", or in the {self.cap / 1e9:g} GB that `gpu_memory=` allows" if self.is_strict else ""
        return BackendError(
            f"The work does not fit in the GPU's free memory{allowed}. "
            "Use smaller batches or frames, hold fewer batches, or change `gpu_memory=`."
        )


def work_of_row(schedule: Schedule) -> int:
    """Count the bytes that a row needs for what kernels hand to each other. Each is freed after its last reader."""
    between = {kernel.output for kernel in schedule.kernels}.difference(schedule.outputs)
    sizes = {buffer: buffer.length * buffer.dtype.itemsize for buffer in between}
    unread, in_use, most = dict(sizes), 0, 0
    for kernel in reversed(schedule.kernels):
        in_use += sum(unread.pop(buffer, 0) for buffer in (*kernel.inputs, kernel.output))
        most = max(most, in_use)
        in_use -= sizes.get(kernel.output, 0)
    return min(_WITH_GAPS * most, sum(sizes.values()))


def even_parts(count: int, row_bytes: float, room: float) -> list[slice]:
    """Cut `count` rows into the fewest even parts that each fit in `room` bytes, or else into single rows."""
    fitting = max(int(room / max(row_bytes, 1)), 1)
    step = ceil_div(count, ceil_div(count, fitting))
    return [slice(start, min(start + step, count)) for start in range(0, count, step)]
