"""`--to bop`: the scene-wise format of the Benchmark for 6D Object Pose Estimation."""

import contextlib
import itertools
import json
import tempfile
from collections.abc import Iterable, Sequence
from typing import IO, Any

import numpy as np

from gtpipe.errors import ArgumentError, DataError
from gtpipe.perception.exporters.common.cameras import camera_matrix
from gtpipe.perception.exporters.common.dense_labels import Depths
from gtpipe.perception.exporters.common.exporter import Export, File, Unusable
from gtpipe.perception.exporters.common.images import object_mask
from gtpipe.perception.exporters.common.numbering import Numbering
from gtpipe.perception.exporters.common.poses import Pose, Poses
from gtpipe.perception.exporters.common.trainer_format import Captured, Frame, TrainerFormat, Written
from gtpipe.perception.labels.axes import OPENCV, UNITY_WORLD
from gtpipe.perception.labels.boxes import object_fault
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.labels.masks import InstanceMask
from gtpipe.perception.labels.poses import Z_UP
from gtpipe.perception.model import kinds
from gtpipe.perception.model.schema import KEYS

_MILLIMETRES = 1000
_SPOOL_BYTES = 1 << 20


class Bop(TrainerFormat):
    """A scene is one camera in one sequence, and its images are the steps; or one capture, and its images the crops."""

    takes = "pick", "jpeg", "depth_scale"

    def prepare(self, export: Export) -> None:
        self.choose_image()
        self._poses, self._depths = Poses(self.chooser, 1, with_masks=True), Depths(self.chooser)
        if not self._depths.columns:
            self.chooser.refuse_stale(kinds.DEPTH, kinds.RANGE)
        for column in self._poses.columns:
            if column.details.get("mirrored"):
                raise ArgumentError(
                    f"`to='bop'` gives each object the mesh of its class, but a flip has mirrored '{column.name}', "
                    "and no pose turns a mesh into its mirror image. Leave the flip out."
                )
        keys = [column.name for column in export.schema.of_kind(*kinds.KEYS)]
        self._image_key = keys[-1] if len(keys) > len(KEYS) else "step"
        self._scene_keys = [name for name in KEYS if name != self._image_key]
        self._scenes = Numbering(export.keys(), self._scene_keys)
        self.facts |= {"classes": self._poses.classes.to_json(), "model_axes": "Unity's x, z, y"}
        if any(column.details.get(kinds.APPROXIMATE) for column in export.schema.of_kind(kinds.INSTANCE)):
            self.facts[kinds.APPROXIMATE] = True
        self.notes.append(
            "BOP's models/, mask/, bbox_obj and px_count_valid need the meshes, which a run does not have. "
            "Give each mesh in millimetres, centred on its box, with Unity's y and z exchanged."
        )

    def write(self, frame: Frame) -> Any:
        scene = f"{frame.split}/{self._scenes.get(tuple(frame.key[name] for name in self._scene_keys)):06}"
        image, camera = frame.key[self._image_key], _camera_entry(self._poses.camera(frame))
        self.add_image(frame, f"{scene}/rgb/{image:06}")
        poses, unposed, mask = self._poses.of(frame)
        posed_classes = sorted({self._poses.classes.by_number[pose.number] for pose in poses})
        for each in unposed:
            if each.label in posed_classes or not poses:
                raise Unusable(object_fault(each.instance_id, each.label, "is in the image, but has no 3D box"))
            frame.losses[f"Objects of '{each.label}' left as clutter, since none of that class has a 3D box"] += 1
        frame.instance_ids = [pose.instance_id for pose in poses]
        camera["depth_scale"] = self._depths.add_png(frame, f"{scene}/depth/{image:06}.png", self.options.depth_scale)
        pixels = _add_masks(frame, f"{scene}/mask_visib/{image:06}", poses, mask) if mask else {}
        truth = [
            {
                "obj_id": pose.number,
                "cam_R_m2c": pose.axes[:, Z_UP].ravel().tolist(),
                "cam_t_m2c": (pose.centre * _MILLIMETRES).tolist(),
                "box_size": (pose.size[Z_UP] * _MILLIMETRES).tolist(),
                "instance_id": pose.instance_id,
            }
            for pose in poses
        ]
        info = [_info(frame, pose, pixels.get(pose.instance_id, {})) for pose in poses]
        tables = {"scene_camera": camera, "scene_gt": truth, "scene_gt_info": info}
        entries = {f"{scene}/{name}.json": f'"{image}": {json.dumps(entry)}' for name, entry in tables.items()}
        return {"entries": entries, "posed": posed_classes, "clutter": {each.label: str(frame) for each in unposed}}

    def conclude(self, captured: Captured) -> Iterable[File]:
        _check_clutter(captured())
        # The scenes of a sequence's cameras alternate by row, and can be too long to hold in memory.
        together = [name for name in self._scene_keys if name != "sensor"]
        for _, group in itertools.groupby(captured(), lambda each: [each.key[name] for name in together]):
            with contextlib.ExitStack() as stack:
                spools: dict[str, IO[bytes]] = {}
                for each in group:
                    for path, entry in each.details["entries"].items():
                        if path not in spools:
                            spools[path] = stack.enter_context(tempfile.SpooledTemporaryFile(_SPOOL_BYTES))
                        spools[path].write(f"{',' if spools[path].tell() else '{'}\n{entry}".encode())
                for path, spool in spools.items():
                    spool.seek(0)
                    yield path, itertools.chain(spool, [b"\n}\n"])


