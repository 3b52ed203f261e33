"""Checks of 3D boxes, depth and occlusion against each other, and against the places where objects are seen."""

import itertools
from collections.abc import Container, Iterator

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.perception.labels.geometry import CORNER_SIGNS
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.validation.findings import CHECKED, Problem, Results, box_text
from gtpipe.pipelines.inspect.validation.frame import Frame
from gtpipe.pipelines.inspect.validation.labels import Boxes3D, Mask, ObjectList, Surface, reaches_all_sides

# A point may lie outside its box by this many pixels' widths, and by this share of its distance for half floats.
_PIXELS_OF_SLACK, _ROUNDING = 1.5, 0.002
# The centres of an object's pixels lie within the projection of its box, but for rounding.
_PIXELS_BESIDE = 0.75
# Pixels on an outline may show the depth of what lies behind.
_MOST_DEPTH_OUTSIDE, _MOST_PIXELS_OUTSIDE = 0.2, 0.001
# Once a frame is rotated and enlarged, the size of a rendered pixel is not known.
_MOST_OUTSIDE_AFTER_SCALING = 0.5
_MOST_DIFFERENT, _FEWEST_WRONG = 0.05, 4
_SAMPLES_A_SIDE = 64
# Unity measures the parts outside the frame at a lower resolution, so the shares are rough.
_ROUGH = 0.05
_NEARLY_ALL, _CLEARLY_CUT = 0.99, 0.8
_FEWEST_PIXELS = 50
_MOST_AREA, _MOST_GAP = 1.5, 0.25
_FACES = np.array([np.flatnonzero(CORNER_SIGNS[:, axis] == sign) for axis in range(3) for sign in (-1, 1)])
_SHARES = "percent_visible", "percent_in_frame", "visibility_in_frame"


def _tolerance(frame: Frame, points: Array) -> Array:
    """How far from its true place each point of a surface may lie, in metres."""
    z = np.abs(points[:, 2])
    slack = _PIXELS_OF_SLACK * frame.pixel_scale * frame.camera.pixel_width(z) + _ROUNDING * z
    if frame.applied.has_depth_noise:
        distances = np.linalg.norm(points, axis=1)
        slack += frame.applied.depth_error(distances) * distances / z
    return np.asarray(slack)


def depth_in_boxes(frame: Frame) -> Results:
    """The points that an object's pixels show lie in its 3D box."""
    for boxes, surface in itertools.product(frame.boxes3d, frame.surfaces):
        masks = frame.masks_of(boxes.column)
        if surface.column.units != boxes.column.units or not (masks or frame.is_as_rendered):
            continue
        yield CHECKED
        found = _depth_of_pixels(frame, boxes, surface, masks[0]) if masks else _depth_anywhere(frame, boxes, surface)
        problems = list(found)
        if len(problems) > max(len(boxes.ids) / 2, 2):  # then the fault is more likely the depth's
            frame.capture.wrong.add((surface.column.name, None))
        yield from problems


def _are_inside(frame: Frame, boxes: Boxes3D, owners: Array, points: Array) -> Array:
    return np.asarray(boxes.distances(owners, points) <= _tolerance(frame, points))


def _depth_of_pixels(frame: Frame, boxes: Boxes3D, surface: Surface, mask: Mask) -> Results:
    samples = boxes.samples_of(mask)
    has_surface = surface.is_at(*samples[:2])
    rows, columns, owners = (each[has_surface] for each in samples)
    is_inside = _are_inside(frame, boxes, owners, surface.points(rows, columns))
    how = f"in '{surface.column.name}' lie outside its 3D box"
    return _outside(frame, boxes, mask, owners, is_inside, _MOST_DEPTH_OUTSIDE, how)


def _depth_anywhere(frame: Frame, boxes: Boxes3D, surface: Surface) -> Results:
    """Unity lists only objects that have a pixel, so some point of the depth lies in each box."""

    def has_point(at: int, stride: int) -> bool:
        extent = frame.window(boxes.edges[at], _PIXELS_OF_SLACK)
        rows, columns = np.mgrid[[slice(each.start, each.stop, stride) for each in extent]].reshape(2, -1)
        is_inside = _are_inside(frame, boxes, np.full(len(rows), at), surface.points(rows, columns))
        return bool((is_inside & surface.is_at(rows, columns)).any())

    for at in np.flatnonzero(np.isfinite(boxes.edges).all(axis=1)).tolist():
        if not (frame.is_wrong(boxes.ids[at], boxes) or has_point(at, 8) or has_point(at, 1)):
            yield Problem(f"No point of '{surface.column.name}' lies in its 3D box.", boxes.column, boxes.ids[at])


