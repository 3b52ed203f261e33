"""Fingerprints of what captures show, by which renders and copies of one scene are recognised.

A fingerprint is a string of tokens with spaces between them: hashes of labels and pixels, and perhaps a thumbnail.
Two fingerprints are of the same content if they share a hash, or if their thumbnails match across resolutions.
"""

import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash
from PIL import Image

from gtpipe.errors import DataError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column

_GEOMETRY = {
    kinds.BOXES3D: ("translation", "size", "rotation"),
    kinds.BOXES2D: ("x", "y", "width", "height"),
    kinds.KEYPOINTS: ("points",),
}
# In order of preference. The image is not among them: a second render seldom has exactly the same one.
_RENDERED_LABELS = kinds.INSTANCE, kinds.SEMANTIC, kinds.DEPTH, kinds.RANGE
_OTHER_TENSORS = kinds.IMAGE, kinds.MAP, kinds.TENSOR

_THUMBNAIL_SIDE = 8
# The mean difference in grey levels up to which two thumbnails may be one view at two resolutions.
_THUMBNAIL_TOLERANCE = 6
_HASH = r"[0-9a-f]{15}"
_THUMBNAIL = rf"\d{{1,9}}x\d{{1,9}}:[0-9a-f]{{{2 * _THUMBNAIL_SIDE**2}}}"
FINGERPRINT = re.compile(rf"{_HASH}( {_HASH}| {_THUMBNAIL})*")


def json_hash(content: Any) -> str:
    """Hash a JSON value into 15 hex digits, which fit an int64."""
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())[:15]


def content_tokens(source: Source, row: int, with_pixels: bool) -> dict[str, str]:
    """The tokens of one row, by what they describe. Pixels count if that is asked for, or if it has no objects."""
    tokens = _geometry_hashes(source, row)
    if (with_pixels or not tokens) and (rendered := next(_tensor_hashes(source, row, _RENDERED_LABELS), None)):
        tokens["pixels"] = rendered
    if with_pixels or not tokens:
        tokens |= image_tokens(source, row)
    if not tokens and (others := list(_tensor_hashes(source, row, _OTHER_TENSORS))):
        tokens["tensors"] = json_hash(others)
    return tokens


def image_tokens(source: Source, row: int) -> dict[str, str]:
    """The hash of a row's image, and a thumbnail: its size and its grey levels at 8 by 8 pixels."""
    for column, pixels in _tensors(source, row, [kinds.RGB]):
        if not pixels.any():
            continue
        tokens = {"image": _array_hash(pixels)}
        if pixels.dtype == np.uint8 and column.dims[-1:] == (kinds.CHANNEL,):
            image = Image.fromarray(pixels).convert("L")
            small = image.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BOX)
            tokens["thumbnail"] = f"{image.width}x{image.height}:{small.tobytes().hex()}"
        return tokens
    return {}


class SameContent:
    """Groups fingerprints that are of the same content, also by way of a third."""

    def __init__(self, fingerprints: Iterable[str]) -> None:
        self._groups: dict[str, set[str]] = {}
        distinct = sorted(set(fingerprints))
        for fingerprint in distinct:
            self._join(_hashes_in(fingerprint))
        for one, other in _matching_thumbnails(distinct):
            self._join([*_hashes_in(one), *_hashes_in(other)])

    def hashes(self, fingerprint: str) -> set[str]:
        """All the hashes of the fingerprint's group."""
        first = fingerprint.split()[0]
        return self._groups.get(first, {first})

    def number(self, fingerprint: str) -> int:
        """A number that the fingerprints of one group share."""
        return int(min(self.hashes(fingerprint)), 16)

    def _join(self, hashes: Sequence[str]) -> None:
        joined = set(hashes).union(*(self._groups.get(each, ()) for each in hashes))
        self._groups |= dict.fromkeys(joined, joined)


def _hashes_in(fingerprint: str) -> list[str]:
    return [token for token in fingerprint.split() if ":" not in token]


def _matching_thumbnails(fingerprints: Sequence[str]) -> Iterator[tuple[str, str]]:
    """Pair the fingerprints of two resolutions whose thumbnails are close, and each other's closest."""
    by_size: dict[str, dict[str, Array]] = {}
    for fingerprint in fingerprints:
        size, is_thumbnail, levels = fingerprint.rpartition(" ")[2].partition(":")
        if is_thumbnail:
            by_size.setdefault(size, {})[fingerprint] = np.frombuffer(bytes.fromhex(levels), np.uint8)
    groups = [(list(group), np.array(list(group.values()), np.int16)) for group in by_size.values()]
    for place, (names, levels_of_names) in enumerate(groups):
        for other_names, other_levels in groups[:place]:
            for name, own in zip(names, levels_of_names, strict=True):
                distances = np.abs(other_levels - own).mean(axis=1)
                closest = distances.argmin()
                rivals = np.abs(levels_of_names - other_levels[closest]).mean(axis=1)
                if distances[closest] <= min(rivals.min(), _THUMBNAIL_TOLERANCE):
                    yield name, other_names[closest]


def _geometry_hashes(source: Source, row: int) -> dict[str, str]:
    """Hash the camera's pose with the objects' geometry. Ids and their order may differ between renders."""
    schema = source.schema
    try:
        records = source.read([row], [column.name for column in schema.of_kind(kinds.CAMERA, *_GEOMETRY)]).records
    except DataError:  # damage is reported when the row is read for its own sake
        return {}
    (values,) = records.to_pylist()
    cameras = filter(None, (values[column.name] for column in schema.of_kind(kinds.CAMERA)))
    poses = [(camera["position"], camera["rotation"]) for camera in cameras]
    hashes = {}
    for kind, fields in _GEOMETRY.items():
        if objects := [each for column in schema.of_kind(kind) for each in values[column.name] or ()]:
            geometry = sorted(json.dumps([each[field] for field in fields]) for each in objects)
            hashes[kind.name] = json_hash([poses, geometry])
    return hashes


def _tensor_hashes(source: Source, row: int, wanted: Sequence[kinds.Kind]) -> Iterator[str]:
    """Hash each tensor that is not blank. Of a mask only the edges count, since its ids may be renumbered."""
    for column, values in _tensors(source, row, wanted):
        if column.kind in kinds.IDS:
            values = np.diff(values) != 0
        if values.any():
            yield _array_hash(values)


def _array_hash(values: Array) -> str:
    return json_hash(xxhash.xxh3_64_hexdigest(values.tobytes()))


def _tensors(source: Source, row: int, wanted: Sequence[kinds.Kind]) -> Iterator[tuple[Column, Array]]:
    """Decode a row's tensors of these kinds, one at a time. Damaged ones are left out."""
    for column in (column for kind in wanted for column in source.schema.of_kind(kind)):
        with contextlib.suppress(DataError):
            if cell := source.read([row], [column.name]).tensors[column.name][0]:
                yield column, cell.read()
