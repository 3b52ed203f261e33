"""BlenderProc's HDF5 writer: a file for each frame, with the arrays that its script chose."""

import contextlib
import itertools
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import NamedTuple

import numpy as np

from gtpipe.perception.codecs.decoders import checked_size
from gtpipe.perception.codecs.samples import check_size
from gtpipe.perception.io import json_fields as fields
from gtpipe.perception.io.json_fields import Objects
from gtpipe.perception.io.source_files import Damage, DamagedFileError, check_depth, reading
from gtpipe.perception.labels.axes import OPENGL, UNITY
from gtpipe.perception.labels.camera import Intrinsics, opencv_intrinsics
from gtpipe.perception.labels.poses import Extrinsics
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.tensor_column import LazyTensor
from gtpipe.perception.readers.base import Reader, ReadOptions
from gtpipe.perception.readers.renderers import values
from gtpipe.perception.readers.renderers.hdf5 import Hdf5File, opened
from gtpipe.perception.readers.renderers.run import (
    SENSOR,
    Capture,
    Frame,
    Run,
    Scan,
    has_name,
    inside,
    listing,
    sample_of,
    sequence_folders,
)
from gtpipe.perception.readers.renderers.source import RenderedSource
from gtpipe.perception.readers.renderers.values import Record

_FILE = re.compile(r"([0-9]{1,18})\.hdf5", re.IGNORECASE)


class _Layer(NamedTuple):
    key: str
    types: str
    """NumPy's letters for the kinds of number that it may hold."""
    channels: tuple[tuple[int, ...], ...]
    """What its shape may have after the height and the width."""


_LAYERS = {
    "rgb": _Layer("colors", "u", ((3,), (4,))),
    "instance": _Layer("instance_segmaps", "iu", ((),)),
    "semantic": _Layer("category_id_segmaps", "iu", ((),)),
    "depth": _Layer("depth", "f", ((), (3,))),
    "range": _Layer("distance", "f", ((), (3,))),
    "normal": _Layer("normals", "f", ((3,),)),
    "flow": _Layer("forward_flow", "f", ((2,),)),
    "backward_flow": _Layer("backward_flow", "f", ((2,),)),
}
_ATTRIBUTES, _MATRIX, _POSE = "instance_attribute_maps", "cam_K", "cam2world"
_KNOWN_KEYS = {_ATTRIBUTES, _MATRIX, _POSE, *(layer.key for layer in _LAYERS.values())}
_EYES = "left", "right"
# In pixels. Rounding leaves about 1e-4 in the flow out of a clip's end.
_NO_MOTION = 1e-3
_FEWEST_DECIDING_PIXELS = 20
_SHOWING_MOTION = "depth", "range", "normal", "instance", "semantic", "rgb"
"""The layers by which two frames are compared, the surest first."""


class BlenderProcReader(Reader):
    """A folder of HDF5 files, or a folder of numbered ones."""

    looks_for = "BlenderProc's files (0.hdf5)"

    def find(self, path: Location) -> list[Location]:
        return [path] if sequence_folders(path, _is_sequence) else []

    def open(self, path: Location, options: ReadOptions) -> Source:
        return RenderedSource(_BlenderProcRun(path), options)


def _is_sequence(folder: Location) -> bool:
    return has_name(folder, _FILE)


class _Part(NamedTuple):
    sequence: int
    step: int
    file: str
    neighbours: Mapping[str, str | None]
    """For each flow column, the file that it points to, if that is there."""


