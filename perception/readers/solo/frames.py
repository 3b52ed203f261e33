"""One frame file, taken apart into cameras and the records that belong to each."""

from collections.abc import Container
from functools import cached_property
from typing import Any

from gtpipe.perception.codecs.decoders import Size, checked_size, header_size, png_size
from gtpipe.perception.io.json_fields import NATURAL, TEXT, Node, Objects, vector
from gtpipe.perception.io.locations import is_file, lies_within
from gtpipe.perception.io.source_files import Damage, path_inside, reading
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.solo import record_types
from gtpipe.perception.readers.solo.hierarchy import Hierarchy
from gtpipe.perception.readers.solo.layout import FrameFile
from gtpipe.perception.readers.solo.record_types import Field, FieldValues, RecordType
from gtpipe.perception.readers.solo.runs import Run
from gtpipe.perception.views.side_files import member_name, naming_files

LabelerKey = tuple[str, str]
"""The name of the first kind that a record fills, and the record's id."""

_DIMENSION = vector(2, NATURAL)
_FILE_BITS = 62
_HIGHEST_ID = 2**31 - 1


class Record:
    """An annotation or a metric of a built-in type."""

    def __init__(self, node: Node, record_type: RecordType) -> None:
        self.node, self.type = node, record_type
        self.id: str = node.required("id", TEXT)
        self.objects = node.objects(record_type.list_key) if record_type.fields else Objects([], node.place)
        self.known_values: FieldValues | None = None
        self._checked: dict[Field, list[Any]] = {}

    @property
    def key(self) -> LabelerKey:
        """The labeler that wrote it."""
        return self.type.kinds[0].name, self.id

    def field(self, declared: Field) -> list[Any]:
        """Return one checked field of its objects."""
        if declared not in self._checked:
            self._checked[declared] = declared.values(self.objects)
        return self._checked[declared]

    def values(self) -> FieldValues:
        """Return all checked fields of its objects."""
        if self.known_values is None:
            self.known_values = record_types.named({each: self.field(each) for each in self.type.fields})
        return self.known_values


class CameraCapture:
    """One camera's capture, which is one row."""

    def __init__(self, node: Node, sensor: str, metrics: list[Node]) -> None:
        self.node, self.sensor = node, sensor
        self.annotations = node.objects("annotations").nodes()
        self.records = [
            Record(annotation, known)
            for annotation in self.annotations
            if (known := record_types.annotation_type(annotation))
        ]
        built_in = {record.node for record in self.records}
        self.custom_annotations = [each for each in self.annotations if each not in built_in]
        self.records += [
            Record(metric, known)
            for metric in metrics
            if metric.fields.get("sensorId") == sensor and (known := record_types.metric_type(metric))
        ]
        self.labelers = self._labelers()
        self.given_ids = self._give_ids()

    def of_type(self, record_type: RecordType) -> list[Record]:
        """Return the capture's records of one type."""
        return [record for record in self.records if record.type is record_type]

    @cached_property
    def hierarchy(self) -> Hierarchy:
        """Its objects' parents and children."""
        return Hierarchy([record.objects for record in self.of_type(record_types.OBJECT_INFO)])

    @cached_property
    def children(self) -> list[tuple[int, list[int]]] | None:
        """The value of its `hierarchy` column."""
        return list(self.hierarchy.children.items()) if self.hierarchy.is_known else None

    def _give_ids(self) -> int:
        """Give an id to each object that has none, and count them.

        The ids count down from the highest, far from Unity's, so that they match nothing in another list or a mask.
        """
        key = record_types.INSTANCE_ID.key
        lists = [each.objects.items for each in self.records if record_types.INSTANCE_ID in each.type.fields[:1]]
        lacking = [item for items in lists for item in items if item.get(key) is None]
        if lacking:
            taken = [item.get(key) for items in lists for item in items if item.get(key) is not None]
            free = (id_ for id_ in range(_HIGHEST_ID, 0, -1) if id_ not in taken)
            for item, id_ in zip(lacking, free, strict=False):
                item[key] = id_
        return len(lacking)

    def _labelers(self) -> dict[LabelerKey, Record]:
        """Return the records that have columns of their own."""
        labelers: dict[LabelerKey, Record] = {}
        has_mask = bool(self.of_type(record_types.INSTANCE_MASK))
        for record in self.records:
            if not record.type.kinds or (record.type is record_types.OBJECT_INFO and has_mask):
                continue
            first = labelers.setdefault(record.key, record)
            # A metric may be reported twice in a frame. The repeat then stays in `metrics`.
            if first is not record and record.node in self.annotations:
                raise Damage(f"{record.node.place} has the id '{record.id}' of {first.node.place}")
        return labelers


