"""gtpipe for PyTorch: map-style datasets for a DataLoader, and `batches` as torch tensors."""

import functools
import operator
import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from typing import Any, SupportsIndex

import numpy as np

from gtpipe.errors import ArgumentError, OutOfRangeError
from gtpipe.perception import dataset, kinds
from gtpipe.perception.captures import Captures
from gtpipe.perception.element_type import Array, ElementType
from gtpipe.perception.schema import Schema
from gtpipe.perception.sources import Paths
from gtpipe.perception.tensor import Tensor
from gtpipe.pipelines import batch, feed
from gtpipe.pipelines.job import Job, serial_job
from gtpipe.pipelines.pipeline import PipelineLike, load_pipeline
from gtpipe.pipelines.plan import Plan
from gtpipe.pipelines.targets import Detector, require
from gtpipe.pipelines.workers import whole_number

try:
    import torch
    from torch.utils.data._utils.collate import default_collate_fn_map
except ModuleNotFoundError as error:
    raise ModuleNotFoundError(
        "gtpipe.torch needs PyTorch. Install it, or gtpipe's 'torch' extra.", name="torch"
    ) from error

__all__ = ["Batch", "Batches", "Dataset", "Detection", "batches", "collate"]

_ROWS_AT_ONCE = 64


class _Sample(dict[str, Any]):
    """A type of its own, so that a DataLoader's default collation knows it."""


class _Pair(tuple[Any, Any]):
    """An image and its target."""


class Dataset(torch.utils.data.Dataset):  # type: ignore[misc]
    """Captures after a pipeline, each a dict with torch tensors for the tensor columns. Steps run on the CPU.

    Args:
        src: what `gtpipe.open` takes or returns.
        columns: which of the pipeline's results to give. Nothing else is read or computed.
        seed: for random steps, with the number that `set_epoch` was given.
        transform: applied to each item.
    """

    def __init__(
        self,
        src: Paths | dataset.Dataset,
        pipeline: PipelineLike | None = None,
        *,
        split: str | None = None,
        columns: Iterable[str] | None = None,
        seed: int = 0,
        transform: Callable[..., Any] | None = None,
    ) -> None:
        self._data = (src if isinstance(src, dataset.Dataset) else dataset.open(src))._in_split(split)
        self._pipeline, self._seed = load_pipeline(pipeline), whole_number("seed", seed, 0, 2**64 - 1)
        self._columns = None if columns is None else [columns] if isinstance(columns, str) else list(columns)
        plan = self._plan()
        self._schema, self._changes_rows, self.transform = plan.schema, bool(plan.selections), transform
        # Shared, so that workers which outlive an epoch learn of the next.
        self._epoch_number = torch.zeros((), dtype=torch.int64).share_memory_()
        self._job: tuple[int, int, Job] | None = None
        self._ends: tuple[int, Array] | None = None

    @property
    def schema(self) -> Schema:
        """The columns that an item is made from."""
        return self._schema

    def set_epoch(self, epoch: int) -> None:
        """Call it before each epoch, or random steps will do the same in all."""
        self._epoch_number.fill_(whole_number("epoch", epoch, 0))
        self._item_ends()  # once here, and not in every new worker

    def __len__(self) -> int:
        ends = self._item_ends()
        return len(self._data) if ends is None or not len(ends) else int(ends[-1])

    def __getitem__(self, index: SupportsIndex) -> Any:
        row = dataset.Row(self._schema, self._captures(index), 0)
        item = _Sample(
            {name: _to_torch(value.numpy()) if isinstance(value, Tensor) else value for name, value in row.items()}
        )
        return self.transform(item) if self.transform else item

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "_job": None}

    def _captures(self, index: SupportsIndex) -> Captures:
        ends, length, place = self._item_ends(), len(self), operator.index(index)
        if not -length <= place < length:
            raise OutOfRangeError(f"There is no item {place}: the dataset has {length}.")
        row, part = place % length, 0
        if ends is not None:
            row = int(np.searchsorted(ends, place % length, "right"))
            part = place % length - (int(ends[row - 1]) if row else 0)
        captures = self._current_job().run_part(self._data._rows[row], part)
        assert captures
        return captures

    def _plan(self) -> Plan:
        return Plan(self._pipeline, self._data.schema, frozenset(), self._columns)

    def _current_job(self) -> Job:
        """Each process makes its own, for each epoch."""
        process, epoch = os.getpid(), int(self._epoch_number)
        if not self._job or self._job[:2] != (process, epoch):
            self._job = process, epoch, serial_job(self._data._source, self._plan(), self._seed, epoch)
        return self._job[2]

    def _item_ends(self) -> Array | None:
        """Where each capture's items end in this epoch. None if each is one item."""
        if not self._changes_rows:
            return None
        if not self._ends or self._ends[0] != int(self._epoch_number):
            job, rows = self._current_job(), self._data._rows
            parts = (job.counts(rows[start : start + _ROWS_AT_ONCE]) for start in range(0, len(rows), _ROWS_AT_ONCE))
            self._ends = int(self._epoch_number), np.cumsum([count for part in parts for count in part], dtype=np.int64)
        return self._ends[1]


