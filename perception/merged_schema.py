"""One schema for several sources, and how each source's columns and label ids fit into it."""

import dataclasses
import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gtpipe.errors import ArgumentError
from gtpipe.perception import kinds
from gtpipe.perception.formats.colors import spare_colors
from gtpipe.perception.schema import Column, Schema

_MUST_AGREE = "kind", "element_type", "dims", "units", "axes", "encoding"
_MOST_NAMED = 5


@dataclass
class Fit:
    """One source in the merged schema."""

    columns: dict[str, str] = field(default_factory=dict)
    """Its own name for each merged column that it has."""
    renamed: dict[str, str] = field(default_factory=dict)
    label_ids: dict[str, dict[int, int]] = field(default_factory=dict)
    """For a merged column, the new id of each of the source's ids that changes."""
    object_labels: dict[tuple[int, str], int] = field(default_factory=dict)
    """The same by id and name, over all lists of objects."""
    colors: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For a merged column, the source's colour of each class that gets another."""

    def to_json(self) -> dict[str, Any]:
        label_ids = {name: [list(pair) for pair in ids.items()] for name, ids in self.label_ids.items()}
        return {"renamed": self.renamed, "label_ids": label_ids, "colors": self.colors}


def merge_schemas(schemas: Sequence[Schema], titles: Sequence[str]) -> tuple[Schema, list[Fit], list[str]]:
    """Also gives a note for each change."""
    merged: dict[str, Column] = {}
    first_holders: dict[str, str] = {}
    fits, notes = [], []
    # New ids lie above those of every source, so that none has to move twice.
    fresh_ids = {
        is_class: itertools.count(
            1
            + max(
                (id_ for s in schemas for c in s.values() if holds_classes(c) == is_class for id_ in c.labels),
                default=0,
            )
        )
        for is_class in (False, True)
    }
    for schema, title in zip(schemas, titles, strict=True):
        fit, columns = Fit(), []
        for column in schema.values():
            name = _merged_name(column, merged, schema, title)
            if name != column.name:
                fit.renamed[column.name] = name
                notes.append(f"{title}: its '{column.name}' have other joints, so they are in the column '{name}'.")
            fit.columns[name] = column.name
            columns.append(dataclasses.replace(column, name=name))
        for column, ids in zip(columns, _new_ids(columns, merged, fresh_ids), strict=True):
            if moved := {old: new for old, new in ids.items() if old != new}:
                fit.label_ids[column.name] = moved
                if holds_classes(column):
                    _check_room(column, moved, title)
                else:
                    fit.object_labels |= {(old, column.labels[old]): new for old, new in moved.items()}
            if holds_classes(column) and bool(column.labels) != bool(merged.get(column.name, column).labels):
                both = f"{first_holders[column.name]} and {title}"
                notes.append(f"Only one of {both} names the ids of '{column.name}'. Its names now apply to both.")
            own = dataclasses.replace(column, labels={ids[old]: label for old, label in column.labels.items()})
            holder = first_holders.setdefault(column.name, title)
            merged[column.name] = (
                _joined(merged[column.name], own, (holder, title), fit) if column.name in merged else own
            )
        fits.append(fit)
        notes += _notes(title, fit, {column.name: column for column in columns})
    return Schema(merged.values()), fits, notes


def holds_classes(column: Column) -> bool:
    """Whether its labels name its own values, and not its objects."""
    return column.kind not in (kinds.INSTANCE, *kinds.OBJECT_LISTS)


def _check_room(column: Column, moved: Mapping[int, int], title: str) -> None:
    """Only whole numbers can be renumbered. Along a channel axis, the ids are places and not values."""
    plain = np.int64 if column.kind == kinds.INTEGER else np.object_
    dtype: np.dtype[Any] = column.element_type.dtype if column.element_type else np.dtype(plain)
    has_room = dtype.kind in "iu" and all(np.iinfo(dtype).min <= new <= np.iinfo(dtype).max for new in moved.values())
    if not has_room or kinds.CHANNEL in column.dims:
        old, new = next(iter(moved.items()))
        raise ArgumentError(
            f"The column '{column.name}' of {title} cannot be merged: its label '{column.labels[old]}' would have to "
            f"change from {old} to {new}, which its values cannot follow. Give the sources the same label ids first."
        )


