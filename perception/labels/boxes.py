"""2D boxes from label columns, for a batch of captures: from box labelers, instance masks and keypoints."""

import dataclasses
import functools
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple, Self

import numpy as np
import pyarrow as pa

from gtpipe.perception.labels.classes import NO_CLASS, OTHER_CLASS, Classes
from gtpipe.perception.labels.keys import first_places, object_keys
from gtpipe.perception.labels.masks import InstanceMask, InstanceMaskColumns, MaskReader
from gtpipe.perception.labels.objects import VISIBLE, Objects
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import IGNORED
from gtpipe.perception.model.schema import Column

Box = tuple[float, ...]
"""x, y, width and height, in pixels."""

NO_ID = -1
"""The instance id of an object that has none, such as a region of a semantic mask."""

OBJECT_FAULT = "its object"
"""How the reason starts for which a capture with an incompletely labelled object is unknown."""
UNCLASSED = "Objects left out, since the chosen labels have no class for them"
UNBOXED = "Objects of the mask left out, since the box labeler does not have their class"
UNSEEN = "Objects left out, since nothing of them is in the image"


def object_fault(instance_id: int | None, label: str | None, fault: str) -> str:
    """The reason why a capture cannot be used when one of its objects would be taken for background."""
    return f"{OBJECT_FAULT} {instance_id} ('{label}') {fault}"


@dataclass
class Search:
    """A search for the objects of some captures: what it looks at, and what it finds beside them."""

    records: pa.Table
    reader: MaskReader
    size: tuple[int, int] | None
    """The images' height and width, at which boxes are cut off."""
    classes: Classes
    mask_columns: InstanceMaskColumns
    rows: Array | None = None
    """Flags for the rows to look at, if not all."""
    unknown: dict[int, str] = field(default_factory=dict)
    left_out: Counter[str] = field(default_factory=Counter)
    masks: dict[int, InstanceMask | None] = field(default_factory=dict)

    def objects(self, column: Column) -> Objects:
        objects = Objects.of(self.records[column.name])
        return objects if self.rows is None else objects.take(self.rows[objects.owners])

    def has(self, column: Column, row: int) -> bool:
        return self.reader.has(column.name, row) if column.is_tensor else self.records[column.name][row].is_valid

    def mask(self, row: int) -> InstanceMask | None:
        if row not in self.masks:
            self.masks[row] = self.mask_columns.of(self.records, self.reader, row)
        return self.masks[row]

    def refuse(self, found: "Detections", places: Array, fault: str) -> None:
        """Mark the captures of these objects as unknown."""
        for place in places.tolist():
            label = self.classes.by_number[found.classes[place]]
            self.unknown.setdefault(int(found.owners[place]), object_fault(found.ids[place], label, fault))


class Detection(NamedTuple):
    """One row of `Detections`."""

    instance_id: int | None
    mask_id: int
    label: str
    number: int
    """Of its class."""
    box: Box
    visible_pixels: float


@dataclass(frozen=True)
class Detections:
    """The objects in a batch of captures, as aligned arrays."""

    search: Search
    owners: Array
    """The row of each object's capture."""
    ids: Array
    mask_ids: Array
    """What each object has in `mask(row)`: its id, or the number of its region."""
    classes: Array
    boxes: Array
    """(N, 4): x, y, width and height. NaN for an object that is not known to be in the image.

    It is laid out column by column, since NumPy is several times as slow along rows of two or four numbers.
    """
    visible_pixels: Array
    """As the source states them, or NaN."""

    @classmethod
    def of(cls, search: Search, owners: Array, ids: Array, classes: Array, boxes: Array | None = None) -> Self:
        """Objects whose pixel counts, and by default whose boxes, are unknown."""
        boxes = np.full((len(ids), 4), np.nan, order="F") if boxes is None else boxes
        return cls(search, owners, ids, ids, classes, boxes, np.full(len(ids), np.nan))

    @classmethod
    def empty(cls, search: Search) -> Self:
        none = np.zeros(0, np.int64)
        return cls.of(search, none, none, none)

    @property
    def unknown(self) -> dict[int, str]:
        """The reason for each row whose objects cannot all be known. Such a capture is no training sample."""
        return self.search.unknown

    @property
    def left_out(self) -> Counter[str]:
        """How many objects were left out, for each reason."""
        return self.search.left_out

    def mask(self, row: int) -> InstanceMask | None:
        """The map of a capture's `mask_ids`, if it has one."""
        return self.search.mask(row)

    @functools.cached_property
    def keys(self) -> Array:
        return object_keys(self.owners, self.ids)

    @property
    def has_box(self) -> Array:
        return np.asarray(~np.isnan(self.boxes[:, 0]))

    def __len__(self) -> int:
        return len(self.ids)

    def __iter__(self) -> Iterator[Detection]:
        return iter(self._rows)

    @functools.cached_property
    def _rows(self) -> list[Detection]:
        names, arrays = self.search.classes.by_number, (each.tolist() for each in self._arrays()[1:])
        return [
            Detection(None if id_ == NO_ID else id_, mask_id, names[number], number, tuple(box), pixels)
            for id_, mask_id, number, box, pixels in zip(*arrays, strict=True)
        ]

    def take(self, which: Array) -> Self:
        if which.dtype == bool and which.all():
            return self
        places = which.nonzero()[0] if which.dtype == bool else which
        return type(self)(self.search, *(each.T.take(places, axis=-1).T for each in self._arrays()))

    def __add__(self, other: Self) -> Self:
        if not (self and other):
            return self or other
        return type(self)(self.search, *map(np.concatenate, zip(self._arrays(), other._arrays(), strict=True)))

    def joined(self, other: Self) -> Self:
        """These objects, and those of another labeler. One that both report is kept once for each of its classes."""
        is_new = np.ones(len(other), bool)
        for number in np.intersect1d(self.classes, other.classes):
            is_new &= (other.classes != number) | ~np.isin(other.keys, self.keys[self.classes == number])
        return self + other.take(is_new)

    def _arrays(self) -> tuple[Array, ...]:
        return self.owners, self.ids, self.mask_ids, self.classes, self.boxes, self.visible_pixels


