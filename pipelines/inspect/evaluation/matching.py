"""COCO's matching of predictions with true objects, and its AP, by the library hotcoco."""

import contextlib
import gc
import itertools
import operator
from collections.abc import Iterator, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import numpy as np

from gtpipe.errors import ArgumentError
from gtpipe.perception.io.source_files import Damage
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.evaluation.instances import BOXES, KEYPOINTS, MASKS, Instances

THRESHOLDS = np.linspace(0.5, 0.95, 10)
"""COCO's IoUs."""
UNMATCHED, IGNORED = -1, -2
"""In the place of a prediction's object. One that is ignored has met a crowd, or an object with no joints."""

_IOU_TYPES = {BOXES: "bbox", MASKS: "segm", KEYPOINTS: "keypoints"}
_NO_LIMIT = 2**31 - 1
_MATCHED_AT_ONCE = 5000
_RECALLS = np.linspace(0, 1, 101)


def library() -> ModuleType:
    """Import hotcoco, or raise an error that says how to get it."""
    try:
        import hotcoco
    except ImportError:
        raise ArgumentError(
            "Scoring objects needs hotcoco. Install the evaluate extra from your clone of gtpipe: "
            "pip install '.[evaluate]'"
        ) from None
    return hotcoco


def packed(edges: Array, size: tuple[int, int]) -> dict[str, Any]:
    """COCO's RLE of a mask that `run_lengths` gives."""
    counts = np.diff(edges, prepend=0, append=size[0] * size[1]).tolist()
    encoded: dict[str, Any] = library().mask.frPyObjects({"size": size, "counts": counts}, *size)
    return encoded


def area_of(mask: dict[str, Any]) -> int:
    """The number of pixels in COCO's RLE. Raises Damage."""
    try:
        return int(library().mask.area(mask))
    except ValueError as error:
        raise Damage(f"its counts are damaged ({error})") from None


def counted(truth: Instances) -> Array:
    """Which true objects must be found. A prediction that meets one of the others is neither right nor wrong."""
    assert truth.is_crowd is not None
    has_joints = True if truth.keypoints is None else truth.keypoints[..., 2].any(axis=1)
    return np.asarray(~truth.is_crowd & has_joints)


@contextlib.contextmanager
def _without_collecting() -> Iterator[None]:
    """Pause the garbage collector. Many lists that have no cycles, and soon go, would double the time of scoring."""
    was_enabled = gc.isenabled()
    gc.disable()
    try:
        yield
    finally:
        if was_enabled:
            gc.enable()


