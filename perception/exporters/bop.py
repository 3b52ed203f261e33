"""`--to bop`: the scene-wise format of the Benchmark for 6D Object Pose Estimation."""

import contextlib
import itertools
import json
import tempfile
from collections.abc import Iterable, Mapping, Sequence
from typing import IO, Any

import numpy as np

from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.exporters.common.base import Captured, File, TrainerFormat, Written
from gtpipe.perception.exporters.common.detections import fraction
from gtpipe.perception.exporters.common.exporter import Export, IncompleteLabels
from gtpipe.perception.exporters.common.frame import Frame
from gtpipe.perception.exporters.common.instance_masks import Pixels
from gtpipe.perception.exporters.common.numbering import Numbering
from gtpipe.perception.exporters.common.object_masks import object_mask
from gtpipe.perception.exporters.common.poses import Pose, Poses
from gtpipe.perception.exporters.common.run_lengths import Region, measure
from gtpipe.perception.exporters.common.space import Depths, camera_matrix, rotation_from_unity
from gtpipe.perception.labels.geometry import to_opencv
from gtpipe.perception.model import kinds
from gtpipe.perception.model.captures import Key
from gtpipe.perception.model.schema import KEYS

# Exchanging y and z makes Unity's axes right-handed, with z up.
_Z_UP = [0, 2, 1]
_MILLIMETRES = 1000
_TABLES = "scene_camera", "scene_gt", "scene_gt_info"
_SPOOL_BYTES = 1 << 20


class Bop(TrainerFormat, name="bop"):
    """A scene is one camera in one sequence, and its images are the steps; or one capture, and its images the crops."""

    takes = "pick", "jpeg", "depth_scale"

    def prepare(self, export: Export) -> None:
        self.choose_image()
        self._poses, self._depths = Poses(self.columns, 1, with_masks=True), Depths(self.columns)
        if not self._depths.columns:
            self.columns.refuse_stale(kinds.DEPTH, kinds.RANGE)
        for column in self._poses.columns:
            if column.details.get("mirrored"):
                raise ArgumentError(
                    f"--to bop gives each object the mesh of its class, but a flip has mirrored '{column.name}', "
                    "and no pose turns a mesh into its mirror image. Leave the flip out."
                )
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
        self.add_image(frame, f"{scene}/rgb/{image:06}")
        poses, unposed, pixels = self._poses.of(frame)
        posed_classes = sorted({self._poses.classes.by_number[pose.number] for pose in poses})
        for id_, label, _ in unposed:
            if label in posed_classes or not poses:
                raise IncompleteLabels.of(id_, label, "is in the picture, but has no 3D box")
            frame.losses[f"Objects of '{label}' left as clutter, since none of that class has a 3D box"] += 1
        frame.instance_ids = [pose.instance_id for pose in poses]
        scale = self.options.depth_scale
        camera["depth_scale"] = self._depths.add_png(
            frame, f"{scene}/depth/{image:06}.png", scale or 1.0, may_coarsen=not scale
        )
        regions = _add_masks(frame, f"{scene}/mask_visib/{image:06}", poses, pixels) if pixels else {}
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
        info = [_info(regions.get(pose.instance_id), pose.occlusion) for pose in poses]
        fate = "Objects with no visib_fract, for lack of Unity's occlusion metric"
        frame.losses[fate] += sum("visib_fract" not in each for each in info)
        entries = [f'"{image}": {json.dumps(entry)}' for entry in (camera, truth, info)]
        return scene, entries, posed_classes, [each.label for each in unposed]

    def _camera_entry(self, frame: Frame) -> dict[str, Any]:
        column = self._poses.camera
        camera = frame[column]
        entry: dict[str, Any] = {"cam_K": camera_matrix(camera).ravel().tolist()}
        pose = np.array([*(camera["position"] or ()), *(camera["rotation"] or ())], float)
        if len(pose) == 7 and np.isfinite(pose).all() and pose[3:].any():
            flip = to_opencv("unity")
            to_camera = (rotation_from_unity(pose[3:], column.axes) * flip).T
            entry["cam_R_w2c"] = (to_camera * flip)[:, _Z_UP].ravel().tolist()
            entry["cam_t_w2c"] = (to_camera @ (pose[:3] * to_opencv(column.axes)) * -_MILLIMETRES).tolist()
        return entry

    def conclude(self, captured: Captured) -> Iterable[File]:
        _check_clutter(captured())
        # A sequence's cameras take turns, and it can be too long to hold.
        together = [name for name in self._scene_keys if name != "sensor"]
        for _, group in itertools.groupby(captured(), lambda each: [each.key[name] for name in together]):
            with contextlib.ExitStack() as stack:
                spools: dict[str, IO[bytes]] = {}
                for each in group:
                    scene, entries, *_ = each.details
                    for table, entry in zip(_TABLES, entries, strict=True):
                        if is_first := (path := f"{scene}/{table}.json") not in spools:
                            spools[path] = stack.enter_context(tempfile.SpooledTemporaryFile(_SPOOL_BYTES))
                        spools[path].write(f"{'{' if is_first else ','}\n{entry}".encode())
                for path, spool in spools.items():
                    spool.seek(0)
                    yield path, itertools.chain(spool, [b"\n}\n"])


def _check_clutter(captures: Iterable[Written]) -> None:
    """An object with no pose is clutter only if no capture has a pose of its class."""
    posed, unposed = set(), dict[str, str]()
    for each in captures:
        posed.update(each.details[2])
        unposed |= dict.fromkeys(each.details[3], str(Key(*(each.key[name] for name in KEYS))))
    for label in sorted(posed.intersection(unposed)):
        raise DataError(
            f"{unposed[label]} shows a '{label}' that has no 3D box, though others of its class have one, so a trainer "
            "would take it for background. Leave that capture out, or the class, with a 'filter_objects' step."
        )


def _add_masks(frame: Frame, prefix: str, poses: Sequence[Pose], pixels: Pixels) -> dict[int, Region]:
    """Returns the regions of the objects that got a file. An empty mask says that its object is hidden."""
    found = {}
    for ids, own in pixels.layers({pose.instance_id for pose in poses}):
        regions = measure(ids, own)
        for place, pose in enumerate(poses):
            if region := regions.get(pose.instance_id):
                if region.area or pose.is_hidden:
                    found[pose.instance_id] = region
                    frame.files[f"{prefix}_{place:06}.png"] = object_mask(ids, pose.instance_id, region)
                else:
                    frame.losses["Objects with no mask_visib, since the instance mask does not paint them"] += 1
    return found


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
