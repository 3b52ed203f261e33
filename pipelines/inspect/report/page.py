"""Gathering a report's content, and putting it in its page."""

import base64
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
from gtpipe.perception.dataset import Row
from gtpipe.perception.display.view import View
from gtpipe.perception.io.locations import real
from gtpipe.perception.io.relative_paths import RelativePaths
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, Progress, Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.readers.registry import PathLike, Paths, find_sources, open_found
from gtpipe.perception.views.splitting import SplitOptions, with_splits
from gtpipe.pipelines.inspect.own_file import OwnFile
from gtpipe.pipelines.inspect.report import gallery
from gtpipe.pipelines.inspect.report.charts import Json, charts, short
from gtpipe.pipelines.inspect.report.statistics import Statistics
from gtpipe.pipelines.inspect.validation import Finding, Validation
from gtpipe.pipelines.inspect.validation.audit import validate_source
from gtpipe.pipelines.plan.pipeline import Pipeline, PipelineLike, load_pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.runtime.job import Job, serial_job
from gtpipe.pipelines.runtime.workers import Workers, worker_count

_SIGNATURE = b'<meta name="generator" content="gtpipe">'
_GALLERY_BYTES = 3_500_000
_MOST_FRAMES = 48
_DEPTH_SAMPLE = 32
_ROWS_AT_ONCE = 16
_MOST_EXAMPLES = 20
_LONGEST_MESSAGE = 400
_PASSED_OVER = "The pipeline passes over this capture, since it has no image to give its size."


def report(
    src: Paths,
    out: PathLike,
    pipeline: PipelineLike | None = None,
    *,
    seed: int = 0,
    overwrite: bool = False,
    workers: int | None = None,
    progress: Progress | None = None,
) -> Path | str:
    """Write one HTML file with charts of `src`, the findings of `validate`, and a gallery. Returns its path or URL.

    Args:
        pipeline: show each chart and capture before and after these steps, which run on the CPU.
        seed: for random steps.
        overwrite: replace a file that is no report.
    """
    file = OwnFile(out, "report", [".html", ".htm"], _SIGNATURE, overwrite)
    steps = {"": Pipeline()} if pipeline is None else {"before": Pipeline(), "after": load_pipeline(pipeline)}
    seed, threads, found = coerce("seed", seed, int), worker_count(workers), find_sources(src)
    source = open_found(found, skip_damaged=True, progress=progress, tensors=(), kinds=None)
    file.check_not_in(source.roots)
    source = with_splits(source, SplitOptions())
    sides = {name: _Side(source, each, seed) for name, each in steps.items()}
    with Workers(threads, threads) as pool:
        validation = validate_source(source, pool, progress)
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
    """The source after a pipeline, which may be empty."""

    def __init__(self, source: Source, pipeline: Pipeline, seed: int) -> None:
        self._source, self._pipeline, self._seed = source, pipeline, seed
        plan = Plan(pipeline, source.schema)
        self._whole, self.statistics = serial_job(source, plan, seed), Statistics(plan.schema)
        self._needs_size, self._relative = plan.needs_size, RelativePaths(source.roots)
        self.failures: list[Finding] = []

    def count(self, pool: Workers, progress: Progress | None) -> None:
        statistics, rows = self.statistics, range(len(self._source))
        labels = self._job_for(statistics.label_columns)
        parts = [rows[start : start + _ROWS_AT_ONCE] for start in rows[::_ROWS_AT_ONCE]]
        for part, captures in zip(parts, pool.ahead(lambda part: self._run(labels, part), parts), strict=True):
            if captures:
                statistics.add_labels(captures, part if len(captures) == len(part) else None)
            if progress:
                progress("Counting", part.stop, len(rows))
        self.failures.sort(key=lambda each: (each.capture or (), each.message))
        if statistics.depth_columns:
            job = self._job_for(statistics.depth_columns)
            for depths in pool.ahead(lambda row: _depths(job, row), gallery.spread(len(rows), _DEPTH_SAMPLE)):
                for name, values in depths.items():
                    statistics.add_depth(name, values)

    def view(self, row: int) -> Json:
        """Its layers, or why there are none."""
        try:
            if self._without_size([row]):
                return {"problem": _PASSED_OVER}
            if (captures := self._whole.run_part(row, 0)) is None:
                return {"problem": "The pipeline drops this capture."}
            schema = self.statistics.schema
            return gallery.layers(View(schema, _Forgiving(schema, captures, 0)))
        except (DataError, StorageError) as error:
            return {"problem": short(self._relative(str(error)), _LONGEST_MESSAGE)}

    def _run(self, job: Job, rows: Sequence[int]) -> Captures | None:
        lacking = self._without_size(rows)
        for row in lacking:
            self.failures.append(Finding("pipeline", _PASSED_OVER, "note", capture=self._source.read([row], []).key(0)))
        rows = [row for row in rows if row not in lacking]
        return job.run(rows, self._fail) if rows else None

    def _without_size(self, rows: Sequence[int]) -> list[int]:
        """The rows that `process` would leave out and list. Damage is reported when they are run."""
        try:
            return self._whole.without_size(rows) if self._needs_size else []
        except (DataError, StorageError):
            return []

    def _job_for(self, columns: Iterable[str]) -> Job:
        plan = Plan(self._pipeline, self._source.schema, columns)
        return serial_job(self._source, plan, self._seed)

    def _fail(self, capture: str, error: DataError) -> None:
        self.failures.append(Finding("pipeline", self._relative(f"{capture}: {error}")))