def _outside(frame: Frame, boxes: Boxes3D, mask: Mask, owners: Array, inside: Array, most: float, how: str) -> Results:
    """Report each object of which more than the share `most` of the samples are not `inside`."""
    count = len(boxes.ids)
    totals, outside = np.bincount(owners, minlength=count), np.bincount(owners[~inside], minlength=count)
    most = _MOST_OUTSIDE_AFTER_SCALING if frame.applied.is_rotated else most
    for at in np.flatnonzero((outside >= _FEWEST_WRONG) & (outside > most * totals)):
        if not frame.is_wrong(boxes.ids[at], boxes, mask):
            yield Problem(f"{outside[at] / totals[at]:.0%} of its pixels {how}.", boxes.column, boxes.ids[at])


def boxes_in_view(frame: Frame) -> Results:
    """All that is seen of an object lies within the projection of its 3D box."""
    for boxes in frame.boxes3d:
        masks = frame.masks_of(boxes.column)[:1]
        for mask in masks:
            yield CHECKED
            rows, columns, owners = boxes.samples_of(mask)
            is_rough = frame.applied.is_scaled or mask.column.details.get(kinds.APPROXIMATE)
            slack = _PIXELS_OF_SLACK * frame.pixel_scale if is_rough else _PIXELS_BESIDE
            margins = slack * frame.camera.pixel_width(boxes.centres[:, 2])
            is_inside = boxes.are_hit(owners, columns + 0.5, rows + 0.5, margins)
            how = f"in '{mask.column.name}' lie beside the projection of its 3D box"
            yield from _outside(frame, boxes, mask, owners, is_inside, _MOST_PIXELS_OUTSIDE, how)
        for flat in frame.partners(boxes, kinds.BOXES2D):
            yield CHECKED
            yield from _against_2d_boxes(frame, boxes, flat, masks[0].counts if masks else ())


def _against_2d_boxes(frame: Frame, boxes: Boxes3D, flat: ObjectList, painted: Container[int]) -> Results:
    """Compare the 2D boxes of the objects that no mask paints."""
    for at, id_ in enumerate(boxes.ids):
        if id_ not in flat.places or id_ in painted or frame.is_wrong(id_, boxes, flat):
            continue
        own, projected, name = flat.edges[flat.places[id_]], boxes.edges[at], flat.column.name
        if boxes.centres[at, 2] + np.linalg.norm(boxes.halves[at]) < 0:
            yield Problem(f"Its 3D box is behind the camera, but '{name}' shows it.", boxes.column, id_)
        elif _reaches_out(frame, own, projected):
            message = f"Its 3D box projects to {box_text(projected)}, but its box in '{name}' is {box_text(own)}."
            if not (frame.may_have_children(flat, id_) and _may_be_a_parent(frame, own, projected)):
                yield Problem(message, boxes.column, id_)
            elif not (frame.capture.descendants or frame.applied.is_processed):
                yield Problem(f"{message} It may take in children.", boxes.column, id_, is_note=True)


def _reaches_out(frame: Frame, own: Array, projected: Array) -> bool:
    """Whether a 2D box reaches out of a 3D box's projection by more than rounding and steps explain."""
    if frame.applied.is_rotated and ((own[:2] <= 0).any() or (own[2:] >= frame.size).any()):
        return False  # What the frame's edge has left of it may be a corner that never held the object.
    slack: Array | float = 0.5 + _PIXELS_BESIDE
    if frame.applied.is_scaled:
        # The box around a rotated box can be larger by any amount, so the two need only meet.
        share = 1 if frame.applied.is_rotated else _MOST_OUTSIDE_AFTER_SCALING
        slack = _PIXELS_OF_SLACK + share * np.tile(own[2:] - own[:2], 2)
    return bool(((projected - own) * [1, 1, -1, -1] > slack).any())


