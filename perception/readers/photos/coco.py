"""The reader of COCO's JSON: boxes, polygons, RLE, crowds and keypoints."""

import codecs
import contextlib
import itertools
import posixpath
import re
from collections import Counter
from collections.abc import Sequence
from operator import attrgetter
from typing import Any

import msgspec
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gtpipe.errors import DataError
from gtpipe.perception.codecs.decoders import Size, checked_size
from gtpipe.perception.io.limits import MAX_JOINTS, MAX_JSON_BYTES
from gtpipe.perception.io.locations import absolute, is_file, is_folder, size_of
from gtpipe.perception.io.source_files import Damage, DamagedFileError, read_bytes, read_json, reading
from gtpipe.perception.labels import run_lengths
from gtpipe.perception.labels.objects import BOX_FIELDS
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.base import Reader, ReadOptions, Scope
from gtpipe.perception.readers.common.class_names import class_name
from gtpipe.perception.readers.photos import files, voc, yolo
from gtpipe.perception.readers.photos.labelled import OBJECT_FIELDS, LabelledPhotos, numbered_joints, template_of
from gtpipe.perception.readers.photos.survey import IN_TWO_SPLITS, MISSING_IMAGES, Photo, Survey

_ANNOTATIONS = "annotations"
_LIKELY_NAME = re.compile("coco|instances|annotations", re.IGNORECASE)
_USUAL_NAME = re.compile(r"instances(_\w+)?\.json|.*\.coco\.json", re.IGNORECASE)
_TOP_KEY = re.compile(rb'"(images|annotations|categories)"\s*:\s*\[')
_INNER_KEY = re.compile(
    rb'"(file_name|image_id|category_id|segmentation)"\s*:|"categories"\s*:\s*\[\s*\{\s*"(id|name)"'
)
# In a folder with more JSON files, each is likely to label one image. Only those with a likely name are looked into.
_MOST_SNIFFED = 16
_SAMPLED_NAMES = 20
_NO_BOX = (np.nan,) * 4
_JOINED_AT_ONCE = 10_000
_LEFT_OUT, _NO_IMAGE, _UNMATCHED = -1, -2, -3
_OTHER_FORMATS = (
    ("YOLO", yolo.YoloReader(), yolo.is_label_file, "a data.yaml"),
    ("Pascal VOC", voc.VocReader(), voc.is_xml, "the folder of XML files"),
)


class _Image(msgspec.Struct, gc=False):
    id: int | str
    file_name: str
    width: int | None = None
    height: int | None = None


class _Annotation(msgspec.Struct, gc=False):
    image_id: int | str
    category_id: int | str
    bbox: tuple[float, ...] | None = None
    iscrowd: int | bool | None = None
    # Most of a file's bytes. They are parsed when a row is read.
    segmentation: msgspec.Raw = msgspec.Raw()
    keypoints: msgspec.Raw = msgspec.Raw()


class _Category(msgspec.Struct):
    id: int
    name: str | int
    supercategory: Any = None
    keypoints: list[str | int] | None = None
    skeleton: list[tuple[int, int]] | None = None


class _Document(msgspec.Struct):
    images: list[_Image]
    categories: list[_Category]
    annotations: list[_Annotation] | None = None


class _Rle(msgspec.Struct):
    size: tuple[int, int]
    counts: list[int] | str


_document = msgspec.json.Decoder(_Document, strict=False).decode
_segmentation = msgspec.json.Decoder(list[list[float] | float] | _Rle, strict=False).decode
_keypoints = msgspec.json.Decoder(list[float | list[float]], strict=False).decode


class CocoReader(Reader):
    """A COCO file, or a folder that has some, perhaps in `annotations` or in a folder for each split."""

    looks_for = "a COCO file (JSON with images and categories)"
    scope = Scope.SOLE
    takes_images = True

    def find(self, path: Location) -> list[Location]:
        return [path] if _label_files(path) else []

    def open(self, path: Location, options: ReadOptions) -> Source:
        path = absolute(path)
        folder, found = path if is_folder(path) else path.parent, _label_files(path)
        survey = Survey(_dataset_folder(folder), options)
        # COCO's own download labels the same images again, in files for other tasks.
        chosen = [file for file in found if file.name.casefold().startswith("instances")] or found
        if others := [file.name for file in found if file not in chosen]:
            survey.notes.append(f"only the files of instances were read. To read {others[0]}, give it as the source.")
        survey.files += chosen
        reading_all = _Files(survey)
        for file in sorted(chosen, key=lambda file: (*files.USUAL_SPLITS, None).index(_split_of(file))):
            with reading(file):
                reading_all.add(file)
        source = reading_all.source()
        if is_folder(path):
            _refuse_partial_copy(path, survey, chosen[0], len(source))
        return source


