"""Scoring semantic masks: mIoU, and for each object the share of its pixels that get the right class."""

import dataclasses
from collections import Counter
from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError
from gtpipe.perception.exporters.common.dense_labels import ClassMasks
from gtpipe.perception.exporters.common.trainer_format import Frame
from gtpipe.perception.labels.boxes import Detections
from gtpipe.perception.labels.detections import Detector
from gtpipe.perception.labels.id_maps import looked_up
from gtpipe.perception.labels.keys import first_places, object_keys
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import match_name
from gtpipe.pipelines.inspect.evaluation.class_names import ClassNames
from gtpipe.pipelines.inspect.evaluation.columns import PredictedColumn
from gtpipe.pipelines.inspect.evaluation.instances import SEMANTIC, Instances
from gtpipe.pipelines.inspect.evaluation.outcomes import Outcomes, described
from gtpipe.pipelines.inspect.evaluation.pixels import Maps, PixelScorer
from gtpipe.pipelines.inspect.evaluation.reading import Workers, by_capture, detections_by_size
from gtpipe.pipelines.inspect.evaluation.scope import Scope
from gtpipe.pipelines.inspect.evaluation.truth import chooser_for

_BACKGROUND = "background"


class _Segmented(NamedTuple):
    """What some captures add to the score."""

    confusion: Counter[tuple[int, int]]
    objects: Instances
    accuracies: Array
    sizes: Array


class SemanticScorer(PixelScorer[_Segmented]):
    """Classes go by their places among the truth's, from 1. The background is 0, and no known class is -1."""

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
        return self._masks.of(frame)

    def _true_places(self, numbers: Array) -> Array:
        return np.where(numbers < 0, -1, np.searchsorted([0, *self._classes.by_number], numbers))

    def _predicted_places(self, distinct: Array) -> Array:
        names = self._classes.names

        def is_class(id_: int) -> bool:
            if id_ not in self._table:
                return id_ > 0
            return self._table[id_].casefold() != _BACKGROUND or match_name(_BACKGROUND, names) is not None

        ids = list(filter(is_class, distinct.tolist()))
        found = self._class_names.places(ids, self._table, names, self._predicted.place)
        return np.array([found.get(id_, -1) + 1 for id_ in distinct.tolist()])  # an ignored class is background

    def _places(self, true: Array, predicted: Array) -> tuple[Array, Array]:
        return looked_up(true, self._true_places), looked_up(predicted, self._predicted_places)

    def _part(self, captures: Captures, maps: list[Maps]) -> _Segmented:
        sizes, groups, runs = np.array([each.true.shape for each in maps]), [], []
        for rows, found in detections_by_size(self._detector, captures, sizes):
            areas = np.zeros(len(found))
            for at, (row, own) in enumerate(zip(rows.tolist(), by_capture(found), strict=True)):
                frame, true, predicted = maps[row]
                ids = np.zeros_like(true)
                # Where the objects are unknown, the pixels still count.
                if at not in found.unknown and len(own) and (mask := found.mask(at)):
                    frame.check_size("its instance mask", mask.ids.shape)
                    ids, (areas[own], _) = mask.ids, mask.measure(found.mask_ids[own])
                runs.append(_joint_runs(true, predicted, ids, row))
            groups.append(self._objects(found, rows, areas))
        true, predicted, keys, lengths = map(np.concatenate, zip(*runs, strict=True))
        true, predicted = self._places(true, predicted)
        count, is_known = len(self._classes.names) + 1, true >= 0
        pixels = np.bincount(true[is_known] * count + predicted[is_known], lengths[is_known])
        confusion = Counter({divmod(pair, count): int(pixels[pair]) for pair in np.flatnonzero(pixels).tolist()})

        objects = Instances.concatenate([each for each, _ in groups])
        distinct, own = np.unique(np.concatenate([each for _, each in groups]), return_inverse=True)
        owners = first_places(distinct, keys) + 1
        painted, right = (
            np.bincount(owners, lengths * flags, len(distinct) + 1)[own + 1]
            for flags in (true > 0, (true > 0) & (true == predicted))
        )
        kept = np.flatnonzero((painted > 0) & (objects.areas > 0))
        kept = kept[np.argsort(objects.captures[kept], kind="stable")]
        return _Segmented(confusion, objects.take(kept), right[kept] / painted[kept], sizes)

    def _objects(self, found: Detections, rows: Array, areas: Array) -> tuple[Instances, Array]:
        """The objects that were found in these rows, and the keys that their pixels have."""
        classes = np.searchsorted(list(self._detector.classes.by_number), found.classes)
        objects = Instances(rows[found.owners], classes, found.boxes, areas, ids=found.ids)
        return objects, object_keys(objects.captures, found.mask_ids)

    def score(self, workers: Workers) -> Outcomes:
        rows, parts = self._scored(workers)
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
        firsts = np.cumsum([0, *(len(part.sizes) for part in parts[:-1])])
        objects = Instances.concatenate(
            [
                dataclasses.replace(part.objects, captures=part.objects.captures + first)
                for first, part in zip(firsts, parts, strict=True)
            ]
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
            described(objects, self._detector.classes.names, np.concatenate([part.sizes for part in parts])),
            {"accuracy": pa.array(accuracies)},
            "accuracy",
            accuracies,
            1 - accuracies,
            confusion,
            maps=lambda capture: self._places(*self._maps_in(rows[capture])[1:]),
        )


def _joint_runs(true: Array, predicted: Array, ids: Array, row: int) -> tuple[Array, Array, Array, Array]:
    """For each run of pixels in which no map changes: the two classes, the object's key, and the length."""
    true, predicted, ids = true.ravel(), predicted.ravel(), ids.ravel()
    changes = (true[1:] != true[:-1]) | (predicted[1:] != predicted[:-1]) | (ids[1:] != ids[:-1])
    edges = np.concatenate([[0], np.flatnonzero(changes) + 1, [len(true)]])
    starts = edges[:-1]
    return true[starts], predicted[starts], object_keys(np.full(len(starts), row), ids[starts]), edges[1:] - starts
