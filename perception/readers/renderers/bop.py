"""BOP's scenewise format: a folder for each split, and in it one for each scene."""

import contextlib
import re
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtpipe.perception.codecs.samples import image_size, is_tiff
from gtpipe.perception.io import json_fields as fields
from gtpipe.perception.io.json_fields import Node, Objects, vector
from gtpipe.perception.io.locations import absolute, is_file, is_folder
from gtpipe.perception.io.source_files import Damage, DamagedFileError, read_json, reading
from gtpipe.perception.labels import run_lengths
from gtpipe.perception.labels.axes import OPENCV
from gtpipe.perception.labels.camera import opencv_intrinsics
from gtpipe.perception.labels.overlaps import Overlay
from gtpipe.perception.labels.poses import Extrinsics
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.tensor_column import LazyTensor
from gtpipe.perception.readers.base import Reader, ReadOptions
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
    number_of,
    sample_of,
    subfolders,
)
from gtpipe.perception.readers.renderers.source import RenderedSource
from gtpipe.perception.readers.renderers.values import MOST_16_BITS, Record

_CAMERAS = re.compile(r"scene_camera(_\w+)?\.json", re.IGNORECASE)
_IMAGE = re.compile(r"([0-9]{1,18})\.(?:png|jpe?g|tiff?)")
_MASK = re.compile(r"([0-9]{6,18})_([0-9]{6})\.png")
_SPLIT = re.compile(r"(train|val|test)(?:_\w+)?")
_MATRIX, _FINITE_MATRIX = vector(9, fields.NUMBER), vector(9, values.FINITE)
_BOX = vector(4, values.FINITE)
_MILLIMETRES = 1000
_OTHER_UNITS = {10: "centimetres", 100: "decimetres", 1000: "metres"}
# No camera sees whole objects from this near, in millimetres.
_TOO_NEAR = 20


class BopReader(Reader):
    """A scene, a split's folder of scenes, or a dataset's folder of splits. Each split is a run."""

    looks_for = "a BOP dataset (*/scene_camera.json)"

    def find(self, path: Location) -> list[Location]:
        if _scenes(path):
            return [path]
        has_splits = is_folder(path / "models") or _export_summary(path) is not None
        splits = (path / name for name in subfolders(path) if has_splits or _SPLIT.fullmatch(name.lower()))
        return [split for split in splits if _scenes(split, or_itself=False)]

    def open(self, path: Location, options: ReadOptions) -> Source:
        return RenderedSource(_BopRun(path), options)


def _is_scene(folder: Location) -> bool:
    return has_name(folder, _CAMERAS)


def _scenes(folder: Location, or_itself: bool = True) -> dict[int, str]:
    """Return the names of a run's scenes by number. That of a scene on its own is empty."""
    if or_itself and _is_scene(folder):
        return {number_of(absolute(folder).name) or 0: ""}
    numbered = {number: name for name in subfolders(folder) if (number := number_of(name)) is not None}
    return numbered if any(_is_scene(folder / name) for name in list(numbered.values())[:3]) else {}


def _export_summary(folder: Location) -> Location | None:
    return folder / "export.json" if is_file(folder / "export.json") else None


def _by_number(content: Any) -> dict[int, Any]:
    """Return the entries of a JSON object whose keys are numbers."""
    entries = {number_of(key): value for key, value in Node(content).fields.items()}
    if None in entries:
        raise Damage("its keys should all be numbers")
    return {number: value for number, value in entries.items() if number is not None}


class _Scene(NamedTuple):
    """The folder of one camera's frames in a scene."""

    folder: str
    suffix: str
    """What follows the name of each of this camera's files and folders."""
    spellings: Mapping[str, str]
    """The names in the folder, by their lower case."""
    mask_spellings: dict[str, str]
    """Those of its masks that are not in lower case."""


class _Place(NamedTuple):
    scene: _Scene
    image: str | None
    depth: str | None


