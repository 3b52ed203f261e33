"""The runner: it reads rows of a source and evaluates a plan on them. Every sink gets its captures from one."""

import contextlib
import copy
import functools
import itertools
import math
import weakref
from collections import Counter
from collections.abc import Callable, Collection, Iterable, Iterator, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError
from gtpipe.perception.io.source_files import DamagedFileError
from gtpipe.perception.model.captures import Captures, ParallelMap, Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.history import Histories
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.model.tensor_column import TensorColumn
from gtpipe.perception.views.subset import Subset
from gtpipe.pipelines.plan.plan import Plan, Variant, stored_form
from gtpipe.pipelines.runtime.backend import Backend
from gtpipe.pipelines.runtime.compiled_graph import USUAL_LENGTH, CompiledGraph, passes_on_no_pixels
from gtpipe.pipelines.runtime.deferred import computed
from gtpipe.pipelines.runtime.groups import by_variant, by_variant_and_shape
from gtpipe.pipelines.runtime.partners import PartnerReader
from gtpipe.pipelines.runtime.threads import ThreadPool
from gtpipe.pipelines.trace.gaps import NoFrameSize
from gtpipe.pipelines.trace.host import OBJECT, Group, Host, Selection, SourceColumn
from gtpipe.sentis.graph.program import Stored
from gtpipe.sentis.graph.tracing import Symbol

OnDamage = Callable[[str, DataError], None]
"""Told which capture cannot be read or processed. If it returns, the capture is left out."""

# Reading labels, and moving them, cost much the same Python for few rows as for many.
_GROUPS_A_READ = 4
# Rows that steps have multiplied are computed this many at a time, since each has a whole frame as its input.
_ROWS_AT_ONCE = 32
_PLACE = ""  # no column has this name

_read_quickly = weakref.WeakKeyDictionary[Source, dict[tuple[str, ...], bool]]()
"""Whether each source's last read of some columns was quick. It outlives a runner, so that an epoch starts at speed."""


def stop(capture: str, error: DataError) -> NoReturn:
    """Raise the error, with the capture's name unless it already names a file."""
    if isinstance(error, NoFrameSize):
        raise DataError(
            f"{capture}: {error}. To leave out such captures, "
            "start with a 'filter_frames' step whose 'has' names the image."
        ) from None
    raise error if isinstance(error, DamagedFileError) else DataError(f"{capture}: {error}") from None


@contextlib.contextmanager
def naming_unreadable(captures: Captures) -> Iterator[None]:
    """Return a block in which to read the captures' tensors. An error in one of them gets its capture's name."""
    try:
        yield
    except DataError:
        for row, tensors in enumerate(zip(*captures.tensors.values(), strict=True)):
            try:
                for tensor in filter(None, tensors):
                    tensor.read()
            except DataError as error:
                stop(str(captures.key(row)), error)
        raise


def bytes_per_capture(schema: Schema) -> int:
    """Estimate the size of a capture's tensors, once decoded."""
    total = 0
    for column in schema.values():
        if column.element_type:
            lengths = (USUAL_LENGTH if length is None else length for length in column.shape)
            total += math.prod(lengths) * column.element_type.dtype.itemsize
    return total


def _part_of(captures: Captures, rows: Sequence[int]) -> Captures:
    """Return these rows, which are ascending. Consecutive ones are not copied."""
    is_run = rows[-1] - rows[0] == len(rows) - 1
    return captures.slice(rows[0], rows[-1] + 1) if is_run else captures.take(rows)


class Read(NamedTuple):
    """Rows of the source, and their captures or the error that reading them gave."""

    rows: Sequence[int]
    captures: Captures | DataError
    is_evaluated: bool = False
    """Whether the captures are the plan's results already, with their tensors deferred."""


