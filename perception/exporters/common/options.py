"""The choices that some export formats offer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self

from gtpipe._arguments import coerce
from gtpipe._enums import NamedEnum
from gtpipe.errors import ArgumentError


class Masks(NamedEnum):
    """How COCO annotations hold their masks."""

    RLE = "rle"
    POLYGONS = "polygons"
    NONE = "none"


@dataclass(frozen=True)
class ExportOptions:
    """The options of an export. Each is None, empty or false unless the user set it."""

    pick: Sequence[str] = ()
    masks: Masks | None = None
    jpeg: bool = False
    depth_scale: float | None = None
    lidar: bool = False
    upright: bool = False

    @classmethod
    def checked(
        cls, pick: object, masks: object, jpeg: object, depth_scale: object, lidar: object, upright: object
    ) -> Self:
        """The options from a user's arguments. Raises ArgumentError for a bad one."""
        names = coerce("pick", pick, Sequence[str] | str)
        scale = coerce("depth_scale", depth_scale, float | None)
        if scale is not None and not 0 < scale < math.inf:
            raise ArgumentError(f"'depth_scale' is the millimetres in one level, and must be above 0, not {scale:g}.")
        return cls(
            (names,) if isinstance(names, str) else names,
            coerce("masks", masks, Masks | None),
            coerce("jpeg", jpeg, bool),
            scale,
            coerce("lidar", lidar, bool),
            coerce("upright", upright, bool),
        )

    def given(self) -> list[str]:
        """The names of the options that the user set."""
        return [name for name, value in vars(self).items() if value]
