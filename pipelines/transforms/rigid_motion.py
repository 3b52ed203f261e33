"""How each object and the background move from one capture's camera frame to another's, in OpenCV's axes."""

from typing import NamedTuple

import numpy as np

from gtpipe.perception.labels.axes import OPENCV, UNITY_WORLD, Axes
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.labels.geometry import rotation_matrix
from gtpipe.perception.labels.keys import first_places, is_among, object_keys, union
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.labels.poses import homogeneous, inverted
from gtpipe.perception.model.element_type import Array

# An object has deformed if its box or a joint is further than this share of its diagonal from where it should be.
_RIGID = 1e-3


class Listed(NamedTuple):
    """The objects of one column in some captures, and the cameras of those."""

    objects: Objects
    axes: Axes
    cameras: Camera

    def to_camera(self, captures: Array) -> Array:
        """(N, 4, 4): from the column's axes to those of the camera, for each of these captures."""
        matrices = homogeneous(*self.cameras.transform(self.axes, OPENCV))
        return np.asarray(np.broadcast_to(matrices, (len(self.objects.is_null), 4, 4))[captures])


class Motions(NamedTuple):
    """The motions of some objects. Of a repeated key's, the first counts."""

    keys: Array
    matrices: Array
    """(N, 4, 4), with NaN for a motion that is unknown."""
    diagonals: Array
    """Of the objects' boxes."""

    @classmethod
    def joined(cls, *parts: "Motions") -> "Motions":
        empty = cls(np.empty(0, np.int64), np.empty((0, 4, 4)), np.empty(0))
        return cls(*map(np.concatenate, zip(empty, *parts, strict=True)))

    def without(self, *keys: Array) -> "Motions":
        """The same, but with an unknown motion for the objects that have these keys."""
        unknown = union(*keys)
        lost = Motions(unknown, np.full((len(unknown), 4, 4), np.nan), np.full(len(unknown), np.nan))
        return self.joined(lost, self)


def of_background(now: Camera, then: Camera) -> Array:
    """(N, 4, 4): the motion of what stands still in the world. NaN where a camera has no pose."""
    to_world, from_world = now.transform(OPENCV, UNITY_WORLD), then.transform(UNITY_WORLD, OPENCV)
    return np.asarray(homogeneous(*from_world) @ homogeneous(*to_world))


def of_boxes(now: Listed, then: Listed, ids_last: Array) -> Motions:
    """The motion of each 3D box. It is known if both captures have the box once, with one class and one size.

    `ids_last` says for each capture whether an id means one object in both. If not, it must be alone in its class.
    """
    boxes, later = now.objects, then.objects
    places = later.find(boxes.keys)
    sizes, poses = _placed(now)
    later_sizes, later_poses = (_at(each, places) for each in _placed(then))
    diagonals = np.linalg.norm(sizes, axis=1)
    is_known = np.abs(sizes - later_sizes).max(axis=1) <= _RIGID * diagonals
    classes, later_classes = _class_keys(boxes), _class_keys(later)
    is_known &= _at(later_classes, places, -1) == classes
    is_known &= ~is_among(boxes.keys, _repeated(boxes.keys, later.keys))
    is_known &= ids_last[boxes.owners] | ~is_among(classes, _repeated(classes, later_classes))
    motions = later_poses @ homogeneous(*inverted(poses[:, :3, :3], poses[:, :3, 3]))
    return Motions(boxes.keys, np.where(is_known[:, None, None], motions, np.nan), diagonals)


def not_rigid(now: Listed, then: Listed, motions: Motions) -> Array:
    """The keys of the objects with joints, apart from those whose joints in 3D all move as their box does."""
    objects, joints, later = now.objects, now.objects.inner("points"), then.objects.inner("points")
    partners = then.objects.find(objects.keys)[joints.owners].astype(np.int64)
    wanted, offered = object_keys(partners, joints["index"]), object_keys(later.owners, later["index"])
    starts, ends = _joint_positions(now), _at(_joint_positions(then), first_places(offered, wanted))
    own = first_places(motions.keys, objects.keys)[joints.owners]
    errors = np.linalg.norm((_at(motions.matrices, own) @ starts[..., None])[..., 0] - ends, axis=1)
    compared, strays = np.isfinite(errors), errors > _RIGID * _at(motions.diagonals, own)
    has_compared, has_strays = (np.bincount(joints.owners, each, objects.count) > 0 for each in (compared, strays))
    return np.asarray(objects.keys[has_strays | ~has_compared])


def _placed(boxes: Listed) -> tuple[Array, Array]:
    """Each box's size, and the matrix from its own frame to the camera's."""
    centres, sizes, rotations = boxes.objects.poses
    return sizes, boxes.to_camera(boxes.objects.owners) @ homogeneous(rotation_matrix(rotations), centres)


def _joint_positions(listed: Listed) -> Array:
    """(N, 4): each joint in the camera's frame. NaN for one that is not labelled, or not in 3D."""
    joints = listed.objects.inner("points")
    positions = np.c_[joints.vectors("position", 3), np.ones(joints.count)]
    seen = (listed.to_camera(listed.objects.owners[joints.owners]) @ positions[..., None])[..., 0]
    return np.where((joints["state"] > 0)[:, None], seen, np.nan)


def _class_keys(objects: Objects) -> Array:
    """One number for each pair of a capture and a class."""
    return object_keys(objects.owners, np.nan_to_num(objects["label_id"]))


def _repeated(*lists: Array) -> Array:
    """The keys that any one of the lists has several times."""
    return np.concatenate([keys[first_places(keys, keys) != np.arange(len(keys))] for keys in lists])


def _at(values: Array, places: Array, missing: float = np.nan) -> Array:
    """The rows at these places, with `missing` for the place -1."""
    return np.asarray(np.concatenate([values, np.full((1, *values.shape[1:]), missing)])[places])
