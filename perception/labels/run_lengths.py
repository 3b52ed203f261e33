"""One object's mask as *edges*: where its runs of pixels start and end, counted down one column after another.

Edges ascend, and come in pairs. This is COCO's order, and takes far less room and time than an image for each object.
"""

from collections.abc import Sequence

import numpy as np

from gtpipe._jit import kernel
from gtpipe.perception.io.source_files import Damage
from gtpipe.perception.model.element_type import Array

_Size = tuple[int, int]
# COCO walks a polygon's sides on a grid this much finer than the pixels.
_FINE = 5
# Vertices are rounded to this part of a pixel, so that six decimals of a fraction still hit a pixel's centre.
_SNAP = 64
_MOST_CROSSINGS = 20_000_000
_MOST_DIGITS = 7


def of_counts(counts: Array, size: _Size) -> Array:
    """The edges for COCO's lengths of gaps and runs."""
    pixels = size[0] * size[1]
    if ((counts < 0) | (counts > pixels)).any() or counts.sum() > pixels:
        raise Damage(f"its counts do not fit an image of {size[1]}x{size[0]}")
    edges = np.cumsum(counts[: len(counts) // 2 * 2])
    return united([edges])


def of_pixels(is_set: Array) -> Array:
    """The edges of the true pixels of an (H, W) array."""
    return np.flatnonzero(np.diff(is_set.ravel("F"), prepend=False, append=False))


def unpacked_counts(text: str) -> Array:
    """Decode COCO's string of counts: five bits a character, and from the fourth count on, differences."""
    codes = np.frombuffer(text.encode(), np.uint8).astype(np.int64) - 48
    ends = np.flatnonzero(codes & 32 == 0) + 1
    lengths = np.diff(ends, prepend=0)
    if ((codes < 0) | (codes > 63)).any() or lengths.sum() != len(codes) or (lengths > _MOST_DIGITS).any():
        raise Damage("its counts are not in COCO's compressed form")
    if not len(codes):
        return codes
    places = np.arange(len(codes)) - np.repeat(ends - lengths, lengths)
    counts: Array = np.add.reduceat((codes & 31) << 5 * places, ends - lengths)
    counts -= (codes[ends - 1] >> 4 & 1) << 5 * lengths  # the last character has the sign
    counts[1::2], counts[2::2] = np.cumsum(counts[1::2]), np.cumsum(counts[2::2])
    return counts


def of_coco_polygon(points: Array, size: _Size) -> Array:
    """The edges of the pixels that pycocotools fills for (N, 2) vertices."""
    crossings = np.empty(_room_for(points, size), np.int64)
    count = _cross_columns((points * _FINE + 0.5).astype(np.int64), *size, crossings)
    return np.sort(crossings[:count])


@kernel("int64(int64[:, ::1], int64, int64, int64[::1])")
def _cross_columns(corners: Array, height: int, width: int, crossings: Array) -> int:
    """Note each place where the outline passes the middle of a column, and count them."""
    count = 0
    for side in range(len(corners)):
        start, end = corners[side], corners[(side + 1) % len(corners)]
        is_steep = abs(end[1] - start[1]) > abs(end[0] - start[0])
        along, across = (1, 0) if is_steep else (0, 1)
        if start[along] > end[along]:
            start, end = end, start
        length = end[along] - start[along]
        slope = (end[across] - start[across]) / max(length, 1)
        last_x = last_y = 0
        for step in range(length + 1):
            ahead, aside = start[along] + step, int(start[across] + slope * step + 0.5)
            x, y = (aside, ahead) if is_steep else (ahead, aside)
            column, rest = divmod(min(x, last_x), _FINE)
            if step and x != last_x and rest == _FINE // 2 and 0 <= column < width and count < len(crossings):
                row = min(max((min(y, last_y) + _FINE // 2) // _FINE, 0), height)
                crossings[count] = column * height + row
                count += 1
            last_x, last_y = x, y
    return count


def of_centres_in(points: Array, size: _Size) -> Array:
    """The edges of the pixels whose centres are inside a polygon of (N, 2) vertices, or on its outline."""
    _room_for(points, size)
    (height, width), starts = size, np.round(points * _SNAP) / _SNAP - 0.5
    (x0, y0), (x1, y1) = starts.T, np.roll(starts, -1, axis=0).T
    first, last = np.ceil(np.minimum(x0, x1)).clip(0), np.floor(np.maximum(x0, x1)).clip(max=width - 1)
    counts = (last - first + 1).clip(0).astype(np.int64)
    side = np.repeat(np.arange(len(counts)), counts)
    x = first[side] + np.arange(len(side)) - (np.cumsum(counts) - counts)[side]
    x0, y0, x1, y1 = x0[side], y0[side], x1[side], y1[side]
    is_upright = x0 == x1
    y = y0 + (x - x0) * (y1 - y0) / np.where(is_upright, 1, x1 - x0)
    other_end = np.where(is_upright, y1, y)

    def places(rows: Array) -> Array:
        return np.asarray(x * height + rows.clip(0, height), np.int64)

    tops, bottoms = places(np.ceil(np.minimum(y, other_end))), places(np.floor(np.maximum(y, other_end)) + 1)
    inside = np.sort(tops[x < np.maximum(x0, x1)])
    return united([inside, np.stack([tops, bottoms], axis=1).ravel()])


def _room_for(points: Array, size: _Size) -> int:
    """The most columns that a polygon's sides can cross. Raises Damage for one that cannot be meant for the image."""
    if not (np.abs(points) <= 4 * max(size)).all():
        raise Damage(f"a vertex of its polygon is far outside the image of {size[1]}x{size[0]}")
    room = int(np.abs(points - np.roll(points, 1, axis=0)).sum()) + 2 * len(points)
    if room > _MOST_CROSSINGS:
        raise Damage(f"its polygon is longer than the limit of {_MOST_CROSSINGS:,} pixels")
    return room


def united(parts: Sequence[Array]) -> Array:
    """The edges of the pixels that any part has. A part's runs may be empty, overlap and be in any order."""
    runs = np.concatenate([np.empty(0, np.int64), *parts]).reshape(-1, 2)
    starts, ends = np.sort(runs[runs[:, 0] < runs[:, 1]], axis=0).T
    gaps = np.flatnonzero(starts[1:] > ends[:-1])
    return np.sort(np.concatenate([starts[:1], ends[gaps], starts[gaps + 1], ends[-1:]]))


def box_of(edges: Array, height: int) -> tuple[int, int, int, int]:
    """The x, y, width and height of a mask that has a pixel."""
    (left, top), (right, bottom) = np.divmod(edges[::2], height), np.divmod(edges[1::2] - 1, height)
    low, high = (0, height - 1) if (left != right).any() else (top.min(), bottom.max())
    return int(left[0]), int(low), int(right[-1] - left[0] + 1), int(high - low + 1)
