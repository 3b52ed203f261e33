"""Scoring predictions for each pixel: semantic masks and depth."""

import dataclasses
from abc import ABC, abstractmethod
from collections import Counter
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeVar

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError
from gtpipe.perception.exporters.common.dense_labels import ClassMasks, Depths
from gtpipe.perception.exporters.common.exporter import Unusable
from gtpipe.perception.exporters.common.trainer_format import Frame
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.labels.column_choice import ColumnChooser
from gtpipe.perception.labels.detections import Detector
from gtpipe.perception.labels.id_maps import looked_up
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import match_name
from gtpipe.pipelines.inspect.evaluation.class_names import ClassNames, UnknownClassError
from gtpipe.pipelines.inspect.evaluation.columns import PredictedColumn
from gtpipe.pipelines.inspect.evaluation.instances import DEPTH, SEMANTIC, Instances
from gtpipe.pipelines.inspect.evaluation.outcomes import Outcomes, described, known_captures
from gtpipe.pipelines.inspect.evaluation.reading import DAMAGED, Workers, frames_of
from gtpipe.pipelines.inspect.evaluation.scope import Scope
from gtpipe.pipelines.inspect.evaluation.truth import chooser_for

_Result = TypeVar("_Result")
_DELTA = 1.25
_BACKGROUND = "background"


class _PixelScorer(ABC):
    """Reads the true and the predicted map of each capture."""

    def __init__(self, predicted: PredictedColumn, scope: Scope, *choosers: ColumnChooser) -> None:
        self._predicted, self._scope = predicted, scope
        self._schema = scope.schema.select(sorted({name for each in choosers for name in each.used | each.consulted}))
        if predicted.source is not scope.truth:
            predicted.check_frame(scope.truth, can_scale=True)
        self._own_rows = dict(zip(predicted.rows.tolist(), predicted.own_rows.tolist(), strict=True))

    @abstractmethod
    def _true(self, frame: Frame) -> Array | None:
        """A capture's true map, if it has one."""

    @abstractmethod
    def _comparable(self, frame: Frame, predicted: Array, true: Array) -> Array:
        """A predicted map with values that mean what the truth's do."""

    def _read(self, row: int) -> tuple[Frame, Array, Array]:
        """A capture, its true map and its predicted one at that size. Raises Unusable if it lacks one."""
        name = self._predicted.column.name
        (tensor,) = self._predicted.source.read([self._own_rows[row]], [name]).tensors[name]
        if tensor is None or not all(tensor.shape):
            raise Unusable("it has no prediction")
        (frame,) = frames_of(self._schema, self._scope.truth.read([row], list(self._schema)))
        if (true := self._true(frame)) is None:
            raise Unusable("it has no true map")
        return frame, true, _resized(tensor.read(), true.shape)

    def _scored(
        self, function: Callable[[Frame, Array, Array], _Result], workers: Workers
    ) -> tuple[Array, list[_Result]]:
        """The rows that can be scored, and what the function gives for the frame and the two maps of each."""
        rows = self._scope.scored_rows(np.unique(self._predicted.rows), is_complete=True)

        def score(places: Array) -> _Result | str:
            try:
                frame, true, predicted = self._read(int(rows[places[0]]))
                return function(frame, true, self._comparable(frame, predicted, true))
            except Unusable as reason:
                return str(reason)
            except DataError as error:
                if isinstance(error, UnknownClassError) or not workers.skips_damage:
                    raise
                return DAMAGED

        results = list(workers.map("Scoring", score, self._schema, len(rows), at_once=1))
        unknown = {at: each for at, each in enumerate(results) if isinstance(each, str)}
        return rows[known_captures(self._scope, rows, unknown)], [each for each in results if not isinstance(each, str)]

    def _maps_of(self, rows: Array) -> Callable[[int], tuple[Array, Array]]:
        def maps(capture: int) -> tuple[Array, Array]:
            frame, true, predicted = self._read(int(rows[capture]))
            return true, self._comparable(frame, predicted, true)

        return maps


