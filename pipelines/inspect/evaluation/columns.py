"""Predictions in a dataset's column: of the source itself, or of another dataset with the same keys."""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column, Schema, only
from gtpipe.perception.views.subset import Subset
from gtpipe.pipelines.inspect.evaluation import history
from gtpipe.pipelines.inspect.evaluation.instances import Predictions
from gtpipe.pipelines.inspect.evaluation.reading import ROWS_AT_ONCE, FrameSizes
from gtpipe.pipelines.inspect.evaluation.scope import Scope

_SCORED = kinds.DETECTIONS, kinds.SEMANTIC, kinds.DEPTH, kinds.RANGE, kinds.BOXES2D
FORMS = "Give COCO results, a dataset, or what Ultralytics writes with save_json=True, or save_txt=True save_conf=True."


@dataclass(frozen=True)
class PredictedColumn:
    """A column of predictions, and the capture that each of its rows is for."""

    source: Source
    column: Column
    place: str
    own_rows: Array
    rows: Array
    """For each of `own_rows`, the row of the truth."""

    @classmethod
    def of_truth(cls, scope: Scope, name: str) -> "PredictedColumn":
        """Take a column of the source, which then no longer counts as truth."""
        column, rows = _checked(scope.schema.find(name)), np.flatnonzero(scope.places >= 0)
        scope.set_aside(column.name)
        return cls(scope.truth, column, f"The column '{column.name}'", rows, rows)

    @classmethod
    def of_other(cls, scope: Scope, other: Subset, name: str | None) -> "PredictedColumn":
        """Take a column of another dataset."""
        column = _checked(other.schema.find(name)) if name else _likeliest(other.schema)
        place = f"The column '{column.name}' of {next(iter(other.whole.roots), 'the predictions')}"
        if run := history.other_run(other.whole.provenance, scope.provenance):
            raise ArgumentError(
                f"{place} was made from another run called '{run}' than the source's. "
                "Give the source that the model ran on."
            )
        own_rows = np.unique(other.row_array())
        return cls(other.whole, column, place, own_rows, scope.rows_of_keys(other.whole, own_rows, place))

    def check_frame(self, truth: Source, can_scale: bool) -> None:
        """Raise if steps have moved the predictions or the truth apart, in a way that scaling does not undo."""
        history.check_same_frames(self.place, self.column.name, self.source.provenance, truth.provenance, can_scale)

    def objects(self, truth: Source, are_classes_listed: bool) -> Predictions:
        """Read a column of boxes."""
        name, frame = self.column.name, FrameSizes(self.source.schema, self.column)
        subset = Subset(self.source, self.own_rows)
        objects = Objects.of(subset.records(self.source.schema.select([name]))[name])
        boxes, are_fractions = objects.boxes.astype(float).reshape(-1, 4), False
        if self.source is not truth and len(subset):
            sizes = np.concatenate([frame.of(each) for each in subset.read(frame.columns, ROWS_AT_ONCE)])
            are_fractions = bool(sizes.any() and sizes[objects.owners].all())
            self.check_frame(truth, can_scale=are_fractions)
            if are_fractions:
                boxes = boxes / np.tile(sizes[objects.owners, ::-1], 2)
        numbers, names = self._classes(objects, are_classes_listed)
        has_scores = "score" in objects.items.type.names and objects.items.field("score").null_count < objects.count
        return Predictions(
            self.place,
            self.rows[objects.owners],
            numbers,
            objects["score"].astype(float) if has_scores else None if objects.count else np.zeros(0),
            boxes,
            first_class=0,
            named=self.rows[~objects.is_null],
            is_complete=True,
            names=names,
            are_fractions=are_fractions,
        )

    def _classes(self, objects: Objects, are_listed: bool) -> tuple[Array, dict[int, str]]:
        """A number for each object's class, and the names of those numbers, which are unknown if any is."""
        names = objects.names(self.column)
        # For a model that names no class, the step `detections` writes the numbers as names.
        are_numbers = self.column.labels and all(name == str(id_) for id_, name in self.column.labels.items())
        if not (names.null_count or (are_listed and are_numbers)):
            encoded: pa.DictionaryArray = pc.dictionary_encode(names)
            return encoded.indices.to_numpy().astype(np.int64), dict(enumerate(encoded.dictionary.to_pylist()))
        if objects.items.field("label_id").null_count:
            raise DataError(f"{self.place} has an object with no class. Give each a 'label' or a 'label_id'.")
        return objects["label_id"].astype(np.int64), {}


def _checked(column: Column) -> Column:
    if column.kind not in _SCORED or (column.is_tensor and column.rank != 2):
        raise ArgumentError(
            f"The column '{column.name}' is of the kind {column.kind.name}, and predictions are of one of these: "
            f"{', '.join(kind.name for kind in _SCORED)}. Say what it holds with `kinds=` when you write it."
        )
    return column


def _likeliest(schema: Schema) -> Column:
    """The detections, or else the one column that could be a model's."""
    found = schema.of_kind(kinds.DETECTIONS) or schema.of_kind(*_SCORED)
    if not (column := only(found, "Say which holds the predictions with `column=`.")):
        raise DataError(f"The predictions have no column of these kinds: {', '.join(map(str, _SCORED))}. {FORMS}")
    return _checked(column)