class Detection(Dataset):
    """Pairs of an image and its target, as torchvision's detectors take them. The rest is as for `Dataset`.

    Args:
        masks, keypoints: add these to the target.
        first_class: the number of the first class. torchvision keeps 0 for the background.
        pick: the columns to use, where there are several of a kind.
        transform: given the image and the target.
    """

    def __init__(
        self,
        src: Paths | dataset.Dataset,
        pipeline: PipelineLike | None = None,
        *,
        split: str | None = None,
        masks: bool = False,
        keypoints: bool = False,
        first_class: int = 1,
        pick: str | Sequence[str] = (),
        seed: int = 0,
        transform: Callable[..., Any] | None = None,
    ) -> None:
        super().__init__(src, pipeline, split=split, seed=seed, transform=transform)
        self._detector = Detector(self._schema, masks=masks, keypoints=keypoints, first_class=first_class, pick=pick)
        columns = self._detector.columns
        # What a step made of the picture comes before the picture.
        if not (image := columns.best(kinds.IMAGE, kinds.RGB)):
            raise columns.lack("a picture")
        columns.check_picks_are_used()
        self._image, self._columns = image, sorted(columns.used)
        self._schema = self._plan().schema

    @property
    def classes(self) -> dict[int, str]:
        """The name of each number in `labels`."""
        return dict(self._detector.classes)

    def __getitem__(self, index: SupportsIndex) -> Any:
        captures = self._captures(index)

        def pixels(name: str) -> torch.Tensor:
            require(captures.records, name, [bool(cell := captures.tensors[name][0])])
            assert cell
            return _to_torch(cell.read())

        image, mask = torch.atleast_3d(pixels(self._image.name)), self._detector.mask
        image = image if self._image.dims == kinds.CHANNELS_FIRST else image.permute(2, 0, 1)
        is_raw = self._image.element_type is ElementType.BYTE or self._image.kind == kinds.RGB
        image = image.contiguous() / 255 if is_raw else image.contiguous()
        [target] = _targets(self._detector, captures.records, mask and pixels(mask.name)[None], image.device)
        target["image_id"] = operator.index(index) % len(self)
        return _Pair(self.transform(image, target) if self.transform else (image, target))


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
        records = self._inner._records
        detector = Detector(self._inner._schema, masks=masks, keypoints=keypoints, first_class=first_class, pick=pick)
        if mask := detector.mask:
            require(records, mask.name, self._inner.present(mask.name))
        return _targets(detector, records, mask and self[mask.name], self._device)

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
        detector = Detector(self._inner._schema, masks=False, keypoints=keypoints, first_class=first_class, pick=pick)
        fields, counts = detector.of(self._inner._records)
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
        return self._tensors[name] if name in self._tensors else self._inner[name]

    def __iter__(self) -> Iterator[str]:
        return iter(self._inner)

    def __len__(self) -> int:
        return len(self._inner)

    def __repr__(self) -> str:
        return repr(self._inner)


class Batches:
    """What `batches` returns. It has a length, and each loop over it gives the same batches."""

    def __init__(self, inner: feed.Batches) -> None:
        self._inner = inner

    @property
    def schema(self) -> Schema:
        """The columns of each batch."""
        return self._inner.schema

    def classes(self, *, first_class: int = 1, pick: str | Sequence[str] = ()) -> dict[int, str]:
        """The name of each number in the targets' `labels`."""
        return Detector(self.schema, masks=False, keypoints=False, first_class=first_class, pick=pick).classes

    def __len__(self) -> int:
        return len(self._inner)

    def __iter__(self) -> Iterator[Batch]:
        return map(Batch, self._inner)

    def __next__(self) -> Batch:
        return Batch(next(self._inner))


@functools.wraps(feed.batches, assigned=("__doc__",), updated=())
def batches(*arguments: Any, **options: Any) -> Batches:
    return Batches(feed.batches(*arguments, **options))


def _targets(detector: Detector, records: Any, masks: Any, device: torch.device) -> list[dict[str, Any]]:
    fields, counts = detector.of(records)
    parts = {name: torch.from_numpy(values).to(device).split(counts.tolist()) for name, values in fields.items()}
    targets = [{name: each[row] for name, each in parts.items()} for row in range(len(counts))]
    for target, ids in zip(targets, () if masks is None else masks, strict=False):
        target["masks"] = (ids == target["instance_ids"][:, None, None].int()).view(torch.uint8)
    return targets


def _to_torch(values: Array) -> torch.Tensor:
    """A plain dataset's arrays are its files, which must not be written to."""
    return torch.from_numpy(values if values.flags.writeable else values.copy())


def _stacks(values: Sequence[Any]) -> bool:
    return all(isinstance(each, torch.Tensor) and each.shape == values[0].shape for each in values)
