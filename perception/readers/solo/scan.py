"""One pass over a run's JSON, to learn its rows, its labelers and its troubles."""

from functools import partial
from typing import NamedTuple

from gtpipe.perception.codecs.decoders import Size
from gtpipe.perception.io.locations import Location, is_file, read_each
from gtpipe.perception.io.source_files import DamagedFileError, reading, storage_errors
from gtpipe.perception.model.captures import Progress
from gtpipe.perception.model.distributed_map import chunks, distributed_map
from gtpipe.perception.model.packed_ints import PackedInts
from gtpipe.perception.readers.solo.frames import Frame, LabelerKey
from gtpipe.perception.readers.solo.iterations import Iterations
from gtpipe.perception.readers.solo.layout import FrameFile, FrameFiles, files_in
from gtpipe.perception.readers.solo.runs import ORIGIN, Run, Survey
from gtpipe.perception.readers.solo.sightings import Labeler, Sighting, sight

_FRAMES_AT_ONCE = 256


class _Seen(NamedTuple):
    frame: Frame
    sightings: list[Sighting]
    custom_files: list[str]
    all_files: list[str]


class Findings(Survey):
    """What some consecutive frames show."""

    def __init__(self, root: Location, skip_damaged: bool, progress: Progress | None = None) -> None:
        super().__init__(root, skip_damaged, progress)
        self.frames = FrameFiles()
        """The frames that could be read."""
        self.iterations, self.missing_files = Iterations(), PackedInts()
        """For each of them, its scenario iteration, and which files it lacks, as `Frame` takes that."""
        self.row_frames, self.row_sensors = PackedInts(), PackedInts()
        self.sensors: dict[str, int] = {}
        self.labelers: dict[LabelerKey, Labeler] = {}
        self.together: set[frozenset[LabelerKey]] = set()
        """Each set of labelers that some capture has."""
        self.counted_labels: dict[str, set[tuple[int, str]]] = {}
        """By the id of the object count."""
        self.image_sizes: set[Size | None] = set()
        self.sample_images: dict[str, list[tuple[str, Size]]] = {}
        """Each camera's first and last picture on disk."""
        self.folders: set[str] = set()
        """Those of skipped frames, and those besides their own that frames name a file in."""
        self.has_custom_files = self.has_children = False
        self.images_in_files: set[str] = set()
        """The ids of custom records whose images of the frame cannot be columns."""
        self.given_ids = 0
        self.is_renumbered = False
        """Whether gtpipe wrote the frames, and numbered their sequences in a row."""

    def have_met(self, a: LabelerKey, b: LabelerKey) -> bool:
        """Whether some capture has both labelers."""
        return any(a in labelers and b in labelers for labelers in self.together)

    def absorb(self, later: "Findings") -> None:
        sensors = [self.sensors.setdefault(sensor, len(self.sensors)) for sensor in later.sensors]
        self.row_sensors.extend(map(sensors.__getitem__, later.row_sensors))
        self.row_frames.extend(map(len(self.frames).__add__, later.row_frames))
        self.frames.extend(later.frames)
        self.iterations.extend(later.iterations)
        self.missing_files.extend(later.missing_files)
        for key, labeler in later.labelers.items():
            self.labelers.setdefault(key, Labeler(labeler.kinds)).absorb(labeler)
        for sensor, pictures in later.sample_images.items():
            known = self.sample_images.get(sensor, []) + pictures
            self.sample_images[sensor] = known[:1] + known[1:][-1:]
        for record_id, labels in later.counted_labels.items():
            self.counted_labels.setdefault(record_id, set()).update(labels)
        self.together |= later.together
        self.has_children |= later.has_children
        self.images_in_files |= later.images_in_files
        self.is_renumbered |= later.is_renumbered
        self.given_ids += later.given_ids
        self.image_sizes |= later.image_sizes
        self.folders |= later.folders
        self.has_custom_files |= later.has_custom_files
        self.troubles.absorb(later.troubles)
        self.skipped += later.skipped


