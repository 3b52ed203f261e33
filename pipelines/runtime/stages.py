"""Running a plan's graph: its symbols as a few fused programs, with host values between them."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gtpipe.errors import DataError, UsageError
from gtpipe.perception.model.captures import ParallelMap, first_shape
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.plan.graph import Graph, Node
from gtpipe.pipelines.runtime.processor import Backend, Unread
from gtpipe.pipelines.runtime.stacks import Stack, stacked
from gtpipe.pipelines.trace.host import GROUP, Fed, Group, Host
from gtpipe.sentis.device import DeviceArray
from gtpipe.sentis.graph.program import Program, Stored
from gtpipe.sentis.graph.tracing import Symbol


@dataclass(frozen=True)
class _Stage:
    inputs: Sequence[Symbol]
    outputs: Sequence[Stored]
    program: Program


class GraphEvaluator:
    """Evaluates a graph for groups of captures on one device. Safe to call from several threads."""

    def __init__(self, graph: Graph, device: Backend, parallel_map: ParallelMap) -> None:
        self._graph, self._device, self._parallel_map = graph, device, parallel_map
        self._uploaded: dict[Symbol, tuple[Array, DeviceArray]] = {}
        self._inputs = [graph.inputs(outputs) if outputs else [] for outputs in graph.stages]
        self._readers = Counter(symbol for inputs in self._inputs for symbol in inputs)

    def _stage(self, number: int, null: frozenset[Symbol]) -> _Stage | None:
        key, built = (number, null, self._device), self._graph.built
        if key not in built:
            built.setdefault(key, self._build_stage(number, null))
        stage: _Stage | None = built[key]
        return stage

    def _build_stage(self, number: int, null: frozenset[Symbol]) -> _Stage | None:
        """The stage without the outputs that depend on a null input."""
        graph = self._graph
        outputs = [output for output in graph.stages[number] if null.isdisjoint(graph.inputs([output]))]
        if not outputs:
            return None
        dtypes = {
            symbol: symbol.dtype if self._is_fed(symbol, number) else graph.array_of[symbol][1]  # type: ignore[attr-defined]
            for symbol in graph.inputs(outputs)
        }
        return _Stage(list(dtypes), outputs, Program(dtypes, outputs, self._device))

    def _is_fed(self, symbol: Symbol, stage: int) -> bool:
        return symbol not in self._graph.array_of or self._graph.stage_of[symbol] == stage

    def evaluate(self, group: Group) -> tuple[dict[Host, Any], dict[Stored, Stack]]:
        """The value of each host node, and the stack of each stored symbol that is not null."""
        graph = self._graph
        values: dict[Host, Any] = {GROUP: group}
        stacks: dict[Stored, Stack] = {}
        steady: set[Host] = set()

        def operand(node: Node) -> Any:
            if isinstance(node, Host):
                return values[node]
            return stack.on_host if (stack := stacks.get(graph.array_of[node])) else None

        def tensor(symbol: Symbol, stage: int) -> Any:
            if not self._is_fed(symbol, stage):
                return stack.array if (stack := stacks.get(graph.array_of[symbol])) else None
            assert isinstance(symbol, Fed)
            if symbol not in fed:
                fed[symbol] = self._supply(symbol, values[symbol.host], symbol.host in steady)
            return fed[symbol]

        fed: dict[Symbol, Any] = {}
        for number, inputs in enumerate(self._inputs):
            for host in graph.hosts:
                if graph.stage_of[host] == number and host not in values:
                    values[host] = graph.steady.of(host, list(map(operand, host.operands)), steady)
            tensors = {symbol: tensor(symbol, number) for symbol in inputs}
            if stage := self._stage(number, frozenset(symbol for symbol in inputs if tensors[symbol] is None)):
                arrays = self._run(stage, len(group.captures), [tensors[symbol] for symbol in stage.inputs])
                stacks |= {
                    output: Stack(array, self._device) for output, array in zip(stage.outputs, arrays, strict=True)
                }
        return values, stacks

    def _supply(self, symbol: Fed, value: Any, is_steady: bool) -> Unread | DeviceArray | None:
        if isinstance(value, np.ndarray) and is_steady:
            if (last := self._uploaded.get(symbol)) is None or last[0] is not value:
                last = self._uploaded[symbol] = value, self._device.upload(np.asarray(value, symbol.dtype, order="C"))
            return last[1]
        if isinstance(value, np.ndarray):
            return self._device.supply(value, symbol.dtype)
        if value is None or (shape := first_shape(value)) is None:
            return None
        unread = Unread(value, shape, symbol.dtype)
        if self._readers[symbol] == 1 or self._device.decodes_again:
            return unread
        return stacked(unread, self._device, self._parallel_map)

    def _run(self, stage: _Stage, count: int, tensors: Sequence[Unread | DeviceArray]) -> list[DeviceArray]:
        shapes = tuple(tuple(each.shape if isinstance(each, Unread) else each.shape[1:]) for each in tensors)
        try:
            executable = stage.program.for_shapes(shapes)
        except UsageError as error:
            raise DataError(f"The pipeline does not fit the shapes of this capture. {error}") from None
        return self._device.compute(executable, count, tensors, self._parallel_map)
