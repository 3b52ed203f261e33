"""What a renderer's format has to say: which frames a run has, and the values of one."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple, TypeVar

from gtpipe.perception.codecs.decoders import Size
from gtpipe.perception.io.cache import ByteCache
from gtpipe.perception.io.locations import folders_in, is_folder, may_enter, names_in, size_of
from gtpipe.perception.io.source_files import is_litter, read_json, reading
from gtpipe.perception.model.captures import Skipped
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.base import Warnings

SENSOR = "camera"
"""The name of a camera that has none."""
# Of files. Parsed, they take several times as much.
_CACHED_JSON_BYTES = 64 << 20
_MOST_SAMPLED = 32

_Item = TypeVar("_Item")


class Frame(NamedTuple):
    """A capture, as far as it is known when its run is opened."""

    sequence: int
    step: int
    sensor: str
    size: Size | None
    columns: frozenset[str]
    """Those that it has a value for."""
    place: Any
    """Whatever its run needs to find its files."""
    complete_without: frozenset[str] = frozenset()
    """Columns whose absence is no flaw, or has a warning of its own."""


@dataclass
class Scan:
    """What opening a run has found."""

    frames: list[Frame] = field(default_factory=list)
    classes: set[Any] = field(default_factory=set)
    """Their names, or their ids if the format has those."""
    notes: set[str] = field(default_factory=set)
    warnings: Warnings = field(default_factory=Warnings)
    skipped: list[Skipped] = field(default_factory=list)

    def absorb(self, later: "Scan") -> None:
        """Add what was found in a later part."""
        self.frames += later.frames
        self.classes |= later.classes
        self.notes |= later.notes
        self.warnings.absorb(later.warnings)
        self.skipped += later.skipped


class Capture:
    """One frame's values. A subclass has a method for each of the frame's columns, with that column's name.

    A tensor's method returns a `LazyTensor`, and reads no pixels.
    """

    def image_file(self) -> Location | None:
        """Return the file that gives `rgb` and `alpha`, in place of their methods."""
        return None


class _Parsed(NamedTuple):
    value: Any
    nbytes: int


class Run(ABC):
    """A renderer's folder. It is sent to worker processes, so it keeps nothing for each frame."""

    format: str
    numbers_classes = True
    """Whether the files give classes ids. If not, they give names, and `labels` numbers those."""
    has_exact_masks = True

    def __init__(self, root: Location) -> None:
        self.root = root
        self.labels: Mapping[int, str] = {}
        self.label_ids: Mapping[str, int] = {}
        self._parsed = ByteCache(_CACHED_JSON_BYTES)

    @abstractmethod
    def parts(self, scan: Scan) -> Sequence[Any]:
        """List the frames or the sequences that `scan` is to be called for."""

    @abstractmethod
    def scan(self, part: Any, scan: Scan) -> None:
        """Add a part's frames and classes, reading as little as it can. Raises DamagedFileError before it adds any."""

    def conclude(self, scan: Scan) -> None:
        """Settle what depends on the whole run. The frames are in key order."""
        if self.numbers_classes:
            self.labels = {id_: f"class_{id_}" for id_ in sorted(scan.classes)}
        else:
            self.labels = dict(enumerate(sorted(scan.classes), 1))
            self.label_ids = {name: id_ for id_, name in self.labels.items()}

    @abstractmethod
    def capture(self, frame: Frame) -> Capture:
        """Return what gives a frame's values."""

    @abstractmethod
    def files(self, frames: Sequence[Frame]) -> Iterable[Location]:
        """List the files and folders that are read."""

    def split(self) -> str | None:
        """Return the split that the whole run is in, if it states one."""
        return None

    def parsed(self, path: Location, parse: Callable[[Any], Any]) -> Any:
        """Return `parse` of a JSON file that many frames share. The last few are kept."""

        def load() -> _Parsed:
            with reading(path):
                return _Parsed(parse(read_json(path)), size_of(path))

        return self._parsed.get(path, load).value


def sample_of(items: Sequence[_Item]) -> Sequence[_Item]:
    """Return a few frames from all over a run, to settle from them an option that the files do not record."""
    return items[:: len(items) // _MOST_SAMPLED + 1]


def listing(folder: Location) -> dict[str, str]:
    """Return the names in a folder by their lower case. Empty if there is no such folder."""
    names = names_in(folder) if _is_open(folder) else []
    return {name.lower(): name for name in names if not is_litter(name)}


def has_name(folder: Location, pattern: re.Pattern[str]) -> bool:
    """Whether a name in a folder fits the pattern. It is quick enough for every folder of a search."""
    return _is_open(folder) and any(map(pattern.fullmatch, names_in(folder)))


def subfolders(folder: Location) -> list[str]:
    """Return the sorted names of the folders in a folder."""
    return sorted(name for name in folders_in(folder) if not is_litter(name)) if _is_open(folder) else []


def _is_open(folder: Location) -> bool:
    return is_folder(folder) and may_enter(folder)


def number_of(name: str) -> int | None:
    """Return the number that a name is, if it fits a key."""
    return int(name) if name.isascii() and name.isdigit() and len(name) < 19 else None


def sequence_folders(root: Location, is_sequence: Callable[[Location], bool]) -> dict[int, str]:
    """Return a run's sequences by number: `root` itself, named "", or its folders if all are named by a number."""
    if is_sequence(root):
        return {0: ""}
    names = subfolders(root)
    numbered = {number: name for name in names if (number := number_of(name)) is not None}
    is_run = numbered and len(numbered) == len(names) and is_sequence(root / numbered[min(numbered)])
    return dict(sorted(numbered.items())) if is_run else {}


def inside(root: Location, name: str) -> Location:
    """Return a path below `root`, or `root` for an empty name."""
    return root / name if name else root
