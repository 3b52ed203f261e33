"""One capture's columns, in the forms in which the checks compare them."""

import functools
import itertools
from typing import Any, NamedTuple

import numpy as np
import pyarrow.compute as pc

from gtpipe.perception.labels.axes import OPENCV, Axes
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.labels.classes import covered_classes
from gtpipe.perception.labels.geometry import rotation_matrix
from gtpipe.perception.labels.id_maps import regions
from gtpipe.perception.labels.masks import with_one_ignored_id
from gtpipe.perception.labels.objects import VISIBLE, Objects
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import Column

_MOST_SAMPLES = 30_000


class Joints(NamedTuple):
    """The labelled keypoints of one object."""

    indices: Array
    places: Array
    """x and y in the image."""
    is_visible: Array
    positions: Array
    """In OpenCV's camera axes."""
    has_position: Array


class ObjectList:
    """A column's objects, with the look-ups by instance id that the checks need."""

    def __init__(self, column: Column, objects: Objects, camera: Camera) -> None:
        self.column, self.objects, self._camera, self.classes = column, objects, camera, covered_classes(column)
        self.ids: list[int] = objects.ids.tolist()
        self.places = {id_: place for place, id_ in enumerate(self.ids)}
        # `Objects.names` gives the same, but builds an Arrow table each time, which one capture does not repay.
        records = [] if column.kind == kinds.OCCLUSION else zip(*map(self._values, ("label_id", "label")), strict=True)
        names = (column.labels.get(label_id) or label for label_id, label in records)
        self.names: dict[int, str] = {id_: name for id_, name in zip(self.ids, names, strict=False) if name}
        """The class of each object that has one."""

    def field(self, name: str) -> dict[int, Any]:
        """One field of each object in which it is not null."""
        return {id_: value for id_, value in zip(self.ids, self._values(name), strict=True) if value is not None}

    def _values(self, name: str) -> Any:
        return self.objects.items.field(name).to_pylist()

    @functools.cached_property
    def edges(self) -> Array:
        """The left, top, right and bottom of each 2D box."""
        edges = self.objects.boxes.astype(float)
        edges[:, 2:] += edges[:, :2]
        return edges

    @functools.cached_property
    def joints(self) -> dict[int, Joints]:
        """The keypoints of each object."""
        points = self.objects.inner("points")
        points = points.take(points["state"] > 0)
        fields = (
            points["index"],
            np.stack([points["x"], points["y"]], axis=1).astype(float),
            points["state"] == VISIBLE,
            self._camera.seen(points.vectors("position", 3), Axes.of(self.column)),
            np.asarray(pc.list_value_length(points.items.field("position"))) == 3,
        )
        spans = zip(self.ids, itertools.pairwise(points.offsets), strict=True)
        return {id_: Joints(*(values[start:stop] for values in fields)) for id_, (start, stop) in spans}


class Mask:
    """An instance or semantic mask, with the extent and the pixel count of each id."""

    def __init__(self, column: Column, ids: Array) -> None:
        ids = with_one_ignored_id(column, ids)
        self.column, self.ids, self.regions = column, ids, regions(ids)
        found = self.regions.ids.tolist()
        self.extents: dict[int, Array] = dict(zip(found, self.regions.extents, strict=True))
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
        """The flat indices of the pixels that differ from the one to their left, and from the one above."""
        differs = np.zeros((2, *self.ids.shape), bool)
        np.not_equal(self.ids[:, 1:], self.ids[:, :-1], out=differs[0, :, 1:])
        np.not_equal(self.ids[1:], self.ids[:-1], out=differs[1, 1:])
        return np.flatnonzero(differs[0]), np.flatnonzero(differs[1])


