"""`--to kitti`: KITTI's 3D object format."""

import math
from collections.abc import Iterable, Sequence

import numpy as np

from gtpipe.errors import ArgumentError
from gtpipe.perception.exporters.common.cameras import camera_matrix
from gtpipe.perception.exporters.common.dense_labels import Depths
from gtpipe.perception.exporters.common.exporter import Export, File, Unusable
from gtpipe.perception.exporters.common.images import PNG
from gtpipe.perception.exporters.common.numbering import Numbering
from gtpipe.perception.exporters.common.poses import Pose, Poses
from gtpipe.perception.exporters.common.trainer_format import Captured, Frame, TrainerFormat, lines
from gtpipe.perception.labels.boxes import UNSEEN, Box, clipped
from gtpipe.perception.labels.camera import Camera
from gtpipe.perception.labels.geometry import CORNER_SIGNS
from gtpipe.perception.model import kinds
from gtpipe.perception.model.element_type import Array
from gtpipe.perception.model.schema import KEYS

_LIDAR_TO_CAMERA = np.array([[0, -1, 0], [0, 0, -1], [1, 0, 0]], np.float32)
_TEST_SPLITS = "test", "testing"
_MOST_TILT = 2
_STOOD_UPRIGHT = f"3D boxes stood upright about their centres, from a lean of over {_MOST_TILT} degrees"
_OCCLUSION_3 = "Objects with occlusion 3, unknown, which KITTI's evaluation ignores (add Unity's occlusion labeler)"
# The least share in view for occlusion 0, and for 1.
_CLEAR, _PARTLY_HIDDEN = 0.95, 0.5
_NEAR = 1e-3
_DONT_CARE = "DontCare -1 -1 -10 {} -1 -1 -1 -1000 -1000 -1000 -10"


class Kitti(TrainerFormat):
    """Upright 3D boxes with their 2D boxes, the calibration, and optionally depth as lidar points."""

    takes = "pick", "lidar", "upright"

    def prepare(self, export: Export) -> None:
        self.refuse_parts("KITTI numbers whole frames")
        self.choose_image()
        self._poses = Poses(self.chooser, 0, with_masks=False)
        self._depths = Depths(self.chooser, as_points=True) if self.options.lidar else None
        if self._depths and not self._depths.columns:
            self.chooser.refuse_stale(kinds.DEPTH, kinds.RANGE)
            raise self.chooser.lack("depth or range for `lidar=True`")
        self._rows = Numbering(export.keys(), KEYS)
        classes = self._poses.classes
        self._names = dict(zip(classes.by_number, _without_spaces(classes.names), strict=True))
        self.facts["classes"] = [each | {"id": self._names[each["id"]]} for each in classes.to_json()]
        if changed := [new for old, new in zip(classes.names, self._names.values(), strict=True) if old != new]:
            self.notes.append(f"KITTI's classes are single words, so _ stands for a space, as in {changed[0]}.")

    def write(self, frame: Frame) -> None:
        stem = f"{self._rows.get(tuple(frame.key.values())):06}"
        folder = "testing" if frame.split.casefold() in _TEST_SPLITS else "training"
        camera = self._poses.camera(frame)
        self.add_image(frame, f"{folder}/image_2/{stem}", PNG)
        poses, unposed, _ = self._poses.of(frame)
        rows: list[tuple[int | None, str]] = []
        for pose in poses:
            whole = _projected(pose, camera)
            if not pose.is_hidden and (box := pose.box or _inside(whole, frame.size)):
                rows.append((pose.instance_id, self._row(frame, pose, box, whole)))
            else:
                frame.losses[UNSEEN] += 1
        rows += [(each.instance_id, _DONT_CARE.format(_edges(each.box))) for each in unposed]
        frame.losses["Objects written as DontCare, since they have no 3D box"] += len(unposed)
        frame.instance_ids = [instance_id for instance_id, _ in rows]
        frame.files[f"{folder}/label_2/{stem}.txt"] = lines(text for _, text in rows)
        frame.files[f"{folder}/calib/{stem}.txt"] = _calibration(camera_matrix(camera))
        if self._depths:
            if (points := self._depths.points(frame)) is None:
                raise Unusable("it has no depth to make lidar points of")
            points = points[points[..., 2] > 0] @ _LIDAR_TO_CAMERA
            frame.files[f"{folder}/velodyne/{stem}.bin"] = np.pad(points, ((0, 0), (0, 1))).astype("<f4").tobytes()

    def _row(self, frame: Frame, pose: Pose, box: Box, whole: Box | None) -> str:
        """An object's line. `box` is its part of the image, and `whole` the projection of its 3D box."""
        inside, clear = pose.visibility.get("percent_in_frame"), pose.visibility.get("visibility_in_frame")
        if inside is None:
            part = _inside(whole, frame.size)
            inside = part[2] * part[3] / (whole[2] * whole[3]) if whole and part else 0
        frame.losses[_OCCLUSION_3] += clear is None
        occlusion = 3 if clear is None else (clear < _CLEAR) + (clear < _PARTLY_HIDDEN)
        # A box that lies on its side or its back is as upright as one that stands.
        up = int(np.abs(pose.axes[1]).argmax())
        across, forward = ((1, 2), (0, 2), (0, 1))[up]
        if (tilt := math.degrees(math.acos(min(abs(pose.axes[1, up]), 1)))) > _MOST_TILT:
            if not self.options.upright:
                raise ArgumentError(
                    f"{frame}: the 3D box of object {pose.instance_id} leans {tilt:.0f} degrees from the camera's "
                    "vertical, and KITTI holds only a rotation about that axis. If the camera is pitched or rolled, "
                    "the step 'level_camera' takes that out. `to='bop'` keeps whole rotations. "
                    "`upright=True` stands such boxes upright, which moves them off their objects."
                )
            frame.losses[_STOOD_UPRIGHT] += 1
        height, (x, y, z) = pose.size[up], pose.centre
        yaw = math.atan2(-pose.axes[2, forward], pose.axes[0, forward])
        alpha = math.remainder(yaw - math.atan2(x, z), math.tau)
        solid = " ".join(f"{n:.4f}" for n in (height, pose.size[across], pose.size[forward], x, y + height / 2, z, yaw))
        return f"{self._names[pose.number]} {max(1 - inside, 0):.2f} {occlusion} {alpha:.4f} {_edges(box)} {solid}"

    def conclude(self, captured: Captured) -> Iterable[File]:
        return self.stem_lists("ImageSets", captured)


