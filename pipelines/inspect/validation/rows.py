"""Checking each row of a source, on worker processes if there are many rows and else on threads."""

import itertools
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from gtpipe._integers import ceil_div
from gtpipe.errors import DataError, StorageError
from gtpipe.perception.model.captures import Key, Source
from gtpipe.perception.model.schema import KEYS, Column
from gtpipe.pipelines.inspect.validation import neighbours
from gtpipe.pipelines.inspect.validation.applied_steps import AppliedSteps
from gtpipe.pipelines.inspect.validation.checks import CAPTURE_CHECKS, FRAME_CHECKS, Check
from gtpipe.pipelines.inspect.validation.duplicates import ImageHashes, hashes_of
from gtpipe.pipelines.inspect.validation.findings import Finding, damage
from gtpipe.pipelines.inspect.validation.frame import Capture, Frame
from gtpipe.pipelines.inspect.validation.neighbours import Comparison, Place, Seen
from gtpipe.pipelines.inspect.validation.runs import FrameFacts, facts_of
from gtpipe.pipelines.runtime.processes import CannotSendError, ProcessPool
from gtpipe.pipelines.runtime.resources import captures_at_once
from gtpipe.pipelines.runtime.runner import bytes_per_capture
from gtpipe.pipelines.runtime.threads import ThreadPool

# A task reads the neighbours before its first rows once more, so it should not be shorter. Only the last tasks are,
# so that the workers end together.
_ROWS_A_TASK = 24
_FEWEST_ROWS_A_TASK = 4
_KEYS_AT_ONCE = 1024


class Checked(NamedTuple):
    """What the checks of one capture found, and what those across captures need of it. It holds no image."""

    key: Key
    row: int
    findings: Sequence[Finding]
    checks: set[str]
    facts: Sequence[FrameFacts]
    images: Sequence[ImageHashes]


Result = tuple[Checked, Comparison] | Finding
"""A row whose keys cannot be read gives only a finding."""

_Alone = tuple[Checked, Seen] | Finding
"""A row before it is compared with its neighbours."""


@dataclass(frozen=True)
class RowChecker:
    """Checks the rows of one source. `groups` has the columns of each camera. It can be sent to another process."""

    source: Source
    applied: AppliedSteps
    groups: Mapping[str | None, list[Column]]

    def results(self, processes: ProcessPool, workers: int) -> Iterator[Result]:
        """Yield each row's result, in order."""
        count, row_bytes, done = len(self.source), bytes_per_capture(self.source.schema), 0
        if processes.start_for(count, row_bytes, ceil_div(count, _ROWS_A_TASK)):
            places = self._places()
            tasks = (list(itertools.islice(places, size)) for size in _task_sizes(count, processes.workers))
            try:
                for results in processes.map(self._check_task, tasks):
                    yield from results
                    done += len(results)
                return
            except CannotSendError:
                processes.stop()
        with ThreadPool(1, captures_at_once(workers, row_bytes)) as pool:
            rest = itertools.islice(self._places(), done, None)
            yield from self._compared(rest, pool.ahead(self._check, range(done, count)))

    def _check_task(self, places: Sequence[Place]) -> list[Result]:
        return list(self._compared(places, (self._check(place.row) for place in places)))

    def _places(self) -> Iterator[Place]:
        rows = range(len(self.source))
        parts = (rows[start : start + _KEYS_AT_ONCE] for start in rows[::_KEYS_AT_ONCE])
        return neighbours.places(itertools.chain.from_iterable(map(self._keys, parts)))

    def _keys(self, rows: range) -> list[Key | None]:
        try:
            return [Key(**key) for key in self.source.read(rows, []).records.select(KEYS).to_pylist()]
        except (DataError, StorageError):
            return [None] if len(rows) == 1 else [self._keys(range(row, row + 1))[0] for row in rows]

    def _compared(self, places: Iterable[Place], rows: Iterable[_Alone]) -> Iterator[Result]:
        """Compare each row with its neighbours. The last capture of each sensor is held for that."""
        last: dict[str, Seen] = {}

        def seen_at(row: int | None) -> Seen | None:
            if row is None:
                return None
            if held := next((each for each in last.values() if each.row == row), None):
                return held
            again = self._check(row)
            return None if isinstance(again, Finding) else again[1]

        for place, alone in zip(places, rows, strict=True):
            if isinstance(alone, Finding):
                yield alone
                continue
            checked, seen = alone
            with np.errstate(all="ignore"):
                comparison = neighbours.compared(seen, seen_at(place.before), seen_at(place.beside))
            last.pop(seen.key.sensor, None)
            last[seen.key.sensor] = seen
            if len(last) > neighbours.MOST_SENSORS:
                del last[next(iter(last))]
            yield checked, comparison

    @np.errstate(all="ignore")  # labels may hold any number, and NaN fails no test by accident
    def _check(self, row: int) -> _Alone:
        try:
            capture = Capture(self.source, row, self.applied)
        except (DataError, StorageError) as error:
            return damage(error, row)
        _run_checks(CAPTURE_CHECKS, capture, capture)
        frames = [Frame(capture, camera, columns) for camera, columns in self.groups.items()]
        for frame in frames:
            _run_checks(FRAME_CHECKS, frame, capture)
        facts, images = list(map(facts_of, frames)), [each for frame in frames for each in hashes_of(frame)]
        checked = Checked(capture.key, row, capture.findings, capture.checked, facts, images)
        return checked, Seen(capture.key, row, capture.alignments)


def _task_sizes(rows: int, workers: int) -> Iterator[int]:
    while rows > 0:
        yield (size := min(max(rows // workers, _FEWEST_ROWS_A_TASK), _ROWS_A_TASK))
        rows -= size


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
