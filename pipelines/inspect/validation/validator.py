"""Running every check over every capture, and summing up."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from gtpipe.errors import DataError, StorageError
from gtpipe.perception.dataset import SourceLike, find_sources
from gtpipe.perception.io.relative_paths import RelativePaths
from gtpipe.perception.model.captures import Progress, Source
from gtpipe.perception.model.location import Location
from gtpipe.perception.store import StoreSource
from gtpipe.pipelines.inspect.validation.applied_steps import AppliedSteps
from gtpipe.pipelines.inspect.validation.checks import CAPTURE_CHECKS, FRAME_CHECKS, NEEDS, Check
from gtpipe.pipelines.inspect.validation.checks.masks import palettes
from gtpipe.pipelines.inspect.validation.duplicates import ImageIndex
from gtpipe.pipelines.inspect.validation.findings import MOST_KEPT, Coverage, Finding, Validation, damage
from gtpipe.pipelines.inspect.validation.frame import Capture, Frame, group_by_camera
from gtpipe.pipelines.inspect.validation.neighbours import Neighbours
from gtpipe.pipelines.inspect.validation.runs import RunSummary
from gtpipe.pipelines.runtime.resources import worker_count
from gtpipe.pipelines.runtime.threads import ThreadPool

_ROWS_BETWEEN_REPORTS = 64


def validate(src: SourceLike, *, workers: int | None = None, progress: Progress | None = None) -> Validation:
    """Read every file of a source, and check its labels against each other and against its images.

    A damaged file is a finding, and raises nothing. A check that could not be made has not passed: the result's
    `coverage` says on how many captures each was made.

    Args:
        src: A path or URL, a `Dataset`, or a list of these. Each is checked on its own, and images are compared
            across all. Of a `Dataset`, the chosen rows are checked, with all the columns of its source.
        workers: The number of threads. By default, one for each core.
        progress: Called with what is being done, how many items are done, and how many there are.

    Returns:
        The findings and the coverage. Its `ok` is true if there is no error.

    Raises:
        UsageError: A path does not exist, or an argument is wrong.
        DataError: A path holds nothing that gtpipe can read.
        StorageError: A bucket cannot be reached.
    """
    sources, threads = find_sources(src), worker_count(workers)
    with ThreadPool(threads, threads) as pool:
        validator = _Validator(sources.roots, pool, progress)
        for each in sources:
            try:
                source = each.open(skip_damaged=True, progress=progress, assign_splits=False).source
            except (DataError, StorageError) as error:
                validator.add([damage(error)])
            else:
                validator.check(source)
        return validator.result()


def _run_checks(checks: Iterable[Check], subject: Capture | Frame, capture: Capture) -> None:
    """Run checks on a capture or one of its frames, and note the results in the capture."""
    for check in checks:
        for problem in check.run(subject):
            if problem is None:
                capture.checked.add(check.name)
                continue
            capture.findings.append(problem.as_finding(check.name, capture.key, capture.row))
            # A note on a file, such as on a blank crop, also makes the file useless for comparing.
            if not problem.is_note or subject is capture:
                capture.wrong.add((problem.column.name, problem.instance_id))


class _Validator:
    """Checks one source after another, and gathers the findings. Paths in them become relative to `roots`."""

    def __init__(self, roots: Sequence[Location], pool: ThreadPool, progress: Progress | None) -> None:
        self._relative, self._pool, self._progress = RelativePaths(roots), pool, progress
        self._sources: list[Source] = []
        self._images = ImageIndex()
        self._counts: Counter[tuple[str, str]] = Counter()
        self._checked: Counter[str] = Counter()
        self._kept: list[tuple[int, Finding]] = []
        """Each with the number of its source."""

    def add(self, findings: Iterable[Finding], source: int | None = None) -> None:
        """Count findings and keep the first of each check. By default they are of the source under way."""
        for finding in findings:
            self._counts[finding.check, finding.severity] += 1
            if self._counts[finding.check, finding.severity] <= MOST_KEPT:
                self._kept.append((len(self._sources) if source is None else source, finding))

    @np.errstate(all="ignore")
    def check(self, source: Source) -> None:
        """Check each capture of a source, and then compare it with the others of its run."""
        applied = AppliedSteps(source.provenance)
        self.add(_source_findings(source, self._pool))
        for name, captures in itertools.groupby(self._captures(source, applied), lambda each: each[0].key.run):
            run, neighbours = RunSummary(name, source.schema, applied), Neighbours()
            for capture, frames in captures:
                for frame in frames:
                    run.add(frame)
                    self._images.add(frame, len(self._sources))
                self.add([*capture.findings, *neighbours.add(capture.key, capture.row, capture.alignments)])
                self._checked.update(capture.checked)
            for findings, count in run.missing_objects():
                self.add(findings)
                self._counts["missing_object", "error"] += count - len(findings)
            self.add([*run.blank_labelers(), *neighbours.throughout(name)])
        self._sources.append(source)

    def result(self) -> Validation:
        """Compare the images of all sources, and sum up."""
        for source, finding in self._images.duplicates(lambda at, row: self._sources[at].read([row], []).key(0)):
            self.add([finding], source)
        self._kept.sort(key=lambda each: (each[0], -1 if each[1].row is None else each[1].row))
        findings = [dataclasses.replace(each, message=self._relative(each.message)) for _, each in self._kept]
        errors = sum(count for (_, severity), count in self._counts.items() if severity == "error")
        coverage = [Coverage(check, self._checked[check], needs) for check, needs in NEEDS.items()]
        return Validation(sum(map(len, self._sources)), errors, self._counts.total() - errors, findings, coverage)

    def _captures(self, source: Source, applied: AppliedSteps) -> Iterator[tuple[Capture, list[Frame]]]:
        """Run the checks of single captures on the pool. A row whose keys cannot be read gives only a finding."""
        groups, notes = group_by_camera(source.schema, applied)
        self.add([*palettes(source.schema), *notes])

        @np.errstate(all="ignore")  # labels may hold any number, and NaN fails no test by accident
        def checked(row: int) -> tuple[Capture, list[Frame]] | Finding:
            try:
                capture = Capture(source, row, applied)
            except (DataError, StorageError) as error:
                return damage(error, row)
            _run_checks(CAPTURE_CHECKS, capture, capture)
            frames = [Frame(capture, camera, columns) for camera, columns in groups.items()]
            for frame in frames:
                _run_checks(FRAME_CHECKS, frame, capture)
            return capture, frames

        last_message = None
        for done, each in enumerate(self._pool.ahead(checked, range(len(source))), start=1):
            if self._progress and (done % _ROWS_BETWEEN_REPORTS == 0 or done == len(source)):
                self._progress("Checking", done, len(source))
            if not isinstance(each, Finding):
                yield each
            elif each.message != last_message:  # one damaged file of a dataset spoils many rows
                self.add([each])
                last_message = each.message


def _source_findings(source: Source, pool: ThreadPool) -> Iterator[Finding]:
    """The findings that are about no single capture."""
    if isinstance(source, StoreSource):
        yield from (Finding("checksum", str(error)) for error in source.damaged_files(pool.map))
    for what, reason in source.skipped:
        yield Finding("unreadable_file", f"{what}: {reason}.")
    for what, reason in source.skipped_before:
        yield Finding("skipped", f"Left out when the dataset was written: {what}: {reason}.", "note")
    for warning in source.warnings:
        yield Finding("source", warning, "note")
