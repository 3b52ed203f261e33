"""Finding the files that labels name, however they are spelled, and never by guessing between two."""

import posixpath
import re
import unicodedata
from collections import defaultdict
from collections.abc import Iterable, Iterator
from functools import cached_property

from gtpipe.perception.io.locations import files_in, folders_in, is_file, is_folder, may_enter, names_in, real
from gtpipe.perception.io.source_files import is_litter
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.common.search import is_result
from gtpipe.perception.store.names import EXPORT_LIST, MANIFESTS

IMAGE_SUFFIXES = ".jpg", ".jpeg", ".jfif", ".png", ".bmp", ".webp", ".tif", ".tiff"
IMAGE_FOLDERS, LABEL_FOLDERS = ("jpegimages", "images"), ("annotations", "labels")
USUAL_SPLITS = "train", "val", "test"
"""An image that is listed for two stays in the first."""
SPLITS = {
    **dict.fromkeys(("train", "training"), "train"),
    **dict.fromkeys(("val", "valid", "validation"), "val"),
    **dict.fromkeys(("test", "testing"), "test"),
}
"""The usual name of a split, by the words that stand for it."""

_SPLIT_FOLDER = re.compile(rf"(?:obj_)?({'|'.join(SPLITS)})(?:[-_ ]?(?:\d+|dev|set|images|data))*", re.IGNORECASE)
SNIFFED_BYTES = 64 * 1024


def is_image(name: str) -> bool:
    return name.casefold().endswith(IMAGE_SUFFIXES)


def stem_of(name: str) -> str:
    """A path with `/`, less its suffix."""
    return posixpath.splitext(name)[0]


def split_of_folder(name: str) -> str | None:
    """The split that a folder such as `valid` or `train2017` holds."""
    return SPLITS[match[1].casefold()] if (match := _SPLIT_FOLDER.fullmatch(name)) else None


def split_of_path(name: str) -> str | None:
    """The split of the first folder on a file's path that holds one."""
    return next(filter(None, map(split_of_folder, name.split("/")[:-1])), None)


def tails(typed: str) -> Iterator[str]:
    """Yield a path as it is written, and then with ever fewer of its folders, which may be another machine's."""
    parts = [part for part in posixpath.normpath(typed.replace("\\", "/")).split("/") if part not in ("", ".", "..")]
    return ("/".join(parts[start:]) for start in range(len(parts)))


def start_of(path: Location) -> bytes:
    """The first bytes of a file, to tell its format by. Those of UTF-16 lose their zeros."""
    with path.open("rb") as file:
        return file.read(SNIFFED_BYTES).replace(b"\0", b"")


def named(folder: Location, names: Iterable[str], *wanted: str) -> list[Location]:
    """Those of a folder's `names` that are wanted, in any letter case."""
    return [folder / name for name in sorted(names) if name.casefold() in wanted]


def with_suffix(folder: Location, *suffixes: str) -> list[str]:
    """The names of the files in a folder that have one of these suffixes, in any letter case."""
    return sorted(name for name in names_in(folder) if name.casefold().endswith(suffixes) and not is_litter(name))


def subfolders(folder: Location) -> list[str]:
    return sorted(name for name in folders_in(folder) if not is_litter(name) and may_enter(folder / name))


def split_folders(folder: Location) -> list[str]:
    """The subfolders that hold a split. What gtpipe wrote into one called `test` is none."""
    return [name for name in subfolders(folder) if split_of_folder(name) and not is_result(folder / name)]


def _folded(name: str) -> str:
    # macOS stores an accent apart from its letter.
    return unicodedata.normalize("NFC", name).casefold().strip()


class _Listing:
    def __init__(self, folder: Location) -> None:
        self.path, self.folders, self.files = folder, set[str](), set[str]()
        names = set(names_in(folder)) if is_folder(folder) else set()
        self.is_result = not names.isdisjoint((EXPORT_LIST, MANIFESTS.rstrip("/"))) and is_result(folder)
        if names:
            self.folders, self.files = set(subfolders(folder)), set(files_in(folder))
            links = names - self.files - self.folders
            self.files = {name for name in self.files if not is_litter(name)}
            self.files |= {name for name in links if not is_litter(name) and is_file(folder / name)}

    @cached_property
    def _spellings(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in (*self.files, *self.folders):
            found[_folded(name)].append(name)
        return dict(found)

    @cached_property
    def _images(self) -> dict[str, list[str]]:
        found = defaultdict(list)
        for name in filter(is_image, self.files):
            found[_folded(stem_of(name))].append(name)
        return dict(found)

    def spelled(self, typed: str) -> str | None:
        if typed in self.files or typed in self.folders:
            return typed
        return _only(self._spellings.get(_folded(typed), []))

    def image(self, typed: str) -> str | None:
        if (name := self.spelled(typed)) in self.files and is_image(name or ""):
            return name
        alike = self._images.get(_folded(typed), [])
        return _only([name for name in alike if stem_of(name) == typed] or alike)


def _only(names: list[str]) -> str | None:
    return names[0] if len(names) == 1 else None


class Folders:
    """Looks up paths in the listings of folders, each of which is read once. Paths have `/` between their parts."""

    def __init__(self) -> None:
        self._listings: dict[tuple[Location, str], _Listing] = {}

    @property
    def listed(self) -> list[Location]:
        """The folders that were looked into."""
        return list(dict.fromkeys(each.path for each in self._listings.values() if each.files))

    @property
    def results(self) -> list[Location]:
        """The folders that were looked into and hold a dataset or an export of gtpipe's."""
        return [each.path for each in self._listings.values() if each.is_result]

    def find(self, top: Location, path: str) -> str | None:
        """The path as it is spelled on disk, if just one file or folder has it in any letter case."""
        return self._found(top, path, is_image=False)

    def find_image(self, top: Location, path: str) -> str | None:
        """As `find`, for an image whose suffix may be left out."""
        return self._found(top, path, is_image=True)

    def files(self, top: Location, folder: str = "") -> list[str]:
        """The paths of a folder's own files, sorted."""
        return [posixpath.join(folder, name) for name in sorted(self._listing(top, folder).files)]

    def walk(self, top: Location, folder: str = "") -> Iterator[str]:
        """Yield the paths of the files in a folder, at any depth.

        A folder that links lead to again is passed over, and so is what gtpipe wrote inside.
        """
        start, waiting, seen = folder, [folder], set()
        while waiting:
            listing = self._listing(top, folder := waiting.pop())
            if real(listing.path) not in seen and (folder == start or not listing.is_result):
                seen.add(real(listing.path))
                yield from self.files(top, folder)
                waiting += [posixpath.join(folder, name) for name in sorted(listing.folders, reverse=True)]

    def _found(self, top: Location, path: str, is_image: bool) -> str | None:
        above, _, typed = path.rpartition("/")
        if (folder := above if not above or (top, above) in self._listings else self.find(top, above)) is None:
            return None
        listing = self._listing(top, folder)
        name = listing.image(typed) if is_image else listing.spelled(typed)
        return name and (f"{folder}/{name}" if folder else name)

    def _listing(self, top: Location, folder: str) -> _Listing:
        if (top, folder) not in self._listings:
            self._listings[top, folder] = _Listing(top / folder if folder else top)
        return self._listings[top, folder]
