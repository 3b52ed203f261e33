"""The parameters of `evaluate`, which `report` shares. The command line reads them, so nothing heavy is imported."""

import os
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY, dataclass
from typing import TYPE_CHECKING, Any, Literal, TypeAlias

if TYPE_CHECKING:
    from gtpipe.perception.dataset import Dataset, SourceLike
    from gtpipe.perception.io.locations import PathLike
    from gtpipe.perception.labels.class_lists import ClassesLike
    from gtpipe.perception.model.captures import Progress

PredictionsLike: TypeAlias = "str | os.PathLike[str] | Dataset | Sequence[Mapping[str, Any]]"


@dataclass(frozen=True, kw_only=True)
class ScoringOptions:
    """How predictions are read and scored.

    Args:
        export: The COCO, YOLO or VOC export of the source that the predictions are for.
        column: The column to score, where the predictions are a dataset that has several.
        classes: The model's classes, if the truth numbers its own differently: names, a text file, data.yaml or COCO.
        rename: Give a predicted class the name that the truth has for it, as in person=human. In Python, a dict too.
        other_classes: Whether a prediction of a class that the truth lacks is an error, or is ignored.
        saw_all: The model ran on every capture, though its files have nothing for many. Their objects count as missed.
        task: What to score of objects: by default keypoints or masks where both sides have them, and else boxes.
        pick: The column of the truth to use, where several could serve.
        iou: The IoU or OKS from which an object counts as found: 0.5, 0.55 and so on to 0.95.
        min_score: The score from which a prediction can find an object: by default the one with the best F1.
        sigmas: For keypoints, each joint's OKS sigma, as in 0.05,0.07. In Python, a list too.
        align: Scale each predicted depth map to the truth's median, for a model that knows no metres.
    """

    export: "PathLike | None" = None
    column: str | None = None
    classes: "ClassesLike | None" = None
    rename: Mapping[str, str] | Sequence[str] = ()
    other_classes: Literal["error", "ignore"] = "error"
    saw_all: bool = False
    task: Literal["boxes", "masks", "keypoints"] | None = None
    pick: Sequence[str] = ()
    iou: float = 0.5
    min_score: float | None = None
    sigmas: Sequence[float] | str | None = None
    align: bool = False


@dataclass(frozen=True)
class EvaluateOptions(ScoringOptions):
    """The parameters of `evaluate`.

    Args:
        src: The ground truth: a path or URL, a `Dataset`, or a list of these, which are merged.
        predictions: COCO results as a file or a list, Ultralytics' text files, a column of `src`, or a dataset.
        where: Score only the captures for which this SQL condition is true.
        on_error: Stop at a damaged capture, or skip it and say so.
        workers: The number of threads that read masks and depth. By default, one for each core.
        progress: Called with what is being done, how many items are done, and how many there are.
        images: The folder that the images were moved to, for a Unity run or for COCO or VOC labels.
    """

    src: "SourceLike"
    predictions: PredictionsLike
    _: KW_ONLY
    where: str | None = None
    on_error: Literal["stop", "skip"] = "stop"
    workers: int | None = None
    progress: "Progress | None" = None
    images: "PathLike | None" = None
