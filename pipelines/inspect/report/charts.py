"""A report's charts, from counts whose memory does not grow with the dataset.

A chart has a label for each bar, and series with a value for each label.
"""

import itertools
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe._integers import ceil_div
from gtpipe.errors import ArgumentError
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.labels.records import numbers
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.links import UNKNOWN, camera_of, up_to_date
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.views.splits import has_splits, splits_of

_SIZE_EDGES = [0, *(2**power for power in range(1, 11))]
_VISIBILITY_EDGES = [tenth / 10 for tenth in range(10)]
_DEPTH_EDGES = [0, *(digit * 10.0**power for power in range(-2, 4) for digit in (1, 1.5, 2, 3, 5, 7))]
_GRID = 12, 16
# Objects are counted in the columns of the first of these kinds that a source has.
_COUNTED = kinds.BOXES2D, kinds.INSTANCES, kinds.BOXES3D, kinds.KEYPOINTS
Json = dict[str, Any]

_MOST_CLASSES = 500
_MOST_SERIES = 8
_MOST_BARS = 16
_LONGEST_TEXT = 120


def _binned(values: Array, edges: Sequence[float]) -> Array:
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
        self.sizes = np.zeros(len(_SIZE_EDGES), np.int64)
        self.visibility = np.zeros(len(_VISIBILITY_EDGES), np.int64)
        self.positions = np.zeros(_GRID, np.int64)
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
            self.visibility += _binned(seen["percent_visible"][np.isin(seen.keys, objects.keys)], _VISIBILITY_EDGES)
        if self.column.kind == kinds.INSTANCES:
            self.sizes += _binned(np.sqrt(np.maximum(objects["visible_pixels"], 0)), _SIZE_EDGES)
        elif self.column.kind == kinds.BOXES2D:
            self._add_boxes(captures, objects)

    def _add_boxes(self, captures: Captures, boxes: Objects) -> None:
        width, height = boxes["width"], boxes["height"]
        self.sizes += _binned(np.sqrt(np.abs(width * height)), _SIZE_EDGES)
        frame_height, frame_width = (each[boxes.owners] for each in self._frame_sizes(captures))
        with np.errstate(divide="ignore", invalid="ignore"):
            centres = (boxes["y"] + height / 2) / frame_height, (boxes["x"] + width / 2) / frame_width
        self.positions += np.histogram2d(*centres, _GRID, [(0, 1), (0, 1)])[0].astype(np.int64)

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

    counts: Array = field(default_factory=lambda: np.zeros(len(_DEPTH_EDGES), np.int64))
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
            depth.counts += _binned(values, _DEPTH_EDGES)
            depth.near, depth.far = min(depth.near, float(values.min())), max(depth.far, float(values.max()))
            depth.captures += 1


def short(text: str, most: int = _LONGEST_TEXT) -> str:
    """Shorten a text to `most` characters. Its end is kept, since names tend to differ there."""
    return text if len(text) <= most else f"{text[: most - 21]}…{text[-20:]}"