def _may_be_a_parent(frame: Frame, own: Array, projected: Array) -> bool:
    """A parent's box meets the parent, unless a step cut that off, and is not just its projection moved aside."""
    meets = (np.minimum(own[2:], projected[2:]) - np.maximum(own[:2], projected[:2]) > -_PIXELS_OF_SLACK).all()
    is_same_size = (np.abs((own[2:] - own[:2]) - (projected[2:] - projected[:2])) <= _PIXELS_OF_SLACK).all()
    return frame.applied.is_processed or bool(meets and not is_same_size)


def surfaces_agree(frame: Frame) -> Results:
    """Positions project to their own pixels, and depth, range and positions give the same distances."""
    if not (frame.has_intrinsics and frame.surfaces):
        return
    strides = [slice(0, side, ceil_div(side, _SAMPLES_A_SIDE)) for side in frame.size[::-1]]
    rows, columns = np.mgrid[strides].reshape(2, -1)
    for surface in (each for each in frame.surfaces if each.column.kind == kinds.POSITION):
        yield CHECKED
        points = surface.points(rows, columns)
        on_rays = frame.camera.unproject(*frame.camera.rays(columns + 0.5, rows + 0.5), points[:, 2])
        is_off = np.abs(on_rays - points).max(axis=1) > _tolerance(frame, points)
        # A step that enlarges the frame repeats each point over many pixels.
        if not frame.applied.is_scaled and (share := _share(is_off[surface.is_at(rows, columns)])):
            yield Problem(f"{share:.0%} of its points do not project to their own pixels.", surface.column)
    for first, second in itertools.combinations(frame.surfaces, 2):
        if first.column.units != second.column.units or frame.is_wrong(None, first, second):
            continue
        yield CHECKED
        has_first, has_second = first.is_at(rows, columns), second.is_at(rows, columns)
        points, others = first.points(rows, columns), second.points(rows, columns)
        slack = _tolerance(frame, points) + _tolerance(frame, others)
        agrees = has_first & has_second & (np.abs(points[:, 2] - others[:, 2]) <= slack)
        is_compared = has_first & has_second if frame.applied.has_depth_noise else has_first | has_second
        if share := _share(~agrees[is_compared]):
            message = f"At {share:.0%} of the pixels it has another distance than '{first.column.name}'."
            yield Problem(message, second.column)


def _share(is_wrong: Array) -> float:
    """The share of samples that are wrong, or 0 if they are too few to tell."""
    wrong = np.count_nonzero(is_wrong)
    return float(wrong / len(is_wrong)) if wrong >= max(_FEWEST_WRONG, _MOST_DIFFERENT * len(is_wrong)) else 0.0


def objects_have_depth(frame: Frame) -> Results:
    """Where an object is seen there is a surface, unless `depth_noise` made holes."""
    for surface in () if frame.applied.has_depth_noise else frame.surfaces:
        for mask in frame.instance_masks or frame.semantic_masks:
            yield CHECKED
            yield from _pixels_without_depth(frame, surface, mask)
        for boxes in () if frame.instance_masks else frame.lists(kinds.BOXES2D):
            yield CHECKED
            for id_, edges in zip(boxes.ids, boxes.edges, strict=True):
                if frame.applied.is_processed or not np.isfinite(edges).all() or frame.is_wrong(id_, boxes):
                    continue
                if not reaches_all_sides(surface.is_at(*frame.window(edges, _PIXELS_OF_SLACK - 0.5)), 3):
                    message = f"No surface reaches all sides of its box in '{boxes.column.name}', {box_text(edges)}."
                    yield Problem(message, surface.column, id_)


def _pixels_without_depth(frame: Frame, surface: Surface, mask: Mask) -> Results:
    rows, columns, ids = mask.samples
    is_hole, is_semantic = ~surface.is_at(rows, columns), mask.column.kind == kinds.SEMANTIC
    for id_ in np.unique(ids[is_hole]).tolist():
        name = mask.column.labels.get(id_)
        # After steps, a number that a semantic mask does not list marks pixels to ignore.
        is_object = name not in (None, "sky") if is_semantic else not frame.is_wrong(id_, mask)
        if is_object and (share := _share(is_hole[ids == id_])):
            whose = f"the pixels of '{name}'" if is_semantic else "its pixels"
            message = f"{share:.0%} of {whose} in '{mask.column.name}' have no surface here."
            # The depth of a real sensor has holes.
            yield Problem(message, surface.column, None if is_semantic else id_, is_note=not frame.is_unitys)


