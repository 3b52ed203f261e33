"""The checks for an image that several captures have: in two splits, or with different labels."""

import json
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash

from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Key
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.views.splits import SPLIT, TRAIN, has_splits
from gtpipe.pipelines.inspect.validation.findings import Finding
from gtpipe.pipelines.inspect.validation.frame import Frame
from gtpipe.pipelines.inspect.validation.labels import is_uniform

_PLACED = kinds.INSTANCE, kinds.SEMANTIC, kinds.BOXES2D, kinds.BOXES3D, kinds.KEYPOINTS
_NUMBERS = "row", "source", "column", "split", "run", "sensor", "pose"
_RECORD = np.dtype([("image", "u8"), *((name, "u4") for name in _NUMBERS), ("labels", "u2", len(_PLACED))])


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


class ImageHashes(NamedTuple):
    """What an `ImageIndex` needs of an image."""

    column: str
    split: str
    image: int
    pose: int
    labels: list[int]


def hashes_of(frame: Frame) -> Iterator[ImageHashes]:
    """Hash the frame's images, and note in its capture which checks they allow."""
    capture = frame.capture
    split = (capture.values.get(SPLIT) or TRAIN) if has_splits(capture.schema) else ""
    pose = json.dumps([frame.camera_record.get(name) for name in ("position", "rotation", "fx", "cx")])
    # Two objects with one box give one crop.
    is_compared = frame.is_one_view and not frame.applied.has_row_per_object
    for column, pixels in frame.images:
        labels = [_digest(_places(frame, kind)) if is_compared else 0 for kind in _PLACED]
        capture.checked.update(["image_in_two_splits", "shared_image"] if any(labels) else ["image_in_two_splits"])
        if is_uniform(pixels):  # a finding of its own
            continue
        values = np.ascontiguousarray(capture.values[column.name])
        image = xxhash.xxh3_64_intdigest(values.data, xxhash.xxh32_intdigest(repr(values.shape).encode()))
        yield ImageHashes(column.name, split, image, xxhash.xxh32_intdigest(pose.encode()), labels)


class ImageIndex:
    """Holds hashes of each image, its camera's pose and its labels, in 46 bytes, and finds the repeats."""

    def __init__(self) -> None:
        self._records = bytearray()
        self._names: dict[str, int] = {"": 0}

    def add(self, source: int, row: int, key: Key, hashes: ImageHashes) -> None:
        """Remember an image of the source with that number."""
        names = hashes.column, hashes.split, f"{source} {key.run}", f"{key.sensor} {hashes.column}"
        numbers = [self._names.setdefault(name, len(self._names)) for name in names]
        record = hashes.image, row, source, *numbers, hashes.pose, hashes.labels
        self._records += np.array(record, _RECORD).tobytes()

    def duplicates(self, key_of: Callable[[int, int], Key]) -> Iterator[tuple[int, Finding]]:
        """Find the faulty repeats, each with its source's number. `key_of` takes that number and a row."""
        records, names = np.frombuffer(self._records, _RECORD), list(self._names)
        _, images, counts = np.unique(records["image"], return_inverse=True, return_counts=True)

        def found(check: str, own: np.void, first: np.void, before: str, after: str = "") -> tuple[int, Finding]:
            source, row, first_row = int(own["source"]), int(own["row"]), int(first["row"])
            message = f"{before} {key_of(int(first['source']), first_row)} (row {first_row}){after}."
            return source, Finding(check, message, "error", names[own["column"]], None, key_of(source, row), row)

        first_in_a_split: dict[int, np.void] = {}
        first_of_run: dict[tuple[int, int], np.void] = {}
        for own in records[counts[images] > 1]:
            first = first_in_a_split.setdefault(own["image"], own) if own["split"] else own
            if own["split"] != first["split"]:
                where = f"This image is in '{names[own['split']]}', and also in '{names[first['split']]}' as"
                yield found("image_in_two_splits", own, first, where)
            # Two runs, or two cameras at one place, may label one image with different labelers.
            first = first_of_run.setdefault((own["image"], own["run"]), own)
            pairs = zip(_PLACED, own["labels"], first["labels"], strict=True)
            differing = ", ".join(kind.name for kind, one, other in pairs if one and other and one != other)
            if differing and (own["sensor"] == first["sensor"] or own["pose"] != first["pose"]):
                how = f", but the labels differ: {differing}"
                yield found("shared_image", own, first, "It is the very image of", how)
