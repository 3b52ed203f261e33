"""One pass over a run's JSON, to learn its rows, its flaws, and enough of its labelers to settle the columns."""

from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import lru_cache, partial
from typing import Any

from gtpipe.errors import ArgumentError
from gtpipe.perception.codecs.decoders import Size
from gtpipe.perception.io.locations import files_in, is_file, read_each
from gtpipe.perception.io.source_files import DamagedFileError, reading, storage_errors
from gtpipe.perception.model.distributed_map import chunks, distributed_map
from gtpipe.perception.model.kinds import MAP, Kind
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.packed_ints import PackedInts
from gtpipe.perception.readers.base import ReadOptions
from gtpipe.perception.readers.solo import record_types
from gtpipe.perception.readers.solo.custom_images import images_left_in_files, images_with_columns
from gtpipe.perception.readers.solo.frames import CameraCapture, Frame, LabelerKey, Record
from gtpipe.perception.readers.solo.hierarchy import Tightness
from gtpipe.perception.readers.solo.label_cache import LabelCache, entry_of, has_room
from gtpipe.perception.readers.solo.layout import FrameFile, FrameFiles
from gtpipe.perception.readers.solo.record_types import (
    CLASS_COLOR,
    INSTANCE_ID,
    LABEL_ID,
    LABEL_NAME,
    NAME_OR_NULL,
    UNMATCHED,
)
from gtpipe.perception.readers.solo.runs import ORIGIN, Run, Survey

_FRAMES_AT_ONCE = 256
Color = tuple[int, ...]


@dataclass
class Labeler:
    """All that the frames show of one annotation or metric id."""

    kinds: tuple[Kind, ...]
    sizes: set[Size | None] = field(default_factory=set)
    labels: set[tuple[int, str]] = field(default_factory=set)
    unnamed_ids: set[int] = field(default_factory=set)
    classes: set[tuple[str, Color]] = field(default_factory=set)
    unmatched: int = 0
    """How many of its objects have no label."""
    tightness: Tightness = Tightness.OBJECT_INFO

    def absorb(self, other: "Labeler") -> None:
        """Add what other frames show of the same id, or of an id that shares its column."""
        self.kinds = max(self.kinds, other.kinds, key=len)
        self.sizes |= other.sizes
        self.labels |= other.labels
        self.unnamed_ids |= other.unnamed_ids
        self.classes |= other.classes
        self.unmatched += other.unmatched
        self.tightness = min(self.tightness, other.tightness)


@dataclass
class Summary:
    """What some captures show. Its size does not grow with their number."""

    labelers: dict[LabelerKey, Labeler] = field(default_factory=dict)
    labeler_sets: set[frozenset[LabelerKey]] = field(default_factory=set)
    """Each set of labelers that some capture has."""
    counted_labels: dict[str, set[tuple[int, str]]] = field(default_factory=dict)
    """The labels that each object count lists, by its id."""
    image_sizes: set[Size | None] = field(default_factory=set)
    images_in_files: set[str] = field(default_factory=set)
    """The ids of custom records whose images of the frame cannot be columns."""
    given_ids: int = 0
    """How many objects had no instance id."""
    has_children: bool = False
    has_custom_files: bool = False
    is_renumbered: bool = False
    """Whether gtpipe wrote the frames, and numbered their sequences in a row."""

    def absorb(self, other: "Summary") -> None:
        """Add what other captures show."""
        for key, labeler in other.labelers.items():
            if key not in self.labelers:
                self.labelers[key] = Labeler(labeler.kinds)
            self.labelers[key].absorb(labeler)
        for record_id, labels in other.counted_labels.items():
            self.counted_labels.setdefault(record_id, set()).update(labels)
        self.labeler_sets |= other.labeler_sets
        self.image_sizes |= other.image_sizes
        self.images_in_files |= other.images_in_files
        self.given_ids += other.given_ids
        self.has_children |= other.has_children
        self.has_custom_files |= other.has_custom_files
        self.is_renumbered |= other.is_renumbered

    def occur_together(self, a: LabelerKey, b: LabelerKey) -> bool:
        """Whether some capture has both labelers."""
        return any(a in labelers and b in labelers for labelers in self.labeler_sets)


