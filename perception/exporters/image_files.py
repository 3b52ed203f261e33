"""`--to images`: images, class masks, depth and cameras as files of the same names."""

import json
from typing import Any

import numpy as np

from gtpipe.perception.codecs.encoders import encode_png
from gtpipe.perception.exporters.common.cameras import WORLD_AXES, camera_matrix, camera_to_world
from gtpipe.perception.exporters.common.dense_labels import ClassMasks, Depths
from gtpipe.perception.exporters.common.exporter import Export
from gtpipe.perception.exporters.common.trainer_format import Frame, TrainerFormat
from gtpipe.perception.labels.axes import OPENCV, Axes
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.model import kinds


class ImageFiles(TrainerFormat):
    """Folders of images, masks, depth and cameras, for segmentation and depth estimation."""

    takes = "pick", "jpeg", "depth_scale"

    def prepare(self, export: Export) -> None:
        self.choose_image()
        self._masks, self._depths = ClassMasks(self.chooser), Depths(self.chooser)
        if not self._depths.columns:
            self.chooser.refuse_stale(kinds.DEPTH, kinds.RANGE)
        self._scale = self.options.depth_scale or 1.0
        if classes := self._masks.classes:
            classes.check_highest()
            self._dtype = np.uint8 if classes.highest < 255 else np.uint16
            self.facts |= {"classes": classes.to_json(), "ignore": int(np.iinfo(self._dtype).max)}
        if self._depths.columns:
            self.facts["depth_scale"] = self._scale
        if self.camera:
            self.facts["world"] = WORLD_AXES

    def write(self, frame: Frame) -> None:
        name = f"{frame.split}/{frame.stem}"
        self.add_image(frame, f"images/{name}")
        if (classes := self._masks.of(frame)) is None:
            frame.losses["Captures with no mask file, for lack of a mask"] += bool(self._masks.classes)
        else:
            # The cast turns -1, for pixels to ignore, into the highest value.
            frame.files[f"masks/{name}.png"] = encode_png(classes.astype(self._dtype))
        self._depths.add_png(frame, f"depth/{name}.png", self._scale)
        if self.camera and (record := frame[self.camera]):
            entry = _camera_entry(Camera.of(record, Axes.of(self.camera)), record["distortion"], frame.size)
            frame.files[f"cameras/{name}.json"] = json.dumps(entry).encode() + b"\n"
        else:
            frame.losses["Captures with no camera file, for lack of a camera"] += bool(self.camera)


def _camera_entry(camera: Camera, distortion: list[float] | None, size: tuple[int, int]) -> dict[str, Any]:
    """The camera as OpenCV's functions take it, with None for what is unknown."""
    pose = camera_to_world(camera, OPENCV)
    return {
        "width": size[1],
        "height": size[0],
        "projection": camera["projection"].item(),
        "K": camera_matrix(camera).tolist() if camera.has_rays else None,
        "distortion": distortion if camera.is_distorted else None,
        "camera_to_world": None if pose is None else pose.tolist(),
    }
