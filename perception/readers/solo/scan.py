"""One pass over a run's JSON, to learn its rows, its labelers and its flaws."""

from functools import partial
from typing import NamedTuple

from gtpipe.perception.codecs.decoders import Size
from gtpipe.perception.io.locations import files_in, is_file, read_each
from gtpipe.perception.io.source_files import DamagedFileError, reading, storage_errors
from gtpipe.perception.model.distributed_map import chunks, distributed_map
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.packed_ints import PackedInts
from gtpipe.perception.readers.base import ReadOptions
from gtpipe.perception.readers.solo.custom_images import images_with_columns
from gtpipe.perception.readers.solo.frames import Frame
from gtpipe.perception.readers.solo.layout import FrameFile, FrameFiles
from gtpipe.perception.readers.solo.runs import Run, Survey
from gtpipe.perception.readers.solo.summaries import Summary, capture_warnings, summarise

_FRAMES_AT_ONCE = 256


class Scan(Survey):
    """What some consecutive frames of a run show. Each frame and row takes a few bytes."""

    def __init__(self, root: Location, options: ReadOptions) -> None:
        super().__init__(root, options)
        self.summary = Summary()
        self.frames = FrameFiles()
        """The frames that could be read."""
        self.counted, self.stated, self.missing_files = PackedInts(), PackedInts(), PackedInts()
        """For each frame, its `Iteration`, and the files that it lacks, as `Frame.bits_of` gives them."""
        self.row_frames, self.row_sensors = PackedInts(), PackedInts()
        """For each row, its index in `frames` and in `sensors`."""
        self.sensors: dict[str, int] = {}
        self.sample_images: dict[str, list[tuple[str, Size]]] = {}
        """Each camera's first and last image on disk."""
        self.folders: set[str] = set()
        """Those of skipped frames, and those besides their own that frames name a file in."""

    def absorb(self, later: "Scan") -> None:
        """Add the frames that follow these."""
        sensors = [self.sensors.setdefault(sensor, len(self.sensors)) for sensor in later.sensors]
        first_frame = len(self.frames)
        self.row_sensors.extend(sensors[sensor] for sensor in later.row_sensors)
        self.row_frames.extend(first_frame + frame for frame in later.row_frames)
        self.frames.extend(later.frames)
        self.counted.extend(later.counted)
        self.stated.extend(later.stated)
        self.missing_files.extend(later.missing_files)
        for sensor, images in later.sample_images.items():
            known = self.sample_images.get(sensor, []) + images
            self.sample_images[sensor] = known[:1] + known[1:][-1:]
        self.summary.absorb(later.summary)
        self.folders |= later.folders
        self.warnings.absorb(later.warnings)
        self.skipped += later.skipped


def scan_run(run: Run, options: ReadOptions) -> Scan:
    """Read every frame of a run once, on a cluster's workers if there are any."""
    scan = Scan(run.root, options)
    with storage_errors(run.root):
        files = run.survey(scan)
    may_be_cut = files[len(files) - 1] if files and not scan.ended_cleanly else None
    scan_chunk = partial(_ChunkScan, run, options._replace(progress=None), may_be_cut)
    done = 0
    for chunk in distributed_map(scan_chunk, chunks(files, len(files), _FRAMES_AT_ONCE)):
        scan.absorb(chunk)
        done += chunk.count
        options.report("Scanning frames", done, len(files))
    return scan


class _Parsed(NamedTuple):
    """A frame, with everything worked out that can fail, so that a skipped frame leaves no trace in the scan."""

    frame: Frame
    summaries: list[Summary]
    warnings: list[str]
    named_files: list[str]
    custom_files: list[str]
    """The named files that go into the column `files`."""


def _parse(run: Run, file: FrameFile) -> _Parsed | DamagedFileError:
    """It changes nothing, so many calls can be under way at once."""
    try:
        with reading(run.path_of(file)):
            frame = Frame(run, file)
            cameras = frame.cameras.values()
            custom = [name for owner in (None, *cameras) for name in frame.custom_files(owner).values()]
            summaries = [summarise(frame, camera) for camera in cameras]
            warnings = [each for camera in cameras for each in capture_warnings(frame, camera)]
            if custom:
                images = (each for camera in cameras for each in images_with_columns(frame, camera).values())
                in_columns = set(map(frame.side_file, images))
                custom = [name for name in custom if name not in in_columns]
            return _Parsed(frame, summaries, warnings, frame.named_files, custom)
    except DamagedFileError as error:
        return error


class _ChunkScan(Scan):
    """The scan of a list of frame files."""

    def __init__(self, run: Run, options: ReadOptions, may_be_cut: FrameFile | None, files: list[FrameFile]) -> None:
        super().__init__(run.root, options)
        self.count, self.ended_cleanly = len(files), may_be_cut is None
        self._listed_folder = ""
        self._listed_files: set[str] = set()
        for file, parsed in zip(files, read_each(run.root, partial(_parse, run), files), strict=True):
            with self.attempt(run.path_of(file), is_last=file == may_be_cut):
                if isinstance(parsed, DamagedFileError):
                    self.folders.add(run.folder_of(file))
                    raise parsed
                self._add(run, parsed)
        self._listed_files.clear()  # this object may be pickled

    def _add(self, run: Run, parsed: _Parsed) -> None:
        frame, file = parsed.frame, parsed.frame.file
        self.folders |= {name.rpartition("/")[0] for name in parsed.named_files} - {frame.folder}
        missing = [name for name in parsed.named_files if not self._exists(frame, name)]
        for name in missing:
            self.warnings.add("files that the frames name are missing, so their cells are null", f"looked for {name}")
        for warning in parsed.warnings:
            self.warnings.add(warning, f"sequence {file.sequence}, step {file.step}")
        for key, number in (("sequence", file.sequence), ("step", file.step)):
            if (stated := frame.node.fields.get(key, number)) != number:
                shown = stated if type(stated) is int else "something else"
                problem = f"the JSON disagrees with its path on the {key}, and the path wins"
                self.warnings.add(problem, f"{file} says {shown}")

        for camera, summary in zip(frame.cameras.values(), parsed.summaries, strict=True):
            self.summary.absorb(summary)
            self.row_frames.append(len(self.frames))
            self.row_sensors.append(self.sensors.setdefault(camera.sensor, len(self.sensors)))
            image = frame.side_file(camera.node)
            if image and image not in missing and (size := frame.image_size(camera.node)):
                self.sample_images.setdefault(camera.sensor, [])[1:] = [(image, size)]
        self.summary.has_custom_files |= any(name not in missing for name in parsed.custom_files)
        self.frames.append(file)
        iteration = run.iteration_of(file, frame.node.fields)
        self.counted.append(iteration.counted)
        self.stated.append(iteration.stated)
        self.missing_files.append(frame.bits_of(missing))

    def _exists(self, frame: Frame, name: str) -> bool:
        # One listing a folder is far cheaper than a question for each file, above all over a network.
        if (folder := frame.folder) != self._listed_folder:
            self._listed_folder = folder
            self._listed_files = {f"{folder}/{found}" for found in files_in(frame.root / folder)}
        return name in self._listed_files or is_file(frame.root / name)
