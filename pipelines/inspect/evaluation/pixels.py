"""What semantic masks and depth share: reading the true and the predicted map of each capture."""

from abc import ABC, abstractmethod
from collections.abc import Mapping
from typing import Generic, NamedTuple, TypeVar

import numpy as np

from gtpipe.perception.exporters.common.exporter import Unusable
from gtpipe.perception.exporters.common.trainer_format import Frame
from gtpipe.perception.labels.column_choice import ColumnChooser
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.tensor_column import LazyTensor
from gtpipe.pipelines.inspect.evaluation.columns import PredictedColumn
from gtpipe.pipelines.inspect.evaluation.outcomes import known_captures
from gtpipe.pipelines.inspect.evaluation.reading import DAMAGED, Workers, frames_of
from gtpipe.pipelines.inspect.evaluation.scope import Scope
from gtpipe.sentis.ops.grids import stretched_numpy

_Part = TypeVar("_Part")


class Maps(NamedTuple):
    """A capture, its true map, and its predicted one at that size."""

    frame: Frame
    true: Array
    predicted: Array


class PixelScorer(ABC, Generic[_Part]):
    """Scores the captures a part at a time."""

    def __init__(self, predicted: PredictedColumn, scope: Scope, *choosers: ColumnChooser) -> None:
        self._predicted, self._scope = predicted, scope
        self._schema = scope.schema.select(sorted({name for each in choosers for name in each.used | each.consulted}))
        if predicted.source is not scope.truth:
            predicted.check_frame(scope.truth, can_scale=True)
        self._own_rows = dict(zip(predicted.rows.tolist(), predicted.own_rows.tolist(), strict=True))

    @abstractmethod
    def _true(self, frame: Frame) -> Array | None:
        """A capture's true map, if it has one."""

    def _comparable(self, maps: Maps) -> Maps:
        """The maps as they are to be compared. Raises Unusable if they cannot be."""
        return maps

    @abstractmethod
    def _part(self, captures: Captures, maps: list[Maps]) -> _Part:
        """What these captures add to the score."""

    def _scored(self, workers: Workers) -> tuple[Array, list[_Part]]:
        """The rows that can be scored, and the parts that they make up."""
        rows = self._scope.scored_rows(np.unique(self._predicted.rows), is_complete=True)
        unknown: dict[int, str] = {}

        def score(places: Array) -> _Part | None:
            captures, maps, reasons = self._read(rows[places].tolist())
            unknown.update({int(places[at]): reason for at, reason in reasons.items()})
            return self._part(captures, maps) if maps else None

        parts, damaged = workers.map("Scoring", score, len(rows), self._schema)
        is_known = known_captures(self._scope, rows, unknown | dict.fromkeys(damaged, DAMAGED))
        return rows[is_known], [each for each in parts if each is not None]

    def _read(self, rows: list[int]) -> tuple[Captures, list[Maps], Mapping[int, str]]:
        """Those of these rows of the truth that can be scored, their maps, and by their places why others cannot."""
        name, captures = self._predicted.column.name, self._scope.truth.read(rows, list(self._schema))
        tensors = self._predicted.source.read([self._own_rows[row] for row in rows], [name]).tensors[name]
        maps, reasons = {}, {}
        for at, (frame, tensor) in enumerate(zip(frames_of(self._schema, captures), tensors, strict=True)):
            try:
                maps[at] = self._maps(frame, tensor)
            except Unusable as reason:
                reasons[at] = str(reason)
        return captures.take(list(maps)) if reasons else captures, list(maps.values()), reasons

    def _maps(self, frame: Frame, tensor: LazyTensor | None) -> Maps:
        if tensor is None or not all(tensor.shape):
            raise Unusable("it has no prediction")
        if (true := self._true(frame)) is None:
            raise Unusable("it has no true map")
        predicted = tensor.read() if tensor.shape == true.shape else stretched_numpy(tensor.read(), true)
        return self._comparable(Maps(frame, true, predicted))

    def _maps_in(self, row: int) -> Maps:
        """Those of a row that was scored."""
        _, (maps,), _ = self._read([int(row)])
        return maps
