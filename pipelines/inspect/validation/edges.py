"""Measuring how well an image's edges follow an outline.

At each point of the outline, the contrast across it is held against the contrast a few pixels to either side. That
gives a fit from -1 to 1, which is about 0 for an image of something else, whatever its textures and its exposure.
"""

import dataclasses
import functools
import itertools
import math
from collections.abc import Iterable, Iterator
from dataclasses import dataclass

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.inspect.validation.findings import Problem
from gtpipe.pipelines.inspect.validation.labels import Mask

# Fits. On Unity's frames a mask has 0.4 to 0.7, and with the wrong image about 0.
UNRELATED, CONFIRMED, _GOOD, _EXACT = 0.06, 0.15, 0.3, 0.8
FEWEST_PIECES, _MOST_OBJECTS_SEARCHED = 4, 3
_LEAST_GAIN = 0.15
# The gain by chance of a mean of n independent pieces stays below this over the root of n.
_CHANCE_GAIN = 1.4
# Neighbouring points of a mask's outline say the same, so this many count as one piece.
_POINTS_A_PIECE = 4
_MIRRORS = {"left to right": (True, False), "top to bottom": (False, True), "both ways": (True, True)}
_MOST_POINTS, _MOST_SEARCHED, _FARTHEST_SHIFT = 1500, 400, 40
_MOST_SIDES, _POINTS_A_SIDE = 64, 48
# Contrast below this share of an image's range of values counts as none.
_FAINT = 0.03
_NO_EDGE = 0.12
# Neighbours whose distances differ by this share lie on different surfaces.
_JUMP = 0.1