def _joints(column: Column) -> Any:
    points = column.details.get("template", {}).get("keypoints") if column.kind == kinds.KEYPOINTS else None
    is_list = type(points) is list and all(type(point) is dict for point in points)
    return [(point.get("index"), point.get("label")) for point in points] if is_list and points else None


def _merged_name(column: Column, merged: Mapping[str, Column], own: Schema, title: str) -> str:
    """Keypoints share a column only if an index means the same joint in both."""
    joints = _joints(column)
    if column.name not in merged or not joints or _joints(merged[column.name]) in (None, joints):
        return column.name
    alike = (name for name, other in merged.items() if name not in own and _joints(other) == joints)
    return next(alike, f"{column.name}_{title}")


def _new_ids(
    columns: Sequence[Column], merged: Mapping[str, Column], fresh_ids: Mapping[bool, Iterator[int]]
) -> list[dict[int, int]]:
    """For each column, the merged id of each of its own. Columns that shared a label table still do."""
    tables = [merged[column.name].labels if column.name in merged else {} for column in columns]
    by_name = [{label: id_ for id_, label in reversed(list(table.items()))} for table in tables]
    entries = [
        (at, id_, label, (holds_classes(column), id_, label))
        for at, column in enumerate(columns)
        for id_, label in column.labels.items()
    ]
    wishes = {key: by_name[at][label] for at, _, label, key in reversed(entries) if label in by_name[at]}
    for at, id_, _, key in entries:
        if key not in wishes and id_ in tables[at]:
            wishes[key] = next(fresh_ids[key[0]])

    results: list[dict[int, int]] = [{} for _ in columns]
    taken = [dict(table) for table in tables]
    for at, id_, label, key in entries:
        new = id_ if tables[at].get(id_) == label else by_name[at].get(label, wishes.get(key, id_))
        if taken[at].setdefault(new, label) != label:
            taken[at][new := next(fresh_ids[key[0]])] = label
        if new >= 2**31:
            raise ArgumentError(f"No 32-bit id is left for the label '{label}'. Renumber the largest label ids first.")
        results[at][id_] = new
    return results


def _joined(held: Column, own: Column, titles: tuple[str, str], fit: Fit) -> Column:
    differences = [(name, getattr(held, name), getattr(own, name)) for name in _MUST_AGREE]
    for name, first, second in (*differences, ("number of axes", len(held.shape), len(own.shape))):
        if first != second:
            raise ArgumentError(
                f"The column '{own.name}' cannot be merged: its {name.replace('_', ' ')} is {first} in {titles[0]}, "
                f"but {second} in {titles[1]}. Make them equal with `gtpipe process`, or leave it out with 'keep'."
            )
    details = {**own.details, **held.details}
    if "palette" in own.details and "palette" in held.details:
        details["palette"] = palette = dict(held.details["palette"])
        used = set(map(tuple, palette.values()))
        spares = spare_colors({*used, *map(tuple, own.details["palette"].values())})
        for label, color in own.details["palette"].items():
            if palette.setdefault(label, list(next(spares)) if tuple(color) in used else color) != color:
                fit.colors.setdefault(own.name, {})[label] = color
    return dataclasses.replace(
        held,
        shape=tuple(first if first == second else None for first, second in zip(held.shape, own.shape, strict=True)),
        labels=dict(sorted({**held.labels, **own.labels}.items())),
        objects=held.objects or own.objects,
        details=details,
    )


def _notes(title: str, fit: Fit, columns: Mapping[str, Column]) -> Iterator[str]:
    by_change = defaultdict(list)
    for name, ids in fit.label_ids.items():
        by_change[tuple(f"'{columns[name].labels[old]}' {old} is now {new}" for old, new in ids.items())].append(name)
    for changes, names in by_change.items():
        yield f"{title}: label ids of {', '.join(names)} were renumbered: {_some(changes)}."
    for name, colors in fit.colors.items():
        yield f"{title}: classes of {name} have another colour in the merged palette: {_some(list(colors))}."


def _some(items: Sequence[str]) -> str:
    more = len(items) - _MOST_NAMED
    return ", ".join(items[:_MOST_NAMED]) + (f", and {more:,} more, which the provenance lists" if more > 0 else "")
