"""Depth against the 3D boxes, and keypoints against the camera."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gtpipe.perception import kinds
from gtpipe.perception.camera import ORTHOGRAPHIC, Intrinsics
from gtpipe.perception.element_type import Array
from gtpipe.perception.formats.fields import JsonObject
from gtpipe.perception.geometry import project, rotation_matrix, to_opencv
from gtpipe.perception.schema import Column
from gtpipe.pipelines.validation.capture import Capture
from gtpipe.pipelines.validation.findings import Finding

_MOST_POINTS = 200_000
# A point may lie outside its box by this many pixels' widths, and by this share of its distance for half floats.
_PIXELS_OF_SLACK, _ROUNDING = 1.5, 0.002
# Pixels on an outline may show the depth of what lies behind.
_MOST_OUTSIDE, _FEWEST_OUTSIDE = 0.2, 4
_KEYPOINT_PIXELS = 0.5


def depth(capture: Capture) -> Iterator[Finding]:
    if (camera := _pinhole(capture)) is None:
        return
    size = camera["height"], camera["width"]
    masks = [ids for _, ids in capture.maps(kinds.INSTANCE) if ids.shape == size]
    for boxes_column, boxes in capture.of_kind(kinds.BOXES3D):
        boxes = [box for box in boxes if _is_whole(box) and _is_in_camera_frame(boxes_column)]
        for column, distances in capture.maps(kinds.DEPTH, kinds.RANGE):
            if masks and boxes and distances.shape == size and column.units == boxes_column.units:
                counts, outside = _outside(masks[0], distances, column, boxes, boxes_column.axes, camera)
                for at in np.flatnonzero((outside >= _FEWEST_OUTSIDE) & (outside > _MOST_OUTSIDE * counts)):
                    message = f"{outside[at] / counts[at]:.0%} of its pixels in '{column.name}' lie outside its 3D box."
                    yield Finding("depth_outside_box", message, "error", boxes_column.name, boxes[at]["instance_id"])


def _is_in_camera_frame(column: Column) -> bool:
    return not (column.axes or "").endswith("world")


def _is_whole(box: JsonObject) -> bool:
    return [len(box[name] or ()) for name in ("translation", "size", "rotation")] == [3, 3, 4]


def _outside(
    ids: Array, distances: Array, column: Column, boxes: list[JsonObject], axes: str | None, camera: JsonObject
) -> tuple[Array, Array]:
    """For each box, how many of its object's pixels were looked at, and how many of these lie outside it."""
    pixels = np.flatnonzero(ids > 0)
    pixels = pixels[:: len(pixels) // _MOST_POINTS + 1]
    box_ids = np.array([box["instance_id"] for box in boxes])
    order, pixel_ids = np.argsort(box_ids), ids.reshape(-1)[pixels]
    owners = order[np.searchsorted(box_ids, pixel_ids, sorter=order).clip(max=len(boxes) - 1)]
    pixels, owners = (each[box_ids[owners] == pixel_ids] for each in (pixels, owners))
    translations, sizes, rotations = (
        np.array([box[name] for box in boxes], float) for name in ("translation", "size", "rotation")
    )
    with np.errstate(all="ignore"):
        points = _points(pixels // ids.shape[1], pixels % ids.shape[1], distances.reshape(-1)[pixels], column, camera)
        local = np.einsum(
            "nij,ni->nj", rotation_matrix(rotations)[owners], points * to_opencv(axes) - translations[owners]
        )
        z = np.abs(points[:, 2])
        pixel_width = (1 if camera["projection"] == ORTHOGRAPHIC else z) / min(abs(camera["fx"]), abs(camera["fy"]))
        excess = (np.abs(local) - np.abs(sizes[owners]) / 2).max(axis=1)
        is_inside = excess <= _PIXELS_OF_SLACK * pixel_width + _ROUNDING * z
    return np.bincount(owners, minlength=len(boxes)), np.bincount(owners[~is_inside], minlength=len(boxes))


def _points(rows: Array, columns: Array, distances: Array, column: Column, camera: JsonObject) -> Array:
    """In OpenCV's axes."""
    x, y, z = (columns + 0.5 - camera["cx"]) / camera["fx"], (rows + 0.5 - camera["cy"]) / camera["fy"], distances
    is_range = column.kind == kinds.RANGE
    if camera["projection"] == ORTHOGRAPHIC:
        return np.stack([x, y, np.sqrt(z * z - x * x - y * y) if is_range else z], axis=1)
    z = z / np.sqrt(x * x + y * y + 1) if is_range else z
    return np.stack([x * z, y * z, z], axis=1)


def keypoints(capture: Capture) -> Iterator[Finding]:
    if (camera := _pinhole(capture)) is None:
        return
    for column, objects in capture.of_kind(kinds.KEYPOINTS):
        for each in objects:
            points = [point for point in each["points"] or () if point["state"] and len(point["position"] or ()) == 3]
            if not points or not _is_in_camera_frame(column):
                continue
            u, v, is_in_front = project(np.array([point["position"] for point in points], float), camera, column.axes)
            x, y = np.array([(point["x"], point["y"]) for point in points], float).T
            misses = np.where(is_in_front, np.hypot(u - x, v - y), np.inf)
            if wrong := [
                point["index"] for point, miss in zip(points, misses, strict=True) if not miss <= _KEYPOINT_PIXELS
            ]:
                message = (
                    f"Its keypoints {wrong} lie up to {misses.max():.3g} pixels from where their positions project."
                )
                yield Finding("keypoint_off_projection", message, "error", column.name, each["instance_id"])


def _pinhole(capture: Capture) -> dict[str, Any] | None:
    camera = capture.camera
    is_known = camera and None not in map(camera.get, Intrinsics._fields) and camera["fx"] and camera["fy"]
    return camera if is_known else None
