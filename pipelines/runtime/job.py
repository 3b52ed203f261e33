"""A source and a plan, ready to give processed captures: the part that every sink shares."""

import copy
import itertools
import math
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from typing import NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError
from gtpipe.perception.io.source_files import DamagedFileError
from gtpipe.perception.model.captures import Captures, ParallelMap, Source
from gtpipe.perception.model.history import Histories
from gtpipe.perception.model.schema import Schema
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.runtime.processor import Backend, CPUBackend
from gtpipe.pipelines.runtime.runner import Runner, concatenate
from gtpipe.pipelines.runtime.workers import SerialMap
from gtpipe.pipelines.trace.gaps import NoFrameSize

OnDamage = Callable[[str, DataError], None]
"""Told which capture cannot be read or processed. If it returns, the capture is left out."""

# The plan does not know a length that varies by row.
_USUAL_LENGTH = 1024
# Each call of `read` takes the GIL from the threads that compute, and costs them more than its own time.
_GROUPS_A_READ = 4
_PLACE = ""  # no column has this name


def stop(capture: str, error: DataError) -> NoReturn:
    """Raise the error, with the capture's name unless it already names a file."""
    if isinstance(error, NoFrameSize):
        raise DataError(
            f"{capture}: {error}. To leave out such captures, "
            "start with a 'filter_frames' step whose 'has' names the image."
        ) from None
    raise error if isinstance(error, DamagedFileError) else DataError(f"{capture}: {error}") from None


def bytes_per_capture(schema: Schema) -> int:
    """Roughly, once decoded."""
    return sum(
        math.prod(_USUAL_LENGTH if length is None else length for length in column.shape) * type.dtype.itemsize
        for column in schema.values()
        if (type := column.element_type)
    )


class Read(NamedTuple):
    rows: Sequence[int]
    captures: Captures | DataError


class Job:
    """Safe to call from several threads."""

    def __init__(
        self, source: Source, plan: Plan, device: Backend, parallel_map: ParallelMap, seed: int = 0, epoch: int = 0
    ) -> None:
        self._source, self._plan, self._device, self._columns = source, plan, device, list(plan.reads)
        self._runner = Runner(plan, device, parallel_map, seed, epoch, Histories(source.provenance))
        self._groups_a_read = 1

    def at_epoch(self, epoch: int) -> "Job":
        """The same job with other draws. It is cheap to make."""
        job = copy.copy(self)
        job._runner = self._runner.at_epoch(epoch)
        return job

    def read(self, rows: Sequence[int]) -> Read:
        """The first part of `run`, which needs no device. What is wrong with the rows is raised in the second."""
        try:
            captures = self._captures(rows)
        except DataError as error:
            return Read(rows, error)
        # Only after a read of its own, since others ask for other rows and columns.
        self._groups_a_read = _GROUPS_A_READ if self._source.reads_quickly() else 1
        return Read(rows, captures)

    def _captures(self, rows: Sequence[int]) -> Captures:
        """A capture that lacks one column may need another in its place, which is then read from here on."""
        while True:
            columns = self._columns
            captures = self._source.read(rows, columns)
            needed = set(columns).union(*(part.variant.reads for part in self._runner.variants(captures)))
            if len(needed) == len(columns) or len(more := self._plan.among_source(needed)) == len(columns):
                return captures
            self._columns = list(more)

    def bundles(self, groups: Iterable[Sequence[int]]) -> Iterator[list[Sequence[int]]]:
        """Groups of rows, in lists that are best read together."""
        rest = iter(groups)
        while bundle := list(itertools.islice(rest, self._groups_a_read)):
            yield bundle

    def read_bundle(self, groups: Sequence[Sequence[int]]) -> list[Read]:
        """What `read` gives for each."""
        if len(groups) == 1:
            return [self.read(groups[0])]
        captures = self.read([*itertools.chain(*groups)]).captures
        if isinstance(captures, DataError):  # only the groups that have a damaged row should fail
            return list(map(self.read, groups))
        ends = itertools.accumulate(map(len, groups))
        return [Read(rows, captures.slice(end - len(rows), end)) for rows, end in zip(groups, ends, strict=True)]

    def run(self, rows: Sequence[int], on_damage: OnDamage = stop) -> Captures | None:
        """These rows of the source after the steps; None if none is left."""
        return self.compute(self.read(rows), on_damage)

    def compute(self, read: Read, on_damage: OnDamage = stop, counts: Counter[str] | None = None) -> Captures | None:
        """The second part of `run`. What the steps count in the rows that succeed is added to `counts`."""
        rows, captures = read
        try:
            if isinstance(captures, DataError):
                raise captures
            counted = None if counts is None else Counter[str]()
            with self._device.lane():
                results = self._runner(captures, counted)
            if counts is not None:
                counts.update(counted)
            return results
        except DataError as error:
            if len(rows) == 1:
                on_damage(self._describe(rows[0]), error)
                return None
        parts = [self.compute(self.read(some), on_damage, counts) for some in self._to_retry(read)]
        return concatenate(made) if (made := [part for part in parts if part is not None]) else None

    def _to_retry(self, read: Read) -> list[list[int]]:
        """The rows one at a time, to learn whose fault it is; but if the plan refuses some, the others together."""
        variants = [] if isinstance(read.captures, DataError) else self._runner.variants(read.captures)
        refused = {at for part in variants if part.variant.refusal for at in part.rows}
        others = [row for at, row in enumerate(read.rows) if at not in refused]
        if not refused or not others:
            return [[row] for row in read.rows]
        return [*([read.rows[at]] for at in sorted(refused)), others]

    def counts(self, rows: Sequence[int]) -> list[int]:
        """How many rows each of these becomes. It computes only what decides that."""
        try:
            captures = self._captures(rows)
            marked = Captures(captures.records.append_column(_PLACE, pa.arange(0, len(rows))), captures.tensors)
            with self._device.lane():
                return list(np.bincount(self._runner.selected(marked).records[_PLACE], minlength=len(rows)).tolist())
        except DataError as error:
            if len(rows) == 1:
                stop(self._describe(rows[0]), error)
        return [count for row in rows for count in self.counts([row])]

    def run_part(self, row: int, part: int) -> Captures | None:
        """One of the rows that this one becomes, without computing the others. None if it becomes too few."""
        try:
            rows = self._runner.selected(self._captures([row]))
            return self._runner.results(rows.take([part])) if part < len(rows) else None
        except DataError as error:
            stop(self._describe(row), error)

    def without_size(self, rows: Sequence[int]) -> list[int]:
        """Those of the rows that come to a step which needs the size of their frame, and have none."""
        captures = self._captures(rows)
        parts = [part for part in self._runner.variants(captures) if isinstance(part.variant.refusal, NoFrameSize)]
        return sorted(rows[at] for part in parts for at in part.rows if self._is_refused(captures.take([at])))

    def _is_refused(self, capture: Captures) -> bool:
        """False if an earlier step drops it."""
        try:
            with self._device.lane():
                return bool(self._runner.selected(capture))
        except NoFrameSize:
            return True
        except DataError as error:
            stop(str(capture.key(0)), error)

    def _describe(self, row: int) -> str:
        try:
            return str(self._source.read([row], []).key(0))
        except DataError:
            return f"row {row}"


def serial_job(source: Source, plan: Plan, seed: int = 0, epoch: int = 0) -> Job:
    """One that works on the CPU, in the thread that calls it."""
    return Job(source, plan, CPUBackend(), SerialMap(), seed, epoch)
