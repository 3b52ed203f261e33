"""Checks that the edges of images, depth and normals follow the outlines that the labels give.

An object may be hard to see, so weak edges alone prove little. A fault is reported where the labels fit much better
elsewhere, or where an outline that is long enough has no edges at all.
"""

import itertools
from collections.abc import Iterator

import numpy as np

from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.inspect.validation.edges import CONFIRMED, FEWEST_PIECES, UNRELATED, Alignment, Edges, Outline
from gtpipe.pipelines.inspect.validation.findings import CHECKED, Problem, Results
from gtpipe.pipelines.inspect.validation.frame import Frame
from gtpipe.pipelines.inspect.validation.labels import Mask, ObjectList, channels_last

IMAGE_CHECK, DEPTH_CHECK = "image_misses_labels", "depth_misses_object"
# Lengths of an outline, in independent pieces.
_SHORT, _LONG = 15, 200
_LARGEST_BOXES = 12
# In pixels, for an image that is out of focus.
_BLURS = 3, 8

_Test = tuple[Alignment, Iterator[Problem]]
"""A measurement, and the problems that follow from it. They are worked out only when they are asked for."""


def image_edges(frame: Frame) -> Results:
    """An image's edges follow the mask or else the depth and, without an instance mask, the boxes."""
    # The tests are made for a renderer's exact outlines, and fail on sound labels that were drawn on photos.
    for column, pixels in frame.images if frame.is_one_view and not frame.is_drawn else ():
        if (column.name, None) in frame.capture.wrong:
            continue
        edges, tests = Edges(pixels), []
        for mask in frame.outlined:
            fit = Alignment(IMAGE_CHECK, column, edges, mask.column.name, Outline.of_mask(mask), frame.pixel_scale)
            tests.append((fit, _dense_problems(frame, fit, mask)))
        # Without a mask, nothing tells how much a step has enlarged the pixels.
        if not (frame.outlined or frame.applied.is_scaled):
            for depth, values in itertools.islice(_maps(frame, kinds.DEPTH, kinds.RANGE), 1):
                fit = Alignment(IMAGE_CHECK, column, edges, depth.name, Outline.of_distances(values[..., 0]))
                tests.append((fit, _dense_problems(frame, fit, None)))
        if not frame.instance_masks:
            tests += _box_tests(frame, column, edges)
        yield from _first_problem(frame, tests)


def depth_edges(frame: Frame) -> Results:
    """The mask fits the edges of depth and normals nowhere better. Objects may lie flat, so edges may be absent."""
    for mask in frame.outlined if frame.is_one_view else ():
        for column, values in _maps(frame, kinds.DEPTH, kinds.RANGE, kinds.NORMAL):
            outline = Outline.of_mask(mask)
            fit = Alignment(DEPTH_CHECK, column, Edges(values), mask.column.name, outline, frame.pixel_scale)
            yield from _first_problem(frame, [(fit, itertools.chain(fit.if_mirrored(), fit.if_shifted()))])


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
    frame.capture.alignments += [fit for fit, _ in tests]
    for fit, problems in tests:
        if problem := next(problems, None):
            fit.is_reported = True
            yield from (CHECKED, problem)
            return
    if any(fit.is_confirmed() for fit, _ in tests):
        yield CHECKED


def _dense_problems(frame: Frame, fit: Alignment, mask: Mask | None) -> Iterator[Problem]:
    """The problems of an outline that has an edge at every point."""
    yield from fit.if_mirrored()
    yield from fit.if_shifted()
    if _has_no_edges(frame, fit):
        yield fit.problem("it has no more contrast on the outlines than beside them")
    if mask and mask.column.kind == kinds.INSTANCE and not frame.applied.is_scaled:
        outline = fit.outline
        sides = mask.ids[outline.y, outline.x], mask.ids[outline.y - outline.is_top, outline.x - ~outline.is_top]
        largest = sorted((id_ for id_ in mask.counts if id_ > 0), key=mask.counts.__getitem__, reverse=True)
        objects = ((id_, (sides[0] == id_) | (sides[1] == id_)) for id_ in largest)
        yield from fit.displaced(((id_, outline.take(own), fit.fits[own]) for id_, own in objects))


def _has_no_edges(frame: Frame, fit: Alignment) -> bool:
    """A few objects may blend with their like, so a short outline must also lie where the image is plain."""
    count = fit.pieces(len(fit.fits))
    if count < _SHORT or frame.applied.is_degraded or fit.fits.mean() >= UNRELATED:
        return False
    if any(fit.edges.fit(fit.outline, fit.blur * blur).mean() >= CONFIRMED for blur in _BLURS):
        return False
    is_long = count >= _LONG and len(fit.whole) >= 2 * sum(fit.edges.size) * fit.pixel_scale
    return is_long or (not frame.applied.is_scaled and fit.edges.is_flat(fit.outline, 1).mean() > 0.6)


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
    yield from fit.if_mirrored()
    # A step may leave a box larger than its object, or with none of the object in it.
    if frame.applied.is_processed:
        return
    yield from fit.if_shifted()
    if frame.applied.is_degraded:
        return
    sizes = boxes[:, 2:] - boxes[:, :2]
    if objects.column.kind == kinds.BOXES2D and (frame.is_unitys or objects.column.tight):
        is_flat = fit.edges.is_flat(fit.outline, 1) & fit.edges.is_flat(fit.outline, _BLURS[0])
        if is_flat.sum() >= max(FEWEST_PIECES, len(is_flat) / 2):
            yield fit.problem(f"{is_flat.sum()} of {len(is_flat)} sides of the boxes touch no edge")
        largest = np.argsort(-sizes.prod(axis=1))[:_LARGEST_BOXES]
        outlines = ((objects.ids[at], Outline.of_boxes(boxes[[at]], frame.size)) for at in largest)
        yield from fit.displaced(((id_, each, fit.of(each)) for id_, each in outlines))
    is_large = (sizes >= 8).all(axis=1) & np.isfinite(boxes).all(axis=1)
    is_blank = [fit.edges.is_blank(*frame.window(each, 2)) for each in boxes[is_large]]
    if sum(is_blank) > len(is_blank) / 2:
        yield fit.problem("it is blank where the objects should be")
