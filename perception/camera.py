"""Pixel intrinsics from the part of Unity's projection matrix that Perception records."""

from collections.abc import Sequence
from typing import NamedTuple

PERSPECTIVE, ORTHOGRAPHIC, FISHEYE = "perspective", "orthographic", "fisheye"

UNITY_NAMES = {PERSPECTIVE: "Perspective", ORTHOGRAPHIC: "Isometric", FISHEYE: "fisheye"}
PROJECTIONS = {name.casefold(): ours for ours, unitys in UNITY_NAMES.items() for name in (ours, unitys)}
"""Our name for each of Unity's, in lower case."""

INTRINSIC_ENTRIES = {PERSPECTIVE: (0, 4, 6, 7), ORTHOGRAPHIC: (0, 4), FISHEYE: ()}
"""The matrix entries that can be worked out again from the intrinsics."""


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
    shift_x, shift_y = matrix[6:8] if projection == PERSPECTIVE else (0.0, 0.0)
    return Intrinsics(
        fx=matrix[0] * width / 2,
        fy=matrix[4] * height / 2,
        cx=(1 - shift_x) * width / 2,
        cy=(1 + shift_y) * height / 2,
    )
