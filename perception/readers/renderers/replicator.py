"""NVIDIA Replicator's BasicWriter: a few files for each annotator and frame."""

import contextlib
import functools
import itertools
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, TypeVar

import numpy as np
import xxhash

from gtpipe.perception.codecs import image_tensors
from gtpipe.perception.codecs.decoders import Size, checked_size
from gtpipe.perception.codecs.samples import check_size, image_size
from gtpipe.perception.io import json_fields as fields
from gtpipe.perception.io.json_fields import Node
from gtpipe.perception.io.locations import is_file
from gtpipe.perception.io.source_files import Damage, DamagedFileError, printable, read_json, reading
from gtpipe.perception.labels.id_maps import looked_up
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import IGNORED
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.tensor_column import LazyTensor
from gtpipe.perception.readers.base import Reader, ReadOptions
from gtpipe.perception.readers.common.class_names import class_name
from gtpipe.perception.readers.renderers import values
from gtpipe.perception.readers.renderers.replicator_camera import UP_AXES, CameraParams
from gtpipe.perception.readers.renderers.replicator_files import (
    METADATA,
    FrameFiles,
    FrameKey,
    Templates,
    frames_in,
    is_run,
)
from gtpipe.perception.readers.renderers.run import Capture, Frame, Run, Scan, inside, sample_of
from gtpipe.perception.readers.renderers.source import RenderedSource
from gtpipe.perception.readers.renderers.values import Record
from gtpipe.perception.readers.tensors.numpy_files import StoredArray, arrays_in

_Value = TypeVar("_Value")

_TIGHT, _LOOSE, _SOLID = "bounding_box_2d_tight", "bounding_box_2d_loose", "bounding_box_3d"
_CAMERA, _DEPTH, _RANGE = "camera_params.json", "distance_to_image_plane.npy", "distance_to_camera.npy"
_NORMALS, _SEMANTIC, _INSTANCE = "normals.png", "semantic_segmentation.png", "instance_segmentation.png"
_CLASSES = "semantic_segmentation_labels.json"
_PRIMS, _PRIM_CLASSES = "instance_segmentation_mapping.json", "instance_segmentation_semantics_mapping.json"
_IMAGES = "rgb.png", "rgb.jpg", "rgb.jpeg"
_CLASS_FILES = _CLASSES, _PRIM_CLASSES, *(f"{boxes}_labels.json" for boxes in (_TIGHT, _LOOSE, _SOLID))
_LEFT_OUT = {
    "motion_vectors": "their direction and order are not known",
    "instance_id_segmentation": "they show meshes, not objects",
    "rgb.exr": "they are not 8-bit images",
    **dict.fromkeys(("occlusion", "pointcloud", "skeleton"), "no column holds them"),
}
_NO_CLASS = "BACKGROUND", "UNLABELLED"
_COLOR = re.compile(r"[(\[]\s*([0-9]{1,3}),\s*([0-9]{1,3}),\s*([0-9]{1,3}),\s*([0-9]{1,3})\s*[)\]]")
_EDGES, _EXTENTS = (tuple(f"{axis}_{end}" for end in ("min", "max") for axis in axes) for axes in ("xy", "xyz"))
# Ids of prims stay exact as float32, and fit a colour. Objects without a prim path get ids that no prim can have.
_MOST_PRIM_IDS = 2**24 - 1
_FIRST_SPARE_IDS = {name: 2**31 - 1 - at * 2**28 for at, name in enumerate((_TIGHT, _LOOSE, _SOLID, _INSTANCE))}


class ReplicatorReader(Reader):
    """The output folder of a BasicWriter."""

    looks_for = "a Replicator run (metadata.txt, or files such as bounding_box_2d_tight_0000.npy)"

    def find(self, path: Location) -> list[Location]:
        return [path] if is_run(path) else []

    def open(self, path: Location, options: ReadOptions) -> Source:
        return RenderedSource(_ReplicatorRun(path), options)


