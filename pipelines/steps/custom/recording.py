"""The op calls that a user's function made, kept so that they can be made again without the function."""

import copy
import itertools
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gtpipe.errors import PipelineError
from gtpipe.pipelines.trace.flow import SeededOps
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.tracing import Constant, Input, RaggedSymbol, Symbol, TracingOps
from gtpipe.sentis.ops.declaration import Op, replace_operands
from gtpipe.sentis.tensor import Tensor


@dataclass(frozen=True)
class _Slot:
    """Stands for a symbol, by its position among the function's inputs and the results of its calls."""

    position: int


@dataclass(frozen=True)
class Recording:
    """Each call's op and arguments, and what the function returned. It can be pickled."""

    calls: Sequence[tuple[str, Mapping[str, Any]]]
    results: Any

    def replay(self, ops: TracingOps, inputs: Sequence[Symbol]) -> Any:
        """Make the same calls on other inputs, and return what the function would."""
        symbols = list(inputs)

        def filled(value: Any) -> Any:
            return replace_operands(value, lambda slot: symbols[slot.position], _Slot)

        for op, arguments in self.calls:
            symbols += _symbols_in(getattr(ops, op)(**{name: filled(value) for name, value in arguments.items()}))
        return filled(self.results)


class RecordingOps(SeededOps):
    """The `ops` that a user's function is called with."""

    def __init__(self, inputs: Sequence[Symbol]) -> None:
        super().__init__(lambda: Input(DataType.INT, ()))
        self._slots = {symbol: _Slot(position) for position, symbol in enumerate(inputs)}
        self._positions = itertools.count(len(inputs))
        self._calls: list[tuple[str, Mapping[str, Any]]] = []

    def recording(self, results: Any) -> Recording:
        """The calls so far, with these as the function's results."""
        return Recording(self._calls, replace_operands(results, self._slot, Symbol))

    def _apply(self, op: Op, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Any:
        result = super()._apply(op, args, kwargs)
        self._calls.append((op.name, {name: self._frozen(value) for name, value in op.bind(args, kwargs).items()}))
        self._slots |= {symbol: _Slot(next(self._positions)) for symbol in _symbols_in(result)}
        return result

    def _frozen(self, argument: Any) -> Any:
        """A copy of an argument that the caller cannot change later."""
        return copy.deepcopy(replace_operands(replace_operands(argument, self._slot, Symbol), Constant, Tensor))

    def _slot(self, symbol: Symbol) -> _Slot:
        if symbol not in self._slots:
            raise PipelineError("It uses a tensor of another call. Pass that as a column, through 'input'.")
        return self._slots[symbol]


def _symbols_in(result: Symbol | list[Symbol]) -> list[Symbol]:
    if isinstance(result, RaggedSymbol):
        return [result, result.padded, result.count]
    return result if isinstance(result, list) else [result]
