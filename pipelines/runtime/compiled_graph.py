"""A plan's graph on a backend: its symbols as a few fused programs, with host values computed between them."""

import math
from collections import Counter
from collections.abc import Collection, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtpipe.errors import DataError, UsageError
from gtpipe.perception.model.captures import ParallelMap
from gtpipe.perception.model.tensor_column import TensorColumn
from gtpipe.pipelines.plan.graph import Graph, Node, inputs_of
from gtpipe.pipelines.runtime.backend import Backend, ComputedColumn, Stack, Unread
from gtpipe.pipelines.runtime.deferred import DeferredWork
from gtpipe.pipelines.trace.host import GROUP, Fed, Group, Host, SourceColumn
from gtpipe.pipelines.trace.stacks import StackedSources
from gtpipe.sentis.device import DeviceArray
from gtpipe.sentis.graph.program import Executable, Program, Stored
from gtpipe.sentis.graph.tracing import Symbol

_Tensors = Sequence[Unread | DeviceArray]

USUAL_LENGTH = 1024
"""Stands for a length that varies by row, which the plan does not know."""
# The elements of a tensor that counts as labels: a few for each object, or for each line of pixels.
_MOST_LABEL_ELEMENTS = 32 * USUAL_LENGTH


class _Work(NamedTuple):
    """Outputs that are computed together."""

    inputs: Sequence[Symbol]
    outputs: tuple[Stored, ...]
    ready: frozenset[Symbol]
    """The symbols that are computed by then. Any other input comes from the host."""
    is_deferred: bool


class _Stage(NamedTuple):
    inputs: Sequence[Symbol]
    outputs: Sequence[Stored]
    program: Program


