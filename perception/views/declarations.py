"""Users say what their columns mean, so that steps know how to move them."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gtpipe.errors import ArgumentError, ArgumentTypeError, DataError, suggest
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, Cell, Source, SourceView, filled
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import CHANNEL, HEIGHT, WIDTH, Kind
from gtpipe.perception.model.links import UNKNOWN, can_have_camera, can_have_mask, with_inferred_links
from gtpipe.perception.model.schema import Column, Schema

Kinds = Mapping[str, str | Column]
"""For a column, a kind's name such as "depth" or "rgb:chw", or a column of another dataset."""
LabelTables = Mapping[str, Mapping[int, str]]
"""For a column, the name of each label id."""
JointNames = Mapping[str, Sequence[str]]
"""For a column of keypoints, the names of its joints in the order of their indices."""
Links = Mapping[str, str]
"""For a column, the name of its camera column or of its instance mask."""

_DIMS = {"h": HEIGHT, "w": WIDTH, "c": CHANNEL}
_ORDERS = "hw", "hwc", "chw"
_DECLARABLE = {name: kind for name, kind in kinds.KINDS.items() if kind not in (*kinds.KEYS, kinds.FILES)}


def parse_kind(name: str, declared: object) -> tuple[Kind, str]:
    """The kind, and the order of the axes if one is given."""
    if isinstance(declared, Column):
        return declared.kind, "".join(dim[0] for dim in declared.dims)
    kind, _, order = (part.strip().casefold() for part in str(declared).partition(":"))
    if kind not in _DECLARABLE:
        raise ArgumentError(f"Column '{name}': there is no kind {declared!r:.80}. {suggest(kind, _DECLARABLE)}")
    if order and order not in _ORDERS:
        raise ArgumentError(f"Column '{name}': the order of the axes is one of {', '.join(_ORDERS)}, not '{order}'.")
    return _DECLARABLE[kind], order


def checked_kinds(declared: Kinds | None) -> Kinds:
    if not isinstance(declared, Mapping | None):
        raise ArgumentTypeError(f"'kinds' must be a dict such as {{'photo': 'rgb'}}, not {declared!r:.80}.")
    for name, each in (declared or {}).items():
        parse_kind(name, each)
    return declared or {}


def as_kind(column: Column, declared: str | Column) -> Column:
    """Raises ArgumentError if the column's tensors cannot mean that."""
    kind, order = parse_kind(column.name, declared)
    if isinstance(declared, Column) and (column.is_tensor, len(column.shape)) == (
        declared.is_tensor,
        len(declared.shape),
    ):
        element_type = declared.element_type if kind.element_type else column.element_type
        return dataclasses.replace(declared, name=column.name, shape=column.shape, element_type=element_type)
    if kind == column.kind and not order:
        return column
    holds = f"{column.element_type} {column.shape}" if column.is_tensor else column.kind.name
    problem = f"Column '{column.name}' holds {holds}, which cannot be of kind {kind}"
    if kind.arrow_type or not column.is_tensor:
        raise ArgumentError(f"{problem}.")
    if kind == kinds.TENSOR:
        return Column(column.name, kind, column.element_type, column.shape)
    ranks = (2, 3) if kind.element_type is None else (3,) if kind.channels else (2,)
    order = order or "hwc"[: len(column.shape)]
    if not (len(order) == len(column.shape) in ranks) or (
        kind.channels and column.shape[order.index("c")] != kind.channels
    ):
        wanted = " or ".join("(H, W)" if rank == 2 else f"(H, W, {kind.channels or 'C'})" for rank in ranks)
        advice = f" For channels first, declare {kind}:chw." if 3 in ranks else ""
        raise ArgumentError(f"{problem}: that has the shape {wanted}.{advice}")
    plain = Column.of_kind(
        column.name, kind, labels=column.labels, label_table=column.label_table, camera=column.camera, mask=column.mask
    )
    dims = tuple(_DIMS[letter] for letter in order)
    return dataclasses.replace(
        plain, element_type=kind.element_type or column.element_type, shape=column.shape, dims=dims
    )