def occlusion_agrees(frame: Frame) -> Results:
    """An object's three shares fit each other, its pixels and its 3D box. Only its first fault is reported."""
    for objects in frame.lists(kinds.OCCLUSION):
        yield CHECKED
        for id_, *shares in zip(objects.ids, *(objects.objects[name].tolist() for name in _SHARES), strict=True):
            if message := next(_occlusion_faults(frame, objects, id_, shares), None):
                yield Problem(message, objects.column, id_)


def _occlusion_faults(frame: Frame, objects: ObjectList, id_: int, shares: list[float]) -> Iterator[str]:
    (visible, in_frame, unhidden), masks = shares, frame.masks_of(objects.column)
    if any(share < 0 or share > 1 + _ROUGH for share in shares):
        yield f"Its shares are {visible:.3g}, {in_frame:.3g} and {unhidden:.3g}, and must be from 0 to 1."
    if abs(visible - in_frame * unhidden) > _ROUGH:
        yield f"It is {in_frame:.0%} in the frame and {unhidden:.0%} of that is visible, which is not {visible:.0%}."
    if frame.applied.is_processed or not frame.has_size:
        return  # The shares are those of the frame as it was rendered.
    # A colour that is not listed may be any object.
    is_unpainted = masks and all(id_ not in each.counts and each.regions.ids[0] >= 0 for each in masks)
    if visible > _ROUGH and is_unpainted and not (frame.children(id_) or frame.is_wrong(id_, *masks)):
        yield f"It is {visible:.0%} visible, but has no pixel in '{masks[0].column.name}'."
    pixels, seen = _pixel_count(frame, objects, masks, id_), _extent(frame, objects, masks, id_)
    if not pixels >= _FEWEST_PIXELS:
        return
    if visible == 0:
        yield f"None of it is visible, but it has {pixels:,.0f} pixels."
    is_clear_of_border = seen is not None and (seen[:2] > 1).all() and (seen[2:] < np.subtract(frame.size, 1)).all()
    if is_clear_of_border and in_frame < _CLEARLY_CUT and unhidden > _NEARLY_ALL:
        yield f"Only {in_frame:.0%} of it is in the frame and none is hidden, but it does not reach the frame's edge."
    for boxes in frame.boxes3d:
        if id_ not in boxes.places or frame.is_wrong(id_, boxes):
            continue
        edges, corners = boxes.edges[boxes.places[id_]], boxes.corners[boxes.places[id_]]
        where = f"its 3D box projects to {box_text(edges)}"
        if in_frame < _CLEARLY_CUT and (edges[:2] >= 0).all() and (edges[2:] <= frame.size).all():
            yield f"Only {in_frame:.0%} of it is in the frame, but {where}."
        if pixels > _MOST_AREA * (visible + 1 - _NEARLY_ALL) * np.prod(edges[2:] - edges[:2] + 2):
            yield f"Its {pixels:,.0f} pixels are said to be {visible:.0%} of it, but {where}."
        if seen is not None and visible > _NEARLY_ALL and _leaves_a_face(seen, corners):
            yield f"All of it is visible in {box_text(seen)}, but {where}."


def _pixel_count(frame: Frame, objects: ObjectList, masks: list[Mask], id_: int) -> float:
    """How many pixels the object has, or 0 or NaN if that is not known."""
    if masks:
        return 0 if frame.is_wrong(id_, masks[0]) else masks[0].counts.get(id_, 0)
    lists = (each for each in frame.partners(objects, kinds.INSTANCES) if id_ in each.places)
    return next((float(each.objects["visible_pixels"][each.places[id_]]) for each in lists), 0)


def _extent(frame: Frame, objects: ObjectList, masks: list[Mask], id_: int) -> Array | None:
    """The edges of all that is seen of the object, its children included."""
    for boxes in frame.partners(objects, kinds.BOXES2D):
        if id_ in boxes.places and not frame.is_wrong(id_, boxes):
            return np.asarray(boxes.edges[boxes.places[id_]])
    return None if frame.children(id_) else next((each.extents[id_] for each in masks if id_ in each.extents), None)


def _leaves_a_face(seen: Array, corners: Array) -> bool:
    """Whether `seen` misses the projection of a face of the 3D box. A whole object touches each face."""
    faces = corners[_FACES]
    gaps = np.maximum(faces.min(axis=1) - seen[2:], seen[:2] - faces.max(axis=1))
    return bool((gaps > 2 + _MOST_GAP * (seen[2:] - seen[:2]).max()).any())
