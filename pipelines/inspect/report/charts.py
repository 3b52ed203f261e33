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
from gtpipe.perception.labels.column_choice import ColumnChooser
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.labels.records import numbers
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.links import up_to_date
from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.views.splits import has_splits, splits_of
from gtpipe.pipelines.inspect.channels import color_images
from gtpipe.pipelines.inspect.validation.frame import camera_name

_SIZE_EDGES = [0, *(2**power for power in range(1, 11))]
_SHARE_EDGES = [0, 1, 2, 3, 5, 7, 10, 15, 20, 30, 50, 70]
_VISIBILITY_EDGES = [tenth / 10 for tenth in range(10)]
_DEPTH_EDGES = [0, *(digit * 10.0**power for power in range(-2, 4) for digit in (1, 1.5, 2, 3, 5, 7))]
_GRID = 12, 16
# Objects are counted in the columns of the first of these kinds that a source has.
_COUNTED = kinds.BOXES2D, kinds.INSTANCES, kinds.BOXES3D, kinds.KEYPOINTS
IMAGE_SIZE = {kinds.HEIGHT: "\0height", kinds.WIDTH: "\0width"}
"""The hidden columns in which counted captures have the sides of their image."""
Json = dict[str, Any]
DepthCounts = tuple[Array, float, float]
"""A depth map's histogram, and its nearest and its farthest distance."""

_MOST_CLASSES = 500
_MOST_SERIES = 8
_MOST_BARS = 16
_LONGEST_TEXT = 120


def binned(values: Array, edges: Sequence[float]) -> Array:
    """Count the values that are at least each edge, and below the next."""
    usable = values[np.isfinite(values) & (values >= edges[0])]
    return np.bincount(np.searchsorted(edges, usable, "right") - 1, minlength=len(edges))


class ObjectCounts:
    """Counts over one column of objects."""

    def __init__(self, schema: Schema, column: Column) -> None:
        self.column, self._camera = column, camera_name(column, schema)
        self._shares = [each for each in schema.of_kind(kinds.OCCLUSION) if camera_name(each, schema) == self._camera]
        self.classes = Counter(dict.fromkeys(column.labels.values(), 0))
        self.by_split: Counter[tuple[str, str]] = Counter()
        self.per_capture: Counter[int] = Counter()
        self.sizes = np.zeros(len(_SIZE_EDGES), np.int64)
        self.relative_sizes = np.zeros(len(_SHARE_EDGES), np.int64)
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
            self.visibility += binned(seen["percent_visible"][np.isin(seen.keys, objects.keys)], _VISIBILITY_EDGES)
        if self.column.kind == kinds.INSTANCES:
            self.sizes += binned(np.sqrt(np.maximum(objects["visible_pixels"], 0)), _SIZE_EDGES)
        elif self.column.kind == kinds.BOXES2D:
            self._add_boxes(captures, objects)

    def _add_boxes(self, captures: Captures, boxes: Objects) -> None:
        width, height = boxes["width"], boxes["height"]
        self.sizes += binned(np.sqrt(np.abs(width * height)), _SIZE_EDGES)
        frame_height, frame_width = (each[boxes.owners] for each in self._frame_sizes(captures))
        with np.errstate(divide="ignore", invalid="ignore"):
            centres = (boxes["y"] + height / 2) / frame_height, (boxes["x"] + width / 2) / frame_width
            shares = np.sqrt(np.abs(width * height) / (frame_width * frame_height))
        self.relative_sizes += binned(100 * shares, _SHARE_EDGES)
        self.positions += np.histogram2d(*centres, _GRID, [(0, 1), (0, 1)])[0].astype(np.int64)

    def _frame_sizes(self, captures: Captures) -> list[Array]:
        """Heights and widths: the camera's, or else the image's. NaN where unknown."""
        sizes = [captures.records[name].to_numpy() for name in IMAGE_SIZE.values()]
        if not self._camera:
            return sizes
        cameras = captures.records[self._camera].combine_chunks()
        stated = (numbers(cameras, side) for side in IMAGE_SIZE)
        return [np.where(np.isnan(own), other, own) for own, other in zip(stated, sizes, strict=True)]


