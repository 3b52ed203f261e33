"""One pass over a run's JSON, to learn its rows, its labelers and its troubles."""

import os
from array import array
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from pathlib import Path
from typing import Any, NamedTuple

from gtpipe.perception.captures import Progress, Skipped
from gtpipe.perception.formats.decoders import Size
from gtpipe.perception.formats.fields import Node
from gtpipe.perception.formats.files import DamagedFileError, reading, storage_errors
from gtpipe.perception.formats.solo import record_types
from gtpipe.perception.formats.solo.definitions import METADATA, TOP_FILES, Definitions, find_top_file
from gtpipe.perception.formats.solo.frames import Camera, Frame, LabelerKey, Record, image_size
from gtpipe.perception.formats.solo.layout import FrameFile, FrameFiles, list_frames, names_in
from gtpipe.perception.formats.solo.record_types import CLASS_COLOR, LABEL_ID, LABEL_NAME
from gtpipe.perception.formats.troubles import Troubles
from gtpipe.perception.kinds import Kind

Color = tuple[int, ...]


@dataclass
class Labeler:
    """All that the frames show of one annotation or metric id."""

    kinds: tuple[Kind, ...]
    sizes: set[Size] = field(default_factory=set)
    labels: set[tuple[int, str]] = field(default_factory=set)
    unnamed_ids: set[int] = field(default_factory=set)
    classes: set[tuple[str, Color]] = field(default_factory=set)

    def absorb(self, other: "Labeler") -> None:
        self.kinds = max(self.kinds, other.kinds, key=len)
        self.sizes |= other.sizes
        self.labels |= other.labels
        self.unnamed_ids |= other.unnamed_ids
        self.classes |= other.classes


class _Sighting(NamedTuple):
    """What one capture adds to the scan."""

    sensor: str
    picture: tuple[str, Size] | None
    labelers: dict[LabelerKey, Labeler]
    counted_labels: list[tuple[int, str]]
    side_files: list[str]
    troubles: list[str]


class Scan:
    def __init__(self, root: Path, skip_damaged: bool, progress: Progress | None) -> None:
        self.definitions = Definitions()
        self.frames = FrameFiles()
        """The frames that could be read."""
        self.row_frames = array("i")
        self.row_sensors = array("i")
        self.sensors: dict[str, int] = {}
        self.labelers: dict[LabelerKey, Labeler] = {}
        self.met: set[frozenset[LabelerKey]] = set()
        """Pairs of labelers of one kind that some capture holds both of."""
        self.counted_labels: set[tuple[int, str]] = set()
        self.picture_sizes: set[Size] = set()
        self.sample_pictures: dict[str, list[tuple[str, Size]]] = {}
        """Each camera's first and last picture on disk."""
        self.folders: set[str] = set()
        """Those that hold frames, or that frames name a file in."""
        self.troubles = Troubles()
        self.skipped: list[Skipped] = []
        self._root, self._skip_damaged = root, skip_damaged
        self._listed_folder = ""
        self._listed_files: set[str] = set()

        with storage_errors(root):
            self._load_top_files()
            files = list_frames(root, self.troubles)
        for done, file in enumerate(files, 1):
            self.folders.add(file.folder)
            self._attempt(root / str(file), partial(self._add_frame, file))
            if progress:
                progress("Scanning frames", done, len(files))
        self._check_totals(files)

    def _attempt(self, path: Path, action: Callable[[], None]) -> None:
        try:
            with reading(path):
                action()
        except DamagedFileError as error:
            if not self._skip_damaged:
                raise
            self.skipped.append(Skipped(str(path), error.cause))

    def _load_top_files(self) -> None:
        for name in TOP_FILES:
            if path := find_top_file(self._root, name):
                self._attempt(path, partial(self.definitions.load, path))
            else:
                self.troubles.add("top files are missing, so labels that no frame shows may be too", name)

    def _add_frame(self, file: FrameFile) -> None:
        # All that can fail comes first, so that a skipped frame leaves no trace.
        frame = Frame(self._root, file)
        sightings = [_sight(frame, camera) for camera in frame.cameras.values()]
        custom_files = _custom_side_files(frame)

        for sighting in sightings:
            self._add_row(file, sighting)
        self.frames.append(file)
        for name in custom_files:
            self.troubles.add("files of custom annotations and sensors are not stored, only their names", name)
        for key, number in (("sequence", file.sequence), ("step", file.step)):
            if (stated := frame.node.fields.get(key, number)) != number:
                shown = stated if type(stated) is int else "something else"
                trouble = f"the JSON disagrees with its path on the {key}, and the path wins"
                self.troubles.add(trouble, f"{file} says {shown}")

    def _add_row(self, file: FrameFile, sighting: _Sighting) -> None:
        self.row_frames.append(len(self.frames))
        self.row_sensors.append(self.sensors.setdefault(sighting.sensor, len(self.sensors)))
        for key, labeler in sighting.labelers.items():
            self.labelers.setdefault(key, labeler).absorb(labeler)
        self.met.update(frozenset((a, b)) for a, b in combinations(sighting.labelers, 2) if a[0] == b[0])
        self.counted_labels.update(sighting.counted_labels)
        self.folders.update(name.rpartition("/")[0] for name in sighting.side_files)
        missing = [name for name in sighting.side_files if not self._exists(file.folder, name)]
        for name in missing:
            self.troubles.add("files that the frames name are missing, so their cells are null", name)
        if sighting.picture:
            name, size = sighting.picture
            self.picture_sizes.add(size)
            if name not in missing:
                self.sample_pictures.setdefault(sighting.sensor, [])[1:] = [sighting.picture]
        for trouble in sighting.troubles:
            self.troubles.add(trouble, str(file))

    def _exists(self, folder: str, name: str) -> bool:
        # One listing a folder is far cheaper than a question for each file, above all over a network.
        if folder != self._listed_folder:
            self._listed_folder = folder
            self._listed_files = {f"{folder}/{found}" for found in names_in(self._root / folder)}
        return name in self._listed_files or is_file(self._root / name)

    def _check_totals(self, files: FrameFiles) -> None:
        metadata = self.definitions.files.get(METADATA, {})
        on_disk = {"totalFrames": len(files), "totalSequences": len(set(files.sequences))}
        wrong = [
            f"{key} is {metadata[key]} but {count} found"
            for key, count in on_disk.items()
            if type(metadata.get(key)) is int and metadata[key] != count
        ]
        if wrong:
            self.troubles.add(f"{METADATA} disagrees with the disk, and the disk wins", "; ".join(wrong))


