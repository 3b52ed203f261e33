"""Where a run's frames come from. Every version of Perception is read as SOLO 1.0's JSON."""

import contextlib
from abc import ABC, abstractmethod
from collections.abc import Iterator
from itertools import groupby
from typing import Any

from gtpipe.perception.io.json_fields import JsonObject
from gtpipe.perception.io.locations import absolute, is_file
from gtpipe.perception.io.source_files import DamagedFileError, Fault, printable, read_json, reading
from gtpipe.perception.model.captures import Skipped
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.base import ReadOptions, Warnings
from gtpipe.perception.readers.solo import early
from gtpipe.perception.readers.solo.definitions import METADATA, TOP_FILES, Definitions
from gtpipe.perception.readers.solo.iterations import METRIC, Iteration, stated_iteration
from gtpipe.perception.readers.solo.layout import FrameFile, FrameFiles, is_sequence_folder, list_frames

CHANGED = "the file has changed since the dataset was opened"
ORIGIN = "origin"
"""In a frame that gtpipe renumbered: its run and sequence before that."""


class Survey:
    """What opening a run has learnt so far, and what it does about damage."""

    def __init__(self, root: Location, options: ReadOptions) -> None:
        self._root, self.options = root, options
        self.definitions = Definitions()
        self.warnings = Warnings()
        self.skipped: list[Skipped] = []
        self.ended_cleanly = True

    @contextlib.contextmanager
    def attempt(self, path: Location, is_last: bool = False) -> Iterator[None]:
        """Blame `path` for damage inside the block, and raise it or list it in `skipped`, as the user asked.

        The last file of a run that was killed may be cut off. That is only a warning.
        """
        try:
            with reading(path):
                yield
        except DamagedFileError as error:
            name = self._relative(error.path)
            if is_last and not self.ended_cleanly and error.fault is Fault.CUT_OFF:
                self.warnings.add("the run was stopped in the middle of a file, whose rest is lost", name)
            elif not self.options.skip_damaged:
                raise
            self.skipped.append(Skipped(name, error.cause))

    def lacks_top_file(self, name: str) -> None:
        """Note a missing file that Unity writes when a run ends cleanly."""
        self.warnings.add("top files are missing, so labels that no frame shows may be too", name)
        self.ended_cleanly = False

    def _relative(self, path: Location) -> str:
        """Return the path from the run's folder. Warnings are stored and shared, so they must not show more."""
        own, root = path.parts, self._root.parts
        # A sequence that is given on its own has its top files in the folder above.
        return printable("/".join(own[len(root) :] if own[: len(root)] == root else ("..", *own[len(root) - 1 :])))


class Run(ABC):
    """The files of one run, in one of Perception's formats."""

    format: str

    images: Location | None = None
    """The folder to which its owner has moved files."""

    def __init__(self, root: Location) -> None:
        # Not resolved: a run is called what its user calls it, even through a link.
        self.root = absolute(root)
        """No file name may lead outside it."""
        self.name = self.root.name

    def locate(self, name: str) -> Location:
        """Return where a file is that a frame names: in the run, or else in `images`, with its folders or without."""
        if self.images is None:
            return self.root / name
        places = self.root / name, self.images / name, self.images / name.rpartition("/")[2]
        return next(filter(is_file, places), places[0])

    @abstractmethod
    def survey(self, survey: Survey) -> FrameFiles:
        """Load the definitions, and list the frames in key order."""

    @abstractmethod
    def read(self, file: FrameFile) -> Any:
        """Return a frame's JSON. Raises Damage."""

    @abstractmethod
    def iteration_of(self, file: FrameFile, frame: JsonObject) -> Iteration:
        """Return which iteration of the scenario a frame shows. Its lists of records have been checked."""

    @abstractmethod
    def path_of(self, file: FrameFile) -> Location:
        """Return the file to blame for a frame's damage."""

    @abstractmethod
    def folder_of(self, file: FrameFile) -> str:
        """Return the folder that a frame's file names start from, as a path from the root."""

    @abstractmethod
    def top_files(self) -> list[Location]:
        """Return the files and folders that are read besides those that frames lie in or name."""


class SoloRun(Run):
    """A run's folder, or one sequence's."""

    format = "solo"
    _states_scenes = False

    def survey(self, survey: Survey) -> FrameFiles:
        for name in TOP_FILES:
            if path := self._top_file(name):
                with survey.attempt(path):
                    survey.definitions.take(name, read_json(path))
            else:
                survey.lacks_top_file(name)
        self._states_scenes = survey.definitions.states_scenes
        files = list_frames(self.root, survey.warnings)
        if not is_sequence_folder(self.root):
            _check_totals(files, survey)
        return files

    def read(self, file: FrameFile) -> Any:
        return early.respelled(read_json(self.path_of(file)))

    def iteration_of(self, file: FrameFile, frame: JsonObject) -> Iteration:
        # An older export does not state its scenes, but its frames say which sequence they were.
        origin = None if self._states_scenes else frame.get(ORIGIN)
        own = (origin if type(origin) is dict else frame).get("sequence")
        values = (each.get("value") for each in frame.get("metrics") or () if each.get("id") == METRIC)
        counted = own if type(own) is int and abs(own) < 2**31 else file.sequence
        return Iteration(counted, stated_iteration(next(values, None)))

    def path_of(self, file: FrameFile) -> Location:
        return self.root / str(file)

    def folder_of(self, file: FrameFile) -> str:
        return file.folder

    def top_files(self) -> list[Location]:
        return list(filter(None, map(self._top_file, TOP_FILES)))

    def _top_file(self, name: str) -> Location | None:
        # A sequence that is given on its own may still lie in its run.
        own = _find_top_file(self.root, name)
        return own or (_find_top_file(self.root.parent, name) if is_sequence_folder(self.root) else None)


def _find_top_file(root: Location, name: str) -> Location | None:
    # Unity's cloud service keeps them in a folder of their own.
    return next((path for path in (root / name, root / "metadata" / name) if is_file(path)), None)


def _check_totals(files: FrameFiles, survey: Survey) -> None:
    """Warn if the metadata counts other frames or sequences than there are."""
    metadata = survey.definitions.files.get(METADATA, {})
    on_disk = {"totalFrames": len(files), "totalSequences": sum(1 for _ in groupby(files.sequences))}
    wrong = [
        f"{key} is {metadata[key]} but {count} found"
        for key, count in on_disk.items()
        if type(metadata.get(key)) is int and metadata[key] != count
    ]
    if wrong:
        survey.warnings.add(f"{METADATA} disagrees with the disk, and the disk wins", "; ".join(wrong))
