"""How each kind of column follows a change of camera. A kind that has no line in `REPROJECTION_RULES` cannot."""

import types
from collections.abc import Callable
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.labels.axes import Axes
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.labels.geometry import quaternion_product
from gtpipe.perception.labels.keys import is_among
from gtpipe.perception.labels.objects import BOX_FIELDS, Objects
from gtpipe.perception.labels.poses import quaternion_of, with_signs
from gtpipe.perception.labels.records import field_of, vectors, with_fields
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import NOTHING, Flow, Host, Symbol, fed, minimum, stack
from gtpipe.pipelines.transforms.geometry import pixel_rules, record_rules
from gtpipe.pipelines.transforms.geometry.record_rules import lists_only_in, only_in, record_rule
from gtpipe.pipelines.transforms.geometry.remapper import Remapper, pixel_centres
from gtpipe.pipelines.transforms.geometry.reprojection import CameraChange, Reprojection, rotations_in, sizes_of
from gtpipe.pipelines.transforms.geometry.rules import RULES, UNCHANGED, detections
from gtpipe.pipelines.transforms.geometry.warp import Warp
from gtpipe.pipelines.transforms.geometry.warp_chain import Rule, WarpChain
from gtpipe.sentis.enums import DataType

_TRACED = types.SimpleNamespace(sqrt=Symbol.sqrt, arctan=lambda x: x.apply("atan"), minimum=minimum)
_MAKE_LATER = "Make it after this step, or leave it out with 'keep'."


def _pixels(sample: Callable[[Remapper], Symbol]) -> Rule:
    """Make the rule for a kind of tensor. `sample` gives its values in the new frame, which the rule then pads."""

    def rule(flow: Flow, chain: WarpChain, warp: Warp) -> WarpChain:
        assert isinstance(warp, Reprojection)
        remapper = Remapper(flow, chain.column, warp)
        is_inside = remapper.laid_out(remapper.map.is_inside)
        value = sample(remapper).where(is_inside, pixel_rules.fill_of(flow, chain.column, warp))
        return chain.extended(warp, pixel_rules.padded_entry(chain.column, value, warp))

    return rule


def _is_float(column: Column) -> bool:
    return column.element_type is not None and column.element_type.dtype.kind == "f"


def _depth(remapper: Remapper) -> Symbol:
    """Take the nearest depth, and measure it along the new optical axis."""
    if not remapper.warp.traits.rotates:
        return remapper.nearest()
    if not _is_float(remapper.column):
        raise PipelineError("Its values would have to change, and are integers. Cast it after this step.")
    depth = remapper.nearest(DataType.FLOAT)
    return depth / remapper.laid_out(remapper.map.depth_ratio)


def _vectors(remapper: Remapper) -> Symbol:
    """Take the nearest vector, and rotate it with the camera unless it is in the world's axes."""
    column, warp = remapper.column, remapper.warp
    axes = Axes.of(column)
    if axes.is_world or not warp.traits.rotates:
        return remapper.nearest()
    signs = np.array([1, 1, -1 if column.encoding else 1])  # an encoded normal holds -z
    matrices = Host(lambda each: with_signs(rotations_in(each, axes), signs), warp.matrices)
    x = remapper.nearest(DataType.FLOAT)
    return remapper.where_moved(pixel_rules.rotated(column, x, matrices), x)


