"""Values that are computed on the host, once for each group of captures.

A plan is a graph of two sorts of node. Pixels are Sentis symbols, and run fused on the backend. Labels,
matrices and random draws are `Host` values, and run in NumPy and Arrow. Each can depend on the other.
"""

import functools
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.model.captures import Captures, Source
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
        self.reads_pixels = not all(isinstance(each, Host) for each in operands)

    @functools.cached_property
    def as_objects(self) -> "Host":
        """For a column of lists: the node that gives them as `Objects`."""
        return Host(Objects.of, self)


class ObjectLists(Host):
    """A column of lists that is computed as `Objects`, by the node `objects`.

    Its own value, the Arrow array, is made only if something other than `as_objects` is asked for. So objects pass
    from step to step with what is known about them, and those that are removed on the way are never copied.
    """

    def __init__(self, objects: Host) -> None:
        super().__init__(Objects.to_arrow, objects)
        self.as_objects = objects


@dataclass(frozen=True)
class Group:
    """Captures that have one plan, and in which each tensor column has one shape or is null throughout.

    Only where all tensors are put on canvases, as a mosaic's are, may their shapes differ.
    """

    captures: Captures
    seed: int
    epoch: int
    histories: Histories
    whole: Source
    """The source before any choice of rows or of a split, for a step that looks up other rows by their keys."""
    on_threads: Callable[[Callable[[Any], Any], Iterable[Any]], list[Any]]
    """`map` on the job's threads, for work on each capture that needs no device."""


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
        column = group.captures.records.column(self.name)
        return column.chunk(0) if column.num_chunks == 1 else column.combine_chunks()  # which would copy even one


class SourceSizes(Host):
    """(N, 2): the lengths of two axes of a `SourceColumn`'s tensors, such as width and height. None for nulls."""

    def __init__(self, column: Host, axes: tuple[int, int]) -> None:
        super().__init__(_lengths, column, axes=list(axes))


def _lengths(tensors: TensorColumn, axes: list[int]) -> Array | None:
    if tensors.shape is None:
        return None
    if len(tensors.shapes()) > 1:
        return np.array([tensor.shape for tensor in tensors if tensor], np.float64)[:, axes]
    return np.full((len(tensors), 2), [tensors.shape[axis] for axis in axes], np.float64)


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
