"""The graph of a plan: its tensor operations in stages, with the host values that are computed between them."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

from gtpipe.pipelines.plan.memo import Memo
from gtpipe.pipelines.trace.host import Fed, Host, SourceColumn
from gtpipe.sentis.graph.program import Stored
from gtpipe.sentis.graph.tracing import Symbol, ancestors

Node = Host | Symbol


def operands_of(node: Node) -> Sequence[Node]:
    """The nodes that a node is computed from."""
    return [node.host] if isinstance(node, Fed) else node.operands


class Graph:
    """The nodes that some results need, in stages. A stage ends where a host value needs a symbol's values."""

    def __init__(self, hosts: Iterable[Host], stored: Iterable[Stored], checks: Mapping[Symbol, Host]) -> None:
        wanted = dict.fromkeys(stored)
        self.hosts: list[Host] = []
        self.stage_of: dict[Node, int] = {}
        pending: list[Node] = [*hosts, *(symbol for symbol, _ in wanted)]
        while pending:
            node = pending[-1]
            if missing := [operand for operand in operands_of(node) if operand not in self.stage_of]:
                pending += missing
                continue
            if pending.pop() in self.stage_of:
                continue
            self.stage_of[node] = max((self._first_stage(node, each) for each in operands_of(node)), default=0)
            if isinstance(node, Host):
                self.hosts.append(node)
            elif node in checks:
                pending.insert(0, checks[node])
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

    @property
    def source_columns(self) -> list[str]:
        """The names of the source's columns that it reads."""
        return [host.name for host in self.hosts if isinstance(host, SourceColumn)]

    def inputs(self, outputs: Sequence[Stored]) -> list[Symbol]:
        """What a stage reads for these outputs: fed tensors, and the results of earlier stages."""
        stage = self.stage_of[outputs[0][0]]
        earlier = {symbol for symbol in self.array_of if self.stage_of[symbol] < stage}
        needed = ancestors([symbol for symbol, _ in outputs], stop_at=earlier)
        return [symbol for symbol in needed if symbol in earlier or isinstance(symbol, Fed)]
