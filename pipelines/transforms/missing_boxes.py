"""Giving a 2D box to each object that the instance mask lists and the box labeler has missed.

Without one, such an object would be background once the mask is left out, and no step that goes by boxes would see
it. The plan adds the boxes before the first step, by the same search that exports use.
"""

from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.perception.labels.boxes import Search, find_boxes
from gtpipe.perception.labels.classes import Classes
from gtpipe.perception.labels.column_choice import ColumnChooser
from gtpipe.perception.labels.masks import InstanceMaskColumns
from gtpipe.perception.labels.objects import BOX_FIELDS, Objects
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.pipelines.trace import Flow, Host
from gtpipe.pipelines.trace.flow import SAME_SCALE
from gtpipe.pipelines.trace.gaps import Gap
from gtpipe.pipelines.transforms.views import object_groups, painted_by


@dataclass(frozen=True)
class MissingBoxes(Gap):
    """The gap of a capture whose list `column` has an object, of a class of `boxes`, that has no box.

    The test needs only records, so the mask is read for such captures alone.
    """

    listed: Column = field(hash=False)
    boxes: Column = field(hash=False)
    mask: Column | None = field(hash=False)
    hierarchies: list[Column] = field(hash=False)

    @classmethod
    def possible_in(cls, flow: Flow) -> Iterator["MissingBoxes"]:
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
                    yield cls(lists[0].name, lists[0], boxes, mask, hierarchies)

    def rows(self, captures: Captures) -> Array | None:
        if self.boxes.name not in captures.records.column_names:
            return None
        columns = captures.records[self.boxes.name], captures.records[self.listed.name]
        # Tight boxes are all of listed objects, so equal numbers settle it. The loader asks this for every batch.
        box_ends, listed_ends = ([chunk.offsets for chunk in column.chunks] for column in columns)
        if self.boxes.tight and box_ends == listed_ends:
            return None
        boxes, listed = map(Objects.of, columns)
        if not self.boxes.tight:
            boxes = boxes.take(np.isfinite(sum(boxes[name] for name in BOX_FIELDS)))
        if np.array_equal(boxes.offsets, listed.offsets) and (self.boxes.tight or (boxes.ids == listed.ids).all()):
            return None
        may_show = ~boxes.is_null[listed.owners] & ((listed["visible_pixels"] != 0) | bool(self.hierarchies))
        unboxed = listed.take(may_show & (boxes.find(listed.keys) < 0))
        is_wanted = pc.is_in(unboxed.names(self.listed), pa.array(self.boxes.labels.values(), pa.string()))
        rows = unboxed.owners[np.asarray(is_wanted)]
        return np.isin(np.arange(len(captures)), rows) if len(rows) else None

    def complete(self, flow: Flow) -> None:
        """Add the missing boxes. Where no mask shows an object, the capture's boxes become null, which is unknown."""
        columns = [self.boxes, self.listed, *self.hierarchies, *filter(None, [self.mask])]
        scale = flow.pixel_size(self.mask) if self.mask else SAME_SCALE
        values = [flow.entries[column.name].value for column in columns]
        lists = Host(self._completed, scale, *values, columns=columns)
        flow.amend(self.boxes.name, value=lists)
        added = Host(lambda old, new: (Objects.of(new).lengths - Objects.of(old).lengths).clip(0), values[0], lists)
        flow.count(f"Boxes that '{self.boxes.name}' lacked, and that the instance mask gave", added)
        note = f"Captures whose '{self.boxes.name}' are null, since they lack a listed object that no mask shows"
        flow.count(note, Host(lambda new: new.null_count, lists))

    def _completed(self, scale: Array, *values: Any, columns: list[Column]) -> pa.ListArray:
        given = dict(zip((column.name for column in columns), values, strict=True))
        records = pa.table({column.name: given[column.name] for column in columns if not column.is_tensor})
        chooser = ColumnChooser(Schema(columns), [column.name for column in columns], "A 2D box", as_read=False)
        classes, masks = Classes(self.boxes, 0), InstanceMaskColumns(chooser, [self.boxes], are_written=False)
        search = Search(records, _Masks(given), None, classes, masks)
        found = find_boxes(search, [self.boxes], [self.listed], classes.numbers_of(classes.names))

        # `found` starts with the column's own boxes, in their order.
        own = Objects.of(given[self.boxes.name])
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
        both = Objects(pa.concat_arrays([own.items, added]).take(order), offsets, np.isin(rows, list(search.unknown)))
        return both.take(~both.is_null[both.owners]).to_arrow()


@dataclass(frozen=True)
class _Masks:
    """A `MaskReader` over the source's tensor columns."""

    columns: Mapping[str, Any]

    def has(self, name: str, row: int) -> bool:
        return self.columns[name][row] is not None

    def read(self, name: str, row: int) -> Array:
        return np.asarray(self.columns[name][row].read())
