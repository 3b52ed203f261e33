"""The eight element types of Perception's tensors."""

import functools
from typing import Any

import numpy as np
import numpy.typing as npt

from gtpipe._enums import NamedEnum
from gtpipe.errors import ArgumentTypeError

Array = npt.NDArray[Any]


class ElementType(NamedEnum):
    """An element type, with Unity's enum value. Char is one UTF-16 code unit."""

    BYTE = 0
    CHAR = 1
    BOOL = 2
    INT = 3
    UINT = 4
    FLOAT = 5
    DOUBLE = 6
    LONG = 7

    @functools.cached_property
    def dtype(self) -> np.dtype[Any]:
        """The NumPy type with the same bytes."""
        return _DTYPES[self.value]

    @classmethod
    def from_dtype(cls, dtype: npt.DTypeLike) -> "ElementType":
        """Return the element type with the bytes of `dtype`."""
        if (found := _BY_DTYPE.get(np.dtype(dtype))) is None:
            raise ArgumentTypeError(
                f"No element type matches {np.dtype(dtype)}. "
                f"Convert the array to one of {', '.join(map(str, _DTYPES))}."
            )
        return found

    def __str__(self) -> str:
        return self.name.title()


_DTYPES = tuple(map(np.dtype, ("u1", "<u2", "?", "<i4", "<u4", "<f4", "<f8", "<i8")))
_BY_DTYPE = {each.dtype: each for each in ElementType}
