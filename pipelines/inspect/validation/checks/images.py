"""Checks that the edges of images, depth and normals follow the outlines that the labels give.

An object may be hard to see, so weak edges alone prove little. A fault is reported where the labels fit much better
elsewhere, or where an outline that is long enough has no edges at all.
"""

import itertools
from collections.abc import Iterable, Iterator

import numpy as np

from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.inspect.validation.edges import (
    CONFIRMED,
    EXACT,
    FEWEST_PIECES,
    GOOD,
    UNRELATED,
    Alignment,
    Edges,
    Outline,
)
from gtpipe.pipelines.inspect.validation.findings import CHECKED, Problem, Results
from gtpipe.pipelines.inspect.validation.frame import Frame
from gtpipe.pipelines.inspect.validation.labels import Mask, ObjectList, channels_last, pixel_extent

IMAGE_CHECK, DEPTH_CHECK = "image_misses_labels", "depth_misses_object"
# Lengths of an outline, in independent pieces.
_SHORT, _LONG = 15, 200
_MOST_OBJECTS_SEARCHED = 3
# In pixels, for an image that is out of focus.
_BLURS = 3, 8

_Test = tuple[Alignment, Iterator[Problem]]
"""A measurement, and the problems that follow from it. They are worked out only when they are asked for."""


def image_edges(frame: Frame) -> Results:
    """An image's edges follow the mask or else the depth and, without an instance mask, the boxes."""
    masks = [*frame.instance_masks, *frame.semantic_masks][:1]
    for column, pixels in frame.images if frame.is_one_view else ():
        if (column.name, None) in frame.capture.wrong:
            continue
        edges, tests = Edges(pixels), []
        for mask in masks:
            fit = Alignment(IMAGE_CHECK, column, edges, mask.column.name, Outline.of_mask(mask), frame.pixel_scale)
            tests.append((fit, _dense_problems(frame, fit, mask)))
        # Without a mask, nothing tells how much a step has enlarged the pixels.
        if not (masks or frame.applied.is_scaled):
            for depth, values in itertools.islice(_maps(frame, kinds.DEPTH, kinds.RANGE), 1):
                fit = Alignment(IMAGE_CHECK, column, edges, depth.name, Outline.of_distances(values[..., 0]))
                tests.append((fit, _dense_problems(frame, fit, None)))
        if not frame.instance_masks:
            tests += _box_tests(frame, column, edges)
        yield from _first_problem(frame, tests)


def depth_edges(frame: Frame) -> Results:
    """The mask fits the edges of depth and normals nowhere better. Objects may lie flat, so edges may be absent."""
    for mask in [*frame.instance_masks, *frame.semantic_masks][:1] if frame.is_one_view else ():
        for column, values in _maps(frame, kinds.DEPTH, kinds.RANGE, kinds.NORMAL):
            outline = Outline.of_mask(mask)
            fit = Alignment(DEPTH_CHECK, column, Edges(values), mask.column.name, outline, frame.pixel_scale)
            yield from _first_problem(frame, [(fit, itertools.chain(_mirrored(fit), _shifted(fit)))])


def _maps(frame: Frame, *wanted: Kind) -> Iterator[tuple[Column, Array]]:
    """The sound columns of these kinds. Distances become logarithms, with the sky behind all."""
    for column, values in () if frame.applied.has_depth_noise else frame.of_kind(*wanted):
        if any(name == column.name for name, _ in frame.capture.wrong):
            continue
        if column.kind != kinds.NORMAL:
            has_surface = (values > 0) & np.isfinite(values)
            sky = 2 * values.max(where=has_surface, initial=1e-3)
            values = np.log(np.where(has_surface, values, sky), dtype=np.float32)
        yield column, channels_last(column, values)


def _first_problem(frame: Frame, tests: list[_Test]) -> Results:
    """Report at most one problem. The capture counts as checked only if its edges refute or confirm the labels."""
    frame.alignments += [fit for fit, _ in tests]
    for fit, problems in tests:
        if problem := next(problems, None):
            fit.is_reported = True
            yield from (CHECKED, problem)
            return
    if any(fit.is_confirmed() for fit, _ in tests):
        yield CHECKED


def _mirrored(fit: Alignment) -> Iterator[Problem]:
    for way, others in fit.mirrored.items():
        if fit.is_beaten(fit.fits, others):
            yield fit.problem(f"the labels fit when they are mirrored {way}")


def _shifted(fit: Alignment) -> Iterator[Problem]:
    if not _may_be_shifted(fit.outline, fit.fits, GOOD if fit.whole.is_dense else EXACT):
        return
    shift = fit.edges.best_shift(fit.outline, fit.blur)
    is_moved = np.abs(np.where(fit.outline.are_level, shift[1], shift[0])) > fit.blur
    if not is_moved.any():
        return
    others = fit.of(fit.outline.shifted(*shift))
    # A shift along an edge gains nothing. Those pieces may be left out, as long as they still fit.
    are_kept = is_moved if others.mean() >= 0.8 * others[is_moved].mean() else slice(None)
    if any(fit.is_beaten(fit.fits[part], others[part], is_best_of_many=True) for part in (slice(None), are_kept)):
        yield fit.problem(f"the labels fit {_shift_text(*shift)}")


def _may_be_shifted(outline: Outline, fits: Array, good: float) -> bool:
    """Whether the upright or the level pieces fit badly. They are judged apart: a shift along an edge does not show."""
    return any(len(part) and part.mean() < good for part in (fits[outline.are_level], fits[~outline.are_level]))


