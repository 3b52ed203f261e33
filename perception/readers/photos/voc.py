"""The reader of Pascal VOC: boxes in XML, lists of splits, and masks of palette indices."""

import functools
import itertools
import math
import posixpath
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence, Set
from typing import Any, NamedTuple
from xml.etree.ElementTree import Element

import numpy as np
import pyarrow as pa

from gtpipe.perception.codecs.decoders import Size, checked_size
from gtpipe.perception.io.limits import MAX_IMAGE_BYTES, MAX_JSON_BYTES
from gtpipe.perception.io.locations import absolute, is_file, is_folder
from gtpipe.perception.io.source_files import Damage, read_bytes, reading
from gtpipe.perception.io.text_files import read_text, read_xml
from gtpipe.perception.labels.objects import Objects
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import IGNORED
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.schema import Column, LabelTable
from gtpipe.perception.model.tensor_column import LazyTensor
from gtpipe.perception.readers.base import Reader, ReadOptions, Scope
from gtpipe.perception.readers.common.class_names import class_name
from gtpipe.perception.readers.photos import files
from gtpipe.perception.readers.photos.labelled import OBJECT_FIELDS, LabelledPhotos, as_kind
from gtpipe.perception.readers.photos.survey import IN_TWO_SPLITS, MISSING_IMAGES, SWAPPED_CORNERS, Photo, Survey

_ROOT_TAG = re.compile(rb"<annotation[\s>]")
_SNIFFED = 3
_MASK_FOLDERS = {kinds.INSTANCE: "SegmentationObject", kinds.SEMANTIC: "SegmentationClass"}
_CLASS_LISTS = "labelmap.txt", "class_names.txt", "classes.txt", "labels.txt"
_NO_CLASSES = "background", "_background_", "__background__", "__ignore__"
_VOID = 255
_FLAGS = "difficult", "truncated", "occluded"
_CORNERS = "xmin", "ymin", "xmax", "ymax"
_FIELDS = pa.schema([*OBJECT_FIELDS, *(pa.field(name, pa.bool_()) for name in _FLAGS), pa.field("pose", pa.string())])
_CHALLENGE_CLASSES = (
    *("aeroplane", "bicycle", "bird", "boat", "bottle", "bus", "car", "cat", "chair", "cow", "diningtable", "dog"),
    *("horse", "motorbike", "person", "pottedplant", "sheep", "sofa", "train", "tvmonitor"),
)


class _Object(NamedTuple):
    name: str
    corners: list[float]
    polygon: list[tuple[float, float]]
    attributes: tuple[Any, ...]


class _Annotation(NamedTuple):
    filename: str
    size: Size | None
    objects: list[_Object]
    parts: int


class _Folder(NamedTuple):
    """A folder of XML files: `holder/below`, where the holder is `part` or its `Annotations`."""

    part: str
    """The folder of a split, or "" for the root."""
    holder: str
    below: str


class _Row(NamedTuple):
    photo: Photo
    part: str
    stem: str
    """What lists and masks call it by."""
    annotation: _Annotation | None


class VocReader(Reader):
    """A folder with XML files: in `Annotations`, beside the images, or in a folder for each split."""

    looks_for = "Pascal VOC (XML files of annotations)"
    scope = Scope.SOLE
    takes_images = True

    def find(self, path: Location) -> list[Location]:
        return [path] if is_folder(path) and any(_holders(path)) else []

    def open(self, path: Location, options: ReadOptions) -> Source:
        path = absolute(path)
        return _Dataset(Survey(path.parent if path.name.casefold() in files.LABEL_FOLDERS else path, options)).source()


def _holders(root: Location) -> Iterator[_Folder]:
    """Yield the topmost folders of annotations."""
    for part in ("", *files.split_folders(root)):
        if _are_annotations(root / part, files.with_suffix(root / part, ".xml")):
            yield _Folder(part, part, "")
        for folder in files.named(root / part, files.subfolders(root / part), *files.LABEL_FOLDERS):
            if _are_annotations(folder, filter(is_xml, files.Folders().walk(folder))):
                yield _Folder(part, _joined(part, folder.name), "")


def _are_annotations(folder: Location, xmls: Iterable[str]) -> bool:
    sample = (folder / name for name in itertools.islice(xmls, _SNIFFED))
    return any(is_file(file) and _ROOT_TAG.search(files.start_of(file)) for file in sample)


def is_xml(name: str) -> bool:
    return name.casefold().endswith(".xml")


def _joined(*paths: str) -> str:
    return "/".join(filter(None, paths))


