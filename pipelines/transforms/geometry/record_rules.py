"""How boxes, keypoints, cameras and the other records follow a warp."""

import dataclasses
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe._jit import kernel
from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.labels.axes import OPENCV, Axes
from gtpipe.perception.labels.camera import FISHEYE, OPENCV_FISHEYE
from gtpipe.perception.labels.distortion import TANGENTIAL
from gtpipe.perception.labels.keys import first_places, object_keys
from gtpipe.perception.labels.objects import BOX_FIELDS, Objects
from gtpipe.perception.labels.records import RecordLists, field_of, mapped, numbers, vectors, with_fields
from gtpipe.perception.labels.skeletons import PAIRS, mirror_partners, unsure_joints
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.perception.model.values import arrow_view
from gtpipe.pipelines.trace import NOTHING, Entry, Flow, Host
from gtpipe.pipelines.trace.host import ObjectLists
from gtpipe.pipelines.transforms.geometry.warp import Warp, in_axes, in_rows, is_mirror, moved, possible, stretched
from gtpipe.pipelines.transforms.geometry.warp_chain import Rule, WarpChain

MIRRORED = "mirrored"
"""A detail of 3D boxes that a flip may have mirrored."""
SHARES = "percent_visible", "percent_in_frame", "visibility_in_frame"
_MOST_NAMED = 6


def record_rule(move: Callable[[Column, Host, Any], Host]) -> Rule:
    """Make the rule for a kind of records. `move(column, records, warp)` must keep the objects and their order."""

    def rule(flow: Flow, chain: WarpChain, warp: Warp) -> WarpChain:
        return chain.extended(warp, Entry(chain.column, move(chain.column, chain.unmeasured, warp)))

    return rule


def only_in(rows: Host, function: Callable[..., Any], records: Host, *operands: Host, **constants: Any) -> Host:
    """As `Host(function, records, ...)`, for the flagged captures. The others keep their records exactly."""

    def changed(flags: Array, old: Any, *values: Any) -> Any:
        return in_rows(flags, function(old, *values, **constants), old) if flags.any() else old

    return Host(changed, rows, records, *operands)


def lists_only_in(rows: Host, change: Callable[..., Objects], lists: Host, *operands: Host, **constants: Any) -> Host:
    """As `only_in`, for a function that takes and returns `Objects`."""
    return ObjectLists(only_in(rows, change, lists.as_objects, *operands, **constants))


def boxes2d(column: Column, lists: Host, warp: Warp) -> Host:
    """Move 2D boxes, and clip them to the frame after a crop."""
    operands = warp.moves, warp.matrices, warp.new.values
    return ObjectLists(Host(_moved_boxes2d, lists.as_objects, *operands, clip=warp.traits.crops))


def boxes3d(flow: Flow, chain: WarpChain, warp: Warp) -> WarpChain:
    """Rotate 3D boxes with the camera, and declare whether they may be mirrored, which is no pose of their model."""
    warp.require_pinhole()
    column, lists = chain.column, chain.unmeasured
    if warp.traits.moves_3d:
        lists = lists_only_in(warp.moves, _moved_boxes3d, lists, warp.rotations, axes=Axes.of(column))
    if warp.traits.mirrors:
        flips = [each.traits.always_mirrors for each in (*chain.warps, warp) if each.traits.mirrors]
        details = {**column.details, MIRRORED: True}
        if len(flips) % 2 == 0 and all(flips) and MIRRORED not in (chain.start or chain).column.details:
            del details[MIRRORED]
        column = dataclasses.replace(column, details=details)
    return chain.extended(warp, Entry(column, lists))


def keypoints(column: Column, lists: Host, warp: Warp) -> Host:
    """Move keypoints, and swap left and right joints in a mirror."""
    partners = _partners(column) if warp.traits.mirrors else {}
    operands = warp.matrices, warp.new.values, warp.rotations if warp.traits.moves_3d else NOTHING
    return lists_only_in(warp.moves, _moved_keypoints, lists, *operands, partners=partners, axes=Axes.of(column))


def _partners(column: Column) -> dict[int, int]:
    """For each joint's index, that of its mirror image. Raises if the names do not tell."""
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


def _nulled(objects: Objects, fields: Sequence[str]) -> Objects:
    return objects.with_fields(**dict.fromkeys(fields))


def instances(column: Column, lists: Host, warp: Warp) -> Host:
    """Make the pixel counts unknown where they may change. They are counted again if there is a mask."""
    return lists_only_in(warp.recounts, _nulled, lists, fields=["visible_pixels"]) if warp.traits.recounts else lists


def occlusion(column: Column, lists: Host, warp: Warp) -> Host:
    """Make the visible shares unknown after a crop, since no image shows what it leaves of hidden parts."""
    return lists_only_in(warp.cuts, _nulled, lists, fields=SHARES) if warp.traits.crops else lists