class _BopRun(Run):
    format = "bop"

    def __init__(self, root: Location) -> None:
        super().__init__(root)
        self._split_folder = absolute(root).parent if _is_scene(root) else absolute(root)
        dataset = self._split_folder.parent
        candidates = (each / "models/models_info.json" for each in (dataset, self._split_folder))
        self._models_file, self._summary_file = next(filter(is_file, candidates), None), _export_summary(dataset)
        self.models = self._read_models()
        """The lowest corner and the size of each class's model."""
        self.is_export = self.has_exact_masks = False
        self._names: dict[int, str] = {}
        self._read_summary()
        self.unit = 1
        """Of translations, in millimetres."""

    def _read_models(self) -> dict[int, list[float]]:
        if not self._models_file:
            return {}
        keys = [f"{what}_{axis}" for what in ("min", "size") for axis in "xyz"]
        with reading(self._models_file):
            models = {id_: Node(each, str(id_)) for id_, each in _by_number(read_json(self._models_file)).items()}
            if max(models, default=0) >= 2**31:
                raise Damage(f"{max(models)} is too high for an obj_id")
            return {id_: [model.required(key, values.FINITE) for key in keys] for id_, model in models.items()}

    def _read_summary(self) -> None:
        """Take what an export of gtpipe's says beyond the format."""
        if not self._summary_file:
            return
        with reading(self._summary_file):
            summary = Node(read_json(self._summary_file))
            if summary.fields.get("format") == self.format:
                self.is_export, self.has_exact_masks = True, not summary.fields.get(kinds.APPROXIMATE)
                classes = summary.objects("classes")
                ids, names = classes.required("id", fields.NATURAL), classes.required("name", fields.TEXT)
                self._names = dict(zip(ids, names, strict=True))

    def split(self) -> str | None:
        match = _SPLIT.fullmatch(self._split_folder.name.lower())
        return self._split_folder.name if self.is_export else match and match[1]

    def parts(self, scan: Scan) -> Sequence[tuple[int, str]]:
        scenes = _scenes(self.root)
        for name in set() if "" in scenes.values() else set(subfolders(self.root)) - set(scenes.values()):
            if _is_scene(self.root / name):
                scan.warnings.add("scenes without a number of their own are left out", name)
        return list(scenes.items())

    def scan(self, part: tuple[int, str], scan: Scan) -> None:
        number, folder = part
        names = listing(inside(self.root, folder))
        if not (cameras := list(filter(None, map(_CAMERAS.fullmatch, sorted(names))))):
            scan.warnings.add("scenes without scene_camera.json are left out", folder)
        for match in cameras:
            self._scan_camera(number, _Scene(folder, match[1] or "", names, {}), scan)

    def _scan_camera(self, number: int, scene: _Scene, scan: Scan) -> None:
        colors = "rgb" if f"rgb{scene.suffix}" in scene.spellings else "gray"
        images, depths = (
            {
                int(match[1]): f"{folder.name}/{name}"
                for lower, name in listing(folder).items()
                if (match := _IMAGE.fullmatch(lower))
            }
            for folder in (self.path(scene, colors), self.path(scene, "depth"))
        )
        mask_names = listing(self.path(scene, "mask_visib"))
        masks = {(int(match[1]), int(match[2])) for match in map(_MASK.fullmatch, mask_names) if match}
        scene.mask_spellings.update((lower, own) for lower, own in mask_names.items() if lower != own)
        folder, steps = inside(self.root, scene.folder), self.table(scene, "scene_camera")
        for step in images.keys() - steps.keys():
            scan.warnings.add("images that scene_camera.json lacks are left out", f"{folder.name}/{images[step]}")
        files = [folder / name for each in (images, depths) for _, name in sorted(each.items())[:3]]
        files += [self.mask_file(scene, *each) for each in sorted(masks)[:1]]
        size = _first_size(files)
        truths, infos = self.table(scene, "scene_gt"), self.table(scene, "scene_gt_info")
        for step in steps:
            columns = {"camera"} | {name for name, found in (("rgb", images), ("depth", depths)) if step in found}
            if step in truths:
                columns |= self._object_columns(scene, step, truths[step], infos.get(step), masks, scan)
            columns -= set() if size else {"instance", "hierarchy"}
            place = _Place(scene, images.get(step), depths.get(step))
            scan.frames.append(Frame(number, step, scene.suffix[1:] or SENSOR, size, frozenset(columns), place))

    def _object_columns(
        self, scene: _Scene, step: int, truth: Any, info: Any, masks: set[tuple[int, int]], scan: Scan
    ) -> set[str]:
        """Return the columns that can be filled for all of an image's objects."""
        with reading(self.path(scene, "scene_gt", ".json")):
            poses = Objects(truth, str(step))
            classes = poses.required("obj_id", fields.NATURAL)
        scan.classes.update(classes)
        columns = {"instances", "boxes3d", "metrics"}
        if not all(id_ in self.models or "box_size" in each for id_, each in zip(classes, poses.items, strict=True)):
            scan.notes.add(
                "without a model in models/models_info.json, a 3D box has no size, and is its model's origin."
            )
        counts: list[Any] = [None] * len(classes)
        if info is not None:
            with reading(self.path(scene, "scene_gt_info", ".json")):
                entries = Objects(info, str(step))
                counts = entries.optional("px_count_visib", fields.NATURAL)
                if len(counts) != len(classes):
                    raise Damage(f"image {step} has {len(counts)} objects here, but {len(classes)} in scene_gt.json")
            columns |= {"boxes2d"} if all("bbox_visib" in each for each in entries.items) else set()
            columns |= {"occlusion"} if all("visib_fract" in each for each in entries.items) else set()
        if f"mask_visib{scene.suffix}" in scene.spellings and all(
            (step, index) in masks or count == 0 for index, count in enumerate(counts)
        ):
            columns |= {"instance", "hierarchy"}
        return columns

    def conclude(self, scan: Scan) -> None:
        scan.classes.update(self.models, self._names)
        super().conclude(scan)
        self.labels = {**self.labels, **self._names}
        if not self.is_export:
            self._settle_unit(scan)

    def _settle_unit(self, scan: Scan) -> None:
        """BlenderProc can write translations in another unit than millimetres, and does not say so."""
        stated, ratio = list[float](), 1.0
        for frame in sample_of([each for each in scan.frames if "boxes3d" in each.columns]):
            with contextlib.suppress(DamagedFileError):  # it is reported when its row is read
                capture = _BopCapture(self, frame)
                distances, measured = capture.origins()[:, 2], capture.object_depths()
                stated += distances.tolist()
                if (is_known := (distances > 0) & (measured > 0)).any():
                    ratio = float(np.median(measured[is_known] / distances[is_known]))
                    break
        self.unit = next((unit for unit in _OTHER_UNITS if 0.5 < ratio / unit < 2), 1)
        if self.unit > 1:
            scan.warnings.add(
                "the depth shows that translations are not in millimetres", f"read as {_OTHER_UNITS[self.unit]}"
            )
        elif len(stated) and np.abs(stated).max() < _TOO_NEAR:
            problem = (
                "3D boxes are left out, since translations are too short for millimetres and no depth gives their unit"
            )
            scan.warnings.add(problem, f"the first object is {stated[0]:g} away")
            scan.frames = [frame._replace(columns=frame.columns - {"boxes3d"}) for frame in scan.frames]
            self.unit = 0

    def capture(self, frame: Frame) -> Capture:
        return _BopCapture(self, frame)

    def files(self, frames: Sequence[Frame]) -> Iterable[Location]:
        yield from filter(None, (self._models_file, self._summary_file))
        for folder in dict.fromkeys(frame.place.scene.folder for frame in frames):
            scene = inside(self.root, folder)
            yield from (scene, *(scene / name for name in subfolders(scene)))

    def path(self, scene: _Scene, stem: str, extension: str = "") -> Location:
        """Return the path of one of a camera's files or folders."""
        name = stem + scene.suffix + extension
        return inside(self.root, scene.folder) / scene.spellings.get(name, name)

    def mask_file(self, scene: _Scene, step: int, index: int) -> Location:
        name = f"{step:06}_{index:06}.png"
        return self.path(scene, "mask_visib") / scene.mask_spellings.get(name, name)

    def table(self, scene: _Scene, stem: str) -> dict[int, Any]:
        """Return a JSON file's entry for each image. Empty if there is no such file."""
        is_there = f"{stem}{scene.suffix}.json" in scene.spellings
        return self.parsed(self.path(scene, stem, ".json"), _by_number) if is_there else {}