def _edges(box: Box) -> str:
    return " ".join(f"{edge:.2f}" for edge in (box[0], box[1], box[0] + box[2], box[1] + box[3]))


def _projected(pose: Pose, camera: Camera) -> Box | None:
    """The 2D box of the corners, with hidden parts and those outside the image."""
    corners = pose.centre + (CORNER_SIGNS * pose.size / 2) @ pose.axes.T
    if corners[:, 2].max() <= _NEAR:
        return None
    u, v, _ = camera.project(np.maximum(corners, [-np.inf, -np.inf, _NEAR]))
    return u.min(), v.min(), np.ptp(u), np.ptp(v)


def _inside(box: Box | None, size: tuple[int, int]) -> Box | None:
    """The part of a box that is in the image, if any is."""
    x, y, width, height = clipped(np.array(box or [np.nan] * 4), size).tolist()
    return None if math.isnan(x) else (x, y, width, height)


def _calibration(matrix: Array) -> bytes:
    """The calibration file. Some readers go by the order of its lines."""
    entries = {f"P{camera}": np.c_[matrix, [0, 0, 0]] for camera in range(4)} | {
        "R0_rect": np.eye(3),
        "Tr_velo_to_cam": np.c_[_LIDAR_TO_CAMERA, [0, 0, 0]],
        "Tr_imu_to_velo": np.eye(3, 4),
    }
    return lines(f"{name}: {' '.join(f'{value:.12e}' for value in values.flat)}" for name, values in entries.items())


def _without_spaces(names: Sequence[str]) -> list[str]:
    """The names as single words. Those that are such stay, and the others become distinct ones."""
    taken, words = set(names), []
    for name in names:
        word = "".join(each if each.isprintable() and each != " " else "_" for each in name) or "_"
        while word != name and word in taken:
            word += "_"
        taken.add(word)
        words.append(word)
    return words
