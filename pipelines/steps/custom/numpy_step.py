"""A user's plain function of arrays and records as a step. It runs on the host, once for each capture."""

import contextlib
import dataclasses
import inspect
import operator
import os
import threading
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtpipe._arguments import coerce
from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.perception.model.tensor_column import TensorColumn
from gtpipe.perception.model.values import python_value
from gtpipe.pipelines.steps.custom.declared import DECLARING, Declaration, Shape, declarations, declared_column
from gtpipe.pipelines.steps.custom.dropped import remove_dropped_objects
from gtpipe.pipelines.steps.custom.function import FunctionStep, users_code
from gtpipe.pipelines.steps.custom.returned import as_records, check_ids, checked_record, checked_tensor, shown
from gtpipe.pipelines.steps.custom.tensor_step import leave_labels_behind, names_in, spelt
from gtpipe.pipelines.trace import GROUP, NOTHING, PLANE, Entry, Flow, Group, Host, Size
from gtpipe.pipelines.trace.rng import whole_numbers
from gtpipe.pipelines.transforms.lineage import outdate

_OWN_SETTINGS = *DECLARING, "output", "thread_safe"
_RNG = "rng"
MOVES_AT_RANDOM = "moves_at_random"
"""In a step's provenance: its function takes an `rng`, and is not `aligned`."""
_LOCKS: dict[int, threading.RLock] = {}
"""By process, so that a forked one finds none held. All steps have the same, since they may share an object."""
_REMEDY = (
    "If each pixel stays in its place, set aligned = true. If not, move '{name}' in the function and add it to "
    "'input' and 'output', or leave it out with 'keep'."
)


class _Output(NamedTuple):
    column: Column
    old: Column | None
    size: Size | None
    is_null: bool
    """Whether the captures of this plan lack it, as they lack what it is made from."""


