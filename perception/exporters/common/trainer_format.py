"""The base of the formats for trainers, and the `Frame` through which they read a capture and collect its files."""

import contextlib
import functools
import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Container, Iterable, Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa

from gtpipe._version import __version__
from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.dataset import Row
from gtpipe.perception.exporters.common.exporter import Export, Exporter, File, Piece, Records, Unusable
from gtpipe.perception.exporters.common.file_names import CaptureNames
from gtpipe.perception.exporters.common.images import JPEG, image_file
from gtpipe.perception.exporters.common.numbering import image_id
from gtpipe.perception.labels.boxes import OBJECT_FAULT, UNBOXED, UNCLASSED, Detection, Detections, object_fault
from gtpipe.perception.labels.column_choice import ColumnChooser
from gtpipe.perception.labels.detections import Detector
from gtpipe.perception.labels.masks import SURE_TO_HAVE_A_PIXEL, BlankMasks
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.captures import Key
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.packed_ints import PackedInts
from gtpipe.perception.model.provenance import OUTLINES_KEY, outlines
from gtpipe.perception.model.schema import KEYS, Column
from gtpipe.perception.store.names import EXPORT_SOURCES, EXPORT_SUMMARY
from gtpipe.perception.views.splits import SPLIT, TRAIN, has_splits


class Frame:
    """Reads a capture's columns, and collects what is written of it and what is lost.

    To the labels layer it is a batch of one row, and that batch's `MaskReader`.
    """

    def __init__(self, row: Row, key: Mapping[str, Any], stem: str, split: str) -> None:
        self.row, self.key, self.stem, self.split = row, key, stem, split
        self.files: dict[str, bytes] = {}
        self.attachment = b""
        """As for a `Piece`."""
        self.losses: Counter[str] = Counter()
        """How often each kind of loss occurred, by its description."""
        self.instance_ids: Sequence[int | None] | None = None
        """Of the objects written, in their order."""
        self.classes: set[str] = set()
        """Of the objects found."""
        self._size: tuple[int, int] | None = None

    def __str__(self) -> str:
        return str(Key(*(self.key[name] for name in KEYS)))

    def __getitem__(self, column: Column | None) -> Any:
        return None if column is None else self.row[column.name]

    @functools.cached_property
    def records(self) -> pa.Table:
        return self.row.records()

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
        return self.row.has(name)

    def has_all(self, columns: Iterable[Column]) -> bool:
        return all(self.has(column.name) for column in columns)

    def require(self, name: str) -> None:
        """Raise if a column's value is null."""
        if not self.has(name):
            raise Unusable(f"it has no '{name}'")

    def read(self, name: str, row: int = 0) -> Array:
        """The values of a tensor column. Raises unless they lie over the image."""
        self.require(name)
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
        found: dict[int | None, dict[str, float | None]] = {}
        for objects in map(self.objects, columns):
            names = [name for name in objects.items.type.names if name != "instance_id"]
            stated = np.array([objects[name] for name in names], float).T
            shares = np.where(np.isfinite(stated), stated.clip(0, 1), np.array(None)).tolist()
            for instance_id, own in zip(objects.items.field("instance_id").to_pylist(), shares, strict=True):
                found[instance_id] = dict(zip(names, own, strict=True))
        return found

    def detections(self, detector: Detector) -> Detections:
        """The capture's objects, with boxes cut off at the image's edges. Raises unless all of them are known."""
        found = detector.find(self.records, self, self.size)
        if found.unknown:
            raise Unusable(found.unknown[0])
        self.losses.update(found.left_out)
        self.classes = {each.label for each in found}
        return found

    def checked(self, blank_masks: BlankMasks, ids: Array, labelers: Sequence[Column]) -> Array:
        """A map of the capture's ids. Raises if it is blank, though other labels show an object that it would paint."""
        if blank_masks.is_blank(ids) and (fault := blank_masks.fault(self.records, 0, ids, labelers)):
            raise Unusable(fault)
        return ids

    def masked(self, found: Detections, painted: Container[int], remedy: str = "") -> list[Detection]:
        """The objects whose `mask_id` is `painted`, for a format in which each needs a mask. Raises if one lacks it."""
        if lacking := lack_a_mask(found, painted):
            raise Unusable(object_fault(lacking[0].instance_id, lacking[0].label, f"has a box but no mask{remedy}"))
        kept = [each for each in found if each.mask_id in painted]
        self.losses["Objects left out, since they are too thin to have a pixel"] += len(found) - len(kept)
        return kept