def _annotation(file: Location) -> _Annotation:
    with reading(file):
        root = read_xml(file)
        if root.tag != "annotation":
            raise Damage(f"its root is <{root.tag:.80}>, not <annotation>")
        sides = [_number(root, path) if _text(root, path) else 0 for path in ("size/height", "size/width")]
        size = checked_size((int(sides[0]), int(sides[1])), "its size") if all(sides) else None
        objects = [_object(each, place) for place, each in enumerate(root.findall("object"), 1)]
        return _Annotation(_text(root, "filename"), size, objects, len(root.findall("object/part")))


def _object(element: Element, place: int) -> _Object:
    try:
        if not (name := class_name(_text(element, "name"))):
            raise Damage("has no <name>")
        corners = [_number(element, f"bndbox/{corner}") for corner in _CORNERS]
        # Roboflow's addition to the format.
        vertices = range(1, sum(each.tag.startswith("x") for each in element.findall("polygon/*")) + 1)
        polygon = [(_number(element, f"polygon/x{at}"), _number(element, f"polygon/y{at}")) for at in vertices]
    except Damage as damage:
        raise Damage(f"its object {place}: {damage}") from None
    flags = ({"0": False, "1": True, "false": False, "true": True}.get(_text(element, f).casefold()) for f in _FLAGS)
    return _Object(name, corners, polygon if len(polygon) > 2 else [], (*flags, _text(element, "pose") or None))


def _text(element: Element, path: str) -> str:
    return (element.findtext(path) or "").strip()


def _number(element: Element, path: str) -> float:
    try:
        if math.isfinite(number := float(_text(element, path))):
            return number
    except ValueError:
        pass
    raise Damage(f"<{path}> is {_text(element, path)!r:.40}, not a number")