def _resized(values: Array, size: tuple[int, ...]) -> Array:
    """The map at another size, with each pixel taken from the nearest."""
    if values.shape == size:
        return values
    rows, columns = (
        ((np.arange(new) + 0.5) * old / new).astype(int) for old, new in zip(values.shape, size, strict=True)
    )
    return np.asarray(values[rows][:, columns])


class _Segmented(NamedTuple):
    """What one capture adds to the score of semantic masks."""

    confusion: dict[tuple[int, int], int]
    objects: Instances
    accuracies: Array
    size: tuple[int, int]


class SemanticScorer(_PixelScorer):
    """Gives mIoU, and for each object the share of its pixels that have the right class."""

    def __init__(self, predicted: PredictedColumn, scope: Scope, picks: Sequence[str], class_names: ClassNames) -> None:
        chooser = chooser_for(scope, picks)
        self._masks, self._class_names = ClassMasks(chooser), class_names
        if self._masks.classes is None:
            raise chooser.lack("a semantic mask, or an instance mask and its list")
        self._classes = self._masks.classes
        # A picked semantic mask would turn the objects into its regions, of which nothing else is known.
        has_instances = bool(scope.schema.of_kind(kinds.INSTANCE))
        others = [each for each in picks if not (has_instances and scope.schema.find(each).kind == kinds.SEMANTIC)]
        for_objects = chooser_for(scope, others)
        self._detector = Detector(for_objects, 1, needs_masks=True)
        super().__init__(predicted, scope, chooser, for_objects)
        true = [each.labels for each in self._schema.of_kind(kinds.SEMANTIC)]
        true = true or [each.labels for each in self._schema.of_kind(kinds.INSTANCES)]
        self._table = predicted.column.labels or class_names.listed(1) or (true[0] if len(true) == 1 else {})

    def _true(self, frame: Frame) -> Array | None:
        if (numbers := self._masks.of(frame)) is None:
            return None
        known = [0, *self._classes.by_number]
        return looked_up(numbers, lambda distinct: np.where(distinct < 0, -1, np.searchsorted(known, distinct)))

    def _comparable(self, frame: Frame, predicted: Array, true: Array) -> Array:
        names = self._classes.names

        def is_class(id_: int) -> bool:
            if id_ not in self._table:
                return id_ > 0
            return self._table[id_].casefold() != _BACKGROUND or match_name(_BACKGROUND, names) is not None

        def places(distinct: Array) -> Array:
            ids = list(filter(is_class, distinct.tolist()))
            found = self._class_names.places(ids, self._table, names, self._predicted.place)
            return np.array([found.get(id_, -1) + 1 for id_ in distinct.tolist()])  # an ignored class is background

        return looked_up(predicted, places)

    def _capture(self, frame: Frame, true: Array, predicted: Array) -> _Segmented:
        is_known, count = true >= 0, len(self._classes.names) + 1
        pixels = np.bincount(true[is_known] * count + predicted[is_known])
        confusion = {divmod(pair, count): int(pixels[pair]) for pair in np.flatnonzero(pixels).tolist()}
        found = frame.detections(self._detector)
        areas, counts, right = np.zeros(len(found)), np.zeros(len(found), np.intp), np.zeros(len(found), np.intp)
        if (mask := found.mask(0)) and len(found):
            ids = np.unique(found.mask_ids)
            # Each pixel's place among the ids, or one beyond them.
            owners = looked_up(mask.ids, lambda own: np.where(np.isin(own, ids), np.searchsorted(ids, own), len(ids)))
            own, is_painted = np.searchsorted(ids, found.mask_ids), true > 0
            counts = np.bincount(owners[is_painted], minlength=len(ids))[own]
            right = np.bincount(owners[is_painted & (true == predicted)], minlength=len(ids))[own]
            areas = mask.measure(found.mask_ids)[0].astype(float)
        classes = np.searchsorted(list(self._detector.classes.by_number), found.classes)
        objects = Instances(found.owners, classes, found.boxes, areas, ids=found.ids)
        return _Segmented(confusion, objects.take(counts > 0), right[counts > 0] / counts[counts > 0], frame.size)

    def score(self, workers: Workers) -> Outcomes:
        rows, parts = self._scored(self._capture, workers)
        confusion, true, predicted = Counter[tuple[int, int]](), Counter[int](), Counter[int]()
        for part in parts:
            confusion.update(part.confusion)
        for (own, other), pixels in confusion.items():
            true[own] += pixels
            predicted[other] += pixels
        unions = {at: true[at] + predicted[at] - confusion[at, at] for at in sorted({*true, *predicted})}
        ious = {self._classes.names[at - 1]: confusion[at, at] / union for at, union in unions.items() if at}
        if not true.keys() - {0}:
            raise DataError(f"The {len(rows):,} scored captures show only background, so mIoU is not defined.")
        objects = Instances.concatenate(
            [dataclasses.replace(part.objects, captures=part.objects.captures + at) for at, part in enumerate(parts)]
        )
        summary: dict[str, Any] = {"task": SEMANTIC, "captures": len(rows), "objects": len(objects)}
        summary |= {"miou": float(np.mean(list(ious.values())))}
        summary |= {"background_iou": confusion[0, 0] / unions[0] if 0 in unions else None}
        summary |= {"pixel_accuracy": sum(confusion[at, at] for at in true) / true.total(), "classes": ious}
        accuracies = np.concatenate([part.accuracies for part in parts])
        return Outcomes(
            summary,
            self._classes.names,
            rows,
            objects.captures,
            described(objects, self._detector.classes.names, np.array([part.size for part in parts])),
            {"accuracy": pa.array(accuracies)},
            "accuracy",
            accuracies,
            1 - accuracies,
            confusion,
            maps=self._maps_of(rows),
        )