def attributes(column: Column, lists: Host, warp: Warp) -> Host:
    """Make it unknown whether an object is truncated after a crop, and turn one that faces left or right."""
    if warp.traits.crops:
        lists = lists_only_in(warp.cuts, _nulled, lists, fields=["truncated"])
    return lists_only_in(warp.moves, _turned_poses, lists, warp.matrices)


def _turned_poses(objects: Objects, mappings: Array) -> Objects:
    poses, is_reversed = field_of(objects.items, "pose"), pa.array(mappings[objects.owners, 0, 0] < 0)
    turned = pc.coalesce(mapped(poses, {"Left": "Right", "Right": "Left"}, pa.string()), poses)
    return objects.with_fields(pose=pc.if_else(is_reversed, turned, poses))


def camera(column: Column, cameras: Host, warp: Warp) -> Host:
    """Give the camera the new size and intrinsics, and roll or mirror its pose."""
    warp.require_pinhole()
    operands = warp.matrices, warp.new.values, warp.rotations, warp.moves
    return only_in(warp.moves, _moved_cameras, cameras, *operands, warp=warp, axes=Axes.of(column))


def applied(matrices: Array, vectors: Array) -> Array:
    """Multiply each vector by its own matrix."""
    return np.asarray(np.einsum("nij,nj->ni", matrices, vectors))


def _moved_poses(
    records: pa.StructArray, place: str, rotations: Array, axes: Axes, is_camera: bool = False
) -> dict[str, Array]:
    """The fields `place` and `rotation` after each record's camera has made one of the `rotations`.

    The records are objects in the camera frame, or the cameras in the world. A mirrored object is also mirrored about
    its own x axis, which keeps its rotation proper.
    """
    positions, quaternions = vectors(records, place, 3), vectors(records, "rotation", 4)
    _rotate(quaternions, possible(rotations), axes.convention is not OPENCV.convention, is_camera)
    return {place: applied(in_axes(rotations, axes), positions), "rotation": quaternions}


@kernel("void(float64[:, ::1], Array(float64, 3, 'A', readonly=True), boolean, boolean)")
def _rotate(quaternions: Array, rotations: Array, is_y_up: bool, is_camera: bool) -> None:
    for at in range(len(quaternions)):
        rotation = rotations[at]
        sign = -1.0 if rotation[0, 0] * rotation[1, 1] < rotation[0, 1] * rotation[1, 0] else 1.0
        half = math.atan2(sign * (-rotation[1, 0] if is_y_up else rotation[1, 0]), sign * rotation[0, 0]) / 2
        sin, cos = math.sin(half), math.cos(half)
        x, y, z, w = quaternions[at, 0], quaternions[at, 1] * sign, quaternions[at, 2] * sign, quaternions[at, 3]
        # A rotation about z on the left for an object; its inverse on the right for the camera.
        along = -sin if is_camera else sin
        quaternions[at, 0], quaternions[at, 1] = cos * x - sin * y, cos * y + sin * x
        quaternions[at, 2], quaternions[at, 3] = cos * z + along * w, cos * w - along * z


def _moved_boxes2d(boxes: Objects, moves: Array, mappings: Array, sizes: Array, clip: bool) -> Objects:
    if not moves.any():
        return boxes
    old, new = [boxes[name] for name in BOX_FIELDS], np.empty((len(BOX_FIELDS), boxes.count))
    _move_boxes(*old, boxes.offsets, moves, mappings, sizes, clip, new)
    return boxes.with_fields(**dict(zip(BOX_FIELDS, new, strict=True)))


_FIELD = "Array(float64, 1, 'C', readonly=True)"


@kernel(
    f"void({_FIELD}, {_FIELD}, {_FIELD}, {_FIELD}, Array(int64, 1, 'A', readonly=True), "
    "Array(boolean, 1, 'A', readonly=True), Array(float64, 3, 'A', readonly=True), "
    "Array(float64, 2, 'A', readonly=True), boolean, float64[:, ::1])"
)
def _move_boxes(
    x: Array,
    y: Array,
    width: Array,
    height: Array,
    offsets: Array,
    moves: Array,
    mappings: Array,
    sizes: Array,
    clip: bool,
    new: Array,
) -> None:
    """Write the four fields of the extent of each box's moved corners. A NaN spreads only to what depends on it."""
    for capture in range(len(moves)):
        first, end = np.uint64(offsets[capture]), np.uint64(offsets[capture + 1])  # unsigned, so that loops vectorise
        if not moves[capture]:
            for at in range(first, end):
                new[0, at], new[1, at], new[2, at], new[3, at] = x[at], y[at], width[at], height[at]
            continue
        for axis in range(2):
            by_x, by_y, shift = mappings[capture, axis, 0], mappings[capture, axis, 1], mappings[capture, axis, 2]
            least, most = (0.0, sizes[capture, axis]) if clip else (-np.inf, np.inf)
            for at in range(first, end):
                start = (by_x * x[at] if by_x else 0.0) + (by_y * y[at] if by_y else 0.0) + shift
                across, down = by_x * width[at] if by_x else 0.0, by_y * height[at] if by_y else 0.0
                low = start + (0.0 if across > 0 else across) + (0.0 if down > 0 else down)
                high = start + (0.0 if across < 0 else across) + (0.0 if down < 0 else down)
                low = least if low < least else most if low > most else low
                high = least if high < least else most if high > most else high
                new[axis, at], new[2 + axis, at] = low, high - low


