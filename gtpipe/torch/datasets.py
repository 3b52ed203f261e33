"""Map-style datasets for a DataLoader."""

import copy
import operator
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np
import torch
from torch.utils.data._utils.collate import default_collate_fn_map

from gtpipe._arguments import checked_integer, coerce
from gtpipe.errors import DataError, OutOfRangeError, PipelineError
from gtpipe.perception.dataset import Row, SourceLike
from gtpipe.perception.exporters.common.numbering import image_id
from gtpipe.perception.labels.class_lists import ClassesLike
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Schema
from gtpipe.pipelines.backends.cpu import serial_runner
from gtpipe.pipelines.loader.epochs import FetchCounter, PassCounter
from gtpipe.pipelines.loader.loading import NO_SHAPE, Loading, Missing, fixed_shape, lacking
from gtpipe.pipelines.loader.sample_shape import checked_shape, nested
from gtpipe.pipelines.loader.samples import Samples, for_samples
from gtpipe.pipelines.loader.targets import Pick, TargetMaker, input_image, model_values
from gtpipe.pipelines.plan.pipeline import PipelineLike, load_pipeline
from gtpipe.pipelines.runtime.runner import Runner, naming_unreadable
from gtpipe.pipelines.trace.host import OBJECT
from gtpipe.torch.devices import as_tensor
from gtpipe.torch.targets import MaskReader, object_masks

_UNPINNED = -1
_EPOCHS_COMPARED = 1, 2, 3


class _Sample(dict[str, Any]):
    """A type of its own, so that a DataLoader's default collation knows it."""


class _Pair(tuple[Any, Any]):
    """An image and its target."""