class _BlenderProcRun(Run):
    format = "blenderproc"
    flow_signs = (1, 1)

    def parts(self, scan: Scan) -> Sequence[_Part]:
        parts = []
        for sequence, folder in sequence_folders(self.root, _is_sequence).items():
            files: dict[int, str] = {}
            for lower, name in sorted(listing(inside(self.root, folder)).items()):
                file = f"{folder}/{name}".lstrip("/")
                if lower.endswith(".hdf5") and (
                    not (match := _FILE.fullmatch(lower)) or files.setdefault(int(match[1]), file) != file
                ):
                    scan.warnings.add("files without a frame number of their own are left out", file)
            if not files:
                scan.warnings.add("folders without HDF5 files are left out", folder)
            for step, file in sorted(files.items()):
                neighbours = {"flow": files.get(step + 1), "backward_flow": files.get(step - 1)}
                parts.append(_Part(sequence, step, file, neighbours))
        return parts

    def scan(self, part: _Part, scan: Scan) -> None:
        with opened(self.root / part.file) as file:
            for key in set(file.keys) - _KNOWN_KEYS:
                if not key.endswith("_version"):
                    scan.notes.add(f"the key {key!r:.80} is left out, since its meaning is its script's own.")
            if not (names := [name for name, layer in _LAYERS.items() if layer.key in file.keys]):
                return scan.warnings.add("files with no image that is known are left out", part.file)
            # Opening an array takes long, so the first speaks for the others.
            key = _LAYERS[names[0]].key
            stereo, has_camera = _is_stereo(file, names[0]), not {_MATRIX, _POSE}.isdisjoint(file.keys)
            if len(shape := file.shape(key)[stereo:]) < 2:
                raise Damage(f"'{key}' has the shape {shape}, which is no image's")
            size, columns = checked_size((shape[0], shape[1]), f"'{key}'"), {*names, *["camera"] * has_camera}
            if stereo and (lone := columns - {name for name in names if _is_stereo(file, name)}):
                scan.notes.add(f"{', '.join(sorted(lone))}: left out, since a stereo frame has only one.")
                columns -= lone
            if names[0] == "rgb" and shape[2:] == (4,):
                columns.add("alpha")
            for sensor in _EYES if stereo else (SENSOR,):
                frame = Frame(part.sequence, part.step, sensor, size, frozenset(columns), part.file)
                scan.frames.append(self._with_contents(frame, file, part, scan))

    def _with_contents(self, frame: Frame, file: Hdf5File, part: _Part, scan: Scan) -> Frame:
        """Add a frame's classes to the scan, and give it the columns that depend on what its arrays hold."""
        added, categories = set(), None
        if _ATTRIBUTES in file.keys and "instance" in frame.columns:
            added, categories = (
                {"instances", "metrics"},
                _attributes(file, frame).optional("category_id", fields.INTEGER),
            )
        if "semantic" in frame.columns and (not categories or None in categories):
            categories = np.unique(_layer(file, frame, "semantic")).tolist()
        scan.classes.update(filter(None, categories or ()))
        # Past the end of a clip BlenderProc writes zeros, and the next file may be another clip's that was appended.
        unknown = frozenset(
            name
            for name, other in part.neighbours.items()
            if name in frame.columns and not _has_motion(file, frame, name) and not self._is_alike(file, frame, other)
        )
        return frame._replace(columns=(frame.columns | added) - unknown, complete_without=unknown)

    def _is_alike(self, file: Hdf5File, frame: Frame, other: str | None) -> bool:
        """Whether another file is known to show the same as a frame, so that nothing moves between them."""
        name = next(filter(frame.columns.__contains__, _SHOWING_MOTION), None)
        if not (name and other):
            return False
        own = _layer(file, frame, name)
        with contextlib.suppress(DamagedFileError), opened(self.root / other) as neighbour:
            return np.array_equal(own, _layer(neighbour, frame, name), equal_nan=True)
        return False

    def conclude(self, scan: Scan) -> None:
        super().conclude(scan)
        own = (frame for frame in scan.frames if frame.sensor == scan.frames[0].sensor and "instance" in frame.columns)
        pairs = [
            (one, other, "flow") if "flow" in one.columns else (other, one, "backward_flow")
            for one, other in itertools.pairwise(own)
            if (one.sequence, one.step + 1, one.size) == (other.sequence, other.step, other.size)
            and ("flow" in one.columns or "backward_flow" in other.columns)
        ]
        if next(filter(None, itertools.starmap(self._sign_of_y, sample_of(pairs))), 1) < 0:
            self.flow_signs = (1, -1)
            scan.notes.add("the masks show that its flow was written with y up, so y is negated.")

    def _sign_of_y(self, start: Frame, end: Frame, name: str) -> int | None:
        """Return the sign of y with which flow carries one mask onto the other clearly better, if there is one."""
        try:
            with opened(self.root / start.place) as file:
                ids, flow = _layer(file, start, "instance"), np.nan_to_num(_layer(file, start, name))
            with opened(self.root / end.place) as file:
                later = _layer(file, end, "instance")
        except DamagedFileError:  # it is reported when its row is read
            return None
        rows, columns = np.indices(ids.shape)
        x = np.rint(columns + flow[..., 0]).clip(0, ids.shape[1] - 1).astype(int)
        fits = {
            sign: later[np.rint(rows + sign * flow[..., 1]).clip(0, len(ids) - 1).astype(int), x] == ids
            for sign in (1, -1)
        }
        alone = {sign: (fits[sign] & ~fits[-sign]).sum() for sign in fits}
        return next((sign for sign in fits if alone[sign] > _FEWEST_DECIDING_PIXELS + 4 * alone[-sign]), None)

    def capture(self, frame: Frame) -> Capture:
        return _BlenderProcCapture(self, frame)

    def files(self, frames: Sequence[Frame]) -> Iterable[Location]:
        return (inside(self.root, each) for each in dict.fromkeys(frame.place.rpartition("/")[0] for frame in frames))


def _is_stereo(file: Hdf5File, name: str) -> bool:
    shape, channels = file.shape(_LAYERS[name].key), _LAYERS[name].channels
    return len(shape) > 2 and shape[0] == len(_EYES) and shape[3:] in channels and shape[2:] not in channels


