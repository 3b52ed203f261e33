"""Options with fixed values, which users may spell in any case."""

from collections.abc import Sequence
from enum import Enum
from typing import Self

from gtpipe.errors import ArgumentError, suggest


def match_option(typed: str, known: Sequence[str], what: str = "option") -> str:
    """Return the known value that `typed` spells, whatever its case and underscores."""
    by_folded = {name.replace("_", "").casefold(): name for name in known}
    if (name := by_folded.get(typed.strip().replace("_", "").casefold())) is None:
        raise ArgumentError(f"{typed!r} is no {what}. {suggest(typed, known)}")
    return name


class NamedEnum(Enum):
    """An enum whose members can be given by name: `Mode("half_pixel")` and `Mode("HalfPixel")` are one member."""

    @classmethod
    def _missing_(cls, value: object) -> Self:
        members = {member.name.lower(): member for member in cls}
        return members[match_option(str(value), list(members), cls.__name__)]
