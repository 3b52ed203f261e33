"""Detection targets as arrays, from the label columns of some captures."""

import math
from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from gtpipe._arguments import coerce
from gtpipe.errors import DataError
from gtpipe.perception import kinds
from gtpipe.perception.captures import Captures
from gtpipe.perception.classes import Classes
from gtpipe.perception.element_type import Array
from gtpipe.perception.formats.exporting.columns import Columns
from gtpipe.perception.formats.exporting.joints import Joints
from gtpipe.perception.schema import Schema
from gtpipe.pipelines.objects import mapped
from gtpipe.pipelines.records import Lists


class Targets(NamedTuple):
    """The objects of all the captures, end to end."""

    fields: dict[str, Array]
    counts: Array
    """For each capture."""


class Detector:
    """Which columns the targets come from. Boxes without area, which detectors refuse, are left out."""

    def __init__(
        self, schema: Schema, *, masks: bool, keypoints: bool, first_class: int, pick: str | Sequence[str]
    ) -> None:
        picks = coerce("pick", [pick] if isinstance(pick, str) else pick, Sequence[str])
        self.columns = columns = Columns(schema, picks, "A detection target", as_read=False)
        if not (boxes := columns.one(kinds.BOXES2D)):
            raise columns.lack("2D boxes, which the 'boxes_from_mask' step can make")
        self._boxes, self.mask = boxes, columns.one(kinds.INSTANCE) if masks else None
        if masks and not self.mask:
            raise columns.lack("an instance mask")
        self._joints = Joints(column) if keypoints and (column := columns.one(kinds.KEYPOINTS)) else None
        if keypoints and not (self._joints and self._joints.names):
            raise columns.lack("keypoints with their template")
        numbers = Classes(boxes, coerce("first_class", first_class, int)).numbers
        self.classes = {number: name for name, number in numbers.items()}
        self._numbers = {label_id: numbers[name] for label_id, name in boxes.labels.items()}

    def of(self, records: pa.Table) -> Targets:
        boxes = Lists.of(records[self._boxes.name].combine_chunks())
        require(records, self._boxes.name, ~boxes.is_null)
        x, y = boxes["x"], boxes["y"]
        corners = np.stack([x, y, x + boxes["width"], y + boxes["height"]], axis=1).astype(np.float32)
        labels = mapped(boxes.items.field("label_id"), self._numbers, pa.int64())
        kept = (corners[:, 2:] > corners[:, :2]).all(axis=1) & np.isfinite(corners).all(axis=1)
        kept &= np.asarray(labels.is_valid())
        corners, owners, ids = corners[kept], boxes.owners[kept], boxes["instance_id"][kept].astype(np.int64)
        fields = {
            "boxes": corners,
            "labels": np.asarray(labels.fill_null(0))[kept],
            "area": (corners[:, 2:] - corners[:, :2]).prod(axis=1),
            "iscrowd": np.zeros_like(ids),
            "instance_ids": ids,
        }
        if joints := self._joints:
            lists = records[joints.column.name].to_pylist()
            people = {(row, each["instance_id"]): each for row, own in enumerate(lists) for each in own or ()}
            points = [joints.of(people.get(key), (math.inf, math.inf)) for key in zip(owners, ids, strict=True)]
            fields["keypoints"] = np.array(points, np.float32).reshape(len(ids), len(joints.names), 3)
        return Targets(fields, np.bincount(owners, minlength=len(records)))


def require(records: pa.Table, column: str, is_present: Sequence[bool] | Array) -> None:
    """A capture without labels would teach that it shows nothing."""
    if not np.all(is_present):
        key = Captures(records, {}).key(int(np.argmin(is_present)))
        raise DataError(
            f"{key} has no '{column}'. Leave such captures out: add a 'filter_frames' step with has = '{column}'."
        )