class Matcher(NamedTuple):
    """Compares objects in captures of these sizes."""

    task: str
    sizes: Array
    sigmas: Sequence[float] | None

    def summary(self, truth: Instances, predicted: Instances) -> tuple[dict[str, float | None], dict[int, float]]:
        """COCO's figures, with None where no object is of that size; and the AP of each class that has objects."""
        scorer = self._scorer(truth, predicted)
        scorer.evaluate()
        scorer.accumulate()
        results, areas = scorer.eval, scorer.params.area_rng_lbl
        precision, recall = np.asarray(results["precision"])[..., 0], np.asarray(results["recall"])[..., 0]
        whole = precision[..., areas.index("all")]
        figures = {"ap": _mean(whole), "ap50": _mean(whole[0]), "ap75": _mean(whole[5])}
        figures |= {f"ap_{name}": _mean(precision[..., at]) for at, name in enumerate(areas) if name != "all"}
        figures["ar"] = _mean(recall[..., areas.index("all")])
        of_class = {id_ - 1: _mean(whole[..., at]) for at, id_ in enumerate(scorer.params.cat_ids)}
        return figures, {place: ap for place, ap in of_class.items() if ap is not None}

    def matches(self, truth: Instances, predicted: Instances, thresholds: Array = THRESHOLDS) -> Array:
        """For each threshold and each prediction: the place of its true object, UNMATCHED or IGNORED."""
        matches = np.full((len(thresholds), len(predicted)), UNMATCHED)
        # The library gives matches as Python lists, which take far longer than matching does. So it gets only the
        # objects that can have one, and a few at a time, which bounds the memory.
        cells = [each.captures << 32 | each.classes for each in (truth, predicted)]
        own, others = (np.flatnonzero(np.isin(*pair)) for pair in (cells, cells[::-1]))
        own, others = own[np.argsort(cells[0][own], kind="stable")], others[np.argsort(cells[1][others], kind="stable")]
        cuts = np.unique(cells[1][others[::_MATCHED_AT_ONCE]])[1:]
        parts = np.split(own, cells[0][own].searchsorted(cuts)), np.split(others, cells[1][others].searchsorted(cuts))
        is_counted = counted(truth)
        for objects, predictions in zip(*parts, strict=True) if len(others) else ():
            found = self._partners(truth.take(objects), predicted.take(predictions), thresholds)
            matches[:, predictions] = np.append(UNMATCHED, np.where(is_counted[objects], objects, IGNORED))[found]
        return matches

    @_without_collecting()
    def _partners(self, truth: Instances, predicted: Instances, thresholds: Array) -> Array:
        """For each threshold and each prediction, the id of its true object, which counts from 1, or else 0."""
        scorer = self._scorer(truth, predicted)
        scorer.params.iou_thrs = thresholds.tolist()
        scorer.params.area_rng, scorer.params.area_rng_lbl = [[0, np.inf]], ["all"]
        scorer.evaluate()
        results = list(filter(None, scorer.eval_imgs))
        ids, lists = (list(map(operator.itemgetter(name), results)) for name in ("dtIds", "dtMatches"))
        partners = np.zeros((len(thresholds), len(predicted)), np.int64)
        partners[:, _joined(ids) - 1] = list(map(_joined, zip(*lists, strict=True)))
        return partners

    def _scorer(self, truth: Instances, predicted: Instances) -> Any:
        hotcoco, captures = library(), np.union1d(truth.captures, predicted.captures)
        sizes = zip(captures.tolist(), self.sizes[captures].tolist(), strict=True)
        images = [{"id": at + 1, "height": height, "width": width} for at, (height, width) in sizes]
        classes = [{"id": at + 1, "name": str(at)} for at in np.union1d(truth.classes, predicted.classes).tolist()]
        if self.task == BOXES and len(predicted):  # which load much faster as arrays
            columns = truth.captures + 1, truth.classes + 1, truth.boxes
            true = hotcoco.COCO.from_arrays(images, classes, *columns, area=truth.areas, iscrowd=truth.is_crowd)
            assert predicted.scores is not None
            stated = true.load_res(
                np.column_stack([predicted.captures + 1, predicted.boxes, predicted.scores, predicted.classes + 1])
            )
            stated.update_anns(ids=np.arange(1, len(predicted) + 1), area=predicted.areas)
        else:
            document = {"images": images, "categories": classes}
            true, stated = (hotcoco.COCO(document | {"annotations": _annotations(each)}) for each in (truth, predicted))
        scorer = hotcoco.COCOeval(true, stated, _IOU_TYPES[self.task])
        scorer.params.max_dets = [_NO_LIMIT]
        if self.sigmas is not None:
            scorer.params.kpt_oks_sigmas = list(self.sigmas)
        return scorer


def _annotations(objects: Instances) -> list[dict[str, Any]]:
    fields = {
        "id": np.arange(1, len(objects) + 1),
        "image_id": objects.captures + 1,
        "category_id": objects.classes + 1,
        "bbox": objects.boxes,
        "area": objects.areas,
        "score": objects.scores,
        "iscrowd": None if objects.is_crowd is None else objects.is_crowd.astype(int),
        "segmentation": objects.masks,
    }
    if (points := objects.keypoints) is not None:
        fields["keypoints"] = points.reshape(len(points), 3 * points.shape[1])
        fields["num_keypoints"] = np.count_nonzero(points[..., 2], axis=1)
    lists = {name: values.tolist() for name, values in fields.items() if values is not None}
    return [dict(zip(lists, values, strict=True)) for values in zip(*lists.values(), strict=True)]


def _joined(lists: Sequence[Sequence[float]]) -> Array:
    return np.fromiter(itertools.chain.from_iterable(lists), np.int64)


def _mean(values: Array) -> float | None:
    """The mean of the values that could be computed. COCO marks the others with -1."""
    known = values[values > -1]
    return float(known.mean()) if len(known) else None


def average_precision(hits: Array, false_alarms: Array, objects: int) -> float:
    """COCO's AP for one class and one threshold, from the running totals of its predictions by falling score."""
    _, points = library().metrics.precision_recall_curve(hits, false_alarms, objects, _RECALLS)
    return float(sum(map(operator.itemgetter(1), points))) / len(_RECALLS)
