"""A user's function as a step. It is called once, and the ops that it calls are recorded and replayed."""

import copy
import importlib
import itertools
import runpy
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from gtpipe.errors import PipelineError, UsageError, suggest
from gtpipe.perception.model.schema import match_name
from gtpipe.pipelines.steps.custom.frozen_draws import draws_in_python
from gtpipe.pipelines.steps.custom.tensor_step import COMMON_SETTINGS, TensorStep, entering_type, names_in
from gtpipe.pipelines.trace import Flow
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


class FunctionStep(TensorStep):
    """Calls `function(ops, *input columns, **other settings)` once, and fuses its ops like a built-in step's."""

    def __init__(self, function: Callable[..., Any], table: Mapping[str, Any]) -> None:
        table = {match_name(str(key), list(COMMON_SETTINGS)) or key: value for key, value in table.items()}
        super().__init__(getattr(function, "__name__", type(function).__name__), table)
        self.function = function
        self._recordings: dict[tuple[str, ...], Recording] = {}

    def apply(self, flow: Flow) -> None:
        entries = [flow.entry(name) for name in names_in("input", self._table.get("input"))]
        symbols = [flow.symbol(entry, entering_type(entry.column)) for entry in entries]
        # Plans are traced again for captures that lack a column, when the function's variables may have changed.
        types = tuple(f"{symbol.data_type} {symbol.shape}" for symbol in symbols)
        if types not in self._recordings:
            self._recordings[types] = self._record(symbols)
        results = self._recordings[types].replay(flow.ops, symbols)
        self._write(flow, results, dict(zip(symbols, entries, strict=True)))

    def _record(self, symbols: Sequence[Symbol]) -> Recording:
        """Call the function and record its ops. Raises if it draws a random number in Python."""
        recordings = []

        def call() -> None:
            ops = RecordingOps(symbols)
            recordings.append(ops.recording(self.function(ops, *symbols, **self._arguments)))

        with _users_code():
            # It must draw twice, since an import on its first call, or another thread, may draw once.
            draws = draws_in_python(call) and draws_in_python(call)
        if draws:
            raise PipelineError(
                "It draws a random number in Python. The function is traced, not run for each capture, so all captures "
                "would get the same. Draw with ops.random_uniform([], low, high, None), ops.random_normal or "
                "ops.bernoulli, and choose with ops.where."
            )
        return recordings[-1]


@contextmanager
def _users_code() -> Iterator[None]:
    """Report an exception with the last line of the user's code that it passed through."""
    try:
        yield
    except Exception as error:
        frames = [
            (frame.f_code.co_filename, line)
            for frame, line in traceback.walk_tb(error.__traceback__)
            if frame.f_globals.get("__name__", "").partition(".")[0] not in ("gtpipe", *sys.stdlib_module_names)
        ]
        place = "{}, line {}: ".format(*frames[-1]) if frames else ""
        cause = str(error) if isinstance(error, UsageError) else f"{type(error).__name__}: {error}"
        raise PipelineError(place + cause) from error


def import_function(reference: str, folder: Path) -> Callable[..., Any]:
    """The function that "package.module:name" or "file.py:name" means."""
    where, _, name = (part.strip() for part in reference.rpartition(":"))
    path = folder / where.replace("\\", "/")
    if path.suffix.casefold() == ".py" and not path.is_file():
        raise PipelineError(f"{path} does not exist.")
    with _users_code():
        if path.suffix.casefold() == ".py":
            names = runpy.run_path(str(path), run_name=path.stem)
        else:
            names = vars(importlib.import_module(where))
    functions = {key: value for key, value in names.items() if callable(value)}
    if name not in functions:
        raise PipelineError(f"{where} has no function '{name}'. {suggest(name, functions)}")
    function: Callable[..., Any] = functions[name]
    return function
