"""The base of the formats for trainers: file names, images, splits, an account of losses, and the source map."""

import contextlib
import json
from abc import abstractmethod
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import pyarrow as pa

from gtpipe._version import __version__
from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.dataset import Row
from gtpipe.perception.exporters.common.exporter import Export, Exporter, File, Piece, Records, Unusable
from gtpipe.perception.exporters.common.file_names import CaptureNames
from gtpipe.perception.exporters.common.frame import Frame
from gtpipe.perception.exporters.common.images import JPEG, image_file
from gtpipe.perception.exporters.common.numbering import image_id
from gtpipe.perception.labels.boxes import OBJECT_FAULT, UNBOXED, UNCLASSED
from gtpipe.perception.labels.column_choice import ColumnChooser
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.schema import Column
from gtpipe.perception.views.splits import SPLIT, TRAIN, has_splits

SUMMARY, SOURCES = "export.json", "sources.jsonl"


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


Captured = Callable[[], Iterator[Written]]
"""Each call streams the exported captures, in row order."""


class TrainerFormat(Exporter):
    """A format for trainers. It chooses its columns in `prepare`, and writes files in `write` and `conclude`."""

    lays_out_splits = True

    def __init__(self, export: Export) -> None:
        super().__init__(export)
        self._export, self.options = export, export.options
        self.chooser = ColumnChooser(
            export.schema,
            export.options.pick,
            f"--to {self.name}",
            provenance=export.provenance,
            is_sound=export.is_sound,
        )
        self.facts: dict[str, Any] = {}
        """For the summary: the classes, units and axes."""
        self.counts: Counter[str] = Counter()
        """The captures in each split. Known in `conclude`."""
        self.losses: Counter[str] = Counter()
        self._object_count = 0
        self._keys = [column.name for column in export.schema.of_kind(*kinds.KEYS)]
        self._split = self.chooser.use(SPLIT if has_splits(export.schema) else None)
        self._capture_names = CaptureNames(export.provenance)
        self._image: Column | None = None
        self._camera: Column | None = None
        self.prepare(export)
        self.chooser.check_picks_are_used()
        kept = {*self._keys, *self.chooser.used}
        self.schema = export.schema.select(name for name in export.schema if name in kept)
        self.reads = [name for name in export.schema if name in kept | self.chooser.consulted]
        if lost := [name for name in export.schema.confirmed() if name not in kept]:
            self.notes.append(f"--to {self.name} does not carry these columns: {', '.join(lost)}.")

    @abstractmethod
    def prepare(self, export: Export) -> None:
        """Choose the columns with `self.chooser`, and raise if they do not fit."""

    @abstractmethod
    def write(self, frame: Frame) -> Any:
        """Put a capture's files in `frame.files`, the main one first. Returns JSON for `Written.details`."""

    def conclude(self, captured: Captured) -> Iterable[File]:
        """Give the files that are about all the captures."""
        return ()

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
            self._camera = self.chooser.use(camera.name if camera else None)
        return self._image

    def add_image(self, frame: Frame, path: str, suffix: str | None = None) -> str:
        """Add the capture's image at `path`, which has no suffix yet. Returns the file's name."""
        assert self._image
        if (image := frame.tensor(self._image)) is None:
            raise Unusable("it has no image")
        frame.check_size("its image", image.shape[:2])
        if (camera := frame[self._camera]) and camera["width"] and camera["height"]:
            frame.check_size("the frame that its labels refer to", (camera["height"], camera["width"]))
        suffix, content = image_file(image, JPEG if self.options.jpeg else suffix)
        frame.files[path + suffix] = content
        return path.rpartition("/")[2] + suffix

    def export(self, capture: Row) -> Piece:
        key = {name: capture[name] for name in self._keys}
        split = (capture[SPLIT] if self._split else None) or TRAIN
        frame = Frame(capture, key, self._capture_names.of(key), self._export.folder_of(split))
        details = self.write(frame)
        record = next(iter(frame.files)), frame.split, frame.key, frame.instance_ids, +frame.losses, details
        return Piece(frame.files, record)

    def finish(self, records: Records) -> Iterable[File]:
        def captured() -> Iterator[Written]:
            return _numbered(records(), self._export.keys())

        yield SOURCES, map(self._source_line, captured())
        self._check_some_object_is_left()
        yield from self.conclude(captured)
        self.notes += [f"{fate}: {count:,}." for fate, count in self.losses.items()]
        summary = {"format": self.name, "gtpipe": __version__, "splits": self.counts, **self.facts}
        summary |= {"notes": self.notes, "skipped": [each._asdict() for each in self.skipped]}
        yield SUMMARY, [json.dumps(summary, indent=1).encode()]

    def _check_some_object_is_left(self) -> None:
        causes = [f"{fate}: {self.losses[fate]:,}" for fate in (UNCLASSED, UNBOXED) if self.losses[fate]]
        causes += [f"{what}: {why}" for what, why in self.skipped if why.startswith(OBJECT_FAULT)]
        if causes and not self._object_count:
            raise DataError(
                f"--to {self.name} would lose every object. {causes[0]}. "
                "Check the labelers' classes with `gtpipe info`, or choose other labels with --pick or 'keep'."
            )

    def _source_line(self, each: Written) -> bytes:
        self.counts[each.split] += 1
        self.losses.update(each.losses)
        self._object_count += len(each.instance_ids or ())
        line = {"id": each.number, "file": each.file, "split": each.split, **each.key}
        return json.dumps(line | {"instance_ids": each.instance_ids}).encode() + b"\n"


def _numbered(records: Iterable[Any], keys: Iterable[pa.Table]) -> Iterator[Written]:
    """Give each record its image id, by finding its row among the source's keys.

    Both are in row order. The records may lack some rows, or have several parts of one.
    """
    rows = enumerate(key for table in keys for key in table.to_pylist())
    row, source_key = -1, dict[str, Any]()
    for record in records:
        each = Written(0, *record)
        while row < 0 or any(source_key.get(name, value) != value for name, value in each.key.items()):
            row, source_key = next(rows)
        yield each._replace(number=image_id(row, *(each.key[name] for name in each.key.keys() - source_key.keys())))


def lines(texts: Iterable[str]) -> bytes:
    """The content of a text file with these lines."""
    return "".join(f"{text}\n" for text in texts).encode()


def stem_lists(folder: str, splits: Iterable[str], stems: Callable[[], Iterable[tuple[str, str]]]) -> Iterator[File]:
    """For each split, a text file of its stems. `stems` gives pairs of a split and a stem."""
    for split in splits:
        yield f"{folder}/{split}.txt", (lines([stem]) for own, stem in stems() if own == split)
