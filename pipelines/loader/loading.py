"""What `batches` and the torch datasets share: the chosen rows, their plan, and what to do about missing values."""

import dataclasses
import warnings
import weakref
from collections.abc import Callable, Hashable, Iterable, Sequence
from pathlib import Path
from typing import TYPE_CHECKING, Literal, TypeVar

import numpy as np
import pyarrow as pa
import xxhash

from gtpipe._arguments import coerce
from gtpipe.errors import DataError, GtpipeWarning
from gtpipe.perception.dataset import SourceLike
from gtpipe.perception.labels.column_choice import ColumnChooser
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, Key
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.views.subset import Subset
from gtpipe.pipelines.backends.cpu import serial_runner
from gtpipe.pipelines.loader.blank_masks import rows_with_blank_masks
from gtpipe.pipelines.loader.mixing import Mixture
from gtpipe.pipelines.loader.preparing import description_of, make_plan, open_split
from gtpipe.pipelines.loader.reuse import kept
from gtpipe.pipelines.loader.unlabelled import SkipUnlabelled
from gtpipe.pipelines.loader.visits import numbered_visits
from gtpipe.pipelines.loader.weights import class_weights, classes_shown, given_weights
from gtpipe.pipelines.plan.pipeline import Pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.steps import make_step
from gtpipe.pipelines.steps.declaration import Step

if TYPE_CHECKING:
    from gtpipe.pipelines.loader.samples import Samples

_Answer = TypeVar("_Answer")
_ROWS_AT_ONCE = 1024
Missing = Literal["error", "skip", "zeros"]

SKIP_OR_ZEROS = "Pass missing='skip' to leave such captures out, or missing='zeros' to take zeros for it."
NO_SHAPE = "Its size varies by capture, so zeros cannot stand for it. Pass missing='skip'."