def _summarise(frame: Frame, camera: CameraCapture) -> Summary:
    """Return what one capture shows. Raises Damage."""
    has_image, hierarchy = frame.side_file(camera.node), camera.hierarchy
    is_renumbered, counts = ORIGIN in frame.node.fields, camera.of_type(record_types.OBJECT_COUNT)
    labelers = {key: _labeler(frame, camera, record) for key, record in camera.labelers.items()}
    for boxes in camera.of_type(record_types.BOXES2D):
        masks = (mask.field(INSTANCE_ID) for mask in camera.of_type(record_types.INSTANCE_MASK))
        tightness = hierarchy.tightness(boxes.field(INSTANCE_ID), masks)
        # A merged export states only the version of its first run.
        labelers[boxes.key].tightness = Tightness.NOTHING if is_renumbered else tightness
    images = images_with_columns(frame, camera)
    labelers |= {(MAP.name, id_): Labeler((MAP,), {frame.image_size(camera.node)}) for id_ in images}
    return Summary(
        labelers=labelers,
        labeler_sets={frozenset(labelers)},
        counted_labels={count.id: {label for label in _labels(count) if None not in label} for count in counts},
        image_sizes={frame.image_size(camera.node)} if has_image else set(),
        images_in_files=images_left_in_files(frame, camera, images),
        given_ids=camera.given_ids,
        has_children=bool(hierarchy.children),
        is_renumbered=is_renumbered,
    )


def _labeler(frame: Frame, camera: CameraCapture, record: Record) -> Labeler:
    labeler = Labeler(record.type.kinds)
    if record.type.image and record.node.fields.get("filename"):
        labeler.sizes.add(frame.annotation_size(camera, record.node))
    labels = set()
    if record.type is record_types.SEMANTIC_MASK:
        labeler.classes.update(zip(record.field(LABEL_NAME), map(tuple, record.field(CLASS_COLOR)), strict=True))
    elif record.type is record_types.INSTANCE_MASK:
        labels = set(zip(record.field(record_types.OPTIONAL_ID), record.field(record_types.OPTIONAL_NAME), strict=True))
    elif NAME_OR_NULL in record.type.fields:
        listed = _labels(record)
        labeler.unmatched, labels = listed.count(UNMATCHED), set(listed) - {UNMATCHED}
    elif LABEL_ID in record.type.fields:
        labeler.unnamed_ids.update(record.field(LABEL_ID))
    labeler.labels.update(label for label in labels if None not in label)
    labeler.unnamed_ids.update(id_ for id_, name in labels if name is None and id_ is not None)
    return labeler


def _labels(record: Record) -> list[tuple[Any, Any]]:
    """Return each object's label id and name. The name may be None."""
    return list(zip(record.field(LABEL_ID), record.field(NAME_OR_NULL), strict=True))


def _capture_warnings(frame: Frame, camera: CameraCapture) -> Iterator[str]:
    """Yield what reading the capture has to work around. Raises Damage."""
    colors = (mask.field(record_types.INSTANCE_COLOR) for mask in camera.of_type(record_types.INSTANCE_MASK))
    if any(len(set(map(tuple, listed))) < len(listed) for listed in colors):
        yield "objects share a mask colour, and the lowest id gets the pixels"
    images = (each.node for each in camera.labelers.values() if each.type.image and each.node.fields.get("filename"))
    if any(frame.annotation_size(camera, node) != frame.image_size(node) for node in images):
        yield "masks have their camera's size and not the one stated for them, and the file wins"


