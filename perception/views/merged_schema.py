"""One schema for several sources, and how each source's columns and label ids fit into it."""

import dataclasses
import json
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from gtpipe.errors import ArgumentError
from gtpipe.perception.codecs.colors import spare_colors
from gtpipe.perception.labels.classes import ABSENT, OLDER_TABLE, covered_classes, first_id, own_classes, with_absent
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.kinds import FRAME_IMAGES, Kind
from gtpipe.perception.model.schema import Column, LabelTable, Schema
from gtpipe.perception.views.merged_joints import can_share, joined_template, joint_sources
from gtpipe.perception.views.splits import SPLIT, preferred_rule

_MUST_AGREE = "kind", "element_type", "dims", "units", "axes", "encoding"
_JOINED_DETAILS = {"palette", ABSENT, OLDER_TABLE, FRAME_IMAGES, kinds.APPROXIMATE, kinds.IGNORED_IDS}
_MOST_NAMED = 5


@dataclass
class Fit:
    """How one source's columns, label ids, colours and joints map into the merged schema."""

    columns: dict[str, str] = field(default_factory=dict)
    """Its own name for each merged column that it has."""
    lacks_classes: list[str] = field(default_factory=list)
    """Each class that only other sources label in one of those columns, as "column:class"."""
    renamed: dict[str, str] = field(default_factory=dict)
    label_ids: dict[str, dict[int, int]] = field(default_factory=dict)
    """For a merged column, the new id of each of the source's ids that changes."""
    object_labels: dict[tuple[int, str], int] = field(default_factory=dict)
    """The same by id and name, over all lists of objects."""
    colors: dict[str, dict[str, Any]] = field(default_factory=dict)
    """For a merged column, the source's colour of each class that gets another."""
    joints: dict[str, dict[int, int | None]] = field(default_factory=dict)
    """For merged keypoints whose joints change, the source's index of each."""

    def to_json(self, merged: Schema) -> dict[str, Any]:
        """The source's entry in the merge's provenance record."""
        label_ids = {name: [list(pair) for pair in ids.items()] for name, ids in self.label_ids.items()}
        joints = {name: [[old, new] for new, old in sources.items()] for name, sources in self.joints.items()}
        changes = {"renamed": self.renamed, "label_ids": label_ids, "colors": self.colors, "joints": joints}
        lacks = [name for name in merged if name not in self.columns]
        return changes | {"lacks": lacks, "lacks_classes": self.lacks_classes}


def merge_schemas(schemas: Sequence[Schema], titles: Sequence[str]) -> tuple[Schema, list[Fit], list[str]]:
    """Merge schemas in order. Returns the merged one, how each source fits into it, and a note for each change."""
    merged: dict[str, Column] = {}
    first_holders: dict[str, str] = {}
    fits, notes = [], []
    for schema, title in zip(schemas, titles, strict=True):
        fit, columns = Fit(), []
        for column in _with_stated_links(schema, schemas):
            name = _merged_name(column, merged, schema, title)
            if name != column.name:
                fit.renamed[column.name] = name
                notes.append(f"{title}: its '{column.name}' have other joints, so they are in the column '{name}'.")
            fit.columns[name] = column.name
            columns.append(dataclasses.replace(column, name=name))
        columns = [_with_renamed_links(column, fit.renamed) for column in columns]
        for column, ids in zip(columns, _merged_ids(columns, merged), strict=True):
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
            if held := merged.get(column.name):
                own = _joined(held, own, (holder, title), fit)
            merged[column.name] = own
        fits.append(fit)
        notes += _notes(title, fit, {column.name: column for column in columns})
    for schema, title, fit in zip(schemas, titles, fits, strict=True):
        for name, old in fit.columns.items():
            if merged[name].kind in (kinds.BOXES2D, kinds.INSTANCES, kinds.SEMANTIC) and schema[old].labels:
                others = covered_classes(merged[name]) - covered_classes(schema[old])
                fit.lacks_classes += [f"{name}:{label}" for label in sorted(others)]
            if merged[name].kind == kinds.KEYPOINTS and (sources := joint_sources(merged[name], schema[old])):
                fit.joints[name] = sources
                notes.append(f"{title}: the joints of '{name}' were matched by name. Those it lacks are not labelled.")
    return Schema(merged.values()), fits, notes


def holds_classes(column: Column) -> bool:
    """Whether its labels name its own values, and not its objects."""
    return column.kind not in (kinds.INSTANCE, *kinds.OBJECT_LISTS)