def _flow(remapper: Remapper) -> Symbol:
    """Take the nearest flow vector, and move its end as its start: it points into a frame with the same new camera."""
    flow, column, warp = remapper.flow, remapper.column, remapper.warp
    _refuse_rotation(warp)
    size, axis, old = flow.size_of(column), column.dims.index(kinds.CHANNEL), remapper.nearest(DataType.FLOAT)
    assert size
    sizes, lenses = fed(size.values, [2]), fed(Host(_ray_scales, warp.change, warp.moves, size.values), [2, 4])
    shares = map(remapper.laid_out, (remapper.map.across, remapper.map.down))
    sides = zip(shares, pixel_rules.components(old, axis, 2), sizes, lenses, strict=True)
    x, y = ((share + step / length) * lens[0] + lens[1] for share, step, length, lens in sides)
    ends = warp.distortion.apply(x, y, _TRACED) if warp.distortion else (x, y)
    starts = map(remapper.laid_out, pixel_centres(flow, warp))
    steps = [end * lens[2] + lens[3] - start for end, lens, start in zip(ends, lenses, starts, strict=True)]
    return remapper.where_moved(stack([each.apply("squeeze", [axis]) for each in steps], axis), old)


def _scene_flow(remapper: Remapper) -> Symbol:
    _refuse_rotation(remapper.warp)
    return remapper.nearest()


def _refuse_rotation(warp: Warp) -> None:
    if warp.traits.rotates:
        raise PipelineError(
            "It points into another frame, whose camera is turned by another angle. Leave it out with 'keep'. "
            "'optical_flow' can make it from the result, in a second job."
        )


def _ray_scales(change: CameraChange, moves: Array, sizes: Array | None) -> Array | None:
    """For x and y: the factor and the shift from shares of the old frame to rays, and from rays to new pixels."""
    if sizes is None:
        return None
    if (old := Camera.of_batch(change.old)).is_distorted[moves].any():
        raise DataError("Its flow can follow only from a camera without distortion. Leave it out with 'keep'.")
    to_rays = np.linalg.inv(old.matrices(in_shares=True))
    both = to_rays, Camera.of_batch(change.new).matrices()
    return np.concatenate([each[:, [[0], [1]], [[0, 2], [1, 2]]] for each in both], axis=2)


def _maps(remapper: Remapper) -> Symbol:
    """Take the nearest pixel of a step's own map, unless its values may depend on the camera."""
    column = remapper.column
    if column.units == kinds.FLOW.units:
        raise PipelineError(f"It is made of flow, whose values would have to change too. {_MAKE_LATER}")
    if remapper.warp.traits.rotates and (column.axes or _is_float(column)):
        raise PipelineError(f"Its values may depend on where the camera looks, as those of depth do. {_MAKE_LATER}")
    return remapper.nearest()


def _boxes2d(column: Column, lists: Host, warp: Reprojection) -> Host:
    return lists_only_in(warp.moves, _moved_boxes2d, lists, warp.change)


def _moved_boxes2d(boxes: Objects, change: CameraChange) -> Objects:
    """The boxes around the moved outlines, clipped to the frame. One that the new camera cannot see gets no size."""
    corners, sizes = boxes.boxes.T.reshape(2, 2, -1, 1)
    change = change.take(boxes.owners)
    places, is_seen = change.moved_outlines(corners, corners + sizes)
    places = places.clip(0, sizes_of(change.new))
    low, high = (each.reduce(places, axis=2) for each in (np.fmin, np.fmax))
    is_kept = (is_seen.any(axis=1) & (sizes > 0).all(axis=(0, 2))) | np.isnan(corners + sizes).any(axis=(0, 2))
    return boxes.with_fields(**dict(zip(BOX_FIELDS, np.where(is_kept, [*low, *(high - low)], 0.0), strict=True)))


def _boxes3d(column: Column, lists: Host, warp: Reprojection) -> Host:
    axes = Axes.of(column)
    if axes.is_world or not warp.traits.rotates:
        return lists
    return lists_only_in(warp.moves, _rotated_boxes3d, lists, warp.matrices, axes=axes)


def _rotated_boxes3d(boxes: Objects, rotations: Array, axes: Axes) -> Objects:
    rotations = rotations_in(rotations, axes)[boxes.owners]
    return boxes.with_fields(
        translation=record_rules.applied(rotations, boxes.vectors("translation", 3)),
        rotation=_product(quaternion_of(rotations), boxes.vectors("rotation", 4)),
    )


