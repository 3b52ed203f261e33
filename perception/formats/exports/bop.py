"""`--to bop`: the scene-wise format of the Benchmark for 6D Object Pose Estimation."""

import contextlib
import itertools
import json
import tempfile
from collections.abc import Iterable, Mapping
from typing import IO, Any

import numpy as np

from gtpipe.perception import kinds
from gtpipe.perception.formats.exporter import Export
from gtpipe.perception.formats.exporting.base import Captured, File, TrainerFormat
from gtpipe.perception.formats.exporting.frame import Frame
from gtpipe.perception.formats.exporting.object_masks import object_mask
from gtpipe.perception.formats.exporting.run_lengths import Region, measure
from gtpipe.perception.formats.exporting.space import Depths, Poses, camera_matrix, rotation_from_unity
from gtpipe.perception.formats.exporting.things import by_id, fraction
from gtpipe.perception.formats.numbering import Numbering
from gtpipe.perception.geometry import to_opencv
from gtpipe.perception.schema import KEYS

# Exchanging y and z makes Unity's axes right-handed, with z up.
_Z_UP = [0, 2, 1]
_MILLIMETRES = 1000
_TABLES = "scene_camera", "scene_gt", "scene_gt_info"
_SPOOL_BYTES = 1 << 20


class Bop(TrainerFormat, name="bop"):
    """A scene is one camera in one sequence, and its images are the steps; or one capture, and its images the crops."""

    takes = "pick", "jpeg", "depth_scale"

    def prepare(self, export: Export) -> None:
        self.choose_picture()
        self._poses, self._depths = Poses(self.columns, 1), Depths(self.columns)
        self._mask, self._occlusion = self.columns.one(kinds.INSTANCE), self.columns.one(kinds.OCCLUSION)
        self._scale = self.options.depth_scale or 1.0
        keys = [column.name for column in export.schema.of_kind(*kinds.KEYS)]
        self._image_key = keys[-1] if len(keys) > len(KEYS) else "step"
        self._scene_keys = [name for name in KEYS if name != self._image_key]
        self._scenes = Numbering(export.keys(), self._scene_keys)
        self.facts |= {"classes": self._poses.classes.to_json(), "model_axes": "Unity's x, z, y"}
        self.notes.append(
            "BOP's models/, mask/, bbox_obj and px_count_valid need the meshes, which a run does not have. "
            "Give each mesh in millimetres, centred on its box, with Unity's y and z exchanged."
        )

    def write(self, frame: Frame) -> Any:
        scene = f"{frame.split}/{self._scenes.get(tuple(frame.key[name] for name in self._scene_keys)):06}"
        image, camera = frame.key[self._image_key], self._camera_entry(frame)
        self.add_picture(frame, f"{scene}/rgb/{image:06}")
        poses = list(self._poses.of(frame))
        frame.instance_ids = [pose.instance_id for pose in poses]
        self._depths.add_png(frame, f"{scene}/depth/{image:06}.png", self._scale)
        regions: dict[int, Region] = {}
        if self._mask and frame.has(self._mask):
            ids = frame.ids(self._mask)
            regions = measure(ids, frame.instance_ids)
            for place, id_ in enumerate(frame.instance_ids):
                frame.files[f"{scene}/mask_visib/{image:06}_{place:06}.png"] = object_mask(ids, id_, regions.get(id_))
        occlusion = by_id(frame, self._occlusion)
        truth = [
            {
                "obj_id": pose.number,
                "cam_R_m2c": pose.axes[:, _Z_UP].ravel().tolist(),
                "cam_t_m2c": (pose.centre * _MILLIMETRES).tolist(),
                "box_size": (pose.size[_Z_UP] * _MILLIMETRES).tolist(),
                "instance_id": pose.instance_id,
            }
            for pose in poses
        ]
        info = [_info(regions.get(id_), occlusion.get(id_)) for id_ in frame.instance_ids]
        fate = "Objects with no visib_fract, for lack of Unity's occlusion metric"
        frame.losses[fate] += sum("visib_fract" not in each for each in info)
        return scene, [f'"{image}": {json.dumps(entry)}' for entry in (camera, truth, info)]

    def _camera_entry(self, frame: Frame) -> dict[str, Any]:
        column = self._poses.camera
        assert column
        camera = frame[column]
        entry: dict[str, Any] = {"cam_K": camera_matrix(camera).ravel().tolist(), "depth_scale": self._scale}
        pose = np.array([*(camera["position"] or ()), *(camera["rotation"] or ())], float)
        if len(pose) == 7 and np.isfinite(pose).all() and pose[3:].any():
            flip = to_opencv("unity")
            to_camera = (rotation_from_unity(pose[3:], column.axes) * flip).T
            entry["cam_R_w2c"] = (to_camera * flip)[:, _Z_UP].ravel().tolist()
            entry["cam_t_w2c"] = (to_camera @ (pose[:3] * to_opencv(column.axes)) * -_MILLIMETRES).tolist()
        return entry

    def conclude(self, captured: Captured) -> Iterable[File]:
        # A sequence's cameras take turns, and it can be too long to hold.
        together = [name for name in self._scene_keys if name != "sensor"]
        for _, group in itertools.groupby(captured(), lambda each: [each.key[name] for name in together]):
            with contextlib.ExitStack() as stack:
                spools: dict[str, IO[bytes]] = {}
                for each in group:
                    scene, entries = each.details
                    for table, entry in zip(_TABLES, entries, strict=True):
                        if is_first := (path := f"{scene}/{table}.json") not in spools:
                            spools[path] = stack.enter_context(tempfile.SpooledTemporaryFile(_SPOOL_BYTES))
                        spools[path].write(f"{'{' if is_first else ','}\n{entry}".encode())
                for path, spool in spools.items():
                    spool.seek(0)
                    yield path, itertools.chain(spool, [b"\n}\n"])


def _info(region: Region | None, seen: Mapping[str, Any] | None) -> dict[str, Any]:
    info: dict[str, Any] = {}
    if region:
        x, y, width, height = region.box
        info = {"bbox_visib": [x, y, width - 1, height - 1] if region.area else [-1] * 4, "px_count_visib": region.area}
    if (share := fraction(seen, "percent_visible")) is not None:
        info["visib_fract"] = share
        if region and region.area and share:
            info["px_count_all"] = round(region.area / share)
    return info