def _refuse_partial_copy(folder: Location, survey: Survey, file: Location, count: int) -> None:
    """Raise if another format labels more of the folder's images. Users often convert only `val`, to score it."""
    for title, reader, is_label_file, remedy in _OTHER_FORMATS:
        if not reader.find(folder):
            continue
        names = list(map(posixpath.basename, survey.folders.walk(folder)))
        images = Counter(
            each.casefold() for name in names if files.is_image(name) for each in (name, files.stem_of(name))
        )
        labels = Counter(files.stem_of(name).casefold() for name in names if is_label_file(name))
        # A file counts only with an image of its own, which a note or a saved prediction lacks.
        if (labelled := (images & labels).total()) > count:
            raise DataError(
                f"{folder} has {labelled:,} images with labels of {title}, but COCO's labels cover only "
                f"{count:,}. Give the labels that you mean as the source: {remedy}, or {file}."
            )


def _label_files(path: Location) -> list[Location]:
    if not is_folder(path):
        return [path] if path.suffix.casefold() == ".json" and _is_coco(path) else []
    parts = [path, *(path / name for name in files.split_folders(path))]
    holders = (each for part in parts for each in (part, *files.named(part, files.subfolders(part), _ANNOTATIONS)))
    found: list[Location] = []
    for folder in holders:
        names = files.with_suffix(folder, ".json")
        names = names if len(names) <= _MOST_SNIFFED else list(filter(_LIKELY_NAME.search, names))[:_MOST_SNIFFED]
        found += filter(_is_coco, (folder / name for name in names))
    return found


def _is_coco(file: Location) -> bool:
    """Whether a JSON file is named or starts as COCO's are. A damaged one is found, and fails when it is opened."""
    if not is_file(file) or _USUAL_NAME.fullmatch(file.name):
        return is_file(file)
    start = files.start_of(file)
    if b'"images"' not in start and size_of(file) <= files.SNIFFED_BYTES:  # Label Studio lists YOLO's classes so
        return False
    return bool(_TOP_KEY.search(start) and _INNER_KEY.search(start)) and not file.name.startswith("captions")


def _split_of(file: Location) -> str | None:
    words = {files.SPLITS[word] for word in re.findall("[a-z]+", file.stem.casefold()) if word in files.SPLITS}
    return words.pop() if len(words) == 1 else files.split_of_folder(_dataset_folder(file.parent).name)


def _dataset_folder(folder: Location) -> Location:
    return folder.parent if folder.name.casefold() == _ANNOTATIONS else folder


def _parsed(file: Location) -> _Document:
    try:
        try:
            return _document(read_bytes(file, MAX_JSON_BYTES).removeprefix(codecs.BOM_UTF8))
        except msgspec.ValidationError:
            raise
        except (msgspec.DecodeError, UnicodeDecodeError, RecursionError):
            # Python's parser reads NaN and UTF-16, and says on which line a file is damaged.
            return _document(msgspec.json.encode(read_json(file)))
    except (msgspec.ValidationError, UnicodeEncodeError) as error:
        if file.name.startswith("panoptic"):
            raise DataError(f"{file} has panoptic segments, which are not read. Give a file of instances.") from None
        raise Damage(f"it is not as COCO defines it: {error}") from None


