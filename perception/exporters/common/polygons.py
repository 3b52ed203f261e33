"""Objects' outlines as polygons, from one pass over an id map, and the rectangles around them."""

import itertools
from collections import defaultdict
from collections.abc import Iterable, Sequence
from typing import NamedTuple

import numpy as np

from gtpipe._jit import kernel
from gtpipe.perception.labels.masks import InstanceMask
from gtpipe.perception.model.element_type import Array

# Bridges are sought among this many vertices a side, so that a shattered object takes linear time.
_MOST_COMPARED = 128


class Ring(NamedTuple):
    """One closed outline: of a part of an object, or of a hole in it."""

    points: Array
    """(N, 2) integers, x and y."""
    area: int
    """The pixels that it encloses. Negative for a hole."""


def outlines(mask: InstanceMask | None, wanted: Iterable[int], *, through_pixels: bool) -> dict[int, list[Ring]]:
    """The rings of each wanted id that has a pixel.

    They run along the pixels' edges, as COCO fills polygons; or through the outermost pixels, as OpenCV does.
    """
    found: dict[int, list[Ring]] = {}
    for ids, own in mask.layers(wanted) if mask else ():
        found |= _trace(ids, own, through_pixels)
    return found


def _trace(ids: Array, wanted: Iterable[int], through_pixels: bool) -> dict[int, list[Ring]]:
    padded = np.pad(ids, 1)
    is_top = padded != np.roll(padded, 1, axis=0)
    candidates = np.flatnonzero(is_top)
    starts = candidates[np.isin(padded.reshape(-1)[candidates], [id_ for id_ in wanted if id_ > 0])]
    # A ring has as many bottom edges as top edges, so up to four corners for each; a path turns twice at most at each.
    places, rings = np.empty(9 * len(starts), np.int64), np.empty((len(starts), 3), np.int64)
    count = _follow(padded.reshape(-1), padded.shape[1], starts, is_top.reshape(-1), through_pixels, places, rings)
    used = places[: rings[count - 1, 1] if count else 0]
    points = np.stack(np.divmod(used, padded.shape[1])[::-1], axis=1) - 1
    found, first = defaultdict(list), 0
    for id_, end, area in rings[:count].tolist():
        found[id_].append(Ring(points[first:end], area))
        first = end
    return found


@kernel("int64(int32[::1], int64, int64[::1], boolean[::1], boolean, int64[::1], int64[:, ::1])")
def _follow(
    ids: Array, width: int, starts: Array, is_new: Array, through_pixels: bool, places: Array, rings: Array
) -> int:
    """Walk each ring with the object on the right. A row of `rings` is its id, where its places end, and its area."""
    ahead, corner = (1, width, -1, -width), (1, width + 1, width, 0)
    count = used = 0
    for start in starts:
        if not is_new[start]:
            continue
        own, at, heading, area, last_move, first = ids[start], start, 0, 0, 0, used
        while True:
            if heading == 0:
                is_new[at] = False
                area -= at
            elif heading == 2:  # each bottom edge lies some whole lines below a top edge
                area += at + width
            move, turn = ahead[heading] + ahead[(heading - 1) & 3], -1
            if ids[at + move] != own:
                move, turn = ahead[heading], 0
                if ids[at + move] != own:
                    move, turn = 0, 1
            if (move != 0 and move != last_move) if through_pixels else turn != 0:
                places[used] = at if through_pixels else at + corner[heading]
                used, last_move = used + 1, move
            at, heading = at + move, (heading + turn) & 3
            if at == start and heading == 0:
                break
        if used == first:
            places[used] = start
            used += 1
        rings[count, 0], rings[count, 1], rings[count, 2] = own, used, area // width
        count += 1
    return count


def joined(rings: Sequence[Ring]) -> Array:
    """One ring that visits the others over bridges of no width, each from the nearest vertex that it has reached."""
    parts = sorted((ring.points for ring in rings), key=len, reverse=True)
    if len(parts) == 1:
        return parts[0]
    points = np.concatenate(parts)
    ends = np.cumsum([len(part) for part in parts]).tolist()
    # For each vertex that bridges start from, the way over them and back, with the last vertex first.
    detours: dict[int, list[int]] = defaultdict(list)
    for first, end in itertools.pairwise(ends):
        old, new = _sampled(0, first), _sampled(first, end)
        distances = np.square(points[old, None] - points[new]).sum(axis=2)
        here, there = np.unravel_index(distances.argmin(), distances.shape)
        shore, island = int(old[here]), int(new[there])
        detours[shore] += reversed([*range(island, end), *range(first, island), island, shore])
    order, waiting = [], list(reversed(range(ends[0])))
    while waiting:
        order.append(waiting.pop())
        waiting += detours.pop(order[-1], ())
    return points[order]


def _sampled(first: int, end: int) -> Array:
    """Evenly spread positions of a range, from the last."""
    return np.arange(end - 1, first - 1, (first - end) // _MOST_COMPARED)


def smallest_rectangle(rings: Sequence[Ring], size: tuple[int, int]) -> tuple[Array, bool]:
    """The corners of the smallest rectangle around the rings inside the image, and whether a smaller sticks out."""
    points = np.concatenate([ring.points for ring in rings])
    points = points[np.lexsort(points.T)]
    hull = np.empty((2 * len(points), 2), np.int64)
    hull = hull[: _convex_hull(np.ascontiguousarray(points), hull)]
    sides = np.vstack([[1, 0], np.diff(hull, axis=0)])
    along = sides / np.hypot(*sides.T)[:, None]
    axes = np.stack([along, along[:, ::-1] * [-1, 1]], axis=1)
    reach = axes @ hull.T
    low, high = reach.min(axis=2), reach.max(axis=2)
    corners = np.where(np.array([[0, 0], [1, 0], [1, 1], [0, 1]], bool), high[:, None], low[:, None]) @ axes
    areas = (high - low).prod(axis=1)
    fits = ((corners > -1e-6) & (corners < np.add(size[::-1], 1e-6))).all(axis=(1, 2))
    best = np.where(fits, areas, np.inf).argmin()
    return corners[best].clip(0, size[::-1]), bool(areas[best] > areas.min() + 1e-6)


@kernel("int64(int64[:, ::1], int64[:, ::1])")
def _convex_hull(points: Array, hull: Array) -> int:
    """Fill `hull` by Andrew's monotone chain over sorted points, and return its length. It ends where it began."""
    count, floor = 0, 1
    for step in range(2 * len(points) - 1):
        if step == len(points):
            floor = count
        at = step if step < len(points) else 2 * len(points) - 2 - step
        x, y = points[at, 0], points[at, 1]
        while count > floor:
            ax, ay, bx, by = hull[count - 2, 0], hull[count - 2, 1], hull[count - 1, 0], hull[count - 1, 1]
            if (bx - ax) * (y - ay) > (by - ay) * (x - ax):
                break
            count -= 1
        hull[count, 0], hull[count, 1] = x, y
        count += 1
    return count
