"""Checks of keypoints against the camera, and against all else that says where their object is."""

from collections.abc import Iterator

import numpy as np

from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.validation.checks.masks import distinct_classes
from gtpipe.pipelines.inspect.validation.findings import CHECKED, Problem, Results
from gtpipe.pipelines.inspect.validation.frame import Frame
from gtpipe.pipelines.inspect.validation.labels import Boxes3D, Joints, Mask, ObjectList, Surface

_PROJECTION_PIXELS = 0.5
# A joint may be put a little beside its model: by this many pixels, and by this share of the object's size.
_PIXELS_BESIDE, _SHARE_BESIDE = 2.0, 0.05
# A visible joint lies inside the body: behind the surface by up to this share of its distance.
_SHARE_BEHIND = 0.25

_Solids = list[tuple[Boxes3D, Array]]
"""Each list with a 3D box of an object, and which of its joints lie outside that box."""


def projections(frame: Frame) -> Results:
    """A keypoint lies where its 3D position projects."""
    for objects in frame.lists(kinds.KEYPOINTS) if frame.has_intrinsics else ():
        if all(joints.has_position.all() for joints in objects.joints.values()):
            yield CHECKED
        for id_, joints in objects.joints.items():
            u, v, is_in_front = frame.camera.project(joints.positions)
            misses = np.where(is_in_front, np.hypot(*(joints.places.T - [u, v])), np.inf)
            is_off = joints.has_position & ~(misses <= _PROJECTION_PIXELS)
            if is_off.any():
                how = f"lie up to {misses[is_off].max():.3g} pixels from where their positions project"
                yield Problem(f"Its keypoints {joints.indices[is_off].tolist()} {how}.", objects.column, id_)


def on_objects(frame: Frame) -> Results:
    """A visible keypoint lies on its object, and any keypoint in its 3D box."""
    others = frame.instance_masks, frame.semantic_masks, frame.lists(kinds.BOXES2D), frame.boxes3d, frame.surfaces
    for objects in frame.lists(kinds.KEYPOINTS):
        if any(others) and not objects.ids:
            yield CHECKED
        for id_, joints in objects.joints.items():
            if frame.is_wrong(id_, objects):
                continue
            solids = [
                (boxes, _outside_box(frame, joints, boxes, boxes.places[id_]))
                for boxes in frame.boxes3d
                if id_ in boxes.places and boxes.is_whole[boxes.places[id_]]
                if frame.share_ids(objects, boxes) and not frame.is_wrong(id_, boxes)
            ]
            for is_off, how in _tests(frame, objects, id_, solids):
                yield CHECKED
                # One joint that lies in its 3D box may be seen through a gap that is too narrow to get a pixel.
                is_excused = is_off.sum() == 1 and any(not is_outside[is_off].any() for _, is_outside in solids)
                if is_off.any() and not is_excused:
                    message = f"Its keypoints {joints.indices[is_off].tolist()} {how}."
                    yield Problem(message, objects.column, id_, is_note=frame.is_drawn)
                    break


