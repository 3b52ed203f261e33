"""Values that are computed on the host, once for each group of captures.

A plan is a graph of two sorts of node. Pixels are Sentis symbols, and run fused on the backend. Labels,
sampling tables and random draws are `Host` values, and run in NumPy and Arrow. Each can depend on the other.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.history import Histories
from gtpipe.perception.model.tensor_column import TensorColumn
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.tracing import Input, Symbol
from gtpipe.sentis.symbolic import DimLike


class Host:
    """A node whose value is `function(*operands, **constants)`.

    A symbol arrives as an array with a batch axis, or as None where it is null.
    """

    def __init__(self, function: Callable[..., Any], /, *operands: "Host | Symbol", **constants: Any) -> None:
        self.function = functools.partial(function, **constants) if constants else function
        self.operands = operands


@dataclass(frozen=True)
class Group:
    """Captures that have one plan, and in which each tensor column has one shape or is null throughout."""

    captures: Captures
    seed: int
    epoch: int
    histories: Histories


GROUP = Host(lambda: None)
"""The group itself. Its value is given, not computed."""
NOTHING = Host(lambda: None)


class SourceColumn(Host):
    """A column as the source gives it: an Arrow array of records, or a `TensorColumn`.

    If a step needs only some rows of pixels, `bounds` gives the first and the end for each capture.
    """

    def __init__(self, name: str, *bounds: Host) -> None:
        super().__init__(self._value, GROUP, *bounds)
        self.name = name

    def _value(self, group: Group, bounds: Array | None = None) -> Any:
        if (tensors := group.captures.tensors.get(self.name)) is not None:
            return tensors if bounds is None else tensors.cropped(bounds)
        column = group.captures.records[self.name]
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()  # which would copy even one


def trimmed(padded: Array | None, lengths: Array, group: Group, axis: int, dtype: Any = None) -> TensorColumn:
    """Cut each capture's tensor down to its own length along an axis."""
    if padded is None:
        return TensorColumn.nulls(len(group.captures))
    parts = (np.split(each, [length], axis)[0] for each, length in zip(padded, lengths, strict=True))
    return TensorColumn.of_arrays(np.array(part, dtype, order="C") for part in parts)


OBJECT = "object"
"""The column that tells apart the rows that one capture became."""


class Selection(NamedTuple):
    """The rows that a group becomes."""

    sources: Array
    """For each new row, the one that it comes from. Ascending."""
    objects: Array | None = None
    """The values of OBJECT, if the step adds that column."""


class Fed(Input):
    """A tensor that a host value supplies: an array with a leading batch axis, a `TensorColumn`, or None."""

    def __init__(self, host: Host, data_type: DataType, shape: Iterable[DimLike], dtype: Any = None) -> None:
        super().__init__(data_type, shape, dtype)
        self.host = host
