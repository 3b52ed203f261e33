"""Where a SOLO run keeps its frames: sequence.<s>/step<n>.frame_data.json."""

import heapq
import re
from array import array
from collections.abc import Iterable, Iterator
from functools import partial
from itertools import pairwise
from pathlib import PurePosixPath
from typing import NamedTuple

import numpy as np

from gtpipe.errors import DataError
from gtpipe.perception.io.json_fields import INTEGER, Node
from gtpipe.perception.io.locations import first_names, folders_in, is_file, is_folder, may_enter, names_in
from gtpipe.perception.io.source_files import Damage, is_litter, read_json, storage_errors
from gtpipe.perception.io.storage import is_absence
from gtpipe.perception.model.distributed_map import chunks, distributed_map
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.packed_ints import PackedInts
from gtpipe.perception.readers.base import Warnings
from gtpipe.perception.store import names

# A resumed run can write sequence.-1.
_SEQUENCE_FOLDER = re.compile(r"sequence\.(-?[0-9]{1,18})", re.IGNORECASE)
_FRAME_FILE = re.compile(r"step([0-9]{1,18})\.frame_data\.json", re.IGNORECASE)
_NEAR_MISS = re.compile(r"step.*frame_data.*\.json", re.IGNORECASE)
_USUAL_FRAME = re.compile(rf"{_SEQUENCE_FOLDER.pattern}/{_FRAME_FILE.pattern}")
_OF_GTPIPE = names.EXPORT_LIST, names.EXPORT_COMMITS, names.MANIFESTS
_OWN_FOLDER = "."
_FOLDERS_AT_ONCE = 2048
MISNAMED = "left out what is not named as Unity names it"


class FrameFile(NamedTuple):
    """A frame's JSON file, and the numbers in its path."""

    sequence: int
    step: int
    folder: str
    name: str

    @classmethod
    def as_unity_names_it(cls, sequence: int, step: int) -> "FrameFile":
        """Return the file that Unity writes for a frame."""
        return cls(sequence, step, _folder_name(sequence), f"step{step}.frame_data.json")

    def __str__(self) -> str:
        return f"{self.folder}/{self.name}"


class FrameFiles:
    """A list of frame files, which takes next to no memory where Unity named them."""

    def __init__(self) -> None:
        self.sequences, self._steps = PackedInts(), PackedInts()
        self._spelled_otherwise: dict[int, FrameFile] = {}

    def append(self, file: FrameFile) -> None:
        if file != FrameFile.as_unity_names_it(file.sequence, file.step):
            self._spelled_otherwise[len(self)] = file
        self.sequences.append(file.sequence)
        self._steps.append(file.step)

    def extend(self, later: "FrameFiles") -> None:
        self._spelled_otherwise |= {len(self) + index: file for index, file in later._spelled_otherwise.items()}
        self.sequences.extend(later.sequences)
        self._steps.extend(later._steps)

    def __len__(self) -> int:
        return len(self._steps)

    def __getitem__(self, index: int) -> FrameFile:
        unusual = self._spelled_otherwise.get(index)
        return unusual or FrameFile.as_unity_names_it(self.sequences[index], self._steps[index])

    def __iter__(self) -> Iterator[FrameFile]:
        return map(self.__getitem__, range(len(self)))


def is_sequence_folder(path: Location) -> bool:
    """Whether `path` is a folder with frame files in it."""
    try:
        return any(map(_FRAME_FILE.fullmatch, names_in(path)))
    except OSError as error:
        # A file, or a folder such as lost+found. A closed folder with a sequence's name is part of the run.
        if is_absence(error) or (isinstance(error, PermissionError) and not _SEQUENCE_FOLDER.fullmatch(path.name)):
            return False
        raise


def is_solo(path: Location) -> bool:
    """Whether `path` is a run, or one of a run's sequences."""
    if not is_folder(path):
        return False
    folders = (path / name for name in folders_in(path) if not is_litter(name))
    no_runs = (each for each in folders if _SEQUENCE_FOLDER.fullmatch(each.name) or not starts_as_a_run(each))
    return is_sequence_folder(path) or any(map(is_sequence_folder, no_runs))


def starts_as_a_run(path: Location) -> bool:
    """Whether the first page of names in a bucket shows that Unity wrote a run here. If not, it may still be one.

    Listing a run's own folder takes a request for each thousand sequences, one after the other.
    """
    first = first_names(path)
    # What marks a folder as gtpipe's sorts before the sequences.
    return any(map(_USUAL_FRAME.fullmatch, first)) and not any(name.startswith(_OF_GTPIPE) for name in first)