@dataclass(frozen=True)
class Outline:
    """Points between two pixels: each is the left edge of a pixel or, if `is_top`, its top edge.

    A mask's outline has an edge at every point. A side of a box has one somewhere, so its points form one piece.
    """

    x: Array
    y: Array
    is_top: Array
    piece_length: int = 1

    @classmethod
    def of_mask(cls, mask: Mask) -> "Outline":
        return cls._of_pixels(*mask.boundaries, mask.ids.shape[1])

    @classmethod
    def of_distances(cls, logarithms: Array) -> "Outline":
        """The points where the distance jumps, and is not just that of a surface seen at a grazing angle."""
        found = []
        for axis in (1, 0):
            jumps = np.abs(np.diff(logarithms, axis=axis, prepend=logarithms.take([0], axis))).ravel()
            places, step = np.flatnonzero(jumps > _JUMP), 1 if axis else logarithms.shape[1]
            beside = np.maximum(jumps.take(places - step, mode="clip"), jumps.take(places + step, mode="clip"))
            found.append(places[jumps[places] > 3 * beside])
        return cls._of_pixels(found[0], found[1], logarithms.shape[1])

    @classmethod
    def _of_pixels(cls, lefts: Array, tops: Array, width: int) -> "Outline":
        y, x = np.divmod(np.concatenate([lefts, tops]), width)
        return cls(x, y, np.arange(len(x)) >= len(lefts))

    @classmethod
    def of_boxes(cls, edges: Array, size: tuple[int, int]) -> "Outline":
        """The sides of the largest boxes, apart from those on the image's border."""
        edges = edges[np.isfinite(edges).all(axis=1)].clip(0, size * 2).round()
        edges = edges[np.argsort(-np.prod(edges[:, 2:] - edges[:, :2], axis=1), kind="stable")][: _MOST_SIDES // 4]
        along = (np.arange(_POINTS_A_SIDE) + 0.5) / _POINTS_A_SIDE
        low, high = edges[:, [1, 0, 1, 0], None], edges[:, [3, 2, 3, 2], None]
        lengthwise, across = (low + (high - low) * along).astype(int), edges[..., None].astype(int)
        is_top = np.broadcast_to(np.array([False, True] * 2)[:, None], lengthwise.shape)
        is_kept = (edges > 0) & (edges < size * 2) & (high - low >= 4)[..., 0]
        x, y = np.where(is_top, lengthwise, across), np.where(is_top, across, lengthwise)
        return cls(x[is_kept].ravel(), y[is_kept].ravel(), is_top[is_kept].ravel(), _POINTS_A_SIDE)

    def __len__(self) -> int:
        """The number of pieces."""
        return len(self.x) // self.piece_length

    @property
    def is_dense(self) -> bool:
        return self.piece_length == 1

    @property
    def are_level(self) -> Array:
        """Whether each piece is horizontal."""
        return self.is_top[:: self.piece_length]

    def take(self, pieces: Array | slice) -> "Outline":
        x, y, is_top = (each.reshape(-1, self.piece_length)[pieces].ravel() for each in (self.x, self.y, self.is_top))
        return Outline(x, y, is_top, self.piece_length)

    def thinned(self, most: int = _MOST_POINTS) -> "Outline":
        """A sample of the pieces, for speed."""
        most = most if self.is_dense else most // 16
        if len(self) <= most:
            return self
        # Not at even steps, which could keep to one side of every object.
        return self.take(np.random.default_rng(0).choice(len(self), most, replace=False))

    def shifted(self, right: int, down: int) -> "Outline":
        return dataclasses.replace(self, x=self.x + right, y=self.y + down)

    def mirrored(self, size: tuple[int, int], across: bool, down: bool) -> "Outline":
        x = size[0] - self.x - self.is_top if across else self.x
        y = size[1] - self.y - ~self.is_top if down else self.y
        return dataclasses.replace(self, x=x, y=y)

    def is_apart_from(self, other: "Outline", reach: int) -> Array:
        """Whether each piece keeps more than `reach` pixels from the other outline."""
        return self.is_apart_from_keys(other.keys, reach)

    def is_apart_from_keys(self, keys: Array, reach: int) -> Array:
        """`is_apart_from`, given only the other outline's `keys`."""
        own = self._key()
        is_near = keys.searchsorted(own - reach) < keys.searchsorted(own + reach, "right")
        return np.asarray(~is_near.reshape(-1, self.piece_length).any(axis=1))

    def _key(self) -> Array:
        """Numbers that are close for points that lie side by side."""
        along, across = np.where(self.is_top, self.x, self.y), np.where(self.is_top, self.y, self.x)
        return np.asarray(((along.astype(np.int64) * 2 + self.is_top) << 24) + across)

    @functools.cached_property
    def keys(self) -> Array:
        """A number for each point, in order."""
        return np.sort(self._key())


class Edges:
    """An (H, W, C) image, whose contrast is measured only where it is asked for."""

    def __init__(self, pixels: Array) -> None:
        self.size = pixels.shape[1], pixels.shape[0]
        self._pixels = pixels.reshape(-1, pixels.shape[2])
        some = pixels[:: ceil_div(self.size[1], 64), :: ceil_div(self.size[0], 64)].astype(np.float32)
        some = some[np.isfinite(some)]
        spread = float(np.ptp(some)) if some.size else 0.0
        self.faint = max(_FAINT * spread, 3 if pixels.dtype == np.uint8 else 1e-6)

    def fit(self, outline: Outline, blur: int) -> Array:
        """The fit of each piece. `blur` is how far an edge may reach to either side, in pixels."""
        return self._fits(outline, blur, np.zeros(1, int))[:, 0]

    def is_flat(self, outline: Outline, blur: int) -> Array:
        """Whether each piece has no more contrast than noise has."""
        is_faint = self._contrasts(outline, blur, np.zeros(1, int))[:, 0] < 2 * self.faint
        return np.asarray(is_faint & (self.fit(outline, blur) < _NO_EDGE))

    def best_shift(self, outline: Outline, blur: int) -> tuple[int, int]:
        """How far right and down the outline fits best. Each direction is searched with the points that can tell."""
        outline, shift = outline.thinned(_MOST_SEARCHED), [0, 0]
        offsets = np.arange(-_FARTHEST_SHIFT, _FARTHEST_SHIFT + 1)
        for axis in (0, 1, 0):
            across = outline.take(outline.are_level == axis).shifted(shift[0] * axis, shift[1] * (1 - axis))
            if len(across):
                fits = self._fits(across, blur, offsets).mean(axis=0)
                # A sharp edge fits at several offsets, of which the middle one is right.
                shift[axis] = int(offsets[np.argmax(fits + 0.1 * np.convolve(fits, [1, 0, 1], "same"))])
            if axis and not shift[1]:
                break
        return shift[0], shift[1]

    def _fits(self, outline: Outline, blur: int, offsets: Array) -> Array:
        """(pieces, offsets): the fit when a piece is moved across itself by each offset."""
        wanted, places = np.unique(offsets + np.array([[0], [-1], [1]]) * (2 * blur + 2), return_inverse=True)
        own, before, after = np.moveaxis(self._contrasts(outline, blur, wanted)[:, places.reshape(3, -1)], 1, 0)
        # One side of a box's edge is the object, whose outline crosses every line there.
        beside = (before + after) / 2 if outline.is_dense else np.minimum(before, after)
        return np.asarray((own - beside) / (own + beside + self.faint))

    def _contrasts(self, outline: Outline, blur: int, offsets: Array) -> Array:
        """(pieces, offsets): the highest contrast across each piece."""
        wanted, places = np.unique([offsets + blur, offsets - blur - 1], return_inverse=True)
        x = (outline.x + wanted[:, None] * ~outline.is_top).clip(0, self.size[0] - 1)
        y = (outline.y + wanted[:, None] * outline.is_top).clip(0, self.size[1] - 1)
        values = self._pixels.take(y * self.size[0] + x, axis=0).astype(np.float32)
        first, second = values[places.reshape(2, -1)]
        highest = functools.reduce(np.fmax, np.moveaxis(np.abs(first - second), 2, 0), np.float32(0))
        return np.asarray(highest.reshape(len(offsets), len(outline), outline.piece_length).max(axis=2).T)

    def is_blank(self, rows: slice, columns: slice) -> bool:
        """Whether this part of the image has one colour but for noise."""
        part = self._pixels.reshape(self.size[1], self.size[0], -1)[rows, columns]
        return bool(part.size) and all(np.ptp(plane) < 2 * self.faint for plane in np.moveaxis(part, 2, 0))


class Alignment:
    """How well the edges of one column follow the outline that the column `labels` gives."""

    def __init__(
        self, check: str, column: Column, edges: Edges, labels: str, whole: Outline, pixel_scale: float = 1
    ) -> None:
        self.check, self.column, self.edges, self.labels, self.whole = check, column, edges, labels, whole
        self.pixel_scale, self.blur, self.outline = pixel_scale, math.ceil(pixel_scale / 2), whole.thinned()
        self.fits = self.of(self.outline)
        self.mirrored = {way: self.of(self.outline.mirrored(edges.size, *axes)) for way, axes in _MIRRORS.items()}
        self.is_reported = False

    def of(self, outline: Outline) -> Array:
        """The fit of each piece of another outline."""
        return self.edges.fit(outline, self.blur)

    def pieces(self, count: int) -> float:
        """How many independent measurements `count` fits are."""
        return count / (_POINTS_A_PIECE * self.pixel_scale) if self.whole.is_dense else count

    def is_confirmed(self) -> bool:
        """Whether the outline fits better than chance can make it."""
        count = self.pieces(len(self.fits))
        least = CONFIRMED if self.whole.is_dense else CONFIRMED + _CHANCE_GAIN / 3 / math.sqrt(count or 1)
        return count >= FEWEST_PIECES and bool(self.fits.mean() >= least)

    def is_beaten(self, own: Array, others: Array, is_best_of_many: bool = False) -> bool:
        """Whether the other fits of the same pieces are good, and better than chance can make them."""
        if (count := self.pieces(len(own))) < FEWEST_PIECES:
            return False
        chance = _CHANCE_GAIN / math.sqrt(count)
        # Among an image's clutter, a short outline finds some edges anywhere.
        least = CONFIRMED + chance * (1.25 if is_best_of_many else 0.5) * (1.6 if self.whole.is_dense else 1)
        gain = max(chance if is_best_of_many else 0.8 * chance, _LEAST_GAIN)
        return bool(others.mean() >= min(least, _EXACT) and others.mean() - own.mean() >= gain)

    def problem(self, how: str, instance_id: int | None = None) -> Problem:
        return Problem(f"Its edges do not lie where '{self.labels}' says: {how}.", self.column, instance_id)

    def if_mirrored(self) -> Iterator[Problem]:
        """Find the ways in which the mirrored outline fits clearly better."""
        for way, others in self.mirrored.items():
            if self.is_beaten(self.fits, others):
                yield self.problem(f"the labels fit when they are mirrored {way}")

    def if_shifted(self) -> Iterator[Problem]:
        """Find a shift with which the outline fits clearly better."""
        if not _may_be_shifted(self.outline, self.fits, _GOOD if self.whole.is_dense else _EXACT):
            return
        shift = self.edges.best_shift(self.outline, self.blur)
        is_moved = np.abs(np.where(self.outline.are_level, shift[1], shift[0])) > self.blur
        if not is_moved.any():
            return
        others = self.of(self.outline.shifted(*shift))
        # A shift along an edge gains nothing. Those pieces may be left out, as long as they still fit.
        are_kept = is_moved if others.mean() >= 0.8 * others[is_moved].mean() else slice(None)
        if any(self.is_beaten(self.fits[part], others[part], is_best_of_many=True) for part in (slice(None), are_kept)):
            yield self.problem(f"the labels fit {_shift_text(*shift)}")

    def displaced(self, objects: Iterable[tuple[int, Outline, Array]]) -> Iterator[Problem]:
        """Find objects that are not seen in their place, while the image has their shape where no label is."""
        fewest = 3 * FEWEST_PIECES if self.whole.is_dense else FEWEST_PIECES
        suspects = (
            (id_, outline)
            for id_, outline, fits in objects
            if self.pieces(len(fits)) >= fewest and _may_be_shifted(outline, fits, CONFIRMED)
        )
        for id_, outline in itertools.islice(suspects, _MOST_OBJECTS_SEARCHED):
            shift = self.edges.best_shift(outline, self.blur)
            moved = outline.shifted(*shift)
            others, is_new = self.of(moved), moved.is_apart_from(self.whole, self.blur)
            is_exact = others.mean() >= _EXACT and (outline.is_dense or others.min() >= _EXACT)
            if is_exact and is_new.mean() >= 0.25 and self.edges.is_flat(outline.take(is_new), self.blur).mean() >= 0.4:
                yield self.problem(f"this object lies {_shift_text(*shift)}", id_)


def _may_be_shifted(outline: Outline, fits: Array, good: float) -> bool:
    """Whether the upright or the level pieces fit badly. They are judged apart: a shift along an edge does not show."""
    return any(len(part) and part.mean() < good for part in (fits[outline.are_level], fits[~outline.are_level]))


def _shift_text(right: int, down: int) -> str:
    ways = (abs(right), "to the right" if right > 0 else "to the left"), (abs(down), "lower" if down > 0 else "higher")
    return " and ".join(f"{count} {'pixels' if count > 1 else 'pixel'} {way}" for count, way in ways if count)