class Dataset(torch.utils.data.Dataset):  # type: ignore[misc]
    """A map-style dataset of captures after a pipeline, for a `DataLoader`. Steps run on the CPU.

    An item is a dict of the columns, with torch tensors for the tensor columns. With `clip` or `views`, tensors of
    one shape are stacked to (T, V, ...), and other values are in nested lists.

    Args:
        src: A path or URL, a `gtpipe.Dataset`, or a list of these, which are merged.
        pipeline: The steps: a TOML file's path, the same structure as a dict, or a list of steps.
        split: The split to take, such as `"train"`, or `"all"`. It is needed if the source has several.
        columns: Which of the pipeline's results to give. By default, all.
        classes: Pins the class numbers, as for `gtpipe.batches`.
        missing: What to do about a tensor that a capture lacks. By default it is None. With `"error"` fetching the
            item raises, `"zeros"` puts zeros in its place, and `"skip"` leaves the capture out.
        views: The sensors of which an item has a capture each, as for `gtpipe.batches`.
        clip: The number of frames in an item, as for `gtpipe.batches`.
        stride: How many steps lie between the frames of a clip.
        seed: For random steps.
        epoch: Pins the random steps. By default they draw afresh each time an item is fetched.
        transform: Called with each item. Its result is given instead.

    Raises:
        UsageError: An argument is wrong, the pipeline does not fit the source, `split` is needed, or a random step
            would change the dataset's length from epoch to epoch.
        DataError: A file is damaged. Fetching an item can raise it too.
    """

    def __init__(
        self,
        src: SourceLike,
        pipeline: PipelineLike | None = None,
        *,
        split: str | None = None,
        columns: Iterable[str] | None = None,
        classes: ClassesLike | None = None,
        missing: Missing | None = None,
        views: Sequence[str] | None = None,
        clip: int | None = None,
        stride: int = 1,
        seed: int = 0,
        epoch: int | None = None,
        transform: Callable[..., Any] | None = None,
    ) -> None:
        missing, self._seed = coerce("missing", missing, Missing | None), checked_integer("seed", seed, 0, 2**64 - 1)
        self.transform = transform
        # Shared, so that workers which outlive an epoch learn of the next.
        self._epoch = torch.full((), _UNPINNED, dtype=torch.int64).share_memory_()
        if epoch is not None:
            self.set_epoch(epoch)
        shape = checked_shape(views, clip, stride)
        self._loading = Loading(src, split, for_samples(load_pipeline(pipeline, classes), shape), missing)
        self._choose(columns)
        self._samples = shape and Samples(self._loading, shape)
        self._rows = self._loading.rows[self._samples.places] if self._samples else self._loading.rows
        self._runners: dict[int, Runner] = {}
        self._starts = np.cumsum(np.append(0, self._constant_counts()))
        """Where the items of each of `_rows` start, and where the last ends."""
        if not self._starts[-1]:
            self._loading.explain_no_rows()
        self._fetches = FetchCounter(PassCounter((self._loading.identity(), "items", self._seed)))

    @property
    def schema(self) -> Schema:
        """The columns that an item is made from."""
        return self._loading.schema

    def set_epoch(self, epoch: int) -> None:
        """Pin the random steps, also in a `DataLoader`'s persistent workers.

        Args:
            epoch: The epoch's number, from 0. An item is then what `batches` gives for its row in that epoch.
        """
        self._epoch.fill_(checked_integer("epoch", epoch, 0))

    def __len__(self) -> int:
        return int(self._starts[-1])

    def __getitem__(self, index: SupportsIndex) -> Any:
        parts = [self._columns(capture) for _, capture in self._fetch(index)]
        item = _Sample((name, self._joined([each[name] for each in parts])) for name in self.schema)
        return self.transform(item) if self.transform else item

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runners": {}}

    def _choose(self, columns: Iterable[str] | None) -> None:
        self._loading.choose(columns)

    def _columns(self, capture: Captures) -> dict[str, Any]:
        row, values = Row(self.schema, capture, 0), {}
        for name, column in self.schema.items():
            value = self._values(capture, name) if column.is_tensor else row[name]
            values[name] = as_tensor(value) if column.is_tensor and value is not None else value
        return values

    def _joined(self, values: list[Any]) -> Any:
        """One value of an item, from those of its captures."""
        if not self._samples:
            return values[0]
        axes = self._samples.axes
        return torch.stack(values).unflatten(0, axes) if _stacks(values) else nested(values, axes)[0]

    def _counts(self, epoch: int) -> Array:
        count_rows = self._runner(epoch).count_rows
        return self._samples.count(self._rows, count_rows) if self._samples else count_rows(self._rows)

    def _constant_counts(self) -> Array:
        """How many items each capture becomes. Steps whose draws change that are refused."""
        counts = self._counts(0)
        # Most random steps, such as a flip before `crop_objects`, reach the choice of rows without changing it.
        for epoch in _EPOCHS_COMPARED if self._loading.plan.selects_at_random else ():
            if (self._counts(epoch) != counts).any():
                raise PipelineError(
                    "A random step changes which rows 'filter_frames' or 'crop_objects' gives, so the dataset's length "
                    "would change by epoch. Move the random step after it, or use gtpipe.torch.batches."
                )
        return counts

    def _runner(self, epoch: int) -> Runner:
        """Each process has a runner of its own, and a fresh plan: a forked one may hold locks of the parent's."""
        if os.getpid() not in self._runners:
            plan = copy.copy(self._loading.plan) if self._runners else self._loading.plan
            whole = self._loading.source
            source = self._samples.source if self._samples else whole
            self._runners = {os.getpid(): serial_runner(source, plan, self._seed, whole=whole, pool=self._loading.pool)}
        return self._runners[os.getpid()].at_epoch(epoch)

    def _fetch(self, index: SupportsIndex) -> list[tuple[int, Captures]]:
        """Compute an item's captures. Each comes with its row in the source."""
        length, number, epoch = int(self._starts[-1]), operator.index(index), int(self._epoch)
        if not -length <= number < length:
            raise OutOfRangeError(f"There is no item {number}: the dataset has {length}.")
        at = self._starts.searchsorted(number % length, "right") - 1
        row, part = int(self._rows[at]), number % length - int(self._starts[at])
        epoch = self._fetches.next_epoch() if epoch == _UNPINNED else epoch
        # A rare draw may still drop the item. It then gets the draws with which it was counted.
        if captures := self._computed(row, part, epoch) or self._computed(row, part, 0):
            return captures
        raise DataError(f"Row {row} of the source has changed since the dataset was made. Make it again.")

    def _computed(self, row: int, part: int, epoch: int) -> list[tuple[int, Captures]]:
        """As `_fetch`, but empty if a step drops any of them."""
        if not self._samples:
            capture = self._runner(epoch).run_part(row, part)
            return [(row, capture)] if capture else []
        (numbers,) = self._samples.numbers(np.array([row]), self._seed, epoch)
        captures, rows = self._runner(epoch).run(numbers.tolist()), self._samples.source.rows_of(numbers).tolist()
        if not captures or len(captures) < len(rows):
            return []
        return [(own, captures.slice(at, at + 1)) for at, own in enumerate(rows)]

    def _values(self, captures: Captures, name: str) -> Any:
        """Read an item's tensor, or do what `missing` says if it has none."""
        if tensor := captures.tensors[name][0]:
            with naming_unreadable(captures):
                return tensor.read()
        if self._loading.missing is None:
            return None
        if self._loading.missing != "zeros":
            raise lacking(captures.key(0), name)
        column = self.schema[name]
        if (shape := fixed_shape(column)) is None or not column.element_type:
            raise lacking(captures.key(0), name, NO_SHAPE)
        return np.zeros(shape, column.element_type.dtype)