def list_frames(root: Location, warnings: Warnings) -> FrameFiles:
    """Return the frame files on disk, in key order."""
    files, folders = FrameFiles(), _sequences(root, warnings)
    for part, more in distributed_map(partial(_frames_in, root), chunks(folders, len(folders), _FOLDERS_AT_ONCE)):
        files.extend(part)
        warnings.absorb(more)
    return files


def _frames_in(root: Location, folders: Iterable[tuple[int, str]]) -> tuple[FrameFiles, Warnings]:
    files, warnings = FrameFiles(), Warnings()
    with storage_errors(root):
        for sequence, folder in folders:
            for step, name in _steps(root, folder, warnings):
                files.append(FrameFile(sequence, step, folder, name))
    return files, warnings


class _Folders:
    """Sequences' folders by number, at 8 bytes each where Unity named them."""

    def __init__(self, usual: "array[int]") -> None:
        self._usual = np.asarray(usual)
        self._usual.sort()
        self._others: dict[int, str] = {}

    def holder(self, number: int, name: str) -> str:
        """Return the folder with that number. If there is none, `name` gets the number."""
        place = int(self._usual.searchsorted(number))
        if number in self._usual[place : place + 1]:
            return _folder_name(number)
        return self._others.setdefault(number, name)

    def next_free(self) -> int:
        return max([*self._usual[-1:].tolist(), *self._others], default=-1) + 1

    def __len__(self) -> int:
        return len(self._usual) + len(self._others)

    def __iter__(self) -> Iterator[tuple[int, str]]:
        usual = ((number, _folder_name(number)) for number in map(int, self._usual))
        return heapq.merge(usual, sorted(self._others.items()))


def _folder_name(sequence: int) -> str:
    return f"sequence.{sequence}"


def _sequences(root: Location, warnings: Warnings) -> _Folders:
    """Number a run's folders. A renamed one has the number that its frames state, or else the next free one."""
    usual, respelled, others = array("q"), [], []
    for name in folders_in(root):
        if not (match := _SEQUENCE_FOLDER.fullmatch(name)):
            if not is_litter(name):
                others.append(name)
        elif name == _folder_name(sequence := int(match[1])):
            usual.append(sequence)
        else:
            respelled.append((sequence, name))
    folders = _Folders(usual)
    for sequence, name in sorted(respelled):
        if (first := folders.holder(sequence, name)) != name:
            raise _same_number(root, first, name)
    unplaced = []
    for name in (_OWN_FOLDER, *sorted(others)):
        if is_sequence_folder(root / name):
            match = _SEQUENCE_FOLDER.fullmatch(root.name) if name == _OWN_FOLDER else None
            number = int(match[1]) if match else _stated_sequence(root / name)
            holder = None if number is None else folders.holder(number, name)
            if holder not in (None, name) and _is_copy(root / name, root / str(holder)):
                warnings.add("left out copies of a sequence", f"'{name}' has the frames of '{holder}'")
            elif holder != name:
                unplaced.append(name)
        elif name != _OWN_FOLDER and may_enter(root / name) and is_solo(root / name):
            warnings.add("left out a run inside the run, which has to be given as a source of its own", name)
    for number, name in enumerate(unplaced, folders.next_free()):
        folders.holder(number, name)
        warnings.add("folders with no sequence number of their own got the next free one", f"'{name}' is {number}")
    return folders


def _is_copy(folder: Location, original: Location) -> bool:
    """Whether each frame file in `folder` is also in `original`, with the same bytes."""
    frames = list(filter(_FRAME_FILE.fullmatch, names_in(folder)))
    return all(
        is_file(original / name) and (folder / name).read_bytes() == (original / name).read_bytes() for name in frames
    )


def _stated_sequence(folder: Location) -> int | None:
    """Return the sequence number in the JSON of a folder's first frame."""
    first = min(filter(_FRAME_FILE.fullmatch, names_in(folder)))
    try:
        number: int | None = Node(read_json(folder / first)).optional("sequence", INTEGER)
    except Damage:  # the scan reports it
        return None
    return number


def _steps(root: Location, folder: str, warnings: Warnings) -> list[tuple[int, str]]:
    """Return the step and the name of each frame file in a folder, in order."""
    numbered = []
    for name in sorted(names_in(root / folder)):
        if match := _FRAME_FILE.fullmatch(name):
            numbered.append((int(match[1]), name))
        elif _NEAR_MISS.fullmatch(name):
            warnings.add(MISNAMED, str(PurePosixPath(folder, name)))
    numbered.sort()
    for (number, name), (next_number, next_name) in pairwise(numbered):
        if number == next_number:
            raise _same_number(root / folder, name, next_name)
    return numbered


def _same_number(folder: Location, *both: str) -> DataError:
    one, other = sorted(both)
    return DataError(f"{folder}: '{one}' and '{other}' have the same number. Rename or remove one.")
