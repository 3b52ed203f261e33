"""`report`: gathering the content, and putting it in the page."""

import base64
import contextlib
import functools
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from importlib import resources
from pathlib import Path
from typing import Any

from gtpipe._arguments import coerce
from gtpipe._version import __version__
from gtpipe.errors import DataError, StorageError
from gtpipe.perception.dataset import Dataset, Row, SourceLike, find_sources
from gtpipe.perception.display.view import View
from gtpipe.perception.io.locations import PathLike, real
from gtpipe.perception.io.relative_paths import RelativePaths
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, Progress, Source
from gtpipe.perception.views.subset import Subset
from gtpipe.pipelines.backends.cpu import serial_runner
from gtpipe.pipelines.inspect.own_file import OwnFile
from gtpipe.pipelines.inspect.report import gallery
from gtpipe.pipelines.inspect.report.charts import Json, Statistics, charts, short
from gtpipe.pipelines.inspect.validation import Finding, Validation
from gtpipe.pipelines.inspect.validation.validator import validate_on
from gtpipe.pipelines.plan.pipeline import Pipeline, PipelineLike, load_pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.runtime.processes import CannotSendError, ProcessPool
from gtpipe.pipelines.runtime.resources import captures_at_once, worker_count
from gtpipe.pipelines.runtime.runner import Runner, bytes_per_capture
from gtpipe.pipelines.runtime.threads import ThreadPool
from gtpipe.pipelines.trace.gaps import NoFrameSize

_GALLERY_BYTES = 3_500_000
_MOST_FRAMES = 48
_DEPTH_SAMPLE = 32
_ROWS_AT_ONCE = 16
_MOST_EXAMPLES = 20
_LONGEST_MESSAGE = 400
_PASSED_OVER = "The pipeline passes over this capture, since it has no image to give its size."


