"""How the columns that lie over the frame follow a warp."""

import dataclasses
from collections.abc import Callable

import numpy as np

from gtpipe.errors import PipelineError
from gtpipe.perception.codecs.colors import OPAQUE
from gtpipe.perception.labels.axes import Axes
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.image_values import BYTE_SCALE, NORMALIZED, full_scale, is_colorized
from gtpipe.perception.model.kinds import IGNORED
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import Entry, Flow, Host, Symbol, fed, maximum
from gtpipe.pipelines.transforms.geometry.resampler import Resampler
from gtpipe.pipelines.transforms.geometry.warp import Warp, in_axes, possible, product
from gtpipe.pipelines.transforms.geometry.warp_chain import WarpChain
from gtpipe.sentis.enums import DataType


def pixel_rule(sample: Callable[[Resampler], Symbol]) -> Callable[[Flow, WarpChain, Warp], WarpChain]:
    """Make the rule for a kind of tensor. `sample` gives its values after the warps, which the rule then pads."""

    def rule(flow: Flow, chain: WarpChain, warp: Warp) -> WarpChain:
        resampler = Resampler(flow, chain, warp)
        return chain.extended(warp, padded_entry(chain.column, padded(resampler, sample(resampler)), warp))

    return rule


def padded(resampler: Resampler, values: Symbol) -> Symbol:
    """A column's sampled values, with its padding where the warps reach outside the frame."""
    return resampler.padded(values, lambda padding: fill_of(resampler.flow, resampler.column, padding))


def padded_entry(column: Column, value: Symbol, warp: Warp) -> Entry:
    """A column's entry after a warp."""
    fill = ignored_id(column, warp.mask_fill)
    column = column if warp.is_idle else holding_ignored(column, fill)
    return Entry.of_tensor(column, value, warp.new, column.element_type)


def holding_ignored(column: Column, fill: int) -> Column:
    """A mask's declaration with room for its `ignored_id`. A semantic mask lists that id."""
    if not fill:
        return column
    assert column.element_type
    if column.element_type.dtype.kind != "f" and not np.can_cast(np.min_scalar_type(fill), column.element_type.dtype):
        column = dataclasses.replace(column, element_type=ElementType.INT)
    ignored = sorted({fill, *column.details.get(kinds.IGNORED_IDS, ())})
    return (
        column
        if fill == IGNORED
        else dataclasses.replace(column, details={**column.details, kinds.IGNORED_IDS: ignored})
    )


def ignored_id(column: Column, mask_fill: int) -> int:
    """The id that the setting `mask_fill` puts in a column.

    Any number above 0 may be an object's id, and any below -1 its colour, so an instance mask gets -1.
    """
    if not (mask_fill and column.kind in kinds.IDS):
        return 0
    if column.kind == kinds.SEMANTIC and mask_fill in column.labels:
        name = column.labels[mask_fill]
        raise PipelineError(f"'mask_fill' is {mask_fill}, the id of its class '{name}'. Choose another, such as -1.")
    return mask_fill if column.kind == kinds.SEMANTIC else IGNORED


def has_colors(column: Column) -> bool:
    """Whether it has three channels."""
    return kinds.CHANNEL in column.dims and column.shape[column.dims.index(kinds.CHANNEL)] == 3


def fill_of(flow: Flow, column: Column, warp: Warp) -> Array | float:
    """The value of padding: 0, which is "no data", but for a chosen colour or id. A provisional alpha stays opaque."""
    if column.kind in kinds.IDS:
        return ignored_id(column, warp.mask_fill)
    is_photo = column.kind in (kinds.RGB, kinds.IMAGE) and has_colors(column) and not is_colorized(column)
    if not (warp.fill and is_photo):
        return OPAQUE if column.name in flow.state.provisional and column.kind == kinds.ALPHA else 0
    fill = np.array(warp.fill)
    if column.encoding == NORMALIZED:
        fill = (fill / BYTE_SCALE - column.details["mean"]) / column.details["std"]
    elif white := full_scale(column):
        fill = fill * white / BYTE_SCALE
    elif fill.any():
        raise PipelineError("Nothing says which of its values is white, so 'fill' has no meaning. Leave 'fill' out.")
    return fill.reshape([-1 if dim == kinds.CHANNEL else 1 for dim in column.dims])


def vectors(resampler: Resampler) -> Symbol:
    """Take the nearest vector, and rotate or mirror it with the camera."""
    rotating = [warp for warp in resampler.warps if warp.traits.moves_3d]
    if not rotating:
        return resampler.nearest()
    rotating[-1].require_pinhole()
    axes = Axes.of(resampler.column)
    matrices = Host(lambda *each: in_axes(possible(product(*each)), axes), *(warp.rotations for warp in rotating))
    return rotated(resampler.column, resampler.nearest(DataType.FLOAT), matrices)


def rotated(column: Column, x: Symbol, matrices: Host) -> Symbol:
    """Multiply a column's vectors by each capture's matrix. Those that say "no surface" stay."""
    axis = column.dims.index(kinds.CHANNEL)
    total = _multiplied(matrices, x, axis, 3, zero=0.5 if column.encoding else 0.0)
    # Multiplying by the identity would round encoded values.
    is_unturned = fed(Host(lambda each: (each == np.eye(3)).all(axis=(1, 2)), matrices), (), DataType.INT)
    return x.where((maximum(*map(abs, components(x, axis, 3))) == 0) | is_unturned, total)


def motion(resampler: Resampler) -> Symbol:
    """Take the nearest flow vector, and move its end as its start: it points into a frame with the same warps."""
    x = resampler.nearest(DataType.FLOAT)
    matrices = Host(lambda back: None if back is None else np.linalg.inv(back[..., :2]), resampler.to_source)
    return _multiplied(matrices, x, resampler.column.dims.index(kinds.CHANNEL), 2)


def components(x: Symbol, axis: int, length: int) -> list[Symbol]:
    """The parts of the vectors along an axis, which each keeps with a length of 1."""
    return [x.apply("slice", [at], [at + 1], [axis]) for at in range(length)]


def _multiplied(matrices: Host, x: Symbol, axis: int, length: int, zero: float = 0.0) -> Symbol:
    """Multiply the vectors along an axis by each capture's matrix. `zero` is the value that stands for 0."""
    total = x.like(zero)
    for at, component in enumerate(components(x, axis, length)):
        columns = Host(lambda each, at: None if each is None else each[:, :, at], matrices, at=at)
        weights = fed(columns, [length]).apply("unsqueeze", [each for each in range(3) if each != axis])
        total += component.apply("sub", zero) * weights
    return total


def maps(resampler: Resampler) -> Symbol:
    """Take the nearest pixel of a step's own map, unless its values would have to rotate."""
    column, traits = resampler.column, resampler.warps[-1].traits
    if column.axes and traits.moves_3d:
        raise PipelineError("It holds parts of vectors, which would have to rotate. Make it after this step.")
    if column.units == kinds.FLOW.units and (traits.moves_3d or not traits.whole_pixels):
        raise PipelineError("It is made of flow, whose values would have to change too. Make it after this step.")
    return resampler.nearest()
