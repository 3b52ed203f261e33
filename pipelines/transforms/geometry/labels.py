"""Records under one warp. Each function takes a column's Arrow array and gives the new one."""

import functools
from collections.abc import Mapping

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import DataError
from gtpipe.perception.labels.camera import FISHEYE
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.trace.records import Lists, numbers, object_keys, vectors, with_fields
from gtpipe.pipelines.transforms.geometry.warp import Traits, in_axes, is_mirror, moved, possible, stretched, turned

_BOX_AXES = ("x", "width"), ("y", "height")


def _applied(matrices: Array, vectors: Array) -> Array:
    products: Array = np.einsum("nij,nj->ni", matrices, vectors)
    return products


def boxes2d(lists: pa.ListArray, mappings: Array, sizes: Array, clip: bool) -> pa.ListArray:
    """The extent of each box's moved corners."""
    boxes = Lists.of(lists)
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


def boxes3d(lists: pa.ListArray, turns: Array, axes: str | None) -> pa.ListArray:
    boxes = Lists.of(lists)
    own = possible(turns[boxes.owners])
    return boxes.with_fields(
        translation=_applied(in_axes(own, axes), vectors(boxes.items, "translation", 3)),
        rotation=turned(vectors(boxes.items, "rotation", 4), own, axes),
    ).to_arrow()


def keypoints(
    lists: pa.ListArray,
    mappings: Array,
    sizes: Array,
    turns: Array | None,
    partners: Mapping[int, int],
    axes: str | None,
) -> pa.ListArray:
    """Moved points. One that leaves the frame gets state 0 and zeros, as Unity writes it."""
    objects = Lists.of(lists)
    points = objects.inner("points")
    captures = objects.owners[points.owners]
    if partners:
        points = _swapped(points, is_mirror(mappings)[captures], partners)
    x, y = moved(mappings[captures], points["x"], points["y"])
    width, height = sizes[captures].T
    seen = (points["state"] > 0) & (x >= 0) & (x <= width) & (y >= 0) & (y <= height)
    positions = vectors(points.items, "position", 3)
    if turns is not None:
        positions = _applied(in_axes(turns[captures], axes), positions)
    # A mirror takes the frame's first edge to its last, which belongs to no pixel.
    x, y = np.minimum(x, np.nextafter(width, 0)), np.minimum(y, np.nextafter(height, 0))
    points = points.with_fields(
        x=np.where(seen, x, 0.0),
        y=np.where(seen, y, 0.0),
        state=np.where(seen, points["state"], 0),
        position=np.where(seen[:, None], positions, 0.0),
    )
    if turns is not None and np.isnan(turns).any():
        unknown = pa.array(np.isnan(turns[captures, 0, 0]))
        points = points.with_fields(position=pc.if_else(unknown, None, pc.struct_field(points.items, "position")))
    return objects.with_fields(points=points.to_arrow()).to_arrow()


def _swapped(points: Lists, is_mirrored: Array, partners: Mapping[int, int]) -> Lists:
    """Left and right exchanged, with every index still in its place."""
    index = points["index"].astype(np.int64)
    partner = pc.take(pa.array(partners.values()), pc.index_in(index, pa.array(partners, pa.int64())))
    partner = np.asarray(pc.coalesce(partner, pa.array(index)))
    found = pc.index_in(object_keys(points.owners, partner), pa.array(object_keys(points.owners, index))).fill_null(-1)
    sources = np.where(is_mirrored & (np.asarray(found) >= 0), found, np.arange(len(index)))
    return points.with_items(points.items.take(sources)).with_fields(index=index)


def camera(
    cameras: pa.StructArray,
    mappings: Array,
    sizes: Array,
    turns: Array,
    moves: Array,
    traits: Traits,
    axes: str | None,
) -> pa.StructArray:
    """The pinhole camera that would have seen the new image."""
    keeps_view = traits.is_aligned and not (traits.crops or traits.pads)
    if not keeps_view and FISHEYE in pc.struct_field(cameras, "projection").filter(moves).to_pylist():
        raise DataError(
            "Its camera is a fisheye, whose record cannot show a crop, padding or a rotation. "
            "Use 'keep' to leave out the camera."
        )
    fx, fy = np.linalg.norm(stretched(mappings, cameras), axis=2).T
    cx, cy = moved(mappings, numbers(cameras, "cx"), numbers(cameras, "cy"))
    width, height = sizes.astype(np.int32).T
    cameras = with_fields(cameras, width=width, height=height, fx=fx, fy=fy, cx=cx, cy=cy)
    if not traits.moves_3d:
        return cameras
    if cameras.null_count:
        turns = np.where(np.asarray(cameras.is_null())[:, None, None], np.eye(2), turns)
    return with_fields(
        cameras,
        position=_applied(in_axes(possible(turns), axes), vectors(cameras, "position", 3)),
        rotation=turned(vectors(cameras, "rotation", 4), turns, axes, is_camera=True),
    )