def report(
    src: SourceLike,
    out: PathLike,
    pipeline: PipelineLike | None = None,
    *,
    seed: int = 0,
    overwrite: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Path | str:
    """Write one HTML file with charts of a source, the findings of `validate`, and a gallery. It works offline.

    Args:
        src: A path or URL, a `Dataset`, or a list of these, which are merged.
        out: The file to write. Its name ends in `.html`.
        pipeline: Steps to run on the CPU. Each chart and capture is then shown before and after them.
        seed: For random steps.
        overwrite: Whether to replace a file that is no report. A file of a run or a dataset is never replaced.
        workers: The number of processes, or of threads for a small source. By default, one for each core.
        progress: Called with what is being done, how many items are done, and how many there are.

    Returns:
        The path or URL of the file.

    Raises:
        UsageError: An argument is wrong, the pipeline does not fit the source, or `out` may not be replaced.
        DataError: A path holds nothing that gtpipe can read. A damaged capture is only a finding.
        StorageError: `out` cannot be written.
    """
    sources = find_sources(src)
    file = OwnFile(out, "report", overwrite, sources.roots)
    steps = {"": Pipeline()} if pipeline is None else {"before": Pipeline(), "after": load_pipeline(pipeline)}
    seed, workers = coerce("seed", seed, int), worker_count(workers)
    processes = ProcessPool(workers)
    with processes.lent():
        subset = sources.open(skip_damaged=True, progress=progress)
        source, sides = subset.source, {name: _Side(subset, each, seed) for name, each in steps.items()}
        validation = validate_on(find_sources(Dataset(subset)), processes, workers, progress)
        with ThreadPool(1, captures_at_once(workers, bytes_per_capture(source.schema))) as pool:
            for side in sides.values():
                side.count(processes, pool, progress)
            processes.stop()
            findings = [*validation.findings, *(sides["after"].failures if "after" in sides else ())]
            frames = _frames(source, sides, findings, pool)
    content = {
        "title": short(", ".join(real(each).name for each in source.roots)),
        "pipeline": None if pipeline is None else short(", ".join(each.name for each in steps["after"].steps), 1000),
        "version": __version__,
        "totals": [_totals(name, side.statistics) for name, side in sides.items()],
        **charts({name: side.statistics for name, side in sides.items()}),
        "findings": _findings(validation, findings),
        "frames": frames,
    }
    return file.write(_page(content))


class _Side:
    """One side of the report's comparison: the source after a pipeline, which may be empty."""

    def __init__(self, subset: Subset, pipeline: Pipeline, seed: int) -> None:
        self._count, self._relative = len(subset), RelativePaths(subset.source.roots)
        source, selected = subset.source, subset.with_split_column().columns
        plan = Plan(pipeline, source.schema, selected=selected, provenance=source.provenance)
        self.statistics = Statistics(plan.schema)
        parts = self.statistics.label_columns, self.statistics.depth_columns
        labels, depth = (
            Plan(pipeline, source.schema, columns, selected, provenance=source.provenance) for columns in parts
        )
        self._whole, self._depth = (serial_runner(source, each, seed) for each in (plan, depth))
        self._labels = _LabelReader(source, labels, seed, self._relative)
        self.failures: list[Finding] = []
        """The captures that a step fails on or passes over."""

    def count(self, processes: ProcessPool, pool: ThreadPool, progress: Progress | None) -> None:
        """Fill `statistics` from the labels of all captures, and from the depth of a few."""
        rows = range(self._count)
        parts = [rows[start : start + _ROWS_AT_ONCE] for start in rows[::_ROWS_AT_ONCE]]
        for part, (captures, failures) in zip(parts, self._labels_of(parts, processes, pool), strict=True):
            self.failures += failures
            if captures:
                self.statistics.add_labels(captures, part if len(captures) == len(part) else None)
            if progress:
                progress("Counting", part.stop, len(rows))
        self.failures.sort(key=lambda each: each.message)
        for depths in pool.ahead(self._depths, gallery.spread(len(rows), _DEPTH_SAMPLE)):
            for name, values in depths.items():
                self.statistics.add_depth(name, values)

    def view(self, row: int) -> Json:
        """A capture's layers for the gallery, or why there are none."""
        try:
            if self._whole.without_size([row]):
                return {"problem": _PASSED_OVER}
            if (captures := self._whole.run_part(row, 0)) is None:
                return {"problem": "The pipeline drops this capture."}
            schema = self.statistics.schema
            return gallery.layers(View(schema, _ForgivingRow(schema, captures, 0)))
        except (DataError, StorageError) as error:
            return {"problem": short(self._relative(str(error)), _LONGEST_MESSAGE)}

    def _depths(self, row: int) -> dict[str, Any]:
        try:
            captures = self._depth.run_part(row, 0) if self.statistics.depth_columns else None
            return {name: tensor.read() for name, [tensor] in captures.tensors.items() if tensor} if captures else {}
        except (DataError, StorageError):
            return {}

    def _labels_of(
        self, parts: Sequence[range], processes: ProcessPool, pool: ThreadPool
    ) -> Iterator[tuple[Captures | None, list[Finding]]]:
        """Read each part's labels: on the worker processes if validating has started them, and else on threads."""
        done = 0
        with contextlib.suppress(CannotSendError):
            for result in processes.map(self._labels, parts) if processes.workers else ():
                yield result
                done += 1
        yield from pool.ahead(self._labels, parts[done:])


@dataclass
class _LabelReader:
    """Gives some rows' labels after a pipeline, and a finding for each row that fails. It can be sent to a process."""

    source: Source
    plan: Plan
    seed: int
    relative: RelativePaths

    @functools.cached_property
    def _runner(self) -> Runner:
        return serial_runner(self.source, self.plan, self.seed)

    def __call__(self, rows: range) -> tuple[Captures | None, list[Finding]]:
        failures = []

        def fail(capture: str, error: DataError) -> None:
            if isinstance(error, NoFrameSize):  # `process` leaves such a capture out, and lists it
                failures.append(Finding("pipeline", f"{capture}: {_PASSED_OVER}", "note"))
            else:
                failures.append(Finding("pipeline", self.relative(f"{capture}: {error}")))

        captures = self._runner.run(rows, fail)
        return Captures(captures.records, {}) if captures else None, failures


class _ForgivingRow(Row):
    """Gives None for a damaged file. That is among the findings, and the rest of the capture is worth seeing."""

    def __getitem__(self, name: str) -> Any:
        try:
            return super().__getitem__(name)
        except (DataError, StorageError):
            return None


def _totals(name: str, statistics: Statistics) -> Json:
    counts = {
        "objects": statistics.object_count,
        "classes": len({name for each in statistics.objects for name, count in each.classes.items() if count}),
        "empty captures": statistics.empty_captures,
    }
    return {
        "name": name,
        "captures": statistics.captures,
        **(counts if statistics.objects else dict.fromkeys(counts)),
        "splits": [[short(split), count] for split, count in statistics.splits.most_common(_MOST_EXAMPLES)],
    }


def _frames(source: Source, sides: Mapping[str, _Side], findings: Sequence[Finding], pool: ThreadPool) -> list[Json]:
    """The gallery's captures: as many of the chosen rows as fit in its size."""
    if not any(column.dims or column.kind == kinds.CAMERA for column in source.schema.values()):
        return []
    rows = gallery.chosen_rows(len(source), _MOST_FRAMES, findings, next(iter(sides.values())).statistics)
    of_row: dict[int | None, list[Finding]] = defaultdict(list)
    for finding in findings:
        of_row[finding.row].append(finding)

    def frame(row: int) -> Json:
        try:
            title = short(str(source.read([row], []).key(0)))
        except (DataError, StorageError):
            title = "unreadable"
        return {
            "row": row,
            "title": title,
            "checks": sorted({finding.check for finding in of_row[row]}),
            "findings": [_message(finding) for finding in of_row[row][:_MOST_EXAMPLES]],
            "views": [{"name": name, **side.view(row)} for name, side in sides.items()],
        }

    frames: list[Json] = []
    room = _GALLERY_BYTES
    for each in pool.ahead(frame, rows):
        room -= len(_script_text(each))
        if room < 0 and frames:
            break
        frames.append(each)
    return sorted(frames, key=lambda each: each["row"])


def _message(finding: Finding) -> str:
    instance = None if finding.instance_id is None else f"object {finding.instance_id}"
    place = ", ".join(filter(None, [finding.column, instance]))
    return short(f"{place}: {finding.message}" if place else finding.message, _LONGEST_MESSAGE)


def _findings(validation: Validation, findings: Iterable[Finding]) -> Json:
    groups: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[finding.severity, finding.check].append(finding)

    def examples(group: list[Finding]) -> list[Any]:
        return [[each.capture and short(str(each.capture)), _message(each)] for each in group[:_MOST_EXAMPLES]]

    return {
        "errors": validation.errors + len(groups.get(("error", "pipeline"), ())),
        "notes": validation.notes + len(groups.get(("note", "pipeline"), ())),
        "captures": validation.captures,
        "coverage": [[each.check, each.captures, each.needs] for each in validation.coverage],
        "groups": [
            {"severity": severity, "check": check, "count": len(group), "examples": examples(group)}
            for (severity, check), group in sorted(groups.items())
        ],
    }


def _script_text(content: Json) -> str:
    """Encode the content as JSON that cannot end the script element that it stands in."""
    return json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _page(content: Json) -> bytes:
    """Fill in the page. It lets no script run but its own, and makes no request."""
    frame, style, script = (
        (resources.files(__package__) / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return frame.format(style=style, script=script, digest=digest, content=_script_text(content)).encode()
