"""Kubric: a folder of images for each sequence, with a `metadata.json` that its script has put together."""

import re
from collections.abc import Iterable, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtpipe.perception.codecs.decoders import Size, checked_size
from gtpipe.perception.codecs.samples import image_size
from gtpipe.perception.io import json_fields as fields
from gtpipe.perception.io.json_fields import Node, ValueType, list_of, vector
from gtpipe.perception.io.locations import is_file
from gtpipe.perception.io.source_files import Damage, DamagedFileError, check_depth, reading
from gtpipe.perception.labels.axes import OPENGL
from gtpipe.perception.labels.camera import Intrinsics
from gtpipe.perception.labels.geometry import CORNER_SIGNS, rotation_matrix
from gtpipe.perception.labels.poses import Extrinsics
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.tensor_column import LazyTensor
from gtpipe.perception.readers.base import Reader, ReadOptions
from gtpipe.perception.readers.common.class_names import class_name
from gtpipe.perception.readers.renderers import values
from gtpipe.perception.readers.renderers.run import (
    SENSOR,
    Capture,
    Frame,
    Run,
    Scan,
    has_name,
    inside,
    listing,
    sequence_folders,
)
from gtpipe.perception.readers.renderers.source import RenderedSource
from gtpipe.perception.readers.renderers.values import MOST_16_BITS, Record

_METADATA, _RANGES = "metadata.json", "data_ranges.json"
_COLUMNS = {
    "rgba.png": ("rgb", "alpha"),
    "depth.tiff": ("range",),
    "segmentation.png": ("instance",),
    "normal.png": ("normal",),
    "forward_flow.png": ("flow",),
    "backward_flow.png": ("backward_flow",),
}
"""For each layer with its suffix, the columns that it fills."""
_IMAGE = re.compile(r"([a-z_]+)_([0-9]{5})(\.png|\.tiff)")
_TELLTALE = re.compile(r"(rgba|forward_flow)_[0-9]{5}\.png|depth_[0-9]{5}\.tiff", re.IGNORECASE)
_LABEL_FIELDS = "category", "shape", "asset_id"
_IN_COLUMNS = "bboxes", "bbox_frames", "bboxes_3d", "visibility"
_PER_FRAME = "positions", "quaternions", "velocities", "angular_velocities", "image_positions"
_MOST_IDS = 255


class KubricReader(Reader):
    """A sequence's folder, or a folder of numbered ones."""

    looks_for = "a Kubric sequence (metadata.json beside rgba_00000.png)"

    def find(self, path: Location) -> list[Location]:
        return [path] if sequence_folders(path, _is_sequence) else []

    def open(self, path: Location, options: ReadOptions) -> Source:
        return RenderedSource(_KubricRun(path), options)


def _is_sequence(folder: Location) -> bool:
    return is_file(folder / _METADATA) and has_name(folder, _TELLTALE)