def _check_room(column: Column, moved: Mapping[int, int], title: str) -> None:
    """Raise unless the column's values can take their new ids. One-hot channels and floats cannot."""
    plain = np.int64 if column.kind == kinds.INTEGER else np.object_
    dtype: np.dtype[Any] = column.element_type.dtype if column.element_type else np.dtype(plain)
    has_room = dtype.kind in "iu" and all(np.iinfo(dtype).min <= new <= np.iinfo(dtype).max for new in moved.values())
    if not has_room or kinds.CHANNEL in column.dims:
        old, new = next(iter(moved.items()))
        raise ArgumentError(
            f"The column '{column.name}' of {title} cannot be merged: its label '{column.labels[old]}' would have to "
            f"change from {old} to {new}, which its values cannot follow. Give the sources the same label ids first."
        )


def _with_stated_links(schema: Schema, schemas: Sequence[Schema]) -> Iterator[Column]:
    """Link a source's columns to its only camera and mask, where those become one of several in the merge."""

    def only(kind: Kind) -> str | None:
        own = schema.of_kind(kind)
        has_rivals = len({column.name for each in schemas for column in each.of_kind(kind)}) > 1
        return own[0].name if has_rivals and len(own) == 1 else None

    camera, mask = only(kinds.CAMERA), only(kinds.INSTANCE)
    for column in schema.values():
        if column.camera is None and links.can_have_camera(column):
            column = dataclasses.replace(column, camera=camera)
        # With several cameras, the only mask is not every column's.
        if column.mask is None and links.can_have_mask(column) and len(schema.of_kind(kinds.CAMERA)) < 2:
            column = dataclasses.replace(column, mask=mask)
        yield column


def _with_renamed_links(column: Column, renamed: Mapping[str, str]) -> Column:
    names = {link: getattr(column, link) for link in ("objects", "derived_from", "superseded_by")}
    changes: dict[str, Any] = {link: renamed[name] for link, name in names.items() if name in renamed}
    return dataclasses.replace(column, **changes)


def _merged_name(column: Column, merged: Mapping[str, Column], own: Schema, title: str) -> str:
    """The name of the merged column that takes `column`. Keypoints share one only if their joints can be matched."""
    held = merged.get(column.name)
    if not held or not column.kind == held.kind == kinds.KEYPOINTS or can_share(held, column):
        return column.name
    others = (other for name, other in merged.items() if name not in own and other.kind == column.kind)
    return next((other.name for other in others if can_share(other, column)), f"{column.name}_{title}")


def _joined(held: Column, own: Column, titles: tuple[str, str], fit: Fit) -> Column:
    """Combine the merged column so far with one more source's column of that name."""
    _check_alike(held, own, titles)
    labelled = held if held.labels else own
    return dataclasses.replace(
        held,
        shape=tuple(first if first == second else None for first, second in zip(held.shape, own.shape, strict=True)),
        labels=dict(sorted({**held.labels, **own.labels}.items())),
        label_table=labelled.label_table,
        objects=held.objects or own.objects,
        details=_joined_details(held, own, fit),
        camera=_joined_link(held.camera, own.camera),
        mask=_joined_link(held.mask, own.mask),
        tight=held.tight and own.tight,
        provisional=held.provisional and own.provisional,
        derived_from=held.derived_from or own.derived_from,
        superseded_by=held.superseded_by or own.superseded_by,
    )


def _check_alike(held: Column, own: Column, titles: tuple[str, str]) -> None:
    """Raise if the values of two columns mean different things."""
    facts = [(name.replace("_", " "), getattr(held, name), getattr(own, name)) for name in _MUST_AGREE]
    facts.append(("number of axes", held.rank, own.rank))
    if held.objects and own.objects:
        facts.append(("list of objects", held.objects, own.objects))
    # A tensor's details, such as a normalised image's mean, say what its values are.
    for name in sorted({*held.details, *own.details} - _JOINED_DETAILS) if own.is_tensor else ():
        first, second = (json.dumps(column.details.get(name), sort_keys=True) for column in (held, own))
        facts.append((name, first, second))
    for name, first, second in facts:
        if first != second:
            raise ArgumentError(
                f"The column '{own.name}' cannot be merged: its {name} is {first} in {titles[0]}, "
                f"but {second} in {titles[1]}. Make them equal with `gtpipe process`, or leave it out with 'keep'."
            )


def _joined_link(held: str | None, own: str | None) -> str | None:
    """Combine two links. A column has one for all its rows, so links that differ become unknown."""
    stated = {held, own} - {None}
    return links.UNKNOWN if len(stated) > 1 else next(iter(stated), None)


