"""Where a SOLO run keeps its frames: sequence.<s>/step<n>.frame_data.json."""

import os
import re
from array import array
from collections.abc import Iterator
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from gtpipe.errors import DataError
from gtpipe.perception.formats.troubles import Troubles

# A resumed run can write sequence.-1.
_SEQUENCE_FOLDER = re.compile(r"sequence\.(-?[0-9]{1,18})", re.IGNORECASE)
_FRAME_FILE = re.compile(r"step([0-9]{1,18})\.frame_data\.json", re.IGNORECASE)
_NEAR_MISS = re.compile(r"sequence[._ ]?-?[0-9].*|step.*frame_data.*\.json", re.IGNORECASE)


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


def is_sequence_folder(path: Path) -> bool:
    return path.is_dir() and any(_FRAME_FILE.fullmatch(name) for name in names_in(path))


def is_solo(path: Path) -> bool:
    return path.is_dir() and any(
        _SEQUENCE_FOLDER.fullmatch(name) and is_sequence_folder(path / name) for name in names_in(path)
    )


def names_in(folder: Path) -> list[str]:
    return os.listdir(folder)  # noqa: PTH208 - a Path for each of millions of names costs seconds


def list_frames(root: Path, troubles: Troubles) -> FrameFiles:
    """The frame files on disk, in key order."""
    files = FrameFiles()
    for sequence, folder in _numbered(root, "", _SEQUENCE_FOLDER, troubles):
        if (root / folder).is_dir():
            for step, name in _numbered(root, folder, _FRAME_FILE, troubles):
                files.append(FrameFile(sequence, step, folder, name))
    return files


def _numbered(root: Path, folder: str, pattern: re.Pattern[str], troubles: Troubles) -> list[tuple[int, str]]:
    numbered = []
    for name in sorted(names_in(root / folder)):
        if match := pattern.fullmatch(name):
            numbered.append((int(match[1]), name))
        elif _NEAR_MISS.fullmatch(name):
            troubles.add("left out what is not named as Unity names it", Path(folder, name).as_posix())
    numbered.sort()
    for (number, name), (next_number, next_name) in pairwise(numbered):
        if number == next_number:
            raise DataError(f"{root / folder}: '{name}' and '{next_name}' have the same number. Rename or remove one.")
    return numbered
