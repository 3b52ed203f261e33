"""One pass over a run's JSON, to learn its rows, its labelers and its troubles."""

from dataclasses import dataclass, field
from functools import partial
from itertools import combinations
from typing import NamedTuple

from gtpipe.perception.captures import Progress
from gtpipe.perception.formats.decoders import Size
from gtpipe.perception.formats.fields import INTEGER, TEXT
from gtpipe.perception.formats.files import DamagedFileError, reading, storage_errors
from gtpipe.perception.formats.solo import record_types
from gtpipe.perception.formats.solo.frames import Camera, Frame, LabelerKey, Record
from gtpipe.perception.formats.solo.layout import FrameFile, FrameFiles
from gtpipe.perception.formats.solo.record_types import CLASS_COLOR, LABEL_ID, LABEL_NAME
from gtpipe.perception.formats.solo.runs import Run, Survey
from gtpipe.perception.kinds import Kind
from gtpipe.perception.locations import is_file, names_in, read_each
from gtpipe.perception.packed_ints import PackedInts
from gtpipe.perception.spreading import pieces, spread

Color = tuple[int, ...]

_FRAMES_AT_ONCE = 256


@dataclass
class Labeler:
    """All that the frames show of one annotation or metric id."""

    kinds: tuple[Kind, ...]
    sizes: set[Size | None] = field(default_factory=set)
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
    picture: tuple[str, Size | None] | None
    labelers: dict[LabelerKey, Labeler]
    counted_labels: list[tuple[int, str]]
    side_files: list[str]
    troubles: list[str]


class _Seen(NamedTuple):
    frame: Frame
    sightings: list[_Sighting]
    custom_files: list[str]


class Findings(Survey):
    """What some consecutive frames show."""

    def __init__(self, skip_damaged: bool, progress: Progress | None = None) -> None:
        super().__init__(skip_damaged, progress)
        self.frames = FrameFiles()
        """The frames that could be read."""
        self.row_frames, self.row_sensors = PackedInts(), PackedInts()
        self.sensors: dict[str, int] = {}
        self.labelers: dict[LabelerKey, Labeler] = {}
        self.met: set[frozenset[LabelerKey]] = set()
        """Pairs of labelers of one kind that some capture holds both of."""
        self.counted_labels: set[tuple[int, str]] = set()
        self.picture_sizes: set[Size | None] = set()
        self.sample_pictures: dict[str, list[tuple[str, Size]]] = {}
        """Each camera's first and last picture on disk."""
        self.folders: set[str] = set()
        """Those of skipped frames, and those besides their own that frames name a file in."""
        self.has_custom_files = False

    def absorb(self, later: "Findings") -> None:
        sensors = [self.sensors.setdefault(sensor, len(self.sensors)) for sensor in later.sensors]
        self.row_sensors.extend(map(sensors.__getitem__, later.row_sensors))
        self.row_frames.extend(map(len(self.frames).__add__, later.row_frames))
        self.frames.extend(later.frames)
        for key, labeler in later.labelers.items():
            self.labelers.setdefault(key, labeler).absorb(labeler)
        for sensor, pictures in later.sample_pictures.items():
            known = self.sample_pictures.get(sensor, []) + pictures
            self.sample_pictures[sensor] = known[:1] + known[1:][-1:]
        self.met |= later.met
        self.counted_labels |= later.counted_labels
        self.picture_sizes |= later.picture_sizes
        self.folders |= later.folders
        self.has_custom_files |= later.has_custom_files
        self.troubles.absorb(later.troubles)
        self.skipped += later.skipped


class Scan(Findings):
    def __init__(self, run: Run, skip_damaged: bool, progress: Progress | None) -> None:
        super().__init__(skip_damaged, progress)
        with storage_errors(run.root):
            files = run.survey(self)
        may_be_cut = files[len(files) - 1] if files and not self.ended_cleanly else None
        done = 0
        for piece in spread(partial(_Piece, run, skip_damaged, may_be_cut), pieces(files, len(files), _FRAMES_AT_ONCE)):
            self.absorb(piece)
            self.progress("Scanning frames", done := done + piece.count, len(files))


