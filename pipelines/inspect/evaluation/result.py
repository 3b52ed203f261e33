"""`Evaluation`: what `evaluate` returns."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from functools import cached_property
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError, suggest
from gtpipe.perception.labels.boxes import NO_ID
from gtpipe.perception.labels.objects import BOX_FIELDS
from gtpipe.perception.model.schema import KEYS, match_name
from gtpipe.perception.views.scenes import Scenes
from gtpipe.pipelines.inspect.evaluation.buckets import bucket_table
from gtpipe.pipelines.inspect.evaluation.causes import Cause, find_causes
from gtpipe.pipelines.inspect.evaluation.coding import Coded
from gtpipe.pipelines.inspect.evaluation.dependence import Groups
from gtpipe.pipelines.inspect.evaluation.fields import ROW, Field, Fields
from gtpipe.pipelines.inspect.evaluation.matching import UNMATCHED
from gtpipe.pipelines.inspect.evaluation.outcomes import CLASS, Outcomes
from gtpipe.pipelines.inspect.evaluation.reading import Workers
from gtpipe.pipelines.inspect.evaluation.scope import Scope

_MOST_NAMED = 40


class Evaluation:
    """How a model did on a source. All but the summary is worked out when it is first asked for."""

    def __init__(self, outcomes: Outcomes, scope: Scope, workers: Workers) -> None:
        self.outcomes, self.scope, self._workers = outcomes, scope, workers

    def __repr__(self) -> str:
        figures = (f"{name} {value:.3f}" for name, value in self.summary.items() if isinstance(value, float))
        return f"Evaluation({self.summary['task']}, {self.summary['captures']:,} captures: {', '.join(figures)})"

    @property
    def summary(self) -> dict[str, Any]:
        """The `task`, the counts, and figures such as `ap`, `miou` or `abs_rel`. `classes` has one for each class."""
        return self.outcomes.summary

    @property
    def metric(self) -> str:
        """What `by` and `causes` compare: "recall" for objects, "accuracy" for semantic masks, "abs_rel" for depth."""
        return self.outcomes.metric

    @property
    def notes(self) -> list[str]:
        """What is worth knowing of this evaluation, such as which captures were not scored."""
        return self.scope.notes

    @property
    def fields(self) -> list[str]:
        """The names that `by` takes."""
        return list(self._by_name)

    @cached_property
    def causes(self) -> list[Cause]:
        """The conditions that best explain the misses, the strongest first. Empty if none does beyond chance."""
        return find_causes(self.outcomes, self._fields, self._groups)

    def objects(self) -> pa.Table:
        """Join each true object's result with all that is known of it.

        Returns:
            An Arrow table with a row for each scored object, or for depth each capture: its `row` in the source and
            its key, how the model did on it, and the fields of `Dataset.objects` and `Dataset.metadata`.
        """
        return self._fields.table()

    def by(self, field: str, edges: Sequence[float] | None = None) -> pa.Table:
        """Break the results down by a field.

        Args:
            field: one of `fields`, in any letter case, such as "percent_visible", "distance", "size" or "class".
            edges: for a field of numbers, where one bucket ends and the next begins. By default, round numbers.

        Returns:
            An Arrow table with a row for each bucket: its counts, its `metric` and for objects its AP, each with the
            ends of a 95 % interval, and its `condition` in SQL.

        Raises:
            ArgumentError: there is no such field, or the edges do not ascend.
        """
        if edges is not None:
            edges = coerce("edges", edges.tolist() if isinstance(edges, np.ndarray) else edges, Sequence[float])
            if not all(low < high for low, high in itertools.pairwise([-math.inf, *edges, math.inf])):
                raise ArgumentError(f"'edges' must be finite numbers that ascend, not {list(edges)!r:.80}.")
        return bucket_table(self.outcomes, self._groups, Coded(self._field(coerce("field", field, str))), edges)

    def confusion(self) -> pa.Table:
        """Count what each class was taken for.

        Returns:
            An Arrow table of `true`, `predicted` and the `count` of objects, or for semantic masks of pixels. Null
            is the background: a miss has no `predicted`, and a false prediction no `true`.
        """
        names = [None, *self.outcomes.names]
        rows = [(names[own], names[other], count) for (own, other), count in sorted(self.outcomes.confusion.items())]
        schema = pa.schema({"true": pa.string(), "predicted": pa.string(), "count": pa.int64()})
        return pa.Table.from_pylist([dict(zip(schema.names, row, strict=True)) for row in rows], schema)

    def false_positives(self) -> pa.Table:
        """List the predicted objects from `min_score` on that found none.

        Returns:
            An Arrow table of each one's `row` in the source, `class`, `score` and box, the highest score first.

        Raises:
            ArgumentError: the predictions are semantic masks or depth.
        """
        if not (matches := self.outcomes.matches):
            raise ArgumentError(
                f"Only predicted objects can be false positives, and the task is {self.summary['task']}."
            )
        false = matches.predicted.take(matches.verdicts == UNMATCHED)
        return pa.table(
            {
                ROW: self.scope.given_rows(self.outcomes.rows[false.captures]),
                CLASS: pa.array(self.outcomes.names, pa.string()).take(false.classes),
                "score": false.scores,
                **dict(zip(BOX_FIELDS, false.boxes.T, strict=True)),
            }
        )

    def to_json(self, by: Sequence[str] = ()) -> dict[str, Any]:
        """Return what `gtpipe evaluate --json` prints: the buckets of the fields `by`, or without any the causes."""
        found: dict[str, Any] = {"summary": self.summary, "metric": self.metric}
        if by:
            fields = [self._field(each).name for each in ([by] if isinstance(by, str) else by)]
            found["by"] = {name: self.by(name).to_pylist() for name in fields}
        else:
            found["causes"] = list(map(dataclasses.asdict, self.causes))
        return found | {"confusion": self.confusion().to_pylist(), "notes": self.notes}

    @cached_property
    def _fields(self) -> Fields:
        return Fields(self.outcomes, self.scope, self._workers)

    @cached_property
    def _by_name(self) -> dict[str, Field]:
        return {each.name: each for each in self._fields}

    @cached_property
    def _groups(self) -> Groups:
        keys = pa.table({name: self._fields.of_captures[name] for name in KEYS})
        ids = self.outcomes.described.get("instance_id")
        ids = None if ids is None else np.asarray(ids.fill_null(NO_ID), np.int64)
        return Groups.of(Scenes(self.scope.provenance), keys, self.outcomes.captures, ids)

    def _field(self, typed: str) -> Field:
        if (name := match_name(typed, self._by_name)) is not None:
            return self._by_name[name]
        hint = suggest(typed, self._by_name)
        if not hint.endswith("?"):
            more = ", and more" if len(self.fields) > _MOST_NAMED else ""
            hint = f"Choose from: {', '.join(self.fields[:_MOST_NAMED])}{more}."
        if self.scope.lines and not self.scope.is_exported:
            hint += " An export knows less than its source: give that as the source, and the export with `export=`."
        raise ArgumentError(f"Nothing is known of these objects by the name '{typed}'. {hint}")
