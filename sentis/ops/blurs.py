"""Internal ops that blur an image by a list of taps, which may differ from item to item.

The image is (C, H, W), with a border of `reach` pixels that the result lacks. `offsets` has each tap's row and column
from 0 to twice the reach. Only the first `count` taps are read, so a small blur costs little.
That is an even number, since taking two at a time halves the CPU's loads and stores of the total.
"""

from collections.abc import Callable, Iterator
from typing import Any

import numpy as np

from gtpipe.sentis.enums import DataType
from gtpipe.sentis.graph.expr import Expr, Index, Type, clamp, constant, fold_range, minimum, to_index, where
from gtpipe.sentis.graph.functions import absolute, fma
from gtpipe.sentis.ops.declaration import Floats, Ints, Operand, Result
from gtpipe.sentis.ops.warps import internal
from gtpipe.sentis.storage import HostArray


def _shifted_numpy(x: HostArray, offsets: HostArray, reach: int) -> Iterator[HostArray]:
    height, width = (length - 2 * reach for length in x.shape[-2:])
    return (x[..., row : row + height, column : column + width] for row, column in offsets)


def _sum_of_taps(
    index: Index, offsets: Operand, count: Operand, reach: int, factors: Callable[[Expr, Index], tuple[Expr, Expr]]
) -> Expr:
    """Add up the products of `factors(tap, (row, column))`."""

    def step(total: Expr, pair: Expr) -> Expr:
        for tap in (pair * 2, pair * 2 + 1):
            place = tuple(index[1 + side] + to_index(offsets[tap, side], 0, 2 * reach) for side in range(2))
            total = fma(*factors(tap, place), total)
        return total

    return fold_range(to_index(count[()] >> 1, 0, offsets.sizes[0] // 2), constant(0, Type.FLOAT), step)


def _weighted_numpy(x: HostArray, offsets: HostArray, weights: HostArray, count: HostArray, reach: int) -> Any:
    return sum(weight * each for weight, each in zip(weights, _shifted_numpy(x, offsets[:count], reach), strict=False))


@internal(_weighted_numpy)
def weighted_taps(x: Floats, offsets: Ints, weights: Floats, count: Ints, reach: int) -> Result:
    """The sum of the taps, each times its weight."""

    def element(index: Index) -> Expr:
        return _sum_of_taps(index, offsets, count, reach, lambda tap, place: (weights[tap,], x[index[0], *place]))

    return Result(DataType.FLOAT, [x.shape[0], x.shape[1] - 2 * reach, x.shape[2] - 2 * reach], element)


def _discs_numpy(
    x: HostArray,
    radii: HostArray,
    densities: HostArray,
    nearer: HostArray,
    others: HostArray,
    offsets: HostArray,
    distances: HostArray,
    count: HostArray,
    reach: int,
) -> Any:
    own, total = radii[reach:-reach, reach:-reach], 0
    planes = (np.broadcast_to(x, (len(x), *radii.shape)), radii, densities)
    taps = zip(distances, *(_shifted_numpy(each, offsets[:count], reach) for each in planes), strict=False)
    for distance, values, radius, density in taps:
        covered = np.clip(np.abs(np.minimum(radius, own)) + 0.5 - distance, 0, 1)
        total = total + covered * np.where(radius < own, density * nearer, others) * values
    return total


@internal(_discs_numpy)
def disc_taps(
    x: Floats,
    radii: Floats,
    densities: Floats,
    nearer: Floats,
    others: Floats,
    offsets: Ints,
    distances: Floats,
    count: Ints,
    reach: int,
) -> Result:
    """The sum of the taps that lie within a disc: of a tap and the pixel, that of the one with the lower signed radius.

    A tap with a lower radius than the pixel's has the weight `densities` at the tap times `nearer` at the pixel. Any
    other has `others` at the pixel. `radii` and `densities` have the border, and the rest broadcast.
    """

    def element(index: Index) -> Expr:
        own = radii[index[1] + reach, index[2] + reach]

        def factors(tap: Expr, place: Index) -> tuple[Expr, Expr]:
            covered = clamp(absolute(minimum(radii[place], own)) + (0.5 - distances[tap,]), 0.0, 1.0)
            weight = where(radii[place] < own, densities[place] * nearer.broadcast(index), others.broadcast(index))
            return covered * weight, x.broadcast((index[0], *place))

        return _sum_of_taps(index, offsets, count, reach, factors)

    return Result(DataType.FLOAT, [x.shape[0], radii.shape[0] - 2 * reach, radii.shape[1] - 2 * reach], element)
