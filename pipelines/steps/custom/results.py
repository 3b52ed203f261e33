"""Declaring the column that the result of an op or of a user's function becomes: where it lies, and its kind."""

import dataclasses
import math
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.model import image_values, kinds
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.image_values import BYTE_SCALE, COLORIZED, NORMALIZED, full_scale
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.steps.custom.meaning import clip_bounds, full_scale_of, is_test, keeps_meaning
from gtpipe.pipelines.steps.custom.placement import Places, along_frame, dims_at, places_of
from gtpipe.pipelines.trace import Entry, Flow, Host, Size
from gtpipe.pipelines.transforms.lineage import derived
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.tracing import Symbol, ancestors

Inputs = Mapping[Symbol, Entry]

_VECTORS = kinds.NORMAL, kinds.POSITION, kinds.FLOW, kinds.SCENE_FLOW
# Metres. No scene reaches a clip this far away.
_BEYOND_ANY_SCENE = 1e6


class Claims(NamedTuple):
    """What the user says of a result."""

    kind: kinds.Kind | None
    is_aligned: bool
    full_scale: float | None


class Outcome(NamedTuple):
    """A result as a column, and what writing it means for the other columns."""

    entry: Entry
    changed: Column | None = None
    """The column that it replaces with other content."""
    moved: Column | None = None
    """The input whose pixels may lie elsewhere in it."""
    is_new_frame: bool = False
    """Whether it then stands for the frame, so that all else that lay over the old one is wrong."""


