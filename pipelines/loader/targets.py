"""Detection targets as arrays, from the label columns of some captures."""

import math
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError, DataError, GtpipeWarning
from gtpipe.perception.exporters.common.columns import Columns
from gtpipe.perception.exporters.common.joints import Joints
from gtpipe.perception.labels.classes import Classes
from gtpipe.perception.labels.hierarchy import descendants
from gtpipe.perception.labels.id_maps import regions
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.pipelines.loader.missing import require
from gtpipe.pipelines.trace.records import Lists, first_places, object_keys
from gtpipe.pipelines.transforms.objects import mapped

ReadMask = Callable[[str, int], Array | None]
"""Gives a column's mask for a row, or None for a null."""
Families = Mapping[tuple[int, int], Sequence[int]]
"""For a row and a parent's id: that id, and those of its descendants."""


class Targets(NamedTuple):
    """The objects of all the captures, end to end."""

    fields: dict[str, Array]
    counts: Array
    """For each capture."""
    families: Families


class _Objects(NamedTuple):
    owners: Array
    ids: Array
    labels: Array
    corners: Array

    def take(self, which: Array) -> "_Objects":
        return _Objects(*(values[which] for values in self))


class Detector:
    """Which columns the targets come from. Boxes without area, which detectors refuse, are left out.

    With `allows_zeros`, an object's unknown mask or keypoints are zeros. Otherwise they are an error.
    """

    def __init__(
        self,
        schema: Schema,
        *,
        masks: bool = False,
        keypoints: bool = False,
        first_class: int,
        pick: str | Sequence[str],
        allows_zeros: bool = False,
    ) -> None:
        picks = coerce("pick", [pick] if isinstance(pick, str) else pick, Sequence[str])
        self.columns = columns = Columns(schema, picks, "A detection target", as_read=False)
        if not (boxes := columns.one(kinds.BOXES2D)):
            raise columns.lack("2D boxes, which the 'boxes_from_mask' step can make")
        self.boxes, self._allows_zeros = boxes, allows_zeros
        self._painter = _mask_of(boxes, schema, columns, is_needed=masks)
        self.mask = self._painter if masks else None
        if masks and not self.mask:
            raise columns.lack(f"the instance mask of '{boxes.name}'")
        self._listing = columns.objects_of(self._painter)
        self._joints = Joints(column) if keypoints and (column := columns.one(kinds.KEYPOINTS)) else None
        if keypoints and not (self._joints and self._joints.names):
            raise columns.lack("keypoints with their template")
        self._classes = Classes(boxes, coerce("first_class", first_class, int))
        self.classes = self._classes.by_number
        hierarchies = schema.of_kind(kinds.HIERARCHY) if self._painter else []
        self._hierarchies = [each for each in hierarchies if each.camera in (None, boxes.camera)]
        columns.used.update(each.name for each in self._hierarchies)
        helpers = self._listing, *self._hierarchies, None if masks else self._painter
        self.optional = [each.name for each in helpers if each and each != boxes]
        """Columns that the targets use where a capture has them, and do not need."""

    def of(self, records: pa.Table, read_mask: ReadMask) -> Targets:
        objects, families = self._boxed(records), self._families(records)
        if self._listing and self._listing != self.boxes:
            if self.mask and not self._allows_zeros:
                self._require_painted(objects, records, families)
            objects = self._with_unboxed(objects, records, families, read_mask)
        if len(unknown := np.flatnonzero(~np.isfinite(objects.corners).all(axis=1))):
            raise _fault(records, objects, unknown[0], "has a box with no numbers. Add a 'boxes_from_mask' step.")
        owners, ids, labels, corners = objects.take(_has_area(objects.corners))
        fields = {
            "boxes": corners,
            "labels": labels,
            "area": (corners[:, 2:] - corners[:, :2]).prod(axis=1),
            "iscrowd": np.zeros_like(ids),
            "instance_ids": ids,
        }
        if joints := self._joints:
            name = joints.column.name
            if not self._allows_zeros:
                require(records, name, np.asarray(records[name].is_valid()), _leaving_out(name))
            lists = records[name].to_pylist()
            people = {(row, each["instance_id"]): each for row, own in enumerate(lists) for each in own or ()}
            points = [joints.of(people.get(key), (math.inf, math.inf)) for key in zip(owners, ids, strict=True)]
            fields["keypoints"] = np.array(points, np.float32).reshape(len(ids), len(joints.names), 3)
        return Targets(fields, np.bincount(owners, minlength=len(records)), families)

    def _families(self, records: pa.Table) -> Families:
        cells = (pair for column in self._hierarchies for pair in enumerate(records[column.name].to_pylist()))
        return {(row, id_): [id_, *others] for row, cell in cells for id_, others in descendants(cell).items()}

    def _require_painted(self, boxed: _Objects, records: pa.Table, families: Families) -> None:
        """Raise for an object that the mask's labeler does not know. A parent need have no pixels of its own."""
        assert self.mask and self._listing
        listed = Lists.of(records[self._listing.name].combine_chunks())
        is_unlisted = (listed.find(object_keys(boxed.owners, boxed.ids)) < 0) & ~listed.is_null[boxed.owners]
        for place in np.flatnonzero(is_unlisted & _has_area(boxed.corners)).tolist():
            if (boxed.owners[place], boxed.ids[place]) not in families:
                remedy = "Leave its class out with 'filter_objects', or pass missing='zeros' for an empty mask."
                raise _fault(records, boxed, place, f"has a box, but is not in '{self.mask.name}'. {remedy}")

    def _boxed(self, records: pa.Table) -> _Objects:
        name = self.boxes.name
        boxes = Lists.of(records[name].combine_chunks())
        require(records, name, ~boxes.is_null, _leaving_out(name))
        x, y = boxes["x"], boxes["y"]
        corners = np.stack([x, y, x + boxes["width"], y + boxes["height"]], axis=1).astype(np.float32)
        labels = self._numbers(boxes, self.boxes)
        objects = _Objects(
            boxes.owners, boxes["instance_id"].astype(np.int64), np.asarray(labels.fill_null(0)), corners
        )
        if not labels.null_count:
            return objects
        # Old builds of Unity list the objects that match no label.
        warnings.warn(f"Some objects of '{name}' have no class, and are in no target.", GtpipeWarning, stacklevel=2)
        return objects.take(np.asarray(labels.is_valid()))

    def _numbers(self, objects: Lists, column: Column) -> pa.Array:
        """Each object's class number, or null."""
        numbers = self._classes.numbers
        table = {label_id: numbers.get(name) for label_id, name in column.labels.items()}
        found = mapped(objects.items.field("label_id"), table, pa.int64())
        if not found.null_count:
            return found
        return pc.coalesce(found, mapped(objects.items.field("label"), numbers, pa.int64()))

    def _with_unboxed(self, boxed: _Objects, records: pa.Table, families: Families, read_mask: ReadMask) -> _Objects:
        """An object that the mask lists, of one of the boxes' classes, gets the box of its pixels if it has none."""
        assert self._painter and self._listing
        listed = Lists.of(records[self._listing.name].combine_chunks())
        keys, is_known = object_keys(boxed.owners, boxed.ids), np.isfinite(boxed.corners).all(axis=1)
        is_unboxed = first_places(keys[is_known], listed.keys) < 0
        if not is_unboxed.any():
            return boxed
        if self._listing.kind == kinds.INSTANCES:
            is_unboxed &= listed["visible_pixels"] != 0
        listed = listed.take(is_unboxed)
        labels = self._numbers(listed, self._listing)
        listed, labels = listed.take(np.asarray(labels.is_valid())), np.asarray(labels.drop_null())
        ids = listed["instance_id"].astype(np.int64)
        found = _Objects(listed.owners, ids, labels, np.zeros((len(ids), 4), np.float32))
        for row in np.unique(found.owners).tolist():
            own = np.flatnonzero(found.owners == row)
            if (mask := read_mask(self._painter.name, row)) is None:
                remedy = _leaving_out(self._painter.name)
                raise _fault(records, found, own[0], f"has no box, and there is no mask to give it one. {remedy}")
            painted = regions(mask)
            for place, id_ in zip(own, ids[own].tolist(), strict=True):
                if len(parts := painted.extents[np.isin(painted.ids, families.get((row, id_), id_))]):
                    found.corners[place] = *parts[:, :2].min(axis=0), *parts[:, 2:].max(axis=0)
        kept = boxed.take(first_places(listed.keys, keys) < 0)
        both = _Objects(*map(np.concatenate, zip(kept, found, strict=True)))
        return both.take(np.argsort(both.owners, kind="stable"))


def _mask_of(boxes: Column, schema: Schema, columns: Columns, is_needed: bool) -> Column | None:
    """The picked instance mask, or else the one that paints these boxes' objects."""
    if columns.has_pick(kinds.INSTANCE):
        return columns.one(kinds.INSTANCE)
    try:
        mask = links.mask_of(boxes, schema.values())
    except ArgumentError:
        if not is_needed:
            return None
        columns.one(kinds.INSTANCE)  # which names `pick` as the remedy, if there are several to pick from
        raise
    return mask and columns.use(mask.name)


def _has_area(corners: Array) -> Array:
    return np.asarray((corners[:, 2:] > corners[:, :2]).all(axis=1))


def _leaving_out(column: str) -> str:
    return f"Leave such captures out: add a 'filter_frames' step with has = '{column}'."


def _fault(records: pa.Table, objects: _Objects, place: int, what: str) -> DataError:
    return DataError(f"{Captures(records, {}).key(int(objects.owners[place]))}: object {objects.ids[place]} {what}")
