"""gtpipe for PyTorch: map-style datasets for a DataLoader, and `batches` as torch tensors."""

import functools
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError
from gtpipe.perception import dataset
from gtpipe.perception.labels.class_lists import ClassesLike
from gtpipe.perception.model.captures import Captures
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Schema
from gtpipe.pipelines.loader import batch
from gtpipe.pipelines.loader import batches as loader
from gtpipe.pipelines.loader.items import Items, Place
from gtpipe.pipelines.loader.loading import DatasetLike, Loading
from gtpipe.pipelines.loader.missing import NO_SHAPE, Missing, fixed_shape, lacking
from gtpipe.pipelines.loader.model_input import input_image, model_values
from gtpipe.pipelines.loader.targets import Detector, Targets
from gtpipe.pipelines.plan.pipeline import PipelineLike, load_pipeline
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.pipelines.runtime.workers import whole_number

try:
    import torch
    from torch.utils.data._utils.collate import default_collate_fn_map
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "gtpipe.torch needs PyTorch. Install it, or gtpipe's 'torch' extra.", name="torch"
    ) from error

__all__ = ["Batch", "Batches", "Dataset", "Detection", "batches", "collate"]

_UNPINNED = -1


class _Sample(dict[str, Any]):
    """A type of its own, so that a DataLoader's default collation knows it."""


class _Pair(tuple[Any, Any]):
    """An image and its target."""


class Dataset(torch.utils.data.Dataset):  # type: ignore[misc]
    """Captures after a pipeline, each a dict with torch tensors for the tensor columns. Steps run on the CPU.

    Args:
        src: what `gtpipe.open` takes or returns.
        split, columns, classes: as for `gtpipe.batches`.
        missing: a tensor that a capture lacks is None by default. With "error" the item raises; "skip" and
            "zeros" are as for `gtpipe.batches`.
        seed: for random steps.
        epoch: pins the random steps. By default they draw afresh each time an item is fetched.
        transform: applied to each item.
    """

    def __init__(
        self,
        src: DatasetLike,
        pipeline: PipelineLike | None = None,
        *,
        split: str | None = None,
        columns: Iterable[str] | None = None,
        classes: ClassesLike | None = None,
        missing: str | None = None,
        seed: int = 0,
        epoch: int | None = None,
        transform: Callable[..., Any] | None = None,
    ) -> None:
        self._missing = None if missing is None else coerce("missing", missing, Missing)
        self._seed, self.transform = whole_number("seed", seed, 0, 2**64 - 1), transform
        # Shared, so that workers which outlive an epoch learn of the next.
        self._epoch = torch.full((), _UNPINNED, dtype=torch.int64).share_memory_()
        if epoch is not None:
            self.set_epoch(epoch)
        loading = Loading(src, split, load_pipeline(pipeline, classes), self._missing)
        plan = self._choose(loading, columns)
        self._schema, self._items = plan.schema, Items(loading, plan, self._seed)

    @property
    def schema(self) -> Schema:
        """The columns that an item is made from."""
        return self._schema

    def set_epoch(self, epoch: int) -> None:
        """Pin the random steps: from now on, an item is what `batches` gives for its row in that epoch."""
        self._epoch.fill_(whole_number("epoch", epoch, 0))

    def __len__(self) -> int:
        return len(self._items)

    def __getitem__(self, index: SupportsIndex) -> Any:
        captures = self._fetch(self._items.place(index))
        row = dataset.Row(self._schema, captures, 0)
        item = _Sample({name: self._tensor(captures, name) if name in captures.tensors else row[name] for name in row})
        return self.transform(item) if self.transform else item

    def _choose(self, loading: Loading, columns: Iterable[str] | None) -> Plan:
        return loading.choose(columns)

    def _fetch(self, place: Place) -> Captures:
        epoch = int(self._epoch)
        return self._items.fetch(place, None if epoch == _UNPINNED else epoch)

    def _tensor(self, captures: Captures, name: str, shape: tuple[int, ...] | None = None) -> Any:
        """`shape` is for zeros, where the column's varies by row."""
        if cell := captures.tensors[name][0]:
            return _to_torch(cell.read())
        if self._missing is None:
            return None
        column = self._schema[name]
        if self._missing is not Missing.ZEROS:
            raise lacking(captures.key(0), name)
        if (shape := shape or fixed_shape(column)) is None:
            raise lacking(captures.key(0), name, NO_SHAPE)
        assert column.element_type
        return _to_torch(np.zeros(shape, column.element_type.dtype))


