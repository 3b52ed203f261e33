"""Hashes of what a capture shows. Two renders of a scene share one if they have a labeler or an image in common."""

import contextlib
import json
from collections.abc import Sequence
from typing import Any

import numpy as np
import xxhash

from gtpipe.errors import DataError
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Source
from gtpipe.perception.model.kinds import Kind

_GEOMETRY = {
    kinds.BOXES3D: ("translation", "size", "rotation"),
    kinds.BOXES2D: ("x", "y", "width", "height"),
    kinds.KEYPOINTS: ("points",),
}
# In order of preference: a second render seldom has exactly the same image.
_PIXELS = kinds.INSTANCE, kinds.SEMANTIC, kinds.DEPTH, kinds.RANGE, kinds.RGB, kinds.IMAGE, kinds.MAP, kinds.TENSOR


def content_hashes(source: Source, row: int, with_pixels: bool) -> dict[str, str]:
    """A hash of each kind of label that has objects. Pixels are hashed if that is asked for, or if there are none."""
    hashes: dict[str, str | None] = {}
    # Damage is reported when the row is read for its own sake.
    with contextlib.suppress(DataError):
        hashes |= _geometry_hashes(source, row)
    if with_pixels or not hashes:
        hashes["pixels"] = _pixel_hash(source, row, _PIXELS)
    if with_pixels:
        hashes["image"] = image_hash(source, row)
    return {what: value for what, value in hashes.items() if value}


def image_hash(source: Source, row: int) -> str | None:
    """None if the row has no image."""
    return _pixel_hash(source, row, [kinds.RGB])


def json_hash(content: Any) -> str:
    """15 hex digits, which fit an int64."""
    return xxhash.xxh3_64_hexdigest(json.dumps(content, sort_keys=True).encode())[:15]


def _geometry_hashes(source: Source, row: int) -> dict[str, str]:
    """Of the camera's pose and the objects' geometry. Ids and their order may differ between renders."""
    schema = source.schema
    (values,) = source.read([row], [each.name for each in schema.of_kind(kinds.CAMERA, *_GEOMETRY)]).records.to_pylist()
    cameras = filter(None, (values[column.name] for column in schema.of_kind(kinds.CAMERA)))
    poses, hashes = [(camera["position"], camera["rotation"]) for camera in cameras], {}
    for kind, fields in _GEOMETRY.items():
        if objects := [each for column in schema.of_kind(kind) for each in values[column.name] or ()]:
            geometry = sorted(json.dumps([each[field] for field in fields]) for each in objects)
            hashes[kind.name] = json_hash([poses, geometry])
    return hashes


def _pixel_hash(source: Source, row: int, wanted: Sequence[Kind]) -> str | None:
    """Of the first tensor that is not all zeros. Of a mask only the edges count, since its ids may be renumbered."""
    with contextlib.suppress(DataError):
        for column in (column for kind in wanted for column in source.schema.of_kind(kind)):
            if cell := source.read([row], [column.name]).tensors[column.name][0]:
                values = np.diff(cell.read()) != 0 if column.kind in kinds.IDS else cell.read()
                if values.any():
                    return json_hash(xxhash.xxh3_64_hexdigest(values.tobytes()))
    return None
