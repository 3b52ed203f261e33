"""Where a run's frames come from. Every version of Perception is read as SOLO 1.0's JSON."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from functools import partial
from itertools import groupby
from typing import Any

from gtpipe.perception.io.json_fields import JsonObject
from gtpipe.perception.io.locations import Location, absolute
from gtpipe.perception.io.source_files import DamagedFileError, Fault, printable, read_json, reading
from gtpipe.perception.model.captures import Progress, Skipped
from gtpipe.perception.readers.solo import early
from gtpipe.perception.readers.solo.definitions import METADATA, TOP_FILES, Definitions, find_top_file
from gtpipe.perception.readers.solo.iterations import METRIC, Iteration, stated_iteration
from gtpipe.perception.readers.solo.layout import FrameFile, FrameFiles, is_sequence_folder, list_frames
from gtpipe.perception.readers.warnings import Warnings
from gtpipe.perception.views.scenes import SCENES_KEY

NO_TOP_FILE = "top files are missing, so labels that no frame shows may be too"
ORIGIN = "origin"
"""In a frame that gtpipe renumbered: its run and sequence before that."""


def _untold(doing: str, done: int, total: int) -> None:
    """Unlike a lambda, it pickles."""


class Survey:
    """What opening a run has learnt so far, and what it does about damage."""

    def __init__(self, root: Location, skip_damaged: bool, progress: Progress | None) -> None:
        self.definitions = Definitions()
        self.troubles = Warnings()
        self.skipped: list[Skipped] = []
        self.progress: Progress = progress or _untold
        self.ended_cleanly = True
        self._root, self._skip_damaged = root, skip_damaged

    def attempt(self, path: Location, action: Callable[[], object], is_last: bool = False) -> None:
        """Raise for damage, or note it if that was asked for. A run that was killed may end in a cut-off file."""
        try:
            with reading(path):
                action()
        except DamagedFileError as error:
            name = self._relative(error.path)
            if is_last and not self.ended_cleanly and error.fault is Fault.CUT_OFF:
                self.troubles.add("the run was stopped in the middle of a file, whose rest is lost", name)
            elif not self._skip_damaged:
                raise
            self.skipped.append(Skipped(name, error.cause))

    def _relative(self, path: Location) -> str:
        """Warnings are stored with a dataset, which is shared, so they must not show where the run lay."""
        own, root = path.parts, self._root.parts
        # A sequence that is given on its own has its top files in the folder above.
        return printable("/".join(own[len(root) :] if own[: len(root)] == root else ("..", *own[len(root) - 1 :])))


class Run(ABC):
    format: str

    def __init__(self, root: Location, name: str | None = None) -> None:
        # Not resolved: a run is called what its user calls it, even through a link.
        self.root = absolute(root)
        """No file name may lead outside it."""
        self.name = name or self.root.name

    @abstractmethod
    def survey(self, survey: Survey) -> FrameFiles:
        """Load the definitions, and list the frames in key order."""

    @abstractmethod
    def read(self, file: FrameFile) -> Any:
        """A frame's JSON. Raises Damage."""

    @abstractmethod
    def iteration_of(self, file: FrameFile, frame: JsonObject) -> Iteration:
        """Which iteration of the scenario a frame shows. Its lists of records have been checked."""

    @abstractmethod
    def path_of(self, file: FrameFile) -> Location:
        """The file to blame for a frame."""

    @abstractmethod
    def folder_of(self, file: FrameFile) -> str:
        """What a frame's file names start from, as a path from the root."""

    @abstractmethod
    def top_files(self) -> list[Location]:
        """The files, and folders of files, that are read besides those that frames lie in or name."""


class SoloRun(Run):
    """A run's folder, or one sequence's."""

    format = "solo"
    _states_scenes = False

    def survey(self, survey: Survey) -> FrameFiles:
        for name in TOP_FILES:
            if path := self._top_file(name):
                survey.attempt(path, partial(survey.definitions.load, path))
            else:
                survey.troubles.add(NO_TOP_FILE, name)
                survey.ended_cleanly = False
        self._states_scenes = SCENES_KEY in survey.definitions.files.get(METADATA, {})
        files = list_frames(self.root, survey.troubles)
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
        own = find_top_file(self.root, name)
        return own or (find_top_file(self.root.parent, name) if is_sequence_folder(self.root) else None)


def _check_totals(files: FrameFiles, survey: Survey) -> None:
    metadata = survey.definitions.files.get(METADATA, {})
    on_disk = {"totalFrames": len(files), "totalSequences": sum(1 for _ in groupby(files.sequences))}
    wrong = [
        f"{key} is {metadata[key]} but {count} found"
        for key, count in on_disk.items()
        if type(metadata.get(key)) is int and metadata[key] != count
    ]
    if wrong:
        survey.troubles.add(f"{METADATA} disagrees with the disk, and the disk wins", "; ".join(wrong))
