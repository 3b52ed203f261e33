"""The step that runs an ONNX model."""

import dataclasses
import functools
import math
import os
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np

from gtpipe.errors import PipelineError, suggest
from gtpipe.perception.model import kinds
from gtpipe.perception.model.image_values import NORMALIZED
from gtpipe.perception.model.links import share_a_camera
from gtpipe.perception.model.schema import Column, LabelTable, only
from gtpipe.pipelines.steps.declaration import BuiltInStep, TableOf, setting, several
from gtpipe.pipelines.steps.model_files import (
    CLASSES_HELP,
    FilePath,
    ModelClasses,
    ModelFile,
    classes_in_file,
    numbered_classes,
    path_from,
    with_files_in,
)
from gtpipe.pipelines.steps.values import image_for
from gtpipe.pipelines.trace import PLANE, Entry, Flow, Size, Symbol, read_pixels
from gtpipe.pipelines.transforms.lineage import derived, outdate
from gtpipe.sentis.enums import DataType
from gtpipe.sentis.models.model import TensorInfo
from gtpipe.sentis.models.operators.resampling import resized_like

MODEL, CLASS_NAMES = "model", "class_names"
"""In the details of a model's result: the name of its file, and the classes that the file names."""
_BACKGROUND = "background"


def size_seen(flow: Flow, result: Column) -> Size:
    """The size of the image from which a model made that column."""

    def of_frame() -> Size:
        """For a result that the source holds, or that another step has made or changed."""
        images = (each for each in flow.usable(flow) if each.kind in kinds.IMAGES and share_a_camera(each, result))
        moved = next((size for size in map(flow.size_of, images) if size and size.warps != ()), None)
        return moved or dataclasses.replace(flow.frame_size(result), warps=None if flow.state.size else ())

    return flow.once((MODEL, flow.entry(result.name).value), of_frame)


