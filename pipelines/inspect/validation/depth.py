"""Depth, range and positions against each other, and against the places where objects are seen."""

import itertools
from collections.abc import Iterator

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.validation.findings import Finding
from gtpipe.pipelines.inspect.validation.frame import Frame
from gtpipe.pipelines.inspect.validation.labels import Mask, Surface, box_text
from gtpipe.pipelines.inspect.validation.pixels import pixel_extent
from gtpipe.pipelines.inspect.validation.space import PIXELS_OF_SLACK, tolerance

_SAMPLES_A_SIDE = 64
_MOST_DIFFERENT, _FEWEST_DIFFERENT = 0.05, 4


def surfaces_agree(frame: Frame) -> Iterator[Finding]:
    if not (frame.camera and frame.size):
        return
    strides = [slice(0, side, ceil_div(side, _SAMPLES_A_SIDE)) for side in frame.size[::-1]]
    rows, columns = (each.ravel() for each in np.mgrid[strides])
    for surface in frame.surfaces:
        if surface.column.kind == kinds.POSITION:
            frame.mark_checked("depth_mismatch")
            yield from _off_their_rays(frame, surface, rows, columns)
    for first, second in itertools.combinations(frame.surfaces, 2):
        if first.column.units != second.column.units or frame.is_wrong(first.column) or frame.is_wrong(second.column):
            continue
        frame.mark_checked("depth_mismatch")
        has_first, has_second = first.is_at(rows, columns), second.is_at(rows, columns)
        points, others = first.points(rows, columns), second.points(rows, columns)
        slack = tolerance(frame, points) + tolerance(frame, others)
        agrees = has_first & has_second & (np.abs(points[:, 2] - others[:, 2]) <= slack)
        is_compared = has_first & has_second if frame.applied.has_depth_noise else has_first | has_second
        if share := _share_wrong(agrees[is_compared]):
            message = f"At {share:.0%} of the pixels it has another distance than '{first.column.name}'."
            yield Finding("depth_mismatch", message, "error", second.column.name)


def _off_their_rays(frame: Frame, positions: Surface, rows: Array, columns: Array) -> Iterator[Finding]:
    assert frame.camera
    rows, columns = (each[positions.is_at(rows, columns)] for each in (rows, columns))
    points = positions.points(rows, columns)
    origins, directions = frame.camera.rays(columns + 0.5, rows + 0.5)
    misses = np.abs(origins + points[:, 2:] * directions - points).max(axis=1, initial=0)
    # A step that enlarges the frame repeats each point over many pixels.
    if not frame.applied.is_scaled and (share := _share_wrong(~(misses > tolerance(frame, points)))):
        message = f"{share:.0%} of its points do not project to their own pixels."
        yield Finding("depth_mismatch", message, "error", positions.column.name)


def _share_wrong(is_right: Array) -> float:
    """0 unless it is large enough to tell."""
    wrong = len(is_right) - np.count_nonzero(is_right)
    return float(wrong / len(is_right)) if wrong >= max(_FEWEST_DIFFERENT, _MOST_DIFFERENT * len(is_right)) else 0.0


def objects_have_depth(frame: Frame) -> Iterator[Finding]:
    """Where an object is seen there is a surface, unless `depth_noise` made holes."""
    for surface in () if frame.applied.has_depth_noise else frame.surfaces:
        for mask in frame.instance_masks or frame.semantic_masks:
            frame.mark_checked("depth_misses_object")
            yield from _pixels_without_depth(frame, surface, mask)
        for boxes in () if frame.instance_masks or not frame.size else frame.lists(kinds.BOXES2D):
            assert frame.size
            frame.mark_checked("depth_misses_object")
            for id_, edges in zip(boxes.ids, boxes.edges, strict=True):
                if np.isfinite(edges).all() and not frame.is_wrong(boxes.column, id_):
                    has_surface = surface.is_at(*pixel_extent(edges, PIXELS_OF_SLACK - 0.5, frame.size))
                    sides = has_surface[:3], has_surface[-3:], has_surface[:, :3], has_surface[:, -3:]
                    if not all(each.any() for each in sides) and not frame.applied.is_processed:
                        message = (
                            f"No surface reaches all sides of its box in '{boxes.column.name}', {box_text(edges)}."
                        )
                        yield Finding("depth_misses_object", message, "error", surface.column.name, id_)


def _pixels_without_depth(frame: Frame, surface: Surface, mask: Mask) -> Iterator[Finding]:
    rows, columns, ids = mask.samples
    has_surface = surface.is_at(rows, columns)
    is_semantic = mask.column.kind == kinds.SEMANTIC
    for id_ in np.unique(ids[~has_surface]).tolist():
        name = mask.column.labels.get(id_) if is_semantic else None
        # After steps, a number that the mask does not list marks pixels to ignore.
        is_object = name not in (None, "sky") if is_semantic else not frame.is_wrong(mask.column, id_)
        if is_object and (share := _share_wrong(has_surface[ids == id_])):
            whose = f"the pixels of '{name}'" if is_semantic else "its pixels"
            message = f"{share:.0%} of {whose} in '{mask.column.name}' have no surface here."
            # The depth of a real sensor has holes.
            is_rendered = frame.capture.source_capture
            instance_id = None if is_semantic else id_
            yield Finding(
                "depth_misses_object", message, "error" if is_rendered else "note", surface.column.name, instance_id
            )