def _moved_boxes3d(boxes: Objects, rotations: Array, axes: Axes) -> Objects:
    return boxes.with_fields(**_moved_poses(boxes.items, "translation", rotations[boxes.owners], axes))


def _moved_keypoints(
    objects: Objects, mappings: Array, sizes: Array, rotations: Array | None, partners: Mapping[int, int], axes: Axes
) -> Objects:
    points = objects.inner("points")
    captures = objects.owners[points.owners]
    if partners:
        points = _swapped(points, is_mirror(mappings)[captures], partners)
    x, y = moved(mappings[captures], points["x"], points["y"])
    turned = {}
    if rotations is not None:
        turned["position"] = applied(in_axes(rotations[captures], axes), points.vectors("position", 3))
    points = points.with_fields(**places(points, x, y, *sizes[captures].T), **turned)
    if rotations is not None and np.isnan(rotations).any():
        unknown = pa.array(np.isnan(rotations[captures, 0, 0]))
        points = points.with_fields(position=pc.if_else(unknown, None, field_of(points.items, "position")))
    return objects.with_fields(points=points.to_arrow())


def places(points: RecordLists, x: Array, y: Array, width: Array, height: Array) -> dict[str, Array]:
    """The fields of keypoints that have moved to x and y. One outside its frame gets state 0 and the place (0, 0)."""
    seen = (points["state"] > 0) & (x >= 0) & (x <= width) & (y >= 0) & (y <= height)
    # A mirror takes the frame's first edge to its last, which belongs to no pixel.
    x, y = np.minimum(x, np.nextafter(width, 0)), np.minimum(y, np.nextafter(height, 0))
    return {"x": np.where(seen, x, 0.0), "y": np.where(seen, y, 0.0), "state": np.where(seen, points["state"], 0)}


def _swapped(points: RecordLists, is_mirrored: Array, partners: Mapping[int, int]) -> RecordLists:
    """Exchange left and right joints. Every index stays in its place."""
    index = points["index"].astype(np.int64)
    joints, mirrored = np.array(list(partners.items())).T
    known = first_places(joints, index)
    partner = np.where(known < 0, index, mirrored[known])
    found = first_places(object_keys(points.owners, index), object_keys(points.owners, partner))
    sources = np.where(is_mirrored & (found >= 0), found, np.arange(len(index)))
    return points.with_items(points.items.take(arrow_view(sources, pa.int64()))).with_fields(index=points["index"])


def _moved_cameras(
    cameras: pa.StructArray, mappings: Array, sizes: Array, rotations: Array, moves: Array, warp: Warp, axes: Axes
) -> pa.StructArray:
    """The camera that would have seen the new image."""
    keeps_view = warp.traits.is_aligned and not (warp.traits.crops or warp.traits.pads)
    if not keeps_view and FISHEYE in numbers(cameras, "projection")[moves].tolist():
        raise DataError(
            "Its camera is a fisheye, whose record cannot show a crop, padding or a rotation. "
            "Use 'keep' to leave out the camera."
        )
    squares = stretched(mappings, cameras) ** 2
    fx, fy = np.sqrt(squares[..., 0] + squares[..., 1]).T
    cx, cy = moved(mappings, numbers(cameras, "cx"), numbers(cameras, "cy"))
    width, height = sizes.astype(np.int32).T
    fields = {"width": width, "height": height, "fx": fx, "fy": fy, "cx": cx, "cy": cy}
    if not warp.traits.moves_3d:
        return with_fields(cameras, **fields)
    if cameras.null_count:
        rotations = np.where(np.asarray(cameras.is_null())[:, None, None], np.eye(2), rotations)
    fields |= _moved_poses(cameras, "position", rotations, axes, is_camera=True)
    if cameras.field("distortion").null_count < len(cameras):
        fields["distortion"] = _turned_distortions(cameras, rotations)
    return with_fields(cameras, **fields)


def _turned_distortions(cameras: pa.StructArray, rotations: Array) -> pa.Array:
    """A fisheye is the same all round, but Brown's tangential terms turn and mirror with the image."""
    lists = field_of(cameras, "distortion").to_pylist()
    for own, projection, rotation in zip(lists, numbers(cameras, "projection"), rotations, strict=True):
        if own and projection != OPENCV_FISHEYE:
            own += [0.0] * (TANGENTIAL.start + 1 - len(own))
            own[TANGENTIAL] = (rotation @ own[TANGENTIAL] + 0.0).tolist()
    return pa.array(lists, cameras.type["distortion"].type)
