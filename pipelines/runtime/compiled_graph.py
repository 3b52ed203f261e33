"""A plan's graph on a backend: its symbols as a few fused programs, with host values computed between them."""

from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np

from gtpipe.errors import DataError, UsageError
from gtpipe.perception.model.captures import ParallelMap
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.plan.graph import Graph, Node
from gtpipe.pipelines.runtime.backend import Backend, Stack, Unread
from gtpipe.pipelines.trace.host import GROUP, Fed, Group, Host
from gtpipe.sentis.device import DeviceArray
from gtpipe.sentis.graph.program import Program, Stored
from gtpipe.sentis.graph.tracing import Symbol


class _Stage(NamedTuple):
    inputs: Sequence[Symbol]
    outputs: Sequence[Stored]
    program: Program


class CompiledGraph:
    """Evaluates a graph for groups of captures. Safe to call from several threads."""

    def __init__(self, graph: Graph, backend: Backend, parallel_map: ParallelMap) -> None:
        self._graph, self._backend, self._device, self._parallel_map = graph, backend, backend.device, parallel_map
        self._uploaded: dict[Symbol, tuple[Array, DeviceArray]] = {}
        self._inputs = [graph.inputs(outputs) if outputs else [] for outputs in graph.stages]
        self._readers = Counter(symbol for inputs in self._inputs for symbol in inputs)

    def evaluate(self, group: Group) -> tuple[dict[Host, Any], dict[Stored, Stack]]:
        """Return the value of each host node, and the stack of each stored symbol that is not null."""
        graph = self._graph
        values: dict[Host, Any] = {GROUP: group}
        stacks: dict[Stored, Stack] = {}
        fed: dict[Symbol, Any] = {}
        memoized: set[Host] = set()

        def on_host(node: Node) -> Any:
            if isinstance(node, Host):
                return values[node]
            stack = stacks.get(graph.array_of[node])
            return stack and stack.on_host()

        def on_device(symbol: Symbol, stage: int) -> Any:
            if not self._is_fed(symbol, stage):
                stack = stacks.get(graph.array_of[symbol])
                return stack and stack.array
            assert isinstance(symbol, Fed)
            if symbol not in fed:
                fed[symbol] = self._supply(symbol, values[symbol.host], symbol.host in memoized)
            return fed[symbol]

        for number, inputs in enumerate(self._inputs):
            for host in graph.hosts:
                if graph.stage_of[host] == number and host not in values:
                    values[host] = graph.memo.of(host, list(map(on_host, host.operands)), memoized)
            tensors = {symbol: on_device(symbol, number) for symbol in inputs}
            if stage := self._stage(number, frozenset(symbol for symbol in inputs if tensors[symbol] is None)):
                arrays = self._run(stage, len(group.captures), [tensors[symbol] for symbol in stage.inputs])
                for output, array in zip(stage.outputs, arrays, strict=True):
                    stacks[output] = Stack(array, self._device)
        return values, stacks

    def _stage(self, number: int, null: frozenset[Symbol]) -> _Stage | None:
        """Return a stage without the outputs that depend on a null input. It is built once, and kept in the graph."""
        graph, key = self._graph, (number, null, self._device)
        if key not in graph.built:
            outputs = [output for output in graph.stages[number] if null.isdisjoint(graph.inputs([output]))]
            dtypes = {
                symbol: symbol.dtype if self._is_fed(symbol, number) else graph.array_of[symbol][1]  # type: ignore[attr-defined]
                for symbol in (graph.inputs(outputs) if outputs else ())
            }
            built = _Stage(list(dtypes), outputs, Program(dtypes, outputs, self._device)) if outputs else None
            graph.built.setdefault(key, built)
        stage: _Stage | None = graph.built[key]
        return stage

    def _is_fed(self, symbol: Symbol, stage: int) -> bool:
        """Say whether a stage's input comes from the host, and not from an earlier stage."""
        return symbol not in self._graph.array_of or self._graph.stage_of[symbol] == stage

    def _supply(self, symbol: Fed, value: Any, is_memoized: bool) -> Unread | DeviceArray | None:
        """Turn a host's array or TensorColumn into a program's input. A memoized array is uploaded once."""
        if isinstance(value, np.ndarray):
            if not is_memoized:
                return self._backend.supply(value, symbol.dtype)
            last = self._uploaded.get(symbol)
            if last is None or last[0] is not value:
                last = self._uploaded[symbol] = value, self._device.upload(np.asarray(value, symbol.dtype, order="C"))
            return last[1]
        if value is None or value.shape is None:
            return None
        unread = Unread(value, value.shape, symbol.dtype)
        if self._readers[symbol] == 1 or self._backend.decodes_again:
            return unread
        return self._backend.stack(unread, self._parallel_map)

    def _run(self, stage: _Stage, count: int, tensors: Sequence[Unread | DeviceArray]) -> list[DeviceArray]:
        shapes = tuple(tuple(each.shape if isinstance(each, Unread) else each.shape[1:]) for each in tensors)
        try:
            executable = stage.program.for_shapes(shapes)
        except UsageError as error:
            raise DataError(f"The pipeline does not fit the shapes of this capture. {error}") from None
        return self._backend.compute(executable, count, tensors, self._parallel_map)