class _Dataset:
    """Pairs the XML files with their images, splits and masks."""

    def __init__(self, survey: Survey) -> None:
        self._survey, self._folders, self._root = survey, survey.folders, survey.root
        self._top = survey.options.images or survey.root

    def source(self) -> Source:
        survey, rows = self._survey, list(self._rows())
        listed = self._listed_splits({row.stem.casefold() for row in rows})
        photos = [row.photo._replace(split=listed.get(row.stem.casefold(), row.photo.split)) for row in rows]
        annotations = [row.annotation.objects if row.annotation else [] for row in rows]
        if parts := sum(row.annotation.parts for row in rows if row.annotation):
            survey.notes.append(f"{parts:,} boxes of parts, such as a person's head, were left out.")
        masks = {kind: self._masks(folder, rows) for kind, folder in _MASK_FOLDERS.items()}
        masks = {kind: found for kind, found in masks.items() if any(found)}
        seen = sorted({each.name for own in annotations for each in own})
        labels, label_table = self._stated_classes(seen, kinds.SEMANTIC in masks), LabelTable.PINNED
        if not labels:
            label_table = LabelTable.SEEN
            survey.notes.append("classes are numbered in the order of their names. Fix the numbers with `classes=`.")
            if masks.pop(kinds.SEMANTIC, None):
                problem = "nothing names the indices of SegmentationClass, so it was left out"
                survey.warnings.add(problem, f"looked for {_CLASS_LISTS[0]}")
        labels |= dict(enumerate((name for name in seen if name not in labels.values()), max(labels, default=0) + 1))
        table = self._table(photos, annotations, labels, with_polygons=kinds.INSTANCE not in masks)
        source = _VocSource(survey, photos, table, labels, label_table)
        source.add_masks(masks)
        return source

    def _label_folders(self) -> dict[str, _Folder]:
        """The folder of each XML file."""
        found: dict[str, _Folder] = {}
        for top in _holders(self._root):
            xmls = filter(is_xml, self._folders.walk(self._root, top.holder))
            for path, own in itertools.groupby(xmls, posixpath.dirname):
                if _are_annotations(self._root, names := list(own)) or top.holder != top.part:
                    found |= dict.fromkeys(names, top._replace(below=path.removeprefix(top.holder).lstrip("/")))
        return found

    def _rows(self) -> Iterator[_Row]:
        survey, find, folders = self._survey, self._folders.find_image, self._label_folders()
        images = {folder: self._image_folder(folder) for folder in dict.fromkeys(folders.values())}
        namesakes = {xml: find(self._top, _joined(images[folder], _stem(xml))) for xml, folder in folders.items()}
        # Of `a.xml` and `a.jpg.xml`, the one with the usual name counts.
        owners = {namesakes[xml]: xml for xml in sorted(folders, key=len, reverse=True)}
        for xml in (spare := {xml: None for xml, name in namesakes.items() if name and owners[name] != xml}):
            survey.warnings.add("XML files were left out, since their images have another", xml)

        def read(xml: str) -> tuple[_Annotation, str | None, Size | None]:
            annotation = _annotation(self._root / xml)
            filename = annotation.filename.replace("\\", "/").rpartition("/")[2]
            stated = find(self._top, posixpath.join(images[folders[xml]], filename))
            # <filename> goes stale when files are renamed, so it counts only where the XML's own name finds nothing.
            name = namesakes[xml] or (None if stated in owners else stated)
            return annotation, name, annotation.size or (survey.size_of(self._top / name) if name else None)

        used = set(owners)
        for xml, (annotation, name, size) in survey.read_all(read, [xml for xml in folders if xml not in spare]):
            stem, split = _joined(folders[xml].below, _without_image_suffix(_stem(xml))), files.split_of_path(xml)
            if name is None or (name in used and name != namesakes[xml]):
                name = None
                survey.warnings.add(MISSING_IMAGES, f"looked for {stem}")
            used.add(name)
            if size:
                photo = Photo(self._top if name else None, name or f"{stem}.jpg", size, split, self._root / xml)
                yield _Row(photo, folders[xml].part, stem, annotation)
        beside = {name: folder for folder, path in images.items() for name in self._folders.files(self._top, path)}
        others = [name for name in beside if files.is_image(name) and name not in used]
        for name, size in survey.read_all(lambda name: survey.size_of(self._top / name), others):
            survey.warnings.add("images have no XML file, so their objects are unknown", name)
            part, _, below = beside[name]
            photo = Photo(self._top, name, size, files.split_of_path(f"{part}/{name}"))
            yield _Row(photo, part, _joined(below, _stem(name)), None)

    def _image_folder(self, labels: _Folder) -> str:
        """The first of the usual places that has images. The subfolders of the XML files are those of the images."""
        tops = [*(_joined(labels.part, name) for name in files.IMAGE_FOLDERS), labels.holder, labels.part]
        paths = [_joined(top, labels.below) for top in tops] + (tops if files.split_of_folder(labels.below) else [])
        for found in (self._folders.find(self._top, path) if path else "" for path in paths):
            if found is not None and any(map(files.is_image, self._folders.files(self._top, found))):
                return found
        return labels.below

    def _listed_splits(self, stems: Set[str]) -> dict[str, str]:
        """The split of each stem in the lists of ImageSets. `trainval` counts for those that no other list has."""
        splits: dict[str, str] = {}
        # A list may leave out the subfolder of a name that only one has.
        counts = Counter(map(posixpath.basename, stems))
        meant = {bare: stem for stem in stems if counts[bare := posixpath.basename(stem)] == 1}
        meant |= {stem: stem for stem in stems}
        paths = (self._folders.find(self._root, path) for path in ("ImageSets/Main", "ImageSets/Segmentation"))
        folder = next(filter(None, paths), None)
        for word, split in (files.SPLITS | {"trainval": "train"}).items() if folder else ():
            if name := self._folders.find(self._root, f"{folder}/{word}.txt"):
                with reading(self._root / name):
                    lines = read_text(self._root / name, MAX_JSON_BYTES).casefold().splitlines()
                for line in map(str.strip, lines):
                    stem = next(filter(None, map(meant.get, files.tails(_without_image_suffix(line)))), None)
                    if stem and splits.setdefault(stem, split) != split and word != "trainval":
                        self._survey.warnings.add(IN_TWO_SPLITS, stem)
        return splits

    def _masks(self, folder: str, rows: Sequence[_Row]) -> list[Location | None]:
        """Each row's file in a folder of masks: that of its split, or else the root's."""
        find = functools.partial(self._folders.find, self._root)
        tops = {part: find(_joined(part, folder)) or find(folder) for part in {row.part for row in rows}}
        names = [find(f"{top}/{row.stem}.png") if (top := tops[row.part]) else None for row in rows]
        present = {name for top in tops.values() if top for name in self._folders.walk(self._root, top)}
        for name in sorted(filter(files.is_image, present.difference(names))):
            self._survey.warnings.add("masks are not PNG or have no image, and were left out", name)
        return [self._root / name if name else None for name in names]

    def _stated_classes(self, seen: Sequence[str], has_class_masks: bool) -> dict[int, str]:
        """The classes by their indices in the masks: from an export's summary, a list of names, or the challenge."""
        pairs = ((each.get("id"), each.get("name")) for each in self._survey.export.listed("classes", dict))
        if exported := {id_: name for id_, name in pairs if type(id_) is int and 0 < id_ < 2**30 and type(name) is str}:
            return exported
        if listed := next(filter(None, (self._folders.find(self._root, name) for name in _CLASS_LISTS)), None):
            with reading(self._root / listed):
                lines = [line for line in read_text(self._root / listed).splitlines() if not line.startswith("#")]
            # CVAT follows each name with its colour.
            names = (class_name(re.sub(r":\d+,\d+,\d+:.*", "", line)) for line in lines)
            return dict(enumerate((name for name in names if name and name.casefold() not in _NO_CLASSES), 1))
        is_challenge = set(seen) <= set(_CHALLENGE_CLASSES) and (
            len(seen) == len(_CHALLENGE_CLASSES) or has_class_masks
        )
        return dict(enumerate(_CHALLENGE_CLASSES, 1)) if is_challenge else {}

    def _table(
        self,
        photos: Sequence[Photo],
        annotations: Sequence[list[_Object]],
        labels: Mapping[int, str],
        with_polygons: bool,
    ) -> pa.Table:
        ids = {name: id_ for id_, name in labels.items()}
        objects = [(place, each) for place, own in enumerate(annotations) for each in own]
        low, high = np.hsplit(np.reshape([each.corners for _, each in objects], (-1, 4)), 2)
        for at in np.flatnonzero((high < low).any(axis=1)):
            self._survey.warnings.add(SWAPPED_CORNERS, photos[objects[at][0]].name)
        low, high = np.minimum(low, high), np.maximum(low, high)
        if not (low == 0).any():
            low, to_centre = low - 1, -0.5
        else:
            # Where a maximum reaches the image's size, the numbers are the pixels' edges.
            is_inclusive = (high < np.reshape([photos[place].size[::-1] for place, _ in objects], (-1, 2))).all()
            high, to_centre = high + is_inclusive, is_inclusive / 2
            self._survey.notes.append("a box has a minimum of 0, so all pixels were taken to count from 0, not from 1.")
        boxes = np.hstack([low, high - low]).tolist()
        polygons = (each.polygon if with_polygons else [] for _, each in objects)
        shapes = (np.add(polygon, to_centre).tobytes() if polygon else None for polygon in polygons)
        rows = [
            (place, ids[each.name], *box, shape, None, *each.attributes)
            for (place, each), box, shape in zip(objects, boxes, shapes, strict=True)
        ]
        return pa.Table.from_struct_array(pa.array(rows, pa.struct(_FIELDS)))


