"""The step that turns a detector's outputs into boxes with scores."""

from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any, Literal, NamedTuple

import numpy as np
import pyarrow as pa

from gtpipe.errors import PipelineError
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.labels.records import mapped
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.links import share_a_camera
from gtpipe.perception.model.schema import Column, match_name
from gtpipe.pipelines.steps.declaration import BuiltInStep, setting, several
from gtpipe.pipelines.steps.geometric import Geometric
from gtpipe.pipelines.steps.model_files import (
    CLASSES_HELP,
    ModelClasses,
    classes_in_file,
    numbered_classes,
    with_files_in,
)
from gtpipe.pipelines.steps.models import CLASS_NAMES, MODEL, size_seen
from gtpipe.pipelines.trace import GROUP, Entry, Flow, Group, Host, Size, Symbol, fed, stack
from gtpipe.pipelines.trace.flow import LABELS
from gtpipe.pipelines.trace.host import ObjectLists
from gtpipe.pipelines.transforms.geometry.reprojection import Reprojection
from gtpipe.pipelines.transforms.geometry.warp import Warp, extent, matrices, product, scalings
from gtpipe.sentis.enums import DataType

_Format = Literal["yolo", "yolov5", "yolo_end2end", "detr", "rt_detr"]
_SHAPES = {
    "yolo": "(4 + classes, boxes)",
    "yolov5": "(boxes, 5 + classes)",
    "yolo_end2end": "(boxes, 6)",
    "detr": "logits (queries, classes + 1) and boxes (queries, 4)",
    "rt_detr": "logits (queries, classes) and boxes (queries, 4)",
}
# For suppression, the classes' boxes are laid out apart in a grid. A line would leave fewer digits for small boxes.
_CLASSES_A_ROW = 16


class _Candidates(NamedTuple):
    """All the boxes that a model proposes for a capture."""

    corners: Symbol
    """(N, 4): x1, y1, x2, y2, as shares of the width and the height of the model's image."""
    scores: Symbol
    labels: Symbol
    class_count: int | None


