"""Running every check over every capture."""

import dataclasses
import functools
import itertools
from collections import Counter
from collections.abc import Iterable, Iterator

from gtpipe.errors import DataError, StorageError
from gtpipe.perception.buckets.bucket import BucketError
from gtpipe.perception.captures import Progress, Source
from gtpipe.perception.provenance import was_processed
from gtpipe.perception.sources import Found, Paths, find_sources
from gtpipe.perception.store import StoreSource
from gtpipe.pipelines.validation import files, masks, space
from gtpipe.pipelines.validation.capture import Capture
from gtpipe.pipelines.validation.findings import Finding, Validation
from gtpipe.pipelines.workers import Workers, worker_count

_CHECKS = (
    files.missing_files,
    files.sizes,
    files.blank_pictures,
    masks.instances,
    masks.classes,
    space.depth,
    space.keypoints,
)
_MOST_KEPT = 100_000
_ROWS_AT_ONCE = 256


def validate(src: Paths, *, workers: int | None = None, progress: Progress | None = None) -> Validation:
    """Check a dataset's checksums, and audit any source's labels against its pixels. Damage is a finding."""
    found = find_sources(src)
    with Workers(worker_count(workers), 1) as pool:
        return _summed(_audit(each, pool, progress) for each in found)


def validate_source(source: Source, pool: Workers, progress: Progress | None) -> Validation:
    return _summed([(len(source), _findings(source, pool, progress))])


def _summed(audits: Iterable[tuple[int, Iterable[Finding]]]) -> Validation:
    counts: Counter[tuple[str, str]] = Counter()
    kept: list[Finding] = []
    captures = 0
    for length, findings in audits:
        captures += length
        for finding in findings:
            counts[sort := (finding.check, finding.severity)] += 1
            kept += [finding] * (counts[sort] <= _MOST_KEPT)
    errors = sum(count for (_, severity), count in counts.items() if severity == "error")
    return Validation(captures, errors, counts.total() - errors, kept)


def _audit(found: Found, pool: Workers, progress: Progress | None) -> tuple[int, Iterable[Finding]]:
    try:
        source = found.open(skip_damaged=True, progress=progress)
    except BucketError:
        raise
    except (DataError, StorageError) as error:
        return 0, [files.unreadable(error)]
    return len(source), _findings(source, pool, progress)


def _findings(source: Source, pool: Workers, progress: Progress | None) -> Iterable[Finding]:
    return itertools.chain(_whole(source, pool), _rows(source, pool, progress))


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


def _rows(source: Source, pool: Workers, progress: Progress | None) -> Iterator[Finding]:
    audit_row = functools.partial(_row, source, was_processed(source.provenance))
    previous = None
    for start in range(0, len(source), _ROWS_AT_ONCE):
        rows = range(len(source))[start : start + _ROWS_AT_ONCE]
        for finding in itertools.chain.from_iterable(pool.map(audit_row, rows)):
            # One damaged file of a dataset spoils many rows, and may leave even their keys unknown.
            if finding.capture or finding.message != previous:
                yield finding
            previous = finding.message
        if progress:
            progress("Checking", rows.stop, len(source))


def _row(source: Source, is_processed: bool, row: int) -> list[Finding]:
    key = None
    try:
        key = source.read([row], []).key(0)
        capture = Capture(source, row, is_processed)
    except BucketError:
        raise
    except (DataError, StorageError) as error:
        findings = [files.unreadable(error)]
    else:
        findings = [files.unreadable(error, column) for column, error in capture.unreadable.items()]
        findings += [finding for check in _CHECKS for finding in check(capture)]
    return [dataclasses.replace(finding, capture=key, row=row) for finding in findings]
