"""How each kind of column follows a warp. A kind that is not in `RULES` cannot be moved."""

import dataclasses
import functools
import itertools
from collections.abc import Callable, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.codecs.colors import OPAQUE
from gtpipe.perception.labels.skeletons import PAIRS, mirror_partners, unsure_joints
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Cell
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.image_values import BYTE_SCALE, NORMALIZED, full_scale, is_colorized
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.schema import Column
from gtpipe.perception.readers.solo import side_files
from gtpipe.pipelines.trace.flow import Entry, Flow
from gtpipe.pipelines.trace.host import Host, SourceColumn, SourceRows
from gtpipe.pipelines.trace.records import Lists, in_rows
from gtpipe.pipelines.transforms.geometry import labels
from gtpipe.pipelines.transforms.geometry.pixels import Resampler
from gtpipe.pipelines.transforms.geometry.warp import Warp, in_axes, possible
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.tracing import Symbol

MIRRORED = "mirrored"
"""A detail of 3D boxes that a flip may have mirrored."""
_IMAGE_SUFFIXES = ".png", ".jpg", ".jpeg", ".exr", ".tga", ".tif", ".tiff", ".bmp"
_MOST_NAMED = 6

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
    is_photo = column.kind in (kinds.RGB, kinds.IMAGE) and has_colors and not is_colorized(column)
    if not (warp.fill and is_photo):
        return flow.constant(OPAQUE if column.name in flow.provisional and column.kind == kinds.ALPHA else 0, data_type)
    fill = np.array(warp.fill)
    if column.encoding == NORMALIZED:
        fill = (fill / BYTE_SCALE - column.details["mean"]) / column.details["std"]
    elif white := full_scale(column):
        fill = fill * white / BYTE_SCALE
    elif fill.any():
        raise PipelineError("Nothing says which of its values is white, so 'fill' has no meaning. Leave 'fill' out.")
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


def _maps(flow: Flow, source: Entry, resampler: Resampler, warps: Sequence[Warp]) -> Symbol:
    if source.column.axes and warps[-1].traits.moves_3d:
        raise PipelineError("It holds parts of vectors, which would have to turn. Make it after this step.")
    return _nearest(flow, source, resampler, warps)


def _require_pinhole(warp: Warp) -> None:
    if warp.no_turns:
        raise PipelineError(warp.no_turns)


def _records(move: Callable[[Column, Host, Warp], Host]) -> Rule:
    def rule(flow: Flow, entry: Entry, warp: Warp) -> Entry:
        moved = move(entry.column, flow.members(entry.column.name), warp)
        flow.unmoved[moved] = flow.roster(entry.column.name)
        first = entry.unwarped or entry
        return Entry(entry.column, moved, warps=(*entry.warps, warp), unwarped=first, outlines=entry.outlines)

    return rule


def _only_in(rows: Host, function: Callable[..., pa.Array], records: Host, *operands: Host) -> Host:
    """`function(records, *operands)` for the captures that are flagged. The others keep their records to the bit."""

    def changed(flags: Array, old: pa.Array, *values: Any) -> pa.Array:
        return in_rows(flags, function(old, *values), old) if flags.any() else old

    return Host(changed, rows, records, *operands)


def _boxes2d(column: Column, lists: Host, warp: Warp) -> Host:
    move = functools.partial(labels.boxes2d, clip=warp.traits.crops)
    return _only_in(warp.moves, move, lists, warp.matrices, warp.new.values)


def _poses(column: Column, lists: Host, warp: Warp) -> Host:
    _require_pinhole(warp)
    move = functools.partial(labels.boxes3d, axes=column.axes)
    return _only_in(warp.moves, move, lists, warp.turns) if warp.traits.moves_3d else lists


def _boxes3d(flow: Flow, entry: Entry, warp: Warp) -> Entry:
    """A mirrored object is no pose of its model, so the column says whether it may hold any."""
    moved = _records(_poses)(flow, entry, warp)
    if not warp.traits.mirrors:
        return moved
    assert moved.unwarped
    flips = [each.traits for each in moved.warps if each.traits.mirrors]
    are_undone = len(flips) % 2 == 0 and all(each.always_mirrors for each in flips)
    details = moved.unwarped.column.details if are_undone else {**entry.column.details, MIRRORED: True}
    return dataclasses.replace(moved, column=dataclasses.replace(entry.column, details=details))


