"""The reader of YOLO's text files, for Ultralytics' four tasks and for Darknet."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa

from gtpipe.errors import DataError
from gtpipe.perception.codecs.decoders import Size
from gtpipe.perception.io.limits import MAX_JOINTS, MAX_JSON_BYTES
from gtpipe.perception.io.locations import absolute, is_file, is_folder, local_path
from gtpipe.perception.io.source_files import Damage, reading
from gtpipe.perception.io.text_files import parse_yaml, read_text
from gtpipe.perception.labels.classes import MAX_CLASS_NUMBER, PLACEHOLDER
from gtpipe.perception.labels.objects import VISIBLE
from gtpipe.perception.labels.skeletons import PAIRS
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.schema import LabelTable
from gtpipe.perception.readers.base import Reader, ReadOptions, Scope
from gtpipe.perception.readers.common.class_names import class_name
from gtpipe.perception.readers.photos import files
from gtpipe.perception.readers.photos.labelled import OBJECT_FIELDS, LabelledPhotos, numbered_joints, template_of
from gtpipe.perception.readers.photos.survey import IN_TWO_SPLITS, Photo, Survey

_YAML = ".yaml", ".yml"
_USUAL_SETTINGS = "data.yaml", "data.yml", "dataset.yaml", "dataset.yml"
_CLASS_LISTS = ".names", ".labels", "classes.txt"
_NAMES_KEY = re.compile(rb"""(^|[{,\r\xbf\xfe])\s*["']?(names|nc)["']?\s*:""", re.MULTILINE)
_SPLIT_KEY = re.compile(rb"""(^|[{,\r\xbf\xfe])\s*["']?(names|train)["']?\s*:""", re.MULTILINE)
_MOST_SNIFFED = 16
_IMAGES, _LABELS = "images", "labels"
_ABOVE_IMAGES = re.compile(rf"(.*/|){_IMAGES}(/|$)", re.IGNORECASE)
_NO_LABELS = re.compile(rf"(.*classes|labels|(readme|licen[cs]e).*|({'|'.join(files.SPLITS)})(\d{{4}})?)\.txt", re.I)
_MISSING_LISTED = "listed images are missing, and were left out"
BOX, LEAST_POLYGON = 4, 6
"""How many numbers follow the class on a line."""
# A fraction may pass the image's edge a little. One beyond these is in pixels.
_LOWEST_FRACTION, _HIGHEST_FRACTION = -1, 2
NO_FRACTION = "has a number that is no fraction of the image's width or height"

_Image = tuple[Location, str]
"""A folder, and an image's path from there."""


class YoloReader(Reader):
    """A data.yaml, or a folder with `labels` beside `images`, or with a text file beside each image."""

    looks_for = "YOLO labels (data.yaml, or labels/ beside images/)"
    scope = Scope.SOLE

    def find(self, path: Location) -> list[Location]:
        if not is_folder(path):
            return [path] if path.suffix.casefold() in _YAML and _is_settings(path) else []
        parts = [path, *(path / name for name in files.split_folders(path))]
        if any(map(_has_labels, parts)):
            return [path]
        settings = _settings_in(path)
        holders = [path, *(path / name for name in files.subfolders(path)[:_MOST_SNIFFED])]
        if settings and (any(map(_has_labels, holders)) or any(map(_has_images, parts))):
            return [path]
        # Text files beside images may be captions, unless something names classes.
        names_classes = settings or any(files.with_suffix(each, *_CLASS_LISTS) for each in parts)
        return [path] if names_classes and any(map(_has_labels_beside, holders)) else []

    def open(self, path: Location, options: ReadOptions) -> Source:
        path = absolute(path)
        survey = Survey(path if is_folder(path) else path.parent, options)
        own = _settings_in(path) if is_folder(path) else [path]
        found = own or (_settings_in(path.parent) if survey.split else [])
        if len(found) > 1:
            raise DataError(f"{path} has both {found[0].name} and {found[1].name}. Give one of them as the source.")
        settings = _Settings(survey, found[0] if found else None)
        return _Dataset(survey, settings).source(follows_settings=bool(own))


def is_label_file(name: str) -> bool:
    """Whether a file could hold an image's objects, and is no list of classes or of images."""
    return name.casefold().endswith(".txt") and not _NO_LABELS.fullmatch(name)


def are_fractions(values: Iterable[float]) -> bool:
    """Whether coordinates are fractions of the image's sides, as YOLO's should be."""
    return all(_LOWEST_FRACTION <= each <= _HIGHEST_FRACTION for each in values)


def _is_settings(file: Location) -> bool:
    start = files.start_of(file) if is_file(file) else b""
    return bool(_NAMES_KEY.search(start) and _SPLIT_KEY.search(start))


def _settings_in(folder: Location) -> list[Location]:
    names = files.with_suffix(folder, *_YAML)
    usual = list(filter(_is_settings, files.named(folder, names, *_USUAL_SETTINGS)))
    return usual or list(filter(_is_settings, (folder / name for name in names[:_MOST_SNIFFED])))


def _has_images(folder: Location) -> bool:
    return bool(files.named(folder, files.subfolders(folder), _IMAGES))


def _has_labels(folder: Location) -> bool:
    """Whether `images` has `labels` beside it, with label files in that or just below."""
    labels = files.named(folder, files.subfolders(folder), _LABELS) if _has_images(folder) else []
    holders = (each for top in labels for each in (top, *(top / name for name in files.subfolders(top))))
    return any(is_label_file(name) for each in holders for name in files.with_suffix(each, ".txt"))


def _has_labels_beside(folder: Location) -> bool:
    images, texts = (files.with_suffix(folder, *suffixes) for suffixes in (files.IMAGE_SUFFIXES, [".txt"]))
    stems = {stem.casefold() for name in images for stem in (name, files.stem_of(name))}
    return not stems.isdisjoint(files.stem_of(name).casefold() for name in texts)


def _listed_classes(survey: Survey) -> list[str]:
    """The names in the dataset's list of classes, or else in those that LabelImg and Roboflow put in each folder."""
    root, folders = survey.root, survey.folders

    def list_in(folder: str) -> str | None:
        return next((name for name in folders.files(root, folder) if name.casefold().endswith(_CLASS_LISTS)), None)

    def read(name: str) -> list[str]:
        with reading(root / name):
            return [class_name(line) for line in read_text(root / name).splitlines() if line.strip()]

    if own := list_in("") or list_in(folders.find(root, _LABELS) or ""):
        return read(own)
    labelled = {posixpath.dirname(name) for name in folders.walk(root) if is_label_file(posixpath.basename(name))}
    lists = {name: read(name) for name in filter(None, map(list_in, sorted(labelled)))}
    longest = max(lists, key=lambda name: len(lists[name]), default="")
    for name, names in lists.items():
        if names != lists[longest][: len(names)]:
            raise DataError(
                f"{root / name} and {root / longest} number the classes differently. Make each folder a dataset of its "
                "own, and give them as several sources, which are matched by the classes' names."
            )
    return lists.get(longest, [])


class _Settings:
    """The classes and joints that a data.yaml or a list of names gives."""

    def __init__(self, survey: Survey, file: Location | None) -> None:
        self.file, self.fields = file, dict[str, Any]()
        self.names: dict[int, str] = {}
        self.joint_shape = 0, 0
        self.template: dict[str, Any] | None = None
        if file:
            survey.files.append(file)
            with reading(file):
                self._take(parse_yaml(read_text(file)), survey)
        else:
            self.names = dict(enumerate(_listed_classes(survey)))

    def _take(self, fields: Any, survey: Survey) -> None:
        if not isinstance(fields, dict):
            raise Damage("it is not a mapping with 'names', 'train' and 'val'")
        self.fields, names = fields, fields.get("names")
        if not names:
            count = _integer(fields.get("nc") or "0", "nc", MAX_CLASS_NUMBER)
            names = [f"class_{number}" for number in range(count)]
        if not isinstance(names, list | dict):
            raise Damage("its 'names' neither lists nor numbers the classes")
        pairs = names.items() if isinstance(names, dict) else ((str(at), name) for at, name in enumerate(names))
        self.names = {_integer(number, "names", MAX_CLASS_NUMBER): name for number, name in pairs}
        if not all(isinstance(name, str) for name in self.names.values()):
            raise Damage("one of its 'names' is not a string")
        self.names = {number: class_name(name) for number, name in self.names.items()}
        if shape := _integers(fields, "kpt_shape"):
            if len(shape) != 2 or not shape[0] or shape[1] not in (2, 3):
                raise Damage("its 'kpt_shape' is not the number of joints, and 2 or 3")
            self.joint_shape = shape[0], shape[1]
            self.template = template_of(self._joint_names(survey, shape[0])) | self._pairs(shape[0])

    def _joint_names(self, survey: Survey, count: int) -> list[str]:
        stated = self.fields.get("kpt_names")
        lists = (
            list(stated.values()) if isinstance(stated, dict) else [stated or survey.export.listed("keypoints", str)]
        )
        are_names = all(isinstance(each, list) and all(isinstance(name, str) for name in each) for each in lists)
        # Classes that name their joints differently still share the places in a row.
        is_one_list = are_names and len(set(map(tuple, lists))) == 1 and len(set(lists[0])) == len(lists[0]) == count
        return list(lists[0]) if is_one_list else numbered_joints(count)

    def _pairs(self, count: int) -> dict[str, Any]:
        if not (partners := _integers(self.fields, "flip_idx")):
            return {}
        if sorted(partners) != list(range(count)) or any(partners[other] != at for at, other in enumerate(partners)):
            raise Damage(f"its 'flip_idx' does not pair up the {count} joints")
        return {PAIRS: [[at, other] for at, other in enumerate(partners) if at <= other]}


def _integer(text: Any, field: str, most: int) -> int:
    if not (isinstance(text, str) and re.fullmatch(r"[0-9]{1,9}", text) and int(text) <= most):
        raise Damage(f"its '{field}' has a number that is no integer from 0 to {most:,}")
    return int(text)


def _integers(fields: dict[str, Any], field: str) -> list[int]:
    values = fields.get(field) or []
    return [_integer(each, field, MAX_JOINTS) for each in (values if isinstance(values, list) else [None])]


class _Dataset:
    """Finds the images of each split and their label files, and reads those."""

    def __init__(self, survey: Survey, settings: _Settings) -> None:
        self._survey, self._settings, self._folders = survey, settings, survey.folders

    def source(self, follows_settings: bool) -> Source:
        survey, names = self._survey, self._settings.names
        splits = self._stated_images() if follows_settings else {}
        if not splits:
            listed = self._listed_splits()
            splits = {
                (survey.root, name): listed.get(name) or files.split_of_path(name) for name in self._images_here()
            }
        if follows_settings and survey.export.summary:  # data.yaml has no place for other splits than the usual three
            lines = ((name, survey.export.of(name)) for name in self._images_here())
            others = {
                (survey.root, name): line.split for name, line in lines if line and line.split not in files.USUAL_SPLITS
            }
            splits = others | splits
        labels = {image: self._label_file(*image) for image in splits}
        self._check_label_files(labels)
        # A missing file means no objects. But if a split has none, it was not labelled, or its folder was lost.
        labelled = {splits[image] for image, name in labels.items() if name}
        for split in sorted(set(splits.values()) - labelled, key=str):
            survey.warnings.add("a split has no label file, so its objects are unknown", split or survey.name)
        without_file = [image for image, name in labels.items() if not name]
        unknown = {image for image in without_file if splits[image] not in labelled}
        for image in without_file:
            if self._has_other_labels(*image):
                survey.warnings.add("images are labelled only in XML or JSON, so their objects are unknown", image[1])
                unknown.add(image)
        if blank := len(without_file) - len(unknown):
            survey.notes.append(f"{blank:,} images have no label file, which in YOLO means that they show no object.")

        def read(image: _Image) -> tuple[Size, list[tuple[Any, ...]]]:
            size, name = survey.size_of(image[0] / image[1]), labels[image]
            with reading(image[0] / (name or "")):
                return size, list(self._objects(read_text(image[0] / name, MAX_JSON_BYTES), size)) if name else []

        photos, objects = list[Photo](), list[tuple[Any, ...]]()
        for image, (size, own) in survey.read_all(read, list(splits)):
            objects += [(len(photos), *each) for each in own]
            file = None if image in unknown else image[0] / (labels[image] or "")
            photos.append(Photo(*image, size, splits[image], file))
        table = pa.Table.from_struct_array(pa.array(objects, pa.struct(OBJECT_FIELDS)))
        seen = {each[1] for each in objects}
        classes = {at + 1: name for at, name in names.items() if at + 1 in seen or not PLACEHOLDER.fullmatch(name)}
        if not names:
            survey.warnings.add(
                "nothing names the classes, so they are called by their numbers", "looked for data.yaml"
            )
            classes = {label_id: f"class_{label_id - 1}" for label_id in seen}
        label_table = LabelTable.PINNED if names else LabelTable.SEEN
        return _YoloSource(survey, photos, table, classes, label_table, self._settings.template)

    def _images_here(self) -> list[str]:
        """The images below the root. Beside a folder called `images`, those without labels are a trainer's plots."""
        root = self._survey.root
        found = list(filter(files.is_image, self._folders.walk(root)))
        if not (others := [name for name in found if _IMAGES not in name.casefold().split("/")]) or others == found:
            return found
        labelled = {posixpath.dirname(name) for name in others if self._label_file(root, name)}
        plots = {name for name in others if posixpath.dirname(name) not in labelled}
        return [name for name in found if name not in plots]

    def _listed_splits(self) -> dict[str, str]:
        """The split of each image in Darknet's lists, such as `train.txt`."""
        root, splits = self._survey.root, dict[str, str]()
        for word, split in files.SPLITS.items():
            listing = self._folders.find(root, f"{word}.txt")
            for line in self._lines(root / listing) if listing and not self._folders.find_image(root, word) else ():
                if not (name := self._by_last_folders(root, line)):
                    self._survey.warnings.add(_MISSING_LISTED, posixpath.basename(line))
                elif splits.setdefault(name, split) != split:
                    self._survey.warnings.add(IN_TWO_SPLITS, name)
        return splits

    def _lines(self, listing: Location) -> list[str]:
        self._survey.files.append(listing)
        with reading(listing):
            lines = read_text(listing, MAX_JSON_BYTES).replace("\\", "/").splitlines()
        return list(filter(None, map(str.strip, lines)))

    def _stated_images(self) -> dict[_Image, str | None]:
        """The split of each image, as the settings say. A path that leads nowhere falls back on the folders here."""
        splits: dict[_Image, str | None] = {}
        for key, entries in self._settings.fields.items():
            if not (split := files.SPLITS.get(key.casefold())):
                continue
            for typed in entries if isinstance(entries, list) else [entries]:
                if not isinstance(typed, str) or typed in ("", "null", "~"):
                    continue
                if (images := self._images_at(typed)) is None:
                    images = [
                        (self._survey.root, each) for each in self._images_here() if files.split_of_path(each) == split
                    ]
                    if not images:
                        self._survey.warnings.add("the images of a split were not found", split)
                for image in images:
                    first = splits.setdefault(image, split)
                    if first != split:
                        self._survey.warnings.add(IN_TWO_SPLITS, image[1])
                        splits[image] = min(str(first), split, key=files.USUAL_SPLITS.index)
        return splits

    def _images_at(self, typed: str) -> list[_Image] | None:
        """The images in a folder, or those that a text file lists. None if there is no such path."""
        stated = self._settings.fields.get("path")
        if not (place := self._located(typed, stated if isinstance(stated, str) else "")):
            return None
        top, path = place
        if is_folder(top / path):
            return [(top, name) for name in self._folders.walk(top, path) if files.is_image(name)]
        images = []
        for line in self._lines(top / path):
            if (image := self._located(line, posixpath.dirname(path), top)) and files.is_image(image[1]):
                images.append(image)
            else:
                self._survey.warnings.add(_MISSING_LISTED, posixpath.basename(line))
        return images

    def _located(self, typed: str, base: str, top: Location | None = None) -> _Image | None:
        """Find a path that starts from `base` or the root, or whose first folders are another machine's."""
        top, typed = top or self._survey.root, typed.replace("\\", "/")
        whole = posixpath.normpath(posixpath.join(base.replace("\\", "/"), typed))
        if (root := local_path(top)) and re.match(r"/|\.\.(/|$)|\w:", whole) and (root / whole).exists():
            path = absolute(root / whole)
            if path.parts[: len(top.parts)] == top.parts:
                return top, "/".join(path.parts[len(top.parts) :])
            # Outside the root, the labels are beside the nearest folder called `images`.
            start = max((at for at, part in enumerate(path.parts) if part == _IMAGES), default=len(path.parts) - 1)
            return Path(*path.parts[:start]), "/".join(path.parts[start:])
        found = self._by_last_folders(top, whole)
        return (top, found) if found else None

    def _by_last_folders(self, top: Location, path: str) -> str | None:
        """Find the longest end of a path that is there."""
        # Without the folder of its split, the rest of a path would be another split's.
        split = files.split_of_path("/".join(path.split("/")[-3:]) + "/")
        fitting = (tail for tail in files.tails(path) if split in (None, *map(files.split_of_folder, tail.split("/"))))
        return next(filter(None, (self._folders.find(top, tail) for tail in fitting)), None)

    def _label_file(self, top: Location, image: str) -> str | None:
        """Find `a.txt` for `a.jpg`, or else what scripts and editors make of that name."""
        stems = files.stem_of(image), image, f"{files.stem_of(image)}.txt"
        paths = (path for stem in stems for path in (_mirrored(f"{stem}.txt", _IMAGES, _LABELS), f"{stem}.txt"))
        return next(filter(None, (self._folders.find(top, path) for path in paths)), None)

    def _has_other_labels(self, top: Location, image: str) -> bool:
        """Whether it has a file in another of LabelImg's formats, between which one click switches."""
        stem = files.stem_of(image)
        stems = stem, *(_mirrored(stem, _IMAGES, folder) for folder in files.LABEL_FOLDERS)
        return any(self._folders.find(top, each + suffix) for each in stems for suffix in (".xml", ".json"))

    def _check_label_files(self, labels: dict[_Image, str | None]) -> None:
        """Warn of label files that no image has, since a renamed image would silently become background."""
        used, texts = {(top, name) for (top, _), name in labels.items() if name}, set[_Image]()
        for top, folder in {(top, posixpath.dirname(name)) for top, name in used}:
            texts.update((top, name) for name in self._folders.files(top, folder))
        folders = {(top, posixpath.dirname(name)) for top, name in labels}
        for top, above in {(top, found[1]) for top, folder in folders if (found := _ABOVE_IMAGES.match(folder))}:
            if mirror := self._folders.find(top, above + _LABELS):
                texts.update((top, name) for name in self._folders.walk(top, mirror))
        for top, name in sorted(texts - used, key=str):
            if not is_label_file(posixpath.basename(name)):
                continue
            image = self._folders.find_image(top, files.stem_of(_mirrored(name, _LABELS, _IMAGES)))
            if not image:
                self._survey.warnings.add("label files have no image, and were left out", name)
            elif (top, image) in labels:
                self._survey.warnings.add("label files were left out, since their images have another", name)

    def _objects(self, text: str, size: Size) -> Iterator[tuple[Any, ...]]:
        """Yield the fields of each line's object. A line that repeats another counts once, as in Ultralytics."""
        seen = set()
        for number, line in enumerate(text.splitlines(), 1):
            try:
                values = tuple(map(float, line.split()))
            except ValueError:
                raise Damage(f"line {number} is not numbers with spaces between them: {line!r:.80}") from None
            if values and values not in seen:
                seen.add(values)
                try:
                    yield self._object(values[0], values[1:], size)
                except Damage as damage:
                    raise Damage(f"line {number} {damage}") from None

    def _object(self, number: float, values: tuple[float, ...], size: Size) -> tuple[Any, ...]:
        (height, width), (joints, depth), names = size, self._settings.joint_shape, self._settings.names
        if not (number in names if names else number.is_integer() and 0 <= number <= MAX_CLASS_NUMBER):
            raise Damage(f"has the class {number:g}, which is not among the {len(names):,} that are named")
        is_polygon = not joints and len(values) >= LEAST_POLYGON and len(values) % 2 == 0
        if not (is_polygon or len(values) in (BOX, BOX + joints * depth)):
            other = f"{BOX + joints * depth} with its keypoints" if joints else "a polygon an even number from 6 on"
            raise Damage(f"has {len(values)} numbers after the class, but a box has 4, and {other}")
        if is_polygon and VISIBLE in values[BOX + 2 :: 3]:
            raise Damage("has the states of keypoints, but no data.yaml gives their 'kpt_shape'")
        if not are_fractions(values if is_polygon else values[:BOX]):
            raise Damage(NO_FRACTION)
        if is_polygon:
            vertices = np.reshape([_pixels(each, size[1 - at % 2]) for at, each in enumerate(values)], (-1, 2))
            # An outline through its outermost pixels' centres, as exports have, is half a pixel inside the object.
            margin = 0.5 * (vertices % 1 == 0.5).all()
            low, high = vertices.min(axis=0) - margin, vertices.max(axis=0) + margin
            return int(number) + 1, *low.tolist(), *(high - low).tolist(), vertices.tobytes(), None
        x, y, across, down = values[:BOX]
        left, top = _pixels(x - across / 2, width), _pixels(y - down / 2, height)
        box = left, top, _pixels(x + across / 2, width) - left, _pixels(y + down / 2, height) - top
        return int(number) + 1, *box, None, _points(values[BOX:], depth, size).tobytes() if values[BOX:] else None


def _mirrored(path: str, folder: str, other: str) -> str:
    """A file's path with `other` in place of the last folder of this name, if it has one."""
    parts = path.split("/")
    for at in [at for at, part in enumerate(parts[:-1]) if part.casefold() == folder][-1:]:
        parts[at] = other
    return "/".join(parts)


def _pixels(fraction: float, side: int) -> float:
    """A place in pixels. One that six decimals cannot tell from a pixel's edge or centre is just that."""
    place = fraction * side
    nearest = round(2 * place) / 2
    return nearest if abs(place - nearest) <= side * 1e-6 else place


def _points(values: tuple[float, ...], depth: int, size: Size) -> Array:
    points = np.reshape(values, (-1, depth))
    places = points[:, :2]
    states = points[:, 2] if depth == 3 else VISIBLE * ((places >= 0).all(axis=1) & places.any(axis=1))
    return np.column_stack([places * size[::-1], states])


class _YoloSource(LabelledPhotos):
    format = "yolo"

    def _points(self, joints: bytes, label_id: int) -> Array:
        return np.frombuffer(joints).reshape(-1, 3)
