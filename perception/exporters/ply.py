"""`--to ply`: a labelled point cloud for each capture."""

import numpy as np

from gtpipe.perception.exporters.common.dense_labels import ClassMasks, Depths
from gtpipe.perception.exporters.common.exporter import Export, Unusable
from gtpipe.perception.exporters.common.trainer_format import Frame, TrainerFormat, lines
from gtpipe.perception.labels.axes import OPENCV, OPENGL, Axes, Convention
from gtpipe.perception.labels.geometry import decoded_normals
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array

_TYPES = {"float32": "float", "uint8": "uchar", "int32": "int"}
_DIRECTIONS = {Convention.OPENCV: "x right, y down, z forward", Convention.OPENGL: "x right, y up, z backward"}


class Ply(TrainerFormat):
    """Points from a column of positions, or else from depth, with their normals, colours, ids and classes."""

    takes = ("pick",)

    def prepare(self, export: Export) -> None:
        chooser = self.chooser
        sources = chooser.preferred(kinds.POSITION, kinds.DEPTH, kinds.RANGE)
        self._position = chooser.latest(kinds.POSITION) if kinds.POSITION in sources else None
        in_world = self._position is not None and Axes.of(self._position).is_world
        superseded = chooser.superseded(kinds.POSITION) if kinds.POSITION in sources else []
        self._superseded = [pair for pair in superseded if Axes.of(pair[0]).is_world == in_world]
        takes_depth = chooser.candidates(kinds.CAMERA) and not in_world and sources != [kinds.POSITION]
        self._depths = Depths(chooser, as_points=True) if takes_depth else None
        if not (posed := self._position or (self._depths and self._depths.camera)):
            chooser.refuse_stale(*sources)
            raise chooser.lack("points, or depth or range with the camera")
        self._axes = Axes.of(posed)
        if self._axes.convention is Convention.UNITY:  # viewers would show left-handed axes mirrored
            self._axes = OPENGL if in_world else OPENCV
        has_normals = any(Axes.of(each).is_world == in_world for each in chooser.candidates(kinds.NORMAL))
        normal = chooser.latest(kinds.NORMAL) if has_normals else None
        self._normal = normal if normal and Axes.of(normal).is_world == in_world else None
        self._colors, self._mask = chooser.best(kinds.RGB, kinds.IMAGE), chooser.one(kinds.INSTANCE)
        self._classes = ClassMasks(chooser)
        space = "the world's" if in_world else "the camera's"
        self.facts["points"] = f"metres, in {space} frame: {_DIRECTIONS[self._axes.convention]}"
        if self._classes.classes:
            self.facts["classes"] = self._classes.classes.to_json()

    def write(self, frame: Frame) -> None:
        points = self._points(frame)
        kept = np.isfinite(points).all(axis=2) & points.any(axis=2)
        fields = dict(zip("xyz", (points[kept] * OPENCV.signs_to(self._axes)).astype("<f4").T, strict=True))
        if self._normal and frame.has(self._normal.name):
            normals = decoded_normals(frame.read(self._normal.name)[kept], self._normal.encoding)
            normals *= Axes.of(self._normal).signs_to(self._axes)
            fields |= zip(("nx", "ny", "nz"), normals.astype("<f4").T, strict=True)
        if self._colors and frame.has(self._colors.name):
            fields |= zip(("red", "green", "blue"), frame.read(self._colors.name)[kept].T, strict=True)
        if self._mask and frame.has(self._mask.name):
            fields["instance"] = frame.read(self._mask.name)[kept].astype(np.int32)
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
        """The capture's (H, W, 3) points, in OpenCV's convention."""
        if position := frame.first([self._position] if self._position else [], self._superseded):
            return np.asarray(frame.read(position.name) * Axes.of(position).signs_to(OPENCV).astype(np.float32))
        if not self._depths or (points := self._depths.points(frame)) is None:
            raise Unusable("it has neither points, nor depth and a camera's intrinsics")
        return points
