"""The coordinate axes of 3D columns. A schema stores them as a string, such as "unity_camera"."""

from typing import NamedTuple

import numpy as np

from gtpipe._enums import NamedEnum
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column


class Convention(NamedEnum):
    """Unity has x right, y up and z forward. OpenCV has y down, and OpenGL has z backward."""

    UNITY = "unity"
    OPENCV = "opencv"
    OPENGL = "opengl"


class Space(NamedEnum):
    """Whether coordinates are relative to the camera or to the world."""

    CAMERA = "camera"
    WORLD = "world"


_TO_OPENCV = {Convention.UNITY: (1, -1, 1), Convention.OPENCV: (1, 1, 1), Convention.OPENGL: (1, -1, -1)}


class Axes(NamedTuple):
    """A convention and a space. `str(axes)` is what `Column.axes` holds."""

    convention: Convention
    space: Space = Space.CAMERA

    @classmethod
    def of(cls, column: Column) -> "Axes":
        """The axes of a column. One that states none has those of Unity's camera."""
        convention, _, space = (column.axes or "unity").partition("_")
        return cls(Convention(convention), Space(space or "camera"))

    def __str__(self) -> str:
        return f"{self.convention.value}_{self.space.value}"

    @property
    def is_world(self) -> bool:
        return self.space is Space.WORLD

    def signs_to(self, other: "Axes") -> Array:
        """The factors for x, y and z that change a vector to the other's convention. Its space stays."""
        return np.multiply(_TO_OPENCV[self.convention], _TO_OPENCV[other.convention], dtype=float)


UNITY, OPENCV, OPENGL = Axes(Convention.UNITY), Axes(Convention.OPENCV), Axes(Convention.OPENGL)
UNITY_WORLD = Axes(Convention.UNITY, Space.WORLD)
