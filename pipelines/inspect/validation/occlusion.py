"""The occlusion metric against itself, against an object's pixels and against its 3D box."""

from collections.abc import Iterator

import numpy as np

from gtpipe.perception.labels.geometry import CORNER_SIGNS
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.validation.findings import Finding
from gtpipe.pipelines.inspect.validation.frame import Frame
from gtpipe.pipelines.inspect.validation.labels import Objects, box_text

# Unity measures the parts outside the frame at a lower resolution, so the shares are rough.
_ROUGH = 0.05
_FEWEST_PIXELS = 50
_MOST_AREA = 1.5
_MOST_GAP = 0.25
_FACES = np.array([np.flatnonzero(CORNER_SIGNS[:, axis] == sign) for axis in range(3) for sign in (-1, 1)])


def occlusion(frame: Frame) -> Iterator[Finding]:
    for objects in frame.lists(kinds.OCCLUSION):
        frame.mark_checked("occlusion_mismatch")
        shares = objects.numbers("percent_visible", "percent_in_frame", "visibility_in_frame")
        for id_, own in zip(objects.ids, shares.tolist(), strict=True):
            if message := next(_faults(frame, objects, id_, *own), None):
                yield Finding("occlusion_mismatch", message, "error", objects.column.name, id_)


def _faults(
    frame: Frame, objects: Objects, id_: int, visible: float, in_frame: float, unhidden: float
) -> Iterator[str]:
    if any(share < 0 or share > 1 + _ROUGH for share in (visible, in_frame, unhidden)):
        yield f"Its shares are {visible:.3g}, {in_frame:.3g} and {unhidden:.3g}, and must be from 0 to 1."
    if abs(visible - in_frame * unhidden) > _ROUGH:
        yield f"It is {in_frame:.0%} in the frame and {unhidden:.0%} of that is visible, which is not {visible:.0%}."
    if frame.applied.is_processed or not frame.size:
        return  # The shares are those of the frame as it was rendered.
    pixels, seen = _pixels(frame, objects, id_), _extent(frame, objects, id_)
    masks = frame.masks_of(objects.column)
    # A colour that is not listed may be any object.
    is_unpainted = all(id_ not in each.counts and each.regions.ids[0] >= 0 for each in masks)
    is_explained = frame.capture.descendants(id_) or any(frame.is_wrong(each.column, id_) for each in masks)
    if visible > _ROUGH and masks and is_unpainted and not is_explained:
        yield f"It is {visible:.0%} visible, but has no pixel in '{masks[0].column.name}'."
    if pixels >= _FEWEST_PIXELS and visible == 0:
        yield f"None of it is visible, but it has {pixels:,} pixels."
    is_clear_of_border = seen is not None and (seen[:2] > 1).all() and (seen[2:] < np.subtract(frame.size, 1)).all()
    if is_clear_of_border and in_frame < 1 - 4 * _ROUGH and unhidden > 1 - _ROUGH / 5 and pixels >= _FEWEST_PIXELS:
        yield f"Only {in_frame:.0%} of it is in the frame and none is hidden, but it does not reach the frame's edge."
    for boxes in frame.boxes3d:
        at = boxes.objects.places.get(id_)
        if at is None or frame.is_wrong(boxes.column, id_) or pixels < _FEWEST_PIXELS:
            continue
        edges = boxes.edges[at]
        where = f"its 3D box projects to {box_text(edges)}"
        if in_frame < 1 - 4 * _ROUGH and (edges[:2] >= 0).all() and (edges[2:] <= frame.size).all():
            yield f"Only {in_frame:.0%} of it is in the frame, but {where}."
        if pixels > _MOST_AREA * (visible + _ROUGH / 5) * np.prod(edges[2:] - edges[:2] + 2):
            yield f"Its {pixels:,} pixels are said to be {visible:.0%} of it, but {where}."
        if seen is not None and visible > 1 - _ROUGH / 5 and _leaves_a_face(seen, boxes.corners[at]):
            yield f"All of it is visible in {box_text(seen)}, but {where}."


def _pixels(frame: Frame, objects: Objects, id_: int) -> int:
    """How many it has, or 0 if that is not known."""
    for mask in frame.masks_of(objects.column):
        return 0 if frame.is_wrong(mask.column, id_) else mask.counts.get(id_, 0)
    lists = (each for each in frame.partners(objects, kinds.INSTANCES) if id_ in each.places)
    return next((each.records[each.places[id_]]["visible_pixels"] or 0 for each in lists), 0)


def _extent(frame: Frame, objects: Objects, id_: int) -> Array | None:
    """That of all that is seen of it, its children included."""
    for boxes in frame.partners(objects, kinds.BOXES2D):
        if id_ in boxes.places and not frame.is_wrong(boxes.column, id_):
            return np.asarray(boxes.edges[boxes.places[id_]])
    masks = () if frame.capture.descendants(id_) else frame.masks_of(objects.column)
    return next((np.array(each.extents[id_], float) for each in masks if id_ in each.extents), None)


def _leaves_a_face(seen: Array, corners: Array) -> bool:
    """An object touches each face of its 3D box, so a whole one reaches the projection of each."""
    faces = corners[_FACES]
    gaps = np.maximum(faces.min(axis=1) - seen[2:], seen[:2] - faces.max(axis=1))
    return bool((gaps > 2 + _MOST_GAP * (seen[2:] - seen[:2]).max()).any())
