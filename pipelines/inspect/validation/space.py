"""3D boxes against depth, against the instance mask and against the 2D boxes."""

import itertools
from collections.abc import Iterator

import numpy as np

from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.validation.findings import Finding
from gtpipe.pipelines.inspect.validation.frame import Frame
from gtpipe.pipelines.inspect.validation.labels import Boxes3D, Mask, Objects, Surface, box_text
from gtpipe.pipelines.inspect.validation.pixels import pixel_extent

# A point may lie outside its box by this many pixels' widths, and by this share of its distance for half floats.
PIXELS_OF_SLACK, _ROUNDING = 1.5, 0.002
# The centres of an object's pixels lie within the projection of its box, but for rounding.
_PIXELS_BESIDE = 0.75
# Pixels on an outline may show the depth of what lies behind.
_MOST_DEPTH_OUTSIDE, _MOST_PIXELS_OUTSIDE, _FEWEST_OUTSIDE = 0.2, 0.001, 4
# Once a frame is rotated and enlarged, the size of a rendered pixel is not known.
_MOST_OUTSIDE_AFTER_SCALING = 0.5
_CHECK = "box3d_misses_object"


def tolerance(frame: Frame, points: Array) -> Array:
    """How far from its true place each point of a surface may lie, in metres."""
    assert frame.camera
    z = np.abs(points[:, 2])
    slack = PIXELS_OF_SLACK * frame.grain * frame.camera.pixel_width(z) + _ROUNDING * z
    if not frame.applied.has_depth_noise:
        return np.asarray(slack)
    distances = np.linalg.norm(points, axis=1)
    return np.asarray(slack + frame.applied.depth_error(distances) * distances / z)


def depth_in_boxes(frame: Frame) -> Iterator[Finding]:
    for boxes, surface in itertools.product(frame.boxes3d, frame.surfaces):
        if surface.column.units != boxes.column.units:
            continue
        masks = frame.masks_of(boxes.column)
        if masks:
            findings = list(_depth_of_pixels(frame, boxes, surface, masks[0]))
        elif frame.capture.source_capture and not frame.applied.is_processed:
            findings = list(_depth_anywhere(frame, boxes, surface))
        else:
            continue
        frame.mark_checked("depth_outside_box")
        if len(findings) > max(len(boxes.objects.ids) / 2, 2):
            frame.mark_wrong(surface.column.name, None)
        yield from findings


def _depth_of_pixels(frame: Frame, boxes: Boxes3D, surface: Surface, mask: Mask) -> Iterator[Finding]:
    rows, columns, ids = mask.samples
    owners = boxes.owners(ids)
    rows, columns, owners = (each[(owners >= 0) & surface.is_at(rows, columns)] for each in (rows, columns, owners))
    points = surface.points(rows, columns)
    is_inside = boxes.distances(owners, points) <= tolerance(frame, points)
    for id_, share in _outside(frame, boxes, mask, owners, is_inside, _MOST_DEPTH_OUTSIDE):
        message = f"{share:.0%} of its pixels in '{surface.column.name}' lie outside its 3D box."
        yield Finding("depth_outside_box", message, "error", boxes.column.name, id_)


def _depth_anywhere(frame: Frame, boxes: Boxes3D, surface: Surface) -> Iterator[Finding]:
    """Unity lists only objects that have a pixel, so some point of the depth lies in each box."""
    assert frame.size

    def has_point(at: int, stride: int) -> bool:
        assert frame.size
        extent = pixel_extent(boxes.edges[at], PIXELS_OF_SLACK, frame.size)
        rows, columns = (each.ravel() for each in np.mgrid[[slice(each.start, each.stop, stride) for each in extent]])
        points = surface.points(rows, columns)
        is_inside = boxes.distances(np.full(len(rows), at), points) <= tolerance(frame, points)
        return bool((is_inside & surface.is_at(rows, columns)).any())

    for at in np.flatnonzero(np.isfinite(boxes.edges).all(axis=1)).tolist():
        id_ = boxes.objects.ids[at]
        if not (frame.is_wrong(boxes.column, id_) or has_point(at, 8) or has_point(at, 1)):
            message = f"No point of '{surface.column.name}' lies in its 3D box."
            yield Finding("depth_outside_box", message, "error", boxes.column.name, id_)


def boxes_in_view(frame: Frame) -> Iterator[Finding]:
    """Whatever its depth, all that is seen of an object lies within the projection of its 3D box."""
    for boxes in frame.boxes3d:
        masks = frame.masks_of(boxes.column)[:1]
        for mask in masks:
            frame.mark_checked(_CHECK)
            yield from _against_mask(frame, boxes, mask)
        for flat in frame.partners(boxes.objects, kinds.BOXES2D):
            frame.mark_checked(_CHECK)
            painted = {id_ for mask in masks for id_ in mask.counts}
            yield from _against_boxes(frame, boxes, flat, painted)