class Result:
    """A tensor that an op or a function has computed from some columns."""

    def __init__(self, flow: Flow, symbol: Symbol, inputs: Inputs, claims: Claims) -> None:
        behind = set(ancestors([symbol], stop_at=inputs))
        self._flow, self._symbol, self._claims = flow, symbol, claims
        self._inputs = {each: entry for each, entry in inputs.items() if each in behind}

    def outcome(self, name: str, dims: tuple[str, ...] = (), element_type: ElementType | None = None) -> Outcome:
        """Work out its column. `dims` and `element_type` are what the op itself knows of it."""
        flow, result, inputs, claims = self._flow, self._symbol, self._inputs, self._claims
        old = flow.entries.get(name)
        changed = old.column if old else None
        own = next((symbol for symbol, entry in inputs.items() if entry.column.name == name), None)
        if old and own is not None and (bounds := clip_bounds(result, own)):
            says_nothing_new = claims.kind in (None, old.column.kind) and not claims.full_scale
            if _covers(bounds, _range_of(old.column)) and says_nothing_new:
                return Outcome(old)
            if _covers(bounds, _plausible_range(old.column)):
                changed = None
            if old.column.element_type is ElementType.BYTE and _keeps_bytes(*bounds):
                element_type = ElementType.BYTE

        placed = {symbol: _places(flow, entry) for symbol, entry in inputs.items()}
        over_frame = [inputs[symbol] for symbol, places in placed.items() if places is None or any(places)]
        # The input that the result is most like: one over the frame, then the one that it replaces, then by rank.
        like = min(
            over_frame,
            key=lambda each: (not each.size, each is not old, len(each.column.dims) != result.rank),
            default=None,
        )
        places = places_of(result, placed)
        is_moved = places is None and not claims.is_aligned
        main_input = like or next(iter(inputs.values()), None)
        dims = dims_at(places) or dims
        if not dims and ((claims.is_aligned and result.rank in (2, 3)) or claims.kind not in (None, kinds.TENSOR)):
            dims = _guessed_dims(result, main_input)

        # A column that is replaced by what was made from it over several steps counts as the source too.
        source = old if old and _is_behind(flow, old, result) else main_input
        sized = like if like and like.size else None
        if not sized and claims.is_aligned and old and old.size:
            sized = old
        lies_over = bool(dims and sized) and (claims.is_aligned or bool(dims_at(places)))
        column = self._declared(Column(name, kinds.TENSOR, dims=dims), source, lies_over)
        if source:
            column = derived(column, source.column)
        size = None if column.kind == kinds.TENSOR else _own_size(result, dims)
        if size and sized and lies_over:
            result = result if dims_at(places) else _of_same_size(flow, result, size, sized)
            size = sized.size
        entry = Entry.of_tensor(column, result, size, element_type)
        is_of_image = dims and source and source.column.kind in kinds.IMAGES
        if column.kind in kinds.IMAGES or (column.kind == kinds.TENSOR and is_of_image):
            entry = dataclasses.replace(entry, column=self._as_image(entry.column))
        if not (like and is_moved and result.rank >= 2):
            return Outcome(entry, changed)
        replaces_placed = bool(old and old.column.dims and not _is_displaced(flow, old))
        return Outcome(entry, changed, like.column, size is not None or replaces_placed)

    def _declared(self, plain: Column, source: Entry | None, lies_over: bool) -> Column:
        """It as the kind that the user names; else as its source, if that still holds; else as a lesser kind."""
        result, kind = self._symbol, self._claims.kind
        if kind == kinds.TENSOR or not (kind or (lies_over and source)):
            if not source or source.column.kind != kinds.TENSOR:
                return plain
            if source.column.name == plain.name and result.rank == source.column.rank and self._is_like(source):
                return dataclasses.replace(source.column, dims=plain.dims)
            # It still shows those objects, and so is wrong once they change.
            return dataclasses.replace(plain, objects=source.column.objects)
        if kind:
            same = (each.column for each in (source, *self._inputs.values()) if each and each.column.kind == kind)
            column = next(same, Column.of_kind(plain.name, kind))
            if not _can_be(kind, result, plain.dims):
                raise PipelineError(f"Its result, {result!r}, cannot be of kind {kind}.")
            if column.encoding == NORMALIZED and not (source and self._is_like(source)):
                column = Column(plain.name, kind)
            return dataclasses.replace(column, name=plain.name, dims=plain.dims)
        assert source
        old = source.column
        # A second column of most kinds would leave later steps in doubt. Vectors need their kind to follow a flip.
        may_inherit = source.size is not None and (old.name == plain.name or old.kind in (*_VECTORS, kinds.IMAGE))
        if may_inherit and _can_be(old.kind, result, plain.dims) and self._is_like(source):
            return dataclasses.replace(old, name=plain.name, dims=plain.dims)
        is_float = result.data_type is DataType.FLOAT
        if old.kind in kinds.IMAGES and (is_float or (not is_test(result) and self._white() == BYTE_SCALE)):
            return dataclasses.replace(plain, kind=kinds.IMAGE)
        # With axes, it is made of parts of vectors, and no step may mirror or rotate it. In pixels, none may scale it.
        units = old.units if old.units == kinds.FLOW.units else None
        return dataclasses.replace(plain, kind=kinds.MAP, axes=old.axes, units=units)

    def _is_like(self, source: Entry) -> bool:
        """Whether what the source says of its values is true of the result's."""
        column = source.column
        if column.kind in kinds.IMAGES and column.encoding != NORMALIZED:
            return not is_test(self._symbol) and self._white() is not None
        is_code = column.kind in kinds.IDS or bool(column.labels) or column.encoding not in (None, NORMALIZED)
        return not self._claims.full_scale and keeps_meaning(self._symbol, self._flow.symbol(source), is_code=is_code)

    def _white(self) -> float | None:
        """Its value of white, if it is an image."""
        images = {each: full_scale(entry.column) for each, entry in self._inputs.items() if _is_image(entry.column)}
        return self._claims.full_scale or full_scale_of(self._symbol, images, self._inputs.keys() - images.keys())

    def _as_image(self, column: Column) -> Column:
        if any(image_values.is_colorized(entry.column) for entry in self._inputs.values()):
            column = dataclasses.replace(column, details={**column.details, COLORIZED: True})
        return column if column.encoding == NORMALIZED else image_values.with_full_scale(column, self._white())