class NumpyStep(FunctionStep):
    """Calls `function(*input columns, **other settings)` for each capture, with an `rng` if it takes one.

    Nothing shows what it does to the pixels. So unless it is `aligned`, all that it does not return is left behind.
    """

    def __init__(self, function: Callable[..., Any], table: Mapping[str, Any]) -> None:
        table = spelt(table, _OWN_SETTINGS)
        super().__init__(function, {key: table[key] for key in table if key not in _OWN_SETTINGS}, _OWN_SETTINGS)
        self._table = {"numpy": True, **self._table, **{key: table[key] for key in _OWN_SETTINGS if key in table}}
        self._inputs = names_in("input", self._table.get("input"))
        self._declared = declarations(self._table, next(iter(self._inputs), None))
        self._is_thread_safe = coerce("thread_safe", table.get("thread_safe", False), bool)
        self._rng_place = self._place_of_rng()

    def _place_of_rng(self) -> int | None:
        """How many inputs come before the function's `rng`, if it has one. Raises if it cannot take its arguments."""
        try:
            signature = inspect.signature(self.function)
        except (TypeError, ValueError):  # compiled code, such as OpenCV's
            return None
        names = list(signature.parameters)
        if names[:1] == ["ops"]:
            raise PipelineError("A function with numpy = true gets no 'ops'. Remove either.")
        takes_rng = _RNG in names and _RNG not in self._arguments
        is_positional = takes_rng and signature.parameters[_RNG].kind is not inspect.Parameter.KEYWORD_ONLY
        place = (names.index(_RNG) if is_positional else len(self._inputs)) if takes_rng else None
        args, kwargs = self._with_rng(list(self._inputs), place, None)
        try:
            signature.bind(*args, **kwargs)
        except TypeError as error:
            raise PipelineError(f"The function does not fit its 'input' and its other settings: {error}.") from None
        return place

    def _with_rng(self, values: list[Any], place: int | None, rng: Any) -> tuple[list[Any], Mapping[str, Any]]:
        if place is not None and place < len(values):
            return [*values[:place], rng, *values[place:]], self._arguments
        return values, self._arguments if place is None else {**self._arguments, _RNG: rng}

    def settings(self) -> dict[str, Any]:
        moves_at_random = self._rng_place is not None and not self._claims.is_aligned
        return super().settings() | ({MOVES_AT_RANDOM: True} if moves_at_random else {})

    def run(self, values: list[Any], draws: Array | None) -> Any:
        """Call the function on one capture's inputs."""
        rng = None if draws is None else np.random.default_rng(whole_numbers(draws))
        args, kwargs = self._with_rng(values, self._rng_place, rng)
        with users_code(DataError):
            return self.function(*args, **kwargs)

    def drawing(self, flow: Flow) -> contextlib.AbstractContextManager[None]:
        return flow.rng.shared(self.same_for, moves_labels=not self._claims.is_aligned)

    def lock(self) -> contextlib.AbstractContextManager[Any]:
        """The block in which to call the function, and to copy what it returned."""
        return contextlib.nullcontext() if self._is_thread_safe else _LOCKS.setdefault(os.getpid(), threading.RLock())

    def apply(self, flow: Flow) -> None:
        entries = [flow.entry(name) for name in self._inputs]
        inputs = [entry.column for entry in entries]
        missing = [column.name for column in inputs if flow.lacks(column.name)]
        outputs = self._outputs_in(flow, entries, missing)
        calls = _Calls(self, f"step {flow.step_number} ({self.name})", inputs, missing, outputs)
        sizes = Host(_listed, *(each.size.values if each.size and not each.is_null else NOTHING for each in outputs))
        values = Host(_listed, *(NOTHING if each.column.name in missing else each.value for each in entries))
        draws = NOTHING if self._rng_place is None else flow.draws(2)
        results = Host(calls.run, GROUP, values, sizes, draws, flow.chosen() or NOTHING)
        returned = {each.column.name: Host(operator.itemgetter(at), results) for at, each in enumerate(outputs)}
        edited = [each.column.name for each in outputs if each.old in inputs and each.column.kind in kinds.OBJECT_LISTS]
        remove_dropped_objects(flow, {name: returned[name] for name in edited if name not in missing}, calls.place)
        for column, _, size, _ in outputs:
            names = [column.name] if column.name in (each.name for each in inputs) else [each.name for each in inputs]
            flow.put(Entry(column, returned[column.name], size), names or ["run"])
        outdate(flow, [each.old for each in outputs if each.old and each.old.is_tensor])
        rewritten = {each.old.name for each in outputs if each.old and not each.old.is_tensor}
        for other in flow:
            if other.derived_from in rewritten and all(other.name != each.column.name for each in outputs):
                fault = f"rewrites '{other.derived_from}', which '{other.name}' was made from. Make it after this step."
                flow.invalidate(other.name, fault)
        if not self._claims.is_aligned:
            self._leave_behind(flow, inputs, outputs)

    def _outputs_in(self, flow: Flow, entries: Sequence[Entry], missing: Sequence[str]) -> list[_Output]:
        inputs, outputs = [entry.column for entry in entries], list[_Output]()
        resized: Size | None = None
        for said in self._declared:
            said = said._replace(name=flow.output_name(said.name))
            if any(each.column.name == said.name for each in outputs):
                raise PipelineError(f"'output' names '{said.name}' twice.")
            old = flow.entries[said.name].column if said.name in flow.entries else None
            column, size = declared_column(said, old, inputs, (None, None)), None
            if column.dims and column.kind != kinds.TENSOR:
                usual = resized or _size_before(flow, said.name, entries, missing)
                column = declared_column(said, old, inputs, (usual.height, usual.width))
                size = self._size_of(column, said, usual)
                resized = size if size is not usual else resized
            is_null = said.name in missing or (bool(missing) and len(missing) == len(inputs))
            outputs.append(_Output(column, old, size, is_null))
        return outputs

    def _size_of(self, column: Column, said: Declaration, usual: Size) -> Size:
        height, width = (column.shape[column.dims.index(dim)] for dim in PLANE)
        if (height, width) == (usual.height, usual.width):
            return usual
        if self._claims.is_aligned:
            raise PipelineError(
                f"'aligned' is set, but the 'shape' of '{said.name}' is not that of the frame. Give -1 for its sides."
            )
        return Size(width, height, Host(lambda group: np.full((len(group.captures), 2), (width, height), float), GROUP))

    def _leave_behind(self, flow: Flow, inputs: Sequence[Column], outputs: Sequence[_Output]) -> None:
        names = {each.column.name for each in outputs}
        source = next((column for column in inputs if column.dims), None)
        for column, old, size, _ in outputs:
            if size or (old and old.dims):
                leave_labels_behind(flow, old or source or column, names, _REMEDY)
            elif source and column.rank >= 2:
                flow.state.displaced[flow.tensor(column.name)] = None


def _listed(*values: Any) -> tuple[Any, ...]:
    return values


def _size_before(flow: Flow, name: str, entries: Sequence[Entry], missing: Sequence[str]) -> Size:
    """The size of the input of that name; else of the first that lies over the frame; else of the frame."""
    ordered = sorted(entries, key=lambda each: (each.column.name != name, each.column.name in missing))
    return next((each.size for each in ordered if each.size), None) or flow.frame_size()


