"""How boxes, keypoints, cameras and the other records follow a warp."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import DataError, PipelineError
from gtpipe.perception.labels.axes import Axes
from gtpipe.perception.labels.camera import FISHEYE
from gtpipe.perception.labels.objects import Objects, object_keys
from gtpipe.perception.labels.records import RecordLists, field_of, numbers, vectors, with_fields
from gtpipe.perception.labels.skeletons import PAIRS, mirror_partners, unsure_joints
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import NOTHING, Entry, Flow, Host
from gtpipe.pipelines.transforms.geometry.warp import Warp, in_axes, in_rows, is_mirror, moved, possible, stretched
from gtpipe.pipelines.transforms.geometry.warp_chain import Rule, WarpChain

MIRRORED = "mirrored"
"""A detail of 3D boxes that a flip may have mirrored."""
_MOST_NAMED = 6
_BOX_AXES = ("x", "width"), ("y", "height")


def record_rule(move: Callable[[Column, Host, Warp], Host]) -> Rule:
    """Make the rule for a kind of records. `move(column, records, warp)` must keep the objects and their order."""

    def rule(flow: Flow, chain: WarpChain, warp: Warp) -> WarpChain:
        return chain.extended(warp, Entry(chain.column, move(chain.column, chain.unmeasured, warp)))

    return rule


def only_in(rows: Host, function: Callable[..., pa.Array], records: Host, *operands: Host, **constants: Any) -> Host:
    """As `Host(function, records, ...)`, for the flagged captures. The others keep their records exactly."""

    def changed(flags: Array, old: pa.Array, *values: Any) -> pa.Array:
        return in_rows(flags, function(old, *values, **constants), old) if flags.any() else old

    return Host(changed, rows, records, *operands)


def boxes2d(column: Column, lists: Host, warp: Warp) -> Host:
    """Move 2D boxes, and clip them to the frame after a crop."""
    return only_in(warp.moves, _moved_boxes2d, lists, warp.matrices, warp.new.values, clip=warp.traits.crops)


def boxes3d(flow: Flow, chain: WarpChain, warp: Warp) -> WarpChain:
    """Rotate 3D boxes with the camera, and declare whether they may be mirrored, which is no pose of their model."""
    warp.require_pinhole()
    column, lists = chain.column, chain.unmeasured
    if warp.traits.moves_3d:
        lists = only_in(warp.moves, _moved_boxes3d, lists, warp.rotations, axes=Axes.of(column))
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
    return only_in(warp.moves, _moved_keypoints, lists, *operands, partners=partners, axes=Axes.of(column))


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


def _nulled(lists: pa.ListArray, fields: Sequence[str]) -> pa.ListArray:
    return Objects.of(lists).with_fields(**dict.fromkeys(fields)).to_arrow()


def instances(column: Column, lists: Host, warp: Warp) -> Host:
    """Make the pixel counts unknown where they may change. They are counted again if there is a mask."""
    return only_in(warp.recounts, _nulled, lists, fields=["visible_pixels"]) if warp.traits.recounts else lists


def occlusion(column: Column, lists: Host, warp: Warp) -> Host:
    """Make the visible shares unknown after a crop, since no image shows what it leaves of hidden parts."""
    shares = "percent_visible", "percent_in_frame", "visibility_in_frame"
    return only_in(warp.cuts, _nulled, lists, fields=shares) if warp.traits.crops else lists


def camera(column: Column, cameras: Host, warp: Warp) -> Host:
    """Give the camera the new size and intrinsics, and roll or mirror its pose."""
    warp.require_pinhole()
    operands = warp.matrices, warp.new.values, warp.rotations, warp.moves
    return only_in(warp.moves, _moved_cameras, cameras, *operands, warp=warp, axes=Axes.of(column))


def _applied(matrices: Array, vectors: Array) -> Array:
    return np.asarray(np.einsum("nij,nj->ni", matrices, vectors))


def _rotated(quaternions: Array, rotations: Array, axes: Axes, is_camera: bool = False) -> Array:
    """The rotations of objects in the camera frame, or of the camera in the world, after the camera's `rotations`.

    A mirrored object is also mirrored about its own x axis, which keeps its rotation proper.
    """
    signs = np.where(is_mirror(rotations), -1.0, 1.0)
    first_column = in_axes(rotations, Axes(axes.convention))[:, :2, 0] * signs[:, None]
    half = np.arctan2(first_column[:, 1], first_column[:, 0]) / 2
    x, y, z, w = quaternions.T
    y, z, sin, cos = y * signs, z * signs, np.sin(half), np.cos(half)
    # A rotation about z on the left for an object; its inverse on the right for the camera.
    along = -sin if is_camera else sin
    return np.stack([cos * x - sin * y, cos * y + sin * x, cos * z + along * w, cos * w - along * z], axis=1)


def _moved_boxes2d(lists: pa.ListArray, mappings: Array, sizes: Array, clip: bool) -> pa.ListArray:
    """The extent of each box's moved corners."""
    boxes = Objects.of(lists)
    counts, moved_fields = boxes.lengths, {}

    def for_each(values: Array) -> Array:
        return values[:1] if (values == values[:1]).all() else values.repeat(counts)

    for axis, (start, length) in enumerate(_BOX_AXES):
        # An aligned mapping takes an axis from only one of the two.
        parts = [(for_each(by), *names) for by, names in zip(mappings[:, axis].T, _BOX_AXES, strict=False) if by.any()]
        low = high = functools.reduce(np.add, [by * boxes[at] for by, at, _ in parts]) + for_each(mappings[:, axis, 2])
        for extent in (by * boxes[along] for by, _, along in parts):
            low, high = low + np.minimum(extent, 0), high + np.maximum(extent, 0)
        if clip:
            low, high = (np.minimum(np.maximum(bound, 0), for_each(sizes[:, axis])) for bound in (low, high))
        moved_fields[start], moved_fields[length] = low, high - low
    return boxes.with_fields(**moved_fields).to_arrow()


