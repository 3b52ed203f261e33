"""What a report shows of a model's predictions: its figures, their causes, and the captures that it does worst on."""

from collections import Counter
from collections.abc import Sequence

import numpy as np
from PIL import Image

from gtpipe.errors import DataError, StorageError
from gtpipe.perception.dataset import Row
from gtpipe.perception.display.drawing import data_address
from gtpipe.perception.display.view import View
from gtpipe.perception.io.relative_paths import RelativePaths
from gtpipe.perception.labels.objects import VISIBLE
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.schema import Column, Schema
from gtpipe.perception.model.tensor import Tensor
from gtpipe.pipelines.inspect.evaluation import matching
from gtpipe.pipelines.inspect.evaluation.instances import SEMANTIC, Instances
from gtpipe.pipelines.inspect.evaluation.outcomes import Matches, Outcomes
from gtpipe.pipelines.inspect.evaluation.result import Evaluation
from gtpipe.pipelines.inspect.report import gallery
from gtpipe.pipelines.inspect.report.charts import Json, short
from gtpipe.pipelines.inspect.report.sides import LONGEST_MESSAGE

_USUAL_FIELDS = "class", "size", "percent_visible", "distance"
_MOST_WORST, _MOST_BUCKETS, _MOST_CONFUSED = 8, 25, 15
_RIGHT, _MISSED, _FALSE = "#3ddc84", "#ff4d4d", "#ffb020"


def evaluation_content(evaluation: Evaluation) -> Json:
    """Gather the section on predictions."""
    summary, outcomes = evaluation.summary, evaluation.outcomes
    relative = RelativePaths([*evaluation.scope.chosen.whole.roots, *evaluation.scope.truth.roots])
    fields = [each.field for each in evaluation.causes] + [each for each in _USUAL_FIELDS if each in evaluation.fields]
    return {
        "summary": {name: value for name, value in summary.items() if name != "classes"},
        "metric": evaluation.metric,
        "notes": [short(relative(note), LONGEST_MESSAGE) for note in evaluation.notes],
        "causes": [
            {"condition": short(each.condition), "alike": list(map(short, each.alike))}
            | {"count": each.count, "inside": each.inside, "outside": each.outside}
            for each in evaluation.causes
        ],
        "charts": [_chart(evaluation, field) for field in dict.fromkeys(fields)],
        "confusion": _confusion(outcomes),
        "worst": [_capture(evaluation, place, why, relative) for place, why in _worst(outcomes)],
    }


def _chart(evaluation: Evaluation, field: str) -> Json:
    buckets = evaluation.by(field).drop_columns("condition").to_pylist()
    shown = buckets
    if len(buckets) > _MOST_BUCKETS:
        shown = sorted(buckets, key=lambda each: each[evaluation.metric], reverse=evaluation.metric == "abs_rel")
    shown = [each | {"bucket": short(each["bucket"])} for each in shown[:_MOST_BUCKETS]]
    return {"title": short(field), "buckets": shown, "leftOut": len(buckets) - len(shown)}


def _confusion(outcomes: Outcomes) -> Json | None:
    """The matrix of the classes with the most mistakes, of all the others as one, and of the background."""
    if not outcomes.confusion:
        return None
    mistakes = Counter[int]()
    for (true, predicted), count in outcomes.confusion.items():
        mistakes.update({each: count * (true != predicted) for each in (true, predicted) if each})
    shown = sorted(place for place, _ in mistakes.most_common(_MOST_CONFUSED))
    labels = [short(outcomes.names[place - 1]) for place in shown]
    labels += ["(others)"] * (len(mistakes) > len(shown)) + ["(background)"]
    places = {place: at for at, place in enumerate(shown)} | {0: len(labels) - 1}
    matrix = np.zeros((len(labels), len(labels)), np.int64)
    for pair, count in outcomes.confusion.items():
        matrix[tuple(places.get(each, len(shown)) for each in pair)] += count
    return {"labels": labels, "rows": matrix.tolist()}