@functools.lru_cache(256)
def _contents(templates: Templates) -> tuple[frozenset[str], frozenset[str]]:
    """Return the columns that a capture's files can fill, and the notes on what they leave out."""
    roles = {role for role, _ in templates}
    boxes = {name for name in (_TIGHT, _LOOSE, _SOLID) if {f"{name}.npy", f"{name}_labels.json"} <= roles}
    has_camera, has_prims = (
        _CAMERA in roles,
        any(role.endswith("_prim_paths.json") for role in roles) or _PRIMS in roles,
    )
    has_mask = {_INSTANCE, _PRIM_CLASSES} <= roles
    present = {
        "rgb": not roles.isdisjoint(_IMAGES),
        "alpha": _IMAGES[0] in roles,
        "depth": _DEPTH in roles,
        "range": _RANGE in roles and has_camera,
        "normal": _NORMALS in roles and has_camera,
        "semantic": {_SEMANTIC, _CLASSES} <= roles,
        "instance": has_mask,
        "instances": has_mask,
        "hierarchy": has_mask and _PRIMS in roles,
        "boxes2d": bool(boxes - {_SOLID}),
        "occlusion": bool(boxes - {_SOLID}),
        "boxes3d": _SOLID in boxes and has_camera,
        "camera": has_camera,
        "metrics": has_prims and (has_mask or bool(boxes)),
    }
    notes = {
        f"the {name} files are left out, since {why}."
        for name, why in _LEFT_OUT.items()
        if any(role.startswith(name) for role in roles)
    }
    needs = {role: [_CAMERA] for role in (_RANGE, _NORMALS)} | {_SEMANTIC: [_CLASSES], _INSTANCE: [_PRIM_CLASSES]}
    needs |= {
        f"{name}.npy": [f"{name}_labels.json", *[_CAMERA] * (name == _SOLID)] for name in (_TIGHT, _LOOSE, _SOLID)
    }
    for role in roles & needs.keys():
        for needed in set(needs[role]) - roles:
            notes.add(f"{role.partition('.')[0]} is left out where {needed.partition('.')[0]} is missing.")
    for name in boxes:
        if f"{name}_prim_paths.json" not in roles and len(boxes) + has_mask > 1:
            notes.add(f"without {name}_prim_paths, its objects have ids that match those of no other column.")
    if _LOOSE in boxes and _TIGHT not in boxes:
        notes.add("without tight boxes, 'boxes2d' has the loose ones, which take in hidden parts.")
    return frozenset(name for name, is_present in present.items() if is_present), frozenset(notes)