class Loading:
    """The captures of one split, and the steps that a loader applies to them. Call `choose` before using it."""

    plan: Plan
    schema: Schema
    """The columns that the user sees. The plan may give a few more."""

    def __init__(self, src: SourceLike, split: str | None, pipeline: Pipeline, missing: Missing | None) -> None:
        self._opened = open_split(src, split)
        self._subset = self._opened.subset
        self.source, self.rows = self._subset.whole, self._subset.row_array()
        self.missing, self.pipeline = missing, pipeline
        self._required: Sequence[str] = ()

    @property
    def provenance(self) -> Provenance:
        """The source's, and then the steps, as an export of the results would have it."""
        return [*self.source.provenance, {"pipeline": self.pipeline.to_json()}]

    @property
    def pool(self) -> Subset:
        """The rows from which steps draw partners."""
        return Subset(self.source, self.rows)

    def trace(self, columns: Iterable[str] | None) -> None:
        """Make `plan` one for these columns, or all for None. One for no column tells what is on offer."""
        self.plan = make_plan(self.pipeline, self._subset, columns)

    def plan_with(self, last: Step, names: Sequence[str]) -> Plan:
        """Make another plan, which gives only these columns after one more step."""
        pipeline = dataclasses.replace(self.pipeline, steps=[*self.pipeline.steps, last], keep=names)
        return make_plan(pipeline, self._subset, names)

    def choose(self, typed: str | Iterable[str] | None, required: Sequence[str] = ()) -> None:
        """Give only the columns that a user named, or all for None.

        With missing="skip", a capture needs the `required` columns: by default every tensor, every named column,
        and the lists that targets come from. Other records are None where unknown, which nothing mistakes for a value.
        """
        self.trace([typed] if isinstance(typed, str) else typed)
        self.schema = schema = self.plan.schema
        if self.missing == "skip":
            self._skip_missing(typed is not None, required)
        # A parent's mask in the targets takes in its children, even if the user did not ask for the hierarchy.
        hidden = [each.name for each in self.plan.offered.of_kind(kinds.HIERARCHY) if each.name not in schema]
        if self.missing == "skip" or (hidden and schema.of_kind(kinds.INSTANCE)):
            self.trace([*schema, *hidden])
        self.rows = self._rows_with_a_size()
        if self.missing == "skip":
            question = "blank masks", tuple(self._required)
            blank = self.survey(question, lambda: rows_with_blank_masks(self.source, self.rows, self._required))
            self.rows = self.rows[~np.isin(self.rows, blank)]

    def _skip_missing(self, is_typed: bool, required: Sequence[str]) -> None:
        """Add the steps that leave out the captures which lack what `choose` says that they need."""
        schema, steps = self.schema, list(self.pipeline.steps)
        lacking = ColumnChooser(schema, (), "", provenance=self.source.provenance).lacking
        lists = schema.of_kind(kinds.BOXES2D) or schema.of_kind(kinds.INSTANCES) or schema.of_kind(kinds.KEYPOINTS)
        in_all_runs = [each for each in lists if not any(each.name in names for names in lacking.values())]
        needed = (each for each in schema.values() if each.is_tensor or is_typed or each in in_all_runs)
        self._required = required or [each.name for each in needed if each.kind not in kinds.KEYS]
        if self._required:
            steps.append(make_step("filter_frames", {"has": list(self._required)}, Path()))
        if any(each not in in_all_runs and each.name not in self._required for each in lists):
            others = [each for each in schema.of_kind(kinds.INSTANCE) if each.objects in schema]
            others += schema.of_kind(kinds.KEYPOINTS, kinds.SEMANTIC)
            steps.append(SkipUnlabelled([each.name for each in lists], [each.name for each in others], lacking))
        self.pipeline = dataclasses.replace(self.pipeline, steps=steps)

    def identity(self) -> object:
        """What tells loaders apart when passes are counted.

        Steps count by name alone, so that a schedule which changes their settings still gets new draws.
        """
        history, roots = description_of(self.source).provenance, list(map(str, self.source.roots))
        data = history, roots, xxhash.xxh3_64_intdigest(self.rows.tobytes())
        return data, [step.name for step in self.pipeline.steps], list(self.schema)

    def survey(self, question: Hashable, answer: Callable[[], _Answer]) -> _Answer:
        """Do a pass over all the rows, unless an earlier loader did it with the same source, rows and plan."""
        key = weakref.ref(self.source), weakref.ref(self.plan), xxhash.xxh3_128_intdigest(self.rows.tobytes()), question
        return kept().get(kept().surveys, key, answer)

    def item_of_rows(self) -> Array:
        """For each of `rows`, the item of the list `src` that it comes from."""
        return np.asarray(self._opened.item_of_rows()[np.isin(self._subset.row_array(), self.rows)])

    def mixture(self, shares: Array | None, weights: object, counts: Array, samples: "Samples | None") -> Mixture:
        """Say how often to take each of `rows`, or each sample. `counts` has the rows that the steps make of each."""
        opened, is_left = self._opened, np.isin(self._subset.row_array(), self.rows)
        sources = np.zeros(len(self.rows), np.int64) if shares is None else self.item_of_rows()
        if weights is None:
            values = np.ones(len(self.rows))
        elif isinstance(weights, str):
            coerce("weights", weights, Literal["class"])
            pairs = self.survey("classes", lambda: classes_shown(opened, self.rows, self.pipeline))
            values = class_weights(pairs, sources, bool(samples) or self.plan.selects_at_random or counts > 0)
        else:
            values = given_weights(weights, opened)[is_left]
        visits, length = numbered_visits(self.rows, len(self.source)), max(len(self.source), 1)
        if samples:
            visits, sources, values = visits[samples.places], sources[samples.places], samples.weights(values)
        stride = (int(visits.max(initial=0)) // length + 1) * length
        return Mixture(
            visits, sources, values, np.ones(1) if shares is None else shares, stride, self.plan.selects_at_random
        )

    def explain_no_rows(self) -> None:
        """Raise if missing="skip" may be why no row is left."""
        if self._required and len(self._subset):
            raise DataError(
                f"No capture is left: missing='skip' keeps only those that have all of {', '.join(self._required)}. "
                "Ask for fewer columns."
            )

    def _rows_with_a_size(self) -> Array:
        """The rows, less those whose frame has no size where a step needs one. It warns of these."""
        # Other formats state each camera's size, so no time goes into looking through them.
        if not self.plan.needs_size or not any(each.get("format") == "legacy" for each in self.source.provenance):
            return self.rows

        def without_size() -> Array:
            runner, rows = serial_runner(self.source, self.plan, pool=self.pool), self.rows.tolist()
            parts = (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
            return np.array([row for part in parts for row in runner.without_size(part)], np.int64)

        if sizeless := self.survey("without size", without_size).tolist():
            warnings.warn(
                f"Captures left out, since they have no image and so no frame size: {len(sizeless):,}. "
                f"The first is {self.source.read(sizeless[:1], []).key(0)}.",
                GtpipeWarning,
                stacklevel=4,
            )
        return self.rows[~np.isin(self.rows, sizeless)]


def key_of(records: pa.Table, row: int) -> Key:
    return Captures(records, {}).key(row)


def require(records: pa.Table, column: str, is_present: Sequence[bool] | Array, remedy: str = SKIP_OR_ZEROS) -> None:
    """Raise for the first capture that lacks the column. Zeros or an empty list would teach that it shows nothing."""
    if not np.asarray(is_present).all():
        raise lacking(key_of(records, int(np.argmin(is_present))), column, remedy)


def lacking(capture: Key, column: str, remedy: str = SKIP_OR_ZEROS) -> DataError:
    """The error for a capture that lacks a column."""
    return DataError(f"{capture} has no '{column}'. {remedy}")


def fixed_shape(column: Column) -> tuple[int, ...] | None:
    """The shape of the zeros that stand for a missing value. None if it varies by row."""
    known = tuple(length for length in column.shape if length is not None)
    return known if known == column.shape else None
