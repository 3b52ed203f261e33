"""Running every check over every capture, and summing up."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field

import numpy as np

from gtpipe.errors import DataError, GtpipeError, StorageError
from gtpipe.perception.dataset import SourceLike, find_sources
from gtpipe.perception.io.buckets.bucket import BucketError
from gtpipe.perception.io.relative_paths import RelativePaths
from gtpipe.perception.io.source_files import DamagedFileError, Fault
from gtpipe.perception.model.captures import Key, Progress, Source
from gtpipe.perception.model.location import Location
from gtpipe.perception.store import StoreSource
from gtpipe.perception.views.splits import SPLIT, TRAIN, has_splits
from gtpipe.pipelines.inspect.validation.applied_steps import AppliedSteps
from gtpipe.pipelines.inspect.validation.checks import CAPTURE_CHECKS, FRAME_CHECKS, NEEDS, Check
from gtpipe.pipelines.inspect.validation.checks.masks import palettes
from gtpipe.pipelines.inspect.validation.duplicates import Digest, ImageIndex, digests
from gtpipe.pipelines.inspect.validation.edges import Alignment
from gtpipe.pipelines.inspect.validation.findings import MOST_KEPT, Coverage, Finding, Validation
from gtpipe.pipelines.inspect.validation.frame import Cameras, Capture, Frame
from gtpipe.pipelines.inspect.validation.neighbours import Neighbours
from gtpipe.pipelines.inspect.validation.runs import FrameSummary, RunSummary
from gtpipe.pipelines.runtime.threads import ThreadPool, worker_count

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
        validator = Validator(sources.roots, pool, progress)
        for each in sources:
            try:
                source = each.open(skip_damaged=True, progress=progress, assign_splits=False).source
            except (DataError, StorageError) as error:
                validator.add([_unreadable(error)])
            else:
                validator.check(source)
        return validator.result()


@dataclass
class _CheckedRow:
    """A capture's findings, and what the checks across captures need of it."""

    row: int
    key: Key
    split: str | None = None
    findings: list[Finding] = field(default_factory=list)
    checked: set[str] = field(default_factory=set)
    frames: list[FrameSummary] = field(default_factory=list)
    digests: list[Digest] = field(default_factory=list)
    alignments: list[Alignment] = field(default_factory=list)

    def run(self, checks: Iterable[Check], subject: Capture | Frame, wrong: set[tuple[str, int | None]]) -> None:
        """Run the checks, and add what they find wrong to `wrong`."""
        for check in checks:
            for problem in check.run(subject):
                if problem is None:
                    self.checked.add(check.name)
                    continue
                self.findings.append(problem.as_finding(check.name, self.key, self.row))
                # A note on a file, such as on a blank crop, also makes the file useless for comparing.
                if not problem.is_note or isinstance(subject, Capture):
                    wrong.add((problem.column.name, problem.instance_id))


def _check_row(source: Source, applied: AppliedSteps, cameras: Cameras, row: int) -> _CheckedRow | Finding:
    """Run every check that one capture allows. A capture whose keys cannot be read gives only a finding."""
    try:
        result = _CheckedRow(row, source.read([row], []).key(0))
    except (DataError, StorageError) as error:
        return _unreadable(error, row=row)
    try:
        capture = Capture(source, row, applied)
    except (DataError, StorageError) as error:
        result.findings.append(_unreadable(error, None, result.key, row))
        return result
    result.split = (capture.values[SPLIT] or TRAIN) if has_splits(source.schema) else None
    result.findings += [_unreadable(error, name, result.key, row) for name, error in capture.unreadable.items()]
    # Labels may hold any number, and NaN fails no test by accident.
    with np.errstate(all="ignore"):
        result.run(CAPTURE_CHECKS, capture, capture.wrong)
        for frame in cameras.frames(capture):
            result.run(FRAME_CHECKS, frame, capture.wrong)
            result.frames.append(FrameSummary(frame))
            result.checked |= result.frames[-1].checked
            result.alignments += frame.alignments
            result.digests += digests(frame)
    if result.digests:
        result.checked.add("image_in_two_splits")
    if any(any(each.labels) for each in result.digests):
        result.checked.add("shared_image")
    return result


def _unreadable(
    error: GtpipeError, column: str | None = None, capture: Key | None = None, row: int | None = None
) -> Finding:
    """Make a finding of damage. A bucket that fails says nothing about the data, so its error is raised again."""
    if isinstance(error, BucketError):
        raise error
    check, message = "unreadable_file", str(error)
    if isinstance(error, DamagedFileError):
        check = "wrong_size" if error.fault is Fault.WRONG_SIZE else check
        message = f"{error.path}: {error.cause}."
    return Finding(check, message, "error", column, None, capture, row)


class Validator:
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

    def check(self, source: Source) -> None:
        applied = AppliedSteps(source.provenance)
        cameras = Cameras(source.schema, applied)
        self.add([*_source_findings(source, self._pool), *cameras.notes])
        for name, rows in itertools.groupby(self._rows(source, applied, cameras), lambda each: each.key.run):
            run, neighbours = RunSummary(name, source.schema, applied), Neighbours()
            for each in rows:
                for frame in each.frames:
                    run.add(each.key, each.row, frame)
                with np.errstate(all="ignore"):
                    self.add(neighbours.add(each.key, each.row, each.alignments))
                for digest in each.digests:
                    self._images.add(digest, len(self._sources), each.row, name, each.key.sensor, each.split)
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

    def _rows(self, source: Source, applied: AppliedSteps, cameras: Cameras) -> Iterator[_CheckedRow]:
        """Check the rows on the pool, record their findings, and yield those whose keys are known."""
        results = self._pool.ahead(functools.partial(_check_row, source, applied, cameras), range(len(source)))
        last_message = None
        for done, each in enumerate(results, start=1):
            if self._progress and (done % _ROWS_BETWEEN_REPORTS == 0 or done == len(source)):
                self._progress("Checking", done, len(source))
            if isinstance(each, _CheckedRow):
                self.add(each.findings)
                self._checked.update(each.checked)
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
    yield from palettes(source.schema)
