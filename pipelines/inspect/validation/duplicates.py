"""The checks for an image that several captures have: in two splits, or with different labels."""

import array
import json
from collections.abc import Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.pipelines.inspect.validation.frame import Frame
from gtpipe.pipelines.inspect.validation.labels import is_uniform

_PLACED = kinds.INSTANCE, kinds.SEMANTIC, kinds.BOXES2D, kinds.BOXES3D, kinds.KEYPOINTS
_RECORD = np.dtype(
    [
        ("image", "u8"),
        ("row", "u4"),
        *((name, "u4") for name in ("source", "column", "split", "run", "sensor", "pose")),
        ("labels", "u2", len(_PLACED)),
    ]
)


class Digest(NamedTuple):
    """Hashes of one image, of its camera's pose and of its labels."""

    column: str
    image: int | None
    """None for a blank image, which is a finding of its own."""
    pose: int
    labels: tuple[int, ...]
    """One for each kind. 0 if there is none."""


class Duplicate(NamedTuple):
    """An image, and an earlier capture that has it too. Captures are a source's number and a row."""

    check: str
    column: str
    capture: tuple[int, int]
    first: tuple[int, int]
    difference: tuple[str, ...]
    """Both splits, or the kinds of labels that differ."""


def digests(frame: Frame) -> Iterator[Digest]:
    """Make a digest of each of the frame's images."""
    # Two objects with one box give one crop.
    is_compared = frame.is_one_view and not frame.applied.has_row_per_object
    for column, pixels in frame.images:
        labels = tuple(_digest(_places(frame, kind)) if is_compared else 0 for kind in _PLACED)
        values = np.ascontiguousarray(frame.capture.values[column.name])
        image = xxhash.xxh3_64_intdigest(values.data, xxhash.xxh32_intdigest(repr(values.shape).encode()))
        pose = json.dumps([frame.camera_record.get(name) for name in ("position", "rotation", "fx", "cx")])
        yield Digest(column.name, None if is_uniform(pixels) else image, xxhash.xxh32_intdigest(pose.encode()), labels)


def _places(frame: Frame, kind: kinds.Kind) -> list[Array]:
    """Where the labels of one kind put their objects. Ids and names may differ harmlessly, and are left out."""
    if kind in kinds.IDS:
        masks = frame.instance_masks if kind == kinds.INSTANCE else frame.semantic_masks
        return [each.regions.extents[each.regions.ids != 0] for each in masks]
    if kind == kinds.KEYPOINTS:
        lists = (each.joints.values() for each in frame.lists(kind))
        return [np.vstack([np.empty((0, 2)), *(joints.places for joints in each)]) for each in lists]
    return [each.edges for each in (frame.boxes3d if kind == kinds.BOXES3D else frame.lists(kind))]


def _digest(places: list[Array]) -> int:
    """Hash the places, in whole pixels and in any order, to 16 bits. 0 stands for no labels."""
    if not places:
        return 0
    rows = sorted(np.nan_to_num(np.vstack(places).astype(float)).round().tolist())
    return xxhash.xxh32_intdigest((np.array(rows) + 0.0).tobytes()) % 0xFFFF + 1  # adding 0 turns -0.0 into 0.0


class ImageIndex:
    """Holds the digests of all images, in 46 bytes each, and finds the repeats among them."""

    def __init__(self) -> None:
        self._records = array.array("B")
        self._names: dict[str, int] = {"": 0}

    def add(self, digest: Digest, source: int, row: int, run: str, sensor: str, split: str | None) -> None:
        if digest.image is None:
            return
        names = digest.column, split or "", f"{source} {run}", f"{sensor} {digest.column}"
        numbers = [self._names.setdefault(name, len(self._names)) for name in names]
        record = np.array((digest.image, row, source, *numbers, digest.pose, digest.labels), _RECORD)
        self._records.frombytes(record.tobytes())

    def duplicates(self) -> Iterator[Duplicate]:
        """Find the images that are in two splits, and then those of one run that have different labels."""
        records, names = np.frombuffer(self._records, _RECORD), list(self._names)
        order = np.argsort(records["image"], kind="stable")
        is_repeat = np.diff(records["image"][order]) == 0
        order = order[np.r_[is_repeat, False] | np.r_[False, is_repeat]] if is_repeat.any() else order[:0]

        def duplicate(check: str, own: np.void, first: np.void, difference: tuple[str, ...]) -> Duplicate:
            place, first_place = ((int(each["source"]), int(each["row"])) for each in (own, first))
            return Duplicate(check, names[own["column"]], place, first_place, difference)

        split = order[records["split"][order] != 0]
        first = split[_firsts(records["image"][split])]
        for at in np.flatnonzero(records["split"][split] != records["split"][first]):
            own, other = records[split[at]], records[first[at]]
            yield duplicate("image_in_two_splits", own, other, (names[own["split"]], names[other["split"]]))

        # Two runs, or two cameras at one place, may label one image with different labelers.
        order = order[np.lexsort((records["run"][order], records["image"][order]))]
        first = order[_firsts(records["image"][order], records["run"][order])]
        labels, others = records["labels"][order], records["labels"][first]
        differs = (labels != others) & (labels != 0) & (others != 0)
        is_twin = (records["sensor"][order] != records["sensor"][first]) & (
            records["pose"][order] == records["pose"][first]
        )
        for at in np.flatnonzero(differs.any(axis=1) & ~is_twin):
            difference = tuple(kind.name for kind, is_other in zip(_PLACED, differs[at], strict=True) if is_other)
            yield duplicate("shared_image", records[order[at]], records[first[at]], difference)


def _firsts(*keys: Array) -> Array:
    """For each of some sorted keys, the place of the first that equals it."""
    is_first = np.ones(len(keys[0]), bool)
    is_first[1:] = np.any([each[1:] != each[:-1] for each in keys], axis=0)
    return np.maximum.accumulate(np.where(is_first, np.arange(len(is_first)), 0))
