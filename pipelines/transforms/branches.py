"""Joining two branches of a flow, so that each capture has the columns of one of them."""

import dataclasses
import operator
from collections.abc import Mapping

import numpy as np

from gtpipe.errors import PipelineError
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.image_values import full_scale
from gtpipe.perception.model.schema import Column
from gtpipe.pipelines.trace import Entry, Flow, Host, Size, bridge
from gtpipe.pipelines.trace.entries import symbolic_shape
from gtpipe.pipelines.trace.host import Fed
from gtpipe.pipelines.transforms.geometry.warp import Traits, Warp, in_rows, product
from gtpipe.sentis.enums import DataType


def join_branches(flow: Flow, rows: Host, others: Mapping[str, Entry]) -> None:
    """Keep the flow's columns in the flagged captures, and give all other captures the columns `others`.

    Where those lack a column, the one that it was made from takes its place. Raises PipelineError if no one declaration
    fits both branches.
    """
    for name in others.keys() - flow.entries.keys():
        flow.entries[name] = _stand_in(others[name].column, flow.entries)
    for name, own in list(flow.entries.items()):
        other = others.get(name) or _stand_in(own.column, others)
        if own.fault or other.fault:
            flow.entries[name] = own if own.fault else other
        elif own.value is other.value:
            flow.redeclare(name, **vars(_joint_declaration(own.column, other.column)))
        else:
            flow.entries[name] = _joined(flow, rows, own, other)


def matrices_in_rows(rows: Array, own: Array, others: Array) -> Array:
    """(N, 3, 3): `own` in the rows that are flagged, and `others` in the rest."""
    return np.where(rows[:, None, None], own, others)


def _stand_in(column: Column, entries: Mapping[str, Entry]) -> Entry:
    if (source := entries.get(column.derived_from or "")) is None:
        raise PipelineError(f"Only some captures would get the column '{column.name}'. Write it in an earlier step.")
    declared = dataclasses.replace(source.column, name=column.name, derived_from=column.derived_from)
    return Entry(declared, source.value, source.size, source.fault)


def _joined(flow: Flow, rows: Host, own: Entry, other: Entry) -> Entry:
    column = _joint_declaration(own.column, other.column)
    if own.size is not other.size and None in column.shape and not (own.size and own.size.width and own.size.height):
        raise PipelineError(
            f"The size of '{column.name}' would depend on the draw. Give each step one width and height."
        )
    if not column.is_tensor:
        return Entry(column, Host(in_rows, rows, own.value, other.value), families=own.families or other.families)
    value = flow.ops.where(Fed(rows, DataType.INT, ()), flow.symbol(own), flow.symbol(other))
    return Entry(column, value, own.size and other.size and _joint_size(rows, own.size, other.size))


def _joint_size(rows: Host, own: Size, other: Size) -> Size:
    """The size, with one warp that tells for each capture how its branch has moved it."""
    if own.warps is None or other.warps is None:
        return dataclasses.replace(own, warps=None)
    shared = sum(map(operator.is_, own.warps, other.warps))
    branches = own.warps[shared:], other.warps[shared:]
    warps = [*branches[0], *branches[1]]
    if not warps:
        return own
    if any(type(each) is not Warp for each in warps):  # a change of camera is no matrix
        return dataclasses.replace(own, warps=None)
    unmoved = Host(np.eye, N=3)
    mappings = (Host(product, unmoved, *(warp.matrices for warp in each)) for each in branches)
    joint = Warp(warps[0].old, own, Host(matrices_in_rows, rows, *mappings), Traits(crops=True, pads=True, shears=True))
    return dataclasses.replace(own, warps=(*own.warps[:shared], joint))


def _joint_declaration(own: Column, other: Column) -> Column:
    """A declaration that is true of both branches."""
    if _meaning(own) != _meaning(other) or any(own.labels.get(id_, name) != name for id_, name in other.labels.items()):
        raise PipelineError(
            f"'{own.name}' would be {_described(own)} in some captures and {_described(other)} in others, but a column "
            "has one size, type and meaning. Let every capture get the same, or change it in a step of its own."
        )
    is_narrower = (
        own.element_type and other.element_type and np.can_cast(own.element_type.dtype, other.element_type.dtype)
    )
    return dataclasses.replace(
        own,
        element_type=other.element_type if is_narrower else own.element_type,
        labels={**other.labels, **own.labels},
        details={**other.details, **own.details},
        tight=own.tight and other.tight,
        superseded_by=own.superseded_by or other.superseded_by,
    )


def _meaning(column: Column) -> object:
    data_type = column.element_type and bridge.data_type_of(column.element_type)
    scale = full_scale(column) if not column.kind.is_label else None
    return column.kind, data_type, column.shape, column.dims, column.units, column.axes, column.encoding, scale


def _described(column: Column) -> str:
    return f"{column.kind}, {column.element_type} {symbolic_shape(column)}" if column.is_tensor else str(column.kind)
