"""What a reader is: it recognises the files of one format, opens them as a source, and warns of their flaws."""

from abc import ABC, abstractmethod
from collections import Counter
from enum import Enum, auto
from pathlib import Path
from typing import Literal, NamedTuple

from gtpipe._arguments import coerce
from gtpipe.perception.model.captures import Progress, Source
from gtpipe.perception.model.location import Location


class Scope(Enum):
    """How a source relates to the other things in its folder."""

    FOLDER = auto()
    """The folder is all its own, so no other source is looked for inside."""
    SHARED = auto()
    """Other sources may lie in the same folder, and are merged with it."""
    LOOSE = auto()
    """Files and labels that any folder may hold. They are read only from a path that the user gives, and only if no
    other source lies inside it."""
    SOLE = auto()
    """As LOOSE, but a folder above stands for it if that holds no other source."""
    LAST = auto()
    """Files that are also part of other formats. They are read only from a path in which nothing else is found."""


def skips_damage(on_error: object) -> bool:
    """Check the argument `on_error`, and return whether it is "skip"."""
    return bool(coerce("on_error", on_error, Literal["stop", "skip"]) == "skip")


class ReadOptions(NamedTuple):
    """What the user asked of opening a source."""

    skip_damaged: bool = False
    """Whether to list a damaged file in `Source.skipped` instead of raising."""
    progress: Progress | None = None
    images: Location | None = None
    """The folder to which the source's images were moved."""
    cache_folder: Path | None = None
    """A temporary folder in which to keep the 2D labels that opening parses, since the job is going to read them."""

    def report(self, doing: str, done: int, total: int) -> None:
        """Tell `progress`, if there is one."""
        if self.progress:
            self.progress(doing, done, total)


class Reader(ABC):
    """One format. A subclass has no state, and is named in `registry.READERS`."""

    looks_for: str
    """The format and its telltale files, for the error that a path is no dataset."""
    scope = Scope.FOLDER
    takes_images = False
    """Whether it looks for images in `ReadOptions.images`."""

    @abstractmethod
    def find(self, path: Location) -> list[Location]:
        """Return the sources of this format at a file or folder: mostly `[path]` or `[]`.

        It is asked about every folder of a search, so it should go by names and read little.
        """

    @abstractmethod
    def open(self, path: Location, options: ReadOptions) -> Source:
        """Open a path that `find` returned. `common.records.RecordSource` makes a source of a list of captures.

        Read images with `codecs.image_tensors`, and name their kinds to `RecordSource`. Another decoder must raise
        `Damage` inside `source_files.reading(path)`, or `skip_damaged` cannot skip its errors. Give None for a file
        that is not there: one that goes missing after this call stops the job.
        """

    def root_of(self, path: Location) -> Location:
        """Return the folder that holds all the files of the source at `path`."""
        return path

    def is_obvious(self, path: Location) -> bool:
        """Whether a test that is much cheaper than `find` shows a source here. False leaves it open."""
        return False

    def is_part_of_parent(self, path: Location) -> bool:
        """Whether the source at `path` is also read with a source of this format in the folder above."""
        return False


class Warnings:
    """Counts the cases of each problem, and keeps the first."""

    def __init__(self) -> None:
        self._counts: Counter[str] = Counter()
        self._first_cases: dict[str, str] = {}

    def add(self, problem: str, case: str) -> None:
        """Count one case of a problem."""
        self._counts[problem] += 1
        self._first_cases.setdefault(problem, case)

    def absorb(self, later: "Warnings") -> None:
        """Add the cases that came up after these."""
        self._counts.update(later._counts)
        self._first_cases = later._first_cases | self._first_cases

    def messages(self, run: str) -> list[str]:
        """Return a line for each problem."""
        return [
            f"{run}: {problem}: {self._first_cases[problem]}" + (f", and {count - 1:,} more." if count > 1 else ".")
            for problem, count in self._counts.items()
        ]
