"""The instance and semantic masks of captures, decoded only when they are needed."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Protocol

import numpy as np
import pyarrow as pa

from gtpipe.perception.labels.classes import own_classes
from gtpipe.perception.labels.column_choice import ColumnChooser
from gtpipe.perception.labels.id_maps import Regions, laid_over, regions, relabelled
from gtpipe.perception.labels.objects import Objects, descendants
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import IGNORED
from gtpipe.perception.model.provenance import was_processed
from gtpipe.perception.model.schema import Column

SURE_TO_HAVE_A_PIXEL = 2
"""A box that is narrower than this may hold no pixel's centre."""


class MaskReader(Protocol):
    """Gives the masks of a batch of captures, by column name and row."""

    def has(self, name: str, row: int, /) -> bool:
        """Whether the mask is not null. It decodes nothing."""

    def read(self, name: str, row: int, /) -> Array:
        """The (H, W) ids."""


class InstanceMask:
    """One capture's id map, decoded when it is first needed. A parent's pixels take in those of its descendants."""

    def __init__(self, read: Callable[[], Array], descendants: Mapping[int, Sequence[int]]) -> None:
        # Not cached properties: in Python 3.11 all instances share their lock, so threads would decode in turn.
        self._read, self.descendants = read, descendants
        self._ids: Array | None = None
        self._regions: Regions | None = None

    @property
    def ids(self) -> Array:
        if self._ids is None:
            self._ids = np.ascontiguousarray(self._read(), np.int32)
        return self._ids

    def measure(self, ids: Array | Sequence[int]) -> tuple[Array, Array]:
        """The pixel counts and boxes of these objects, with zeros for one that has no pixel."""
        if not len(ids):
            return np.zeros(0, np.int64), np.zeros((0, 4), np.int64)
        self._regions = self._regions or regions(self.ids)
        return self._regions.of(np.asarray(ids), self.descendants)

    def layers(self, wanted: Iterable[int]) -> Iterator[tuple[Array, list[int]]]:
        """Id maps, each with the wanted ids that it shows whole. A parent cannot share one with its children."""
        childless = []
        tables: list[dict[int, int]] = []
        for id_ in dict.fromkeys(wanted):
            if not self.descendants.get(id_):
                childless.append(id_)
                continue
            family = dict.fromkeys({id_, *self.descendants[id_]} - {0}, id_)
            free = next((table for table in tables if table.keys().isdisjoint(family)), None)
            if free is None:
                tables.append(family)
            else:
                free.update(family)
        if childless:
            yield self.ids, childless
        for table in tables:
            yield relabelled(self.ids, table, 0), list(set(table.values()))


class InstanceMaskColumns:
    """The masks that paint some lists of objects. An id is the same object in all, so they make one id map.

    Unless the masks `are_written`, a doubt about which mask it is leaves the mask out and stops nothing.
    """

    def __init__(self, chooser: ColumnChooser, lists: Sequence[Column], *, are_written: bool) -> None:
        if lists and all(each.mask for each in lists):
            candidates = chooser.candidates(kinds.INSTANCE)
            linked = [links.mask_of(each, candidates) for each in lists]
            masks = [mask for mask in candidates if mask in linked]
        else:
            masks = chooser.together(kinds.INSTANCE) if are_written else chooser.beside_image(kinds.INSTANCE)
        self.columns = chooser.use_all(masks)
        self.listings = list(filter(None, (chooser.use(mask.objects) for mask in masks)))
        """The columns that say which objects the masks show."""
        self._hierarchies = chooser.use_all(chooser.beside_image(kinds.HIERARCHY) if masks else [])
        self._lacking = chooser.lacking

    def labelling(self, chooser: ColumnChooser) -> list[Column]:
        """The columns that give the classes of the masks' objects: their lists, or else the 2D boxes."""
        return self.listings or (chooser.together(kinds.BOXES2D) if self.columns else [])

    def of(self, records: pa.Table, reader: MaskReader, row: int) -> InstanceMask | None:
        """The mask of one capture, if it has any."""
        if not (names := [mask.name for mask in self.columns if reader.has(mask.name, row)]):
            return None
        parents = [each for column in self._hierarchies for each in records[column.name][row].as_py() or ()]
        return InstanceMask(
            lambda: functools.reduce(laid_over, (reader.read(name, row) for name in names)), descendants(parents)
        )

    def of_run(self, run: str) -> list[Column]:
        """The mask columns that a run has."""
        return [mask for mask in self.columns if mask.name not in self._lacking.get(run, ())]

    def paint(self, run: str, label: str) -> bool:
        """Whether a run has a mask for a class. One without a table of classes may paint any."""
        classes = {each.name: own_classes(each) for each in self.listings}
        tables = (classes.get(mask.objects or "") for mask in self.of_run(run))
        return any(not names or label in names for names in tables)


class BlankMasks:
    """Tells a mask whose labeler has failed from one that has nothing to show, by the capture's other labels."""

    def __init__(self, chooser: ColumnChooser) -> None:
        self._chooser, self._boxes = chooser, chooser.consult(kinds.BOXES2D)
        self._has_steps = was_processed(chooser.provenance)

    def is_blank(self, ids: Array) -> bool:
        """Whether a map shows nothing but the background, and what steps have marked to be ignored."""
        return not ids.any() or bool(self._has_steps and ids.max() <= 0 and ids.min() >= IGNORED)

    def fault(self, records: pa.Table, row: int, ids: Array, labelers: Sequence[Column]) -> str | None:
        """Why a capture's blank map `ids` is wrong, if it is. `labelers` are its semantic masks, or its lists."""
        painted = self._chooser.classes_in(records["run"][row].as_py(), labelers)
        for column in (*self._boxes, *(each for each in labelers if each.kind == kinds.INSTANCES)):
            objects = Objects.of(records[column.name].slice(row, 1))
            if column.kind == kinds.INSTANCES:
                is_seen = objects["visible_pixels"] != 0
            else:
                corners, sizes = np.hsplit(objects.boxes, 2)
                is_seen = (sizes >= SURE_TO_HAVE_A_PIXEL).all(axis=1)
                if self._has_steps:  # a crop may have left only an empty corner of a box
                    is_seen &= ((corners > 0) & (corners + sizes < ids.shape[::-1])).all(axis=1)
            if names := painted.intersection(objects.take(is_seen).names(column).to_pylist()):
                kind = kinds.SEMANTIC if labelers[0].kind == kinds.SEMANTIC else kinds.INSTANCE
                return f"its {kind} mask is blank, though '{column.name}' has a '{min(names)}'"
        return None


def with_one_ignored_id(column: Column, ids: Array) -> Array:
    """A mask with IGNORED for every pixel to ignore, whichever id its column has for those."""
    own = column.details.get(kinds.IGNORED_IDS)
    return np.where(np.isin(ids, own), np.int32(IGNORED), ids) if own else ids


def class_map(reader: MaskReader, row: int, masks: Sequence[Column], numbers: Mapping[str, int], other: int) -> Array:
    """A capture's semantic masks as one map of these class numbers. The background is 0, and the rest is `other`."""

    def numbered(mask: Column) -> Array:
        table = {id_: numbers[name] for id_, name in mask.labels.items() if id_ > 0 and name in numbers}
        return relabelled(reader.read(mask.name, row), table, other)

    return functools.reduce(laid_over, map(numbered, masks))
