"""Turning what renderers write into the values of our columns."""

import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import numpy as np

from gtpipe.perception.codecs.decoders import Size
from gtpipe.perception.codecs.samples import decode_samples
from gtpipe.perception.io.json_fields import NUMBER, ValueType
from gtpipe.perception.io.source_files import Damage, DamagedFileError
from gtpipe.perception.labels.axes import OPENCV
from gtpipe.perception.labels.camera import PERSPECTIVE, Intrinsics
from gtpipe.perception.labels.poses import Extrinsics
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.location import Location
from gtpipe.perception.model.tensor_column import LazyTensor

Record = dict[str, Any]

IN_OPENCV_CAMERA = Extrinsics.from_world(np.eye(3), np.zeros(3), OPENCV)
"""For poses that are given in the camera's frame."""
MOST_16_BITS = 65535
_LARGEST_FACTOR = 1e30  # times a 16-bit level, it still fits a float32
NO_SURFACE_IN_BLENDER = 1e7
"""Blender gives 1e10 or more for empty space, and antialiasing leaves fractions of that along edges."""


def _number_above(low: float, expected: str) -> ValueType:
    def convert(stated: list[Any]) -> list[Any]:
        numbers = NUMBER.convert(stated)
        if not all(low < number < _LARGEST_FACTOR for number in numbers):
            raise ValueError
        return numbers

    return ValueType(expected, convert)


FINITE, POSITIVE = _number_above(-_LARGEST_FACTOR, "a finite number"), _number_above(0, "a finite number above 0")


def tensor(kind: Kind, size: Size | None, load: Callable[[], Array]) -> LazyTensor:
    """Return a tensor of a kind's shape and type, whose values `load` gives."""
    assert size and kind.element_type
    shape, dtype = (*size, kind.channels) if kind.channels else size, kind.element_type.dtype
    return LazyTensor.loading(shape, lambda: np.ascontiguousarray(load(), dtype))


def samples(path: Location, size: Size | None, dtypes: Sequence[str], channels: Sequence[int]) -> Array:
    """Return the (H, W, C) numbers of an image file, which must have one of these types and numbers of channels."""
    assert size
    found = decode_samples(path, size)
    if found.dtype.name not in dtypes or found.shape[2] not in channels:
        wanted = f"{' or '.join(map(str, channels))} of {' or '.join(dtypes)}"
        raise DamagedFileError(path, f"a pixel has {found.shape[2]} of {found.dtype.name}, but should have {wanted}")
    return found


def distances(values: Array, no_surface: float = math.inf) -> Array:
    """Return distances with 0 where they are not between 0 and `no_surface`."""
    return np.where((values > 0) & (values < no_surface), values, 0)


def normals(levels: Array, to_camera: Array) -> Array:
    """Encode normals as our column does. `levels` is (n + 1) / 2, in the axes that the matrix starts from."""
    vectors = (levels.astype(np.float32) * 2 - 1) @ (to_camera.T * [1, 1, -1]).astype(np.float32)
    # No surface is a zero vector, or black. Antialiased edges lie between that and a unit vector.
    has_surface = np.abs(np.linalg.norm(vectors, axis=2, keepdims=True) - 1) < 0.5
    return np.where(has_surface, (vectors + 1) / 2, 0)


def camera(size: Size | None, lens: Intrinsics, extrinsics: Extrinsics | None, projection: str = PERSPECTIVE) -> Record:
    """Return the value of `camera`."""
    height, width = size or (None, None)
    position, rotation = (each.tolist() for each in extrinsics.pose()) if extrinsics else (None, None)
    pose = {"position": position, "rotation": rotation}
    return {"width": width, "height": height, **lens._asdict(), **pose, "projection": projection}


def checked_rotation(matrix: Array, what: str) -> Array:
    """Return a camera's 3x3 matrix without any scale. Raises Damage if that is no rotation."""
    with np.errstate(all="ignore"):
        rotation: Array = matrix / (scale := np.cbrt(np.linalg.det(matrix)))
        if not (scale > 0 and np.abs(rotation @ rotation.T - np.eye(3)).max() < 0.01):
            raise Damage(f"{what} holds no rotation")
    return rotation


def objects(ids: Iterable[int], label_ids: Iterable[int | None], labels: Mapping[int, str]) -> list[Record]:
    """Return the fields that all lists of objects start with."""
    return [
        {"instance_id": id_, "label_id": label_id, "label": None if label_id is None else labels.get(label_id)}
        for id_, label_id in zip(ids, label_ids, strict=True)
    ]


def with_boxes2d(listed: Sequence[Record], boxes: Iterable[Sequence[float]]) -> list[Record]:
    """Add each object's x, y, width and height."""
    pairs = zip(listed, boxes, strict=True)
    return [each | {"x": x, "y": y, "width": width, "height": height} for each, (x, y, width, height) in pairs]


def with_boxes3d(listed: Sequence[Record], placed: tuple[Array, Array, Array]) -> list[Record]:
    """Add what `Extrinsics.boxes` gives. A box that is not finite gets nulls."""
    return [
        each if math.isnan(size[0]) else each | {"translation": centre, "size": size, "rotation": rotation}
        for each, centre, size, rotation in zip(listed, *(part.tolist() for part in placed), strict=True)
    ]


def object_metric(name: str, fields: Mapping[int, Record]) -> Record:
    """Return an entry of `metrics` with what else the renderer says of each object. `Dataset.objects` shows it."""
    return {"id": name, "values": [{**own, "instanceId": id_} for id_, own in fields.items()]}