def _has_motion(file: Hdf5File, frame: Frame, name: str) -> bool:
    """Whether a flow is not all zero. Its middle row mostly shows that, and is far quicker to read."""
    assert frame.size
    return any(np.abs(_layer(file, frame, name, *rows)).max() >= _NO_MOTION for rows in ([frame.size[0] // 2], []))


def _layer(file: Hdf5File, frame: Frame, name: str, *row: int) -> Array:
    """Read the array of a column, or one row of it. Raises Damage if it is not as BlenderProc writes it."""
    assert frame.size
    layer, eye = _LAYERS[name], None if frame.sensor == SENSOR else _EYES.index(frame.sensor)
    shape = file.shape(layer.key)[eye is not None :]
    if len(shape) < 2 or shape[2:] not in layer.channels:
        raise Damage(f"'{layer.key}' has the shape {shape}, which is not that of a {name} image")
    check_size(shape[:2], frame.size, f"'{layer.key}'")
    array = file.array(layer.key, layer.types, row if eye is None else (eye, *row))
    if array.dtype.kind != "f" and not 0 <= array.min() <= array.max() <= (255 if name == "rgb" else 2**31 - 1):
        raise Damage(f"'{layer.key}' holds numbers from {array.min():,} to {array.max():,}, which is out of range")
    return array


def _attributes(file: Hdf5File, frame: Frame) -> Objects:
    records = file.json(_ATTRIBUTES)
    if frame.sensor in _EYES and type(records) is list and list(map(type, records)) == [list, list]:
        records = records[_EYES.index(frame.sensor)]
    return Objects(records, _ATTRIBUTES)


class _BlenderProcCapture(Capture):
    def __init__(self, run: _BlenderProcRun, frame: Frame) -> None:
        self._run, self._frame, self._path = run, frame, run.root / frame.place

    def rgb(self) -> LazyTensor:
        return values.tensor(kinds.RGB, self._frame.size, lambda: self._read("rgb")[..., :3])

    def alpha(self) -> LazyTensor:
        return values.tensor(kinds.ALPHA, self._frame.size, lambda: self._read("rgb")[..., -1])

    def instance(self) -> LazyTensor:
        return values.tensor(kinds.INSTANCE, self._frame.size, lambda: self._read("instance"))

    def semantic(self) -> LazyTensor:
        return values.tensor(kinds.SEMANTIC, self._frame.size, lambda: self._read("semantic"))

    def depth(self) -> LazyTensor:
        return values.tensor(kinds.DEPTH, self._frame.size, lambda: self._distances("depth"))

    def range(self) -> LazyTensor:
        return values.tensor(kinds.RANGE, self._frame.size, lambda: self._distances("range"))

    def normal(self) -> LazyTensor:
        to_camera = np.diag(OPENGL.signs_to(UNITY))
        return values.tensor(kinds.NORMAL, self._frame.size, lambda: values.normals(self._read("normal"), to_camera))

    def flow(self) -> LazyTensor:
        return self._flow("flow")

    def backward_flow(self) -> LazyTensor:
        return self._flow("backward_flow")

    def camera(self) -> Record:
        lens, extrinsics = Intrinsics(), None
        with opened(self._path) as file:
            if _MATRIX in file.keys:
                lens = opencv_intrinsics(_matrix(file, _MATRIX, 3).ravel().tolist())
            if _POSE in file.keys:
                pose = _matrix(file, _POSE, 4)
                extrinsics = Extrinsics.from_pose(values.checked_rotation(pose[:3, :3], _POSE), pose[:3, 3], OPENGL)
        return values.camera(self._frame.size, lens, extrinsics)

    def instances(self) -> list[Record]:
        with opened(self._path) as file:
            records = _attributes(file, self._frame)
            ids, categories = records.required("idx", fields.NATURAL), records.optional("category_id", fields.INTEGER)
        # Category 0 is that of every object without one, and id 0 is the world.
        listed = values.objects(ids, (each or None for each in categories), self._run.labels)
        return [each for each in listed if each["instance_id"]]

    def metrics(self) -> list[Record]:
        with opened(self._path) as file:
            records = _attributes(file, self._frame)
        with reading(self._path):
            check_depth(records.items)
            by_id = dict(zip(records.required("idx", fields.NATURAL), records.items, strict=True))
        others = {
            id_: {key: value for key, value in record.items() if key not in ("idx", "category_id")}
            for id_, record in by_id.items()
            if id_
        }
        return [values.object_metric("blenderproc", others)]

    def _read(self, name: str) -> Array:
        with opened(self._path) as file:
            return _layer(file, self._frame, name)

    def _distances(self, name: str) -> Array:
        return values.distances(np.atleast_3d(self._read(name))[..., 0], values.NO_SURFACE_IN_BLENDER)

    def _flow(self, name: str) -> LazyTensor:
        signs = np.array(self._run.flow_signs, np.float32)
        return values.tensor(kinds.FLOW, self._frame.size, lambda: self._read(name) * signs)


def _matrix(file: Hdf5File, key: str, side: int) -> Array:
    if file.shape(key) != (side, side):
        raise Damage(f"'{key}' has the shape {file.shape(key)}, but should be a {side}x{side} matrix")
    return file.array(key, "iuf").astype(float)