def _joined_details(held: Column, own: Column, fit: Fit) -> dict[str, Any]:
    if own.name == SPLIT:
        return dict(preferred_rule(held.details, own.details))
    details, in_both = {**own.details, **held.details}, held.details.keys() & own.details.keys()
    if own.details.get("mirrored"):
        details["mirrored"] = True
    if ignored := {*held.details.get(kinds.IGNORED_IDS, ()), *own.details.get(kinds.IGNORED_IDS, ())}:
        details[kinds.IGNORED_IDS] = sorted(ignored)
        if clashes := ignored & {*held.labels, *own.labels}:
            raise ArgumentError(
                f"The column '{own.name}' cannot be merged: {min(clashes)} marks the padding in one source, and would "
                "be a class's id. Pad with mask_fill = -1."
            )
    if "template" in in_both and own.kind == kinds.KEYPOINTS:
        details["template"] = joined_template(held, own)
    if "palette" in in_both:
        details["palette"] = palette = dict(held.details["palette"])
        used = set(map(tuple, palette.values()))
        spares = spare_colors({*used, *map(tuple, own.details["palette"].values())})
        for label, color in own.details["palette"].items():
            if palette.setdefault(label, list(next(spares)) if tuple(color) in used else color) != color:
                fit.colors.setdefault(own.name, {})[label] = color
    images = sorted({*held.details.get(FRAME_IMAGES, ()), *own.details.get(FRAME_IMAGES, ())})
    if images or FRAME_IMAGES in in_both:
        details[FRAME_IMAGES] = images
    else:  # that there are none is known only if both sources say so
        details.pop(FRAME_IMAGES, None)
    return with_absent(details, {*held.labels.values(), *own.labels.values()} - own_classes(held) - own_classes(own))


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


class _Table:
    """A merged column's labels, while those of one more source's column are added."""

    def __init__(self, own: Column, held: Column | None) -> None:
        self._own, self._held = own, held if held and held.labels else None
        self._before = held.labels if held else {}
        self._by_name = {label: id_ for id_, label in sorted(self._before.items(), reverse=True)}
        self._taken = set(self._before)
        self._first, self.top = first_id(self._before), max(self._before, default=0)
        self._is_continued = held is not None and self._continues(held)
        self.new_ids: dict[int, int] = {}

    def _continues(self, held: Column) -> bool:
        """Whether both are parts of one table, so that the gaps of one are the places of the other's classes."""
        # Seen and declared tables both have the renderer's ids.
        is_seen = held.label_table is LabelTable.SEEN and self._own.label_table is LabelTable.DECLARED
        return (is_seen or held.label_table is self._own.label_table) and all(
            self._before.get(id_) == label or (id_ not in self._before and label not in self._by_name)
            for id_, label in self._own.labels.items()
        )

    def known_id(self, id_: int, label: str) -> int | None:
        """The id that the merged column already has for a label, if any."""
        return id_ if self._before.get(id_) == label else self._by_name.get(label)

    def has_room_at(self, id_: int, own_id: int) -> bool:
        """Whether a new label can take an id without changing another class's number."""
        if id_ in self._taken or (self._own.kind == kinds.SEMANTIC and id_ <= 0 and id_ != own_id):
            return False
        if not self._held or self._own.kind not in (*kinds.IDS, *kinds.OBJECT_LISTS):
            return True
        if self._held.label_table is LabelTable.DECLARED:
            return id_ > self.top
        return id_ == self.top + 1 or (self._is_continued and id_ == own_id and id_ >= self._first)

    def give(self, own_id: int, id_: int) -> None:
        """Record the merged id of one of the source's ids."""
        self.new_ids[own_id], self.top = id_, max(self.top, id_)
        self._taken.add(id_)


def _merged_ids(columns: Sequence[Column], merged: Mapping[str, Column]) -> list[dict[int, int]]:
    """Choose the merged label ids for one more source. For each of its columns, the result maps old ids to new."""
    tables = [_Table(column, merged.get(column.name)) for column in columns]
    holders = defaultdict(list)
    for column, table in zip(columns, tables, strict=True):
        for id_, label in column.labels.items():
            holders[id_, label].append(table)
    # Known labels go first, so that no new one takes their id in a column that only this source has.
    order = sorted(holders, key=lambda key: (all(table.known_id(*key) is None for table in holders[key]), key))
    for id_, label in order:
        known = {table: found for table in holders[id_, label] if (found := table.known_id(id_, label)) is not None}
        others = [table for table in holders[id_, label] if table not in known]
        # Columns that shared a label still do, wherever all of them have room for it.
        free = (each for each in (*known.values(), id_) if all(table.has_room_at(each, id_) for table in others))
        new = next(free, 1 + max((table.top for table in others), default=0))
        if new >= 2**31:
            raise ArgumentError(f"No 32-bit id is left for the label '{label}'. Renumber the largest label ids first.")
        for table in holders[id_, label]:
            table.give(id_, known.get(table, new))
    return [dict(sorted(table.new_ids.items())) for table in tables]
