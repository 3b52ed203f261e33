"""Finding objects by their labels, and taking them out of a capture."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import PipelineError, suggest
from gtpipe.perception import kinds
from gtpipe.perception.element_type import Array
from gtpipe.perception.schema import Column
from gtpipe.pipelines.flow import Flow, match_name
from gtpipe.pipelines.host import Host
from gtpipe.pipelines.lookup import look_up
from gtpipe.pipelines.records import Lists, without
from gtpipe.pipelines.terms import Term
from gtpipe.sentis.enums import DataType


def usable(flow: Flow, columns: Iterable[Column]) -> list[Column]:
    return [column for column in columns if not flow.entries[column.name].fault]


def object_lists(flow: Flow) -> list[Column]:
    return usable(flow, flow.of_kind(*kinds.OBJECT_LISTS))


def labelled_lists(flow: Flow) -> list[Column]:
    return [column for column in object_lists(flow) if column.kind != kinds.OCCLUSION]


def label_names(key: str, typed: Iterable[str], known: Iterable[str]) -> list[str]:
    """The labels that a step's key means."""
    known, found = sorted(set(known)), []
    for name in typed:
        if (match := match_name(name, known)) is None:
            raise PipelineError(f"'{key}' has '{name}', but there is no such label. {suggest(name, known)}")
        found.append(match)
    return found


def mapped(values: pa.Array, table: Mapping[Any, Any], result: pa.DataType) -> pa.Array:
    """Each value's entry in the table, or null."""
    return pa.array(table.values(), result).take(pc.index_in(values, pa.array(table, values.type)))


def names_of(objects: Lists, column: Column) -> pa.Array:
    """Each object's own label, or else the one that its column has for the id."""
    by_id = mapped(pc.struct_field(objects.items, "label_id"), column.labels, pa.string())
    return pc.coalesce(pc.struct_field(objects.items, "label"), by_id)


def with_labels(flow: Flow, columns: Sequence[Column], names: Iterable[str]) -> Host:
    """The `Lists.keys` of the objects that have one of these labels in any of the columns."""
    wanted = pa.array(list(names), pa.string())

    def keys(*lists: pa.ListArray) -> Array:
        found = [np.empty(0, np.int64)]
        for objects, column in zip(map(Lists.of, lists), columns, strict=True):
            found.append(objects.keys[np.asarray(pc.is_in(names_of(objects, column), wanted))])
        return np.concatenate(found)

    return Host(keys, *(flow.roster(column.name) for column in columns))


def listed_in(flow: Flow, columns: Sequence[Column]) -> Host:
    """The `Lists.keys` of all the objects in the columns."""
    return Host(
        lambda *lists: np.unique(np.concatenate([np.empty(0, np.int64), *(Lists.of(each).keys for each in lists)])),
        *(flow.records(column.name) for column in columns),
    )


def remove_objects(flow: Flow, gone: Host, fill: int | None, step: str) -> None:
    """Take the objects with these keys out of every list. Unless `fill` is None, it replaces their pixels."""
    for column in object_lists(flow):
        flow.change_records(column.name, without, gone)
    for column in flow.of_kind(kinds.TENSOR):
        if column.objects:
            flow.spoil(column.name, f"({step}) removes objects that '{column.name}' shows. Make it after this step.")
    if fill is None:
        return
    for column in flow.of_kind(kinds.MAP):
        if column.labels:
            flow.spoil(column.name, f"({step}) removes objects that '{column.name}' shows. Make it after this step.")
    pairs = Host(lambda keys: (keys, np.ones(len(keys))), gone)
    for mask in usable(flow, flow.of_kind(kinds.INSTANCE)):
        ids = Term.of(flow, mask, DataType.INT)
        is_gone = look_up(ids, pairs, ids.like(0))
        semantics = usable(flow, flow.of_kind(kinds.SEMANTIC))
        for column in [mask, *semantics] if semantics and not flow.lacks(mask.name) else [mask]:
            cleared = ids.like(fill).where(is_gone, Term.of(flow, column, DataType.INT))
            put_ids(cleared, column, fill, fill)


def require_instances(flow: Flow, step: str, remedy: str) -> None:
    """For a step that clears objects' pixels: a semantic mask alone does not tell whose they are."""
    for column in () if usable(flow, flow.of_kind(kinds.INSTANCE)) else flow.of_kind(kinds.SEMANTIC):
        flow.spoil(column.name, f"({step}) cannot find objects in '{column.name}' without an instance mask. {remedy}")


def put_ids(ids: Term, column: Column, lowest: int, highest: int) -> None:
    """Replace a mask by one that may hold new ids between those bounds."""
    assert column.element_type
    dtype = column.element_type.dtype
    fits = dtype.kind in "iu" and np.iinfo(dtype).min <= lowest and highest <= np.iinfo(dtype).max
    ids.put(column, ids.flow.entry(column.name).size, column.element_type if fits else None)
