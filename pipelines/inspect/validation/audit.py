"""Running every check over every capture, and summing up."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence

import numpy as np

from gtpipe.errors import DataError, StorageError
from gtpipe.perception.io.buckets.bucket import BucketError
from gtpipe.perception.io.locations import Location
from gtpipe.perception.io.relative_paths import RelativePaths
from gtpipe.perception.model.captures import Key, Progress, Source
from gtpipe.perception.readers.registry import Found, Paths, find_sources, open_found
from gtpipe.perception.store import StoreSource
from gtpipe.pipelines.inspect.validation import files, masks
from gtpipe.pipelines.inspect.validation.applied_steps import AppliedSteps
from gtpipe.pipelines.inspect.validation.duplicates import Duplicate, Ledger
from gtpipe.pipelines.inspect.validation.findings import MOST_KEPT, NEEDS, Coverage, Finding, Validation
from gtpipe.pipelines.inspect.validation.frame import Cameras
from gtpipe.pipelines.inspect.validation.neighbours import Neighbours
from gtpipe.pipelines.inspect.validation.row import CheckedRow, check_row
from gtpipe.pipelines.inspect.validation.runs import Run
from gtpipe.pipelines.runtime.workers import Workers, worker_count

_ROWS_BETWEEN_REPORTS = 64


def validate(src: Paths, *, workers: int | None = None, progress: Progress | None = None) -> Validation:
    """Check a dataset's checksums, and hold any source's labels against each other and against its images.

    Damage is a finding. The result's `coverage` says on how many captures each check could be made.
    """
    found, threads = find_sources(src), worker_count(workers)
    with Workers(threads, threads) as pool:
        audit = _Audit([each.root or each.path for each in found], pool, progress)
        for each in found:
            audit.open_and_check(each)
        return audit.result()


def validate_source(source: Source, pool: Workers, progress: Progress | None) -> Validation:
    audit = _Audit(source.roots, pool, progress)
    audit.check(source)
    return audit.result()


class _Audit:
    def __init__(self, roots: Sequence[Location], pool: Workers, progress: Progress | None) -> None:
        self._relative, self._pool, self._progress = RelativePaths(roots), pool, progress
        self._sources: list[Source] = []
        self._ledger = Ledger()
        self._counts: Counter[tuple[str, str]] = Counter()
        self._checked: Counter[str] = Counter()
        self._kept: list[tuple[int, Finding]] = []
        """Each with the number of its source."""

    def open_and_check(self, found: Found) -> None:
        try:
            source = open_found([found], skip_damaged=True, progress=self._progress, tensors=(), kinds=None)
        except BucketError:
            raise
        except (DataError, StorageError) as error:
            self._add([files.unreadable(error)], len(self._sources))
        else:
            self.check(source)

    def check(self, source: Source) -> None:
        number, applied = len(self._sources), AppliedSteps(source.provenance)
        self._sources.append(source)
        cameras = Cameras(source.schema, applied)
        self._add([*_whole(source, self._pool), *cameras.notes], number)
        rows = self._rows(source, applied, cameras, number)
        for name, own in itertools.groupby(rows, lambda each: each.key and each.key.run):
            run, neighbours = Run(str(name), source.schema, applied), Neighbours()
            for each in own:
                assert each.key
                run.add(each.key.sensor, each.blank, each.classes_shown, each.classes_listed)
                run.add_absences(each.absences)
                with np.errstate(all="ignore"):
                    self._add(neighbours.add(each.key, each.row, each.pairs), number)
                for digest in each.digests:
                    self._ledger.add(digest, number, each.row, each.key.run, each.key.sensor, each.split)
            for findings, count in run.missing_objects():
                self._add(findings, number)
                self._counts["missing_object", "error"] += count - len(findings)
            self._add([*run.blank_labelers(), *neighbours.throughout(run.name)], number)

    def result(self) -> Validation:
        for each in self._ledger.duplicates():
            if self._counts[sort := (each.check, "error")] < MOST_KEPT:
                self._add([self._described(each)], each.capture[0])
            else:
                self._counts[sort] += 1
        self._kept.sort(key=lambda each: (each[0], -1 if each[1].row is None else each[1].row))
        findings = [dataclasses.replace(each, message=self._relative(each.message)) for _, each in self._kept]
        errors = sum(count for (_, severity), count in self._counts.items() if severity == "error")
        coverage = [Coverage(check, self._checked[check], needs) for check, needs in NEEDS.items()]
        return Validation(sum(map(len, self._sources)), errors, self._counts.total() - errors, findings, coverage)

    def _add(self, findings: Iterable[Finding], source: int) -> None:
        for finding in findings:
            self._counts[sort := (finding.check, finding.severity)] += 1
            if self._counts[sort] <= MOST_KEPT:
                self._kept.append((source, finding))

    def _rows(self, source: Source, applied: AppliedSteps, cameras: Cameras, number: int) -> Iterator[CheckedRow]:
        """Records each row's own findings, and gives the rows whose keys are known."""
        previous = None
        for each in self._pool.ahead(functools.partial(check_row, source, applied, cameras), range(len(source))):
            for finding in each.findings:
                # One damaged file of a dataset spoils many rows, and may leave even their keys unknown.
                if finding.capture or finding.message != previous:
                    self._add([finding], number)
                previous = finding.message
            self._checked.update(each.checked)
            done = each.row + 1
            if self._progress and (done % _ROWS_BETWEEN_REPORTS == 0 or done == len(source)):
                self._progress("Checking", done, len(source))
            if each.key:
                yield each

    def _described(self, duplicate: Duplicate) -> Finding:
        first = f"{self._key(*duplicate.first)} (row {duplicate.first[1]})"
        if duplicate.check == "image_in_two_splits":
            own, other = duplicate.difference
            message = f"This image is in '{own}', and also in '{other}' as {first}."
        else:
            message = f"It is the very image of {first}, but the labels differ: {', '.join(duplicate.difference)}."
        key, row = self._key(*duplicate.capture), duplicate.capture[1]
        return Finding(duplicate.check, message, "error", duplicate.column, None, key, row)

    def _key(self, source: int, row: int) -> Key:
        return self._sources[source].read([row], []).key(0)


def _whole(source: Source, pool: Workers) -> Iterator[Finding]:
    if isinstance(source, StoreSource):
        yield from (Finding("checksum", str(error)) for error in source.damaged_files(pool.map))
    for what, reason in source.skipped:
        yield Finding("unreadable_file", f"{what}: {reason}.")
    for what, reason in source.skipped_before:
        yield Finding("skipped", f"Left out when the dataset was written: {what}: {reason}.", "note")
    for warning in source.warnings:
        yield Finding("source", warning, "note")
    yield from masks.palettes(source.schema)