class _Files:
    """Gathers the photos, objects, classes and joints of some files."""

    def __init__(self, survey: Survey) -> None:
        self._survey = survey
        self._photos: list[Photo] = []
        self._image_ids: list[int | str] = []
        self._objects: list[pa.Table] = []
        self._labels: dict[int, str] = {}
        self._joints: dict[str, int] = {}
        self._bones: dict[tuple[int, int], None] = {}
        self._joints_of: dict[int, list[int]] = {}
        self._claims: dict[tuple[Location, str], tuple[Location, str]] = {}

    def add(self, file: Location) -> None:
        try:
            with reading(file):
                document = _parsed(file)
        except DamagedFileError as error:
            self._survey.skip(error)
            return
        places = self._add_images(file, document)
        annotations, count = document.annotations or [], len(document.annotations or ())
        owners = _looked_up(list(map(attrgetter("image_id"), annotations)), places, _NO_IMAGE)
        categories = list(map(attrgetter("category_id"), annotations))
        label_ids = _looked_up(categories, self._add_classes(file, document.categories, set(categories)), 0)
        boxes = [each.bbox or _NO_BOX for each in annotations]
        if set(map(len, boxes)) - {len(BOX_FIELDS)}:
            place = next(place for place, box in enumerate(boxes) if len(box) != len(BOX_FIELDS))
            raise Damage(f"annotations[{place}].bbox has {len(boxes[place])} numbers, not x, y, width and height")
        numbers = np.fromiter(itertools.chain.from_iterable(boxes), np.float64, len(BOX_FIELDS) * count)
        del boxes, categories
        columns = {
            "photo": owners,
            "label_id": label_ids.astype(np.int32),
            "shape": _with_numbers(list(map(attrgetter("segmentation"), annotations)), "[0-9]"),
            "joints": _with_numbers(list(map(attrgetter("keypoints"), annotations)), "[1-9]"),
            "crowd": np.fromiter(map(attrgetter("iscrowd"), annotations), bool, count),
        }
        del document, annotations
        fields = np.ascontiguousarray(numbers.reshape(-1, len(BOX_FIELDS)).T)
        self._measure_boxless(fields, owners, columns["shape"])
        for place in np.flatnonzero(owners == _NO_IMAGE).tolist():
            problem = "annotations name an image that is not listed, and were left out"
            self._survey.warnings.add(problem, f"annotations[{place}] of {file.name}")
        table = pa.table(columns | dict(zip(BOX_FIELDS, fields, strict=True)))
        self._objects.append(table if (owners >= 0).all() else table.filter(owners >= 0))

    def source(self) -> Source:
        objects = pa.concat_tables(self._objects or [OBJECT_FIELDS.empty_table()])
        posed = objects.select(["label_id", "joints"]).drop_null()
        for label_id in sorted(set(pc.unique(posed["label_id"]).to_pylist()) - self._joints_of.keys()):
            first = posed["joints"][pc.index(posed["label_id"], label_id).as_py()].as_py()
            with reading(self._survey.files[0]):
                self._add_joints(label_id, numbered_joints(len(_points_in(first))), [])
        are_numbers = all(type(each) is int and abs(each) < 2**63 for each in self._image_ids)
        image_ids = pa.array(self._image_ids if are_numbers else map(str, self._image_ids))
        template = template_of(list(self._joints), list(self._bones)) if self._joints else None
        source = _CocoSource(
            self._survey, self._photos, objects, self._labels, template=template, columns={"image_id": image_ids}
        )
        source.joints_of, source.joint_count = self._joints_of, len(self._joints)
        return source

    def _add_images(self, file: Location, document: _Document) -> dict[int | str, int]:
        """Add a file's photos. Returns the place of each by its id, or _LEFT_OUT."""
        survey, split, labels = self._survey, _split_of(file), None if document.annotations is None else file
        folder = self._image_folder(file, [image.file_name for image in document.images])
        places: dict[int | str, int] = dict.fromkeys((image.id for image in document.images), _LEFT_OUT)
        if len(places) < len(document.images):
            [(repeated, _)] = Counter(image.id for image in document.images).most_common(1)
            raise Damage(f"several images have the id {repeated!r:.80}, so nothing says whose the annotations are")
        wanted = []
        for image in document.images:
            name = self._found(folder, image.file_name)
            if name is None:
                survey.warnings.add(MISSING_IMAGES, f"looked for {image.file_name}")
            if (image.width and image.height) if name is None else self._claim(file, folder, name, image.file_name):
                wanted.append((image, name))

        def image_size(found: tuple[_Image, str | None]) -> Size:
            image, name = found
            if image.width and image.height:
                return checked_size((image.height, image.width), image.file_name)
            return survey.size_of(folder / str(name))

        for (image, name), size in survey.read_all(image_size, wanted):
            places[image.id] = len(self._photos)
            shown = name or image.file_name.replace("\\", "/").rpartition("/")[2]
            self._photos.append(Photo(folder if name else None, shown, size, split, labels))
            self._image_ids.append(image.id)
        return places

    def _found(self, folder: Location, typed: str) -> str | None:
        find = self._survey.folders.find_image
        if "/" not in typed and "\\" not in typed:
            return find(folder, typed)
        return next(filter(None, (find(folder, tail) for tail in files.tails(typed))), None)

    def _claim(self, file: Location, folder: Location, name: str, typed: str) -> bool:
        """Note that a file labels an image. Returns false if another split has it already."""
        first, first_typed = self._claims.setdefault((folder, name), (file, typed))
        if first_typed != typed:
            raise DataError(
                f"{file}: both {first_typed} and {typed} could be {folder / name}. Put the images in the folders that "
                "their names have, and give the folder above those with `images=`."
            )
        if first is not file and _split_of(first) == _split_of(file):
            raise DataError(f"Both {first} and {file} label {name}. Give one of them as the source.")
        if first is not file:
            self._survey.warnings.add(IN_TWO_SPLITS, name)
        return first is file

    def _image_folder(self, file: Location, names: Sequence[str]) -> Location:
        """Choose the one folder that a file's names start from: the first of the usual ones that they fit best."""
        survey = self._survey
        top = survey.options.images or survey.root
        # As in instances_train2017.json, person_keypoints_val.json or valid/_annotations.coco.json.
        words = file.stem.split("_")
        parts = ["_".join(words[start:]) for start in range(len(words))]
        own = _dataset_folder(file.parent)
        parts += [own.name] * bool(_split_of(file))
        parts += [each for each in files.subfolders(top) if files.split_of_folder(each) == (_split_of(file) or "")]
        paths = [path for part in parts if part for path in (part, f"images/{part}", f"{part}/images", f"{part}/data")]
        if own != survey.root:  # an export of CVAT for each split
            paths += [f"{own.name}/images/{part}" for part in parts]
        found = [survey.folders.find(top, path) for path in (*paths, "images", "data", "JPEGImages")]
        folders = [top / path for path in dict.fromkeys(filter(None, found))] + [top]
        folders += [] if survey.options.images else [file.parent]
        sample = names[:: len(names) // _SAMPLED_NAMES + 1]

        def fit(folder: Location) -> int:
            return sum(name.count("/") + 1 for typed in sample if (name := self._found(folder, typed)))

        return max(folders, key=fit)

    def _add_classes(self, file: Location, categories: list[_Category], used: set[int | str]) -> dict[int | str, int]:
        """Add a file's classes, which keep their ids unless an earlier file has them otherwise. Returns the new ids."""
        parents = {each.supercategory for each in categories if type(each.supercategory) is str}
        stated = {str(each.id) for each in categories}
        unstated = sorted(set(map(str, used)) - stated)
        known, ids = {name: id_ for id_, name in self._labels.items()}, dict[int | str, int]()
        for typed in unstated:
            self._survey.warnings.add("categories are not listed, and are named by their id", f"{typed} in {file.name}")
        for category in categories:
            # Roboflow lists the name of the whole project as the category 0.
            is_heading = category.id == 0 and category.supercategory == "none" and category.name in parents
            if is_heading and used.isdisjoint((0, "0")):
                continue
            label_id = ids[category.id] = self._label_id(class_name(str(category.name)), category.id, known)
            if category.keypoints:
                self._add_joints(label_id, list(map(str, category.keypoints)), category.skeleton or [])
        for typed in unstated:
            number = int(typed) if re.fullmatch(r"\d{1,9}", typed) else None
            ids[typed if number is None else number] = self._label_id(f"class_{typed}", number, known)
        return ids

    def _label_id(self, name: str, own: int | None, known: dict[str, int]) -> int:
        if own is not None and not 0 <= own < 2**30:
            raise Damage(f"the category '{name}' has the id {own}, which is not from 0 to {2**30 - 1:,}")
        if name in known and self._labels.get(-1 if own is None else own) != name:
            return known[name]
        is_free = own is not None and self._labels.get(own, name) == name
        label_id = own if own is not None and is_free else max(self._labels, default=0) + 1
        self._labels[label_id] = name
        return label_id

    def _add_joints(self, label_id: int, names: list[str], skeleton: list[tuple[int, int]]) -> None:
        """Add a class's joints. Those of different classes are matched by name."""
        names = names if len(set(names)) == len(names) else numbered_joints(len(names))
        indices = [self._joints.setdefault(name, len(self._joints)) for name in names]
        if len(self._joints) > MAX_JOINTS:
            raise Damage(f"its categories have more than the limit of {MAX_JOINTS:,} joints")
        if self._joints_of.setdefault(label_id, indices) != indices:
            raise Damage(f"the category '{self._labels[label_id]}' has other joints than in another file")
        # COCO counts from 1, and some tools from 0.
        first = int(all(min(bone) > 0 for bone in skeleton))
        bones = [(one - first, other - first) for one, other in skeleton]
        self._bones |= {(indices[a], indices[b]): None for a, b in bones if 0 <= min(a, b) <= max(a, b) < len(indices)}

    def _measure_boxless(self, fields: Array, owners: Array, shapes: pa.Array) -> None:
        """Give each annotation that has a mask and no box the box of its pixels."""
        for place in np.flatnonzero(np.isnan(fields[0]) & np.asarray(shapes.is_valid()) & (owners >= 0)).tolist():
            size = self._photos[owners[place]].size
            with contextlib.suppress(Damage):  # it is raised when the row is read
                if len(edges := edges_in(shapes[place].as_py(), size)):
                    fields[:, place] = run_lengths.box_of(edges, size[0])


def _looked_up(ids: list[int | str], table: dict[int | str, int], otherwise: int) -> Array:
    """Each id's value. Some tools write an id as a string in one list, and as a number in another."""
    found = np.fromiter(map(table.get, ids, itertools.repeat(_UNMATCHED)), np.int64, len(ids))
    if len(unmatched := np.flatnonzero(found == _UNMATCHED)):
        by_text = {str(id_): value for id_, value in table.items()}
        found[unmatched] = [by_text.get(str(ids[place]), otherwise) for place in unmatched.tolist()]
    return found


def _with_numbers(values: list[msgspec.Raw], digits: str) -> pa.Array:
    """JSON values as an Arrow array, with null for those that have none of these digits, such as `[]`."""
    offsets = np.append(0, np.cumsum(np.fromiter(map(len, values), np.int64, len(values))))
    content = bytearray()
    for start in range(0, len(values) if offsets[-1] else 0, _JOINED_AT_ONCE):
        content += b"".join(values[start : start + _JOINED_AT_ONCE])
    buffers = [pa.py_buffer(offsets), pa.py_buffer(content)]
    is_valid = pc.match_substring_regex(pa.Array.from_buffers(pa.large_binary(), len(values), [None, *buffers]), digits)
    return pa.Array.from_buffers(pa.large_binary(), len(values), [is_valid.buffers()[1], *buffers])


def edges_in(segmentation: bytes, size: Size) -> Array:
    """The edges of a segmentation's JSON, which is RLE or polygons. Raises Damage."""
    try:
        shape = _segmentation(segmentation)
        if isinstance(shape, _Rle):
            if shape.size != size:
                raise Damage(f"its RLE is for {shape.size[1]}x{shape.size[0]}, but the image is {size[1]}x{size[0]}")
            is_packed = isinstance(shape.counts, str)
            counts = run_lengths.unpacked_counts(str(shape.counts)) if is_packed else np.array(shape.counts, np.int64)
            return run_lengths.of_counts(counts, size)
        # Some tools leave out the list around a single polygon.
        polygons = [np.reshape(each, (-1, 2)) for each in (shape if isinstance(shape[0], list) else [shape])]
    except (msgspec.DecodeError, ValueError, OverflowError):
        raise Damage("its segmentation is neither RLE nor lists of x and y") from None
    return run_lengths.united([run_lengths.of_coco_polygon(each, size) for each in polygons if len(each) > 2])


def _points_in(keypoints: bytes) -> Array:
    try:
        return np.array(_keypoints(keypoints), np.float64).reshape(-1, 3)
    except (msgspec.DecodeError, ValueError):
        raise Damage("its keypoints are not triples of x, y and a state") from None


class _CocoSource(LabelledPhotos):
    format = "coco"
    joints_of: dict[int, list[int]]
    """For each label id, the indices of its joints in the template."""
    joint_count: int

    def _edges(self, shape: bytes, size: Size) -> Array:
        return edges_in(shape, size)

    def _points(self, joints: bytes, label_id: int) -> Array:
        stated, indices, points = _points_in(joints), self.joints_of[label_id], np.zeros((self.joint_count, 3))
        if len(stated) != len(indices):
            raise Damage(f"it has {len(stated)} keypoints, but its category has {len(indices)}")
        points[indices] = stated
        return points
