"""How each kind of column follows a warp. A kind that is not in `RULES` cannot be moved."""

import dataclasses
import functools
from collections.abc import Callable, Sequence

import numpy as np

from gtpipe.errors import PipelineError
from gtpipe.perception import kinds
from gtpipe.perception.formats.colors import OPAQUE
from gtpipe.perception.kinds import Kind
from gtpipe.perception.schema import Column
from gtpipe.perception.templates import mirror_partners
from gtpipe.pipelines.flow import NORMALIZED, Entry, Flow
from gtpipe.pipelines.geometry import labels
from gtpipe.pipelines.geometry.pixels import Resampler
from gtpipe.pipelines.geometry.survivors import measure_objects, settle_objects
from gtpipe.pipelines.geometry.warp import NO_PINHOLE, Warp, in_axes, possible
from gtpipe.pipelines.host import Host, SourceColumn, SourceRows
from gtpipe.pipelines.records import Lists
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.tracing import Symbol

Rule = Callable[[Flow, Entry, Warp], Entry]
Sampling = Callable[[Flow, Entry, Resampler, Sequence[Warp]], Symbol]


def _pixels(sampling: Sampling) -> Rule:
    def rule(flow: Flow, entry: Entry, warp: Warp) -> Entry:
        source, warps = entry.unwarped or entry, (*entry.warps, warp)
        assert source.size
        resampler = Resampler(flow, warps, source.size, source.column.dims)
        is_cut = any(each.traits.crops for each in warps) and source.column.dims[0] == kinds.HEIGHT
        sampled = source
        if is_cut and isinstance(source.value, SourceColumn):
            sampled = dataclasses.replace(source, value=SourceRows(source.value.name, resampler.rows_needed()))
        value = sampling(flow, sampled, resampler, warps)
        value = resampler.padded(value, lambda padding: _fill(flow, source.column, padding, value.data_type))
        moved = Entry.of_tensor(source.column, value, warp.new, source.column.element_type)
        return dataclasses.replace(moved, warps=warps, unwarped=source)

    return rule


def _fill(flow: Flow, column: Column, warp: Warp, data_type: DataType) -> Symbol:
    """Zero is "no data" in every kind. An alpha that says nothing must go on saying nothing."""
    has_colors = kinds.CHANNEL in column.dims and column.shape[column.dims.index(kinds.CHANNEL)] == 3
    is_normalized = column.encoding == NORMALIZED and has_colors
    if not (warp.fill and (column.kind == kinds.RGB or is_normalized)):
        return flow.constant(OPAQUE if column.name in flow.hidden and column.kind == kinds.ALPHA else 0, data_type)
    fill = np.array(warp.fill)
    if is_normalized:
        fill = (fill / 255 - column.details["mean"]) / column.details["std"]
    return flow.constant(fill.reshape([-1 if dim == kinds.CHANNEL else 1 for dim in column.dims]), data_type)


def _blended(flow: Flow, source: Entry, resampler: Resampler, warps: Sequence[Warp]) -> Symbol:
    if all(warp.traits.whole_pixels for warp in warps):
        return _nearest(flow, source, resampler, warps)
    blended = resampler.linear(flow.symbol(source, DataType.FLOAT))
    assert source.column.element_type
    return blended if source.column.element_type.dtype.kind == "f" else flow.ops.floor(flow.ops.add(blended, 0.5))


def _nearest(flow: Flow, source: Entry, resampler: Resampler, warps: Sequence[Warp]) -> Symbol:
    return resampler.nearest(flow.symbol(source))


def _vectors(flow: Flow, source: Entry, resampler: Resampler, warps: Sequence[Warp]) -> Symbol:
    """Vectors change place as depth does, and direction as the camera does."""
    ops, column = flow.ops, source.column
    turning = [warp for warp in warps if warp.traits.moves_3d]
    if not turning:
        return _nearest(flow, source, resampler, warps)
    _require_pinhole(turning[-1])
    x, axis = resampler.nearest(flow.symbol(source, DataType.FLOAT)), column.dims.index(kinds.CHANNEL)
    turns = Host(lambda *each: possible(functools.reduce(lambda a, b: b @ a, each)), *(w.turns for w in turning))
    matrices = Host(lambda turns: in_axes(turns, column.axes), turns)
    components = [ops.slice(x, [at], [at + 1], [axis]) for at in range(3)]
    zero = 0.5 if column.encoding else 0.0
    total = flow.constant(zero)
    for at, component in enumerate(components):
        weights = flow.feed(Host(lambda each, at=at: each[:, :, at], matrices), DataType.FLOAT, [3])
        spread = ops.unsqueeze(weights, [other for other in range(x.rank) if other != axis])
        total = ops.add(total, ops.mul(ops.sub(component, zero), spread))
    is_empty = ops.equal(ops.max([ops.abs(component) for component in components]), flow.constant(0))
    turned: Symbol = ops.where(is_empty, x, total)
    return turned


