"""Refusing predictions that look made for other captures, class numbers or pixels than the truth's.

A file of results does not say what the model ran on, and an export's image ids are also the source's. So a split, a
list of classes or a resize that the user did not name shows only in the pattern of the mistakes.
"""

import warnings
from collections.abc import Mapping, Sequence

import numpy as np

from gtpipe.errors import ArgumentError, GtpipeWarning
from gtpipe.perception.labels.keys import first_places, object_keys
from gtpipe.perception.model.captures import all_records
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.views.scenes import Scenes
from gtpipe.perception.views.splits import has_splits
from gtpipe.perception.views.splitting import default_positions
from gtpipe.pipelines.inspect.evaluation.instances import Instances, Predictions
from gtpipe.pipelines.inspect.evaluation.scope import Scope

# A held-out split is seldom over a third of the captures, and a model seldom finds nothing at all in the rest.
_MOST_UNPREDICTED = 2 / 3
_MOST_CHANCE = 1e-4
_FEWEST_CASES = 8
_SMALL_SHARE, _LEAST_SCALING = 0.1, 0.04
# Below this AP50, the predictions more likely belong to other pixels or classes than to a model that was trained.
_SUSPECT_AP = 0.05
_GIVE_THE_EXPORT = "give the export that the model ran on with `export=`"


def check_captures(stated: Predictions, scope: Scope, rows: Array) -> None:
    """Raise if the model seems to have seen only some of these rows of the truth, which all have objects."""
    is_named = np.isin(rows, stated.named)
    if stated.is_complete or not is_named.any() or (lacking := int(np.count_nonzero(~is_named))) < _FEWEST_CASES:
        return
    if lacking > _MOST_UNPREDICTED * len(rows) or _lie_in_one_split(scope, rows, is_named):
        raise ArgumentError(
            f"{stated.place} has nothing for {lacking:,} of the {len(rows):,} captures with objects, as if the model "
            f"saw only one split. Choose its captures with `where=`, or {_GIVE_THE_EXPORT}. "
            "If it did see them all, add `saw_all=True`."
        )


def _lie_in_one_split(scope: Scope, rows: Array, is_named: Array) -> bool:
    """Whether the named rows leave a wider gap in the order by which scenes are split than chance would."""
    if has_splits(scope.truth.schema) or scope.is_exported:
        return False
    iterations, _ = Scenes(scope.provenance).of(all_records(scope.truth, []).take(rows))
    positions, scenes = np.unique(default_positions(iterations), return_inverse=True)
    named, count = np.unique(scenes[is_named]), len(positions)
    gap = np.diff(named, append=named[0] + count).max() - 1
    # The chance that, after any one of them, all the others fall outside a gap so wide.
    return bool(len(named) * np.prod(1 - gap / (count - 1 - np.arange(len(named) - 1))) < _MOST_CHANCE)


def check_classes(place: str, confusion: Mapping[tuple[int, int], int], names: Sequence[str]) -> None:
    """Raise if a class is nearly always taken for one that is itself nearly never right."""
    for (true, predicted), count in confusion.items():
        right = confusion.get((true, true), 0) + confusion.get((predicted, predicted), 0)
        if true and predicted and count >= _FEWEST_CASES and right < _SMALL_SHARE * count:
            raise ArgumentError(
                f"{place} takes {count:,} objects of '{names[true - 1]}' for '{names[predicted - 1]}', and nearly "
                "never has either right, as if the model numbered its classes in another way than the truth. "
                f"List them in its order with `classes=`, even if that is the truth's, or {_GIVE_THE_EXPORT}."
            )


def check_scale(place: str, truth: Instances, predicted: Instances) -> None:
    """Raise if the predictions' places and sizes are both the truth's times some factor. `predicted` fall by score."""
    true_cells, cells = (object_keys(each.captures, each.classes) for each in (truth, predicted))
    # Only an object that is the one of its class in a capture can be paired without knowing where it should be.
    distinct, alone, counts = np.unique(true_cells, return_index=True, return_counts=True)
    best = first_places(cells, distinct)
    is_pair = (counts == 1) & (best >= 0)
    true, stated = truth.boxes[alone[is_pair]], predicted.boxes[best[is_pair]]
    for axis, side in enumerate(("width", "height")) if len(true) >= _FEWEST_CASES else ():
        if scale := _common_scale(true[:, axis::2], stated[:, axis::2]):
            raise ArgumentError(
                f"{place} fits frames of {scale:.3g} times the truth's {side}. "
                f"Scale the predictions to the truth's pixels, or {_GIVE_THE_EXPORT}."
            )


def _common_scale(true: Array, stated: Array) -> float | None:
    """The factor other than 1 that takes most true starts and lengths to the stated ones, after a shift, if any."""
    if not (scale := float(np.median(stated[:, 1] / np.maximum(true[:, 1], 1e-9)))) or abs(scale - 1) < _LEAST_SCALING:
        return None

    def misfit(factor: float) -> float:
        shifts = stated @ [1, 0.5] - factor * true @ [1, 0.5]
        return float(np.median(np.abs(shifts - np.median(shifts))))

    # Boxes that are only too large or too small have their centres in the right places.
    tolerance = _SMALL_SHARE * np.median(stated[:, 1])
    return scale if misfit(scale) < tolerance < misfit(1) and misfit(scale) < misfit(1) / 3 else None


def warn_if_nothing_matches(place: str, scope: Scope, ap50: float | None) -> None:
    """Warn of a result so poor that the model may be untrained, or the predictions may not fit."""
    if (ap50 or 0) < _SUSPECT_AP:
        hints = "Check that boxes are x, y, width and height, and that `classes=` lists the model's classes."
        hints += "" if scope.lines else " If the model ran on an export, give that with `export=`."
        warnings.warn(f"{place}: almost nothing matches. {hints}", GtpipeWarning, stacklevel=6)
