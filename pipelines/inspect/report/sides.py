"""A side of a report's comparison: a source after a pipeline, which may be empty."""

import functools
from dataclasses import dataclass
from typing import Any

from gtpipe.errors import DataError, StorageError
from gtpipe.perception.dataset import Row
from gtpipe.perception.display.view import View
from gtpipe.perception.io.relative_paths import RelativePaths
from gtpipe.perception.model.captures import Captures, Progress, Source
from gtpipe.perception.model.distributed_map import OrderedMap
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.views.subset import Subset
from gtpipe.pipelines.backends.cpu import serial_runner
from gtpipe.pipelines.inspect.channels import color_images
from gtpipe.pipelines.inspect.report import gallery
from gtpipe.pipelines.inspect.report.charts import DepthCounts, Json, Statistics, depth_counts, short, with_image_sizes
from gtpipe.pipelines.inspect.report.colors import ColorCounts, color_counts
from gtpipe.pipelines.inspect.validation import Finding
from gtpipe.pipelines.plan.pipeline import Pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.runtime.runner import Runner
from gtpipe.pipelines.trace.gaps import NoFrameSize

LONGEST_MESSAGE = 400
_DEPTH_SAMPLE = 32
_COLOR_SAMPLE = 128
_ROWS_AT_ONCE = 16
_PASSED_OVER = "The pipeline passes over this capture, since it has no image to give its size."


class Side:
    """Counts what a pipeline makes of a source."""

    def __init__(self, subset: Subset, pipeline: Pipeline, seed: int) -> None:
        source, selected = subset.source, subset.with_split_column().columns

        def reader(columns: list[str] | None) -> Reader:
            return Reader(source, Plan(pipeline, source.schema, columns, selected, provenance=source.provenance), seed)

        self.whole = reader(None)
        self.statistics = Statistics(self.whole.plan.schema, source.provenance)
        self._labels, self._depth = reader(self.statistics.label_columns), reader(self.statistics.depth_columns)
        self.failures: list[Finding] = []
        """The captures that a step fails on or passes over."""

    def count(self, ordered_map: OrderedMap, progress: Progress | None) -> None:
        """Fill `statistics` from the labels of all captures, and from the depth of a few."""
        rows = range(len(self.whole.source))
        parts = [rows[start : start + _ROWS_AT_ONCE] for start in rows[::_ROWS_AT_ONCE]]
        labels = functools.partial(self._labels.labels, self.statistics.image)
        for part, (captures, failures) in zip(parts, ordered_map(labels, parts), strict=True):
            self.failures += failures
            if captures:
                self.statistics.add_labels(captures, part if len(captures) == len(part) else None)
            if progress:
                progress("Counting", part.stop, len(rows))
        self.failures.sort(key=lambda each: each.message)
        sample = gallery.spread(len(rows), _DEPTH_SAMPLE) if self.statistics.depth_columns else []
        for depths in ordered_map(self._depth.depths, sample):
            for name, counts in depths.items():
                self.statistics.depth[name].append(counts)

    def colors(self, ordered_map: OrderedMap) -> list[ColorCounts]:
        """The colours of a sample of the images."""
        sample = gallery.spread(len(self.whole.source), _COLOR_SAMPLE) if color_images(self.whole.plan.schema) else []
        return [counts for counts in ordered_map(self.whole.colors, sample) if counts]


@dataclass
class Reader:
    """Runs a plan on a few rows, and gives what a report needs of them. It can be sent to another process."""

    source: Source
    plan: Plan
    seed: int

    @functools.cached_property
    def _runner(self) -> Runner:
        return serial_runner(self.source, self.plan, self.seed)

    @functools.cached_property
    def _relative(self) -> RelativePaths:
        return RelativePaths(self.source.roots)

    def labels(self, image: Column | None, rows: range) -> tuple[Captures | None, list[Finding]]:
        """The rows' labels with the sizes of `image`, and a finding for each row that fails."""
        failures = []

        def fail(capture: str, error: DataError) -> None:
            if isinstance(error, NoFrameSize):  # `process` leaves such a capture out, and lists it
                failures.append(Finding("pipeline", f"{capture}: {_PASSED_OVER}", "note"))
            else:
                failures.append(Finding("pipeline", self._relative(f"{capture}: {error}")))

        captures = self._runner.run(rows, fail)
        return with_image_sizes(captures, image) if captures else None, failures

    def depths(self, row: int) -> dict[str, DepthCounts]:
        """The counts of each of a row's tensors that shows a surface."""
        try:
            tensors = captures.tensors if (captures := self._runner.run_part(row, 0)) else {}
            return {name: counts for name, [each] in tensors.items() if each and (counts := depth_counts(each.read()))}
        except (DataError, StorageError):
            return {}

    def colors(self, row: int) -> ColorCounts | None:
        """The counts of the image that the gallery would show. None if the capture has none that can be read."""
        try:
            if (captures := self._runner.run_part(row, 0)) is None:
                return None
            images = Schema(color_images(self.plan.schema))
            return color_counts(View(images, Row(images, captures, 0)).image)
        except (DataError, StorageError):
            return None

    def view(self, row: int) -> Json:
        """A capture's layers for the gallery, or why there are none."""
        try:
            if self._runner.without_size([row]):
                return {"problem": _PASSED_OVER}
            if (captures := self._runner.run_part(row, 0)) is None:
                return {"problem": "The pipeline drops this capture."}
            return gallery.layers(View(self.plan.schema, _ForgivingRow(self.plan.schema, captures, 0)))
        except (DataError, StorageError) as error:
            return {"problem": short(self._relative(str(error)), LONGEST_MESSAGE)}


class _ForgivingRow(Row):
    """Gives None for a damaged file. That is among the findings, and the rest of the capture is worth seeing."""

    def __getitem__(self, name: str) -> Any:
        try:
            return super().__getitem__(name)
        except (DataError, StorageError):
            return None