class Frame:
    """A frame's parsed JSON. Making one raises Damage, as does everything that takes values from it."""

    def __init__(self, run: Run, file: FrameFile, missing_files: int | None = None, parsed: Any = None) -> None:
        """`missing_files` is `bits_of` the files that the scan did not find, or None during the scan.

        `parsed` stands in for the file's JSON.
        """
        self._missing_files = missing_files
        self.root, self.file, self.folder = run.root, file, run.folder_of(file)
        self.locate = run.locate
        self.node, self._own_path = Node(parsed or run.read(file)), run.path_of(file)
        self._side_files: dict[Node, str | None] = {}
        self._sizes: dict[Node, Size | None] = {}
        if not self.node.fields.keys() & {"captures", "metrics", "step"}:
            raise Damage("it is not a SOLO frame: it has no step, captures or metrics")
        self.metrics = self.node.objects("metrics").nodes()
        self.captures = self.node.objects("captures").nodes()
        self.custom_sensors: list[Node] = []
        cameras: dict[str, CameraCapture] = {}
        for capture in self.captures:
            if not _is_camera(capture):
                self.custom_sensors.append(capture)
                continue
            sensor = capture.required("id", TEXT)
            if sensor in cameras:
                raise Damage(f"{capture.place} has the id '{sensor}' of {cameras[sensor].node.place}")
            cameras[sensor] = CameraCapture(capture, sensor, self.metrics)
        self.cameras = dict(sorted(cameras.items()))

    def side_file(self, node: Node) -> str | None:
        """Return the path from the run's folder of the file that a capture or an annotation names, if any."""
        if node not in self._side_files:
            filename = node.optional("filename", TEXT)
            self._side_files[node] = path_inside(self.folder, filename) if filename else None
        return self._side_files[node]

    @cached_property
    def named_files(self) -> list[str]:
        """The paths from the run's folder of all the files that columns are read from."""
        names: list[str | None] = []
        for camera in self.cameras.values():
            images = (record.node for record in camera.labelers.values() if record.type.image)
            names += map(self.side_file, (camera.node, *images))
        names += (path for owner in (None, *self.cameras.values()) for path in self._custom_paths(owner).values())
        return list(dict.fromkeys(filter(None, names)))

    def bits_of(self, names: Container[str]) -> int:
        """Return some of `named_files` as one number, which is all that is kept of a frame's missing files."""
        return sum({1 << place % _FILE_BITS for place, name in enumerate(self.named_files) if name in names})

    def has_file(self, name: str) -> bool:
        """Whether a file exists, or did during the scan: reading one that has gone must fail, not give a null."""
        missing = self._missing_files
        was_found = missing == 0 or (missing is not None and not missing & self.bits_of([name]))
        return was_found or is_file(self.locate(name))

    def custom_files(self, camera: CameraCapture | None) -> dict[str, str]:
        """Return the files that a camera's custom annotations name, or with None those of the frame's other records.

        The result has each one's path from the run's folder, by its name in the `files` column.
        """
        paths = self._custom_paths(camera)
        # Unlike an image, such a file is copied whatever it holds, so a link must not bring in one of the user's own.
        for path in paths.values():
            if not self._lies_inside(self.root / path) and self._lies_inside(self._own_path):
                raise Damage(f"the file {path!r} is a link that leads outside the dataset's folder")
        return paths

    def _custom_paths(self, camera: CameraCapture | None) -> dict[str, str]:
        if camera:
            records = [annotation.fields for annotation in camera.custom_annotations]
        else:
            records = [sensor.fields for sensor in self.custom_sensors]
            records += [{"filename": metric.fields.get("filename")} for metric in self.metrics]
        names = [each["filename"] for each in naming_files(records)]
        return {member_name(self.file.sequence, name): path_inside(self.folder, name) for name in names}

    def _lies_inside(self, path: Location) -> bool:
        """Whether a path is in the run once links are followed. Under data version control, no file is."""
        try:
            return lies_within(path, self.root)
        except ValueError:  # no file has such a name
            return True

    def image_size(self, node: Node) -> Size | None:
        """Return a record's stated image size; or else that in its image's header; or None if it has no image."""
        if node not in self._sizes:
            self._sizes[node] = stated_size(node) or self._header_size(node)
        return self._sizes[node]

    def annotation_size(self, camera: CameraCapture, annotation: Node) -> Size | None:
        """Return the size of an annotation's image, which is as stated but for one fault of SOLO 0.8.

        That build now and then states a wrong size for a mask that is as large as the camera's image.
        """
        size, frame_size = self.image_size(annotation), self.image_size(camera.node)
        if frame_size and size != frame_size and (name := self.side_file(annotation)):
            return frame_size if png_size(self.locate(name)) == frame_size else size
        return size

    def _header_size(self, node: Node) -> Size | None:
        name = self.side_file(node)
        if not (name and self.has_file(name)):
            return None
        with reading(path := self.locate(name)):
            return header_size(path)


def stated_size(node: Node) -> Size | None:
    """Return the height and width that a record states, if any."""
    dimension = node.optional("dimension", _DIMENSION)
    return dimension and checked_size((dimension[1], dimension[0]), node.place_of("dimension"))


def _is_camera(capture: Node) -> bool:
    has_the_fields = capture.fields.keys() >= {"dimension", "matrix"}
    return has_the_fields or capture.required("@type", TEXT) == record_types.CAMERA_TYPE