def _moved_boxes3d(lists: pa.ListArray, rotations: Array, axes: Axes) -> pa.ListArray:
    boxes = Objects.of(lists)
    own = possible(rotations[boxes.owners])
    return boxes.with_fields(
        translation=_applied(in_axes(own, axes), boxes.vectors("translation", 3)),
        rotation=_rotated(boxes.vectors("rotation", 4), own, axes),
    ).to_arrow()


def _moved_keypoints(
    lists: pa.ListArray, mappings: Array, sizes: Array, rotations: Array | None, partners: Mapping[int, int], axes: Axes
) -> pa.ListArray:
    """Move the points. One that leaves the frame gets state 0 and zeros, as Unity writes it."""
    objects = Objects.of(lists)
    points = objects.inner("points")
    captures = objects.owners[points.owners]
    if partners:
        points = _swapped(points, is_mirror(mappings)[captures], partners)
    x, y = moved(mappings[captures], points["x"], points["y"])
    width, height = sizes[captures].T
    seen = (points["state"] > 0) & (x >= 0) & (x <= width) & (y >= 0) & (y <= height)
    positions = points.vectors("position", 3)
    if rotations is not None:
        positions = _applied(in_axes(rotations[captures], axes), positions)
    # A mirror takes the frame's first edge to its last, which belongs to no pixel.
    x, y = np.minimum(x, np.nextafter(width, 0)), np.minimum(y, np.nextafter(height, 0))
    points = points.with_fields(
        x=np.where(seen, x, 0.0),
        y=np.where(seen, y, 0.0),
        state=np.where(seen, points["state"], 0),
        position=np.where(seen[:, None], positions, 0.0),
    )
    if rotations is not None and np.isnan(rotations).any():
        unknown = pa.array(np.isnan(rotations[captures, 0, 0]))
        points = points.with_fields(position=pc.if_else(unknown, None, field_of(points.items, "position")))
    return objects.with_fields(points=points.to_arrow()).to_arrow()


def _swapped(points: RecordLists, is_mirrored: Array, partners: Mapping[int, int]) -> RecordLists:
    """Exchange left and right joints. Every index stays in its place."""
    index = points["index"].astype(np.int64)
    partner = pc.take(pa.array(partners.values()), pc.index_in(index, pa.array(partners, pa.int64())))
    partner = np.asarray(pc.coalesce(partner, pa.array(index)))
    found = pc.index_in(object_keys(points.owners, partner), pa.array(object_keys(points.owners, index))).fill_null(-1)
    sources = np.where(is_mirrored & (np.asarray(found) >= 0), found, np.arange(len(index)))
    return points.with_items(points.items.take(sources)).with_fields(index=index)


def _moved_cameras(
    cameras: pa.StructArray, mappings: Array, sizes: Array, rotations: Array, moves: Array, warp: Warp, axes: Axes
) -> pa.StructArray:
    """The pinhole camera that would have seen the new image."""
    keeps_view = warp.traits.is_aligned and not (warp.traits.crops or warp.traits.pads)
    if not keeps_view and FISHEYE in field_of(cameras, "projection").filter(moves).to_pylist():
        raise DataError(
            "Its camera is a fisheye, whose record cannot show a crop, padding or a rotation. "
            "Use 'keep' to leave out the camera."
        )
    fx, fy = np.linalg.norm(stretched(mappings, cameras), axis=2).T
    cx, cy = moved(mappings, numbers(cameras, "cx"), numbers(cameras, "cy"))
    width, height = sizes.astype(np.int32).T
    cameras = with_fields(cameras, width=width, height=height, fx=fx, fy=fy, cx=cx, cy=cy)
    if not warp.traits.moves_3d:
        return cameras
    if cameras.null_count:
        rotations = np.where(np.asarray(cameras.is_null())[:, None, None], np.eye(2), rotations)
    return with_fields(
        cameras,
        position=_applied(in_axes(possible(rotations), axes), vectors(cameras, "position", 3)),
        rotation=_rotated(vectors(cameras, "rotation", 4), rotations, axes, is_camera=True),
    )