class _Metadata:
    """A sequence's metadata. Each part is None if the script did not save it for every object."""

    def __init__(self, content: Any) -> None:
        top = Node(content)
        camera, about = (Node(top.fields.get(key, {}), key) for key in ("camera", "metadata"))
        resolution = about.optional("resolution", vector(2, fields.NATURAL))
        self.size = checked_size((resolution[1], resolution[0]), "metadata.resolution") if resolution else None
        self.matrix = camera.optional("K", vector(3, vector(3, values.FINITE)))
        self.quaternions = camera.optional("quaternions", list_of(fields.QUATERNION))
        self.positions = camera.optional("positions", vector(len(self.quaternions or ()), fields.VECTOR3))
        self.has_poses = bool(self.quaternions and self.positions)
        instances = top.objects("instances")
        check_depth(instances.items)
        self.instances = instances.items if "instances" in top.fields else None

        def of_all(key: str, value_type: ValueType) -> Any:
            found = instances.optional(key, value_type)
            return None if self.instances is None or None in found else found

        self.names = list(map(_class_name, instances.nodes()))
        self.custom_ids = of_all("segmentation_id", fields.NATURAL)
        self.visibility = of_all("visibility", list_of(fields.NATURAL))
        self.corners = of_all("bboxes_3d", list_of(vector(8, fields.VECTOR3)))
        frames, boxes = of_all("bbox_frames", list_of(fields.NATURAL)), of_all("bboxes", list_of(fields.QUATERNION))
        self.boxes = None
        if frames is not None and boxes is not None:
            if list(map(len, frames)) != list(map(len, boxes)):
                raise Damage("an instance's bboxes and bbox_frames differ in length")
            self.boxes = [dict(zip(*pair, strict=True)) for pair in zip(frames, boxes, strict=True)]
        per_frame = [self.quaternions or None, *(self.visibility or ()), *(self.corners or ())]
        self.frame_count = min((len(each) for each in per_frame if each is not None), default=None)

    def columns(self) -> set[str]:
        has_camera = bool(self.matrix or self.has_poses)
        present = {
            "camera": has_camera,
            "boxes2d": self.boxes is not None,
            "boxes3d": self.corners is not None and self.has_poses,
            "instances": self.instances is not None,
            "metrics": self.instances is not None,
        }
        return {name for name, is_present in present.items() if is_present}

    def misfit(self, mask: Array, ids: Sequence[int], step: int) -> str | None:
        """Say why the instances do not have these ids in a frame's mask, if they do not."""
        if self.instances is None:
            return None
        if max(ids, default=0) > _MOST_IDS or len(set(ids) - {0}) < len(ids):
            return f"its objects need an id each from 1 to {_MOST_IDS}"
        counts = np.bincount(mask.ravel(), minlength=_MOST_IDS + 1)
        for id_, stated in zip(ids, self.visibility or (), strict=False):
            if counts[id_] != stated[step]:
                return f"id {id_} has {counts[id_]:,} pixels, but its instance's visibility is {stated[step]:,}"
        unlisted = set(np.flatnonzero(counts).tolist()) - {0, *ids}
        return f"no instance has the id {min(unlisted)}" if unlisted else None


def _class_name(instance: Node) -> str | None:
    key = next((key for key in _LABEL_FIELDS if instance.fields.get(key) is not None), None)
    if key and type(instance.fields[key]) is int:
        return f"class_{instance.fields[key]}"
    return key and class_name(instance.required(key, fields.TEXT))


class _Place(NamedTuple):
    """What the frames of a sequence share."""

    folder: str
    ids: Sequence[int]
    """Each instance's."""
    spellings: dict[str, str]
    """The names that are not in lower case."""


