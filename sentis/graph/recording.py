"""A traced function's graph as a flat list of calls, which can be pickled, and made again on other tensors."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from gtpipe.errors import ArgumentError
from gtpipe.sentis.graph.tracing import Call, Constant, RaggedSymbol, Symbol, ancestors
from gtpipe.sentis.ops import OPS
from gtpipe.sentis.ops.declaration import Builder, Op, parts, replace_operands
from gtpipe.sentis.tensor import TENSOR_CLASSES


@dataclass(frozen=True)
class _Slot:
    """Stands for a tensor: one of the results of a call, or with `call` 0 one of the inputs."""

    call: int
    part: int | None
    """None for a ragged result as a whole."""


class Recording:
    """How some `results`, a symbol or a list of them, are computed from some `inputs`."""

    def __init__(self, inputs: Sequence[Symbol], results: Any) -> None:
        slots = {symbol: _Slot(0, at) for at, symbol in enumerate(inputs)}
        numbers: dict[int, int] = {}
        self._calls: list[tuple[str | Op, Mapping[str, Any]]] = []

        def slot(symbol: Symbol) -> _Slot | Constant:
            return symbol if isinstance(symbol, Constant) else slots[symbol]

        returned: list[Symbol] = []
        replace_operands(results, returned.append, Symbol)
        for symbol in ancestors(returned, stop_at=inputs):
            if isinstance(symbol, Constant) or symbol in slots:
                continue
            if isinstance(symbol, RaggedSymbol):
                slots[symbol] = _Slot(slots[symbol.padded].call, None)
            elif isinstance(symbol, Call):
                if id(symbol.arguments) not in numbers:  # the parts of one call share them
                    op = symbol.op.name if OPS.get(symbol.op.name) is symbol.op else symbol.op
                    self._calls.append(
                        (op, {key: replace_operands(each, slot) for key, each in symbol.arguments.items()})
                    )
                    numbers[id(symbol.arguments)] = len(self._calls)
                slots[symbol] = _Slot(numbers[id(symbol.arguments)], symbol.part)
            else:
                raise ArgumentError("It uses a traced tensor of another call. Pass that as an input.")
        self._results = replace_operands(results, slot, Symbol)

    def replay(self, ops: Builder, inputs: Sequence[Any]) -> Any:
        """Make the same calls on other inputs, and return the results."""
        made: list[Any] = [list(inputs)]

        def tensor(given: _Slot | Constant) -> Any:
            if isinstance(given, Constant):
                return TENSOR_CLASSES[given.data_type].from_numpy(given.values)
            result = made[given.call]
            if given.part is None:
                return result
            return (result.operands if isinstance(result, RaggedSymbol) else parts(result))[given.part]

        def filled(value: Any) -> Any:
            return replace_operands(value, tensor, _Slot | Constant)

        for op, arguments in self._calls:
            given = {key: filled(value) for key, value in arguments.items()}
            made.append((OPS[op] if isinstance(op, str) else op)(ops, **given))
        results = replace_operands(self._results, lambda constant: ops.copy(tensor(constant)), Constant)
        return replace_operands(results, tensor, _Slot)
