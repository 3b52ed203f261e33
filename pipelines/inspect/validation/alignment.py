"""Images, depth and normals against the outlines that the labels give.

An object may be hard to see, so weak edges alone prove little. A fault is reported where the labels fit much better
elsewhere, or where an outline that is long enough has no edges at all.
"""

import math
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np

from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.inspect.validation.edges import Edges, Outline
from gtpipe.pipelines.inspect.validation.findings import Finding
from gtpipe.pipelines.inspect.validation.frame import Frame
from gtpipe.pipelines.inspect.validation.labels import Mask, Objects
from gtpipe.pipelines.inspect.validation.pixels import channels_last, pixel_extent

IMAGE_CHECK, _DEPTH_CHECK = "image_misses_labels", "depth_misses_object"
# Fits, as `edges` measures them. On Unity's frames a mask has 0.4 to 0.7, and with the wrong image about 0.
_UNRELATED, _CONFIRMED, _GOOD, _EXACT = 0.06, 0.15, 0.3, 0.8
_LEAST_GAIN = 0.15
# The chance gain of a mean of n independent pieces stays below this over the root of n.
_CHANCE_GAIN = 1.4
# Neighbouring points of a mask's outline say the same, so this many count as one piece.
_POINTS_A_PIECE = 4
_FEWEST_PIECES, _SHORT, _LONG = 4, 15, 200
_MOST_OBJECTS_SEARCHED = 3
# In pixels, for an image that is out of focus.
_BLURS = 3, 8
MIRRORS = {"left to right": (True, False), "top to bottom": (False, True), "both ways": (True, True)}


@dataclass
class Pair:
    """An image, and an outline that its edges should follow."""

    check: str
    column: str
    edges: Edges
    labels: str
    """The column that the outline is of."""
    whole: Outline
    grain: float
    is_reported: bool = False

    def __post_init__(self) -> None:
        self.blur = math.ceil(self.grain / 2)
        self.outline = self.whole.thinned()
        self.fits = self.fit(self.outline)
        self.mirrored = {
            name: self.fit(self.outline.mirrored(self.edges.size, *ways)) for name, ways in MIRRORS.items()
        }

    def fit(self, outline: Outline) -> Array:
        return self.edges.fit(outline, self.blur)

    def pieces(self, count: int) -> float:
        """How many independent measurements `count` fits are."""
        return count / (_POINTS_A_PIECE * self.grain) if self.whole.is_dense else count

    def is_beaten(self, own: Array, others: Array, is_best_of_many: bool = False) -> bool:
        """Whether the other fits of the same pieces are good, and better than chance can make them."""
        if (count := self.pieces(len(own))) < _FEWEST_PIECES:
            return False
        chance = _CHANCE_GAIN / math.sqrt(count)
        # Among an image's clutter, a short outline finds some edges anywhere.
        least = _CONFIRMED + chance * (1.25 if is_best_of_many else 0.5) * (1.6 if self.whole.is_dense else 1)
        gain = max(chance if is_best_of_many else 0.8 * chance, _LEAST_GAIN)
        return bool(others.mean() >= min(least, _EXACT) and others.mean() - own.mean() >= gain)

    def finding(self, problem: str, instance_id: int | None = None) -> Finding:
        message = f"Its edges do not lie where '{self.labels}' says: {problem}."
        return Finding(self.check, message, "error", self.column, instance_id)


def aligned(frame: Frame, pairs: list[Pair]) -> Iterator[Finding]:
    """Adds what it compares to `pairs`, to be held against the neighbouring captures."""
    if not (frame.size and frame.is_one_view):
        return
    masks = [*frame.instance_masks, *frame.semantic_masks][:1]
    maps = list(_maps(frame)) if not frame.applied.has_depth_noise else []
    for column, pixels in [each for each in frame.photos if not frame.is_wrong(each[0])]:
        edges = Edges(pixels)
        tests = []
        for mask in masks:
            pair = Pair(IMAGE_CHECK, column.name, edges, mask.column.name, Outline.of_mask(mask), frame.grain)
            tests.append((pair, _dense(frame, pair, mask)))
        for depth, values in [each for each in maps if each[0].kind != kinds.NORMAL and not masks][:1]:
            pair = Pair(IMAGE_CHECK, column.name, edges, depth.name, Outline.of_distances(values[..., 0]), 1)
            # Without a mask, nothing tells how much a step has enlarged the pixels.
            tests += [] if frame.applied.is_scaled else [(pair, _dense(frame, pair, None))]
        if not frame.instance_masks:
            tests += _box_tests(frame, column, edges)
        yield from _first_fault(frame, tests, pairs)
    for mask in masks:
        for column, values in maps:
            pair = Pair(_DEPTH_CHECK, column.name, Edges(values), mask.column.name, Outline.of_mask(mask), frame.grain)
            # An object may lie flat on another, so here a lack of edges is no fault.
            yield from _first_fault(frame, [(pair, _elsewhere(pair))], pairs)