class DepthScorer(_PixelScorer):
    """Gives AbsRel, RMSE and δ1 for each capture, over the pixels that show a surface."""

    def __init__(self, predicted: PredictedColumn, scope: Scope, picks: Sequence[str], align: bool) -> None:
        chooser = chooser_for(scope, picks)
        self._depths, self._align = Depths(chooser, as_points=predicted.column.kind == kinds.RANGE), align
        if not self._depths.columns:
            chooser.refuse_stale(kinds.DEPTH, kinds.RANGE)
            raise chooser.lack("depth, or range and the camera")
        chooser.check_picks_are_used()
        super().__init__(predicted, scope, chooser)

    def _true(self, frame: Frame) -> Array | None:
        return self._depths.of(frame)

    def _comparable(self, frame: Frame, predicted: Array, true: Array) -> Array:
        if self._predicted.column.kind == kinds.RANGE:
            if not (camera := Camera.of(frame[self._depths.camera])).has_rays:
                raise Unusable("it has no camera by which the predicted range could become depth")
            predicted = camera.depth_from_range(*camera.image_rays(*predicted.shape), predicted)
        # Where there is a surface, a prediction of none is as wrong as 0 metres.
        predicted = np.where(np.isfinite(predicted) & (predicted > 0), predicted, 0)
        if self._align and (both := (true > 0) & (predicted > 0)).any():
            return np.asarray(predicted * (np.median(true[both]) / np.median(predicted[both])))
        return predicted

    @staticmethod
    def _capture(frame: Frame, true: Array, predicted: Array) -> tuple[float, float, float]:
        true, predicted = true[true > 0].astype(float), predicted[true > 0].astype(float)
        if not len(true):
            raise Unusable("its depth shows no surface")
        is_close = (predicted < _DELTA * true) & (true < _DELTA * predicted)
        errors = np.abs(predicted - true)
        return float(np.mean(errors / true)), float(is_close.mean()), float(np.sqrt(np.mean(errors**2)))

    def score(self, workers: Workers) -> Outcomes:
        rows, parts = self._scored(self._capture, workers)
        figures = dict(zip(("abs_rel", "delta1", "rmse"), np.array(parts).T, strict=True))
        summary = {"task": DEPTH, "captures": len(rows), **{name: float(each.mean()) for name, each in figures.items()}}
        results, errors = {name: pa.array(each) for name, each in figures.items()}, figures["abs_rel"]
        captures = np.arange(len(rows))
        return Outcomes(
            summary, (), rows, captures, {}, results, "abs_rel", errors, errors, {}, maps=self._maps_of(rows)
        )
