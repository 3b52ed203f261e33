"""Scoring depth: AbsRel, δ1 and RMSE for each capture, over the pixels that show a surface."""

import math
from collections.abc import Sequence

import numpy as np
import pyarrow as pa

from gtpipe._jit import kernel
from gtpipe.perception.exporters.common.dense_labels import Depths
from gtpipe.perception.exporters.common.exporter import Unusable
from gtpipe.perception.exporters.common.trainer_format import Frame
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.evaluation.columns import PredictedColumn
from gtpipe.pipelines.inspect.evaluation.instances import DEPTH
from gtpipe.pipelines.inspect.evaluation.outcomes import Outcomes
from gtpipe.pipelines.inspect.evaluation.pixels import Maps, PixelScorer
from gtpipe.pipelines.inspect.evaluation.reading import Workers
from gtpipe.pipelines.inspect.evaluation.scope import Scope
from gtpipe.pipelines.inspect.evaluation.truth import chooser_for

_DELTA = 1.25
_FIGURES = "abs_rel", "delta1", "rmse"


class DepthScorer(PixelScorer[Array]):
    """Compares metres along the optical axis, with 0 for no surface."""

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

    def _comparable(self, maps: Maps) -> Maps:
        frame, true, predicted = maps
        if not true.any():
            raise Unusable("its depth shows no surface")
        if self._predicted.column.kind == kinds.RANGE:
            if not (camera := Camera.of(frame[self._depths.camera])).has_rays:
                raise Unusable("it has no camera by which the predicted range could become depth")
            predicted = camera.depth_from_range(*camera.image_rays(*predicted.shape), predicted)
        # Where there is a surface, a prediction of none is as wrong as 0 metres.
        predicted = np.where(np.isfinite(predicted) & (predicted > 0), predicted, 0)
        if self._align and (both := (true > 0) & (predicted > 0)).any():
            predicted = predicted * (np.median(true[both]) / np.median(predicted[both]))
        return Maps(frame, true.astype(np.float32, copy=False), predicted.astype(np.float32, copy=False))

    def _part(self, captures: Captures, maps: list[Maps]) -> Array:
        return np.array([_figures(each.true.ravel(), each.predicted.ravel()) for each in maps])

    def score(self, workers: Workers) -> Outcomes:
        rows, parts = self._scored(workers)
        figures = dict(zip(_FIGURES, np.concatenate(parts).T, strict=True))
        return Outcomes(
            {"task": DEPTH, "captures": len(rows), **{name: float(each.mean()) for name, each in figures.items()}},
            names=(),
            rows=rows,
            captures=np.arange(len(rows)),
            described={},
            results={name: pa.array(each) for name, each in figures.items()},
            metric="abs_rel",
            values=figures["abs_rel"],
            losses=figures["abs_rel"],
            confusion={},
            maps=lambda capture: self._maps_in(rows[capture])[1:],
        )


@kernel("UniTuple(float64, 3)(float32[::1], float32[::1])")
def _figures(true: Array, predicted: Array) -> tuple[float, float, float]:
    """`_FIGURES` in one pass. At least one pixel shows a surface."""
    count, close, relative, squared = 0, 0, 0.0, 0.0
    for at in range(len(true)):
        own, other = np.float64(true[at]), np.float64(predicted[at])
        if own > 0:
            count += 1
            close += int((other < _DELTA * own) & (own < _DELTA * other))
            relative += abs(other - own) / own
            squared += (other - own) ** 2
    return relative / count, close / count, math.sqrt(squared / count)