def _maps(frame: Frame) -> Iterator[tuple[Column, Array]]:
    """Distances, as logarithms with the sky behind all, and normals."""
    for column, values in frame.of_kind(kinds.DEPTH, kinds.RANGE, kinds.NORMAL):
        if frame.has_finding(column):
            continue
        if column.kind != kinds.NORMAL:
            has_surface = (values > 0) & np.isfinite(values)
            sky = 2 * values.max(where=has_surface, initial=1e-3)
            values = np.log(np.where(has_surface, values, sky), dtype=np.float32)
        yield column, channels_last(column, values)


def _first_fault(frame: Frame, tests: list[tuple[Pair, Iterator[Finding]]], pairs: list[Pair]) -> Iterator[Finding]:
    pairs += [pair for pair, _ in tests]
    for pair, findings in tests:
        if finding := next(findings, None):
            pair.is_reported = True
            frame.mark_checked(pair.check)
            yield finding
            return
    for pair, _ in tests:
        count = pair.pieces(len(pair.fits))
        least = _CONFIRMED if pair.whole.is_dense else _CONFIRMED + _CHANCE_GAIN / 3 / math.sqrt(count or 1)
        if count >= _FEWEST_PIECES and pair.fits.mean() >= least:
            frame.mark_checked(pair.check)


def _elsewhere(pair: Pair) -> Iterator[Finding]:
    yield from _mirrored(pair)
    yield from _shifted(pair)


def _mirrored(pair: Pair) -> Iterator[Finding]:
    for name, fits in pair.mirrored.items():
        if pair.is_beaten(pair.fits, fits):
            yield pair.finding(f"the labels fit when they are mirrored {name}")


def _shifted(pair: Pair) -> Iterator[Finding]:
    if _may_be_shifted(pair.outline, pair.fits, _GOOD if pair.whole.is_dense else _EXACT):
        shift = pair.edges.best_shift(pair.outline, pair.blur)
        others = pair.fit(pair.outline.shifted(*shift))
        is_moved = np.abs(np.where(pair.outline.are_level, shift[1], shift[0])) > pair.blur
        if not is_moved.any():
            return
        # A shift along an edge gains nothing. Those pieces may be left out, as long as they still fit.
        are_kept = is_moved if others.mean() >= 0.8 * others[is_moved].mean() else slice(None)
        if any(pair.is_beaten(pair.fits[part], others[part], is_best_of_many=True) for part in (slice(None), are_kept)):
            yield pair.finding(f"the labels fit {_shift_text(*shift)}")


def _may_be_shifted(outline: Outline, fits: Array, good: float) -> bool:
    """A shift along an edge does not show, so the upright and the level pieces are judged apart."""
    return any(len(part) and part.mean() < good for part in (fits[outline.are_level], fits[~outline.are_level]))


def _dense(frame: Frame, pair: Pair, mask: Mask | None) -> Iterator[Finding]:
    yield from _elsewhere(pair)
    if _has_no_edges(frame, pair):
        yield pair.finding("it has no more contrast on the outlines than beside them")
    if mask and mask.column.kind == kinds.INSTANCE and not frame.applied.is_scaled:
        outline = pair.outline
        sides = mask.ids[outline.y, outline.x], mask.ids[outline.y - outline.is_top, outline.x - ~outline.is_top]
        largest = sorted((id_ for id_ in mask.counts if id_ > 0), key=mask.counts.__getitem__, reverse=True)
        objects = ((id_, (sides[0] == id_) | (sides[1] == id_)) for id_ in largest)
        yield from _displaced(pair, ((id_, outline.take(own), pair.fits[own]) for id_, own in objects))


def _has_no_edges(frame: Frame, pair: Pair) -> bool:
    """A few objects may blend with their like, so a short outline must lie where the image is plain."""
    count = pair.pieces(len(pair.fits))
    if count < _SHORT or frame.applied.is_degraded or pair.fits.mean() >= _UNRELATED:
        return False
    if any(pair.edges.fit(pair.outline, pair.blur * blur).mean() >= _CONFIRMED for blur in _BLURS):
        return False
    is_long = count >= _LONG and len(pair.whole) >= 2 * sum(pair.edges.size) * pair.grain
    return is_long or (not frame.applied.is_scaled and pair.edges.is_flat(pair.outline, 1).mean() > 0.6)


