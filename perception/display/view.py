"""What there is to show of one capture: layers of pixels, and shapes to draw over them."""

import colorsys
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.codecs.encoders import painted
from gtpipe.perception.labels.axes import OPENGL, Axes
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.labels.geometry import CURVE, along_edges, box_corners, decoded_normals
from gtpipe.perception.labels.masks import with_one_ignored_id
from gtpipe.perception.labels.objects import BOX_FIELDS, VISIBLE
from gtpipe.perception.labels.skeletons import bones
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.image_values import BYTE_SCALE, full_scale, is_colorized
from gtpipe.perception.model.kinds import Kind
from gtpipe.perception.model.links import UNKNOWN, camera_of
from gtpipe.perception.model.schema import Column, Schema

_NEAR_TO_FAR = np.array([[253, 231, 37], [94, 201, 98], [33, 145, 140], [59, 82, 139], [68, 1, 84]])
_FARTHEST_DRAWN = 1e5
_BACKDROPS = kinds.RGB, kinds.IMAGE, kinds.DEPTH, kinds.RANGE, *kinds.IDS, kinds.MAP, kinds.FLOW
_ARROWS_A_SIDE = 32

Line = tuple[float, float, float, float]
Joint = tuple[float, float, bool]
"""The x and y of a labelled keypoint, and whether it is visible."""


class Box(NamedTuple):
    """A 2D box with its object's class name."""

    instance_id: int
    name: str
    x: float
    y: float
    width: float
    height: float


def color_of(instance_id: int) -> tuple[int, ...]:
    """An object's RGB colour. Steps of the golden ratio keep the hues of neighbouring ids apart."""
    return tuple(round(255 * part) for part in colorsys.hsv_to_rgb(instance_id * 0.618034 % 1, 0.75, 1))


