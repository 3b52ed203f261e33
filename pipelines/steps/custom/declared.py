"""The columns that a NumPy step declares: what the plan takes on trust, before the function has ever run."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Annotated, Any, NamedTuple

import numpy as np

from gtpipe._arguments import coerce
from gtpipe.errors import PipelineError, suggest
from gtpipe.perception.model import image_values, kinds
from gtpipe.perception.model.element_type import ElementType
from gtpipe.perception.model.schema import Column, match_name
from gtpipe.pipelines.steps.custom.tensor_step import checked_white
from gtpipe.pipelines.steps.declaration import MAX_SIDE, TableOf, known_settings
from gtpipe.pipelines.trace import PLANE
from gtpipe.pipelines.transforms.lineage import derived
from gtpipe.sentis.shape import MAX_RANK

Shape = tuple[int | None, ...]
DECLARING = "kind", "dtype", "shape", "labels", "full_scale"
"""The settings that describe an output."""
_UNWRITABLE = *kinds.KEYS, kinds.FILES
_VARYING = -1


class Declaration(NamedTuple):
    """What the user says of one output. None leaves it to the column that it replaces, or to its kind."""

    name: str
    kind: kinds.Kind | None
    element_type: ElementType | None
    shape: Shape | None
    labels: Mapping[int, str] | None
    full_scale: float | None


def declarations(table: Mapping[str, Any], first_input: str | None) -> list[Declaration]:
    """Read a step's `output`: names, or tables with a `name` and the settings that describe it."""
    given = table.get("output", first_input)
    outputs = list(given) if isinstance(given, list | tuple) else [given]
    if not outputs or not all(isinstance(each, str | Mapping) for each in outputs):
        raise PipelineError("'output' must name the columns that the function returns.")
    shared = {key: table[key] for key in DECLARING if key in table}
    if shared and (len(outputs) > 1 or not isinstance(outputs[0], str)):
        raise PipelineError(
            f"'{next(iter(shared))}' describes a step's only output. With several, describe each in 'output', "
            "as in output = ['rgb', { name = 'score', kind = 'number' }]."
        )
    return [_declaration({"name": each, **shared} if isinstance(each, str) else each) for each in outputs]


def _declaration(table: Mapping[str, Any]) -> Declaration:
    table = known_settings(table, ["name", *DECLARING])
    return Declaration(
        coerce("name", table.get("name"), str),
        _kind(coerce("kind", table.get("kind"), str | None)),
        _element_type(table.get("dtype")),
        _shape(table.get("shape")),
        _labels(table.get("labels")),
        checked_white(table.get("full_scale")),
    )


def _kind(typed: str | None) -> kinds.Kind | None:
    known = [name for name, kind in kinds.KINDS.items() if kind not in _UNWRITABLE]
    if typed is not None and (found := match_name(typed, known)) is None:
        raise PipelineError(f"A step can write no kind '{typed}'. {suggest(typed, known)}")
    return None if typed is None else kinds.KINDS[found or typed]


def _element_type(typed: Any) -> ElementType | None:
    if typed is None or isinstance(typed, ElementType):
        return typed
    # NumPy's "float" and "int" have 64 bits. As names they mean what they do in a 'cast' step.
    names = {name: each for each in ElementType for name in (each.name.lower(), each.dtype.name)}
    try:
        return names[typed.strip().casefold() if isinstance(typed, str) else np.dtype(typed).name]
    except (KeyError, TypeError):
        choices = ", ".join(each.dtype.name for each in ElementType)
        raise PipelineError(f"'dtype' must be one of {choices}, not {typed!r:.80}.") from None


def _shape(typed: Any) -> Shape | None:
    if isinstance(typed, list | tuple):
        typed = [_VARYING if length is None else length for length in typed]
    if (given := coerce("shape", typed, int | Sequence[int] | None)) is None:
        return None
    lengths = given if isinstance(given, tuple) else (given,)
    if len(lengths) > MAX_RANK or min(lengths, default=0) < _VARYING:
        raise PipelineError(f"'shape' must be up to {MAX_RANK} lengths, with -1 for one that varies, not {typed}.")
    return tuple(None if length == _VARYING else length for length in lengths)


def _labels(typed: Any) -> dict[int, str] | None:
    given = coerce("labels", typed, Sequence[str] | Annotated[Mapping[str, int], TableOf(int)] | None)
    if given is None:
        return None
    ids = given if isinstance(given, Mapping) else {name: id_ for id_, name in enumerate(given, start=1)}
    if len(set(ids.values())) < len(given) or not all(0 <= id_ < 2**31 for id_ in ids.values()):
        raise PipelineError("'labels' must give each class one id of its own, of 0 or more.")
    return {id_: name for name, id_ in ids.items()}


