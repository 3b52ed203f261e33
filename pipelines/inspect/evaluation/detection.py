"""Scoring predicted objects: their boxes, masks or keypoints."""

import dataclasses
import warnings
from collections import Counter
from collections.abc import Sequence
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError, DataError, GtpipeWarning
from gtpipe.perception.io.source_files import Damage
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.evaluation import matching, mismatch
from gtpipe.pipelines.inspect.evaluation.class_names import IGNORED_CLASS, ClassNames
from gtpipe.pipelines.inspect.evaluation.instances import BOXES, KEYPOINTS, MASKS, Instances, Predictions
from gtpipe.pipelines.inspect.evaluation.matching import IGNORED, THRESHOLDS, UNMATCHED, Matcher
from gtpipe.pipelines.inspect.evaluation.options import ScoringOptions
from gtpipe.pipelines.inspect.evaluation.outcomes import Matches, Outcomes, described, known_captures
from gtpipe.pipelines.inspect.evaluation.reading import Workers
from gtpipe.pipelines.inspect.evaluation.scope import Scope
from gtpipe.pipelines.inspect.evaluation.truth import TruthReader

_COCO_JOINTS = 17


def score_objects(
    stated: Predictions, scope: Scope, options: ScoringOptions, class_names: ClassNames, workers: Workers
) -> Outcomes:
    """Match the predictions with the truth's objects."""
    task, level = _task(stated, scope, options.task), _level(options.iou)
    reader = TruthReader(scope, options.pick, task)
    table = class_names.listed(stated.first_class) if not stated.names else stated.names
    if table is None:
        table = reader.numbered(stated.first_class) if stated.names is None else {}
    distinct, inverse = np.unique(stated.numbers, return_inverse=True)
    places = class_names.places(distinct.tolist(), table, reader.names, stated.place)
    classes = np.array([places[number] for number in distinct.tolist()], np.int64)[inverse]
    if len(classes) and (classes == IGNORED_CLASS).all():
        raise DataError(
            f"None of the predicted classes, such as '{table[distinct[0]]}', is among the truth's, such as "
            f"'{next(iter(reader.names), '')}'. Match them with `rename='theirs=ours'`."
        )

    rows = scope.scored_rows(stated.named, stated.is_complete, options.saw_all)
    if not len(rows):
        raise DataError(f"{stated.place} is null in every capture, so there is nothing to score.")
    everything, sizes, unknown = reader.read(rows, workers)
    is_known = known_captures(scope, rows, unknown)
    everything = dataclasses.replace(everything, captures=(np.cumsum(is_known) - 1)[everything.captures])
    rows, sizes = rows[is_known], sizes[is_known]
    is_counted = matching.counted(everything)
    if not is_counted.any():
        raise DataError(f"The {len(rows):,} scored captures have no object with {task}, so AP is not defined.")
    # Crowds go last, so that an object has the same place with and without them.
    everything = everything.take(np.argsort(~is_counted, kind="stable"))
    truth = everything.take(np.arange(np.count_nonzero(is_counted)))
    kept = np.flatnonzero((classes != IGNORED_CLASS) & np.isin(stated.rows, rows))
    predicted = _in_pixels(stated, kept, task, np.searchsorted(rows, stated.rows[kept]), classes[kept], sizes)
    assert predicted.scores is not None
    if not options.saw_all:
        mismatch.check_captures(stated, scope, rows[np.unique(truth.captures)])
    mismatch.check_scale(stated.place, truth, predicted)

    matcher = Matcher(task, sizes, _sigmas(options.sigmas, truth, predicted, scope))
    figures, of_class = matcher.summary(everything, predicted)
    partners = matcher.matches(everything, predicted)
    least = options.min_score
    min_score = _best_score(predicted.scores, partners[level], len(truth)) if least is None else least
    verdicts = np.where(predicted.scores >= min_score, partners[level], IGNORED)
    is_found = np.isin(np.arange(len(truth)), verdicts)
    others, confusion = _confusion(matcher, truth, predicted, verdicts, level)
    # An export fixes the numbers, except that Ultralytics' JSON has counted YOLO's classes from both 0 and 1.
    are_fixed = scope.lines and not (scope.truth.format == "yolo" and stated.first_class)
    if not (stated.names or options.classes is not None or are_fixed):
        mismatch.check_classes(stated.place, confusion, reader.names)
    if len(predicted):
        mismatch.warn_if_nothing_matches(stated.place, scope, figures["ap50"])

    judged = int(np.count_nonzero(verdicts != IGNORED))
    summary: dict[str, Any] = {"task": task, "captures": len(rows), "objects": len(truth)}
    summary |= {"predictions": len(predicted), **figures}
    summary |= {"iou": round(float(THRESHOLDS[level]), 2), "min_score": float(min_score)}
    summary |= {"recall": float(is_found.mean()), "precision": int(is_found.sum()) / judged if judged else None}
    summary["classes"] = {reader.names[place]: ap for place, ap in of_class.items()}
    results = {
        "found": pa.array(is_found),
        **_of_best_match(partners, level, predicted.scores, len(truth)),
        "confused_with": pa.array(reader.names, pa.string()).take(pa.array(others, mask=others < 0)),
    }
    return Outcomes(
        summary,
        reader.names,
        rows,
        truth.captures,
        described(truth, reader.names, sizes),
        results,
        "recall",
        is_found.astype(float),
        1.0 - is_found,
        confusion,
        matches=Matches(truth, predicted, partners, verdicts),
    )