class Detection(Dataset):
    """Pairs of an image and its target, as torchvision's detectors take them. The rest is as for `Dataset`.

    Args:
        masks, keypoints: add these to the target.
        first_class: the number of the first class. torchvision keeps 0 for the background.
        pick: the columns to use, where there are several of a kind.
        missing: for a capture that lacks the image or a label that was asked for: "error", "skip" or "zeros".
        transform: given the image and the target.
    """

    def __init__(
        self,
        src: DatasetLike,
        pipeline: PipelineLike | None = None,
        *,
        split: str | None = None,
        masks: bool = False,
        keypoints: bool = False,
        first_class: int = 1,
        pick: str | Sequence[str] = (),
        classes: ClassesLike | None = None,
        missing: str = "error",
        seed: int = 0,
        epoch: int | None = None,
        transform: Callable[..., Any] | None = None,
    ) -> None:
        allows_zeros = coerce("missing", missing, Missing) is Missing.ZEROS
        self._new_detector = functools.partial(
            Detector, masks=masks, keypoints=keypoints, first_class=first_class, pick=pick, allows_zeros=allows_zeros
        )
        super().__init__(
            src, pipeline, split=split, classes=classes, missing=missing, seed=seed, epoch=epoch, transform=transform
        )

    @property
    def classes(self) -> dict[int, str]:
        """The name of each number in `labels`."""
        return dict(self._detector.classes)

    def __getitem__(self, index: SupportsIndex) -> Any:
        captures = self._fetch(place := self._items.place(index))
        values = self._tensor(captures, self._image.name).numpy()
        image = torch.from_numpy(model_values(self._image, values, captures.key(0)))
        mask = self._detector.mask and self._tensor(captures, self._detector.mask.name, image.shape[1:])[None]

        def read_mask(name: str, row: int) -> Array | None:
            return cell.read() if (cell := captures.tensors[name][row]) else None

        [target] = _targets(self._detector.of(captures.records, read_mask), mask, image.device)
        target["image_id"] = self._items.image_id(place, captures)
        return _Pair(self.transform(image, target) if self.transform else (image, target))

    def _choose(self, loading: Loading, columns: Iterable[str] | None) -> Plan:
        plan = loading.plan()
        self._detector = self._new_detector(plan.offered)
        used = self._detector.columns
        self._image = input_image(plan, used, self._detector.boxes)
        used.check_picks_are_used()
        return loading.choose(sorted(used.used), self._detector.optional)


def collate(items: Sequence[Any], **_: Any) -> Any:
    """What a DataLoader does with these datasets' items: tensors of one shape are stacked, and the rest are lists.

    Pairs become a list of images and a list of targets.
    """
    if not isinstance(items[0], Mapping):
        return tuple(map(list, zip(*items, strict=True)))
    columns = {name: [item[name] for item in items] for name in items[0]}
    return {
        name: torch.utils.data.default_collate(values) if _stacks(values) else values
        for name, values in columns.items()
    }


default_collate_fn_map.update({_Sample: collate, _Pair: collate})


