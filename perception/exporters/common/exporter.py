"""What an export format has to say. Threads, skipping, resuming and the commit are `ExportSink`'s."""

import functools
import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import pyarrow as pa
import xxhash

from gtpipe.errors import DataError
from gtpipe.perception.dataset import Row
from gtpipe.perception.exporters.common.options import ExportOptions
from gtpipe.perception.model.captures import Skipped
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.views.splits import SPLIT, splits_of

# What some system refuses in a name, or takes for more than a name.
_UNSAFE = re.compile(
    r'[\x00-\x1f\x7f<>:"/\\|?*\ud800-\udfff]|[. ]\Z|\A[. ]|\A(?i:con|prn|aux|nul|com\d|lpt\d)(?=\.|\Z)'
)
_MAX_NAME_BYTES = 255
_MAX_PART_BYTES = 64

EXPORTERS: dict[str, type["Exporter"]] = {}


@dataclass(frozen=True)
class Export:
    """What is known before the first capture."""

    schema: Schema
    provenance: Sequence[Mapping[str, Any]]
    """The source's records, and last this run's."""
    keys: Callable[[], Iterator[pa.Table]]
    """Streams the key and the split of every row in order, including rows that will be skipped."""
    options: ExportOptions
    warn: Callable[[str], None]
    """Raises under --strict."""
    is_part: bool = False
    """Whether these are the rows of one split."""

    def folder_of(self, split: str) -> str:
        return self.name_of(SPLIT, split)

    def name_of(self, column: str, value: str) -> str:
        """A run, a sensor or a split as a part of a path. It differs from the others in more than case."""
        if value != value.casefold() and sum(each.casefold() == value.casefold() for each in self._values[column]) > 1:
            return f"{name_part(value)}-{short_hash(value)}"
        return name_part(value)

    @functools.cached_property
    def _values(self) -> dict[str, set[str]]:
        values: dict[str, set[str]] = {"run": set(), "sensor": set(), SPLIT: set()}
        for keys in self.keys():
            for column, seen in values.items():
                seen.update((splits_of(keys) if column == SPLIT else keys[column]).unique().to_pylist())
        return values


class Unusable(DataError):
    """A sound capture that lacks what the format needs. It is skipped, unless the run is strict."""


class IncompleteLabels(Unusable):
    """A capture with an object that cannot be written, and that a trainer would take for background."""

    START = "its object"

    @classmethod
    def of(cls, instance_id: int | None, label: str | None, fault: str) -> Self:
        return cls(f"{cls.START} {instance_id} ('{label}') {fault}")


class Piece(NamedTuple):
    """What one capture becomes."""

    files: Mapping[str, bytes]
    """By path from the destination, with `/`. Captures may share a file if they give it the same bytes."""
    record: Any = None
    """JSON for `finish`."""


class Exporter(ABC):
    """`class Coco(Exporter, name="coco")` declares a format. `__init__` raises a UsageError if the columns do not fit.

    It must keep nothing from `export` to `finish`: after a resume, `export` is not called for every capture.
    """

    name: str
    takes: Sequence[str] = ()
    """The ExportOptions that mean something to it."""
    lays_out_splits = False
    """Otherwise it is run once for each."""
    default_split: str | None = None
    """The shares for a source that has no splits, if the format's trainers need some."""
    skipped: Sequence[Skipped] = ()
    """Known in `finish`."""

    def __init_subclass__(cls, name: str | None = None) -> None:
        if name:
            cls.name = name
            EXPORTERS[name] = cls

    def __init__(self, export: Export) -> None:
        self.schema = export.schema
        """The columns that the format carries."""
        self.notes: list[str] = []
        """For the user: what it does not."""
        self.reads: Sequence[str] | None = None
        """The columns that `export` looks at, if not all."""

    @abstractmethod
    def export(self, capture: Row) -> Piece:
        """Called on several threads, with a row as `Dataset` gives it. A DataError stops the run or skips the row."""

    @abstractmethod
    def finish(self, records: Callable[[], Iterator[Any]]) -> Iterable[tuple[str, Iterable[bytes]]]:
        """The remaining files, each as its path and its parts. Each call of `records` streams them in row order."""


def is_safe_path(path: str) -> bool:
    """Whether a path with `/` stays inside its folder, and can be made on every system."""
    return all(name and not _UNSAFE.search(name) and len(name.encode()) <= _MAX_NAME_BYTES for name in path.split("/"))


def name_part(text: str) -> str:
    """Any text as a short part of a file name. Different texts give different parts."""
    if is_safe_path(text) and "/" not in text and len(text.encode()) <= _MAX_PART_BYTES:
        return text
    readable = re.sub(r"[^A-Za-z0-9]+", "_", text)[: _MAX_PART_BYTES // 2]
    return f"{readable}-{xxhash.xxh3_64_hexdigest(text.encode(errors='surrogatepass'))}"


def short_hash(*texts: str) -> str:
    """Eight characters that tell apart what a file name cannot show."""
    return xxhash.xxh3_64_hexdigest("\0".join(texts).encode(errors="surrogatepass"))[:8]
