"""gtpipe for PyTorch: map-style datasets for a DataLoader, and `batches` as torch tensors."""

import copy
import functools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from gtpipe._arguments import checked_integer, coerce
from gtpipe.errors import ArgumentError, DataError, OutOfRangeError, PipelineError
from gtpipe.perception.dataset import Row, SourceLike
from gtpipe.perception.exporters.common.numbering import image_id
from gtpipe.perception.labels.boxes import Detections
from gtpipe.perception.labels.class_lists import ClassesLike
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Schema
from gtpipe.pipelines.backends.cpu import serial_runner
from gtpipe.pipelines.loader import batch
from gtpipe.pipelines.loader import batches as loader
from gtpipe.pipelines.loader.epochs import FetchCounter, PassCounter
from gtpipe.pipelines.loader.loading import NO_SHAPE, Loading, Missing, fixed_shape, key_of, lacking
from gtpipe.pipelines.loader.targets import Pick, TargetMaker, input_image, model_values
from gtpipe.pipelines.plan.pipeline import PipelineLike, load_pipeline
from gtpipe.pipelines.runtime.runner import Runner, naming_unreadable
from gtpipe.pipelines.trace.host import OBJECT

try:
    import torch
    from torch.utils.data._utils.collate import default_collate_fn_map
except ModuleNotFoundError as error:
    raise ModuleNotFoundError("gtpipe.torch needs PyTorch. Install it with: pip install torch", name="torch") from error

__all__ = ["Batch", "Batches", "Dataset", "Detection", "batches", "collate"]

_UNPINNED = -1
_EPOCHS_COMPARED = 1, 2, 3


class _Sample(dict[str, Any]):
    """A type of its own, so that a DataLoader's default collation knows it."""


class _Pair(tuple[Any, Any]):
    """An image and its target."""


class _MaskReader(NamedTuple):
    """Gives the masks of an item or a batch, by column name and row."""

    has: Callable[[str, int], bool]
    read: Callable[[str, int], Array]


