"""What a loader's sample consists of, and nesting the values of its captures."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from gtpipe._arguments import checked_integer, coerce
from gtpipe.errors import ArgumentError

_LONGEST = 2**31 - 1


class SampleShape(NamedTuple):
    """The arguments `views`, `clip` and `stride`."""

    views: tuple[str, ...] | None
    clip: int | None
    stride: int

    @property
    def axes(self) -> tuple[int, ...]:
        """The lengths of the axes for time and for the views, each only if it was asked for."""
        return tuple(filter(None, (self.clip, len(self.views or ()))))

    @property
    def is_video(self) -> bool:
        """Whether there are several frames."""
        return (self.clip or 1) > 1

    @property
    def is_stereo(self) -> bool:
        """Whether there are several views."""
        return len(self.views or ()) > 1


def checked_shape(views: object, clip: object, stride: object) -> SampleShape | None:
    """Check the arguments as the user gave them. None if a sample is a single capture."""
    names = coerce("views", [views] if isinstance(views, str) else views, Sequence[str] | None)
    length = None if clip is None else checked_integer("clip", clip, 1, _LONGEST)
    shape = SampleShape(names, length, checked_integer("stride", stride, 1, _LONGEST))
    if names == ():
        raise ArgumentError("'views' is empty. Name the sensors, as in views=['left', 'right'], or leave it out.")
    if shape.stride > 1 and length is None:
        raise ArgumentError("'stride' is the number of steps between the frames of a clip. Give 'clip' too.")
    return shape if shape.axes else None


def nested(values: list[Any], axes: Sequence[int]) -> list[Any]:
    """Group a value for each capture into lists in lists, the inner ones of these lengths."""
    for length in reversed(axes):
        values = [values[start : start + length] for start in range(0, len(values), length)]
    return values
