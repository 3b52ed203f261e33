"""How the columns that lie over the frame follow a warp."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from gtpipe.errors import PipelineError
from gtpipe.perception.codecs.colors import OPAQUE
from gtpipe.perception.labels.axes import Axes
from gtpipe.perception.model import kinds
from gtpipe.perception.model.image_values import BYTE_SCALE, NORMALIZED, full_scale, is_colorized
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import Entry, Flow, Host
from gtpipe.pipelines.trace.host import Fed, SourceColumn, SourceRows
from gtpipe.pipelines.transforms.geometry.resampler import Resampler
from gtpipe.pipelines.transforms.geometry.warp import Warp, in_axes, possible
from gtpipe.pipelines.transforms.geometry.warp_chain import WarpChain
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.tracing import Symbol

Sampling = Callable[[Flow, Entry, Resampler, Sequence[Warp]], Symbol]
"""Gives a column's values after the warps, from its entry before them and their resampler."""


def pixel_rule(sampling: Sampling) -> Callable[[Flow, WarpChain, Warp], WarpChain]:
    """Make the rule for a kind of tensor. It pads the result, and decodes only the rows that a crop needs."""

    def rule(flow: Flow, chain: WarpChain, warp: Warp) -> WarpChain:
        source, warps = chain.source, (*chain.warps, warp)
        column = source.column
        assert source.size
        resampler = Resampler(flow, warps, source.size, column.dims)
        is_cropped = warp.traits.crops or chain.crops
        if is_cropped and column.dims[0] == kinds.HEIGHT and isinstance(source.value, SourceColumn):
            source = dataclasses.replace(source, value=SourceRows(source.value.name, resampler.rows_needed()))
        value = sampling(flow, source, resampler, warps)
        value = resampler.padded(value, lambda padding: _fill(flow, column, padding, value.data_type))
        return chain.extended(warp, Entry.of_tensor(column, value, warp.new, column.element_type))

    return rule


def has_colors(column: Column) -> bool:
    """Whether it has three channels."""
    return kinds.CHANNEL in column.dims and column.shape[column.dims.index(kinds.CHANNEL)] == 3


def _fill(flow: Flow, column: Column, warp: Warp, data_type: DataType) -> Symbol:
    """The value of padding: 0, which is "no data", but for a chosen colour. A provisional alpha stays opaque."""
    is_photo = column.kind in (kinds.RGB, kinds.IMAGE) and has_colors(column) and not is_colorized(column)
    if not (warp.fill and is_photo):
        return flow.constant(
            OPAQUE if column.name in flow.state.provisional and column.kind == kinds.ALPHA else 0, data_type
        )
    fill = np.array(warp.fill)
    if column.encoding == NORMALIZED:
        fill = (fill / BYTE_SCALE - column.details["mean"]) / column.details["std"]
    elif white := full_scale(column):
        fill = fill * white / BYTE_SCALE
    elif fill.any():
        raise PipelineError("Nothing says which of its values is white, so 'fill' has no meaning. Leave 'fill' out.")
    return flow.constant(fill.reshape([-1 if dim == kinds.CHANNEL else 1 for dim in column.dims]), data_type)


def bilinear(flow: Flow, source: Entry, resampler: Resampler, warps: Sequence[Warp]) -> Symbol:
    """Interpolate between pixels, as suits an image. Integers are rounded."""
    if all(warp.traits.whole_pixels for warp in warps):
        return nearest(flow, source, resampler, warps)
    values = resampler.bilinear(flow.symbol(source, DataType.FLOAT))
    assert source.column.element_type
    return values if source.column.element_type.dtype.kind == "f" else flow.ops.floor(flow.ops.add(values, 0.5))


def nearest(flow: Flow, source: Entry, resampler: Resampler, warps: Sequence[Warp]) -> Symbol:
    """Take the pixel under each centre, so that no id or depth is mixed across an edge."""
    return resampler.nearest(flow.symbol(source))


def vectors(flow: Flow, source: Entry, resampler: Resampler, warps: Sequence[Warp]) -> Symbol:
    """Take the nearest vector, and rotate or mirror it with the camera."""
    ops, column = flow.ops, source.column
    rotating = [warp for warp in warps if warp.traits.moves_3d]
    if not rotating:
        return nearest(flow, source, resampler, warps)
    rotating[-1].require_pinhole()
    x, axis = resampler.nearest(flow.symbol(source, DataType.FLOAT)), column.dims.index(kinds.CHANNEL)
    rotations = Host(
        lambda *each: possible(functools.reduce(lambda a, b: b @ a, each)), *(w.rotations for w in rotating)
    )
    matrices = Host(lambda rotations: in_axes(rotations, Axes.of(column)), rotations)
    components = [ops.slice(x, [at], [at + 1], [axis]) for at in range(3)]
    zero = 0.5 if column.encoding else 0.0
    total = flow.constant(zero)
    for at, component in enumerate(components):
        weights = Fed(Host(lambda each, at=at: each[:, :, at], matrices), DataType.FLOAT, [3])
        spread = ops.unsqueeze(weights, [other for other in range(x.rank) if other != axis])
        total = ops.add(total, ops.mul(ops.sub(component, zero), spread))
    is_empty = ops.equal(ops.max([ops.abs(component) for component in components]), flow.constant(0))
    rotated: Symbol = ops.where(is_empty, x, total)
    return rotated


def maps(flow: Flow, source: Entry, resampler: Resampler, warps: Sequence[Warp]) -> Symbol:
    """Take the nearest pixel of a step's own map, unless its values would have to rotate."""
    if source.column.axes and warps[-1].traits.moves_3d:
        raise PipelineError("It holds parts of vectors, which would have to rotate. Make it after this step.")
    return nearest(flow, source, resampler, warps)
