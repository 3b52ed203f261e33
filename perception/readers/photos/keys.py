"""The keys of photos. They come from each photo's own name, so adding or removing others changes none."""

import functools
import posixpath
import re
import unicodedata
from typing import Any

import msgspec
import xxhash

from gtpipe.perception.io.limits import MAX_JSON_BYTES
from gtpipe.perception.io.locations import is_file
from gtpipe.perception.io.source_files import Damage, read_bytes, read_json, reading
from gtpipe.perception.model.location import Location
from gtpipe.perception.readers.photos.files import IMAGE_FOLDERS, SPLITS, split_of_folder, stem_of
from gtpipe.perception.store.names import EXPORT_SOURCES, EXPORT_SUMMARY

# Roboflow names each copy of `a.jpg` as `a_jpg.rf.<hash>.jpg`.
_COPY = re.compile(r"(_(jpe?g|png))?\.rf\.[0-9a-f]+$")
_NUMBERS = 10**6
# Keeps a sequence below 2**53, which JSON's readers hold exactly.
_PREFIXES = 9 * 10**9
# Keeps a step within the 32 bits that SOLO has for it.
_STEPS = 10**9


def key_of(name: str) -> tuple[int, int]:
    """A photo's sequence and step.

    The sequence is the number that ends the name, after a hash of the rest. `000012.jpg` has 12, and numbered photos
    stay in order. Copies of a photo have one sequence, whichever split or format they are in. The step is a hash of
    what the sequence leaves out, or 0 for a name as plain as `IMG_12.jpg`.
    """
    path, suffix = posixpath.splitext(unicodedata.normalize("NFC", name).casefold())
    folder, _, whole = path.rpartition("/")
    stem = _COPY.sub("", whole) if ".rf." in whole else whole
    start = stem.rstrip("0123456789")
    digits, (own_folders, split_folders) = stem[len(start) :], _folders(folder)
    millions, number = divmod(int(digits[-30:] or 0), _NUMBERS)
    prefix = own_folders + start + str(millions or "") + "." * (start == stem)
    zeros = digits[:-1].removesuffix(digits[:-1].lstrip("0"))
    spelling = split_folders + zeros + whole[len(stem) :] + suffix.removesuffix(".jpg")
    return _hashed(prefix, _PREFIXES) * _NUMBERS + number, _hashed(spelling, _STEPS)


def _hashed(text: str, most: int) -> int:
    return xxhash.xxh3_64_intdigest(text.encode(errors="surrogatepass")) % most + 1 if text else 0


@functools.lru_cache(1024)
def _folders(folder: str) -> tuple[str, str]:
    """The folders that say nothing of the layout, and those of splits whose names say more, such as `train2017`."""
    parts = [part for part in folder.split("/") if part and part not in IMAGE_FOLDERS and part not in SPLITS]
    own = "".join(f"{part}/" for part in parts if not split_of_folder(part))
    return own, "".join(f"{part}/" for part in parts if split_of_folder(part))


class Exported(msgspec.Struct, gc=False):
    """A line of an export's sources.jsonl."""

    file: str
    split: str
    run: str
    sequence: int
    step: int
    sensor: str
    instance_ids: list[int | None] | None = None
    id: int | None = None
    object: int | None = None


class OwnExport:
    """What an export of gtpipe's says of its images beyond its format. It says nothing in any other folder."""

    def __init__(self, root: Location) -> None:
        self.summary: dict[str, Any] = {}
        self._lines: dict[str, Exported] = {}
        summary, sources = root / EXPORT_SUMMARY, root / EXPORT_SOURCES
        if not (is_file(summary) and is_file(sources)):
            return
        with reading(summary):
            self.summary = content if type(content := read_json(summary)) is dict else {}
        with reading(sources):
            try:
                lines = msgspec.json.Decoder(Exported).decode_lines(read_bytes(sources, MAX_JSON_BYTES))
            except (msgspec.DecodeError, UnicodeDecodeError) as error:
                raise Damage(f"it is not as gtpipe wrote it ({error})") from None
            if any(max(abs(each.sequence), abs(each.step)) >= 2**62 for each in lines):
                raise Damage("it is not as gtpipe wrote it (a key is out of range)")
        self._lines = {_file_stem(each.file): each for each in lines}

    def of(self, name: str) -> Exported | None:
        """The line of an image."""
        return self._lines.get(_file_stem(name)) if self._lines else None

    def listed(self, field: str, item_type: type) -> list[Any]:
        """The items of a list in the summary."""
        items = self.summary.get(field)
        return [each for each in items if type(each) is item_type] if type(items) is list else []


def _file_stem(name: str) -> str:
    return stem_of(name).rpartition("/")[2]
