"""`report`: gathering the content, and putting it in the page."""

import base64
import functools
import hashlib
import json
from collections import defaultdict
from collections.abc import Iterable, Mapping, Sequence
from importlib import resources
from pathlib import Path
from typing import Any

from gtpipe._arguments import coerce
from gtpipe._version import __version__
from gtpipe.errors import DataError, StorageError
from gtpipe.perception.dataset import Row, SourceLike, find_sources
from gtpipe.perception.display.view import View
from gtpipe.perception.io.locations import PathLike, real
from gtpipe.perception.io.relative_paths import RelativePaths
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, Progress, Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.views.subset import Subset
from gtpipe.pipelines.backends.cpu import serial_runner
from gtpipe.pipelines.inspect.own_file import OwnFile
from gtpipe.pipelines.inspect.report import gallery
from gtpipe.pipelines.inspect.report.charts import Json, Statistics, charts, short
from gtpipe.pipelines.inspect.validation import Finding, Validation
from gtpipe.pipelines.inspect.validation.validator import Validator
from gtpipe.pipelines.plan.pipeline import Pipeline, PipelineLike, load_pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.runtime.runner import Runner
from gtpipe.pipelines.runtime.threads import ThreadPool, worker_count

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
        workers: The number of threads. By default, one for each core.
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
    seed, threads = coerce("seed", seed, int), worker_count(workers)
    subset = sources.open(skip_damaged=True, progress=progress)
    source, sides = subset.source, {name: _Side(subset, each, seed) for name, each in steps.items()}
    with ThreadPool(threads, threads) as pool:
        validator = Validator(source.roots, pool, progress)
        validator.check(source)
        validation = validator.result()
        for side in sides.values():
            side.count(pool, progress)
        findings = [*validation.findings, *(sides["after"].failures if "after" in sides else ())]
        frames = _frames(source, sides, findings, pool)
    names = [real(each).name for each in source.roots]
    content = {
        "title": short(", ".join(names)),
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
        self._source, self._seed, self._relative = subset.source, seed, RelativePaths(subset.source.roots)
        selected = subset.with_split_column().columns
        self._plan_for = functools.partial(Plan, pipeline, self._source.schema, selected=selected)
        self._plan = self._plan_for()
        self._whole, self.statistics = serial_runner(self._source, self._plan, seed), Statistics(self._plan.schema)
        self.failures: list[Finding] = []
        """The captures that a step fails on or passes over."""

    def count(self, pool: ThreadPool, progress: Progress | None) -> None:
        """Fill `statistics` from the labels of all captures, and from the depth of a few."""
        statistics, rows = self.statistics, range(len(self._source))
        labels = self._runner_for(statistics.label_columns)
        parts = [rows[start : start + _ROWS_AT_ONCE] for start in rows[::_ROWS_AT_ONCE]]
        for part, captures in zip(parts, pool.ahead(lambda part: self._run(labels, part), parts), strict=True):
            if captures:
                statistics.add_labels(captures, part if len(captures) == len(part) else None)
            if progress:
                progress("Counting", part.stop, len(rows))
        self.failures.sort(key=lambda each: (each.capture or (), each.message))
        if statistics.depth_columns:
            runner = self._runner_for(statistics.depth_columns)
            for depths in pool.ahead(lambda row: _depths(runner, row), gallery.spread(len(rows), _DEPTH_SAMPLE)):
                for name, values in depths.items():
                    statistics.add_depth(name, values)

    def view(self, row: int) -> Json:
        """A capture's layers for the gallery, or why there are none."""
        try:
            if self._without_size([row]):
                return {"problem": _PASSED_OVER}
            if (captures := self._whole.run_part(row, 0)) is None:
                return {"problem": "The pipeline drops this capture."}
            schema = self.statistics.schema
            return gallery.layers(View(schema, _ForgivingRow(schema, captures, 0)))
        except (DataError, StorageError) as error:
            return {"problem": short(self._relative(str(error)), _LONGEST_MESSAGE)}

    def _run(self, runner: Runner, rows: Sequence[int]) -> Captures | None:
        lacking = self._without_size(rows)
        for row in lacking:
            self.failures.append(Finding("pipeline", _PASSED_OVER, "note", capture=self._source.read([row], []).key(0)))
        rows = [row for row in rows if row not in lacking]
        return runner.run(rows, self._fail) if rows else None

    def _without_size(self, rows: Sequence[int]) -> list[int]:
        """The rows that `process` would leave out and list. Damage is reported when they are run."""
        try:
            return self._whole.without_size(rows) if self._plan.needs_size else []
        except (DataError, StorageError):
            return []

    def _runner_for(self, columns: Iterable[str]) -> Runner:
        return serial_runner(self._source, self._plan_for(columns), self._seed)

    def _fail(self, capture: str, error: DataError) -> None:
        self.failures.append(Finding("pipeline", self._relative(f"{capture}: {error}")))


class _ForgivingRow(Row):
    """Gives None for a damaged file. That is among the findings, and the rest of the capture is worth seeing."""

    def __getitem__(self, name: str) -> Any:
        try:
            return super().__getitem__(name)
        except (DataError, StorageError):
            return None


def _depths(runner: Runner, row: int) -> dict[str, Array]:
    try:
        captures = runner.run_part(row, 0)
        return {name: tensor.read() for name, [tensor] in captures.tensors.items() if tensor} if captures else {}
    except (DataError, StorageError):
        return {}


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
