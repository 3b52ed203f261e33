"""Fingerprints of what captures show, by which renders and copies of one scene are recognised.

A fingerprint is a string of tokens with spaces between them: hashes of labels and pixels, and perhaps thumbnails.
Two fingerprints are of the same content if they share a hash, or if their thumbnails match across resolutions.
A hash of an early frame is marked, and counts only against one that is not: different videos may start alike, but a
video that stops there may be the start of the other.
"""

import bisect
import contextlib
import json
import re
from collections.abc import Iterable, Iterator, Sequence
from typing import Any

import numpy as np
import xxhash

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
EARLY = "~"
"""Stands before the hash of an early frame."""
_HASH = re.compile(r"[0-9a-f]{15}")
_THUMBNAIL = re.compile(rf"(\d{{1,9}}x\d{{1,9}}):([0-9a-f]{{{2 * _THUMBNAIL_SIDE**2}}})")
FINGERPRINT = re.compile(rf"{_HASH.pattern}( {EARLY}?{_HASH.pattern}| {_THUMBNAIL.pattern})*")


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
        if _is_blank(pixels):
            continue
        tokens = {"image": _array_hash(pixels)}
        if pixels.dtype == np.uint8 and column.dims[-1:] == (kinds.CHANNEL,):
            from PIL import Image  # slow to import, and opening one source needs no fingerprint

            image = Image.fromarray(pixels).convert("L")
            small = image.resize((_THUMBNAIL_SIDE, _THUMBNAIL_SIDE), Image.Resampling.BOX)
            tokens["thumbnail"] = f"{image.width}x{image.height}:{small.tobytes().hex()}"
        return tokens
    return {}


def content_numbers(fingerprints: Iterable[str]) -> dict[str, int]:
    """Give each fingerprint a number, which it shares with those of the same content, also by way of a third."""
    tokens = {fingerprint: fingerprint.split() for fingerprint in sorted(set(fingerprints))}
    late = {token for own in tokens.values() for token in own if _HASH.fullmatch(token)}
    alike = [late.intersection(token.removeprefix(EARLY) for token in own) for own in tokens.values()]
    groups: dict[str, set[str]] = {}
    for hashes in (*alike, *_matching_thumbnails(tokens.values())):
        joined = hashes.union(*(groups.get(each, ()) for each in hashes))
        groups |= dict.fromkeys(joined, joined)
    return {fingerprint: int(min(groups[own[0]]), 16) for fingerprint, own in tokens.items()}


def _matching_thumbnails(fingerprints: Iterable[list[str]]) -> Iterator[set[str]]:
    """Yield a hash of each of two fingerprints whose thumbnails, of two resolutions, are each other's closest."""
    found = sorted((*match.groups(), own[0]) for own in fingerprints for match in map(_THUMBNAIL.match, own) if match)
    sizes = [size for size, _, _ in found]
    levels = np.array([list(bytes.fromhex(text)) for _, text, _ in found], np.int16)
    for at, size in enumerate(sizes):
        start, end = bisect.bisect_left(sizes, size), bisect.bisect_right(sizes, size)
        distances = np.abs(levels[:start] - levels[at]).mean(axis=1)
        if distances.min(initial=np.inf) <= _THUMBNAIL_TOLERANCE:
            closest = distances.argmin()
            if distances[closest] <= np.abs(levels[start:end] - levels[closest]).mean(axis=1).min():
                yield {found[at][2], found[closest][2]}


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
        if not _is_blank(values):
            yield _array_hash(values)


def _is_blank(values: Array) -> bool:
    with np.errstate(invalid="ignore"):  # a signalling NaN is a value like any other
        return not values.any()


def _array_hash(values: Array) -> str:
    return json_hash(xxhash.xxh3_64_hexdigest(values.tobytes()))


def _tensors(source: Source, row: int, wanted: Sequence[kinds.Kind]) -> Iterator[tuple[Column, Array]]:
    """Decode a row's tensors of these kinds, one at a time. Damaged ones are left out."""
    for column in (column for kind in wanted for column in source.schema.of_kind(kind)):
        with contextlib.suppress(DataError):
            if cell := source.read([row], [column.name]).tensors[column.name][0]:
                yield column, cell.read()
