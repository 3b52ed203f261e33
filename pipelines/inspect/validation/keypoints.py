"""Keypoints against the camera, and against all else that says where their object is."""

from collections.abc import Iterator

import numpy as np

from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.validation.findings import Finding
from gtpipe.pipelines.inspect.validation.frame import Frame
from gtpipe.pipelines.inspect.validation.labels import Boxes3D, Joints, Mask, Objects, Surface
from gtpipe.pipelines.inspect.validation.pixels import pixel_extent
from gtpipe.pipelines.inspect.validation.semantic import distinct_classes

_PROJECTION_PIXELS = 0.5
# A joint may be put a little beside its model: by this many pixels, and by this share of the object's size.
_PIXELS_BESIDE, _SHARE_BESIDE = 2.0, 0.05
# A visible joint lies inside the body: behind the surface by up to this share of its distance.
_SHARE_BEHIND = 0.25


def projections(frame: Frame) -> Iterator[Finding]:
    for objects in frame.lists(kinds.KEYPOINTS) if frame.camera else ():
        assert frame.camera
        everyone = frame.joints[objects.column.name]
        if all(joints.has_position.all() for joints in everyone.values()):
            frame.mark_checked("keypoint_off_projection")
        for id_, joints in everyone.items():
            u, v, is_in_front = frame.camera.project(frame.camera.seen(joints.positions, objects.column.axes))
            misses = np.where(is_in_front, np.hypot(*(joints.places.T - [u, v])), np.inf)
            if (is_off := joints.has_position & ~(misses <= _PROJECTION_PIXELS)).any():
                message = (
                    f"Its keypoints {joints.indices[is_off].tolist()} lie up to {misses[is_off].max():.3g} pixels "
                    "from where their positions project."
                )
                yield Finding("keypoint_off_projection", message, "error", objects.column.name, id_)


def on_objects(frame: Frame) -> Iterator[Finding]:
    for objects in frame.lists(kinds.KEYPOINTS):
        others = frame.instance_masks, frame.semantic_masks, frame.lists(kinds.BOXES2D), frame.boxes3d, frame.surfaces
        if any(others) and not objects.ids:
            frame.mark_checked("keypoint_off_object")
        for id_, joints in frame.joints[objects.column.name].items():
            for is_off, place in () if frame.is_wrong(objects.column, id_) else _tests(frame, objects, id_, joints):
                frame.mark_checked("keypoint_off_object")
                if is_off.any() and not _is_on_a_sliver(frame, objects, id_, joints, is_off):
                    message = f"Its keypoints {joints.indices[is_off].tolist()} {place}."
                    yield Finding("keypoint_off_object", message, "error", objects.column.name, id_)
                    break


def _is_on_a_sliver(frame: Frame, objects: Objects, id_: int, joints: Joints, is_off: Array) -> bool:
    """One joint that lies in its 3D box may be seen through a gap that is too narrow to get a pixel."""
    return is_off.sum() == 1 and any(
        not _outside_box(frame, objects, joints, boxes, at)[is_off].any() for boxes, at in _boxes3d(frame, objects, id_)
    )


def _boxes3d(frame: Frame, objects: Objects, id_: int) -> Iterator[tuple[Boxes3D, int]]:
    """Each list that has a sound 3D box of the object, and its place there."""
    for boxes in frame.boxes3d:
        at = boxes.objects.places.get(id_)
        is_usable = frame.share_ids(objects, boxes.objects) and not frame.is_wrong(boxes.column, id_)
        if at is not None and boxes.is_whole[at] and is_usable:
            yield boxes, at


