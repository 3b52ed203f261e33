"""A capture's camera in the conventions of other tools: OpenCV's matrix K, and a pose in a right-handed world."""

import numpy as np

from gtpipe.errors import ArgumentError
from gtpipe.perception.labels.axes import UNITY_WORLD, Axes
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.labels.poses import Z_UP, homogeneous
from gtpipe.perception.model.element_type import Array

WORLD_AXES = "metres, right-handed with z up: Unity's x, z, y"


def camera_matrix(camera: Camera) -> Array:
    """OpenCV's matrix K, in which a pixel's centre is an integer."""
    return np.array([[camera["fx"], 0, camera["cx"] - 0.5], [0, camera["fy"], camera["cy"] - 0.5], [0, 0, 1]])


def camera_to_world(camera: Camera, axes: Axes) -> Array | None:
    """The 4x4 matrix from the camera's frame, in these axes, to `WORLD_AXES`. None if its pose is unknown."""
    rotation, position = camera.transform(axes, UNITY_WORLD)
    matrix = homogeneous(rotation[Z_UP], position[Z_UP])
    return matrix if np.isfinite(matrix).all() else None


def distortion_error(capture: object, limit: str) -> ArgumentError:
    """The error for a lens that a format cannot hold. It stops the export, since other captures have the lens too."""
    return ArgumentError(
        f"{capture}: its camera has lens distortion, and {limit}. Take the distortion out with a 'to_camera' step "
        "that has no settings, or use `to='images'`, which carries it."
    )
