"""Drawing a capture with its labels, and embedding images in a page."""

import base64
import io
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageDraw, ImageFont

from gtpipe._integers import ceil_div
from gtpipe.perception.display.view import Box, View, color_of
from gtpipe.perception.model.schema import Schema

# Small frames are enlarged by an integer factor to at least this size, so that names can be read.
_LEAST_SIDE = 960
_TINT = 0.35
_MOST_NAMES = 20


def draw_capture(schema: Schema, capture: Mapping[str, Any], longest_side: int | None = None) -> Image.Image:
    """The capture's image, made no larger than that, with its masks, flow, boxes and skeletons drawn on it."""
    view = View(schema, capture)
    zoom = ceil_div(_LEAST_SIDE, max(view.image.shape[:2]))
    image = Image.fromarray(view.image.repeat(zoom, 0).repeat(zoom, 1))
    if longest_side:  # before the names are drawn, which would shrink with it
        image.thumbnail((longest_side,) * 2, Image.Resampling.LANCZOS)
    if (masks := view.masks()) is not None:
        masks[..., 3] = masks[..., 3] * _TINT
        layer = Image.fromarray(masks).resize(image.size, Image.Resampling.NEAREST)
        image.paste(layer, mask=layer)
    draw, scale = ImageDraw.Draw(image), np.divide(image.size, view.size)

    def placed(*numbers: float) -> list[float]:
        return list((np.reshape(numbers, (-1, 2)) * scale).ravel().tolist())

    for line in view.arrows():
        draw.line(placed(*line), "yellow")
        draw.circle(placed(*line[2:]), 1.5, "yellow")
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
    return image


def _draw_box(draw: ImageDraw.ImageDraw, box: Box, edges: Sequence[float], is_named: bool) -> None:
    (left, top, right, bottom), color = edges, color_of(box.instance_id)
    draw.rectangle((left, top, max(left, right - 1), max(top, bottom - 1)), outline=color, width=2)
    if is_named:
        name, at, font = box.name[:24], (left + 2, max(top - 15, 0)), ImageFont.load_default(13)
        start, _, end, _ = draw.textbbox(at, name, font)
        draw.rectangle((start - 2, at[1], end + 2, at[1] + 15), color)
        draw.text(at, name, "black", font)


def data_address(image: Image.Image, longest_side: int, *, is_flat: bool = False) -> str:
    """A `data:` URL of the image, made no larger than that. With `is_flat`, its colours keep their edges."""
    image, content = image.copy(), io.BytesIO()
    image.thumbnail((longest_side,) * 2, Image.Resampling.NEAREST if is_flat else Image.Resampling.LANCZOS)
    image.save(content, "WEBP", lossless=is_flat, quality=75, method=3)
    return f"data:image/webp;base64,{base64.b64encode(content.getvalue()).decode()}"