class Model(BuiltInStep, name="model"):
    """Run an ONNX model. It needs the extra `onnx`.

    The model gets each column as it is, with a batch axis of 1 in front, so an image usually needs `resize` or
    `letterbox`, and `normalize`, first. The results lose that axis. Captures are still computed many at a time, and the
    model's layers are fused with the steps around them.

    With `kind`, the one result is stretched to the size of the image, and later steps move it. A mask is the best class
    of each pixel, whose number is its id. If class 0 has a name other than "background", all ids are 1 higher.
    """

    path: FilePath = setting("The .onnx file. In a pipeline file, it is relative to that file.")
    input: str | Sequence[str] | None = setting(
        "The column for each of the model's inputs, in order. By default, what `normalize` made, or the image.",
        default=None,
    )
    output: str | Sequence[str] | Annotated[Mapping[str, str], TableOf(str)] | None = setting(
        "The column for each of its outputs, in order; or a table such as { features = 'pool_out' }, from columns to "
        "outputs or inner layers. By default, the outputs' own names.",
        default=None,
    )
    kind: Literal["tensor", "depth", "range", "semantic", "map"] = setting(
        "What the result means. `depth` and `range` are in metres; for relative depth, take `map`.", default="tensor"
    )
    classes: ModelClasses = setting(f"For a mask. {CLASSES_HELP}", default=None)
    threshold: float | None = setting(
        "For a mask from one channel: the value above which a pixel is of class 1, such as 0 for logits.", default=None
    )
    fill: Annotated[Mapping[str, float], TableOf(float)] | None = setting(
        "The model's inputs that are one number throughout, such as { pixel_mask = 1 }.", default=None
    )

    def __post_init__(self) -> None:
        if self.kind != "semantic" and not (self.classes is None and self.threshold is None):
            raise PipelineError("'classes' and 'threshold' need kind = 'semantic'. For boxes, see 'detections'.")

    @classmethod
    def with_paths_from(cls, folder: Path, table: Mapping[str, Any]) -> Mapping[str, Any]:
        return with_files_in(folder, table)

    @functools.cached_property
    def _file(self) -> ModelFile:
        """The model as it was when the job began, though training may save it again meanwhile."""
        file = ModelFile.at(path_from(Path(), self.path))
        if vars(self).get("_hash", file.digest) != file.digest:
            raise PipelineError(f"{self.path} is not the model that the job began with. Run it on a copy that stays.")
        return file

    def for_new_job(self) -> "Model":
        return dataclasses.replace(self)

    def settings(self) -> dict[str, Any]:
        """With a hash of the model, so that a job is not resumed with other weights."""
        return super().settings() | {"hash": self._file.digest} | classes_in_file(self.classes)

    def __getstate__(self) -> dict[str, Any]:
        """With the hash in the model's place: another process checks it, and a loader finds an earlier plan by it."""
        digest = vars(self).get("_hash") or self._file.digest
        state = {name: value for name, value in vars(self).items() if name != "_file"}
        return state | {"_hash": digest} | classes_in_file(self.classes)

    def apply(self, flow: Flow) -> None:
        file = self._file
        columns = [_default_image(flow)] if self.input is None else list(map(flow.column, several(self.input)))
        outputs = self._outputs([each.name for each in file.model.outputs])
        tensors, is_batched = self._inputs(flow, columns, file.model.inputs)
        results = file.fused(tuple(outputs.values()))(flow.ops, tensors)
        results = [x.squeeze(0) if is_batched and x.rank and x.shape[0] == 1 else x for x in results]
        image = next((column for column in columns if flow.size_of(column)), columns[0])
        size = flow.size_of(image)
        for typed, result in zip(outputs, results, strict=True):
            name = flow.output_name(typed)
            if self.kind == "tensor":
                names = {CLASS_NAMES: file.class_names} if file.class_names else {}
                column = Column(name, kinds.TENSOR, details={MODEL: Path(os.fspath(self.path)).name, **names})
                if size:
                    flow.once((MODEL, result), lambda: size)
            else:
                column, result = self._over_frame(flow, name, result, image)
            replaced = [flow.entries[name].column] if name in flow.entries else []
            flow.put(Entry.of_tensor(derived(column, image), result, size if column.dims else None))
            outdate(flow, [each for each in replaced if each.kind == column.kind and each.kind.is_label])

    def _outputs(self, own: Sequence[str]) -> Mapping[str, str]:
        """The model's output for each column."""
        if isinstance(self.output, Mapping):
            outputs = self.output
        else:
            names = own if self.output is None else several(self.output)
            outputs = dict(zip(names, own, strict=False))
            if not len(own) == len(names) == len(outputs):
                raise PipelineError(
                    f"The model gives {', '.join(own)}, so 'output' must name {len(own)} columns, or be a table of "
                    f"those that you want, such as {{ result = '{own[0]}' }}."
                )
        if not outputs or (self.kind != "tensor" and len(outputs) > 1):
            raise PipelineError(f"Choose one output, as in output = {{ result = '{own[0]}' }}.")
        return outputs

    def _inputs(self, flow: Flow, columns: Sequence[Column], wanted: Sequence[TensorInfo]) -> tuple[list[Symbol], bool]:
        """The tensor for each of the model's inputs, and whether they were given a batch axis."""
        fill, names = self.fill or {}, [each.name for each in wanted]
        if unknown := [name for name in fill if name not in names]:
            raise PipelineError(f"The model has no input '{unknown[0]}' to fill. {suggest(unknown[0], names)}")
        fed = [each for each in wanted if each.name not in fill]
        if not columns or len(columns) != len(fed):
            raise PipelineError(
                f"The model takes {', '.join(map(str, wanted))}. Give each a column in 'input', or a number in 'fill'."
            )
        tensors, is_batched = {}, False
        for each, column in zip(fed, columns, strict=True):
            x = flow.tensor(column.name, each.data_type)
            if not each.shape.has_rank or each.shape.rank > x.rank:
                x, is_batched = x[None], True
            if not each.shape.is_compatible(x.shape):
                raise PipelineError(
                    f"The model takes {each}, but '{column.name}' gives {x.shape}. {_remedy(each, x, column)}"
                )
            tensors[each.name] = x
        for each in wanted:
            if each.name in fill:
                tensors[each.name] = _filled(flow, each, fill[each.name], [(one, tensors[one.name]) for one in fed])
        return [tensors[name] for name in names], is_batched

    def _over_frame(self, flow: Flow, name: str, x: Symbol, image: Column) -> tuple[Column, Symbol]:
        """Turn a result into a plane of the image's size."""
        is_mask = self.kind == "semantic"
        if not flow.size_of(image):
            raise PipelineError(f"A result of kind {self.kind} needs an image as the input, not '{image.name}'.")
        pixels = read_pixels(flow, image)
        if image.dims[-1:] == (kinds.CHANNEL,):
            x = x.transpose([2, 0, 1]) if x.rank == 3 and _has_channels_last(x, pixels) else x
        x = x.squeeze(0) if x.rank == 3 and x.shape[0] == 1 else x
        if x.rank != 2 and not (is_mask and x.rank == 3 and x.data_type is DataType.FLOAT):
            shapes = "(classes, H, W) or (H, W)" if is_mask else "(H, W) or (1, H, W)"
            raise PipelineError(f"A result of kind {self.kind} is {shapes}, but the model gives {x!r}.")
        is_ids = is_mask and x.data_type is DataType.INT
        x = x if is_ids else x.astype(float)
        x = resized_like(flow.ops, x, pixels, "nearest" if is_ids else "linear")
        column = dataclasses.replace(Column.of_kind(name, kinds.KINDS[self.kind]), dims=PLANE)
        return self._mask(flow, column, x) if is_mask else (column, x)

    def _mask(self, flow: Flow, column: Column, x: Symbol) -> tuple[Column, Symbol]:
        count = None
        if (x.rank == 2 and x.data_type is DataType.FLOAT) == (self.threshold is None):
            raise PipelineError(
                "A mask from one channel of floats needs 'threshold', and no other takes it: 0 for logits, 0.5 for "
                f"probabilities. The model gives {x!r}."
            )
        if self.threshold is not None:
            x, count = (x > self.threshold).astype(int), 2
        elif x.rank == 3:
            x, count = flow.ops.arg_max(x, 0, False), x.shape[0].value if x.shape[0].is_value else None
        names = numbered_classes(self.classes, self._file.class_names, count)
        # In a mask, 0 is no class.
        shift = int(names.get(0, _BACKGROUND).strip("_").casefold() != _BACKGROUND)
        labels = {number + shift: name for number, name in names.items() if number + shift}
        if names:
            ids = np.zeros(max(names) + 2, int)
            ids[list(names)] = np.add(list(names), shift)
            x = flow.ops.gather(flow.constant(ids, DataType.INT), x.where(x >= 0, -1), 0)
        return dataclasses.replace(column, labels=labels, label_table=LabelTable.DECLARED), x