class Dataset(torch.utils.data.Dataset):  # type: ignore[misc]
    """A map-style dataset of captures after a pipeline, for a `DataLoader`. Steps run on the CPU.

    An item is a dict of the columns, with torch tensors for the tensor columns.

    Args:
        src: A path or URL, a `gtpipe.Dataset`, or a list of these, which are merged.
        pipeline: The steps: a TOML file's path, the same structure as a dict, or a list of steps.
        split: The split to take, such as `"train"`, or `"all"`. It is needed if the source has several.
        columns: Which of the pipeline's results to give. By default, all.
        classes: Pins the class numbers, as for `gtpipe.batches`.
        missing: What to do about a tensor that a capture lacks. By default it is None. With `"error"` fetching the
            item raises, `"zeros"` puts zeros in its place, and `"skip"` leaves the capture out.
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
        self._loading = Loading(src, split, load_pipeline(pipeline, classes), missing)
        self._choose(columns)
        self._runners: dict[int, Runner] = {}
        self._starts = np.cumsum(np.append(0, self._constant_counts()))
        """Where each capture's items start, and where the last ends."""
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
        _, captures = self._fetch(index)
        row, item = Row(self.schema, captures, 0), _Sample()
        for name, column in self.schema.items():
            item[name] = _to_torch(self._values(captures, name)) if column.is_tensor else row[name]
        return self.transform(item) if self.transform else item

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_runners": {}}

    def _choose(self, columns: Iterable[str] | None) -> None:
        self._loading.choose(columns)

    def _constant_counts(self) -> Array:
        """How many items each capture becomes. Steps whose draws change that are refused."""
        counts = self._runner(0).count_rows(self._loading.rows)
        # Most random steps, such as a flip before `crop_objects`, reach the choice of rows without changing it.
        for epoch in _EPOCHS_COMPARED if self._loading.plan.selects_at_random else ():
            if (self._runner(epoch).count_rows(self._loading.rows) != counts).any():
                raise PipelineError(
                    "A random step changes which rows 'filter_frames' or 'crop_objects' gives, so the dataset's length "
                    "would change by epoch. Move the random step after it, or use gtpipe.torch.batches."
                )
        return counts

    def _runner(self, epoch: int) -> Runner:
        """Each process has a runner of its own, and a fresh plan: a forked one may hold locks of the parent's."""
        if os.getpid() not in self._runners:
            plan = copy.copy(self._loading.plan) if self._runners else self._loading.plan
            self._runners = {os.getpid(): serial_runner(self._loading.source, plan, self._seed)}
        return self._runners[os.getpid()].at_epoch(epoch)

    def _fetch(self, index: SupportsIndex) -> tuple[int, Captures]:
        """Compute an item. It comes with its row in the source."""
        length, number, epoch = int(self._starts[-1]), operator.index(index), int(self._epoch)
        if not -length <= number < length:
            raise OutOfRangeError(f"There is no item {number}: the dataset has {length}.")
        at = self._starts.searchsorted(number % length, "right") - 1
        row, part = int(self._loading.rows[at]), number % length - int(self._starts[at])
        runner = self._runner(self._fetches.next_epoch() if epoch == _UNPINNED else epoch)
        # A rare draw may still drop the item. It then gets the draws with which it was counted.
        if captures := runner.run_part(row, part) or self._runner(0).run_part(row, part):
            return row, captures
        raise DataError(f"Row {row} of the source has changed since the dataset was made. Make it again.")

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

    Args:
        src: A path or URL, a `gtpipe.Dataset`, or a list of these, which are merged.
        pipeline: The steps: a TOML file's path, the same structure as a dict, or a list of steps.
        split: The split to take, such as `"train"`, or `"all"`. It is needed if the source has several.
        masks: Whether the target has `masks`.
        keypoints: Whether the target has `keypoints`.
        first_class: The number of the first class. torchvision keeps 0 for the background.
        pick: The columns to use, where there are several of a kind.
        classes: Pins the class numbers, as for `gtpipe.batches`.
        missing: What to do about a capture that lacks the image or a label that was asked for: raise when it is
            fetched, leave it out, or take zeros. Zeros never stand for boxes.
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
        first_class: int = 1,
        pick: Pick = (),
        classes: ClassesLike | None = None,
        missing: Missing = "error",
        seed: int = 0,
        epoch: int | None = None,
        transform: Callable[..., Any] | None = None,
    ) -> None:
        self._target_options, missing = (masks, keypoints, first_class, pick), coerce("missing", missing, Missing)
        super().__init__(
            src, pipeline, split=split, classes=classes, missing=missing, seed=seed, epoch=epoch, transform=transform
        )

    @property
    def classes(self) -> dict[int, str]:
        """The name of each number in `labels`."""
        return dict(self._maker.classes)

    def __getitem__(self, index: SupportsIndex) -> Any:
        row, captures = self._fetch(index)
        values = model_values(self._image, self._values(captures, self._image.name), captures.key(0))
        image, size = torch.from_numpy(values), (values.shape[1], values.shape[2])
        reader = _MaskReader(
            has=lambda name, _: not captures.tensors[name].has_nulls, read=lambda name, _: self._values(captures, name)
        )
        fields, found = self._maker.make(captures.records, reader, size)
        target: dict[str, Any] = {name: torch.from_numpy(each) for name, each in fields.items()}
        if self._maker.with_masks:
            target["masks"] = _masks(found, 0, size, image.device)
        is_crop = OBJECT in captures.records.column_names and OBJECT not in self._loading.source.schema
        target["image_id"] = image_id(row, captures.records[OBJECT][0].as_py() if is_crop else None)
        return _Pair(self.transform(image, target) if self.transform else (image, target))

    def _choose(self, columns: Iterable[str] | None) -> None:
        self._loading.trace([])
        self._maker = maker = TargetMaker(self._loading, self._loading.plan.offered, *self._target_options)
        self._image = input_image(self._loading.plan, maker.chooser, maker.labelers[0].camera)
        maker.chooser.check_picks_are_used()
        self._loading.choose(sorted(maker.chooser.used), sorted({self._image.name, *maker.required()}))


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


