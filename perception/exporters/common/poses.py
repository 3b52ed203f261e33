"""A capture's 3D boxes in OpenCV's camera axes, with what its other labels say of each object. For KITTI and BOP."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gtpipe.perception.exporters.common.cameras import distortion_error
from gtpipe.perception.exporters.common.exporter import Unusable
from gtpipe.perception.exporters.common.trainer_format import Frame
from gtpipe.perception.labels.axes import OPENCV, UNITY, Axes
from gtpipe.perception.labels.boxes import UNCLASSED, Box, Detection, Search, find_boxes, object_fault
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.labels.classes import JoinedClasses, own_classes
from gtpipe.perception.labels.column_choice import ColumnChooser, RunLabelers
from gtpipe.perception.labels.geometry import rotation_matrix
from gtpipe.perception.labels.masks import InstanceMask, InstanceMaskColumns
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column


class Pose(NamedTuple):
    """One object's 3D box."""

    instance_id: int
    number: int
    """Of its class."""
    centre: Array
    axes: Array
    """The directions of its own x, y and z in Unity, as columns. Unity is left-handed, so this matrix mirrors."""
    size: Array
    box: Box | None
    """In the image, if a 2D box or a mask shows the object."""
    is_hidden: bool
    """Whether it is known that nothing of it is in the image."""
    visibility: Mapping[str, float | None]
    """The shares of Unity's occlusion metric, if it has them."""


class Poses:
    """Finds the poses of a source's captures. A format takes either their masks or their 2D boxes."""

    def __init__(self, chooser: ColumnChooser, first_class: int, *, with_masks: bool) -> None:
        self._labelers = RunLabelers(chooser, [chooser.together(kinds.BOXES3D)])
        self.columns = self._labelers.columns
        if not (self.columns and (camera := chooser.camera_of(self.columns[0]))):
            raise chooser.lack("3D boxes and the camera")
        self._camera = camera
        self.classes = JoinedClasses(self.columns, first_class, background=first_class > 0)
        self._boxes = chooser.consult(kinds.BOXES2D) if with_masks else chooser.use_all(chooser.together(kinds.BOXES2D))
        self._masks = InstanceMaskColumns(chooser, self.columns, are_written=with_masks)
        self._occlusion = chooser.use_all(chooser.beside_image(kinds.OCCLUSION))

    def camera(self, frame: Frame) -> Camera:
        """The capture's camera. Raises unless it is a perspective one with intrinsics."""
        camera = Camera.of(frame[self._camera], Axes.of(self._camera))
        if camera.is_distorted:
            raise distortion_error(frame, "KITTI and BOP hold only a pinhole")
        if not camera.has_rays or camera.is_orthographic:
            projection = camera["projection"].item() or "unknown"
            raise Unusable(f"its camera is {projection}, and the format needs a pinhole's intrinsics")
        return camera

    def of(self, frame: Frame) -> tuple[list[Pose], list[Detection], InstanceMask | None]:
        """A capture's poses, the objects in its image that have no 3D box, and its mask. Add its image first."""
        own = self._labelers.of(frame.key["run"])
        if not (own and frame.has_all(own)):
            raise Unusable("it has no 3D boxes, which is not the same as showing no object")
        search = Search(frame.records, frame, frame.size, self.classes, self._masks)
        wanted = self.classes.numbers_of({name for column in own for name in column.labels.values()})
        seen = find_boxes(search, self._boxes, self._masks.listings, wanted)
        if seen.unknown:
            raise Unusable(seen.unknown[0])
        seen = seen.take(seen.has_box)
        boxes: dict[int, Box] = dict(zip(seen.ids.tolist(), map(tuple, seen.boxes.tolist()), strict=True))
        if mask := search.mask(0):
            unboxed = list(frame.labels(own).keys() - boxes.keys())
            for id_, count, box in zip(unboxed, *mask.measure(unboxed), strict=True):
                if count:
                    boxes[id_] = tuple(box)
        poses = self._poses(frame, own, boxes, has_mask=mask is not None)
        is_unposed = np.isin(seen.classes, wanted) & ~np.isin(seen.ids, [pose.instance_id for pose in poses])
        return poses, list(seen.take(is_unposed)), mask

    def _poses(self, frame: Frame, columns: Sequence[Column], boxes: Mapping[int, Box], has_mask: bool) -> list[Pose]:
        visibility = frame.visibility(self._occlusion)
        boxed_classes = own_classes(*(column for column in self._boxes if frame.has(column.name)))
        poses: list[Pose] = []
        for column in columns:
            earlier = {(pose.instance_id, pose.number) for pose in poses}
            objects, signs = frame.objects(column), Axes.of(column).signs_to(OPENCV)
            centres, sizes, rotations = objects.poses
            is_whole = np.isfinite(np.hstack([centres, sizes, rotations])).all(axis=1) & rotations.any(axis=1)
            axes = signs[:, None] * rotation_matrix(rotations) * Axes.of(column).signs_to(UNITY)
            ids, labels = objects.ids.tolist(), objects.names(column).to_pylist()
            for at, (id_, label) in enumerate(zip(ids, labels, strict=True)):
                if (number := self.classes.numbers.get(label)) is None:
                    frame.losses[UNCLASSED] += 1
                    continue
                shares = visibility.get(id_, {})
                if id_ in boxes:
                    is_hidden = False
                elif shares.get("percent_visible") is not None:
                    is_hidden = shares["percent_visible"] == 0
                else:  # it is hidden if some labeler would have shown it
                    is_hidden = label in boxed_classes or (has_mask and self._masks.paint(frame.key["run"], label))
                if not is_whole[at]:
                    if not is_hidden:
                        raise Unusable(object_fault(id_, label, "has an incomplete 3D box"))
                    frame.losses["Hidden objects left out, since their 3D box is incomplete"] += 1
                elif (id_, number) not in earlier:
                    placement = centres[at] * signs, axes[at], np.abs(sizes[at])
                    poses.append(Pose(id_, number, *placement, boxes.get(id_), is_hidden, shares))
        return poses