def charts(sides: Mapping[str, Statistics]) -> Json:
    """Make all charts. `sides` has "before" and "after" or, without a pipeline, one side with an empty name."""
    series = [
        (_title(side, each.column.name, len(statistics.objects)), each)
        for side, statistics in sides.items()
        for each in statistics.objects[: _MOST_SERIES // 2]
    ]
    return {
        "classes": _classes(series, *list(sides.items())[-1]),
        "histograms": [
            _histogram(
                "Object size",
                "Objects by the square root of their box's area, or else their mask's, in pixels.",
                _ranges(_SIZE_EDGES),
                [(name, each.sizes) for name, each in series],
            ),
            _histogram(
                "Visibility",
                "Objects by the share of them that is in view, in percent.",
                [f"{edge * 100:g} to {edge * 100 + 10:g}" for edge in _VISIBILITY_EDGES],
                [(name, each.visibility) for name, each in series],
                trims=False,
            ),
            _per_capture(series),
            *_depth(sides),
        ],
        "positions": [{"name": name, "rows": each.positions.tolist()} for name, each in series if each.positions.any()],
    }


def _title(side: str, column: str, columns: int) -> str:
    """Name a series. The column is left out where the side alone tells it."""
    return short(", ".join(filter(None, [side, column if columns > 1 or not side else ""])))


def _classes(series: Sequence[tuple[str, ObjectCounts]], side: str, last: Statistics) -> Json:
    """The chart of class balance: the commonest and the rarest classes, also by split for the `last` side."""
    every = {name: sum(each.classes[name] for _, each in series) for _, own in series for name in own.classes}
    names = sorted(
        (name for name, count in every.items() if count),
        key=lambda name: (-series[0][1].classes[name], -every[name], name),
    )
    half = _MOST_CLASSES // 2
    shown = names if len(names) <= _MOST_CLASSES else [*names[:half], *names[-half:]]
    columns = [{"name": title, "values": [each.classes[name] for name in shown]} for title, each in series]
    splits = [
        {"name": _title(side, split, 2), "values": [each.by_split[name, split] for name in shown]}
        for each in last.objects[:1]
        for split, _ in last.splits.most_common(_MOST_SERIES)
    ]
    unused = [name for name, count in every.items() if not count]
    return {
        "labels": list(map(short, shown)),
        "series": columns,
        "splits": splits,
        "count": len(names),
        "unused": list(map(short, unused[:half])),
        "unusedCount": len(unused),
    }


def _histogram(
    title: str, about: str, labels: Sequence[str], series: Sequence[tuple[str, Any]], trims: bool = True
) -> Json:
    """Make a chart of the series that are not all zero. With `trims`, empty bars at both ends are left out."""
    series = [(name, np.asarray(values)) for name, values in series if np.any(values)]
    used = np.flatnonzero(sum(values for _, values in series))
    kept = slice(used[0], used[-1] + 1) if trims and series else slice(None)
    listed = [{"name": name, "values": values[kept].tolist()} for name, values in series]
    return {"title": title, "about": about, "labels": labels[kept], "series": listed}


def _ranges(edges: Sequence[float]) -> list[str]:
    return [*(f"{low:g} to {high:g}" for low, high in itertools.pairwise(edges)), f"{edges[-1]:g} or more"]


def _per_capture(series: Sequence[tuple[str, ObjectCounts]]) -> Json:
    """The histogram of objects per capture, in which empty captures have a bar of their own."""
    most = max((count for _, each in series for count in each.per_capture), default=0)
    width = max(ceil_div(most, _MOST_BARS), 1)
    firsts = range(1, most + 1, width)
    labels = ["0", *(f"{first} to {first + width - 1}" if width > 1 else str(first) for first in firsts)]

    def bars(each: ObjectCounts) -> Any:
        places = np.array([ceil_div(count, width) for count in each.per_capture], int)
        return np.bincount(places, list(each.per_capture.values()), len(labels)).astype(int)

    about = "Captures by their number of objects."
    return _histogram("Objects per capture", about, labels, [(name, bars(each)) for name, each in series])


def _depth(sides: Mapping[str, Statistics]) -> Iterator[Json]:
    names = list(dict.fromkeys(name for statistics in sides.values() for name in statistics.depth))
    for name in names[:_MOST_SERIES] or ["depth"]:
        found = {side: statistics.depth[name] for side, statistics in sides.items() if name in statistics.depth}
        spans = (
            f"{each.near:.3g} to {each.far:.3g} m in {each.captures:,} sampled captures {side}".rstrip()
            for side, each in found.items()
        )
        series = [(side or "pixels", each.counts) for side, each in found.items()]
        about = f"Pixels by their distance in metres: {'; '.join(spans)}."
        yield _histogram("Depth" if name == "depth" else f"Depth: {short(name)}", about, _ranges(_DEPTH_EDGES), series)