def listed_in(search: Search, columns: Sequence[Column]) -> Detections:
    """The objects of these lists, with the boxes or the pixel counts that they state."""
    found = []
    for column in columns:
        objects = search.objects(column)
        ids, classes = objects.ids, search.classes.of(objects, column)
        if ids.dtype.kind == "f":  # some are null
            ids = np.nan_to_num(ids, nan=NO_ID)
        boxes = objects.boxes if column.kind in (kinds.BOXES2D, kinds.CROWDS) else None
        own = Detections.of(search, objects.owners, ids.astype(np.int64), classes, boxes)
        if column.kind == kinds.KEYPOINTS:
            own.boxes[:] = _around_joints(objects, search.size)
        elif column.kind == kinds.INSTANCES:
            own.visible_pixels[:] = objects["visible_pixels"]
        found.append(own)
    return functools.reduce(Detections.joined, found) if found else Detections.empty(search)


def crowds_in(search: Search, columns: Sequence[Column], size: tuple[int, int] | None) -> Detections:
    """The crowds that have a class and a box, which is cut off at the edges of a frame of that size."""
    crowds = listed_in(search, columns)
    crowds = dataclasses.replace(crowds, boxes=clipped(crowds.boxes, size))
    return crowds.take(crowds.has_box & (crowds.classes > OTHER_CLASS))


def clipped(boxes: Array, size: tuple[int, int] | None) -> Array:
    """(..., 4) boxes cut off at the edges of an image of that height and width. NaN where nothing is left."""
    fields = np.array(boxes.T, np.float64, order="C")
    with np.errstate(invalid="ignore"):
        low, high = fields[:2], fields[:2] + fields[2:]
        is_left = np.isfinite(high)
        if size:
            np.maximum(low, 0, out=low)
            np.minimum(high.T, size[::-1], out=high.T)
            np.subtract(high, low, out=fields[2:])
        is_left &= high > low
    if not is_left.all():
        np.copyto(fields, np.nan, where=~is_left.all(axis=0))
    return fields.T


def find_boxes(search: Search, boxes: Sequence[Column], listings: Sequence[Column], wanted: Array) -> Detections:
    """The objects that have a box, and those of the `wanted` class numbers that only a mask's list has.

    The result starts with the first column's boxes, in their order.
    An object without a box gets that of its pixels. If it has none and may be in the image, its capture is unknown.
    """
    found, listed = listed_in(search, boxes), listed_in(search, listings)
    if listed:
        places = first_places(listed.keys, found.keys)
        if (places < 0).any():
            found, listed = _with_matched_ids(found, listed, np.flatnonzero(places < 0), wanted)
            places = first_places(listed.keys, found.keys)
        found.visible_pixels[places >= 0] = listed.visible_pixels[places[places >= 0]]
        is_labelled = found.classes != NO_CLASS
        if np.count_nonzero(np.bincount(places[is_labelled & (places >= 0)])) < len(listed):
            unboxed = listed.take(first_places(found.keys[is_labelled], listed.keys) < 0)
            found += _wanted_once(unboxed, found, wanted, UNBOXED if boxes else UNCLASSED)
    stated, found = found.boxes, dataclasses.replace(found, boxes=clipped(found.boxes, search.size))
    if not found.has_box.all():
        is_stated = np.isfinite(stated.sum(axis=1))
        _measure_boxless(found, np.flatnonzero(~found.has_box & np.isin(found.classes, wanted)), is_stated)
    return found


