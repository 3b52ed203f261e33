"""A picture of one capture with its labels drawn on."""

import colorsys
import itertools
import os
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont, PngImagePlugin

from gtpipe.errors import ArgumentError, DataError, DestinationExistsError
from gtpipe.perception import kinds
from gtpipe.perception.dataset import Dataset
from gtpipe.perception.element_type import Array
from gtpipe.perception.formats.files import storage_errors
from gtpipe.perception.geometry import box_corners, project
from gtpipe.perception.kinds import Kind
from gtpipe.perception.schema import Column, Schema

Color = tuple[int, ...]

# Small frames are enlarged by a whole factor to at least this size, so that names can be read.
_LEAST_SIDE = 960
_TINT = 0.35
_MOST_NAMES = 20
_EDGES = [(a, b) for a, b in itertools.combinations(range(8), 2) if (a ^ b).bit_count() == 1]


def preview(data: Dataset, out: str | os.PathLike[str], row: int = 0, overwrite: bool = False) -> None:
    """Write row `row` as a PNG. Without `overwrite`, only an earlier preview is replaced."""
    path = Path(out).expanduser()
    if path.suffix.casefold() != ".png":
        raise ArgumentError(f"{path}: a preview is a PNG file, so its name must end in .png.")
    picture = draw_capture(data.schema, data[row])
    signature = PngImagePlugin.PngInfo()
    signature.add_text("Software", "gtpipe")
    with storage_errors(path):
        if path.exists() and not overwrite and b"Software\0gtpipe" not in path.read_bytes()[:256]:
            raise DestinationExistsError(f"{path} exists, and is no preview. Choose another name, or add --overwrite.")
        path.parent.mkdir(parents=True, exist_ok=True)
        picture.save(path, "PNG", pnginfo=signature)


def draw_capture(schema: Schema, capture: Mapping[str, Any]) -> Image.Image:
    def first(*wanted: Kind) -> tuple[Column | None, Any]:
        columns = (column for kind in wanted for column in schema.of_kind(kind))
        return next(((each, capture[each.name]) for each in columns if capture[each.name] is not None), (None, None))

    camera = first(kinds.CAMERA)[1]
    column, pixels = first(kinds.RGB, kinds.IMAGE, kinds.DEPTH, kinds.RANGE, kinds.INSTANCE, kinds.SEMANTIC, kinds.MAP)
    if column:
        base = _as_picture(column, pixels.numpy())
    elif camera and camera["width"]:
        base = np.full((camera["height"], camera["width"], 3), 64.0)
    else:
        raise DataError("This capture has neither an image nor a camera, so there is nothing to draw on.")
    if (mask := first(kinds.INSTANCE, kinds.SEMANTIC)[1]) is not None and tuple(mask.shape) == base.shape[:2]:
        ids, places = np.unique(mask.numpy(), return_inverse=True)
        colors = np.array([_color(int(each)) for each in ids])[places.reshape(base.shape[:2])]
        base = np.where(mask.numpy()[..., None] > 0, base * (1 - _TINT) + colors * _TINT, base)

    zoom = -(-_LEAST_SIDE // max(base.shape[:2]))
    picture = Image.fromarray(base.round().clip(0, 255).astype(np.uint8).repeat(zoom, 0).repeat(zoom, 1))
    # Labels are in the camera's pixels, which an image of another size is taken to cover.
    frame = (camera["width"], camera["height"]) if camera and camera["width"] else base.shape[1::-1]
    canvas = _Canvas(picture, np.divide(picture.size, frame))
    if (boxes := first(kinds.BOXES3D))[0] and camera and camera["fx"]:
        for box in boxes[1]:
            canvas.box3d(box, camera, boxes[0].axes)
    if (people := first(kinds.KEYPOINTS))[0]:
        for person in people[1]:
            canvas.keypoints(person, people[0].details.get("template", {}).get("skeleton", ()))
    boxes2d = first(kinds.BOXES2D)[1] or []
    for rank, box in enumerate(sorted(boxes2d, key=lambda box: -box["width"] * box["height"])):
        canvas.box2d(box, named=rank < _MOST_NAMES)
    return picture


def _as_picture(column: Column, values: Array) -> Array:
    """(H, W, 3) floats of 0 to 255."""
    values = np.nan_to_num(np.atleast_3d(values).astype(float), posinf=0, neginf=0)
    if column.dims == kinds.CHANNELS_FIRST:
        values = values.transpose(1, 2, 0)
    if "std" in column.details:
        values = (values * column.details["std"] + column.details["mean"]) * 255
    elif column.kind != kinds.RGB:
        values = (values - values.min()) * (255 / (np.ptp(values) or 1))
    return np.take(values, [0, 1, 2] if values.shape[2] >= 3 else [0, 0, 0], axis=2)


def _color(instance_id: int) -> Color:
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(instance_id * 0.618034 % 1, 0.75, 1))


class _Canvas:
    def __init__(self, picture: Image.Image, scale: Array) -> None:
        self._draw, self._scale, self._size = ImageDraw.Draw(picture), scale, picture.size
        self._font = ImageFont.load_default(13)

    def _placed(self, *points: Any) -> list[float] | None:
        """Flat picture coordinates; None if any is too far out to draw."""
        placed = np.array(points, float) * self._scale
        return placed.ravel().tolist() if (np.abs(placed) < 1e5).all() else None

    def box2d(self, box: Mapping[str, Any], named: bool) -> None:
        color = _color(box["instance_id"])
        if corners := self._placed((box["x"], box["y"]), (box["x"] + box["width"], box["y"] + box["height"])):
            left, top, right, bottom = corners
            self._draw.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=color, width=2)
            if named:
                name, at = f"{box['label'] or box['label_id']!s:.24}", (left + 2, max(top - 15, 0))
                x0, _, x1, _ = self._draw.textbbox(at, name, self._font)
                self._draw.rectangle((x0 - 2, at[1], x1 + 2, at[1] + 15), color)
                self._draw.text(at, name, "black", self._font)

    def box3d(self, box: Mapping[str, Any], camera: Mapping[str, Any], axes: str | None) -> None:
        u, v, in_front = project(box_corners(box["translation"], box["size"], box["rotation"]), camera, axes)
        for a, b in _EDGES:
            if in_front[a] and in_front[b] and (ends := self._placed((u[a], v[a]), (u[b], v[b]))):
                self._draw.line(ends, _color(box["instance_id"]))

    def keypoints(self, person: Mapping[str, Any], skeleton: Any) -> None:
        points = {point["index"]: point for point in person["points"] or () if point["state"]}
        for bone in skeleton:
            joints = [points.get(bone.get(end)) for end in ("joint1", "joint2")]
            if all(joints) and (ends := self._placed(*((joint["x"], joint["y"]) for joint in joints if joint))):
                self._draw.line(ends, "white")
        for point in points.values():
            if centre := self._placed((point["x"], point["y"])):
                self._draw.circle(
                    centre, 3.5, "white" if point["state"] == 2 else None, "black" if point["state"] == 2 else "white"
                )
