"""Enums whose members can also be given by name."""

from enum import Enum
from typing import Self

from gtpipe.errors import ArgumentError, suggest


class NamedEnum(Enum):
    """`Mode("half_pixel")`, `Mode("HalfPixel")` and `Mode(Mode.HALF_PIXEL)` are the same member."""

    @classmethod
    def _missing_(cls, value: object) -> Self:
        wanted = str(value).strip().replace("_", "").casefold()
        for member in cls:
            if member.name.replace("_", "").casefold() == wanted:
                return member
        names = [member.name.lower() for member in cls]
        raise ArgumentError(f"{value!r} is no {cls.__name__}. {suggest(str(value), names)}")