def _dense_problems(frame: Frame, fit: Alignment, mask: Mask | None) -> Iterator[Problem]:
    """The problems of an outline that has an edge at every point."""
    yield from _mirrored(fit)
    yield from _shifted(fit)
    if _has_no_edges(frame, fit):
        yield fit.problem("it has no more contrast on the outlines than beside them")
    if mask and mask.column.kind == kinds.INSTANCE and not frame.applied.is_scaled:
        outline = fit.outline
        sides = mask.ids[outline.y, outline.x], mask.ids[outline.y - outline.is_top, outline.x - ~outline.is_top]
        largest = sorted((id_ for id_ in mask.counts if id_ > 0), key=mask.counts.__getitem__, reverse=True)
        objects = ((id_, (sides[0] == id_) | (sides[1] == id_)) for id_ in largest)
        yield from _displaced(fit, ((id_, outline.take(own), fit.fits[own]) for id_, own in objects))


def _has_no_edges(frame: Frame, fit: Alignment) -> bool:
    """A few objects may blend with their like, so a short outline must also lie where the image is plain."""
    count = fit.pieces(len(fit.fits))
    if count < _SHORT or frame.applied.is_degraded or fit.fits.mean() >= UNRELATED:
        return False
    if any(fit.edges.fit(fit.outline, fit.blur * blur).mean() >= CONFIRMED for blur in _BLURS):
        return False
    is_long = count >= _LONG and len(fit.whole) >= 2 * sum(fit.edges.size) * fit.pixel_scale
    return is_long or (not frame.applied.is_scaled and fit.edges.is_flat(fit.outline, 1).mean() > 0.6)


def _displaced(fit: Alignment, objects: Iterable[tuple[int, Outline, Array]]) -> Iterator[Problem]:
    """Find single objects that the image does not show in their place, while it has their shape where no label is."""
    fewest = 3 * FEWEST_PIECES if fit.whole.is_dense else FEWEST_PIECES
    suspects = (
        (id_, outline)
        for id_, outline, fits in objects
        if fit.pieces(len(fits)) >= fewest and _may_be_shifted(outline, fits, CONFIRMED)
    )
    for id_, outline in itertools.islice(suspects, _MOST_OBJECTS_SEARCHED):
        shift = fit.edges.best_shift(outline, fit.blur)
        moved = outline.shifted(*shift)
        others, is_new = fit.of(moved), moved.is_apart_from(fit.whole, fit.blur)
        is_exact = others.mean() >= EXACT and (outline.is_dense or others.min() >= EXACT)
        if is_exact and is_new.mean() >= 0.25 and fit.edges.is_flat(outline.take(is_new), fit.blur).mean() >= 0.4:
            yield fit.problem(f"this object lies {_shift_text(*shift)}", id_)


def _box_tests(frame: Frame, image: Column, edges: Edges) -> Iterator[_Test]:
    """Test the 2D boxes, or else the extents of the 3D boxes, or else those of the keypoints."""
    for objects in frame.lists(kinds.BOXES2D) or frame.boxes3d or frame.lists(kinds.KEYPOINTS):
        has_joints = objects.column.kind == kinds.KEYPOINTS
        boxes = _extents_of_joints(objects) if has_joints else objects.edges
        # The extent of keypoints is no outline: it can show a fault, but confirms nothing.
        outline = Outline.of_boxes(boxes[:0] if has_joints else boxes, frame.size)
        fit = Alignment(IMAGE_CHECK, image, edges, objects.column.name, outline)
        yield fit, _box_problems(frame, fit, objects, boxes)


def _extents_of_joints(objects: ObjectList) -> Array:
    """The edges of each object's visible joints, with a margin that takes in the outline of the body."""
    extents = np.full((len(objects.ids), 4), np.nan)
    for id_, joints in objects.joints.items():
        if len(places := joints.places[joints.is_visible]) > 1:
            margin = np.ptp(places, axis=0).max() / 4
            extents[objects.places[id_]] = *(places.min(axis=0) - margin), *(places.max(axis=0) + margin)
    return extents


def _box_problems(frame: Frame, fit: Alignment, objects: ObjectList, boxes: Array) -> Iterator[Problem]:
    yield from _mirrored(fit)
    # A step may leave a box larger than its object, or with none of the object in it.
    if frame.applied.is_processed:
        return
    yield from _shifted(fit)
    if frame.applied.is_degraded:
        return
    sizes = boxes[:, 2:] - boxes[:, :2]
    if objects.column.kind == kinds.BOXES2D and (frame.is_unitys or objects.column.tight):
        is_flat = fit.edges.is_flat(fit.outline, 1) & fit.edges.is_flat(fit.outline, _BLURS[0])
        if is_flat.sum() >= max(FEWEST_PIECES, len(is_flat) / 2):
            yield fit.problem(f"{is_flat.sum()} of {len(is_flat)} sides of the boxes touch no edge")
        largest = np.argsort(-sizes.prod(axis=1))[: 4 * _MOST_OBJECTS_SEARCHED]
        outlines = ((objects.ids[at], Outline.of_boxes(boxes[[at]], frame.size)) for at in largest)
        yield from _displaced(fit, ((id_, each, fit.of(each)) for id_, each in outlines))
    is_large = (sizes >= 8).all(axis=1) & np.isfinite(boxes).all(axis=1)
    is_blank = [fit.edges.is_blank(*pixel_extent(each, 2, frame.size)) for each in boxes[is_large]]
    if sum(is_blank) > len(is_blank) / 2:
        yield fit.problem("it is blank where the objects should be")


def _shift_text(right: int, down: int) -> str:
    ways = (abs(right), "to the right" if right > 0 else "to the left"), (abs(down), "lower" if down > 0 else "higher")
    return " and ".join(f"{count} {'pixels' if count > 1 else 'pixel'} {way}" for count, way in ways if count)
