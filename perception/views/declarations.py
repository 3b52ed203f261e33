"""Applying what users declare about their own columns: kinds, and links to cameras and masks."""

import dataclasses
import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gtpipe.errors import ArgumentError, ArgumentTypeError, DataError, suggest
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, Source, SourceView
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import CHANNEL, HEIGHT, WIDTH, Kind
from gtpipe.perception.model.links import UNKNOWN, can_have_camera, can_have_mask, with_inferred_links
from gtpipe.perception.model.schema import Column, Schema, match_name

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
    """Read a declaration such as "rgb:chw" into the kind and the order of the axes, which may be empty."""
    if isinstance(declared, Column):
        return declared.kind, "".join(dim[0] for dim in declared.dims)
    kind, _, order = (part.strip().casefold() for part in str(declared).partition(":"))
    if kind not in _DECLARABLE:
        raise ArgumentError(f"Column '{name}': there is no kind {declared!r:.80}. {suggest(kind, _DECLARABLE)}")
    if order and order not in _ORDERS:
        raise ArgumentError(f"Column '{name}': the order of the axes is one of {', '.join(_ORDERS)}, not '{order}'.")
    return _DECLARABLE[kind], order


def checked_kinds(declared: Kinds | None) -> Kinds:
    """Check the `kinds` argument before any file is read."""
    if not isinstance(declared, Mapping | None):
        raise ArgumentTypeError(f"'kinds' must be a dict such as {{'photo': 'rgb'}}, not {declared!r:.80}.")
    for name, each in (declared or {}).items():
        parse_kind(name, each)
    return declared or {}


def as_kind(column: Column, declared: str | Column) -> Column:
    """Give a column the declared kind. Raises ArgumentError if its tensors cannot be of that kind."""
    kind, order = parse_kind(column.name, declared)
    if isinstance(declared, Column) and column.is_tensor == declared.is_tensor and column.rank == declared.rank:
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
    order = order or "hwc"[: column.rank]
    has_rank = column.rank in ranks and len(order) == column.rank
    if not has_rank or (kind.channels and column.shape[order.index("c")] != kind.channels):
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
    """Add the links that follow from the columns' names, and each instance mask's list of objects."""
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
    """Add the links that the user gives. Raises ArgumentError for one that cannot be."""
    columns = dict(schema)
    for option, link, given, kind, can_have in (
        ("cameras", "camera", cameras, kinds.CAMERA, can_have_camera),
        ("masks", "mask", masks, kinds.INSTANCE, can_have_mask),
    ):
        given = {} if given is None else given
        if not isinstance(given, Mapping) or not all(isinstance(each, str) for each in (*given, *given.values())):
            raise ArgumentTypeError(f"'{option}' must be a dict such as {{'boxes_b': '{kind}_b'}}, not {given!r:.80}.")
        for name, target in ((schema.find(name).name, schema.find(target).name) for name, target in given.items()):
            if schema[target].kind != kind:
                raise ArgumentError(
                    f"'{option}' links '{name}' to '{target}', which is of kind {schema[target].kind}. "
                    f"Name a column of kind {kind}, or declare `kinds={{{target!r}: '{kind}'}}`."
                )
            if not can_have(schema[name]):
                raise ArgumentError(
                    f"'{option}' has '{name}', but a column of kind {schema[name].kind} has no {link}. "
                    "Declare what it is with 'kinds'."
                )
            changes: dict[str, Any] = {link: target}
            columns[name] = dataclasses.replace(columns[name], **changes)
    # A mask's list of objects follows from the links.
    lists = (schema.find(name) for name in masks or ())
    relinked = {each.name: columns[each.name].mask for each in lists if each.kind == kinds.INSTANCES}
    for mask in schema.of_kind(kinds.INSTANCE):
        if mask.objects in relinked or mask.name in relinked.values():
            columns[mask.name] = dataclasses.replace(columns[mask.name], objects=None)
    return linked(Schema(columns.values()))


def with_kinds(source: Source, declared: Kinds | None) -> Source:
    """Give columns of a source the kinds that the user declares.

    A column of another dataset that the source lacks is passed over, so that a whole schema can be given.
    """
    wanted = {
        source.schema.find(name).name: each
        for name, each in checked_kinds(declared).items()
        if isinstance(each, str) or match_name(name, source.schema)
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
        for name, values in captures.tensors.items():
            column = self.schema[name]
            if column.element_type and column.element_type != self._inner.schema[name].element_type:
                tensors[name] = values.map(functools.partial(_cast_exactly, column, column.element_type.dtype))
        return Captures(captures.records, tensors)


def _cast_exactly(column: Column, dtype: np.dtype[Any], values: Array) -> Array:
    """Convert a tensor to the type of its column's kind. Raises DataError if a value would change."""
    with np.errstate(invalid="ignore", over="ignore"):
        cast = values.astype(dtype)
        back = cast.astype(values.dtype)
    if not (np.array_equal(cast, values, equal_nan=True) and np.array_equal(back, values, equal_nan=True)):
        raise DataError(
            f"Column '{column.name}' is of kind {column.kind}, which holds {dtype}, and its "
            f"{values.dtype} values would change. Convert them first, or declare it as an image or a map."
        )
    return cast
