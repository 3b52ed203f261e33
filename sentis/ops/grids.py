"""Internal ops that move an image between grids whose sizes follow from its own, which a plan may not know."""

from typing import Any

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.expr import Expr, Index, Type, maximum, minimum
from gtpipe.sentis.ops.declaration import Floats, Numbers, Operand, Result
from gtpipe.sentis.ops.warps import internal
from gtpipe.sentis.storage import HostArray

BLOCK = 8
"""The side of a JPEG's blocks."""


def _parts(x: Operand, axis: int, length: int, times: int = 1) -> int | None:
    """How many parts of this length cover an axis, times a number."""
    return ceil_div(x.shape[axis].value, length) * times if x.shape[axis].is_value else None


def _extended_numpy(x: HostArray, down: int, across: int) -> HostArray:
    """Repeat the last row and the last column, up to multiples of these lengths."""
    return np.pad(x, [(0, 0), (0, -x.shape[1] % down), (0, -x.shape[2] % across)], "edge")


@internal(np.copy, is_stored=True)
def stored(x: Numbers) -> Result:
    """x, computed once into memory, for readers that are fast only along plain rows."""
    return Result(x.data_type, x.shape, x.__getitem__)


def stretched_numpy(x: HostArray, like: HostArray) -> Any:
    """Do what `stretched` does."""
    rows, columns = (
        (2 * np.arange(new) + 1) * old // (2 * new) for old, new in zip(x.shape, like.shape[-2:], strict=True)
    )
    return x.take(rows, 0).take(columns, 1)


@internal(stretched_numpy)
def stretched(x: Numbers, like: Numbers) -> Result:
    """The plane x at the height and the width of `like`: the pixel under each centre."""

    def element(index: Index) -> Expr:
        sides = zip(index, x.sizes, like.sizes[-2:], strict=True)
        return x[(at if old == new else (at * 2 + 1) * old // (2 * new) for at, old, new in sides)]

    return Result(x.data_type, list(like.shape)[-2:], element)


def _to_blocks_numpy(x: HostArray) -> Any:
    x = _extended_numpy(x, BLOCK, BLOCK)
    return x.reshape(len(x), -1, BLOCK, x.shape[2] // BLOCK, BLOCK).transpose(0, 1, 2, 4, 3)


@internal(_to_blocks_numpy, is_stored=True)
def to_blocks(x: Floats) -> Result:
    """(C, H, W) as (C, blocks down, row, column, blocks across). The last row and column fill up the blocks."""

    def element(index: Index) -> Expr:
        channel, down, row, column, across = index
        return x[channel, minimum(down * BLOCK + row, x.sizes[1] - 1), minimum(across * BLOCK + column, x.sizes[2] - 1)]

    return Result(DataType.FLOAT, [x.shape[0], _parts(x, 1, BLOCK), BLOCK, BLOCK, _parts(x, 2, BLOCK)], element)


def _from_blocks_numpy(blocks: HostArray) -> Any:
    return blocks.transpose(0, 1, 2, 4, 3).reshape(len(blocks), blocks.shape[1] * BLOCK, -1)


@internal(_from_blocks_numpy)
def from_blocks(blocks: Floats) -> Result:
    """The inverse of `to_blocks`, with the rows and columns that it added."""

    def element(index: Index) -> Expr:
        channel, row, column = index
        return blocks[channel, row // BLOCK, row % BLOCK, column % BLOCK, column // BLOCK]

    return Result(DataType.FLOAT, [blocks.shape[0], _parts(blocks, 1, 1, BLOCK), _parts(blocks, 4, 1, BLOCK)], element)


@internal(lambda x, like: x[:, : like.shape[1], : like.shape[2]])
def cut_like(x: Floats, like: Floats) -> Result:
    """The top left of (C, H, W), with the height and the width of `like`."""
    return Result(DataType.FLOAT, [x.shape[0], like.shape[1], like.shape[2]], x.__getitem__)


def _halved_numpy(x: HostArray) -> Any:
    x = _extended_numpy(x, 2, 2 * BLOCK)
    total = x[:, ::2, ::2] + x[:, ::2, 1::2] + x[:, 1::2, ::2] + x[:, 1::2, 1::2]
    return (total + 1 + np.arange(total.shape[2]) % 2) / 4


@internal(_halved_numpy)
def halved(x: Floats) -> Result:
    """The means of 2x2 pixels, for whole blocks across. Rounded down, they are libjpeg's subsampled colours."""

    def element(index: Index) -> Expr:
        channel, row, column = index
        rows, columns = (
            [minimum(at * 2 + shift, size - 1) for shift in range(2)]
            for at, size in zip((row, column), x.sizes[1:], strict=True)
        )
        bias = (column % 2 + 1).to(Type.FLOAT)
        return sum((x[channel, down, across] for down in rows for across in columns), bias) * 0.25

    return Result(DataType.FLOAT, [x.shape[0], _parts(x, 1, 2), _parts(x, 2, 2 * BLOCK, BLOCK)], element)


def _doubled_numpy(x: HostArray, like: HostArray) -> Any:
    for axis in (1, 2):
        at = np.arange(like.shape[axis])
        x = 3 * x.take(at // 2, axis) + x.take((at // 2 + at % 2 * 2 - 1).clip(0, at[-1] // 2), axis)
    return (x + 8 - np.arange(x.shape[2]) % 2) / 16


@internal(_doubled_numpy)
def doubled(x: Floats, like: Floats) -> Result:
    """`halved` colours interpolated back to the size of `like`. Rounded down, they are libjpeg's."""

    def neighbours(at: Expr, size: int) -> tuple[Expr, Expr]:
        return at // 2, minimum(maximum(at // 2 + at % 2 * 2 - 1, 0), (size - 1) // 2)

    def element(index: Index) -> Expr:
        rows, columns = map(neighbours, index[1:], like.sizes[1:])
        near, far = (x[index[0], rows[0], column] * 3.0 + x[index[0], rows[1], column] for column in columns)
        return (near * 3.0 + far + (8 - index[2] % 2).to(Type.FLOAT)) * 0.0625

    return Result(DataType.FLOAT, [x.shape[0], like.shape[1], like.shape[2]], element)
