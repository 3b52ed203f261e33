"""Counts over a dataset's labels and depth, in memory that does not grow with it."""

from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np
import pyarrow as pa

from gtpipe.errors import ArgumentError
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.labels.records import numbers
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.links import UNKNOWN, camera_of, up_to_date
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.views.splits import has_splits, splits_of

SIZE_EDGES = [0, *(2**power for power in range(1, 11))]
VISIBILITY_EDGES = [tenth / 10 for tenth in range(10)]
DEPTH_EDGES = [0, *(digit * 10.0**power for power in range(-2, 4) for digit in (1, 1.5, 2, 3, 5, 7))]
GRID = 12, 16
# Objects are counted in the columns of the first of these kinds that a source has.
_COUNTED = kinds.BOXES2D, kinds.INSTANCES, kinds.BOXES3D, kinds.KEYPOINTS


def binned(values: Array, edges: Sequence[float]) -> Array:
    """Count the values that are at least each edge, and below the next."""
    usable = values[np.isfinite(values) & (values >= edges[0])]
    return np.bincount(np.searchsorted(edges, usable, "right") - 1, minlength=len(edges))


def _camera(column: Column, schema: Schema) -> str | None:
    """Its camera's name: None if there is none, and UNKNOWN if nothing says which it is."""
    try:
        return camera.name if (camera := camera_of(column, schema.values())) else None
    except ArgumentError:
        return UNKNOWN


class ObjectCounts:
    """Counts over one column of objects."""

    def __init__(self, schema: Schema, column: Column) -> None:
        self._schema, self.column, self.camera = schema, column, _camera(column, schema)
        self.classes = Counter(dict.fromkeys(column.labels.values(), 0))
        self.by_split: Counter[tuple[str, str]] = Counter()
        self.per_capture: Counter[int] = Counter()
        self.sizes = np.zeros(len(SIZE_EDGES), np.int64)
        self.visibility = np.zeros(len(VISIBILITY_EDGES), np.int64)
        self.positions = np.zeros(GRID, np.int64)
        self.examples: dict[str, int] = {}
        """A row that shows each class."""

    def add(self, captures: Captures, rows: Sequence[int] | None) -> None:
        """Count the objects of some captures. `rows` are their rows in the source, if those are known."""
        records = captures.records
        objects = Objects.of(records[self.column.name])
        self.per_capture.update(np.bincount(objects.owners, minlength=len(records))[~objects.is_null].tolist())
        names = objects.names(self.column).fill_null("(no label)")
        table = pa.table({"name": names, "split": splits_of(records).take(objects.owners), "row": objects.owners})
        groups = table.group_by(["name", "split"], use_threads=False).aggregate([("row", "count"), ("row", "min")])
        for group in groups.to_pylist():
            self.classes[group["name"]] += group["row_count"]
            self.by_split[group["name"], group["split"]] += group["row_count"]
            if rows is not None:
                self.examples.setdefault(group["name"], rows[group["row_min"]])
        lists = [each for each in self._schema.of_kind(kinds.OCCLUSION) if _camera(each, self._schema) == self.camera]
        for column in lists[:1]:
            seen = Objects.of(records[column.name])
            self.visibility += binned(seen["percent_visible"][np.isin(seen.keys, objects.keys)], VISIBILITY_EDGES)
        if self.column.kind == kinds.INSTANCES:
            self.sizes += binned(np.sqrt(np.maximum(objects["visible_pixels"], 0)), SIZE_EDGES)
        elif self.column.kind == kinds.BOXES2D:
            self._add_boxes(captures, objects)

    def _add_boxes(self, captures: Captures, boxes: Objects) -> None:
        width, height = boxes["width"], boxes["height"]
        self.sizes += binned(np.sqrt(np.abs(width * height)), SIZE_EDGES)
        frame_height, frame_width = (each[boxes.owners] for each in self._frame_sizes(captures))
        with np.errstate(divide="ignore", invalid="ignore"):
            centres = (boxes["y"] + height / 2) / frame_height, (boxes["x"] + width / 2) / frame_width
        self.positions += np.histogram2d(*centres, GRID, [(0, 1), (0, 1)])[0].astype(np.int64)

    def _frame_sizes(self, captures: Captures) -> list[Array]:
        """Heights and widths: the camera's, or else those that all columns of pixels have. NaN where unknown."""
        if self.camera:
            cameras = captures.records[self.camera].combine_chunks()
            return [numbers(cameras, side) for side in (kinds.HEIGHT, kinds.WIDTH)]
        framed = [each for each in self._schema.values() if each.dims and each.kind != kinds.TENSOR]
        sides = [{each.shape[each.dims.index(side)] for each in framed} for side in (kinds.HEIGHT, kinds.WIDTH)]
        return [np.full(len(captures), (len(side) == 1 and side.pop()) or np.nan) for side in sides]


@dataclass
class DepthCounts:
    """The distances in one column of depth, over the sampled captures."""

    counts: Array = field(default_factory=lambda: np.zeros(len(DEPTH_EDGES), np.int64))
    near: float = np.inf
    far: float = 0
    captures: int = 0


class Statistics:
    """All counts over a source, or over what a pipeline makes of it."""

    def __init__(self, schema: Schema) -> None:
        self.schema, self.captures = schema, 0
        self.object_count = self.empty_captures = 0
        """Over all the columns of `objects`. An object that several of them list counts once."""
        self.splits: Counter[str] = Counter()
        columns: list[Column] = next(filter(None, map(schema.of_kind, _COUNTED)), [])
        self.objects = [ObjectCounts(schema, column) for column in columns]
        self.depth_columns = [column.name for column in up_to_date(schema.of_kind(kinds.DEPTH, kinds.RANGE))]
        self.depth: dict[str, DepthCounts] = {}

    @property
    def label_columns(self) -> list[str]:
        """The columns that `add_labels` needs."""
        others = self.schema.of_kind(kinds.CAMERA, kinds.OCCLUSION, kinds.TEXT)
        return [column.name for column in (*(each.column for each in self.objects), *others)]

    def add_labels(self, captures: Captures, rows: Sequence[int] | None) -> None:
        self.captures += len(captures)
        if has_splits(self.schema):
            self.splits.update(splits_of(captures.records).to_pylist())
        for each in self.objects:
            each.add(captures, rows)
        if lists := [Objects.of(captures.records[each.column.name]) for each in self.objects]:
            earlier = np.empty(0, np.int64)
            for objects in lists:
                self.object_count += int(np.count_nonzero(~np.isin(objects.keys, earlier)))
                earlier = np.concatenate([earlier, objects.keys])
            is_empty = ~np.all([each.is_null for each in lists], axis=0)
            is_empty[np.concatenate([each.owners for each in lists])] = False
            self.empty_captures += int(is_empty.sum())

    def add_depth(self, name: str, values: Array) -> None:
        values = values[(values > 0) & np.isfinite(values)]
        if len(values):
            depth = self.depth.setdefault(name, DepthCounts())
            depth.counts += binned(values, DEPTH_EDGES)
            depth.near, depth.far = min(depth.near, float(values.min())), max(depth.far, float(values.max()))
            depth.captures += 1
