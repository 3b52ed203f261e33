"""Running a plan's graph: its symbols as a few fused programs, with host values between them."""

import math
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from gtpipe.errors import DataError, UsageError
from gtpipe.perception.captures import Cell, ParallelMap
from gtpipe.perception.store.gpu_bands import room_to_unpack
from gtpipe.pipelines.cells import SharedCell, read_cells, task_slices
from gtpipe.pipelines.host import GROUP, Fed, Group, Host, SourceColumn
from gtpipe.pipelines.lanes import GPULanes
from gtpipe.pipelines.stacks import Stack, stack_cells
from gtpipe.sentis.device import Device, DeviceArray
from gtpipe.sentis.graph.program import Program, Stored
from gtpipe.sentis.graph.tracing import Symbol, ancestors

Node = Host | Symbol


def _operands(node: Node) -> Sequence[Node]:
    return [node.host] if isinstance(node, Fed) else node.operands


class Graph:
    """All that some results need. A stage is the symbols that can be computed before the same host values."""

    def __init__(self, hosts: Iterable[Host], stored: Iterable[Stored], checks: Mapping[Symbol, Host]) -> None:
        wanted = dict.fromkeys(stored)
        self.hosts: list[Host] = []
        self.stage_of: dict[Node, int] = {}
        pending: list[Node] = [*hosts, *(symbol for symbol, _ in wanted)]
        while pending:
            node = pending[-1]
            if missing := [operand for operand in _operands(node) if operand not in self.stage_of]:
                pending += missing
                continue
            if pending.pop() in self.stage_of:
                continue
            waits = (
                self.stage_of[each] + (isinstance(node, Host) and isinstance(each, Symbol)) for each in _operands(node)
            )
            self.stage_of[node] = max(waits, default=0)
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
        self.built: dict[object, _Stage | None] = {}
        """Executors keep their programs here, so that the next pass need not fuse them again."""

    @property
    def source_columns(self) -> list[str]:
        return [host.name for host in self.hosts if isinstance(host, SourceColumn)]

    def inputs(self, outputs: Sequence[Stored]) -> list[Symbol]:
        """What a stage reads for these outputs: fed tensors, and the results of earlier stages."""
        stage = self.stage_of[outputs[0][0]]
        earlier = {symbol for symbol in self.array_of if self.stage_of[symbol] < stage}
        needed = ancestors([symbol for symbol, _ in outputs], stop_at=earlier)
        return [symbol for symbol in needed if symbol in earlier or isinstance(symbol, Fed)]


@dataclass(frozen=True)
class _Stage:
    inputs: Sequence[Symbol]
    dtypes: Sequence[np.dtype[Any]]
    outputs: Sequence[Stored]
    program: Program


