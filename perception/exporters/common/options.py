"""The choices that some export formats offer."""

import math
from collections.abc import Sequence
from dataclasses import dataclass, fields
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
    def checked(cls, pick: object, *others: object) -> Self:
        """The options from a user's arguments, in the order of the fields. Raises ArgumentError for a bad one."""
        given = [pick] if isinstance(pick, str) else pick, *others
        options = cls(*(coerce(field.name, value, field.type) for field, value in zip(fields(cls), given, strict=True)))
        if (scale := options.depth_scale) is not None and not 0 < scale < math.inf:
            raise ArgumentError(f"'depth_scale' is the millimetres in one level, and must be above 0, not {scale:g}.")
        return options

    def given(self) -> list[str]:
        """The names of the options that the user set."""
        return [name for name, value in vars(self).items() if value]