class Batch(Mapping[str, Any]):
    """A batch of `gtpipe.batches`, whose tensor columns are torch tensors over the same memory."""

    def __init__(self, inner: batch.Batch) -> None:
        self._inner = inner
        self._tensors = {
            name: torch.from_dlpack(tensor) for name, tensor in inner._tensors.items() if tensor is not None
        }
        self._device = next((tensor.device for tensor in self._tensors.values()), torch.device("cpu"))

    @property
    def size(self) -> int:
        """The number of captures."""
        return self._inner.size

    def present(self, name: str) -> torch.Tensor:
        """For each capture, whether it has a value in that column."""
        return torch.tensor(self._inner.present(name), device=self._device)

    def targets(
        self, *, masks: bool = False, keypoints: bool = False, first_class: int = 1, pick: str | Sequence[str] = ()
    ) -> list[dict[str, torch.Tensor]]:
        """A dict for each capture, as `Detection` gives it, on the batch's device."""
        detector = self._detector(masks, keypoints, first_class, pick)
        ids = detector.mask and self[detector.mask.name]
        if detector.mask and ids is None:
            raise lacking(Captures(self._inner._records, {}).key(0), detector.mask.name, NO_SHAPE)
        return _targets(detector.of(self._inner._records, self._inner._row_of), ids, self._device)

    def padded(
        self,
        length: int | None = None,
        *,
        keypoints: bool = False,
        first_class: int = 1,
        pick: str | Sequence[str] = (),
    ) -> dict[str, torch.Tensor]:
        """The fields of `targets` as (N, length, ...), and `counts`. By default, `length` is the highest count.

        `labels` is padded with -1, and the others with 0.
        """
        detector = self._detector(False, keypoints, first_class, pick)
        fields, counts, _ = detector.of(self._inner._records, self._inner._row_of)
        length = int(counts.max()) if length is None else whole_number("length", length, 0)
        if counts.max() > length:
            raise ArgumentError(
                f"A capture has {counts.max()} objects, but 'length' is {length}. Raise it, or filter the objects."
            )
        padded = {"counts": counts}
        for name, values in fields.items():
            padded[name] = np.full((self.size, length, *values.shape[1:]), -(name == "labels"), values.dtype)
            padded[name][np.arange(length) < counts[:, None]] = values
        return {name: torch.from_numpy(values).to(self._device) for name, values in padded.items()}

    def __getitem__(self, name: str) -> Any:
        value = self._inner[name]  # which raises for a tensor that some capture lacks
        return self._tensors.get(name, value)

    def __contains__(self, name: object) -> bool:
        return name in self._inner

    def __iter__(self) -> Iterator[str]:
        return iter(self._inner)

    def __len__(self) -> int:
        return len(self._inner)

    def __repr__(self) -> str:
        return repr(self._inner)

    def _detector(self, masks: bool, keypoints: bool, first_class: int, pick: str | Sequence[str]) -> Detector:
        schema, allows_zeros = self._inner._schema, self._inner._allows_zeros
        return Detector(
            schema, masks=masks, keypoints=keypoints, first_class=first_class, pick=pick, allows_zeros=allows_zeros
        )


class Batches:
    """What `batches` returns. It has a length, and each loop over it is the next epoch, unless one was given."""

    def __init__(self, inner: loader.Batches) -> None:
        self._inner = inner

    @property
    def schema(self) -> Schema:
        """The columns of each batch."""
        return self._inner.schema

    def classes(self, *, first_class: int = 1, pick: str | Sequence[str] = ()) -> dict[int, str]:
        """The name of each number in the targets' `labels`."""
        return Detector(self.schema, first_class=first_class, pick=pick).classes

    def set_epoch(self, epoch: int) -> None:
        """Pin the order and the random steps of the passes that follow."""
        self._inner.set_epoch(epoch)

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Iterator[Batch]:
        return map(Batch, self._inner)

    def __next__(self) -> Batch:
        return Batch(next(self._inner))


@functools.wraps(loader.batches, assigned=("__doc__",), updated=())
def batches(*arguments: Any, **options: Any) -> Batches:
    return Batches(loader.batches(*arguments, **options))


def _targets(found: Targets, masks: Any, device: torch.device) -> list[dict[str, Any]]:
    fields, counts, families = found
    parts = {name: torch.from_numpy(values).to(device).split(counts.tolist()) for name, values in fields.items()}
    targets = [{name: each[row] for name, each in parts.items()} for row in range(len(counts))]
    for target, ids in zip(targets, () if masks is None else masks, strict=False):
        target["masks"] = (ids == target["instance_ids"][:, None, None].int()).view(torch.uint8)
    for (row, parent), family in () if masks is None else families.items():
        pixels = torch.isin(masks[row].int(), torch.tensor(family, dtype=torch.int32, device=device))
        targets[row]["masks"][targets[row]["instance_ids"] == parent] = pixels.view(torch.uint8)
    return targets


def _to_torch(values: Array) -> torch.Tensor:
    """A plain dataset's arrays are its files, which must not be written to."""
    return torch.from_numpy(values if values.flags.writeable else values.copy())


def _stacks(values: Sequence[Any]) -> bool:
    return all(isinstance(each, torch.Tensor) and each.shape == values[0].shape for each in values)
