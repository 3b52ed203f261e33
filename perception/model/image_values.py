"""What the values of an image mean."""

import dataclasses

from gtpipe.perception.model.element_type import ElementType
from gtpipe.perception.model.schema import Column

NORMALIZED = "normalized"
"""The encoding of an image whose details give its `mean` and `std`, as shares of white."""
COLORIZED = "colorized"
"""A detail of an image that shows labels in colours, and is not what the camera saw."""
BYTE_SCALE = 255
_FULL_SCALE = "full_scale"


def full_scale(column: Column) -> float | None:
    """Return the value of white, such as 255 or 1. None if that is unknown, or if the image is normalized."""
    scale = column.details.get(_FULL_SCALE, BYTE_SCALE if column.element_type is ElementType.BYTE else None)
    return scale if isinstance(scale, int | float) and scale > 0 and column.encoding != NORMALIZED else None


def with_full_scale(column: Column, scale: float | None) -> Column:
    """Return the column, saying what its value of white is. Bytes of 0 to 255 need not say so."""
    details = {key: value for key, value in column.details.items() if key != _FULL_SCALE}
    plain = dataclasses.replace(column, details=details)
    if scale in (None, full_scale(plain)):
        return plain
    return dataclasses.replace(column, details={**details, _FULL_SCALE: scale})


def is_colorized(column: Column) -> bool:
    return COLORIZED in column.details