def _require_pinhole(warp: Warp) -> None:
    if warp.traits.shears:
        raise PipelineError(NO_PINHOLE)


def _records(move: Callable[[Column, Host, Warp], Host]) -> Rule:
    def rule(flow: Flow, entry: Entry, warp: Warp) -> Entry:
        moved = move(entry.column, flow.members(entry.column.name), warp)
        flow.unmoved[moved] = flow.roster(entry.column.name)
        return Entry(entry.column, moved, warps=(*entry.warps, warp))

    return rule


def _boxes2d(column: Column, lists: Host, warp: Warp) -> Host:
    return Host(functools.partial(labels.boxes2d, clip=warp.traits.crops), lists, warp.matrices, warp.new.values)


def _boxes3d(column: Column, lists: Host, warp: Warp) -> Host:
    _require_pinhole(warp)
    return (
        Host(functools.partial(labels.boxes3d, axes=column.axes), lists, warp.turns) if warp.traits.moves_3d else lists
    )


def _keypoints(column: Column, lists: Host, warp: Warp) -> Host:
    if warp.traits.mirrors and "template" not in column.details:
        raise PipelineError("Its joints have no names, so left and right cannot be swapped. Leave it out with 'keep'.")
    partners = mirror_partners(column.details["template"]) if warp.traits.mirrors else {}
    turns = warp.turns if warp.traits.moves_3d else Host(lambda: None)
    move = functools.partial(labels.keypoints, partners=partners, axes=column.axes)
    return Host(move, lists, warp.matrices, warp.new.values, turns)


def _instances(column: Column, lists: Host, warp: Warp) -> Host:
    if warp.traits.whole_pixels and not warp.traits.crops:
        return lists
    return Host(lambda each: Lists.of(each).with_fields(visible_pixels=None).to_arrow(), lists)


def _occlusion(column: Column, lists: Host, warp: Warp) -> Host:
    """Shares of the whole object, hidden parts included: no image can tell what a crop leaves of them."""
    if not warp.traits.crops:
        return lists
    shares = dict.fromkeys(("percent_visible", "percent_in_frame", "visibility_in_frame"))
    return Host(lambda each: Lists.of(each).with_fields(**shares).to_arrow(), lists)


def _camera(column: Column, cameras: Host, warp: Warp) -> Host:
    _require_pinhole(warp)
    move = functools.partial(labels.camera, traits=warp.traits, axes=column.axes)
    return Host(move, cameras, warp.matrices, warp.new.values, warp.turns)


def _unchanged(flow: Flow, entry: Entry, warp: Warp) -> Entry:
    return entry


RULES: dict[Kind, Rule] = {
    **dict.fromkeys(kinds.PICTURES, _pixels(_blended)),
    **dict.fromkeys((kinds.INSTANCE, kinds.SEMANTIC, kinds.DEPTH, kinds.RANGE, kinds.MAP), _pixels(_nearest)),
    **dict.fromkeys((kinds.NORMAL, kinds.POSITION), _pixels(_vectors)),
    kinds.BOXES2D: _records(_boxes2d),
    kinds.BOXES3D: _records(_boxes3d),
    kinds.KEYPOINTS: _records(_keypoints),
    kinds.INSTANCES: _records(_instances),
    kinds.OCCLUSION: _records(_occlusion),
    kinds.CAMERA: _records(_camera),
    # `metrics`, `extras` and the `files` that those name say what the source said about the frame as it was rendered.
    **dict.fromkeys((*kinds.KEYS, *kinds.SCALARS, kinds.JSON, kinds.FILES), _unchanged),
}


def _start_level(flow: Flow) -> None:
    """Masks and depth must come from the same pixels. Once a step has rewritten one, all go on from its grid."""
    picked = {name: each for name, each in flow.entries.items() if each.size and each.column.kind not in kinds.PICTURES}
    if len({entry.warps for entry in picked.values() if not entry.fault}) > 1:
        flow.entries |= {name: dataclasses.replace(each, warps=(), unwarped=None) for name, each in picked.items()}


def follow(flow: Flow, warp: Warp, step: str, leave: Sequence[str] = ()) -> None:
    """Move every column but those in `leave`. One that cannot follow is an error only if it is used later."""
    left = {flow.column(name).name for name in leave}
    _start_level(flow)
    settle_objects(flow, left)
    for name, entry in list(flow.entries.items()):
        if name in left or entry.fault:
            continue
        try:
            if entry.column.kind not in RULES:
                raise PipelineError(
                    f"A column of kind {entry.column.kind} has no rule for that. Make it after this step, "
                    "name it in this step's 'leave', or leave it out with 'keep'."
                )
            flow.entries[name] = RULES[entry.column.kind](flow, entry, warp)
        except PipelineError as error:
            flow.spoil(name, f"({step}) cannot move '{name}'. {error}")
    flow.size = warp.new
    measure_objects(flow, warp)
