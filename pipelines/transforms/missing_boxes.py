"""Giving a 2D box to each object that other labels show and the box labeler has missed.

Without one, such an object would be background once those labels are left out, and no step that goes by boxes would
see it. The plan adds the boxes before the first step, by the same search that exports use.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.labels.boxes import Detections, Search, find_boxes, listed_in
from gtpipe.perception.labels.classes import Classes, LabelValues
from gtpipe.perception.labels.column_choice import ColumnChooser
from gtpipe.perception.labels.detections import BlankBoxes, check_joints
from gtpipe.perception.labels.masks import InstanceMaskColumns
from gtpipe.perception.labels.objects import BOX_FIELDS, VISIBLE, Objects
from gtpipe.perception.labels.tracks import FIRST_MADE_UP_ID
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.pipelines.trace import Flow, Host
from gtpipe.pipelines.trace.flow import SAME_SCALE
from gtpipe.pipelines.trace.gaps import Gap
from gtpipe.pipelines.transforms.views import object_groups, painted_by


@dataclass(frozen=True)
class MissingBoxes(Gap):
    """The gap of a capture whose `boxes` may lack an object that the columns of `evidence` show.

    The test needs only records, so the mask is read for such captures alone.
    """

    boxes: Column = field(hash=False)
    mask: Column | None = field(hash=False)
    evidence: list[Column] = field(hash=False)

    def complete(self, flow: Flow) -> None:
        """Add the missing boxes. Where no mask shows an object, the capture's boxes become null, which is unknown."""
        columns = [self.boxes, *self.evidence, flow.column("run")]
        scale = flow.pixel_size(self.mask) if self.mask else SAME_SCALE
        values = [flow.entries[column.name].value for column in columns]
        lists = Host(self._completed, scale, *values, columns=columns)
        flow.amend(self.boxes.name, value=lists)
        added = Host(lambda old, new: (Objects.of(new).lengths - Objects.of(old).lengths).clip(0), values[0], lists)
        if self.mask:
            flow.count(f"Boxes that '{self.boxes.name}' lacked, and that the {self.mask.kind} mask gave", added)
        note = f"Captures whose '{self.boxes.name}' are null, since they lack a listed object that no mask shows"
        flow.count(note, Host(lambda old, new: new.null_count - old.null_count, values[0], lists))

    def _find(self, search: Search, wanted: Array) -> Detections:
        """The column's own boxes, in their order, and then the objects that it lacks."""
        raise NotImplementedError

    def _completed(self, scale: Array, *values: Any, columns: list[Column]) -> pa.ListArray:
        given = dict(zip((column.name for column in columns), values, strict=True))
        records = pa.table({column.name: given[column.name] for column in columns if not column.is_tensor})
        chooser = ColumnChooser(Schema(columns), [column.name for column in columns], "A 2D box", as_read=False)
        classes, masks = Classes(self.boxes, 0), InstanceMaskColumns(chooser, [self.boxes], are_written=False)
        search = Search(records, _Masks(given), None, classes, masks)
        found = self._find(search, classes.numbers_of(classes.names))

        own = Objects.of(given[self.boxes.name])
        is_unknown = own.is_null | np.isin(np.arange(len(records)), list(search.unknown))
        is_stated = np.isfinite(own.boxes.sum(axis=1))
        is_new = found.has_box & ~np.pad(is_stated, (0, len(found) - len(is_stated)))
        new = found.take(is_new)
        own = own.take(~is_new[: len(is_stated)])
        names = [classes.by_number[number] for number in new.classes.tolist()]
        label_ids = {name: number for number, name in sorted(self.boxes.labels.items(), reverse=True)}
        fields = [new.ids, [label_ids[name] for name in names], names, *(new.boxes * np.tile(scale, 2)).T]
        added = pa.StructArray.from_arrays(fields, own.items.type.names).cast(own.items.type)

        owners, rows = np.concatenate([own.owners, new.owners]), np.arange(len(records))
        order = np.argsort(owners, kind="stable")
        offsets = np.searchsorted(owners[order], [*rows, len(rows)])
        both = Objects(pa.concat_arrays([own.items, added]).take(order), offsets, is_unknown)
        return both.take(~both.is_null[both.owners]).to_arrow()


def possible_gaps(flow: Flow, provenance: Provenance) -> list[MissingBoxes]:
    """The ways in which a source's boxes can be incomplete, in the order in which to complete them."""
    listed, posed = _ListedObjects.possible_in(flow), _PosedObjects.possible_in(flow, provenance)
    return [*listed, *posed, *_UnlistedObjects.possible_in(flow, provenance)]


