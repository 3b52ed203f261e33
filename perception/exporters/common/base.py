"""What every format for trainers does: names, pictures, splits, an account of losses, and the map to the source."""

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
from gtpipe.perception.exporters.common.columns import Columns
from gtpipe.perception.exporters.common.exporter import Export, Exporter, IncompleteLabels, Piece, Unusable
from gtpipe.perception.exporters.common.frame import UNBOXED, UNCLASSED, Frame
from gtpipe.perception.exporters.common.images import JPEG, image_file
from gtpipe.perception.exporters.common.numbering import image_id
from gtpipe.perception.exporters.common.stems import Stems
from gtpipe.perception.model import kinds, links
from gtpipe.perception.model.schema import Column
from gtpipe.perception.views.splits import SPLIT, TRAIN, has_splits

SUMMARY, SOURCES = "export.json", "sources.jsonl"

File = tuple[str, Iterable[bytes]]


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


Captured = Callable[[], Iterator[Written]]


class TrainerFormat(Exporter):
    """A subclass chooses its columns in `prepare`, and writes a capture in `write` and the rest in `conclude`."""

    lays_out_splits = True

    def __init__(self, export: Export) -> None:
        super().__init__(export)
        self._export, self.options = export, export.options
        self.columns = Columns(export.schema, export.options.pick, f"--to {self.name}", provenance=export.provenance)
        self.facts: dict[str, Any] = {}
        """For the summary: the classes, units and axes."""
        self.counts: Counter[str] = Counter()
        """The captures in each split. Known in `conclude`."""
        self.losses: Counter[str] = Counter()
        self._object_count = 0
        self._keys = [column.name for column in export.schema.of_kind(*kinds.KEYS)]
        self._split = self.columns.use(SPLIT if has_splits(export.schema) else None)
        self._stems = Stems(export.provenance)
        self.picture: Column | None = None
        self._camera: Column | None = None
        self.prepare(export)
        self.columns.check_picks_are_used()
        kept = {*self._keys, *self.columns.used}
        self.schema = export.schema.select(name for name in export.schema if name in kept)
        self.reads = [name for name in export.schema if name in kept | self.columns.consulted]
        if lost := [name for name in export.schema.confirmed() if name not in kept]:
            self.notes.append(f"--to {self.name} does not carry these columns: {', '.join(lost)}.")

    @abstractmethod
    def prepare(self, export: Export) -> None: ...

    @abstractmethod
    def write(self, frame: Frame) -> Any:
        """Fill `frame.files`, the main one first. Returns JSON for `Written.details`."""

    def conclude(self, captured: Captured) -> Iterable[File]:
        return ()

    def choose_image(self) -> Column:
        """Call it first: the other columns are those of the picture's camera."""
        self.picture = self.columns.best(kinds.RGB, kinds.IMAGE)
        if not self.picture:
            self.columns.refuse_stale(kinds.RGB, kinds.IMAGE)
            raise self.columns.lack(
                "a picture of bytes, (H, W, 3), as it is before 'normalize' or after a 'cast' to Byte"
            )
        with contextlib.suppress(ArgumentError):  # it only checks the picture's size
            camera = links.camera_of(self.picture, self._export.schema.values())
            self._camera = self.columns.use(camera.name if camera else None)
        return self.picture

    def add_image(self, frame: Frame, path: str, suffix: str | None = None) -> str:
        """`path` has no suffix yet. Returns the file's name."""
        assert self.picture
        if (cell := frame.row._cell(self.picture.name)) is None:
            raise Unusable("it has no picture")
        frame.check_size("its picture", cell.shape[:2])
        if (camera := frame[self._camera]) and camera["width"] and camera["height"]:
            frame.check_size("the frame that its labels refer to", (camera["height"], camera["width"]))
        suffix, content = image_file(cell, JPEG if self.options.jpeg else suffix)
        frame.files[path + suffix] = content
        return path.rpartition("/")[2] + suffix

    def export(self, capture: Row) -> Piece:
        key, split = {name: capture[name] for name in self._keys}, (capture[SPLIT] if self._split else None) or TRAIN
        frame = Frame(capture, key, self._stems.of(key), self._export.folder_of(split))
        details = self.write(frame)
        record = next(iter(frame.files)), frame.split, frame.key, frame.instance_ids, +frame.losses, details
        return Piece(frame.files, record)

    def finish(self, records: Callable[[], Iterator[Any]]) -> Iterable[File]:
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
        causes += [f"{what}: {why}" for what, why in self.skipped if why.startswith(IncompleteLabels.START)]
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
    """Both are in the order of the source's rows, of which the records may lack some, or have several parts."""
    rows = enumerate(key for table in keys for key in table.to_pylist())
    row, source_key = -1, dict[str, Any]()
    for record in records:
        each = Written(0, *record)
        while row < 0 or any(source_key.get(name, value) != value for name, value in each.key.items()):
            row, source_key = next(rows)
        yield each._replace(number=image_id(row, *(each.key[name] for name in each.key.keys() - source_key.keys())))


def lines(texts: Iterable[str]) -> bytes:
    return "".join(f"{text}\n" for text in texts).encode()


def stem_lists(folder: str, splits: Iterable[str], stems: Callable[[], Iterable[tuple[str, str]]]) -> Iterator[File]:
    """For each split, a text file of its stems. `stems` gives pairs of a split and a stem."""
    for split in splits:
        yield f"{folder}/{split}.txt", (lines([stem]) for own, stem in stems() if own == split)
