"""A column as a `Flow` holds it: its declaration, the node that gives its values, and its size."""

import dataclasses
from dataclasses import dataclass, field
from typing import Any

from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import ElementType
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import bridge
from gtpipe.pipelines.trace.host import Host, SourceSizes
from gtpipe.sentis.graph.tracing import Symbol
from gtpipe.sentis.symbolic import SymbolicTensorShape

_PARAMS = {kinds.HEIGHT: "H", kinds.WIDTH: "W"}


@dataclass(frozen=True)
class Size:
    """The size of a frame. `width` and `height` are None where they vary; `values` gives (N, 2) for N captures."""

    width: int | None
    height: int | None
    values: Host
    warps: tuple[Any, ...] | None = field(default=None, compare=False)
    """Each `Warp` that has moved a column's pixels since they were read. None if something else moved them too."""


@dataclass(frozen=True)
class Entry:
    """A column's declaration and the node that gives its values. Tensors that no step has computed are a `Host`."""

    column: Column
    value: Host | Symbol
    size: Size | None = None
    """For a column that lies over the frame."""
    fault: str | None = None
    """Why the column is wrong, if a step has left it so. It is an error only if something needs the column."""
    families: tuple[Host, Host] | None = None
    """For 2D boxes that may not be tight: what each encloses, as `TracedMask.families` found before it moved."""

    @classmethod
    def of_tensor(
        cls, column: Column, value: Symbol, size: Size | None, element_type: ElementType | None = None
    ) -> "Entry":
        """Make an entry with the symbol's shape. Its values must fit `element_type`, if that is given."""
        shape = tuple(dim.value if dim.is_value else None for dim in value.shape)
        element_type = element_type or bridge.ELEMENT_TYPES[value.data_type]
        return cls(dataclasses.replace(column, element_type=element_type, shape=shape), value, size)


def source_entry(column: Column, value: Host) -> Entry:
    """The entry of a column as the source has it."""
    column = dataclasses.replace(column, provisional=False)
    if not column.dims or column.kind == kinds.TENSOR:
        return Entry(column, value)
    axes = column.dims.index(kinds.WIDTH), column.dims.index(kinds.HEIGHT)
    return Entry(column, value, Size(column.shape[axes[0]], column.shape[axes[1]], SourceSizes(value, axes), warps=()))


def symbolic_shape(column: Column) -> SymbolicTensorShape:
    """A column's shape, with the names H and W for a height and a width that vary."""
    names = column.dims or [""] * len(column.shape)
    return SymbolicTensorShape(
        [_PARAMS.get(name) if size is None else size for size, name in zip(column.shape, names, strict=True)]
    )
