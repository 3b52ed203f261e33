"""The interface of an export format. Threads, skipping, resuming and the commit are left to `ExportSink`."""

import functools
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, ClassVar, NamedTuple

import pyarrow as pa

from gtpipe.errors import DataError
from gtpipe.perception.dataset import Row
from gtpipe.perception.exporters.common.file_names import name_part, short_hash
from gtpipe.perception.exporters.common.options import ExportOptions
from gtpipe.perception.model.captures import Skipped
from gtpipe.perception.model.provenance import Provenance
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.views.splits import splits_of

File = tuple[str, Iterable[bytes]]
"""A path from the destination, with `/`, and the parts of the file's content."""
Records = Callable[[], Iterator[Any]]
"""Each call streams the `Piece.record` of every exported capture, in row order."""


@dataclass(frozen=True)
class Export:
    """What is known before the first capture."""

    schema: Schema
    provenance: Provenance
    """The source's records, and last that of this export."""
    keys: Callable[[], Iterator[pa.Table]]
    """Streams the key and the split of every row in order, including rows that will be skipped."""
    options: ExportOptions
    is_sound: Callable[[str], bool] | None = None
    """False for a column that the steps have left wrong, so that asking for it would stop the export."""
    is_part: bool = False
    """Whether these are the rows of one split."""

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


class Exporter(ABC):
    """An export format. `__init__` raises a UsageError if the source's columns do not fit.

    It must keep nothing from `export` to `finish`: after a resume, `export` is not called for every capture.
    """

    name: ClassVar[str]
    """As the registry has it."""
    takes: Sequence[str] = ()
    """The fields of ExportOptions that mean something to it."""
    lays_out_splits = False
    """Whether it places each split itself. Otherwise it is run once for each, in a folder of that name."""
    default_split: str | None = None
    """The shares for a source that has no splits, if the format's trainers need some."""
    skipped: Sequence[Skipped] = ()
    """The captures that were left out. It is set before `finish`."""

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

    @abstractmethod
    def finish(self, records: Records) -> Iterable[File]:
        """Give the files that are about all the captures."""
