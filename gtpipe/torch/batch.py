"""A batch of torch tensors, and its detection targets."""

import dataclasses
from typing import Any, Self

import numpy as np
import torch

from gtpipe._arguments import checked_integer
from gtpipe.errors import ArgumentError
from gtpipe.perception.labels.boxes import Detections
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.loader import batch
from gtpipe.pipelines.loader.loading import NO_SHAPE, key_of, lacking
from gtpipe.pipelines.loader.sample_shape import nested
from gtpipe.pipelines.loader.targets import Pick, TargetMaker
from gtpipe.torch.devices import DeviceLike, Upload, as_device, as_tensor, send
from gtpipe.torch.targets import GroupTargets, MaskReader, object_masks, split_targets, target_maker

_CPU = torch.device("cpu")


@dataclasses.dataclass(eq=False, repr=False)
class Batch(batch.Batch):
    """A batch as `gtpipe.batches` gives it, with the same members, whose tensors are torch's over the same memory."""

    _group: GroupTargets
    _device_without_tensors: torch.device = _CPU

    @property
    def device(self) -> torch.device:
        """Where its tensors and its targets are."""
        return next((each.device for each in self._tensors.values()), self._device_without_tensors)

    def to(self, device: DeviceLike, non_blocking: bool = True) -> Self:
        """Move the batch, as Lightning and Accelerate do. Records stay on the host.

        A copy from the host to a GPU runs on a CUDA stream of its own, and the current stream waits for it.

        Args:
            device: A `torch.device`, its name, or a GPU's number.
            non_blocking: Whether to return while a copy to a GPU is under way. Do not change this batch's tensors then.

        Returns:
            A batch whose tensors, targets and `present` are on that device.

        Raises:
            UsageError: There is no such device.
            BackendError: PyTorch finds no GPU.
        """
        target = as_device(device)
        return self._with(Upload(self._tensors, target).tensors(non_blocking), target)

    def pin_memory(self) -> Self:
        """Return the batch with its host tensors in pinned memory, as `DataLoader(pin_memory=True)` asks."""
        tensors = {name: each.pin_memory() if each.is_cpu else each for name, each in self._tensors.items()}
        return self._with(tensors, self.device)

    def present(self, name: str) -> torch.Tensor:
        """Tell which captures have a value in a column.

        Args:
            name: The column's name.

        Returns:
            A boolean for each capture, on the batch's device.
        """
        return send(super().present(name).copy(), self.device)

    def cameras(self, pick: str | None = None) -> dict[str, torch.Tensor]:
        """Give each capture's camera as `gtpipe.Batch.cameras` does.

        Args:
            pick: The camera's column, where a row has several.

        Returns:
            `K`, `camera_to_world`, `world_to_camera`, `distortion` and `is_fisheye`, on the batch's device.
        """
        return {name: send(each, self.device) for name, each in super().cameras(pick).items()}

    def targets(
        self,
        *,
        masks: bool = False,
        keypoints: bool = False,
        boxes3d: bool = False,
        first_class: int = 1,
        pick: Pick = (),
    ) -> list[Any]:
        """Make each capture's target, as torchvision's detectors take it. Its objects are those of a COCO export.

        Args:
            masks: Whether to add `masks`, uint8 (K, H, W).
            keypoints: Whether to add `keypoints`, float32 (K, J, 3): x, y and the state.
            boxes3d: Whether to add each object's 3D box in the camera's frame, in OpenCV's axes and metres: float32
                `translations` (K, 3) of the centres, full `sizes` (K, 3), and `rotations` (K, 3, 3).
            first_class: The number of the first class. torchvision keeps 0 for the background.
            pick: The columns to use, where there are several of a kind.

        Returns:
            A dict for each capture, on the batch's device. For its K objects it has `boxes`, float32 (K, 4): left,
            top, right and bottom in pixels; and `labels`, `area`, `iscrowd` and `instance_ids`, each (K,).
            With `clip` or `views` the dicts are in nested lists, as in `targets[n][t][v]`.

        Raises:
            UsageError: The batch has no labels of objects or none that were asked for, or it is unclear which to use.
            DataError: Some of a capture's objects, or of the labels that were asked for, cannot be known.
        """
        maker = target_maker(self._group.loading, masks, keypoints, first_class, pick, boxes3d)
        size, device, axes = self._frame_size(), self.device, self._rows.axes
        if not masks and (made := self._group.take(self._rows, maker, size, device)):
            return nested(made, axes) if axes else made
        fields, found = self._fields(maker, size)
        counts = np.bincount(found.owners, minlength=len(self._rows.records)).tolist()
        targets = split_targets(fields, counts, device)
        if masks:
            # The only instance mask is on the device already. Other id maps are made on the host.
            is_on_device = [each.kind for each in maker.masks] == [kinds.INSTANCE]
            maps = self._tensors.get(maker.masks[0].name) if is_on_device else None
            if size is None and maps is None and not all(map(found.mask, range(len(counts)))):
                raise lacking(key_of(self._rows.records, 0), maker.masks[0].name, NO_SHAPE)
            for row, wanted in enumerate(send(found.mask_ids.astype(np.int32), device).split_with_sizes(counts)):
                targets[row]["masks"] = object_masks(found, row, wanted, size, None if maps is None else maps[row])
        return nested(targets, axes) if axes else targets

    def padded(
        self,
        length: int | None = None,
        *,
        keypoints: bool = False,
        boxes3d: bool = False,
        first_class: int = 1,
        pick: Pick = (),
    ) -> dict[str, torch.Tensor]:
        """Make the targets of all captures as tensors of a fixed length.

        Args:
            length: The number of places for objects. By default, the most that a capture of the batch has.
            keypoints: Whether to add `keypoints`.
            boxes3d: Whether to add `translations`, `sizes` and `rotations`.
            first_class: The number of the first class.
            pick: The columns to use, where there are several of a kind.

        Returns:
            The fields of `targets`, each (N, length, ...), and the (N,) `counts` of objects. `labels` is padded
            with -1, and the others with 0. With `clip` or `views`, their axes come after N.

        Raises:
            UsageError: As for `targets`, and if a capture has more than `length` objects.
            DataError: As for `targets`.
        """
        fields, found = self._fields(
            target_maker(self._group.loading, False, keypoints, first_class, pick, boxes3d), self._frame_size()
        )
        counts = np.bincount(found.owners, minlength=len(self._rows.records))
        length = int(counts.max()) if length is None else checked_integer("length", length, 0)
        if counts.max() > length:
            raise ArgumentError(
                f"A capture has {counts.max()} objects, but 'length' is {length}. Raise it, or filter the objects."
            )
        padded = {"counts": counts}
        for name, values in fields.items():
            blank = -1 if name == "labels" else 0
            padded[name] = np.full((len(counts), length, *values.shape[1:]), blank, values.dtype)
            padded[name][np.arange(length) < counts[:, None]] = values
        return {name: send(self._rows.by_sample(values), self.device) for name, values in padded.items()}

    def _with(self, tensors: dict[str, torch.Tensor], device: torch.device) -> Self:
        return dataclasses.replace(self, _tensors=tensors, _device_without_tensors=device)

    def _fields(self, maker: TargetMaker, size: tuple[int, int] | None) -> tuple[dict[str, Array], Detections]:
        reader = MaskReader(has=lambda name, row: bool(self._rows.present[name][row]), read=self._on_host)
        return maker.make(self._rows.records, reader, size)

    def _on_host(self, name: str, row: int) -> Array:
        return np.asarray(self._tensors[name][row].numpy(force=True))

    def _frame_size(self) -> tuple[int, int] | None:
        """The height and width of the tensors that lie over the frame, if there are any and they agree."""
        sizes = set()
        for name, tensor in self._tensors.items():
            if (dims := self._rows.schema[name].dims) and self._rows.schema[name].kind != kinds.TENSOR:
                sizes.add((tensor.shape[1 + dims.index(kinds.HEIGHT)], tensor.shape[1 + dims.index(kinds.WIDTH)]))
        return sizes.pop() if len(sizes) == 1 else None


def torch_batch(inner: batch.Batch, group: GroupTargets) -> Batch:
    """Give torch a batch's tensors, with no copy."""
    tensors = {
        name: as_tensor(each.numpy()) if each.device == "cpu" else torch.from_dlpack(each)
        for name, each in inner._tensors.items()
    }
    return Batch(tensors, inner._rows, group)
