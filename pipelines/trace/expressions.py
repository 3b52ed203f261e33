"""What steps' formulas share: reading and writing pixels, neighbours, noise and tables of ids.

A formula is written in `Symbol`s, the traced tensors that users' functions get too. They take NumPy's operators and
indices, and `x.apply("name", ...)` calls any op.
"""

import operator
from collections.abc import Iterable, Sequence

import numpy as np

from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array, ElementType
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace.entries import Entry, Size
from gtpipe.pipelines.trace.flow import Flow
from gtpipe.pipelines.trace.host import GROUP, Fed, Host
from gtpipe.pipelines.trace.id_tables import BUCKET_FACTOR, HASH_SHIFT, IdTables
from gtpipe.sentis.enums import DataType, PadMode
from gtpipe.sentis.graph.expr import INT_MAX
from gtpipe.sentis.graph.tracing import Symbol
from gtpipe.sentis.symbolic import DimLike

PLANE = kinds.HEIGHT, kinds.WIDTH


def read_pixels(flow: Flow, column: Column, data_type: DataType = DataType.FLOAT) -> Symbol:
    """Read a column that lies over the frame, as (H, W) or (C, H, W)."""
    order = [column.dims.index(dim) for dim in kinds.CHANNELS_FIRST if dim in column.dims]
    return flow.tensor(column.name, data_type).transpose(order)


def write_pixels(
    flow: Flow, values: Symbol, column: Column, size: Size | None, element_type: ElementType | None = None
) -> None:
    """Write (H, W) or (C, H, W) as `column`, in that column's order of axes."""
    own = [dim for dim in kinds.CHANNELS_FIRST if dim in column.dims]
    flow.put(Entry.of_tensor(column, values.transpose([own.index(dim) for dim in column.dims]), size, element_type))


def fed(host: Host, shape: Iterable[DimLike], data_type: DataType = DataType.FLOAT) -> Symbol:
    """Turn a host value, which has a row for each capture, into a tensor of that shape."""
    return Fed(host, data_type, shape)


def per_channel(*values: float | Sequence[float]) -> Array:
    """One value for each channel, shaped to broadcast against (C, H, W)."""
    return np.reshape(values, (-1, 1, 1))


def minimum(first: Symbol, *others: Symbol | float) -> Symbol:
    """The least of these at each place. It is cheaper than `np.minimum`, and keeps a NaN only from the first."""
    return first.apply_to_list("min", others)


def maximum(first: Symbol, *others: Symbol | float) -> Symbol:
    """The greatest of these at each place. It is cheaper than `np.maximum`, and keeps a NaN only from the first."""
    return first.apply_to_list("max", others)


def to_bytes(x: Symbol) -> Symbol:
    """Round, and clip to 0 to 255."""
    return (x.clip(0, 255) + 0.5).floor()


def neighbours(x: Symbol, axis: int, reach: int, mode: PadMode) -> list[Symbol]:
    """Shifted copies along an axis, from `reach` places before each value to `reach` after."""
    pads = np.zeros((2, x.rank), int)
    pads[:, axis] = reach
    padded = x.apply("pad", pads.ravel().tolist(), mode)
    return [padded.apply("slice", [at], [at - 2 * reach or INT_MAX], [axis]) for at in range(2 * reach + 1)]


def uniform(flow: Flow, like: Symbol) -> Symbol:
    """Random numbers in [0, 1), in the shape of `like`. Each call, and each capture, has its own."""
    numbers: Symbol = flow.ops.random_uniform_like(like, 0.0, 1.0, None)
    return numbers


def normal(flow: Flow, like: Symbol) -> Symbol:
    """Standard normal numbers, by Box and Muller's method, which has no loop and so vectorises."""
    return ((1 - uniform(flow, like)).log() * -2).sqrt() * (uniform(flow, like) * (2 * np.pi)).apply("cos")


def look_up(ids: Symbol, pairs: Host, otherwise: Symbol | int) -> Symbol:
    """Give each id its value, or `otherwise`. `pairs` gives an array of object keys and one of values."""
    tables = Host(lambda found, group: IdTables(found[0], len(group.captures)), pairs, GROUP)
    slots, is_found = _find(ids, tables)
    values = Host(lambda each, found: each.holding(found[1]), tables, pairs)
    return fed(values, [None], DataType.INT).apply("gather", slots, 0).where(is_found, otherwise)


def is_listed(ids: Symbol, keys: Host) -> Symbol:
    """Whether each id has one of the object keys."""
    return _find(ids, Host(lambda found, group: IdTables(found, len(group.captures)), keys, GROUP))[1]


def _find(ids: Symbol, tables: Host) -> tuple[Symbol, Symbol]:
    """Each id's slot in its capture's `IdTables`, and whether that holds it."""

    def part(name: str, shape: list[DimLike], data_type: DataType) -> Symbol:
        return fed(Host(operator.attrgetter(name), tables), shape, data_type)

    scale = part("scales", [], DataType.FLOAT)

    def hashed(factor: Symbol | int) -> Symbol:
        return (((ids * factor).astype(float) + HASH_SHIFT) * scale).astype(int)

    slots = hashed(part("factors", [None], DataType.INT).apply("gather", hashed(BUCKET_FACTOR), 0))
    return slots, part("ids", [None], DataType.INT).apply("gather", slots, 0) == ids
