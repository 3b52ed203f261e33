"""The step that changes what the classes are."""

import functools
from collections import Counter
from collections.abc import Mapping, Sequence
from typing import Annotated

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import PipelineError
from gtpipe.perception import kinds
from gtpipe.perception.element_type import Array
from gtpipe.perception.schema import Column
from gtpipe.pipelines.flow import Flow
from gtpipe.pipelines.host import GROUP, Group, Host
from gtpipe.pipelines.lookup import look_up
from gtpipe.pipelines.objects import label_names, mapped, names_of, put_ids, remove_objects, usable, with_labels
from gtpipe.pipelines.records import Lists, object_keys
from gtpipe.pipelines.steps.declaration import BuiltInStep, TableOf, setting, several
from gtpipe.pipelines.terms import Term
from gtpipe.sentis.enums import DataType

_MOST_ID = 2**31 - 1


class RemapLabels(BuiltInStep, name="remap_labels"):
    """Rename, merge, drop and renumber classes, by name, in every column that has them.

    Classes that get one name merge. A dropped class's objects leave every list, and its pixels become
    background. Without `ids` or `renumber_from`, a class keeps its id, and merged ones the lowest of theirs.
    """

    rename: Annotated[Mapping[str, str], TableOf(str)] | None = setting("New names, as { old = 'new' }.", default=None)
    drop: str | Sequence[str] = setting("Classes to remove, by their old names.", default=())
    ids: Annotated[Mapping[str, int], TableOf(int)] | None = setting(
        "New ids by new name, as { cat = 1 }.", default=None
    )
    renumber_from: int | None = setting(
        "Number the classes not in `ids` from here, in the order of their names.", default=None, least=0, most=2**30
    )
    columns: str | Sequence[str] | None = setting("The columns to change. By default, all with labels.", default=None)

    def __post_init__(self) -> None:
        if not (self.rename or self.drop or self.ids) and self.renumber_from is None:
            raise PipelineError("Give 'rename', 'drop', 'ids' or 'renumber_from'.")
        if any(not 0 <= number <= _MOST_ID for number in (self.ids or {}).values()):
            raise PipelineError(f"'ids' must be from 0 to {_MOST_ID}.")

    def apply(self, flow: Flow) -> None:
        columns = self._columns(flow)
        known = {name for column in columns for name in column.labels.values()}
        dropped = label_names("drop", several(self.drop), known)
        renamed = dict(zip(label_names("rename", self.rename or {}, known), (self.rename or {}).values(), strict=True))
        new_names = {name: renamed.get(name, name) for name in known.difference(dropped)}
        numbers = self._numbers(sorted(set(new_names.values())))
        lists = [column for column in columns if not column.is_tensor]
        if any(name in column.labels.values() for column in lists for name in dropped):
            remove_objects(flow, with_labels(flow, lists, dropped), 0, self.name)
        for column in usable(flow, columns):
            ids = _ids_by_name(column, new_names, numbers)
            old_to_new = {old: ids[new_names[name]] for old, name in column.labels.items() if name in new_names}
            if column.kind == kinds.SEMANTIC:
                _remap_mask(flow, flow.column(column.name), old_to_new, new_names)
            elif not column.is_tensor:
                change = functools.partial(_relabelled, column=column, names=new_names, ids=ids, by_id=old_to_new)
                flow.change_records(column.name, change)
            elif column.kind != kinds.INSTANCE:
                flow.spoil(column.name, f"({self.name}) changes the classes of '{column.name}'. Make it afterwards.")
            flow.redeclare(column.name, labels=dict(sorted((number, name) for name, number in ids.items())))

    def _columns(self, flow: Flow) -> list[Column]:
        if self.columns is None:
            columns = [column for column in usable(flow, flow) if column.labels]
        else:
            columns = [flow.column(name) for name in several(self.columns)]
            # A mask and the list of its objects have one table between them.
            named = {name for column in columns for name in (column.name, column.objects)}
            pairs = [(mask.name, mask.objects) for mask in flow.of_kind(kinds.INSTANCE) if mask.objects in named]
            columns += [flow.column(name) for pair in pairs for name in pair if name in flow.entries]
        if not columns or not all(column.labels for column in columns):
            raise PipelineError("It needs columns that have labels. They come from Unity's labelers.")
        return list({column.name: column for column in columns}.values())

    def _numbers(self, names: Sequence[str]) -> dict[str, int]:
        """The ids that the step sets, the same in every column."""
        numbers = dict(zip(label_names("ids", self.ids or {}, names), (self.ids or {}).values(), strict=True))
        if self.renumber_from is not None:
            taken = set(numbers.values())
            free = (number for number in range(self.renumber_from, _MOST_ID) if number not in taken)
            numbers |= dict(zip([name for name in names if name not in numbers], free, strict=False))
        return numbers


def _ids_by_name(column: Column, new_names: Mapping[str, str], numbers: Mapping[str, int]) -> dict[str, int]:
    kept = [(old, new_names[name]) for old, name in column.labels.items() if name in new_names]
    ids = {name: numbers.get(name, old) for old, name in sorted(kept, reverse=True)}
    for number, count in Counter(ids.values()).items():
        if count > 1:
            names = " and ".join(f"'{name}'" for name in sorted(ids) if ids[name] == number)
            raise PipelineError(
                f"{names} would share the id {number} in '{column.name}'. To merge them, give them one name in "
                "'rename'; to keep them apart, give each its id, or set 'renumber_from'."
            )
    return ids


def _relabelled(
    lists: pa.ListArray, column: Column, names: Mapping[str, str], ids: Mapping[str, int], by_id: Mapping[int, int]
) -> pa.ListArray:
    objects = Lists.of(lists)
    old = names_of(objects, column)
    new = pc.coalesce(mapped(old, names, pa.string()), old)
    by_old_id = mapped(pc.struct_field(objects.items, "label_id"), by_id, pa.int32())
    return objects.with_fields(label=new, label_id=pc.coalesce(mapped(new, ids, pa.int32()), by_old_id)).to_arrow()


def _remap_mask(flow: Flow, mask: Column, by_id: Mapping[int, int], names: Mapping[str, str]) -> None:
    if any(old and not new for old, new in by_id.items()):
        flow.spoil(mask.name, f"gives a class of '{mask.name}' the background's id, 0. Count from 1, or set 'columns'.")
        return
    old_ids, new_ids = np.array(list(mask.labels)), [by_id.get(old, 0) for old in mask.labels]

    def pairs(group: Group) -> tuple[Array, Array]:
        count = len(group.captures)
        return object_keys(np.arange(count)[:, None], old_ids).ravel(), np.tile(new_ids, count)

    if new_ids != old_ids.tolist():
        ids = Term.of(flow, mask, DataType.INT)
        put_ids(look_up(ids, Host(pairs, GROUP), ids), mask, 0, max(new_ids))
    if palette := mask.details.get("palette"):
        colors = {names[name]: color for name, color in sorted(palette.items(), reverse=True) if name in names}
        flow.redeclare(mask.name, details={**mask.details, "palette": dict(sorted(colors.items()))})