def lack_a_mask(found: Detections, painted: Container[int], row: int = 0) -> list[Detection]:
    """The objects that should have pixels, but whose `mask_id` is not `painted`. All are of the capture `row`."""
    unpainted = [each for each in found if each.mask_id not in painted and each.visible_pixels != 0]
    return [each for each in unpainted if not found.mask(row) or min(each.box[2:]) >= SURE_TO_HAVE_A_PIXEL]


class Written(NamedTuple):
    """A capture that is in the export."""

    number: int
    """Its `image_id`."""
    file: str
    split: str
    key: Mapping[str, Any]
    instance_ids: list[int | None] | None
    losses: Mapping[str, int]
    details: Any
    """What the format's `write` returned for it."""
    attachment: bytes

    def __str__(self) -> str:
        return str(Key(*(self.key[name] for name in KEYS)))


Captured = Callable[[], Iterator[Written]]
"""Each call streams the exported captures, in row order."""


class TrainerFormat(Exporter):
    """A format for trainers. It chooses its columns in `prepare`, and writes files in `write` and `conclude`."""

    takes: Sequence[str] = "pick", "jpeg"
    lays_out_splits = True
    applies_exif = False
    """Whether all its trainers turn an image as its EXIF says."""

    def __init__(self, export: Export) -> None:
        super().__init__(export)
        self._export, self.options = export, export.options
        self.flag = f"`to={export.format!r}`"
        self.chooser = ColumnChooser(
            export.schema, self.options.pick, self.flag, provenance=export.provenance, is_sound=export.is_sound
        )
        self.facts: dict[str, Any] = {}
        """For the summary: the classes, units and axes."""
        self.counts: Counter[str] = Counter()
        """The captures in each split. Known in `conclude`."""
        self.losses: Counter[str] = Counter()
        self._has_objects = False
        self._keys = [column.name for column in export.schema.of_kind(*kinds.KEYS)]
        self._split = self.chooser.use(SPLIT if has_splits(export.schema) else None)
        self.names = CaptureNames(export.provenance)
        self._image: Column | None = None
        self.camera: Column | None = None
        """The image's, if it is known. It is set by `choose_image`."""
        self.prepare(export)
        self.chooser.check_picks_are_used()
        kept = {*self._keys, *self.chooser.used}
        self.schema = export.schema.select(name for name in export.schema if name in kept)
        self.reads = [name for name in export.schema if name in kept | self.chooser.consulted]
        if lost := [name for name in export.schema.confirmed() if name not in kept]:
            self.notes.append(f"{self.flag} does not carry these columns: {', '.join(lost)}.")

    @abstractmethod
    def prepare(self, export: Export) -> None:
        """Choose the columns with `self.chooser`, and raise if they do not fit."""

    @abstractmethod
    def write(self, frame: Frame) -> Any:
        """Put a capture's files in `frame.files`, the main one first. Returns JSON for `Written.details`."""

    def conclude(self, captured: Captured) -> Iterable[File]:
        """Give the files that are about all the captures."""
        return ()

    def refuse_parts(self, why: str) -> None:
        """Raise if the rows are parts of frames, as after `crop_objects`."""
        if len(self._keys) > len(KEYS):
            raise ArgumentError(f"{why}, but '{self._keys[-1]}' tells parts apart. Use `to='bop'` or `to='coco'`.")

    def choose_image(self) -> Column:
        """Choose the image's column. Call it first, since the other columns are those of its camera."""
        self._image = self.chooser.best(kinds.RGB, kinds.IMAGE)
        if not self._image:
            self.chooser.refuse_stale(kinds.RGB, kinds.IMAGE)
            raise self.chooser.lack(
                "an image of bytes, (H, W, 3), as it is before 'normalize' or after a 'cast' to Byte"
            )
        with contextlib.suppress(ArgumentError):  # it only checks the image's size
            camera = links.camera_of(self._image, self._export.schema.values())
            self.camera = self.chooser.use(camera.name if camera and self.chooser.is_sound(camera) else None)
        return self._image

    def add_image(self, frame: Frame, path: str, suffix: str | None = None) -> str:
        """Add the capture's image at `path`, which has no suffix yet. Returns the file's name."""
        assert self._image
        if (image := frame.row.undecoded(self._image.name)) is None:
            raise Unusable("it has no image")
        frame.check_size("its image", image.shape[:2])
        if (camera := frame[self.camera]) and camera["width"] and camera["height"]:
            frame.check_size("the frame that its labels refer to", (camera["height"], camera["width"]))
        suffix, content = image_file(image, JPEG if self.options.jpeg else suffix, self.applies_exif)
        frame.files[path + suffix] = content
        return path.rpartition("/")[2] + suffix

    def stem_lists(self, folder: str, captured: Captured) -> Iterator[File]:
        """For each split, a text file with the names of its captures' main files, without their suffix."""
        for split in self.counts:
            yield f"{folder}/{split}.txt", (lines([Path(each.file).stem]) for each in captured() if each.split == split)

    def export(self, capture: Row) -> Piece:
        key = {name: capture[name] for name in self._keys}
        split = (capture[SPLIT] if self._split else None) or TRAIN
        frame = Frame(capture, key, self.names.of(key), self._export.folder_of(split))
        details = self.write(frame)
        record = next(iter(frame.files)), frame.split, frame.key, frame.instance_ids, +frame.losses, details
        return Piece(frame.files, record, [(split, name) for name in frame.classes if self._split], frame.attachment)

    def finish(self, records: Records) -> Iterable[File]:
        numbers = PackedInts()

        def numbered() -> Iterator[Written]:
            for each in _numbered(records(), self._export):
                numbers.append(each.number)
                yield each

        def captured() -> Iterator[Written]:
            return (
                Written._make([number, *record, text])
                for number, (record, text) in zip(numbers, records(), strict=True)
            )

        yield EXPORT_SOURCES, map(self._source_line, numbered())
        self._check_some_object_is_left()
        yield from self.conclude(captured)
        self.notes += [f"{fate}: {count:,}." for fate, count in self.losses.items() if count]
        summary = {"format": self._export.format, "gtpipe": __version__, "splits": self.counts, **self.facts}
        # With its scenes, an export that is read again is split as its source is.
        summary["scenes"] = [record for record in self._export.provenance if "scenes" in record]
        if applied := outlines(self._export.provenance):
            summary[OUTLINES_KEY] = applied
        summary |= {"notes": self.notes, "skipped": [each._asdict() for each in self.skipped]}
        yield EXPORT_SUMMARY, [json.dumps(summary, indent=1).encode()]

    def _check_some_object_is_left(self) -> None:
        causes = [f"{fate}: {self.losses[fate]:,}" for fate in (UNCLASSED, UNBOXED) if self.losses[fate]]
        causes += [f"{what}: {why}" for what, why in self.skipped if why.startswith(OBJECT_FAULT)]
        if causes and not self._has_objects:
            raise DataError(
                f"{self.flag} would lose every object. {causes[0]}. "
                "Check the labelers' classes with `gtpipe info`, or choose other labels with `pick=` or 'keep'."
            )

    def _source_line(self, each: Written) -> bytes:
        self.counts[each.split] += 1
        self.losses.update(each.losses)
        self._has_objects |= bool(each.instance_ids)
        line = {"id": each.number, "file": self.renamed.get(each.file, each.file), "split": each.split, **each.key}
        return json.dumps(line | {"instance_ids": each.instance_ids}).encode() + b"\n"


def _numbered(records: Iterable[tuple[Any, bytes]], export: Export) -> Iterator[Written]:
    """Give each record its image id, by finding its row among the source's keys.

    Both are in row order. The records may lack some rows, or have several parts of one.
    """
    keys = (key for table in export.keys() for key in table.to_pylist())  # noqa: SIM118 - no dict
    rows = enumerate(keys) if export.rows is None else zip(map(int, export.rows), keys, strict=True)
    row, source_key = -1, dict[str, Any]()
    for record, attachment in records:
        each = Written._make([0, *record, attachment])
        while row < 0 or any(source_key.get(name, value) != value for name, value in each.key.items()):
            row, source_key = next(rows)
        yield each._replace(number=image_id(row, *(each.key[name] for name in each.key.keys() - source_key.keys())))


def lines(texts: Iterable[str]) -> bytes:
    """The content of a text file with these lines."""
    return "".join(f"{text}\n" for text in texts).encode()
