"""What `ops.<name>` and users' functions share: how columns enter, and what their results mean."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

from gtpipe._arguments import coerce
from gtpipe.errors import PipelineError, suggest
from gtpipe.perception import kinds
from gtpipe.perception.captures import ArrayCell, Cell
from gtpipe.perception.element_type import Array, ElementType
from gtpipe.perception.kinds import Kind
from gtpipe.perception.schema import Column
from gtpipe.pipelines import bridge
from gtpipe.pipelines.flow import Entry, Flow, match_name
from gtpipe.pipelines.host import GROUP, Group, Host
from gtpipe.pipelines.steps.declaration import Step, plain
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.tracing import Call, Symbol, ancestors

COMMON_KEYS = {
    "input": "The column, or the columns, to work on.",
    "output": "The column, or the columns, to write. By default it replaces the input.",
    "kind": "What the result means, such as image, map or depth. This decides how later steps move it.",
}


def names_in(key: str, value: Any) -> tuple[str, ...]:
    names = coerce(key, value, str | Sequence[str] | None)
    return (names,) if isinstance(names, str) else names or ()


def entering_type(column: Column) -> DataType:
    """Bytes enter as Float, so that dividing a picture by 255 does not give zeros. Ids never do."""
    if column.element_type in bridge.NARROW_TYPES and column.kind not in kinds.IDS:
        return DataType.FLOAT
    return bridge.data_type_of(column.element_type or ElementType.FLOAT)


class TensorStep(Step):
    """Writes the tensors that it computes as columns."""

    def __init__(self, name: str, table: Mapping[str, Any]) -> None:
        self.name, self._table = name, table
        self._arguments = {key: value for key, value in table.items() if key not in COMMON_KEYS}
        self._outputs = names_in("output", table.get("output"))
        self._kind: Kind | None = None
        if kind := coerce("kind", table.get("kind"), str | None):
            known = [name for name, each in kinds.KINDS.items() if each.arrow_type is None]
            if (found := match_name(kind, known)) is None:
                raise PipelineError(f"There is no kind of tensor '{kind}'. {suggest(kind, known)}")
            self._kind = kinds.KINDS[found]

    def settings(self) -> dict[str, Any]:
        return {key: plain(value) for key, value in self._table.items()}

    def _write(
        self,
        flow: Flow,
        results: Any,
        inputs: Mapping[Symbol, Entry],
        dims: tuple[str, ...] = (),
        element_type: ElementType | None = None,
    ) -> None:
        results = list(results) if isinstance(results, list | tuple) else [results]
        if not all(isinstance(result, Symbol) for result in results):
            raise PipelineError(f"It must return what `ops` gave it, not {results[0]!r:.80}.")
        first = next(iter(inputs.values()), None)
        names = self._outputs or ([first.column.name] if first else [])
        if len(names) != len(results):
            raise PipelineError(f"It gives {len(results)} tensors, so 'output' must name {len(results)}.")
        for name, result in zip(names, results, strict=True):
            like = _lying_over(result, inputs)
            column = self._column(flow.output_name(name, name), result, like, first, dims)
            size = None if column.kind == kinds.TENSOR else (like.size if like else flow.frame_size())
            entry = Entry.of_tensor(column, result, size, element_type)
            flow.put(dataclasses.replace(entry, value=_trimmed(result)) if hasattr(result, "padded") else entry)

    def _column(
        self, name: str, result: Symbol, like: Entry | None, first: Entry | None, dims: tuple[str, ...]
    ) -> Column:
        dims = like.column.dims if like else dims
        if self._kind is None or self._kind == kinds.TENSOR:
            if self._kind or not like or like.column.kind == kinds.TENSOR:
                return Column(name, kinds.TENSOR, dims=dims)
            blends = like.column.kind in kinds.PICTURES and result.data_type is DataType.FLOAT
            return Column(name, kinds.IMAGE if blends else kinds.MAP, dims=dims)
        kind, source = self._kind, first and first.column
        column = source if source and source.kind == kind else Column.of_kind(name, kind)
        if not dims:
            same_rank = source and len(source.dims) == result.rank
            dims = source.dims if source and same_rank else (kinds.HEIGHT, kinds.WIDTH, kinds.CHANNEL)[: result.rank]
        channels = result.shape[dims.index(kinds.CHANNEL)] if kinds.CHANNEL in dims else None
        fits = kind.element_type is None or (
            channels == kind.channels and (kind in kinds.IDS) <= (result.data_type is DataType.INT)
        )
        if not fits or not 2 <= result.rank <= 3:
            raise PipelineError(f"Its result, {result!r}, cannot be of kind {kind}.")
        return dataclasses.replace(column, name=name, dims=dims)


def _lying_over(result: Symbol, inputs: Mapping[Symbol, Entry]) -> Entry | None:
    """The input whose pixels the result's are known to line up with."""
    derived: set[Symbol] = set(inputs)
    for symbol in ancestors([result], stop_at=inputs):
        if symbol not in inputs and derived.intersection(symbol.operands):
            if not (isinstance(symbol, Call) and symbol.op.elementwise):
                return None
            derived.add(symbol)
    return next((entry for symbol, entry in inputs.items() if entry.column.dims and symbol.shape == result.shape), None)


def _trimmed(result: Any) -> Host:
    """The cells of a result whose length depends on the data."""

    def cells(padded: Array | None, counts: Array, group: Group) -> Sequence[Cell | None]:
        if padded is None:
            return [None] * len(group.captures)
        return [
            ArrayCell(each.take(range(count), result.ragged_axis)) for each, count in zip(padded, counts, strict=True)
        ]

    return Host(cells, result.padded, result.count, GROUP)
