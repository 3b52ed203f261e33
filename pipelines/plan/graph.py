"""The graph of a plan: its tensor operations in stages, and the host values between them, which are memoised."""

import operator
from collections.abc import Collection, Iterable, KeysView, Mapping, Sequence
from typing import Any

import numpy as np

from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.trace.host import Fed, Host
from gtpipe.pipelines.trace.rng import Drawn
from gtpipe.sentis.graph.program import Stored
from gtpipe.sentis.graph.tracing import Symbol, ancestors

Node = Host | Symbol
# Enough for a size or a matrix for each capture. Comparing more would seldom find it unchanged.
_MOST_COMPARED_BYTES = 1 << 16


def operands_of(node: Node) -> Sequence[Node]:
    return [node.host] if isinstance(node, Fed) else node.operands


def needed_for(nodes: Iterable[Node], checks: Mapping[Symbol, Host] | None = None) -> KeysView[Node]:
    """The nodes and all that they are computed from, operands first. A symbol brings its check along."""
    ordered: dict[Node, None] = {}
    pending = list(nodes)
    while pending:
        if missing := [operand for operand in operands_of(pending[-1]) if operand not in ordered]:
            pending += missing
        elif (node := pending.pop()) not in ordered:
            ordered[node] = None
            if checks and isinstance(node, Symbol) and node in checks:
                pending.insert(0, checks[node])
    return ordered.keys()


def inputs_of(outputs: Iterable[Stored], ready: Collection[Symbol]) -> list[Symbol]:
    """What a program reads for these outputs: fed tensors, and those of the `ready` symbols that it needs."""
    needed = ancestors([symbol for symbol, _ in outputs], stop_at=ready)
    return [symbol for symbol in needed if symbol in ready or isinstance(symbol, Fed)]


class Graph:
    """The nodes that some results need, in stages. A stage ends where a host value needs a symbol's values.

    The hosts in `counts` are for a job's notes, and a caller that makes no notes need not compute them.
    """

    def __init__(
        self, hosts: Sequence[Host], stored: Iterable[Stored], checks: Mapping[Symbol, Host], counts: Sequence[Host]
    ) -> None:
        wanted = dict.fromkeys(stored)
        self.stage_of: dict[Node, int] = {}
        for node in needed_for([*hosts, *counts, *(symbol for symbol, _ in wanted)], checks):
            self.stage_of[node] = max((self._first_stage(node, each) for each in operands_of(node)), default=0)
        self.hosts = [node for node in self.stage_of if isinstance(node, Host)]
        symbols = (node for node in self.stage_of if isinstance(node, Symbol))
        self.only_counted = set(self.hosts).difference(needed_for([*hosts, *symbols], checks))
        """The hosts that nothing but `counts` needs."""
        self.random: set[Node] = set()
        """The nodes that depend on a random draw. They differ from group to group, so they are not memoised."""
        for node in self.stage_of:
            if isinstance(node, Drawn) or not self.random.isdisjoint(operands_of(node)):
                self.random.add(node)
        self.array_of: dict[Symbol, Stored] = {symbol: (symbol, dtype) for symbol, dtype in wanted}
        for operand in (operand for host in self.hosts for operand in host.operands):
            if isinstance(operand, Symbol):
                wanted[self.array_of.setdefault(operand, (operand, operand.data_type.dtype))] = None
        count = 1 + max(self.stage_of.values(), default=0)
        self.stages = [[each for each in wanted if self.stage_of[each[0]] == stage] for stage in range(count)]
        self.built: dict[object, Any] = {}
        """Backends keep their programs here, so that the next pass need not fuse them again."""
        self.memo = Memo()

    def _first_stage(self, node: Node, operand: Node) -> int:
        """The first stage in which the node can have this operand's value."""
        must_wait = isinstance(node, Host) and isinstance(operand, Symbol)
        return self.stage_of[operand] + (1 if must_wait else 0)

    def inputs(self, outputs: Sequence[Stored]) -> list[Symbol]:
        """What a stage reads for these outputs: fed tensors, and the results of earlier stages."""
        stage = self.stage_of[outputs[0][0]]
        return inputs_of(outputs, {symbol for symbol in self.array_of if self.stage_of[symbol] < stage})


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
        is_array = isinstance(value, np.ndarray) and not host.reads_pixels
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