class Detection(Dataset):
    """A map-style dataset of images and their targets, as torchvision's detectors take them.

    An item is a pair. Its image is float32 (C, H, W), and runs from 0 to 1 unless `normalize` made it. Its target is
    what `Batch.targets` gives, with the `image_id` that a COCO export of the whole source has. The objects are that
    export's too: those of the 2D boxes, or else of the instance mask, the keypoints or the semantic mask.
    With `clip` or `views`, the images are stacked to (T, V, C, H, W), and the targets are in nested lists.

    Args:
        src: A path or URL, a `gtpipe.Dataset`, or a list of these, which are merged.
        pipeline: The steps: a TOML file's path, the same structure as a dict, or a list of steps.
        split: The split to take, such as `"train"`, or `"all"`. It is needed if the source has several.
        masks: Whether the target has `masks`.
        keypoints: Whether the target has `keypoints`.
        boxes3d: Whether the target has the `translations`, `sizes` and `rotations` of 3D boxes.
        first_class: The number of the first class. torchvision keeps 0 for the background.
        pick: The columns to use, where there are several of a kind.
        classes: Pins the class numbers, as for `gtpipe.batches`.
        missing: What to do about a capture that lacks the image or a label that was asked for: raise when it is
            fetched, leave it out, or take zeros. Zeros never stand for boxes.
        views: The sensors of which an item has a capture each, as for `gtpipe.batches`.
        clip: The number of frames in an item, as for `gtpipe.batches`.
        stride: How many steps lie between the frames of a clip.
        seed: For random steps.
        epoch: Pins the random steps. By default they draw afresh each time an item is fetched.
        transform: Called with the image and the target. It returns the pair to give instead.

    Raises:
        UsageError: As for `Dataset`, and if the source has no labels of objects or it is unclear which to use.
        DataError: A file is damaged. Fetching an item raises it too if some of its objects cannot be known.
    """

    def __init__(
        self,
        src: SourceLike,
        pipeline: PipelineLike | None = None,
        *,
        split: str | None = None,
        masks: bool = False,
        keypoints: bool = False,
        boxes3d: bool = False,
        first_class: int = 1,
        pick: Pick = (),
        classes: ClassesLike | None = None,
        missing: Missing = "error",
        views: Sequence[str] | None = None,
        clip: int | None = None,
        stride: int = 1,
        seed: int = 0,
        epoch: int | None = None,
        transform: Callable[..., Any] | None = None,
    ) -> None:
        self._target_options = masks, keypoints, first_class, pick, boxes3d
        super().__init__(
            src,
            pipeline,
            split=split,
            classes=classes,
            missing=coerce("missing", missing, Missing),
            views=views,
            clip=clip,
            stride=stride,
            seed=seed,
            epoch=epoch,
            transform=transform,
        )

    @property
    def classes(self) -> dict[int, str]:
        """The name of each number in `labels`."""
        return dict(self._maker.classes)

    def __getitem__(self, index: SupportsIndex) -> Any:
        pairs = [self._pair(row, capture) for row, capture in self._fetch(index)]
        image, target = (self._joined(list(each)) for each in zip(*pairs, strict=True))
        return _Pair(self.transform(image, target) if self.transform else (image, target))

    def _pair(self, row: int, captures: Captures) -> tuple[torch.Tensor, dict[str, Any]]:
        values = model_values(self._image, self._values(captures, self._image.name), captures.key(0))
        image, size = torch.from_numpy(values), (values.shape[1], values.shape[2])
        reader = MaskReader(
            has=lambda name, _: not captures.tensors[name].has_nulls, read=lambda name, _: self._values(captures, name)
        )
        fields, found = self._maker.make(captures.records, reader, size)
        target: dict[str, Any] = {name: torch.from_numpy(each) for name, each in fields.items()}
        if self._maker.with_masks:
            target["masks"] = object_masks(found, 0, as_tensor(found.mask_ids.astype(np.int32)), size)
        is_crop = OBJECT in captures.records.column_names and OBJECT not in self._loading.source.schema
        target["image_id"] = image_id(row, captures.records[OBJECT][0].as_py() if is_crop else None)
        return image, target

    def _choose(self, columns: Iterable[str] | None) -> None:
        self._loading.trace([])
        self._maker = maker = TargetMaker(self._loading, self._loading.plan.offered, *self._target_options)
        self._image = input_image(self._loading.plan, maker.chooser, maker.labelers[0].camera)
        maker.chooser.check_picks_are_used()
        read = maker.chooser.used | maker.chooser.consulted
        self._loading.choose(sorted(read), sorted({self._image.name, *maker.required()}))


def collate(items: Sequence[Any], **_: Any) -> Any:
    """Join the items of `Dataset` or `Detection` into a batch. A `DataLoader` does this by default.

    Pass it as `collate_fn` only if a `transform` returns a dict of its own.

    Args:
        items: Dicts, or pairs of an image and a target.

    Returns:
        For dicts, a dict in which tensors of one shape are stacked and all else is a list. For pairs, a list of
        images and a list of targets.
    """
    if not isinstance(items[0], Mapping):
        return tuple(map(list, zip(*items, strict=True)))
    columns = {name: [item[name] for item in items] for name in items[0]}
    return {
        name: torch.utils.data.default_collate(values) if _stacks(values) else values
        for name, values in columns.items()
    }


default_collate_fn_map.update({_Sample: collate, _Pair: collate})


def _stacks(values: Sequence[Any]) -> bool:
    return all(isinstance(each, torch.Tensor) and each.shape == values[0].shape for each in values)