class _KubricRun(Run):
    format, numbers_classes = "kubric", False

    def parts(self, scan: Scan) -> Sequence[tuple[int, str]]:
        return list(sequence_folders(self.root, _is_sequence).items())

    def scan(self, part: tuple[int, str], scan: Scan) -> None:
        sequence, name = part
        folder = inside(self.root, name)
        if _METADATA not in (names := listing(folder)):
            return scan.warnings.add(f"folders without {_METADATA} are left out", name)
        metadata, files = self.parsed(folder / names[_METADATA], _Metadata), dict[int, dict[str, str]]()
        for match in filter(None, map(_IMAGE.fullmatch, names)):
            if match[1] + match[3] in _COLUMNS:
                files.setdefault(int(match[2]), {})[match[1] + match[3]] = names[match[0]]
            else:
                scan.notes.add(f"the layer {match[1]} is left out, since no column holds it.")
        if metadata.frame_count is not None and max(files, default=-1) >= metadata.frame_count:
            cause = f"it describes {metadata.frame_count:,} frames, but there are images of frame {max(files)}"
            raise DamagedFileError(folder / names[_METADATA], cause)
        size = metadata.size or next((image_size(folder / min(own.values())) for own in files.values()), None)
        left_out = set()
        if _RANGES not in names:
            left_out |= _leave_out(scan, names, "flow", f"{_RANGES} is missing", name, {"flow", "backward_flow"})
        if not metadata.has_poses:
            left_out |= _leave_out(scan, names, "normal", "the camera has no poses", name, {"normal"})
        ids, misfit = self._ids(folder, metadata, size, files)
        if misfit:
            scan.warnings.add("masks are left out, since their ids are not the instances'", misfit)
            left_out.add("instance")
        place = _Place(name, ids, {lower: own for lower, own in names.items() if lower != own})
        stated = metadata.columns() if size else set()
        for step in range(metadata.frame_count or 0) if metadata.frame_count else files:
            columns = {column for layer in files.get(step, ()) for column in _COLUMNS[layer]} - left_out
            scan.frames.append(
                Frame(sequence, step, SENSOR, size, frozenset(columns | stated), place, frozenset(left_out))
            )
        scan.classes.update(filter(None, metadata.names))

    def _ids(
        self, folder: Location, metadata: _Metadata, size: Size | None, files: dict[int, dict[str, str]]
    ) -> tuple[Sequence[int], str | None]:
        """Return the instances' ids, which the first mask confirms; or else why it does not."""
        in_order = range(1, len(metadata.names) + 1)
        step = min((step for step, own in files.items() if "segmentation.png" in own), default=None)
        if step is None:
            return in_order, None
        path = folder / files[step]["segmentation.png"]
        try:
            mask = _mask(path, size)
        except DamagedFileError:  # it is reported when its row is read
            return in_order, None
        if metadata.custom_ids and not metadata.misfit(mask, metadata.custom_ids, step):
            return metadata.custom_ids, None
        misfit = metadata.misfit(mask, in_order, step)
        return in_order, misfit and f"in {folder.name}/{path.name}, {misfit}"

    def capture(self, frame: Frame) -> Capture:
        return _KubricCapture(self, frame)

    def files(self, frames: Sequence[Frame]) -> Iterable[Location]:
        return (inside(self.root, folder) for folder in dict.fromkeys(frame.place.folder for frame in frames))


def _leave_out(scan: Scan, names: Iterable[str], layer: str, why: str, folder: str, columns: set[str]) -> set[str]:
    if any(f"{layer}_" in name for name in names):
        scan.warnings.add(f"the {layer} images are left out, since {why}", folder or "in its folder")
    return columns


def _mask(path: Location, size: Size | None) -> Array:
    return values.samples(path, size, ["uint8"], [1])[..., 0]


