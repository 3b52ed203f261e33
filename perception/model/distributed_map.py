"""Passes over a whole source, which a cluster's workers do in pieces when the run has one."""

import contextlib
import itertools
from collections.abc import Callable, Iterable, Iterator
from contextvars import ContextVar
from typing import Any, TypeVar

_Item = TypeVar("_Item")
_Result = TypeVar("_Result")

_Map = Callable[[Callable[[Any], Any], Iterable[Any]], Iterator[Any]]

_PIECES_A_WORKER = 4
_SHORTEST_PIECE = 32
# With more sources than this, listing them in turn would cost more than the idle workers do.
_MOST_IN_TURN = 64

_workers: ContextVar[tuple[_Map, int]] = ContextVar("workers", default=(map, 0))


@contextlib.contextmanager
def spreading(ordered_map: _Map, workers: int) -> Iterator[None]:
    """Within the block and this thread, `spread` is this function, which can keep that many workers busy."""
    token = _workers.set((ordered_map, workers))
    try:
        yield
    finally:
        _workers.reset(token)


def spread(function: Callable[[_Item], _Result], items: Iterable[_Item]) -> Iterator[_Result]:
    """`map`, perhaps on other machines: all must pickle, and the function can change nothing here."""
    return _workers.get()[0](function, items)


def go_round(sources: int) -> bool:
    """Whether that many are better given to the workers whole, than each in pieces and one after the other."""
    workers = _workers.get()[1]
    return sources > 1 and workers > 0 and (workers <= 2 * sources or sources > _MOST_IN_TURN)


def pieces(items: Iterable[_Item], count: int, most: int) -> Iterator[list[_Item]]:
    """About `count` items in lists of `most`, or in shorter ones if there would be too few for the workers."""
    share = count // max(_PIECES_A_WORKER * _workers.get()[1], 1) + 1
    rest, size = iter(items), min(max(share, _SHORTEST_PIECE), most)
    return iter(lambda: list(itertools.islice(rest, size)), [])