def _is_image(column: Column) -> bool:
    return column.kind in kinds.IMAGES or (column.kind == kinds.TENSOR and full_scale(column) is not None)


def _places(flow: Flow, entry: Entry) -> Places:
    return None if _is_displaced(flow, entry) else along_frame(entry.column.dims or [""] * len(entry.column.shape))


def _is_displaced(flow: Flow, entry: Entry) -> bool:
    if entry.size or entry.column.rank < 2:
        return False
    return not flow.state.displaced.keys().isdisjoint(ancestors([flow.symbol(entry)]))


def _is_behind(flow: Flow, entry: Entry, result: Symbol) -> bool:
    return entry.column.is_tensor and not entry.fault and flow.symbol(entry) in ancestors([result])


def _guessed_dims(result: Symbol, source: Entry | None) -> tuple[str, ...]:
    if not 2 <= result.rank <= 3:
        raise PipelineError(
            f"Its result, {result!r}, cannot be of a kind that lies over the frame, which has 2 or 3 axes."
        )
    if source and len(source.column.dims) == result.rank:
        return source.column.dims
    return (kinds.HEIGHT, kinds.WIDTH, kinds.CHANNEL)[: result.rank]


def _can_be(kind: kinds.Kind, result: Symbol, dims: tuple[str, ...]) -> bool:
    channels = result.shape[dims.index(kinds.CHANNEL)] if kinds.CHANNEL in dims else None
    has_type = kind not in kinds.IDS or result.data_type is DataType.INT
    return kind.element_type is None or (channels == kind.channels and has_type)


def _range_of(column: Column) -> tuple[float, float]:
    if column.element_type is ElementType.BYTE or column.element_type is ElementType.CHAR:
        return np.iinfo(column.element_type.dtype).min, np.iinfo(column.element_type.dtype).max
    return -math.inf, math.inf


def _plausible_range(column: Column) -> tuple[float, float]:
    if column.kind in (kinds.DEPTH, kinds.RANGE):
        return 0, _BEYOND_ANY_SCENE
    return (-_BEYOND_ANY_SCENE, _BEYOND_ANY_SCENE) if column.kind in _VECTORS else _range_of(column)


def _covers(bounds: tuple[float, float], values: tuple[float, float]) -> bool:
    return bounds[0] <= values[0] and bounds[1] >= values[1]


def _keeps_bytes(low: float, high: float) -> bool:
    return low <= BYTE_SCALE and high >= 0 and max(low, 0) % 1 == 0 and min(high, BYTE_SCALE) % 1 == 0


def _own_size(result: Symbol, dims: tuple[str, ...]) -> Size:
    axes = dims.index(kinds.WIDTH), dims.index(kinds.HEIGHT)
    width, height = (result.shape[axis].value if result.shape[axis].is_value else None for axis in axes)

    def sizes(values: Array | None) -> Array | None:
        return None if values is None else np.full((len(values), 2), [values.shape[1 + at] for at in axes], float)

    return Size(width, height, Host(sizes, result))


def _of_same_size(flow: Flow, result: Symbol, own: Size, source: Entry) -> Symbol:
    """The result, which raises unless it is as large as the column that the user says it is aligned with."""
    assert source.size
    message = f"'aligned' is set, but the result's size is not that of '{source.column.name}'. Use a 'resize' step."
    lengths = (own.width, source.size.width), (own.height, source.size.height)
    if any(new and old and new != old for new, old in lengths):
        raise PipelineError(message)
    if all(map(all, lengths)):
        return result

    def check(new: Array | None, old: Array | None) -> None:
        if new is not None and old is not None and (new != old).any():
            raise DataError(message)

    return flow.checked(result, Host(check, own.values, source.size.values))
