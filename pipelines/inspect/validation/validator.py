"""Running every check over every capture, and summing up."""

import dataclasses
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from gtpipe.errors import DataError, StorageError
from gtpipe.perception.dataset import SourceLike, find_sources
from gtpipe.perception.io.locations import PathLike
from gtpipe.perception.io.relative_paths import RelativePaths
from gtpipe.perception.model.captures import Progress, Source
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.common.sources import Sources
from gtpipe.perception.store import StoreSource
from gtpipe.perception.views.subset import Subset
from gtpipe.perception.views.where import matching
from gtpipe.pipelines.inspect.validation.applied_steps import AppliedSteps
from gtpipe.pipelines.inspect.validation.checks import NEEDS
from gtpipe.pipelines.inspect.validation.checks.masks import palettes
from gtpipe.pipelines.inspect.validation.duplicates import ImageIndex
from gtpipe.pipelines.inspect.validation.findings import MOST_KEPT, Coverage, Finding, Validation, damage
from gtpipe.pipelines.inspect.validation.frame import group_by_camera
from gtpipe.pipelines.inspect.validation.neighbours import Comparison, Neighbours
from gtpipe.pipelines.inspect.validation.rows import Checked, RowChecker
from gtpipe.pipelines.inspect.validation.runs import RunSummary
from gtpipe.pipelines.runtime.processes import ProcessPool
from gtpipe.pipelines.runtime.resources import worker_count
from gtpipe.pipelines.runtime.threads import ThreadPool

_ROWS_BETWEEN_REPORTS = 64


def validate(
    src: SourceLike,
    *,
    where: str | None = None,
    workers: int | None = None,
    progress: Progress | None = None,
    images: PathLike | None = None,
) -> Validation:
    """Read every file of a source, and check its labels against each other and against its images.

    A damaged file is a finding, and raises nothing. A check that could not be made has not passed: the result's
    `coverage` says on how many captures each was made.

    Args:
        src: A path or URL, a `Dataset`, or a list of these. Each is checked on its own, and images are compared
            across all. Of a `Dataset`, the chosen rows are checked, with all the columns of its source.
        where: An SQL condition, as for `Dataset.where`. Only the captures for which it is true are checked.
        workers: The number of processes, or of threads for a small source. By default, one for each core.
        progress: Called with what is being done, how many items are done, and how many there are.
        images: The folder that the images were moved to, for a Unity run or for COCO or VOC labels.

    Returns:
        The findings and the coverage. Its `ok` is true if there is no error.

    Raises:
        UsageError: A path does not exist, or an argument is wrong.
        DataError: A path holds nothing that gtpipe can read.
        StorageError: A bucket cannot be reached.
    """
    sources, workers = find_sources(src, images), worker_count(workers)
    processes = ProcessPool(workers)
    with processes.lent():
        return validate_on(sources, processes, workers, progress, where)


def validate_on(
    sources: Sources, processes: ProcessPool, workers: int, progress: Progress | None, where: str | None = None
) -> Validation:
    """`validate`, with a pool that the caller stops."""
    validator = _Validator(sources.roots, processes, workers, progress)

    def opened() -> Iterator[Subset]:
        for each in sources:
            try:
                yield each.open(skip_damaged=True, progress=progress, assign_splits=False)
            except (DataError, StorageError) as error:
                validator.add([damage(error)])

    # A condition is tested on all the sources together, since it may name a column that only some have.
    for subset in opened() if where is None else matching(list(opened()), where):
        validator.check(subset.source)
    return validator.result()


class _Validator:
    """Checks one source after another, and gathers the findings. Paths in them become relative to `roots`."""

    def __init__(
        self, roots: Sequence[Location], processes: ProcessPool, workers: int, progress: Progress | None
    ) -> None:
        self._relative, self._progress = RelativePaths(roots), progress
        self._processes, self._workers = processes, workers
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
        self.add(_source_findings(source, self._workers))
        for name, captures in itertools.groupby(self._captures(source, applied), lambda each: each[0].key.run):
            run, neighbours = RunSummary(name, source.schema, applied), Neighbours()
            for capture, comparison in captures:
                for facts in capture.facts:
                    run.add(capture.key.sensor, facts)
                for hashes in capture.images:
                    self._images.add(len(self._sources), capture.row, capture.key, hashes)
                self.add([*capture.findings, *neighbours.add(capture.key, capture.row, comparison)])
                self._checked.update(capture.checks)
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

    def _captures(self, source: Source, applied: AppliedSteps) -> Iterator[tuple[Checked, Comparison]]:
        """Run the checks of single captures. A row whose keys cannot be read gives only a finding."""
        groups, notes = group_by_camera(source.schema, applied)
        self.add([*palettes(source.schema), *notes])
        results = RowChecker(source, applied, groups).results(self._processes, self._workers)
        last_message = None
        for done, each in enumerate(results, start=1):
            if self._progress and (done % _ROWS_BETWEEN_REPORTS == 0 or done == len(source)):
                self._progress("Checking", done, len(source))
            if not isinstance(each, Finding):
                yield each
            elif each.message != last_message:  # one damaged file of a dataset spoils many rows
                self.add([each])
                last_message = each.message


def _source_findings(source: Source, workers: int) -> Iterator[Finding]:
    """The findings that are about no single capture."""
    if isinstance(source, StoreSource):
        with ThreadPool(workers, 1) as pool:
            errors = source.damaged_files(pool.map)
        yield from (Finding("checksum", str(error)) for error in errors)
    for what, reason in source.skipped:
        yield Finding("unreadable_file", f"{what}: {reason}.")
    for what, reason in source.skipped_before:
        yield Finding("skipped", f"Left out when the dataset was written: {what}: {reason}.", "note")
    for warning in source.warnings:
        yield Finding("source", warning, "note")