def _tests(frame: Frame, objects: Objects, id_: int, joints: Joints) -> Iterator[tuple[Array, str]]:
    """Which joints fail each test that can be made, and in what way."""
    masks = [each for each in frame.masks_of(objects.column) if id_ in each.counts]
    for mask in masks:
        if not frame.is_wrong(mask.column, id_):
            own = [id_, *frame.capture.descendants(id_)]
            is_off = _beside_pixels(frame, joints, mask, own, np.array(mask.extents[id_]))
            yield is_off, f"are visible, but not on its pixels in '{mask.column.name}'"
    for boxes in frame.partners(objects, kinds.BOXES2D):
        if id_ in boxes.places and not frame.is_wrong(boxes.column, id_):
            edges = boxes.edges[boxes.places[id_]]
            beside = np.maximum(edges[:2] - joints.places, joints.places - edges[2:]).max(axis=1, initial=0)
            is_off = joints.is_visible & (beside > _margin(frame, edges))
            yield _unless_cut(frame, joints, is_off), f"are visible, but outside its box in '{boxes.column.name}'"
    for mask in frame.semantic_masks if frame.is_one_view and not masks and len(joints.places) else ():
        labels, name = mask.column.labels, objects.names.get(id_)
        if name in distinct_classes(frame, mask).values() and not frame.is_wrong(mask.column, id_):
            own = [class_id for class_id, each in labels.items() if each == name or each not in objects.classes]
            extent = np.hstack([joints.places.min(axis=0), joints.places.max(axis=0)])
            is_off = _beside_pixels(frame, joints, mask, own, extent)
            yield is_off, f"are visible, but not on '{name}' in '{mask.column.name}'"
    for solid, at in _boxes3d(frame, objects, id_):
        yield _outside_box(frame, objects, joints, solid, at), f"lie outside its box in '{solid.column.name}'"
    # Noise makes holes, and a smaller frame may lose a thin object.
    is_whole = not (frame.applied.has_depth_noise or frame.applied.is_scaled)
    for surface in frame.surfaces if frame.camera and is_whole else ():
        if not (frame.is_wrong(surface.column) or frame.is_wrong(surface.column, id_)):
            yield _off_surface(frame, objects, joints, surface), f"are far from the surface in '{surface.column.name}'"


def _margin(frame: Frame, edges: Array) -> float:
    return float(_PIXELS_BESIDE * frame.grain + _SHARE_BESIDE * np.nan_to_num(edges[2:] - edges[:2]).max())


def _unless_cut(frame: Frame, joints: Joints, is_off: Array) -> Array:
    """A step may lose the thin part of an object that a joint lies on. Then most of the joints must be off."""
    return is_off & (not frame.applied.is_processed or _are_most(joints, is_off))


def _are_most(joints: Joints, is_off: Array) -> bool:
    return bool(is_off.sum() > max(joints.is_visible.sum() / 2, 1))


def _beside_pixels(frame: Frame, joints: Joints, mask: Mask, own: list[int], extent: Array) -> Array:
    assert frame.size
    margin, is_off = _margin(frame, extent), np.zeros(len(joints.places), bool)
    for at in np.flatnonzero(joints.is_visible & np.isfinite(joints.places).all(axis=1)):
        near = mask.ids[pixel_extent(np.tile(joints.places[at], 2), margin, frame.size)]
        is_off[at] = not any((near == id_).any() for id_ in own)
    return _unless_cut(frame, joints, is_off)


def _outside_box(frame: Frame, objects: Objects, joints: Joints, boxes: Boxes3D, at: int) -> Array:
    """A joint's position lies in the 3D box. Without one, its ray passes through the box."""
    assert frame.camera
    margins = _PIXELS_BESIDE * frame.camera.pixel_width(boxes.centres[:, 2])
    margins = margins + 2 * _SHARE_BESIDE * boxes.halves.max(axis=1)
    owners = np.full(len(joints.places), at)
    distances = boxes.distances(owners, frame.camera.seen(joints.positions, objects.column.axes))
    is_hit = boxes.are_hit(owners, *frame.camera.rays(*joints.places.T), margins)
    return np.where(joints.has_position, distances > margins[at], ~is_hit)


def _off_surface(frame: Frame, objects: Objects, joints: Joints, surface: Surface) -> Array:
    """A visible joint has a surface near it, at about its own depth. One joint alone may lie on an outline."""
    assert frame.camera and frame.size
    around = np.mgrid[-2:3, -2:3].reshape(2, -1).T
    places = (np.nan_to_num(joints.places)[:, None] + around).clip(0, np.subtract(frame.size, 1)).astype(int)
    columns, rows = places.reshape(-1, 2).T
    depths = surface.points(rows, columns)[:, 2].reshape(-1, len(around))
    own = frame.camera.seen(joints.positions, objects.column.axes)[:, 2:]
    is_near = surface.is_at(rows, columns).reshape(depths.shape) & ~(np.abs(depths - own) > _SHARE_BEHIND * own)
    is_off = joints.is_visible & ~is_near.any(axis=1)
    return np.asarray(is_off & _are_most(joints, is_off))