def _measure_boxless(found: Detections, boxless: Array, is_stated: Array) -> None:
    """Give these objects the boxes of their pixels. One that `is_stated` had a box that lies outside the image."""
    search = found.search
    for row in np.unique(found.owners[boxless]).tolist():
        own, mask = boxless[found.owners[boxless] == row], search.mask(row)
        if mask:
            own = own[(found.visible_pixels[own] != 0) | np.isin(found.ids[own], list(mask.descendants))]
            counts, measured = mask.measure(found.ids[own])
            found.boxes[own[counts > 0]] = measured[counts > 0]
            own = own[counts == 0]
        own = own[~is_stated[own] & (found.visible_pixels[own] != 0)]
        # A blank mask does not show that an object is hidden: its labeler may have failed.
        if len(own) and mask and ((mask.ids != 0) & (mask.ids != IGNORED)).any():
            own = own[found.visible_pixels[own] > 0]
        search.refuse(found, own, "has no box, and no mask shows where it is")


def _wanted_once(unboxed: Detections, boxed: Detections, wanted: Array, fate: str) -> Detections:
    """The listed objects of the wanted classes. The others are counted as left out, if they can be seen."""
    kept = unboxed.take(np.isin(unboxed.classes, wanted))
    kept = kept.take(first_places(kept.keys, kept.keys) == np.arange(len(kept)))
    seen = unboxed.keys[unboxed.visible_pixels != 0]
    unboxed.search.left_out[fate] += len(np.setdiff1d(seen, np.concatenate([boxed.keys, kept.keys])))
    return kept


def _with_matched_ids(
    boxed: Detections, listed: Detections, strays: Array, wanted: Array
) -> tuple[Detections, Detections]:
    """Match the `strays`, boxes whose ids no list has (the source may give none), with unboxed listed objects.

    With a mask, a box takes the id of the pixels that it fits best. Without one, it accounts for a listed object
    of its class, which is dropped from `listed`.
    """
    is_unboxed = (first_places(boxed.keys, listed.keys) < 0) & np.isin(listed.classes, [*wanted, NO_CLASS])
    unboxed = np.flatnonzero(is_unboxed & (listed.visible_pixels != 0))
    ids, is_kept = boxed.ids.copy(), np.ones(len(listed), bool)
    for row in np.intersect1d(boxed.owners[strays], listed.owners[unboxed]).tolist():
        own, others = strays[boxed.owners[strays] == row], unboxed[listed.owners[unboxed] == row]
        classes = listed.classes[others]
        scores = ((boxed.classes[own, None] == classes) | (classes == NO_CLASS)).astype(float)
        if mask := boxed.search.mask(row):
            scores *= _overlaps(boxed.boxes[own], mask.measure(listed.ids[others])[1])
            scores[np.isin(ids[own], list(mask.descendants))] = 0  # a parent need not be listed
        for box, other in _best_pairs(scores):
            if mask:
                ids[own[box]] = listed.ids[others[other]]
            else:
                is_kept[others[other]] = False
    return dataclasses.replace(boxed, ids=ids, mask_ids=ids), listed.take(is_kept)


def _overlaps(boxes: Array, measured: Array) -> Array:
    """The intersection over union of each box with each measured one. 0 unless it holds over half of that."""
    low = np.maximum(boxes[:, None, :2], measured[:, :2])
    high = np.minimum(boxes[:, None, :2] + boxes[:, None, 2:], measured[:, :2] + measured[:, 2:])
    shared, areas = np.maximum(high - low, 0).prod(axis=2), measured[:, 2:].prod(axis=1)
    unions = boxes[:, 2:].prod(axis=1)[:, None] + areas - shared
    return np.asarray(np.divide(shared, unions, out=np.zeros_like(shared), where=shared > areas / 2))


def _best_pairs(scores: Array) -> Iterator[tuple[int, int]]:
    """Pairs of a row and a column that score above 0, the best first, with no row or column twice."""
    taken_rows, taken_columns = set(), set()
    candidates = np.argwhere(scores > 0)
    for row, column in candidates[np.argsort(-scores[scores > 0], kind="stable")].tolist():
        if row not in taken_rows and column not in taken_columns:
            taken_rows.add(row)
            taken_columns.add(column)
            yield row, column


def _around_joints(objects: Objects, size: tuple[int, int] | None) -> Array:
    """The box of each object's visible joints, at least a pixel wide and high. NaN if none is visible."""
    points = objects.inner("points")
    places = np.stack([points["x"], points["y"]], axis=1)
    is_inside = ((places >= 0) & (places <= (size[::-1] if size else np.inf))).all(axis=1)
    is_seen = is_inside & (points["state"] == VISIBLE)
    low, high = np.full((2, len(objects.items), 2), np.nan)
    np.fmin.at(low, points.owners[is_seen], places[is_seen])
    np.fmax.at(high, points.owners[is_seen], places[is_seen])
    lengths = high - low
    starts = np.where(lengths >= 1, low, low + lengths / 2 - 0.5)
    return clipped(np.hstack([starts, np.maximum(lengths, 1)]), size)
