"""What `batches` and the torch datasets share: the chosen rows, their plan, and what to do about missing values."""

import dataclasses
import warnings
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Literal

import numpy as np
import pyarrow as pa
import xxhash

from gtpipe.errors import DataError, GtpipeWarning
from gtpipe.perception.dataset import SourceLike, find_sources
from gtpipe.perception.labels.column_choice import ColumnChooser
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures, Key
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.pipelines.backends.cpu import serial_runner
from gtpipe.pipelines.plan.pipeline import Pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.steps import make_step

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
        self._subset = find_sources(src).open(warn=True).for_training(split)
        self.source, self.rows = self._subset.whole, self._subset.row_array()
        self.missing, self._pipeline = missing, pipeline
        self._required: Sequence[str] = ()

    def trace(self, columns: Iterable[str] | None) -> None:
        """Make `plan` one for these columns, or all for None. One for no column tells what is on offer."""
        schema, provenance = self.source.schema, self.source.provenance
        self.plan = Plan(
            self._pipeline, schema, columns, self._subset.schema, complete_boxes=True, provenance=provenance
        )

    def choose(self, typed: str | Iterable[str] | None, required: Sequence[str] = ()) -> None:
        """Give only the columns that a user named, or all for None.

        With missing="skip", a capture needs the `required` columns: by default every tensor, every named column,
        and the lists that targets come from. Other records are None where unknown, which nothing mistakes for a value.
        """
        self.trace([typed] if isinstance(typed, str) else typed)
        self.schema = schema = self.plan.schema
        if self.missing == "skip":
            lacked = set().union(*ColumnChooser(schema, (), "", provenance=self.source.provenance).lacking.values())
            lists = schema.of_kind(kinds.BOXES2D) or schema.of_kind(kinds.INSTANCES) or schema.of_kind(kinds.KEYPOINTS)
            lists = [each for each in lists if each.name not in lacked]
            needed = (each for each in schema.values() if each.is_tensor or typed is not None or each in lists)
            self._required = required or [each.name for each in needed if each.kind not in kinds.KEYS]
        if self._required:
            skipping = make_step("filter_frames", {"has": list(self._required)}, Path())
            self._pipeline = dataclasses.replace(self._pipeline, steps=[*self._pipeline.steps, skipping])
        # A parent's mask in the targets takes in its children, even if the user did not ask for the hierarchy.
        hidden = [each.name for each in self.plan.offered.of_kind(kinds.HIERARCHY) if each.name not in schema]
        if self._required or (hidden and schema.of_kind(kinds.INSTANCE)):
            self.trace([*schema, *hidden])
        self.rows = self._rows_with_a_size()

    def identity(self) -> object:
        """What tells loaders apart when passes are counted.

        Steps count by name alone, so that a schedule which changes their settings still gets new draws.
        """
        data = self.source.provenance, list(map(str, self.source.roots)), xxhash.xxh3_64_intdigest(self.rows.tobytes())
        return data, [step.name for step in self._pipeline.steps], list(self.schema)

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
        runner, rows = serial_runner(self.source, self.plan), self.rows.tolist()
        parts = (rows[start : start + _ROWS_AT_ONCE] for start in range(0, len(rows), _ROWS_AT_ONCE))
        sizeless = [row for part in parts for row in runner.without_size(part)]
        if sizeless:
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
    if not np.all(is_present):
        raise lacking(key_of(records, int(np.argmin(is_present))), column, remedy)


def lacking(capture: Key, column: str, remedy: str = SKIP_OR_ZEROS) -> DataError:
    """The error for a capture that lacks a column."""
    return DataError(f"{capture} has no '{column}'. {remedy}")


def fixed_shape(column: Column) -> tuple[int, ...] | None:
    """The shape of the zeros that stand for a missing value. None if it varies by row."""
    known = tuple(length for length in column.shape if length is not None)
    return known if known == column.shape else None