class _ReplicatorRun(Run):
    format, numbers_classes = "replicator", False

    def __init__(self, root: Location) -> None:
        super().__init__(root)
        self._sizes: dict[str, Size | None] = {}
        self._has_rays: dict[str, bool] = {}
        self.up_axis: str | None = None

    def parts(self, scan: Scan) -> Sequence[tuple[FrameKey, FrameFiles]]:
        parts = list(frames_in(self.root, scan).items())
        # A camera has one resolution and one lens model, so its first sound files tell both.
        for (_, _, sensor), files in parts:
            if not self._sizes.get(sensor):
                self._sizes[sensor] = self._size_of(files.paths())
            if sensor not in self._has_rays and (path := files.paths().get(_CAMERA)):
                with contextlib.suppress(Damage):
                    self._has_rays[sensor] = CameraParams(read_json(self.root / path)).has_rays()
        return parts

    def _size_of(self, paths: Mapping[str, str]) -> Size | None:
        for role in filter(paths.__contains__, (_CAMERA, *_IMAGES, _DEPTH, _RANGE, _SEMANTIC, _INSTANCE, _NORMALS)):
            with contextlib.suppress(DamagedFileError):
                return _size_in(self.root / paths[role])
        return None

    def scan(self, part: tuple[FrameKey, FrameFiles], scan: Scan) -> None:
        (sequence, step, sensor), files = part
        (columns, notes), paths, size = _contents(files.templates), files.paths(), self._sizes[sensor]
        if not size:  # raise for the damage that has hidden it
            for role in paths.keys() & {_CAMERA, *_IMAGES, _DEPTH, _SEMANTIC, _INSTANCE}:
                size = _size_in(self.root / paths[role])
        for role in _CLASS_FILES:
            if role in paths:
                with reading(path := self.root / paths[role]):
                    scan.classes.update(filter(None, _class_names(read_json(path)).values()))
        scan.notes |= notes
        if "range" in columns and not self._has_rays.get(sensor, True):
            columns -= {"range"}
            scan.notes.add(
                "distance_to_camera is left out: it starts at the near plane, and only a pinhole's is known."
            )
        if columns:
            scan.frames.append(Frame(sequence, step, sensor, size, columns, files))

    def conclude(self, scan: Scan) -> None:
        super().conclude(scan)
        if not (cameras := [frame for frame in scan.frames if "camera" in frame.columns]):
            return
        self.up_axis = self._stated_up_axis(scan)
        if self.up_axis:
            return
        axes, remedy = set(UP_AXES), f'add "upAxis": "Y" or "Z" to {METADATA}'
        for frame in sample_of(cameras):
            with contextlib.suppress(Damage):  # it is reported when its row is read
                axes &= CameraParams(read_json(self.root / frame.place.paths()[_CAMERA])).upright_axes()
        if len(axes) == 1:
            [self.up_axis] = axes
            scan.notes.add(f"the cameras are upright only if {self.up_axis} is the stage's up. If it is not, {remedy}.")
        else:
            scan.notes.add(
                f"the cameras' poses are left out, since nothing shows which axis is up. For them, {remedy}."
            )

    def _stated_up_axis(self, scan: Scan) -> str | None:
        """Return the axis that the user has added to the writer's metadata, under USD's name for it."""
        try:
            metadata = read_json(path) if is_file(path := self.root / METADATA) else {}
            axis = (Node(metadata).optional("upAxis", fields.TEXT) or "").strip().casefold()
            if axis and axis not in UP_AXES:
                raise Damage('upAxis should be "Y" or "Z"')
        except Damage as damage:  # no row needs the file
            scan.warnings.add(f"{METADATA} is not used", str(damage))
            return None
        return axis or None

    def capture(self, frame: Frame) -> Capture:
        return _ReplicatorCapture(self, frame)

    def files(self, frames: Sequence[Frame]) -> Iterable[Location]:
        layouts = {frame.place.templates for frame in frames}
        folders = {"", *(path.rpartition("/")[0] for own in layouts for _, path in own)}
        return (inside(self.root, each) for each in sorted(folders))


def _size_in(path: Location) -> Size:
    with reading(path):
        if path.suffix.lower() == ".json":
            return CameraParams(read_json(path)).size
        return _plane_size(_stored(path)) if path.suffix.lower() == ".npy" else image_size(path)


def _stored(path: Location) -> StoredArray:
    if (stored := arrays_in(path, "").get("")) is None:
        raise Damage("it is an archive, but should be one array")
    return stored


def _plane_size(stored: StoredArray) -> Size:
    if stored.dtype.kind != "f" or len(stored.shape) < 2 or stored.shape[2:] not in ((), (1,)):
        raise Damage(f"it holds {stored.dtype} {stored.shape}, but should have a float for each pixel")
    return checked_size((stored.shape[0], stored.shape[1]), "the array")


def _class_names(content: Any) -> dict[str, str | None]:
    """Return the class for each key of a labels file, or None for the background and what has no label."""
    names: dict[str, str | None] = {}
    for key, entry in Node(content).fields.items():
        if type(name := entry.get("class") if type(entry) is dict else None) is not str:
            # A writer can be set to other semantic types than "class".
            node = Node(entry, key)
            name = ",".join(node.required(each, fields.TEXT) for each in (["class"] if name else node.fields))
        name = printable(class_name(name))
        names[key] = name if name and name not in _NO_CLASS else None
    return names