class Scan(Findings):
    def __init__(self, run: Run, skip_damaged: bool, progress: Progress | None) -> None:
        super().__init__(run.root, skip_damaged, progress)
        with storage_errors(run.root):
            files = run.survey(self)
        may_be_cut = files[len(files) - 1] if files and not self.ended_cleanly else None
        done = 0
        for piece in distributed_map(partial(_Piece, run, skip_damaged, may_be_cut), chunks(files, len(files), _FRAMES_AT_ONCE)):
            self.absorb(piece)
            self.progress("Scanning frames", done := done + piece.count, len(files))


class _Piece(Findings):
    def __init__(self, run: Run, skip_damaged: bool, may_be_cut: FrameFile | None, files: list[FrameFile]) -> None:
        super().__init__(run.root, skip_damaged)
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
        frame, sightings, custom, names = seen
        missing = self._missing(frame, names)
        for sighting in sightings:
            self._add_row(frame, sighting, missing)
        self.frames.append(file)
        self.is_renumbered |= ORIGIN in frame.node.fields
        self.iterations.append(run.iteration_of(file, frame.node.fields))
        self.missing_files.append(frame.bits_of(missing))
        self.has_custom_files |= any(name not in missing for name in custom)
        for key, number in (("sequence", file.sequence), ("step", file.step)):
            if (stated := frame.node.fields.get(key, number)) != number:
                shown = stated if type(stated) is int else "something else"
                trouble = f"the JSON disagrees with its path on the {key}, and the path wins"
                self.troubles.add(trouble, f"{file} says {shown}")

    def _add_row(self, frame: Frame, sighting: Sighting, missing: list[str]) -> None:
        self.row_frames.append(len(self.frames))
        self.row_sensors.append(self.sensors.setdefault(sighting.sensor, len(self.sensors)))
        for key, labeler in sighting.labelers.items():
            self.labelers.setdefault(key, Labeler(labeler.kinds)).absorb(labeler)
        for record_id, labels in sighting.counted_labels.items():
            self.counted_labels.setdefault(record_id, set()).update(labels)
        self.together.add(frozenset(sighting.labelers))
        self.has_children |= sighting.has_children
        self.images_in_files |= sighting.images_in_files
        self.given_ids += sighting.given_ids
        if sighting.picture:
            name, size = sighting.picture
            self.image_sizes.add(size)
            if size and name not in missing:
                self.sample_images.setdefault(sighting.sensor, [])[1:] = [(name, size)]
        for trouble in sighting.troubles:
            self.troubles.add(trouble, f"sequence {frame.file.sequence}, step {frame.file.step}")

    def _missing(self, frame: Frame, names: list[str]) -> list[str]:
        self.folders |= {name.rpartition("/")[0] for name in names} - {frame.folder}
        missing = [name for name in names if not self._exists(frame, name)]
        for name in missing:
            self.troubles.add("files that the frames name are missing, so their cells are null", f"looked for {name}")
        return missing

    def _exists(self, frame: Frame, name: str) -> bool:
        # One listing a folder is far cheaper than a question for each file, above all over a network.
        if (folder := frame.folder) != self._listed_folder:
            self._listed_folder = folder
            self._listed_files = {f"{folder}/{found}" for found in files_in(frame.root / folder)}
        return name in self._listed_files or is_file(frame.root / name)


def _seen(run: Run, file: FrameFile) -> _Seen | DamagedFileError:
    """All that can fail, so that a skipped frame leaves no trace. It changes nothing, so many can be under way."""
    try:
        with reading(run.path_of(file)):
            frame = Frame(run, file)
            custom = [name for owner in (None, *frame.cameras.values()) for name in frame.custom_files(owner).values()]
            sightings = [sight(frame, camera) for camera in frame.cameras.values()]
            in_columns = {name for each in sightings for name in each.custom_images}
            return _Seen(frame, sightings, [name for name in custom if name not in in_columns], frame.named_files)
    except DamagedFileError as error:
        return error