def declared_column(
    said: Declaration, old: Column | None, inputs: Sequence[Column], frame: tuple[int | None, int | None]
) -> Column:
    """The column that an output is. `frame` is its height and width, if it lies over the frame and gives none."""
    kind = said.kind or (old.kind if old else _kind_in(said.name))
    if kind in _UNWRITABLE:
        raise PipelineError(f"A step cannot write to '{said.name}'. Choose another name.")
    # An input of the same kind lends its units, axes and classes.
    lenders = [old, *inputs] if kind.is_label else [old]
    like = next((each for each in lenders if each and each.kind == kind), None)
    column = dataclasses.replace(like, name=said.name, tight=False) if like else Column.of_kind(said.name, kind)
    if like is not old or not like:
        column = dataclasses.replace(column, objects=None)
        source = next((each for each in inputs if each.dims), like)
        column = derived(column, source) if source else column
    column = _with_labels(column, said, inputs)
    if kind.arrow_type is None:
        return _as_tensor(column, said, like, frame)
    if (said.element_type, said.shape, said.full_scale) != (None, None, None):
        raise PipelineError(f"'{said.name}' is of kind {kind}, which has no 'dtype', 'shape' or 'full_scale'.")
    return column


def _kind_in(name: str) -> kinds.Kind:
    if name not in kinds.KINDS:
        raise PipelineError(
            f"'{name}' is a new column, so give its 'kind': image or map if it lies over the frame, tensor with a "
            "'shape', number, text, or a kind of label such as depth or boxes2d."
        )
    return kinds.KINDS[name]


def has_classes(column: Column) -> bool:
    """Whether its records have a class each."""
    item = getattr(column.kind.arrow_type, "value_type", None)
    return item is not None and "label_id" in item.names


def _with_labels(column: Column, said: Declaration, inputs: Sequence[Column]) -> Column:
    if said.labels is not None:
        details = {key: value for key, value in column.details.items() if key != "palette"}
        return dataclasses.replace(column, labels=said.labels, details=details)
    if column.labels or not has_classes(column):
        return column
    if lender := next((each for each in inputs if each.labels), None):
        return dataclasses.replace(column, labels=lender.labels, label_table=lender.label_table)
    return column


def _as_tensor(column: Column, said: Declaration, like: Column | None, frame: tuple[int | None, int | None]) -> Column:
    kind, name = column.kind, column.name
    usual = ElementType.BYTE if kind == kinds.IMAGE else ElementType.FLOAT
    element_type = said.element_type or column.element_type or usual
    if kind == kinds.TENSOR:
        if said.shape is None and like is None:
            raise PipelineError(f"'{name}' is a plain tensor, so give its 'shape', with -1 for a length that varies.")
        shape = column.shape if said.shape is None else said.shape
        dims = column.dims if len(shape) == len(column.dims) else ()
    else:
        shape, dims = _over_frame(column, said.shape, frame)
        channels = dict(zip(dims, shape, strict=True)).get(kinds.CHANNEL)
        has_type = kind not in kinds.IDS or element_type.dtype.kind in "iu"
        if kind.element_type and not (channels == kind.channels and has_type):
            raise PipelineError(f"'{name}' cannot be of kind {kind} as {element_type.dtype} of shape {list(shape)}.")
    white = said.full_scale or (image_values.full_scale(column) if element_type is column.element_type else None)
    column = dataclasses.replace(column, element_type=element_type, shape=shape, dims=dims)
    return image_values.with_full_scale(column, white) if kind in kinds.IMAGES else column


def _over_frame(
    column: Column, shape: Shape | None, frame: tuple[int | None, int | None]
) -> tuple[Shape, tuple[str, ...]]:
    """The shape and the dims of a tensor that lies over the frame."""
    dims, sides = column.dims, dict(zip(PLANE, frame, strict=True))
    if shape is None:
        if not dims:
            return ((*frame, 3), (*PLANE, kinds.CHANNEL)) if column.kind == kinds.IMAGE else (frame, PLANE)
        return tuple(sides.get(dim, length) for dim, length in zip(dims, column.shape, strict=True)), dims
    dims = dims if len(dims) == len(shape) else (*PLANE, kinds.CHANNEL)[: len(shape)]
    lengths = dict(zip(dims, shape, strict=False))
    is_half_given = len({lengths.get(dim) is None for dim in PLANE}) > 1
    is_in_range = all(1 <= (length or 1) <= MAX_SIDE and length != 0 for length in shape)
    if not 2 <= len(shape) <= 3 or is_half_given or not is_in_range or lengths.get(kinds.CHANNEL, 1) is None:
        raise PipelineError(
            f"The 'shape' of '{column.name}' must be [height, width] or [height, width, channels], each from 1 to "
            f"{MAX_SIDE:,}. For the size of the frame, give -1 for both sides."
        )
    return tuple(lengths[dim] or sides[dim] for dim in dims), dims
