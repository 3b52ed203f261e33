"""One frame file, taken apart into cameras and the records that belong to each."""

from pathlib import Path

from gtpipe.perception.formats.decoders import Size, png_size
from gtpipe.perception.formats.fields import NATURAL, TEXT, Node, Objects, vector
from gtpipe.perception.formats.files import Damage, path_inside, read_json
from gtpipe.perception.formats.limits import MAX_PIXELS
from gtpipe.perception.formats.solo import record_types
from gtpipe.perception.formats.solo.layout import FrameFile
from gtpipe.perception.formats.solo.record_types import FieldValues, RecordType

LabelerKey = tuple[str, str]
"""The name of the first kind that a record fills, and the record's id."""

_CAMERA_TYPE = record_types.NAMESPACE + "RGBCamera"
_DIMENSION = vector(2, NATURAL)


class Record:
    """An annotation or a metric of a built-in type."""

    def __init__(self, node: Node, record_type: RecordType) -> None:
        self.node, self.type = node, record_type
        self.id: str = node.required("id", TEXT)
        self.objects = node.objects(record_type.list_key) if record_type.fields else Objects([], node.place)
        self._values: FieldValues | None = None

    @property
    def key(self) -> LabelerKey:
        return self.type.kinds[0].name, self.id

    def values(self) -> FieldValues:
        if self._values is None:
            self._values = record_types.read_fields(self.objects, self.type.fields)
        return self._values


class Camera:
    """One camera's capture, which is one row."""

    def __init__(self, node: Node, sensor: str, metrics: list[Node]) -> None:
        self.node, self.sensor = node, sensor
        self.annotations = node.objects("annotations").nodes()
        self.records = [
            Record(annotation, known)
            for annotation in self.annotations
            if (known := record_types.annotation_type(annotation))
        ]
        self.records += [
            Record(metric, known)
            for metric in metrics
            if metric.fields.get("sensorId") == sensor and (known := record_types.metric_type(metric))
        ]
        self.labelers = self._labelers()

    def of_type(self, record_type: RecordType) -> list[Record]:
        return [record for record in self.records if record.type is record_type]

    def _labelers(self) -> dict[LabelerKey, Record]:
        """The records that have columns of their own."""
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
    """Raises Damage, like everything that takes values from it."""

    def __init__(self, root: Path, file: FrameFile) -> None:
        self.root, self.file = root, file
        self.node = Node(read_json(root / str(file)))
        if not self.node.fields.keys() & {"captures", "metrics", "step"}:
            raise Damage("it is not a SOLO frame: it has no step, captures or metrics")
        self.metrics = self.node.objects("metrics").nodes()
        self.captures = self.node.objects("captures").nodes()
        self.custom_sensors: list[Node] = []
        cameras: dict[str, Camera] = {}
        for capture in self.captures:
            if not _is_camera(capture):
                self.custom_sensors.append(capture)
                continue
            sensor = capture.required("id", TEXT)
            if sensor in cameras:
                raise Damage(f"{capture.place} has the id '{sensor}' of {cameras[sensor].node.place}")
            cameras[sensor] = Camera(capture, sensor, self.metrics)
        self.cameras = dict(sorted(cameras.items()))

    def side_file(self, node: Node) -> str | None:
        """The path from the run's folder of the file that a capture or an annotation names, if any."""
        filename = node.optional("filename", TEXT)
        return path_inside(self.file.folder, filename) if filename else None

    def annotation_size(self, camera: Camera, annotation: Node) -> Size:
        """The size of an annotation's image, which is as stated but for one fault of SOLO 0.8.

        That build now and then states a wrong size for a mask that is as large as the camera's picture.
        """
        stated = image_size(annotation)
        if annotation.fields["dimension"] != camera.node.fields.get("dimension"):
            name, cameras = self.side_file(annotation), image_size(camera.node)
            if name and png_size(self.root / name) == cameras:
                return cameras
        return stated


def image_size(node: Node) -> Size:
    width, height = node.required("dimension", _DIMENSION)
    if not 0 < width * height <= MAX_PIXELS:
        raise Damage(f"{node.place_of('dimension')} is {width}x{height}, but an image has 1 to {MAX_PIXELS:,} pixels")
    return height, width


def _is_camera(capture: Node) -> bool:
    return capture.fields.keys() >= {"dimension", "matrix"} or capture.required("@type", TEXT) == _CAMERA_TYPE
