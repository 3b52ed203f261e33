"""The camera in a `camera_params` file of Replicator."""

from typing import Any

import numpy as np

from gtpipe.perception.codecs.decoders import checked_size
from gtpipe.perception.io import json_fields as fields
from gtpipe.perception.io.json_fields import Node, vector
from gtpipe.perception.labels.axes import OPENGL
from gtpipe.perception.labels.camera import FISHEYE, ORTHOGRAPHIC, PERSPECTIVE, Camera, Intrinsics, intrinsics
from gtpipe.perception.labels.poses import Extrinsics
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.readers.renderers import values
from gtpipe.perception.readers.renderers.values import Record

_MATRIX = vector(16, fields.NUMBER)
UP_AXES = {"y": np.array([[1.0, 0, 0], [0, 0, -1], [0, 1, 0]]), "z": np.eye(3)}
"""For each axis that a stage may have as up, the rotation that makes that z."""
_ROUNDING = 1e-4


class CameraParams:
    """A parsed file. Its matrices take points as rows, and its lengths are in the scene's units."""

    def __init__(self, content: Any) -> None:
        self._node = node = Node(content)
        width, height = node.required("renderProductResolution", vector(2, fields.NATURAL))
        self.size = checked_size((height, width), "renderProductResolution")
        self.unit: float = node.required("metersPerSceneUnit", values.POSITIVE)
        self._matrix = node.required("cameraProjection", _MATRIX)
        is_pinhole = (node.optional("cameraModel", fields.TEXT) or "pinhole").strip().casefold() == "pinhole"
        # A distorted camera has a matrix too, which does not describe it.
        self.projection = FISHEYE if not is_pinhole else PERSPECTIVE if self._matrix[11] else ORTHOGRAPHIC

    def lens(self) -> Intrinsics:
        matrix, (height, width) = self._matrix, self.size
        shift, scale = matrix[8:10], 1.0
        if self.projection == ORTHOGRAPHIC:
            shift, scale = [-matrix[12], -matrix[13]], self.unit
        if any(self._node.optional("cameraApertureOffset", fields.VECTOR2) or ()) and not any(shift):
            return Intrinsics()  # the principal point is not the centre, and the matrix does not say where it is
        return intrinsics([matrix[0] / scale, 0, 0, 0, matrix[5] / scale, 0, *shift], self.projection, width, height)

    def has_rays(self) -> bool:
        """Whether the direction of each pixel's ray from the camera's position is known."""
        return self.projection == PERSPECTIVE and bool(Camera.of(self.record()).has_rays)

    def near(self) -> float:
        """Return the distance of the near plane in metres."""
        return float(self._node.required("cameraNearFar", fields.VECTOR2)[0] * self.unit)

    def ray_lengths(self) -> Array:
        """Return the length of each pixel's ray at a depth of 1."""
        camera, (height, width) = Camera.of(self.record()), self.size
        return 1 / camera.depth_from_range(*camera.image_rays(height, width), np.ones(1))

    def extrinsics(self) -> Extrinsics:
        view = np.reshape(self._node.required("cameraViewTransform", _MATRIX), (4, 4))
        rotation = values.checked_rotation(view[:3, :3].T, "cameraViewTransform")
        # A camera inherits the scale of the prim that carries it.
        scale = np.cbrt(np.linalg.det(view[:3, :3]))
        return Extrinsics.from_world(rotation, view[3, :3] * self.unit / scale, OPENGL)

    def upright_axes(self) -> set[str]:
        """Return those of `UP_AXES` for which the camera has no roll, is not upside down, and faces no zenith."""
        found = set()
        for axis, to_z_up in UP_AXES.items():
            right, up, forward = self.extrinsics().rotation @ to_z_up[2]
            if abs(right) < _ROUNDING and (up > _ROUNDING or forward < _ROUNDING - 1):
                found.add(axis)
        return found

    def record(self, up_axis: str | None = None) -> Record:
        """Return the value of `camera`. Our world has y up, so without the stage's `up_axis` there is no pose."""
        pose = None
        if up_axis:
            rotation, shift = self.extrinsics()
            pose = Extrinsics(rotation @ UP_AXES[up_axis].T, shift)
        return values.camera(self.size, self.lens(), pose, self.projection)
