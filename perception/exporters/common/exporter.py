"""The interface of an export format, and its options. Threads, resuming and the commit are left to `ExportSink`."""

import functools
import math
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, fields, replace
from typing import Any, Literal, NamedTuple, Self

import pyarrow as pa
import pyarrow.compute as pc

from gtpipe._arguments import coerce
from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.dataset import Row
from gtpipe.perception.exporters.common.file_names import name_part, short_hash
from gtpipe.perception.model.captures import Skipped
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.views.splits import PART_KEY, SPLIT, TRAIN, asked_for, splits_of

File = tuple[str, Iterable[bytes]]
"""A path from the destination, with `/`, and the parts of the file's content."""
Records = Callable[[], Iterator[tuple[Any, bytes]]]
"""Each call streams the `Piece.record` and the `Piece.attachment` of every exported capture, in row order."""


@dataclass(frozen=True)
class ExportOptions:
    """The options of an export. Each is None, empty or false unless the user set it."""

    pick: Sequence[str] = ()
    masks: Literal["rle", "polygons", "none"] | None = None
    jpeg: bool = False
    depth_scale: float | None = None
    lidar: bool = False
    upright: bool = False

    @classmethod
    def checked(cls, pick: object, *others: object) -> Self:
        """The options from a user's arguments, in the order of the fields. Raises ArgumentError for a bad one."""
        given = [pick] if isinstance(pick, str) else pick, *others
        options = cls(*(coerce(field.name, value, field.type) for field, value in zip(fields(cls), given, strict=True)))
        if (scale := options.depth_scale) is not None and not 0 < scale < math.inf:
            raise ArgumentError(f"'depth_scale' is the millimetres in one level, and must be above 0, not {scale:g}.")
        return options

    def given(self) -> list[str]:
        """The names of the options that the user set."""
        return [name for name, value in vars(self).items() if value]


@dataclass(frozen=True)
class Export:
    """What is known before the first capture."""

    schema: Schema
    provenance: Provenance
    """The source's records, and last that of this export."""
    keys: Callable[[], Iterator[pa.Table]]
    """Streams the key and the split of every row in order, including rows that will be skipped."""
    options: ExportOptions
    format: str
    """The name in the registry."""
    is_sound: Callable[[str], bool] | None = None
    """False for a column that the steps have left wrong, so that asking for it would stop the export."""
    is_part: bool = False
    """Whether these are the rows of one split."""
    rows: Array | None = None
    """Each row's number in the whole source, if the user chose some."""

    def folder_of(self, split: str) -> str:
        """A split's name as a part of a path. It differs from the others in more than letter case."""
        if split != split.casefold() and sum(each.casefold() == split.casefold() for each in self._splits) > 1:
            return f"{name_part(split)}-{short_hash(split)}"
        return name_part(split)

    @functools.cached_property
    def _splits(self) -> set[str]:
        return {split for keys in self.keys() for split in splits_of(keys).unique().to_pylist()}


class Unusable(DataError):
    """An undamaged capture that lacks what the format needs. It is skipped and listed, or under --strict an error."""


class Piece(NamedTuple):
    """What one capture becomes."""

    files: Mapping[str, bytes]
    """By path from the destination, with `/`. Captures may share a file if they give it the same bytes."""
    record: Any = None
    """JSON for `finish`."""
    classes: Sequence[tuple[str, str]] = ()
    """The split with the class of each object written. A mask may have given classes that no list has."""
    attachment: bytes = b""
    """A long text for `finish`, without a line break. Unlike the record, it is not parsed on the way."""


class Exporter(ABC):
    """An export format. `__init__` raises a UsageError if the source's columns do not fit.

    It must keep nothing from `export` to `finish`: after a resume, `export` is not called for every capture.
    """

    takes: Sequence[str] = ()
    """The fields of ExportOptions that mean something to it."""
    lays_out_splits = False
    """Whether it places each split itself. Otherwise it is run once for each, in a folder of that name."""
    is_2d = False
    """Whether it needs only images and 2D labels, which a reader can keep from its scan."""
    default_split: str | None = None
    """The shares for a source that has no splits, if the format's trainers need some."""
    skipped: Sequence[Skipped] = ()
    """The captures that were left out. It is set before `finish`."""
    renamed: Mapping[str, str] = {}
    """What `new_names` gave. It is set before `finish`."""
    seldom_read: Sequence[str] = ()
    """The tensor columns whose values `export` needs for few captures. Steps compute them only for those."""

    def __init__(self, export: Export) -> None:
        self.schema = export.schema
        """The columns that the format carries."""
        self.notes: list[str] = []
        """What the user should know about the result, such as the columns that it lacks."""
        self.reads: Sequence[str] | None = None
        """The columns that `export` looks at, if not all."""

    @abstractmethod
    def export(self, capture: Row) -> Piece:
        """Turn one capture into files. It is called on several threads. A DataError skips the row or stops."""

    def new_names(self, records: Records) -> Mapping[str, str]:
        """New paths for captures' files whose names depend on which captures were skipped.

        The files move in row order, so one may take the path that an earlier one has left.
        """
        return {}

    @abstractmethod
    def finish(self, records: Records) -> Iterable[File]:
        """Give the files that are about all the captures."""


class PerSplit(Exporter):
    """Writes a format that knows nothing of splits once for each, in a folder of its name."""

    def __init__(self, export: Export, format: type[Exporter]) -> None:
        super().__init__(export)
        schema = Schema(each for each in export.schema.values() if each.name != SPLIT)
        self._part = replace(export, schema=schema, is_part=True)
        self._format, self._details = format, export.schema[SPLIT].details
        self._exporters: dict[str, Exporter] = {}
        self.notes = format(self._part).notes  # raises now if the columns do not fit
        for split in asked_for(export.schema):  # now, or each worker of a cluster would read every key
            self._of(split)

    def _of(self, split: str) -> Exporter:
        def own_keys() -> Iterator[pa.Table]:
            for keys in self._part.keys():  # noqa: SIM118 - no dict
                yield keys.filter(pc.equal(splits_of(keys), split)) if SPLIT in keys.column_names else keys

        if split not in self._exporters:
            provenance = [*self._part.provenance, {PART_KEY: {"name": split, **self._details}}]
            part = replace(self._part, keys=own_keys, provenance=provenance)
            self._exporters.setdefault(split, self._format(part))
        return self._exporters[split]

    def export(self, capture: Row) -> Piece:
        split = capture[SPLIT] or TRAIN
        files, record, _, attachment = self._of(split).export(capture.select(self._part.schema))
        folder = self._part.folder_of(split)
        return Piece({f"{folder}/{name}": content for name, content in files.items()}, [split, record], (), attachment)

    def finish(self, records: Records) -> Iterable[File]:
        def records_of(split: str) -> Iterator[tuple[Any, bytes]]:
            return ((record, attachment) for (own, record), attachment in records() if own == split)

        columns = {SPLIT}
        for split in dict.fromkeys(split for (split, _), _ in records()):
            exporter = self._of(split)
            for name, parts in exporter.finish(functools.partial(records_of, split)):
                yield f"{self._part.folder_of(split)}/{name}", parts
            self.notes += [f"{split}: {note}" for note in exporter.notes if note not in self.notes]
            columns.update(exporter.schema)
        self.schema = self.schema.select(name for name in self.schema if name in columns)