class CompiledGraph:
    """Evaluates a graph for groups of captures. Safe to call from several threads.

    An output that is `deferrable`, and that nothing else needs, is left uncomputed, as a `DeferredColumn`.
    """

    def __init__(
        self, graph: Graph, backend: Backend, parallel_map: ParallelMap, deferrable: Collection[Stored] = ()
    ) -> None:
        self._graph, self._backend, self._device, self._parallel_map = graph, backend, backend.device, parallel_map
        self._hosts = [[host for host in graph.hosts if graph.stage_of[host] == at] for at in range(len(graph.stages))]
        needed, deferrable = _passed_on(graph), set(deferrable)
        later = tuple(each for stage in graph.stages for each in stage if each in deferrable and each[0] not in needed)
        self._work: list[list[_Work]] = []
        ready: frozenset[Symbol] = frozenset()
        deferred = set(later)  # `in` on a tuple would compare the symbols' elements
        for stage in graph.stages:
            now = tuple(each for each in stage if each not in deferred)
            in_stage = set(now)
            self._work.append([_Work(inputs_of(now, ready), now, ready, is_deferred=False)] if now else [])
            ready = ready.union(symbol for symbol, _ in now if graph.array_of[symbol] in in_stage)
        self._readers = Counter(symbol for stage in self._work for work in stage for symbol in work.inputs)
        if later:  # as one program, whichever stages they belong to
            self._work[-1].append(_Work(inputs_of(later, ready), later, ready, is_deferred=True))

    def evaluate(self, group: Group, with_counts: bool) -> tuple[dict[Host, Any], dict[Stored, TensorColumn]]:
        """Return the value of each host node, and the tensors of each stored symbol that is not null."""
        graph, count = self._graph, len(group.captures)
        values: dict[Any, Any] = {GROUP: group}
        stacks: dict[Stored, Stack] = {}
        deferred: dict[Stored, TensorColumn] = {}
        fed: dict[Symbol, Any] = {}
        memoized: set[Host] = set()

        def on_host(node: Node) -> Any:
            if isinstance(node, Host):
                return values[node]
            stack = stacks.get(graph.array_of[node])
            return stack and stack.on_host()

        def on_device(symbol: Symbol, work: _Work) -> Any:
            if symbol in work.ready:
                stack = stacks.get(graph.array_of[symbol])
                return stack and stack.array
            assert isinstance(symbol, Fed)
            if symbol not in fed:
                fed[symbol] = self._supply(symbol, values[symbol.host])
            return fed[symbol]

        for number, hosts in enumerate(self._hosts):
            for host in hosts:
                if host is GROUP or (not with_counts and host in graph.only_counted):
                    continue
                operands = list(map(on_host if host.reads_pixels else values.__getitem__, host.operands))
                is_random = host in graph.random
                values[host] = host.function(*operands) if is_random else graph.memo.of(host, operands, memoized)
            for work in self._work[number]:
                given = {symbol: on_device(symbol, work) for symbol in work.inputs}
                null = frozenset(symbol for symbol in work.inputs if given[symbol] is None)
                if not (stage := self._stage(work, null)):
                    continue
                tensors = [given[symbol] for symbol in stage.inputs]
                executable = _executable(stage.program, tensors)
                if work.is_deferred:
                    columns = DeferredWork(self._backend, executable, count, tensors).columns()
                    deferred.update(zip(stage.outputs, columns, strict=True))
                else:
                    arrays = self._backend.compute(executable, count, tensors, self._parallel_map)
                    stacks.update(zip(stage.outputs, (Stack(each, self._device) for each in arrays), strict=True))
        return values, deferred | {output: ComputedColumn(stack) for output, stack in stacks.items()}

    def _stage(self, work: _Work, null: frozenset[Symbol]) -> _Stage | None:
        """Return a program for the outputs that depend on no null input. It is built once, and kept in the graph."""
        graph, key = self._graph, (work.outputs, work.ready, null, self._device)
        if key not in graph.built:
            outputs = [output for output in work.outputs if null.isdisjoint(inputs_of([output], work.ready))]
            dtypes = {
                symbol: graph.array_of[symbol][1] if symbol in work.ready else symbol.dtype  # type: ignore[attr-defined]
                for symbol in inputs_of(outputs, work.ready)
            }
            built = _Stage(list(dtypes), outputs, Program(dtypes, outputs, self._device)) if outputs else None
            graph.built.setdefault(key, built)
        stage: _Stage | None = graph.built[key]
        return stage

    def _supply(self, symbol: Fed, value: Any) -> Unread | DeviceArray | None:
        """Turn a host's array or TensorColumn into a program's input."""
        if isinstance(value, np.ndarray):
            return self._backend.supply(value, symbol.dtype)
        if value is None or value.shape is None:
            return None
        if not isinstance(symbol.host, SourceColumn) and len(value.shapes()) > 1:
            raise DataError("A step's results differ in shape.")  # so the runner takes these rows one at a time
        unread = Unread(value, value.shape, symbol.dtype)
        if self._readers[symbol] <= 1 or self._backend.decodes_again:
            return unread
        return self._backend.stack(unread, self._parallel_map)


def passes_on_no_pixels(graph: Graph) -> bool:
    """Say whether all that hosts and stages hand to each other is small, apart from the source's own tensors."""
    stored = SourceColumn, StackedSources
    read = (each for each in _passed_on(graph) if not (isinstance(each, Fed) and isinstance(each.host, stored)))
    lengths = ([dim.value if dim.is_value else USUAL_LENGTH for dim in symbol.shape] for symbol in read)
    return all(math.prod(each) <= _MOST_LABEL_ELEMENTS for each in lengths)


def _passed_on(graph: Graph) -> set[Symbol]:
    """Return the symbols that a host or a stage reads."""
    symbols = {operand for host in graph.hosts for operand in host.operands if isinstance(operand, Symbol)}
    return symbols.union(*(graph.inputs(outputs) for outputs in graph.stages if outputs))


def _executable(program: Program, tensors: _Tensors) -> Executable:
    shapes = tuple(tuple(each.shape if isinstance(each, Unread) else each.shape[1:]) for each in tensors)
    try:
        return program.for_shapes(shapes)
    except UsageError as error:
        raise DataError(f"The pipeline does not fit the shapes of this capture. {error}") from None