class Batch(batch.Batch):
    """A batch as `gtpipe.batches` gives it, with the same members, whose tensors are torch's over the same memory."""

    def __init__(self, inner: batch.Batch, target_maker: Callable[..., TargetMaker]) -> None:
        super().__init__(**vars(inner))
        self._target_maker = target_maker
        self._tensors = {name: torch.from_dlpack(each) for name, each in self._tensors.items()}
        self._device = next((tensor.device for tensor in self._tensors.values()), torch.device("cpu"))

    def present(self, name: str) -> torch.Tensor:
        """Tell which captures have a value in a column.

        Args:
            name: The column's name.

        Returns:
            A boolean for each capture, on the batch's device.
        """
        return torch.tensor(super().present(name), device=self._device)

    def targets(
        self, *, masks: bool = False, keypoints: bool = False, first_class: int = 1, pick: Pick = ()
    ) -> list[dict[str, torch.Tensor]]:
        """Make each capture's target, as torchvision's detectors take it. Its objects are those of a COCO export.

        Args:
            masks: Whether to add `masks`, uint8 (K, H, W).
            keypoints: Whether to add `keypoints`, float32 (K, J, 3): x, y and the state.
            first_class: The number of the first class. torchvision keeps 0 for the background.
            pick: The columns to use, where there are several of a kind.

        Returns:
            A dict for each capture, on the batch's device. For its K objects it has `boxes`, float32 (K, 4): left,
            top, right and bottom in pixels; and `labels`, `area`, `iscrowd` and `instance_ids`, each (K,).

        Raises:
            UsageError: The batch has no labels of objects or none that were asked for, or it is unclear which to use.
            DataError: Some of a capture's objects, or of the labels that were asked for, cannot be known.
        """
        maker, size = self._target_maker(masks, keypoints, first_class, pick), self._frame_size()
        fields, found = self._fields(maker, size)
        counts = np.bincount(found.owners, minlength=self.size).tolist()
        parts = {name: torch.from_numpy(values).to(self._device).split(counts) for name, values in fields.items()}
        targets = [{name: each[row] for name, each in parts.items()} for row in range(self.size)]
        if masks:
            # The only instance mask is on the device already. Other id maps are made on the host.
            is_on_device = [each.kind for each in maker.masks] == [kinds.INSTANCE]
            maps = self._tensors.get(maker.masks[0].name) if is_on_device else None
            if size is None and maps is None and not all(map(found.mask, range(self.size))):
                raise lacking(key_of(self._records, 0), maker.masks[0].name, NO_SHAPE)
            for row, target in enumerate(targets):
                target["masks"] = _masks(found, row, size, self._device, None if maps is None else maps[row])
        return targets

    def padded(
        self, length: int | None = None, *, keypoints: bool = False, first_class: int = 1, pick: Pick = ()
    ) -> dict[str, torch.Tensor]:
        """Make the targets of all captures as tensors of a fixed length.

        Args:
            length: The number of places for objects. By default, the most that a capture of the batch has.
            keypoints: Whether to add `keypoints`.
            first_class: The number of the first class.
            pick: The columns to use, where there are several of a kind.

        Returns:
            The fields of `targets`, each (N, length, ...), and the (N,) `counts` of objects. `labels` is padded
            with -1, and the others with 0.

        Raises:
            UsageError: As for `targets`, and if a capture has more than `length` objects.
            DataError: As for `targets`.
        """
        fields, found = self._fields(self._target_maker(False, keypoints, first_class, pick), self._frame_size())
        counts = np.bincount(found.owners, minlength=self.size)
        length = int(counts.max()) if length is None else checked_integer("length", length, 0)
        if counts.max() > length:
            raise ArgumentError(
                f"A capture has {counts.max()} objects, but 'length' is {length}. Raise it, or filter the objects."
            )
        padded = {"counts": counts}
        for name, values in fields.items():
            padded[name] = np.full((self.size, length, *values.shape[1:]), -1 if name == "labels" else 0, values.dtype)
            padded[name][np.arange(length) < counts[:, None]] = values
        return {name: torch.from_numpy(values).to(self._device) for name, values in padded.items()}

    def _fields(self, maker: TargetMaker, size: tuple[int, int] | None) -> tuple[dict[str, Array], Detections]:
        reader = _MaskReader(
            has=lambda name, row: bool(self._present[name][row]),
            read=lambda name, row: self._tensors[name][row].numpy(force=True),
        )
        return maker.make(self._records, reader, size)

    def _frame_size(self) -> tuple[int, int] | None:
        """The height and width of the tensors that lie over the frame, if there are any and they agree."""
        sizes = set()
        for name, tensor in self._tensors.items():
            if (dims := self._schema[name].dims) and self._schema[name].kind != kinds.TENSOR:
                sizes.add((tensor.shape[1 + dims.index(kinds.HEIGHT)], tensor.shape[1 + dims.index(kinds.WIDTH)]))
        return sizes.pop() if len(sizes) == 1 else None


