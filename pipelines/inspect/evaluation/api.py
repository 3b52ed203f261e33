"""`evaluate`: finding out what the predictions are, and scoring them."""

import dataclasses
import math
import os
from collections.abc import Mapping

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError, ArgumentTypeError, DataError, MissingPathError
from gtpipe.perception.dataset import Dataset, find_sources
from gtpipe.perception.io.locations import as_location, is_file, is_folder
from gtpipe.perception.io.source_files import Damage, storage_errors
from gtpipe.perception.labels.skeletons import Joints
from gtpipe.perception.model import kinds
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.schema import match_name
from gtpipe.perception.readers.base import skips_damage
from gtpipe.perception.readers.photos import files
from gtpipe.perception.views.subset import Subset
from gtpipe.perception.views.where import matching
from gtpipe.pipelines.inspect.evaluation import coco_results
from gtpipe.pipelines.inspect.evaluation.class_names import ClassNames
from gtpipe.pipelines.inspect.evaluation.columns import FORMS, PredictedColumn
from gtpipe.pipelines.inspect.evaluation.depth import DepthScorer
from gtpipe.pipelines.inspect.evaluation.detection import score_objects
from gtpipe.pipelines.inspect.evaluation.instances import Predictions
from gtpipe.pipelines.inspect.evaluation.options import EvaluateOptions, PredictionsLike, ScoringOptions
from gtpipe.pipelines.inspect.evaluation.reading import Workers
from gtpipe.pipelines.inspect.evaluation.result import Evaluation
from gtpipe.pipelines.inspect.evaluation.scope import Scope
from gtpipe.pipelines.inspect.evaluation.semantic import SemanticScorer
from gtpipe.pipelines.inspect.evaluation.text_files import from_text_files, text_files_in
from gtpipe.pipelines.runtime.resources import worker_count
from gtpipe.pipelines.writing.options import taking

_PLAIN_OPTIONS = "column", "other_classes", "saw_all", "task", "pick", "iou", "min_score", "align"
_ULTRALYTICS_RESULTS = "predictions.json"


@taking(EvaluateOptions)
def evaluate(options: EvaluateOptions) -> Evaluation:
    """Score a model's predictions against the ground truth, and join each object's result with what is known of it.

    Returns:
        The figures, from which the results can be broken down by any field.

    Raises:
        UsageError: An option is wrong, a path does not exist, or the source lacks the labels to compare with.
        DataError: The predictions are damaged, or name an image or a class that the truth does not have.
    """
    workers = Workers(worker_count(options.workers), options.progress, skips_damage(options.on_error))
    opened = find_sources(options.src, options.images).open(
        skip_damaged=workers.skips_damage, progress=options.progress, warn=True
    )
    (chosen,) = matching([opened], options.where)
    return evaluate_on(chosen, options.predictions, options, workers, opened)


def evaluate_on(
    chosen: Subset, predictions: PredictionsLike, options: ScoringOptions, workers: Workers, given: Subset | None = None
) -> Evaluation:
    """Do `evaluate` on a source that is open. Its results count the rows of `given`, which `chosen` is a part of."""
    options = _checked(options)
    if not len(chosen.source):  # which also refuses a row that was chosen twice
        raise ArgumentError("The source has no captures, so there is nothing to score.")
    class_names = ClassNames(options)
    scope = Scope(chosen, chosen if given is None else given, options.export, workers.progress)
    found = _read(predictions, scope, options.column, workers)
    if options.column and not isinstance(found, PredictedColumn):
        raise ArgumentError("`column=` is for predictions that are a dataset. Leave it out.")
    if isinstance(found, PredictedColumn) and not found.column.is_tensor:
        found = found.objects(scope.truth, are_classes_listed=options.classes is not None)
    _check_options_apply(found, options)
    if isinstance(found, Predictions):
        outcomes = score_objects(found, scope, options, class_names, workers)
    elif found.column.kind == kinds.SEMANTIC:
        outcomes = SemanticScorer(found, scope, options.pick, class_names).score(workers)
    else:
        outcomes = DepthScorer(found, scope, options.pick, options.align).score(workers)
    scope.notes += class_names.notes()
    return Evaluation(outcomes, scope, workers)