def _against_mask(frame: Frame, boxes: Boxes3D, mask: Mask) -> Iterator[Finding]:
    assert frame.camera
    rows, columns, ids = mask.samples
    owners = boxes.owners(ids)
    rows, columns, owners = (each[owners >= 0] for each in (rows, columns, owners))
    slack = PIXELS_OF_SLACK * frame.grain if frame.applied.is_scaled else _PIXELS_BESIDE
    margins = slack * frame.camera.pixel_width(boxes.centres[:, 2])
    is_inside = boxes.are_hit(owners, *frame.camera.rays(columns + 0.5, rows + 0.5), margins)
    for id_, share in _outside(frame, boxes, mask, owners, is_inside, _MOST_PIXELS_OUTSIDE):
        message = f"{share:.0%} of its pixels in '{mask.column.name}' lie beside the projection of its 3D box."
        yield Finding(_CHECK, message, "error", boxes.column.name, id_)


def _against_boxes(frame: Frame, boxes: Boxes3D, flat: Objects, painted: set[int]) -> Iterator[Finding]:
    """For the objects that no mask paints."""
    for at, id_ in enumerate(boxes.objects.ids):
        is_judged = id_ in painted or frame.is_wrong(boxes.column, id_) or frame.is_wrong(flat.column, id_)
        if id_ not in flat.places or is_judged:
            continue
        own, projected = flat.edges[flat.places[id_]], boxes.edges[at]
        message = (
            f"Its 3D box projects to {box_text(projected)}, but its box in '{flat.column.name}' is {box_text(own)}."
        )
        if boxes.centres[at, 2] + np.linalg.norm(boxes.halves[at]) < 0:
            message = f"Its 3D box is behind the camera, but '{flat.column.name}' shows it."
        elif not _reaches_out(frame, own, projected):
            continue
        elif frame.may_have_children(flat, id_) and _may_be_a_parent(frame, own, projected):
            if frame.capture.children is None and not frame.applied.is_processed:
                yield Finding(_CHECK, f"{message} It may take in children.", "note", boxes.column.name, id_)
            continue
        yield Finding(_CHECK, message, "error", boxes.column.name, id_)


def _reaches_out(frame: Frame, own: Array, projected: Array) -> bool:
    """Whether a 2D box reaches out of a 3D box's projection by more than rounding and steps explain."""
    slack: Array | float = 0.5 + _PIXELS_BESIDE
    is_cut = not frame.size or (own[:2] <= 0).any() or (own[2:] >= frame.size).any()
    if frame.applied.is_rotated and is_cut:
        return False  # What is left of it may be a corner that never held the object.
    if frame.applied.is_scaled:
        # The box around a rotated box can be larger by any amount, so the two need only meet.
        share = 1 if frame.applied.is_rotated else _MOST_OUTSIDE_AFTER_SCALING
        slack = PIXELS_OF_SLACK + share * np.tile(own[2:] - own[:2], 2)
    return bool(((projected - own) * [1, 1, -1, -1] > slack).any())


def _may_be_a_parent(frame: Frame, own: Array, projected: Array) -> bool:
    """A parent's box meets the parent, unless a step cut that off, and is not just its projection moved aside."""
    meets = (np.minimum(own[2:], projected[2:]) - np.maximum(own[:2], projected[:2]) > -PIXELS_OF_SLACK).all()
    is_same_size = (np.abs((own[2:] - own[:2]) - (projected[2:] - projected[:2])) <= PIXELS_OF_SLACK).all()
    return frame.applied.is_processed or bool(meets and not is_same_size)


def _outside(
    frame: Frame, boxes: Boxes3D, mask: Mask, owners: Array, is_inside: Array, most: float
) -> Iterator[tuple[int, float]]:
    """The objects of which too many samples are not inside, and the share of these."""
    count = len(boxes.objects.ids)
    totals, outside = np.bincount(owners, minlength=count), np.bincount(owners[~is_inside], minlength=count)
    most = _MOST_OUTSIDE_AFTER_SCALING if frame.applied.is_scaled and frame.applied.is_rotated else most
    for at in np.flatnonzero((outside >= _FEWEST_OUTSIDE) & (outside > most * totals)):
        id_ = boxes.objects.ids[at]
        if not (frame.is_wrong(boxes.column, id_) or frame.is_wrong(mask.column, id_)):
            yield id_, outside[at] / totals[at]