class _KubricCapture(Capture):
    def __init__(self, run: _KubricRun, frame: Frame) -> None:
        self._run, self._place, self._step, self._size = run, frame.place, frame.step, frame.size

    def image_file(self) -> Location:
        return self._image("rgba")

    def range(self) -> LazyTensor:
        def load() -> Array:
            stored = values.samples(self._image("depth", ".tiff"), self._size, ["float32"], [1])
            return values.distances(stored[..., 0], values.NO_SURFACE_IN_BLENDER)

        return values.tensor(kinds.RANGE, self._size, load)

    def instance(self) -> LazyTensor:
        def load() -> Array:
            mask = _mask(path := self._image("segmentation"), self._size)
            if misfit := self._metadata().misfit(mask, self._place.ids, self._step):
                raise DamagedFileError(path, f"the mask does not fit {_METADATA}: {misfit}")
            return mask

        return values.tensor(kinds.INSTANCE, self._size, load)

    def normal(self) -> LazyTensor:
        def load() -> Array:
            return values.normals(self._shares("normal"), self._extrinsics().rotation)

        return values.tensor(kinds.NORMAL, self._size, load)

    def flow(self) -> LazyTensor:
        return values.tensor(kinds.FLOW, self._size, lambda: self._motion("forward_flow"))

    def backward_flow(self) -> LazyTensor:
        # Kubric gives the motion from the previous frame, not the way back to it.
        return values.tensor(kinds.FLOW, self._size, lambda: 0 - self._motion("backward_flow"))

    def camera(self) -> Record:
        assert self._size
        (height, width), metadata, lens = self._size, self._metadata(), Intrinsics()
        if matrix := metadata.matrix:  # it is in shares of the image, and signed for OpenGL
            lens = Intrinsics(matrix[0][0] * width, -matrix[1][1] * height, width / 2, height / 2)
        return values.camera(self._size, lens, self._extrinsics() if metadata.has_poses else None)

    def instances(self) -> list[Record]:
        if (visibility := self._metadata().visibility) is None:
            return self._objects()
        counts = (own[self._step] for own in visibility)
        return [each | {"visible_pixels": count} for each, count in zip(self._objects(), counts, strict=True) if count]

    def boxes2d(self) -> list[Record]:
        assert self._size
        stated = [own.get(self._step) for own in self._metadata().boxes or ()]
        seen = [each for each, box in zip(self._objects(), stated, strict=True) if box]
        # The shares were whole pixels before they were divided, perhaps as float32.
        edges = (np.reshape(list(filter(None, stated)), (-1, 2, 2)) * self._size).round(2)[..., ::-1]
        return values.with_boxes2d(seen, np.hstack([edges[:, 0], edges[:, 1] - edges[:, 0]]).tolist())

    def boxes3d(self) -> list[Record]:
        corners = np.reshape([own[self._step] for own in self._metadata().corners or ()], (-1, 8, 3))
        edges = CORNER_SIGNS.T @ corners / 4
        placed = self._extrinsics().boxes(corners.mean(axis=1), edges, np.ones((len(corners), 3)))
        return values.with_boxes3d(self._objects(), placed)

    def metrics(self) -> list[Record]:
        def now(key: str, value: Any) -> Any:
            return value[self._step] if key in _PER_FRAME and type(value) is list and self._step < len(value) else value

        others = (
            {key: now(key, value) for key, value in each.items() if key not in _IN_COLUMNS}
            for each in self._metadata().instances or ()
        )
        return [values.object_metric("kubric", dict(zip(self._place.ids, others, strict=True)))]

    def _file(self, name: str) -> Location:
        return inside(self._run.root, self._place.folder) / str(self._place.spellings.get(name, name))

    def _image(self, layer: str, suffix: str = ".png") -> Location:
        return self._file(f"{layer}_{self._step:05}{suffix}")

    def _metadata(self) -> _Metadata:
        metadata: _Metadata = self._run.parsed(self._file(_METADATA), _Metadata)
        if len(metadata.names) != len(self._place.ids) or self._step >= (metadata.frame_count or self._step + 1):
            raise DamagedFileError(self._file(_METADATA), "it has changed since the run was opened")
        return metadata

    def _objects(self) -> list[Record]:
        label_ids = (self._run.label_ids.get(name or "") for name in self._metadata().names)
        return values.objects(self._place.ids, label_ids, self._run.labels)

    def _extrinsics(self) -> Extrinsics:
        metadata = self._metadata()
        w, x, y, z = metadata.quaternions[self._step]
        with reading(self._file(_METADATA)):
            rotation = values.checked_rotation(rotation_matrix([x, y, z, w]), f"camera.quaternions[{self._step}]")
        return Extrinsics.from_pose(rotation, metadata.positions[self._step], OPENGL)

    def _shares(self, layer: str) -> Array:
        """Return a 16-bit colour image as numbers from 0 to 1."""
        return np.asarray(values.samples(self._image(layer), self._size, ["uint16"], [3]) / np.float32(MOST_16_BITS))

    def _motion(self, layer: str) -> Array:
        """Return a flow image's dx and dy. It has the rows first."""
        ranges = self._run.parsed(self._file(_RANGES), Node)
        with reading(self._file(_RANGES)):
            own = Node(ranges.fields.get(layer, {}), layer)
            low, high = own.required("min", values.FINITE), own.required("max", values.FINITE)
        return np.asarray(low + self._shares(layer)[..., 1::-1] * (high - low))