def _checked(options: ScoringOptions) -> ScoringOptions:
    types = {each.name: each.type for each in dataclasses.fields(ScoringOptions)}
    given = vars(options) | {"pick": [options.pick] if isinstance(options.pick, str) else options.pick}
    options = dataclasses.replace(options, **{name: coerce(name, given[name], types[name]) for name in _PLAIN_OPTIONS})
    if options.min_score is not None and not math.isfinite(options.min_score):
        raise ArgumentError(f"`min_score=` must be a finite number, not {options.min_score}.")
    return options


def _check_options_apply(found: Predictions | PredictedColumn, options: ScoringOptions) -> None:
    """Raise for an option that would change nothing, since the user expects it to."""
    is_depth = isinstance(found, PredictedColumn) and found.column.kind != kinds.SEMANTIC
    has_names = bool(found.names if isinstance(found, Predictions) else found.column.labels)
    applies = dict.fromkeys(("task", "iou", "min_score", "sigmas"), isinstance(found, Predictions))
    applies["saw_all"] = isinstance(found, Predictions) and not found.is_complete
    applies |= {"align": is_depth, "classes": not (is_depth or has_names)}
    for name, default in vars(ScoringOptions()).items():
        if not applies.get(name, True) and getattr(options, name) != default:
            remedy = (
                "Leave it out." if name != "classes" or is_depth else "They name their own, which `rename=` changes."
            )
            raise ArgumentError(f"`{name}=` has no use for these predictions. {remedy}")


def _read(given: PredictionsLike, scope: Scope, column: str | None, workers: Workers) -> Predictions | PredictedColumn:
    """Read predicted objects from files or a list, or find the column that holds the predictions."""
    place = "'predictions'"
    try:
        name = match_name(given, scope.schema) if isinstance(given, str) and not scope.is_exported else None
        if name and not _exists(as_location(given, "predictions")):
            return PredictedColumn.of_truth(scope, name)
        if isinstance(given, str | os.PathLike):
            place = str(path := as_location(given, "predictions"))
            with storage_errors(path):
                if found := _read_files(path, scope):
                    return found
        elif isinstance(given, list | tuple) and all(isinstance(each, Mapping) for each in given):
            return coco_results.from_list(given, scope)
        elif not isinstance(given, Dataset):
            raise ArgumentTypeError(
                f"'predictions' must be a path, a column's name, a Dataset or COCO's results, not {given!r:.80}."
            )
    except Damage as damage:
        raise DataError(f"{place}: {damage}. Repair the predictions, or write them again.") from None
    try:
        sources = find_sources(given)
    except DataError:
        raise DataError(f"{place} holds no predictions. {FORMS}") from None
    other = sources.open(progress=workers.progress, warn=True)
    return PredictedColumn.of_other(scope, other, column)


def _exists(path: Location) -> bool:
    return is_file(path) or is_folder(path)


def _read_files(path: Location, scope: Scope) -> Predictions | None:
    """Read COCO's results or Ultralytics' text files. None if the path holds neither, and may be a dataset."""
    if not _exists(path):
        columns = [each.name for each in scope.schema.of_kind(kinds.DETECTIONS)]
        hint = f" Did you mean the column '{columns[0]}'?" if columns else ""
        raise MissingPathError(f"The predictions {path} are no file, no folder and no column of the source.{hint}")
    if is_file(path) and path.suffix.casefold() == ".json":
        return coco_results.from_file(path, scope)
    # Ultralytics' folder may have both. The JSON always has scores, and exact masks.
    if is_folder(path) and (results := files.named(path, files.with_suffix(path, ".json"), _ULTRALYTICS_RESULTS)):
        return coco_results.from_file(results[0], scope)
    if texts := text_files_in(path):
        joints = [len(Joints(each).names) for each in scope.schema.of_kind(kinds.KEYPOINTS)]
        return from_text_files(path, texts, scope, joints[0] if len(joints) == 1 else 0)
    return None
