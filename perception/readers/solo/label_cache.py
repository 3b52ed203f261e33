"""The checked labels of scanned frames, in temporary files, so that an export need not parse their JSON again.

It is only a cache: a frame that it lacks, for whatever reason, is read from the run.
"""

import contextlib
import uuid
from pathlib import Path
from typing import Any

import msgspec
from isal import isal_zlib

from gtpipe.perception.io.json_fields import JsonObject
from gtpipe.perception.io.source_files import Damage
from gtpipe.perception.model import kinds
from gtpipe.perception.model.packed_ints import PackedInts
from gtpipe.perception.model.schema import Schema
from gtpipe.perception.readers.solo import record_types
from gtpipe.perception.readers.solo.frames import CameraCapture, Frame, Record
from gtpipe.perception.readers.solo.layout import FrameFile
from gtpipe.perception.readers.solo.runs import Run

_MOST_FILES, _MOST_BYTES = 1024, 512 << 20
_LEFT_OUT = kinds.BOXES3D, kinds.MAP, kinds.JSON, kinds.FILES


def has_columns(schema: Schema) -> bool:
    """Whether a cached frame is enough for these columns."""
    return not schema.of_kind(*_LEFT_OUT)


def has_room(folder: Path) -> bool:
    """Whether the folder, which all of a job's runs and workers share, takes another file."""
    try:
        files = list(folder.iterdir())
        return len(files) < _MOST_FILES and sum(file.stat().st_size for file in files) < _MOST_BYTES
    except OSError:
        return False


def entry_of(frame: Frame) -> bytes:
    """Return a frame's cameras and records, with checked values in place of their objects."""
    cameras = frame.cameras.values()
    try:
        outline = {
            "captures": [camera.node.fields | {"annotations": _outlines(camera, True)} for camera in cameras],
            "metrics": [metric for camera in cameras for metric in _outlines(camera, False)],
        }
        labels = [([record.values() for record in _cached(camera)], camera.children) for camera in cameras]
        return isal_zlib.compress(msgspec.msgpack.encode([outline, labels]), 1)
    except (Damage, OverflowError, RecursionError, UnicodeError):
        return b""  # damage counts only if its column is read


def _cached(camera: CameraCapture) -> list[Record]:
    return [record for record in camera.records if record.type.kinds and record.type is not record_types.BOXES3D]


def _outlines(camera: CameraCapture, of_annotations: bool) -> list[JsonObject]:
    records = (each for each in _cached(camera) if (each.node in camera.annotations) == of_annotations)
    return [record.node.fields | {record.type.list_key: None} for record in records]


class LabelCache:
    """Where the entries of consecutive frames are. It takes a few bytes a frame, and can go to another process."""

    def __init__(self, folder: Path | None = None, entries: list[bytes] | None = None) -> None:
        """Write the entries to a new file in `folder`. That of a frame which is not cached is empty."""
        self._files: list[Path] = []
        self._numbers, self._starts, self._sizes = PackedInts(), PackedInts(), PackedInts()
        if folder is None or not entries:
            return
        self._files.append(path := folder / uuid.uuid4().hex)
        if any(entries):
            with contextlib.suppress(OSError):
                path.write_bytes(b"".join(entries))
        start = 0
        for entry in entries:
            self._numbers.append(0)
            self._starts.append(start)
            self._sizes.append(len(entry))
            start += len(entry)

    def absorb(self, later: "LabelCache") -> None:
        """Add the frames that follow these."""
        self._numbers.extend(len(self._files) + number for number in later._numbers)
        self._files += later._files
        self._starts.extend(later._starts)
        self._sizes.extend(later._sizes)

    def frame(self, index: int, run: Run, file: FrameFile, missing_files: int) -> Frame | None:
        """Return the frame at that place, or None if it is not here."""
        if (entry := self._entry(index)) is None:
            return None
        outline, labels = entry
        frame = Frame(run, file, missing_files, outline)
        for camera, (values, children) in zip(frame.cameras.values(), labels, strict=True):
            camera.children = children and [tuple(each) for each in children]
            for record, own in zip(camera.records, values, strict=True):
                record.known_values = own
        return frame

    def _entry(self, index: int) -> Any:
        if not (self._files and self._sizes[index]):
            return None
        try:
            with self._files[self._numbers[index]].open("rb", buffering=0) as file:
                file.seek(self._starts[index])
                return msgspec.msgpack.decode(isal_zlib.decompress(file.read(self._sizes[index])))
        except (OSError, isal_zlib.error):  # type: ignore[misc]  # isal's stub declares an instance
            return None