def _tests(frame: Frame, objects: ObjectList, id_: int, solids: _Solids) -> Iterator[tuple[Array, str]]:
    """For each test that can be made: which of the object's joints fail it, and in what way."""
    joints, name = objects.joints[id_], objects.names.get(id_)
    masks = [each for each in frame.masks_of(objects.column) if id_ in each.counts]
    for mask in masks:
        if not frame.is_wrong(id_, mask):
            is_off = _beside_pixels(frame, joints, mask, [id_, *frame.children(id_)], mask.extents[id_])
            yield is_off, f"are visible, but not on its pixels in '{mask.column.name}'"
    for boxes in frame.partners(objects, kinds.BOXES2D):
        if id_ in boxes.places and not frame.is_wrong(id_, boxes):
            edges = boxes.edges[boxes.places[id_]]
            beside = np.maximum(edges[:2] - joints.places, joints.places - edges[2:]).max(axis=1, initial=0)
            is_off = joints.is_visible & (beside > _margin(frame, edges))
            yield _unless_cut(frame, joints, is_off), f"are visible, but outside its box in '{boxes.column.name}'"
    for mask in frame.semantic_masks if frame.is_one_view and not masks and len(joints.places) else ():
        if name in distinct_classes(frame, mask).values() and not frame.is_wrong(id_, mask):
            own = [number for number, each in mask.column.labels.items() if each == name or each not in objects.classes]
            extent = np.hstack([joints.places.min(axis=0), joints.places.max(axis=0)])
            is_off = _beside_pixels(frame, joints, mask, own, extent)
            yield is_off, f"are visible, but not on '{name}' in '{mask.column.name}'"
    for boxes, is_outside in solids:
        yield is_outside, f"lie outside its box in '{boxes.column.name}'"
    # Noise makes holes, and a smaller frame may lose a thin object.
    is_whole = not (frame.applied.has_depth_noise or frame.applied.is_scaled)
    for surface in frame.surfaces if frame.has_intrinsics and is_whole else ():
        if not (frame.is_wrong(None, surface) or frame.is_wrong(id_, surface)):
            yield _off_surface(frame, joints, surface), f"are far from the surface in '{surface.column.name}'"


def _margin(frame: Frame, edges: Array) -> float:
    return float(_PIXELS_BESIDE * frame.pixel_scale + _SHARE_BESIDE * np.nan_to_num(edges[2:] - edges[:2]).max())


def _unless_cut(frame: Frame, joints: Joints, is_off: Array) -> Array:
    """A step may lose the thin part of an object that a joint lies on. After steps, most joints must be off."""
    return is_off & (not frame.applied.is_processed or _are_most(joints, is_off))


def _are_most(joints: Joints, is_off: Array) -> bool:
    return bool(is_off.sum() > max(joints.is_visible.sum() / 2, 1))


def _beside_pixels(frame: Frame, joints: Joints, mask: Mask, own: list[int], extent: Array) -> Array:
    """Which visible joints have no pixel of the `own` ids near them."""
    margin, is_off = _margin(frame, extent), np.zeros(len(joints.places), bool)
    for at in np.flatnonzero(joints.is_visible & np.isfinite(joints.places).all(axis=1)):
        near = mask.ids[frame.window(np.tile(joints.places[at], 2), margin)]
        is_off[at] = not any((near == id_).any() for id_ in own)
    return _unless_cut(frame, joints, is_off)


def _outside_box(frame: Frame, joints: Joints, boxes: Boxes3D, at: int) -> Array:
    """Which joints have a position outside the 3D box or, without a position, a ray that misses it."""
    margins = _PIXELS_BESIDE * frame.camera.pixel_width(boxes.centres[:, 2])
    margins += 2 * _SHARE_BESIDE * boxes.halves.max(axis=1)
    owners = np.full(len(joints.places), at)
    is_outside = boxes.distances(owners, joints.positions) > margins[at]
    if joints.has_position.all():
        return np.asarray(is_outside)
    is_hit = boxes.are_hit(owners, joints.places[:, 0], joints.places[:, 1], margins)
    return np.where(joints.has_position, is_outside, ~is_hit)


def _off_surface(frame: Frame, joints: Joints, surface: Surface) -> Array:
    """Which visible joints have no surface near them at about their depth. One alone may lie on an outline."""
    around = np.mgrid[-2:3, -2:3].reshape(2, -1).T
    places = (np.nan_to_num(joints.places)[:, None] + around).clip(0, np.subtract(frame.size, 1)).astype(int)
    columns, rows = places.reshape(-1, 2).T
    depths = surface.points(rows, columns)[:, 2].reshape(-1, len(around))
    own = joints.positions[:, 2:]
    is_near = surface.is_at(rows, columns).reshape(depths.shape) & ~(np.abs(depths - own) > _SHARE_BEHIND * own)
    is_off = joints.is_visible & ~is_near.any(axis=1)
    return np.asarray(is_off & _are_most(joints, is_off))