def _task(stated: Predictions, scope: Scope, asked: str | None) -> str:
    predicted = {KEYPOINTS: stated.keypoints is not None, MASKS: stated.masks is not None, BOXES: True}
    if asked:
        if len(stated.rows) and not predicted[asked]:
            raise ArgumentError(f"{stated.place} has no {asked}. Leave out `task=`.")
        return asked
    schema = scope.schema
    labelled = {KEYPOINTS: schema.of_kind(kinds.KEYPOINTS), MASKS: schema.of_kind(*kinds.IDS), BOXES: True}
    task = next(name for name, is_there in predicted.items() if is_there and labelled[name])
    if task != BOXES:
        scope.notes.append(f"These are the figures of the {task}. `task='boxes'` gives those of the boxes.")
    return task


def _level(iou: float) -> int:
    """The place of an IoU among COCO's thresholds."""
    if not len(places := np.flatnonzero(np.isclose(THRESHOLDS, iou))):
        raise ArgumentError(f"`iou=` must be one of COCO's thresholds, 0.5, 0.55 and so on to 0.95, not {iou:g}.")
    return int(places[0])


def _in_pixels(stated: Predictions, kept: Array, task: str, captures: Array, classes: Array, sizes: Array) -> Instances:
    """The kept predictions, in the order in which COCO takes them: by score, then by capture, then as given."""
    sizes, boxes = sizes[captures], stated.boxes[kept]
    points = None if stated.keypoints is None else stated.keypoints[kept]
    if (stated.are_fractions or task == MASKS) and not sizes.all():
        raise DataError(f"{stated.place} needs the size of each frame, but a capture has no image and no camera.")
    if stated.are_fractions:
        boxes = boxes * np.tile(sizes[:, ::-1], 2)
        points = None if points is None else points * sizes[:, None, ::-1]
    lacks_box, areas, masks = np.isnan(boxes[:, 0]), boxes[:, 2] * boxes[:, 3], np.full(len(kept), None)
    if stated.masks:
        for at in np.flatnonzero(lacks_box | (task == MASKS)).tolist():
            try:
                masks[at] = stated.masks(int(kept[at]), tuple(sizes[at].tolist()))
                area = matching.area_of(masks[at])
            except Damage as damage:
                raise DataError(
                    f"{stated.place}: prediction {kept[at]} cannot be used, since {damage}. "
                    "If the model ran on an export with other sizes, give that with `export=`."
                ) from None
            if lacks_box[at]:
                boxes[at], areas[at] = matching.library().mask.toBbox(masks[at]), area
    elif points is not None:
        boxes[lacks_box] = np.hstack([points.min(axis=1), np.ptp(points, axis=1)])[lacks_box]
        areas = boxes[:, 2] * boxes[:, 3]
    if stated.scores is None:
        message = "has no scores, so AP depends on the order of the predictions"
        warnings.warn(f"{stated.place} {message}. Ultralytics needs save_conf=True.", GtpipeWarning, stacklevel=6)
    scores = np.ones(len(kept)) if stated.scores is None else stated.scores[kept]
    is_sound = np.isfinite(boxes).all(axis=1) & (boxes[:, 2:] >= 0).all(axis=1) & np.isfinite(scores)
    if not (is_sound := is_sound & (points is None or np.isfinite(points).all(axis=(1, 2)))).all():
        raise DataError(
            f"{stated.place}: prediction {kept[is_sound.argmin()]} has a number that is not finite, or a negative "
            "side. A box is x, y, width and height."
        )
    if task == KEYPOINTS:
        points = np.zeros((0, 0, 3)) if points is None else np.dstack([points, np.ones(points.shape[:2])])
    predicted = Instances(
        captures,
        classes,
        boxes,
        areas,
        scores,
        masks=masks if task == MASKS else None,
        keypoints=points if task == KEYPOINTS else None,
    )
    return predicted.take(np.lexsort([captures, -scores]))