@dataclasses.dataclass(frozen=True)
class _Calls:
    """A step's calls for a group of captures."""

    step: NumpyStep
    place: str
    inputs: Sequence[Column]
    missing: Sequence[str]
    outputs: Sequence[_Output]

    def run(
        self, group: Group, values: Sequence[Any], sizes: Sequence[Any], draws: Array | None, chosen: Array | None
    ) -> list[Any]:
        """Return a `TensorColumn` or an Arrow array for each output."""
        count = len(group.captures)

        def results_of(row: int) -> list[Any]:
            shapes = [_shape(each.column, size, row) for each, size in zip(self.outputs, sizes, strict=True)]
            if all(each.is_null for each in self.outputs) or not (chosen is None or chosen[row]):
                return list(map(_unused, self.outputs, shapes))
            given = [None if each is None else each[row] for each in values]
            return self._call(given, shapes, None if draws is None else draws[row])

        results = zip(*group.on_threads(results_of, range(count)), strict=True)
        with self._naming_the_step():
            return [
                TensorColumn.of_arrays(rows) if each.column.is_tensor else as_records(rows, each.column)
                for each, rows in zip(self.outputs, results, strict=True)
            ]

    @contextlib.contextmanager
    def _naming_the_step(self) -> Iterator[None]:
        try:
            yield
        except DataError as error:
            lacking = f" The capture has no {' or '.join(map(repr, self.missing))}, so the function got None for it."
            raise DataError(f"{self.place}: {error}{lacking if self.missing else ''}") from error.__cause__

    def _call(self, given: Sequence[Any], shapes: Sequence[Shape], draws: Array | None) -> list[Any]:
        arguments = list(map(_argument, self.inputs, given))
        pairs = zip(self.inputs, arguments, strict=True)
        masks = {column.name: each.copy() for column, each in pairs if column.kind in kinds.IDS and each is not None}
        with self._naming_the_step():
            with self.step.lock():
                results = self._checked(self.step.run(arguments, draws), shapes)
            self._check_together(results, masks)
        return results

    def _checked(self, returned: Any, shapes: Sequence[Shape]) -> list[Any]:
        names = [each.column.name for each in self.outputs]
        values = [returned] if len(names) == 1 else returned
        if len(names) == 1 and isinstance(returned, tuple) and len(returned) == 1:
            values = returned
        if not isinstance(values, list | tuple) or len(values) != len(names):
            raise DataError(f"It must return a tuple of {len(names)} values, for {names}, not {shown(returned)}.")
        results = []
        for (column, _, _, is_null), value, shape in zip(self.outputs, values, shapes, strict=True):
            if is_null and value is not None:
                raise DataError(f"It must return None for '{column.name}'. To fill the gap, write a new column.")
            if value is None and not is_null:
                raise DataError(f"It returned None for '{column.name}'.")
            if not is_null:
                value = checked_tensor(value, column, shape) if column.is_tensor else checked_record(value, column)
            results.append(value)
        return results

    def _check_together(self, results: Sequence[Any], masks: Mapping[str, Array]) -> None:
        """Hold the masks against the lists of objects, and the camera against the frame."""
        found = [(each.column, value) for each, value in zip(self.outputs, results, strict=True) if value is not None]
        lists = (value for column, value in found if column.kind in kinds.OBJECT_LISTS and isinstance(value, list))
        listed = [record["instance_id"] for records in lists for record in records]
        frames = [
            tuple(value.shape[column.dims.index(dim)] for dim in PLANE)
            for column, value in found
            if column.dims and column.kind != kinds.TENSOR
        ]
        for column, value in found:
            if column.kind in kinds.IDS:
                check_ids(value, column, masks.get(column.name), listed)
            has_size = column.kind == kinds.CAMERA and isinstance(value, dict) and value["width"]
            if has_size and frames and (value["height"], value["width"]) not in frames:
                raise DataError(
                    f"It returned a frame of {frames[0][1]}x{frames[0][0]}, and '{column.name}' for one of "
                    f"{value['width']}x{value['height']}. Change the camera's size and intrinsics with the pixels."
                )


def _shape(column: Column, sizes: Array | None, row: int) -> Shape:
    """The shape that one capture's tensor must have."""
    if sizes is None:
        return column.shape
    sides = dict(zip(PLANE, map(int, sizes[row][::-1]), strict=True))
    return tuple(sides.get(dim, length) for dim, length in zip(column.dims, column.shape, strict=True))


def _unused(output: _Output, shape: Shape) -> Array | None:
    """What stands in for the result of a capture that the function is not called for."""
    if output.is_null or not output.column.element_type:
        return None
    return np.zeros([length or 1 for length in shape], output.column.element_type.dtype)


def _argument(column: Column, value: Any) -> Any:
    """A capture's value as the function gets it: its own to change."""
    if value is None or not column.element_type:
        return None if value is None else python_value(column, value)
    array = value if isinstance(value, np.ndarray | np.generic) else value.read()
    return np.array(array, column.element_type.dtype, order="C")