class Batches(loader.Batches):
    """A loader as `gtpipe.batches` returns it, with the same members, whose batches hold torch tensors."""

    def __init__(self, inner: loader.Batches) -> None:
        vars(self).update(vars(inner))
        self._makers: dict[str, TargetMaker] = {}

    def classes(self, *, first_class: int = 1, pick: Pick = ()) -> dict[int, str]:
        """Name the classes of the targets.

        Args:
            first_class: As for `Batch.targets`.
            pick: As for `Batch.targets`.

        Returns:
            The name of each number in `labels`. Numbers may have gaps, so size a model by the highest.
        """
        return dict(self._target_maker(False, False, first_class, pick).classes)

    def __iter__(self) -> Iterator[Batch]:
        return map(functools.partial(Batch, target_maker=self._target_maker), super().__iter__())

    def _target_maker(self, *options: Any) -> TargetMaker:
        """Columns are chosen once for each set of options, and not for each batch."""
        if repr(options) not in self._makers:
            self._makers[repr(options)] = TargetMaker(self._loading, self._plan.schema, *options)
        return self._makers[repr(options)]


@functools.wraps(loader.batches, assigned=(), updated=())
def batches(*arguments: Any, **options: Any) -> Batches:
    """Make a loader as `gtpipe.batches` does, with the same arguments, whose batches hold torch tensors.

    Returns:
        The loader. Its tensors lie on the backend's device, and reach torch with no copy.

    Raises:
        GtpipeError: As for `gtpipe.batches`.
    """
    return Batches(loader.batches(*arguments, **options))


def _masks(found: Detections, row: int, size: Any, device: torch.device, ids: Any = None) -> torch.Tensor:
    """The (K, H, W) masks of one capture's objects. `ids` is its id map, if that is on the device already."""
    mask, wanted = found.mask(row), found.mask_ids[found.owners == row].tolist()
    if ids is None:
        ids = _to_torch(mask.ids if mask else np.zeros(size, np.int32)).to(device)
    as_ids = functools.partial(torch.tensor, dtype=torch.int32, device=device)
    masks = ids == as_ids(wanted)[:, None, None]
    for place, id_ in enumerate(wanted):
        if mask and id_ in mask.descendants:
            masks[place] = torch.isin(ids.int(), as_ids([id_, *mask.descendants[id_]]))
    return masks.view(torch.uint8)


def _to_torch(values: Array | None) -> Any:
    """Share an array with torch. A plain dataset's arrays are its files, so those are copied."""
    return None if values is None else torch.from_numpy(values if values.flags.writeable else values.copy())


def _stacks(values: Sequence[Any]) -> bool:
    return all(isinstance(each, torch.Tensor) and each.shape == values[0].shape for each in values)
