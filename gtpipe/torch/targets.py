"""Detection targets as torch tensors."""

import weakref
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, NoReturn

import numpy as np
import pyarrow as pa
import torch

from gtpipe.errors import DataError
from gtpipe.perception.labels.boxes import Detections
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.loader.batch import BatchRows
from gtpipe.pipelines.loader.loading import Loading
from gtpipe.pipelines.loader.targets import TargetMaker
from gtpipe.pipelines.plan.plan import Plan
from gtpipe.torch.devices import send

Target = dict[str, torch.Tensor]

_makers = weakref.WeakKeyDictionary[Plan, dict[str, TargetMaker]]()


class MaskReader(NamedTuple):
    """Gives the masks of an item or a batch, by column name and row."""

    has: Callable[[str, int], bool]
    read: Callable[[str, int], Array]


def target_maker(loading: Loading, *options: Any) -> TargetMaker:
    """Return the maker for the options that `TargetMaker` takes after the schema. It is made once for each plan."""
    makers, key = _makers.setdefault(loading.plan, {}), repr((loading.missing, options))
    if key not in makers:
        makers[key] = TargetMaker(loading, loading.plan.schema, *options)
    return makers[key]


class GroupTargets:
    """The targets of batches that were computed together.

    Making and sending them costs about as much for a group as for one batch, so the first batch to ask does it for all.
    """

    def __init__(self, loading: Loading, batches: Sequence[BatchRows] = ()) -> None:
        self.loading, self._batches = loading, batches
        self._made: dict[Hashable, list[Target]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return GroupTargets, (self.loading,)

    def take(
        self, rows: BatchRows, maker: TargetMaker, size: tuple[int, int] | None, device: torch.device
    ) -> list[Target] | None:
        """Return a batch's targets, or None if it must make its own. Each is given once, since users may change it."""
        request = maker, size, device, torch.cuda.current_stream(device) if device.type == "cuda" else None
        batches, self._batches = self._batches, ()
        if len(batches) > 1:
            records = pa.concat_tables([each.records for each in batches]).combine_chunks()
            present = {name: np.concatenate([each.present[name] for each in batches]) for name in rows.present}
            try:
                fields, found = maker.make(records, MaskReader(lambda name, row: present[name][row], _no_pixels), size)
            except DataError:  # which is raised only for the batch whose capture is at fault
                return None
            targets = split_targets(fields, np.bincount(found.owners, minlength=len(records)).tolist(), device)
            for each in batches:
                self._made[each, request], targets = targets[: len(each.records)], targets[len(each.records) :]
        return self._made.pop((rows, request), None)


def _no_pixels(name: str, row: int) -> NoReturn:
    raise DataError(f"Only its own batch has the pixels of '{name}'.")


def split_targets(fields: Mapping[str, Array], counts: Sequence[int], device: torch.device) -> list[Target]:
    """Send the fields of all objects to a device, and give each capture its `counts` of them."""
    parts = [send(values, device).split_with_sizes(counts) for values in fields.values()]
    return [dict(zip(fields, values, strict=True)) for values in zip(*parts, strict=True)]


def object_masks(found: Detections, row: int, wanted: torch.Tensor, size: Any, ids: Any = None) -> torch.Tensor:
    """The (K, H, W) masks of one capture's objects, whose `mask_ids` are `wanted`, on the device of those.

    `ids` is the capture's id map, if that is on the device already.
    """
    mask = found.mask(row)
    if ids is None:
        ids = send(mask.ids if mask else np.zeros(size, np.int32), wanted.device)
    masks = ids == wanted[:, None, None]
    if mask and mask.descendants:
        for place, id_ in enumerate(found.mask_ids[found.owners == row].tolist()):
            if id_ in mask.descendants:
                family = send(np.array([id_, *mask.descendants[id_]], np.int32), ids.device)
                masks[place] = torch.isin(ids.int(), family)
    return masks.view(torch.uint8)