def _worst(outcomes: Outcomes) -> list[tuple[int, str]]:
    """The places of the captures with the most mistakes, and what those are."""
    losses = np.bincount(outcomes.captures, outcomes.losses, len(outcomes.rows))
    false = np.zeros(len(losses), np.int64)
    if matches := outcomes.matches:
        false = np.bincount(matches.predicted.captures[matches.verdicts == matching.UNMATCHED], minlength=len(losses))
    else:
        losses = losses / np.bincount(outcomes.captures, minlength=len(losses)).clip(1)

    def described(place: int) -> str:
        own = outcomes.values[outcomes.captures == place]
        if matches:
            return f"{losses[place]:.0f} of {len(own):,} missed, {false[place]:,} false"
        return f"{outcomes.metric} {own.mean():.3f}"

    order = np.argsort(-(losses + false), kind="stable")[:_MOST_WORST].tolist()
    return [(place, described(place)) for place in order if losses[place] + false[place]]


def _capture(evaluation: Evaluation, place: int, why: str, relative: RelativePaths) -> Json:
    """A capture's image, and what to draw on its two copies."""
    scope, outcomes = evaluation.scope, evaluation.outcomes
    row = int(outcomes.rows[place])
    frame = {"row": int(scope.places[row]), "title": short(str(scope.key(row))), "why": why}
    schema = Schema(scope.schema.of_kind(kinds.RGB, kinds.IMAGE, kinds.CAMERA))
    try:
        if outcomes.matches:
            sides = _objects(outcomes.matches, outcomes.names, place)
        else:
            assert outcomes.maps
            kind = kinds.SEMANTIC if outcomes.summary["task"] == SEMANTIC else kinds.DEPTH
            sides = [{"images": each} for each in _layers(kind, outcomes.maps(place))]
        backdrop = gallery.layers(View(schema, Row(schema, scope.truth.read([row], list(schema)), 0)))
    except (DataError, StorageError) as error:
        return frame | {"backdrop": {"problem": short(relative(str(error)), LONGEST_MESSAGE)}, "sides": [{}]}
    return frame | {"backdrop": backdrop, "sides": [sides[0] | {"name": "truth"}, sides[1] | {"name": "predictions"}]}


def _objects(matches: Matches, names: Sequence[str], place: int) -> list[Json]:
    """The true and the predicted objects of a capture, with the mistakes first."""
    own = np.flatnonzero(matches.truth.captures == place)
    judged = np.flatnonzero((matches.predicted.captures == place) & (matches.verdicts != matching.IGNORED))
    return [
        _shapes(matches.truth.take(own), np.isin(own, matches.verdicts[judged]), _MISSED, names),
        _shapes(matches.predicted.take(judged), matches.verdicts[judged] >= 0, _FALSE, names),
    ]


def _shapes(objects: Instances, is_right: Array, wrong: str, names: Sequence[str]) -> Json:
    order = np.argsort(is_right, kind="stable")[: gallery.MOST_OBJECTS]
    objects, colors = objects.take(order), np.where(is_right[order], _RIGHT, wrong).tolist()
    titles = [short(names[each]) for each in objects.classes]
    if objects.scores is not None:
        titles = [f"{score:.2f} {title}" for score, title in zip(objects.scores, titles, strict=True)]
    shapes: Json = {
        "boxes": [[*each[:2], *each[2]] for each in zip(colors, titles, objects.boxes.round(1).tolist(), strict=True)]
    }
    if objects.masks is not None and len(objects):
        ids = np.zeros(objects.masks[0]["size"], np.int32)
        for id_, mask in enumerate(objects.masks, 1):
            ids[matching.library().mask.decode(mask) > 0] = id_
        (shapes["images"],) = _layers(kinds.INSTANCE, [ids])
    if objects.keypoints is not None:
        joints = objects.keypoints[objects.keypoints[..., 2] > 0].round(1).tolist()
        shapes["joints"] = [[x, y, state == VISIBLE] for x, y, state in joints[: gallery.MOST_JOINTS]]
    return shapes


def _layers(kind: Kind, maps: Sequence[Array]) -> list[Json]:
    """Maps of one size as images. They are coloured together, so that a colour means the same in each."""
    assert kind.element_type
    joined = Tensor.from_numpy(np.hstack(maps).astype(kind.element_type.dtype))
    view = View(Schema([Column.of_kind(kind.name, kind)]), {kind.name: joined})
    name, pixels = ("depth", view.depth()) if kind == kinds.DEPTH else ("masks", view.masks())
    assert pixels is not None
    images = map(Image.fromarray, np.hsplit(pixels, len(maps)))
    return [{name: data_address(each, gallery.SIDE, is_flat=name == "masks")} for each in images]
