"""The check of the occlusion metric against itself, an object's pixels and its 3D box."""

from collections.abc import Iterator

import numpy as np

from gtpipe.perception.labels.geometry import CORNER_SIGNS
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.validation.findings import CHECKED, Problem, Results
from gtpipe.pipelines.inspect.validation.frame import Frame
from gtpipe.pipelines.inspect.validation.labels import Mask, ObjectList, box_text

# Unity measures the parts outside the frame at a lower resolution, so the shares are rough.
_ROUGH = 0.05
_NEARLY_ALL, _CLEARLY_CUT = 0.99, 0.8
_FEWEST_PIXELS = 50
_MOST_AREA, _MOST_GAP = 1.5, 0.25
_FACES = np.array([np.flatnonzero(CORNER_SIGNS[:, axis] == sign) for axis in range(3) for sign in (-1, 1)])
_SHARES = "percent_visible", "percent_in_frame", "visibility_in_frame"


def shares_agree(frame: Frame) -> Results:
    """An object's three shares fit each other, its pixels and its 3D box. Only its first fault is reported."""
    for objects in frame.lists(kinds.OCCLUSION):
        yield CHECKED
        masks = frame.masks_of(objects.column)
        for id_, *shares in zip(objects.ids, *(objects.objects[name].tolist() for name in _SHARES), strict=True):
            if message := next(_faults(frame, objects, masks, id_, *shares), None):
                yield Problem(message, objects.column, id_)


def _faults(
    frame: Frame, objects: ObjectList, masks: list[Mask], id_: int, visible: float, in_frame: float, unhidden: float
) -> Iterator[str]:
    if any(share < 0 or share > 1 + _ROUGH for share in (visible, in_frame, unhidden)):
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
