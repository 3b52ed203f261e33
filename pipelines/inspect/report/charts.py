"""A report's charts, from counts whose memory does not grow with the dataset.

A chart has a label for each bar, and series with a value for each label.
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe._integers import ceil_div
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.labels.records import numbers
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.links import up_to_date
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.views.splits import has_splits, splits_of
from gtpipe.pipelines.inspect.validation.frame import camera_name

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


class ObjectCounts:
    """Counts over one column of objects."""

    def __init__(self, schema: Schema, column: Column) -> None:
        self._schema, self.column, self._camera = schema, column, camera_name(column, schema)
        self._shares = [each for each in schema.of_kind(kinds.OCCLUSION) if camera_name(each, schema) == self._camera]
        self.classes = Counter(dict.fromkeys(column.labels.values(), 0))
        self.by_split: Counter[tuple[str, str]] = Counter()
        self.per_capture: Counter[int] = Counter()
        self.sizes = np.zeros(len(_SIZE_EDGES), np.int64)
        self.visibility = np.zeros(len(_VISIBILITY_EDGES), np.int64)
        self.positions = np.zeros(_GRID, np.int64)
        self.examples: dict[str, int] = {}
        """A row that shows each class."""

    def add(self, captures: Captures, objects: Objects, rows: Sequence[int] | None) -> None:
        """Count the column's objects in some captures. `rows` are their rows in the source, if those are known."""
        records = captures.records
        self.per_capture.update(objects.lengths[~objects.is_null].tolist())
        names = objects.names(self.column).fill_null("(no label)")
        table = pa.table({"name": names, "split": splits_of(records).take(objects.owners), "row": objects.owners})
        groups = table.group_by(["name", "split"], use_threads=False).aggregate([("row", "count"), ("row", "min")])
        for group in groups.to_pylist():
            self.classes[group["name"]] += group["row_count"]
            self.by_split[group["name"], group["split"]] += group["row_count"]
            if rows is not None:
                self.examples.setdefault(group["name"], rows[group["row_min"]])
        for column in self._shares[:1]:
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
        if self._camera:
            cameras = captures.records[self._camera].combine_chunks()
            return [numbers(cameras, side) for side in (kinds.HEIGHT, kinds.WIDTH)]
        framed = [each for each in self._schema.values() if each.dims and each.kind != kinds.TENSOR]
        sides = [{each.shape[each.dims.index(side)] for each in framed} for side in (kinds.HEIGHT, kinds.WIDTH)]
        return [np.full(len(captures), (len(side) == 1 and side.pop()) or np.nan) for side in sides]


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
        self.depth: dict[str, list[tuple[Array, float, float]]] = defaultdict(list)
        """For each column and sampled capture: the histogram, and the nearest and the farthest distance."""
        others = schema.of_kind(kinds.CAMERA, kinds.OCCLUSION, kinds.TEXT)
        self.label_columns = [column.name for column in (*columns, *others)]
        """The columns that `add_labels` needs."""

    def add_labels(self, captures: Captures, rows: Sequence[int] | None) -> None:
        self.captures += len(captures)
        if has_splits(self.schema):
            self.splits.update(splits_of(captures.records).to_pylist())
        earlier = np.empty(0, np.int64)
        is_known, has_objects = np.zeros((2, len(captures)), bool)
        for each in self.objects:
            objects = Objects.of(captures.records[each.column.name])
            each.add(captures, objects, rows)
            self.object_count += int(np.count_nonzero(~np.isin(objects.keys, earlier)))
            earlier = np.concatenate([earlier, objects.keys])
            is_known, has_objects = is_known | ~objects.is_null, has_objects | (objects.lengths > 0)
        self.empty_captures += int(np.count_nonzero(is_known & ~has_objects))

    def add_depth(self, name: str, values: Array) -> None:
        values = values[(values > 0) & np.isfinite(values)]
        if len(values):
            self.depth[name].append((_binned(values, _DEPTH_EDGES), values.min(), values.max()))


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
    sizes, shares = [(name, each.sizes) for name, each in series], [(name, each.visibility) for name, each in series]
    tenths = [f"{edge * 100:g} to {edge * 100 + 10:g}" for edge in _VISIBILITY_EDGES]
    about_sizes = "Objects by the square root of their box's area, or else their mask's, in pixels."
    about_shares = "Objects by the share of them that is in view, in percent."
    return {
        "classes": _classes(series, *list(sides.items())[-1]),
        "histograms": [
            _histogram("Object size", about_sizes, _ranges(_SIZE_EDGES), sizes),
            _histogram("Visibility", about_shares, tenths, shares, trims=False),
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
    splits = [
        {"name": _title(side, split, 2), "values": [each.by_split[name, split] for name in shown]}
        for each in last.objects[:1]
        for split, _ in last.splits.most_common(_MOST_SERIES)
    ]
    unused = [name for name, count in every.items() if not count]
    return {
        "labels": list(map(short, shown)),
        "series": [{"name": title, "values": [each.classes[name] for name in shown]} for title, each in series],
        "splits": splits,
        "count": len(names),
        "unused": list(map(short, unused[:half])),
        "unusedCount": len(unused),
    }


def _histogram(title: str, about: str, labels: list[str], series: list[tuple[str, Any]], trims: bool = True) -> Json:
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
    edges, counters = np.array([0, *firsts, np.inf]), [(name, each.per_capture) for name, each in series]
    bars = [(name, np.histogram(list(each), edges, weights=list(each.values()))[0]) for name, each in counters]
    return _histogram("Objects per capture", "Captures by their number of objects.", labels, bars)


def _depth(sides: Mapping[str, Statistics]) -> Iterator[Json]:
    names = list(dict.fromkeys(name for statistics in sides.values() for name in statistics.depth))
    for name in names[:_MOST_SERIES] or ["depth"]:
        spans, series = [], []
        for side in (side for side in sides if name in sides[side].depth):
            counts, nears, fars = zip(*sides[side].depth[name], strict=True)
            spans.append(f"{min(nears):.3g} to {max(fars):.3g} m in {len(counts):,} sampled captures {side}".rstrip())
            series.append((side or "pixels", sum(counts)))
        about = f"Pixels by their distance in metres: {'; '.join(spans)}."
        yield _histogram("Depth" if name == "depth" else f"Depth: {short(name)}", about, _ranges(_DEPTH_EDGES), series)
