"""The label table of each labeler, from what its run declares and, failing that, from what its frames show."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import chain, count
from typing import NamedTuple

from gtpipe.perception.model import kinds
from gtpipe.perception.model.schema import LabelTable
from gtpipe.perception.readers.solo.scan import Labeler, Scan

Labels = Sequence[tuple[int, str]]
"""Ids and their names. In a faulty run, an id has several."""

_LABELLED = frozenset({kinds.BOXES2D, kinds.BOXES3D, kinds.KEYPOINTS, kinds.INSTANCES})


class Table(NamedTuple):
    """The name of each label id, and where the names come from."""

    labels: dict[int, str]
    source: LabelTable


class LabelTables:
    """A run's label tables. It declares classes in its definitions, and in object counts, which list all of them."""

    def __init__(self, scan: Scan) -> None:
        self._definitions, self._warnings = scan.definitions, scan.warnings
        stated = scan.definitions.stated_tables.values()
        defined = [labels for labels in scan.definitions.labels.values() if labels]
        self._counted = _largest_first(scan.summary.counted_labels.values())
        self._declared = _largest_first(defined) or self._counted
        self._seen = _largest_first(labeler.labels for labeler in scan.summary.labelers.values())
        if any(source is LabelTable.SEEN for source, _ in stated):
            # An export lists the classes that it has seen as if they were all.
            self._declared, self._seen = [], [*self._declared, *self._seen]
        self._names = _unambiguous([*self._declared, *self._counted, *self._seen])
        self.numbered_by_name: set[str] = set()
        """The semantic classes so far that no table has, whose ids therefore depend on which others are seen."""

    def of_labeler(self, record_id: str, labeler: Labeler) -> Table:
        """Return a labeler's table. That of a semantic mask is empty unless gtpipe wrote it: see `of_classes`."""
        if stated := self._definitions.stated_tables.get(record_id):
            source, declared = stated[0], list(stated[1].items())
        elif _LABELLED.isdisjoint(labeler.kinds):
            return Table({}, LabelTable.DECLARED)
        else:
            declared = list(self._definitions.labels.get(record_id) or self._borrowed(labeler))
            source = LabelTable.DECLARED if declared else LabelTable.SEEN
        labels: dict[int, str] = {}
        for label_id, name in (*declared, *sorted(labeler.labels)):
            if labels.setdefault(label_id, name) != name:
                self._warnings.add(
                    "label ids have several names, and the label table gives the first",
                    f"{label_id} of '{record_id}' is '{labels[label_id]}' and '{name}'",
                )
        return Table(self._names_for(labeler.unnamed_ids) | labels, source)

    def of_classes(self, own: Table, record_ids: Iterable[str], shown: Iterable[str]) -> Table:
        """Return a semantic mask's table. Its classes have only names, which take their ids from other tables."""
        in_palette = {name for id_ in record_ids for name in self._definitions.class_names.get(id_, ())}
        names = in_palette.union(shown)
        if own.labels:
            # gtpipe writes a class that has no name as its id.
            unnamed = {int(name): name for name in names - set(own.labels.values()) if _is_id(name)}
            labels, source = unnamed | own.labels, own.source
        elif self._declared or in_palette:
            labels, source = _class_ids(self._declared), LabelTable.DECLARED
        else:
            labels, source = _class_ids(self._seen), LabelTable.SEEN
        others = sorted(names - set(labels.values()))
        self.numbered_by_name.update(set(others) - in_palette)
        labels |= zip(_free_ids(labels), others, strict=False)
        is_kept = source is not LabelTable.SEEN or bool(own.labels)
        return Table({id_: name for id_, name in sorted(labels.items()) if is_kept or name in names}, source)

    def _borrowed(self, labeler: Labeler) -> Labels:
        """Return the declared classes of a labeler whose own definition lists none, or is missing."""
        if labeler.labels:
            return next((table for table in self._counted if labeler.labels.issubset(table)), ())
        return sorted(set(chain.from_iterable(self._declared)) & self._names.items())

    def _names_for(self, label_ids: set[int]) -> dict[int, str]:
        """Name the ids of records that give no name. In a run that names no id at all, the id has to do as the name."""
        if not (self._declared or self._seen):
            return {label_id: f"class_{label_id}" for label_id in label_ids}
        return {label_id: self._names[label_id] for label_id in label_ids & self._names.keys()}


def _largest_first(tables: Iterable[Iterable[tuple[int, str]]]) -> list[Labels]:
    """Return the distinct tables, in an order that does not depend on that of the labelers."""
    return sorted({tuple(sorted(table)) for table in tables} - {()}, key=lambda table: (-len(table), table))


def _unambiguous(tables: Iterable[Labels]) -> dict[int, str]:
    """Return the ids to which all the tables that have them give one name."""
    names = defaultdict(set)
    for label_id, name in chain.from_iterable(tables):
        names[label_id].add(name)
    return {label_id: min(each) for label_id, each in names.items() if len(each) == 1}


def _class_ids(tables: Sequence[Labels]) -> dict[int, str]:
    """Give each name one id: its own, unless an earlier name has that or it is the background's."""
    labels: dict[int, str] = {}
    placed = set()
    for label_id, name in chain.from_iterable(tables):
        if label_id > 0 and label_id not in labels and name not in placed:
            labels[label_id] = name
            placed.add(name)
    others = dict.fromkeys(name for _, name in chain.from_iterable(tables) if name not in placed)
    return labels | dict(zip(_free_ids(labels), others, strict=False))


def _free_ids(labels: Mapping[int, str]) -> Iterator[int]:
    """Return the unused ids: those after the highest, and when 32 bits hold no more, those in the gaps."""
    taken = set(labels)
    return chain(range(max(taken | {0}) + 1, 2**31), (id_ for id_ in count(1) if id_ not in taken))


def _is_id(name: str) -> bool:
    return name.isdecimal() and len(name) < 10 and int(name) > 0
