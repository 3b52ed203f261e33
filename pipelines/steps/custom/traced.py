"""A user's function of traced tensors as a step. It is called once, and its ops are recorded and replayed."""

import itertools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

from gtpipe.errors import PipelineError
from gtpipe.perception.model import kinds
from gtpipe.pipelines.steps.custom.frozen_draws import draws_in_python
from gtpipe.pipelines.steps.custom.function import FunctionStep, users_code
from gtpipe.pipelines.steps.custom.single_values import TracedCamera, camera_fields, single_value
from gtpipe.pipelines.steps.custom.tensor_step import entering_type, names_in
from gtpipe.pipelines.trace import Entry, Flow
from gtpipe.pipelines.trace.seeded_ops import SeededOps
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.recording import Recording
from gtpipe.sentis.graph.tracing import Input, Symbol

_IF_NOT_TRACED = "The function gets `ops` and then traced tensors. If it is written for arrays, set numpy = true."


class _Traced(NamedTuple):
    recording: Recording
    """Its inputs are the step's, and then the seed of each random op that was given none."""
    are_noise: Sequence[bool]
    """For each such op, in the order of the calls. That order decides what each draws, used or not."""
    knows_lens: bool
    """Whether the function read a camera's distortion."""


class TracedStep(FunctionStep):
    """Calls `function(ops, *input columns, **other settings)` once, and fuses its ops like a built-in step's."""

    def __init__(self, function: Callable[..., Any], table: Mapping[str, Any]) -> None:
        super().__init__(function, table)
        self._recordings: dict[tuple[str, ...], _Traced] = {}

    def apply(self, flow: Flow) -> None:
        entries = [flow.entry(name) for name in names_in("input", self._table.get("input"))]
        parts = [_symbols_of(flow, entry) for entry in entries]
        symbols = list(itertools.chain(*parts))
        # Plans are traced again for captures that lack a column, when the function's variables may have changed.
        types = tuple(f"{symbol.data_type} {symbol.shape} {symbol.is_bool}" for symbol in symbols)
        if types not in self._recordings:
            self._recordings[types] = self._record(symbols, [each.column.kind == kinds.CAMERA for each in entries])
        recording, are_noise, knows_lens = self._recordings[types]
        if knows_lens:
            parts = [_symbols_of(flow, entry, any_lens=True) for entry in entries]
        results = recording.replay(flow.ops, [*itertools.chain(*parts), *map(flow.new_seed, are_noise)])
        tensors = {part[0]: entry for part, entry in zip(parts, entries, strict=True) if entry.column.is_tensor}
        self._write(flow, results, tensors)

    def _record(self, symbols: Sequence[Symbol], are_cameras: Sequence[bool]) -> _Traced:
        """Call the function and record its ops. Raises if it draws a random number in Python."""
        recordings = []

        def call() -> None:
            inputs, are_noise = list(map(_stand_in, symbols)), []

            def new_seed(is_noise: bool) -> Symbol:
                are_noise.append(is_noise)
                inputs.append(Input(DataType.INT, ()))
                return inputs[-1]

            rest = iter(inputs)
            given = [TracedCamera(rest) if is_camera else next(rest) for is_camera in are_cameras]
            results = self.function(SeededOps(new_seed), *given, **self._arguments)
            knows_lens = any("distortion" in each.read for each in given if isinstance(each, TracedCamera))
            recordings.append(_Traced(Recording(inputs, results), are_noise, knows_lens))

        with users_code(PipelineError, _IF_NOT_TRACED):
            # It must draw twice, since an import on its first call, or another thread, may draw once.
            draws = draws_in_python(call) and draws_in_python(call)
        if draws:
            raise PipelineError(
                "It draws a random number in Python. The function is traced, not run for each capture, so all captures "
                "would get the same. Draw with ops.random_uniform([], low, high, None), ops.random_normal or "
                "ops.bernoulli, and choose with ops.where."
            )
        return recordings[-1]


def _symbols_of(flow: Flow, entry: Entry, any_lens: bool = False) -> list[Symbol]:
    if entry.column.is_tensor:
        return [flow.symbol(entry, entering_type(entry.column))]
    if entry.column.kind == kinds.CAMERA:
        return camera_fields(flow, entry.column, any_lens)
    return [single_value(flow, entry.column)]


def _stand_in(symbol: Symbol) -> Symbol:
    """An input like the symbol. Only a flag counts as booleans, whatever earlier steps have computed."""
    new = Input(symbol.data_type, symbol.shape)
    new.is_bool = symbol.is_bool and isinstance(symbol, Input)
    return new
