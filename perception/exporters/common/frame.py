"""One capture on its way into a trainer's format."""

import functools
import math
from collections import Counter
from collections.abc import Container, Iterable, Mapping, Sequence
from typing import Any

import pyarrow as pa

from gtpipe.errors import DataError
from gtpipe.perception.dataset import Row
from gtpipe.perception.exporters.common.exporter import Unusable
from gtpipe.perception.labels.boxes import Detection, Detections, object_fault
from gtpipe.perception.labels.detections import Detector
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.model.captures import Key
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import KEYS, Column
from gtpipe.perception.model.tensor_column import LazyTensor

# A box that is narrower than this may hold no pixel's centre.
_SURE_TO_HAVE_A_PIXEL = 2


class Frame:
    """Reads a capture's columns, and collects what is written of it and what is lost.

    To the labels layer it is a batch of one row, and that batch's `MaskReader`.
    """

    def __init__(self, row: Row, key: Mapping[str, Any], stem: str, split: str) -> None:
        self.row, self.key, self.stem, self.split = row, key, stem, split
        self.files: dict[str, bytes] = {}
        self.losses: Counter[str] = Counter()
        """How often each kind of loss occurred, by its description."""
        self.instance_ids: Sequence[int | None] | None = None
        """Of the objects written, in their order."""
        self._size: tuple[int, int] | None = None

    def __str__(self) -> str:
        return str(Key(*(self.key[name] for name in KEYS)))

    def __getitem__(self, column: Column | None) -> Any:
        return None if column is None else self.row[column.name]

    @functools.cached_property
    def records(self) -> pa.Table:
        return self.row._captures.records.slice(self.row._row, 1)

    @property
    def size(self) -> tuple[int, int]:
        """The image's height and width. They are known once it is added, or a tensor is read."""
        assert self._size
        return self._size

    def check_size(self, what: str, size: tuple[int, ...]) -> None:
        """Raise unless `what` has the size of the image. The first size that is given becomes the image's."""
        self._size = self._size or (size[0], size[1])
        if size != self._size:
            raise DataError(
                f"Its image is {self._size[1]}x{self._size[0]}, but {what} is {size[1]}x{size[0]}. "
                "Add a 'resize' step that makes them equal."
            )

    def has(self, name: str, row: int = 0) -> bool:
        """Whether a column's value is not null."""
        return self.row._has(name)

    def has_all(self, columns: Iterable[Column]) -> bool:
        return all(self.has(column.name) for column in columns)

    def tensor(self, column: Column) -> LazyTensor | None:
        """A tensor column's value, not yet decoded."""
        return self.row._captures.tensors[column.name][self.row._row]

    def read(self, name: str, row: int = 0) -> Array:
        """The values of a tensor column. Raises unless they lie over the image."""
        if not self.has(name):
            raise Unusable(f"it has no '{name}'")
        values: Array = self.row[name].numpy()
        self.check_size(f"'{name}'", values.shape[:2])
        return values

    def first(self, columns: Iterable[Column], superseded: Iterable[tuple[Column, list[Column]]]) -> Column | None:
        """The first of `columns` that it has; or else the first superseded column whose successors it lacks."""
        current = [column for column, successors in superseded if not any(self.has(each.name) for each in successors)]
        return next((column for column in (*columns, *current) if self.has(column.name)), None)

    def objects(self, column: Column) -> Objects:
        return Objects.of(self.records[column.name])

    def labels(self, columns: Iterable[Column]) -> dict[int, str | None]:
        """The class of each object that these columns list, by instance id."""
        found: dict[int, str | None] = {}
        for column in columns:
            objects = self.objects(column).identified()
            found.update(zip(objects.ids.tolist(), objects.names(column).to_pylist(), strict=True))
        return found

    def visibility(self, columns: Iterable[Column]) -> dict[int | None, dict[str, float | None]]:
        """Each object's shares from Unity's occlusion metric, from 0 to 1 or None, by instance id."""
        records = (record for column in columns for record in self[column] or ())
        return {
            record["instance_id"]: {name: _share(value) for name, value in record.items() if name != "instance_id"}
            for record in records
        }

    def detections(self, detector: Detector) -> Detections:
        """The capture's objects, with boxes cut off at the image's edges. Raises unless all of them are known."""
        found = detector.find(self.records, self, self.size)
        if found.unknown:
            raise Unusable(found.unknown[0])
        self.losses.update(found.left_out)
        return found

    def masked(self, found: Detections, painted: Container[int], remedy: str = "") -> list[Detection]:
        """The objects whose `mask_id` is `painted`, for a format in which each needs a mask. Raises if one lacks it."""
        if lacking := lack_a_mask(found, painted):
            raise Unusable(object_fault(lacking[0].instance_id, lacking[0].label, f"has a box but no mask{remedy}"))
        kept = [each for each in found if each.mask_id in painted]
        self.losses["Objects left out, since they are too thin to have a pixel"] += len(found) - len(kept)
        return kept


def lack_a_mask(found: Detections, painted: Container[int]) -> list[Detection]:
    """The objects of one capture that should have pixels, and whose `mask_id` is not among the `painted`."""
    unpainted = [each for each in found if each.mask_id not in painted and each.visible_pixels != 0]
    return [each for each in unpainted if not found.mask(0) or min(each.box[2:]) >= _SURE_TO_HAVE_A_PIXEL]


def _share(value: float | None) -> float | None:
    return min(max(value, 0.0), 1.0) if value is not None and math.isfinite(value) else None