def _stem(name: str) -> str:
    return files.stem_of(posixpath.basename(name))


def _without_image_suffix(name: str) -> str:
    return files.stem_of(name) if files.is_image(name) else name


class _VocSource(LabelledPhotos):
    format = "voc"

    def add_masks(self, masks: Mapping[kinds.Kind, Sequence[Location | None]]) -> None:
        """Add the columns of masks, from each photo's file for each kind."""
        self._mask_files = masks
        self._add_columns(self._mask_columns() if kinds.INSTANCE in masks else [])
        self._add_columns([self._labelled(kinds.SEMANTIC)] if kinds.SEMANTIC in masks else [])

    def _labels(self, places: Array, columns: Sequence[Column]) -> dict[str, Any]:
        files_of = {**self._mask_files, kinds.INSTANCES: self._mask_files.get(kinds.INSTANCE, ())}
        painted = [column for column in columns if files_of.get(column.kind)]
        values = super()._labels(places, [column for column in columns if column not in painted])
        objects = self._objects_of(places)
        for column in painted:
            paths = [files_of[column.kind][at] for at in places]
            if column.kind == kinds.INSTANCES:
                is_null = objects.is_null | np.array([path is None for path in paths], bool)
                listed = objects.take(~is_null[objects.owners])
                values[column.name] = as_kind(Objects(listed.items, listed.offsets, is_null), column.kind)
                continue
            values[column.name] = []
            for row, path in enumerate(paths):
                own = objects.ids[objects.offsets[row] : objects.offsets[row + 1]].tolist()
                ids = dict(enumerate(own, 1)) if column.kind == kinds.INSTANCE else {id_: id_ for id_ in column.labels}
                values[column.name].append(path and _mask(path, self._photos[places[row]].size, ids))
        return values


def _mask(path: Location, size: Size, ids: Mapping[int, int]) -> LazyTensor:
    """A mask whose indices stand for these ids. The void, and an index that stands for none, is to be ignored."""

    def load() -> Array:
        from gtpipe.perception.codecs.photos import decode_indices  # Pillow is slow to import

        table = np.array([0, *(ids.get(index, IGNORED) for index in range(1, _VOID)), IGNORED], np.int32)
        with reading(path):
            return np.asarray(table[decode_indices(read_bytes(path, MAX_IMAGE_BYTES), size)])

    return LazyTensor.loading(size, load)
