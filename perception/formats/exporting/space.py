"""Depth, points and poses in OpenCV's camera axes: x right, y down, z forward."""

from collections.abc import Iterator, Mapping
from typing import Any, NamedTuple

import numpy as np

from gtpipe.perception import kinds
from gtpipe.perception.camera import ORTHOGRAPHIC, PERSPECTIVE
from gtpipe.perception.classes import Classes
from gtpipe.perception.element_type import Array
from gtpipe.perception.formats.encoders import encode_png
from gtpipe.perception.formats.exporter import Unusable
from gtpipe.perception.formats.exporting.columns import Columns
from gtpipe.perception.formats.exporting.frame import Frame
from gtpipe.perception.formats.exporting.things import UNCLASSED
from gtpipe.perception.geometry import rotation_matrix, to_opencv
from gtpipe.perception.schema import Column

_LEVELS = np.iinfo(np.uint16).max


def has_rays(camera: Mapping[str, Any] | None) -> bool:
    if not camera or camera["projection"] not in (PERSPECTIVE, ORTHOGRAPHIC):
        return False
    values = np.array([camera[name] for name in ("width", "height", "fx", "fy", "cx", "cy")], float)
    return bool(np.isfinite(values).all() and values[:4].all())


def camera_matrix(camera: Mapping[str, Any] | None) -> Array:
    """OpenCV's, in which a pixel's centre is a whole number."""
    if not (camera and has_rays(camera) and camera["projection"] == PERSPECTIVE):
        projection = (camera and camera["projection"]) or "unknown"
        raise Unusable(f"its camera is {projection}, and the format needs a pinhole's intrinsics")
    return np.array([[camera["fx"], 0, camera["cx"] - 0.5], [0, camera["fy"], camera["cy"] - 0.5], [0, 0, 1]])


def rotation_from_unity(quaternion: Any, axes: str | None) -> Array:
    """Takes a thing's own axes, as Unity has them, to OpenCV's of its parent. So it mirrors."""
    signs = to_opencv(axes)
    result: Array = signs[:, None] * rotation_matrix(np.array(quaternion, float)) * (signs * to_opencv("unity"))
    return result


class Pose(NamedTuple):
    instance_id: int
    number: int
    """Of its class."""
    centre: Array
    axes: Array
    """Its own x, y and z in Unity, as columns."""
    size: Array


class Poses:
    def __init__(self, columns: Columns, first_class: int) -> None:
        boxes, self.camera = columns.one(kinds.BOXES3D), columns.one(kinds.CAMERA)
        if not (boxes and self.camera):
            raise columns.lack("3D boxes and the camera")
        self._boxes, self.classes = boxes, Classes(boxes, first_class)

    def of(self, frame: Frame) -> Iterator[Pose]:
        if not frame.has(self._boxes):
            raise Unusable("it has no 3D boxes, which is not the same as showing no object")
        for box in frame[self._boxes]:
            centre, size, rotation = (np.array(box[name] or (), float) for name in ("translation", "size", "rotation"))
            is_whole = (len(centre), len(size), len(rotation)) == (3, 3, 4)
            if not (is_whole and np.isfinite([*centre, *size, *rotation]).all() and rotation.any()):
                frame.losses["Objects left out, since their 3D box is incomplete"] += 1
            elif (number := self.classes.number_of(box, self._boxes)) is None:
                frame.losses[UNCLASSED] += 1
            else:
                axes = self._boxes.axes
                turn = rotation_from_unity(rotation, axes)
                yield Pose(box["instance_id"], number, centre * to_opencv(axes), turn, np.abs(size))


class Depths:
    """Whichever of depth and range a capture has, as the distance along the optical axis."""

    def __init__(self, columns: Columns) -> None:
        self.columns = columns.each(kinds.DEPTH, kinds.RANGE)
        self._camera = columns.one(kinds.CAMERA)

    def of(self, frame: Frame) -> Array | None:
        """Metres, with 0 for no surface. None if the capture has none, or has range and no rays."""
        column = frame.first(self.columns)
        if column is None or (column.kind == kinds.RANGE and not has_rays(frame[self._camera])):
            return None
        values = frame.pixels(column).astype(np.float32)
        values[~((values > 0) & np.isfinite(values))] = 0
        if column.kind == kinds.DEPTH:
            return values
        x, y = self._rays(frame, values.shape)
        if frame[self._camera]["projection"] == ORTHOGRAPHIC:
            return np.asarray(np.sqrt(np.maximum(values * values - x * x - y * y, 0)))
        return np.asarray(values / np.sqrt(x * x + y * y + 1))

    def points(self, frame: Frame) -> Array | None:
        """(H, W, 3), all 0 where there is no surface."""
        if not has_rays(frame[self._camera]) or (z := self.of(frame)) is None:
            return None
        x, y = self._rays(frame, z.shape)
        reach = z > 0 if frame[self._camera]["projection"] == ORTHOGRAPHIC else z
        return np.stack([x * reach, y * reach, z], axis=2)

    def add_png(self, frame: Frame, path: str, millimetres: float) -> Array | None:
        """Writes 16-bit levels of that many millimetres, and returns them."""
        if (metres := self.of(frame)) is None:
            frame.losses["Captures with no depth file, for lack of depth or of intrinsics"] += bool(self.columns)
            return None
        levels = np.rint(metres.astype(float) * (1000 / millimetres))
        too_far = levels > _LEVELS
        fate = (
            f"Depth pixels written as 0, since they are beyond {_LEVELS * millimetres / 1000:g} m (raise --depth-scale)"
        )
        frame.losses[fate] += int(too_far.sum())
        levels = np.where(too_far, 0, levels).astype(np.uint16)
        frame.files[path] = encode_png(levels)
        return np.asarray(levels)

    def _rays(self, frame: Frame, shape: tuple[int, ...]) -> tuple[Array, Array]:
        camera = frame[self._camera]
        x = ((np.arange(shape[1]) + 0.5) * camera["width"] / shape[1] - camera["cx"]) / camera["fx"]
        y = ((np.arange(shape[0]) + 0.5) * camera["height"] / shape[0] - camera["cy"]) / camera["fy"]
        return x.astype(np.float32), y.astype(np.float32)[:, None]


def is_in_world(column: Column) -> bool:
    return (column.axes or "").endswith("world")
