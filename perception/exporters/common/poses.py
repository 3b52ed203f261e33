"""A capture's 3D boxes in OpenCV's camera axes, with what its other labels say of each object."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtpipe.perception.exporters.common.boxes import Box
from gtpipe.perception.exporters.common.columns import Columns, classes_of
from gtpipe.perception.exporters.common.detections import fraction
from gtpipe.perception.exporters.common.exporter import IncompleteLabels, Unusable
from gtpipe.perception.exporters.common.frame import UNCLASSED, Frame
from gtpipe.perception.exporters.common.instance_masks import InstanceMasks, Pixels
from gtpipe.perception.exporters.common.labelers import JoinedClasses, Labelers
from gtpipe.perception.exporters.common.sightings import Sighting, label_of, sightings
from gtpipe.perception.exporters.common.space import rotation_from_unity
from gtpipe.perception.labels.geometry import to_opencv
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column


class Pose(NamedTuple):
    instance_id: int
    number: int
    """Of its class."""
    centre: Array
    axes: Array
    """Its own x, y and z in Unity, as columns."""
    size: Array
    box: Box | None
    """In the picture, if a 2D box or a mask shows the object."""
    is_hidden: bool
    """Whether it is known that nothing of it is in the picture."""
    occlusion: Mapping[str, Any] | None


class Posed(NamedTuple):
    poses: list[Pose]
    unposed: list[Sighting]
    """Objects of the classes that are in the picture and have no 3D box. Unity gives none to terrain, for one."""
    pixels: Pixels | None


class Poses:
    def __init__(self, columns: Columns, first_class: int, *, with_masks: bool) -> None:
        self._labelers = Labelers(columns, [columns.together(kinds.BOXES3D)])
        self.columns = self._labelers.columns
        if not (self.columns and (camera := columns.camera_of(self.columns[0]))):
            raise columns.lack("3D boxes and the camera")
        self.camera = camera
        self.classes = JoinedClasses(self.columns, first_class, background=first_class > 0)
        # A format that writes masks does not write 2D boxes.
        self._boxes = columns.consult(kinds.BOXES2D) if with_masks else columns.use_all(columns.together(kinds.BOXES2D))
        self._masks = InstanceMasks(columns, self.columns, are_written=with_masks)
        self._occlusion = columns.use_all(columns.beside_image(kinds.OCCLUSION))

    def of(self, frame: Frame) -> Posed:
        """Call it after the picture is added."""
        own, pixels = self._labelers.of(frame), self._masks.of(frame)
        if not (own and all(map(frame.has, own))):
            raise Unusable("it has no 3D boxes, which is not the same as showing no object")
        classes = {name for column in own for name in column.labels.values()}
        seen = [each for each in sightings(frame, self._boxes, self._masks.listings, pixels, classes) if each.box]
        boxes = {each.instance_id: each.box for each in seen}
        unboxed = {each["instance_id"] for each in frame.records(own)} - boxes.keys()
        boxes |= {id_: region.box for id_, region in (pixels.regions(unboxed) if pixels else {}).items()}

        poses = self._poses(frame, own, boxes, pixels is not None)
        posed = {pose.instance_id for pose in poses}
        return Posed(poses, [each for each in seen if each.label in classes and each.instance_id not in posed], pixels)

    def _poses(
        self, frame: Frame, columns: Sequence[Column], boxes: Mapping[int, Box | None], has_mask: bool
    ) -> list[Pose]:
        occlusion, boxed_classes = frame.by_id(self._occlusion), classes_of(*filter(frame.has, self._boxes))
        poses: list[Pose] = []
        for column in columns:
            earlier = {(pose.instance_id, pose.number) for pose in poses}
            for record in frame[column]:
                id_, label = record["instance_id"], label_of(record, column)
                if label is None or (number := self.classes.numbers.get(label)) is None:
                    frame.losses[UNCLASSED] += 1
                    continue
                share = fraction(occlusion.get(id_), "percent_visible")
                would_show = label in boxed_classes or (has_mask and self._masks.paints(frame, label))
                is_hidden = id_ not in boxes and (would_show if share is None else share == 0)
                if (placement := _placement(record, column)) is None:
                    if not is_hidden:
                        raise IncompleteLabels.of(id_, label, "has an incomplete 3D box")
                    frame.losses["Hidden objects left out, since their 3D box is incomplete"] += 1
                elif (id_, number) not in earlier:
                    poses.append(Pose(id_, number, *placement, boxes.get(id_), is_hidden, occlusion.get(id_)))
        return poses


def _placement(box: Mapping[str, Any], column: Column) -> tuple[Array, Array, Array] | None:
    """The centre, the axes and the size. None if a number is missing."""
    centre, size, rotation = (np.array(box[name] or (), float) for name in ("translation", "size", "rotation"))
    is_whole = (len(centre), len(size), len(rotation)) == (3, 3, 4)
    if not (is_whole and np.isfinite([*centre, *size, *rotation]).all() and rotation.any()):
        return None
    return centre * to_opencv(column.axes), rotation_from_unity(rotation, column.axes), np.abs(size)
