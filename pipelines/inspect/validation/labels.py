"""A capture's label columns, in the forms in which they are compared."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from gtpipe.perception.io.json_fields import JsonObject
from gtpipe.perception.labels.camera import ORTHOGRAPHIC
from gtpipe.perception.labels.classes import own_classes
from gtpipe.perception.labels.geometry import box_corners, project, rotation_matrix, to_opencv
from gtpipe.perception.labels.id_maps import regions
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column

_MOST_SAMPLES = 30_000
VISIBLE = 2
"""A keypoint's state."""


class Objects:
    """One list of objects. A number that is null is NaN in its arrays."""

    def __init__(self, column: Column, records: Sequence[JsonObject | None]) -> None:
        self.column = column
        self.records = [each for each in records if each and each["instance_id"] is not None]
        self.ids: list[int] = [each["instance_id"] for each in self.records]
        self.places = {id_: place for place, id_ in enumerate(self.ids)}
        self.classes = covered_classes(column)
        names = (column.labels.get(each.get("label_id", -1)) or each.get("label") for each in self.records)
        self.names: dict[int, str] = {id_: name for id_, name in zip(self.ids, names, strict=True) if name}

    def numbers(self, *fields: str) -> Array:
        return np.array([[each[name] for name in fields] for each in self.records], float).reshape(-1, len(fields))

    def vectors(self, field: str, length: int) -> Array:
        return vectors(self.records, field, length)

    @functools.cached_property
    def edges(self) -> Array:
        """The left, top, right and bottom of each 2D box."""
        edges = self.numbers("x", "y", "width", "height")
        edges[:, 2:] += edges[:, :2]
        return edges