def _keypoints(column: Column, lists: Host, warp: Warp) -> Host:
    partners = _partners(column) if warp.traits.mirrors else {}
    turns = warp.turns if warp.traits.moves_3d else Host(lambda: None)
    move = functools.partial(labels.keypoints, partners=partners, axes=column.axes)
    return _only_in(warp.moves, move, lists, warp.matrices, warp.new.values, turns)


def _partners(column: Column) -> dict[int, int]:
    template = column.details.get("template", {})
    remedy = "or pairs = [] if none do, or leave it out with 'keep'."
    if not template.get("keypoints") and PAIRS not in template:
        raise PipelineError(
            f"Its joints have no names. Give the indices of those that swap, as in pairs = [[1, 2]], {remedy}"
        )
    if unsure := unsure_joints(template):
        raise PipelineError(
            f"The names {', '.join(unsure[:_MOST_NAMED])} do not say which joints are left and right of each other. "
            f"Give those that swap, as in pairs = [{[*unsure, 'its partner'][:2]}], {remedy}"
        )
    return mirror_partners(template)


def _without(*fields: str) -> Callable[[pa.ListArray], pa.ListArray]:
    return lambda lists: Lists.of(lists).with_fields(**dict.fromkeys(fields)).to_arrow()


def _instances(column: Column, lists: Host, warp: Warp) -> Host:
    return _only_in(warp.recounts, _without("visible_pixels"), lists) if warp.traits.recounts else lists


def _occlusion(column: Column, lists: Host, warp: Warp) -> Host:
    """Shares of the whole object, hidden parts included: no image can tell what a crop leaves of them."""
    unknown = _without("percent_visible", "percent_in_frame", "visibility_in_frame")
    return _only_in(warp.cuts, unknown, lists) if warp.traits.crops else lists


def _camera(column: Column, cameras: Host, warp: Warp) -> Host:
    _require_pinhole(warp)
    move = functools.partial(labels.camera, traits=warp.traits, axes=column.axes)
    return _only_in(warp.moves, move, cameras, warp.matrices, warp.new.values, warp.turns, warp.moves)


def _files(flow: Flow, entry: Entry, warp: Warp) -> Entry:
    """They stay, unless they hold an image of the frame. Older datasets do not say, so their files are looked at."""
    remedy = f"Name '{entry.column.name}' in this step's 'leave', or leave it out with 'keep'."
    if images := entry.column.details.get("frame_images"):
        raise PipelineError(f"It holds the images of {', '.join(map(repr, images))}, which are files. {remedy}")
    if images is not None:
        return entry

    def checked(cells: Sequence[Cell | None], moves: Array) -> Sequence[Cell | None]:
        for cell in itertools.compress(cells, moves):
            for name in side_files.unpacked(cell.read()) if cell else ():
                if name.casefold().endswith(_IMAGE_SUFFIXES):
                    raise DataError(f"A geometric step cannot move its image {name}. {remedy}")
        return cells

    return dataclasses.replace(entry, value=Host(checked, entry.value, warp.moves))


def _unchanged(flow: Flow, entry: Entry, warp: Warp) -> Entry:
    return entry


RULES: dict[Kind, Rule] = {
    **dict.fromkeys(kinds.IMAGES, _pixels(_blended)),
    **dict.fromkeys((kinds.INSTANCE, kinds.SEMANTIC, kinds.DEPTH, kinds.RANGE), _pixels(_nearest)),
    **dict.fromkeys((kinds.NORMAL, kinds.POSITION), _pixels(_vectors)),
    kinds.MAP: _pixels(_maps),
    kinds.BOXES2D: _records(_boxes2d),
    kinds.BOXES3D: _boxes3d,
    kinds.KEYPOINTS: _records(_keypoints),
    kinds.INSTANCES: _records(_instances),
    kinds.OCCLUSION: _records(_occlusion),
    kinds.CAMERA: _records(_camera),
    kinds.FILES: _files,
    # `metrics` and `extras` say what the source said about the frame as it was rendered.
    **dict.fromkeys((*kinds.KEYS, *kinds.SCALARS, kinds.JSON, kinds.HIERARCHY), _unchanged),
}