class _Piece(Findings):
    def __init__(self, run: Run, skip_damaged: bool, may_be_cut: FrameFile | None, files: list[FrameFile]) -> None:
        super().__init__(skip_damaged)
        self.count, self.ended_cleanly = len(files), may_be_cut is None
        self._listed_folder = ""
        self._listed_files: set[str] = set()
        for file, seen in zip(files, read_each(run.root, partial(_seen, run), files), strict=True):
            self.attempt(run.path_of(file), partial(self._add_frame, run, file, seen), is_last=file == may_be_cut)
        self._listed_files.clear()

    def _add_frame(self, run: Run, file: FrameFile, seen: _Seen | DamagedFileError) -> None:
        if isinstance(seen, DamagedFileError):
            self.folders.add(run.folder_of(file))
            raise seen
        frame, sightings, custom = seen
        for sighting in sightings:
            self._add_row(frame, sighting)
        self.frames.append(file)
        self.has_custom_files |= len(self._missing(frame, custom)) < len(custom)
        for key, number in (("sequence", file.sequence), ("step", file.step)):
            if (stated := frame.node.fields.get(key, number)) != number:
                shown = stated if type(stated) is int else "something else"
                trouble = f"the JSON disagrees with its path on the {key}, and the path wins"
                self.troubles.add(trouble, f"{file} says {shown}")

    def _add_row(self, frame: Frame, sighting: _Sighting) -> None:
        self.row_frames.append(len(self.frames))
        self.row_sensors.append(self.sensors.setdefault(sighting.sensor, len(self.sensors)))
        for key, labeler in sighting.labelers.items():
            self.labelers.setdefault(key, labeler).absorb(labeler)
        self.met.update(frozenset((a, b)) for a, b in combinations(sighting.labelers, 2) if a[0] == b[0])
        self.counted_labels.update(sighting.counted_labels)
        missing = self._missing(frame, sighting.side_files)
        if sighting.picture:
            name, size = sighting.picture
            self.picture_sizes.add(size)
            if size and name not in missing:
                self.sample_pictures.setdefault(sighting.sensor, [])[1:] = [(name, size)]
        for trouble in sighting.troubles:
            self.troubles.add(trouble, f"sequence {frame.file.sequence}, step {frame.file.step}")

    def _missing(self, frame: Frame, names: list[str]) -> list[str]:
        self.folders |= {name.rpartition("/")[0] for name in names} - {frame.folder}
        missing = [name for name in names if not self._exists(frame, name)]
        for name in missing:
            self.troubles.add(
                "files that the frames name are missing, so their cells are null",
                f"looked for {frame.root / name}",
            )
        return missing

    def _exists(self, frame: Frame, name: str) -> bool:
        # One listing a folder is far cheaper than a question for each file, above all over a network.
        if (folder := frame.folder) != self._listed_folder:
            self._listed_folder = folder
            self._listed_files = {f"{folder}/{found}" for found in names_in(frame.root / folder)}
        return name in self._listed_files or is_file(frame.root / name)


def _seen(run: Run, file: FrameFile) -> _Seen | DamagedFileError:
    """All that can fail, so that a skipped frame leaves no trace. It changes nothing, so many can be under way."""
    try:
        with reading(run.path_of(file)):
            frame = Frame(run, file)
            sightings = [_sight(frame, camera) for camera in frame.cameras.values()]
            custom = [name for owner in (None, *frame.cameras.values()) for name in frame.custom_files(owner).values()]
            return _Seen(frame, sightings, custom)
    except DamagedFileError as error:
        return error


def _sight(frame: Frame, camera: Camera) -> _Sighting:
    picture = frame.side_file(camera.node)
    images = [frame.side_file(record.node) for record in camera.labelers.values() if record.type.image]
    labelers = {key: _labeler(frame, camera, record) for key, record in camera.labelers.items()}
    troubles = []
    if any(map(_has_twin_colors, camera.of_type(record_types.INSTANCE_MASK))):
        troubles.append("objects share a mask colour, and the lowest id gets the pixels")
    if any(
        seen.sizes and frame.image_size(camera.labelers[key].node) not in seen.sizes for key, seen in labelers.items()
    ):
        troubles.append("masks have their camera's size and not the one stated for them, and the file wins")
    return _Sighting(
        sensor=camera.sensor,
        picture=(picture, frame.image_size(camera.node)) if picture else None,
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
    elif record.type is record_types.INSTANCE_MASK:
        ids, names = (
            record.objects.optional(each.key, kind) for each, kind in ((LABEL_ID, INTEGER), (LABEL_NAME, TEXT))
        )
        labeler.labels.update(label for label in set(zip(ids, names, strict=True)) if None not in label)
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