def _sigmas(
    given: Sequence[float] | str | None, truth: Instances, predicted: Instances, scope: Scope
) -> Sequence[float] | None:
    """Each joint's sigma, or None for COCO's own."""
    if truth.keypoints is None or predicted.keypoints is None:
        return None
    joints = truth.keypoints.shape[1]
    if len(predicted) and predicted.keypoints.shape[1] != joints:
        raise DataError(
            f"The predictions have {predicted.keypoints.shape[1]} joints and the truth has {joints}. "
            "Give the export that the model was trained on with `export=`, or score the boxes with `task='boxes'`."
        )
    if given is None:
        if joints == _COCO_JOINTS:
            return None
        scope.notes.append(f"Each joint's OKS sigma is 1/{joints}, as in Ultralytics. `sigmas=` gives others.")
        return [1 / joints] * joints
    try:
        sigmas = [float(each) for each in given.split(",")] if isinstance(given, str) else list(map(float, given))
    except (TypeError, ValueError):
        sigmas = list(coerce("sigmas", given, Sequence[float]))  # which says what is wrong
    if len(sigmas) not in (1, joints) or not all(0 < each < np.inf for each in sigmas):
        raise ArgumentError(f"`sigmas=` takes a number above 0 for each of the {joints} joints, or one for all.")
    return sigmas if len(sigmas) == joints else [sigmas[0]] * joints


def _best_score(scores: Array, partners: Array, objects: int) -> float:
    """The least score at which F1 is highest. `scores` fall."""
    if not len(scores):
        return 0.0
    f1 = np.cumsum(partners >= 0) / (np.cumsum(partners != IGNORED) + objects)
    is_last_of_its_score = np.append(scores[1:] != scores[:-1], True)
    return float(scores[is_last_of_its_score][::-1][f1[is_last_of_its_score][::-1].argmax()])


def _of_best_match(partners: Array, level: int, scores: Array, objects: int) -> dict[str, pa.Array]:
    """For each object, the score of its prediction, and the strictest threshold at which it has one."""
    score, passed = np.full((2, objects), np.nan)
    score[partners[level][partners[level] >= 0]] = scores[partners[level] >= 0]
    for threshold, own in zip(THRESHOLDS.round(2), partners, strict=True):
        passed[own[own >= 0]] = threshold
    return {"score": pa.array(score, mask=np.isnan(score)), "passed_iou": pa.array(passed, mask=np.isnan(passed))}


def _confusion(
    matcher: Matcher, truth: Instances, predicted: Instances, verdicts: Array, level: int
) -> tuple[Array, Counter[tuple[int, int]]]:
    """The class that each missed object was taken for, or -1; and the counts of true and predicted classes."""
    missed, false = np.setdiff1d(np.arange(len(truth)), verdicts), np.flatnonzero(verdicts == UNMATCHED)
    sides = truth.take(missed), predicted.take(false)
    true, stated = (dataclasses.replace(each, classes=np.zeros_like(each.classes)) for each in sides)
    (partners,) = matcher.matches(true, stated, THRESHOLDS[level : level + 1])
    others = np.full(len(truth), -1)
    others[missed[partners[partners >= 0]]] = predicted.classes[false[partners >= 0]]
    taken_for = truth.classes.copy()
    taken_for[missed] = others[missed]
    confusion = Counter(zip((truth.classes + 1).tolist(), (taken_for + 1).tolist(), strict=True))
    confusion.update((0, place + 1) for place in predicted.classes[false[partners < 0]].tolist())
    return others, confusion