def _default_image(flow: Flow) -> Column:
    normalized = [column for column in flow.usable(flow) if column.encoding == NORMALIZED]
    return only(normalized, "Set 'input' to one of them.") or image_for(flow, None)


def _has_channels_last(x: Symbol, pixels: Symbol) -> bool:
    """Whether a result is (H, W, C). A model that takes such images, as TensorFlow's do, may give either order."""
    first, middle, last = x.shape
    if not (first.is_value and middle.is_value and last.is_value):
        return last.is_value and not first.is_value
    _, height, width = pixels.shape
    ratio = width.value / height.value if height.is_value and width.is_value else 1
    # The plane has the proportions of the image.
    return abs(math.log(middle.value / first.value / ratio)) < abs(math.log(last.value / middle.value / ratio))


def _remedy(wanted: TensorInfo, x: Symbol, column: Column) -> str:
    if wanted.shape.rank == x.rank and wanted.shape[0] > 1:
        return "Export it with a batch axis of 1, or of any length."
    if column.dims[-1:] == (kinds.CHANNEL,) and wanted.shape.rank == 4 and wanted.shape[1] == x.shape[-1]:
        return "Put 'normalize' first, which makes the channels the first axis."
    return "Put 'resize' or 'letterbox' first." if column.dims else "Give it another column."


def _filled(flow: Flow, wanted: TensorInfo, value: float, others: Sequence[tuple[TensorInfo, Symbol]]) -> Symbol:
    """A tensor of one number. Its named lengths are those that the other inputs have under the same names."""
    data_type = wanted.data_type or DataType.FLOAT
    x = flow.constant(np.full([dim.value if dim.is_value else 1 for dim in wanted.shape], value), data_type)
    for axis, dim in enumerate(wanted.shape):
        alike = [(y, list(each.shape).index(dim)) for each, y in others if dim.is_param and dim in each.shape]
        if alike:
            # Zeros along that axis of the other input, whose length may not be known yet.
            y, at = alike[0]
            line = y[tuple(slice(None) if each == at else 0 for each in range(y.rank))]
            zeros = flow.ops.where(line == line, *[flow.constant(0, data_type)] * 2)
            x = x + zeros[(..., *[None] * (x.rank - 1 - axis))]
        elif axis and not dim.is_value:
            raise PipelineError(f"Nothing says how long axis {axis} of {wanted} is. Give it a column in 'input'.")
    return x