def _prim_ids(paths: Iterable[str]) -> dict[str, int]:
    """Give each prim an id that follows from its path, and so is the same in every frame and file."""
    ids: dict[str, int] = {}
    taken = {0}
    for path in sorted(set(paths)):
        id_ = xxhash.xxh3_64_intdigest(path.encode()) & _MOST_PRIM_IDS
        while id_ in taken:
            id_ = (id_ + 1) & _MOST_PRIM_IDS
        taken.add(ids.setdefault(path, id_))
    return ids


def _listed_paths(content: Any) -> list[str]:
    paths: list[str] = Node({"the top value": content}).required("the top value", fields.list_of(fields.TEXT))
    return paths


def _mapped_paths(content: Any) -> dict[str, str]:
    node = Node(content)
    return {key: node.required(key, fields.TEXT) for key in node.fields}


class _ReplicatorCapture(Capture):
    def __init__(self, run: _ReplicatorRun, frame: Frame) -> None:
        self._run, self._size, self._paths = run, frame.size, frame.place.paths()
        self._flat = _TIGHT if {f"{_TIGHT}.npy", f"{_TIGHT}_labels.json"} <= self._paths.keys() else _LOOSE
        self._known: dict[str, Any] = {}

    def image_file(self) -> Location:
        return self._file(next(role for role in _IMAGES if role in self._paths))

    def depth(self) -> LazyTensor:
        return values.tensor(kinds.DEPTH, self._size, lambda: self._distances(_DEPTH))

    def range(self) -> LazyTensor:
        def load() -> Array:
            camera = self._camera()
            with reading(self._file(_CAMERA)):
                if not camera.has_rays():
                    raise Damage("the camera is no pinhole, though its first frame's is")
                near, lengths = camera.near(), camera.ray_lengths()
            if _DEPTH in self._paths:
                return np.asarray(self._distances(_DEPTH) * lengths)
            stored = self._distances(_RANGE)  # from the near plane
            return np.where(stored > 0, stored + near * lengths, 0)

        return values.tensor(kinds.RANGE, self._size, load)

    def normal(self) -> LazyTensor:
        def load() -> Array:
            levels = values.samples(self._file(_NORMALS), self._size, ["uint8"], [3, 4])[..., :3] / np.float32(255)
            with reading(self._file(_CAMERA)):
                return values.normals(levels, self._camera().extrinsics().rotation)

        return values.tensor(kinds.NORMAL, self._size, load)

    def semantic(self) -> LazyTensor:
        names = self._json(_CLASSES, _class_names)
        return self._mask(
            _SEMANTIC, _CLASSES, {key: self._label_id(name, _CLASSES) or 0 for key, name in names.items()}
        )

    def instance(self) -> LazyTensor:
        unlabelled = dict.fromkeys(self._json(_PRIM_CLASSES, _class_names), 0)
        return self._mask(_INSTANCE, _PRIM_CLASSES, unlabelled | self._painted())

    def instances(self) -> list[Record]:
        names, painted = self._json(_PRIM_CLASSES, _class_names), self._painted()
        label_ids = {id_: self._label_id(names[key], _PRIM_CLASSES) for key, id_ in painted.items()}
        return values.objects(label_ids, label_ids.values(), self._run.labels)

    def hierarchy(self) -> list[Record]:
        """A labelled prim's box takes in the labelled prims below it."""
        ids, children = self._prims(), dict[int, list[int]]()
        for path, id_ in ids.items():
            above = (path[: match.start()] for match in reversed(list(re.finditer("/", path))))
            if parent := next(filter(ids.__contains__, above), None):
                children.setdefault(ids[parent], []).append(id_)
        return [{"instance_id": id_, "children": own} for id_, own in children.items()]

    def boxes2d(self) -> list[Record]:
        return values.with_boxes2d(self._objects(self._flat), self._boxes2d(self._flat))

    def occlusion(self) -> list[Record]:
        rows = self._rows(self._flat)
        ratios = rows["occlusionRatio"].tolist() if "occlusionRatio" in (rows.dtype.names or ()) else [-1] * len(rows)
        return [
            {"instance_id": id_, "visibility_in_frame": 1 - ratio if 0 <= ratio <= 1 else None}
            for id_, ratio in zip(self._ids(self._flat), ratios, strict=True)
        ]

    def boxes3d(self) -> list[Record]:
        rows, camera = self._rows(_SOLID), self._camera()
        with reading(self._file(_CAMERA)):
            extrinsics = camera.extrinsics()
        with np.errstate(all="ignore"):  # a prim without geometry has infinite extents
            low, high = np.hsplit(np.column_stack([rows[name] for name in _EXTENTS]).astype(float), 2)
            transforms = rows["transform"].astype(float) * camera.unit
            axes, lengths = transforms[:, :3, :3], np.where(high >= low, high - low, np.nan)
            centres = ((low + high)[:, None] / 2 @ axes)[:, 0] + transforms[:, 3, :3]
            return values.with_boxes3d(self._objects(_SOLID), extrinsics.boxes(centres, axes, lengths))

    def camera(self) -> Record:
        camera = self._camera()
        with reading(self._file(_CAMERA)):
            return camera.record(self._run.up_axis)

    def metrics(self) -> list[Record]:
        others: dict[int, Record] = {id_: {"prim_path": path} for path, id_ in self._prims().items()}
        if self._flat == _TIGHT and {f"{_LOOSE}.npy", f"{_LOOSE}_prim_paths.json"} <= self._paths.keys():
            for id_, box in zip(self._ids(_LOOSE), self._boxes2d(_LOOSE), strict=True):
                others[id_]["loose_box"] = box
        return [values.object_metric("replicator", others)]

    def _file(self, role: str) -> Location:
        return self._run.root / str(self._paths[role])

    def _once(self, name: str, make: Callable[[], _Value]) -> _Value:
        if name not in self._known:
            self._known[name] = make()
        known: _Value = self._known[name]
        return known

    def _json(self, role: str, parse: Callable[[Any], _Value]) -> _Value:
        with reading(path := self._file(role)):
            return self._once(role, lambda: parse(read_json(path)))

    def _camera(self) -> CameraParams:
        camera = self._json(_CAMERA, CameraParams)
        with reading(self._file(_CAMERA)):
            check_size(camera.size, self._size or camera.size, "renderProductResolution")
        return camera

    def _label_id(self, name: str | None, role: str) -> int | None:
        if name and name not in self._run.label_ids:
            raise DamagedFileError(self._file(role), "it has changed since the run was opened")
        return self._run.label_ids[name] if name else None

    def _distances(self, role: str) -> Array:
        assert self._size
        with reading(path := self._file(role)):
            check_size(_plane_size(stored := _stored(path)), self._size, "the array")
        return values.distances(stored.load().reshape(self._size))

    def _prims(self) -> dict[str, int]:
        """Return the id of each labelled prim that any of the frame's files names."""

        def paths_of(name: str) -> Iterable[str]:
            with contextlib.suppress(DamagedFileError):  # it is reported by the columns that need it
                if name == _INSTANCE:
                    return self._painted_paths().values()
                if (role := f"{name}_prim_paths.json") in self._paths:
                    return self._json(role, _listed_paths)
            return ()

        return self._once("prims", lambda: _prim_ids(itertools.chain(*map(paths_of, _FIRST_SPARE_IDS))))

    def _painted_paths(self) -> dict[str, str]:
        if not {_PRIMS, _PRIM_CLASSES} <= self._paths.keys():
            return {}
        names = self._json(_PRIM_CLASSES, _class_names)
        return {key: path for key, path in self._json(_PRIMS, _mapped_paths).items() if names.get(key)}

    def _painted(self) -> dict[str, int]:
        """Return the instance id for each key of the mask that is a labelled object's."""
        paths, spare = self._painted_paths(), itertools.count(_FIRST_SPARE_IDS[_INSTANCE], -1)
        keys = (key for key, name in self._json(_PRIM_CLASSES, _class_names).items() if name)
        return {key: self._prims()[paths[key]] if key in paths else next(spare) for key in keys}

    def _mask(self, role: str, table: str, ids: Mapping[str, int]) -> LazyTensor:
        """Return a mask as the ids for its keys, which are all colours or all numbers."""
        assert self._size
        colors = [tuple(map(int, match.groups())) for match in map(_COLOR.fullmatch, ids) if match]
        if len(colors) == len(ids) and all(max(color) < 256 for color in colors):
            return image_tensors.mask(self._file(role), self._size, colors, list(ids.values()))
        if not all(key.isascii() and key.isdigit() and len(key) < 11 for key in ids):
            raise DamagedFileError(self._file(table), "its keys should all be colours, or all be numbers")
        by_number = {0: 0} | {int(key): id_ for key, id_ in ids.items()}

        def ids_of(numbers: Array) -> Array:
            return np.array([by_number.get(each, IGNORED - 1 - each % 2**24) for each in numbers.tolist()], np.int32)

        def load() -> Array:
            return looked_up(values.samples(self._file(role), self._size, ["uint8", "uint16"], [1])[..., 0], ids_of)

        return values.tensor(kinds.INSTANCE, self._size, load)

    def _rows(self, name: str) -> Array:
        """Return a box file's records."""
        shapes: dict[str, tuple[int, ...]] = dict.fromkeys(
            ("semanticId", *(_EXTENTS if name == _SOLID else _EDGES)), ()
        )
        shapes |= {"transform": (4, 4)} if name == _SOLID else {}

        def load() -> Array:
            with reading(path := self._file(f"{name}.npy")):
                stored = _stored(path)
                if stored.shape == (0,):  # with no object in view, it may have no fields
                    return np.zeros(0, [(key, float, shape) for key, shape in shapes.items()])
                names = stored.dtype.names or ()
                for key, shape in (shapes | ({"occlusionRatio": ()} if "occlusionRatio" in names else {})).items():
                    is_sound = (
                        key in names and stored.dtype[key].shape == shape and stored.dtype[key].base.kind in "iuf"
                    )
                    if not is_sound or len(stored.shape) != 1:
                        raise Damage(f"it should be a list of records with numbers in '{key}'")
            return stored.load()

        return self._once(name, load)

    def _ids(self, name: str) -> list[int]:
        count, role = len(self._rows(name)), f"{name}_prim_paths.json"
        if role not in self._paths:
            return [_FIRST_SPARE_IDS[name] - at for at in range(count)]
        if len(paths := self._json(role, _listed_paths)) != count:
            raise DamagedFileError(self._file(role), f"it has {len(paths):,} paths for {count:,} boxes")
        return list(map(self._prims().__getitem__, paths))

    def _objects(self, name: str) -> list[Record]:
        # Each file numbers the classes in its own way.
        role, numbers = f"{name}_labels.json", self._rows(name)["semanticId"].tolist()
        names = self._json(role, _class_names)
        if unknown := [number for number in set(numbers) if str(number) not in names]:
            raise DamagedFileError(self._file(role), f"it lacks the semanticId {min(unknown)}, which a box has")
        label_ids = {number: self._label_id(names[str(number)], role) for number in set(numbers)}
        return values.objects(self._ids(name), map(label_ids.get, numbers), self._run.labels)

    def _boxes2d(self, name: str) -> list[list[float]]:
        edges = np.column_stack([self._rows(name)[key] for key in _EDGES]).astype(float)
        edges[:, 2:] += 1 - edges[:, :2]  # the maxima are the last pixels
        boxes: list[list[float]] = edges.tolist()
        return boxes
