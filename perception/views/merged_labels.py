"""The label ids of a merge. A class that is merged in changes no other class's number."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

from gtpipe.errors import ArgumentError
from gtpipe.perception.labels.classes import first_id
from gtpipe.perception.model import kinds
from gtpipe.perception.model.schema import Column, LabelTable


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


def merged_ids(columns: Sequence[Column], merged: Mapping[str, Column]) -> list[dict[int, int]]:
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
