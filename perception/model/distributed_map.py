"""A `map` for passes over a whole source. It runs here, unless an executor has lent its workers with `using`."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, NamedTuple, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

OrderedMap = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]

_CHUNKS_PER_WORKER = 4
_SMALLEST_CHUNK = 32
# With more sources than this, listing them one after the other costs more than leaving some workers idle.
_MOST_SOURCES_IN_TURN = 64


class _Pool(NamedTuple):
    map: OrderedMap
    workers: Callable[[], int]
    expect: Callable[[int], None]


_NO_POOL = _Pool(map, lambda: 0, lambda frames: None)
_pool = ContextVar("pool", default=_NO_POOL)


@contextlib.contextmanager
def using(
    ordered_map: OrderedMap, workers: int | Callable[[], int], expect: Callable[[int], None] = _NO_POOL.expect
) -> Iterator[None]:
    """Make `distributed_map` call `ordered_map`, which has that many workers, within the block and this thread.

    A pool that starts its workers only for a large job counts them with a function, and gets the calls of `expect`.
    """
    token = _pool.set(_Pool(ordered_map, workers if callable(workers) else lambda: workers, expect))
    try:
        yield
    finally:
        _pool.reset(token)


def distributed_map(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """`map`, perhaps in other processes. So everything must pickle, and the function can change nothing here."""
    return _pool.get().map(function, items)


def expect(frames: int) -> None:
    """Say that a pass over about this many frames is to come, for which workers may be started."""
    _pool.get().expect(frames)


def parallelises_across(sources: int) -> bool:
    """Whether to parallelise across that many sources instead of within each."""
    workers = _pool.get().workers()
    return sources > 1 and workers > 0 and (workers <= 2 * sources or sources > _MOST_SOURCES_IN_TURN)


def chunks(items: Iterable[_Item], count: int, largest: int) -> Iterator[list[_Item]]:
    """Cut about `count` items into lists of `largest`, or into shorter ones if the workers would get too few."""
    expect(count)
    share = count // max(_CHUNKS_PER_WORKER * _pool.get().workers(), 1) + 1
    size = min(max(share, _SMALLEST_CHUNK), largest)
    rest = iter(items)
    return iter(lambda: list(itertools.islice(rest, size)), [])