class Detections(BuiltInStep, name="detections"):
    """Decode the outputs of a YOLO or DETR `model` into boxes with scores, which `evaluate` takes.

    Each box has its best class. The boxes are clipped to the frame, and listed by falling score.

    By default they are in the source's pixels: every earlier resize, letterbox, crop, flip and rotation is undone. The
    columns that those steps moved then no longer fit the boxes, so use `keep` to leave them out.
    """

    format: _Format = setting(
        "`yolo` is Ultralytics' from version 8 on, `yolov5` has an objectness, and `yolo_end2end` needs no "
        "suppression, as in YOLOv10. `detr` has a last class for no object, and `rt_detr` a sigmoid for each."
    )
    input: str | Sequence[str] | None = setting(
        "The model's output; for DETR, its logits and its boxes. By default, a model's matrices.",
        default=None,
    )
    output: str = setting("The column to write.", default=kinds.DETECTIONS.name)
    classes: ModelClasses = setting(CLASSES_HELP, default=None)
    min_score: float = setting("Boxes must score above this. For AP, 0.001 is usual.", default=0.05, least=0, most=1)
    iou: float | None = setting(
        "Drop a box that overlaps a better one of its class by more. By default 0.7 for `yolo` and `yolov5`, and the "
        "others drop none.",
        default=None,
        least=0,
        most=1,
    )
    max_count: int = setting("The most boxes of a capture.", default=300, least=1, most=1_000_000)
    frame: Literal["source", "current"] = setting(
        "Whose pixels the boxes are in: the source's, or those of the frame as it is now.", default="source"
    )

    @classmethod
    def with_paths_from(cls, folder: Path, table: Mapping[str, Any]) -> Mapping[str, Any]:
        return with_files_in(folder, table)

    def settings(self) -> dict[str, Any]:
        return super().settings() | classes_in_file(self.classes)

    def __getstate__(self) -> dict[str, Any]:
        """A loader takes an earlier plan whose pickled steps are the same."""
        return vars(self) | classes_in_file(self.classes)

    def apply(self, flow: Flow) -> None:
        columns = self._columns(flow)
        _require_same_frame(flow, columns)
        seen, own_names = size_seen(flow, columns[0]), columns[0].details.get(CLASS_NAMES, ())
        tensors = [flow.tensor(column.name, DataType.FLOAT) for column in columns]
        found = self._decoded(flow, tensors, seen, len(own_names))
        names = numbered_classes(self.classes, own_names, found.class_count)
        if not names and found.class_count:
            names = {number: str(number) for number in range(found.class_count)}
        if not names:
            raise PipelineError("Nothing says which classes the model has. Set 'classes'.")
        warps = _since_source(flow, seen) if self.frame == "source" else []
        target, mappings = _way_back(flow, columns[0], seen, warps)
        lists = Host(_listed, GROUP, *self._best(flow, found, names), mappings, target.values, names=names)
        column = Column.of_kind(flow.output_name(self.output), kinds.DETECTIONS, labels=names, camera=columns[0].camera)
        if warps:
            _leave_frame(flow, column)
        flow.put(Entry(column, ObjectLists(lists)), made_from=[columns[0].name])

    def _columns(self, flow: Flow) -> list[Column]:
        made = [column for column in flow.of_kind(kinds.TENSOR) if MODEL in column.details]
        # A model of masks also gives their prototypes, which have more axes.
        tables = [column.name for column in made if len(made) == 1 or flow.tensor(column.name).rank == 2]
        names, count = tables if self.input is None else several(self.input), 2 if "detr" in self.format else 1
        if len(names) != count:
            there = f"A model gave {', '.join(each.name for each in made)}." if made else "Put a 'model' step first."
            raise PipelineError(f"Format {self.format} takes {_SHAPES[self.format]}, which 'input' must name. {there}")
        return list(map(flow.column, names))

    def _decoded(self, flow: Flow, tensors: Sequence[Symbol], seen: Size, named: int) -> _Candidates:
        self._require(all(x.rank == 2 for x in tensors), tensors)
        x, ops = tensors[0], flow.ops
        if "detr" in self.format:
            x, boxes = tensors if tensors[1].shape[1] == 4 else tensors[::-1]
            self._require(boxes.shape[1] == 4 and x.shape[1] > (self.format == "detr"), tensors)
            return _of_scores(
                flow, _corners(boxes), ops.softmax(x)[:, :-1] if self.format == "detr" else ops.sigmoid(x)
            )
        sizes = fed(Host(lambda sizes: None if sizes is None else np.tile(sizes, 2), seen.values), [4])
        if self.format == "yolo_end2end":
            self._require(x.shape[1] == 6 or (x.shape[1] > 6 and not x.shape[0] < x.shape[1].value), tensors)
            _require_upright(x, 6)
            return _Candidates(x[:, :4] / sizes, x[:, 4], x[:, 5].astype(int), None)
        x, first = (x.T, 4) if self.format == "yolo" else (x, 5)
        self._require(x.shape[1] > first and not x.shape[0] < x.shape[1].value, tensors)
        if named:
            _require_upright(x, first + named)
        # Models of masks and poses have further values after the classes.
        scores = x[:, first : first + named] if named else x[:, first:]
        return _of_scores(flow, _corners(x[:, :4]) / sizes, scores if self.format == "yolo" else scores * x[:, 4:5])

    def _require(self, fits: bool, tensors: Sequence[Symbol]) -> None:
        if not fits:
            shapes = " and ".join(str(x.shape) for x in tensors)
            others = "; ".join(f"{name} takes {shape}" for name, shape in _SHAPES.items() if name != self.format)
            raise PipelineError(
                f"Format {self.format} takes {_SHAPES[self.format]}, not {shapes}. Of the rest, {others}."
            )

    def _best(self, flow: Flow, found: _Candidates, names: Mapping[int, str]) -> list[Symbol]:
        """The corners, scores and labels of the boxes that are kept, by falling score, and then labels of -1."""
        ops, (corners, scores, labels, _) = flow.ops, found
        is_wanted = flow.constant(np.isin(np.arange(max(names) + 2), list(names)), DataType.INT)
        scores = scores.where(ops.gather(is_wanted, labels.where(labels >= 0, -1), 0) != 0, -1.0)
        iou = self.iou if self.iou is not None else 0.7 if self.format in ("yolo", "yolov5") else 1.0
        cell = stack([labels % _CLASSES_A_ROW, labels // _CLASSES_A_ROW] * 2, 1)
        spacing = 2 * ops.reduce_max(abs(corners).where(abs(corners) < np.inf, 0.0), None, False)
        kept = ops.nms(corners + cell * spacing, scores, iou, self.min_score).padded[: self.max_count]
        corners, scores, labels = (ops.gather(each, kept, 0) for each in (corners, scores, labels))
        return [corners, scores, labels.where(kept >= 0, -1)]


def _require_same_frame(flow: Flow, results: Sequence[Column]) -> None:
    """Raise if a step has moved the frame since the model ran, which it can only have done by leaving its results."""
    names = [column.name for column in results]
    for step in (part for earlier in flow.state.steps[: flow.step_number - 1] for part in earlier.parts()):
        if isinstance(step, Geometric) and any(match_name(typed, names) for typed in several(step.leave)):
            raise PipelineError(
                f"The frame has moved since the model saw it. Put 'detections' before '{step.name}', "
                "with frame = 'current'."
            )


def _require_upright(x: Symbol, known: int) -> None:
    """Raise if each box has just one value after the `known` ones, which in Ultralytics' models is its angle."""
    if x.shape[1] == known + 1:
        raise PipelineError("The model gives rotated boxes, but 'detections' takes only upright ones.")


def _corners(boxes: Symbol) -> Symbol:
    """Turn rows of a centre's x and y, a width and a height into corners."""
    x, y, width, height = boxes.T
    return stack([x - width / 2, y - height / 2, x + width / 2, y + height / 2], 1)


def _of_scores(flow: Flow, corners: Symbol, scores: Symbol) -> _Candidates:
    """Give each box the best of its classes."""
    return _Candidates(
        corners, flow.ops.reduce_max(scores, [1], False), flow.ops.arg_max(scores, 1, False), len(scores.T)
    )


def _since_source(flow: Flow, seen: Size) -> list[Warp]:
    """The warps that made the model's image of the source's. Raises if matrices do not describe all that happened."""
    if flow.state.composited or seen.warps is None or any(isinstance(warp, Reprojection) for warp in seen.warps):
        cause = flow.state.composited or "a change of camera, or an op that moves pixels"
        raise PipelineError(
            f"Boxes cannot be taken back to the source's pixels through {cause}. Set frame = 'current'."
        )
    return [warp for warp in seen.warps if not warp.is_idle]


def _way_back(flow: Flow, column: Column, seen: Size, warps: Sequence[Warp]) -> tuple[Size, Host]:
    """The frame before these warps, and the matrices that take shares of the model's image to its pixels."""

    def inverse(sizes: Array | None, *mappings: Array) -> Array | None:
        return None if sizes is None else product(scalings(sizes), *map(np.linalg.inv, mappings[::-1]))

    last = warps[-1].new if warps else seen if flow.lacks(column.name) else flow.frame_size(column)
    return warps[0].old if warps else last, Host(inverse, last.values, *(warp.matrices for warp in warps))


def _leave_frame(flow: Flow, detections: Column) -> None:
    """Invalidate all that lies over the frame that the steps made, since the boxes are in another."""
    flow.state.size = None
    in_source: set[str] = flow.once(_leave_frame, set)  # the results of all steps like this one
    for other in flow:
        if (other.dims or other.kind in LABELS) and share_a_camera(other, detections) and other.name not in in_source:
            flow.invalidate(
                other.name,
                f"gives boxes in the source's pixels, and earlier steps have moved '{other.name}'. "
                f"Set keep = ['{detections.name}'], or for boxes that fit the moved columns, frame = 'current'.",
            )
    in_source.add(detections.name)


def _listed(
    group: Group,
    corners: Array | None,
    scores: Array,
    labels: Array,
    mappings: Array,
    sizes: Array,
    names: Mapping[int, str],
) -> Objects:
    """Take the kept boxes to the target frame, and list those that are in it."""
    count, record = len(group.captures), kinds.DETECTIONS.arrow_type
    assert record
    if corners is None:
        return Objects.of(pa.nulls(count, record))
    owners, places = np.nonzero(labels >= 0)
    start, end = np.hsplit(corners[owners, places].astype(float), 2)
    # Each box is a frame of its own, which starts at its corner.
    edges = extent(product(matrices(np.eye(2), start), mappings[owners]), end - start)
    low, high = (each.clip(0, sizes[owners]) for each in edges)
    is_inside = (high > low).all(axis=1)
    owners, places, low, high = (each[is_inside] for each in (owners, places, low, high))
    offsets, numbers = np.searchsorted(owners, np.arange(count + 1)), pa.array(labels[owners, places], pa.int32())
    fields = [
        pa.array(np.arange(1, len(owners) + 1) - offsets[owners], pa.int32()),
        numbers,
        mapped(numbers, names, pa.string()),
        *map(pa.array, [*low.T, *(high - low).T, scores[owners, places].astype(float)]),
    ]
    return Objects(pa.StructArray.from_arrays(fields, type=record.value_type), offsets, np.zeros(count, bool))
