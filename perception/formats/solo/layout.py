"""Where a SOLO run keeps its frames: sequence.<s>/step<n>.frame_data.json."""

import re
from array import array
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from gtpipe.errors import DataError
from gtpipe.perception.buckets.bucket import BucketError
from gtpipe.perception.formats.fields import INTEGER, Node
from gtpipe.perception.formats.files import Damage, is_litter, read_json
from gtpipe.perception.formats.troubles import Troubles
from gtpipe.perception.locations import Location, folders_in, is_file, may_enter, names_in

# A resumed run can write sequence.-1.
_SEQUENCE_FOLDER = re.compile(r"sequence\.(-?[0-9]{1,18})", re.IGNORECASE)
_FRAME_FILE = re.compile(r"step([0-9]{1,18})\.frame_data\.json", re.IGNORECASE)
_NEAR_MISS = re.compile(r"step.*frame_data.*\.json", re.IGNORECASE)
_OWN_FOLDER = "."
MISNAMED = "left out what is not named as Unity names it"


class FrameFile(NamedTuple):
    sequence: int
    step: int
    folder: str
    name: str

    @classmethod
    def as_unity_names_it(cls, sequence: int, step: int) -> "FrameFile":
        return cls(sequence, step, f"sequence.{sequence}", f"step{step}.frame_data.json")

    def __str__(self) -> str:
        return f"{self.folder}/{self.name}"


class FrameFiles:
    """A list of frame files, at 16 bytes each."""

    def __init__(self) -> None:
        self.sequences = array("q")
        self._steps = array("q")
        self._spelled_otherwise: dict[int, FrameFile] = {}

    def append(self, file: FrameFile) -> None:
        if file != FrameFile.as_unity_names_it(file.sequence, file.step):
            self._spelled_otherwise[len(self)] = file
        self.sequences.append(file.sequence)
        self._steps.append(file.step)

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> FrameFile:
        return self._spelled_otherwise.get(index) or FrameFile.as_unity_names_it(
            self.sequences[index], self._steps[index]
        )

    def __iter__(self) -> Iterator[FrameFile]:
        return map(self.__getitem__, range(len(self)))


def is_sequence_folder(path: Location) -> bool:
    try:
        return any(map(_FRAME_FILE.fullmatch, names_in(path)))
    except BucketError:
        raise
    except OSError:  # a file, or a folder such as lost+found
        return False


def is_solo(path: Location) -> bool:
    """Whether `path` is a run, or one of a run's sequences."""
    if not path.is_dir():
        return False
    folders = (path / name for name in folders_in(path) if not is_litter(name))
    return is_sequence_folder(path) or any(map(is_sequence_folder, folders))


def list_frames(root: Location, troubles: Troubles) -> FrameFiles:
    """The frame files on disk, in key order."""
    files = FrameFiles()
    for sequence, folder in _sequences(root, troubles):
        for step, name in _numbered(root, folder, _FRAME_FILE, troubles):
            files.append(FrameFile(sequence, step, folder, name))
    return files


def _sequences(root: Location, troubles: Troubles) -> list[tuple[int, str]]:
    """A folder that was renamed has the number that its frames state, or the next free one if that is taken."""
    folders = {
        number: name for number, name in _numbered(root, "", _SEQUENCE_FOLDER, troubles) if (root / name).is_dir()
    }
    others = sorted(name for name in names_in(root) if not (_SEQUENCE_FOLDER.fullmatch(name) or is_litter(name)))
    unplaced = []
    for name in (_OWN_FOLDER, *others):
        if is_sequence_folder(root / name):
            match = _SEQUENCE_FOLDER.fullmatch(root.name) if name == _OWN_FOLDER else None
            number = int(match[1]) if match else _stated_sequence(root / name)
            holder = None if number is None else folders.setdefault(number, name)
            if holder not in (None, name) and _is_copy(root / name, root / str(holder)):
                troubles.add("left out copies of a sequence", f"'{name}' has the frames of '{holder}'")
            elif holder != name:
                unplaced.append(name)
        elif name != _OWN_FOLDER and may_enter(root / name) and is_solo(root / name):
            troubles.add("left out a run inside the run, which has to be given as a source of its own", name)
    for number, name in enumerate(unplaced, max(folders, default=-1) + 1):
        folders[number] = name
        troubles.add("folders with no sequence number of their own got the next free one", f"'{name}' is {number}")
    return sorted(folders.items())


def _is_copy(folder: Location, original: Location) -> bool:
    frames = list(filter(_FRAME_FILE.fullmatch, names_in(folder)))
    return all(
        is_file(original / name) and (folder / name).read_bytes() == (original / name).read_bytes() for name in frames
    )


def _stated_sequence(folder: Location) -> int | None:
    first = min(filter(_FRAME_FILE.fullmatch, names_in(folder)))
    try:
        number: int | None = Node(read_json(folder / first)).optional("sequence", INTEGER)
    except Damage:  # the scan reports it
        return None
    return number


def _numbered(root: Location, folder: str, pattern: re.Pattern[str], troubles: Troubles) -> list[tuple[int, str]]:
    numbered = []
    for name in sorted(names_in(root / folder)):
        if match := pattern.fullmatch(name):
            numbered.append((int(match[1]), name))
        elif pattern is _FRAME_FILE and _NEAR_MISS.fullmatch(name):
            troubles.add(MISNAMED, Path(folder, name).as_posix())
    numbered.sort()
    for (number, name), (next_number, next_name) in pairwise(numbered):
        if number == next_number:
            raise DataError(f"{root / folder}: '{name}' and '{next_name}' have the same number. Rename or remove one.")
    return numbered
