"""A capture's labels for each pixel: its depth, as metres, points or a 16-bit PNG, and its classes."""

import math

import numpy as np

from gtpipe.errors import ArgumentError
from gtpipe.perception.codecs.encoders import encode_png
from gtpipe.perception.exporters.common.trainer_format import Frame
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.labels.column_choice import ColumnChooser, RunLabelers
from gtpipe.perception.labels.id_maps import relabelled
from gtpipe.perception.labels.masks import BlankMasks, InstanceMaskColumns, class_map
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.kinds import IGNORED
from gtpipe.perception.model.schema import Column

_LEVELS = np.iinfo(np.uint16).max - 1  # readers of BOP take the highest for empty space


class Depths:
    """Gives whichever of depth and range a capture has, as the distance along the optical axis."""

    def __init__(self, chooser: ColumnChooser, *, as_points: bool = False) -> None:
        self.columns = list(filter(None, map(chooser.one, chooser.preferred(kinds.DEPTH, kinds.RANGE))))
        self._superseded = chooser.superseded(kinds.DEPTH, kinds.RANGE)
        readable = [*self.columns, *(column for column, _ in self._superseded)]
        cameras = [chooser.camera_of(column) for column in readable if as_points or column.kind == kinds.RANGE]
        self.camera = cameras[0] if cameras else None

    def of(self, frame: Frame) -> Array | None:
        """Metres, with 0 for no surface. None if the capture has none, or has range and no intrinsics."""
        column, camera = frame.first(self.columns, self._superseded), Camera.of(frame[self.camera])
        if column is None or (column.kind == kinds.RANGE and not camera.has_rays):
            return None
        values = frame.read(column.name).astype(np.float32)
        values[~((values > 0) & np.isfinite(values))] = 0
        if column.kind == kinds.DEPTH:
            return values
        depth = camera.depth_from_range(*_rays(camera, values), values)
        return np.nan_to_num(depth) if camera.is_distorted else depth

    def points(self, frame: Frame) -> Array | None:
        """The (H, W, 3) points, which are all 0 where there is no surface."""
        camera = Camera.of(frame[self.camera])
        if not camera.has_rays or (depth := self.of(frame)) is None:
            return None
        points = camera.unproject(*_rays(camera, depth), depth)
        if camera.is_orthographic or camera.is_distorted:
            points[depth == 0] = 0
        return points

    def add_png(self, frame: Frame, path: str, scale: float | None) -> float:
        """Write 16-bit levels of `scale` millimetres, and return it. By default it is 1, or the least that fits."""
        may_coarsen, scale = scale is None, scale or 1.0
        if (metres := self.of(frame)) is None:
            frame.losses["Captures with no depth file, for lack of depth or of intrinsics"] += bool(self.columns)
            return scale
        farthest = float(metres.max())
        if round(farthest * 1000 / scale) > _LEVELS:
            fitting = math.ceil(farthest * 1000 / _LEVELS)
            if not may_coarsen:
                raise ArgumentError(
                    f"{frame}: its depth reaches {farthest:g} m, and a PNG of {scale:g} mm a level ends at "
                    f"{_LEVELS * scale / 1000:g} m. Give `depth_scale={fitting}` or more, or clip the depth in a step."
                )
            frame.losses[f"Captures with a depth_scale above {scale:g}, so that their farthest surface fits"] += 1
            scale = float(fitting)
        # Only "no surface" is 0, however near a surface is.
        levels = np.maximum(np.rint(metres.astype(float) * (1000 / scale)), metres > 0)
        frame.files[path] = encode_png(levels.astype(np.uint16))
        return scale


def _rays(camera: Camera, image: Array) -> tuple[Array, Array]:
    x, y = camera.image_rays(*image.shape)
    return x.astype(np.float32), y.astype(np.float32)


class ClassMasks:
    """Gives maps of class numbers, which count from 1. The background is 0, and no known class is IGNORED."""

    def __init__(self, chooser: ColumnChooser) -> None:
        wanted = chooser.preferred(kinds.SEMANTIC, kinds.INSTANCE)
        semantic = chooser.together(kinds.SEMANTIC) if kinds.SEMANTIC in wanted else []
        names = {mask.name for mask in semantic}
        some_run_has_none = not names or any(names <= lacks for lacks in chooser.lacking.values())
        self._masks, lists = None, list[Column]()
        if kinds.INSTANCE in wanted and some_run_has_none:
            self._masks = InstanceMaskColumns(chooser, (), are_written=True)
            lists = self._masks.labelling(chooser)
        self._labelers = RunLabelers(chooser, [semantic, lists])
        if not self._labelers.columns:
            chooser.refuse_stale(*wanted)
        self.classes = self._labelers.classes(1, background=True) if self._labelers.columns else None
        self._blank_masks = BlankMasks(chooser) if self.classes else None

    def of(self, frame: Frame) -> Array | None:
        """The map of a capture. None unless it has all the columns that its run's classes come from."""
        own = self._labelers.of(frame.key["run"])
        if not (self.classes and self._blank_masks and own and frame.has_all(own)):
            return None
        numbers = self.classes.numbers
        if own[0].kind == kinds.SEMANTIC:
            return frame.checked(self._blank_masks, class_map(frame, 0, own, numbers, IGNORED), own)
        assert self._masks
        mask = self._masks.of(frame.records, frame, 0)
        if not (mask and frame.has_all(self._masks.of_run(frame.key["run"]))):
            return None
        table = {id_: numbers[label] for id_, label in frame.labels(own).items() if id_ and label in numbers}
        return relabelled(frame.checked(self._blank_masks, mask.ids, own), table, IGNORED)
