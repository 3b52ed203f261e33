"""Pixel intrinsics from the part of Unity's projection matrix that Perception records."""

from collections.abc import Sequence
from typing import NamedTuple

PERSPECTIVE, ORTHOGRAPHIC, FISHEYE = "perspective", "orthographic", "fisheye"

UNITY_NAMES = {PERSPECTIVE: "Perspective", ORTHOGRAPHIC: "Isometric", FISHEYE: "fisheye"}
PROJECTIONS = {name.casefold(): ours for ours, unitys in UNITY_NAMES.items() for name in (ours, unitys)}
"""Our name for each of Unity's, in lower case."""


class Intrinsics(NamedTuple):
    """In pixels from the image's top-left corner. An orthographic camera's fx and fy are pixels per metre."""

    fx: float | None = None
    fy: float | None = None
    cx: float | None = None
    cy: float | None = None


def projection_of(matrix: Sequence[float]) -> str:
    """The projection of a camera that does not state it."""
    # The last entry is -(far + near) / (far - near) in perspective, and -2 / (far - near) without.
    return PERSPECTIVE if matrix[8] <= -1 else ORTHOGRAPHIC


def intrinsics(matrix: Sequence[float], projection: str, width: int, height: int) -> Intrinsics:
    """`matrix` is the upper-left 3x3 of the OpenGL-style projection matrix, column by column."""
    if projection == FISHEYE:
        return Intrinsics()  # Unity writes the identity, and no field of view.
    # Unity writes zeros for an orthographic camera; a crop that gtpipe exported does not.
    shift_x, shift_y = matrix[6:8]
    return Intrinsics(
        fx=matrix[0] * width / 2,
        fy=matrix[4] * height / 2,
        cx=(1 - shift_x) * width / 2,
        cy=(1 + shift_y) * height / 2,
    )


def projection_matrix(camera: Intrinsics, width: int, height: int, last_entry: float) -> list[float]:
    """The inverse of `intrinsics`. The last entry holds the clipping planes, which intrinsics do not."""
    fx, fy, cx, cy = camera
    assert fx is not None and fy is not None and cx is not None and cy is not None
    return [2 * fx / width, 0.0, 0.0, 0.0, 2 * fy / height, 0.0, 1 - 2 * cx / width, 2 * cy / height - 1, last_entry]
