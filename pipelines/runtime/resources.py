"""How many workers a job gets, and how many bytes they may work on at once. Both follow a container's limits."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path, PurePosixPath

from gtpipe._arguments import checked_integer

MAX_WORKERS = 1024
# Beyond this, the default would add memory but little speed: part of every job runs on one core.
_MOST_BY_DEFAULT = 32
# A worker process with its libraries, its captures and the compiler.
_MEMORY_A_WORKER = 512 << 20

_IN_FLIGHT_A_WORKER = 64 << 20
_IN_FLIGHT = range(512 << 20, 1 << 30)
# Decoding, computing and encoding a capture each take a copy or two of it.
_MEMORY_A_BYTE_IN_FLIGHT = 8

# A row's Python takes about as long as decoding this many bytes.
_WORK_A_ROW = 64 << 10

_CGROUPS = Path("/sys/fs/cgroup")
_OWN_CGROUPS = Path("/proc/self/cgroup")


def worker_count(workers: int | None) -> int:
    """Check a user's number of workers, or choose one for each core that the CPU quota and the memory allow."""
    if workers is not None:
        return checked_integer("workers", workers, 1, MAX_WORKERS)
    import loky

    cores: int = loky.cpu_count()
    return max(min(cores, memory_limit() // _MEMORY_A_WORKER, _MOST_BY_DEFAULT), 1)


def bytes_in_flight(workers: int) -> int:
    """Return the decoded size of the captures that so many workers may have under way, all together."""
    wanted = min(max(workers * _IN_FLIGHT_A_WORKER, _IN_FLIGHT.start), _IN_FLIGHT.stop)
    return min(wanted, memory_limit() // _MEMORY_A_BYTE_IN_FLIGHT)


def captures_at_once(workers: int, bytes_each: int) -> int:
    """Return how many of the workers may each have a capture of that size. One always may."""
    return max(min(workers, bytes_in_flight(workers) // max(bytes_each, 1)), 1)


def work_of(row_bytes: int) -> int:
    """Estimate the work on a row of that decoded size, as a number of bytes to decode."""
    return row_bytes + _WORK_A_ROW


@functools.cache
def memory_limit() -> int:
    """Return the machine's memory in bytes, or the limit of this process's container if that is less."""
    import psutil

    limits: list[int] = [psutil.virtual_memory().total]
    for file in _memory_limit_files():
        with contextlib.suppress(OSError, ValueError):  # there is no such file, or it says "max"
            limits.append(int(file.read_text()))
    return min(limits)


def _memory_limit_files() -> Iterator[Path]:
    """Yield where Linux may state a limit: for this process's control group and those above it, in versions 1 and 2."""
    try:
        lines = _OWN_CGROUPS.read_text(errors="surrogateescape").splitlines()
    except OSError:
        return
    for line in lines:
        _, controllers, path = line.split(":", 2)
        group = PurePosixPath(path.lstrip("/"))
        for folder in (group, *group.parents):
            if not controllers:
                yield _CGROUPS / folder / "memory.max"
            elif "memory" in controllers.split(","):
                yield _CGROUPS / "memory" / folder / "memory.limit_in_bytes"