def _check_clutter(captures: Iterable[Written]) -> None:
    """Raise if an object was left as clutter, though some other capture has a pose of its class."""
    posed, unposed = set(), dict[str, str]()
    for each in captures:
        posed.update(each.details["posed"])
        unposed |= each.details["clutter"]
    if label := min(posed.intersection(unposed), default=None):
        raise DataError(
            f"{unposed[label]} shows a '{label}' that has no 3D box, though others of its class have one, so a trainer "
            "would take it for background. Leave that capture out, or the class, with a 'filter_objects' step."
        )


def _camera_entry(camera: Camera) -> dict[str, Any]:
    entry = {"cam_K": camera_matrix(camera).ravel().tolist()}
    rotation, shift = camera.transform(UNITY_WORLD, OPENCV)
    if np.isfinite(shift).all():
        entry |= {"cam_R_w2c": rotation[:, Z_UP].ravel().tolist(), "cam_t_w2c": (shift * _MILLIMETRES).tolist()}
    return entry


def _add_masks(frame: Frame, prefix: str, poses: Sequence[Pose], mask: InstanceMask) -> dict[int, dict[str, Any]]:
    """Add a file for each object that is painted or hidden, and return what scene_gt_info says of its pixels."""
    ids = [pose.instance_id for pose in poses]
    counts, boxes = mask.measure(ids)
    found = {}
    for layer, own in mask.layers(id_ for id_ in ids if id_ > 0):
        for place in np.flatnonzero(np.isin(ids, own)).tolist():
            if not (counts[place] or poses[place].is_hidden):
                frame.losses["Objects with no mask_visib, since the instance mask does not paint them"] += 1
                continue
            frame.files[f"{prefix}_{place:06}.png"] = object_mask(layer, ids[place], boxes[place])
            box = (boxes[place] - [0, 0, 1, 1]).tolist() if counts[place] else [-1] * 4
            found[ids[place]] = {"bbox_visib": box, "px_count_visib": int(counts[place])}
    return found


def _info(frame: Frame, pose: Pose, pixels: dict[str, Any]) -> dict[str, Any]:
    """An object's entry in scene_gt_info."""
    if (share := pose.visibility.get("percent_visible")) is None:
        frame.losses["Objects with no visib_fract, for lack of Unity's occlusion metric"] += 1
        return pixels
    whole = {"px_count_all": round(pixels["px_count_visib"] / share)} if share and pixels.get("px_count_visib") else {}
    return pixels | {"visib_fract": share} | whole