class Boxes3D(ObjectList):
    """A list of 3D boxes in OpenCV's camera axes, and their projections. A box with a null fails every test."""

    def __init__(self, column: Column, objects: Objects, camera: Camera) -> None:
        super().__init__(column, objects, camera)
        axes = Axes.of(column)
        translations, sizes, rotations = poses = objects.poses
        self.is_whole = np.isfinite(np.hstack(poses)).all(axis=1)
        self.centres, self.halves = camera.seen(translations, axes), np.abs(sizes) / 2
        self._rotations = rotation_matrix(rotations) * axes.signs_to(OPENCV)[:, None]
        u, v, is_in_front = camera.project(camera.outline(objects.corners(axes)))
        outlines = np.where(np.reshape(is_in_front.all(axis=1), (-1, 1, 1)), np.stack([u, v], axis=2), np.nan)
        self.corners = outlines[:, :8]
        """(N, 8, 2) in the image. NaN for a box that reaches behind the camera."""
        self.edges = np.hstack([outlines.min(axis=1), outlines.max(axis=1)])

    def samples_of(self, mask: Mask) -> tuple[Array, Array, Array]:
        """The row and column of the mask's sampled pixels that have a box, and the place of that box."""
        rows, columns, ids = mask.samples
        owners = self.objects.find(ids)
        has_box = np.isin(owners, np.flatnonzero(self.is_whole))
        return rows[has_box], columns[has_box], owners[has_box]

    def distances(self, owners: Array, points: Array) -> Array:
        """How far each point lies outside its box."""
        excess = np.abs(self._in_box_axes(owners, points - self.centres[owners])) - self.halves[owners]
        return np.asarray(np.maximum.reduce(excess.T))

    def are_hit(self, owners: Array, u: Array, v: Array, margins: Array) -> Array:
        """Whether the ray through each place in the image meets its box, enlarged by that box's margin."""
        x, y = self._camera.rays(u, v)
        near, far = (self._camera.unproject(x, y, np.array(depth)) for depth in (0.0, 1.0))
        start, along = self._in_box_axes(owners, near - self.centres[owners]), self._in_box_axes(owners, far - near)
        halves = (self.halves + margins[:, None])[owners]
        first, second = ((-halves - start) / along).T, ((halves - start) / along).T
        enters, leaves = np.fmax.reduce(np.fmin(first, second)), np.fmin.reduce(np.fmax(first, second))
        return np.asarray(leaves >= np.maximum(enters, 0))

    def _in_box_axes(self, owners: Array, vectors: Array) -> Array:
        return np.asarray(np.einsum("nij,ni->nj", self._rotations[owners], vectors))


class Surface(NamedTuple):
    """A column of depth, range or positions."""

    column: Column
    values: Array
    camera: Camera

    def is_at(self, rows: Any, columns: Any) -> Array:
        """Whether these pixels have a surface."""
        values = self.values[rows, columns]
        has_value = np.isfinite(values) & (values != 0)
        return np.asarray(has_value.any(axis=-1) if self.column.kind == kinds.POSITION else has_value)

    def points(self, rows: Array, columns: Array) -> Array:
        """The points that these pixels show, in OpenCV's camera axes."""
        values = self.values[rows, columns].astype(float)
        if self.column.kind == kinds.POSITION:
            return self.camera.seen(values, Axes.of(self.column))
        x, y = self.camera.rays(columns + 0.5, rows + 0.5)
        depths = self.camera.depth_from_range(x, y, values) if self.column.kind == kinds.RANGE else values
        return self.camera.unproject(x, y, depths)


def channels_last(column: Column, values: Array) -> Array:
    """View a tensor as (H, W, C), even if it has no channels."""
    order = [column.dims.index(dim) for dim in (kinds.HEIGHT, kinds.WIDTH, kinds.CHANNEL) if dim in column.dims]
    return np.atleast_3d(values.transpose(order))


def is_uniform(pixels: Array) -> bool:
    """Whether all pixels of an (H, W, C) array are equal, or NaN. A few of them settle it for most images."""
    return all(((part == pixels[0, 0]) | (part != part)).all() for part in (pixels[::16, ::16], pixels))


def reaches_all_sides(is_set: Array, within: int) -> bool:
    """Whether a 2D array is true somewhere within that many pixels of each of its sides."""
    return all(side.any() for side in (is_set[:within], is_set[-within:], is_set[:, :within], is_set[:, -within:]))