class Runner:
    """Evaluates a plan on rows of a source. Safe to call from several threads.

    Steps that drop or multiply rows are worked out first. The plan then runs on the source's rows, repeated or left
    out, which is right because steps give the same result for a capture each time they run.

    The tensors of the `seldom_read` columns are computed only if they are read. `whole` is the source of which
    `source` is a selection or a view, if it is one. Steps look up other rows there. They draw partners from
    the rows of `pool`: by default, all of `source`.
    """

    def __init__(
        self,
        source: Source,
        plan: Plan,
        backend: Backend,
        parallel_map: ParallelMap,
        seed: int = 0,
        epoch: int = 0,
        seldom_read: Collection[str] = (),
        whole: Source | None = None,
        pool: Subset | None = None,
    ) -> None:
        self._source, self._plan, self._backend, self._seed, self._epoch = source, plan, backend, seed, epoch
        self._columns, self._records = list(plan.reads), plan.schema.records_schema()
        self._histories, self._whole = Histories(source.provenance), source if whole is None else whole

        @functools.cache
        def compiled(variant: Variant, number: int, defers: bool) -> CompiledGraph:
            outputs = (each for each in variant.entries if isinstance(each.value, Symbol))
            deferrable = [stored_form(each) for each in outputs if defers or each.column.name in seldom_read]
            return CompiledGraph(variant.passes[number].graph, backend, parallel_map, deferrable)

        self._compiled, self._parallel_map = compiled, parallel_map
        self._partners: PartnerReader | None = None
        if plan.partners:
            pool = Subset.of(source) if pool is None else pool
            self._partners = PartnerReader(plan, pool)
            filters = {step: plan.selecting_before(step) for step in {each.step for each in plan.partners}}
            self._filters = {
                step: Runner(pool.whole, each, backend, ParallelMap(), seed, whole=self._whole, pool=pool)
                for step, each in filters.items()
                if each
            }

    def at_epoch(self, epoch: int) -> "Runner":
        """Return the same runner with another epoch's draws. It is cheap to make."""
        runner = copy.copy(self)
        runner._epoch = epoch
        return runner

    def run(self, rows: Sequence[int], on_damage: OnDamage = stop) -> Captures | None:
        """Return these rows of the source after the steps, or None if none is left."""
        return self.compute(self.read(rows), on_damage)

    def read(self, rows: Sequence[int]) -> Read:
        """Do the first half of `run`, which needs no device. What is wrong with the rows is raised in the second."""
        try:
            return Read(rows, self._captures(rows))
        except DataError as error:
            return Read(rows, error)

    def bundles(self, groups: Iterable[Sequence[int]]) -> Iterator[list[Sequence[int]]]:
        """Sort groups of rows into lists that are best read together. The first are short, since the caller waits."""
        rest, most = iter(groups), 1
        while bundle := list(itertools.islice(rest, most if self._quick_reads().get(tuple(self._plan.reads)) else 1)):
            yield bundle
            most = min(2 * most, _GROUPS_A_READ)

    def read_bundle(self, groups: Sequence[Sequence[int]]) -> list[Read]:
        """Return what `compute` takes for each group, with one read of the source.

        Where the backend gains by it, all the groups' labels are computed here at once, and only their tensors later.
        The rows of the results are then shared out among the groups, in order.
        """
        whole = self.read([*itertools.chain(*groups)])
        self._quick_reads()[tuple(self._plan.reads)] = self._source.reads_quickly()
        if len(groups) == 1:
            return [whole]
        if isinstance(whole.captures, DataError):  # only the groups that have a damaged row should fail
            return list(map(self.read, groups))
        results = self._with_tensors_deferred(whole.captures)
        captures = whole.captures if results is None else results
        ends = (end * len(captures) // len(whole.rows) for end in itertools.accumulate(map(len, groups), initial=0))
        parts = itertools.starmap(captures.slice, itertools.pairwise(ends))
        return [Read(rows, part, results is not None) for rows, part in zip(groups, parts, strict=True)]

    def compute(self, read: Read, on_damage: OnDamage = stop, counts: Counter[str] | None = None) -> Captures | None:
        """Do the second half of `run`. What the steps count in the rows that succeed is added to `counts`."""
        rows, captures, is_evaluated = read
        if is_evaluated and isinstance(captures, Captures):
            with naming_unreadable(captures):
                return computed(captures, self._parallel_map) if captures else None
        try:
            if isinstance(captures, DataError):
                raise captures
            counted = None if counts is None else Counter[str]()
            with self._backend.stream():
                results = self._results(self._selected(captures, counted), len(captures), counted)
            if counts is not None:
                counts.update(counted)
            return results
        except DataError as error:
            if len(rows) == 1:
                on_damage(self._describe(rows[0]), error)
                return None
        retried = [self.compute(self.read(some), on_damage, counts) for some in self._to_retry(read)]
        parts = [part for part in retried if part is not None]
        return Captures.concatenate(parts) if parts else None

    def run_part(self, row: int, part: int) -> Captures | None:
        """Return one of the rows that a row becomes, without computing the others. None if it becomes too few."""
        try:
            rows = self._selected(self._captures([row]))
            return self._results(rows.take([part]), 1) if part < len(rows) else None
        except DataError as error:
            stop(self._describe(row), error)

    def count_rows(self, rows: Array | Sequence[int], pool: ThreadPool | None = None, at_once: int = 64) -> Array:
        """Return how many rows each of these rows of the source gives, computing only what decides that.

        Groups of `at_once` rows are counted on the threads of `pool`, or else in this thread.
        """
        if not self._plan.selections:
            return np.ones(len(rows), np.int8)
        groups = (np.asarray(rows[start : start + at_once]).tolist() for start in range(0, len(rows), at_once))
        counts = pool.ahead(self._count_group, groups) if pool else map(self._count_group, groups)
        return np.fromiter(itertools.chain.from_iterable(counts), np.int64)

    def without_size(self, rows: Sequence[int]) -> list[int]:
        """Return the rows that come to a step which needs the size of their frame, and have none."""
        captures = self._captures(rows)
        parts = [part for part in by_variant(self._plan, captures) if isinstance(part.variant.refusal, NoFrameSize)]
        return sorted(rows[at] for part in parts for at in part.rows if self._reaches_refusal(captures.take([at])))

    def _quick_reads(self) -> dict[tuple[str, ...], bool]:
        return _read_quickly.setdefault(self._source, {})

    @functools.cached_property
    def _can_defer(self) -> bool:
        """Whether the plan's results take little memory until their tensors are computed."""
        variant = self._plan.variant(frozenset())
        if variant.refusal:
            return False
        tensors = (entry.value for entry in variant.entries if entry.column.is_tensor)
        is_made_by_host = any(not isinstance(each, Symbol | SourceColumn) for each in tensors)
        return not is_made_by_host and all(passes_on_no_pixels(each.graph) for each in variant.passes)

    def _with_tensors_deferred(self, captures: Captures) -> Captures | None:
        """Return the results with no tensor computed yet. None if that does not pay, leaves no row, or fails."""
        if not (self._backend.should_defer(captures) and self._can_defer):
            return None
        # After an error, each group is computed in the usual way, which finds the capture at fault.
        with contextlib.suppress(DataError), self._backend.stream():
            return self._results(self._selected(captures), len(captures), defers=True)
        return None

    def _captures(self, rows: Sequence[int]) -> Captures:
        """Read rows. A capture that lacks one column may need another in its place, which is read from then on."""
        while True:
            columns = self._columns
            if self._partners is None:
                captures = self._source.read(rows, columns)
            else:
                captures = self._partners.read(self._source, rows, columns, self._group, self._reach_step)
            needed = set(columns).union(*(part.variant.reads for part in by_variant(self._plan, captures)))
            if len(needed) == len(columns) or len(readable := self._plan.among_source(needed)) == len(columns):
                return captures
            self._columns = list(readable)

    def _group(self, captures: Captures) -> Group:
        return Group(captures, self._seed, self._epoch, self._histories, self._whole, self._on_threads)

    def _reach_step(self, step: int, rows: Array) -> Array | bool:
        """Say which rows of the pool's source the steps before this one let through."""
        return step not in self._filters or self._filters[step].at_epoch(self._epoch).count_rows(rows) > 0

    def _to_retry(self, read: Read) -> list[list[int]]:
        """Split rows that failed into single ones, to learn whose fault it is.

        If the plan refuses some of them, the others stay together.
        """
        parts = [] if isinstance(read.captures, DataError) else by_variant(self._plan, read.captures)
        refused = {at for part in parts if part.variant.refusal for at in part.rows}
        others = [row for at, row in enumerate(read.rows) if at not in refused]
        if not refused or not others:
            return [[row] for row in read.rows]
        return [*([read.rows[at]] for at in sorted(refused)), others]

    def _count_group(self, rows: Sequence[int]) -> list[int]:
        try:
            captures = self._captures(rows)
            marked = Captures(captures.records.append_column(_PLACE, [np.arange(len(rows))]), captures.tensors)
            with self._backend.stream():
                return list(np.bincount(self._selected(marked).records[_PLACE], minlength=len(rows)).tolist())
        except DataError as error:
            if len(rows) == 1:
                stop(self._describe(rows[0]), error)
        return [self._count_group([row])[0] for row in rows]  # one at a time, to learn whose fault it is

    def _reaches_refusal(self, capture: Captures) -> bool:
        """Say whether a capture without a size gets as far as the step that needs one."""
        try:
            with self._backend.stream():
                return bool(self._selected(capture))
        except NoFrameSize:
            return True
        except DataError as error:
            stop(str(capture.key(0)), error)

    def _describe(self, row: int) -> str:
        try:
            return str(self._source.read([row], []).key(0))
        except DataError:
            return f"row {row}"

    def _selected(self, captures: Captures, counts: Counter[str] | None = None) -> Captures:
        """Return the source's row for each row of the result."""
        most = max(len(captures), _ROWS_AT_ONCE)
        for number in range(len(self._plan.selections)):
            sources, objects = [], []
            for variant, rows in by_variant_and_shape(self._plan, captures, most):
                values, _ = self._evaluate(variant, number, _part_of(captures, rows), counts)
                host = variant.passes[number].selection
                assert host
                selection: Selection = values[host]
                sources.append(np.take(rows, selection.sources))
                if selection.objects is not None:
                    objects.append(selection.objects)
            if not sources:
                break
            unsorted = np.concatenate(sources)
            order = np.argsort(unsorted, kind="stable")
            captures = captures.repeated(unsorted[order].tolist())
            if objects:
                column = pa.array(np.concatenate(objects)[order], pa.int64())
                captures = Captures(captures.records.append_column(OBJECT, column), captures.tensors)
        return captures

    def _results(
        self, selected: Captures, rows_read: int, counts: Counter[str] | None = None, defers: bool = False
    ) -> Captures | None:
        parts = by_variant_and_shape(self._plan, selected, max(rows_read, _ROWS_AT_ONCE))
        if len(parts) < 2:
            return self._result(parts[0].variant, selected, counts, defers) if parts else None
        results = [self._result(variant, _part_of(selected, rows), counts, defers) for variant, rows in parts]
        order = np.concatenate([part.rows for part in parts])
        joined = Captures.concatenate(results)
        return joined if (order[1:] > order[:-1]).all() else joined.take(np.argsort(order).tolist())

    def _result(self, variant: Variant, group: Captures, counts: Counter[str] | None, defers: bool) -> Captures:
        values, outputs = self._evaluate(variant, len(self._plan.selections), group, counts, defers)
        records = []
        tensors: dict[str, TensorColumn] = {}
        for entry in variant.entries:
            if isinstance(entry.value, Symbol):
                tensors[entry.column.name] = outputs.get(stored_form(entry)) or TensorColumn.nulls(len(group))
            elif entry.column.is_tensor:
                tensors[entry.column.name] = values[entry.value]
            else:
                records.append(values[entry.value])
        return Captures(pa.Table.from_arrays(records, schema=self._records), tensors)

    def _on_threads(self, function: Callable[[Any], Any], items: Iterable[Any]) -> list[Any]:
        with self._backend.waiting():
            return self._parallel_map(function, items)

    def _evaluate(
        self, variant: Variant, number: int, group: Captures, counts: Counter[str] | None, defers: bool = False
    ) -> tuple[dict[Host, Any], dict[Stored, TensorColumn]]:
        """Evaluate one of the variant's passes."""
        if variant.refusal and number >= len(variant.passes) - 1:
            raise copy.copy(variant.refusal)
        given = self._group(group)
        values, outputs = self._compiled(variant, number, defers).evaluate(given, with_counts=counts is not None)
        if counts is not None:
            for count in variant.passes[number].counts:
                counts[count.note] += int(np.sum(values[count.value]))
        return values, outputs