class _Forgiving(Row):
    """A damaged file is among the findings, and the rest of its capture is still worth seeing."""

    def __getitem__(self, name: str) -> Any:
        try:
            return super().__getitem__(name)
        except (DataError, StorageError):
            return None


def _depths(job: Job, row: int) -> dict[str, Array]:
    try:
        captures = job.run_part(row, 0)
        return {name: cell.read() for name, [cell] in captures.tensors.items() if cell} if captures else {}
    except (DataError, StorageError):
        return {}


def _totals(name: str, statistics: Statistics) -> Json:
    counts = {
        "objects": statistics.object_count,
        "classes": len({name for each in statistics.objects for name in +each.classes}),
        "empty captures": statistics.empty_captures,
    }
    return {
        "name": name,
        "captures": statistics.captures,
        **(counts if statistics.objects else dict.fromkeys(counts)),
        "splits": [[short(split), count] for split, count in statistics.splits.most_common(_MOST_EXAMPLES)],
    }


def _frames(source: Source, sides: Mapping[str, _Side], findings: Sequence[Finding], pool: Workers) -> list[Json]:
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
        if (room := room - len(_script_text(each))) < 0 and frames:
            break
        frames.append(each)
    return sorted(frames, key=lambda each: each["row"])


def _message(finding: Finding) -> str:
    place = [finding.column, None if finding.instance_id is None else f"object {finding.instance_id}"]
    return short(": ".join(filter(None, [", ".join(filter(None, place)), finding.message])), _LONGEST_MESSAGE)


def _findings(validation: Validation, findings: Iterable[Finding]) -> Json:
    groups: dict[tuple[str, str], list[Finding]] = defaultdict(list)
    for finding in findings:
        groups[finding.severity, finding.check].append(finding)
    return {
        "errors": validation.errors + len(groups.get(("error", "pipeline"), ())),
        "notes": validation.notes + len(groups.get(("note", "pipeline"), ())),
        "captures": validation.captures,
        "coverage": [[each.check, each.captures, each.needs] for each in validation.coverage],
        "groups": [
            {
                "severity": severity,
                "check": check,
                "count": len(group),
                "examples": [
                    [each.capture and short(str(each.capture)), _message(each)] for each in group[:_MOST_EXAMPLES]
                ],
            }
            for (severity, check), group in sorted(groups.items())
        ],
    }


def _script_text(content: Json) -> str:
    """JSON that cannot end the element that it stands in."""
    return json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")


def _page(content: Json) -> bytes:
    """The page lets no script run but its own, and makes no request."""
    frame, style, script = (
        (resources.files(__package__) / f"page.{kind}").read_text("utf-8") for kind in ("html", "css", "js")
    )
    digest = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return frame.format(style=style, script=script, digest=digest, content=_script_text(content)).encode()