class Statistics:
    """All counts over a source, or over what a pipeline makes of it."""

    def __init__(self, schema: Schema, provenance: Provenance) -> None:
        self.schema, self.captures = schema, 0
        self.object_count = self.empty_captures = 0
        """Over all the columns of `objects`. An object that several of them list counts once."""
        self.splits: Counter[str] = Counter()
        columns: list[Column] = next(filter(None, map(schema.of_kind, _COUNTED)), [])
        self.objects = [ObjectCounts(schema, column) for column in columns]
        self.depth_columns = [column.name for column in up_to_date(schema.of_kind(kinds.DEPTH, kinds.RANGE))]
        self.depth: dict[str, list[DepthCounts]] = defaultdict(list)
        """For each column and sampled capture."""
        others = schema.of_kind(kinds.CAMERA, kinds.OCCLUSION, kinds.TEXT)
        self.label_columns = [column.name for column in (*columns, *others)]
        """The columns that `add_labels` needs."""
        framed = [each for each in (*color_images(schema), *schema.values()) if each.dims and each.kind != kinds.TENSOR]
        cameras = {each.name for each in schema.of_kind(kinds.CAMERA)}
        self.image = framed[0] if framed and len(cameras) < 2 else None
        """The column that gives the size of a frame without a camera, such as a photo."""
        lacking = ColumnChooser(schema, (), "", provenance=provenance).lacking.values()
        if self.image and None in self.image.shape and (not cameras or any(cameras & names for names in lacking)):
            self.label_columns.append(self.image.name)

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


def with_image_sizes(captures: Captures, image: Column | None) -> Captures:
    """Replace the tensors by the columns of IMAGE_SIZE. They are NaN where the size is unknown."""
    records = captures.records
    for side, name in IMAGE_SIZE.items():
        lengths: list[int | None] = [None] * len(captures)
        if image:
            tensors = captures.tensors.get(image.name, [None] * len(captures))
            lengths = [(each or image).shape[image.dims.index(side)] for each in tensors]
        records = records.append_column(name, [np.array(lengths, float)])
    return Captures(records, {})


def depth_counts(values: Array) -> DepthCounts | None:
    """Sum up a depth map. None if it shows no surface."""
    values = values[(values > 0) & np.isfinite(values)]
    return (binned(values, _DEPTH_EDGES), values.min(), values.max()) if len(values) else None


def short(text: str, most: int = _LONGEST_TEXT) -> str:
    """Shorten a text to `most` characters. Its end is kept, since names tend to differ there."""
    return text if len(text) <= most else f"{text[: most - 21]}…{text[-20:]}"


