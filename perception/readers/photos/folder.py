"""The reader of a folder of photos that have no labels."""

import re

import pyarrow as pa

from gtpipe.errors import DataError
from gtpipe.perception.io.locations import is_folder, real
from gtpipe.perception.io.source_files import printable
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.base import Reader, ReadOptions, Scope
from gtpipe.perception.readers.photos import files
from gtpipe.perception.readers.photos.source import PhotoSource
from gtpipe.perception.readers.photos.survey import Photo, Survey

# What cameras and photo managers leave beside photos. Any other file may hold labels.
_HARMLESS = re.compile(
    r"(^|/)(readme|licen[cs]e|copying|notice)[^/]*$|\.(md|pdf|html?|ini|db|xmp|aae|thm|lrv|mp4|mov|avi|mkv|gif)$", re.I
)
_UNREAD = re.compile(r"\.(hei[cf]|avif|jxl|dng|cr[23]|nef|arw|raf|orf|rw2)$", re.IGNORECASE)
# Labels that are images themselves, and the folders of Unity's runs.
_LABEL_IMAGE = re.compile(
    r"(?<![a-z])(masks?|labels?|gt|ground_?truth|depth|segs?|segmaps?|trimaps?)(?![a-z])|segmentation|annotation"
    r"|gtfine|labelids|(^|/)(sequence\.\d+/|step\d+\.|rgb[0-9a-f-]{36}/)",
    re.IGNORECASE,
)


class PhotoFolderReader(Reader):
    """A folder with images at any depth, and with nothing that could be their labels."""

    looks_for = "a folder of photos"
    scope = Scope.LAST
    takes_images = True

    def find(self, path: Location) -> list[Location]:
        return [path] if is_folder(path) and any(map(files.is_image, files.Folders().walk(path))) else []

    def open(self, path: Location, options: ReadOptions) -> Source:
        survey = Survey(path, options)
        root, names = survey.root, list(survey.folders.walk(survey.root))
        if options.images and real(options.images) != real(root):
            raise DataError(f"{path} has no labels that gtpipe reads, so `images=` can only name the folder itself.")
        if not options.images and (suspect := next(filter(_may_hold_labels, names), None)):
            raise DataError(
                f"{path} is not a dataset: it has images, and also {printable(suspect)}, which may be labels that are "
                "damaged or in a format that gtpipe does not read. Repair them, or give the labels' own file. "
                f"To read the images without labels, add `images={str(path)!r}`."
            )
        for name in filter(_UNREAD.search, names):
            survey.warnings.add("photos in a format that is not read were left out. Save them as JPEG", name)
        for result in survey.folders.results:
            if result != root:  # the photos beside it may be only its previews
                problem = "only the photos were read. To read a dataset or an export inside, give its own folder"
                survey.warnings.add(problem, survey.relative(result))
        images = root.parent if survey.split else root
        if images.name.casefold() in files.IMAGE_FOLDERS:
            for labels in files.named(images.parent, files.subfolders(images.parent), *files.LABEL_FOLDERS):
                survey.warnings.add(
                    f"its labels were not read. For those, give the folder above {images.name}", labels.name
                )
        found = survey.read_all(lambda name: survey.size_of(root / name), list(filter(files.is_image, names)))
        photos = [Photo(root, name, size, files.split_of_path(name)) for name, size in found]
        folders = [_own_folder(photo.name) for photo in photos]
        return PhotoSource(survey, photos, {"folder": pa.array(folders, pa.string())} if any(folders) else {})


def _may_hold_labels(name: str) -> bool:
    return (
        bool(_LABEL_IMAGE.search(name))
        if files.is_image(name)
        else not (_HARMLESS.search(name) or _UNREAD.search(name))
    )


def _own_folder(name: str) -> str | None:
    """The folders of a photo, less that of its split. They often name its class."""
    return printable("/".join(part for part in name.split("/")[:-1] if not files.split_of_folder(part))) or None