@dataclass(frozen=True)
class _ListedObjects(MissingBoxes):
    """An instance list, the first column of `evidence`, has an object of the boxes' classes that has no box."""

    has_parents: bool

    @classmethod
    def possible_in(cls, flow: Flow) -> Iterator["_ListedObjects"]:
        """One for each column of 2D boxes whose objects are also listed elsewhere."""
        for group in object_groups(flow):
            mask = group.mask
            lists = [each for each in group.lists if each.kind == kinds.INSTANCES]
            lists = [each for each in lists if mask is None or each.name == mask.objects]
            if group.doubt or len(lists) != 1:
                continue
            hierarchies = painted_by(flow, mask, kinds.HIERARCHY) if mask else []
            for boxes in group.lists:
                if boxes.kind == kinds.BOXES2D and set(boxes.labels.values()) & set(lists[0].labels.values()):
                    yield cls(
                        lists[0].name, boxes, mask, [*lists, *hierarchies, *filter(None, [mask])], bool(hierarchies)
                    )

    def rows(self, captures: Captures) -> Array | None:
        if self.boxes.name not in captures.records.column_names:
            return None
        columns = captures.records[self.boxes.name], captures.records[self.column]
        # Tight boxes are all of listed objects, so equal numbers settle it. The loader asks this for every batch.
        box_ends, listed_ends = ([chunk.offsets for chunk in column.chunks] for column in columns)
        if self.boxes.tight and box_ends == listed_ends:
            return None
        boxes, listed = map(Objects.of, columns)
        if not self.boxes.tight:
            boxes = boxes.take(np.isfinite(sum(boxes[name] for name in BOX_FIELDS)))
        if np.array_equal(boxes.offsets, listed.offsets) and (self.boxes.tight or (boxes.ids == listed.ids).all()):
            return None
        may_show = ~boxes.is_null[listed.owners] & ((listed["visible_pixels"] != 0) | self.has_parents)
        unboxed = listed.take(may_show & (boxes.find(listed.keys) < 0))
        is_wanted = pc.is_in(unboxed.names(self.evidence[0]), pa.array(self.boxes.labels.values(), pa.string()))
        rows = unboxed.owners[np.asarray(is_wanted)]
        return np.isin(np.arange(len(captures)), rows) if len(rows) else None

    def _find(self, search: Search, wanted: Array) -> Detections:
        return find_boxes(search, [self.boxes], self.evidence[:1], wanted)


@dataclass(frozen=True)
class _PosedObjects(MissingBoxes):
    """Keypoints, the first column of `evidence`, show an object of the boxes' classes that has no box."""

    is_wanted: LabelValues = field(hash=False, compare=False)

    @classmethod
    def possible_in(cls, flow: Flow, provenance: Provenance) -> Iterator["_PosedObjects"]:
        """One for each pair of 2D boxes and keypoints that describe one image."""
        for boxes in flow.of_kind(kinds.BOXES2D):
            chooser = ColumnChooser(Schema(flow), (), "A 2D box", provenance=provenance)
            chooser.use(boxes.name)
            labelers, wanted = chooser.consult(kinds.BOXES2D), dict.fromkeys(boxes.labels.values(), 1)
            others = [each for each in (*labelers, *chooser.consult(kinds.INSTANCES)) if each != boxes]
            for joints in chooser.consult(kinds.KEYPOINTS) if boxes in labelers else ():
                yield cls(joints.name, boxes, None, [joints, *others], LabelValues(joints, wanted, 0, 0))

    def rows(self, captures: Captures) -> Array | None:
        if self.boxes.name not in captures.records.column_names:
            return None
        boxes, posed = (Objects.of(captures.records[name]) for name in (self.boxes.name, self.column))
        if not (unboxed := posed.without(boxes.keys)).count:
            return None
        points = unboxed.inner("points")
        is_seen = np.bincount(points.owners, points["state"] == VISIBLE, unboxed.count) > 0
        rows = unboxed.owners[is_seen & (self.is_wanted.of(unboxed) > 0) & ~boxes.is_null[unboxed.owners]]
        return np.isin(np.arange(len(captures)), rows) if len(rows) else None

    def _find(self, search: Search, wanted: Array) -> Detections:
        joints, *others = self.evidence
        check_joints(listed_in(search, [self.boxes, *others]), [joints], wanted)
        return listed_in(search, [self.boxes])


@dataclass(frozen=True)
class _UnlistedObjects(MissingBoxes):
    """The boxes say nothing of some classes that no instance list has either. See `BlankBoxes`."""

    blank: BlankBoxes

    @classmethod
    def possible_in(cls, flow: Flow, provenance: Provenance) -> Iterator["_UnlistedObjects"]:
        """One for each column of 2D boxes that has such classes, beside labels that can show them."""
        for boxes in flow.of_kind(kinds.BOXES2D):
            chooser = ColumnChooser(Schema(flow), (), "A 2D box", provenance=provenance)
            chooser.use(boxes.name)
            labelers = chooser.consult(kinds.BOXES2D)
            blank = BlankBoxes(chooser, labelers, chooser.consult(kinds.INSTANCES))
            evidence = Schema(each for each in flow if each.name in chooser.consulted - {boxes.name})
            can_show = evidence.of_kind(kinds.SEMANTIC, kinds.BOXES3D)
            if boxes in labelers and blank.unlisted and can_show and not boxes.tight:
                mask = next(iter(evidence.of_kind(kinds.SEMANTIC)), None)
                yield cls(boxes.name, boxes, mask, list(evidence.values()), blank)

    def rows(self, captures: Captures) -> Array | None:
        counts = np.asarray(pc.list_value_length(captures.records[self.column]))  # NaN for a null
        rows: Array = counts == 0
        if self.blank.unboxed:
            rows |= (counts > 0) & np.isin(np.asarray(captures.records["run"]), list(self.blank.unboxed))
        return rows if rows.any() else None

    def _find(self, search: Search, wanted: Array) -> Detections:
        found = listed_in(search, [self.boxes, *Schema(self.evidence).of_kind(kinds.BOXES2D)])
        missed = self.blank.missed(found, [self.boxes], np.arange(len(search.records)))
        # Steps tell objects apart by their ids.
        places = np.arange(len(missed)) - np.searchsorted(missed.owners, missed.owners)
        missed.ids[:] = (
            FIRST_MADE_UP_ID + places + np.bincount(found.owners, minlength=len(search.records))[missed.owners]
        )
        return listed_in(search, [self.boxes]) + missed


@dataclass(frozen=True)
class _Masks:
    """A `MaskReader` over the source's tensor columns."""

    columns: Mapping[str, Any]

    def has(self, name: str, row: int) -> bool:
        return self.columns[name][row] is not None

    def read(self, name: str, row: int) -> Array:
        return np.asarray(self.columns[name][row].read())