def is_file(path: Path) -> bool:
    return os.path.isfile(path)  # noqa: PTH113 - Path.is_file raises for a name that is too long


def _sight(frame: Frame, camera: Camera) -> _Sighting:
    picture = frame.side_file(camera.node)
    images = [frame.side_file(record.node) for record in camera.labelers.values() if record.type.image]
    labelers = {key: _labeler(frame, camera, record) for key, record in camera.labelers.items()}
    troubles = []
    if any(map(_has_twin_colors, camera.of_type(record_types.INSTANCE_MASK))):
        troubles.append("objects share a mask colour, and the lowest id gets the pixels")
    if any(seen.sizes and image_size(camera.labelers[key].node) not in seen.sizes for key, seen in labelers.items()):
        troubles.append("masks have their camera's size and not the one stated for them, and the file wins")
    return _Sighting(
        sensor=camera.sensor,
        picture=(picture, image_size(camera.node)) if picture else None,
        labelers=labelers,
        counted_labels=[label for record in camera.of_type(record_types.OBJECT_COUNT) for label in _named_ids(record)],
        side_files=[name for name in (picture, *images) if name],
        troubles=troubles,
    )


def _labeler(frame: Frame, camera: Camera, record: Record) -> Labeler:
    labeler = Labeler(record.type.kinds)
    if record.type.image and record.node.fields.get("filename"):
        labeler.sizes.add(frame.annotation_size(camera, record.node))
    if record.type is record_types.SEMANTIC_MASK:
        colors = map(tuple, CLASS_COLOR.values(record.objects))
        labeler.classes.update(zip(LABEL_NAME.values(record.objects), colors, strict=True))
    elif LABEL_NAME in record.type.fields:
        labeler.labels.update(_named_ids(record))
    elif LABEL_ID in record.type.fields:
        labeler.unnamed_ids.update(LABEL_ID.values(record.objects))
    return labeler


def _named_ids(record: Record) -> list[tuple[int, str]]:
    return list(zip(LABEL_ID.values(record.objects), LABEL_NAME.values(record.objects), strict=True))


def _has_twin_colors(mask: Record) -> bool:
    colors = record_types.INSTANCE_COLOR.values(mask.objects)
    return len(set(map(tuple, colors))) < len(colors)


def _custom_side_files(frame: Frame) -> list[str]:
    """The files that custom records name. They are never opened, so any name will do."""
    custom: list[Node] = [*frame.custom_sensors, *frame.metrics]
    for sensor in frame.custom_sensors:
        custom += sensor.objects("annotations").nodes()
    for camera in frame.cameras.values():
        built_in = {record.node for record in camera.records}
        custom += [annotation for annotation in camera.annotations if annotation not in built_in]
    names: list[Any] = [node.fields.get("filename") for node in custom]
    return [f"{frame.file.folder}/{name}" for name in names if name and type(name) is str]