def _displaced(pair: Pair, objects: Iterator[tuple[int, Outline, Array]]) -> Iterator[Finding]:
    """Single objects that the image does not show in their place, while it has their very shape where no label is."""
    searched = 0
    for id_, outline, fits in objects:
        if pair.pieces(len(fits)) < (_FEWEST_PIECES * 3 if outline.is_dense else _FEWEST_PIECES):
            continue
        if searched < _MOST_OBJECTS_SEARCHED and _may_be_shifted(outline, fits, _CONFIRMED):
            searched += 1
            moved = outline.shifted(*(shift := pair.edges.best_shift(outline, pair.blur)))
            others, is_new = pair.fit(moved), moved.is_apart_from(pair.whole, pair.blur)
            is_exact = others.mean() >= _EXACT and (outline.is_dense or others.min() >= _EXACT)
            is_absent = is_new.mean() >= 0.25 and pair.edges.is_flat(outline.take(is_new), pair.blur).mean() >= 0.4
            if is_exact and is_absent:
                yield pair.finding(f"this object lies {_shift_text(*shift)}", id_)


def _box_tests(frame: Frame, column: Column, edges: Edges) -> list[tuple[Pair, Iterator[Finding]]]:
    """Those of the 2D boxes, or else of the extents of the 3D boxes, or else of those of the keypoints."""
    assert frame.size
    candidates = [
        *((each, each.edges) for each in frame.lists(kinds.BOXES2D)),
        *((each.objects, each.edges) for each in frame.boxes3d),
        *((each, _extents_of_joints(frame, each)) for each in frame.lists(kinds.KEYPOINTS)),
    ]
    tests = []
    for objects, boxes in [each for each in candidates if each[0].column.kind == candidates[0][0].column.kind]:
        # The extent of keypoints is no outline: it can show a fault, but confirms nothing.
        outline = Outline.of_boxes(boxes[:0] if objects.column.kind == kinds.KEYPOINTS else boxes, frame.size)
        pair = Pair(IMAGE_CHECK, column.name, edges, objects.column.name, outline, 1)
        tests.append((pair, _boxes(frame, pair, objects, boxes)))
    return tests


def _extents_of_joints(frame: Frame, objects: Objects) -> Array:
    """With a margin that takes in the outline of the body."""
    extents = np.full((len(objects.ids), 4), np.nan)
    for at, id_ in enumerate(objects.ids):
        joints = frame.joints[objects.column.name][id_]
        if len(places := joints.places[joints.is_visible]) > 1:
            margin = np.ptp(places, axis=0).max() / 4
            extents[at] = *(places.min(axis=0) - margin), *(places.max(axis=0) + margin)
    return extents


def _boxes(frame: Frame, pair: Pair, objects: Objects, boxes: Array) -> Iterator[Finding]:
    assert frame.size
    yield from _mirrored(pair)
    # A step may leave a box larger than its object, or with none of the object in it.
    if frame.applied.is_processed:
        return
    yield from _shifted(pair)
    if frame.applied.is_degraded:
        return
    if objects.column.kind == kinds.BOXES2D and (frame.capture.source_capture or objects.column.tight):
        is_flat = np.all([pair.edges.is_flat(pair.outline, blur) for blur in (1, _BLURS[0])], axis=0)
        if is_flat.sum() >= max(_FEWEST_PIECES, len(is_flat) / 2):
            yield pair.finding(f"{is_flat.sum()} of {len(is_flat)} sides of the boxes touch no edge")
        order = np.argsort(-np.prod(boxes[:, 2:] - boxes[:, :2], axis=1))[: 4 * _MOST_OBJECTS_SEARCHED]
        outlines = ((objects.ids[at], Outline.of_boxes(boxes[[at]], frame.size)) for at in order)
        yield from _displaced(pair, ((id_, each, pair.fit(each)) for id_, each in outlines))
    is_large = (boxes[:, 2:] - boxes[:, :2] >= 8).all(axis=1) & np.isfinite(boxes).all(axis=1)
    is_blank = [pair.edges.is_blank(*pixel_extent(each, 2, frame.size)) for each in boxes[is_large]]
    if sum(is_blank) > len(is_blank) / 2:
        yield pair.finding("it is blank where the objects should be")


def _shift_text(right: int, down: int) -> str:
    ways = (right, "to the right" if right > 0 else "to the left"), (down, "lower" if down > 0 else "higher")
    return " and ".join(f"{abs(count)} pixel{'s' * (abs(count) > 1)} {way}" for count, way in ways if count)
