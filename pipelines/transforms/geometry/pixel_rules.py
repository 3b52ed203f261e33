"""How the columns that lie over the frame follow a warp."""

from collections.abc import Callable

import numpy as np

from gtpipe.errors import PipelineError
from gtpipe.perception.codecs.colors import OPAQUE
from gtpipe.perception.labels.axes import Axes
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.image_values import BYTE_SCALE, NORMALIZED, full_scale, is_colorized
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import Entry, Expression, Flow, Host
from gtpipe.pipelines.transforms.geometry.resampler import Resampler
from gtpipe.pipelines.transforms.geometry.warp import Warp, in_axes, possible, product
from gtpipe.pipelines.transforms.geometry.warp_chain import Rule, WarpChain
from gtpipe.sentis.enums import DataType


def pixel_rule(sample: Callable[[Resampler], Expression]) -> Rule:
    """Make the rule for a kind of tensor. `sample` gives its values after the warps, which the rule then pads."""

    def rule(flow: Flow, chain: WarpChain, warp: Warp) -> WarpChain:
        resampler = Resampler(flow, chain, warp)
        column = resampler.column
        value = resampler.padded(sample(resampler), lambda padding: _fill(flow, column, padding))
        return chain.extended(warp, Entry.of_tensor(column, value.symbol, warp.new, column.element_type))

    return rule


def has_colors(column: Column) -> bool:
    """Whether it has three channels."""
    return kinds.CHANNEL in column.dims and column.shape[column.dims.index(kinds.CHANNEL)] == 3


def _fill(flow: Flow, column: Column, warp: Warp) -> Array | float:
    """The value of padding: 0, which is "no data", but for a chosen colour. A provisional alpha stays opaque."""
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


def vectors(resampler: Resampler) -> Expression:
    """Take the nearest vector, and rotate or mirror it with the camera."""
    rotating = [warp for warp in resampler.warps if warp.traits.moves_3d]
    if not rotating:
        return resampler.nearest()
    rotating[-1].require_pinhole()
    column, x = resampler.column, resampler.nearest(DataType.FLOAT)
    axis, axes = column.dims.index(kinds.CHANNEL), Axes.of(column)
    matrices = Host(lambda *each: in_axes(possible(product(*each)), axes), *(warp.rotations for warp in rotating))
    components = [x.op("slice", [at], [at + 1], [axis]) for at in range(3)]
    zero = 0.5 if column.encoding else 0.0
    total = x.like(zero)
    for at, component in enumerate(components):
        weights = Expression.fed(x.flow, Host(np.take, matrices, indices=at, axis=2), [3])
        total += component.op("sub", zero) * weights.op("unsqueeze", [each for each in range(3) if each != axis])
    return x.where(Expression.max(*map(abs, components)).equals(0), total)


def maps(resampler: Resampler) -> Expression:
    """Take the nearest pixel of a step's own map, unless its values would have to rotate."""
    if resampler.column.axes and resampler.warps[-1].traits.moves_3d:
        raise PipelineError("It holds parts of vectors, which would have to rotate. Make it after this step.")
    return resampler.nearest()