class Mask:
    """An instance or semantic mask."""

    def __init__(self, column: Column, ids: Array) -> None:
        self.column, self.ids, self.regions = column, ids, regions(ids)
        found = self.regions.ids.tolist()
        self.extents: dict[int, list[int]] = dict(zip(found, self.regions.extents.tolist(), strict=True))
        self.counts: dict[int, int] = dict(zip(found, self.regions.counts.tolist(), strict=True))

    @functools.cached_property
    def samples(self) -> tuple[Array, Array, Array]:
        """The row, column and id of evenly spread pixels that are not background."""
        pixels = np.flatnonzero(self.ids > 0)
        pixels = pixels[:: len(pixels) // _MOST_SAMPLES + 1]
        rows, columns = np.divmod(pixels, self.ids.shape[1])
        return rows, columns, self.ids.reshape(-1)[pixels]

    @functools.cached_property
    def boundaries(self) -> tuple[Array, Array]:
        """The flat places of the pixels that differ from the one to their left, and from the one above."""
        differs = np.zeros((2, *self.ids.shape), bool)
        np.not_equal(self.ids[:, 1:], self.ids[:, :-1], out=differs[0, :, 1:])
        np.not_equal(self.ids[1:], self.ids[:-1], out=differs[1, 1:])
        return np.flatnonzero(differs[0]), np.flatnonzero(differs[1])


class Pinhole:
    """A camera with intrinsics. Points and rays are in OpenCV's axes."""

    def __init__(self, column: Column, record: Mapping[str, Any]) -> None:
        self.column, self.record = column, record
        self.is_orthographic = record["projection"] == ORTHOGRAPHIC

    def rays(self, u: Array, v: Array) -> tuple[Array, Array]:
        """Origins and directions. The point at depth z is origin + z * direction."""
        camera = self.record
        across = np.stack([(u - camera["cx"]) / camera["fx"], (v - camera["cy"]) / camera["fy"], np.zeros(len(u))], 1)
        forward = np.broadcast_to([0.0, 0.0, 1.0], across.shape)
        return (across, forward) if self.is_orthographic else (np.zeros_like(across), across + forward)

    def project(self, points: Array) -> tuple[Array, Array, Array]:
        return project(points, self.record, "opencv")

    def pixel_width(self, z: Array) -> Array:
        """In metres, at these depths."""
        focal = min(abs(self.record["fx"]), abs(self.record["fy"]))
        return np.asarray((np.ones_like(z) if self.is_orthographic else np.abs(z)) / focal)

    def seen(self, points: Array, axes: str | None) -> Array:
        """Points of a column with those axes, as the camera sees them."""
        points = points * to_opencv(axes)
        if not is_in_world(axes):
            return points
        signs = to_opencv(self.column.axes)
        position, rotation = vectors([self.record], "position", 3)[0], vectors([self.record], "rotation", 4)[0]
        return np.asarray((points * signs - position) @ rotation_matrix(rotation) * signs)


class Boxes3D:
    """The 3D boxes of one list, in OpenCV's axes. All tests fail for a box that has a null."""

    def __init__(self, objects: Objects, camera: Pinhole) -> None:
        self.objects, self.column, signs = objects, objects.column, to_opencv(objects.column.axes)
        pose = objects.vectors("translation", 3), objects.vectors("size", 3), objects.vectors("rotation", 4)
        self.is_whole = np.isfinite(np.hstack(pose)).all(axis=1)
        self.centres, self.halves = pose[0] * signs, np.abs(pose[1]) / 2
        self._axes = rotation_matrix(pose[2]) * signs[:, None]
        u, v, is_in_front = camera.project(box_corners(*pose) * signs)
        self.corners = np.where(np.reshape(is_in_front.all(axis=1), (-1, 1, 1)), np.stack([u, v], axis=2), np.nan)
        """(N, 8, 2) in the image. NaN for a box that reaches behind the camera."""
        self.edges = np.hstack([self.corners.min(axis=1), self.corners.max(axis=1)])

    def owners(self, ids: Array) -> Array:
        """The place of each id's box, or -1."""
        places = np.flatnonzero(self.is_whole)
        if not len(places):
            return np.full(len(ids), -1)
        own = np.array(self.objects.ids)[places]
        order = np.argsort(own)
        found = order[np.searchsorted(own, ids, sorter=order).clip(max=len(own) - 1)]
        return np.where(own[found] == ids, places[found], -1)

    def distances(self, owners: Array, points: Array) -> Array:
        """How far each point lies outside its box."""
        excess = np.abs(self._turned(owners, points - self.centres[owners])) - self.halves[owners]
        return np.asarray(np.maximum.reduce(excess.T))

    def are_hit(self, owners: Array, origins: Array, directions: Array, margins: Array) -> Array:
        """Whether each ray passes through its box, made larger by a margin for each box."""
        start, along = self._turned(owners, origins - self.centres[owners]), self._turned(owners, directions)
        halves = (self.halves + margins[:, None])[owners]
        first, second = ((-halves - start) / along).T, ((halves - start) / along).T
        enters, leaves = np.fmax.reduce(np.fmin(first, second)), np.fmin.reduce(np.fmax(first, second))
        return np.asarray(leaves >= np.maximum(enters, 0))

    def _turned(self, owners: Array, values: Array) -> Array:
        return np.asarray(np.einsum("nij,ni->nj", self._axes[owners], values))


class Surface:
    """A column of depth, range or positions."""

    def __init__(self, column: Column, values: Array, camera: Pinhole | None) -> None:
        self.column, self.values, self._camera = column, values, camera

    def is_at(self, rows: Any, columns: Any) -> Array:
        """Whether these pixels have a surface."""
        values = self.values[rows, columns]
        has_value = np.isfinite(values) & (values != 0)
        return np.asarray(has_value.any(axis=-1) if self.column.kind == kinds.POSITION else has_value)

    def points(self, rows: Array, columns: Array) -> Array:
        """Those of these pixels, as the camera sees them."""
        assert self._camera
        values = self.values[rows, columns].astype(float)
        if self.column.kind == kinds.POSITION:
            return self._camera.seen(values, self.column.axes)
        origins, directions = self._camera.rays(columns + 0.5, rows + 0.5)
        if self.column.kind == kinds.RANGE:
            squared = np.einsum("ni,ni->n", origins, origins), np.einsum("ni,ni->n", directions, directions)
            values = np.sqrt((values * values - squared[0]) / squared[1])
        return np.asarray(origins + values[:, None] * directions)


class Joints:
    """The keypoints of one object that are in the image."""

    def __init__(self, record: JsonObject) -> None:
        points = [each for each in record["points"] or () if each and each["state"]]
        self.indices = np.array([each["index"] for each in points])
        self.places = np.array([(each["x"], each["y"]) for each in points], float).reshape(-1, 2)
        self.is_visible = np.array([each["state"] == VISIBLE for each in points], bool)
        self.positions = vectors(points, "position", 3)
        self.has_position = np.array([len(each["position"] or ()) == 3 for each in points], bool)


def vectors(records: Sequence[Mapping[str, Any]], field: str, length: int) -> Array:
    """(N, length), with NaN for a vector that is null or has another length."""
    found = [each[field] if len(each[field] or ()) == length else [None] * length for each in records]
    return np.array(found, float).reshape(-1, length)


def covered_classes(column: Column) -> set[str]:
    """Those that its labeler is known to label. A semantic mask's table may be borrowed, but its palette is its own."""
    names = own_classes(column)
    return names.intersection(column.details["palette"]) if "palette" in column.details else names


def is_in_world(axes: str | None) -> bool:
    return (axes or "").endswith("world")


def box_text(edges: Sequence[float] | Array) -> str:
    left, top, right, bottom = np.round(edges, 2)
    return f"{right - left:g}x{bottom - top:g} at ({left:g}, {top:g})"