class Scan(Survey):
    """What some consecutive frames of a run show. Each frame and row takes a few bytes."""

    def __init__(self, root: Location, options: ReadOptions) -> None:
        super().__init__(root, options)
        self.summary = Summary()
        self.frames = FrameFiles()
        """The frames that could be read."""
        self.cache = LabelCache()
        self.counted, self.stated, self.missing_files = PackedInts(), PackedInts(), PackedInts()
        """For each frame, its `Iteration`, and the files that it lacks, as `Frame.bits_of` gives them."""
        self.row_frames, self.row_sensors = PackedInts(), PackedInts()
        """For each row, its index in `frames` and in `sensors`."""
        self.sensors: dict[str, int] = {}
        self.sample_images: dict[str, list[tuple[str, Size]]] = {}
        """Each camera's first and last image on disk."""
        self.folders: set[str] = set()
        """Those of skipped frames, and those besides their own that frames name a file in."""
        self.unfoldered: dict[str, str] = {}
        """The paths of the files that were found in the folder of moved images by their names alone, by name."""

    def claim(self, path: str) -> None:
        """Note such a file. Raises if it could as well be another frame's."""
        name = path.rpartition("/")[2]
        if (other := self.unfoldered.setdefault(name, path)) != path:
            raise ArgumentError(
                f"{name} in {self.options.images} could be {other} or {path}, and gtpipe does not guess. "
                "Put each image in a folder with the name of the one that it came from."
            )

    def absorb(self, later: "Scan") -> None:
        """Add the frames that follow these."""
        sensors = [self.sensors.setdefault(sensor, len(self.sensors)) for sensor in later.sensors]
        first_frame = len(self.frames)
        self.row_sensors.extend(sensors[sensor] for sensor in later.row_sensors)
        self.row_frames.extend(first_frame + frame for frame in later.row_frames)
        self.frames.extend(later.frames)
        self.cache.absorb(later.cache)
        self.counted.extend(later.counted)
        self.stated.extend(later.stated)
        self.missing_files.extend(later.missing_files)
        for sensor, images in later.sample_images.items():
            known = self.sample_images.get(sensor, []) + images
            self.sample_images[sensor] = known[:1] + known[1:][-1:]
        self.summary.absorb(later.summary)
        self.folders |= later.folders
        for path in later.unfoldered.values():
            self.claim(path)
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


class _Parsed:
    """A frame, with everything worked out that can fail, so that a skipped frame leaves no trace in the scan."""

    def __init__(self, frame: Frame) -> None:
        cameras = frame.cameras.values()
        self.custom_files = {name for owner in (None, *cameras) for name in frame.custom_files(owner).values()}
        """The named files that go into the column `files`."""
        self.summaries = [_summarise(frame, camera) for camera in cameras]
        self.warnings = [each for camera in cameras for each in _capture_warnings(frame, camera)]
        for camera in cameras if self.custom_files else ():
            self.custom_files -= set(map(frame.side_file, images_with_columns(frame, camera).values()))
        self.frame, self.named_files = frame, frame.named_files


def _parse(run: Run, file: FrameFile) -> _Parsed | DamagedFileError:
    """Read a frame. This changes nothing, so many calls can be under way at once."""
    try:
        with reading(run.path_of(file)):
            return _Parsed(Frame(run, file))
    except DamagedFileError as error:
        return error


class _ChunkScan(Scan):
    """The scan of a list of frame files."""

    def __init__(self, run: Run, options: ReadOptions, may_be_cut: FrameFile | None, files: list[FrameFile]) -> None:
        super().__init__(run.root, options)
        self.count, self.ended_cleanly = len(files), may_be_cut is None
        # One listing a folder is far cheaper than a question for each file, above all over a network.
        listing = lru_cache(1)(lambda folder: {f"{folder}/{name}" for name in files_in(run.root / folder)})
        entries, caches = [], options.cache_folder and has_room(options.cache_folder)
        for file, parsed in zip(files, read_each(run.root, partial(_parse, run), files), strict=True):
            with self.attempt(run.path_of(file), is_last=file == may_be_cut):
                if isinstance(parsed, DamagedFileError):
                    self.folders.add(run.folder_of(file))
                    raise parsed
                unlisted = (name for name in parsed.named_files if name not in listing(parsed.frame.folder))
                places = {name: run.locate(name) for name in unlisted}
                for name in (name for name, place in places.items() if run.images and place.parent == run.images):
                    self.claim(name)
                self._add(run, parsed, [name for name, place in places.items() if not is_file(place)])
                entries.append(entry_of(parsed.frame) if caches else b"")
        self.cache = LabelCache(options.cache_folder, entries)

    def _add(self, run: Run, parsed: _Parsed, missing: list[str]) -> None:
        frame, file = parsed.frame, parsed.frame.file
        self.folders |= {name.rpartition("/")[0] for name in parsed.named_files} - {frame.folder}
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
        self.summary.has_custom_files |= not parsed.custom_files.issubset(missing)
        self.frames.append(file)
        iteration = run.iteration_of(file, frame.node.fields)
        self.counted.append(iteration.counted)
        self.stated.append(iteration.stated)
        self.missing_files.append(frame.bits_of(missing))
