"""Memoising host values that stay the same from group to group, such as a resize's tables."""

import operator
from collections.abc import Sequence
from typing import Any

import numpy as np

from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.trace.host import Host

# Enough for a size or a matrix for each capture. Comparing more would seldom find it unchanged.
_MOST_COMPARED_BYTES = 1 << 16


class Memo:
    """Keeps each host's last value. It is safe across threads.

    A host's function depends on its operands alone, so if those are the same arrays as last time, it need not be
    called. A small array that comes out equal to the last one is replaced by it, which starts such a chain.
    """

    def __init__(self) -> None:
        self._last: dict[Host, tuple[Sequence[Any] | None, Array | None]] = {}

    def of(self, host: Host, operands: Sequence[Any], memoized: set[Host]) -> Any:
        """Return the host's value. `memoized` has this group's hosts whose value is the kept one, and may gain it."""
        last_operands, last = self._last.get(host, (None, None))
        is_derived = memoized.issuperset(host.operands)
        if is_derived and last_operands is not None and all(map(operator.is_, operands, last_operands)):
            memoized.add(host)
            return last
        value = host.function(*operands)
        is_array = isinstance(value, np.ndarray) and all(isinstance(each, Host) for each in host.operands)
        if is_derived and (is_array or value is None):
            self._last[host] = operands, _frozen(value)
            memoized.add(host)
        elif is_array and value.nbytes <= _MOST_COMPARED_BYTES and not value.dtype.hasobject:
            if last is not None and _content(last) == _content(value):
                memoized.add(host)
                return last
            self._last[host] = None, _frozen(value)
        return value


def _content(array: Array) -> object:
    return array.shape, array.dtype, array.tobytes()


def _frozen(value: Array | None) -> Array | None:
    if value is not None:
        value.flags.writeable = False
    return value
