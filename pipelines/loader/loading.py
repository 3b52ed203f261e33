"""What `batches` and the torch datasets share: the data, the plan for it, and the count of their passes."""

import dataclasses
import os
from collections.abc import Iterable
from pathlib import Path

import numpy as np

from gtpipe.errors import DataError
from gtpipe.perception import dataset
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.readers.registry import Paths
from gtpipe.pipelines.loader.epochs import PassCounter
from gtpipe.pipelines.loader.missing import Missing
from gtpipe.pipelines.loader.sizeless import rows_with_a_size
from gtpipe.pipelines.plan.pipeline import Pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.steps import make_step

DatasetLike = Paths | dataset.Dataset


class Loading:
    """The captures of one split, and the steps that a loader applies to them."""

    def __init__(self, src: DatasetLike, split: str | None, pipeline: Pipeline, missing: Missing | None) -> None:
        self.data = (src if isinstance(src, dataset.Dataset) else dataset.open(src))._for_training(split)
        self.missing, self._pipeline = missing, pipeline
        self._path = os.fspath(src) if isinstance(src, str | os.PathLike) else None
        self._columns: list[str] | None = []
        self._required: list[str] = []

    def choose(self, columns: str | Iterable[str] | None, optional: Iterable[str] = ()) -> Plan:
        """Give only these columns, and return the plan.

        With Missing.SKIP, a capture needs every tensor and every named column, apart from the `optional` ones.
        Other records are None where unknown, which nothing mistakes for a value.
        """
        self._columns = None if columns is None else [columns] if isinstance(columns, str) else list(columns)
        self._required = []
        plan = self.plan()
        if self.missing is not Missing.SKIP:
            return plan
        needed = (each for each in plan.schema.values() if each.is_tensor or self._columns is not None)
        self._required = [each.name for each in needed if each.kind not in kinds.KEYS and each.name not in optional]
        return self.plan()

    def plan(self) -> Plan:
        """A new one, for the chosen columns. Before they are chosen, it tells what is on offer."""
        pipeline, source = self._pipeline, self.data._source
        if self._required:
            skipping = make_step("filter_frames", {"has": self._required}, Path())
            pipeline = dataclasses.replace(pipeline, steps=[*pipeline.steps, skipping])
        return Plan(pipeline, source.schema, self._columns, self.data.columns)

    def rows(self, plan: Plan) -> Array:
        """The source's rows, less those that the steps pass over since they have no image."""
        rows = self.data._rows
        return rows_with_a_size(self.data._source, plan, np.arange(rows.start, rows.stop, rows.step))

    def pass_counter(self, settings: object, rank: int = 0, world_size: int = 1) -> PassCounter:
        """Steps count by name alone, so that a schedule which changes their settings still gets new draws."""
        steps = [step.name for step in self._pipeline.steps]
        data = self.data._source.provenance, len(self.data._source), self.data._rows, self._path
        return PassCounter((data, steps, self._columns, settings), rank, world_size)

    def explain_no_rows(self) -> None:
        """Call it when no row is left. It raises if Missing.SKIP may be the cause."""
        if self._required and len(self.data):
            raise DataError(
                f"No capture is left: missing='skip' keeps only those that have all of {', '.join(self._required)}. "
                "Ask for fewer columns."
            )