class View:
    """One image, and the labels of its camera. Each layer is bytes, or None.

    Of several columns of a kind, it shows the first that the capture has, and of 2D boxes all.
    """

    def __init__(self, schema: Schema, capture: Mapping[str, Any]) -> None:
        self._capture = capture
        # What is out of date, or shows labels in colours, is drawn on only if there is nothing else.
        self._columns = sorted(schema.values(), key=lambda each: bool(each.superseded_by) or is_colorized(each))
        shown, _ = self._first(*_BACKDROPS, *kinds.OBJECT_LISTS, kinds.CAMERA)
        self._columns = _seen_with(shown, self._columns)
        _, camera = self._first(kinds.CAMERA)
        stated = (camera["width"], camera["height"]) if camera and camera["width"] and camera["height"] else None
        column, pixels = self._first(*_BACKDROPS)
        if column and pixels.count:
            self.image = _as_image(column, pixels.numpy())
        elif stated:
            self.image = np.full((stated[1], stated[0], 3), 64, np.uint8)
        else:
            raise DataError("This capture has neither an image nor a camera, so there is nothing to draw on.")
        self.size: tuple[int, int] = stated or (self.image.shape[1], self.image.shape[0])
        """The width and height that shapes refer to, and that every layer is taken to cover."""

    def masks(self) -> Array | None:
        """The instance or semantic mask as RGBA, which is clear where there is no object."""
        column, mask = self._first(*kinds.IDS)
        if column is None or len(mask.shape) != 2:
            return None
        ids = with_one_ignored_id(column, mask.numpy())
        return painted(ids, lambda id_: (*color_of(id_), 255) if id_ > 0 else (0, 0, 0, 0))

    def depth(self) -> Array | None:
        """The depth or range in colours from yellow to dark blue, on a logarithmic scale."""
        if (depth := self._first(kinds.DEPTH, kinds.RANGE)[1]) is None:
            return None
        is_surface = (depth.numpy() > 0) & np.isfinite(depth.numpy())
        colors, logs = np.zeros((*depth.shape, 3), np.uint8), np.log(depth.numpy()[is_surface], dtype=float)
        if len(logs):
            ramp = np.transpose([np.interp(np.linspace(0, 4, 256), range(5), each) for each in _NEAR_TO_FAR.T])
            colors[is_surface] = ramp.astype(np.uint8)[((logs - logs.min()) * (255 / (np.ptp(logs) or 1))).astype(int)]
        return colors

    def normals(self) -> Array | None:
        """The normals as in a normal map: red to the right, green up, and blue toward the viewer."""
        column, values = self._first(kinds.NORMAL)
        if column is None or values.shape[-1] != 3:
            return None
        unit = decoded_normals(values.numpy(), column.encoding) * Axes.of(column).signs_to(OPENGL)
        return np.where(unit.any(axis=2, keepdims=True), unit * 127.5 + 127.5, 0).astype(np.uint8)

    def flow(self) -> Array | None:
        """The flow in colours: its direction is the hue, with red to the right, and the fastest is the brightest."""
        if (vectors := self._flow()) is None:
            return None
        lengths = np.hypot(*np.moveaxis(vectors, 2, 0))[..., None]
        angles = np.arctan2(vectors[..., 1:], vectors[..., :1]) - np.radians([0, 120, 240])
        return (
            np.asarray((np.cos(angles) + 0.5).clip(0, 1) * lengths * (255 / (lengths.max() or 1)))
            .round()
            .astype(np.uint8)
        )

    def arrows(self) -> list[Line]:
        """The flow of a grid of pixels, as lines from each to where it goes. Those that stay have none."""
        if (vectors := self._flow()) is None:
            return []
        gap = max(max(vectors.shape) // _ARROWS_A_SIDE, 1)
        y, x = np.mgrid[gap // 2 : vectors.shape[0] : gap, gap // 2 : vectors.shape[1] : gap].reshape(2, -1)
        starts, moves = np.column_stack([x, y]) + 0.5, vectors[y, x]
        lines = np.hstack([starts, starts + moves]) * np.tile(np.divide(self.size, vectors.shape[1::-1]), 2)
        return list(filter(_is_drawable, map(tuple, lines[np.abs(moves).max(axis=1) >= 0.5].tolist())))

    def _flow(self) -> Array | None:
        column, values = self._first(kinds.FLOW)
        if column is None or not values.count:
            return None
        vectors = np.moveaxis(values.numpy(), column.dims.index(kinds.CHANNEL), 2)
        return np.asarray(np.nan_to_num(vectors.astype(float), posinf=0, neginf=0))

    def classes(self) -> set[str]:
        """The class names of the capture's objects."""
        lists = self._held(kinds.BOXES2D, kinds.BOXES3D, kinds.INSTANCES)
        return {_name(each, column) for column, objects in lists for each in objects}

    def boxes(self) -> list[Box]:
        """The 2D boxes, the largest first."""
        found = dict.fromkeys(
            Box(box["instance_id"], _name(box, column) + " (crowd)" * (column.kind == kinds.CROWDS), *numbers)
            for column, boxes in self._held(kinds.BOXES2D, kinds.CROWDS)
            for box in boxes
            if _is_drawable(numbers := [box[name] for name in BOX_FIELDS])
        )
        return sorted(found, key=lambda box: -box.width * box.height)

    def edges(self) -> Iterator[tuple[int, list[Line]]]:
        """Each 3D box's instance id, and its edges that are in front of the camera."""
        column, boxes = self._first(kinds.BOXES3D)
        camera_column, record = self._first(kinds.CAMERA)
        if not (column and camera_column and record["fx"] is not None):
            return
        camera = Camera.of(record, Axes.of(camera_column))
        for box in boxes:
            pose = box["translation"], box["size"], box["rotation"]
            if [len(each or ()) for each in pose] == [3, 3, 4]:
                corners = camera.seen(box_corners(*pose), Axes.of(column))
                u, v, in_front = camera.project(along_edges(corners, CURVE if camera.is_distorted else CURVE[[0, -1]]))
                pieces = np.stack([u[:, :-1], v[:, :-1], u[:, 1:], v[:, 1:]], axis=2)
                lines = map(tuple, pieces[in_front[:, :-1] & in_front[:, 1:]].tolist())
                yield box["instance_id"], list(filter(_is_drawable, lines))

    def skeletons(self) -> Iterator[tuple[list[Line], list[Joint]]]:
        """Each object's bones and labelled joints."""
        column, people = self._first(kinds.KEYPOINTS)
        links = bones(column) if column else []
        for person in people or ():
            points = person["points"] or ()
            labelled = (each for each in points if each["state"] and _is_drawable([each["x"], each["y"]]))
            at = {each["index"]: (each["x"], each["y"], each["state"] == VISIBLE) for each in labelled}
            yield [(*at[a][:2], *at[b][:2]) for a, b in links if a in at and b in at], list(at.values())

    def _first(self, *wanted: Kind) -> tuple[Column | None, Any]:
        return next(self._held(*wanted), (None, None))

    def _held(self, *wanted: Kind) -> Iterator[tuple[Column, Any]]:
        columns = (column for kind in wanted for column in self._columns if column.kind == kind)
        return ((each, value) for each in columns if (value := self._capture[each.name]) is not None)


def _seen_with(shown: Column | None, columns: Sequence[Column]) -> list[Column]:
    """The columns that have the camera of `shown`, and that camera."""
    if shown is None:
        return list(columns)

    def camera(column: Column) -> str | None:
        try:
            return found.name if (found := camera_of(column, columns)) else None
        except ArgumentError:
            return UNKNOWN

    own = camera(shown)
    if own == UNKNOWN and sum(each.kind == shown.kind and not each.derived_from for each in columns) > 1:
        return [shown]  # The labels may be those of the other image.
    return [each for each in columns if camera(each) == own]


def _name(record: Mapping[str, Any], column: Column) -> str:
    return str(column.labels.get(record["label_id"]) or record["label"] or record["label_id"])


def _is_drawable(numbers: Any) -> bool:
    return all(each is not None and abs(each) < _FARTHEST_DRAWN for each in numbers)


def _as_image(column: Column, values: Array) -> Array:
    """Any tensor that lies over the frame as (H, W, 3) bytes."""
    values = np.atleast_3d(values)
    if column.dims == kinds.CHANNELS_FIRST:
        values = values.transpose(1, 2, 0)
    if values.dtype != np.uint8 or column.kind not in (kinds.RGB, kinds.IMAGE):
        values = np.nan_to_num(values.astype(float), posinf=0, neginf=0)
        if "std" in column.details:
            values = (values * column.details["std"] + column.details["mean"]) * 255
        elif column.kind in (kinds.RGB, kinds.IMAGE) and (white := full_scale(column)):
            values = values * (BYTE_SCALE / white)
        elif column.kind != kinds.RGB or values.max() <= 1:
            values = (values - values.min()) * (255 / (np.ptp(values) or 1))
        values = values.round().clip(0, 255).astype(np.uint8)
    return np.take(values, [0, 1, 2] if values.shape[2] >= 3 else [0, 0, 0], axis=2)
