"""2D boxes in pixels."""

import math
from collections.abc import Mapping
from typing import Any

Box = tuple[float, float, float, float]
"""x, y, width and height."""

_VISIBLE = 2


def box_of(record: Mapping[str, Any]) -> Box | None:
    """None if a number is missing or not finite."""
    box = record["x"], record["y"], record["width"], record["height"]
    return None if None in box or not math.isfinite(sum(box)) else box


def clipped(box: Box | None, size: tuple[int, int]) -> Box | None:
    """None if nothing is left."""
    if box is None or not math.isfinite(sum(box)):
        return None
    x, y, width, height = box
    left, top, right, bottom = max(x, 0), max(y, 0), min(x + width, size[1]), min(y + height, size[0])
    return (left, top, right - left, bottom - top) if right > left and bottom > top else None


def around_joints(record: Mapping[str, Any], size: tuple[int, int]) -> Box | None:
    """The box of the visible joints, at least a pixel wide and high. None if no joint is visible."""
    places = [(each["x"], each["y"]) for each in record["points"] or () if each["state"] == _VISIBLE]
    inside = [(x, y) for x, y in places if None not in (x, y) and 0 <= x <= size[1] and 0 <= y <= size[0]]
    if not inside:
        return None
    (x, width), (y, height) = map(_span, zip(*inside, strict=True))
    return clipped((x, y, width, height), size)


def _span(values: tuple[float, ...]) -> tuple[float, float]:
    low, length = min(values), max(values) - min(values)
    return (low, length) if length >= 1 else (low + length / 2 - 0.5, 1.0)
