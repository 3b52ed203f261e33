"""Turning the contours that Ultralytics traces around its masks back into those masks.

A contour's vertices are the top-left corners of a mask's outermost pixels, at the model's resolution. Filled as a plain
polygon, it would lack one such pixel on the right and below, which is much of a small object.
"""

from collections.abc import Sequence

import numpy as np

from gtpipe.perception.labels import run_lengths
from gtpipe.perception.model.element_type import Array

# In pixels. The files have six digits.
_ROUNDING = 0.03
# The other sides join a mask's parts, or were cut off at the frame's edge.
_LEAST_TRACED = 0.75
_FEWEST_PIXELS, _MOST_PIXELS = 32, 1 << 14


def pixel_side(polygons: Sequence[Array], size: tuple[int, int]) -> float | None:
    """The side of the model's pixels, in those of the frame, if the polygons of a capture were traced on some."""
    sides = np.abs(np.concatenate([np.diff(each, axis=0) for each in polygons]))
    short, long = np.sort(sides[sides.max(axis=1) > _ROUNDING]).T
    is_straight, is_diagonal = short < _ROUNDING, long - short < _ROUNDING
    if not is_diagonal.any() or (is_straight | is_diagonal).mean() < _LEAST_TRACED:
        return None
    # Nearly every diagonal side of a contour is one pixel long. A straight one may be shorter only at the edge.
    count = round(max(size) / float(long[np.abs(long - long[is_diagonal].min()) < _ROUNDING].mean()))
    return max(size) / count if _FEWEST_PIXELS <= count <= _MOST_PIXELS else None


def filled(polygon: Array, side: float | None, size: tuple[int, int]) -> Array:
    """A polygon's mask, as `run_lengths` has it. It is a contour if its vertices lie on pixels with that side."""
    # An export's outline goes through the centres of the frame's own pixels, however long its diagonal sides are.
    if side and not np.allclose(polygon % 1, 0.5, atol=_ROUNDING):
        is_uncut = ((polygon > _ROUNDING) & (polygon < np.subtract(size[::-1], _ROUNDING))).all(axis=1)
        steps = np.abs(np.diff(polygon[is_uncut], axis=0)) / side
        # The model's pixels are only nearly square, since a letterbox rounds its sides.
        if np.allclose(steps, np.rint(steps), rtol=0.005, atol=0.1):
            return _of_contour(polygon, side, size)
    return run_lengths.of_centres_in(polygon, size)


def _of_contour(contour: Array, side: float, size: tuple[int, int]) -> Array:
    origin = contour.min(axis=0)
    cells = np.rint((contour - origin) / side)
    # With a blank row below, no run goes on into the next column.
    width, height = (cells.max(axis=0) + np.array([1, 2])).astype(int).tolist()
    columns, rows = np.divmod(run_lengths.of_centres_in(cells + 0.5, (height, width)).reshape(-1, 2), height)
    # Where each of the model's columns and rows starts among the frame's.
    lefts, tops = (
        np.ceil(start + side * np.arange(count + 1) - 0.5 - _ROUNDING).clip(0, limit).astype(np.int64)
        for start, count, limit in zip(origin, (width, height), size[::-1], strict=True)
    )
    repeats = np.diff(lefts)[columns[:, 0]]
    runs = np.repeat(np.arange(len(repeats)), repeats)
    x = lefts[columns[runs, 0]] + np.arange(len(runs)) - runs.searchsorted(runs)
    return run_lengths.united([(x[:, None] * size[0] + tops[rows[runs]]).ravel()])
