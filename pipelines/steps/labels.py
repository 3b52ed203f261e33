"""The steps that change what the classes are, and which numbers they have."""

import difflib
import unicodedata
from collections import Counter
from collections.abc import Collection, Iterable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Annotated, Any

import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import PipelineError, suggest
from gtpipe.perception.labels.class_lists import ClassList
from gtpipe.perception.labels.classes import first_id, own_classes, with_absent
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.labels.records import field_of, mapped
from gtpipe.perception.model import kinds
from gtpipe.perception.model.kinds import IGNORED
from gtpipe.perception.model.schema import Column, LabelTable
from gtpipe.pipelines.steps.declaration import BuiltInStep, Step, TableOf, setting, several
from gtpipe.pipelines.trace import Flow
from gtpipe.pipelines.transforms.objects import remove_objects, replace_ids, with_labels
from gtpipe.pipelines.transforms.views import LABELLED, object_groups

_MOST_ID = 2**31 - 1
_TYPO_LIKENESS = 0.75
_MOST_NAMED = 5


class RemapLabels(BuiltInStep, name="remap_labels"):
    """Rename, merge, drop and renumber classes, in every column that has them.

    Classes that get the same name merge. A dropped class's objects leave every list, and its pixels become background.
    Without `ids` or `renumber_from`, a class keeps its id, and merged ones the lowest of theirs. A name that the data
    lacks is accepted, unless it looks like a misspelling of a class that the setting leaves out.
    """

    rename: Annotated[Mapping[str, str], TableOf(str)] | None = setting("New names, as { old = 'new' }.", default=None)
    drop: str | Sequence[str] = setting("Classes to remove, by their old names.", default=())
    ids: Annotated[Mapping[str, int], TableOf(int)] | None = setting(
        "New ids by new name, as { cat = 1 }. They are the class numbers in every export and target.", default=None
    )
    renumber_from: int | None = setting(
        "Number the classes not in `ids` from here, in the order of their names. "
        "From 0 or 1, and without `ids`, each format still starts at its usual number.",
        default=None,
        least=0,
        most=2**30,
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
        is_complete = all(column.label_table is not LabelTable.SEEN for column in columns)
        dropped = _labels_meant("drop", several(self.drop), known, is_complete)
        rename, given = self.rename or {}, self.ids or {}
        renamed = dict(zip(_labels_meant("rename", rename, known, is_complete), rename.values(), strict=True))
        new_names = {name: renamed.get(name, name) for name in known.difference(dropped)}
        present = set(new_names.values())
        given = dict(zip(_labels_meant("ids", given, present, is_complete), given.values(), strict=True))
        numbers = self._numbers(given, sorted(present))

        lists = [column for column in columns if column.kind in kinds.OBJECT_LISTS]
        if any(name in column.labels.values() for column in lists for name in dropped):
            for group in object_groups(flow):
                if own := [column for column in group.lists if column.name in (each.name for each in lists)]:
                    remove_objects(flow, group, with_labels(flow, own, dropped), 0)
        for column in flow.usable(columns):
            ids = _ids_by_name(column, new_names, numbers)
            is_renumbered = not numbers.keys().isdisjoint(ids) or _has_classes(column)
            # A class that the column lacks keeps its place. One that belongs to other columns gives way.
            taken = set(ids.values()) | ({0} if column.kind == kinds.SEMANTIC else set())
            if is_renumbered:
                ids |= {name: id_ for name, id_ in given.items() if id_ not in taken or name not in present}
            _check_distinct(ids, column)
            table = self._label_table(column) if is_renumbered else column.label_table
            _relabel(flow, flow.column(column.name), new_names, ids, table)

    def for_classes(self) -> Step:
        return self

    def _columns(self, flow: Flow) -> list[Column]:
        def is_labelled(column: Column) -> bool:
            return bool(column.labels) or (column.label_table is LabelTable.SEEN and _has_classes(column))

        if self.columns is None:
            columns = list(filter(is_labelled, flow.usable(flow)))
        else:
            columns = [flow.column(name) for name in several(self.columns)]
            # A mask and the list of its objects have one table between them.
            named = {name for column in columns for name in (column.name, column.objects)}
            pairs = [(mask.name, mask.objects) for mask in flow.of_kind(kinds.INSTANCE) if mask.objects in named]
            columns += [flow.column(name) for pair in pairs for name in pair if name in flow.entries]
        if not columns or not all(map(is_labelled, columns)):
            raise PipelineError("It needs columns that have labels. They come from Unity's labelers.")
        return list({column.name: column for column in columns}.values())

    def _numbers(self, given: Mapping[str, int], names: Sequence[str]) -> dict[str, int]:
        """The ids that the step sets, the same in every column."""
        numbers = dict(given)
        if self.renumber_from is not None:
            taken = set(numbers.values())
            free = (number for number in range(self.renumber_from, _MOST_ID) if number not in taken)
            numbers |= dict(zip([name for name in names if name not in numbers], free, strict=False))
        return numbers

    def _label_table(self, column: Column) -> LabelTable:
        if self.ids or (self.renumber_from or 0) > 1:
            return LabelTable.EXACT
        return column.label_table if self.renumber_from is None else LabelTable.DECLARED


@dataclass(frozen=True)
class PinClasses(Step):
    """Give every column the table that `--classes` lists. A column with a class that it lacks cannot be used."""

    classes: ClassList
    name = "classes"

    def apply(self, flow: Flow) -> None:
        for column in flow.usable(flow):
            self.pin(flow, column)

    def for_classes(self) -> Step:
        return self

    def pin(self, flow: Flow, column: Column) -> None:
        """Renumber one column's classes as the list says."""
        listed = self.classes.ids
        # Each is matched alone, so that 'Car' and 'car' are one class unless the list has both.
        own = set(column.labels.values())
        names = {name: name for name in own if name in listed} | _matches(own.difference(listed), listed)
        if not (names or _has_classes(column)):
            return
        if lacking := sorted(own_classes(column) - names.keys()):
            more = f" and {len(lacking) - _MOST_NAMED:,} more" if len(lacking) > _MOST_NAMED else ""
            near = _near(lacking, listed.keys() - set(names.values()))
            flow.invalidate(
                column.name,
                f"finds that `classes=` lacks {', '.join(map(repr, lacking[:_MOST_NAMED]))}{more} of "
                f"'{column.name}'. {f'Is {near[1]!r} a misspelling of {near[0]!r}? ' if near else ''}"
                "List every class, rename or drop the others with a 'remap_labels' step, or leave the column out.",
            )
            return
        # In a mask, 0 is the background.
        shift = 1 - first_id(dict.fromkeys(listed.values(), "")) if column.kind == kinds.SEMANTIC else 0
        ids = {name: id_ + shift for name, id_ in listed.items()}
        _relabel(flow, column, names, ids, self.classes.label_table)

    def settings(self) -> dict[str, Any]:
        return {"ids": dict(self.classes.ids), "label_table": self.classes.label_table.value}


class _OnPinnedMasks(Step):
    """A step whose result cannot be renumbered afterwards, so that the masks are pinned before it."""

    def __init__(self, step: Step, pinning: PinClasses) -> None:
        self.name, self._step, self._pinning = step.name, step, pinning

    def apply(self, flow: Flow) -> None:
        for mask in flow.usable(flow.of_kind(kinds.SEMANTIC)):
            self._pinning.pin(flow, mask)
        self._step.apply(flow)

    def settings(self) -> dict[str, Any]:
        return self._step.settings()


def with_pinned_classes(steps: Sequence[Step], classes: ClassList) -> list[Step]:
    """Add the step for `--classes`. It comes last, so that it sees the final names and no random draws change."""
    pinning = PinClasses(classes)
    return [*(_OnPinnedMasks(step, pinning) if step.name == "one_hot" else step for step in steps), pinning]


def _has_classes(column: Column) -> bool:
    """Whether a trainer gets class numbers from it. A user's other labelled values are their own affair."""
    if column.kind in kinds.IDS:
        return bool(column.labels or column.objects) or "palette" in column.details
    return column.kind in LABELLED


def _folded(name: str) -> str:
    return unicodedata.normalize("NFKC", name).strip().casefold()


def _matches(names: Iterable[str], known: Collection[str]) -> dict[str, str]:
    """The known name that each means, if any, whatever its case, its accents' encoding and the spaces around it."""
    names, counts = list(names), Counter(map(_folded, known))
    # A name that is matched exactly is not matched again: 'Car' and 'car' may be two classes.
    spare = {_folded(name): name for name in set(known).difference(names) if counts[_folded(name)] == 1}
    found = {name: name if name in known else spare.get(_folded(name)) for name in names}
    return {name: match for name, match in found.items() if match is not None}


def _near(names: Iterable[str], others: Iterable[str]) -> tuple[str, str] | None:
    """The first of `names` that is spelt nearly as one of `others`, and that one."""
    folded = {_folded(other): other for other in others}
    for name in names:
        # 'wheel_1' is no misspelling of 'wheel_2'.
        alike = (other for other in folded if _digits(other) == _digits(name))
        if near := difflib.get_close_matches(_folded(name), alike, n=1, cutoff=_TYPO_LIKENESS):
            return name, folded[near[0]]
    return None


def _digits(name: str) -> str:
    return "".join(filter(str.isdigit, name))


def _labels_meant(setting_name: str, typed: Collection[str], known: Collection[str], is_complete: bool) -> list[str]:
    """The labels that a setting means. Those that the data lacks stay as typed, unless they are likely mistakes."""
    found = _matches(typed, known)
    absent = [name for name in typed if name not in found]
    if near := _near(absent, set(known).difference(found.values())):
        raise PipelineError(f"'{setting_name}' has '{near[0]}', but there is no such label. Did you mean '{near[1]}'?")
    if absent and not found and is_complete:
        hint = suggest(absent[0], sorted(known))
        raise PipelineError(f"'{setting_name}' has '{absent[0]}', but there is no such label. {hint}")
    return [found.get(name, name) for name in typed]


def _ids_by_name(column: Column, new_names: Mapping[str, str], numbers: Mapping[str, int]) -> dict[str, int]:
    kept = [(old, new_names[name]) for old, name in column.labels.items() if name in new_names]
    return {name: numbers.get(name, old) for old, name in sorted(kept, reverse=True)}


def _check_distinct(ids: Mapping[str, int], column: Column) -> None:
    for number, count in Counter(ids.values()).items():
        if count > 1:
            names = " and ".join(f"'{name}'" for name in sorted(ids) if ids[name] == number)
            raise PipelineError(
                f"{names} would share the id {number} in '{column.name}'. To merge them, give them one name in "
                "'rename'; to keep them apart, give each its id, or set 'renumber_from'."
            )


def _relabel(flow: Flow, column: Column, names: Mapping[str, str], ids: Mapping[str, int], table: LabelTable) -> None:
    """Give a column a new table. `names` has the new name of each class that stays, and `ids` the new ids."""
    labels = dict(sorted((id_, name) for name, id_ in ids.items()))
    by_id = {old: ids[names[name]] for old, name in column.labels.items() if name in names}
    if labels == column.labels and all(by_id.get(old) == old for old in labels):
        pass  # only the declaration changes
    elif column.kind == kinds.SEMANTIC:
        _remap_mask(flow, column, by_id, names, labels.keys())
    elif column.kind in kinds.OBJECT_LISTS:
        flow.change_records(column.name, _relabelled, column=column, names=names, ids=ids, by_id=by_id)
    elif column.kind == kinds.INTEGER:
        flow.change_records(column.name, _renumbered, moves={id_: by_id.get(id_) for id_ in (*column.labels, *labels)})
    elif column.kind != kinds.INSTANCE and any(by_id.get(old) != old for old in column.labels):
        flow.invalidate(column.name, f"changes the classes of '{column.name}'. Make it afterwards.")
    absent = ids.keys() - {names.get(name) for name in own_classes(column)}
    details = with_absent(flow.entries[column.name].column.details, absent)
    flow.redeclare(column.name, labels=labels, label_table=table, details=details)


def _relabelled(
    lists: pa.ListArray, column: Column, names: Mapping[str, str], ids: Mapping[str, int], by_id: Mapping[int, int]
) -> pa.ListArray:
    objects = Objects.of(lists)
    old = objects.names(column)
    new = pc.coalesce(mapped(old, names, pa.string()), old)
    by_old_id = mapped(field_of(objects.items, "label_id"), by_id, pa.int32())
    return objects.with_fields(label=new, label_id=pc.coalesce(mapped(new, ids, pa.int32()), by_old_id)).to_arrow()


def _renumbered(values: pa.Array, moves: Mapping[int, int | None]) -> pa.Array:
    """A dropped class's id becomes null, and so does an id without a name that a class now has."""
    return pc.if_else(pc.is_in(values, pa.array(list(moves), values.type)), mapped(values, moves, values.type), values)


def _remap_mask(flow: Flow, mask: Column, by_id: Mapping[int, int], names: Mapping[str, str], new: Set[int]) -> None:
    if 0 in new and by_id.get(0) != 0:
        remedy = "Count from 1, or set 'columns'."
        flow.invalidate(mask.name, f"gives a class of '{mask.name}' the background's id, 0. {remedy}")
        return
    moves = {old: by_id.get(old, 0) for old in mask.labels}
    # A renderer's mask holds no positive id without a name. A user's may, and it must not take a class's.
    if "palette" not in mask.details:
        moves |= dict.fromkeys(new - moves.keys(), IGNORED)
    if taken := new & set(mask.details.get(kinds.IGNORED_IDS, ())):
        flow.invalidate(mask.name, f"gives a class the id {min(taken)}, which pads '{mask.name}'. Set mask_fill = -1.")
        return
    replace_ids(flow, mask, moves)
    if palette := mask.details.get("palette"):
        colors = {names[name]: color for name, color in sorted(palette.items(), reverse=True) if name in names}
        flow.redeclare(mask.name, details={**mask.details, "palette": dict(sorted(colors.items()))})