class Executor:
    """Evaluates a graph for groups of captures on one device. Safe to call from several threads."""

    def __init__(self, graph: Graph, device: Device, parallel_map: ParallelMap) -> None:
        self._graph, self._device, self._parallel_map = graph, device, parallel_map
        self._inputs = [graph.inputs(outputs) if outputs else [] for outputs in graph.stages]
        self._readers = Counter(symbol for inputs in self._inputs for symbol in inputs)

    def _stage(self, number: int, null: frozenset[Symbol]) -> _Stage | None:
        key, built = (number, null, self._device), self._graph.built
        if key not in built:
            built.setdefault(key, self._build_stage(number, null))
        return built[key]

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
        return _Stage(list(dtypes), list(dtypes.values()), outputs, Program(dtypes, outputs, self._device))

    def _is_fed(self, symbol: Symbol, stage: int) -> bool:
        return symbol not in self._graph.array_of or self._graph.stage_of[symbol] == stage

    def evaluate(self, group: Group) -> tuple[dict[Host, Any], dict[Stored, Stack]]:
        """The value of each host node, and the stack of each stored symbol that is not null."""
        graph = self._graph
        values: dict[Host, Any] = {GROUP: group}
        stacks: dict[Stored, Stack] = {}

        def operand(node: Node) -> Any:
            if isinstance(node, Host):
                return values[node]
            return stack.on_host if (stack := stacks.get(graph.array_of[node])) else None

        def tensor(symbol: Symbol, stage: int) -> Any:
            if not self._is_fed(symbol, stage):
                return stack.array if (stack := stacks.get(graph.array_of[symbol])) else None
            assert isinstance(symbol, Fed)
            if symbol not in fed:
                fed[symbol] = self._supply(symbol, values[symbol.host])
            return fed[symbol]

        fed: dict[Symbol, Any] = {}
        for number, inputs in enumerate(self._inputs):
            for host in graph.hosts:
                if graph.stage_of[host] == number and host not in values:
                    values[host] = host.function(*map(operand, host.operands))
            tensors = {symbol: tensor(symbol, number) for symbol in inputs}
            if stage := self._stage(number, frozenset(symbol for symbol in inputs if tensors[symbol] is None)):
                arrays = self._run(stage, len(group.captures), [tensors[symbol] for symbol in stage.inputs])
                stacks |= {
                    output: Stack(array, self._device) for output, array in zip(stage.outputs, arrays, strict=True)
                }
        return values, stacks

    def _supply(self, symbol: Fed, value: Any) -> Any:
        """A fed tensor as an array on the device, as None, or as cells that `_run` reads a few at a time."""
        device = self._device
        if isinstance(value, np.ndarray):
            upload = device.upload_soon if isinstance(device, GPULanes) else device.upload
            return upload(np.asarray(value, symbol.dtype, order="C"))
        if value is None or value[0] is None:
            return None
        # The GPU would sooner decode a column for each stage than keep it.
        if self._readers[symbol] == 1 or (isinstance(device, GPULanes) and device.unpacks(value)):
            return list(value)
        return stack_cells(value, value[0].shape, symbol.dtype, device, self._parallel_map)

    def _read(self, cells: Sequence[Cell], dtype: np.dtype[Any]) -> DeviceArray:
        if isinstance(self._device, GPULanes):
            return self._device.read(cells, cells[0].shape, dtype, self._parallel_map)
        if len(cells) == 1 and isinstance(cells[0], SharedCell):
            return cells[0].read()[None]
        return read_cells(cells, self._device.staging((len(cells), *cells[0].shape), dtype))

    def _run(self, stage: _Stage, count: int, tensors: Sequence[Any]) -> list[DeviceArray]:
        shapes = tuple(tuple(each[0].shape if isinstance(each, list) else each.shape[1:]) for each in tensors)
        try:
            executable = stage.program.for_shapes(shapes)
        except UsageError as error:
            raise DataError(f"The pipeline does not fit the shapes of this capture. {error}") from None
        outputs, given = executable.allocate(count), list(zip(tensors, stage.dtypes, strict=True))

        def run(rows: slice) -> None:
            inputs = [self._read(each[rows], dtype) if isinstance(each, list) else each[rows] for each, dtype in given]
            executable.run(rows.stop - rows.start, inputs, [output[rows] for output in outputs])

        sizes = [math.prod(shape) * dtype.itemsize for shape, dtype in zip(shapes, stage.dtypes, strict=True)]
        if isinstance(self._device, GPULanes):
            read = [size for size, each in zip(sizes, tensors, strict=True) if isinstance(each, list)]
            between = {kernel.output for kernel in executable.schedule.kernels}.difference(executable.schedule.outputs)
            computing = sum(read) + sum(buffer.length * buffer.dtype.itemsize for buffer in between)
            self._device.in_parts(run, count, lambda rows: max(room_to_unpack(read, rows), computing * rows))
        else:
            # A capture is decoded and used at once by one thread, while its pixels are still in that core's cache.
            self._parallel_map(run, task_slices(count, sum(sizes) + sum(each.nbytes for each in outputs) // count))
        return outputs
