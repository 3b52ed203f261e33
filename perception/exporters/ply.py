"""`--to ply`: a labelled point cloud for each capture."""

from typing import Any

import numpy as np

from gtpipe.perception.exporters.common.base import TrainerFormat, lines
from gtpipe.perception.exporters.common.class_masks import ClassMasks
from gtpipe.perception.exporters.common.exporter import Export, Unusable
from gtpipe.perception.exporters.common.frame import Frame
from gtpipe.perception.exporters.common.space import Depths, is_in_world
from gtpipe.perception.labels.geometry import decoded_normals, to_opencv
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array

_TYPES = {"float32": "float", "uint8": "uchar", "int32": "int"}
_DIRECTIONS = {"opencv": "x right, y down, z forward", "opengl": "x right, y up, z backward"}


class Ply(TrainerFormat, name="ply"):
    """Points come from a column of positions, or else from depth. Viewers would show Unity's axes mirrored."""

    takes = ("pick",)

    def prepare(self, export: Export) -> None:
        columns = self.columns
        sources = columns.preferred(kinds.POSITION, kinds.DEPTH, kinds.RANGE)
        self._position = columns.one(kinds.POSITION) if kinds.POSITION in sources else None
        self._in_world = bool(self._position and is_in_world(self._position))
        spares = columns.spares(kinds.POSITION) if kinds.POSITION in sources else []
        self._spares = [pair for pair in spares if is_in_world(pair[0]) == self._in_world]
        takes_depth = columns.candidates(kinds.CAMERA) and not self._in_world and sources != [kinds.POSITION]
        self._depths = Depths(columns, as_points=True) if takes_depth else None
        camera = self._depths.camera if self._depths else None
        if not (self._position or camera):
            columns.refuse_stale(*sources)
            raise columns.lack("points, or depth or range with the camera")
        posed = self._position or camera
        self._axes = ((posed and posed.axes) or "unity").partition("_")[0]
        if self._axes not in _DIRECTIONS:
            self._axes = "opengl" if self._in_world else "opencv"
        fitting = any(is_in_world(each) == self._in_world for each in columns.candidates(kinds.NORMAL))
        normal = columns.one(kinds.NORMAL) if fitting else None
        self._normal = normal if normal and is_in_world(normal) == self._in_world else None
        self._colors, self._mask = columns.best(kinds.RGB, kinds.IMAGE), columns.one(kinds.INSTANCE)
        self._classes = ClassMasks(columns)
        frame = "the world's" if self._in_world else "the camera's"
        self.facts["points"] = f"metres, in {frame} frame: {_DIRECTIONS[self._axes]}"
        if self._classes.classes:
            self.facts["classes"] = self._classes.classes.to_json()

    def write(self, frame: Frame) -> Any:
        points = self._points(frame)
        kept = np.isfinite(points).all(axis=2) & points.any(axis=2)
        fields = dict(zip("xyz", (points[kept] * to_opencv(self._axes)).astype("<f4").T, strict=True))
        if self._normal and frame.has(self._normal):
            normals = decoded_normals(frame.pixels(self._normal)[kept], self._normal.encoding)
            normals *= to_opencv(self._normal.axes) * to_opencv(self._axes)
            fields |= zip(("nx", "ny", "nz"), normals.astype("<f4").T, strict=True)
        if self._colors and frame.has(self._colors):
            fields |= zip(("red", "green", "blue"), frame.pixels(self._colors)[kept].T, strict=True)
        if self._mask and frame.has(self._mask):
            fields["instance"] = frame.ids(self._mask)[kept]
        if (classes := self._classes.of(frame)) is not None:
            fields["label"] = classes[kept]
        header = [
            "ply",
            "format binary_little_endian 1.0",
            f"comment {self.facts['points']}",
            f"element vertex {kept.sum()}",
            *(f"property {_TYPES[values.dtype.name]} {name}" for name, values in fields.items()),
            "end_header",
        ]
        body = np.rec.fromarrays(list(fields.values()))
        frame.files[f"{frame.split}/{frame.stem}.ply"] = lines(header) + body.tobytes()

    def _points(self, frame: Frame) -> Array:
        """In OpenCV's axes."""
        if position := frame.first([self._position] if self._position else [], self._spares):
            return np.asarray(frame.pixels(position) * to_opencv(position.axes).astype(np.float32))
        if not self._depths or (points := self._depths.points(frame)) is None:
            raise Unusable("it has neither points, nor depth and a camera's intrinsics")
        return points
