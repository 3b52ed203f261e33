"""Internal ops that sample an image at places which two maps give, one place for each pixel of the result.

`across` and `down` are (height, width), and hold shares of the image's width and height, from 0 to 1. So one pair
serves images of any resolution. A place is rounded to 1/256 of a pixel, which keeps float32's errors from blurring an
image that does not move, and from deciding a tie. `axes` are those of the image's width and height.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from gtpipe.sentis.graph.expr import Expr, Index, Type, clamp, parameter, primitive
from gtpipe.sentis.ops.declaration import Floats, Numbers, Operand, Result, require
from gtpipe.sentis.ops.warps import bilinear_at, bilinear_numpy, internal, nearest_at, nearest_numpy
from gtpipe.sentis.storage import HostArray
from gtpipe.sentis.symbolic import DimLike

_BITS = 8
_STEPS = 1 << _BITS


def _places_numpy(x: HostArray, maps: Sequence[HostArray], axes: Sequence[int]) -> Any:
    lengths = (np.float32(x.shape[axis] * _STEPS) for axis in axes)
    return (
        np.rint([each.clip(0, 1) * length for each, length in zip(maps, lengths, strict=True)]).astype(float) / _STEPS
    )


def _places(x: Operand, maps: Sequence[Operand], index: Index, axes: Sequence[int]) -> list[Expr]:
    """Return the x and the y of an element of the result, as Ints that count steps."""
    shares = (clamp(each[index[axes[1]], index[axes[0]]], 0.0, 1.0) for each in maps)
    lengths = (parameter(x.sizes[axis] * _STEPS) for axis in axes)
    return [primitive("rint", share * length).to(Type.INT) for share, length in zip(shares, lengths, strict=True)]


def _shape(x: Operand, across: Operand, axes: Sequence[int]) -> list[DimLike]:
    require(all(x.shape[axis] != 0 for axis in axes), "x", "have pixels", x)
    dims: list[DimLike] = list(x.shape)
    dims[axes[1]], dims[axes[0]] = across.shape
    return dims


@internal(lambda x, across, down, axes: nearest_numpy(x, axes, _places_numpy(x, (across, down), axes)))
def remap_nearest(x: Numbers, across: Floats, down: Floats, axes: Sequence[int]) -> Result:
    """The pixel under each place."""

    def element(index: Index) -> Expr:
        return nearest_at(x, index, axes, [place >> _BITS for place in _places(x, (across, down), index, axes)])

    return Result(x.data_type, _shape(x, across, axes), element)


@internal(lambda x, across, down, axes: bilinear_numpy(x, axes, _places_numpy(x, (across, down), axes) - 0.5))
def remap_bilinear(x: Floats, across: Floats, down: Floats, axes: Sequence[int]) -> Result:
    """The interpolation of the four pixels around each place. The border continues outward."""

    def element(index: Index) -> Expr:
        places = [place - _STEPS // 2 for place in _places(x, (across, down), index, axes)]
        split = [(place >> _BITS, (place & _STEPS - 1).to(Type.FLOAT) * (1 / _STEPS)) for place in places]
        return bilinear_at(x, index, axes, split)

    return Result(x.data_type, _shape(x, across, axes), element)
