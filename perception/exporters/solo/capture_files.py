"""The files of one capture in a SOLO export: their content, and their names, which are the source's where safe."""

import posixpath
import unicodedata
from collections.abc import Iterable, Mapping, Sequence

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from gtpipe.perception.codecs.colors import BACKGROUND, OPAQUE, spare_colors, unlisted_color
from gtpipe.perception.codecs.encoders import encode_exr, encode_png, painted
from gtpipe.perception.dataset import Row
from gtpipe.perception.exporters.common.file_names import is_safe_path, name_part, short_hash
from gtpipe.perception.exporters.solo.origins import Origins
from gtpipe.perception.io.json_fields import JsonObject
from gtpipe.perception.model import kinds
from gtpipe.perception.model.column_names import FILES
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.views import side_files


class CaptureFiles:
    """Collects a capture's images and custom files, and puts their names into the records that refer to them."""

    def __init__(self, row: Row, origins: Origins, twin_sensors: set[str]) -> None:
        self._row, self._origins, self._is_twin = row, origins, row["sensor"] in twin_sensors
        self._sequence = origins.sequence_number(row["run"], row["sequence"])
        archive = origins.value_of(row, FILES)
        self._archive = {} if archive is None else side_files.unpacked(np.asarray(archive))
        self.contents: dict[str, bytes] = {}
        """By path from the run's folder."""

    def add_image(self, record: JsonObject, content: bytes, suffix: str, record_id: str | None) -> None:
        """Add the image of a capture or of an annotation."""
        stated = record.get("filename") or ""
        if not stated.casefold().endswith(f".{suffix}"):
            stated, record["imageFormat"] = "", suffix.title()
        own = ".".join(name_part(part) for part in (self._row["sensor"], record_id) if part is not None)
        record["filename"] = self._add(stated, f"{own}.{suffix}", content, self._sequence, self._row["step"], True)

    def add_named_in(self, records: list[JsonObject], sequence: int, step: int) -> list[JsonObject]:
        """Add the custom files that these records, or records inside them, name. Returns the records."""
        for each in side_files.naming_files(records):
            self.add_custom(each, sequence, step, is_own=True)
        return records

    def add_custom(self, record: JsonObject, sequence: int, step: int, is_own: bool = False) -> None:
        """Add the file that a record names, if the row's `files` has it.

        `is_own` is false for a file that the frame's other rows may write too, under the same name.
        """
        stated = record.get("filename")
        if type(stated) is str and (member := side_files.member_name(sequence, stated)) in self._archive:
            number = self._origins.sequence_number(self._row["run"], sequence)
            folder = self._sequence if number is None else number
            stem, suffix = posixpath.splitext(member)
            own = name_part(stem) + (suffix if suffix[1:].isalnum() and len(suffix) < 16 else "")
            record["filename"] = self._add(stated, own, self._archive[member], folder, step, is_own)

    def _add(self, stated: str, own: str, content: bytes, sequence: int | None, step: int, is_own: bool) -> str:
        """Add a file under its stated name if that is safe and this frame's alone, or else as Unity would name it."""
        name, prefix = stated.replace("\\", "/"), f"step{step}."
        is_fit = is_safe_path(name) and not name.casefold().endswith("frame_data.json")
        is_free = self.contents.get(f"sequence.{sequence}/{name}", content) == content
        if not (is_fit and is_free and (self._origins.is_verbatim or name.startswith(prefix))):
            name = prefix + own
        if is_own and self._is_twin:
            name = _marked(name, self._row["sensor"])
        path = f"sequence.{sequence}/{name}"
        if any(other != path and _folded(other) == _folded(path) for other in self.contents):
            name = _marked(name, name)
        self.contents[f"sequence.{sequence}/{name}"] = content
        return name


def twin_sensors(keys: Iterable[pa.Table]) -> set[str]:
    """The sensors whose files need a mark, since their names differ from another's only in letter case.

    Of such a group, the one with the most lower case needs none.
    """
    sensors = {sensor for table in keys for sensor in table["sensor"].unique().to_pylist()}
    return sensors - set({_folded(sensor): sensor for sensor in sorted(sensors)}.values())


def _folded(name: str) -> str:
    """A form that is equal for names that Windows or macOS takes for the same."""
    return unicodedata.normalize("NFC", name).casefold()


def _marked(name: str, cause: str) -> str:
    """A file name with a short hash of `cause` before its suffix."""
    stem, suffix = posixpath.splitext(name)
    return f"{stem}-{short_hash(cause)}{suffix}"


def image_file(rgb: npt.ArrayLike, alpha: npt.ArrayLike | None) -> bytes:
    """An RGBA PNG, which is opaque unless there is an alpha of the image's size."""
    colors = np.asarray(rgb)
    if alpha is None or np.shape(alpha) != colors.shape[:2]:
        alpha = np.full(colors.shape[:2], OPAQUE, np.uint8)
    return encode_png(np.dstack([colors, np.asarray(alpha)]))


def mask_file(ids: Array, listed: Mapping[int, Sequence[int]]) -> bytes:
    """A mask in the `listed` colours. Other ids are painted too, as Unity paints objects outside its table."""
    spares = spare_colors(set(map(tuple, listed.values())))

    def color_of(id_: int) -> Sequence[int]:
        if id_ > 0:
            return listed.get(id_) or next(spares)
        return unlisted_color(id_) if id_ else BACKGROUND

    return encode_png(painted(ids, color_of))


def float_file(values: Array, kind: Kind, is_early: bool) -> bytes:
    """An EXR file. Its alpha says where there is a surface, but is 1 throughout for normals and before SOLO 1.0."""
    channels = values.reshape(*values.shape[:2], -1)
    rgba = np.zeros((*values.shape[:2], 4), np.float32)
    rgba[..., : channels.shape[2]] = channels
    rgba[..., 3] = 1 if is_early or kind == kinds.NORMAL else channels.any(axis=2)
    return encode_exr(rgba)