def linked(schema: Schema) -> Schema:
    """With the links that follow from the names, and with each instance mask's list of objects."""
    columns = with_inferred_links(schema.values())
    lists = [column for column in columns if column.kind == kinds.INSTANCES]

    def with_listing(mask: Column) -> Column:
        if mask.kind != kinds.INSTANCE or mask.objects in schema:
            return mask
        own = [each for each in lists if each.mask == mask.name] or [
            each for each in lists if each.mask is None and each.camera == mask.camera != UNKNOWN
        ]
        return dataclasses.replace(mask, objects=own[0].name if len(own) == 1 else None)

    return Schema(map(with_listing, columns))


def with_links(schema: Schema, cameras: Links | None, masks: Links | None) -> Schema:
    """With the links that the user gives. Raises ArgumentError for one that cannot be."""
    columns = dict(schema)
    for option, link, given, kind, can_have in (
        ("cameras", "camera", cameras, kinds.CAMERA, can_have_camera),
        ("masks", "mask", masks, kinds.INSTANCE, can_have_mask),
    ):
        given = {} if given is None else given
        if not isinstance(given, Mapping) or not all(isinstance(each, str) for each in (*given, *given.values())):
            raise ArgumentTypeError(f"'{option}' must be a dict such as {{'boxes_b': '{kind}_b'}}, not {given!r:.80}.")
        for name, target in given.items():
            if schema[target].kind != kind:
                raise ArgumentError(
                    f"'{option}' links '{name}' to '{target}', which is of kind {schema[target].kind}. "
                    f"Name a column of kind {kind}, or declare kinds={{{target!r}: '{kind}'}}."
                )
            if not can_have(schema[name]):
                raise ArgumentError(
                    f"'{option}' has '{name}', but a column of kind {schema[name].kind} has no {link}. "
                    "Declare what it is with 'kinds'."
                )
            changes: dict[str, Any] = {link: target}
            columns[name] = dataclasses.replace(columns[name], **changes)
    # A mask's list of objects follows from the links.
    relinked = {name: target for name, target in (masks or {}).items() if schema[name].kind == kinds.INSTANCES}
    for mask in schema.of_kind(kinds.INSTANCE):
        if mask.objects in relinked or mask.name in relinked.values():
            columns[mask.name] = dataclasses.replace(columns[mask.name], objects=None)
    return linked(Schema(columns.values()))


def with_kinds(source: Source, declared: Kinds | None) -> Source:
    """A column of another dataset that the source lacks is passed over, so that a whole schema can be given."""
    wanted = {
        name: each for name, each in checked_kinds(declared).items() if name in source.schema or isinstance(each, str)
    }
    return _WithKinds(source, wanted) if wanted else source


class _WithKinds(SourceView):
    def __init__(self, inner: Source, declared: Kinds) -> None:
        columns = {name: as_kind(inner.schema[name], each) for name, each in declared.items()}
        record = {"kinds": {name: [column.kind.name, *column.dims] for name, column in columns.items()}}
        super().__init__(inner, linked(Schema({**inner.schema, **columns}.values())), record)

    def read(self, rows: Sequence[int], columns: Sequence[str]) -> Captures:
        captures = self._inner.read(rows, columns)
        tensors = dict(captures.tensors)
        for name, cells in captures.tensors.items():
            if self.schema[name].element_type != self._inner.schema[name].element_type:
                tensors[name] = [cell and _CastCell(cell, self.schema[name]) for cell in cells]
        return Captures(captures.records, tensors)


class _CastCell(Cell):
    """A tensor in the element type of its kind, provided that no value changes."""

    def __init__(self, cell: Cell, column: Column) -> None:
        self.shape, self._cell, self._column = cell.shape, cell, column

    def read(self, out: Array | None = None) -> Array:
        assert self._column.element_type is not None
        values, dtype = self._cell.read(), self._column.element_type.dtype
        with np.errstate(invalid="ignore", over="ignore"):
            cast = values.astype(dtype)
            is_exact = np.array_equal(cast, values, equal_nan=True) and np.array_equal(
                cast.astype(values.dtype), values, equal_nan=True
            )
        if not is_exact:
            raise DataError(
                f"Column '{self._column.name}' is of kind {self._column.kind}, which holds {dtype}, and its "
                f"{values.dtype} values would change. Convert them first, or declare it as an image or a map."
            )
        return filled(out, cast)
