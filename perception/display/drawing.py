"""A picture of one capture with its labels drawn on, and pictures as parts of a page."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from gtpipe._integers import ceil_div
from gtpipe.perception.display.view import Box, View, color_of
from gtpipe.perception.model.schema import Schema

# Small frames are enlarged by a whole factor to at least this size, so that names can be read.
_LEAST_SIDE = 960
_TINT = 0.35
_MOST_NAMES = 20


def draw_capture(schema: Schema, capture: Mapping[str, Any]) -> Image.Image:
    view = View(schema, capture)
    zoom = ceil_div(_LEAST_SIDE, max(view.picture.shape[:2]))
    picture = Image.fromarray(view.picture.repeat(zoom, 0).repeat(zoom, 1))
    if (masks := view.masks()) is not None:
        masks[..., 3] = masks[..., 3] * _TINT
        layer = Image.fromarray(masks).resize(picture.size, Image.Resampling.NEAREST)
        picture.paste(layer, mask=layer)
    draw, scale = ImageDraw.Draw(picture), np.divide(picture.size, view.size)

    def placed(*numbers: float) -> list[float]:
        return list((np.reshape(numbers, (-1, 2)) * scale).ravel().tolist())

    for instance_id, lines in view.edges():
        for line in lines:
            draw.line(placed(*line), color_of(instance_id))
    for lines, joints in view.skeletons():
        for line in lines:
            draw.line(placed(*line), "white")
        for x, y, is_visible in joints:
            draw.circle(placed(x, y), 3.5, "white" if is_visible else None, "black" if is_visible else "white")
    for rank, box in enumerate(view.boxes()):
        _draw_box(draw, box, placed(box.x, box.y, box.x + box.width, box.y + box.height), rank < _MOST_NAMES)
    return picture


def _draw_box(draw: ImageDraw.ImageDraw, box: Box, edges: Sequence[float], is_named: bool) -> None:
    (left, top, right, bottom), color = edges, color_of(box.instance_id)
    draw.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=color, width=2)
    if is_named:
        name, at, font = box.name[:24], (left + 2, max(top - 15, 0)), ImageFont.load_default(13)
        start, _, end, _ = draw.textbbox(at, name, font)
        draw.rectangle((start - 2, at[1], end + 2, at[1] + 15), color)
        draw.text(at, name, "black", font)


def data_address(picture: Image.Image, longest_side: int, *, is_flat: bool = False) -> str:
    """The picture, made no larger than that, for an `<img>`. Flat colours keep their edges."""
    picture, content = picture.copy(), io.BytesIO()
    picture.thumbnail((longest_side,) * 2, Image.Resampling.NEAREST if is_flat else Image.Resampling.LANCZOS)
    picture.save(content, "WEBP", lossless=is_flat, quality=75, method=3)
    return f"data:image/webp;base64,{base64.b64encode(content.getvalue()).decode()}"
