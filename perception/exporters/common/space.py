"""Depth, points and poses in OpenCV's camera axes: x right, y down, z forward."""

import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gtpipe.errors import ArgumentError
from gtpipe.perception.codecs.encoders import encode_png
from gtpipe.perception.exporters.common.columns import Columns
from gtpipe.perception.exporters.common.exporter import Unusable
from gtpipe.perception.exporters.common.frame import Frame
from gtpipe.perception.labels.camera import ORTHOGRAPHIC, PERSPECTIVE
from gtpipe.perception.labels.geometry import rotation_matrix, to_opencv
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column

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


class Depths:
    """Whichever of depth and range a capture has, as the distance along the optical axis."""

    def __init__(self, columns: Columns, *, as_points: bool = False) -> None:
        self.columns = columns.each(kinds.DEPTH, kinds.RANGE)
        self._spares = columns.spares(kinds.DEPTH, kinds.RANGE)
        readable = [*self.columns, *(column for column, _ in self._spares)]
        with_rays = [column for column in readable if as_points or column.kind == kinds.RANGE]
        cameras = [columns.camera_of(column) for column in with_rays]
        self.camera = cameras[0] if cameras else None

    def of(self, frame: Frame) -> Array | None:
        """Metres, with 0 for no surface. None if the capture has none, or has range and no rays."""
        column = frame.first(self.columns, self._spares)
        if column is None or (column.kind == kinds.RANGE and not has_rays(frame[self.camera])):
            return None
        values = frame.pixels(column).astype(np.float32)
        values[~((values > 0) & np.isfinite(values))] = 0
        if column.kind == kinds.DEPTH:
            return values
        x, y = self._rays(frame, values.shape)
        if frame[self.camera]["projection"] == ORTHOGRAPHIC:
            return np.asarray(np.sqrt(np.maximum(values * values - x * x - y * y, 0)))
        return np.asarray(values / np.sqrt(x * x + y * y + 1))

    def points(self, frame: Frame) -> Array | None:
        """(H, W, 3), all 0 where there is no surface."""
        if not has_rays(frame[self.camera]) or (z := self.of(frame)) is None:
            return None
        x, y = self._rays(frame, z.shape)
        reach = z > 0 if frame[self.camera]["projection"] == ORTHOGRAPHIC else z
        return np.stack([x * reach, y * reach, z], axis=2)

    def add_png(self, frame: Frame, path: str, scale: float, *, may_coarsen: bool = False) -> float:
        """Writes 16-bit levels of `scale` millimetres. Returns the scale, which `may_coarsen` until the depth fits."""
        if (metres := self.of(frame)) is None:
            frame.losses["Captures with no depth file, for lack of depth or of intrinsics"] += bool(self.columns)
            return scale
        farthest = float(metres.max())
        if round(farthest * 1000 / scale) > _LEVELS:
            fitting = math.ceil(farthest * 1000 / _LEVELS)
            if not may_coarsen:
                raise ArgumentError(
                    f"{frame}: its depth reaches {farthest:g} m, and a PNG of {scale:g} mm a level ends at "
                    f"{_LEVELS * scale / 1000:g} m. Give --depth-scale {fitting} or more, or clip the depth in a step."
                )
            frame.losses[f"Captures with a depth_scale above {scale:g}, so that their farthest surface fits"] += 1
            scale = float(fitting)
        # Only "no surface" is 0, however near a surface is.
        levels = np.maximum(np.rint(metres.astype(float) * (1000 / scale)), metres > 0)
        frame.files[path] = encode_png(levels.astype(np.uint16))
        return scale

    def _rays(self, frame: Frame, shape: tuple[int, ...]) -> tuple[Array, Array]:
        camera = frame[self.camera]
        x = ((np.arange(shape[1]) + 0.5) * camera["width"] / shape[1] - camera["cx"]) / camera["fx"]
        y = ((np.arange(shape[0]) + 0.5) * camera["height"] / shape[0] - camera["cy"]) / camera["fy"]
        return x.astype(np.float32), y.astype(np.float32)[:, None]


def is_in_world(column: Column) -> bool:
    return (column.axes or "").endswith("world")