def charts(sides: Mapping[str, Statistics], is_against: bool) -> Json:
    """Chart the labels. A side that is alone has an empty name. With `is_against`, the last is another source."""
    series = [
        (_title(side, each.column.name, len(statistics.objects)), each)
        for side, statistics in sides.items()
        for each in statistics.objects[: _MOST_SERIES // max(len(sides), 2)]
    ]
    sizes, shares = [(name, each.sizes) for name, each in series], [(name, each.visibility) for name, each in series]
    tenths = [f"{edge * 100:g} to {edge * 100 + 10:g}" for edge in _VISIBILITY_EDGES]
    about_sizes = "Objects by the square root of their box's area, or else their mask's, in pixels."
    about_shares = "Objects by the share of them that is in view, in percent."
    in_frame = [(name, each.relative_sizes) for name, each in series]
    about_frame = "Boxes by the square root of their share of the frame's area, in percent."
    return {
        "classes": _classes(series, *list(sides.items())[-1], is_against),
        "histograms": [
            *([histogram("Size in the frame", about_frame, ranges(_SHARE_EDGES), in_frame)] if is_against else []),
            histogram("Object size", about_sizes, ranges(_SIZE_EDGES), sizes),
            histogram("Visibility", about_shares, tenths, shares, trims=False),
            _per_capture(series),
            *_depth(sides),
        ],
        "positions": [{"name": name, "rows": each.positions.tolist()} for name, each in series if each.positions.any()],
    }


def _title(side: str, column: str, columns: int) -> str:
    """Name a series. The column is left out where the side alone tells it."""
    return short(", ".join(filter(None, [side, column if columns > 1 or not side else ""])))


def _classes(series: Sequence[tuple[str, ObjectCounts]], side: str, last: Statistics, is_against: bool) -> Json:
    """The chart of class balance: the commonest and the rarest classes. Of one source, also by the `last` splits."""
    every = {name: sum(each.classes[name] for _, each in series) for _, own in series for name in own.classes}
    # In a comparison, a class that is common in either source comes early.
    leading = [(each.classes, each.classes.total() or 1) for _, each in (series if is_against else series[:1])]
    names = sorted(
        (name for name, count in every.items() if count),
        key=lambda name: (-max(counts[name] / total for counts, total in leading), -every[name], name),
    )
    half = _MOST_CLASSES // 2
    shown = names if len(names) <= _MOST_CLASSES else [*names[:half], *names[-half:]]
    splits = [
        {"name": _title(side, split, 2), "values": [each.by_split[name, split] for name in shown]}
        for each in ([] if is_against else last.objects[:1])
        for split, _ in last.splits.most_common(_MOST_SERIES)
    ]
    unused = [name for name, count in every.items() if not count]
    return {
        "labels": list(map(short, shown)),
        "series": [
            {"name": title, "values": [each.classes[name] for name in shown], "total": each.classes.total()}
            for title, each in series
        ],
        "splits": splits,
        "count": len(names),
        "unused": list(map(short, unused[:half])),
        "unusedCount": len(unused),
    }


def histogram(title: str, about: str, labels: Sequence[str], series: list[tuple[str, Any]], trims: bool = True) -> Json:
    """Make a chart of the series that are not all zero. With `trims`, empty bars at both ends are left out."""
    series = [(name, np.asarray(values)) for name, values in series if np.any(values)]
    used = np.flatnonzero(sum(values for _, values in series))
    kept = slice(used[0], used[-1] + 1) if trims and series else slice(None)
    listed = [{"name": name, "values": values[kept].tolist(), "total": values.sum().item()} for name, values in series]
    return {"title": title, "about": about, "labels": labels[kept], "series": listed}


def ranges(edges: Sequence[float]) -> list[str]:
    return [*(f"{low:g} to {high:g}" for low, high in itertools.pairwise(edges)), f"{edges[-1]:g} or more"]


def _per_capture(series: Sequence[tuple[str, ObjectCounts]]) -> Json:
    """The histogram of objects per capture, in which empty captures have a bar of their own."""
    most = max((count for _, each in series for count in each.per_capture), default=0)
    width = max(ceil_div(most, _MOST_BARS), 1)
    firsts = range(1, most + 1, width)
    labels = ["0", *(f"{first} to {first + width - 1}" if width > 1 else str(first) for first in firsts)]
    edges, counters = np.array([0, *firsts, np.inf]), [(name, each.per_capture) for name, each in series]
    bars = [(name, np.histogram(list(each), edges, weights=list(each.values()))[0]) for name, each in counters]
    return histogram("Objects per capture", "Captures by their number of objects.", labels, bars)


def _depth(sides: Mapping[str, Statistics]) -> Iterator[Json]:
    names = list(dict.fromkeys(name for statistics in sides.values() for name in statistics.depth))
    for name in names[:_MOST_SERIES] or ["depth"]:
        spans, series = [], []
        for side in (side for side in sides if name in sides[side].depth):
            counts, nears, fars = zip(*sides[side].depth[name], strict=True)
            span = f"{min(nears):.3g} to {max(fars):.3g} m in {len(counts):,} sampled captures"
            spans.append(f"{span} ({side})" if side else span)
            series.append((side or "pixels", sum(counts)))
        about = f"Pixels by their distance in metres: {'; '.join(spans)}."
        yield histogram("Depth" if name == "depth" else f"Depth: {short(name)}", about, ranges(_DEPTH_EDGES), series)