def _product(left: Any, right: Any) -> Array:
    return np.stack(quaternion_product(left.T, right.T), axis=1)


def _keypoints(column: Column, lists: Host, warp: Reprojection) -> Host:
    return lists_only_in(warp.moves, _moved_keypoints, lists, warp.change, axes=Axes.of(column))


def _moved_keypoints(objects: Objects, change: CameraChange, axes: Axes) -> Objects:
    points = objects.inner("points")
    change = change.take(objects.owners[points.owners])
    x, y, is_seen = (each[:, 0] for each in change.moved(points["x"][:, None], points["y"][:, None]))
    fields = record_rules.places(points, np.where(is_seen, x, np.nan), y, *sizes_of(change.new)[..., 0])
    if not axes.is_world:
        fields["position"] = record_rules.applied(rotations_in(change.rotations, axes), points.vectors("position", 3))
    return objects.with_fields(points=points.with_fields(**fields).to_arrow())


def _occlusion(column: Column, lists: Host, warp: Reprojection) -> Host:
    """Make the visible shares unknown where a part of the frame is lost, but for objects that lose nothing."""

    def nulled(objects: Objects, whole: Array | None) -> Objects:
        is_whole = pa.array(np.zeros(objects.count, bool) if whole is None else is_among(objects.keys, whole))
        shares = {name: pc.if_else(is_whole, field_of(objects.items, name), None) for name in record_rules.SHARES}
        return objects.with_fields(**shares)

    return lists_only_in(warp.cuts, nulled, lists, warp.whole or NOTHING)


def whole_objects(boxes: Objects, change: CameraChange, axes: Axes) -> Array:
    """The keys of the objects whose 3D boxes lose no part of what the old frame showed of them."""
    change = change.take(boxes.owners)
    camera = Camera.of_batch(change.old)
    *places, is_seen = camera.project(camera.outline(boxes.corners(axes)))
    low, high = (each(places, axis=2, keepdims=True).clip(0, sizes_of(change.old)) for each in (np.min, np.max))
    return np.asarray(boxes.keys[is_seen.all(axis=1) & change.keeps(low, high)])


def _camera(column: Column, cameras: Host, warp: Reprojection) -> Host:
    def changed(_: pa.StructArray, change: CameraChange) -> pa.StructArray:
        if not warp.traits.rotates:
            return change.new
        undoing = quaternion_of(rotations_in(change.rotations, Axes.of(column)).mT)
        return with_fields(change.new, rotation=_product(vectors(change.new, "rotation", 4), undoing))

    return only_in(warp.moves, changed, cameras, warp.change)


REPROJECTION_RULES: dict[kinds.Kind, Rule] = {
    **dict.fromkeys(kinds.IMAGES, _pixels(Remapper.bilinear)),
    **dict.fromkeys((kinds.INSTANCE, kinds.SEMANTIC, kinds.RANGE), _pixels(Remapper.nearest)),
    kinds.DEPTH: _pixels(_depth),
    **dict.fromkeys((kinds.NORMAL, kinds.POSITION), _pixels(_vectors)),
    kinds.FLOW: _pixels(_flow),
    kinds.SCENE_FLOW: _pixels(_scene_flow),
    kinds.MAP: _pixels(_maps),
    **dict.fromkeys((kinds.BOXES2D, kinds.CROWDS), record_rule(_boxes2d)),
    kinds.DETECTIONS: detections(_boxes2d),
    kinds.BOXES3D: record_rule(_boxes3d),
    kinds.KEYPOINTS: record_rule(_keypoints),
    kinds.OCCLUSION: record_rule(_occlusion),
    kinds.CAMERA: record_rule(_camera),
    # These ask only whether a frame moves, or loses a part.
    **{kind: RULES[kind] for kind in (kinds.INSTANCES, kinds.ATTRIBUTES, kinds.FILES, *UNCHANGED)},
}