def _first_size(files: Sequence[Location]) -> tuple[int, int] | None:
    """Return the size of the first sound image. The others' damage is reported when their rows are read."""
    for file in files[:-1]:
        with contextlib.suppress(DamagedFileError):
            return image_size(file)
    return image_size(files[-1]) if files else None


class _BopCapture(Capture):
    def __init__(self, run: _BopRun, frame: Frame) -> None:
        self._run, self._frame, self._size = run, frame, frame.size
        self._place: _Place = frame.place
        self._folder = inside(run.root, self._place.scene.folder)
        self._known_overlay: Overlay | None = None

    def image_file(self) -> Location | None:
        file = self._folder / str(self._place.image)
        return None if is_tiff(file) else file

    def rgb(self) -> LazyTensor:
        def load() -> Array:
            pixels = values.samples(self._folder / str(self._place.image), self._size, ["uint8"], [1, 3])
            return np.broadcast_to(pixels, (*pixels.shape[:2], 3))

        return values.tensor(kinds.RGB, self._size, load)

    def depth(self) -> LazyTensor:
        return values.tensor(kinds.DEPTH, self._size, lambda: self._millimetres() / _MILLIMETRES)

    def instance(self) -> LazyTensor:
        return values.tensor(kinds.INSTANCE, self._size, lambda: self._overlay().ids())

    def hierarchy(self) -> list[Record]:
        return self._overlay().hierarchy

    def camera(self) -> Record:
        with self._reading("scene_camera"):
            entry, extrinsics = self._camera_entry(), None
            rotation, shift = entry.optional("cam_R_w2c", _MATRIX), entry.optional("cam_t_w2c", fields.VECTOR3)
            if rotation and shift and self._run.unit:
                rotation = values.checked_rotation(np.reshape(rotation, (3, 3)), entry.place_of("cam_R_w2c"))
                extrinsics = Extrinsics.from_world(rotation, np.multiply(shift, self._run.unit / _MILLIMETRES), OPENCV)
            return values.camera(self._size, opencv_intrinsics(entry.required("cam_K", _FINITE_MATRIX)), extrinsics)

    def instances(self) -> list[Record]:
        pairs = zip(self._objects(), self._counts(), strict=True)
        return [each | {"visible_pixels": count} for each, count in pairs if count != 0]

    def boxes2d(self) -> list[Record]:
        boxes = self._field("scene_gt_info", "bbox_visib", _BOX)
        shown = [at for at, count in enumerate(self._counts()) if count != 0 and min(boxes[at][2:]) >= 0]
        listed = self._objects()
        # BOP's sizes are the last pixel less the first.
        return values.with_boxes2d([listed[at] for at in shown], (np.add(boxes[at], [0, 0, 1, 1]) for at in shown))

    def boxes3d(self) -> list[Record]:
        axes = np.reshape(self._field("scene_gt", "cam_R_m2c", _MATRIX), (-1, 3, 3)).mT
        listed, stated = self._objects(), self._field("scene_gt", "box_size", fields.VECTOR3, is_optional=True)
        models = [
            [*np.divide(size, -2), *size] if size else self._run.models.get(each["label_id"])
            for each, size in zip(listed, stated, strict=True)
        ]
        lowest, sizes = np.hsplit(np.reshape([each or [0] * 6 for each in models], (-1, 6)) / _MILLIMETRES, 2)
        centres = ((lowest + sizes / 2)[:, None] @ axes)[:, 0] + self.origins() * self._run.unit / _MILLIMETRES
        boxes = values.with_boxes3d(listed, values.IN_OPENCV_CAMERA.boxes(centres, axes, sizes))
        return [box if model else box | {"size": None} for box, model in zip(boxes, models, strict=True)]

    def occlusion(self) -> list[Record]:
        shares = self._field("scene_gt_info", "visib_fract", fields.NUMBER)
        return [{"instance_id": id_, "percent_visible": each} for id_, each in zip(self._ids(), shares, strict=True)]

    def metrics(self) -> list[Record]:
        if self._frame.step not in self._run.table(self._place.scene, "scene_gt_info"):
            return []
        types = dict.fromkeys(("px_count_all", "px_count_valid", "px_count_visib"), fields.NATURAL)
        types["bbox_obj"] = _BOX
        found = {key: self._field("scene_gt_info", key, each, is_optional=True) for key, each in types.items()}
        by_id = {
            id_: {key: own[at] for key, own in found.items() if own[at] is not None}
            for at, id_ in enumerate(self._ids())
        }
        return [values.object_metric("bop", by_id)]

    def origins(self) -> Array:
        """Return each object's translation, as it is stated."""
        return np.reshape(self._field("scene_gt", "cam_t_m2c", fields.VECTOR3), (-1, 3))

    def object_depths(self) -> Array:
        """Return the median depth of each object's pixels in millimetres, or 0 if that is not known."""
        if not {"depth", "instance"} <= self._frame.columns:
            return np.zeros(len(self._ids()))
        depth = self._millimetres()
        return np.array([np.median(depth[mask]) if mask.any() else 0 for mask in self._masks()])

    def _reading(self, stem: str) -> contextlib.AbstractContextManager[None]:
        return reading(self._run.path(self._place.scene, stem, ".json"))

    def _camera_entry(self) -> Node:
        return Node(self._run.table(self._place.scene, "scene_camera").get(self._frame.step), str(self._frame.step))

    def _field(self, stem: str, key: str, value_type: fields.ValueType, is_optional: bool = False) -> list[Any]:
        """Return a field of each object in one of the scene's files."""
        with self._reading(stem):
            entries = Objects(self._run.table(self._place.scene, stem).get(self._frame.step), str(self._frame.step))
            return (entries.optional if is_optional else entries.required)(key, value_type)

    def _ids(self) -> list[int]:
        stated = self._field("scene_gt", "instance_id", fields.INTEGER, is_optional=True)
        are_usable = self._run.is_export and len(set(stated) - {None}) == len(stated)
        return stated if are_usable else list(range(1, len(stated) + 1))

    def _objects(self) -> list[Record]:
        return values.objects(self._ids(), self._field("scene_gt", "obj_id", fields.NATURAL), self._run.labels)

    def _counts(self) -> list[int | None]:
        if self._frame.step not in self._run.table(self._place.scene, "scene_gt_info"):
            return [None] * len(self._ids())
        return self._field("scene_gt_info", "px_count_visib", fields.NATURAL, is_optional=True)

    def _masks(self) -> Iterator[Array]:
        """Yield for each object which pixels show it."""
        assert self._size
        for index, count in enumerate(self._counts()):
            if count == 0:
                yield np.zeros(self._size, bool)
            else:
                file = self._run.mask_file(self._place.scene, self._frame.step, index)
                yield values.samples(file, self._size, ["uint8"], [1, 3, 4])[..., 0] > 0

    def _overlay(self) -> Overlay:
        assert self._size
        if self._known_overlay is None:
            edges = map(run_lengths.of_pixels, self._masks())
            self._known_overlay = Overlay(self._size, dict(zip(self._ids(), edges, strict=True)))
        return self._known_overlay

    def _millimetres(self) -> Array:
        with self._reading("scene_camera"):
            scale = self._camera_entry().required("depth_scale", values.POSITIVE)
        levels = values.samples(self._folder / str(self._place.depth), self._size, ["uint16"], [1])[..., 0]
        # BlenderProc writes empty space, and whatever is too far for the scale, as the highest level.
        return np.asarray(values.distances(levels, MOST_16_BITS) * scale)
